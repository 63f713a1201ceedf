"""Shifts TCP's sequence numbers in a connection whose segments were made longer or shorter."""

from collections.abc import Callable

from flowsig.click.context import ElementContext, header_length
from flowsig.click.elements.ip import checksums
from flowsig.click.elements.rewriter.mappings import SHIFTS_KEPT, WORK
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE32, U8, U32, U64, Array, Layout
from flowsig.compiler.ir.values import Place, Value
from flowsig.pattern.names import TCP

_END, _NOTHING, _SACK = 0, 1, 5
_MAX_OPTIONS, _MAX_EDGES = 40, 8
_BEFORE = 1 << 31
_WALK = Layout(work=WORK, at=U32, end=U32)


def shift(ctx: ElementContext, ip: Place, own: Place, back: Place, done: Label) -> None:
    """Shifts a segment's numbers by `own`, the SHIFT of its direction, and by `back`."""
    b = ctx.b
    b.goto(done, own.triggers[0] | back.triggers[0] == 0)
    tcp = ctx.read(h.TCP_HEADER, ctx.transport_at(ip), done)
    old = b.variable(h.TCP_HEADER, tcp)
    with b.block() as shifted:
        for at in range(SHIFTS_KEPT):
            b.set(tcp.sequence, old.sequence + own.amounts[at])
            b.goto(shifted, old.sequence - own.triggers[at] & _BEFORE == 0)
        b.set(tcp.sequence, old.sequence + own.amounts[SHIFTS_KEPT])
    _shift_back(b, tcp.acknowledgement, back)
    write_numbers(ctx, ip, old, tcp)
    shift_sack(ctx, ip, tcp, lambda edge: _shift_back(b, edge, back), done)


def write_numbers(ctx: ElementContext, ip: Place, old: Place, tcp: Place) -> None:
    ctx.write(tcp, ctx.transport_at(ip), balanced=True)
    sent, acknowledged = (old.sequence, tcp.sequence), (old.acknowledgement, tcp.acknowledgement)
    checksums.adjust_transport(ctx, ip, (*sent, False), (*acknowledged, False))


def shift_sack(
    ctx: ElementContext, ip: Place, tcp: Place, move: Callable[[Place], None], done: Label
) -> None:
    b, walk = ctx.b, ctx.pm.scratch.view(_WALK)
    start = b.variable(U64, ctx.transport_at(ip))
    b.fill(walk, at=start + h.TCP_HEADER.size, end=(tcp.words >> 4) * 4 + start)
    b.goto(done, (walk.at >= walk.end) | (ip.fragment & h.MORE_FRAGMENTS != 0))
    with b.iterate(_MAX_OPTIONS, _MAX_OPTIONS) as (_, stop), b.block() as skipped:
        option = ctx.read(Array(U8, 2), walk.at, stop)
        b.goto(stop, option[0].among(_END, _SACK) | (walk.at >= walk.end))
        b.set(walk.at, walk.at + 1)
        b.goto(skipped, option[0] == _NOTHING)
        b.set(walk.at, walk.at + option[1] - 1)
    option = ctx.read(Array(U8, 2), walk.at, done)
    b.goto(done, (option[0] != _SACK) | (option[1] < 2) | (walk.at + option[1] > walk.end))
    with b.iterate((option[1] - 2) // 4, _MAX_EDGES) as (index, stop):
        edge = ctx.read(BE32, index * 4 + walk.at + 2, stop)
        move(edge)
        b.write(edge, index * 4 + walk.at + 2, stop)
    length = b.variable(U64, ip.length - header_length(ip))
    pseudo = checksums.pseudo_sum(ctx, ip, length)
    checksums.set_checksum(ctx, start, length, checksums.CHECKSUM_AT[TCP], pseudo)


def note(b: Builder, own: Place, trigger: Place, change: Value) -> None:
    """Adds `change` to the shift from `trigger` on. A retransmission changes nothing."""
    latest = own.triggers[0]
    with b.when((latest == 0) | ((trigger != latest) & (trigger - latest & _BEFORE == 0))):
        for at in reversed(range(SHIFTS_KEPT)):
            b.set(own.amounts[at + 1], own.amounts[at])
            b.set(own.triggers[at], own.triggers[at - 1] if at else trigger)
        b.set(own.amounts[0], own.amounts[0] + change)


def age(b: Builder, own: Place, sequence: Place) -> None:
    """Forgets the triggers before the numbers wrap round to them."""
    with b.when((own.triggers[0] != 0) & ((sequence - own.triggers[0]) >> 30 & 3 == 1)):
        for at in range(SHIFTS_KEPT):
            b.set(own.amounts[at + 1], own.amounts[0])


def _shift_back(b: Builder, number: Place, back: Place) -> None:
    with b.block() as shifted:
        seen = b.variable(U64, number)
        for at in range(SHIFTS_KEPT):
            b.set(number, seen - back.amounts[at])
            b.goto(shifted, number - back.triggers[at] & _BEFORE == 0)
        b.set(number, seen - back.amounts[SHIFTS_KEPT])
