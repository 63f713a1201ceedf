"""Writes IR with Python's `with` blocks, and allocates the stack for variables."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flowsig.bpf.asm import STACK_BYTES, BudgetError, Helper
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.statements import Label, Point, Pointer, Statement
from flowsig.compiler.ir.types import BE16, U16, U32, U64, Array, Int, Table, Type
from flowsig.compiler.ir.values import (
    ALWAYS,
    STACK,
    Area,
    Condition,
    Operand,
    Place,
    Row,
    Value,
    words,
)

# Each of two nested iterations counts as a stack frame of its own.
MAX_VARIABLE_BYTES = STACK_BYTES - 2 * 32
_SUMMED_AT_ONCE = Array(U32, 16)


class Builder:
    """Collects the statements of one program.

    A variable or a looked-up row lasts to the end of the block in which it was made.
    """

    def __init__(self, explains: bool = False) -> None:
        self.explains = explains
        """Whether the code is for the checker and not for the kernel, so that it may hold an Aside.
        """
        self.statements: list[Statement] = []
        self.emit = self.statements.append
        self.aliases: Mapping[Table, Table] = {}
        """The table to use in place of each one that the code names, where PMs share a program."""
        self.is_replicated = False
        """Whether other platforms get the flow state, and may carry its flows on."""
        self.used_at: dict[Label, int] = {}
        """For the checker: how many bytes of variables are in use at each label."""
        self.is_seldom = False
        """Whether the code that is being written is for few packets."""
        self.sets: set[tuple[str, bool]] = set()
        """The named sets that the code reads, each with whether it looks a port up there."""
        self._stack_used = 0
        self._rows: tuple[Row, ...] = ()
        self._depth = 0

    def variable(self, kind: Type = U64, value: Operand | None = None) -> Place:
        self._stack_used += kind.size + -kind.size % 8
        if self._stack_used > MAX_VARIABLE_BYTES:
            most = MAX_VARIABLE_BYTES
            raise BudgetError(f"the program needs more than {most} bytes of variables")
        # From the top down: the verifier copies the stack as deep as it is used, at every branch.
        place = Place(STACK, STACK_BYTES - self._stack_used, kind)
        if value is not None:
            self.set(place, value)
        return place

    def record(self, kind: Type, **fields: Operand) -> Place:
        """Makes a variable that is all zeros, padding included, except for the given fields."""
        place = self.variable(kind)
        self.clear(place)
        self.fill(place, **fields)
        return place

    def set(self, target: Place, value: Operand) -> None:
        if isinstance(target.type_, Int):
            self.emit(s.Assign(target, value))
        elif isinstance(value, Place) and value.type_.size == target.type_.size:
            for word, offset in words(target.type_.size, target, value):
                self.emit(s.Assign(target.view(word, offset), value.view(word, offset)))
        else:
            raise TypeError("a record takes only a record of its own size")

    def fill(self, target: Place, /, **fields: Operand) -> None:
        for name, value in fields.items():
            self.set(getattr(target, name), value)

    def clear(self, target: Place) -> None:
        for word, offset in words(target.type_.size, target):
            self.emit(s.Assign(target.view(word, offset), 0))

    def swap(self, one: Place, other: Place) -> None:
        with self.block():
            kept = self.variable(one.type_, one)
            self.set(one, other)
            self.set(other, kept)

    def limit(self, target: Place, most: Operand) -> None:
        with self.rarely(target > most):
            self.set(target, most)

    def now(self, coarse: bool = False) -> Place:
        time = self.variable()
        self.emit(s.Clock(time, coarse))
        return time

    def explain(self, listing: Callable[[], s.Listing], number: Operand = 0) -> None:
        if self.explains:
            self.emit(s.Explain(listing(), number))

    def mark(self, label: Label) -> None:
        self.emit(s.Mark(label))
        if self.explains:
            self.used_at[label] = self._stack_used

    def goto(self, label: Label, condition: Condition = ALWAYS) -> None:
        self.emit(s.Branch(condition, label))

    def point(self) -> Point:
        return Point()

    def enter(self, point: Point) -> None:
        if self._depth:
            raise TypeError("a point stands in no block")
        self.mark(point)

    def go(self, point: Point, condition: Condition = ALWAYS) -> None:
        self.goto(point, condition)

    def finish(self, verdict: Operand) -> None:
        self.emit(s.Return(verdict))

    @contextmanager
    def block(self) -> Iterator[Label]:
        """Opens a scope for variables, and yields the label of its end."""
        end, used = Label(), (self._stack_used, self._rows, self._depth)
        self._depth += 1
        yield end
        self._stack_used, self._rows, self._depth = used
        self.mark(end)

    @contextmanager
    def when(self, condition: Condition) -> Iterator[Label]:
        with self.block() as end:
            self.goto(end, ~condition)
            yield end

    @contextmanager
    def seldom(self) -> Iterator[None]:
        """Marks code that few packets run, so that it is kept out of the others' way."""
        if not self.explains:
            self.mark(s.Seldom())
        before, self.is_seldom = self.is_seldom, True
        yield
        self.is_seldom = before
        if not self.explains:
            self.mark(s.Usual())

    @contextmanager
    def rarely(self, condition: Condition) -> Iterator[Label]:
        """Like `when`, for a condition that holds for few packets."""
        with self.when(condition) as end, self.seldom():
            yield end

    @contextmanager
    def assumed(self) -> Iterator[Label]:
        """Opens a block that proofs skip.

        It must run to its end and change nothing that matters.
        """
        with self.block() as end:
            if self.explains:
                self.emit(s.Assume(end))
            yield end

    @contextmanager
    def loop(self, bound: int) -> Iterator[Place]:
        """Runs the body `bound` times, or until it jumps out. Gives the count of rounds done."""
        with self.block():
            counter, start = self.variable(U64, 0), Label()
            self.mark(start)
            yield counter
            self.emit(s.Repeat(counter, bound, start))

    @contextmanager
    def iterate(self, count: Operand, most: int) -> Iterator[tuple[Place, Label]]:
        """Opens a long loop, which the verifier walks only once.

        Yields the loop's index, and the only label outside the loop to which the body may jump.
        """
        with self.block() as stop:
            rounds, again = self.variable(U64, count), Label()
            self.limit(rounds, most)
            opening = s.Iterate(self.variable(), rounds, self.variable(), self._rows, stop)
            self.emit(opening)
            self.mark(again)
            yield opening.index, stop
            self.emit(s.Iterated(opening, again))

    def add(self, target: Place, amount: Operand) -> None:
        with self.block():
            self.fetch_add(target, amount)

    def fetch_add(self, target: Place, amount: Operand) -> Place:
        """Adds to the target atomically, and returns what it held before."""
        before = self.variable()
        self.emit(s.FetchAdd(target, amount, before))
        return before

    def exchange(self, target: Place, expected: Operand, new: Operand) -> Place:
        before = self.variable()
        with self.block():
            self.emit(s.Exchange(target, self.variable(target.type_, expected), new, before))
        return before

    def resize(self, change: int, failed: Label) -> None:
        if change:
            with self.block():
                self.emit(s.Resize(change, failed, self.variable(Array(U64, 4))))

    def set_length(self, length: Operand, failed: Label) -> None:
        with self.block():
            self.emit(s.SetLength(self.variable(U64, length), failed))

    def sum_of(self, summed: Place) -> Place:
        """Returns the Internet sum (RFC 1071) of some memory, folded to 16 bits."""
        total = self.variable(U64, 0)
        self._add_words(total, summed)
        return self._folded(total)

    def sum(self, offset: Operand, length: Operand, short: Label) -> Place:
        """Returns the Internet sum of up to 64 KiB of the packet, folded to 16 bits."""
        total, size = self.variable(U64, 0), _SUMMED_AT_ONCE.size
        with self.block():
            at, left = self.variable(U64, offset), self.variable(U64, length)
            done = self.variable(U64, 0)
            with self.iterate((left + (size - 1)) // size, 2**16 // size) as (index, stop):
                piece = self.record(_SUMMED_AT_ONCE)
                self.emit(s.Read(piece, index * size + at, left - index * size, stop))
                self._add_words(total, piece)
                self.set(done, (index + 1) * size)
            self.goto(short, done < left)
        return self._folded(total)

    def _add_words(self, total: Place, summed: Place) -> None:
        added: Value = total
        at, size = 0, summed.type_.size
        while at < size:
            word = U32 if size - at >= 4 and (summed.offset_ + at) % 4 == 0 else U16
            added, at = added + summed.view(word, at), at + word.size
        self.set(total, added)

    def _folded(self, total: Place) -> Place:
        for bits in (32, 16, 16, 16):
            self.set(total, (total & (1 << bits) - 1) + (total >> bits))
        # The words were added in the machine's byte order, and so the sum lies in memory.
        self.set(total, total.view(BE16))
        return total

    def read(self, kind: Type, offset: Operand, short: Label) -> Place:
        target = self.variable(kind)
        self.emit(s.Read(target, offset, kind.size, short))
        return target

    def write(self, source: Place, offset: Operand, short: Label, balanced: bool = False) -> None:
        self.emit(s.Write(source, offset, source.type_.size, short, balanced))

    def lookup(self, table: Table, key: Operand, missing: Label) -> Place:
        table = self._own(table)
        row = Row(len(self._rows), self.variable().offset_)
        self._rows += (row,)
        with self.block():
            is_first = isinstance(key, int) and key == 0
            self.emit(s.Lookup(table, self._key(table, key), row, missing, is_first))
        return Place(row, 0, table.value)

    def lookup_for_share(self, table: Table, key: Operand, missing: Label) -> Place:
        """Looks in a table in which each share of a platform has rows of its own."""
        return self.lookup(table, key, missing)

    def drop_shareless(self) -> None:
        """On a platform, drops a packet whose share has just been removed, with its rows."""

    def insert(self, table: Table, key: Operand, value: Place, refused: Label) -> None:
        """Adds a new row. Jumps to `refused` if the table is full or has the key already."""
        self.update(table, key, value, refused, only_new=True)

    def update(
        self, table: Table, key: Operand, value: Place, full: Label, only_new: bool = False
    ) -> None:
        if value.type_.size != table.value.size:
            raise TypeError(f"that is not a row of {table.name}")
        with self.block():
            self.emit(s.Update(self._own(table), self._key(table, key), value, full, only_new))

    def delete(self, table: Table, key: Operand) -> None:
        with self.block():
            self.emit(s.Delete(self._own(table), self._key(table, key)))

    def call(self, helper: Helper, *arguments: Operand | Pointer | Area) -> Place:
        result = self.variable()
        self.emit(s.KernelCall(helper, arguments, result))
        return result

    def _own(self, table: Table) -> Table:
        return self.aliases.get(table, table)

    def _key(self, table: Table, key: Operand) -> Place:
        if isinstance(table.key, Int):
            return self.variable(table.key, key)
        if not isinstance(key, Place) or key.type_ != table.key:
            raise TypeError(f"that is not a key of {table.name}")
        return key
