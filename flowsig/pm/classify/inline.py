"""Turns a pattern into a condition on a packet's flow."""

from flowsig.compiler import headers
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Read
from flowsig.compiler.ir.types import U8, U64, Array, Int
from flowsig.compiler.ir.values import (
    ALWAYS,
    NEVER,
    Comparison,
    Condition,
    Operand,
    Place,
    Value,
    all_of,
    any_of,
)
from flowsig.pattern import And, Bytes, Compare, Const, Field, Header, Not, Operator, Or, Pattern
from flowsig.pattern.tree import ETHER_OFFSETS, AnyField, Member
from flowsig.pm.classify import sets
from flowsig.pm.packet.parse import ALWAYS_KEPT

_WORD = 2**64 - 1
_ABSENT = _WORD
_PLAIN = {
    Field.FAMILY: "family",
    Field.PROTOCOL: "protocol",
    Field.TOS: "tos",
    Field.TTL: "ttl",
    Field.LENGTH: "length",
    Field.FRAGMENT: "is_fragment",
}
_ADDRESSES = {
    Field.SRC4: "source",
    Field.SRC6: "source",
    Field.DST4: "destination",
    Field.DST6: "destination",
}
_PORTS = {Field.SRC_PORT: "source", Field.DST_PORT: "destination"}


def condition(b: Builder, flow: Place, pattern: Pattern) -> Condition:
    """It may read bytes into variables first, so the condition holds within the current block."""
    return _Matcher(b, flow).condition(pattern)


class _Matcher:
    def __init__(self, b: Builder, flow: Place) -> None:
        self.b = b
        self.flow = flow
        self._fetched: dict[AnyField, Place] = {}

    def condition(self, pattern: Pattern) -> Condition:
        match pattern:
            case Compare():
                return self._compare(pattern)
            case And(terms):
                return all_of(map(self.condition, terms))
            case Or(terms):
                return any_of(map(self.condition, terms))
            case Not(term):
                return ~self.condition(term)
            case Const(value):
                return ALWAYS if value else NEVER

    def _compare(self, test: Compare) -> Condition:
        flow, field = self.flow, test.field
        if isinstance(field, Bytes):
            return self._bytes(field, test)
        if isinstance(field, Member):
            if field not in self._fetched:
                self._fetched[field] = self.b.variable(U64)
                sets.find(self.b, flow, field, self._fetched[field])
            return _compared(self._fetched[field], test)
        if field in _PORTS:
            return _compared(getattr(flow.transport.view(headers.PORTS), _PORTS[field]), test)
        if field in _ADDRESSES:
            address = getattr(flow, _ADDRESSES[field])
            return all_of(
                _masked(half, test.mask >> shift & _WORD, _WORD) == test.value >> shift & _WORD
                for half, shift in ((address.low, 0), (address.high, 64))
                if test.mask >> shift & _WORD
            )
        if field in ETHER_OFFSETS:
            return _compared(self._fetch(field, ETHER_OFFSETS[field], ALWAYS), test)
        compared = _compared(getattr(flow, _PLAIN[field]), test)
        # In a frame that is not IP, these fields are all zero.
        rules_out_zero = test.operator is Operator.EQ and test.value
        return compared if rules_out_zero else (flow.family != 0) & compared

    def _bytes(self, field: Bytes, test: Compare) -> Condition:
        flow, reach = self.flow, field.offset + field.length
        if field.header is Header.TRANSPORT:
            kept, size, start = flow.transport, flow.transport_size, flow.transport_at
        else:
            kept, size, start = flow.network, flow.network_size, flow.network_at
        if reach <= ALWAYS_KEPT:
            return (size >= reach) & _compared(_number(kept, field.offset, field.length), test)
        value = self._fetch(field, start + field.offset, start + reach <= flow.end)
        if reach <= kept.type_.size:
            with self.b.when(size >= reach):
                self.b.set(value, _number(kept, field.offset, field.length))
        return (value != _ABSENT) & _compared(value, test)

    def _fetch(self, field: Field | Bytes, offset: Operand, is_there: Condition) -> Place:
        if field not in self._fetched:
            b, length = self.b, field.bits // 8
            value = self._fetched[field] = b.variable(U64, _ABSENT)
            with b.when(is_there) as absent:
                raw = b.variable(Array(U8, length))
                b.emit(Read(raw, offset, length, absent))
                b.set(value, _number(raw, 0, length))
        return self._fetched[field]


def _number(place: Place, offset: int, length: int) -> Value:
    if length in (1, 2, 4) and (place.offset_ + offset) % length == 0:
        return place.view(Int(length, big_endian=length > 1), offset)
    return _number(place, offset, length - 1) << 8 | place.view(U8, offset + length - 1)


def _masked(value: Value, mask: int, full: int) -> Value:
    return value if mask == full else value & mask


def _compared(value: Value, test: Compare) -> Condition:
    masked = _masked(value, test.mask, (1 << test.field.bits) - 1)
    return Comparison(test.operator.value, masked, test.value)
