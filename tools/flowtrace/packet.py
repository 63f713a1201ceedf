"""The fields of an IP packet, which may be cut short anywhere behind its IP header."""

import struct
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from typing import Any

from flowsig.checksum import checksum

ICMP, TCP, UDP, ICMP6 = 1, 6, 17, 58
FIN, SYN, RST, ACK = 1, 2, 4, 16
TCP_FLAGS = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")
ECHO_REQUEST, ECHO_REPLY = {4: 8, 6: 128}, {4: 0, 6: 129}

Layout = dict[str, int]
"""Names and widths in bits, in the order of the wire."""

# fmt: off
IP_HEADERS: dict[int, Layout] = {
    4: {"version": 4, "hlen": 4, "dscp": 6, "ecn": 2, "length": 16, "id": 16, "flags": 3,
        "offset": 13, "ttl": 8, "proto": 8, "checksum": 16, "src": 32, "dst": 32},
    6: {"version": 4, "dscp": 6, "ecn": 2, "flowlabel": 20, "length": 16, "proto": 8, "ttl": 8,
        "src": 128, "dst": 128},
}
HEADERS: dict[str, Layout] = {
    "tcp": {"src": 16, "dst": 16, "seq": 32, "ack": 32, "hlen": 4, "reserved": 4, "flags": 8,
            "win": 16, "checksum": 16, "urg": 16},
    "udp": {"src": 16, "dst": 16, "length": 16, "checksum": 16},
    "icmp": {"type": 8, "code": 8, "checksum": 16, "id": 16, "seqno": 16},
}
OPTION_KINDS = {"mss": 2, "wscale": 3, "sackp": 4, "sack": 5, "timestamp": 8, "md5": 19, "ao": 29,
                "mptcp": 30, "tfo": 34}
# fmt: on
_OPTION_NAMES = {kind: name for name, kind in OPTION_KINDS.items()}
_LAYERS = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMP6: "icmp"}
_FRAGMENT = 44
_EXTENSION_HEADERS = (0, 43, _FRAGMENT, 60)


def size_of(layout: Layout) -> int:
    return sum(layout.values()) // 8


def pack(layout: Layout, values: Mapping[str, int]) -> bytes:
    number = 0
    for name, bits in layout.items():
        number = number << bits | values.get(name, 0)
    return number.to_bytes(size_of(layout))


def _unpack(layout: Layout, data: bytes) -> Iterator[tuple[str, int]]:
    """Yields as many of a header's fields as the data hold."""
    data = data[: size_of(layout)]
    number, left = int.from_bytes(data), 8 * len(data)
    for name, bits in layout.items():
        left -= bits
        if left < 0:
            return
        yield name, number >> left & (1 << bits) - 1


def pseudo_header(source: str, destination: str, protocol: int, size: int) -> bytes:
    """Returns bytes with the same sum as the pseudo-header, for either IP version."""
    if protocol == ICMP:
        return b""
    return ip_address(source).packed + ip_address(destination).packed + _words(protocol, size)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"!{len(numbers)}I", *numbers)


def is_option(field: str) -> bool:
    layer, _, name = field.partition(".")
    return layer == "tcp" and name not in HEADERS["tcp"]


class Packet(Mapping[str, Any]):
    """Maps names such as `tcp.seq` to values. Raises ValueError without a whole IP header."""

    def __init__(self, data: bytes, drawn: frozenset[str] = frozenset()) -> None:
        self.drawn = drawn
        """The fields of a probe that have random values."""
        self.version = data[0] >> 4 if data else 0
        layout = IP_HEADERS.get(self.version)
        if layout is None or len(data) < size_of(layout):
            raise ValueError("no IP header")
        self._fields: dict[str, Any] = {f"ip.{k}": v for k, v in _unpack(layout, data)}
        for name in ("ip.src", "ip.dst"):
            self._fields[name] = str(ip_address(self[name].to_bytes(layout["src"] // 8)))
        fixed = size_of(layout)
        start = 4 * self["ip.hlen"] if self.version == 4 else fixed
        if not fixed <= start <= len(data):
            raise ValueError("no IP header")
        size = self["ip.length"] + (0 if self.version == 4 else fixed)
        self.data = data[:size] if size >= start else data
        self.is_whole = len(self.data) == size
        self.protocol: int = self["ip.proto"]
        is_later_fragment = bool(self.get("ip.offset"))
        while self.version == 6 and self.protocol in _EXTENSION_HEADERS:
            header = self.data[start : start + 8]
            if len(header) < 8:
                break
            is_later_fragment |= self.protocol == _FRAGMENT and int.from_bytes(header[2:4]) > 7
            start += 8 if self.protocol == _FRAGMENT else 8 + 8 * header[1]
            self.protocol = header[0]
        if start > fixed:
            self._fields["ip.options"] = self.data[fixed:start]
        self.transport = self.data[start:]
        self.layer = "" if is_later_fragment else _LAYERS.get(self.protocol, "")
        self.option_bytes: bytes | None = None
        """TCP's options as bytes, or None unless all of them are there."""
        if self.layer:
            self._read_transport()

    def _read_transport(self) -> None:
        layout = HEADERS[self.layer]
        self._fields |= {f"{self.layer}.{k}": v for k, v in _unpack(layout, self.transport)}
        fixed = size_of(layout)
        end = max(fixed, 4 * self.get("tcp.hlen", 0))
        self._read_options(self.transport[fixed:end])
        if len(self.transport) >= end:
            self._fields["payload"] = self.transport[end:]
            if self.layer == "tcp":
                self.option_bytes = self.transport[fixed:end]

    def _read_options(self, data: bytes) -> None:
        while len(data := data.lstrip(b"\1")) >= 2 and data[0] and 2 <= data[1] <= len(data):
            kind, body, data = data[0], data[2 : data[1]], data[data[1] :]
            name = first = f"tcp.{_OPTION_NAMES.get(kind, f'option{kind}')}"
            count = 1
            while name in self._fields:
                count += 1
                name = f"{first}#{count}"
            self._fields[name] = _option_value(first, body)

    def shows(self, field: str) -> bool:
        """Returns whether enough is there to tell the field's value, or its absence."""
        if field == "payload":
            return self.is_whole and field in self
        if field in self or field == "ip.options":
            return True
        return is_option(field) and self.option_bytes is not None

    @property
    def has_right_checksum(self) -> bool:
        """Whether the transport checksum is right. The packet must be whole."""
        size = len(self.transport)
        pseudo = pseudo_header(self["ip.src"], self["ip.dst"], self.protocol, size)
        return checksum(pseudo + self.transport) == 0

    def __getitem__(self, field: str) -> Any:
        return self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bytes__(self) -> bytes:
        return self.data

    def __repr__(self) -> str:
        return f"Packet({self._fields})"


def _option_value(field: str, body: bytes) -> object:
    match field, len(body):
        case ("tcp.mss", 2) | ("tcp.wscale", 1):
            return int.from_bytes(body)
        case "tcp.sackp", 0:
            return True
        case ("tcp.timestamp", 8) | ("tcp.sack", 8 | 16 | 24 | 32):
            return struct.unpack(f"!{len(body) // 4}I", body)
    return body


def flag_names(flags: int) -> str:
    return "+".join(name for bit, name in enumerate(TCP_FLAGS) if flags >> bit & 1) or "none"
