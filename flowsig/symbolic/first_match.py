"""Evaluates a long list of rules from its tuple-space index, without following the hashes."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from flowsig.pm.classify import terms as t
from flowsig.pm.classify.tuple_space import Entry, RuleIndex
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.context import LONG_LIST
from flowsig.symbolic.rule_search import Search
from flowsig.symbolic.terms import Number, ones

_MAX_TOLD_APART = 64
_TERMS_A_BLOCK, _TERMS_A_STEP = 256, 16
_EVERYTHING = t.Term(0, 0, t.ANY_PORTS, ())


class Ranking:
    """The sets of packets that the rules match, in the rules' order.

    Unions of the first N sets are costly, so they are built on demand from aligned blocks.
    """

    def __init__(self, search: Search, entries: Sequence[Entry]) -> None:
        self._search, self._entries = search, entries
        self._unions: dict[tuple[int, int], Truth] = {}

    @cached_property
    def _matches(self) -> list[tuple[Truth, int]]:
        return [(self._search.matching(each), each[1]) for each in self._entries]

    @cached_property
    def _anywhere(self) -> dict[int, bool]:
        return self._search.bdd.any_point(self._search.bits())

    def _union(self, level: int, at: int) -> Truth:
        """Returns the union of block `at`, which has 2**level sets."""
        if not level:
            return self._matches[at][0]
        if (level, at) not in self._unions:
            halves = self._union(level - 1, 2 * at), self._union(level - 1, 2 * at + 1)
            self._unions[level, at] = halves[0] | halves[1]
        return self._unions[level, at]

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


class _Decided(NamedTuple):
    """The packets that some rules in a row match, and those that get each value from them."""

    matched: Truth
    by_value: dict[int, Truth]


class RuleLists:
    """Evaluates the rule lists of one analysis, and keeps what they have in common."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra, self._bdd = algebra, algebra.bdd
        self.steps = 0
        self.rankings: dict[Number, Ranking] = {}
        """For a long list the rule's number is an unknown, which these explain."""
        self._met: set[Search] | None = None
        self._searches: dict[Hashable, Search] = {}
        self._blocks: dict[Hashable, _Decided] = {}
        self._wholes: dict[Hashable, _Decided] = {}

    @contextmanager
    def blurred(self) -> Iterator[set[Search]]:
        """Meanwhile a long list may give any of its outcomes. Yields the searches that are made."""
        self._met = met = set[Search]()
        try:
            yield met
        finally:
            self._met = None

    def first_match(self, index: RuleIndex, words: Sequence[Number], guard: Truth) -> Number:
        """Returns the search's result, with the rule's number in its high half."""
        key = index, tuple(words)
        search = self._searches.get(key) or Search(self._algebra, index, words)
        self._searches[key] = search
        if self._met is not None:
            self._met.add(search)
            if len(index.entries) > LONG_LIST:
                return self._any_result(index)
        self.steps += len(index.entries) // _TERMS_A_STEP
        entries = search.within(guard, index.entries)
        entries = [*entries, (_EVERYTHING, index.unmatched, t.MATCHED)]
        if len(entries) <= _MAX_TOLD_APART:
            rule = self._value(search, entries, 32, guard)
        else:
            rule = self._algebra.unknown(index.unmatched >> 32)
            self.rankings[rule] = Ranking(search, entries)
        return self._algebra.join(((0, self._value(search, entries, 0, guard)), (32, rule)))

    def _any_result(self, index: RuleIndex) -> Number:
        algebra, outcomes = self._algebra, index.outcomes
        choice = algebra.unknown(len(outcomes) - 1)
        outcome = algebra.cases((where, outcomes[at]) for where, at in algebra.values(choice))
        return algebra.join(((0, outcome), (32, algebra.unknown(index.unmatched >> 32))))

    def _value(self, search: Search, entries: list[Entry], shift: int, guard: Truth) -> Number:
        """Returns one half of the result. The last entry matches all."""
        if len(entries) > _MAX_TOLD_APART:
            entries = self._deciding(search, entries, guard)
        *entries, (_, last, _) = entries
        rest = last >> shift & ones(32)
        region = search.region(guard) if len(entries) > LONG_LIST else self._bdd.true
        blocks = [self._block(search, each, shift, rest, region) for each in _blocks_of(entries)]
        key = tuple(map(id, blocks))
        if key not in self._wholes:
            self._wholes[key] = self._in_turn(blocks)
        cases = [(where & guard, value) for value, where in self._wholes[key].by_value.items()]
        others = self._bdd.union(where for where, _ in cases)
        return self._algebra.cases([*cases, (others.imp_strict(guard), rest)])

    def _deciding(self, search: Search, entries: list[Entry], guard: Truth) -> list[Entry]:
        """Leaves out the rules that change the outcome of no packet of the guard."""
        entries = entries[: search.first_to_take_all(guard, entries) + 1]
        rest = entries[-1][1] & ones(32)
        others = [at for at, each in enumerate(entries) if each[1] & ones(32) != rest]
        if not others:
            return entries[-1:]
        last, entries = entries[-1], entries[: others[-1] + 1]
        if len(others) <= _MAX_TOLD_APART:
            # A long row of exceptions matters only where it overlaps these few.
            contested = self._bdd.union(search.matching(entries[at]) for at in others) & guard
            if not contested.satisfiable():
                return [last]
            entries = [*search.within(contested, entries, keep=set(others))]
        return [*entries, last]

    def _block(
        self, search: Search, entries: Sequence[Entry], shift: int, rest: int, region: Truth
    ) -> _Decided:
        values = [each[1] >> shift & ones(32) for each in entries]
        terms = (each[0] for each in entries)
        key = search.variables, region, rest, *terms, *values, *(search.test(e[2]) for e in entries)
        if key not in self._blocks:
            self.steps += len(entries)
            sets = zip((search.matching(each) & region for each in entries), values, strict=True)
            parts = [_Decided(at, {} if value == rest else {value: at}) for at, value in sets]
            self._blocks[key] = self._in_turn(parts)
        return self._blocks[key]

    def _in_turn(self, parts: list[_Decided]) -> _Decided:
        """Joins them pairwise. In a row, an ever larger first operand would be reworked."""
        parts = parts or [_Decided(self._bdd.false, {})]
        while len(parts) > 1:
            self._bdd.make_room()
            parts = [*map(_followed_by, parts[::2], parts[1::2]), *parts[len(parts) & ~1 :]]
        return parts[0]


def _followed_by(first: _Decided, then: _Decided) -> _Decided:
    matched, by_value = first.matched | then.matched, dict(first.by_value)
    for value, where in then.by_value.items():
        if value not in by_value:
            by_value[value] = first.matched.imp_strict(where)
        elif (by_value[value], where) == (first.matched, then.matched):
            by_value[value] = matched
        else:
            by_value[value] = first.matched.ite(by_value[value], where)
    return _Decided(matched, by_value)


def _blocks_of(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    """Cuts where the terms themselves say, so that similar lists share most blocks."""
    start = 0
    for at, (term, _, _) in enumerate(entries, 1):
        if not hash(term[:3]) % _TERMS_A_BLOCK or at == len(entries):
            yield entries[start:at]
            start = at
