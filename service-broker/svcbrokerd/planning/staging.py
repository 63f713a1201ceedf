"""Finds a route whose stages have replicas: A* over (a stage's platforms, PMs placed so far).

A replica has one ingress and one egress, and each must be linked to all replicas on its side. There
are too many such groups to try them all, so a stage is made of the most promising platforms.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, count, product, takewhile
from math import comb
from typing import NamedTuple

from flowsig.nslp.broker import Placed
from flowsig.nslp.model import MAX_REPLICAS
from svcbrokerd.planning import search
from svcbrokerd.planning.graph import Link, Terminal, hops_of
from svcbrokerd.planning.problem import Problem, Walk

_FAR = float("inf")
_MAX_GROUPS = 36
"""The most stages of one size that are tried after another, by one choice of its egresses."""
_LABELS = 2
_EFFORT = 20_000
"""The most links that a search looks at, since the broker hears nobody meanwhile."""
_GREED = 2
"""The way ahead counts so many times for each replica, so that a plan comes before a better one."""
_CHANGE = 1e3
"""What a new platform or a moved PM costs a running service: more than any load or delay."""
_NEW_RANK = 10 * MAX_REPLICAS
_DEAD_LINK, _MISSING = 1.5 * _CHANGE, 4 * _CHANGE

_Column = tuple[Link, ...]
"""The links from all replicas of a stage to one ingress of another platform."""


class _State(NamedTuple):
    cost: float
    walk: Walk
    """The walk so far. Its `exit` counts only at the tail."""
    stage: tuple[int, ...]
    is_tail: bool
    used: float
    seen: frozenset[int]


def best_walk(
    problem: Problem, earlier: Sequence[Placed] = (), *, may_be_short: bool = False
) -> Walk | None:
    """Returns the cheapest walk that it finds, or one that changes little of an `earlier` route.

    With `may_be_short`, a stage may have fewer replicas than are asked for.
    """
    walk = _Search(problem, earlier, may_be_short).run()
    if walk is None and earlier:
        # All small changes are tried first, and in a large domain they may use up the effort.
        return _Search(problem, (), may_be_short).run()
    return walk


class _Search:
    def __init__(self, problem: Problem, earlier: Sequence[Placed], may_be_short: bool) -> None:
        self._problem, self._graph = problem, problem.graph
        positions = problem.graph.positions
        self._ranks = {
            positions[each.platform]: rank
            for first in earlier
            for rank, each in enumerate(first.stage)
            if each.platform in positions
        }
        self._holders = [
            {
                positions[each.platform]
                for first in earlier
                for each in first.stage
                if pm in first.pms and each.platform in positions
            }
            for pm in problem.pms
        ]
        self._sizes = range(problem.replicas, 0 if may_be_short else problem.replicas - 1, -1)
        self._exits = list(filter(problem.has_capacity, problem.exits))
        cheapest = min(map(problem.price, range(len(positions))))
        self._to_exit = search.distances(
            problem,
            lambda edge: (
                problem.edge_cost(edge, edge.delay)
                + cheapest * problem.forwarding * isinstance(edge, Link)
            ),
        )
        rest = accumulate(reversed(problem.demands), initial=0.0)
        self._unplaced = [cheapest * each for each in rest][::-1]
        self._effort = _EFFORT
        self._meshes: dict[tuple[int, ...], list[list[_Column]]] = {}

    def run(self) -> Walk | None:
        problem, order = self._problem, count()
        heap = [(0.0, (0, next(order)), each) for each in self._heads()]
        reached: dict[tuple[object, ...], int] = {}
        while heap and self._effort > 0:
            state = heapq.heappop(heap)[2]
            placed = len(state.walk.places)
            if state.is_tail and placed == len(problem.demands):
                return state.walk
            key = state.stage, state.is_tail, placed, state.used
            reached[key] = reached.get(key, 0) + 1
            if reached[key] > _LABELS:
                continue
            for each in (*self._with_pm(state), *self._onward(state)):
                way = 0.0 if each.is_tail else min(self._to_exit[at] for at in each.stage)
                ahead = way + self._unplaced[len(each.walk.places)]
                hope = each.cost + _GREED * problem.replicas * ahead
                heapq.heappush(heap, (hope, (-len(each.walk.places), next(order)), each))
        done = (e for e in heap if e[2].is_tail and len(e[2].walk.places) == len(problem.demands))
        return best[2].walk if (best := min(done, default=None)) else None

    def _heads(self) -> Iterator[_State]:
        problem = self._problem
        for entry in filter(problem.has_capacity, problem.entries):
            stage = tuple(each.platform for each in entry.stage)
            if all(self._graph.free[at] >= problem.forwarding for at in stage):
                cost = problem.edge_cost(entry, 0.0) + sum(map(self._forwarding_cost, stage))
                walk = Walk(entry, (), entry._replace(delay=0.0), ())
                head = _State(cost, walk, stage, False, problem.forwarding, frozenset(stage))
                yield head
                for exit in self._exits:
                    is_same = {each.platform for each in exit.stage} == head.seen
                    if is_same and exit.platform == entry.platform:
                        yield from self._ending(head, exit)

    def _ending(self, state: _State, exit: Terminal) -> Iterator[_State]:
        walk = state.walk._replace(exit=exit)
        if walk.delay <= self._problem.most_delay + 1e-9:
            cost = state.cost + self._problem.edge_cost(exit, exit.delay)
            yield state._replace(cost=cost, walk=walk, is_tail=True)

    def _forwarding_cost(self, platform: int) -> float:
        # Of the platforms that it has, a service gives up the last standby first.
        rank = self._ranks.get(platform, _NEW_RANK) if self._ranks else 0
        return self._problem.price(platform) * self._problem.forwarding + _CHANGE * rank / _NEW_RANK

    def _with_pm(self, state: _State) -> Iterator[_State]:
        problem, walk = self._problem, state.walk
        pm, place = len(walk.places), len(walk.links)
        if pm == len(problem.demands):
            return
        is_inner = bool(place) and not state.is_tail
        may = {"source": not place, "destination": state.is_tail}.get(
            problem.near[pm], is_inner or problem.end_may_host(len(state.stage))
        )
        used = state.used + problem.demands[pm]
        if may and all(used <= self._graph.free[at] for at in state.stage):
            cost = problem.demands[pm] * sum(map(problem.price, state.stage))
            moves = bool(self._holders[pm]) and self._holders[pm].isdisjoint(state.stage)
            walk = walk._replace(places=(*walk.places, place))
            yield state._replace(cost=state.cost + cost + _CHANGE * moves, walk=walk, used=used)

    def _onward(self, state: _State) -> Iterator[_State]:
        if state.is_tail or "source" in self._problem.near[len(state.walk.places) :]:
            return
        # The last way out must not be used up on the way.
        kept_free = {e.platform for e in self._exits[0].stage} if len(self._exits) == 1 else ()
        for columns in takewhile(lambda _: self._effort > 0, self._columns(state.stage)):
            fresh = [each for each in columns if each[0].target not in state.seen]
            for exit in self._exits:
                ways = ([e for e in fresh if e[0].target == at.platform] for at in exit.stage)
                for group in product(*ways):
                    for tail in self._step(state, group, 0):
                        yield from self._ending(tail, exit)
            inner = [each for each in fresh if each[0].target not in kept_free]
            for size in self._sizes:
                counts = range(size, len(inner) + 1)
                most = max(takewhile(lambda n: comb(n, size) <= _MAX_GROUPS, counts), default=0)  # noqa: B023
                for group in combinations(inner[:most], size):
                    yield from self._step(state, group, self._problem.replicas - size)

    def _step(self, state: _State, group: Sequence[_Column], missing: int) -> Iterator[_State]:
        stage = tuple(each[0].target for each in group)
        mesh = tuple(link for row in zip(*group, strict=True) for link in row)
        self._effort -= len(mesh)
        walk = state.walk
        walk = walk._replace(links=(*walk.links, mesh[0]), meshes=(*walk.meshes, mesh))
        if len(set(stage)) == len(stage) and walk.delay <= self._problem.most_delay + 1e-9:
            cost = state.cost + _MISSING * missing
            cost += sum(self._column_cost(state.stage, each) for each in group)
            yield _State(
                cost, walk, stage, False, self._problem.forwarding, state.seen.union(stage)
            )

    def _column_cost(self, stage: tuple[int, ...], column: _Column) -> float:
        names, tolerated, target = (
            self._graph.names,
            self._graph.view.tolerated_links,
            column[0].target,
        )
        has_dead_link = bool(tolerated) and any(
            hop in tolerated
            for at, link in zip(stage, column, strict=True)
            for hop in hops_of(names[at], link.egress.nic, names[target], link.ingress.nic)
        )
        links = sum(self._problem.edge_cost(each, each.delay) for each in column)
        return links + self._forwarding_cost(target) + _DEAD_LINK * has_dead_link

    def _columns(self, stage: tuple[int, ...]) -> list[list[_Column]]:
        """Lists what all of a stage reach, best first, for each choice of their egresses."""
        if stage in self._meshes:
            return self._meshes[stage]
        problem, graph = self._problem, self._graph
        ways: dict[tuple[int, str], list[list[Link]]] = {}
        for rank, at in enumerate(stage):
            self._effort -= len(graph.links[at])
            for link in filter(problem.has_capacity, graph.links[at]):
                if (
                    graph.free[link.target] >= problem.forwarding
                    and self._to_exit[link.target] < _FAR
                ):
                    ingress = link.target, link.ingress.nic
                    ways.setdefault(ingress, [[] for _ in stage])[rank].append(link)

        def promise(column: _Column) -> tuple[int, float]:
            # Earlier members keep their order, so that the one that has the traffic keeps it.
            target = column[0].target
            load = problem.price(target) * sum(problem.demands)
            cost = self._column_cost(stage, column) + self._to_exit[target] + load
            return self._ranks.get(target, _NEW_RANK), cost

        by_egresses: dict[tuple[str, ...], list[_Column]] = {}
        for column in sorted((e for rows in ways.values() for e in product(*rows)), key=promise):
            by_egresses.setdefault(tuple(each.egress.nic for each in column), []).append(column)
        self._meshes[stage] = list(by_egresses.values())
        return self._meshes[stage]
