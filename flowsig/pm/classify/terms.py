"""Patterns as data: masked keys that a hash can find, and graphs of tests for all the rest.

A packet is a row of 64-bit words. The first ones are its key: addresses, family, protocol and
ports. Each other field that some rule reads gets a word after them.
"""

from typing import NamedTuple

from flowsig.pattern import And, Compare, Const, Field, Not, Operator, Or, Pattern
from flowsig.pattern.boxes import ranges_of
from flowsig.pattern.tree import AnyField
from flowsig.pm.module import PmError

NARROW_KEY, WIDE_KEY, MAX_WORDS = 2, 6, 128
"""The words in a key without IPv6 addresses, in one with them, and in a whole row."""
PRESENT = 1 << 62
"""Set in a field's word if the packet has that field."""
MATCHED, UNMATCHED = 0, 1
"""The two ends of a graph of tests."""
WORD = 2**64 - 1
KEY_SHIFTS: dict[AnyField, int] = {
    Field.DST4: 0,
    Field.SRC4: 32,
    Field.DST_PORT: 64,
    Field.SRC_PORT: 80,
    Field.PROTOCOL: 96,
    Field.FAMILY: 104,
    Field.SRC6: 128,
    Field.DST6: 256,
}
_IS_IP = PRESENT << 64
_MAX_ALTERNATIVES = 64
"""The most terms that one conjunction may expand to. Beyond that, its parts become tests."""
_LAST_PORT = 0xFFFF

Ports = tuple[int, int, int, int]
"""The lowest and highest source port, and the same of the destination."""
ANY_PORTS: Ports = (0, _LAST_PORT, 0, _LAST_PORT)


class Term(NamedTuple):
    """One way to match a pattern: `key & mask == value`, the ports in range, and all of `rest`."""

    mask: int
    value: int
    ports: Ports
    rest: tuple[Pattern, ...]


def terms(pattern: Pattern) -> list[Term]:
    """Expands a pattern into terms. A packet matches the pattern if it matches any of them."""
    if isinstance(pattern, Or):
        return [term for each in pattern.terms for term in terms(each)]
    mask = value = 0
    ports, choices = ANY_PORTS, []
    rest: list[Pattern] = []
    parts: list[Pattern] = list(pattern.terms) if isinstance(pattern, And) else [pattern]
    for part in parts:
        if isinstance(part, Compare):
            shift = KEY_SHIFTS.get(part.field)
            if shift is not None and part.operator is Operator.EQ:
                more, wanted = part.mask << shift, part.value << shift
                if wanted & ~more or (value ^ wanted) & mask & more:
                    return []
                # In a frame that is not IP, the protocol reads as zero.
                is_ip = _IS_IP if 64 <= shift < 128 and not wanted else 0
                mask, value = mask | more | is_ip, value | wanted | is_ip
            elif narrowed := _port_range(part):
                ports = _common(ports, narrowed)
            else:
                rest.append(part)
        elif isinstance(part, And):
            parts += part.terms
        elif isinstance(part, Or):
            choices.append(part)
        elif part == Const(False):
            return []
        elif not isinstance(part, Const):
            rest.append(part)
    found = [Term(mask, value, ports, tuple(rest))]
    for choice in choices:
        others = terms(choice)
        is_keyed = any(each.mask or each.ports != ANY_PORTS for each in others)
        if is_keyed and (len(found) == 1 or len(found) * len(others) <= _MAX_ALTERNATIVES):
            found = [both for one in found for other in others if (both := _both(one, other))]
        else:
            found = [each._replace(rest=(*each.rest, choice)) for each in found]
    return [each for each in found if each.ports is ANY_PORTS or _has_some(each.ports)]


def _both(one: Term, other: Term) -> Term | None:
    if (one.value ^ other.value) & one.mask & other.mask:
        return None
    ports = _common(one.ports, other.ports)
    return Term(one.mask | other.mask, one.value | other.value, ports, one.rest + other.rest)


def _common(one: Ports, other: Ports) -> Ports:
    if other is ANY_PORTS:
        return one
    low, high = list(map(max, one, other)), list(map(min, one, other))
    return low[0], high[1], low[2], high[3]


def overlap(one: Ports, other: Ports) -> bool:
    """Whether some pair of ports lies in both."""
    return one[0] <= other[1] and other[0] <= one[1] and one[2] <= other[3] and other[2] <= one[3]


def includes(one: Ports, other: Ports) -> bool:
    """Whether every pair of ports of the other lies in the one."""
    return one[0] <= other[0] and other[1] <= one[1] and one[2] <= other[2] and other[3] <= one[3]


def _has_some(ports: Ports) -> bool:
    return ports[0] <= ports[1] and ports[2] <= ports[3]


def _port_range(test: Compare) -> Ports | None:
    if test.field not in (Field.SRC_PORT, Field.DST_PORT) or test.mask != _LAST_PORT:
        return None
    if test.operator is Operator.NE:
        return None
    ((low, high),) = ranges_of(test, _LAST_PORT)
    if test.field is Field.SRC_PORT:
        return low, high, 0, _LAST_PORT
    return 0, _LAST_PORT, low, high


class Test(NamedTuple):
    """Goes on to the test `yes` if `(words[word] & mask) - low <= span`, unsigned."""

    mask: int
    low: int
    span: int
    word: int
    yes: int
    no: int


class Graph:
    """The tests of a whole rule set. Equal ones are shared, and each leads to earlier ones."""

    def __init__(self) -> None:
        self.tests: dict[Test, int] = {}
        """The tests with their numbers, which start after MATCHED and UNMATCHED."""
        self.fields: dict[AnyField, int] = {}
        """The fields outside the key, each with the number of its word."""
        self.is_wide = False

    def start(self, patterns: tuple[Pattern, ...]) -> int:
        return self._node(And(patterns), MATCHED, UNMATCHED) if patterns else MATCHED

    def _node(self, pattern: Pattern, yes: int, no: int) -> int:
        match pattern:
            case Const(value):
                return yes if value else no
            case Not(term):
                return self._node(term, no, yes)
            case And(parts):
                for part in reversed(parts):
                    yes = self._node(part, yes, no)
                return yes
            case Or(parts):
                for part in reversed(parts):
                    no = self._node(part, yes, no)
                return no
        return self._compare(pattern, yes, no)

    def _compare(self, test: Compare, yes: int, no: int) -> int:
        field, mask = test.field, test.mask
        word, shift = divmod(KEY_SHIFTS[field], 64) if field in KEY_SHIFTS else self._place(field)
        if field in (Field.SRC4, Field.DST4, Field.SRC6, Field.DST6):
            self.is_wide |= word >= NARROW_KEY
            for half in range(2):
                if bits := (mask << shift) >> 64 * half & WORD:
                    wanted = (test.value << shift) >> 64 * half & WORD
                    yes = self._add(Test(bits, wanted, 0, word + half, yes, no))
            return yes
        if field is Field.LENGTH and mask == 0xFFFF:
            mask = 2**32 - 1  # segments that were joined may be longer than a header can say
        for low, high in ranges_of(test, mask):
            if low <= (high := min(high, mask)):
                bits, span = mask << shift | PRESENT, high - low << shift
                no = self._add(Test(bits, low << shift | PRESENT, span, word, yes, no))
        return no

    def _place(self, field: AnyField) -> tuple[int, int]:
        word = self.fields.setdefault(field, WIDE_KEY + len(self.fields))
        if word >= MAX_WORDS:
            raise PmError(f"the rules read more than {MAX_WORDS - WIDE_KEY} different fields")
        return word, 0

    def _add(self, test: Test) -> int:
        return self.tests.setdefault(test, UNMATCHED + 1 + len(self.tests))
