"""Whose addresses are whose: the longest prefix decides, and of equal ones ours does."""

from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_network, summarize_address_range

from flowsig import pattern
from flowsig.fpr import traffic
from flowsig.nslp.broker import Registration
from flowsig.runtime.settings import PeerSection
from svcbrokerd.planning.confining import Network, covers


def longest_covering(prefixes: Iterable[str], wanted: Network) -> int | None:
    """Returns the length of the longest prefix that covers the wanted one, or None."""
    found = (each for each in map(ip_network, prefixes) if covers(each, wanted))
    return max((each.prefixlen for each in found), default=None)


def sources_of(filters: tuple[str, ...]) -> Iterator[Network]:
    for box in traffic.boxes_of(filters):
        yield from _networks(box.family, box.source)


def _networks(family: int, span: pattern.Span) -> Iterator[Network]:
    kind = IPv4Address if family == 4 else IPv6Address
    return summarize_address_range(kind(span.low), kind(span.high))


class PeerSources:
    """What one peer may use as a source."""

    def __init__(
        self, name: str, peers: Mapping[str, PeerSection], platforms: Iterable[Registration]
    ) -> None:
        self._name, self.prefixes = name, peers[name].prefixes
        ours = {
            prefix
            for each in platforms
            for prefixes in (each.claim_addresses, *(nic.prefixes for nic in each.attachments))
            for prefix in prefixes
        }
        self._ours = list(map(ip_network, ours))
        self._others = [
            (other, ip_network(each))
            for other in peers
            for each in peers[other].prefixes
            if other != name
        ]

    def objection(self, source: Network) -> str:
        length, section = longest_covering(self.prefixes, source), f"[peer {self._name}]"
        if length is None:
            return f"the source {source} is not within `prefixes` in {section}"
        for each in self._ours:
            if each.prefixlen >= length and each.overlaps(source):
                return (
                    f"the source {source} overlaps our own {each}, despite `prefixes` in {section}"
                )
        for other, each in self._others:
            if each.prefixlen > length and each.overlaps(source):
                return f"the source {source} overlaps {each}, which `prefixes` gives to {other}"
        return ""
