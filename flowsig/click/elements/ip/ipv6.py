"""Elements that read or change an IPv6 header."""

from flowsig.click.context import ElementContext, constant, equal, folded, store
from flowsig.click.element import Element, byte, size
from flowsig.click.elements.ip import checksums, icmp
from flowsig.click.elements.ip.checks import MAX_LISTED, Check, trim
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U64
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand
from flowsig.pattern.names import ICMP6
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

_TOO_BIG, _BAD_HEADER, _FIRST_QUERY = 2, 4, 128
_MAX_QUOTED = 568


class CheckIP6Header(Check):
    """Checks and marks the IPv6 header at OFFSET."""

    positional = "BADADDRS OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.offset = args.get("OFFSET", size, 0)
        listed = args.get("BADADDRS", lambda text: a.string(text).split(), [])
        self.bad_sources = [b"\xff" * 16, *map(self.names.ip6, listed)]
        if len(listed) > MAX_LISTED:
            raise PmError(f"it lists more than {MAX_LISTED} addresses; an IPFilter takes more")

    def check(self, ctx: ElementContext, bad: Label) -> None:
        b = ctx.b
        ctx.mark_network(self.offset)
        ip = ctx.read(h.IP6, ctx.network, bad)
        end = b.variable(U64, ip.payload_length + ctx.network + h.IP6.size)
        b.goto(bad, (ip.version_class_label >> 28 != 6) | (end > PACKET_LENGTH))
        for each in self.bad_sources:
            b.goto(bad, equal(ip.source, each))
        trim(ctx, end)


class GetIP6Address(Element):
    """Sets the IPv6 destination annotation from the bytes at OFFSET."""

    positional = "OFFSET"

    def configure(self, args: a.Arguments) -> None:
        self.offset = args.need("OFFSET", size)

    def act(self, ctx: ElementContext) -> None:
        ctx.b.set(ctx.destination6, ctx.read(h.ADDRESS6, ctx.start + self.offset))


class SetIP6Address(Element):
    """Sets the IPv6 destination annotation."""

    positional = "ADDR"

    def configure(self, args: a.Arguments) -> None:
        self.address = args.need("ADDR", self.names.ip6)

    def act(self, ctx: ElementContext) -> None:
        store(ctx.b, ctx.destination6, self.address)


class DecIP6HLIM(Element):
    """Lowers the hop limit. Packets that expire go to output 1."""

    ports = "1/1-2"
    counted = ("drops",)

    def act(self, ctx: ElementContext) -> None:
        ip = ctx.read(h.IP6, ctx.network)
        ctx.reject(ip.hop_limit <= 1)
        ctx.b.set(ip.hop_limit, ip.hop_limit - 1)
        ctx.write(ip.view(U64), ctx.network)


class SetIP6DSCP(Element):
    """Sets the differentiated services code point."""

    positional = "DSCP"

    def configure(self, args: a.Arguments) -> None:
        self.bits = args.need("DSCP", a.integer(0, 63)) << 22

    def act(self, ctx: ElementContext) -> None:
        word = ctx.read(h.IP6, ctx.network).version_class_label
        ctx.b.set(word, word & 0xF03FFFFF | self.bits)
        ctx.write(word, ctx.network)


class ICMP6Error(Element):
    """Turns a packet into an ICMPv6 error about it, where RFC 4443 allows one."""

    positional = "SRC TYPE CODE"
    reads_cast = True

    def configure(self, args: a.Arguments) -> None:
        self.source = args.need("SRC", self.names.ip6)
        self.type, self.code = args.need("TYPE", a.integer(1, 4)), args.need("CODE", byte)

    def act(self, ctx: ElementContext) -> None:
        b, old = ctx.b, ctx.read(h.IP6, ctx.network)
        ctx.send(-1, (ctx.annotations.is_to_group != 0) | (old.destination.view(U8) == 0xFF))
        ctx.send(-1, (old.source.view(U8) == 0xFF) | equal(old.source, bytes(16)))
        with b.when(old.next_header == ICMP6):
            ctx.send(-1, ctx.read(U8, ctx.network + h.IP6.size) < _FIRST_QUERY)
        icmp.quote_only(ctx, h.IP6.size + h.ICMP_HEADER.size, _MAX_QUOTED)
        at = ctx.start + h.IP6.size
        ip = constant(b, h.IP6, b"\x60" + bytes(7) + self.source)
        b.fill(ip, payload_length=PACKET_LENGTH - at, next_header=ICMP6, hop_limit=255)
        b.set(ip.destination, old.source)
        ctx.write(ip, ctx.start)
        details: dict[int, Operand] = {
            _TOO_BIG: 1500,
            _BAD_HEADER: ctx.annotation("ICMP_PARAMPROB"),
        }
        header = b.record(h.ICMP_HEADER, type=self.type, code=self.code)
        b.set(header.rest, 0 if self.code else details.get(self.type, 0))
        ctx.write(header, at)
        inner = b.variable(U64, at + h.ICMP_HEADER.size + h.IP6.size)
        total = icmp.sum_as_sent(ctx, at, inner, old.next_header)
        total = folded(b, total + checksums.pseudo_sum(ctx, ip, ip.payload_length))
        b.set(header.checksum, total ^ 0xFFFF)
        ctx.write(header, at)
        b.clear(ctx.annotations.user)
        b.set(ctx.destination6, old.source)
        b.set(ctx.annotation("FIX_IP_SRC"), 1)
