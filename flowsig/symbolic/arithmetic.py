"""The IR's operators on terms. What has no simple form becomes an Atom, so nothing is ruled out."""

from collections.abc import Hashable, Iterator

from flowsig.compiler.interpreter import OPERATORS
from flowsig.symbolic.bdd import Bdd
from flowsig.symbolic.checksums import Checksums
from flowsig.symbolic.terms import (
    MAX_CASES,
    Bits,
    Cases,
    Number,
    Term,
    Terms,
    bounds,
    ones,
    pieces_of,
)

WORD = 2**64 - 1


class Arithmetic(Terms):
    def __init__(self, bdd: Bdd) -> None:
        super().__init__(bdd)
        self.checksums = Checksums(self)
        self._results: dict[Hashable, Number] = {}

    def apply(self, operator: str, left: Number, right: Number) -> Number:
        if isinstance(left, int) and isinstance(right, int):
            return OPERATORS[operator](left, right) & WORD
        found = self._results.get((operator, left, right))
        if found is None:
            found = self._results[operator, left, right] = self._by_cases(operator, left, right)
        return found

    def swapped(self, number: Number, size: int) -> Number:
        """Returns the number with its `size` bytes in the other order."""
        if isinstance(number, int):
            return int.from_bytes(number.to_bytes(size), "little")
        found = self._results.get((number, size))
        if found is None:
            parts = ((8 * at, self.slice(number, 8 * (size - 1 - at), 8)) for at in range(size))
            found = self._results[number, size] = self.join(parts)
        return found

    def spliced(self, whole: Number, start: int, width: int, part: Number) -> Number:
        """Returns the word with `width` bits from `start` on replaced by `part`."""
        if isinstance(whole, int) and isinstance(part, int):
            return whole & ~(ones(width) << start) | part << start
        found = self._results.get((whole, start, width, part))
        if found is None:
            end = start + width
            above = self.slice(whole, end, 64 - end)
            found = self.join(((0, self.slice(whole, 0, start)), (start, part), (end, above)))
            self._results[whole, start, width, part] = found
        return found

    def _by_cases(self, operator: str, left: Number, right: Number) -> Number:
        if isinstance(left, Cases) and left.are_constants and isinstance(right, int):
            return self.each(left, lambda value: self.apply(operator, value, right))
        lefts, rights = self.listed(left), self.listed(right)
        if len(lefts) + len(rights) > 2:
            pairs = [
                (both, one, other)
                for where, one in lefts
                for there, other in rights
                if (both := where & there).satisfiable()
            ]
            if len(pairs) <= MAX_CASES:
                return self.cases((both, self.apply(operator, *pair)) for both, *pair in pairs)
        found = self._simple(operator, left, right)
        if found is not None:
            return found
        most, other = bounds(left)[1], bounds(right)[1]
        widest = ones(max(most, other).bit_length())
        highs = {"&": min(most, other), "|": widest, "^": widest, "/": most, "%": most, ">>": most}
        if operator == "/" and isinstance(right, int):
            highs["/"] = most // right
        if operator == "%" and bounds(right)[0]:
            highs["%"] = min(most, other - 1)
        return self.atom(operator, (left, right), 0, highs.get(operator, WORD))

    def _simple(self, operator: str, left: Number, right: Number) -> Number | None:
        if isinstance(left, int) and operator in "*&|^":
            left, right = right, left
        match operator, left, right:
            case "+", _, _:
                found = self._folded(left, right)
                return self.wrap(self.sum(((left, 1), (right, 1))), 64) if found is None else found
            case "-", _, _:
                return self.wrap(self.sum(((left, 1), (right, -1))), 64)
            case "*", _, int(factor):
                return self.wrap(self.sum(((left, factor),)), 64)
            case "<<", _, int(count):
                return self.join(((count % 64, self.slice(left, 0, 64 - count % 64)),))
            case ">>", _, int(count):
                return self.slice(left, count % 64, 64)
            case "/", _, int(divisor) if divisor.bit_count() < 2:
                return divisor and self.slice(left, divisor.bit_length() - 1, 64)
            case "%", _, int(divisor) if divisor.bit_count() < 2:
                return self.slice(left, 0, divisor.bit_length() - 1) if divisor else left
            case "&", _, int(mask):
                return self._masked(left, mask)
            case "|", _, int(mask):
                return self.join(((0, self._masked(left, WORD ^ mask)),), mask)
            case "^", _, 0:
                return left
            # A word of a hash keeps its form, so that equal keys are seen to give equal hashes.
            case "^", Term(high=high), int(mask) if high >> 32 == 0 or mask == WORD:
                return self._flipped(left, mask)
            case "|" | "^", Term() as one, Term() as other if not _mask(one) & _mask(other):
                (first, pieces), (second, more) = pieces_of(one), pieces_of(other)
                both = sorted((*pieces, *more), key=lambda piece: piece[0])
                return self.join(((p[0], self.slice(*p[1:])) for p in both), first | second)
        return None

    def _masked(self, number: Number, mask: int) -> Number:
        return self.join((at, self.slice(number, at, width)) for at, width in _runs(mask))

    def _flipped(self, number: Number, mask: int) -> Number:
        parts = [(at, self.slice(number, at, width)) for at, width in _runs(WORD ^ mask)]
        for at, width in _runs(mask):
            parts.append((at, self.sum(((self.slice(number, at, width), -1),), ones(width))))
        return self.join(sorted(parts, key=lambda part: part[0]))

    def _folded(self, low: Number, carry: Number) -> Number | None:
        if isinstance(carry, Bits) and len(carry.pieces) == 1:
            _, total, start, _ = carry.pieces[0]
            if start in (16, 32) and total.low >= 0:
                halves = self.slice(total, 0, start), self.slice(total, start, 64)
                if halves == (low, carry):
                    return self.checksums.folded(total, start)
        return None


def _mask(term: Term) -> int:
    constant, pieces = pieces_of(term)
    return constant | sum(ones(width) << position for position, _, _, width in pieces)


def _runs(mask: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the length of each run of ones."""
    while mask:
        lowest = mask & -mask
        run = mask & ~(mask + lowest)
        yield lowest.bit_length() - 1, run.bit_count()
        mask ^= run
