"""Evaluates a long list of rules from its tuple-space index, without following the hashes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from flowsig.pm.classify import terms as t
from flowsig.pm.classify.tuple_space import RuleIndex
from flowsig.symbolic.bdd import Bdd, Truth
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.terms import Number, Term, ones, pieces_of

_MAX_TOLD_APART = 64


class Ranking:
    """The sets of packets that the rules match, in the rules' order.

    Unions of the first N sets are costly, so they are built on demand from aligned blocks.
    """

    def __init__(
        self, bdd: Bdd, matches: list[tuple[Truth, int]], anywhere: dict[int, bool]
    ) -> None:
        self._anywhere = anywhere
        self._bdd, self._matches = bdd, matches
        self._unions: dict[tuple[int, int], Truth] = {}

    def _union(self, level: int, at: int) -> Truth:
        """Returns the union of block `at`, which has 2**level sets."""
        if not level:
            return self._matches[at][0]
        if (level, at) not in self._unions:
            halves = self._union(level - 1, 2 * at), self._union(level - 1, 2 * at + 1)
            self._unions[level, at] = halves[0] | halves[1]
        return self._unions[level, at]

    def first_of(self, wanted: set[int]) -> Truth:
        """Returns the packets whose first match is at one of these positions."""
        found = self._bdd.false
        pieces = self._aligned(wanted)
        # From the last, so that a long run of other matches is taken away in one step.
        for level, at, is_wanted in reversed(pieces):
            union = self._union(level, at)
            found = union | found if is_wanted else union.imp_strict(found)
        return found

    def _aligned(self, wanted: set[int]) -> list[tuple[int, int, bool]]:
        pieces: list[tuple[int, int, bool]] = []
        for at in range(len(self._matches)):
            level, is_wanted = 0, at in wanted
            while at % 2 and pieces and pieces[-1] == (level, at - 1, is_wanted):
                pieces.pop()
                level, at = level + 1, at // 2
            pieces.append((level, at, is_wanted))
        return pieces

    def met(self, among: Truth, numbers: Collection[int]) -> Iterator[int]:
        """Yields those of the rules that are the first match of some of the packets."""
        for at, (where, result) in enumerate(self._matches):
            if result >> 32 in numbers and (cube := (where & among).pick_cube()):
                levels = (level for level in range(at.bit_length()) if at >> level & 1)
                earlier = [self._union(level, (at >> level) - 1) for level in levels]
                # Mostly one packet shows it, which is far cheaper than the set of all.
                given = {variable: bit for variable, bit in enumerate(cube) if bit is not None}
                point = (self._anywhere | given).items()
                if any(each.eval(point) for each in earlier):
                    left = where & among
                    for each in earlier:
                        left = each.imp_strict(left)
                    if not left.satisfiable():
                        continue
                yield result >> 32


def first_match(
    algebra: Algebra,
    index: RuleIndex,
    words: Sequence[Number],
    guard: Truth,
    rankings: dict[Number, Ranking],
) -> Number:
    """Returns the search's result, with the rule's number in its high half.

    For a long list that number is an unknown, for which a Ranking is added to `rankings`.
    """
    search = _Search(algebra, index, words)
    listed = ((search.matching(term, test), result) for term, result, test in index.listed())
    matches = [(where, result) for where, result in listed if where is not None]
    matches.append((algebra.bdd.true, index.unmatched))
    ranking = Ranking(algebra.bdd, matches, algebra.bdd.any_point(search.bits()))

    def by(shift: int) -> Number:
        positions: defaultdict[int, set[int]] = defaultdict(set)
        for at, (_, result) in enumerate(matches):
            positions[result >> shift & ones(32)].add(at)
        commonest = max(positions, key=lambda each: len(positions[each]))
        cases = [(ranking.first_of(at) & guard, n) for n, at in positions.items() if n != commonest]
        rest = algebra.bdd.union(where for where, _ in cases).imp_strict(guard)
        return algebra.cases([*cases, (rest, commonest)])

    if len(matches) <= _MAX_TOLD_APART:
        rule = by(32)
    else:
        rule = algebra.unknown(index.unmatched >> 32)
        rankings[rule] = ranking
    return algebra.join(((0, by(0)), (32, rule)))


class _Search:
    def __init__(self, algebra: Algebra, index: RuleIndex, words: Sequence[Number]) -> None:
        self._algebra, self._words = algebra, words
        self._ports = algebra.slice(words[1], 16, 16), algebra.slice(words[1], 0, 16)
        self._fixed = self._constant = 0
        self._fields: list[tuple[int, int, Number]] = []
        for at, word in enumerate(words[: index.width]):
            constant, pieces = (word, ()) if isinstance(word, int) else pieces_of(word)
            self._constant |= constant << 64 * at
            self._fixed |= t.WORD << 64 * at
            for position, whole, start, width in pieces:
                self._fixed ^= ones(width) << 64 * at + position
                piece = algebra.slice(whole, start, width)
                self._fields.append((64 * at + position, ones(width), piece))
        self._tests = {t.MATCHED: algebra.bdd.true, t.UNMATCHED: algebra.bdd.false}
        self._listed = {number: test for test, number in index.graph.tests.items()}

    def bits(self) -> Iterator[Truth]:
        for _, every, field in self._fields:
            if isinstance(field, Term) and self._algebra.is_tested(field):
                yield from self._algebra.bits(field, 0, every.bit_length())

    def matching(self, term: t.Term, test: int) -> Truth | None:
        """Returns the packets that match the term, or None if constant fields rule it out."""
        if (term.value ^ self._constant) & term.mask & self._fixed:
            return None
        algebra, found = self._algebra, self._test(test)
        if term.ports != t.ANY_PORTS:
            found &= algebra.within(self._ports[0], *term.ports[:2])
            found &= algebra.within(self._ports[1], *term.ports[2:])
        for position, every, field in reversed(self._fields):
            if mask := term.mask >> position & every:
                masked = field if mask == every else algebra.apply("&", field, mask)
                found &= algebra.equal(masked, term.value >> position & every)
        return found

    def _test(self, number: int) -> Truth:
        waiting = [number]
        while number not in self._tests:
            test = self._listed[waiting[-1]]
            if open_ends := [each for each in (test.yes, test.no) if each not in self._tests]:
                waiting += open_ends
                continue
            masked = self._algebra.apply("&", self._words[test.word], test.mask)
            holds = self._algebra.within(masked, test.low, test.low + test.span)
            self._tests[waiting.pop()] = holds.ite(self._tests[test.yes], self._tests[test.no])
        return self._tests[number]
