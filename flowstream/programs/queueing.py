"""Packets that wait in the kernel, in the qdiscs of a veth pair of Flowsig's own.

One end has HTB, with a class for each of a PM's `rates`. The other has fq, which keeps a packet
until the time that is stamped on it. A packet's mark is the number of its row in QUEUED, and the
program on the far end resumes its chain from that. What neither qdisc can hold goes to the worker.
"""

from typing import TypeVar

from flowsig.bpf.asm import Helper
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, U32, U64
from flowsig.compiler.ir.values import CONTEXT, MARK, PACKET_LENGTH, PRIORITY, Operand, Place, Value
from flowsig.pm.packet import gso
from flowstream.programs import layout, recirculate
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Exit

HORIZON_NS = 4000 * 10**9
"""The longest that fq keeps a packet. It counts microseconds in 32 bits."""
MIN_CHARGE = 2048
"""The bytes that a frame counts for at least, as the kernel's buffer for it is no smaller."""

_MONOTONIC = 1
_Number = TypeVar("_Number", int, Value)


def accounts(tenant: _Number, slot: _Number) -> tuple[_Number, _Number]:
    """Returns the rows of HELD_BYTES for a tenant, and for a PM."""
    return tenant, slot + layout.MAX_SLOTS


def hold() -> Builder:
    """Writes the stage that takes a packet out of its chain, for a qdisc or for the worker."""
    b = StageBuilder()
    state = b.state
    with b.failing_as("unsent") as failed:
        b.goto(failed, state.budget < recirculate.COST_OF_HOLDING)
        # A packet that is held for no time is to be cut into segments, which no qdisc does.
        with b.when((state.exit == Exit.HOLD) & (state.until != 0)) as for_worker:
            slot = b.slot_of_pm(state.pm)
            _enqueue(b, _choose_qdisc(b, slot, for_worker, failed), slot, failed)
        recirculate.to_worker(b, failed)
    return b.end()


def _choose_qdisc(b: StageBuilder, slot: Place, neither: Label, failed: Label) -> Place:
    """Tells the qdisc how to treat the packet, and returns the ifindex of its device."""
    state, device = b.state, b.variable()
    with b.block() as chosen:
        with b.block() as no_class:
            key = b.record(layout.CLASS_KEY, slot=slot, rate=state.counter)
            b.set(PRIORITY, b.lookup(layout.CLASSES, key, no_class))
            b.set(device, b.lookup(layout.DEVICES, layout.HTB_DEVICE, no_class))
            b.goto(chosen, device != 0)
        b.set(device, b.lookup(layout.DEVICES, layout.FQ_DEVICE, neither))
        b.goto(neither, device == 0)
        b.goto(failed, state.until > b.now(coarse=True) + HORIZON_NS)
        # fq sends packets of the highest priority at once, and only IP can be stamped.
        b.set(PRIORITY, 0)
        resize.pass_as_ip(b, b.variable(BE16), b.variable(BE16), failed)
        b.goto(failed, b.call(Helper.SKB_SET_TSTAMP, CONTEXT, state.until, _MONOTONIC) != 0)
    return device


def _enqueue(b: StageBuilder, device: Place, slot: Place, failed: Label) -> None:
    state = b.state
    size = b.variable(U64, PACKET_LENGTH)
    with b.when(size < MIN_CHARGE):
        b.set(size, MIN_CHARGE)
    quotas = layout.HELD_BYTES_A_TENANT, layout.HELD_BYTES_A_PM
    for account, quota in zip(accounts(state.dispatch.tenant, slot), quotas, strict=True):
        with b.block():
            lost = b.variable(U64, b.lookup(layout.LOST_BYTES, account, failed))
            b.goto(failed, b.lookup(layout.HELD_BYTES, account, failed) >= lost + quota)
    recirculate.describe(b, state.start, state.budget - recirculate.COST_OF_HOLDING)
    b.fill(state.resume, until=state.until, slot=slot)
    record = state.scratch.view(layout.QUEUED.value)
    b.fill(record, resume=state.resume, size=size, segments=gso.count(b, b.packet))
    # Odd, and so never the 0 of a frame that the host itself sends on the device.
    number = b.variable(U32, b.fetch_add(b.lookup(layout.HELD_BYTES, 0, failed), 2) | 1)
    b.insert(layout.QUEUED, number, record, failed)
    _charge(b, record, size)
    b.set(MARK, number)
    b.finish(b.call(Helper.REDIRECT, device, 0))


def _charge(b: StageBuilder, record: Place, size: Operand) -> None:
    for account in accounts(record.resume.dispatch.tenant, record.resume.slot):
        with b.block() as done:
            b.add(b.lookup(layout.HELD_BYTES, account, done), size)


def dequeued() -> Builder:
    """Writes the program of both ends of the pair, which resumes the packets that come out."""
    b = StageBuilder()
    record = b.state.scratch.view(layout.QUEUED.value)
    with b.block() as done:
        stored = b.lookup(layout.QUEUED, MARK, b.dropped)
        b.set(record, stored)
        # The kernel cuts some joined packets behind the qdisc, and each segment has the mark.
        with b.when(~gso.IS_JOINED & (record.segments > 1)):
            b.goto(done, b.fetch_add(stored.segments, -1) > 1)
        b.delete(layout.QUEUED, MARK)
        _charge(b, record, record.size * -1)
    b.set(MARK, 0)
    recirculate.resume_from(b, record.resume)
    return b.end()
