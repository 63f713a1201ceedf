"""Turns a filter into boxes, which a table can look up and by which filters are compared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from flowsig.pattern.parser import cached, parse
from flowsig.pattern.tree import (
    And,
    Compare,
    Const,
    Field,
    Member,
    Not,
    Operator,
    Or,
    Pattern,
    PatternError,
    full_mask,
    size,
)

MAX_BOXES = 256
_MAX_TESTS = 8 * MAX_BOXES  # enough to spell every box out
_MAX_STEPS = 100_000
_ONLY = "a filter matches prefixes, protocols and port ranges"
_USE_FIREWALL = "put that in a Firewall"


class Span(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: int
    high: int

    @classmethod
    def of(cls, network: IPv4Network | IPv6Network) -> Span:
        return cls(int(network.network_address), int(network.broadcast_address))

    def prefix_length(self, bits: int) -> int:
        """Returns the prefix length of a span of addresses, which is always one prefix."""
        return bits - (self.high - self.low).bit_length()


_ANY_PROTOCOL = Span(0, 255)
_ANY_PORT = Span(0, 65535)


class Box(NamedTuple):
    """The packets of one family whose five values lie in these spans.

    `protocol` is one protocol or all; ports are narrowed only with a protocol that has them.
    """

    family: int
    source: Span
    destination: Span
    protocol: Span = _ANY_PROTOCOL
    source_ports: Span = _ANY_PORT
    destination_ports: Span = _ANY_PORT

    @classmethod
    def everything(cls, family: int) -> Box:
        addresses = Span(0, (1 << (32 if family == 4 else 128)) - 1)
        return cls(family, addresses, addresses)

    @property
    def spans(self) -> tuple[Span, ...]:
        return self[1:]

    def swapped(self) -> Box:
        """Returns the box that the replies lie in."""
        family, source, destination, protocol, source_ports, destination_ports = self
        return Box(family, destination, source, protocol, destination_ports, source_ports)

    def overlaps(self, other: Box) -> bool:
        return self.family == other.family and all(
            mine.low <= theirs.high and theirs.low <= mine.high
            for mine, theirs in zip(self.spans, other.spans, strict=True)
        )

    def contains(self, other: Box) -> bool:
        return self.family == other.family and all(
            mine.low <= theirs.low and theirs.high <= mine.high
            for mine, theirs in zip(self.spans, other.spans, strict=True)
        )

    def _with(self, axis: int, span: Span) -> Box:
        return Box._make((*self[: axis + 1], span, *self[axis + 2 :]))


def overlaps(one: Iterable[Box], other: Sequence[Box]) -> bool:
    """Whether some packet matches both filters."""
    return any(mine.overlaps(theirs) for mine in one for theirs in other)


def contains(outer: Sequence[Box], inner: Iterable[Box]) -> bool:
    """Whether `outer` matches all that `inner` does; false too if that takes too long to show."""
    pending, steps = list(inner), 0
    while pending:
        box = pending.pop()
        steps += len(outer)
        touching = [each for each in outer if each.overlaps(box)]
        if any(each.contains(box) for each in touching):
            continue
        if not touching or steps > _MAX_STEPS:
            return False
        pending += _outside(box, touching[0])
    return True


def _outside(box: Box, hole: Box) -> Iterator[Box]:
    for axis, cut in enumerate(hole.spans):
        low, high = box.spans[axis]
        if low < cut.low:
            yield box._with(axis, Span(low, cut.low - 1))
        if cut.high < high:
            yield box._with(axis, Span(cut.high + 1, high))
        box = box._with(axis, Span(max(low, cut.low), min(high, cut.high)))


@cached
def parse_filter(text: str) -> tuple[Box, ...]:
    """Reads a filter. A packet matches if it lies in any of the boxes, which may overlap."""
    pattern = parse(text)
    if size(pattern) > _MAX_TESTS:
        raise PatternError(f"the filter is too long: {_USE_FIREWALL}")
    boxes = _narrow([Box.everything(4), Box.everything(6)], pattern)
    if not boxes:
        raise PatternError("the filter matches no packet")
    return tuple(boxes)


_AXES = {
    Field.SRC4: 0,
    Field.SRC6: 0,
    Field.DST4: 1,
    Field.DST6: 1,
    Field.PROTOCOL: 2,
    Field.SRC_PORT: 3,
    Field.DST_PORT: 4,
}


def _narrow(boxes: list[Box], pattern: Pattern) -> list[Box]:
    """The parts of `boxes` that match."""
    match pattern:
        case Const(value):
            return boxes if value else []
        case Not():
            raise PatternError(f"{_ONLY}, and cannot exclude with 'not' or '?': {_USE_FIREWALL}")
        case And(terms):
            for term in terms:
                boxes = _narrow(boxes, term)
            return boxes
        case Or(terms):
            return _distinct(box for term in terms for box in _narrow(boxes, term))
    return _distinct(_compared(boxes, pattern))


def _distinct(boxes: Iterable[Box]) -> list[Box]:
    found: dict[Box, None] = {}
    for box in boxes:
        found[box] = None
        if len(found) > MAX_BOXES:
            raise PatternError(f"the filter has more than {MAX_BOXES} alternatives")
    return list(found)


def _compared(boxes: list[Box], test: Compare) -> Iterator[Box]:
    spans = _spans(test)
    for box in boxes:
        for low, high in spans:
            if test.field is Field.FAMILY:
                if low <= box.family <= high:
                    yield box
            elif isinstance(test.field, Field):
                axis = _AXES[test.field]
                have = box.spans[axis]
                if max(low, have.low) <= min(high, have.high):
                    yield box._with(axis, Span(max(low, have.low), min(high, have.high)))


def _spans(test: Compare) -> list[tuple[int, int]]:
    field, value = test.field, test.value
    if isinstance(field, Member):
        raise PatternError(f"{_ONLY}, and no set: {_USE_FIREWALL}")
    if field is not Field.FAMILY and field not in _AXES:
        what = field.name.lower().replace("_", " ") if isinstance(field, Field) else "other"
        raise PatternError(f"{_ONLY}, not {what} fields: {_USE_FIREWALL}")
    most = full_mask(field)
    free = most ^ test.mask
    if free & (free + 1) or (free and test.operator is not Operator.EQ):
        raise PatternError(f"{_ONLY}, and this mask makes none: {_USE_FIREWALL}")
    if field is Field.PROTOCOL and (free or test.operator is not Operator.EQ):
        raise PatternError("a filter names its protocols one by one, as in 'tcp or udp'")
    return [(value, value | free)] if free else ranges_of(test, most)


def ranges_of(test: Compare, most: int) -> list[tuple[int, int]]:
    """The values up to `most` that pass a test without a mask. A range may be empty."""
    value = test.value
    return {
        Operator.EQ: [(value, value)],
        Operator.NE: [(0, value - 1), (value + 1, most)],
        Operator.LT: [(0, value - 1)],
        Operator.LE: [(0, value)],
        Operator.GT: [(value + 1, most)],
        Operator.GE: [(value, most)],
    }[test.operator]
