"""Holds a running service against what the platforms offer now."""

from itertools import pairwise, product

from flowsig import pattern
from flowsig.fpr import traffic
from flowsig.nslp.broker import Placed
from svcbrokerd.domain import End, Infeasible, Segment, Solution, Usage, View
from svcbrokerd.planning.graph import Graph, Link, Terminal
from svcbrokerd.planning.problem import Walk

NAT_PORTS = 2048
"""How many of the egress's ports a NAT gets that names no address."""

_ROUNDING = 1 + 1e-9


def named(end: End) -> str:
    return f"a border to {end.provider}" if end.provider else f"{end.prefix} behind it"


def barred(view: View, segment: Segment) -> dict[str, str]:
    """Returns the platforms whose standing middleboxes would harm the traffic, each
    with the cause."""
    found = {}
    for name, platform in view.platforms.items():
        if changed := [each for each in platform.changes if each in segment.keeps]:
            found[name] = f"the middlebox at {name} changes {changed[0]}"
        elif platform.passes and not pattern.contains(
            pattern.parse_filter(platform.passes), traffic.boxes_of(segment.traffic)
        ):
            found[name] = f"the middlebox at {name} blocks some of the traffic"
    return found


def blocks(graph: Graph, exit: Terminal) -> list[str]:
    """All the configurations that a NAT could get at an exit, booked or not."""
    own, *others = (graph.view.platforms[graph.names[e.platform]].claim_ports for e in exit.stage)
    for ranges in others:
        own = tuple((max(a, c), min(b, d)) for a, b in own for c, d in ranges)
    addresses = [each for each in exit.floating or (exit.attachment.address,) if ":" not in each]
    return [
        f"{address}, PORTS {low}-{low + NAT_PORTS - 1}"
        for address in addresses[:1]
        for first, last in own
        for low in range(first, last - NAT_PORTS + 2, NAT_PORTS)
    ]


def walk_of(graph: Graph, segment: Segment, solution: Solution) -> Walk:
    """Finds a solution's route in this graph, without PMs. Raises Infeasible if it is not there.

    The constraint is `end-point` if no other route between the same ends would do either.
    """
    route = solution.part.route
    first, last = route[0], route[-1]
    entry = _terminal(graph, segment.entry, first.platform, first.ingress, solution.entry_address)
    exit = _terminal(graph, segment.exit, last.platform, last.egress, solution.exit_address)
    entry = _with_siblings(graph, entry, [(e.platform, e.ingress) for e in first.replicas])
    exit = _with_siblings(graph, exit, [(e.platform, e.egress) for e in last.replicas])
    meshes = tuple(
        tuple(_link(graph, *pair) for pair in product(near.stage, far.stage))
        for near, far in pairwise(route)
    )
    walk = Walk(entry, tuple(each[0] for each in meshes), exit, (), meshes)
    own = {e.platform: graph.view.platforms[e.platform] for each in route for e in each.stage}
    for cause in barred(graph.view._replace(platforms=own), segment).values():
        raise Infeasible("invariant", cause)
    most = segment.most_delay
    if most is not None and walk.delay > most + 1e-9:
        raise Infeasible("delay", f"its route takes {walk.delay:g} ms, more than {most:g}")
    return walk


def _terminal(graph: Graph, end: End, platform: str, nic: str, address: str) -> Terminal:
    for terminal in graph.terminals(end):
        if (graph.names[terminal.platform], terminal.attachment.nic) == (platform, nic):
            # The other provider's tunnel still leads to the earlier address.
            if end.provider and terminal.attachment.address != address:
                raise Infeasible("end-point", f"the border at {platform} has another address")
            return terminal
    raise Infeasible("end-point", f"{nic} of {platform} no longer has {named(end)}")


def _with_siblings(graph: Graph, first: Terminal, places: list[tuple[str, str]]) -> Terminal:
    offered = {(graph.names[e.platform], e.attachment.nic): e for e in first.siblings}
    for name, nic in (each for each in places if each not in offered):
        cause = f"no longer shares its floating address with {graph.names[first.platform]}"
        raise Infeasible("replicas", f"{nic} of {name} {cause}")
    return first._replace(siblings=tuple(offered[each] for each in places))


def _link(graph: Graph, near: Placed, far: Placed) -> Link:
    wanted = graph.positions.get(far.platform), near.egress, far.ingress
    for link in graph.links[graph.positions[near.platform]]:
        if (link.target, link.egress.nic, link.ingress.nic) == wanted:
            return link
    raise Infeasible("path", f"the link from {near.platform} to {far.platform} is withdrawn")


def overbooked(graph: Graph, booked: Usage) -> dict[str, str]:
    """The platforms and links that offer less than is booked, each with the cause."""
    found = {}
    for name, cycles in booked.cycles.items():
        platform = graph.view.platforms.get(name)
        if platform and cycles > (platform.capacity - platform.stated_load) * _ROUNDING:
            found[name] = f"{name} offers less capacity than is booked"
    for name, bandwidth in booked.bandwidth.items():
        if bandwidth > graph.widths.get(name, bandwidth) * _ROUNDING:
            found[name] = f"the link {name} offers less bandwidth than is booked"
    return found
