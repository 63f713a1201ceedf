"""Reads a frame's headers, once, into the record by which every element judges it."""

from enum import IntEnum

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Read
from flowsig.compiler.ir.types import BE16, U8, U16, U32, U64, Array, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, SEGMENT_SIZE, Condition, Place
from flowsig.pattern.names import DCCP, ICMP, ICMP6, SCTP, TCP, UDP, UDPLITE, WITH_PORTS

MAX_VLAN_TAGS = 4
"""The most tags within the frame's bytes. The kernel holds one more apart."""
MAX_EXTENSION_HEADERS = 8
ALWAYS_KEPT = 20
"""This many bytes of each header are copied into the flow, if the packet has them."""

ADDRESS = Layout(high=U64, low=U64)
"""An address as a 128-bit number, so that an IPv4 address is all in `low`."""

FLOW = Layout(
    source=ADDRESS,
    destination=ADDRESS,
    family=U8,
    protocol=U8,
    tos=U8,
    ttl=U8,
    length=U32,
    is_fragment=U8,
    network_size=U8,
    transport_size=U8,
    network_at=U32,
    transport_at=U32,
    end=U32,
    network=Array(U8, 40),
    transport=Array(U8, 64),
)
"""What rules see. An ICMP error shows the packet that it quotes, turned round.

`network` and `transport` keep the start of each header, as many bytes as `..._size` says. More
is in the packet, from `..._at` up to `end`. `family` is 4, 6, or 0 if the frame is not IP.
"""

PACKET = Layout(
    flow=FLOW,
    unknown=U8,
    protocol=U8,
    is_icmp_error=U8,
    finds_neighbour=U8,
    has_more_fragments=U8,
    is_authenticated=U8,
    fragment_offset=U16,
    fragment_id=U32,
    fragment_at=U32,
    network_at=U32,
    transport_at=U32,
    payload_at=U32,
    length=U32,
)
"""The flow, and facts about this very packet. `fragment_at` is where a fragment's piece starts."""

_FLOW_SCALARS = Array(U8, FLOW.offset("network"))
_OWN_FACTS = Array(U8, PACKET.size - FLOW.size)
_EXTENSIONS = (
    h.HOP_BY_HOP,
    h.ROUTING,
    h.FRAGMENT,
    h.AUTHENTICATION,
    h.DESTINATION_OPTIONS,
    h.SHIM6,
)
_SHORTEST_HEADER = {TCP: 20, UDP: 8, ICMP: 8, ICMP6: 4, UDPLITE: 8, SCTP: 12, DCCP: 12}
_QUOTED_AT_LEAST = 8
_ICMP_UNREACHABLE, _ICMP_EXPIRED, _ICMP_BAD_HEADER = 3, 11, 12
_ICMP_QUENCH, _ICMP_REDIRECT = 4, 5
_ICMP6_LAST_ERROR, _ICMP6_FIRST_QUERY, _ICMP6_REDIRECT = 4, 128, 137
_ICMP6_SOLICITATION, _ICMP6_ADVERTISEMENT = 135, 136


class Unknown(IntEnum):
    """How much of the flow a later fragment or damage hides. Each value includes those above it."""

    NOTHING = 0
    PORTS = 1
    PROTOCOL = 2
    ADDRESSES = 3


def parse(b: Builder, packet: Place, scratch_packet: Place) -> None:
    """Writes the code that fills in `packet`.

    It uses `scratch_packet`, a second PACKET, on the way.
    """
    with b.block() as done:
        _start(b, packet)
        _ethernet(b, packet, done)
        _ip(b, packet, done)
        b.goto(done, packet.flow.end > PACKET_LENGTH)
        _transport(b, packet, done)
        b.set(packet.unknown, Unknown.NOTHING)
        _icmp(b, packet, scratch_packet, done)


def parse_quickly(b: Builder, packet: Place, scratch_packet: Place) -> None:
    """Like `parse`, with more code: it has a fast path for untagged, whole IPv4 TCP and UDP."""
    with b.block() as done:
        unusual = Label()
        with b.block():
            _plain(b, packet, unusual)
        b.goto(done)
        with b.seldom():
            b.mark(unusual)
            parse(b, packet, scratch_packet)


def stays_on_link(flow: Place) -> Condition:
    """Tests for addresses that Linux never forwards. Any more would be a way round a service."""
    return _is_of_link(flow, flow.source) | _is_of_link(flow, flow.destination)


def _is_of_link(flow: Place, address: Place) -> Condition:
    low, high = address.low, address.high
    ip4 = low.among(0, 2**32 - 1) | (low >> 24 == 127) | (low >> 28 == 0xE)
    ip6 = (high >> 56 == 0xFF) | (high >> 54 == 0xFE80 >> 6) | ((high == 0) & (low <= 1))
    return ((flow.family == 4) & ip4) | ((flow.family == 6) & ip6)


def _plain(b: Builder, packet: Place, unusual: Label) -> None:
    flow, ip = packet.flow, packet.flow.network.view(h.IP4)
    network_at, transport_at = h.ETHERNET_SIZE, h.ETHERNET_SIZE + h.IP4.size
    b.goto(unusual, b.read(BE16, network_at - 2, unusual) != h.ETHERTYPE_IP4)
    b.emit(Read(ip, network_at, h.IP4.size, unusual))
    b.goto(unusual, (ip.version_and_words != 0x45) | ~ip.protocol.among(TCP, UDP))
    b.goto(unusual, ip.fragment & (h.MORE_FRAGMENTS | h.FRAGMENT_OFFSET) != 0)
    end = b.variable(U64, ip.length + network_at)
    b.goto(unusual, (end < transport_at + ALWAYS_KEPT) | (end > PACKET_LENGTH))
    b.emit(Read(flow.transport, transport_at, ALWAYS_KEPT, unusual))
    b.clear(packet.view(_OWN_FACTS, FLOW.size))
    b.set(packet.payload_at, transport_at + _SHORTEST_HEADER[UDP])
    with b.when(ip.protocol == TCP):
        b.set(packet.payload_at, (flow.transport.view(h.TCP_HEADER).words >> 4) * 4 + transport_at)
        least = transport_at + _SHORTEST_HEADER[TCP]
        b.goto(unusual, (packet.payload_at < least) | (packet.payload_at > end))
    b.clear(flow.view(_FLOW_SCALARS))
    b.set(flow.source.low, ip.source)
    b.set(flow.destination.low, ip.destination)
    b.fill(flow, family=4, tos=ip.tos, ttl=ip.ttl, end=end)
    b.fill(flow, network_size=h.IP4.size, transport_size=ALWAYS_KEPT)
    for each in (flow, packet):
        b.fill(each, protocol=ip.protocol, length=ip.length)
        b.fill(each, network_at=network_at, transport_at=transport_at)


def _start(b: Builder, packet: Place) -> None:
    b.clear(packet.flow.view(_FLOW_SCALARS))
    b.clear(packet.view(_OWN_FACTS, FLOW.size))
    b.set(packet.unknown, Unknown.ADDRESSES)


def _ethernet(b: Builder, packet: Place, done: Label) -> None:
    with b.block() as is_ip:
        b.set(packet.network_at, h.ETHERNET_SIZE)
        with b.loop(MAX_VLAN_TAGS + 1):
            ethertype = b.read(BE16, packet.network_at - 2, done)
            for family, number in ((4, h.ETHERTYPE_IP4), (6, h.ETHERTYPE_IP6)):
                with b.when(ethertype == number):
                    b.set(packet.flow.family, family)
                    b.goto(is_ip)
            with b.when(~ethertype.among(*h.ETHERTYPES_VLAN)):
                b.set(packet.unknown, Unknown.NOTHING)
                with b.when(ethertype == h.ETHERTYPE_ARP):
                    b.set(packet.finds_neighbour, 1)
                b.goto(done)
            b.set(packet.network_at, packet.network_at + h.VLAN_TAG_SIZE)
        b.goto(done)


def _ip(b: Builder, packet: Place, done: Label) -> None:
    """Parses the IP header. It falls through only if a transport header follows."""
    flow = packet.flow
    with b.block() as parsed:
        with b.when(flow.family == 4):
            _ip4(b, packet, done)
            b.goto(parsed)
        _ip6(b, packet, done)
    b.goto(done, packet.transport_at > flow.end)
    b.fill(flow, protocol=packet.protocol, transport_at=packet.transport_at)


def _lengths(b: Builder, packet: Place, is_unstated: Place) -> None:
    # Segments that were joined into more than 64 KiB state no length (BIG TCP).
    with b.when((is_unstated == 0) & (SEGMENT_SIZE != 0)):
        b.set(packet.length, PACKET_LENGTH - packet.network_at)
    end = packet.network_at + packet.length
    b.fill(packet.flow, length=packet.length, network_at=packet.network_at, end=end)


def _ip4(b: Builder, packet: Place, done: Label) -> None:
    flow, ip = packet.flow, packet.flow.network.view(h.IP4)
    b.emit(Read(ip, packet.network_at, h.IP4.size, done))
    b.set(flow.source.low, ip.source)
    b.set(flow.destination.low, ip.destination)
    b.fill(flow, protocol=ip.protocol, tos=ip.tos, ttl=ip.ttl, network_size=h.IP4.size)
    b.fill(packet, unknown=Unknown.PORTS, protocol=ip.protocol, length=ip.length)
    b.goto(done, (ip.version_and_words < 0x45) | (ip.version_and_words > 0x4F))
    _lengths(b, packet, ip.length)
    b.set(packet.transport_at, (ip.version_and_words & 0x0F) * 4 + packet.network_at)
    with b.when(ip.fragment & (h.MORE_FRAGMENTS | h.FRAGMENT_OFFSET) != 0):
        b.set(flow.is_fragment, 1)
        b.fill(
            packet,
            fragment_id=ip.id,
            fragment_at=packet.transport_at,
            fragment_offset=(ip.fragment & h.FRAGMENT_OFFSET) * 8,
            has_more_fragments=(ip.fragment & h.MORE_FRAGMENTS) // h.MORE_FRAGMENTS,
        )
        b.goto(done, packet.fragment_offset != 0)


def _ip6(b: Builder, packet: Place, done: Label) -> None:
    flow, ip = packet.flow, packet.flow.network.view(h.IP6)
    b.emit(Read(ip, packet.network_at, h.IP6.size, done))
    b.fill(flow.source, high=ip.source.high, low=ip.source.low)
    b.fill(flow.destination, high=ip.destination.high, low=ip.destination.low)
    b.fill(flow, tos=ip.version_class_label >> 20, ttl=ip.hop_limit, network_size=h.IP6.size)
    b.fill(
        packet,
        unknown=Unknown.PROTOCOL,
        protocol=ip.next_header,
        length=ip.payload_length + h.IP6.size,
        transport_at=packet.network_at + h.IP6.size,
    )
    b.goto(done, ip.version_class_label >> 28 != 6)
    _lengths(b, packet, ip.payload_length)
    with b.block() as past_extensions:
        with b.loop(MAX_EXTENSION_HEADERS + 1):
            b.goto(past_extensions, packet.protocol.among(TCP, UDP))
            b.goto(past_extensions, ~packet.protocol.among(*_EXTENSIONS))
            _extension(b, packet, done)
        b.goto(done)
    b.fill(flow, protocol=packet.protocol)
    b.set(packet.unknown, Unknown.PORTS)


def _extension(b: Builder, packet: Place, done: Label) -> None:
    at = packet.transport_at
    header = b.read(h.EXTENSION, at, done)
    with b.block() as skipped:
        with b.when(packet.protocol == h.AUTHENTICATION):
            b.fill(packet, is_authenticated=1, transport_at=(header.length + 2) * 4 + at)
            b.goto(skipped)
        with b.when(packet.protocol != h.FRAGMENT):
            b.set(at, (header.length + 1) * 8 + at)
            b.goto(skipped)
        b.set(at, at + h.EXTENSION.size)
        # An atomic fragment is a whole packet (RFC 6946).
        b.goto(skipped, header.fragment & 0xFFF9 == 0)
        b.goto(done, packet.flow.is_fragment != 0)
        b.set(packet.flow.is_fragment, 1)
        b.fill(
            packet,
            fragment_id=header.id,
            fragment_at=at,
            fragment_offset=header.fragment & 0xFFF8,
            has_more_fragments=header.fragment & 1,
        )
        b.goto(done, packet.fragment_offset != 0)
    b.set(packet.protocol, header.next_header)


def _keep_transport(b: Builder, flow: Place) -> None:
    """Copies the transport header. Only a first fragment keeps some payload, for its later ones."""
    with b.block() as done:
        size = b.variable(U64, flow.end - flow.transport_at)
        with b.when((flow.is_fragment == 0) & (size >= ALWAYS_KEPT)):
            b.emit(Read(flow.transport, flow.transport_at, ALWAYS_KEPT, done))
            b.set(flow.transport_size, ALWAYS_KEPT)
            b.goto(done)
        b.limit(size, flow.transport.type_.size)
        b.emit(Read(flow.transport, flow.transport_at, size, done))
        b.set(flow.transport_size, size)


def _transport(b: Builder, packet: Place, done: Label) -> None:
    """Parses the transport header, which a first fragment must hold whole (RFC 1858, RFC 7112)."""
    flow = packet.flow
    _keep_transport(b, flow)
    with b.block() as sized:
        b.set(packet.payload_at, packet.transport_at)
        for protocol, size in _SHORTEST_HEADER.items():
            with b.when(flow.protocol == protocol):
                b.goto(done, flow.transport_size < size)
                stated = (flow.transport.view(h.TCP_HEADER).words >> 4) * 4
                if protocol == TCP:
                    b.goto(done, (stated < size) | (stated + flow.transport_at > flow.end))
                b.set(
                    packet.payload_at, packet.transport_at + (stated if protocol == TCP else size)
                )
                b.goto(sized)


def _icmp(b: Builder, packet: Place, quote: Place, done: Label) -> None:
    flow, kind = packet.flow, packet.flow.transport.view(h.ICMP_HEADER).type
    with b.block() as quotes:
        with b.when((flow.protocol == ICMP) & (flow.family == 4)):
            errors = (_ICMP_UNREACHABLE, _ICMP_EXPIRED, _ICMP_BAD_HEADER)
            b.goto(done, ~kind.among(*errors, _ICMP_QUENCH, _ICMP_REDIRECT))
            b.set(packet.is_icmp_error, 1)
            b.goto(quotes, kind.among(*errors))
        b.goto(done, (flow.protocol != ICMP6) | (flow.family != 6))
        is_discovery = kind.among(_ICMP6_SOLICITATION, _ICMP6_ADVERTISEMENT)
        with b.when(is_discovery & (flow.ttl == 255) & (flow.is_fragment == 0)):
            b.set(packet.finds_neighbour, 1)
        b.goto(done, (kind >= _ICMP6_FIRST_QUERY) & (kind != _ICMP6_REDIRECT))
        b.set(packet.is_icmp_error, 1)
        b.goto(done, (kind == 0) | (kind > _ICMP6_LAST_ERROR))
    b.goto(done, flow.is_fragment != 0)
    _follow_quote(b, packet, quote, done)


def _follow_quote(b: Builder, packet: Place, quote: Place, plain: Label) -> None:
    flow, quoted = packet.flow, quote.flow
    _start(b, quote)
    b.set(quoted.family, flow.family)
    b.set(quote.network_at, packet.transport_at + h.ICMP_HEADER.size)
    _ip(b, quote, plain)
    b.limit(quoted.end, flow.end)
    b.goto(plain, quoted.transport_at + _QUOTED_AT_LEAST > quoted.end)
    # Else a quote of an allowed flow would carry the packet to any address at all.
    b.goto(plain, quoted.source.high != flow.destination.high)
    b.goto(plain, quoted.source.low != flow.destination.low)
    _keep_transport(b, quoted)
    b.set(flow, quoted)
    b.swap(flow.source, flow.destination)
    with b.when(flow.protocol.among(*sorted(WITH_PORTS))):
        ports = flow.transport.view(h.PORTS)
        b.swap(ports.source, ports.destination)
