"""The link states of one topology, and the path that every platform derives from them.

Each platform states which of its own links are up, and passes on the newest that it has heard from
the others. All apply the same rule to the same states, so they agree with no coordinator.
"""

import hashlib
import struct
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntFlag
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from flowsig.nslp.platform_api import Replica
from flowsig.pm.spreading import dealt
from flowstream.programs import layout
from flowstream.programs.enums import Spreading

STALLED_AFTER = 1.0
"""Seconds without news after which a platform's daemon counts as stopped."""

Stages = Sequence[Sequence[Replica]]
Path = tuple[tuple[str, ...], ...]
"""For each stage, the platforms that carry traffic."""

STEPS = (-1, 1, 0)
"""They lead to the stage before, to the one after, and to a platform's own."""

_ALL = 0xFF
_STATE = struct.Struct("!Q8B")
MAX_MEMBERS = layout.LINK_STATES.size // _STATE.size


class Flag(IntFlag):
    """What speaks against a replica."""

    BEHIND = 1
    """It may lack flows, so it is used only if no other will do."""
    CUT_OFF = 2
    """An outer link of it is dead, so it is of no use."""
    DRAINED = 4
    """It gives way to any other that has the flows."""
    STALE = 8
    """It is behind, and has not been in step lately. So any other that is behind has more flows."""
    LACKING = BEHIND | STALE


_COSTS = {Flag.STALE: MAX_MEMBERS**2, Flag.BEHIND: MAX_MEMBERS, Flag.DRAINED: 1}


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
    flags: int = Flag.LACKING
    leaving: int = 0
    """The replicas of its own stage that an update is about to take out."""

    @classmethod
    def of(cls, is_up: Callable[[int, bool], Iterable[int]], flags: int) -> "State":
        """Makes a state from the ranks that are up for each step, without and with `is_steady`."""
        masks = (_mask(is_up(step, is_steady)) for is_steady in (False, True) for step in STEPS)
        return cls(0, *masks)._replace(flags=flags)

    def has_link(self, step: int, rank: int, is_steady: bool = False) -> bool:
        return bool(self[1 + STEPS.index(step) + len(STEPS) * is_steady] >> rank & 1)


class Topology:
    """The replicas of a route, with what is known of each."""

    def __init__(self, stages: Stages, me: str, joining_seconds: float = 0.0) -> None:
        """An active replica of an end gets no flows for its first `joining_seconds` on the path, so
        that its siblings all look for them there by then.
        """
        self.stages, self.me, self.joining_seconds = stages, me, joining_seconds
        self._joining: dict[str, float] = {}
        self._has_chosen = False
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

    @property
    def is_leaving(self) -> bool:
        """Whether a sibling says that an update is about to take this replica out."""
        rank, others = self.places[self.me][1], self._reached_by(self.me, 0)
        return any(self.states[each].leaving >> rank & 1 for each in others)

    @property
    def is_active_end(self) -> bool:
        """Whether routers may send this platform the packets of another active replica."""
        position = self.places[self.me][0]
        is_spread = spreading_over(self.stages[position]) is not Spreading.NONE
        return is_spread and position in (0, len(self.stages) - 1)

    def packed(self) -> bytes:
        return b"".join(_STATE.pack(*each) for each in self.states.values())

    def restore(self, packed: bytes) -> None:
        """Takes back all that `packed` gave before a restart."""
        found = map(State._make, _STATE.iter_unpack(packed[: self.size]))
        self.states = dict(zip(self.places, found, strict=True))

    def follow(self, earlier: "Topology") -> None:
        """Starts from what is known of an earlier generation, so an update moves no traffic."""
        for name in self.places.keys() & earlier.places.keys():
            is_up = partial(self._not_down_in, earlier, name)
            self.states[name] = State.of(is_up, earlier.states[name].flags)

    def _not_down_in(self, earlier: "Topology", name: str, step: int, is_steady: bool) -> set[int]:
        down = {*earlier.near(name, step)} - {*earlier._reached_by(name, step, is_steady)}
        ranks = (at for at, each in enumerate(self.near(name, step)) if each in down)
        return set(range(layout.MEMBERS.count)).difference(ranks)

    def _reached_by(self, name: str, step: int, is_steady: bool = False) -> list[str]:
        state, near = self.states[name], enumerate(self.near(name, step))
        return [each for rank, each in near if state.has_link(step, rank, is_steady)]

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
        stage = enumerate(self.near(self.me, 0))
        leaving = _mask(rank for rank, each in stage if each in self._avoided)
        self.states[self.me] = own._replace(version=version, leaving=leaving)
        self._heard_at[self.me] = time.monotonic()

    def choose(self) -> bool:
        """Works out the path again. Returns whether it or a link has changed."""
        now = time.monotonic()
        stalled = {name for name, at in self._heard_at.items() if now > at + STALLED_AFTER}
        self._joining = {name: until for name, until in self._joining.items() if now < until}
        judged = [each[1:] for each in self.states.values()], stalled, {*self._joining}
        if judged == self._judged:
            return False
        if first := self._first_whole_path(self._silent()) or self._first_whole_path():
            best = self._widened(first)
            # A stopped daemon cannot follow, and half a move would break connections.
            concerned = {name for stage in (*best, *self.path) for name in stage}
            if not (stalled & concerned and self._is_whole(self.path)):
                new = {*best[0], *best[-1]}.difference(self.carrying) if self._has_chosen else ()
                self._joining |= dict.fromkeys(new, now + self.joining_seconds)
                self.path = best
        self._judged, self._has_chosen = (*judged[:2], {*self._joining}), True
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
        for unwanted in (self._avoided, self._joining):
            used = [each for each in used if each not in unwanted] or used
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
            if near != far and not self.states[near].has_link(there - here, rank, is_steady):
                return False
        return True

    def _silent(self) -> set[str]:
        """Names those that no link leads to. Two that die together still seem to be linked."""
        silent, reached = set(self.places) - {self.me}, [self.me]
        for name in reached:
            for step in STEPS:
                found = silent.intersection(self._reached_by(name, step))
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
        """Finds the path with the fewest stale replicas, then the fewest that are behind or else
        drained, and then the fewest links that are held down. Of equal ones it takes the first.
        """
        best: list[tuple[int, int, tuple[int, ...], tuple[str, ...]]] = [(0, 0, (), ())]
        for stage in self.stages:
            longer = []
            for rank, name in enumerate(each.platform for each in stage):
                flags = self.states[name].flags
                ways = [
                    (
                        cost + sum(weight for flag, weight in _COSTS.items() if flags & flag),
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
                if position in (0, len(path) - 1):
                    # They hand each other packets.
                    is_joined &= all(self.is_linked(name, each) for each in path[position])
                if name != first[position] and is_joined and not self.states[name].flags:
                    path[position].append(name)
        return tuple(map(tuple, path))


def spreading_over(stage: Iterable[Replica]) -> Spreading:
    """Says how new flows are spread over these replicas."""
    active = [each for each in stage if each.is_active]
    if len(active) < 2:
        return Spreading.NONE
    return Spreading.BY_CLIENT if active[0].keeps_clients else Spreading.BY_BOTH_ENDS


def _mask(ranks: Iterable[int]) -> int:
    return sum({1 << each for each in ranks})


def member_of(name: str) -> int:
    """Hashes a platform's name to its number in CHOICES and STEERED, which is never 0."""
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:3]) or 1
