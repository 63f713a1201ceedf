"""Makes frames: from the values of their fields, and as a host's answer to another."""

from collections.abc import Mapping

from flowsig.check.packets.fields import Headers, fields_in, headers_of, values_of
from flowsig.checksum import checksum
from flowsig.compiler import headers as h
from flowsig.pattern import names
from flowsig.pattern.names import DCCP, ICMP, ICMP6, SCTP, TCP, UDP, UDPLITE

SERVER_SEQUENCE = 5000

_MACS = bytes.fromhex("020000000002020000000001")
_HEADER_SIZES = {TCP: 20, UDP: 8, ICMP: 8, ICMP6: 8, UDPLITE: 8, SCTP: 12, DCCP: 12}
_CHECKSUMS = {TCP: 16, UDP: 6, ICMP: 2, ICMP6: 2}
_END_OF_OPTIONS, _NO_OPERATION, _MSS = 0, 1, b"\x02\x04"


def outline(family: int, protocol: int, options: int = 0, payload: int = 0) -> Headers:
    transport_at = h.ETHERNET_SIZE + (h.IP4 if family == 4 else h.IP6).size
    payload_at = transport_at + _HEADER_SIZES.get(protocol, 0) + options
    places = h.ETHERNET_SIZE, transport_at, payload_at, payload_at + payload
    return Headers(family, protocol, *places, has_transport=True, is_icmp_error=False)


def build(family: int, values: Mapping[str, int], payload: bytes = b"") -> bytes:
    """Makes a frame from fields by name, and `mss`. The others get their usual values.

    A `length` adds zeros at the end.
    """
    protocol = values.get("proto", TCP)
    options = _MSS + values["mss"].to_bytes(2) if "mss" in values else b""
    at = outline(family, protocol, len(options), len(payload))
    counted_from = at.network_at if family == 4 else at.transport_at
    end = max(at.end, counted_from + values.get("length", 0))
    frame = bytearray(bytes(at.payload_at - len(options)) + options + payload).ljust(end, b"\0")
    ethertype = h.ETHERTYPE_IP4 if family == 4 else h.ETHERTYPE_IP6
    frame[: at.network_at + 1] = _MACS + ethertype.to_bytes(2) + (b"\x45" if family == 4 else b"`")
    given = {**values, "length": end - counted_from}
    if protocol == TCP:
        frame[at.transport_at + 12] = (at.payload_at - at.transport_at) // 4 << 4
    elif protocol == UDP:
        frame[at.transport_at + 4 : at.transport_at + 6] = (end - at.transport_at).to_bytes(2)
    for name, field in fields_in(at).items():
        field.write(frame, at, given.get(name, field.usual))
    return with_checksums(bytes(frame))


def with_checksums(frame: bytes) -> bytes:
    """Fills in the checksum of IPv4, and that of TCP, UDP or ICMP if the packet is no fragment."""
    at, made = headers_of(frame), bytearray(frame)

    def put(offset: int, start: int, end: int, added: int = 0) -> None:
        made[offset : offset + 2] = bytes(2)
        summed = made[start:end]
        # To UDP, zero would say that there is no checksum (RFC 768).
        zero = (
            0xFFFF
            if not (added or any(summed)) or (start, at.protocol) == (at.transport_at, UDP)
            else 0
        )
        made[offset : offset + 2] = (checksum(summed, added) or zero).to_bytes(2)

    if at.family == 4 and at.network_at + h.IP4.size <= at.transport_at <= len(frame):
        put(at.network_at + h.IP4.offset("checksum"), at.network_at, at.transport_at)
    values = values_of(frame)
    if at.has_transport and at.protocol in _CHECKSUMS and not values.get("mf"):
        pseudo = values["src"] + values["dst"] + at.protocol + at.end - at.transport_at
        start = at.transport_at
        put(start + _CHECKSUMS[at.protocol], start, at.end, pseudo * (at.protocol != ICMP))
    return bytes(made)


def mss_of(frame: bytes) -> int | None:
    headers = headers_of(frame)
    is_tcp = headers.has_transport and headers.protocol == TCP
    options = frame[headers.transport_at + h.TCP_HEADER.size : headers.payload_at] * is_tcp
    while len(options) >= 4 and options[0] != _END_OF_OPTIONS:
        if options.startswith(_MSS):
            return int.from_bytes(options[2:4])
        options = options[1 if options[0] == _NO_OPERATION else max(options[1], 2) :]
    return None


def payload_of(frame: bytes) -> bytes:
    at = headers_of(frame)
    if not at.has_transport:
        return frame[at.transport_at : at.end] if at.family else frame[h.ETHERNET_SIZE :]
    return frame[max(at.payload_at, at.transport_at + _HEADER_SIZES.get(at.protocol, 0)) : at.end]


def is_syn(frame: bytes) -> bool:
    return values_of(frame).get("flags") == h.TCP_SYN


def answer(frame: bytes) -> bytes | None:
    """Makes a host's answer: the next step of a handshake, a datagram turned round, or an echo
    reply.
    """
    at, got, payload = headers_of(frame), values_of(frame), payload_of(frame)
    if not at.has_transport:
        return None
    made = {"src": got["dst"], "dst": got["src"], "proto": at.protocol}
    if "sport" in got:
        made |= {"sport": got["dport"], "dport": got["sport"]}
    if at.protocol == TCP:
        if got["flags"] & (h.TCP_SYN | h.TCP_FIN | h.TCP_RST) != h.TCP_SYN:
            return None
        made |= {"flags": h.TCP_SYN | h.TCP_ACK, "seq": SERVER_SEQUENCE}
        if got["flags"] & h.TCP_ACK:
            made |= {"flags": h.TCP_ACK, "seq": got["ack"]}
        made["ack"], payload = (got["seq"] + 1) % 2**32, b""
    elif at.protocol in h.ECHOES:
        kinds = names.ICMP_TYPES if at.protocol == ICMP else names.ICMP6_TYPES
        if got["icmp-type"] != kinds["echo"]:
            return None
        made |= {name: got[name] for name in ("icmp-id", "icmp-seq")}
        made["icmp-type"] = kinds["echo-reply"]
    elif at.protocol != UDP:
        return None
    return frame[6:12] + frame[:6] + build(at.family, made, payload)[12:]
