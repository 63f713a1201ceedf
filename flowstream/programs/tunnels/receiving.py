"""Takes a packet out of a tunnel: checks its ends and its seal, and removes the outer headers.

What is not plainly a packet of a known tunnel goes on as any other. If it is for this host, the
kernel's device gets it, and `device.receive` has the last word.
"""

import functools
from typing import NamedTuple

from flowsig.bpf.asm import Helper
from flowsig.bpf.programs import Program
from flowsig.compiler import headers as h
from flowsig.compiler.ebpf import resize, tc
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE32, U16, U64, Array, Layout
from flowsig.compiler.ir.values import (
    ARRIVAL_IFINDEX,
    CONTEXT,
    KNOWN_ETHERTYPE,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    Operand,
    Place,
)
from flowsig.pattern.names import UDP
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import DispatchFlag, Encapsulation, Stage
from flowstream.programs.tunnels import frames
from flowstream.programs.tunnels.device import failing_as_unknown, find_tunnel

_ECN = _CONGESTED = 3
_FROM_UDP, _TO_IP4, _TO_IP6 = 1024, 128, 256
"""The flags of bpf_skb_adjust_room that say what it removes, and what is left."""

_ARRIVAL = Layout(inner_at=U64, size=U64, head=frames.HEAD, type=BE16)
"""Where the inner frame starts, how many bytes are to go, and the frame's start as it came."""


class Unpacked(NamedTuple):
    """What XDP needs to put a packet's outer headers back."""

    size: Place
    """How many bytes were removed, or 0 if the packet came by no tunnel."""
    addresses: Place
    """What stood where the inner Ethernet addresses are now."""


@functools.cache
def works_in_tc() -> bool:
    """Whether a tc program can make the kernel forget a packet's tunnel.

    Older kernels go on taking it for a tunnel's packet, and would segment it wrongly.
    """
    b, size = Builder(), frames.INNER_AT[4]
    for change, flags in ((size, frames.AS_VXLAN), (-size, _FROM_UDP), (size, frames.AS_VXLAN)):
        result = b.call(Helper.SKB_ADJUST_ROOM, CONTEXT, change, frames.AFTER_ETHERNET, flags)
        with b.when(result != 0):
            b.finish(0)
    b.finish(1)
    frame = bytes(h.ETHERTYPE_AT) + h.ETHERTYPE_IP4.to_bytes(2) + bytes(100)
    with Program.load("fs_probe", tc.generate(b.statements).instructions) as program:
        return program.run(frame)[0] == 1


def from_nic(b: StageBuilder, port: Place, not_taken: Label) -> None:
    """Writes the part of a NIC's dispatcher that takes tunnels' packets in tc."""
    arrival = b.state.scratch.view(_ARRIVAL)
    tunnel = _find(b, arrival, port, not_taken)
    b.goto(not_taken, tunnel.encapsulation != Encapsulation.PROGRAM)
    _check_seal(b, arrival, tunnel)
    _remove_headers(b, arrival, tunnel, not_taken)


def from_carrier() -> Builder:
    """Writes the dispatcher of a WireGuard device. It leaves nothing to the host."""
    b = StageBuilder()
    arrival = b.state.scratch.view(_ARRIVAL)
    b.set(b.state.tunnel_id, 1)
    with failing_as_unknown(b, b.state.tunnel_id) as unknown:
        b.goto(unknown, ~KNOWN_ETHERTYPE.among(resize.on_the_wire(h.ETHERTYPE_IP4)))
        b.goto(unknown, b.call(Helper.SKB_CHANGE_HEAD, CONTEXT, h.ETHERNET_SIZE, 0) != 0)
        b.write(b.variable(BE16, h.ETHERTYPE_IP4), h.ETHERTYPE_AT, unknown, balanced=True)
        tunnel = _find(b, arrival, None, unknown)
        with b.failing_as("wrong-peer") as wrong:
            b.goto(wrong, tunnel.encapsulation != Encapsulation.CARRIER)
            b.goto(wrong, b.lookup(layout.NICS, tunnel.carrier, wrong).ifindex != ARRIVAL_IFINDEX)
        _check_seal(b, arrival, tunnel)
        with b.failing_as("unreadable") as failed:
            _remove_headers(b, arrival, tunnel, failed)
    return b.end()


def in_xdp(b: StageBuilder, port: Place, unpacked: Unpacked, other: Label, to_tc: Label) -> None:
    """Unpacks a packet whose share runs in XDP. It goes to `other` if it is of no tunnel."""
    arrival = b.state.scratch.view(_ARRIVAL)
    tunnel = _find(b, arrival, port, other)
    b.goto(to_tc, tunnel.encapsulation != Encapsulation.PROGRAM)
    _check_seal(b, arrival, tunnel)
    b.goto(to_tc, tunnel.dispatch.flags & DispatchFlag.RUNS_IN_XDP == 0)
    b.goto(to_tc, b.call(Helper.XDP_ADJUST_HEAD, CONTEXT, arrival.size) != 0)
    b.set(unpacked.size, arrival.size)
    b.set(unpacked.addresses, b.read(frames.ADDRESSES, 0, b.dropped))
    b.write(arrival.head.addresses, 0, b.dropped)
    b.set(b.state.dispatch, tunnel.dispatch)


def repack(b: StageBuilder, unpacked: Unpacked) -> None:
    """Undoes `in_xdp`, so that tc can start afresh. The headers still lie ahead of the frame."""
    with b.when(unpacked.size != 0):
        b.write(unpacked.addresses, 0, b.dropped)
        b.goto(b.dropped, b.call(Helper.XDP_ADJUST_HEAD, CONTEXT, unpacked.size * -1) != 0)


def pass_congestion_on(b: StageBuilder) -> None:
    """Copies a router's mark from the outer header to the parsed packet (RFC 6040, 4.2)."""
    packet = b.packet
    is_marked = (b.state.is_congested != 0) & (packet.flow.family != 0)
    with b.when(is_marked) as done, b.failing_as("congested") as unmarkable:
        with b.when(packet.flow.family == 4):
            ip = b.read(h.IP4, packet.network_at, done)
            b.goto(unmarkable, ip.tos & _ECN == 0)
            total = b.variable(U64, (ip.checksum ^ 0xFFFF) + (ip.tos & _ECN ^ _CONGESTED))
            b.fold_sum(ip.checksum, total)
            b.set(ip.tos, ip.tos | _CONGESTED)
            b.write(ip, packet.network_at, done, balanced=True)
            b.goto(done)
        word = b.read(BE32, packet.network_at, done)
        b.goto(unmarkable, word >> 20 & _ECN == 0)
        b.set(word, word | _CONGESTED << 20)
        b.write(word, packet.network_at, done)


def _find(b: StageBuilder, arrival: Place, port: Operand | None, other: Label) -> Place:
    """Looks up the tunnel whose id and ends the outer headers have. A carrier's are IPv4."""
    state = b.state
    family, ends = b.variable(), b.record(Array(layout.TUNNEL_ADDRESS, 2))
    with b.block() as read:
        ethertype = b.read(BE16, h.ETHERTYPE_AT, other)
        for each in (4,) if port is None else frames.IP:
            with b.when(ethertype == frames.ETHERTYPES[each]):
                _read_ip(b, each, ends, other)
                vxlan = b.read(frames.VXLAN, frames.INNER_AT[each] - frames.VXLAN.size, other)
                if port is not None:
                    b.goto(other, vxlan.udp.destination != port)
                b.goto(other, vxlan.flags != frames.HAS_ID)
                b.set(state.tunnel_id, vxlan.id >> frames.ID_SHIFT)
                b.set(arrival.inner_at, frames.INNER_AT[each])
                b.set(family, each)
                b.goto(read)
        b.goto(other)
    tunnel = find_tunnel(b, state.tunnel_id, ends[0], ends[1], other, other)
    b.goto(other, tunnel.outer_family != family)
    return tunnel


def _read_ip(b: StageBuilder, family: int, ends: Place, other: Label) -> None:
    """Reads a whole UDP packet's addresses, as a TUNNEL_KEY has them, and its ECN field."""
    with b.block():
        ip = b.read(frames.IP[family], h.ETHERNET_SIZE, other)
        if family == 4:
            b.goto(other, (ip.protocol != UDP) | (ip.version_and_words != 0x45))
            b.goto(other, ip.fragment & (h.MORE_FRAGMENTS | h.FRAGMENT_OFFSET) != 0)
            b.set(ends[0][0], ip.source)
            b.set(ends[1][0], ip.destination)
            length, ecn = ip.length + 0, ip.tos & _ECN
        else:
            b.goto(other, ip.next_header != UDP)
            b.set(ends, ip.view(ends.type_, h.IP6.offset("source")))
            length, ecn = ip.payload_length + h.IP6.size, ip.version_class_label >> 20 & _ECN
        b.goto(other, (length + h.ETHERNET_SIZE != PACKET_LENGTH) & (SEGMENT_SIZE == 0))
        b.set(b.state.is_congested, ecn // _CONGESTED)


def _check_seal(b: StageBuilder, arrival: Place, tunnel: Place) -> None:
    """Drops a forgery. For any other packet, `arrival` gets the Ethernet header that PMs see."""
    head, secret = arrival.head, tunnel.secret
    b.set(arrival.size, arrival.inner_at)
    with b.failing_as("wrong-secret") as forged:
        with b.block() as checked:
            b.set(head.addresses, b.read(frames.ADDRESSES, arrival.inner_at, forged))
            b.goto(checked, secret == 0)
            with b.when(frames.addresses_hold(head.addresses, secret)):
                frames.seal_addresses(b, head.addresses, 0)
                b.goto(checked)
            tags = b.read(frames.TAGS, arrival.inner_at + frames.ADDRESSES.size, forged)
            b.goto(forged, ~frames.tags_hold(tags, secret))
            b.set(arrival.size, arrival.size + frames.TAGS.size)
        b.set(arrival.type, b.read(BE16, arrival.size + h.ETHERTYPE_AT, forged))


def _remove_headers(b: StageBuilder, arrival: Place, tunnel: Place, refused: Label) -> None:
    """Ends the program, with the inner frame on its way to its chain."""
    flags = b.variable(U64, frames.KEEP_SEGMENT_SIZE | _FROM_UDP * works_in_tc())
    if works_in_tc():
        for family, flag in ((4, _TO_IP4), (6, _TO_IP6)):
            with b.when(arrival.type == frames.ETHERTYPES[family]):
                b.set(flags, flags | flag)
    change = (arrival.size * -1, frames.AFTER_ETHERNET, flags)
    b.goto(refused, b.call(Helper.SKB_ADJUST_ROOM, CONTEXT, *change) != 0)
    b.set(b.state.dispatch, tunnel.dispatch)
    b.tail_call(Stage.FROM_TUNNEL)
    b.goto(b.dropped)


def note_unpacked_by_device(b: StageBuilder) -> None:
    """Tells `restore_head` that it has nothing to do."""
    b.set(b.state.scratch.view(_ARRIVAL).size, 0)


def restore_head(b: StageBuilder) -> None:
    """Puts the inner Ethernet header where the outer one is left.

    The dispatcher leaves this to the next program: the kernel copies each shared packet for a
    program that may write, and so would copy the host's own.
    """
    arrival = b.state.scratch.view(_ARRIVAL)
    with b.when(arrival.size != 0):
        b.write(arrival.head.addresses, 0, b.dropped, balanced=True)
        b.write(arrival.type, h.ETHERTYPE_AT, b.dropped, balanced=True)
        with b.rarely(arrival.type.view(U16) != KNOWN_ETHERTYPE):
            resize.retype(b)
