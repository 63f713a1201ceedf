"""IPFragmenter."""

from __future__ import annotations

from flowsig.click.context import MAX_DOUBLINGS, Hop, header_length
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

    def push(self, hop: Hop, port: int) -> None:
        b, refused = hop.b, hop.step(self._refuse)
        hop.send(0, hop.network + self.mtu >= PACKET_LENGTH)
        ip = hop.ip()
        with b.when(gso.IS_JOINED):
            hop.send(0, gso.longest(b, hop.site.packet, PACKET_LENGTH - hop.network) <= self.mtu)
            hop.cut()
            b.go(refused)
        b.go(refused, (header_length(ip) + 8 > self.mtu) | (hop.notes.doublings >= MAX_DOUBLINGS))
        b.go(hop.malformed, header_length(ip) < h.IP4.size)
        with b.when(ip.fragment & h.DONT_FRAGMENT != 0):
            if self.honours:
                b.go(refused)
            with hop.changing(ip):
                b.fill(ip, id=hop.site.random(), fragment=ip.fragment ^ h.DONT_FRAGMENT)
        b.go(hop.step(self._first))

    def _refuse(self, hop: Hop) -> None:
        hop.count(drops=hop.segments)
        hop.b.go(hop.output(1, "too-big"))

    def _first(self, hop: Hop) -> None:
        """Sends the packet's first piece. A copy is left to become the rest."""
        b, ip = hop.b, hop.ip()
        hop.count(fragments=1)
        b.go(hop.malformed, ip.length + hop.network > PACKET_LENGTH)
        with b.when(ip.length > self.mtu):
            hop.site.copy(hop.step(self._rest))
            b.set(hop.notes.doublings, hop.notes.doublings + 1)
            piece = b.variable(U64, self.mtu) - header_length(ip) & ~7
            b.fill(ip, length=piece + header_length(ip), fragment=ip.fragment | h.MORE_FRAGMENTS)
            write_with_checksum(hop, ip)
        b.set_length(ip.length + hop.network, hop.malformed)
        hop.send(0)

    def _rest(self, hop: Hop) -> None:
        b, ip = hop.b, hop.ip()
        with options.walk(hop, ip) as (now, _), b.when(now.kind & _COPIED != 0):
            with b.iterate(now.length, options.MAX_BYTES) as (index, _):
                b.set(now.new[now.made + index], now.old[now.at + index])
            b.set(now.made, now.made + now.length)
        b.set(now.made, now.made + 3 & ~3)
        sent = b.variable(U64, b.variable(U64, self.mtu) - now.size & ~7)
        left = b.variable(U64, ip.length - now.size - sent)
        start = hop.network + h.IP4.size
        with b.when(now.made != 0):
            b.emit(Write(now.new, start, now.made, hop.malformed))
        hop.move_down(now.made + start, now.size + sent + hop.network, left)
        b.fill(ip, version_and_words=now.made // 4 + 0x45, length=now.made + left + h.IP4.size)
        b.set(ip.fragment, sent // 8 + ip.fragment)
        write_with_checksum(hop, ip)
        b.go(hop.step(self._first))
