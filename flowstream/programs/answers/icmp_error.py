"""Turns a packet into an ICMP error, and sends that back by the interface through which it came.

The error is "too big" for the MTU in the state's `mtu`, or "time exceeded" if that is 0. Where PMs
rewrite addresses it goes back through them, as if it had come in by the packet's egress.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Read, Write
from flowsig.compiler.ir.types import U8, U16, U64, Array, Layout
from flowsig.compiler.ir.values import CONTEXT, Place
from flowsig.pattern.names import ICMP, ICMP6
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import DispatchFlag, Parsing, Stage
from flowstream.programs.layout import NAMELESS
from flowstream.programs.send import find_interface, send

ANSWERS_PER_SECOND = 1000
BURST = 50
"""Each CPU has a token bucket of this rate and size."""

# As much of the packet as keeps the error within 576 (RFC 1812) or 1280 bytes (RFC 4443).
_ERROR4 = Layout(ip=h.IP4, icmp=h.ICMP_HEADER, quote=Array(U8, 548))
_ERROR6 = Layout(ip=h.IP6, icmp=h.ICMP_HEADER, quote=Array(U8, 1232))
ERRORS = {4: _ERROR4, 6: _ERROR6}
TTL = 64
_INTERNETWORK_CONTROL = 0xC0


def program() -> Builder:
    b = StageBuilder()
    packet, dropped = b.packet, b.dropped
    b.goto(dropped, (packet.is_icmp_error != 0) | (packet.fragment_offset != 0))
    _pay(b)
    interface, nic = find_interface(b, b.state.dispatch.interface, dropped, is_turned=True)
    size = b.variable()
    b.clear(b.state.scratch.view(_ERROR6))
    with b.block() as written:
        with b.when(packet.flow.family == 4):
            _error4(b, interface, nic, size)
            b.goto(written)
        _error6(b, interface, nic, size)
    replace_packet(b, size, dropped)
    state = b.state
    with b.when(b.has(DispatchFlag.REWRITES)):
        b.fill(state, start=state.exit, rewritten=0, came_by_nic=0, parsing=Parsing.CHANGED)
        b.set(state.dispatch.interface, state.exit)
        b.clear(state.ruling)
        b.tail_call(Stage.PARSE)
        b.goto(dropped)
    send(b, interface, nic, dropped)
    return b.end()


def _pay(b: StageBuilder) -> None:
    cost, paid_until = 10**9 // ANSWERS_PER_SECOND, b.state.answers_paid_until
    now = b.now()
    with b.when(paid_until < now):
        b.set(paid_until, now)
    b.goto(b.dropped, paid_until >= now + BURST * cost)
    b.set(paid_until, paid_until + cost)


def quote(b: StageBuilder, error: Place, size: Place) -> None:
    """Copies the packet into the error, and sets `size` to that of the whole error."""
    b.set(size, b.packet.length)
    b.limit(size, error.quote.type_.size)
    b.emit(Read(error.quote, h.ETHERNET_SIZE, size, b.dropped))
    b.set(size, size + error.ip.type_.size + h.ICMP_HEADER.size)


def _source(b: StageBuilder, target: Place, family: int, interface: Place, fallback: Place) -> None:
    raw = target.view(fallback.type_)
    b.set(raw, fallback)
    with b.when(interface.family == family):
        b.set(raw, interface.address.view(fallback.type_))
    with b.when(b.has(DispatchFlag.IS_NAMELESS)):
        high, low = divmod(int(NAMELESS[family]), 2**64)
        if family == 4:
            b.set(target, low)
        else:
            b.fill(target, high=high, low=low)


def _error4(b: StageBuilder, interface: Place, nic: Place, size: Place) -> None:
    error = b.state.scratch.view(_ERROR4)
    ip, icmp = error.ip, error.icmp
    quote(b, error, size)
    b.fill(ip, version_and_words=0x45, tos=_INTERNETWORK_CONTROL, length=size, ttl=TTL)
    b.fill(ip, fragment=h.DONT_FRAGMENT, protocol=ICMP, destination=b.packet.flow.source.low)
    _source(b, ip.source, 4, interface, nic.address4)
    b.set(icmp.type, 11)
    with b.when(b.state.mtu != 0):
        b.fill(icmp, type=3, code=4, rest=b.state.mtu)
    b.checksum(ip.checksum.view(U16), ip)
    b.checksum(icmp.checksum.view(U16), error, h.IP4.size)


def _error6(b: StageBuilder, interface: Place, nic: Place, size: Place) -> None:
    error = b.state.scratch.view(_ERROR6)
    ip, icmp, sender = error.ip, error.icmp, b.packet.flow.source
    quote(b, error, size)
    b.fill(ip, version_class_label=6 << 28, payload_length=size - h.IP6.size)
    b.fill(ip, next_header=ICMP6, hop_limit=TTL)
    b.fill(ip.destination, high=sender.high, low=sender.low)
    _source(b, ip.source, 6, interface, nic.address6)
    b.set(icmp.type, 3)
    with b.when(b.state.mtu != 0):
        b.fill(icmp, type=2, rest=b.state.mtu)
    # The pseudo-header's addresses lie right before the message; its other fields start the sum.
    b.set(icmp.checksum, ip.payload_length + ICMP6)
    b.checksum(icmp.checksum.view(U16), error, h.IP6.offset("source"))


def replace_packet(b: StageBuilder, size: Place, failed: Label) -> None:
    """Puts so many bytes of the scratch area behind the Ethernet header."""
    # A sender on this host may have left its checksum to the NIC, which would then write into
    # the error. The kernel forgets that once the old transport header has been cut off.
    cut = b.variable(U64, (b.packet.payload_at + h.TCP_HEADER.size) & ~1)
    grown = size + cut + h.ETHERNET_SIZE
    b.goto(failed, b.call(Helper.SKB_CHANGE_TAIL, CONTEXT, grown, 0) != 0)
    b.adjust_head(cut * -1, failed)
    b.emit(Write(b.state.scratch.view(_ERROR6), h.ETHERNET_SIZE, size, failed))
