"""Finds the first of a list of patterns that a packet matches: inline, or in a RuleIndex."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FirstMatch, Label, Read
from flowsig.compiler.ir.types import U8, U16, U32, U64, Array, Layout, Table
from flowsig.compiler.ir.values import ALWAYS, Condition, Operand, Place, Value, all_of
from flowsig.pattern import Bytes, Field, Header, Pattern, swapped
from flowsig.pattern.tree import ETHER_OFFSETS, OPPOSITE, And, AnyField, Member, Not, Or, size
from flowsig.pm.classify import inline, sets
from flowsig.pm.classify import terms as t
from flowsig.pm.classify.tuple_space import MAX_GROUPS, MULTIPLIERS, RuleIndex
from flowsig.pm.conntrack import tcp
from flowsig.pm.module import Context, Rows
from flowsig.pm.packet.parse import ALWAYS_KEPT

FOUND = Layout(outcome=U32, rule=U32)

_MAX_INLINE_RULES, _MAX_INLINE_TESTS = 12, 96
_FEW_GROUPS, _FEW_SETS = 6, 2
_MAX_WRITTEN_TWICE = 6
"""Up to this many comparisons are written once for each direction, which is shorter than a key."""
# In a row, where the verifier does not follow each value that these could have.
_SEARCH = Layout(words=Array(U64, t.MAX_WORDS), best=U64, group=U32, term=U32, test=U32)
_PLAIN = {
    Field.TOS: "tos",
    Field.TTL: "ttl",
    Field.LENGTH: "length",
    Field.FRAGMENT: "is_fragment",
}


class RuleSet:
    """An ordered list of patterns, of which the first match wins.

    `outcomes` has a number for each pattern, and one more for a packet that matches none.
    """

    def __init__(
        self, name: str, patterns: Sequence[Pattern], outcomes: Sequence[int] | None = None
    ) -> None:
        self.patterns = tuple(patterns)
        given = repeat(0, len(patterns) + 1) if outcomes is None else outcomes
        self._results = [rule << 32 | outcome for rule, outcome in enumerate(given)]
        self._index = None
        if len(patterns) > _MAX_INLINE_RULES or sum(map(size, patterns)) > _MAX_INLINE_TESTS:
            self._index = RuleIndex(name, self.patterns, self._results)
        self.tables = self._index.tables if self._index else ()
        fields = self._index.graph.fields if self._index else {}
        members = {field: word for field, word in fields.items() if isinstance(field, Member)}
        self._sets = sets.Many(f"{name}_sets", members) if len(members) > _FEW_SETS else None
        self.tables += (self._sets.table,) if self._sets else ()

    @property
    def code_key(self) -> Hashable:
        """Rule sets with equal keys have the same code, and so can share a program."""
        if self._index:
            return self._index.code_key
        return self.patterns, tuple(self._results)

    def rows(self) -> dict[Table, Rows]:
        rows = self._index.rows() if self._index else {}
        return rows | {self._sets.table: self._sets.rows()} if self._sets else rows

    def first_match(self, ctx: Context, is_return: bool | Condition = False) -> Place:
        """Writes the search, and returns a FOUND record.

        Return traffic is seen with its source and destination exchanged.
        """
        b, flow = ctx.b, ctx.packet.flow
        found = b.variable(FOUND)
        if self._index:
            search, state = _Search(self._index, self._sets), ctx.scratch.view(_SEARCH)
            for is_swapped in _directions(b, is_return):
                search.read_words(b, flow, state.words, is_swapped)
            search.run(b, state)
            b.set(found.view(U64), state.best)
            return found
        is_return = False if self._is_symmetric() else is_return
        if not isinstance(is_return, bool) and self._by_key(ctx, is_return, found):
            return found
        for is_swapped in _directions(b, is_return):
            with b.block() as decided:
                for pattern, result in zip(self.patterns, self._results, strict=False):
                    seen = swapped(pattern) if is_swapped else pattern
                    with b.block(), b.when(inline.condition(b, flow, seen)):
                        b.set(found.view(U64), result)
                        b.goto(decided)
                b.set(found.view(U64), self._results[-1])
        return found

    def judge_syn_as_it_is(
        self, ctx: Context, found: Place, denying: Sequence[int], is_return: Condition | None = None
    ) -> None:
        """A SYN is no reply. So one from the return side must also pass the rules unswapped.

        If these give it an outcome among `denying`, that takes the place of what `found` holds.
        """
        if self._is_symmetric():
            return
        b, is_due = ctx.b, tcp.is_syn(ctx.packet) & ~found.outcome.among(*denying)
        with b.rarely(is_due if is_return is None else is_return & is_due):
            own = self.first_match(ctx)
            with b.when(own.outcome.among(*denying)):
                b.set(found, own)

    def _is_symmetric(self) -> bool:
        """Whether the rules read alike in both directions.

        An index never counts as such, because its code must not depend on its rules.
        """
        return not self._index and all(
            _unordered(each) == _unordered(swapped(each)) for each in self.patterns
        )

    def _by_key(self, ctx: Context, is_return: Condition, found: Place) -> bool:
        """Writes one run of comparisons for both directions, if the rules read only
        the flow's key."""
        if sum(map(size, self.patterns)) <= _MAX_WRITTEN_TWICE:
            return False
        b, words = ctx.b, ctx.scratch.view(_SEARCH).words
        terms = [(term, n) for n, each in enumerate(self.patterns) for term in t.terms(each)]
        if len(terms) > _MAX_INLINE_TESTS or any(term.rest for term, _ in terms):
            return False
        is_wide = any(term.mask >> 64 * t.NARROW_KEY for term, _ in terms)
        for is_swapped in _directions(b, is_return):
            _read_key(b, ctx.packet.flow, words, is_swapped, is_wide)
        with b.block() as decided:
            for term, number in terms:
                with b.when(all_of(_key_tests(words, term))):
                    b.set(found.view(U64), self._results[number])
                    b.goto(decided)
            b.set(found.view(U64), self._results[-1])
        return True


def _key_tests(words: Place, term: t.Term) -> Iterator[Condition]:
    for word in range(t.WIDE_KEY):
        if mask := term.mask >> 64 * word & t.WORD:
            yield words[word] & mask == term.value >> 64 * word & t.WORD
    for at, low, high in ((2, *term.ports[:2]), (0, *term.ports[2:])):
        if high - low < 0xFFFF:
            yield words[1].view(U16, at) - low <= high - low


def _read_key(b: Builder, flow: Place, words: Place, is_swapped: bool, is_wide: bool) -> None:
    ends = ("destination", "source") if is_swapped else ("source", "destination")
    source, destination = (getattr(flow, end) for end in ends)
    near, far = (getattr(flow.transport.view(h.PORTS), end) for end in ends)
    b.set(words[0], source.low << 32 | destination.low.view(U32))
    is_ip = (flow.family >> 2) * t.PRESENT  # of 0, 4 and 6
    b.set(words[1], ((flow.family << 8 | flow.protocol) << 16 | near) << 16 | far | is_ip)
    if is_wide:
        halves = (source.low, source.high, destination.low, destination.high)
        for word, half in enumerate(halves, t.NARROW_KEY):
            b.set(words[word], half)


def _unordered(pattern: Pattern) -> Hashable:
    match pattern:
        case And(terms) | Or(terms):
            return type(pattern), frozenset(map(_unordered, terms))
        case Not(term):
            return Not, _unordered(term)
    return pattern


def _directions(b: Builder, is_return: bool | Condition) -> Iterator[bool]:
    """Yields each direction that a packet can have, so that a loop's body is written for each."""
    if isinstance(is_return, bool):
        yield is_return
        return
    with b.block() as done:
        with b.when(is_return):
            yield True
            b.goto(done)
        yield False


class _Search:
    def __init__(self, index: RuleIndex, many: sets.Many | None) -> None:
        self._index, self._many = index, many

    def read_words(self, b: Builder, flow: Place, words: Place, is_swapped: bool) -> None:
        _read_key(b, flow, words, is_swapped, self._index.width == t.WIDE_KEY)
        many = None if b.explains else self._many
        if many:
            many.find(b, flow, words, is_swapped)
        for field, word in self._index.graph.fields.items():
            if many and isinstance(field, Member):
                continue
            b.set(words[word], 0)
            with b.block() as done:
                _read_field(b, flow, field, words[word], is_swapped, done)

    def run(self, b: Builder, state: Place) -> None:
        with b.block() as done:
            if b.explains:
                b.emit(FirstMatch(self._index, state.words, state.best, done))
            # The look-ups cannot fail. If they did, this would be no rule's number.
            b.set(state.best, t.WORD)
            index, terms = (b.lookup(table, 0, done) for table in self._index.tables[:2])
            b.fill(state, best=index.unmatched, group=0, term=0)
            # A round of the loop costs a call, and most searches end without one.
            if not (b.is_seldom or b.explains or self._index.graph.tests):
                with b.block() as unfinished:
                    for number in range(_FEW_GROUPS):
                        b.goto(done, index.count <= number)
                        self._next_group(b, state, index, number, done)
                        with b.when(state.term != 0):
                            with b.block() as passed:
                                self._next_term(b, state, terms, passed)
                            b.goto(unfinished, state.term != 0)
            steps = MAX_GROUPS * self._index.capacity
            with b.iterate(steps, steps) as (_, stop), b.block() as passed:
                with b.when(state.term == 0):
                    b.goto(stop, state.group >= index.count)
                    self._next_group(b, state, index, state.group, stop)
                    b.goto(passed, state.term == 0)
                self._next_term(b, state, terms, passed)

    def _next_group(
        self, b: Builder, state: Place, index: Place, number: Operand, stop: Label
    ) -> None:
        group = index.groups[number]
        b.goto(stop, group.best >= state.best)
        total: Operand = 0
        for word, factor in enumerate(MULTIPLIERS[: self._index.width]):
            product = (group.mask[word] & state.words[word]) * factor
            total = product if isinstance(total, int) else total + product
        with b.block():
            home = b.variable(U64, total)
            b.fill(state, term=index.buckets[home >> self._index.shift], group=number + 1)

    def _next_term(self, b: Builder, state: Place, terms: Place, passed: Label) -> None:
        term = terms[b.variable(U64, state.term)]
        b.set(state.term, term.next)
        for word in range(self._index.width):
            b.goto(passed, term.mask[word] & state.words[word] != term.value[word])
        for bounds, at in ((term.source, 2), (term.destination, 0)):
            port = state.words[1].view(U16, at)
            b.goto(passed, (bounds.low > port) | (bounds.high < port))
        with b.when(term.result < state.best):
            if self._index.graph.tests:
                b.set(state.test, term.test)
                with b.when(state.test != t.MATCHED):
                    self._follow_tests(b, state, passed)
                    b.goto(passed, state.test != t.MATCHED)
            b.set(state.best, term.result)
        b.set(state.term, 0)

    def _follow_tests(self, b: Builder, state: Place, failed: Label) -> None:
        tests = b.lookup(self._index.tables[2], 0, failed)
        with b.iterate(self._index.most_tests, self._index.most_tests) as (_, stop):
            test = tests[b.variable(U64, state.test)]
            word = b.variable(U64, test.word)
            seen = b.variable(U64, state.words[word])
            b.set(seen, (test.mask & seen) - test.low)
            b.set(state.test, test.no)
            with b.when(test.span >= seen):
                b.set(state.test, test.yes)
            b.goto(stop, state.test <= t.UNMATCHED)


def _read_field(
    b: Builder, flow: Place, field: AnyField, word: Place, is_swapped: bool, done: Label
) -> None:
    def take(raw: Place) -> None:
        number: Value = raw[0]
        for index in range(1, raw.type_.size):
            number = number << 8 | raw[index]
        b.set(word, number | t.PRESENT)

    if isinstance(field, Member):
        found = b.variable(U64)
        sets.find(b, flow, Member(field.name, field.is_source != is_swapped, field.is_port), found)
        b.set(word, found | t.PRESENT)
        return
    at: Operand
    raw, is_there = b.variable(Array(U8, max(field.bits // 8, 1))), ALWAYS
    if isinstance(field, Bytes):
        header = "transport" if field.header is Header.TRANSPORT else "network"
        kept, reach = getattr(flow, header), field.offset + field.length
        if reach <= kept.type_.size:
            with b.when(getattr(flow, f"{header}_size") >= reach):
                take(kept.view(raw.type_, field.offset))
                b.goto(done)
        if reach <= ALWAYS_KEPT:
            return
        at = getattr(flow, f"{header}_at") + field.offset
        is_there = at + field.length <= flow.end
    elif field in _PLAIN:
        with b.when(flow.family != 0):
            b.set(word, getattr(flow, _PLAIN[field]) | t.PRESENT)
        return
    else:
        at = ETHER_OFFSETS[OPPOSITE.get(field, field) if is_swapped else field]
    b.goto(done, ~is_there)
    b.emit(Read(raw, at, raw.type_.size, done))
    take(raw)
