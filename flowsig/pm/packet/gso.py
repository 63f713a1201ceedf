"""The sizes of the segments that a joined (GSO) packet stands for. Any other packet is one."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import PACKET_LENGTH, SEGMENT_SIZE, Operand, Place, Value

IS_JOINED = SEGMENT_SIZE != 0


def payload(packet: Place) -> Value:
    """Returns the payload bytes of all segments. Adding or removing headers does not change it."""
    return packet.network_at + packet.length - packet.payload_at


def count(b: Builder, packet: Place) -> Operand:
    """Returns how many segments the packet stands for."""
    if b.explains:
        return 1
    found = b.variable(U64, 1)
    with b.when(IS_JOINED & (payload(packet) - 1 < PACKET_LENGTH)):
        b.set(found, (payload(packet) - 1) // SEGMENT_SIZE + 1)
    return found


def total(b: Builder, packet: Place, length: Value) -> Value:
    """Returns the bytes of all segments, each with the headers that `length` includes."""
    if b.explains:
        return length
    found = b.variable(U64, length)
    with b.when(IS_JOINED & (payload(packet) - 1 < found)):
        b.set(found, (payload(packet) - 1) // SEGMENT_SIZE * (found - payload(packet)) + found)
    return found


def longest(b: Builder, packet: Place, length: Value) -> Value:
    """Returns what `length` is for the packet's longest segment."""
    return _with_payload(b, packet, length, SEGMENT_SIZE)


def shortest(b: Builder, packet: Place, length: Value) -> Value:
    """Returns what `length` is for the packet's last and shortest segment."""
    return _with_payload(b, packet, length, (payload(packet) - 1) % SEGMENT_SIZE + 1)


def _with_payload(b: Builder, packet: Place, length: Value, size: Value) -> Value:
    if b.explains:
        return length
    found = b.variable(U64, length)
    with b.when(IS_JOINED & (payload(packet) > SEGMENT_SIZE) & (payload(packet) <= found)):
        b.set(found, size + found - payload(packet))
    return found
