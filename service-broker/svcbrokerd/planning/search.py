"""Finds a route and the PMs' places together: A* over (platform, PMs placed so far).

A route may not pass a platform twice, which makes the problem hard. So each state keeps only its
first few labels (paths that reach it): one in a large domain, and enough in a small one to be near
exact.
"""

import heapq
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, count
from typing import Any

from svcbrokerd.planning.graph import Link, Terminal
from svcbrokerd.planning.problem import Problem, Walk

_FAR = float("inf")
_EFFORT = 1200
"""The search's size: the number of platforms, times the labels that each state keeps."""
_MAX_LABELS = 64

_Trail = tuple[Any, ...]
"""A path so far: the trail before it, and one step.

That is a Terminal, a Link, or None for a PM.
"""


def best_walk(problem: Problem) -> Walk | None:
    labels = max(1, min(_EFFORT // max(len(problem.graph.names), 1), _MAX_LABELS))
    walk = _search(problem, labels)
    if walk is None and problem.most_delay < _FAR:
        # Cheap ways may have crowded out the only one that is quick enough.
        walk = _search(replace(problem, delay_weight=1.0, load_weight=0.0), labels)
    return walk or (_search(problem, 4) if labels < 4 else None)


def distances(problem: Problem, weigh: Callable[[Link | Terminal], float]) -> list[float]:
    """Returns each platform's distance to the nearest exit, by the links that have the
    bandwidth."""
    links, found = problem.graph.links, [_FAR] * len(problem.graph.names)
    heap = sorted(
        (weigh(each), each.platform) for each in problem.exits if problem.has_capacity(each)
    )
    while heap:
        distance, here = heapq.heappop(heap)
        if found[here] == _FAR:
            found[here] = distance
            for link in links[here]:
                if found[link.target] == _FAR and problem.has_capacity(link):
                    heapq.heappush(heap, (distance + weigh(link), link.target))
    return found


def _search(problem: Problem, labels: int) -> Walk | None:
    graph, demands, near, forwarding = (
        problem.graph,
        problem.demands,
        problem.near,
        problem.forwarding,
    )
    free, total, most_delay = graph.free, len(demands), problem.most_delay + 1e-9
    prices = [problem.price(each) for each in range(len(free))]
    cheapest = min(prices, default=0.0)
    unplaced = [cheapest * each for each in accumulate(reversed(demands), initial=0.0)][::-1]
    least_cost = distances(
        problem,
        lambda edge: (
            problem.edge_cost(edge, edge.delay) + cheapest * forwarding * isinstance(edge, Link)
        ),
    )
    least_delay = (
        distances(problem, lambda edge: edge.delay) if most_delay < _FAR else [0.0] * len(free)
    )
    exits: dict[int, list[Terminal]] = {}
    for terminal in filter(problem.has_capacity, problem.exits):
        exits.setdefault(terminal.platform, []).append(terminal)
    leave_head_at = max((at + 1 for at, each in enumerate(near) if each == "source"), default=0)
    stay_from = next((at for at, each in enumerate(near) if each == "destination"), total)
    onward: dict[int, list[tuple[Link, int, float]]] = {}
    reached = [0] * (len(free) * (total + 1) * 2)
    heap: list[tuple[Any, ...]] = []
    order, push = count(), heapq.heappush
    for terminal in filter(problem.has_capacity, problem.entries):
        at = terminal.platform
        if free[at] >= forwarding and least_cost[at] < _FAR:
            cost = problem.edge_cost(terminal, 0.0) + prices[at] * forwarding
            push(heap, (0.0, next(order), cost, at, 0, forwarding, 0.0, 1 << at, ((), terminal)))
    while heap:
        _, _, cost, here, placed, used, delay, seen, trail = heapq.heappop(heap)
        if here < 0:
            return _walk(trail)
        state = (here * (total + 1) + placed) * 2 + (used > forwarding)
        if reached[state] >= labels:
            continue
        reached[state] += 1
        if placed == total:
            for terminal in exits.get(here, ()):
                if delay + terminal.delay <= most_delay:
                    whole = cost + problem.edge_cost(terminal, terminal.delay)
                    push(heap, (whole, next(order), whole, -1, 0, 0, 0, 0, (trail, terminal)))
        elif used + demands[placed] <= free[here] and (placed < stay_from or here in exits):
            more = cost + prices[here] * demands[placed]
            hope = more + least_cost[here] + unplaced[placed + 1]
            rest = (placed + 1, used + demands[placed], delay, seen, (trail, None))
            push(heap, (hope, next(order), more, here, *rest))
        if not leave_head_at <= placed <= stay_from:
            continue
        if here not in onward:
            onward[here] = [
                (
                    link,
                    link.target,
                    problem.edge_cost(link, link.delay) + prices[link.target] * forwarding,
                )
                for link in graph.links[here]
                if problem.has_capacity(link) and free[link.target] >= forwarding
            ]
        for link, there, step in onward[here]:
            if reached[(there * (total + 1) + placed) * 2] >= labels or seen >> there & 1:
                continue
            if (later := delay + link.delay) + least_delay[there] <= most_delay:
                hope = cost + step + least_cost[there] + unplaced[placed]
                moved = (placed, forwarding, later, seen | 1 << there, (trail, link))
                push(heap, (hope, next(order), cost + step, there, *moved))
    return None


def _walk(trail: _Trail) -> Walk:
    steps: list[Any] = []
    while trail:
        trail, step = trail
        steps.append(step)
    exit_, *between, entry = steps
    links: list[Link] = []
    places = []
    for step in reversed(between):
        if step is None:
            places.append(len(links))
        else:
            links.append(step)
    return Walk(entry, tuple(links), exit_, tuple(places))
