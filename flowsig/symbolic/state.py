"""The state of a set of packets at one place in a program, and the value of expressions in it."""

from __future__ import annotations

from collections.abc import Iterator

from flowsig.bpf.asm import STACK_BYTES
from flowsig.compiler.interpreter import OPERATORS
from flowsig.compiler.ir.types import Int
from flowsig.compiler.ir.values import (
    CONTEXT,
    PACKET_LENGTH,
    STACK,
    Arithmetic,
    Comparison,
    Condition,
    Junction,
    Negation,
    Operand,
    Place,
)
from flowsig.symbolic.arithmetic import WORD
from flowsig.symbolic.bdd import Truth, Undecided
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.context import WORK
from flowsig.symbolic.memory import Frame, Memory, Words
from flowsig.symbolic.tables import Contents, RowField, TableRow, Written, extent
from flowsig.symbolic.terms import Bits, Number, bounds, ones

WORK_AT = STACK_BYTES
"""The address of WORK among the words. It lies after the stack's variables."""

_PACKET = range(WORK_AT, WORK_AT + WORK.packet.type_.size)
_BASES: dict[object, int] = {STACK: 0, WORK.root_: WORK_AT}
_MAX_ITEMS_TOLD_APART = 64


class State:
    """The packets that meet `guard`, with their variables, their frame and the rows looked up."""

    __slots__ = ("frame", "guard", "rows", "words")

    def __init__(
        self, guard: Truth, words: Words, frame: Frame, rows: dict[object, TableRow]
    ) -> None:
        self.guard, self.words, self.frame, self.rows = guard, words, frame, rows

    def copy(self, guard: Truth) -> State:
        return State(guard, self.words.copy(), self.frame, self.rows)


class Evaluator:
    """Reads and writes places during one run, and records what the run depends on."""

    def __init__(
        self, algebra: Algebra, memory: Memory, contents: Contents | None, log: list[Written]
    ) -> None:
        self.algebra, self.memory, self.contents, self.log = algebra, memory, contents, log
        self.reads: set[tuple[int, int]] = set()
        self.is_pure = True

    def value(self, state: State, operand: Operand) -> Number:
        if type(operand) is int:
            return operand & WORD
        if type(operand) is Place:
            kind = operand.type_
            # Most are whole variables, and this is the checker's innermost function.
            if operand.root_ is STACK and kind.size == 8 and not operand.offset_ & 7:
                found = state.words.get(operand.offset_ >> 3, 0)
            else:
                found = self.raw(state, operand, 0, kind.size)
            if kind.big_endian:  # type: ignore[union-attr]
                found = self.algebra.swapped(found, kind.size)
            if type(found) is int or not found.has_cases:  # type: ignore[union-attr]
                return found
            return self.algebra.narrow(found, state.guard)
        if type(operand) is Arithmetic:
            left, right = self.value(state, operand.left), self.value(state, operand.right)
            return self.algebra.apply(operand.operator, left, right)
        assert isinstance(operand, int)
        return operand & WORD

    def holds(self, state: State, condition: Condition) -> Truth | bool:
        if type(condition) is Comparison:
            left, right = self.value(state, condition.left), self.value(state, condition.right)
            if type(left) is int and type(right) is int:
                return bool(OPERATORS[condition.operator](left, right))
            return self.algebra.compare(condition.operator, left, right)
        if type(condition) is Negation:
            inner = self.holds(state, condition.part)
            return not inner if isinstance(inner, bool) else ~inner
        assert isinstance(condition, Junction)
        needs_all = condition.needs_all
        found: Truth | None = None
        for part in condition.parts:
            each = self.holds(state, part)
            if isinstance(each, bool):
                if each != needs_all:
                    return each
            else:
                found = each if found is None else found & each if needs_all else found | each
        return needs_all if found is None else found

    def assign(self, state: State, target: Place, value: Number) -> None:
        kind: Int = target.type_  # type: ignore[assignment]
        if isinstance(value, int):
            value &= (1 << 8 * kind.size) - 1
        elif value.has_cases or value.low < 0 or value.high >> 8 * kind.size or type(value) is Bits:
            value = self.algebra.fitted(value, 8 * kind.size, state.guard)
        if kind.big_endian:
            value = self.algebra.swapped(value, kind.size)
        self.put(state, target, 0, kind.size, value)

    def is_forgotten(self, state: State, target: Place) -> bool:
        """Whether a write can be ignored. A per-CPU row is taken to hold anything."""
        return target.root_ in state.rows and state.rows[target.root_].table.is_per_cpu

    def raw(self, state: State, place: Place, at: int, size: int) -> Number:
        """Reads up to eight bytes of the place, as a little-endian number."""
        base = _BASES.get(place.root_)
        if base is not None:
            if place.index_ is None:
                address = base + place.offset_ + at
                if address in _PACKET:
                    self.reads.add((address, size))
                if size == 8 and not address & 7:
                    return state.words.get(address >> 3, 0)
                return self.memory.load(state.words, address, size)
            self.is_pure = False
            items = self._items(state, place)
            if items is None:
                return self.algebra.unknown(ones(8 * size))
            return self.algebra.cases(
                (where, self.memory.load(state.words, base + offset + at, size))
                for where, offset in items
            )
        if place.root_ is CONTEXT:
            self.is_pure = False
            return state.frame.length if place.offset_ == PACKET_LENGTH.offset_ else 0
        assert self.contents
        return self.contents.load(self._row_field(state, place, at, size), self.log, state.guard)

    def put(self, state: State, place: Place, at: int, size: int, value: Number) -> None:
        if place.root_ is STACK and size == 8 and not (place.offset_ + at) & 7:
            state.words[place.offset_ + at >> 3] = value
            return
        base, memory = _BASES.get(place.root_), self.memory
        if base is not None and base + place.offset_ in _PACKET:
            self.is_pure = False
        if base is None:
            if place.root_ is not CONTEXT and not self.is_forgotten(state, place):
                field = self._row_field(state, place, at, size)
                self.log.append(Written(state.guard, field, value))
        elif place.index_ is None:
            memory.store(state.words, base + place.offset_ + at, size, value)
        elif (items := self._items(state, place)) is None:
            self.spoil(state, place)
        else:
            for where, offset in items:
                old = memory.load(state.words, base + offset + at, size)
                new = value if len(items) == 1 else self.algebra.choose(where, value, old)
                memory.store(state.words, base + offset + at, size, new)

    def spoil(self, state: State, place: Place) -> None:
        """Forgets all that is known of a place that lies in no table."""
        reach, self.is_pure = extent(place), False
        for at, size in chunks(reach.start, len(reach)):
            unknown = self.algebra.unknown(ones(8 * size))
            self.memory.store(state.words, _BASES[place.root_] + reach.start + at, size, unknown)

    def octets(self, state: State, place: Place, count: int) -> list[Number]:
        found = []
        for at, size in chunks(place.offset_, count):
            found += self.memory.split(self.raw(state, place, at, size), size)
        return found

    def put_octets(self, state: State, place: Place, octets: tuple[Number, ...]) -> None:
        for at, size in chunks(place.offset_, len(octets)):
            self.put(state, place, at, size, self.memory.joined(octets[at : at + size]))

    def words(self, state: State, place: Place) -> tuple[Number, ...]:
        size = place.type_.size
        found = (self.raw(state, place, at, min(size - at, 8)) for at in range(0, size, 8))
        return tuple(self.algebra.narrow(each, state.guard) for each in found)

    def _index(self, state: State, place: Place) -> tuple[Number, int]:
        if place.index_ is None:
            return 0, 0
        index, array = place.index_
        return self.algebra.apply("%", self.value(state, index), array.count), array.item.size

    def _items(self, state: State, place: Place) -> list[tuple[Truth, int]] | None:
        item, stride = self._index(state, place)
        low, high = bounds(item)
        if high - low >= _MAX_ITEMS_TOLD_APART:
            return None
        return [(where, place.offset_ + at * stride) for where, at in self.algebra.values(item)]

    def _row_field(self, state: State, place: Place, at: int, size: int) -> RowField:
        if place.root_ not in state.rows:
            raise Undecided("the code uses a row that differs by the way to it")
        row = state.rows[place.root_]
        return RowField(row, place.offset_ + at, size, *self._index(state, place))


def is_in_table(place: Place) -> bool:
    return place.root_ not in _BASES and place.root_ is not CONTEXT


def chunks(offset: int, count: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` bytes at word boundaries, and yields each part's relative start and size."""
    at = 0
    while at < count:
        size = min(8 - (offset + at) % 8, count - at)
        yield at, size
        at += size
