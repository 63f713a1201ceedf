"""Drops the TCP segments that their receiver would ignore.

Whoever searches a stream must see the bytes that the receiver takes. A segment that is searched
and then ignored lets the sender put other bytes in its place, which look like a repetition.
Each side is believed about itself only: a connection starts where the SYN is answered, and
data may reach as far as the receiver's window.
"""

from enum import IntEnum
from functools import partial

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import AdjustChecksum, Label
from flowsig.compiler.ir.types import (
    BE16,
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
from flowsig.compiler.ir.values import SEGMENT_SIZE, Condition, Place, Value
from flowsig.pattern.names import TCP
from flowsig.pm.conntrack import flow_key
from flowsig.pm.conntrack.flow_backup import Backup
from flowsig.pm.dpi import streams
from flowsig.pm.module import Context

_SIDE = Layout(
    origin=U32,
    sent=U32,
    acked=U32,
    limit=U32,
    offer=U32,
    probe_at=U32,
    probe=U16,
    offered_window=U16,
    offered_scale=U8,
    shift=U8,
    is_heard=U8,
    has_syn=U8,
    has_offer=U8,
    has_acked=U8,
    restart=U8,
).shared_as(Sharing.LOCAL, is_heard=Sharing.SIGNAL, has_syn=Sharing.SHARED, origin=Sharing.SHARED)
"""What is known of one side. `acked` and `limit` are what it says of the other side's bytes.

An offer is a SYN that has no answer yet. `probe` is the byte that was sent into a closed window,
plus _PROBED. Another replica gets `origin`, to know a repeated SYN-ACK after a takeover.
"""
_CONNECTION = Layout(sides=Array(_SIDE, 2), is_established=U8).shared_as(Sharing.LOCAL)

_OPTION = Layout(kind=U8, length=U8, value=U8)
_END_OF_OPTIONS, _NO_OPERATION, _WINDOW_SCALE = 0, 1, 3
_MAX_OPTION_BYTES, _MAX_SHIFT = 40, 14
_PROBED = 0x100


class Restart(IntEnum):
    """Why the stream starts at the piece's `origin`."""

    NO = 0
    ANSWERED = 1
    """The receiver has taken only what lies before, whatever else was sent."""
    NEW = 3
    """The connection is new. This value includes ANSWERED's bit."""


class Normaliser:
    """Writes the code that drops ignored segments. The PM must have the counter `invalid`."""

    def __init__(self, capacity: int, backup: Backup) -> None:
        self._backup = backup
        self.table = Table("connections", TableKind.LRU_HASH, flow_key.KEY, _CONNECTION, capacity)

    def run(
        self, ctx: Context, key: Place, is_return: Place, follows: Condition, drops: Condition
    ) -> None:
        """Judges one packet, after `streams.locate`, and learns from it.

        `follows` makes it take a new connection up. For TCP it leaves the piece's `opens` at 0, and
        sets `restart` in its place.
        """
        b, packet, piece = ctx.b, ctx.packet, streams.piece(ctx)
        with b.when(streams.is_part(packet)) as done:
            invalid = Label()
            # A close that the receiver ignores would make the tracker forget the connection.
            closes = packet.flow.transport.view(h.TCP_HEADER).flags & (h.TCP_FIN | h.TCP_RST) != 0
            with b.when(drops & ((piece.start < piece.end) | (piece.opens != 0) | closes)):
                _check_sums(b, packet, piece, invalid)
            b.goto(done, (packet.protocol != TCP) | (packet.flow.is_fragment != 0))
            b.set(piece.opens, 0)
            with b.block():
                make = partial(self._make, ctx, key, is_return, follows)
                row = flow_key.row_of(b, self.table, key, make, done)
                _Segment(ctx, row, is_return).judge(invalid, done)
            b.goto(done)
            b.mark(invalid)
            with b.when(drops):
                ctx.drop("invalid")

    def _make(self, ctx: Context, key: Place, is_return: Place, follows: Condition) -> None:
        b = ctx.b
        with b.when(follows) as made:
            row = ctx.scratch.view(_CONNECTION)
            b.clear(row)
            if not b.explains:
                with b.block() as unknown:
                    _restore(b, row, self._backup.find(ctx, is_return, unknown), unknown)
            b.insert(self.table, key, row, made)


def _restore(b: Builder, row: Place, entry: Place, unknown: Label) -> None:
    """Rebuilds an evicted row from what the tracker knows of the connection's windows."""
    b.goto(unknown, entry.is_assured == 0)
    for at in (0, 1):
        side, known = row.sides[at], entry.sides[at]
        b.fill(side, sent=known.end, acked=known.max_ack, limit=entry.sides[1 - at].max_end)
        b.fill(side, is_heard=1, has_acked=known.has_acked)
        with b.when(known.scale != 0):
            b.set(side.shift, known.scale - 1)
    b.goto(unknown, (entry.sides[0].is_liberal | entry.sides[1].is_liberal) != 0)
    b.set(row.is_established, 1)


class _Segment:
    def __init__(self, ctx: Context, row: Place, is_return: Place) -> None:
        self._b, self._packet, self._piece = ctx.b, ctx.packet, streams.piece(ctx)
        self._tcp = ctx.packet.flow.transport.view(h.TCP_HEADER)
        self._row, self._own, self._peer = row, row.sides[is_return], row.sides[is_return ^ 1]

    def judge(self, invalid: Label, done: Label) -> None:
        b, piece, own, peer, flags = self._b, self._piece, self._own, self._peer, self._tcp.flags
        with b.when(flags & h.TCP_RST != 0):
            # No receiver delivers the text of a reset.
            b.set(piece.end, piece.start)
            b.goto(done)
        with b.block() as heard:
            with b.when(flags & h.TCP_SYN != 0):
                self._open(invalid)
                b.goto(heard)
            self._go_on(invalid)
        b.fill(piece, acked=peer.acked, is_acked=peer.has_acked)
        with b.when(own.restart != Restart.NO):
            b.fill(piece, restart=own.restart, origin=own.origin)
            b.set(own.restart, Restart.NO)

    def _is_new(self, side: Place) -> Condition:
        """A side that another replica has heard is not new, or a stray SYN would restart it."""
        return (side.is_heard | side.has_syn if self._b.is_replicated else side.is_heard) == 0

    def _end(self) -> Value:
        return self._piece.position + self._piece.end - self._piece.start

    def _open(self, invalid: Label) -> None:
        b, piece, own, flags = self._b, self._piece, self._own, self._tcp.flags
        is_answer = flags & h.TCP_ACK != 0
        b.goto(invalid, flags & h.TCP_FIN != 0)
        # Only a connection's first SYN may bring data, which a repeated one lacks (RFC 7413).
        b.goto(invalid, (piece.start < piece.end) & (is_answer | (own.is_heard != 0)))
        _read_scale(b, self._packet, piece)
        with b.block() as done:
            with b.when(is_answer):
                b.goto(done, (own.has_syn != 0) & (own.origin == piece.position))
                self._answer(invalid)
                b.goto(done)
            with b.when(self._is_new(own)):
                self._start()
            b.fill(own, has_offer=1, offer=piece.position, offered_scale=piece.scale)
            b.set(own.offered_window, self._tcp.window)

    def _start(self) -> None:
        at = self._piece.position
        self._b.fill(self._own, origin=at, sent=self._end(), restart=Restart.NEW, probe=0)
        self._b.fill(self._own, is_heard=1, has_syn=1)

    def _answer(self, invalid: Label) -> None:
        """Handles a SYN-ACK that is no repetition."""
        b, piece, own, peer, tcp = self._b, self._piece, self._own, self._peer, self._tcp
        with b.block() as done:
            with b.when(self._is_new(peer) & self._is_new(own)):
                self._start()
                b.goto(done)
            with b.when(self._is_new(peer)):
                b.fill(own, has_offer=1, offer=piece.position)
                b.goto(done)
            with b.block() as fitting:
                is_first = self._is_new(own) & (peer.has_syn != 0)
                if b.is_replicated:
                    # Of a SYN that another replica has heard, the end and the window are not known.
                    is_first &= peer.is_heard != 0
                with b.when(is_first & _is_between(tcp.acknowledgement, peer.origin, peer.sent)):
                    b.set(peer.restart, peer.restart | Restart.ANSWERED)
                    b.goto(fitting)
                b.goto(invalid, (peer.has_offer == 0) | (peer.offer != tcp.acknowledgement))
                b.set(peer.restart, Restart.NEW)
            self._start()
            b.fill(own, acked=tcp.acknowledgement, limit=tcp.acknowledgement + tcp.window)
            b.fill(peer, acked=piece.position, limit=piece.position + peer.offered_window)
            b.fill(peer, origin=tcp.acknowledgement, sent=tcp.acknowledgement, probe=0)
            for side in (own, peer):
                b.fill(side, has_syn=1, has_acked=1, has_offer=0, shift=0)
            with b.when((piece.scale != 0) & (peer.offered_scale != 0)):
                b.set(own.shift, piece.scale - 1)
                b.set(peer.shift, peer.offered_scale - 1)
            b.set(self._row.is_established, 1)

    def _go_on(self, invalid: Label) -> None:
        b, piece, own, peer, tcp = self._b, self._piece, self._own, self._peer, self._tcp
        has_data, is_established = piece.start < piece.end, self._row.is_established != 0
        b.goto(invalid, has_data & (tcp.flags & h.TCP_ACK == 0))
        with b.when(own.has_offer != 0):
            # A path that shows one direction has no answer to wait for. The ports are taken to
            # be in use again, unless that would let bytes be sent twice.
            is_ahead = (own.sent - piece.position) & 0xFFFFFFFF >= streams.WINDOW
            with b.when(self._is_new(peer) & (own.offer == piece.position) & is_ahead):
                self._start()
            b.set(own.has_offer, 0)
        with b.block() as stray:
            end = b.variable(U32, self._end() + (tcp.flags & h.TCP_FIN))
            b.goto(stray, is_established & _is_after(end, peer.limit + 1))
            with b.when(own.is_heard == 0):
                b.fill(own, is_heard=1, sent=end)
            _advance(b, own.sent, end)
        with b.when(has_data & is_established):
            b.goto(invalid, ~_is_between(tcp.acknowledgement, own.acked, peer.sent))
            self._check_window(invalid)
        with b.when(tcp.flags & h.TCP_ACK != 0) as ignored:
            acked = b.variable(U32, tcp.acknowledgement)
            b.goto(ignored, is_established & _is_after(acked, peer.sent))
            with b.when(own.has_acked == 0):
                b.fill(own, has_acked=1, acked=acked)
            _advance(b, own.acked, acked)
            _advance(b, own.limit, b.variable(U32, acked + (tcp.window << own.shift)))

    def _check_window(self, invalid: Label) -> None:
        b, piece, own, peer = self._b, self._piece, self._own, self._peer
        with b.when(own.probe != 0) as same:
            with b.when(_is_after(peer.acked, own.probe_at)):
                b.set(own.probe, 0)
                b.goto(same)
            at = b.variable(U64, ((own.probe_at - piece.position) & 0xFFFFFFFF) + piece.start)
            b.goto(same, at >= piece.end)
            b.goto(invalid, b.read(U8, at, invalid) + _PROBED != own.probe)
        # Some systems probe a closed window with a byte. Taken or not, it has to stay the same.
        with b.when(_is_after(self._end(), peer.limit)):
            b.goto(invalid, (piece.position != peer.limit) | (piece.end - piece.start != 1))
            b.fill(own, probe=b.read(U8, piece.start, invalid) + _PROBED, probe_at=piece.position)


def _is_after(one: Value, other: Value) -> Condition:
    """Compares two sequence numbers, which wrap round (RFC 1982)."""
    return (other - one) & 0x80000000 != 0


def _is_between(number: Value, first: Value, last: Value) -> Condition:
    return ~_is_after(first, number) & ~_is_after(number, last)


def _advance(b: Builder, edge: Place, to: Place) -> None:
    """Moves an edge forward.

    It never goes back, though another CPU may move it at the same moment.
    """
    with b.block() as done:
        for _ in range(2):
            seen = b.variable(U32, edge)
            b.goto(done, ~_is_after(to, seen))
            b.goto(done, b.exchange(edge, seen, to) == seen)


def _read_scale(b: Builder, packet: Place, piece: Place) -> None:
    """Reads the window scale option, as its shift plus one, or 0 if there is none."""
    b.fill(piece, scale=0, option_at=packet.transport_at + h.TCP_HEADER.size)
    with b.iterate(_MAX_OPTION_BYTES, _MAX_OPTION_BYTES) as (_, stop), b.block() as skipped:
        b.goto(stop, piece.option_at + _OPTION.size > packet.payload_at)
        option = b.read(_OPTION, piece.option_at, stop)
        b.set(piece.option_at, piece.option_at + 1)
        b.goto(skipped, option.kind == _NO_OPERATION)
        b.goto(stop, (option.kind == _END_OF_OPTIONS) | (option.length < 2))
        b.set(piece.option_at, piece.option_at + option.length - 1)
        with b.when((option.kind == _WINDOW_SCALE) & (option.length == _OPTION.size)):
            b.limit(option.value, _MAX_SHIFT)
            b.set(piece.scale, option.value + 1)


def _check_sums(b: Builder, packet: Place, piece: Place, invalid: Label) -> None:
    flow = packet.flow
    # The kernel has checked the segments that it joined, or will itself sum those that it cuts.
    with b.when(SEGMENT_SIZE == 0) as right:
        with b.when(flow.family == 4) as summed:
            is_plain = packet.transport_at - packet.network_at == h.IP4.size
            with b.when(is_plain & (packet.fragment_offset == 0)):
                b.goto(summed, b.sum_of(flow.network.view(h.IP4)) == 0xFFFF)
            size = (b.read(U8, packet.network_at, invalid) & 0x0F) * 4
            b.goto(invalid, b.sum(packet.network_at, size, invalid) != 0xFFFF)
        b.goto(right, packet.protocol != TCP)
        # Its bytes would be searched before anyone can tell whether its checksum is right.
        b.goto(invalid, flow.is_fragment != 0)
        length = piece.end - packet.transport_at
        pseudo = b.variable(U64, length + TCP)
        for address in (flow.source, flow.destination):
            for half in (address.high, address.low):
                b.set(pseudo, (half >> 32) + (half & 0xFFFFFFFF) + pseudo)
        b.set(pseudo, pseudo % 0xFFFF)
        # The parser's copy of the checksum is stale once an earlier PM has rewritten an address.
        at = packet.transport_at + h.TCP_HEADER.offset("checksum")
        with b.when(b.read(BE16, at, invalid) % 0xFFFF == pseudo):
            _skip_if_unfinished(b, at, right)
        b.goto(invalid, (b.sum(packet.transport_at, length, invalid) + pseudo) % 0xFFFF != 0)


def _skip_if_unfinished(b: Builder, at: Value, unfinished: Label) -> None:
    """Skips a packet whose checksum a sender on this host has left to the NIC.

    Such a packet is recognised by the kernel not adjusting its checksum.
    """
    with b.block() as absent:
        before = b.read(BE16, at, absent)
        b.emit(AdjustChecksum(at, b.variable(BE16, 0), b.variable(BE16, 1), False))
        b.goto(unfinished, b.read(BE16, at, absent) == before)
        b.write(before, at, absent, balanced=True)
