"""What a pattern means, free of how it was spelled."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, StrEnum

from msgspec import Struct


class PatternError(ValueError):
    """The text is no pattern, or not one that this place can take."""


class Field(Enum):
    """A number that a packet has. Addresses are big-endian integers."""

    bits: int
    # Enum's own hash is written in Python, and long lists of rules ask for it often.
    __hash__ = object.__hash__

    def __init__(self, _label: str, bits: int) -> None:
        self.bits = bits

    FAMILY = "4 or 6", 4
    PROTOCOL = "the transport protocol, past any IPv6 extension headers", 8
    SRC4 = "IPv4 source", 32
    DST4 = "IPv4 destination", 32
    SRC6 = "IPv6 source", 128
    DST6 = "IPv6 destination", 128
    SRC_PORT = "transport bytes 0 and 1", 16
    DST_PORT = "transport bytes 2 and 3", 16
    TOS = "type of service, or traffic class", 8
    TTL = "time to live, or hop limit", 8
    LENGTH = "of the IP packet with its header", 16
    FRAGMENT = "1 in any fragment, the first too; else 0", 1
    SRC_ETHER = "Ethernet source", 48
    DST_ETHER = "Ethernet destination", 48
    ETHER_TYPE = "the two bytes after the Ethernet addresses", 16


ETHER_OFFSETS = {Field.DST_ETHER: 0, Field.SRC_ETHER: 6, Field.ETHER_TYPE: 12}


class Header(StrEnum):
    """A header from whose start bytes are counted."""

    NETWORK = "network"
    TRANSPORT = "transport"


class Bytes(Struct, frozen=True):
    """One to four bytes, big-endian, counted from the start of a header."""

    header: Header
    offset: int
    length: int

    @property
    def bits(self) -> int:
        return 8 * self.length


class Member(Struct, frozen=True):
    """A field of one bit: whether an address of either family, or a port, is in a named set."""

    name: str
    is_source: bool
    is_port: bool

    @property
    def bits(self) -> int:
        return 1


AnyField = Field | Bytes | Member


class Operator(StrEnum):
    """How a field is compared with a value."""

    EQ = "=="
    NE = "!="
    LT = "<"
    LE = "<="
    GT = ">"
    GE = ">="


class Compare(Struct, frozen=True):
    """`(field & mask) operator value`, unsigned; false if the packet lacks the field.

    A frame that is not IP, a later fragment and a short packet all lack some. A test of the
    family or protocol that gives a field its meaning comes before it, in an enclosing `And`.
    Addresses are only ever compared with `EQ`.
    """

    field: AnyField
    mask: int
    operator: Operator
    value: int


class And(Struct, frozen=True, cache_hash=True):
    """Matches if all of its terms do."""

    terms: tuple[Pattern, ...]


class Or(Struct, frozen=True, cache_hash=True):
    """Matches if any of its terms does."""

    terms: tuple[Pattern, ...]


class Not(Struct, frozen=True):
    """Matches if its term does not."""

    term: Pattern


class Const(Struct, frozen=True):
    """Matches every packet, or none."""

    value: bool


Pattern = And | Or | Not | Const | Compare


def full_mask(field: AnyField) -> int:
    return (1 << field.bits) - 1


def equals(field: AnyField, value: int) -> Compare:
    """Makes the test that a whole field has this value."""
    return Compare(field, full_mask(field), Operator.EQ, value)


def all_of(terms: Iterable[Pattern]) -> Pattern:
    return _joined(And, terms)


def any_of(terms: Iterable[Pattern]) -> Pattern:
    return _joined(Or, terms)


def _joined(kind: type[And | Or], terms: Iterable[Pattern]) -> Pattern:
    flat: list[Pattern] = []
    for term in terms:
        if isinstance(term, kind):
            flat += term.terms
        else:
            flat.append(term)
    return flat[0] if len(flat) == 1 else kind(tuple(flat))


def negated(pattern: Pattern) -> Pattern:
    return pattern.term if isinstance(pattern, Not) else Not(pattern)


def size(pattern: Pattern) -> int:
    """Counts the comparisons in a pattern."""
    if isinstance(pattern, And | Or):
        return sum(map(size, pattern.terms))
    return size(pattern.term) if isinstance(pattern, Not) else 1


_PAIRS = (
    (Field.SRC4, Field.DST4),
    (Field.SRC6, Field.DST6),
    (Field.SRC_PORT, Field.DST_PORT),
    (Field.SRC_ETHER, Field.DST_ETHER),
)
OPPOSITE: dict[AnyField, Field] = {
    one: other for pair in _PAIRS for one, other in (pair, pair[::-1])
}


def swapped(pattern: Pattern) -> Pattern:
    """The pattern with source and destination exchanged: what it says of a reply."""
    match pattern:
        case And(terms) | Or(terms):
            return type(pattern)(tuple(map(swapped, terms)))
        case Not(term):
            return Not(swapped(term))
        case Compare(field, mask, operator, value) if field in OPPOSITE:
            return Compare(OPPOSITE[field], mask, operator, value)
        case Compare(Member(name, is_source, is_port), mask, operator, value):
            return Compare(Member(name, not is_source, is_port), mask, operator, value)
    return pattern
