"""Capacitated facility location with demand that can be split: greedy, then local search."""

import heapq
import math
import time
from collections import Counter
from typing import NamedTuple

from svcbrokerd.netpaas.assignment import Assignment

TRIES = 6
"""A server is moved on trial to this many of the most promising places."""


class Problem(NamedTuple):
    """A facility location problem.

    The facilities are the platforms, and then the existing servers.
    """

    demands: list[int]
    distances: list[list[int | None]]
    """By facility and user; None where there is no path."""
    slots: list[int]
    existing: list[int]
    capacity: int
    """What one new server can send."""
    servers: int
    locations: int


class Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.placed = Counter[int]()
        self.assignment = Assignment(problem.demands, problem.distances)
        self._sites = [at for at, count in enumerate(problem.slots) if count]
        self._roomiest = sorted(self._sites, key=lambda at: -problem.slots[at])

    def run(self, seconds: float = math.inf) -> bool:
        """Searches, and returns False if time ran out while moves still helped.

        Raises TimeoutError if it ran out before there was any answer.
        """
        problem = self.problem
        self.assignment.deadline = time.monotonic() + seconds
        for at, capacity in enumerate(problem.existing, len(problem.slots)):
            self.assignment.grow(at, capacity)
        self._fill()
        try:
            while self._improve():
                self._fill()
            self._trim()
        except TimeoutError:
            return False
        return True

    def _improve(self) -> bool:
        has_moved = False
        for at in list(self.placed):
            # With the locations all taken, a site's servers can only leave it together.
            has_moved |= any(self._move(at, count) for count in sorted({1, self.placed[at]}))
        return has_moved

    def _fill(self) -> None:
        """Adds the server that promises most, in turn. Promises only fall, so few are renewed."""
        problem = self.problem
        queue = [(-math.inf, -1, at) for at in self._sites]
        worths = self.assignment.worths()
        while queue and (count := self.placed.total()) < problem.servers:
            promise, as_of, at = heapq.heappop(queue)
            if self.placed[at] == problem.slots[at]:
                continue
            if as_of != count:
                promise = -self.assignment.most_saved(worths, at, problem.capacity)
                heapq.heappush(queue, (promise, count, at))
            elif not promise:
                return
            elif self._leaves_capacity(at):
                grown = self.assignment.copy()
                grown.grow(at, problem.capacity)
                self.assignment = grown
                self.placed[at] += 1
                worths = self.assignment.worths()
                heapq.heappush(queue, (promise, count, at))

    def _leaves_capacity(self, site: int) -> bool:
        """Whether enough servers for the demand still fit into the locations, if this is one."""
        problem, taken = self.problem, {*self.placed, site}
        if (free := problem.locations - len(taken)) < 0:
            return False
        others = [at for at in self._roomiest if at not in taken][:free]
        capacity = sum(problem.slots[at] for at in (*taken, *others)) * problem.capacity
        return capacity + sum(problem.existing) >= sum(problem.demands)

    def _move(self, source: int, count: int) -> bool:
        problem, capacity = self.problem, count * self.problem.capacity
        left = self.placed - Counter({source: count})
        without = self.assignment.copy()
        without.shrink(source, capacity)
        worths, best, cost = without.worths(), self.assignment.cost(), without.cost()
        bounds = [
            (cost - without.most_saved(worths, at, capacity), at)
            for at in (self._sites if len(left) < problem.locations else left)
            if at != source and left[at] + count <= problem.slots[at]
        ]
        has_moved = False
        for bound, at in heapq.nsmallest(TRIES, bounds):
            if bound >= best:
                break
            trial = without.copy()
            trial.grow(at, capacity)
            if trial.cost() < best:
                best, self.assignment, has_moved = trial.cost(), trial, True
                self.placed = left + Counter({at: count})
        return has_moved

    def _trim(self) -> None:
        """Removes the servers that bring no user nearer."""
        for at in list(self.placed.elements()):
            without = self.assignment.copy()
            without.shrink(at, self.problem.capacity)
            if without.cost() == self.assignment.cost():
                self.assignment = without
                self.placed -= Counter([at])
