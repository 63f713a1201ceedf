"""From a segment to its solution, with the reasons; or to the constraint that no plan meets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_network
from itertools import pairwise, product

import msgspec

from flowsig import pattern
from flowsig.fpr import traffic
from flowsig.middleboxes import catalogue
from flowsig.nslp.broker import Intent, Part, Placed, WantedPm
from svcbrokerd.domain import End, Infeasible, Segment, Solution, Usage, View
from svcbrokerd.planning import confining, offers, replicas, search, staging
from svcbrokerd.planning.graph import Graph, Terminal
from svcbrokerd.planning.problem import Problem, Walk

_FAR = float("inf")


def traffic_of(intent: Intent) -> tuple[str, ...]:
    try:
        source, destination = (ip_network(each) for each in (intent.source, intent.destination))
        if source.version != destination.version:
            raise ValueError("the end points are of two IP versions")
        boxes = pattern.parse_filter(f"src net {source} and dst net {destination}")
        narrowed = traffic.common_boxes(boxes, pattern.parse_filter(intent.only or "all"))
    except ValueError as error:
        raise Infeasible("end-point", str(error)) from None
    if not narrowed:
        raise Infeasible("end-point", "the filter leaves no traffic between the end points")
    return traffic.texts_of(narrowed)


def segment_of(intent: Intent) -> Segment:
    """Returns the whole service as one segment, from its source to its destination."""
    return Segment(
        End(prefix=intent.source),
        End(prefix=intent.destination),
        traffic_of(intent),
        intent.chain,
        intent.bandwidth,
        intent.packet_size,
        intent.most_delay,
        intent.objective,
        keeps=intent.keeps,
        expectations=intent.expectations or (),
        confined_to=intent.confined_to,
        encrypt=intent.encrypt,
        replicas=intent.replicas,
        replica_mode=intent.replica_mode,
        heartbeat_ms=intent.heartbeat_ms,
    )


def traffic_after(filters: tuple[str, ...], chain: Sequence[WantedPm]) -> tuple[str, ...]:
    """Returns what the traffic looks like once these PMs have rewritten it."""
    for rewriter in filter(None, (catalogue.rewriter(each.as_pm()) for each in chain)):
        filters = traffic.texts_of(rewriter.rewritten(traffic.boxes_of(filters))) or filters
    return filters


def solve(
    view: View, segment: Segment, keep: Solution | None = None, *, may_be_short: bool = False
) -> Solution:
    """Plans a segment, or raises Infeasible.

    With `keep`, it keeps that plan's ends and NAT addresses. With `may_be_short`, a stage may
    lack replicas.
    """
    problem = Problem.of(Graph(view), segment)
    names = problem.graph.names
    if keep is not None:
        first, last = keep.part.route[0], keep.part.route[-1]
        entries = [g for g in problem.entries if _is(names, g, first.platform, first.ingress)]
        exits = [g for g in problem.exits if _is(names, g, last.platform, last.egress)]
        entries = [replicas.in_order(names, each, first) for each in entries]
        exits = [replicas.in_order(names, each, last) for each in exits]
    else:
        entries, exits = replicas.leading(problem.entries), replicas.leading(problem.exits)
    problem = replace(problem, entries=entries, exits=exits)
    is_staged = segment.replicas > 1 or any(each.siblings for each in (*entries, *exits))
    earlier = keep.part.route if keep else ()
    is_staged |= any(each.replicas for each in earlier)

    def best_walk() -> Walk | None:
        if not is_staged:
            return search.best_walk(problem)
        return staging.best_walk(problem, earlier, may_be_short=may_be_short)

    for terminals, end in ((problem.entries, segment.entry), (problem.exits, segment.exit)):
        if not terminals:
            raise Infeasible("end-point", f"no platform that is up has {offers.named(end)}")
    if needing := [each for each in segment.chain if catalogue.needs_address(each)]:
        if segment.exit.provider:
            cause = f"the NAT {needing[0].name} needs the address of the service's last egress"
            raise Infeasible("address", cause)
        exits = [g for g in problem.exits if len(_blocks(problem, g, keep)) >= len(needing)]
        if not exits:
            where = " or ".join(names[each.platform] for each in problem.exits)
            raise Infeasible(
                "address", f"{where} has no {offers.NAT_PORTS} free claim-ports for a NAT"
            )
        problem = replace(problem, exits=exits)
    free, barred = problem.graph.free, offers.barred(view, segment)
    problem.graph.free = [-1.0 if name in barred else free[at] for at, name in enumerate(names)]
    walk = best_walk()
    problem.graph.free = free
    if walk is not None:
        return _solution(problem, segment, walk, keep)
    if barred and (walk := best_walk()):
        members = (names[each] for stage in walk.stages for each in stage)
        causes = (barred[each] for each in members if each in barred)
        cause = next(causes, next(iter(barred.values())))
        raise Infeasible("invariant", f"{cause}, and no route that fits leads round such boxes")
    obstacle = _obstacle(problem, segment) if not search.best_walk(problem) else None
    obstacle = obstacle or replicas.obstacle(problem, segment)
    dead = sorted({" and ".join(sorted(hop[::2])) for hop in view.dead_links})[:3]
    if dead and obstacle.constraint in ("path", "replicas"):
        cause = f"{obstacle}; no probe is answered between {', or '.join(dead)}"
        raise Infeasible(obstacle.constraint, cause)
    raise obstacle


def solve_in_place(view: View, segment: Segment, keep: Solution) -> Solution:
    """Plans on the route of `keep`, whose PMs stay in place. A new PM joins the one ahead of it."""
    problem = Problem.of(Graph(view), segment)
    walk = offers.walk_of(problem.graph, segment, keep)
    earlier = {name: at for at, placed in enumerate(keep.part.route) for name in placed.pms}
    places, hosts = [0], problem.hosts(walk)
    for pm in segment.chain:
        usual = next((at for at in hosts if at >= places[-1]), places[-1])
        new = {"source": 0, "destination": len(walk.links)}.get(pm.near, usual)
        places.append(earlier.get(pm.name, new))
    walk = walk._replace(places=tuple(places[1:]))
    needing = sum(catalogue.needs_address(each) for each in segment.chain)
    if needing and (segment.exit.provider or needing > len(_blocks(problem, walk.exit, keep))):
        raise Infeasible("address", "its last egress has no claim-ports for a NAT")
    if not problem.allows(walk):
        raise Infeasible("capacity", "it does not fit where it runs")
    found = _solution(problem, segment, walk, keep)
    ends, _, *others = found.reasons
    route = " -> ".join(replicas.stage_names(problem, walk))
    stays = f"the route {route} stays, since the service fits there: {walk.delay:g} ms"
    return msgspec.structs.replace(found, reasons=(ends, stays, *others))


def _is(names: list[str], terminal: Terminal, platform: str, nic: str) -> bool:
    return (names[terminal.platform], terminal.attachment.nic) == (platform, nic)


def _blocks(problem: Problem, terminal: Terminal, keep: Solution | None) -> list[str]:
    """The configurations that a NAT could get at an exit, those that `keep` has first."""
    made = offers.blocks(problem.graph, terminal)
    kept = [each for each in keep.usage.blocks if each in made] if keep else []
    booked = problem.graph.view.booked.blocks
    return [*kept, *(each for each in made if each not in booked and each not in kept)]


def _solution(problem: Problem, segment: Segment, walk: Walk, keep: Solution | None) -> Solution:
    names = problem.graph.names
    confining.check_claims(segment)
    if keep is None:
        ends = (*walk.entry.stage, *walk.exit.stage)
        confining.check_ends(problem.graph.view, segment, [names[each.platform] for each in ends])
        replicas.check_any(problem, segment, walk)
    offered, blocks, chain = iter(_blocks(problem, walk.exit, keep)), {}, []
    for pm in segment.chain:
        if catalogue.needs_address(pm):
            pm = msgspec.structs.replace(pm, config=next(offered))
            blocks[pm.config] = 1.0
        chain.append(pm)
    route = tuple(_route(problem, walk))
    bandwidth: dict[str, float] = {}
    for link in filter(
        None, (walk.entry.link, *(each.name for mesh in walk.hops for each in mesh), walk.exit.link)
    ):
        bandwidth[link] = bandwidth.get(link, 0.0) + segment.bandwidth
    cycles = {names[platform]: used for platform, used in problem.cycles(walk).items()}
    return Solution(
        Part(problem.graph.view.provider, tuple(pm.name for pm in chain), route, walk.delay),
        Usage(cycles, bandwidth, blocks),
        tuple(chain),
        walk.entry.attachment.address,
        walk.exit.attachment.address,
        traffic_after(segment.traffic, chain),
        tuple(_reasons(problem, segment, walk, chain)),
    )


def _route(problem: Problem, walk: Walk) -> Iterator[Placed]:
    names, stages = problem.graph.names, walk.stages
    ingresses = {each.platform: each.attachment for each in walk.entry.stage}
    egresses = {each.platform: each.attachment for each in walk.exit.stage}
    for (near, far), mesh in zip(pairwise(stages), walk.hops, strict=True):
        for (here, there), link in zip(product(near, far), mesh, strict=True):
            egresses[here], ingresses[there] = link.egress, link.ingress
    for place, stage in enumerate(stages):
        first, *others = (Placed(names[at], ingresses[at].nic, egresses[at].nic) for at in stage)
        is_active = problem.are_active and 0 < place < len(walk.links)
        yield msgspec.structs.replace(
            first,
            pms=tuple(pm for pm, at in zip(problem.pms, walk.places, strict=True) if at == place),
            replicas=tuple(msgspec.structs.replace(each, is_active=is_active) for each in others),
        )


def _reasons(
    problem: Problem, segment: Segment, walk: Walk, chain: list[WantedPm]
) -> Iterator[str]:
    free, stages, route = problem.graph.free, walk.stages, replicas.stage_names(problem, walk)
    entry, exit = offers.named(segment.entry), offers.named(segment.exit)
    yield f"{route[0]} has {entry}, and {route[-1]} has {exit}"
    aim = "the least delay" if segment.objective == "delay" else "the least of what is still free"
    bound = "" if segment.most_delay is None else f", of at most {segment.most_delay:g}"
    yield f"the route {' -> '.join(route)} takes {aim}: {walk.delay:g} ms{bound}"
    yield from (
        f"{each}, so the route avoids it"
        for each in list(offers.barred(problem.graph.view, segment).values())[:5]
    )
    for wanted, pm, place, demand in zip(
        segment.chain, chain, walk.places, problem.demands, strict=True
    ):
        room = min(free[at] for at in stages[place])
        why = f"it must be near the {pm.near}" if pm.near else "in the chain's order"
        given = f"; it gets {pm.config}" if pm is not wanted else ""
        needs = f"it needs {_rate(demand)} of the {_rate(room)} that are free"
        yield f"{pm.name} is on {route[place]}, {why}: {needs}{given}"
    yield from replicas.reasons(problem, segment, walk)


def _rate(cycles: float) -> str:
    return f"{cycles / 1e6:,.1f} Mcycles/s"


def _obstacle(problem: Problem, segment: Segment) -> Infeasible:
    """Finds the constraint that fails, by adding them one by one."""

    def least_delay(bandwidth: float) -> float:
        relaxed = replace(problem, bandwidth=bandwidth)
        found = search.distances(relaxed, lambda edge: edge.delay)
        return min(
            (found[g.platform] for g in problem.entries if relaxed.has_capacity(g)), default=_FAR
        )

    between = f"from {offers.named(segment.entry)} to {offers.named(segment.exit)}".replace(
        " behind it", ""
    )
    if least_delay(-_FAR) == _FAR:
        return Infeasible("path", f"no links lead {between}")
    if (delay := least_delay(problem.bandwidth)) == _FAR:
        return Infeasible("bandwidth", f"no route {between} has {problem.bandwidth:g} Mbit/s free")
    if delay > problem.most_delay:
        cause = f"the quickest route {between} takes {delay:g} ms, more than {problem.most_delay:g}"
        return Infeasible("delay", cause)
    most = max(problem.graph.free) - problem.forwarding
    for pm, demand in zip(segment.chain, problem.demands, strict=True):
        if demand > most:
            free = f"no platform has more than {_rate(max(most, 0))} to spare"
            return Infeasible("capacity", f"{pm.name} needs {_rate(demand)}, and {free}")
    if any(problem.near) and search.best_walk(replace(problem, near=[""] * len(problem.near))):
        held = ", ".join(pm.name for pm in segment.chain if pm.near)
        return Infeasible("proximity", f"the route's ends have no room for {held}, in that order")
    if problem.most_delay < _FAR and (walk := search.best_walk(replace(problem, most_delay=_FAR))):
        cause = f"the platforms that have room are on a route of {walk.delay:g} ms"
        return Infeasible("delay", f"{cause}, more than {problem.most_delay:g}")
    needed = _rate(sum(problem.demands))
    return Infeasible(
        "capacity",
        f"no route {between} has room for the chain's {needed} in its order, "
        f"and {_rate(problem.forwarding)} on each platform to forward",
    )
