"""Clears away the rows of packets that never came back, and counts those packets as dropped.

The programs need none of this to go on: a tenant's new rows push its old ones out.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Container

from flowsig.click.platform.confinement import EARLY_FRAGMENTS
from flowstream import readings
from flowstream.host.netlink import u32
from flowstream.kernel import fragments, reordering, tables
from flowstream.pins import Pins

_PAUSE_NS = 10 * 10**9
"""Between looks at the large tables. No ticket that is still wanted is as old."""
_MOST_AT_ONCE = 8192
_WAY = slice(tables.DATAGRAM.offset("way"), tables.DATAGRAM.offset("way") + tables.WAY.size)


class Sweeper:
    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._due = 0
        self._has_inherited = bool(pins[tables.DATAGRAM_TURNS])
        # Even an empty table takes long to look through, so counts tell whether it may have rows.
        self._cleared_at: dict[int, int] = {}
        self._early_seen = self._early_cleared_at = u32(0)

    def sweep(self, services: Container[int]) -> None:
        """`services` are the slots that are in use."""
        now = time.monotonic_ns()
        self._count(self._early(now - reordering.LONGEST_WAIT_NS), EARLY_FRAGMENTS, services)
        if now >= self._due:
            self._count(self._tickets(now - _PAUSE_NS), "unsent", services)
            # IPv6 waits twice as long for the rest of a datagram as IPv4 does.
            is_done = self._datagrams(now - 2 * fragments.LIFETIME_NS)
            self._due = now + _PAUSE_NS * is_done

    def forget(self, service: int) -> None:
        """The datagrams of a service that is gone."""
        table = self._pins[tables.DATAGRAMS]
        for key, row in table.items():
            if service == tables.WAY.unpack(row[_WAY])["service"]:
                table.discard(key)

    def forget_tenant(self, number: int) -> None:
        """The ring of datagrams of a tenant that is gone."""
        taken = tables.TENANT.unpack(self._pins[tables.TENANTS].get(u32(number)) or b"")
        if taken["datagrams"] != self._cleared_at.get(number, 0):
            self._cleared_at[number] = taken["datagrams"]
            for key, row in self._pins[tables.DATAGRAM_TURNS].items():
                if key.startswith(u32(number)):
                    self._end_turn(key, row)

    def forget_the_rest(self) -> None:
        """For when no share is left."""
        # Before a restart, the tenants may have had other numbers.
        if self._has_inherited:
            self._has_inherited = False
            for key, row in self._pins[tables.DATAGRAM_TURNS].items():
                self._end_turn(key, row)
        self.forget_tenant(0)
        self._early(time.monotonic_ns())

    def _count(self, lost: Counter[int], name: str, services: Container[int]) -> None:
        for slot, count in lost.items():
            if slot in services:
                readings.add_to_counter(self._pins, slot, name, count)

    def _early(self, before: int) -> Counter[int]:
        turns, pieces = self._pins[tables.EARLY_TURNS], self._pins[tables.EARLY_PIECES]
        lost: Counter[int] = Counter()
        count = self._pins[tables.EARLY_COUNT].get(u32(0)) or b""
        if count == self._early_cleared_at:
            return lost
        noted = turns.items()
        # A fragment is counted just before it gets its row, so it takes two looks to be sure.
        if not noted and count == self._early_seen:
            self._early_cleared_at = count
        self._early_seen = count
        for key, row in noted:
            turn = tables.EARLY_TURN.unpack(row)
            if turn["since"] < before and turns.get(key) == row:
                turns.discard(key)
                for index in range(reordering.MAX_PIECES):
                    piece = tables.PIECE_KEY.pack(number=turn["number"], index=index)
                    if pieces.get(piece) is None:
                        break
                    pieces.discard(piece)
                    lost[turn["service"]] += index == 0
        return lost

    def _tickets(self, before: int) -> Counter[int]:
        table = self._pins[tables.TICKETS]
        lost: Counter[int] = Counter()
        for key, row in table.items() if table else ():
            ticket = tables.TICKET.unpack(row)
            if ticket["since"] < before:
                table.discard(key)
                lost[tables.WAY.unpack(ticket["way"])["service"]] += 1
        return lost

    def _datagrams(self, before: int) -> bool:
        """False if some are left for the next time."""
        turns = self._pins[tables.DATAGRAM_TURNS]
        noted = turns.items() if turns else []
        old = [each for each in noted if int.from_bytes(each[1][:8], "little") < before]
        for key, row in old[:_MOST_AT_ONCE]:
            self._end_turn(key, row)
        return len(old) <= _MOST_AT_ONCE

    def _end_turn(self, key: bytes, row: bytes) -> None:
        turns, datagrams = self._pins[tables.DATAGRAM_TURNS], self._pins[tables.DATAGRAMS]
        turn = tables.DATAGRAM_TURN.unpack(row)
        datagram = datagrams.get(turn["key"])
        if datagram and tables.DATAGRAM.unpack(datagram)["since"] == turn["since"]:
            datagrams.discard(turn["key"])
        if turns.get(key) == row:
            turns.discard(key)
