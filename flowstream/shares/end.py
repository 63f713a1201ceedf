"""Works out what a share needs as a replica of a head or a tail."""

import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_address, ip_network

from flowsig.nslp.model import ActionKind, Direction
from flowsig.nslp.platform_api import Share
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.ingress import Claim
from flowsig.pipeline.plan import Plan
from flowstream.ends.bird import Announced
from flowstream.ends.keepalived import Floating
from flowstream.ends.roles import EndShare, Outer
from flowstream.host.network import Endpoint, IpAddress
from flowstream.maps.interfaces import InterfaceRow
from flowstream.programs.enums import Spreading
from flowstream.replicas.paths import spreading_over
from flowstream.replicas.sessions import Link, probe_row
from flowstream.replicas.siblings import key_of

_PLAIN_NIC = re.compile(r"\w[\w.-]*", re.ASCII)
"""Other characters may have a meaning in keepalived's or BIRD's configuration."""


def floating_addresses(share: Share) -> set[IpAddress]:
    return {ip_address(each.address) for each in share.fpro.actions_of(ActionKind.FLOATING)}


def sibling_links(share: Share, plan: Plan) -> Iterator[Link]:
    """Yields the links to the other replicas that have this generation."""
    loaded = {each.platform for stage in share.stages for each in stage}
    for position, interface in enumerate(plan.interfaces):
        for each in share.siblings:
            if each.interface == interface.name and each.platform in loaded:
                ends = Endpoint(interface.nic, interface.address, ip_address(each.address))
                yield Link(position, 0, each.platform, probe_row(ends))


def with_siblings(
    share: Share, plan: Plan, rows: tuple[InterfaceRow, ...]
) -> tuple[InterfaceRow, ...]:
    """Has the outer interfaces of an end with active replicas hand packets to their owners."""
    names = {share.fpro.platform.name, *(each.platform for each in share.siblings)}
    inward = spreading_over(e for stage in share.stages for e in stage if e.platform in names)
    if inward is Spreading.NONE:
        return rows
    hides_clients = any(e.side is Direction.EGRESS for pm in plan.modules for e in pm.claims)
    outer = {each.interface for each in share.siblings}
    return tuple(
        row._replace(
            siblings=key_of(share.topology, interface.nic, interface.address),
            spreading=Spreading.BY_EXIT if row.is_egress and hides_clients else inward,
        )
        if interface.name in outer
        else row
        for interface, row in zip(plan.interfaces, rows, strict=True)
    )


def end_of(share: Share, plan: Plan, claims: Sequence[Claim]) -> EndShare | None:
    """Returns None for a share that is no replica of an end. Raises Refusal if it is unsafe."""
    actions = share.fpro.actions_of(ActionKind.FLOATING)
    announcing = share.fpro.actions_of(ActionKind.ANNOUNCE)
    if not (actions or announcing or share.siblings):
        return None
    if share.wire:
        raise Refusal("the ends of a wire can have no replicas, since two wires would make a loop")
    if (announcing or (actions and not share.may_float)) and not share.by_admin:
        raise Refusal("only an administrator's service may have `floating` or `announce`")
    outer, routers, routes = [], [], list[Announced]()
    for interface in plan.interfaces:
        nic, own = interface.nic, interface.address
        peers = [ip_address(e.address) for e in share.siblings if e.interface == interface.name]
        addresses = [ip_address(e.address) for e in actions if e.interface == interface.name]
        prefixes = [ip_network(e.prefix) for e in announcing if e.interface == interface.name]
        addresses.sort(key=lambda each: each.version != own.version)
        if any(each.version != own.version for each in (*peers, *addresses[:1])):
            raise Refusal(f"{interface.title}: its replicas' addresses must be of one family")
        if (addresses or prefixes) and not peers:
            raise Refusal(
                f"{interface.title}: `floating` and `announce` are for the outer side of a head "
                "or a tail that has a replica"
            )
        if (addresses or prefixes) and not _PLAIN_NIC.fullmatch(nic):
            raise Refusal(f"{interface.title}: keepalived and BIRD cannot be given the name {nic}")
        if addresses:
            routers.append(Floating(nic, own, tuple(addresses), tuple(peers), share.heartbeat_ms))
        routes += (Announced(nic, own, each, share.heartbeat_ms) for each in prefixes)
        if peers:
            outer.append(Outer(nic, own, tuple(peers)))
    for each in claims:
        if each.ports is not None and each.address not in floating_addresses(share):
            raise Refusal(
                f"{each.address} is this host's own, so no other replica could take it over; "
                "use a floating address, or one that no host has"
            )
    return EndShare(
        share.topology,
        tuple(outer),
        tuple(routers),
        tuple(routes),
        tuple((each.nic, each.address) for each in claims if each.ports is None),
        frozenset((each.nic, each.address) for each in plan.interfaces),
    )
