"""Which of a NAT's ports a replica may give out, so that no port serves two subscribers.

The ports are dealt out in lanes, and a replica draws only from its own. A sibling may carry a
mapping on, so its port is free only once every sibling has confirmed a time after its end.

`Lease` decides, with no I/O. The kernel reads its row, and `is_released` is the same rule in IR.
"""

import hashlib
from collections.abc import Collection
from functools import lru_cache

from flowsig.compiler.ir.types import U8, U32, Array, Layout, Table, TableKind
from flowsig.compiler.ir.values import Condition, Operand, Place

LANES = 256
ROW = Layout(
    lanes=Array(U8, LANES), released=U32, released_apart=U32, absence=U8, absences=U8, is_short=U8
)
"""A mapping that had ended by `released` is gone on all replicas.

While siblings are away, `absence` is not 0, and new mappings are marked with it. Those siblings
never had these, for which `released_apart` holds. A packet that finds no port sets `is_short`.
"""
LEASE = Table("lease", TableKind.ARRAY, U32, ROW, 1)
NOTICE_SECONDS = 3
"""How long a mapping that has to make room may still be renewed by another replica."""

_FOR_EVER = 2**32 - 1
_ROUNDING_SECONDS = 2
"""Deadlines are whole seconds, and are rounded again on their way to another clock."""


@lru_cache(256)
def lanes_of(me: str, siblings: frozenset[str]) -> frozenset[int]:
    """Deals the lanes out by rendezvous hashing.

    Two replicas that know of each other have no lane in common, whomever else they know of.
    """

    def weight(name: str, lane: int) -> bytes:
        return hashlib.sha256(bytes([lane]) + name.encode(errors="backslashreplace")).digest()

    return frozenset(
        lane for lane in range(LANES) if all(weight(me, lane) > weight(e, lane) for e in siblings)
    )


def is_own(lease: Place, position: Operand) -> Condition:
    """Tests whether the port at that position of the range is in one of the replica's lanes."""
    return lease.lanes[position] != 0


def is_released(lease: Place, expires: Place, absence: Place) -> Condition:
    """Tests whether no sibling can have the mapping with that deadline and that mark."""
    is_apart = (absence != 0) & (absence == lease.absence)
    return (expires <= lease.released) | (is_apart & (expires <= lease.released_apart))


class Lease:
    """What one replica may draw from. Times are seconds of its own monotonic clock."""

    def __init__(self, me: str, siblings: Collection[str], now: float, row: bytes = b"") -> None:
        """`row` is what an earlier process has left in the kernel."""
        self._me, self._away, self._absence = me, frozenset[str](), 0
        self._wanted = self.lanes = lanes_of(me, frozenset(siblings))
        self._wanted_since, self._absences, self._short_until = now, 0, 0.0
        self._confirmed = dict.fromkeys(siblings, now)
        if any(row):
            found = ROW.unpack(row)
            self.lanes = frozenset(each for each in self._wanted if found["lanes"][each])
            self._confirmed = dict.fromkeys(siblings, found["released"] + _ROUNDING_SECONDS)
            self._absences = found["absences"]

    @property
    def siblings(self) -> Collection[str]:
        return self._confirmed.keys()

    def meet(self, siblings: Collection[str], now: float) -> None:
        """Takes the siblings of all loaded generations. Call it before the vote for a new one.

        Lanes are given up at once. They are gained only when all who stay have confirmed.
        """
        self._confirmed = {each: self._confirmed.get(each, now) for each in siblings}
        wanted = lanes_of(self._me, frozenset(siblings))
        if wanted != self._wanted:
            self._wanted, self._wanted_since = wanted, now
            self.lanes &= wanted
        self._gain()

    def confirm(self, sibling: str, asked_at: float) -> None:
        """Notes that this replica has every mapping that the sibling had when it was asked."""
        if sibling in self._confirmed:
            self._confirmed[sibling] = max(self._confirmed[sibling], asked_at)
            self._gain()

    def awaits(self, sibling: str) -> bool:
        """Whether that sibling's word would bring it lanes, or ports that it is short of."""
        confirmed = self._confirmed.get(sibling, _FOR_EVER)
        lacks_lanes = self.lanes != self._wanted and confirmed <= self._wanted_since
        return lacks_lanes or confirmed < self._short_until

    def note_shortage(self, now: float) -> None:
        """Notes that a packet has found no port, and may have had a mapping make room."""
        self._short_until = now + NOTICE_SECONDS + _ROUNDING_SECONDS + 1

    def miss(self, away: Collection[str]) -> None:
        """Takes the siblings that get neither mappings nor traffic."""
        if frozenset(away) != self._away:
            self._away, self._absence = frozenset(away), 0
            if away:
                self._absence = self._absences = self._absences % 255 + 1

    @property
    def absence(self) -> int:
        """The mark of a mapping that is made now."""
        return self._absence

    def may_take(self, position: int, expires: int, absence: int = 0) -> bool:
        """Whether the port at that position, whose last mapping is given, may serve another."""
        is_apart = absence and absence == self._absence
        released = self._released(self._away if is_apart else ())
        return position % LANES in self.lanes and expires <= released

    def row(self) -> bytes:
        return ROW.pack(
            lanes=_spelled(self.lanes),
            released=self._released(()),
            released_apart=self._released(self._away),
            absence=self._absence,
            absences=self._absences,
        )

    def _gain(self) -> None:
        if all(each > self._wanted_since for each in self._confirmed.values()):
            self.lanes = self._wanted

    def _released(self, without: Collection[str]) -> int:
        times = [at for name, at in self._confirmed.items() if name not in without]
        return max(int(min(times)) - _ROUNDING_SECONDS, 0) if times else _FOR_EVER


@lru_cache(256)
def _spelled(lanes: frozenset[int]) -> bytes:
    return bytes(each in lanes for each in range(LANES))
