"""Makes one DFA of many expressions: Glushkov's positions, then subsets of them as integers."""

import functools
from array import array
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from flowsig.pm.dpi.regex import syntax
from flowsig.pm.dpi.regex.syntax import Bytes, Choice, Expression, Repeat, Row
from flowsig.pm.module import PmError

MAX_STATES = 8192
"""The table of this many states is 4 MiB, the largest row that every kernel takes."""
MAX_POSITIONS = 16384
MAX_WORK = 2_000_000
"""The budget for building a DFA, in operations on sets of positions. It lasts a few seconds."""

START, ADRIFT = 0, 1
"""The states at the start of a stream, and at a place in it of which nothing is known."""
_AT_START = 1
"""Position 0 comes before the first byte. What follows a ^ follows it."""
_ADVICE = "use fewer or shorter rules, avoid .* and .{N} inside them, or spread them over two PMs"


class Hit(NamedTuple):
    rules: tuple[int, ...]
    """The rules of which a match ends here."""
    resume: int
    """The state from which to look for more."""


class Dfa(NamedTuple):
    """One automaton for all expressions.

    Each Hit has a state that no byte leaves, so a scan need only look at its last state.
    """

    transitions: bytes
    """The next state, as a U16, for each state and each byte."""
    first_hit: int
    hits: tuple[Hit, ...]

    @property
    def states(self) -> int:
        return self.first_hit + len(self.hits)


class _Piece(NamedTuple):
    first: int
    last: int
    may_be_empty: bool
    anchored: int = 0
    """The positions that can come first, but only after a ^."""
    may_be_start: bool = False
    """Whether it can match the empty text, but only by way of a ^."""


def _bits(number: int) -> Iterator[int]:
    while number:
        highest = number.bit_length() - 1
        yield highest
        number ^= 1 << highest


class _Positions:
    def __init__(self, expressions: tuple[Expression, ...]) -> None:
        self.members, self.follow = [0], [0]
        self.anywhere = self.final = self.work = 0
        self.rule_of, self.of_rule = [0], []
        for rule, expression in enumerate(expressions):
            before, piece = len(self.members), self._piece(expression)
            self.anywhere |= piece.first
            self.follow[0] |= piece.anchored
            self.final |= piece.last
            self.rule_of += [rule] * (len(self.members) - before)
            self.of_rule.append((1 << len(self.members)) - (1 << before))

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_WORK:
            raise PmError(f"the expressions take too long to compile; {_ADVICE}")

    def _piece(self, node: Expression) -> _Piece:
        self.spend(1)
        match node:
            case Bytes(members):
                position = 1 << len(self.members)
                if len(self.members) > MAX_POSITIONS:
                    raise PmError(f"the expressions have more than {MAX_POSITIONS} bytes in all")
                self.members.append(members)
                self.follow.append(0)
                return _Piece(position, position, False)
            case Row(parts):
                return functools.reduce(self._joined, map(self._piece, parts), _Piece(0, 0, True))
            case Choice(parts):
                return functools.reduce(_either, map(self._piece, parts))
            case Repeat():
                return self._repeated(node)
        return _Piece(0, 0, False, may_be_start=True)

    def _repeated(self, node: Repeat) -> _Piece:
        count = max(node.least, 1) if node.most is None else node.most
        copies = [self._piece(node.part) for _ in range(count)]
        if node.most is None:
            self._link(copies[-1].last, copies[-1].first)
        # As a(a(a)?)?, in which each position has one successor.
        whole = _Piece(0, 0, True)
        for index in reversed(range(count)):
            whole = self._joined(copies[index], whole)
            if index >= node.least:
                whole = whole._replace(may_be_empty=True)
        return whole

    def _joined(self, one: _Piece, other: _Piece) -> _Piece:
        self._link(one.last, other.first)
        passes, other_passes = (each.may_be_empty or each.may_be_start for each in (one, other))
        return _Piece(
            one.first | other.first * one.may_be_empty,
            other.last | one.last * other.may_be_empty,
            one.may_be_empty and other.may_be_empty,
            one.anchored | (other.first | other.anchored) * passes,
            passes and other_passes,
        )

    def _link(self, last: int, first: int) -> None:
        self.spend(last.bit_count())
        for position in _bits(last):
            self.follow[position] |= first


def _either(one: _Piece, other: _Piece) -> _Piece:
    return _Piece(
        one.first | other.first,
        one.last | other.last,
        one.may_be_empty or other.may_be_empty,
        one.anchored | other.anchored,
        one.may_be_start or other.may_be_start,
    )


def _byte_classes(members: list[int]) -> tuple[list[int], list[int]]:
    """Groups the bytes that no position tells apart.

    Returns the positions of each class, and the class of each byte.
    """
    by_members: dict[int, int] = {}
    for position, each in enumerate(members):
        by_members[each] = by_members.get(each, 0) | 1 << position
    taking = [0] * 256
    for each, positions in by_members.items():
        for byte in _bits(each):
            taking[byte] |= positions
    numbers = {each: number for number, each in enumerate(dict.fromkeys(taking))}
    return list(numbers), [numbers[each] for each in taking]


class _Subsets:
    """The subset construction. Until the states are counted, a Hit's number is its complement."""

    def __init__(self, positions: _Positions, resumes: bool) -> None:
        self._positions, self._resumes = positions, resumes
        self.sets = [_AT_START, 0]
        self._numbers = {_AT_START: START, 0: ADRIFT}
        self.hits: dict[Hit, int] = {}

    def number(self, reached: int) -> int:
        found = self._numbers.get(reached)
        if found is None:
            if reached & self._positions.final:
                found = ~self.hits.setdefault(self._hit(reached), len(self.hits))
            else:
                found = len(self.sets)
                self.sets.append(reached)
            self._numbers[reached] = found
            if len(self.sets) + len(self.hits) > MAX_STATES:
                raise PmError(f"the expressions need more than {MAX_STATES} states; {_ADVICE}")
        return found

    def _hit(self, reached: int) -> Hit:
        positions, rules = self._positions, []
        # A rule that has matched starts afresh, so its matches do not overlap.
        while ended := reached & positions.final:
            positions.spend(4)
            rules.append(positions.rule_of[ended.bit_length() - 1])
            reached &= ~positions.of_rule[rules[-1]]
        return Hit(tuple(reversed(rules)), self.number(reached) if self._resumes else ADRIFT)


@functools.lru_cache(maxsize=8)
def build(expressions: tuple[str, ...], flags: str = "", resumes: bool = True) -> Dfa:
    """Builds the DFA. Without `resumes` only the first hit matters, which takes fewer states."""
    positions = _Positions(tuple(syntax.parse(each, flags) for each in expressions))
    classes, class_of = _byte_classes(positions.members)
    follow = positions.follow
    in_line = sum(1 << at for at, each in enumerate(follow) if each == 2 << at)
    subsets, rows = _Subsets(positions, resumes), []
    for current in subsets.sets:
        branching = current & ~in_line
        positions.spend(len(classes) + branching.bit_count())
        following = (current & in_line) << 1 | positions.anywhere
        for position in _bits(branching):
            following |= follow[position]
        rows.append([subsets.number(following & each) for each in classes])
    table, spread = array("H"), itemgetter(*class_of)
    for row in rows:
        table.extend(spread([each if each >= 0 else len(rows) + ~each for each in row]))
    for index in range(len(subsets.hits)):
        table.extend([len(rows) + index] * 256)
    return Dfa(table.tobytes(), len(rows), tuple(subsets.hits))
