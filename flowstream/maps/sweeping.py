"""Clears away the rows of packets that never came back, and counts those packets as dropped.

The programs need none of this to go on: a tenant's new rows push its old ones out.
"""

import time
from collections import Counter
from collections.abc import Container

from flowsig.pipeline.antispoof import EARLY_FRAGMENTS
from flowstream.host.netlink import u32
from flowstream.maps import counters
from flowstream.maps.pins import Pins
from flowstream.programs import layout, reordering
from flowstream.programs.fragments import tracking

_PAUSE_NS = 10 * 10**9
"""The time between scans of the large tables. No resume record that is still wanted is as old."""
_MAX_AT_ONCE = 8192


class Sweeper:
    """Deletes stale fragments, datagrams and resume records."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._due = 0
        self._has_inherited = bool(pins[layout.DATAGRAM_TURNS])
        # Even an empty table takes long to look through, so counts tell whether it may have rows.
        self._cleared_at: dict[int, int] = {}
        self._early_seen = self._early_cleared_at = u32(0)

    def sweep(self, services: Container[int]) -> None:
        """Does one round. Losses are counted only for `services`, the slots that are in use."""
        now = time.monotonic_ns()
        self._count(self._early(now - reordering.MAX_WAIT_NS), EARLY_FRAGMENTS, services)
        if now >= self._due:
            self._count(self._resumes(now - _PAUSE_NS), "unsent", services)
            # IPv6 waits twice as long for the rest of a datagram as IPv4 does.
            is_done = self._datagrams(now - 2 * tracking.LIFETIME_NS)
            self._due = now + _PAUSE_NS * is_done

    def forget(self, service: int) -> None:
        """Deletes the datagrams of a service that is gone."""
        table = self._pins[layout.DATAGRAMS]
        for key, row in table.items():
            dispatch = layout.DISPATCH.unpack(layout.DATAGRAM.unpack(row)["dispatch"])
            if dispatch["service"] == service:
                table.discard(key)

    def forget_tenant(self, number: int) -> None:
        """Empties the ring of datagrams of a tenant that is gone."""
        taken = layout.TENANT.unpack(self._pins[layout.TENANTS].get(u32(number)) or b"")
        if taken["datagrams"] != self._cleared_at.get(number, 0):
            self._cleared_at[number] = taken["datagrams"]
            for key, row in self._pins[layout.DATAGRAM_TURNS].items():
                if key.startswith(u32(number)):
                    self._end_turn(key, row)

    def forget_the_rest(self) -> None:
        """Deletes all that is left, once the last share is gone."""
        # Before a restart, the tenants may have had other numbers.
        if self._has_inherited:
            self._has_inherited = False
            for key, row in self._pins[layout.DATAGRAM_TURNS].items():
                self._end_turn(key, row)
        self.forget_tenant(0)
        self._early(time.monotonic_ns())

    def _count(self, lost: Counter[int], name: str, services: Container[int]) -> None:
        for slot, count in lost.items():
            if slot in services:
                counters.add_to_counter(self._pins, slot, name, count)

    def _early(self, before: int) -> Counter[int]:
        turns, pieces = self._pins[layout.EARLY_TURNS], self._pins[layout.EARLY_PIECES]
        lost: Counter[int] = Counter()
        count = self._pins[layout.EARLY_COUNT].get(u32(0)) or b""
        if count == self._early_cleared_at:
            return lost
        noted = turns.items()
        # A fragment is counted just before it gets its row, so it takes two looks to be sure.
        if not noted and count == self._early_seen:
            self._early_cleared_at = count
        self._early_seen = count
        for key, row in noted:
            turn = layout.EARLY_TURN.unpack(row)
            if turn["since"] < before and turns.get(key) == row:
                turns.discard(key)
                for index in range(reordering.MAX_PIECES):
                    piece = layout.PIECE_KEY.pack(number=turn["number"], index=index)
                    if pieces.get(piece) is None:
                        break
                    pieces.discard(piece)
                    lost[turn["service"]] += index == 0
        return lost

    def _resumes(self, before: int) -> Counter[int]:
        table = self._pins[layout.RESUME_RECORDS]
        lost: Counter[int] = Counter()
        for key, row in table.items() if table else ():
            resume = layout.RESUME_RECORD.unpack(row)
            if resume["since"] < before:
                table.discard(key)
                lost[layout.DISPATCH.unpack(resume["dispatch"])["service"]] += 1
        return lost

    def _datagrams(self, before: int) -> bool:
        """Deletes old datagrams. Returns False if some are left for the next time."""
        turns = self._pins[layout.DATAGRAM_TURNS]
        noted = turns.items() if turns else []
        old = [each for each in noted if int.from_bytes(each[1][:8], "little") < before]
        for key, row in old[:_MAX_AT_ONCE]:
            self._end_turn(key, row)
        return len(old) <= _MAX_AT_ONCE

    def _end_turn(self, key: bytes, row: bytes) -> None:
        turns, datagrams = self._pins[layout.DATAGRAM_TURNS], self._pins[layout.DATAGRAMS]
        turn = layout.DATAGRAM_TURN.unpack(row)
        datagram = datagrams.get(turn["key"])
        if datagram and layout.DATAGRAM.unpack(datagram)["since"] == turn["since"]:
            datagrams.discard(turn["key"])
        if turns.get(key) == row:
            turns.discard(key)
