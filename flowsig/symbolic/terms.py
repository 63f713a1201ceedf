"""Terms: numbers that depend on the packet. Terms of equal structure are the same object.

That is how a field is known to be unchanged after it was cut into bytes, put into a tunnel or a
table, and taken out again.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from flowsig.symbolic.bdd import Bdd, Truth

MAX_CASES = 16
"""Arithmetic is done case by case, for a term with at most this many cases."""

_serials = itertools.count()


class Term:
    """A number that depends on the packet, and lies between `low` and `high`."""

    __slots__ = ("has_cases", "high", "low", "serial")

    def __init__(self, low: int, high: int, has_cases: bool = False) -> None:
        self.low, self.high, self.has_cases = low, high, has_cases
        self.serial = next(_serials)


Number: TypeAlias = int | Term
Piece: TypeAlias = tuple[int, Term, int, int]
"""(position, term, start, width): `width` bits of the term from `start` on, put at `position`."""
Case: TypeAlias = tuple[Truth, Number]


class Atom(Term):
    """An input, or the result of a function of which only the arguments and the range are known."""

    __slots__ = ("arguments", "name")
    name: Hashable
    arguments: tuple[Number, ...]


class Bits(Term):
    """A concatenation of pieces of terms, in rising positions, with constant bits around them."""

    __slots__ = ("constant", "pieces")
    constant: int
    pieces: tuple[Piece, ...]


class Sum(Term):
    """An exact sum, which may be negative or overflow a word. So only a slice of it is a value."""

    __slots__ = ("constant", "items")
    constant: int
    items: tuple[tuple[Term, int], ...]


class Cases(Term):
    """A choice of values. The conditions are disjoint, and cover the packets it was made for."""

    __slots__ = ("are_constants", "cases")
    are_constants: bool
    cases: tuple[Case, ...]


def bounds(number: Number) -> tuple[int, int]:
    """Returns the least and the greatest value that the number can have."""
    return (number, number) if isinstance(number, int) else (number.low, number.high)


def ones(width: int) -> int:
    """Returns a mask of the low `width` bits."""
    return (1 << width) - 1


def pieces_of(term: Term) -> tuple[int, Sequence[Piece]]:
    if isinstance(term, Bits):
        return term.constant, term.pieces
    return 0, ((0, term, 0, term.high.bit_length()),)


def low_slice(term: Number) -> tuple[Term, int] | None:
    """If the term is another term modulo 2**N, returns that term and N."""
    if isinstance(term, Bits) and len(term.pieces) == 1 and not term.constant:
        position, whole, start, width = term.pieces[0]
        if not position and not start:
            return whole, width
    return None


class Terms:
    """Makes terms, each in its simplest form."""

    def __init__(self, bdd: Bdd) -> None:
        self.bdd = bdd
        self._atoms: dict[Hashable, Atom] = {}
        self._bits: dict[Hashable, Bits] = {}
        self._sums: dict[Hashable, Sum] = {}
        self._cases: dict[Hashable, Cases] = {}
        self._slices: dict[Hashable, Number] = {}
        self._wrapped: dict[Hashable, Number] = {}
        self._chosen: dict[Hashable, Number] = {}
        self._lifted: dict[Term, Number] = {}

    def atom(self, name: Hashable, arguments: tuple[Number, ...], low: int, high: int) -> Number:
        if low == high:
            return low
        if not (found := self._atoms.get((name, arguments))):
            found = self._atoms[name, arguments] = Atom(low, high)
            found.name, found.arguments = name, arguments
        return found

    def atoms_named(self, name: Hashable) -> list[Atom]:
        return [each for each in self._atoms.values() if each.name == name]

    def unknown(self, high: int, low: int = 0) -> Number:
        return self.atom(next(_serials), (), low, high)

    def slice(self, number: Number, start: int, width: int) -> Number:
        if isinstance(number, int):
            return number >> start & (1 << width) - 1
        if not start and number.low >= 0 and not number.high >> width:
            return number
        found = self._slices.get((number, start, width))
        if found is None:
            found = self._slices[number, start, width] = self._slice(number, start, width)
        return found

    def _slice(self, term: Term, start: int, width: int) -> Number:
        if not width or term.low >> start == term.high >> start:
            return term.low >> start & ones(width)
        if isinstance(term, Bits):
            parts: list[tuple[int, Number]] = []
            for position, whole, first, count in term.pieces:
                begin, end = max(position, start), min(position + count, start + width)
                if begin < end:
                    cut = self.slice(whole, first + begin - position, end - begin)
                    parts.append((begin - start, cut))
            return self.join(parts, term.constant >> start & ones(width))
        if isinstance(term, Cases) and (term.has_cases or term.are_constants):
            return self.each(term, lambda value: self.slice(value, start, width))
        if term.low >= 0:
            width = min(width, term.high.bit_length() - start)
        return self._of_pieces(0, ((0, term, start, width),))

    def join(self, parts: Iterable[tuple[int, Number]], constant: int = 0) -> Number:
        """Concatenates numbers. Their positions must rise, and they must not overlap."""
        pieces: list[Piece] = []
        for position, number in parts:
            if isinstance(number, int):
                constant |= number << position
                continue
            more, inner = pieces_of(number)
            constant |= more << position
            for at, whole, start, width in inner:
                at += position
                if pieces and pieces[-1][1] is whole:
                    before, _, first, count = pieces[-1]
                    if before + count == at and first + count == start:
                        pieces[-1] = (before, whole, first, count + width)
                        continue
                pieces.append((at, whole, start, width))
        return self._of_pieces(constant, tuple(pieces)) if pieces else constant

    def _of_pieces(self, constant: int, pieces: tuple[Piece, ...]) -> Term:
        if found := self._bits.get((constant, pieces)):
            return found
        low = high = constant
        has_cases = False
        for position, whole, start, width in pieces:
            has_cases |= whole.has_cases
            if whole.low >> start + width == whole.high >> start + width:
                if not (constant or position or start or whole.low >> width) and len(pieces) == 1:
                    return whole
                low += (whole.low >> start & ones(width)) << position
                high += (whole.high >> start & ones(width)) << position
            else:
                high += ones(width) << position
        found = self._bits[constant, pieces] = Bits(low, high, has_cases)
        found.constant, found.pieces = constant, pieces
        return found

    def sum(self, items: Iterable[tuple[Number, int]], constant: int = 0) -> Number:
        """Adds the numbers up, each multiplied by its factor."""
        factors: dict[Term, int] = {}
        waiting = list(items)
        for number, factor in waiting:
            if isinstance(number, int):
                constant += number * factor
            elif isinstance(number, Sum):
                constant += number.constant * factor
                waiting += ((term, inner * factor) for term, inner in number.items)
            elif isinstance(number, Bits) and (whole := _but_for_a_constant(number)):
                constant += (number.low - whole.low) * factor
                waiting.append((whole, factor))
            else:
                factors[number] = factors.get(number, 0) + factor
        kept = tuple(sorted(((t, f) for t, f in factors.items() if f), key=_serial))
        if not kept:
            return constant
        if len(kept) == 1 and kept[0][1] == 1 and not constant:
            return kept[0][0]
        if not (found := self._sums.get((constant, kept))):
            low = high = constant
            for term, factor in kept:
                low += factor * (term.low if factor > 0 else term.high)
                high += factor * (term.high if factor > 0 else term.low)
            found = self._sums[constant, kept] = Sum(low, high)
            found.constant, found.items = constant, kept
        return found

    def bounded(self, number: Number, low: int, high: int) -> Number:
        """Narrows a sum's range, for packets for which it is known to lie in that range."""
        if not isinstance(number, Sum):
            return number
        key = (number.constant, number.items, max(low, number.low), min(high, number.high))
        if not (found := self._sums.get(key)):
            found = self._sums[key] = Sum(*key[2:])
            found.constant, found.items = key[:2]
        return found

    def wrap(self, number: Number, width: int) -> Number:
        """Reduces it modulo 2**width. What was added and subtracted again in that width cancels."""
        if isinstance(number, int) or (number.low >= 0 and not number.high >> width):
            return self.slice(number, 0, width)
        if isinstance(number, Cases) and number.has_cases:
            return self.each(number, lambda value: self.wrap(value, width))
        found = self._wrapped.get((number, width))
        if found is None:
            found = self._wrapped[number, width] = self._wrap(number, width)
        return found

    def _wrap(self, number: Term, width: int) -> Number:
        waiting: list[tuple[Term, int]] = [(number, 1)]
        kept: list[tuple[Number, int]] = []
        for term, factor in waiting:
            if isinstance(term, Sum):
                kept.append((term.constant, factor))
                waiting += ((each, times * factor) for each, times in term.items)
            elif (inner := low_slice(term)) and inner[1] >= width:
                waiting.append((inner[0], factor))
            else:
                kept.append((term, factor))
        total = self.sum(kept)
        if isinstance(total, Sum):
            half = 1 << width - 1
            nearest = [(term, (factor + half) % (2 * half) - half) for term, factor in total.items]
            total = self.sum(nearest, total.constant)
            total = self.sum([(total, 1)], -(bounds(total)[0] >> width << width))
        return self.slice(total, 0, width)

    def cases(self, cases: Iterable[Case]) -> Number:
        grouped: dict[Number, list[Truth]] = {}
        for condition, value in cases:
            if isinstance(value, Cases) and (value.has_cases or value.are_constants):
                parts = [(condition & inner, each) for inner, each in value.cases]
            else:
                parts = [(condition, value)]
            for part, each in parts:
                if part.satisfiable():
                    grouped.setdefault(each, []).append(part)
        if len(grouped) < 2:
            return next(iter(grouped), 0)
        union = self.bdd.union
        by_value = {each: union(all_) if all_[1:] else all_[0] for each, all_ in grouped.items()}
        lows, highs = zip(*map(bounds, by_value), strict=True)
        if sum(isinstance(each, Term) for each in by_value) > MAX_CASES:
            return self.unknown(max(highs), min(lows))
        key = frozenset(by_value.items())
        if not (found := self._cases.get(key)):
            found = self._cases[key] = Cases(min(lows), max(highs), len(by_value) <= MAX_CASES)
            found.are_constants = all(isinstance(each, int) for each in by_value)
            found.cases = tuple((condition, value) for value, condition in by_value.items())
        return found

    def choose(self, condition: Truth, one: Number, other: Number) -> Number:
        if one == other:
            return one
        found = self._chosen.get((condition, one, other))
        if found is None:
            found = self.cases(((condition, one), (~condition, other)))
            self._chosen[condition, one, other] = found
        return found

    def each(self, term: Cases, function: Callable[[Number], Number]) -> Number:
        return self.cases((where, function(value)) for where, value in term.cases)

    def listed(self, number: Number) -> Sequence[Case]:
        """Returns the number's cases if they are few, and otherwise the number as its only case."""
        if isinstance(number, Bits) and number.has_cases:
            if number not in self._lifted:
                self._lifted[number] = self._lift(number)
            number = self._lifted[number]
        if isinstance(number, Cases) and number.has_cases:
            return number.cases
        return ((self.bdd.true, number),)

    def _lift(self, term: Bits) -> Number:
        paths: list[tuple[Truth, list[tuple[int, Number]]]] = [(self.bdd.true, [])]
        for position, whole, start, width in term.pieces:
            paths = [
                (both, [*parts, (position, self.slice(value, start, width))])
                for condition, parts in paths
                for where, value in self.listed(whole)
                if (both := condition & where).satisfiable()
            ]
            if len(paths) > MAX_CASES:
                return term
        return self.cases((where, self.join(parts, term.constant)) for where, parts in paths)

    def narrow(self, number: Number, guard: Truth) -> Number:
        """Returns the number without the cases that no packet of `guard` has."""
        if isinstance(number, int) or not number.has_cases:
            return number
        found = self._chosen.get((number, guard))
        if found is None:
            listed = self.listed(number)
            left = [each for each in listed if (each[0] & guard).satisfiable()]
            if len(left) == 1:
                found = left[0][1]
            elif len(left) < len(listed):
                found = self.cases(left)
            else:
                found = self._lifted.get(number, number)
            self._chosen[number, guard] = found
        return found


def _serial(item: tuple[Term, int]) -> int:
    return item[0].serial


def _but_for_a_constant(term: Bits) -> Term | None:
    position, whole, start, width = term.pieces[0]
    is_whole = not position and not start and whole.low >> width == whole.high >> width
    return whole if is_whole and len(term.pieces) == 1 else None
