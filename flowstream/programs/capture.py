"""Copies a frame into the ring of the PM in the state's `pm`, and goes back to the chain."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Label, Read
from flowsig.compiler.ir.types import U8
from flowsig.compiler.ir.values import HAS_OUTER_TAG, OUTER_TAG, PACKET_LENGTH
from flowsig.pm.module import CAPTURE_COUNTERS
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder

CHUNK_BYTES = layout.CHUNK.fields["data"][1].size
MAX_CHUNKS_A_FRAME = 35
"""This is enough for a GSO packet of 64 KiB."""


def program() -> Builder:
    b = StageBuilder()
    state, missed = b.state, Label()
    chunk = state.scratch.view(layout.CHUNK)
    slot = b.slot_of_pm(state.pm)
    with b.block() as done:
        taken = b.lookup(layout.CAPTURES, slot, missed)
        count = b.variable(value=(PACKET_LENGTH + (CHUNK_BYTES - 1)) // CHUNK_BYTES)
        b.limit(count, MAX_CHUNKS_A_FRAME)
        b.emit(FetchAdd(taken, count, chunk.number))
        b.fill(chunk, time=b.now(), length=PACKET_LENGTH, offset=0)
        b.set(chunk.tag, HAS_OUTER_TAG << 16 | OUTER_TAG)
        with b.block() as copied, b.loop(MAX_CHUNKS_A_FRAME):
            b.emit(Read(chunk.data, chunk.offset, chunk.length - chunk.offset, missed))
            key = b.variable(layout.CHUNK_KEY)
            b.fill(key, pm=slot, index=chunk.number & layout.CAPTURE_CHUNKS - 1)
            b.update(layout.CHUNKS, key, chunk, missed)
            b.fill(chunk, number=chunk.number + 1, offset=chunk.offset + CHUNK_BYTES)
            b.goto(copied, chunk.offset >= chunk.length)
        b.count(slot, CAPTURE_COUNTERS.index("copied"))
        b.goto(done)
        b.mark(missed)
        b.count(slot, CAPTURE_COUNTERS.index("missed"))
        b.update(layout.FAILED, slot, b.variable(U8, 1), done)
    b.tail_call(state.dispatch.program)
    return b.end()
