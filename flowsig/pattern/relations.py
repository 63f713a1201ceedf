"""tcpdump's arithmetic on header bytes, such as `tcp[tcpflags] & (tcp-syn|tcp-fin) != 0`.

A pattern compares one masked field with a number. So where a relation has more than that, such as
a header's length in an offset, it becomes one alternative for each value of the small field.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flowsig.pattern import literals, names
from flowsig.pattern.tree import (
    ETHER_OFFSETS,
    Bytes,
    Compare,
    Const,
    Field,
    Header,
    Operator,
    Pattern,
    PatternError,
    all_of,
    any_of,
    equals,
    full_mask,
)
from flowsig.text import quoted, suggestion

MAX_OFFSET = 1500
MAX_CASES = 256
_MAX_DEPTH = 16
_WORD = 2**32 - 1
"""As in tcpdump, numbers are unsigned and wrap round."""
_PIECE = re.compile(r"(?:tcp|icmp6?)-[a-z0-9]+|[a-z0-9]+|[<>!=]=|\S")
_LEVELS: Sequence[dict[str, Callable[[int, int], int]]] = (
    {"|": operator.or_},
    {"&": operator.and_},
    {"<<": lambda a, b: a << min(b, 32), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.floordiv},
)
"""The operators, from the loosest binding to the tightest."""
_ARITHMETIC = {name: work for level in _LEVELS for name, work in level.items()}
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}
_TESTS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_TESTS |= {"==": operator.eq, "!=": operator.ne}
_PLAIN = re.compile(r"\w+ \[ [\d :,]+ \]( & \d\w*)?( [<>!=]=?)? \d[\w-]*( |$)(?![|&<>+*/-])")
"""What Click's syntax has too, and where a value may be a range."""

HEADERS = frozenset({"ether", "ip", "ip6", *names.PROTOCOLS})


class _Case(NamedTuple):
    """If all of `given` holds, the value is `((field & mask) >> shift) + added`."""

    given: tuple[Pattern, ...] = ()
    added: int = 0
    field: Field | Bytes | None = None
    mask: int = 0
    shift: int = 0


def relation_at(words: Sequence[str], start: int) -> tuple[Pattern, int] | None:
    """Reads a relation, and returns it with the place after it. None if none starts there."""
    at = start
    while words[at] == "(":
        at += 1
    if words[at] not in HEADERS or words[at + 1] != "[":
        return None
    if at == start and words[at] != "ether" and _PLAIN.match(" ".join(words[at : at + 14])):
        return None
    return _Reader(words, start).relation()


class _Reader:
    def __init__(self, words: Sequence[str], start: int) -> None:
        self._words, self._at = words, start
        self._rest: list[str] = []
        """A word such as `12:1` is several pieces here. These are left of the current one."""
        self._guards: dict[Pattern, None] = {}

    def relation(self) -> tuple[Pattern, int] | None:
        if (left := self._sum(0, 0)) is None:
            return None
        if (test := self._next()) not in _MIRRORED:
            raise PatternError("bytes must be compared with a value, as in 'tcp[13] & 2 != 0'")
        self._take()
        right = self._needed(0)
        if self._rest:
            raise PatternError(f"unexpected {quoted(self._rest[0])}")
        found = (_compared(one, test, other) for one, other in _pairs(left, right, True))
        ways = [each for each in found if each != Const(False)]
        return all_of([*self._guards, any_of(ways) if ways else Const(False)]), self._at

    def _next(self) -> str:
        if self._rest:
            return self._rest[0]
        word = self._words[self._at]
        if word in ("<", ">") and self._words[self._at + 1] == word:
            return word * 2
        return word and _PIECE.findall(word)[0]

    def _take(self) -> str:
        piece = self._next()
        if piece in ("<<", ">>"):
            self._at += 2
        elif piece:
            if not self._rest:
                self._rest = _PIECE.findall(self._words[self._at])
                self._at += 1
            del self._rest[0]
        return piece

    def _needed(self, depth: int) -> list[_Case]:
        if (found := self._sum(0, depth)) is None:
            raise PatternError("a ')' is missing")
        return found

    def _sum(self, level: int, depth: int) -> list[_Case] | None:
        """Returns None if a parenthesis holds a whole test, and so belongs to the pattern."""
        if level == len(_LEVELS):
            return self._operand(depth)
        left = self._sum(level + 1, depth)
        while left is not None and self._next() in _LEVELS[level]:
            name = self._take()
            if (right := self._sum(level + 1, depth)) is None:
                return None
            pairs = _pairs(left, right, name in "+&")
            left = _bounded(each for one, other in pairs for each in _worked(one, name, other))
        return left

    def _operand(self, depth: int) -> list[_Case] | None:
        piece = self._take()
        if depth > _MAX_DEPTH:
            return None
        if piece == "(":
            inner = self._sum(0, depth + 1)
            return inner if inner is not None and self._take() == ")" else None
        if piece in HEADERS and self._next() == "[":
            return self._bytes(piece, depth)
        number = names.IN_RELATIONS.get(piece, literals.number(piece))
        if number is None:
            hint = suggestion(piece, names.IN_RELATIONS)
            raise PatternError(f"a number is missing before {quoted(piece or 'the end')}{hint}")
        if number > _WORD:
            raise PatternError(f"{number} is too large: at most {_WORD}")
        return [_Case(added=number)]

    def _bytes(self, header: str, depth: int) -> list[_Case]:
        self._take()
        offsets, length = self._needed(depth + 1), 1
        if self._next() == ":":
            self._take()
            length = literals.number(self._take()) or 0
        if self._take() != "]":
            raise PatternError("a ']' is missing")
        if header in ("ip", "ip6"):
            self._guards[equals(Field.FAMILY, 4 if header == "ip" else 6)] = None
        elif protocols := names.PROTOCOLS.get(header):
            self._guards[any_of(equals(Field.PROTOCOL, each) for each in protocols)] = None
        known = _bounded(each for offset in offsets for each in _split(offset))
        return [_loaded(header, each.added, length)._replace(given=each.given) for each in known]


def _loaded(header: str, offset: int, length: int) -> _Case:
    if not 1 <= length <= 4 or offset > MAX_OFFSET:
        raise PatternError(f"the length is 1 to 4 bytes, the offset at most {MAX_OFFSET}")
    if header != "ether":
        start = Header.NETWORK if header in ("ip", "ip6") else Header.TRANSPORT
        return _Case(field=Bytes(start, offset, length), mask=(1 << 8 * length) - 1)
    for field, first in ETHER_OFFSETS.items():
        shift = field.bits - 8 * (offset - first + length)
        if offset >= first and shift >= 0:
            return _Case(field=field, mask=((1 << 8 * length) - 1) << shift, shift=shift)
    raise PatternError(
        "'ether[...]' must lie within one address, or the type; past it, use 'ip[...]'"
    )


def _bounded(cases: Iterator[_Case]) -> list[_Case]:
    found = []
    for each in cases:
        found.append(each)
        if len(found) > MAX_CASES:
            raise PatternError(f"the arithmetic has more than {MAX_CASES} cases: simplify it")
    return found


def _split(case: _Case) -> Iterator[_Case]:
    """Yields a constant for each value that the field can have."""
    if case.field is None:
        yield case
        return
    value = 0
    while True:
        test = Compare(case.field, case.mask, Operator.EQ, value)
        yield _Case((*case.given, test), (value >> case.shift) + case.added & _WORD)
        if not (value := (value - case.mask) & case.mask):
            return


def _pairs(left: list[_Case], right: list[_Case], may_swap: bool) -> list[tuple[_Case, _Case]]:
    """Pairs the cases of two sides. Only one of a pair has a field, and if `may_swap` the wider."""
    widths = [max(each.mask.bit_count() for each in side) for side in (left, right)]
    if may_swap and widths[0] < widths[1]:
        left = _bounded(each for case in left for each in _split(case))
    else:
        right = _bounded(each for case in right for each in _split(case))
    if len(left) * len(right) > MAX_CASES:
        raise PatternError(f"the arithmetic has more than {MAX_CASES} cases: simplify it")
    return [(one, other) for one in left for other in right]


def _worked(one: _Case, name: str, other: _Case) -> Iterator[_Case]:
    if other.field is not None:
        one, other = other, one
    one, number = one._replace(given=one.given + other.given), other.added
    is_bare = one.field is not None and not one.added
    if name in "+-":
        yield one._replace(added=_ARITHMETIC[name](one.added, number) & _WORD)
    elif is_bare and name == "&":
        yield one._replace(mask=one.mask & number << one.shift)
    elif is_bare and name == ">>":
        shift = one.shift + min(number, 32)
        yield one._replace(mask=one.mask >> shift << shift, shift=shift)
    elif name == "/" and not number:
        raise PatternError("the arithmetic divides by zero")
    else:
        for each in _split(one):
            yield each._replace(added=_ARITHMETIC[name](each.added, number) & _WORD)


def _compared(one: _Case, test: str, other: _Case) -> Pattern:
    if other.field is not None:
        one, test, other = other, _MIRRORED[test], one
    given, number = (*one.given, *other.given), other.added
    if one.field is None:
        return all_of(given or [Const(True)]) if _TESTS[test](one.added, number) else Const(False)
    field, mask, shift = one.field, one.mask, one.shift
    if test in ("==", "!="):
        value = (number - one.added & _WORD) << shift
        if not value & ~mask:
            return all_of([*given, Compare(field, mask, Operator(test), value)])
        # Any packet that has the field passes `>= 0`.
        is_there = Compare(field, full_mask(field), Operator.GE, 0)
        return Const(False) if test == "==" else all_of([*given, is_there])
    low, high = (0, number - (test == "<")) if "<" in test else (number + (test == ">"), _WORD)
    ways = []
    for wrap in (0, _WORD + 1):
        first, last = max(low - one.added + wrap, 0), min(high - one.added + wrap, mask >> shift)
        if first <= last:
            bounds = ((Operator.GE, first), (Operator.LE, last))
            ways.append(all_of(Compare(field, mask, op, at << shift) for op, at in bounds))
    return all_of([*given, any_of(ways)]) if ways else Const(False)
