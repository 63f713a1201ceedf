"""Queues, schedulers and shapers.

Every connection pushes, so a queue is empty unless a shaper follows it. Each shaper postpones the
packet's `due` annotation. The last one before the element that would pull holds the packet until
that time.
"""

from collections.abc import Iterator

from flowsig.click.context import ElementContext
from flowsig.click.element import Element
from flowsig.click.elements.counters import Rated
from flowsig.click.elements.sources import Source
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Place
from flowsig.pm import arguments as a
from flowsig.pm import pacing
from flowsig.pm.module import Handler, PmError, Tables

_MAX_DELAY = 3600 * a.SECOND


class _Pacer(Element):
    delays = True
    keeps = 0
    """How many packets Click's element keeps, beside those in the queue."""

    def link(self) -> None:
        self._is_last = self.pulls or not any(_pacers(self))

    def push(self, ctx: ElementContext, port: int) -> None:
        b, line, now = ctx.b, ctx.state(pacing.LINE), ctx.pm.now()
        due = b.variable(U64, ctx.annotations.due)
        pacing.at_least(b, due, now)
        self.put_off(ctx, line, due)
        b.set(ctx.annotations.due, due)
        if self._is_last:
            self.wait(ctx, line, due, now)
        self.go_on(ctx)

    def wait(self, ctx: ElementContext, line: Place, due: Place, now: Place) -> None:
        pacing.wait(ctx.pm, line, due, now, ctx.step(self._resume))

    def put_off(self, ctx: ElementContext, line: Place, due: Place) -> None:
        raise NotImplementedError

    def go_on(self, ctx: ElementContext) -> None:
        ctx.send(0)

    def _resume(self, ctx: ElementContext) -> None:
        pacing.release(ctx.pm, ctx.state(pacing.LINE))
        self.go_on(ctx)


def _pulled_by(start: Element) -> Iterator[Element]:
    """Yields the elements that follow `start`, up to the one that pulls."""
    seen, element = {start}, start
    while element.targets and (element := element.targets[0][0]) not in seen:
        seen.add(element)
        yield element
        if element.pulls:
            return


def _pacers(start: Element) -> Iterator[_Pacer]:
    return (each for each in _pulled_by(start) if isinstance(each, _Pacer))


def _delay(text: str) -> int:
    if (delay := a.time(text)) > _MAX_DELAY:
        raise a.expected("at most an hour", text)
    return delay


class RED(Element):
    """Passes packets on, since a queue that no shaper follows is empty. With one it is refused."""

    aliases = "AdaptiveRED"
    ports = "1/1-2"
    takes_rest = True

    def link(self) -> None:
        if any(isinstance(each, _Pacer) for each in self.router.elements.values()):
            raise PmError("early drops are not supported beside a shaper: shorten its Queue")


class Queue(Element):
    """Keeps up to CAPACITY packets for the shapers behind it; the rest go to output 1."""

    aliases = "SimpleQueue NotifierQueue FullNoteQueue ThreadSafeQueue QuickNoteQueue"
    ports = "1/1-2"
    positional = "CAPACITY"
    counted = ("drops",)
    pulls = True

    def configure(self, args: a.Arguments) -> None:
        self.capacity = args.get("CAPACITY", a.integer(0, 10**7), 1000)

    def link(self) -> None:
        self._pacers = list(_pacers(self))
        self._kept = sum(each.keeps for each in self._pacers)

    def act(self, ctx: ElementContext) -> None:
        if not self._pacers:
            return
        b = ctx.b
        line = b.lookup(ctx.program.states, self._pacers[-1].index, ctx.malformed).view(pacing.LINE)
        pacing.forget_lost(b, line, ctx.pm.now())
        with b.when(line.waiting >= self.capacity + self._kept):
            ctx.count(drops=ctx.segments)
            b.go(ctx.output(1, "queue-full"))
        ctx.cut(line.waiting + ctx.segments > self.capacity + self._kept)

    def handlers(self) -> dict[str, Handler]:
        def length(tables: Tables) -> str:
            waiting = self._pacers[-1].state(tables)[1] if self._pacers else 0
            return str(max(waiting - self._kept, 0))

        return super().handlers() | {
            "length": Handler("the packets that wait", length),
            "capacity": Handler("the most", lambda _: str(self.capacity), self.with_config),
        }


class Unqueue(Element):
    """Passes packets on from a queue."""

    positional = "BURST"
    counted = ("count",)
    pulls = True

    def act(self, ctx: ElementContext) -> None:
        ctx.count(count=ctx.segments)


class RoundRobinSched(Element):
    """Joins queues. No shaper may follow it, so they are empty and their order is moot."""

    aliases = "SimpleRoundRobinSched PrioSched SimplePrioSched DRRSched StrideSched"
    ports = "1-/1"
    takes_rest = True

    def link(self) -> None:
        if self.inputs > 1 and (shaper := next(_pacers(self), None)):
            raise PmError(
                f"a scheduler before a shaper ({shaper.name}) is not supported: packets that are "
                "held cannot be put in another order"
            )
        for each in self.router.elements.values():
            if isinstance(each, Source) and self in _pulled_by(each):
                raise PmError(
                    f"a scheduler that pulls from a source ({each.name}) is not supported"
                )


class Shaper(_Pacer, Rated):
    """Lets RATE packets a second leave the queue."""

    keywords = ""

    def link(self) -> None:
        super().link()
        self._burst = self.burst if self.pulls else 0
        pacers = (each for each in self.router.elements.values() if isinstance(each, _Pacer))
        follows_another = any(self in _pacers(each) for each in pacers if not each.pulls)
        if self.in_bytes and self._is_last and not (follows_another or self.leads_to_host):
            self.queues = pacing.rates_for(self.rate, self._burst)
            self.delays = not self.queues

    def put_off(self, ctx: ElementContext, line: Place, due: Place) -> None:
        pacing.take_turn(ctx.b, line, due, self.cost(ctx), self._burst)

    def wait(self, ctx: ElementContext, line: Place, due: Place, now: Place) -> None:
        if ctx.start != 0:
            # A qdisc would count the bytes that Click has stripped.
            self.queues, self.delays = (), True
        if not (self.queues and ctx.pm.has_qdiscs):
            super().wait(ctx, line, due, now)
            return
        earlier = (each for each in self.router.elements.values() if each.index < self.index)
        rate, resumed = sum(len(each.queues) for each in earlier), ctx.step(self._resume)
        pacing.wait(ctx.pm, line, due, now, resumed, rate)
        pacing.prime(ctx.pm, line, now, resumed, rate, self._burst)


class BandwidthShaper(Shaper):
    """Lets RATE bytes a second leave the queue."""

    in_bytes = True


class RatedUnqueue(Shaper):
    """Takes RATE packets a second from the queue, with bursts."""

    keywords = Rated.keywords
    pulls = True


class BandwidthRatedUnqueue(RatedUnqueue):
    """Takes RATE bytes a second from the queue, with bursts."""

    in_bytes = True


class DelayShaper(_Pacer):
    """Lets a packet leave the queue DELAY after its timestamp."""

    positional = "DELAY"
    reads_time = True
    keeps = 1

    def configure(self, args: a.Arguments) -> None:
        self.delay = args.need("DELAY", _delay)

    def put_off(self, ctx: ElementContext, line: Place, due: Place) -> None:
        pacing.at_least(ctx.b, due, ctx.annotations.timestamp + self.delay)
        ctx.b.set(ctx.annotations.timestamp, due)

    def handlers(self) -> dict[str, Handler]:
        return {"delay": Handler("seconds", lambda _: f"{self.delay / 1e9:g}", self.with_config)}


class DelayUnqueue(DelayShaper):
    """Takes a packet from the queue DELAY after its timestamp."""

    pulls = True


class LinkUnqueue(_Pacer):
    """Takes packets from the queue as a link of that LATENCY and BANDWIDTH would."""

    positional = "LATENCY BANDWIDTH"
    pulls = True

    def configure(self, args: a.Arguments) -> None:
        self.latency, self.rate = args.need("LATENCY", _delay), args.need("BANDWIDTH", a.bandwidth)
        if self.rate < 100:
            raise PmError("BANDWIDTH must be at least 100 bytes a second")

    def put_off(self, ctx: ElementContext, line: Place, due: Place) -> None:
        pacing.take_turn(ctx.b, line, due, ctx.total_length * a.SECOND // self.rate)

    def go_on(self, ctx: ElementContext) -> None:
        due = ctx.annotations.due
        ctx.b.set(due, ctx.total_length * a.SECOND // self.rate + due + self.latency)
        ctx.b.set(ctx.annotations.timestamp, due)
        ctx.pm.hold(ctx.output(0), due)
