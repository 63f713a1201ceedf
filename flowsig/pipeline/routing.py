"""The duties of a router, which a routed service has too: what not to forward, TTL and MSS."""

from collections.abc import Callable

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import AdjustChecksum, Label
from flowsig.compiler.ir.types import BE16, BE32, U8, U64, Array, Layout
from flowsig.compiler.ir.values import Condition, Operand, Place, Value
from flowsig.pattern.names import ICMP, ICMP6, TCP
from flowsig.pm.packet.parse import stays_on_link

SEAL_TAGS = 4
"""How many VLAN tags carry a tunnel's secret where the Ethernet addresses cannot."""

_TUNNEL_OVERHEAD = {4: 50, 6: 70}
_OPTION = Layout(kind=U8, length=U8)
_END_OF_OPTIONS, _NO_OPERATION, _MSS = 0, 1, 2
_MAX_OPTION_BYTES = 40
_ECHO_REPLIES = (0, 129)


def tunnel_overhead(family: int, has_tags: bool = False) -> int:
    """Returns the bytes of the outer IP, UDP and VXLAN headers, the inner Ethernet's and a seal."""
    return _TUNNEL_OVERHEAD[family] + has_tags * SEAL_TAGS * h.VLAN_TAG_SIZE


def is_never_forwarded(packet: Place) -> Condition:
    """Tests for frames that pass a routed service by: not IP, or for this link only."""
    return (packet.flow.family == 0) | (packet.finds_neighbour != 0) | stays_on_link(packet.flow)


def ports_for_claims(b: Builder, packet: Place, is_claimed: Condition) -> Place:
    """Returns the ports by which a claim of the host's own address is looked up.

    A port also stands for an echo reply's id, but an echo request is always the host's.
    """
    flow = packet.flow
    ports = b.variable(h.PORTS, flow.transport.view(h.PORTS))
    with b.rarely(is_claimed & flow.protocol.among(ICMP, ICMP6)):
        icmp = flow.transport.view(h.ICMP_HEADER)
        b.set(ports.destination, 0)
        with b.when(icmp.type.among(*_ECHO_REPLIES) | (packet.is_icmp_error != 0)):
            b.set(ports.destination, icmp.rest >> 16)
    return ports


def route(
    b: Builder,
    flow: Place,
    ip_at: Operand,
    expire: Callable[[], None],
    check_size: Callable[[Place | None], None],
    failed: Label,
) -> None:
    """Writes the checks and the TTL decrement of one hop.

    `check_size` is given the IP header if the packet is IPv4.
    """
    # The flow may be that of a quote or a first fragment, so the header is read again.
    with b.block() as routed:
        with b.when(flow.family == 4):
            ip = b.read(h.IP4, ip_at, failed)
            with b.rarely(ip.ttl <= 1):
                expire()
            check_size(ip)
            lower_ttl(b, ip, ip_at, failed)
            b.goto(routed)
        at = ip_at + h.IP6.offset("hop_limit")
        hop_limit = b.read(U8, at, failed)
        with b.rarely(hop_limit <= 1):
            expire()
        check_size(None)
        b.set(hop_limit, hop_limit - 1)
        b.write(hop_limit, at, failed)


def lower_ttl(b: Builder, ip: Place, ip_at: Operand, failed: Label) -> None:
    """Writes the code that lowers an IPv4 TTL by one, and mends the header's checksum."""
    total = b.variable(U64, ip.checksum + 0x0101)
    # One more before the carry is folded in, so that the result is never 0xFFFF (RFC 1624).
    b.fill(ip, ttl=ip.ttl - 1, checksum=(total & 0xFFFF) + (total >> 16) - 1)
    changed = h.IP4.offset("ttl")
    b.write(ip.view(BE32, changed), ip_at + changed, failed, balanced=True)


def clamp_mss(b: Builder, packet: Place, mtu: Value, scratch: Place) -> None:
    """Writes the code that lowers a SYN's MSS option to fit the MTU."""
    flow = packet.flow
    is_syn = flow.transport.view(h.TCP_HEADER).flags & h.TCP_SYN != 0
    with b.rarely((packet.protocol == TCP) & is_syn) as done:
        b.goto(done, (packet.fragment_offset != 0) | (packet.is_authenticated != 0))
        most = b.variable(U64, mtu - h.TCP_HEADER.size - flow.network_size)
        # Kept in a row, where the verifier does not follow each value that it could have.
        at = scratch[0]
        b.set(at, packet.transport_at + h.TCP_HEADER.size)
        with b.loop(_MAX_OPTION_BYTES), b.block() as next_option:
            b.goto(done, at + 4 > packet.payload_at)
            option = b.read(_OPTION, at, done)
            b.goto(done, option.kind == _END_OF_OPTIONS)
            with b.when(option.kind == _NO_OPERATION):
                b.set(at, at + 1)
                b.goto(next_option)
            b.goto(done, option.length < _OPTION.size)
            with b.when((option.kind == _MSS) & (option.length == 4)):
                _lower_mss(b, packet, at, most, done)
            b.set(at, at + option.length)


def _lower_mss(b: Builder, packet: Place, at: Place, most: Place, done: Label) -> None:
    old = b.read(BE16, at + _OPTION.size, done)
    b.goto(done, old <= most)
    new = b.variable(BE16, most)
    b.write(new, at + _OPTION.size, done, balanced=True)
    with b.when(at & 1 != 0):
        # At an odd offset the two bytes count the other way round (RFC 1071).
        for pair in (old.view(Array(U8, 2)), new.view(Array(U8, 2))):
            b.swap(pair[0], pair[1])
    checksum_at = packet.transport_at + h.TCP_HEADER.offset("checksum")
    b.emit(AdjustChecksum(checksum_at, old, new, in_pseudo_header=False))
    b.goto(done)
