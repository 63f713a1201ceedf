"""Elements that choose an output without reading a header."""

from flowsig.click import segments
from flowsig.click.context import ANNO_FIELDS, ElementContext
from flowsig.click.element import ROW, Element, annotation, size
from flowsig.compiler.ir.types import U8, U64, Array
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Tables

_NONE = 2**32


class StaticSwitch(Element):
    """Sends all packets to one output; -1 drops them."""

    ports = "1/0-"
    positional = "OUTPUT"

    def configure(self, args: a.Arguments) -> None:
        self.chosen = args.get("OUTPUT", self._choice, 0)

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.send(self.chosen)

    def _choice(self, text: str) -> int:
        number = a.integer(-(2**31), 2**31)(text.strip())
        return number if 0 <= number < len(self.targets) else _NONE


class Switch(StaticSwitch):
    """Like StaticSwitch, with a handler that changes the output."""

    def first_state(self) -> int:
        return self.chosen

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.send_by(ctx.b.variable(U64, ctx.state(U64)))

    def handlers(self) -> dict[str, Handler]:
        def read(tables: Tables) -> str:
            return str(-1 if (chosen := self.state(tables)[0]) == _NONE else chosen)

        def act(tables: Tables, text: str) -> None:
            row = self._choice(text).to_bytes(ROW.size, "little")
            tables.put(self.router.states, self.key, row)

        return {"switch": Handler("the output", read, act=act)}


class PaintSwitch(Element):
    """Sends a packet to the output that its paint names; 255 is all of them."""

    ports = "1/1-"
    positional = "ANNO"

    def configure(self, args: a.Arguments) -> None:
        self.at = args.get("ANNO", annotation(1), ANNO_FIELDS["PAINT"])

    def push(self, ctx: ElementContext, port: int) -> None:
        paint = ctx.annotation(self.at)
        if len(self.targets) <= 32 and self._may_be_all():
            with ctx.b.when(paint == 255):
                ctx.send_copies(range(1, len(self.targets)))
                ctx.send(0)
        ctx.send_by(paint)

    def _may_be_all(self) -> bool:
        return any(getattr(each, "color", 0) == 255 for each in self.router.elements.values())


class RoundRobinSwitch(Element):
    """Sends packets to its outputs in turn."""

    ports = "1/1-"

    def push(self, ctx: ElementContext, port: int) -> None:
        if self.targets[1:]:
            ctx.cut()
        ctx.send_by(ctx.b.variable(U64, ctx.next_number() % len(self.targets)))


class RandomSwitch(Element):
    """Sends a packet to an output chosen at random."""

    ports = "1/1-"

    def push(self, ctx: ElementContext, port: int) -> None:
        if self.targets[1:]:
            ctx.cut()
        ctx.send_by(ctx.b.variable(U64, ctx.pm.random() * len(self.targets) >> 32))


class HashSwitch(Element):
    """Chooses the output by the sum of LENGTH bytes at OFFSET."""

    ports = "1/1-"
    positional = "OFFSET LENGTH"

    def configure(self, args: a.Arguments) -> None:
        self.offset, self.length = args.need("OFFSET", size), args.need("LENGTH", a.integer(1, 64))

    def push(self, ctx: ElementContext, port: int) -> None:
        b, count = ctx.b, len(self.targets)
        segments.cut_for_span(ctx, self.offset, self.length)
        data = ctx.read(Array(U8, self.length), ctx.start + self.offset, ctx.output(0))
        total = b.variable(U64, 0)
        for at in range(self.length):
            b.set(total, total + data[at])
        b.set(total, (total ^ total >> 4 if count in (2, 4, 8) else total) % count)
        ctx.send_by(total)


class RandomSample(Element):
    """Passes packets with the probability P; others go to output 1."""

    ports = "1/1-2"
    positional = "P"
    keywords = "SAMPLE DROP ACTIVE"
    counted = ("drops",)

    def configure(self, args: a.Arguments) -> None:
        if "DROP" in args:
            share = 1 - args.need("DROP", a.real)
        else:
            share = args.need("SAMPLE" if "SAMPLE" in args else "P", a.real)
        if not 0 <= share <= 1:
            raise PmError("a probability is between 0 and 1")
        self.bound = int(share * 2**32) if args.get("ACTIVE", a.boolean, True) else 2**32

    def act(self, ctx: ElementContext) -> None:
        if 0 < self.bound < 2**32:
            ctx.cut()
        ctx.reject(ctx.pm.random() >= self.bound)
