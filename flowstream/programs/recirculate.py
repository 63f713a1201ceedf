"""Packets that leave their chain and come back to it: copies, and those that the worker holds.

What the chain knows of such a packet waits in a resume record. A copy carries the record's number
in its mark, to the ingress of the tunnel device. A frame for the worker carries it in two VLAN
tags, which survive segmentation. The worker sends the whole record back, ahead of the frame.
Those that wait in a qdisc are in `queueing`.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Label, Read
from flowsig.compiler.ir.types import BE16, U8, U16, U32, U64, Array
from flowsig.compiler.ir.values import (
    CONTEXT,
    KNOWN_ETHERTYPE,
    MARK,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    Operand,
    Place,
)
from flowsig.pm.packet import parse as packets
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import layout
from flowstream.programs.builder import TO_INGRESS, StageBuilder
from flowstream.programs.enums import Exit, Parsing, Stage
from flowstream.programs.fragments import tracking

BUDGET = 1024
"""What a packet and all its copies may spend on coming back, so that a loop in a PM ends."""
LEAVING = 1 << 30
"""It is added to the `start` of a packet that XDP hands to tc."""
SOURCE_AT, SIGN = 6, 0xF7F5
"""XDP hands a frame to tc with this source address: SIGN, which has the group bit, and then the
number of its resume record."""
GIVEN_UP = LEAVING - 1
"""The `start` of a packet that the worker cannot hold. It comes back only to be counted."""
COST_OF_HOLDING = 16
_SECOND = 10**9
_IN_A_CHAIN = 1 << 31


def copy(b: StageBuilder, start: int) -> None:
    state = b.state
    with b.block() as done:
        spent = Label()
        b.goto(spent, state.budget == 0)
        share = b.variable(U32, state.budget // 4)
        b.set(state.budget, state.budget - share - 1)
        device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, spent)
        number = save(b, start, share, spent)
        mark = b.variable(U32, MARK)
        b.set(MARK, number)
        result = b.call(Helper.CLONE_REDIRECT, CONTEXT, device.ifindex, TO_INGRESS)
        b.set(MARK, mark)
        b.goto(done, result == 0)
        b.delete(layout.RESUME_RECORDS, number)
        b.mark(spent)
        b.count_for_service("unsent")


def save(b: StageBuilder, start: Operand, budget: Operand, failed: Label) -> Place:
    """Stores the state's resume record, and returns its number. Each tenant has its own numbers."""
    state, resume = b.state, b.state.resume
    with b.block():
        count = b.variable()
        b.emit(FetchAdd(b.lookup(layout.TENANTS, state.dispatch.tenant, failed).resumes, 2, count))
        # Odd, and so never the 0 of a packet without a mark.
        number = state.dispatch.tenant << 16 | count & 0xFFFF | 1
        b.fill(resume, number=number, since=b.now(coarse=True))
    describe(b, start, budget)
    b.insert(layout.RESUME_RECORDS, resume.number, resume, failed)
    return resume.number


def describe(b: StageBuilder, start: Operand, budget: Operand) -> None:
    """Notes in the state's resume record what the chain knows of the packet."""
    state, resume = b.state, b.state.resume
    b.fill(resume, dispatch=state.dispatch, start=start, budget=budget)
    b.fill(resume, annotations=state.annotations, origin=state.origin)
    with b.when(b.packet.fragment_offset != 0):
        b.set(resume.flow, b.packet.flow)


def hand_over(b: StageBuilder, failed: Label) -> None:
    """Marks a frame in XDP, so that tc carries out its `exit`, or goes on with its chain."""
    state, resume = b.state, b.state.resume
    b.fill(resume, source=b.read(layout.MAC, SOURCE_AT, failed), pm=state.pm, until=state.until)
    b.fill(resume.handover, **{name: getattr(state, name) for name in layout.HANDOVER.fields})
    number = save(b, state.start + LEAVING, state.budget, failed)
    b.write(b.variable(BE16, SIGN), SOURCE_AT, failed)
    b.write(number, SOURCE_AT + BE16.size, failed)


def _take_over(b: StageBuilder, resume: Place) -> None:
    state, handover = b.state, resume.handover
    b.fill(state, start=state.start - LEAVING, pm=resume.pm, until=resume.until)
    b.fill(state, **{name: getattr(handover, name) for name in layout.HANDOVER.fields})
    with b.when(state.exit != Exit.TC):
        b.tail_call(Stage.EGRESS)
        b.drop_as("unsent")


def to_worker(b: StageBuilder, failed: Label) -> None:
    """Sends a held or punted frame to the worker."""
    state, resume = b.state, b.state.resume
    device = b.lookup(layout.DEVICES, layout.WORKER_DEVICE, failed)
    b.goto(failed, device == 0)
    _join_queue(b, failed)
    b.fill(resume, until=state.until, pm=state.pm, slot=b.slot_of_pm(state.pm), is_punted=0)
    with b.when(state.exit == Exit.PUNT):
        b.set(resume.is_punted, 1)
    number = save(b, state.start, state.budget - COST_OF_HOLDING, failed)
    tag = resize.on_the_wire(h.ETHERTYPES_VLAN[0])
    with b.block() as untagged:
        for half in (number & 0xFFFF, number >> 16):
            b.goto(untagged, b.call(Helper.SKB_VLAN_PUSH, CONTEXT, tag, half) != 0)
        b.finish(b.call(Helper.REDIRECT, device, 0))
    b.delete(layout.RESUME_RECORDS, number)
    b.goto(failed)


def _join_queue(b: StageBuilder, full: Label) -> None:
    """Counts the frame against its tenant's quota, since all tenants share the worker's queue."""
    number, queued = b.state.dispatch.tenant, b.state.resume.queued
    with b.block():
        read = b.variable(U64, b.lookup(layout.DEQUEUED, number, full))
        tenant, now = b.lookup(layout.TENANTS, number, full), b.now(coarse=True)
        # One frame a second gets in all the same: those ahead may have been lost with a worker.
        is_full = tenant.queued >= read + layout.QUEUED_FRAMES_A_TENANT
        b.goto(full, is_full & (now < tenant.queued_at + _SECOND))
        b.set(tenant.queued_at, now)
        frames = b.variable(U64, PACKET_LENGTH // SEGMENT_SIZE + 1)
        b.emit(FetchAdd(tenant.queued, frames, queued))
        b.set(queued, queued + frames)


def from_worker() -> Builder:
    """Writes the program of the worker's device, which resumes the frames that come back."""
    b = StageBuilder()
    resume, size = b.state.scratch.view(layout.RESUME_RECORD), layout.RESUME_RECORD.size
    b.emit(Read(resume, h.ETHERNET_SIZE, size, b.dropped))
    ethernet = b.read(Array(U8, h.ETHERNET_SIZE), h.ETHERNET_SIZE + size, b.dropped)
    b.set(b.state.dispatch, resume.dispatch)
    with b.failing_as("unsent") as failed:
        b.goto(failed, resume.start == GIVEN_UP)
        b.resize(-size - h.ETHERNET_SIZE, failed)
        b.write(ethernet, 0, failed, balanced=True)
    resume_from(b, resume)
    return b.end()


def from_copy() -> Builder:
    b = StageBuilder()
    resume = b.state.scratch.view(layout.RESUME_RECORD)
    b.set(resume, b.lookup(layout.RESUME_RECORDS, MARK, b.dropped))
    b.delete(layout.RESUME_RECORDS, MARK)
    b.set(MARK, 0)
    with b.when(resume.start >= LEAVING):
        b.write(resume.source, SOURCE_AT, b.dropped, balanced=True)
    resume_from(b, resume)
    return b.end()


def resume_from(b: StageBuilder, resume: Place) -> None:
    """Restores the state from the record, which stays in the scratch area, and goes on."""
    state, dispatch = b.state, resume.dispatch
    b.fill(state, dispatch=dispatch, start=resume.start, budget=resume.budget)
    b.set(state.annotations, resume.annotations)
    with b.failing_as("unsent") as failed:
        # Its share may be gone, and another may have the place of its program.
        key = b.record(layout.INTERFACE_KEY, share=dispatch.share, interface=dispatch.interface)
        b.lookup(layout.INTERFACES, key, failed)
    b.fill(state, origin=resume.origin, rewritten=0, came_by_nic=0, parsing=Parsing.RESUMED)
    b.clear(state.passed)
    b.clear(state.ruling)
    b.tail_call(Stage.PARSE)


def parse() -> Builder:
    """Reads the frame's headers again, and goes back to the chain."""
    b = StageBuilder()
    state, packet = b.state, b.packet
    with b.block():
        ethertype = b.read(BE16, h.ETHERTYPE_AT, b.dropped)
        with b.when(ethertype.view(U16) != KNOWN_ETHERTYPE):
            resize.retype(b)
    packets.parse(b, packet, state.scratch_packet)
    resume = state.scratch.view(layout.RESUME_RECORD)
    with b.when(state.start >= LEAVING):
        _take_over(b, resume)
    with b.block() as done:
        with b.when(state.parsing == Parsing.RESUMED):
            b.goto(done, packet.fragment_offset == 0)
            b.fill(packet, flow=resume.flow, unknown=Unknown.NOTHING)
            b.goto(done)
        arrival = b.variable(U32, state.dispatch.share * layout.MAX_PMS + state.pm | _IN_A_CHAIN)
        tracking.place(b, arrival, state.origin)
        with b.when(packet.unknown != Unknown.NOTHING):
            # If it has to wait, it comes back here and not to its NIC.
            b.set(state.came_by_nic, 0)
            tracking.stop_unreadable(b)
    b.tail_call(state.dispatch.program)
    b.drop_as("unsent")
    return b.end()
