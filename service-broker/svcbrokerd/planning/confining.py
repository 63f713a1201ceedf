"""What it takes to confine a service to some prefixes."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network

from flowsig.middleboxes import catalogue
from flowsig.nslp.broker import WantedPm
from flowsig.nslp.model import Direction
from svcbrokerd.domain import Infeasible, Segment, View

Network = IPv4Network | IPv6Network


def covers(outer: Network, inner: Network) -> bool:
    """Whether one prefix holds all of another. Prefixes of different families never do."""
    return outer.prefixlen <= inner.prefixlen and inner.network_address in outer


def is_within(prefix: str, others: Iterable[str]) -> bool:
    """Whether a prefix lies inside one of the others."""
    inner = ip_network(prefix)
    return any(covers(each, inner) for each in map(ip_network, others))


def claimed_sources(chain: Sequence[WantedPm]) -> Iterator[str]:
    """The addresses that the chain's NATs are configured with."""
    for rewriter in filter(None, (catalogue.rewriter(each.as_pm()) for each in chain)):
        yield from (str(each.address) for each in rewriter.claims if each.side is Direction.EGRESS)


def check_claims(segment: Segment) -> None:
    """Checks that a NAT's address lies in the prefixes.

    At a border, no platform's pool vouches for it.
    """
    if segment.confined_to and segment.exit.provider:
        for address in claimed_sources(segment.chain):
            if not is_within(address, segment.confined_to):
                cause = (
                    f"the NAT's address {address} is outside the prefixes of the service's owner"
                )
                raise Infeasible("address", f"{cause}, so it cannot cross a border")


def check_ends(view: View, segment: Segment, ends: Iterable[str]) -> None:
    """Checks that the head and the tail can confine.

    Packets leave only there, so others may be old.
    """
    for name in ends if segment.confined_to else ():
        if name in view.outdated:
            cause = "its release cannot confine the service to its owner's prefixes"
            raise Infeasible("version", f"upgrade {name} first: {cause}")
