"""Finds the boxes that no quote shows: NATs that restore the quotes, and proxies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from flowtrace import packet as p
from flowtrace.changes import ROUTINE
from flowtrace.flow import NEGATIVE_ZERO
from flowtrace.probes import Probe
from flowtrace.replies import EXPIRED
from flowtrace.results import Finding, Hop

_ADDRESSES = ("ip.src", "ip.dst")


class Prober(Protocol):
    """Sends a further probe with these TTLs, and returns the hops."""

    def __call__(
        self, probe: Probe, ttls: Sequence[int], *, is_marked: bool = False, once: bool = False
    ) -> Iterable[Hop]: ...


def from_quotes(hops: Sequence[Hop]) -> list[Finding]:
    """Returns the NATs that the trace's own replies reveal."""
    return _distinct(_destination_nat(hops), _stale_checksum(hops))


def by_probing(probe: Probe, hops: Sequence[Hop], ask: Prober) -> tuple[list[Finding], int]:
    """Returns what replies and further probes reveal, and the last hop with no sign of a NAT."""
    known = from_quotes(hops)
    before = min((each.by for each in known), default=256)
    marked, tested = _restoring_nat(probe, [hop for hop in hops if hop.ttl < before], ask)
    return [*_distinct(*known, marked), *_proxy_or_firewall(probe, hops, ask)], tested


def _distinct(*findings: Finding | None) -> list[Finding]:
    """Keeps the first of the findings that overlap, since one NAT may leave several signs."""
    kept: list[Finding] = []
    for each in filter(None, findings):
        if all(each.by <= other.after or each.after >= other.by for other in kept):
            kept.append(each)
    return kept


def _destination_nat(hops: Sequence[Hop]) -> Finding | None:
    after = 0
    for hop in hops:
        if hop.kind == EXPIRED and hop.address == hop.sent["ip.dst"] and not hop.change("ip.dst"):
            sign = "a router that answers from the destination's address"
            return Finding("nat", "ip.dst", after, hop.ttl, inferred_from=sign)
        if hop.address:
            after = hop.ttl
    return None


def _summed_changes(hop: Hop) -> list[str]:
    """Returns the changed fields that the transport checksum covers."""
    fields = (each.field for each in hop.changes if each.field not in ROUTINE)
    return [each for each in fields if each in (*_ADDRESSES, "ip.proto") or each[:3] != "ip."]


def _stale_checksum(hops: Sequence[Hop]) -> Finding | None:
    """Finds a NAT that restores the address in a quote, but not the checksum, as many do."""
    after = 0
    for hop in hops:
        field = f"{hop.sent.layer}.checksum"
        if hop.quote is None or field not in hop.quote:
            continue
        if field == "udp.checksum" and hop.quote[field] == 0:
            continue
        changed = _summed_changes(hop)
        if not hop.change(field) or (hop.quote.is_whole and hop.quote.has_right_checksum):
            after = hop.ttl
        elif not changed or (hop.quote.is_whole and not set(changed) & set(_ADDRESSES)):
            sign = f"a {field} that does not fit its quote; a faulty box would give one too"
            if not hop.quote.is_whole:
                sign = f"a new {field}; a change in what was not quoted would give one too"
            return Finding("nat", "ip.src", after, hop.ttl, inferred_from=sign)
    return None


def _restoring_nat(probe: Probe, hops: Sequence[Hop], ask: Prober) -> tuple[Finding | None, int]:
    """Finds a NAT that restores quotes wholly, with probes from `MarkedFlow`.

    UDP cannot carry the mark, as it writes every zero as 0xFFFF, so an echo stands in for it.
    """
    routers = [hop for hop in hops if hop.quote and hop.kind == EXPIRED]
    kept = {key: value for key, value in probe.ip.items() if key != "id"}
    tests = [(Probe(ip=kept, layer="icmp"), routers)]
    if probe.is_syn and routers:
        sent = routers[0].sent
        if "ip.flowlabel" in sent:
            kept["flowlabel"] = sent["ip.flowlabel"]
        # With no options, which a box might change along with the checksum.
        bare = Probe(ip=kept, layer="tcp", header={"src": sent["tcp.src"], "dst": sent["tcp.dst"]})
        tests.insert(0, (bare, [hop for hop in routers if "tcp.checksum" in (hop.quote or ())]))
    after = 0
    for test, asked in tests:
        field = f"{test.layer}.checksum"
        for hop in ask(test, [each.ttl for each in asked if each.ttl > after], is_marked=True):
            if hop.quote is None or field not in hop.quote or _summed_changes(hop):
                continue
            if hop.quote[field] == NEGATIVE_ZERO:
                after = hop.ttl
                continue
            carrier = "a SYN" if test.layer == "tcp" else "an ICMP echo"
            sign = (
                f"{carrier} whose checksum was rewritten, though its quote shows no other change;"
                " a box that only recomputes checksums would do that too"
            )
            return Finding("nat", "ip.src", after, hop.ttl, inferred_from=sign), after
    return None, after


def _proxy_or_firewall(probe: Probe, hops: Sequence[Hop], ask: Prober) -> Iterator[Finding]:
    """Finds a middlebox that answers TCP at a distance at which an echo is still under way."""
    last = hops[-1] if hops else None
    if not probe.is_syn or last is None or last.reply is None or last.reply.layer != "tcp":
        return
    for hop in ask(Probe(layer="icmp"), [last.ttl], once=True):
        if hop.kind == EXPIRED and hop.address != last.sent["ip.dst"]:
            after = max((each.ttl for each in hops[:-1] if each.address), default=0)
            sign = (
                f"a {last.kind} at hop {last.ttl}, where an ICMP echo only gets as far as"
                f" {hop.address}; a longer route for ICMP would give that too"
            )
            is_reset = last.reply["tcp.flags"] & p.RST
            yield Finding(
                "firewall" if is_reset else "proxy", "tcp", after, last.ttl, inferred_from=sign
            )
