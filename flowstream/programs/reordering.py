"""Keeps the fragments that come before their first, and sends them on once that has come.

eBPF can neither hold a packet nor make one. So a fragment's bytes wait in a table, and a copy of
its first fragment is overwritten with them. That copy comes to the tunnel device with the waiting
fragment's number, which is even, in its mark. The fragments of one datagram form a list.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import MAX_FRAME_BYTES, FetchAdd, Label, Read, Write
from flowsig.compiler.ir.types import U32
from flowsig.compiler.ir.values import ARRIVAL_IFINDEX, CONTEXT, MARK, PACKET_LENGTH, Place
from flowsig.pipeline.antispoof import EARLY_FRAGMENTS
from flowsig.pm.packet import parse as packets
from flowstream.programs import ingress, layout
from flowstream.programs.builder import TO_INGRESS, StageBuilder
from flowstream.programs.fragments import tracking

MAX_WAIT_NS = 2 * 10**9

_PIECE_BYTES = layout.EARLY_PIECE.fields["data"][1].size
MAX_PIECES = -(-MAX_FRAME_BYTES // _PIECE_BYTES)


def keep() -> Builder:
    b = StageBuilder()
    state = b.state
    with b.failing_as(EARLY_FRAGMENTS) as failed:
        b.goto(failed, PACKET_LENGTH > MAX_FRAME_BYTES)
        number, now = b.variable(U32), b.now()
        with b.block():
            b.emit(FetchAdd(b.lookup(layout.EARLY_COUNT, 0, failed), 2, number))
        b.goto(failed, number + 2 >> 32 != 0)
        b.set(number, number + 2)
        _take_turn(b, number, now, failed)
        _store(b, number, failed)
        # From here on, whoever removes a fragment that was never sent counts it.
        with b.block() as first_to_wait:
            datagram = b.lookup(layout.DATAGRAMS, state.datagram, first_to_wait)
            b.goto(first_to_wait, datagram.since + tracking.LIFETIME_NS < now)
            # Another CPU has just had the first fragment.
            with b.when(datagram.waiting == 0):
                tracking.release(b, number)
                b.goto(b.dropped)
            b.set(_piece(b, number, 0, b.dropped).previous, datagram.waiting)
            b.set(datagram.waiting, number)
            b.goto(b.dropped)
        row = tracking.new_row(b)
        b.set(row.waiting, number)
        tracking.add_row(b, row, b.dropped)
    return b.end()


def _piece(b: StageBuilder, number: Place, index: Place | int, missing: Label) -> Place:
    key = b.record(layout.EARLY_PIECES.key, number=number, index=index)
    return b.lookup(layout.EARLY_PIECES, key, missing)


def _remove(b: StageBuilder, number: Place) -> None:
    with b.block() as removed, b.loop(MAX_PIECES) as index:
        key = b.record(layout.EARLY_PIECES.key, number=number, index=index)
        b.lookup(layout.EARLY_PIECES, key, removed)
        b.delete(layout.EARLY_PIECES, key)


def _take_turn(b: StageBuilder, number: Place, now: Place, failed: Label) -> None:
    """Enters the fragment in its tenant's ring, which evicts that tenant's own oldest."""
    dispatch = b.state.dispatch
    with b.block():
        turn = b.record(layout.TURN_KEY, tenant=dispatch.tenant)
        b.emit(FetchAdd(b.lookup(layout.TENANTS, dispatch.tenant, failed).early, 1, turn.turn))
        b.set(turn.turn, turn.turn % layout.EARLY_FRAGMENTS_A_TENANT)
        with b.block() as free:
            oldest = b.lookup(layout.EARLY_TURNS, turn, free)
            _piece(b, oldest.number, 0, free)
            b.count(oldest.service, layout.SERVICE_COUNTERS.index(EARLY_FRAGMENTS))
            _remove(b, oldest.number)
        noted = b.record(layout.EARLY_TURN, since=now, number=number, service=dispatch.service)
        b.update(layout.EARLY_TURNS, turn, noted, failed)


def _store(b: StageBuilder, number: Place, failed: Label) -> None:
    state = b.state
    piece = state.scratch.view(layout.EARLY_PIECE)
    b.fill(piece, datagram=state.datagram, previous=0, start=state.start, length=PACKET_LENGTH)
    b.set(piece.ifindex, ARRIVAL_IFINDEX * state.came_by_nic)
    with b.block() as stored:
        with b.block() as full, b.loop(MAX_PIECES) as index:
            at = index * _PIECE_BYTES
            b.goto(stored, piece.length <= at)
            b.emit(Read(piece.data, at, piece.length - at, full))
            key = b.record(layout.EARLY_PIECES.key, number=number, index=index)
            b.update(layout.EARLY_PIECES, key, piece, full)
            b.goto(stored, piece.length <= at + _PIECE_BYTES)
        _remove(b, number)
        b.goto(failed)


def resend() -> Builder:
    b = StageBuilder()
    state, number, ifindex = b.state, b.variable(U32, MARK), b.variable(U32)
    b.set(MARK, 0)
    with b.block():
        piece = _piece(b, number, 0, b.dropped)
        b.fill(state, datagram=piece.datagram, start=piece.start)
        b.set(ifindex, piece.ifindex)
        with b.when(piece.previous != 0):
            tracking.release(b, piece.previous)
        # A change of the length makes the kernel forget the NIC's sum of the old bytes.
        for length in (piece.length + 1, piece.length):
            b.goto(b.dropped, b.call(Helper.SKB_CHANGE_TAIL, CONTEXT, length, 0) != 0)
    with b.block() as written, b.loop(MAX_PIECES) as index:
        at = index * _PIECE_BYTES
        b.goto(written, at >= PACKET_LENGTH)
        piece = _piece(b, number, index, b.dropped)
        b.emit(Write(piece.data, at, piece.length - at, b.dropped, balanced=True))
    _remove(b, number)
    # It may be for the host, so the NIC's dispatcher gets it again.
    with b.when(ifindex != 0):
        b.finish(b.call(Helper.REDIRECT, ifindex, TO_INGRESS))
    packets.parse(b, b.packet, state.scratch_packet)
    with b.block() as followed:
        tracking.follow_first(b, followed)
        b.count(layout.PLATFORM_SLOT, layout.PLATFORM_COUNTERS.index("unreadable"))
        b.goto(b.dropped)
    ingress.enter(b, state.start, came_by_nic=False, origin=state.datagram.origin)
    return b.end()
