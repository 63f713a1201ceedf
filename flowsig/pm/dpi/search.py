"""Searches each packet as a part of its stream, without holding any packet back."""

import zlib
from collections.abc import Callable
from functools import partial

from flowsig.compiler.ir.statements import Label, Read
from flowsig.compiler.ir.types import U8, U32, U64, Array, Layout, Sharing, Table, TableKind
from flowsig.compiler.ir.values import Condition, Place
from flowsig.pattern.names import TCP
from flowsig.pm.conntrack import flow_key
from flowsig.pm.dpi import streams
from flowsig.pm.dpi.normaliser import Restart
from flowsig.pm.dpi.regex import dfa, scan
from flowsig.pm.module import Context

_LOW = 0xFFFFFFFF
_STREAM = Layout(
    seam=scan.CHUNK,
    cursor=U64,
    gap=U64,
    gap_end=U32,
    origin=U32,
    edition=U32,
    is_whole=U8,
    is_blocked=U8,
    has_gap=U8,
    seam_size=U8,
).shared_as(Sharing.LOCAL, is_blocked=Sharing.SHARED)
"""`cursor` is the DFA's state above the next position, in one word for one atomic exchange.

`gap` is the same for the last stretch that was skipped, and `seam` the first bytes after it: they
are searched again once it is filled. A stream that was joined midway has a seam before it has a
gap. A stream is whole if nothing has passed beyond its cursor. The states are those of the DFA
whose `edition` it has.
"""

_SAVED = Layout(cursor=U64, edition=U32, is_whole=U8, is_blocked=U8, is_set=U8)
SAVED = Array(_SAVED.shared_as(Sharing.LOCAL, is_blocked=Sharing.SHARED, is_set=Sharing.SHARED), 2)
"""What a Backup keeps of the forward stream, and of the other."""
RESUMED = Table("resumed", TableKind.ARRAY, U32, U64, 1)
"""How many streams were taken over from another replica."""
_SAVED_FIELDS = ("cursor", "edition", "is_whole", "is_blocked")

Saved = Callable[[Label], Place]
"""Finds this stream's item of SAVED, or goes to the label."""

_PLAN = Layout(
    key=flow_key.KEY,
    fresh=U64,
    old_state=U64,
    state=U64,
    cursor=U64,
    advances=U8,
    fills=U8,
    mends=U8,
)
"""The bytes before `fresh` lie behind the cursor, and are searched from `old_state`.

A packet `fills` if it starts where the gap does, and `mends` if the seam matters to it.
"""


class Search:
    """With `in_order` it drops a TCP segment that comes early, rather than leave a gap.

    The context needs the counters `blocked` and `reordered`.
    """

    def __init__(self, scanner: scan.Scanner, capacity: int, in_order: bool, name: str) -> None:
        self._scanner, self._in_order = scanner, in_order
        self._edition = zlib.crc32(scanner.dfa.transitions) >> 1
        self.table = Table(name, TableKind.LRU_HASH, flow_key.KEY, _STREAM, capacity)

    def run(self, ctx: Context, on_hit: scan.OnHit, blocks: Condition, saved: Saved | None) -> None:
        """Searches one packet, after `streams.locate`.

        `blocks` is to hold once `on_hit` has found a match that ends the stream.
        """
        b, piece, scanner = ctx.b, streams.piece(ctx), self._scanner
        plan = ctx.scratch.view(_PLAN, streams.FREE_AT)
        b.fill(plan, fresh=piece.start, old_state=dfa.ADRIFT, state=dfa.START)
        b.fill(plan, advances=0, fills=0, mends=0)
        is_part, has_news = streams.is_part(ctx.packet), piece.start < piece.end
        is_tracked = is_part & (has_news | (piece.opens != 0))
        with b.when(is_part & (has_news | (piece.opens | piece.restart != 0))) as placed:
            flow_key.set_key(b, plan.key, ctx.packet, is_return=False)
            if self._in_order:
                self._restart(ctx, plan.key, piece)
                b.goto(placed, ~is_tracked)
            self._place(ctx, piece, plan, saved)
        with b.block() as searched:
            scanner.scan(ctx, plan.old_state, piece.start, plan.fresh, on_hit)
            b.goto(searched, blocks)
            with b.when((plan.fills != 0) | (plan.mends > plan.advances)):
                b.set(plan.state, plan.old_state)
            scanner.skim(ctx, plan.state, plan.fresh, piece.end, searched)
            scanner.scan(ctx, plan.state, plan.fresh, piece.end, on_hit)
        with b.when(is_tracked) as done:
            row = b.lookup(self.table, plan.key, done)
            after = b.variable(U32, piece.position + piece.end - piece.start)
            with b.when((plan.mends != 0) & ~blocks):
                self._mend(ctx, row, after, plan, on_hit)
            with b.when(blocks):
                b.set(row.is_blocked, 1)
                b.goto(done)
            b.goto(done, plan.advances == 0)
            found = b.exchange(row.cursor, plan.cursor, plan.state << 32 | after)
            # Another CPU has moved the cursor, perhaps by less than this segment would.
            with b.when((found != plan.cursor) & (row.is_whole != 0)):
                ctx.drop("reordered")

    def save(self, ctx: Context, saved: Place) -> None:
        """Saves the stream's state for a TCP segment, after `run`."""
        b, piece = ctx.b, streams.piece(ctx)
        with b.when((piece.start < piece.end) | (piece.restart != Restart.NO)) as done:
            row = b.lookup(self.table, ctx.scratch.view(_PLAN, streams.FREE_AT).key, done)
            b.fill(saved, is_set=1, **{each: getattr(row, each) for each in _SAVED_FIELDS})

    def _restore(self, ctx: Context, key: Place, find: Saved) -> None:
        b = ctx.b
        with b.when(ctx.packet.protocol == TCP) as done:
            saved, row = find(done), ctx.scratch.view(_STREAM)
            b.goto(done, saved.is_set == 0)
            b.clear(row)
            b.fill(row, **{each: getattr(saved, each) for each in _SAVED_FIELDS})
            b.insert(self.table, key, row, done)

    def _restart(self, ctx: Context, key: Place, piece: Place) -> None:
        b = ctx.b
        with b.when(piece.restart != Restart.NO) as done:
            with b.when(piece.restart == Restart.ANSWERED) as absent:
                b.goto(done, b.lookup(self.table, key, absent).cursor & _LOW == piece.origin)
            row = ctx.scratch.view(_STREAM)
            b.clear(row)
            b.fill(row, cursor=piece.origin + (dfa.START << 32), origin=piece.origin, is_whole=1)
            b.set(row.edition, self._edition)
            b.update(self.table, key, row, done)

    def _place(self, ctx: Context, piece: Place, plan: Place, saved: Saved | None) -> None:
        b, is_tcp = ctx.b, ctx.packet.protocol == TCP
        b.set(plan.advances, 1)
        with b.block() as placed:
            with b.block() as new:
                if saved:
                    restore = partial(self._restore, ctx, plan.key, saved)
                    row = flow_key.row_of(b, self.table, plan.key, restore, new)
                else:
                    row = b.lookup(self.table, plan.key, new)
                # A SYN that comes twice must not set the cursor back.
                b.goto(new, (piece.opens != 0) & (~is_tcp | (row.origin != piece.position)))
                with b.when((row.is_blocked != 0) & is_tcp):
                    ctx.drop("blocked")
                if self._in_order and b.is_replicated:
                    # A row from another replica has no edition, and no position.
                    with b.rarely(row.edition == 0):
                        b.add(b.lookup(RESUMED, 0, new), 1)
                        b.goto(new)
                if self._in_order:
                    with b.when(row.edition != self._edition):
                        b.fill(row, edition=self._edition, has_gap=0, seam_size=0)
                        b.set(row.cursor, (row.cursor & _LOW) + (dfa.ADRIFT << 32))
                    _follow_receiver(ctx, row, piece)
                self._follow(ctx, row, piece, plan, placed)
                b.goto(placed)
            row = ctx.scratch.view(_STREAM)
            b.clear(row)
            with b.when(piece.opens == 0):
                b.set(plan.state, dfa.ADRIFT)
                _keep_seam(ctx, row, piece)
            b.set(plan.cursor, plan.state << 32 | piece.position)
            b.fill(row, cursor=plan.cursor, origin=piece.position - (piece.opens ^ 1))
            b.set(row.edition, self._edition)
            b.update(self.table, plan.key, row, placed)

    def _follow(self, ctx: Context, row: Place, piece: Place, plan: Place, done: Label) -> None:
        b, is_datagram = ctx.b, ctx.packet.protocol != TCP
        b.set(plan.cursor, row.cursor)
        expected = b.variable(U32, plan.cursor)
        with streams.when_near(b, piece.position, expected) as seen:
            b.set(plan.state, plan.cursor >> 32)
            with b.when(row.seam_size != 0):
                b.set(plan.mends, 1)
            b.goto(done, seen == 0)
            b.set(plan.fresh, piece.start + seen)
            with b.when(plan.fresh >= piece.end):
                b.fill(plan, fresh=piece.end, advances=0)
            with b.when(piece.position == row.origin):
                b.set(plan.old_state, dfa.START)
            b.goto(done, row.seam_size == 0)
            with b.when((row.has_gap != 0) & (row.gap & _LOW == piece.position)):
                b.fill(plan, old_state=row.gap >> 32, fills=1)
                b.goto(done)
            after = b.variable(U32, piece.position + piece.end - piece.start)
            with streams.when_near(b, b.variable(U32, after + 1), row.gap_end):
                with b.when(row.has_gap == 0):
                    b.set(row.has_gap, 1)
                    b.set(plan.fills, 1)
                    b.goto(done)
                self._refuse_if(ctx, is_datagram)
            b.goto(done)
        has_gap = (row.has_gap != 0) & (row.seam_size != 0)
        self._refuse_if(ctx, (row.is_whole != 0) | (is_datagram & has_gap))
        b.set(plan.state, dfa.ADRIFT)
        b.fill(row, has_gap=1, gap=plan.cursor)
        _keep_seam(ctx, row, piece)

    def _refuse_if(self, ctx: Context, would_leave_a_gap: Condition) -> None:
        """Drops a segment that would leave a gap.

        A datagram may have one, as no fragment is sent again.
        """
        if self._in_order:
            with ctx.b.when(would_leave_a_gap):
                ctx.drop("reordered")

    def _mend(
        self, ctx: Context, row: Place, after: Place, plan: Place, on_hit: scan.OnHit
    ) -> None:
        b, piece = ctx.b, streams.piece(ctx)
        with b.when(plan.fills != 0):
            b.set(row.gap, plan.state << 32 | after)
        with streams.when_near(b, row.gap_end, after) as covered, b.block() as joined:
            b.goto(joined, covered >= piece.end - piece.start)
            with b.when(covered < row.seam_size):
                self._scanner.step(ctx, plan.state, row.seam, covered, row.seam_size, on_hit)
            b.goto(joined, plan.fills == 0)
            size = b.variable(U64, row.seam_size)
            b.set(row.seam_size, 0)
            # If nothing has come after the seam, the stream's state is now known for certain.
            b.goto(joined, (covered > size) | (plan.state >= self._scanner.dfa.first_hit))
            end = b.variable(U32, row.gap_end + size)
            b.goto(joined, plan.cursor & _LOW != end)
            b.exchange(row.cursor, plan.cursor, plan.state << 32 | end)
        with b.when(plan.fills == 0):
            _widen_seam(ctx, row, piece)


def _follow_receiver(ctx: Context, row: Place, piece: Place) -> None:
    """Skips what the receiver has acknowledged, which came by another path or before the search
    began.
    """
    b = ctx.b
    with b.when(piece.is_acked != 0):
        expected = b.variable(U32, row.cursor)
        with streams.when_near(b, expected, piece.acked) as unseen:
            b.fill(row, is_whole=1, seam_size=0)
            with b.when(unseen != 0):
                b.set(row.cursor, piece.acked + (dfa.ADRIFT << 32))


def _keep_seam(ctx: Context, row: Place, piece: Place) -> None:
    b = ctx.b
    with b.block() as empty:
        size = b.variable(U64, piece.end - piece.start)
        b.limit(size, scan.CHUNK.size)
        b.emit(Read(row.seam, piece.start, size, empty))
        b.fill(row, gap_end=piece.position, seam_size=size)


def _widen_seam(ctx: Context, row: Place, piece: Place) -> None:
    """Extends the seam by a segment right behind it, or right before it with more of
    the gap left."""
    b, chunk, most = ctx.b, ctx.scratch.view(scan.CHUNK), scan.CHUNK.size
    with b.block() as done:
        size, kept = b.variable(U64, piece.end - piece.start), b.variable(U64, row.seam_size)
        is_behind = (b.variable(U32, row.gap_end + kept) == piece.position) & (kept < most)
        is_before = b.variable(U32, piece.position + size) == row.gap_end
        b.goto(done, ~is_behind & ~is_before)
        b.limit(size, most)
        b.emit(Read(chunk, piece.start, size, done))
        with b.block() as joined:
            with b.when(is_behind):
                with b.iterate(b.variable(U64, most) - kept, most) as (index, _):
                    b.set(row.seam[kept + index], chunk[index])
                b.goto(joined)
            with b.iterate(b.variable(U64, most) - size, most) as (index, _):
                b.set(chunk[size + index], row.seam[index])
            b.fill(row, seam=chunk, gap_end=piece.position)
        b.set(size, size + kept)
        b.limit(size, most)
        b.set(row.seam_size, size)
