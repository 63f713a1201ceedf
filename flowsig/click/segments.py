"""Finds the tests and changes whose outcome differs between the segments of a GSO packet.

Such a packet has to be cut first. All others stay whole, which is much faster.
"""

from collections.abc import Iterable

from flowsig.click.context import ElementContext
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import PACKET_LENGTH, Condition, Value, any_of
from flowsig.pattern import And, Compare, Field, Not, Or, Pattern
from flowsig.pattern.names import TCP
from flowsig.pattern.tree import Bytes, Header, equals
from flowsig.pm.packet import gso

_IN_IP4 = (range(2, 6), range(10, 12))
"""The bytes that differ between segments: the length, the identifier and the checksum."""
_IN_IP6 = (range(4, 6),)
_IN_TRANSPORT = (range(4, 8), range(16, 18))
"""The same for TCP's sequence number (where UDP has its length and checksum) and its checksum."""
_FLAGS_AT, _UNEVEN_FLAGS = 13, 0x89
"""Only the first segment has CWR, and only the last PSH and FIN."""
_PORTS_END, _TCP_SIZE = 24, 20
_MAX_SPANS = 4


def cut_for_bytes(ctx: ElementContext, *fields: tuple[int, bytes]) -> None:
    """Cuts a GSO packet if its segments differ in these fields, each an offset and a mask."""
    used: dict[int, int] = {}
    for offset, mask in fields:
        for at, bits in enumerate(mask, ctx.start + offset):
            used[at] = used.get(at, 0) | bits
    doubtful = {at: bits for at, bits in used.items() if bits and not _is_even(ctx, at)}
    if not doubtful or ctx.b.explains:
        return
    b, packet = ctx.b, ctx.pm.packet
    with b.when(gso.IS_JOINED):
        payload_at = b.variable(U64, PACKET_LENGTH - gso.payload(packet))
        network_at = b.variable(U64, PACKET_LENGTH - packet.length)
        transport_at = b.variable(U64, network_at + packet.transport_at - packet.network_at)
        spans = _spans(doubtful)
        flags = _spans(at for at, bits in doubtful.items() if bits & _UNEVEN_FLAGS)
        ctx.cut(
            (payload_at <= max(doubtful))
            | _meet(spans, transport_at, _IN_TRANSPORT)
            | _meet(flags, transport_at, [range(_FLAGS_AT, _FLAGS_AT + 1)])
            | _meet(spans, network_at, _IN_IP6)
            | ((packet.flow.family == 4) & _meet(spans, network_at, _IN_IP4))
        )


def cut_for_span(ctx: ElementContext, offset: int, size: int) -> None:
    cut_for_bytes(ctx, (offset, b"\xff" * size))


def _is_even(ctx: ElementContext, at: int) -> bool:
    """Whether all segments have the same byte there, whatever their protocols."""
    if ctx.view.network is None:
        return False
    within = at - ctx.view.network
    return within < _PORTS_END and not any(within in each for each in _IN_IP4)


def _spans(offsets: Iterable[int]) -> list[range]:
    spans: list[range] = []
    for at in sorted(offsets):
        if spans and (spans[-1].stop == at or len(spans) == _MAX_SPANS):
            spans[-1] = range(spans[-1].start, at + 1)
        else:
            spans.append(range(at, at + 1))
    return spans


def _meet(spans: list[range], header_at: Value, fields: Iterable[range]) -> Condition:
    return any_of(
        (header_at + field.start < span.stop) & (header_at + field.stop > span.start)
        for field in fields
        for span in spans
    )


def is_uneven(pattern: Pattern, is_tcp: bool = False) -> bool:
    """Whether the pattern may match some segments of a packet and not others."""
    match pattern:
        case Compare(field=Bytes(Header.NETWORK, offset, length)):
            read = range(offset, offset + length)
            return read.stop > _PORTS_END or any(at in each for each in _IN_IP4 for at in read)
        case Compare(field=Bytes(Header.TRANSPORT, offset, length), mask=mask):
            masks = dict(enumerate(mask.to_bytes(length), offset))
            if not is_tcp:
                return offset + length > _IN_TRANSPORT[0].start
            return bool(masks.get(_FLAGS_AT, 0) & _UNEVEN_FLAGS) or any(
                at >= _TCP_SIZE or any(at in each for each in _IN_TRANSPORT) for at in masks
            )
        case Compare(field=field):
            return field is Field.LENGTH
        case Not(term):
            return is_uneven(term, is_tcp)
        case And(terms) | Or(terms):
            is_tcp |= isinstance(pattern, And) and equals(Field.PROTOCOL, TCP) in terms
            return any(is_uneven(each, is_tcp) for each in terms)
    return False
