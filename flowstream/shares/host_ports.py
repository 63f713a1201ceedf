"""Lets NATs share the host's address: it tells them which ports the host's own sockets have."""

import time
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import IPv4Address

from flowsig.pattern.names import ICMP, TCP, UDP
from flowsig.pipeline.graph import SharedEgress
from flowsig.pipeline.ingress import Claim
from flowsig.pipeline.plan import Plan
from flowsig.pm import host_ports
from flowstream.host import ports
from flowstream.host.netlink import u32
from flowstream.maps.pins import Pins

_MIN_PAUSE, _PAUSE_A_SECOND_OF_WORK = 0.9, 50


def with_shared_egresses(plan: Plan, claims: Iterable[Claim]) -> Plan:
    """Has an administrator's tail look after the host's traffic, if no PM of its own does."""
    # Only a NAT's pool has the identifiers of pings.
    shared = tuple(
        SharedEgress(position, int(claim.address), span)
        for claim in claims
        for protocol, span in claim.ports or ()
        if protocol == ICMP and isinstance(claim.address, IPv4Address)
        for position, interface in enumerate(plan.interfaces)
        if interface.is_egress and (interface.nic, interface.address) == (claim.nic, claim.address)
    )
    if not shared or any(each.shares_ports for each in plan.modules):
        return plan
    return replace(plan, chain=plan.chain._replace(shared_egresses=shared))


def reserve(claims: Iterable[Claim], *, is_dry_run: bool = False) -> None:
    """Keeps the host from drawing the ports that an administrator's NAT has of its address."""
    claimed = (each for claim in claims if claim.is_implied for each in claim.ports or ())
    if spans := [span for protocol, span in claimed if protocol in (TCP, UDP)]:
        ports.reserve(spans, is_dry_run=is_dry_run)


class HostPorts:
    """Keeps the table HOST_PORTS up to date, while some share reads it."""

    def __init__(self, pins: Pins) -> None:
        self._table = pins[host_ports.HOST_PORTS]
        self._holders: set[int] = set()
        self._due = 0.0

    def take(self, holder: int, plan: Plan) -> None:
        if plan.chain.shared_egresses or any(each.shares_ports for each in plan.modules):
            self._due *= bool(self._holders)
            self._holders.add(holder)
            self.follow()

    def release(self, holder: int) -> None:
        self._holders.discard(holder)

    def follow(self) -> None:
        """Reads the host's sockets anew, if that is due."""
        started = time.monotonic()
        if self._holders and started >= self._due:
            self._table[u32(0)] = host_ports.row_of(ports.in_use())
            now = time.monotonic()
            self._due = now + max(_MIN_PAUSE, (now - started) * _PAUSE_A_SECOND_OF_WORK)
