"""Compares replies with their probes, and bounds the place of each change."""

from collections.abc import Iterator, Sequence
from typing import Literal

from flowtrace import packet as p
from flowtrace.packet import Packet
from flowtrace.replies import EXPIRED, Reply, acknowledges
from flowtrace.results import Change, Finding, Hop

ROUTINE = ("ip.ttl", "ip.checksum", "tcp.checksum", "udp.checksum", "icmp.checksum")
"""Every router changes the first two, and the others follow from other changes."""
_VARYING = ("ip.id", "tcp.seq", "tcp.win", "icmp.seqno", "payload")
"""These differ from probe to probe, so one new value cannot be compared with the next."""
_SHORT_QUOTE = 8


def hop_of(ttl: int, sent: Packet, sent_ns: int, reply: Reply) -> Hop:
    quote = None if reply.is_damaged else reply.quote
    return Hop(
        ttl,
        sent,
        address=reply.packet["ip.src"],
        rtt_ms=max(reply.time_ns - sent_ns, 0) / 1e6,
        kind=reply.kind,
        reply=reply.packet,
        quote=quote,
        quoted="damaged" if reply.is_damaged else _extent(quote),
        changes=tuple(between(sent, quote)) if quote else (),
        is_last=reply.kind != EXPIRED,
        labels=reply.labels,
        mtu=reply.mtu,
    )


def _extent(quote: Packet | None) -> Literal["full", "partial", "short"] | None:
    if quote is None:
        return None
    if quote.is_whole:
        return "full"
    return "partial" if len(quote.transport) > _SHORT_QUOTE else "short"


def between(sent: Packet, quote: Packet) -> Iterator[Change]:
    """Yields the differences between a probe and a router's quote of it."""
    has_other_options = False
    for field in {**sent, **quote}:
        if quote.layer != sent.layer and not field.startswith("ip."):
            continue
        old, new = sent.get(field), quote.get(field)
        if field == "payload" and not quote.is_whole:
            differs = new is not None and not sent[field].startswith(new)
        else:
            differs = quote.shows(field) and old != new
        if differs:
            has_other_options |= p.is_option(field)
            yield Change(field, old, new)
    is_rearranged = quote.layer == sent.layer and quote.option_bytes not in (
        None,
        sent.option_bytes,
    )
    if is_rearranged and not has_other_options:
        yield Change("tcp.options", sent.option_bytes, quote.option_bytes)


class Locator:
    """Takes the hops in order, and remembers where each field was last seen, and how."""

    def __init__(self) -> None:
        self._hops: list[Hop] = []
        self._standing: dict[str, Change] = {}

    def add(self, hop: Hop) -> list[Finding]:
        found = list(self._quoted(hop) if hop.quote else self._answered(hop))
        self._hops.append(hop)
        return found

    def _last_to_show(self, field: str) -> int:
        return max((hop.ttl for hop in self._hops if _shows(hop, field)), default=0)

    def _quoted(self, hop: Hop) -> Iterator[Finding]:
        for field in dict.fromkeys([*(each.field for each in hop.changes), *self._standing]):
            if field in ROUTINE or not _shows(hop, field):
                continue
            before, now = self._standing.pop(field, None), hop.change(field)
            if now:
                self._standing[field] = now
            if before and now and (field in _VARYING or before.new == now.new):
                continue
            original = hop.sent.option_bytes if field == "tcp.options" else hop.sent.get(field)
            old, new = before.new if before else original, now.new if now else original
            after = self._last_to_show(field)
            if old is None or new is None:
                yield Finding(
                    "added" if old is None else "removed", field, after, hop.ttl, old, new
                )
            else:
                yield Finding("changed", field, after, hop.ttl, old, new)

    def _answered(self, hop: Hop) -> Iterator[Finding]:
        if hop.reply is None or hop.quoted:
            return
        for change, sign in _echoed(hop.sent, hop.reply):
            if change.old != change.new and change.field not in self._standing:
                field, after = change.field, self._last_to_show(change.field)
                yield Finding("changed", field, after, hop.ttl, change.old, change.new, sign)


def _shows(hop: Hop, field: str) -> bool:
    if field == "tcp.options" and any(p.is_option(each.field) for each in hop.changes):
        return hop.change(field) is not None
    return hop.quote is not None and (hop.quote.shows(field) or hop.change(field) is not None)


def _echoed(sent: Packet, answer: Packet) -> Iterator[tuple[Change, str]]:
    """Yields the fields of a probe that its answer repeats, each with the evidence in words."""
    caveat = "; the change may also be on the way back"
    yield Change("ip.dst", sent["ip.dst"], answer["ip.src"]), "the answer's source" + caveat
    if sent.layer == "icmp" and sent["icmp.type"] == p.ECHO_REQUEST[sent.version]:
        for field in ("icmp.id", "icmp.seqno", "payload"):
            yield Change(field, sent[field], answer[field]), "the echo reply" + caveat
    if sent.layer != "tcp":
        return
    yield Change("tcp.dst", sent["tcp.dst"], answer["tcp.src"]), "the answer's source" + caveat
    if not sent["tcp.flags"] & p.SYN or not answer["tcp.flags"] & p.ACK:
        return
    if not acknowledges(answer, sent):
        taken = 1 + (len(sent["payload"]) if answer["tcp.flags"] & p.RST else 0)
        arrived = (answer["tcp.ack"] - taken) % 2**32
        yield Change("tcp.seq", sent["tcp.seq"], arrived), "the answer's acknowledgement" + caveat
    stamps = sent.get("tcp.timestamp"), answer.get("tcp.timestamp")
    if isinstance(stamps[0], tuple) and isinstance(stamps[1], tuple):
        change = Change("tcp.timestamp", stamps[0], (stamps[1][1], stamps[0][1]))
        yield change, "the answer's timestamp echo" + caveat


def locate(hops: Sequence[Hop]) -> list[Finding]:
    locator = Locator()
    return [finding for hop in hops for finding in locator.add(hop)]
