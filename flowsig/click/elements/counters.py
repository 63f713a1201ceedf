"""Elements that count packets, or sort them by their rate."""

from collections.abc import Callable

from flowsig.click.context import ElementContext
from flowsig.click.element import ROW, Element
from flowsig.compiler.ir.types import U64, Layout
from flowsig.compiler.ir.values import Operand
from flowsig.pm import arguments as a
from flowsig.pm import pacing
from flowsig.pm.module import Handler, PmError, Tables
from flowsig.pm.packet import gso

_SPAN = Layout(first=U64, last=U64)
_AVERAGE = Layout(tick=U64, level=U64, recent=U64)
_TICK = a.SECOND // 100
_SCALE, _MEMORY = 1024, 16
_MAX_BURST = 3600 * a.SECOND


class Counter(Element):
    """Counts packets and bytes."""

    counted = ("count", "byte_count")

    def act(self, ctx: ElementContext) -> None:
        ctx.count(count=ctx.segments, byte_count=ctx.total_length)

    def handlers(self) -> dict[str, Handler]:
        reset = Handler("starts again at zero", act=self._reset)
        return super().handlers() | {"reset": reset, "reset_counts": reset}

    def _reset(self, tables: Tables, _: str) -> None:
        for table in (self.router.counts, self.router.states):
            tables.put(table, self.key, bytes(ROW.size))


class AverageCounter(Counter):
    """Counts packets and bytes, and gives their rates from the first packet to the last."""

    def act(self, ctx: ElementContext) -> None:
        b, span, now = ctx.b, ctx.state(_SPAN), ctx.pm.now()
        b.set(span.last, now + 1)
        with b.when(span.first == 0):
            b.set(span.first, span.last)
        super().act(ctx)

    def handlers(self) -> dict[str, Handler]:
        def rate(name: str) -> Handler:
            def read(tables: Tables) -> str:
                first, last = self.state(tables)[:2]
                return f"{self.counts(tables)[name] * a.SECOND / max(last - first, 10**6):.10g}"

            return Handler("the average in a second", read)

        return super().handlers() | {"rate": rate("count"), "byte_rate": rate("byte_count")}


class Rated(Element, abstract=True):
    """The base of the elements that take a RATE and a burst."""

    positional = "RATE"
    keywords = "BURST_DURATION BURST_SIZE BURST_BYTES"
    in_bytes = False

    def configure(self, args: a.Arguments) -> None:
        self.rate = args.need("RATE", self.rate_reader)
        if not self.rate:
            raise PmError("RATE must be more than 0")
        name = "BURST_BYTES" if self.in_bytes else "BURST_SIZE"
        if name in args and "BURST_DURATION" in args:
            raise PmError(f"give BURST_DURATION or {name}, not both")
        tokens = args.get("BURST_DURATION", a.time, a.SECOND // 50) * self.rate // a.SECOND
        tokens = max(args.get(name, a.integer(), tokens), 1)
        self.burst = min((tokens - 1) * a.SECOND // self.rate, _MAX_BURST)
        """How far ahead of the rate a packet may be, in nanoseconds."""

    @property
    def rate_reader(self) -> Callable[[str], int]:
        return a.bandwidth if self.in_bytes else a.integer()

    def cost(self, ctx: ElementContext) -> Operand:
        return (ctx.total_length if self.in_bytes else ctx.segments) * a.SECOND // self.rate

    def handlers(self) -> dict[str, Handler]:
        def edit(text: str) -> str:
            rate = self.rate_reader(text.strip())
            others = [each for each in a.split(self.node.config) if each.startswith("BURST")]
            return self.with_config(", ".join([str(rate), *others]))

        unit = "bytes" if self.in_bytes else "packets"
        return {"rate": Handler(f"{unit} a second", lambda _: str(self.rate), edit)}


class RatedSplitter(Rated):
    """Passes RATE packets a second; the rest go to output 1."""

    ports = "1/1-2"

    def act(self, ctx: ElementContext) -> None:
        line, now = ctx.state(pacing.LINE), ctx.pm.now()
        ctx.send(1, line.free > now + self.burst)
        due, cost = ctx.b.variable(U64, now), ctx.b.variable(U64, self.cost(ctx))
        # Its last segment would come after the others, and may then be beyond the burst.
        with ctx.b.when(gso.IS_JOINED):
            pacing.at_least(ctx.b, due, line.free)
            ctx.cut(due + cost - cost // ctx.segments > now + self.burst)
            ctx.b.set(due, now)
        pacing.take_turn(ctx.b, line, due, cost)


class BandwidthRatedSplitter(RatedSplitter):
    """Passes RATE bytes a second; the rest go to output 1."""

    in_bytes = True


class Meter(Element):
    """Sends all packets to the output for their recent rate: output 1 from the first RATE on."""

    ports = "1/2-"
    takes_rest = True
    in_bytes = False

    def configure(self, args: a.Arguments) -> None:
        self.rates = [(a.bandwidth if self.in_bytes else a.integer())(each) for each in args.rest]
        if self.rates != sorted(set(self.rates)) or max(self.rates, default=0) >= 2**40:
            raise PmError("each rate must be higher than the one before, and below 2**40")
        if len(self.targets) != len(self.rates) + 1:
            raise PmError(f"{len(self.rates)} rates need {len(self.rates) + 1} outputs")

    def push(self, ctx: ElementContext, port: int) -> None:
        """Keeps a moving average, in which each tick counts for a sixteenth."""
        b, average = ctx.b, ctx.state(_AVERAGE)
        tick = b.variable(U64, ctx.pm.now() // _TICK)
        with b.when(tick > average.tick):
            passed = b.variable(U64, tick - average.tick)
            b.set(average.tick, tick)
            with b.iterate(passed, 512):
                kept = average.level * (_MEMORY - 1)
                b.fill(average, level=(kept + average.recent * _SCALE) // _MEMORY, recent=0)
        b.add(average.recent, ctx.total_length if self.in_bytes else ctx.segments)
        for output, rate in enumerate(self.rates):
            ctx.send(output, average.level < rate * _SCALE * _TICK // a.SECOND)
        ctx.send(len(self.rates))

    def handlers(self) -> dict[str, Handler]:
        def read(tables: Tables) -> str:
            return f"{self.state(tables)[1] * a.SECOND / _TICK / _SCALE:.10g}"

        return {"rate": Handler("the recent rate, as of the last packet", read)}


class BandwidthMeter(Meter):
    """Like Meter, for rates of bytes."""

    in_bytes = True
