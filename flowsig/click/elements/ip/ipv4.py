"""Elements that read or change an IPv4 header."""

from flowsig.click import segments
from flowsig.click.context import ElementContext, header_length
from flowsig.click.element import Element, Rewrite, annotation, named, only, size
from flowsig.click.elements.ip import checksums, options
from flowsig.click.elements.ip.checks import write_with_checksum
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Write
from flowsig.compiler.ir.types import BE32, U64, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place
from flowsig.pattern.names import TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_SIDES = {"src": "source", "dst": "destination"}
_ECN = {"no": 0, "ect1": 1, "ect2": 2, "ce": 3}
_SEQUENCES = Layout(sequence=BE32, acknowledgement=BE32)
_NOT_SINCE_MIDNIGHT = 1 << 31


class MarkIPHeader(Element):
    """Says that the IP header is at OFFSET, without checking it."""

    aliases = "MarkIP6Header"
    positional = "OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.offset = args.get("OFFSET", size, 0)

    def act(self, ctx: ElementContext) -> None:
        ctx.mark_network(self.offset)


class MarkMACHeader(MarkIPHeader):
    """With a LENGTH, says that the IP header follows a link header of that size at OFFSET."""

    positional = "OFFSET LENGTH"

    def configure(self, args: a.Arguments) -> None:
        self.length = args.get("LENGTH", size, 0)
        self.offset = args.get("OFFSET", size, 0) + self.length

    def act(self, ctx: ElementContext) -> None:
        if self.length:
            super().act(ctx)


class GetIPAddress(Element):
    """Sets the destination annotation from the bytes at OFFSET, or from `IP src` or `IP dst`."""

    positional = "OFFSET ANNO"
    keywords = "IP"

    def configure(self, args: a.Arguments) -> None:
        if ("OFFSET" in args) == ("IP" in args):
            raise PmError("give either OFFSET or IP")
        self.offset, self.at = args.get("OFFSET", size, 0), args.get("ANNO", annotation(4), 0)
        self.side = _SIDES.get(args.get("IP", a.choice(*_SIDES), ""))

    def act(self, ctx: ElementContext) -> None:
        offset = ctx.network + h.IP4.offset(self.side) if self.side else ctx.start + self.offset
        segments.cut_for_span(ctx, offset - ctx.start, BE32.size)
        ctx.b.set(ctx.annotation(self.at, BE32), ctx.read(BE32, offset))


class SetIPAddress(Element):
    """Sets the destination annotation."""

    positional = "IPADDR ANNO"

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("IPADDR", self.names.ip)
        self.at = args.get("ANNO", annotation(4), 0)

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.annotation(self.at, BE32), self.address)


class StoreIPAddress(Element):
    """Writes ADDR or the destination annotation at OFFSET, or with checksums at `src` or `dst`."""

    ports = "1/1-2"
    keywords = "ADDR OFFSET"
    takes_rest = True

    def configure(self, args: a.Arguments) -> None:
        words = args.every("ADDR", str) + args.rest + args.every("OFFSET", str)
        if not 1 <= len(words) <= 2:
            raise PmError("it takes an OFFSET, or an ADDR and an OFFSET")
        self.address = self.names.ip(words[0]) if len(words) == 2 else None
        self.side = _SIDES.get(words[-1].lower())
        self.offset = 0 if self.side else size(words[-1])
        if self.side and self.address is not None:
            span = only(self.address)
            self.rewrites = (Rewrite(span, None) if self.side == "source" else Rewrite(None, span),)

    def act(self, ctx: ElementContext) -> None:
        b, failed = ctx.b, ctx.output(1, "malformed")
        new = b.variable(BE32, ctx.destination if self.address is None else self.address)
        if self.side is None:
            segments.cut_for_span(ctx, self.offset, BE32.size)
            if self.address is None:
                b.go(failed, new == 0)
            b.write(new, ctx.start + self.offset, failed)
            return
        ip = ctx.ip(failed)
        checksums.adjust_transport(ctx, ip, (getattr(ip, self.side), new, True))
        with ctx.changing(ip):
            b.set(getattr(ip, self.side), new)


class FixIPSrc(Element):
    """Sets the source address of the errors that ICMPError made."""

    positional = "IPADDR"

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("IPADDR", self.names.ip)

    def act(self, ctx: ElementContext) -> None:
        is_wanted = ctx.annotation("FIX_IP_SRC")
        with ctx.b.when(is_wanted != 0), ctx.changing(ip := ctx.ip()):
            ctx.b.set(is_wanted, 0)
            ctx.b.set(ip.source, self.address)


class DecIPTTL(Element):
    """Lowers the TTL. Packets that expire go to output 1."""

    ports = "1/1-2"
    keywords = "ACTIVE MULTICAST"
    counted = ("drops",)

    def configure(self, args: a.Arguments) -> None:
        self.is_active = args.get("ACTIVE", a.boolean, True)
        self.lowers_multicast = args.get("MULTICAST", a.boolean, True)

    def act(self, ctx: ElementContext) -> None:
        if not self.is_active:
            return
        b, ip = ctx.b, ctx.ip()
        if not self.lowers_multicast:
            ctx.send(0, ip.destination >> 28 == 0xE)
        ctx.reject(ip.ttl <= 1)
        with ctx.changing(ip):
            b.set(ip.ttl, ip.ttl - 1)


class SetIPDSCP(Element):
    """Sets the differentiated services code point."""

    positional = "DSCP"
    kept = 0x03

    def configure(self, args: a.Arguments) -> None:
        self.bits = args.need("DSCP", a.integer(0, 63)) << 2

    def act(self, ctx: ElementContext) -> None:
        with ctx.changing(ip := ctx.ip()):
            ctx.b.set(ip.tos, ip.tos & self.kept | self.bits)


class SetIPECN(SetIPDSCP):
    """Sets the ECN bits to `no`, `ect1`, `ect2` or `ce`."""

    positional = "ECN"
    kept = 0xFC

    def configure(self, args: a.Arguments) -> None:
        self.bits = args.need("ECN", named(_ECN, 3))


class MarkIPCE(SetIPECN):
    """Marks congestion, and unless FORCE is true, drops packets that are not ECN-capable."""

    positional = "FORCE"
    counted = ("drops",)

    def configure(self, args: a.Arguments) -> None:
        self.bits, self.forces = _ECN["ce"], args.get("FORCE", a.boolean, False)

    def act(self, ctx: ElementContext) -> None:
        if not self.forces:
            ctx.reject(ctx.ip().tos & 3 == 0, -1)
        super().act(ctx)


class IPMirror(Element):
    """Swaps the addresses, the ports, and TCP's sequence numbers."""

    positional = "DST_ANNO"

    def configure(self, args: a.Arguments) -> None:
        self.annotates = args.get("DST_ANNO", a.boolean, True)

    def act(self, ctx: ElementContext) -> None:
        ctx.cut()
        b, ip = ctx.b, ctx.ip()
        b.swap(ip.source, ip.destination)
        ctx.write(ip, ctx.network, balanced=True)
        if self.annotates:
            b.set(ctx.destination, ip.destination)
        with b.when(ip.protocol.among(TCP, UDP) & (ip.fragment & h.FRAGMENT_OFFSET == 0)) as done:
            at = b.variable(U64, ctx.transport_at(ip))
            b.goto(done, at + 8 > PACKET_LENGTH)
            ports = ctx.read(h.PORTS, at)
            b.swap(ports.source, ports.destination)
            ctx.write(ports, at, balanced=True)
            b.goto(done, ip.protocol != TCP)
            numbers = ctx.read(_SEQUENCES, at + h.PORTS.size, done)
            b.swap(numbers.sequence, numbers.acknowledgement)
            ctx.write(numbers, at + h.PORTS.size, balanced=True)


class IPGWOptions(Element):
    """Fills in the record-route and timestamp options. Packets with bad ones go to output 1."""

    ports = "1/1-2"
    positional = "MYADDR OTHERADDRS"
    counted = ("drops",)

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("MYADDR", self.names.ip)
        self.addresses = [self.address, *args.get("OTHERADDRS", self.names.ips, [])[:64]]

    def act(self, ctx: ElementContext) -> None:
        b, ip = ctx.b, ctx.ip()
        ctx.send(0, header_length(ip) <= h.IP4.size)
        # eBPF has no time of day, and RFC 791 has a bit that says so.
        stamp = b.variable(U64, ctx.pm.now() // 10**6 | _NOT_SINCE_MIDNIGHT)
        with options.walk(ctx, ip) as (now, stop):
            with b.when(now.kind == options.RECORD_ROUTE):
                self._record(ctx, now, stop)
            with b.when(now.kind == options.TIMESTAMP):
                self._stamp(ctx, now, stamp, stop)
        with b.when(now.fault != 0):
            ctx.count(drops=ctx.segments)
            b.set(ctx.annotation("ICMP_PARAMPROB"), now.fault)
            b.go(ctx.output(1, "malformed"))
        ctx.send(0, now.made == 0)
        b.emit(Write(now.old, ctx.network, now.size, ctx.malformed))
        write_with_checksum(ctx, ip)

    def _record(self, ctx: ElementContext, now: Place, stop: Label) -> None:
        pointer = now.old[now.at + 2]
        with ctx.b.when(pointer != now.length + 1):
            with ctx.b.when((pointer < 4) | (pointer + 3 > now.length)):
                _blame(ctx, now, 2, stop)
            _append(ctx, now, self.address)

    def _stamp(self, ctx: ElementContext, now: Place, stamp: Place, stop: Label) -> None:
        b, pointer, flags = ctx.b, now.old[now.at + 2], now.old[now.at + 3]
        kind = b.variable(U64, flags & 15)
        with b.block() as done:
            with b.when(pointer < 5):
                _blame(ctx, now, 2, stop)
            with b.when(kind == 3):
                with b.when(pointer + 7 > now.length):
                    _blame(ctx, now, 3, stop)
                named, at = b.variable(BE32, 0), b.variable(U64, now.at + pointer - 1)
                for offset in range(4):
                    b.set(named, named << 8 | now.old[at + offset])
                b.goto(done, ~named.among(*self.addresses))
                _append(ctx, now, named)
                _append(ctx, now, stamp)
                b.goto(done)
            with b.when(kind > 1):
                _blame(ctx, now, 3, stop)
            with b.when(kind * 4 + pointer + 3 > now.length):
                with b.when(flags >= 0xF0):
                    _blame(ctx, now, 3, stop)
                b.set(flags, flags + 0x10)
                b.set(now.made, 1)
                b.goto(done)
            with b.when(kind == 1):
                _append(ctx, now, self.address)
            _append(ctx, now, stamp)


def _blame(ctx: ElementContext, now: Place, offset: int, stop: Label) -> None:
    ctx.b.set(now.fault, now.at + offset)
    ctx.b.goto(stop)


def _append(ctx: ElementContext, now: Place, word: Operand) -> None:
    b, pointer = ctx.b, now.old[now.at + 2]
    with b.block():
        at = b.variable(U64, now.at + pointer - 1)
        for offset in range(4):
            b.set(now.old[at + offset], word >> 24 - 8 * offset & 0xFF)
        b.set(pointer, pointer + 4)
        b.set(now.made, 1)
