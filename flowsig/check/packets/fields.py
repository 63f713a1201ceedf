"""The header fields that users name, and where a frame has them."""

from collections.abc import Callable, Collection
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from flowsig.pattern import Header, names
from flowsig.pattern.names import ICMP, ICMP6, TCP
from flowsig.pm.packet.parse import FLOW, PACKET, Unknown
from flowsig.symbolic.concrete import ConcretePacket, parsed

TCP_FLAGS = {"syn": 2} | names.TCP_FLAGS | {"ece": 64, "cwr": 128}
PROTOCOLS = {name: each[0] for name, each in names.PROTOCOLS.items() if len(each) == 1}


class Headers(NamedTuple):
    """Where a frame's headers start, as the data plane reads it."""

    family: int
    """0 if the frame has no whole IP header."""
    protocol: int
    network_at: int
    transport_at: int
    payload_at: int
    end: int
    has_transport: bool
    is_icmp_error: bool


@lru_cache(1024)
def headers_of(frame: bytes) -> Headers:
    packet = PACKET.unpack(parsed(ConcretePacket(frame)).work[: PACKET.size])
    family = FLOW.unpack(packet["flow"])["family"] if packet["unknown"] < Unknown.ADDRESSES else 0
    return Headers(
        family,
        packet["protocol"],
        packet["network_at"],
        packet["transport_at"],
        packet["payload_at"],
        min(packet["network_at"] + packet["length"], len(frame)),
        bool(family) and packet["unknown"] == Unknown.NOTHING,
        bool(packet["is_icmp_error"]),
    )


class Field(NamedTuple):
    name: str
    header: Header
    offset: int
    """Where the field starts, in bits from the start of its header."""
    bits: int
    family: int = 0
    """The IP version that has the field, or 0 for both."""
    protocols: tuple[int, ...] = ()
    """The protocols that have the field. Empty for any."""
    usual: int = 0
    """What a packet has if nothing is said."""
    show: Callable[[int], str] = str

    def is_in(self, headers: Headers) -> bool:
        if not headers.family or self.family not in (0, headers.family):
            return False
        return not self.protocols or (headers.has_transport and headers.protocol in self.protocols)

    def read(self, frame: bytes, headers: Headers) -> int:
        place, shift = self._place(headers)
        return int.from_bytes(frame[place]) >> shift & (1 << self.bits) - 1

    def write(self, frame: bytearray, headers: Headers, value: int) -> None:
        place, shift = self._place(headers)
        rest = int.from_bytes(frame[place]) & ~((1 << self.bits) - 1 << shift)
        frame[place] = (rest | value << shift).to_bytes(place.stop - place.start)

    def _place(self, headers: Headers) -> tuple[slice, int]:
        start = headers.network_at if self.header is Header.NETWORK else headers.transport_at
        end = self.offset + self.bits
        return slice(start + self.offset // 8, start + (end + 7) // 8), -end % 8


def protocol_name(number: int) -> str:
    return next((name for name, each in PROTOCOLS.items() if each == number), str(number))


def _flags(value: int) -> str:
    return ",".join(name for name, bit in TCP_FLAGS.items() if value & bit) or "none"


def _address(family: int, name: str, offset: int, usual: str) -> Field:
    kind, bits = (IPv4Address, 32) if family == 4 else (IPv6Address, 128)
    return Field(name, _IP, offset, bits, family, (), int(kind(usual)), lambda n: str(kind(n)))


_IP, _NEXT = Header.NETWORK, Header.TRANSPORT
_PORTED, _ICMPS = tuple(sorted(names.WITH_PORTS)), (ICMP, ICMP6)

ALL = (
    _address(4, "src", 96, "198.18.0.2"),
    _address(6, "src", 64, "fd00:18::2"),
    _address(4, "dst", 128, "198.19.0.2"),
    _address(6, "dst", 192, "fd00:19::2"),
    Field("proto", _IP, 72, 8, 4, usual=TCP, show=protocol_name),
    Field("proto", _IP, 48, 8, 6, usual=TCP, show=protocol_name),
    Field("sport", _NEXT, 0, 16, 0, _PORTED, 40000),
    Field("dport", _NEXT, 16, 16, 0, _PORTED, 80),
    Field("flags", _NEXT, 104, 8, 0, (TCP,), TCP_FLAGS["syn"], _flags),
    Field("seq", _NEXT, 32, 32, 0, (TCP,)),
    Field("ack", _NEXT, 64, 32, 0, (TCP,)),
    Field("window", _NEXT, 112, 16, 0, (TCP,), 65535),
    Field("icmp-type", _NEXT, 0, 8, 0, (ICMP,), names.ICMP_TYPES["echo"]),
    Field("icmp-type", _NEXT, 0, 8, 0, (ICMP6,), names.ICMP6_TYPES["echo"]),
    Field("icmp-code", _NEXT, 8, 8, 0, _ICMPS),
    Field("icmp-id", _NEXT, 32, 16, 0, _ICMPS),
    Field("icmp-seq", _NEXT, 48, 16, 0, _ICMPS),
    Field("ttl", _IP, 64, 8, 4, usual=64),
    Field("ttl", _IP, 56, 8, 6, usual=64),
    Field("dscp", _IP, 8, 6, 4),
    Field("dscp", _IP, 4, 6, 6),
    Field("ecn", _IP, 14, 2, 4),
    Field("ecn", _IP, 10, 2, 6),
    Field("id", _IP, 32, 16, 4),
    Field("df", _IP, 49, 1, 4),
    Field("mf", _IP, 50, 1, 4),
    Field("offset", _IP, 51, 13, 4),
    Field("flow-label", _IP, 12, 20, 6),
    Field("length", _IP, 16, 16, 4),
    Field("length", _IP, 32, 16, 6),
)
FIELDS = {one.name: tuple(each for each in ALL if each.name == one.name) for one in ALL}
"""The fields by name. A name may stand for several, of which a packet has at most one."""


def fields_in(headers: Headers) -> dict[str, Field]:
    return {each.name: each for each in ALL if each.is_in(headers)}


def family_of(names: Collection[str]) -> int:
    """Returns the IP version of a packet that has the fields of these names."""
    return 4 if "id" in names else 6


def values_of(frame: bytes) -> dict[str, int]:
    headers = headers_of(frame)
    return {name: each.read(frame, headers) for name, each in fields_in(headers).items()}
