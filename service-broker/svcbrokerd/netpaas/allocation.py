"""The Server Location Optimizer: from a forecast of demand to the platforms that get servers."""

import math
from collections import Counter

from flowsig.nslp.netpaas import MAX_SERVERS, Allocate, Answer, Site
from svcbrokerd.domain import Infeasible
from svcbrokerd.netpaas.assignment import IDLE
from svcbrokerd.netpaas.network_map import NetworkMap, Place
from svcbrokerd.netpaas.search import Problem, Search

_KBITS = 1000


def _merged(network_map: NetworkMap, rates: tuple[tuple[str, float], ...]) -> Counter[Place]:
    merged = Counter[Place]()
    for prefix, rate in rates:
        merged[network_map.place(prefix)] += round(rate * _KBITS)
    return merged


def _facilities(network_map: NetworkMap, question: Allocate) -> list[Place]:
    return [
        *((at,) for at in range(len(network_map.names))),
        *_merged(network_map, question.existing),
    ]


def problem_of(network_map: NetworkMap, question: Allocate) -> Problem:
    """States a question as a facility location problem.

    Raises Infeasible if the sums rule it out.
    """
    users, existing = (
        _merged(network_map, question.demands),
        _merged(network_map, question.existing),
    )
    capacity, slots = round(question.bandwidth * _KBITS), network_map.slots(question.cycles)
    needed = max(-((existing.total() - users.total()) // capacity), 0)
    need = f"the demand needs {needed} new servers of {question.bandwidth:g} Mbit/s"
    if needed > (most := question.servers or MAX_SERVERS):
        raise Infeasible("servers", f"{need}, and the limit is {most}")
    if needed > sum(slots):
        raise Infeasible("capacity", f"{need}, and the platforms have room for {sum(slots)}")
    locations = question.locations or len(slots)
    if needed > (free_slots := sum(sorted(slots, reverse=True)[:locations])):
        raise Infeasible(
            "locations", f"{need}; with locations={locations} there is room for {free_slots}"
        )
    distances: list[list[int | None]] = [[] for _ in range(len(slots) + len(existing))]
    facilities = _facilities(network_map, question)
    for user in users:
        for row, facility in zip(distances, facilities, strict=True):
            path = network_map.path(user, facility)
            row.append(None if path is None else path.distance(question.goal))
    demands, servers = list(users.values()), question.servers or needed
    return Problem(demands, distances, slots, list(existing.values()), capacity, servers, locations)


def allocate(network_map: NetworkMap, question: Allocate, seconds: float = math.inf) -> Answer:
    """Places new servers, and books nothing.

    After `seconds` it gives the best that it has found.
    """
    search = Search(problem_of(network_map, question))
    try:
        is_finished = search.run(seconds)
    except TimeoutError:
        cause = f"no answer in {seconds:g} s; ask for fewer, larger servers, or for one region"
        raise Infeasible("time", cause) from None
    users = list(_merged(network_map, question.demands))
    if unserved := search.assignment.unserved():
        lost = next(e for e, _ in question.demands if network_map.place(e) == users[unserved[0]])
        cause = f"the domain is in pieces, and too few servers have a path to {lost}"
        raise Infeasible("path", f"{cause}; more servers or locations may help")
    placed = sorted(search.placed.items())
    if network_map.for_tenant:
        sites = tuple(Site(network_map.names[at], count) for at, count in placed)
        return Answer(sites=sites, is_cut_short=not is_finished)
    facilities, delay = _facilities(network_map, question), 0.0
    sent, carried = Counter[int](), Counter[str]()
    for at, shares in search.assignment.shares.items():
        for user, amount in shares.items():
            if user != IDLE and (path := network_map.path(users[user], facilities[at])):
                sent[at] += amount
                delay += amount * path.delay
                carried.update({link.name: amount for link in path.links()})
    loads = (
        network_map.load(e, carried[e.name] / _KBITS) for links in network_map.links for e in links
    )
    return Answer(
        sites=tuple(
            Site(network_map.names[at], n, bandwidth=sent[at] / _KBITS) for at, n in placed
        ),
        mean_delay=delay / sent.total(),
        worst_link=max(loads, default=0.0),
        is_cut_short=not is_finished,
    )
