"""What each interface of a share takes, and what it claims, given the addresses that the host
has."""

from collections.abc import Callable, Collection, Iterable, Sequence
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from flowsig.fpr.traffic import common_boxes
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Direction
from flowsig.pattern import Box, Span
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP, WITH_PORTS
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.plan import IpAddress, Plan, ShareInterface
from flowsig.pipeline.traffic_match import TrafficMatch

IsWhole = Callable[[str, IpAddress], bool]
"""Tells whether a NIC lacks an address, in which case a claim takes that address whole."""


class Claim(NamedTuple):
    """An address on a NIC for which a service answers, whole or for some ports."""

    nic: str
    address: IpAddress
    ports: frozenset[tuple[int, Span]] | None
    """The claimed port ranges, each with its protocol. None claims the address whole."""
    is_source: bool = False
    """Whether traffic leaves the route with this address as its source, as a NAT's does."""
    is_implied: bool = False
    """Whether an administrator's service has it without the `claim-` keys."""


def _ports_of(boxes: Collection[Box], address: IpAddress) -> frozenset[tuple[int, Span]]:
    if any(box.protocol.low not in WITH_PORTS for box in boxes):
        raise Refusal(
            f"{address} is the host's own, so only ports of it can be claimed: "
            "name them in an action-filter"
        )
    return frozenset((box.protocol.low, box.destination_ports) for box in boxes)


class IngressMatches:
    """Works out the traffic that each interface of a share takes, and the share's claims."""

    def __init__(self, share: api.Share, plan: Plan, is_whole: IsWhole) -> None:
        self._share, self._is_whole = share, is_whole
        self._may_be_rewritten = plan.rewrites or bool(share.admitted)
        self.claims: list[Claim] = []
        self.hairpins: list[Claim] = []
        self.notes: list[str] = []
        self._swapped = {each.outside for each in plan.interfaces}
        matches = {}
        # Egresses first: an ingress also takes what is addressed to their claims.
        for position, interface in sorted(
            enumerate(plan.interfaces), key=lambda each: not each[1].is_egress
        ):
            try:
                matches[position] = (
                    self._matches(interface, interface.match) if interface.match else {}
                )
            except Refusal as error:
                raise Refusal(f"{interface.title}: {error}") from None
        self.matches = tuple(matches[position] for position in range(len(plan.interfaces)))

    def _matches(self, interface: ShareInterface, match: TrafficMatch) -> dict[bool, TrafficMatch]:
        if interface.claims_address:
            is_whole = self._is_whole(interface.nic, interface.address)
            ports = None if is_whole else _ports_of(match.boxes, interface.address)
            self.claims.append(Claim(interface.nic, interface.address, ports))
            return {True: match}
        share, transit = self._share, list(match.boxes)
        is_confined = interface.is_egress and self._may_be_rewritten and not share.wire
        if not (share.claims or self.claims or (is_confined and share.prefixes)):
            return {False: match}
        claims = self._claims_at(interface, match)
        claimed = common_boxes(transit, addressed_to(claims))
        addresses = addressed_to(each._replace(ports=None) for each in claims)
        transit = [box for box in transit if not any(each.contains(box) for each in addresses)]
        if is_confined and share.prefixes:
            # A PM may say that anything could leave it. Only the tenant's own is let out.
            own = [_prefix_box(each) for each in share.prefixes]
            if not all(any(each.contains(box) for each in own) for box in transit):
                transit = common_boxes(transit, own)
        if tuple(transit) == match.boxes and not claimed:
            return {False: match}
        found = {False: transit, True: claimed}
        return {
            kind: TrafficMatch(match.text, tuple(dict.fromkeys(boxes)))
            for kind, boxes in found.items()
            if boxes
        }

    def _claims_at(self, interface: ShareInterface, match: TrafficMatch) -> list[Claim]:
        def is_met(claim: Claim) -> bool:
            return bool(common_boxes(match.boxes, addressed_to([claim])))

        side = Direction.EGRESS if interface.is_egress else Direction.INGRESS
        wanted = [self._claim(interface, each) for each in self._share.claims if each.side is side]
        made = list(filter(is_met, wanted))
        self.claims += made
        if interface.is_egress:
            return made
        self.notes += (
            f"{interface.title} takes nothing for {each.address}, which a PM stands for"
            for each in wanted
            if each not in made
        )
        others = (each for each in self.claims if each.is_source and each.nic != interface.nic)
        known = (each for each in others if each.address not in self._swapped)
        hairpins = [each._replace(nic=interface.nic) for each in known if is_met(each)]
        self.hairpins += hairpins
        return made + hairpins

    def _claim(self, interface: ShareInterface, wanted: api.Claim) -> Claim:
        address = ip_address(wanted.address)
        if interface.outside and wanted.address == self._share.borrowed:
            address = interface.outside
        if self._is_whole(interface.nic, address):
            return Claim(interface.nic, address, None, interface.is_egress, wanted.is_implied)
        if wanted.ports is None:
            raise Refusal(
                f"{address} is the host's own, so only ports of it can be claimed: "
                "name them in the PM's configuration"
            )
        protocols = (TCP, UDP, ICMP if address.version == 4 else ICMP6)[: 2 + interface.is_egress]
        chosen = (wanted.protocol,) if wanted.protocol else protocols
        ports = frozenset((protocol, Span(*wanted.ports)) for protocol in chosen)
        return Claim(interface.nic, address, ports, interface.is_egress, interface.is_egress)


def addressed_to(claims: Iterable[Claim]) -> Sequence[Box]:
    """Returns the traffic that is sent to the claims.

    Neighbouring addresses, such as those of a NAT's pool, make one box.
    """
    boxes: list[Box] = []
    for claim in sorted(claims, key=lambda each: (each.address.version, int(each.address))):
        number = int(claim.address)
        box = Box.everything(claim.address.version)._replace(destination=Span(number, number))
        if claim.ports is not None:
            boxes += (
                box._replace(protocol=Span(protocol, protocol), destination_ports=span)
                for protocol, span in sorted(claim.ports)
            )
            continue
        low, high = boxes[-1].destination if boxes else (0, -2)
        if high + 1 == number and boxes[-1] == box._replace(destination=Span(low, high)):
            boxes[-1] = box._replace(destination=Span(low, number))
        else:
            boxes.append(box)
    return boxes


def _prefix_box(prefix: str) -> Box:
    network = ip_network(prefix)
    return Box.everything(network.version)._replace(destination=Span.of(network))
