"""The eBPF programs that make a trial's packets, and that count and time them."""

import struct
from typing import cast

from flowbench import traffic as t
from flowbench.traffic import Traffic
from flowsig.bpf.asm import FP, R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, Alu, Assembler, Helper, Jump
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Hook, Program

SENDER = struct.Struct("5Q")
"""Packets sent, the next flow, when the next packet is due, and when the first and last left."""
_SENT, _FLOW, _DUE, _FIRST, _LAST = range(0, SENDER.size, 8)
BURST = 32
"""This many due clones share one run, and so one soft interrupt, as packets from a NIC do."""
BUCKETS = 1024
SINK = struct.Struct(f"2Q{BUCKETS}Q")
"""The trial's token, packets received, and a histogram of their delays."""
_TOKEN, _RECEIVED, _HISTOGRAM = range(0, 24, 8)

_FINE_BITS = 5
_TIME_BITS = 8
"""Due times have this many bits below a nanosecond, or a high rate would be rounded."""
_MAX_BEHIND = 32
_POINTERS = {Hook.TC: (76, 80), Hook.XDP: (0, 4)}
_DROP, _PASS = {Hook.TC: 2, Hook.XDP: 1}, {Hook.TC: -1, Hook.XDP: 2}
_PULL_DATA = cast(Helper, 39)


def delay_of(bucket: int) -> float:
    """Returns the delay in the middle of a histogram's bucket, in nanoseconds."""
    shift = max((bucket >> _FINE_BITS) - 1, 0)
    return ((bucket - (shift << _FINE_BITS)) << shift) + ((1 << shift) - 1) / 2


def sender(
    hook: Hook,
    state: Map,
    ifindex: int,
    traffic: Traffic,
    token: int,
    count: int,
    rate: float | None,
) -> Program:
    """Returns a program that sends `count` packets. With a rate, each is paced and timestamped."""
    asm = _start()
    asm.constant(R1, 0)
    asm.label("again")
    asm.store(8, FP, -16, R1)
    asm.load(8, R1, R7, _SENT)
    asm.constant(R2, count)
    asm.jump(Jump.GE, R1, R2, "idle")
    asm.constant(R9, 0)
    if rate is not None:
        _wait_turn(asm, round(10**9 / rate * 2**_TIME_BITS))
    _find_head(asm, hook, "idle")
    _write_head(asm, traffic, token)
    _add(asm, _SENT, 1)
    if hook is Hook.XDP:
        asm.constant(R1, ifindex)
        asm.constant(R2, 0)
        asm.call(Helper.REDIRECT)
        asm.exit()
    else:
        asm.alu(Alu.MOV, R1, R6)
        asm.constant(R2, ifindex)
        asm.constant(R3, 0)
        asm.call(Helper.CLONE_REDIRECT)
        asm.load(8, R1, FP, -16)
        asm.alu_immediate(Alu.ADD, R1, 1)
        asm.jump_immediate(Jump.LT, R1, BURST, "again")
    return _finish(asm, hook, state, "fb_sender", idle=_DROP[hook])


def sink(hook: Hook, state: Map) -> Program:
    """Returns a program that counts and times the trial's packets, and passes all others."""
    asm = _start()
    _find_head(asm, hook, "other", may_pull=True)
    asm.load(4, R1, R8, t.TOKEN_AT)
    asm.load(8, R2, R7, _TOKEN)
    asm.jump(Jump.NE, R1, R2, "other")
    _add(asm, _RECEIVED, 1)
    asm.load(4, R9, R8, t.STAMP_AT)
    asm.jump_immediate(Jump.EQ, R9, 0, "idle")
    asm.call(Helper.KTIME_GET_NS)
    asm.alu(Alu.SUB, R0, R9)
    asm.alu_immediate(Alu.LSH, R0, 32)
    asm.alu_immediate(Alu.RSH, R0, 32)
    # Each doubling of the delay has 32 buckets.
    asm.constant(R1, 0)
    for shift in (16, 8, 4, 2, 1):
        asm.jump_immediate(Jump.LT, R0, 1 << _FINE_BITS + shift, shift)
        asm.alu_immediate(Alu.RSH, R0, shift)
        asm.alu_immediate(Alu.ADD, R1, shift << _FINE_BITS)
        asm.label(shift)
    asm.alu(Alu.ADD, R0, R1)
    asm.alu_immediate(Alu.AND, R0, BUCKETS - 1)
    asm.alu_immediate(Alu.LSH, R0, 3)
    asm.alu(Alu.ADD, R7, R0)
    _add(asm, _HISTOGRAM, 1)
    return _finish(asm, hook, state, "fb_sink", idle=_DROP[hook], other=_PASS[hook])


def _start() -> Assembler:
    """Begins a program, with the context in R6. R7 is for the state."""
    asm = Assembler()
    asm.alu(Alu.MOV, R6, R1)
    asm.store_immediate(4, FP, -4, 0)
    asm.map(R1, "state")
    asm.alu(Alu.MOV, R2, FP)
    asm.alu_immediate(Alu.ADD, R2, -4)
    asm.call(Helper.MAP_LOOKUP_ELEM)
    asm.jump_immediate(Jump.EQ, R0, 0, "idle")
    asm.alu(Alu.MOV, R7, R0)
    return asm


def _finish(asm: Assembler, hook: Hook, state: Map, name: str, **verdicts: int) -> Program:
    for label, verdict in verdicts.items():
        asm.label(label)
        asm.constant(R0, verdict)
        asm.exit()
    return Program.load(name, asm.assemble().link({"state": state.descriptor}), kind=hook)


def _add(asm: Assembler, offset: int, amount: int) -> None:
    asm.load(8, R1, R7, offset)
    asm.alu_immediate(Alu.ADD, R1, amount)
    asm.store(8, R7, offset, R1)


def _find_head(asm: Assembler, hook: Hook, short: str, may_pull: bool = False) -> None:
    """Emits code that points R8 at the frame's headers, or jumps to `short`."""
    for attempt in range(1 + (may_pull and hook is Hook.TC)):
        if attempt:
            # A driver may leave the payload outside the packet's linear part.
            asm.alu(Alu.MOV, R1, R6)
            asm.constant(R2, t.HEAD_SIZE)
            asm.call(_PULL_DATA)
        asm.load(4, R8, R6, _POINTERS[hook][0])
        asm.load(4, R2, R6, _POINTERS[hook][1])
        asm.alu(Alu.MOV, R1, R8)
        asm.alu_immediate(Alu.ADD, R1, t.HEAD_SIZE)
        asm.jump(Jump.LE, R1, R2, "whole")
    asm.goto(short)
    asm.label("whole")


def _wait_turn(asm: Assembler, gap: int) -> None:
    """Emits the pacing, which leaves the time in R9.

    A delayed generator catches up only a little.
    """
    asm.call(Helper.KTIME_GET_NS)
    asm.alu(Alu.MOV, R9, R0)
    asm.load(8, R1, R7, _FIRST)
    asm.jump_immediate(Jump.NE, R1, 0, "started")
    asm.store(8, R7, _FIRST, R0)
    asm.alu(Alu.MOV, R1, R0)
    asm.label("started")
    asm.alu(Alu.SUB, R0, R1)
    asm.alu_immediate(Alu.LSH, R0, _TIME_BITS)
    asm.load(8, R1, R7, _DUE)
    asm.jump(Jump.LT, R0, R1, "idle")
    asm.constant(R2, _MAX_BEHIND * gap)
    asm.alu(Alu.ADD, R2, R1)
    asm.jump(Jump.LE, R0, R2, "in time")
    asm.alu(Alu.MOV, R1, R0)
    asm.label("in time")
    asm.constant(R2, gap)
    asm.alu(Alu.ADD, R1, R2)
    asm.store(8, R7, _DUE, R1)
    asm.store(8, R7, _LAST, R9)


def _write_head(asm: Assembler, traffic: Traffic, token: int) -> None:
    """Emits code that writes all headers, as a local device may have changed a recycled frame."""
    template = traffic.template(token)
    for at, (word,) in enumerate(struct.iter_unpack("<q", template[: t.STAMP_AT])):
        asm.constant(R1, word)
        asm.store(8, R8, 8 * at, R1)
    asm.store(4, R8, t.STAMP_AT, R9)
    asm.alu_immediate(Alu.XOR, R9, -1)
    asm.store(4, R8, t.STAMP_AT + 4, R9)
    asm.load(8, R0, R7, _FLOW)
    asm.alu(Alu.MOV, R1, R0)
    asm.alu_immediate(Alu.ADD, R1, 1)
    asm.jump_immediate(Jump.LT, R1, traffic.flows, "next flow")
    asm.constant(R1, 0)
    asm.label("next flow")
    asm.store(8, R7, _FLOW, R1)
    # R5 sums what is written, and R4 ends as the number of rounds through the sources.
    asm.constant(R5, 0)
    for at, prefix in ((t.DESTINATION_AT, traffic.destinations), (t.SOURCE_AT, traffic.sources)):
        first, count = t.hosts(prefix)
        asm.alu(Alu.MOV, R4, R0)
        asm.alu_immediate(Alu.DIV, R4, count)
        asm.alu(Alu.MOV, R2, R4)
        asm.alu_immediate(Alu.MUL, R2, count)
        asm.constant(R1, first)
        asm.alu(Alu.ADD, R1, R0)
        asm.alu(Alu.SUB, R1, R2)
        _write_number(asm, 4, at, R1)
    _write_checksum(asm, t.IP_CHECKSUM_AT, template)
    asm.alu_immediate(Alu.ADD, R4, t.FIRST_PORT)
    _write_number(asm, 2, t.PORT_AT, R4)
    _write_checksum(asm, t.UDP_CHECKSUM_AT, template)


def _write_number(asm: Assembler, size: int, at: int, register: int) -> None:
    asm.alu(Alu.ADD, R5, register)
    asm.to_big_endian(register, size)
    asm.store(size, R8, at, register)


def _write_checksum(asm: Assembler, at: int, template: bytes) -> None:
    asm.alu(Alu.MOV, R3, R5)
    asm.alu_immediate(Alu.ADD, R3, int.from_bytes(template[at : at + 2]))
    for _ in range(3):
        asm.alu(Alu.MOV, R2, R3)
        asm.alu_immediate(Alu.RSH, R2, 16)
        asm.alu_immediate(Alu.AND, R3, 0xFFFF)
        asm.alu(Alu.ADD, R3, R2)
    if at == t.UDP_CHECKSUM_AT:
        asm.jump_immediate(Jump.EQ, R3, 0xFFFF, (at, "inverted"))
    asm.alu_immediate(Alu.XOR, R3, 0xFFFF)
    asm.label((at, "inverted"))
    asm.to_big_endian(R3, 2)
    asm.store(2, R8, at, R3)
