"""Fragments an IPv4 packet that is too big for its way out, where the kernel will not.

A program can send copies of its packet, but not by the neighbour table. So each fragment is a
copy that goes to the ingress of the tunnel device, with its interface in place of its Ethernet
addresses, and `send_piece` sends it on from there.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import AdjustChecksum, Label, Read, Write
from flowsig.compiler.ir.types import BE16, U8, U16, U32, U64, Array, Layout
from flowsig.compiler.ir.values import CONTEXT, MARK, Place
from flowsig.pattern.names import TCP, UDP
from flowstream.programs import layout
from flowstream.programs.builder import DROPPED, TO_INGRESS, StageBuilder
from flowstream.programs.enums import Exit
from flowstream.programs.fragments import tracking
from flowstream.programs.send import count_passage, find_interface, send

MAX_PIECES = 64

_IP_AT = h.ETHERNET_SIZE
NOTE = Layout(unicast=U32, share=U32, interface=U32)
_WORK = Layout(
    header_size=U64,
    left=U64,
    size=U64,
    at=U64,
    total=U64,
    header=Array(U8, 60),
    headers=Array(U8, 96),
    block=Array(U64, 64),
)
_CHECKSUM_OFFSETS = {TCP: h.TCP_HEADER.offset("checksum"), UDP: 6}
_MAX_CUT_AT_ONCE = 4088


def program() -> Builder:
    b = StageBuilder()
    work = b.state.scratch.view(_WORK)
    with b.failing_as("too-big") as failed:
        _finish_checksum(b, work, failed)
        with b.when(b.packet.flow.is_fragment == 0):
            # An earlier platform may have given several senders one address, but not one port.
            b.set(b.packet.fragment_id, b.read(h.IP4, _IP_AT, failed).id)
            tracking.renumber(b, b.packet.flow.transport.view(U64), failed)
        _send_copies(b, work, failed)
        count_passage(b, find_interface(b, b.state.exit, failed)[0])
        b.finish(DROPPED)
    return b.end()


def send_piece(b: StageBuilder, failed: Label) -> None:
    note, ip = b.read(NOTE, 0, failed), b.read(h.IP4, _IP_AT, failed)
    b.fill(b.state.dispatch, share=note.share, service=0, exit=Exit.NONE)
    # A tunnel hashes the flow, and all pieces are to take one path.
    flow = b.packet.flow
    b.fill(flow, family=4, protocol=0)
    b.fill(flow.source, high=0, low=ip.source)
    b.fill(flow.destination, high=0, low=ip.destination)
    b.goto(failed, b.call(Helper.SKB_CHANGE_TAIL, CONTEXT, ip.length + _IP_AT, 0) != 0)
    with b.block() as unsent:
        send(b, *find_interface(b, note.interface, unsent), unsent)
    # A probe leaves this way too, by a shared row. Its session tells of the loss.
    b.goto(b.dropped, note.interface >> 31 != 0)
    b.goto(failed)


def _send_copies(b: StageBuilder, work: Place, failed: Label) -> None:
    ip, total = work.header.view(h.IP4), work.total
    b.clear(work.header)
    b.emit(Read(ip, _IP_AT, h.IP4.size, failed))
    b.set(work.header_size, (ip.version_and_words & 0x0F) * 4)
    b.emit(Read(work.header, _IP_AT, work.header_size, failed))
    # A new checksum must not hide damage.
    b.checksum(total, work.header)
    b.goto(failed, total != 0)
    b.set(ip.ttl, ip.ttl - 1)
    b.set(work.left, ip.length - work.header_size)
    b.set(work.at, ip.fragment)
    note = b.record(NOTE, unicast=2, share=b.state.dispatch.share, interface=b.state.exit)
    b.write(note, 0, failed)
    b.set(MARK, 0)
    device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, failed)
    with b.block() as sent:
        with b.loop(MAX_PIECES):
            b.set(work.size, work.left)
            b.set(ip.fragment, work.at)
            with b.when(work.size + work.header_size > b.state.mtu):
                b.set(work.size, (b.state.mtu - work.header_size) & ~7)
                b.limit(work.size, _MAX_CUT_AT_ONCE)
                b.set(ip.fragment, work.at | h.MORE_FRAGMENTS)
            b.fill(ip, length=work.size + work.header_size, checksum=0)
            b.checksum(ip.checksum.view(U16), work.header)
            b.emit(Write(work.header, _IP_AT, work.header_size, failed))
            b.goto(failed, b.call(Helper.CLONE_REDIRECT, CONTEXT, device.ifindex, TO_INGRESS) != 0)
            b.goto(sent, work.size == work.left)
            b.adjust_head(work.size * -1, failed)
            b.fill(work, left=work.left - work.size, at=work.size // 8 + work.at)
        b.goto(failed)


def _finish_checksum(b: StageBuilder, work: Place, failed: Label) -> None:
    """Finishes a checksum that a local sender left to the NIC, which cannot sum fragments."""
    packet = b.packet
    with b.when(packet.protocol.among(*_CHECKSUM_OFFSETS) & (packet.flow.is_fragment == 0)) as done:
        field_at = b.variable(U64, 0)
        for protocol, offset in _CHECKSUM_OFFSETS.items():
            with b.when(packet.protocol == protocol):
                b.set(field_at, packet.transport_at + offset)
        # The kernel adjusts only a finished checksum for a change in the payload.
        before = b.read(U16, field_at, failed)
        b.emit(AdjustChecksum(field_at, b.variable(BE16, 0), b.variable(BE16, 1), False))
        after = b.read(U16, field_at, failed)
        b.write(before, field_at, failed, balanced=True)
        b.goto(done, before != after)
        b.fill(work, total=0, at=packet.transport_at, left=packet.length + _IP_AT)
        with b.block() as summed, b.loop(2**16 // work.block.type_.size):
            b.goto(summed, work.at >= work.left)
            b.clear(work.block)
            b.emit(Read(work.block, work.at, work.left - work.at, failed))
            b.add_to_sum(work.total, work.block)
            b.set(work.at, work.at + work.block.type_.size)
        b.fold_sum(after, work.total)
        with b.when(after == 0):
            b.set(after, 0xFFFF)
        b.write(after, field_at, failed)
        # The kernel forgets that it was to finish it, once the header has been cut off.
        headers = work.headers.type_.size
        b.emit(Read(work.headers, _IP_AT, headers, failed))
        b.adjust_head(-headers, failed)
        b.adjust_head(headers, failed)
        b.write(work.headers, _IP_AT, failed)
