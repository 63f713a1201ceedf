"""Reads what comes back, and finds the probe that it answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsig.checksum import checksum
from flowtrace import packet as p
from flowtrace.packet import Packet

EXPIRED = "time exceeded"
# fmt: off
_ERRORS: dict[tuple[int, int], tuple[str, dict[int, str]]] = {
    (4, 3): ("unreachable", {
        0: "network unreachable", 1: "host unreachable", 2: "protocol unreachable",
        3: "port unreachable", 4: "too big", 9: "prohibited", 10: "prohibited", 13: "prohibited"}),
    (4, 11): ("reassembly timed out", {0: EXPIRED}),
    (4, 12): ("parameter problem", {}),
    (6, 1): ("unreachable", {
        0: "network unreachable", 1: "prohibited", 3: "host unreachable", 4: "port unreachable",
        5: "prohibited", 6: "prohibited"}),
    (6, 2): ("too big", {}),
    (6, 3): ("reassembly timed out", {0: EXPIRED}),
    (6, 4): ("parameter problem", {}),
}
_WEIGHTS = {
    "tcp.seq": 32, "tcp.timestamp": 32, "payload": 32, "ip.flowlabel": 20, "ip.id": 16,
    "tcp.src": 16, "udp.src": 16, "icmp.id": 16, "udp.checksum": 8, "tcp.win": 8, "icmp.seqno": 8,
}
"""For each field, roughly the bits of evidence that a match gives for a probe."""
# fmt: on
_MIN_SCORE = 32
_FLOW = ("ip.dst", "ip.proto", "tcp.dst", "udp.dst")
_OWN_PORT = ("tcp.src", "udp.src", "icmp.id")
_PADDED_QUOTE = 128
_MPLS_STACK = b"\1\1"


@dataclass(frozen=True)
class Reply:
    packet: Packet
    time_ns: int
    kind: str
    quote: Packet | None = None
    """Only an ICMP error has one."""
    labels: tuple[int, ...] = ()
    mtu: int | None = None
    is_damaged: bool = False


def read(data: bytes, time_ns: int) -> Reply | None:
    """Parses a received packet. Returns None if it cannot be a reply."""
    try:
        packet = Packet(data)
        if "payload" not in packet:
            return None
        if packet.layer != "icmp":
            flags = packet.get("tcp.flags")
            return Reply(packet, time_ns, "UDP" if flags is None else p.flag_names(flags))
        if packet["icmp.type"] == p.ECHO_REPLY[packet.version]:
            return Reply(packet, time_ns, "echo reply")
        return _error(packet, time_ns)
    except ValueError:
        return None


def _error(packet: Packet, time_ns: int) -> Reply | None:
    names = _ERRORS.get((packet.version, packet["icmp.type"]))
    if names is None:
        return None
    kind = names[1].get(packet["icmp.code"], names[0])
    quoted, extension = _split(packet)
    quote = Packet(quoted)
    may_be_padded = extension or quote.layer == "tcp"
    if may_be_padded and len(quote.transport) > 12 and not any(quote.transport[8:]):
        # A short quote, filled up with zeros. No TCP header looks like that.
        quote = Packet(quote.data[: 8 - len(quote.transport)])
    mtu = packet["icmp.seqno"] if kind == "too big" else None
    is_damaged = not packet.has_right_checksum
    return Reply(packet, time_ns, kind, quote, _labels(extension), mtu, is_damaged)


def _split(error: Packet) -> tuple[bytes, bytes]:
    """Returns an ICMP error's quote, and the extension of RFC 4884 that may follow it."""
    body: bytes = error["payload"]
    if error.version == 4:
        size = 4 * error.transport[5]
    else:
        size = 8 * error.transport[4] if error["icmp.type"] in (1, 3) else 0
    # Routers older than the RFC give no length, and start at a fixed place (its section 5.5).
    rest = body[_PADDED_QUOTE:]
    if size < _PADDED_QUOTE and len(rest) >= 8 and rest[0] == 0x20 and checksum(rest) == 0:
        return body[: size or _PADDED_QUOTE], rest
    return (body[:size], body[size:]) if size else (body, b"")


def _labels(extension: bytes) -> tuple[int, ...]:
    """Returns the MPLS labels in an ICMP extension (RFC 4950)."""
    objects = extension[4:] if extension[:1] == b"\x20" else b""
    while 4 <= (size := int.from_bytes(objects[:2])) <= len(objects):
        if objects[2:4] == _MPLS_STACK:
            return tuple(int.from_bytes(objects[at : at + 3]) >> 4 for at in range(4, size - 3, 4))
        objects = objects[size:]
    return ()


def candidates(reply: Reply, probes: Sequence[Packet]) -> list[int]:
    """Returns the positions of the probes that fit best. Other traffic fits none."""
    if reply.quote is None:
        scores = [_answer_score(reply.packet, each) for each in probes]
    else:
        scores = [_quote_score(reply.quote, each) for each in probes]
    best = max(scores, default=0)
    return [at for at, score in enumerate(scores) if score == best and best]


def _quote_score(quote: Packet, probe: Packet) -> int:
    same = {
        name for name in (*_WEIGHTS, *_FLOW) if name in probe and quote.get(name) == probe[name]
    }
    score = sum(_WEIGHTS.get(name, 0) for name in same if probe[name])
    goes_same_way = all(name in same for name in _FLOW if name in probe)
    if goes_same_way and same.intersection(_OWN_PORT):
        return 1 + score
    # A fixed payload or number is the same in another run's probes, so it proves nothing.
    drawn = sum(_WEIGHTS.get(name, 0) for name in same & probe.drawn)
    is_cut_short = "payload" not in quote or not quote.is_whole
    needed = _WEIGHTS["ip.id"] if goes_same_way and is_cut_short else _MIN_SCORE
    return score if drawn >= needed else 0


def next_seq(probe: Packet) -> int:
    flags = probe["tcp.flags"]
    size = len(probe["payload"]) + bool(flags & p.SYN) + bool(flags & p.FIN)
    return int(probe["tcp.seq"] + size) % 2**32


def acknowledges(answer: Packet, probe: Packet) -> bool:
    """Returns whether the answer acknowledges the probe. A SYN's data may be left out."""
    numbers = [next_seq(probe)]
    if probe["tcp.flags"] & p.SYN:
        numbers.append((probe["tcp.seq"] + 1) % 2**32)
    return bool(answer["tcp.flags"] & p.ACK) and answer["tcp.ack"] in numbers


def _answer_score(answer: Packet, probe: Packet) -> int:
    layer, is_from_there = probe.layer, answer["ip.src"] == probe["ip.dst"]
    if answer.layer != layer:
        return 0
    if layer == "icmp":
        has_token = bool("payload" in probe.drawn and answer["payload"] == probe["payload"])
        if is_from_there and answer["icmp.id"] == probe["icmp.id"]:
            return 1 + int(answer["icmp.seqno"] == probe["icmp.seqno"]) + 2 * has_token
        return 2 * has_token
    if answer[f"{layer}.dst"] != probe[f"{layer}.src"]:
        return 0
    is_from_there &= answer[f"{layer}.src"] == probe[f"{layer}.dst"]
    if layer == "udp":
        return 1 + int(answer["payload"] == probe["payload"]) if is_from_there else 0
    flags, opens = answer["tcp.flags"], probe["tcp.flags"] & p.SYN
    if acknowledges(answer, probe) and (opens or not flags & p.SYN):
        return 2
    # Anything else on a connection may be the peer's own data, or a repeat.
    return int(is_from_there and bool(flags & p.RST or (opens and flags & p.SYN)))
