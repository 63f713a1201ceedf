"""The cheapest way to split users' demand over facilities, kept up as their capacities change.

It is the transportation problem, solved by successive shortest paths, in whole numbers. Every
facility has a price, and a user is only ever where distance plus price is least. Two stand-ins keep
supply and demand equal: the facility NOWHERE takes what no other can, and the user IDLE, at no
distance from any facility, takes what is left of each.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Sequence

NOWHERE = -1
IDLE = -1


class Assignment:
    def __init__(self, demands: Sequence[int], distances: Sequence[Sequence[int | None]]) -> None:
        """Starts with all facilities shut.

        `distances[facility][user]` is None where there is no path.
        """
        self.demands = demands
        self.deadline = math.inf
        """A change that is still under way at this time raises TimeoutError, and spoils this copy.
        """
        longest = max((each or 0 for row in distances for each in row), default=0)
        # Dearer than any chain of moves that makes room for a user.
        far = (longest + 1) * (len(distances) + 1)
        self.distances = [[*(2 * far if e is None else e for e in row), 0] for row in distances]
        self.distances.append([*(far for _ in demands), 0])
        self.shares: dict[int, dict[int, int]] = {NOWHERE: {**dict(enumerate(demands)), IDLE: 1}}
        """By open facility and user. NOWHERE has one to spare, so that it is never shut."""
        self._prices = {NOWHERE: 0}
        self._moves: dict[int, dict[int, tuple[int, int]]] = {NOWHERE: {}}
        """Caches the cheapest move from one facility to another: what it adds, and whose it is."""

    def copy(self) -> Assignment:
        other = copy.copy(self)
        other.shares = {at: dict(each) for at, each in self.shares.items()}
        other._moves = {at: dict(each) for at, each in self._moves.items()}
        other._prices = dict(self._prices)
        return other

    def cost(self) -> int:
        return sum(
            self.distances[at][user] * amount
            for at, shares in self.shares.items()
            for user, amount in shares.items()
        )

    def unserved(self) -> list[int]:
        return [user for user in self.shares[NOWHERE] if user != IDLE]

    def worths(self) -> list[int]:
        """What one more unit of each user's demand would cost."""
        worths, floor = [0] * (len(self.demands) + 1), self._prices[NOWHERE]
        for at, shares in self.shares.items():
            for user in shares:
                worths[user] = self.distances[at][user] + self._prices[at] - floor
        return worths

    def most_saved(self, worths: list[int], facility: int, capacity: int) -> int:
        """Returns an upper bound, by duality, on what that much more capacity there would save."""
        offers = zip(worths, self.distances[facility], self.demands, strict=False)
        gains = [
            (worth - distance, demand) for worth, distance, demand in offers if worth > distance
        ]
        saved = 0
        for gain, demand in sorted(gains, reverse=True):
            if demand >= capacity:
                return saved + gain * capacity
            saved, capacity = saved + gain * demand, capacity - demand
        return saved

    def grow(self, facility: int, capacity: int) -> None:
        if facility not in self.shares:
            gains = zip(self.worths(), self.distances[facility], strict=True)
            self._prices[facility] = self._prices[NOWHERE] + max(a - b for a, b in gains)
            self.shares[facility], self._moves[facility] = {}, {}
        self._add(NOWHERE, IDLE, capacity)
        self._push(NOWHERE, facility, capacity)

    def shrink(self, facility: int, capacity: int) -> None:
        self._push(facility, NOWHERE, capacity)
        self._add(NOWHERE, IDLE, -capacity)
        if not self.shares[facility]:
            del self.shares[facility], self._prices[facility], self._moves[facility]

    def _add(self, facility: int, user: int, amount: int) -> None:
        shares = self.shares[facility]
        before = shares.pop(user, 0)
        if before + amount:
            shares[user] = before + amount
        moves, distances = self._moves[facility], self.distances
        if not before:
            here = distances[facility][user]
            for end, move in moves.items():
                moves[end] = min(move, (distances[end][user] - here, user))
        elif not before + amount:
            self._moves[facility] = {end: move for end, move in moves.items() if move[1] != user}

    def _push(self, source: int, target: int, amount: int) -> None:
        while amount:
            if time.monotonic() > self.deadline:
                raise TimeoutError
            steps = self._cheapest_chain(source, target)
            moved = min(amount, *(self.shares[start][user] for start, user, _ in steps))
            for start, user, end in steps:
                self._add(start, user, -moved)
                self._add(end, user, moved)
            amount -= moved

    def _cheapest_chain(self, source: int, target: int) -> list[tuple[int, int, int]]:
        """Runs Dijkstra's algorithm backwards from the target, and sets prices that make each move
        free.
        """
        prices, distances = self._prices, self.distances
        waiting = {at: float("inf") for at, shares in self.shares.items() if shares}
        waiting[target] = 0
        reached: dict[int, int] = {}
        onward: dict[int, tuple[int, int, int]] = {}
        while True:
            end = min(waiting, key=waiting.__getitem__)
            length = reached[end] = int(waiting.pop(end))
            if end == source:
                break
            there, base = distances[end], length + prices[end]
            for start, known in waiting.items():
                move = self._moves[start].get(end)
                if move is None:
                    here = distances[start]
                    move = min([(there[user] - here[user], user) for user in self.shares[start]])
                    self._moves[start][end] = move
                if (through := base + move[0] - prices[start]) < known:
                    waiting[start], onward[start] = through, (start, move[1], end)
            # Many facilities tie, and the source need not wait for them.
            if waiting[source] == length:
                break
        length = int(waiting.get(source, length))
        for at, own in reached.items():
            prices[at] -= length - own
        steps = [onward[source]]
        while steps[-1][2] != target:
            steps.append(onward[steps[-1][2]])
        return steps
