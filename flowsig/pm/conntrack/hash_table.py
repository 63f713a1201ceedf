"""A hash table in an array, whose entries end by their time-outs.

An entry takes the first free slot on a walk that its hash decides, so a packet mostly reads one
cache line. Nothing is ever deleted or swept. A NAT needs this form, as its slots are its ports.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U32, U64, Array, Layout, SetOnce, Table, TableKind, index_key
from flowsig.compiler.ir.values import Condition, Operand, Place, Value
from flowsig.pm.module import Context, Tables

WALK = Layout(first=U64, now=U64, home=U64, at=U64, steps=U64, is_found=U64, expires=U64)
"""The state of one probe sequence.

It covers the slots from `first` on, and `home` and `at` count from there. `expires` is what a slot
had before it was taken. Keep it in a map's row, where the verifier does not track its values.
"""
MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

_ROW_BITS = 8


class Sparse(Table):
    """An array kept as a hash table. The same code also runs on its `dense` twin."""

    __slots__ = ()

    @property
    def dense(self) -> Table:
        return Table(self.name, TableKind.ARRAY, self.key, self.value, self.capacity)


def is_entry(slot: Place, walk: Place, holds: Callable[[Place], Condition]) -> Condition:
    """Tests for a slot that holds the key and has not ended."""
    return holds(slot) & (slot.expires > walk.now)


class Slots:
    """An open-addressing hash table of `count` slots, in parts of `size` that are probed apart.

    A slot has `expires`, a U32 of seconds, and `reach`: the longest probe that started there.
    """

    def __init__(
        self, name: str, slot: Layout, count: int, size: int, most_steps: int, is_sparse: bool
    ) -> None:
        """A sparse table gets each row of slots only when one of them is first taken."""
        self._layout, self._size, self._most = slot, size, min(size, most_steps)
        # A long step keeps neighbouring slots from filling up in runs.
        self._step = next(n for n in range(size * 5 // 8, size + 1) if gcd(n, size) == 1)
        row, rows = Array(slot, 1 << _ROW_BITS), -(-count >> _ROW_BITS)
        self._table = self._dense = Table(name, TableKind.ARRAY, U32, row, rows)
        self._secret = SetOnce("secret", TableKind.ARRAY, U32, U64, 1)
        self._blank = Table("blank", TableKind.ARRAY, U32, row, 1) if is_sparse else None
        if is_sparse:
            self._table = Sparse(name, TableKind.HASH, U32, row, rows)
        self.tables: tuple[Table, ...] = (self._table, self._secret, *filter(None, [self._blank]))

    def slot(self, b: Builder, number: Operand, missing: Label) -> Place:
        """Returns a slot by its number.

        In a sparse table, one that was never taken may be missing.
        """
        index = b.variable(U64, number)
        table = self._dense if b.explains else self._table
        return b.lookup(table, index >> _ROW_BITS, missing)[index]

    def at_home(
        self, ctx: Context, walk: Place, key: Sequence[Value], unused: Label, failed: Label
    ) -> Place:
        """Starts a walk, and returns the first slot that the key's entry could be in."""
        b = ctx.b
        self._find_home(ctx, walk, key, failed)
        b.fill(walk, steps=0, is_found=0)
        home = self.slot(b, walk.first + walk.home, unused)
        b.set(walk.steps, home.reach)
        return home

    def find(
        self,
        ctx: Context,
        walk: Place,
        key: Sequence[Value],
        holds: Callable[[Place], Condition],
        found: Label,
        failed: Label,
    ) -> None:
        """Jumps to `found` with `walk.at` at the key's entry, or falls through if it has none."""
        b = ctx.b
        with b.block() as unused:
            b.goto(found, is_entry(self.at_home(ctx, walk, key, unused, failed), walk, holds))
        self.find_elsewhere(b, walk, holds, found)

    def find_elsewhere(
        self, b: Builder, walk: Place, holds: Callable[[Place], Condition], found: Label
    ) -> None:
        """The rest of `find`, after `at_home`."""
        with b.iterate(walk.steps, self._most) as (_, stop), b.block() as unused:
            self._advance(b, walk)
            with b.when(is_entry(self.slot(b, walk.first + walk.at, unused), walk, holds)):
                b.set(walk.is_found, 1)
                b.goto(stop)
        b.goto(found, walk.is_found != 0)

    def take(
        self, b: Builder, walk: Place, is_free: Callable[[Place, Place], Condition], taken: Label
    ) -> None:
        """After a failed `find`, jumps to `taken` with `walk.at` at a slot for the caller to fill
        in.

        `is_free` is given a slot and its `expires`. The slot is taken only if no other CPU has
        changed that.
        """
        b.fill(walk, at=walk.home, steps=0)
        with b.iterate(self._most, self._most) as (_, stop):
            with b.block() as busy:
                self._provide(b, walk.first + walk.at, stop)
                slot = self.slot(b, walk.first + walk.at, busy)
                expires = b.variable(U32, slot.expires)
                b.goto(busy, ~is_free(slot, expires))
                b.goto(busy, b.exchange(slot.expires, expires, walk.now + 2) != expires)
                b.fill(walk, is_found=1, expires=expires)
                b.goto(stop)
            self._advance(b, walk)
            b.set(walk.steps, walk.steps + 1)
        with b.when(walk.is_found != 0):
            home = self.slot(b, walk.first + walk.home, taken)
            with b.when(home.reach < walk.steps):
                b.set(home.reach, walk.steps)
            b.goto(taken)

    def standing(self, tables: Tables, now: int) -> Iterator[tuple[int, bytes]]:
        """Each entry that has not ended, with its slot's number."""
        size = self._layout.size
        first = self._layout.offset("expires") // U32.size
        for index, row in self._used_rows(tables):
            for at, expires in enumerate(memoryview(row).cast("I")[first :: size // U32.size]):
                if expires > now:
                    yield index << _ROW_BITS | at, row[at * size : (at + 1) * size]

    def _provide(self, b: Builder, number: Operand, failed: Label) -> None:
        """Creates the row that holds a slot of a sparse table, unless it exists."""
        if self._blank and not b.explains:
            with b.block() as there:
                index = b.variable(U32, b.variable(U64, number) >> _ROW_BITS)
                with b.block() as absent:
                    b.lookup(self._table, index, absent)
                    b.goto(there)
                b.insert(self._table, index, b.lookup(self._blank, 0, failed), there)

    def _used_rows(self, tables: Tables) -> Iterator[tuple[int, bytes]]:
        empty = bytes(self._table.value.size)
        for index in range(self._table.capacity):
            if (row := tables.get(self._table, index_key(index))) and row != empty:
                yield index, row

    def _find_home(self, ctx: Context, walk: Place, key: Sequence[Value], failed: Label) -> None:
        """Hashes the key to its first slot. A secret keeps others from guessing that (RFC 6056)."""
        b = ctx.b
        with b.block():
            secret = b.lookup(self._secret, 0, failed)
            with b.rarely(secret & 1 == 0):
                b.exchange(secret, 0, b.variable(U64, ctx.random() << 32 | ctx.random() | 1))
                b.set(secret, secret | 1)
            mixed = b.variable(U64, secret)
            for word in key:
                b.set(mixed, (word ^ mixed) * MIXERS[0])
                b.set(mixed, (mixed >> 32) ^ mixed)
            b.set(walk.home, (mixed * MIXERS[1] >> 32) * self._size >> 32)
            b.set(walk.at, walk.home)

    def _advance(self, b: Builder, walk: Place) -> None:
        b.set(walk.at, walk.at + self._step)
        with b.when(walk.at >= self._size):
            b.set(walk.at, walk.at - self._size)
