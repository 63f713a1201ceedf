"""The flows of a rewriter.

A flow has two rows, one for each direction, and one of a fixed number of slots. A new flow takes
a free slot, or that of the flow which would expire first, but never of one that is guaranteed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.click.context import ElementContext
from flowsig.click.elements.rewriter.patterns import Pattern, Recipe
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Label
from flowsig.compiler.ir.types import (
    BE16,
    BE32,
    U8,
    U16,
    U32,
    U64,
    Array,
    Layout,
    Sharing,
    Table,
    TableKind,
)
from flowsig.compiler.ir.values import Operand, Place, Value

FLOW = Layout(
    source=BE32,
    destination=BE32,
    source_port=BE16,
    destination_port=BE16,
    protocol=U8,
    direction=U8,
    owner=U16,
).stored_as(direction="way")
"""The key of a flow. An echo's identifier is the source port of a request and the destination port
of a reply, and `direction` tells the two apart. `owner` tells apart the rewriters that share a
table."""
SHIFTS_KEPT = 4
SHIFT = Layout(triggers=Array(U32, SHIFTS_KEPT), amounts=Array(U32, SHIFTS_KEPT + 1))
"""What is added to TCP's sequence numbers from each trigger on, the latest first."""
MAPPING = Layout(
    to=FLOW,
    serial=U64,
    expires=U64,
    guaranteed=U64,
    output=U16,
    is_reply=U8,
    seen=U8,
    kept=U32,
    shift=SHIFT,
).shared_as(expires=Sharing.DEADLINE, guaranteed=Sharing.MOMENT)
"""One direction of a flow. `seen` has flags of its packets, and `kept` is REPLY_ANNO's value."""
_SEARCH = Layout(cursor=U64, expires=U64, serial=U64, slot=U32, found=U32)
WORK = Layout(flow=FLOW, mapping=MAPPING, back=SHIFT, input=U32, search=_SEARCH)

_SLOT = Layout(serial=U64, forward=FLOW, reply=FLOW)
_COUNTS = Layout(serial=U64, hand=U64)
"""The table's counters, which are kept in an extra slot after the last."""
_MAX_PORTS_TRIED, _MAX_SLOTS_TRIED = 2048, 32
_ROWS_IN_THE_MAKING = 1024


class Mappings:
    """The tables of flows. As in Click, an expired flow stands until a multiple of `reaping`."""

    def __init__(self, name: str, capacity: int, reaping: int, is_echo: bool) -> None:
        rows = 2 * capacity + _ROWS_IN_THE_MAKING
        self.table = Table(f"m{name}", TableKind.HASH, FLOW, MAPPING, rows)
        self.slots = Table(f"s{name}", TableKind.ARRAY, U32, _SLOT, capacity + 1)
        self.capacity, self.reaping, self._is_echo = capacity, reaping, is_echo

    @contextmanager
    def found(self, b: Builder, flow: Place, now: Place) -> Iterator[tuple[Place, Place]]:
        """Runs the body with the flow's row and that of its replies, if both still stand."""
        with b.block() as missing:
            row = b.lookup(self.table, flow, missing)
            b.goto(missing, row.expires < self._reaped(now))
            partner = b.lookup(self.table, self._reverse(b, row.to), missing)
            b.goto(missing, partner.serial != row.serial)
            yield row, partner

    def make(
        self,
        ctx: ElementContext,
        recipe: Recipe,
        kept: Place | None,
        outlives: Operand,
        failed: Label,
    ) -> None:
        """Adds the flow that is in WORK. The caller then looks it up, and sets its lifetime."""
        b, work, pattern = ctx.b, ctx.pm.scratch.view(WORK), recipe.pattern
        with b.block() as done:
            row, now = work.mapping, ctx.pm.now()
            counts = b.lookup(self.slots, self.capacity, failed).view(_COUNTS)
            b.clear(row)
            b.emit(FetchAdd(counts.serial, 1, row.serial))
            b.fill(row, to=work.flow, serial=row.serial + 1, output=recipe.output)
            b.fill(row, expires=now + 1, guaranteed=now + 1)
            for name in ("source", "source_port", "destination", "destination_port"):
                if getattr(pattern, name):
                    b.set(getattr(row.to, name), getattr(pattern, name))
            reply = b.variable(MAPPING, row)
            b.fill(reply, to=self._reverse(b, work.flow), output=recipe.reply_output, is_reply=1)
            b.set(reply.kept, 0 if kept is None else kept)
            if pattern.choices > 1:
                self._choose(ctx, pattern, reply, now, failed)
            else:
                b.update(self.table, self._reverse(b, row.to), reply, failed)
            with b.block() as refused:
                b.update(self.table, work.flow, row, refused)
                b.set(work.search.expires, now + outlives + 1)
                self._take_slot(b, work, counts.hand, now, refused)
                b.goto(done)
            b.delete(self.table, work.flow)
            b.delete(self.table, self._reverse(b, row.to))
            b.goto(failed)

    def _reaped(self, now: Place) -> Value:
        return now - now % self.reaping

    def _reverse(self, b: Builder, flow: Place) -> Place:
        back = b.variable(FLOW)
        b.fill(back, source=flow.destination, destination=flow.source, protocol=flow.protocol)
        b.fill(back, source_port=flow.destination_port, destination_port=flow.source_port)
        b.fill(back, direction=flow.direction ^ int(self._is_echo), owner=flow.owner)
        return back

    def _choose(
        self, ctx: ElementContext, pattern: Pattern, reply: Place, now: Place, failed: Label
    ) -> None:
        b, work = ctx.b, ctx.pm.scratch.view(WORK)
        name, search = "source" if pattern.varies_address else "source_port", work.search
        chosen, first = getattr(work.mapping.to, name), getattr(pattern, name)

        def take(taken: Label) -> None:
            with b.block() as in_use:
                key = self._reverse(b, work.mapping.to)
                with b.block() as free:
                    b.goto(in_use, b.lookup(self.table, key, free).expires >= self._reaped(now))
                    b.delete(self.table, key)
                b.insert(self.table, key, reply, in_use)
                b.set(search.found, 1)
                b.goto(taken)

        b.set(search.found, 0)
        with b.block() as done:
            if not pattern.order and not pattern.varies_address:
                b.set(chosen, work.flow.source_port)
                with b.when((chosen >= first) & (chosen < first + pattern.choices)):
                    take(done)
            if pattern.order == "#":
                cursor = b.lookup(ctx.program.states, pattern.cursor, done).view(U64)
            else:
                cursor = search.cursor
                b.set(cursor, ctx.pm.random())
            with b.iterate(pattern.choices, _MAX_PORTS_TRIED) as (_, stop):
                b.set(chosen, cursor % pattern.choices + first)
                b.set(cursor, cursor + 1)
                take(stop)
        b.goto(failed, search.found == 0)

    def _take_slot(self, b: Builder, work: Place, hand: Place, now: Place, refused: Label) -> None:
        best = work.search
        b.set(best.found, 0)
        with b.iterate(self.capacity, _MAX_SLOTS_TRIED) as (_, stop), b.block() as passed_over:
            index = b.variable()
            b.emit(FetchAdd(hand, 1, index))
            b.set(index, index % self.capacity)
            slot = b.lookup(self.slots, index, stop)
            serial = b.variable(U64, slot.serial)
            with b.block() as free:
                row = b.lookup(self.table, slot.forward, free)
                b.goto(free, (row.serial != serial) | (row.expires < self._reaped(now)))
                b.goto(passed_over, (row.guaranteed > now) | (row.expires >= best.expires))
                b.fill(best, found=1, slot=index, serial=serial, expires=row.expires)
                b.goto(passed_over)
            b.fill(best, found=1, slot=index, serial=serial)
            b.goto(stop)
        b.goto(refused, best.found == 0)
        slot = b.lookup(self.slots, best.slot, refused)
        b.goto(refused, b.exchange(slot.serial, best.serial, work.mapping.serial) != best.serial)
        for key in (slot.forward, slot.reply):
            with b.block() as gone:
                b.goto(gone, b.lookup(self.table, key, gone).serial != best.serial)
                b.delete(self.table, key)
        b.fill(slot, forward=work.flow, reply=self._reverse(b, work.mapping.to))
