"""IPFragmenter, which sends a packet's first piece and has a copy of the packet become the rest."""

from flowsig.click.context import MAX_DOUBLINGS, ElementContext, header_length
from flowsig.click.element import Element
from flowsig.click.elements.ip import options
from flowsig.click.elements.ip.checks import write_with_checksum
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Write
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import PACKET_LENGTH
from flowsig.pm import arguments as a
from flowsig.pm.packet import gso

_COPIED = 0x80


class IPFragmenter(Element):
    """Cuts IPv4 packets to MTU bytes. Those that must not be cut go to output 1."""

    ports = "1/1-2"
    positional = "MTU HONOR_DF VERBOSE"
    ignored = "HEADROOM"
    counted = ("drops", "fragments")

    def configure(self, args: a.Arguments) -> None:
        self.mtu = args.need("MTU", a.integer(8))
        self.honours = args.get("HONOR_DF", a.boolean, True)

    def push(self, ctx: ElementContext, port: int) -> None:
        b, refused = ctx.b, ctx.step(self._refuse)
        ctx.send(0, ctx.network + self.mtu >= PACKET_LENGTH)
        ip = ctx.ip()
        with b.when(gso.IS_JOINED):
            ctx.send(0, gso.longest(b, ctx.pm.packet, PACKET_LENGTH - ctx.network) <= self.mtu)
            ctx.cut()
            b.go(refused)
        has_too_many = ctx.annotations.doublings >= MAX_DOUBLINGS
        b.go(refused, (header_length(ip) + 8 > self.mtu) | has_too_many)
        b.go(ctx.malformed, header_length(ip) < h.IP4.size)
        with b.when(ip.fragment & h.DONT_FRAGMENT != 0):
            if self.honours:
                b.go(refused)
            with ctx.changing(ip):
                b.fill(ip, id=ctx.pm.random(), fragment=ip.fragment ^ h.DONT_FRAGMENT)
        b.go(ctx.step(self._first))

    def _refuse(self, ctx: ElementContext) -> None:
        ctx.count(drops=ctx.segments)
        ctx.b.go(ctx.output(1, "too-big"))

    def _first(self, ctx: ElementContext) -> None:
        """Sends the packet's first piece. A copy is left to become the rest."""
        ctx.leave_xdp()
        b, ip = ctx.b, ctx.ip()
        ctx.count(fragments=1)
        b.go(ctx.malformed, ip.length + ctx.network > PACKET_LENGTH)
        with b.when(ip.length > self.mtu):
            ctx.pm.copy(ctx.step(self._rest))
            b.set(ctx.annotations.doublings, ctx.annotations.doublings + 1)
            piece = b.variable(U64, self.mtu) - header_length(ip) & ~7
            b.fill(ip, length=piece + header_length(ip), fragment=ip.fragment | h.MORE_FRAGMENTS)
            write_with_checksum(ctx, ip)
        b.set_length(ip.length + ctx.network, ctx.malformed)
        ctx.send(0)

    def _rest(self, ctx: ElementContext) -> None:
        b, ip = ctx.b, ctx.ip()
        with options.walk(ctx, ip) as (now, _), b.when(now.kind & _COPIED != 0):
            with b.iterate(now.length, options.MAX_BYTES) as (index, _):
                b.set(now.new[now.made + index], now.old[now.at + index])
            b.set(now.made, now.made + now.length)
        b.set(now.made, now.made + 3 & ~3)
        sent = b.variable(U64, b.variable(U64, self.mtu) - now.size & ~7)
        left = b.variable(U64, ip.length - now.size - sent)
        start = ctx.network + h.IP4.size
        with b.when(now.made != 0):
            b.emit(Write(now.new, start, now.made, ctx.malformed))
        ctx.move_down(now.made + start, now.size + sent + ctx.network, left)
        b.fill(ip, version_and_words=now.made // 4 + 0x45, length=now.made + left + h.IP4.size)
        b.set(ip.fragment, sent // 8 + ip.fragment)
        write_with_checksum(ctx, ip)
        b.go(ctx.step(self._first))
