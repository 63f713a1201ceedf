"""The kernel's calls that change a frame's length, made to work on every frame."""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Statement
from flowsig.compiler.ir.types import BE16, U8, U64, Array
from flowsig.compiler.ir.values import (
    CONTEXT,
    KNOWN_ETHERTYPE,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    Operand,
    Place,
)

_AFTER_ETHERNET, _KEEP_SEGMENT_SIZE = 1, 1
_MAX_AT_ONCE = 4095


def on_the_wire(ethertype: int) -> int:
    """Returns an ethertype in the byte order in which KNOWN_ETHERTYPE holds it."""
    return int.from_bytes(ethertype.to_bytes(2), "little")


def retype(b: Builder) -> None:
    """Makes the kernel read the frame's ethertype again.

    No helper does just that, but taking a VLAN tag off has it as a side effect.
    """
    for _ in range(2):
        arguments = (CONTEXT, on_the_wire(h.ETHERTYPES_VLAN[0]), 0)
        b.emit(s.KernelCall(Helper.SKB_VLAN_PUSH, arguments, None))
    for _ in range(2):
        b.emit(s.KernelCall(Helper.SKB_VLAN_POP, (CONTEXT,), None))


def pass_as_ip(b: Builder, ethertype: Place, stand_in: Place, failed: Label) -> None:
    """Makes the kernel take any frame for IP. The two places are BE16 variables to work in."""
    is_ip = Label()
    b.goto(is_ip, KNOWN_ETHERTYPE.among(*map(on_the_wire, (h.ETHERTYPE_IP4, h.ETHERTYPE_IP6))))
    b.emit(s.Read(ethertype, h.ETHERTYPE_AT, 2, failed))
    b.set(stand_in, h.ETHERTYPE_IP4)
    b.write(stand_in, h.ETHERTYPE_AT, failed)
    retype(b)
    b.write(ethertype, h.ETHERTYPE_AT, failed)
    b.mark(is_ip)


def in_tc(statement: s.Resize | s.SetLength) -> list[Statement]:
    b = Builder()
    if isinstance(statement, s.Resize):
        _resize(b, statement)
    else:
        length = statement.length
        b.goto(statement.failed, (length < h.ETHERNET_SIZE) | (length > s.MAX_FRAME_BYTES))
        b.emit(s.KernelCall(Helper.SKB_CHANGE_TAIL, (CONTEXT, length, 0), length))
        b.goto(statement.failed, length != 0)
    return b.statements


def _resize(b: Builder, resize: s.Resize) -> None:
    """The kernel resizes only what it takes for IP, and only if an IP header's worth remains."""
    failed, result, length = resize.failed, resize.scratch[0], resize.scratch[1]
    ethertype, stand_in = (resize.scratch[at].view(BE16) for at in (2, 3))

    def call(helper: Helper, *arguments: Operand) -> None:
        b.emit(s.KernelCall(helper, (CONTEXT, *arguments), result))
        b.goto(failed, result != 0)

    b.set(length, PACKET_LENGTH)
    b.goto(failed, length < h.ETHERNET_SIZE - min(resize.change, 0))
    b.set(length, length + resize.change)
    b.goto(failed, (length > s.MAX_FRAME_BYTES) & (SEGMENT_SIZE == 0))
    is_short = length < h.ETHERNET_SIZE + h.IP6.size
    with b.when(is_short):
        call(Helper.SKB_CHANGE_TAIL, PACKET_LENGTH + h.IP6.size, 0)
    pass_as_ip(b, ethertype, stand_in, failed)
    left = resize.change
    while step := max(-_MAX_AT_ONCE, min(left, _MAX_AT_ONCE)):
        call(Helper.SKB_ADJUST_ROOM, step, _AFTER_ETHERNET, _KEEP_SEGMENT_SIZE)
        left -= step
    with b.when(is_short):
        call(Helper.SKB_CHANGE_TAIL, length, 0)


def in_xdp(statement: s.Resize | s.SetLength) -> list[Statement]:
    """A frame grows only into the room that its driver has left, which may be none at its end."""
    b, failed = Builder(), statement.failed
    if isinstance(statement, s.SetLength):
        length = statement.length
        b.goto(failed, (length < h.ETHERNET_SIZE) | (length > s.MAX_FRAME_BYTES))
        b.emit(s.KernelCall(Helper.XDP_ADJUST_TAIL, (CONTEXT, length - PACKET_LENGTH), length))
        b.goto(failed, length != 0)
        return b.statements
    head, result = statement.scratch.view(Array(U8, h.ETHERNET_SIZE)), statement.scratch[2]
    b.emit(s.Read(head, 0, h.ETHERNET_SIZE, failed))
    b.emit(s.KernelCall(Helper.XDP_ADJUST_HEAD, (CONTEXT, -statement.change), result))
    b.goto(failed, result != 0)
    b.write(head, 0, failed)
    for at in range(0, statement.change, U64.size):
        zeros = result.view(Array(U8, min(U64.size, statement.change - at)))
        b.write(zeros, h.ETHERNET_SIZE + at, failed)
    return b.statements
