"""Claims: addresses, or ports of the host's own addresses, that belong to one service.

A claim does not say whether an action or a PM made it, so both are treated alike.
"""

from collections.abc import Collection, Container, Hashable
from ipaddress import ip_network

from flowsig.nslp.model import ServiceKey
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.ingress import Claim
from flowsig.runtime.settings import FlowstreamSection
from flowstream.host.network import IpAddress

SSH_PORT = 22


class ClaimPool:
    """What the platform's configuration lets services claim."""

    def __init__(self, settings: FlowstreamSection, control_ports: Collection[int]) -> None:
        self._prefixes = [ip_network(each) for each in settings.claim_addresses]
        self._ranges = sorted(settings.claim_ports)
        self._kept = dict.fromkeys(control_ports, "a control port")
        self._kept |= {settings.tunnel_port: "the tunnels' port", SSH_PORT: "the SSH port"}

    def has(self, address: IpAddress) -> bool:
        return any(address in each for each in self._prefixes)

    def check(self, claim: Claim, by_admin: bool) -> None:
        is_granted = by_admin and claim.is_implied
        if claim.ports is None and not (is_granted or self.has(claim.address)):
            raise Refusal(
                f"{claim.address} is neither on {claim.nic} nor among claim-addresses "
                "in [flowstream]"
            )
        for _, (low, high) in sorted(claim.ports or ()):
            for port, what in self._kept.items():
                if low <= port <= high:
                    raise Refusal(f"port {port} of {claim.address} is {what}, and is never claimed")
            for first, last in self._ranges:
                low = last + 1 if first <= low <= last else low
            if low <= high and not is_granted:
                raise Refusal(
                    f"port {low} of {claim.address} is not among claim-ports in [flowstream]"
                )


class Claims:
    """Records which service holds each claim, and refuses one that overlaps another's."""

    def __init__(self) -> None:
        self._held: dict[IpAddress, dict[tuple[Hashable, Claim], ServiceKey]] = {}

    def check(self, claim: Claim, service: ServiceKey, without: Container[ServiceKey] = ()) -> None:
        for (_, other), owner in self._held.get(claim.address, {}).items():
            if owner != service and owner not in without and (what := _contested(claim, other)):
                who = owner if owner.tenant == service.tenant else "another tenant's service"
                raise Refusal(f"{what} is claimed by {who}")

    def take(self, claim: Claim, service: ServiceKey, holder: Hashable) -> None:
        self._held.setdefault(claim.address, {})[holder, claim] = service

    def release(self, claim: Claim, holder: Hashable) -> None:
        held = self._held.get(claim.address, {})
        held.pop((holder, claim), None)
        if not held:
            self._held.pop(claim.address, None)


def _contested(one: Claim, other: Claim) -> str:
    if one.ports is None or other.ports is None:
        return str(one.address)
    for protocol, mine in one.ports:
        for other_protocol, theirs in other.ports:
            if protocol == other_protocol and mine.low <= theirs.high and theirs.low <= mine.high:
                return f"port {max(mine.low, theirs.low)} of {one.address}"
    return ""
