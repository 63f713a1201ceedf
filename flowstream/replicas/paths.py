"""The link states of one topology, and the path that every platform derives from them.

Each platform states which of its own links are up, and passes on the newest that it has heard from
the others. All apply the same rule to the same states, so they agree with no coordinator.
"""

import hashlib
import struct
import time
from collections.abc import Collection, Sequence
from enum import IntFlag
from itertools import pairwise
from typing import NamedTuple

from flowsig.nslp.platform_api import Replica
from flowsig.pm.spreading import dealt
from flowstream.programs import layout

STALLED_AFTER = 1.0
"""Seconds without news after which a platform's daemon counts as stopped."""

Stages = Sequence[Sequence[Replica]]
Path = tuple[tuple[str, ...], ...]
"""For each stage, the platforms that carry traffic."""

_ALL = 0xFF
_STATE = struct.Struct("!Q7Bx")
MAX_MEMBERS = layout.LINK_STATES.size // _STATE.size


class Flag(IntFlag):
    """What speaks against a replica."""

    BEHIND = 1
    """It may lack flows, so it is used only if no other will do."""
    CUT_OFF = 2
    """An outer link of it is dead, so it is of no use."""
    DRAINED = 4
    """It gives way to any other that has the flows."""


class State(NamedTuple):
    """What one platform says of itself. A mask has a bit for each replica on that side."""

    version: int = 0
    """It grows with each heartbeat. 0 stands for a platform that has not been heard from."""
    before: int = _ALL
    after: int = _ALL
    beside: int = _ALL
    steady_before: int = _ALL
    steady_after: int = _ALL
    steady_beside: int = _ALL
    """These three leave out the links that are held down after a failure."""
    flags: int = Flag.BEHIND


class Topology:
    """The replicas of a route, with what is known of each."""

    def __init__(self, stages: Stages, me: str) -> None:
        self.stages, self.me = stages, me
        self.places = {
            each.platform: (position, rank)
            for position, stage in enumerate(stages)
            for rank, each in enumerate(stage)
        }
        self.states = dict.fromkeys(self.places, State())
        self.path: Path = tuple((each[0].platform,) for each in stages)
        self._heard_at = dict.fromkeys(self.places, time.monotonic())
        self._judged: object = None
        self._avoided: Collection[str] = ()

    @property
    def size(self) -> int:
        return _STATE.size * len(self.places)

    @property
    def carrying(self) -> tuple[str, ...]:
        return tuple(name for stage in self.path for name in stage)

    @property
    def is_broken(self) -> bool:
        return not self._is_whole(self.path)

    @property
    def siblings(self) -> list[str]:
        """The other replicas of this platform's stage."""
        stage = self.stages[self.places[self.me][0]]
        return [each.platform for each in stage if each.platform != self.me]

    def packed(self) -> bytes:
        return b"".join(_STATE.pack(*each) for each in self.states.values())

    def restore(self, packed: bytes) -> None:
        """Takes back all that `packed` gave before a restart."""
        found = map(State._make, _STATE.iter_unpack(packed[: self.size]))
        self.states = dict(zip(self.places, found, strict=True))

    def follow(self, earlier: "Topology") -> None:
        """Starts from what is known of an earlier generation, so an update moves no traffic."""
        for name in self.places.keys() & earlier.places.keys():
            old, masks = earlier.states[name], []
            for known in (old[1:4], old[4:7]):
                for step, mask in zip((-1, 1, 0), known, strict=True):
                    down = {e for at, e in enumerate(earlier.near(name, step)) if ~mask >> at & 1}
                    ranks = (at for at, each in enumerate(self.near(name, step)) if each in down)
                    masks.append(_ALL - sum(1 << each for each in ranks))
            self.states[name] = State(0, *masks)._replace(flags=old.flags)

    def near(self, name: str, step: int) -> list[str]:
        """Names the replicas of the stage that lies so many steps on from this platform."""
        position = self.places[name][0] + step
        is_stage = 0 <= position < len(self.stages)
        return [each.platform for each in self.stages[position]] if is_stage else []

    def merge(self, packed: bytes) -> None:
        """Takes what is new in another platform's states."""
        for name, fields in zip(self.places, _STATE.iter_unpack(packed[: self.size]), strict=True):
            known = self.states[name]
            if fields[0] <= known.version:
                continue
            # This platform's own state from before a reboot only tells which version to exceed.
            is_own = name == self.me
            self.states[name] = known._replace(version=fields[0]) if is_own else State(*fields)
            self._heard_at[name] = time.monotonic()

    def announce(self, own: State) -> None:
        version = max(self.states[self.me].version + 1, time.time_ns() // 1000)
        self.states[self.me] = own._replace(version=version)
        self._heard_at[self.me] = time.monotonic()

    def choose(self) -> bool:
        """Works out the path again. Returns whether it or a link has changed."""
        now = time.monotonic()
        stalled = {name for name, at in self._heard_at.items() if now > at + STALLED_AFTER}
        judged = [each[1:] for each in self.states.values()], stalled
        if judged == self._judged:
            return False
        self._judged = judged
        if first := self._first_whole_path(self._silent()) or self._first_whole_path():
            best = self._widened(first)
            # A stopped daemon cannot follow, and half a move would break connections.
            concerned = {name for stage in (*best, *self.path) for name in stage}
            if not (stalled & concerned and self._is_whole(self.path)):
                self.path = best
        return True

    def avoid(self, names: Collection[str]) -> None:
        """Gives these active replicas no new flows, if another is left to take them."""
        self._avoided, self._judged = names, None

    def ranks(self, step: int) -> bytes:
        """Returns each bucket's rank of the replica to which this platform sends that way."""
        names = self.near(self.me, step)
        chosen = self.path[self.places[self.me][0] + step]
        linked = [each for each in names if self.is_linked(self.me, each)]
        # Off the path, it gets ready for the traffic that a failure would bring.
        used = [each for each in chosen if each in linked] or linked[:1] or chosen
        used = [each for each in used if each not in self._avoided] or used
        return bytes(names.index(each) for each in dealt(tuple(used)))

    def choice(self, step: int) -> bytes:
        """Returns the row of CHOICES for the stage on that side."""
        position, names = self.places[self.me][0] + step, self.near(self.me, step)
        sides = (*self.path[:position][-1:], *self.path[position + 1 :][:1])
        silent, neighbours = self._silent(), {self.me}.union(*sides)
        members = [
            member_of(name)
            if name not in silent
            and not self.states[name].flags & Flag.CUT_OFF
            and all(self.is_linked(name, each) for each in neighbours)
            else 0
            for name in names
        ]
        return layout.CHOICE.pack(
            ranks=self.ranks(step),
            members=struct.pack(f"{len(members)}I", *members),
            carrying=sum(1 << names.index(each) for each in self.path[position]),
        )

    def is_linked(self, one: str, other: str, is_steady: bool = False) -> bool:
        """Whether both ends say that the link between them is up."""
        for near, far in ((one, other), (other, one)):
            (here, _), (there, rank) = self.places[near], self.places[far]
            field = 1 + (-1, 1, 0).index(there - here) + 3 * is_steady
            if not self.states[near][field] >> rank & 1:
                return False
        return True

    def _silent(self) -> set[str]:
        """Names those that no link leads to. Two that die together still seem to be linked."""
        silent, reached = set(self.places) - {self.me}, [self.me]
        for name in reached:
            for step, mask in zip((-1, 1, 0), self.states[name][1:4], strict=True):
                near = (each for rank, each in enumerate(self.near(name, step)) if mask >> rank & 1)
                found = silent.intersection(near)
                silent -= found
                reached += found
        return silent

    def _is_whole(self, path: Path) -> bool:
        if self._silent().intersection(name for stage in path for name in stage):
            return False
        pairs = ((a, b) for near, far in pairwise(path) for a in near for b in far)
        is_cut_off = any(self.states[e].flags & Flag.CUT_OFF for stage in path for e in stage)
        return not is_cut_off and all(self.is_linked(*each) for each in pairs)

    def _first_whole_path(self, without: Collection[str] = ()) -> tuple[str, ...]:
        """Finds the path with the fewest replicas that are behind, then the fewest drained ones,
        and then the fewest links that are held down. Of equal ones it takes the first as written.
        """
        best: list[tuple[int, int, tuple[int, ...], tuple[str, ...]]] = [(0, 0, (), ())]
        for stage in self.stages:
            longer = []
            for rank, name in enumerate(each.platform for each in stage):
                flags = self.states[name].flags
                ways = [
                    (
                        cost + MAX_MEMBERS * bool(flags & Flag.BEHIND) + bool(flags & Flag.DRAINED),
                        shaky + bool(names and not self.is_linked(names[-1], name, is_steady=True)),
                        (*ranks, rank),
                        (*names, name),
                    )
                    for cost, shaky, ranks, names in best
                    if not names or self.is_linked(names[-1], name)
                ]
                if ways and not flags & Flag.CUT_OFF and name not in without:
                    longer.append(min(ways))
            best = longer
        return min(best)[3] if best else ()

    def _widened(self, first: tuple[str, ...]) -> Path:
        """Adds each active replica that has steady links to all that carry traffic next to it."""
        path = [[each] for each in first]
        for position, stage in enumerate(self.stages):
            active = [each.platform for each in stage if each.is_active]
            for name in active if first[position] in active else ():
                sides = (*path[:position][-1:], *path[position + 1 :][:1])
                is_joined = all(self.is_linked(name, e, True) for side in sides for e in side)
                if name != first[position] and is_joined and not self.states[name].flags:
                    path[position].append(name)
        return tuple(map(tuple, path))


def member_of(name: str) -> int:
    """Hashes a platform's name to its number in CHOICES and STEERED, which is never 0."""
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:3]) or 1
