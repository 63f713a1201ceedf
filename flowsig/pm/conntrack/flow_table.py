"""A table of one-way flows that keep their slots until they end, for a meter to export."""

from collections.abc import Iterator
from typing import Any

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U16, U32, U64, Array, Layout, Type
from flowsig.compiler.ir.values import Condition, Operand, Place, all_of
from flowsig.pm.arguments import SECOND
from flowsig.pm.conntrack.hash_table import WALK, Slots
from flowsig.pm.module import Context, Tables

_MAX_STEPS = 64


def seconds(nanoseconds: int) -> int:
    """Converts a time-out to whole seconds.

    It adds one, as an entry is made partway through a second.
    """
    return min(-(-nanoseconds // SECOND), 2**30) + 1


class FlowTable:
    """A table of flows, whose entries have `key`, `expires` in seconds, and the given fields.

    A key must be whole words.
    """

    def __init__(self, key: Layout, capacity: int, is_sparse: bool, **fields: Type) -> None:
        self.capacity = capacity
        self.entry = Layout(key=key, expires=U32, reach=U16, **fields)
        self._fields = tuple(fields)
        self._words, self._work = Array(U64, key.size // U64.size), Layout(walk=WALK, key=key)
        # Walks stay short while half of the slots are free.
        self._slots = Slots("flows", self.entry, 2 * capacity, 2 * capacity, _MAX_STEPS, is_sparse)
        self.tables = self._slots.tables

    def key(self, ctx: Context) -> Place:
        """Returns the place for the key, which the caller fills in before `find`."""
        return ctx.scratch.view(self._work).key

    def find(self, ctx: Context, now: Operand, found: Label, failed: Label) -> None:
        """Jumps to `found` if the key has an entry that expires after `now`, and falls through if
        not.
        """
        work = ctx.scratch.view(self._work)
        words = [work.key.view(self._words)[at] for at in range(self._words.count)]

        def holds(slot: Place) -> Condition:
            return all_of(slot.key.view(self._words)[at] == each for at, each in enumerate(words))

        ctx.b.fill(work.walk, first=0, now=now)
        self._slots.find(ctx, work.walk, words, holds, found, failed)

    def make(self, ctx: Context, made: Label) -> None:
        """After a failed `find`, takes a slot and jumps to `made`.

        It falls through if none is free.
        """
        b, work = ctx.b, ctx.scratch.view(self._work)
        with b.block() as full:
            with b.block() as taken:
                self._slots.take(b, work.walk, lambda _, expires: expires <= work.walk.now, taken)
                b.goto(full)
            entry = self.current(ctx, full)
            for name in self._fields:
                b.clear(getattr(entry, name))
            b.set(entry.key, work.key)
            b.goto(made)

    def current(self, ctx: Context, failed: Label) -> Place:
        """Returns the entry that was found or made."""
        return self._slots.slot(ctx.b, ctx.scratch.view(self._work).walk.at, failed)

    def standing(self, tables: Tables, now: int) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((at, self.entry.unpack(each)) for at, each in self._slots.standing(tables, now))
