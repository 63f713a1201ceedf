"""Elements that copy, mark, cut and drop packets without reading a header."""

from functools import partial

from flowsig.click import segments
from flowsig.click.context import ANNO_FIELDS, ElementContext, constant, header_length
from flowsig.click.element import Element, annotation, byte, size
from flowsig.click.elements.devices import ToHostSniffers
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Write
from flowsig.compiler.ir.types import U8, U64, Array
from flowsig.compiler.ir.values import PACKET_LENGTH
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_STORED_AT_ONCE = 64
MAX_COPIES = 32


class Idle(Element):
    """Emits nothing, and drops what it gets."""

    ports = "-/-"
    ignores = pulls = True


class Discard(Element):
    """Drops all packets."""

    aliases = "DiscardNoFree"
    ports = "1/0"
    ignored = "BURST"
    counted = ("count",)
    pulls = True

    def push(self, ctx: ElementContext, port: int) -> None:
        ctx.count(count=ctx.segments)
        ctx.send(-1)


class Null(Element):
    """Passes packets on."""

    aliases = "PushNull PullNull"


class Align(Element):
    """Passes packets on: eBPF needs no alignment."""

    positional = "MODULUS OFFSET"


class Tee(Element):
    """Sends a copy to every output."""

    aliases = "PullTee"
    ports = f"1/1-{MAX_COPIES}"
    positional = "N"

    def configure(self, args: a.Arguments) -> None:
        count = args.get("N", a.integer(1), len(self.targets))
        if count != len(self.targets):
            raise PmError(f"it has {count} outputs, of which {len(self.targets)} are connected")

    def push(self, ctx: ElementContext, port: int) -> None:
        # A capture is a copy already.
        others = range(1, len(self.targets))
        captured = [at for at in others if type(self.targets[at][0]) is ToHostSniffers]
        captured = [] if ctx.start else captured[:1]
        ctx.send_copies(each for each in others if each not in captured)
        if captured:
            ctx.b.go(ctx.program.capturing(partial(ctx.output, 0), (self, ctx.view)))
        else:
            ctx.send(0)


class Hub(Element):
    """Sends a copy to every output but the one with the input's number."""

    ports = f"1-/1-{MAX_COPIES}"

    def push(self, ctx: ElementContext, port: int) -> None:
        first, *others = [each for each in range(len(self.targets)) if each != port] or [-1]
        ctx.send_copies(others)
        ctx.send(first)


class Paint(Element):
    """Sets the paint annotation."""

    positional = "COLOR ANNO"

    def configure(self, args: a.Arguments) -> None:
        self.color = args.need("COLOR", byte)
        self.at = args.get("ANNO", annotation(1), ANNO_FIELDS["PAINT"])

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.annotation(self.at), self.color)


class SetAnnoByte(Paint):
    """Sets one byte of the annotations."""

    positional = "ANNO VALUE"

    def configure(self, args: a.Arguments) -> None:
        self.at, self.color = args.need("ANNO", annotation(1)), args.need("VALUE", byte)


class SetPacketType(Element):
    """Says whether the packet came for a group, which is what DropBroadcasts asks."""

    positional = "TYPE"

    def configure(self, args: a.Arguments) -> None:
        kinds = a.choice("HOST", "BROADCAST", "MULTICAST", "OTHERHOST", "OUTGOING", "LOOPBACK")
        self._is_to_group = args.need("TYPE", kinds).endswith("CAST")

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.annotations.is_to_group, int(self._is_to_group))


class PaintTee(Paint):
    """Copies packets of that paint to output 1."""

    ports = "1/2"

    def act(self, ctx: ElementContext) -> None:
        with ctx.b.when(ctx.annotation(self.at) == self.color):
            ctx.send_copies([1])


class CheckPaint(Paint):
    """Passes packets of that paint; others go to output 1."""

    ports = "1/1-2"

    def act(self, ctx: ElementContext) -> None:
        ctx.send(1, ctx.annotation(self.at) != self.color)


class SetTimestamp(Element):
    """Sets the timestamp annotation to the present time."""

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.annotations.timestamp, ctx.pm.now())


class DropBroadcasts(Element):
    """Sends what came in for an Ethernet broadcast or multicast address to output 1."""

    ports = "1/1-2"
    counted = ("drops",)
    reads_cast = True

    def act(self, ctx: ElementContext) -> None:
        ctx.reject(ctx.annotations.is_to_group != 0)


class _WithLength(Element):
    positional = "LENGTH"

    def configure(self, args: a.Arguments) -> None:
        self.length = args.need("LENGTH", size)


class Strip(_WithLength):
    """Removes bytes from the front."""

    def act(self, ctx: ElementContext) -> None:
        # What is left of a joined packet without its IP header can no longer be cut.
        if ctx.view.network is None or ctx.start + self.length > ctx.view.network:
            ctx.cut(PACKET_LENGTH - ctx.pm.packet.length < ctx.start + self.length)
        ctx.strip(self.length)


class Unstrip(_WithLength):
    """Puts stripped bytes back."""

    def act(self, ctx: ElementContext) -> None:
        if self.length > ctx.start:
            ctx.cut()
        ctx.unstrip(self.length)


class StripToNetworkHeader(Element):
    """Strips or unstrips, so that the packet starts with its IP header."""

    aliases = "UnstripIPHeader"

    def act(self, ctx: ElementContext) -> None:
        if ctx.network > ctx.start:
            ctx.strip(ctx.network - ctx.start)
        else:
            ctx.unstrip(ctx.start - ctx.network)


class StripIPHeader(Element):
    """Removes the IPv4 header and all before it. The header loses its options."""

    def act(self, ctx: ElementContext) -> None:
        ctx.cut()
        b, ip, end = ctx.b, ctx.ip(), ctx.network + h.IP4.size
        with b.when(header_length(ip) > h.IP4.size):
            options = b.variable(U64, header_length(ip) - h.IP4.size)
            b.goto(ctx.malformed, options + end > PACKET_LENGTH)
            ctx.move_down(end, options + end, PACKET_LENGTH - end - options)
            b.set_length(PACKET_LENGTH - options, ctx.malformed)
            b.fill(ip, version_and_words=0x45, length=ip.length - options, checksum=0)
            b.set(ip.checksum, b.sum_of(ip) ^ 0xFFFF)
            ctx.write(ip, ctx.network)
        ctx.view = ctx.view._replace(start=end)


class CheckLength(Element):
    """Passes packets of up to LENGTH bytes; others go to output 1."""

    ports = "1/1-2"
    positional = "LENGTH"

    def configure(self, args: a.Arguments) -> None:
        self.length = args.need("LENGTH", a.integer())

    def act(self, ctx: ElementContext) -> None:
        ctx.send(0, ctx.longest <= self.length)
        ctx.cut(ctx.shortest <= self.length)
        ctx.send(1)


class Truncate(CheckLength):
    """Cuts packets to LENGTH bytes."""

    ports = "1/1"
    ignored = "EXTRA_LENGTH"

    def act(self, ctx: ElementContext) -> None:
        ctx.send(0, ctx.longest <= self.length)
        ctx.cut()
        ctx.set_length(self.length)


class Pad(Element):
    """Adds zeros up to LENGTH bytes, or without one, up to the length in the IP header."""

    positional = "LENGTH"
    ignored = "ZERO"

    def configure(self, args: a.Arguments) -> None:
        self.length = args.get("LENGTH", a.integer(0, 15000), 0)

    def act(self, ctx: ElementContext) -> None:
        if self.length:
            ctx.cut(ctx.shortest < self.length)
        wanted = self.length + ctx.start if self.length else ctx.ip().length + ctx.network
        ctx.lengthen(ctx.b.variable(U64, wanted))


class StoreData(Element):
    """Writes DATA at OFFSET, as far as the packet goes."""

    positional = "OFFSET DATA"

    def configure(self, args: a.Arguments) -> None:
        self.offset, self.data = args.need("OFFSET", size), args.need("DATA", a.data)
        if len(self.data) > 1500:
            raise PmError("DATA has more than 1500 bytes")

    def act(self, ctx: ElementContext) -> None:
        b = ctx.b
        segments.cut_for_span(ctx, self.offset, len(self.data))
        for at in range(0, len(self.data), _STORED_AT_ONCE):
            piece, offset = self.data[at:][:_STORED_AT_ONCE], ctx.start + self.offset + at
            with b.when(offset < PACKET_LENGTH) as done:
                source = constant(b, Array(U8, len(piece)), piece)
                b.emit(Write(source, offset, PACKET_LENGTH - offset, done))
