"""Finds the packets for which a comparison of terms holds.

Where that cannot be worked out, the answer depends on a new variable, so both outcomes are
followed.
"""

from collections.abc import Hashable, Iterable
from itertools import pairwise

from flowsig.symbolic.arithmetic import Arithmetic
from flowsig.symbolic.bdd import Bdd, Truth
from flowsig.symbolic.terms import (
    Atom,
    Bits,
    Case,
    Cases,
    Number,
    Sum,
    Term,
    bounds,
    low_slice,
    ones,
    pieces_of,
)

_MAX_TRIED, _MAX_MATCHED = 64, 8
"""A term with at most this many values is tried value by value: in a sum, and in an equality."""
_ENDLESS = 1 << 256
_DIFFERENCES = {"<": (-_ENDLESS, -1), "<=": (-_ENDLESS, 0), ">": (1, _ENDLESS), ">=": (0, _ENDLESS)}


class Algebra(Arithmetic):
    """Adds comparisons to the arithmetic on terms. Each gives a set of packets."""

    def __init__(self, bdd: Bdd) -> None:
        super().__init__(bdd)
        self._known: dict[Hashable, Truth] = {}
        self._blasted: dict[Term, list[Truth]] = {}

    def size(self) -> int:
        return len(self._known) + len(self._results) + len(self._slices) + 8 * len(self._cases)

    def compare(self, operator: str, left: Number, right: Number) -> Truth:
        found = self._known.get((operator, left, right))
        if found is None:
            if operator in _DIFFERENCES:
                found = self._ordered(operator, left, right)
            else:
                found = self.equal(left, right) if operator == "==" else ~self.equal(left, right)
            self._known[operator, left, right] = found
        return found

    def within(self, number: Number, low: int, high: int) -> Truth:
        least, most = bounds(number)
        low, high = max(low, least), min(high, most)
        if isinstance(number, int) or low > high or (low, high) == (least, most):
            return self.bdd.of(low <= high)
        found = self._known.get((number, low, high))
        if found is None:
            found = self._known[number, low, high] = self._within(number, low, high)
        return found

    def equal(self, one: Number, other: Number, by_chance: bool = True) -> Truth:
        """Returns the packets for which they are equal. Unrelated terms are so only `by_chance`."""
        if isinstance(other, int):
            return self.within(one, other, other)
        if isinstance(one, int):
            return self.within(other, one, one)
        if one is other or one.high < other.low or other.high < one.low:
            return self.bdd.of(one is other)
        pair = (one, other, by_chance) if one.serial < other.serial else (other, one, by_chance)
        found = self._known.get(pair)
        if found is None:
            found = self._known[pair] = self._equal(*pair)
        return found

    def all_equal(self, some: Iterable[Number], others: Iterable[Number], by_chance: bool) -> Truth:
        found = self.bdd.true
        for one, other in zip(some, others, strict=True):
            found &= self.equal(one, other, by_chance)
        return found

    def either(self, one: Case, other: Case) -> Number:
        """Merges two cases. If they are known to be equal on one side, a single value is enough."""
        (where, first), (there, second) = one, other
        if first == second:
            return first
        keys: list[Hashable] = [(first, second, True), (second, first, True)]
        keys += ((term, n, n) for term, n in ((first, second), (second, first)) if type(n) is int)
        for same in filter(None, map(self._known.get, keys)):
            if there.imp(same).valid() or where.imp(same).valid():
                return first if there.imp(same).valid() else second
        return self.choose(where, first, second)

    def values(self, number: Number) -> Iterable[tuple[Truth, int]]:
        """Yields each value of the number with its packets. It is for terms with few values."""
        if isinstance(number, Cases):
            for where, each in number.cases:
                if isinstance(each, int):
                    yield where, each
                else:
                    yield from ((where & there, value) for there, value in self.values(each))
        else:
            low, high = bounds(number)
            yield from ((self.within(number, each, each), each) for each in range(low, high + 1))

    def fitted(self, number: Number, width: int, guard: Truth) -> Number:
        """Reduces it modulo 2**width. A sum that cannot overflow under `guard` stays a sum."""
        found = self.wrap(number, width)
        if isinstance(found, Cases) and found.has_cases:
            return self.cases((at, self.fitted(v, width, guard & at)) for at, v in found.cases)
        total, cut = low_slice(found) or (None, 0)
        if isinstance(total, Sum) and len(total.items) == 1 and total.high >> cut == 1:
            for base in (0, 1 << cut):
                if guard.imp(self.within(total, base, base + ones(cut))).valid():
                    return self.bounded(self.sum(((total, 1),), -base), 0, ones(cut))
        return found

    def is_tested(self, term: Term) -> bool:
        return term in self._blasted

    def bits(self, number: Number, start: int, width: int) -> list[Truth]:
        """Returns for each of those bits, from the lowest, the packets for which it is 1."""
        if isinstance(number, int):
            return [self.bdd.of(number >> at & 1) for at in range(start, start + width)]
        if number not in self._blasted:
            self._blasted[number] = self._blast(number)
        found = self._blasted[number]
        if start + width <= len(found):
            return found[start : start + width]
        sign = found[-1] if number.low < 0 else self.bdd.false
        return [found[at] if at < len(found) else sign for at in range(start, start + width)]

    def _ordered(self, operator: str, left: Number, right: Number) -> Truth:
        low, high = _DIFFERENCES[operator]
        if isinstance(right, int):
            return self.within(left, low + right, high + right)
        return self.bdd.union(
            both & self.within(self.sum(((one, 1), (other, -1))), low, high)
            for where, one in self.listed(left)
            for there, other in self.listed(right)
            if (both := where & there).satisfiable()
        )

    def _within(self, term: Term, low: int, high: int) -> Truth:
        if isinstance(term, Cases):
            return self._any((where & self.within(each, low, high)) for where, each in term.cases)
        if isinstance(term, Sum):
            return self._sum_within(term, low, high)
        if isinstance(term, Atom):
            return self._bits_within(term, 0, term.high.bit_length(), low, high)
        assert isinstance(term, Bits)
        position, whole, start, width = term.pieces[0]
        if position or term.constant or len(term.pieces) > 1:
            if low == high:
                return self._pieces_are(term, low)
            return self._pieces_at_most(term, high) & ~self._pieces_at_most(term, low - 1)
        periods = range(whole.low >> start + width, (whole.high >> start + width) + 1)
        if isinstance(whole, Atom) or periods.stop - periods.start > 3:
            return self._bits_within(whole, start, width, low, high, term)
        return self._any(
            self.within(
                whole, (each << width) + low << start, ((each << width) + high + 1 << start) - 1
            )
            for each in periods
        )

    def _any(self, parts: Iterable[Truth]) -> Truth:
        return self.bdd.union(filter(Truth.satisfiable, parts))

    def _bits_within(
        self, whole: Term, start: int, width: int, low: int, high: int, term: Term | None = None
    ) -> Truth:
        """The bits may hold a number outside the term's range, which counts as its nearer end."""
        bdd, bits, term = self.bdd, self.bits(whole, start, width), term or whole
        first = 0 if low == term.low else low
        last = ones(width) if high == term.high else high
        if first == last:
            return bdd.exactly(bits, first)
        return bdd.at_most(bits, last) & ~(bdd.at_most(bits, first - 1) if first else bdd.false)

    def _pieces_are(self, term: Bits, number: int) -> Truth:
        found, rest = self.bdd.true, number
        for position, whole, start, width in term.pieces:
            part = number >> position & ones(width)
            rest ^= part << position
            found &= self.within(self.slice(whole, start, width), part, part)
        return found if rest == term.constant else self.bdd.false

    def _pieces_at_most(self, term: Bits, number: int) -> Truth:
        position, whole, start, width = term.pieces[-1]
        above, limit = term.constant >> position + width, number >> position + width
        if above != limit:
            return self.bdd.of(above < limit)
        top, part = self.slice(whole, start, width), number >> position & ones(width)
        rest = self.within(self.slice(term, 0, position), 0, number & ones(position))
        return self.within(top, 0, part - 1) | (self.within(top, part, part) & rest)

    def _sum_within(self, term: Sum, low: int, high: int) -> Truth:
        low = -_ENDLESS if low == term.low else low - term.constant
        high = _ENDLESS if high == term.high else high - term.constant
        if len(term.items) == 1:
            item, factor = term.items[0]
            if factor < 0:
                low, high, factor = -high, -low, -factor
            return self.within(item, -(-low // factor), high // factor)
        small, factor = min(term.items, key=lambda item: item[0].high - item[0].low)
        if len(term.items) == 2 and small.high - small.low < _MAX_TRIED:
            rest = self.sum(each for each in term.items if each[0] is not small)
            return self._any(
                where & self.within(rest, low - factor * value, high - factor * value)
                for where, value in self.values(small)
            )
        sign = 1 if term.items[0][1] > 0 else -1
        plain = self.sum((item, sign * factor) for item, factor in term.items)
        least, most = bounds(plain)
        if sign < 0:
            low, high = -high, -low
        return self.within(self.atom("sum", (plain,), 0, most - least), low - least, high - least)

    def _blast(self, term: Term) -> list[Truth]:
        width = max(term.high, ~term.low).bit_length() + (term.low < 0)
        if isinstance(term, Bits):
            found = self.bits(term.constant, 0, width)
            for position, whole, start, count in term.pieces:
                found[position : position + count] = self.bits(whole, start, count)
            return found
        if isinstance(term, Cases):
            each = [(where, self.bits(value, 0, width)) for where, value in term.cases]
            return [self._any(where & bits[at] for where, bits in each) for at in range(width)]
        if isinstance(term, Sum) and len(term.items) == 1 and term.items[0][1].bit_count() == 1:
            item, factor = term.items[0]
            shift = factor.bit_length() - 1
            bits = [*[self.bdd.false] * shift, *self.bits(item, 0, width - shift)]
            if factor < 0:
                return self.bdd.plus([~bit for bit in bits], term.constant + 1)
            return self.bdd.plus(bits, term.constant)
        return self.bdd.fresh(width)

    def _equal(self, one: Term, other: Term, by_chance: bool) -> Truth:
        cases: list[Case] = [*self.listed(one), *self.listed(other)]
        if len(cases) > 2:
            return self._any(
                both & self.equal(first, second, by_chance)
                for where, first in self.listed(one)
                for there, second in self.listed(other)
                if (both := where & there).satisfiable()
            )
        difference = self.sum(((one, 1), (other, -1)))
        if min(one.low, other.low) >= 0:
            width = max(one.high, other.high).bit_length()
            if _unknowns(difference) > 1:
                difference = self.wrap(difference, width)
            cuts = sorted({0, width, *_cuts(one, width), *_cuts(other, width)})
            if _unknowns(difference) > 1 and len(cuts) > 2:
                spans = [(start, end - start) for start, end in pairwise(cuts)]
                ours, theirs = ([self.slice(each, *at) for at in spans] for each in (one, other))
                return self.all_equal(ours, theirs, by_chance)
        if _unknowns(difference) < 2:
            return self.within(difference, 0, 0)
        alike = self._alike(one, other)
        for small, rest in ((one, other), (other, one)):
            if isinstance(small, Cases) or (by_chance and small.high - small.low < _MAX_MATCHED):
                listed = small.cases if isinstance(small, Cases) else self.values(small)
                each = (where & self.equal(rest, value, by_chance) for where, value in listed)
                return alike | self._any(each)
        return alike | self.bdd.fresh(1)[0] if by_chance else alike

    def _alike(self, one: Term, other: Term) -> Truth:
        """Returns the packets for which the two are the same function of equal arguments."""
        found = self._known.get(("alike", one, other))
        if found is None:
            (form, ours), (other_form, theirs) = _parts(one), _parts(other)
            found = self.bdd.of(form == other_form)
            for first, second in zip(ours, theirs, strict=True) if form == other_form else ():
                if first == second:
                    continue
                if isinstance(first, int) or isinstance(second, int) or not _is_like(first, second):
                    found &= self.equal(first, second, by_chance=False)
                else:
                    found &= self._alike(first, second)
            self._known["alike", one, other] = found
        return found


def _unknowns(number: Number) -> int:
    inner = low_slice(number)
    whole = inner[0] if inner else number
    return len(whole.items) if isinstance(whole, Sum) else isinstance(whole, Term)


def _cuts(term: Term, width: int) -> Iterable[int]:
    constant, pieces = pieces_of(term)
    if constant or len(pieces) > 1 or pieces[0][0]:
        for position, _, _, count in pieces:
            yield from (position, min(position + count, width))


def _is_like(one: Term, other: Term) -> bool:
    return _parts(one)[0] == _parts(other)[0]


def _parts(term: Term) -> tuple[Hashable, tuple[Number, ...]]:
    """Returns the function that the term applies, and its arguments."""
    if isinstance(term, Atom):
        return (term.name, len(term.arguments)), term.arguments
    if isinstance(term, Sum):
        items, factors = zip(*term.items, strict=True)
        return ("sum", term.constant, factors), items
    if isinstance(term, Bits):
        layout = tuple((position, start, width) for position, _, start, width in term.pieces)
        return ("bits", term.constant, layout), tuple(piece[1] for piece in term.pieces)
    return term, ()
