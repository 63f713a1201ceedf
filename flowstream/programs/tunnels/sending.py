"""Puts a packet into a tunnel: seals it, writes the outer headers, and sends it to the peer."""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ebpf import resize
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Write
from flowsig.compiler.ir.types import BE16, BE32, U8, U32, U64, Array, Layout
from flowsig.compiler.ir.values import (
    CONTEXT,
    HAS_OUTER_TAG,
    KNOWN_ETHERTYPE,
    MARK,
    OUTER_TAG,
    OUTER_TAG_TYPE,
    PACKET_LENGTH,
    SEGMENT_SIZE,
    Condition,
    Place,
    Value,
)
from flowsig.pattern.names import TCP, UDP
from flowsig.pm.spreading import ODD_MIXER
from flowstream.programs import layout, next_hop
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Encapsulation
from flowstream.programs.tunnels import device, frames

_WIREGUARD_OVERHEAD = {4: 60, 6: 80}
_WIREGUARD_PADDING = 16
_FIRST_SOURCE_PORT, _SOURCE_PORT_BITS = 49152, 14
_ID_BITS = 24
_MAX_IP_LENGTH = 2**16 - 1
_MIN_UNPACKED_SIZE, _MIN_FRAME_SIZE = h.ETHERNET_SIZE + h.IP4.size, 60
"""The kernel unpacks no shorter frame than the first, so that is padded as on Ethernet."""

_ETHERNET = Layout(addresses=frames.ADDRESSES, type=BE16)
_OUTER = {family: Layout(ip=ip, vxlan=frames.VXLAN) for family, ip in frames.IP.items()}
_INSERTED = Layout(outer=_OUTER[4], head=frames.HEAD, tag=frames.TAG, type=BE16)
"""The most that tc inserts after the outer Ethernet header. What follows `head` may move up."""


def find_mtu(b: StageBuilder, mtu: Place, interface: Place, nic: Place) -> None:
    """Works out how large an IP packet may be to leave by the interface in one piece."""
    b.set(mtu, nic.mtu)
    with b.when(interface.encapsulation != Encapsulation.NONE):
        with b.when(interface.route_mtu != 0):
            b.limit(mtu, interface.route_mtu)
        with b.when(interface.encapsulation == Encapsulation.CARRIER):
            for family, overhead in _WIREGUARD_OVERHEAD.items():
                with b.when(interface.family == family):
                    b.set(mtu, (mtu - overhead) & -_WIREGUARD_PADDING)
        b.set(mtu, mtu - interface.overhead)


def in_tc(b: StageBuilder, interface: Place, nic: Place, failed: Label) -> None:
    """Ends the program with the packet on its way. It takes the kernel's device where it must."""
    tos = _inner_tos(b)
    with b.block() as by_device:
        b.goto(by_device, interface.encapsulation == Encapsulation.DEVICE)
        with b.when(interface.encapsulation == Encapsulation.PROGRAM):
            # Over IPv6 UDP needs a checksum, and a program cannot ask GSO for one in each segment.
            b.goto(by_device, (interface.outer_family != 4) | ~_is_ip())
            _check_fit(b, interface, nic, by_device)
        with b.block() as refused:
            _insert_headers(b, interface, tos, refused, failed)
            _send_outer(b, interface, nic, failed)
        b.goto(by_device, interface.encapsulation == Encapsulation.PROGRAM)
        # The kernel keeps track of one tunnel's headers in a joined packet, and this has them.
        segmenter = b.lookup(layout.DEVICES, layout.SEGMENTER, failed)
        b.goto(failed, segmenter == 0)
        b.set(MARK, interface.rank << _ID_BITS | b.state.tunnel_id)
        b.finish(b.call(Helper.REDIRECT, segmenter, 0))
    device.send(b, interface, tos, failed)


def in_xdp(b: StageBuilder, interface: Place, macs: Place, failed: Label) -> None:
    """Puts all outer headers ahead of a frame that is known to fit."""
    tos, head = _inner_tos(b), b.state.scratch.view(frames.HEAD)
    size = _make_head(b, head, interface, failed)
    for family, kind in _OUTER.items():
        with b.when(interface.outer_family == family):
            inner_at, outer = frames.INNER_AT[family], b.variable(kind)
            grown = b.variable(U64, size + (inner_at - frames.ADDRESSES.size))
            b.goto(failed, b.call(Helper.XDP_ADJUST_HEAD, CONTEXT, grown * -1) != 0)
            b.write(head.addresses, inner_at, failed)
            with b.when(size > frames.ADDRESSES.size):
                b.write(head.tags, inner_at + frames.ADDRESSES.size, failed)
            _fill_outer(b, outer, family, interface, tos)
            _write_ethernet(b, macs, family, failed)
            b.write(outer.ip, h.ETHERNET_SIZE, failed)
            b.write(outer.vxlan, inner_at - frames.VXLAN.size, failed)
            if family == 6:
                _write_udp_checksum(b, outer, failed)


def from_segmenter() -> Builder:
    """Writes the program that gets the segments of what `in_tc` could not send in one piece."""
    b = StageBuilder()
    state, rank = b.state, b.variable(U64, MARK >> _ID_BITS)
    b.set(state.tunnel_id, MARK & (1 << _ID_BITS) - 1)
    tunnel = b.lookup(layout.TUNNELS, state.tunnel_id, b.dropped)
    b.fill(state, dispatch=tunnel.dispatch, secret=tunnel.secret)
    b.set(MARK, 0)
    b.clear(b.packet.flow)
    with b.failing_as("unsent") as failed:
        key = b.record(layout.INTERFACE_KEY, share=state.dispatch.share)
        b.set(key.interface, (rank << layout.RANK_SHIFT) + state.dispatch.interface)
        interface = b.lookup(layout.INTERFACES, key, failed)
        b.goto(failed, interface.encapsulation != Encapsulation.CARRIER)
        _insert_headers(b, interface, _inner_tos(b), failed, failed)
        _send_to_carrier(b, interface, failed)
    return b.end()


def _is_ip() -> Condition:
    return KNOWN_ETHERTYPE.among(*map(resize.on_the_wire, frames.ETHERTYPES.values()))


def _inner_tos(b: StageBuilder) -> Place:
    """Reads DSCP and ECN from the frame, as the flow may be that of a quote or a first fragment."""
    tos = b.variable(U64, 0)
    with b.block() as done:
        start = b.read(BE32, h.ETHERTYPE_AT, done)
        with b.when(start >> 16 == h.ETHERTYPE_IP4):
            b.set(tos, start & 0xFF)
        with b.when(start >> 16 == h.ETHERTYPE_IP6):
            b.set(tos, start >> 4 & 0xFF)
    return tos


def _check_fit(b: StageBuilder, interface: Place, nic: Place, too_big: Label) -> None:
    with b.block():
        mtu, size = b.variable(), b.variable(U64, PACKET_LENGTH)
        find_mtu(b, mtu, interface, nic)
        with b.when(SEGMENT_SIZE != 0):
            b.goto(too_big, size + _INSERTED.size > _MAX_IP_LENGTH)
            b.limit(size, b.packet.payload_at + SEGMENT_SIZE)
        b.goto(too_big, HAS_OUTER_TAG * h.VLAN_TAG_SIZE + size > mtu + h.ETHERNET_SIZE)


def _make_head(b: StageBuilder, head: Place, interface: Place, failed: Label) -> Place:
    """Makes the inner frame's addresses and seal, and returns their size."""
    secret, size = b.state.secret, b.variable(U64, frames.ADDRESSES.size)
    with b.block() as made:
        with b.when((secret != 0) & (interface.keeps_addresses == 0)):
            frames.seal_addresses(b, head.addresses, secret)
            b.goto(made)
        b.set(head.addresses, b.read(frames.ADDRESSES, 0, failed))
        with b.when(secret != 0):
            frames.seal_tags(b, head.tags, secret)
            b.set(size, frames.HEAD.size)
    return size


def _insert_headers(
    b: StageBuilder, interface: Place, tos: Place, refused: Label, failed: Label
) -> None:
    """Inserts all but the outer Ethernet header. At `refused`, the packet is as it was."""
    inserted = b.state.scratch.view(_INSERTED)
    with b.block():
        ethertype = b.read(BE16, h.ETHERTYPE_AT, failed)
        size = _make_head(b, inserted.head, interface, failed)
        for at in (frames.ADDRESSES.size, frames.HEAD.size):
            with b.when(size == at):
                rest = _INSERTED.offset("head") + at
                b.set(inserted.view(BE16, rest), ethertype)
                with b.when(HAS_OUTER_TAG != 0):
                    tag = inserted.view(frames.TAG, rest)
                    b.set(tag.view(U32), OUTER_TAG_TYPE)
                    b.set(tag.control, OUTER_TAG)
                    b.set(inserted.view(BE16, rest + h.VLAN_TAG_SIZE), ethertype)
        b.set(size, HAS_OUTER_TAG * h.VLAN_TAG_SIZE + size + (_OUTER[4].size + BE16.size))
        _make_room(b, interface, size, refused, failed)
        with b.when(HAS_OUTER_TAG != 0):
            b.goto(failed, b.call(Helper.SKB_VLAN_POP, CONTEXT) != 0)
        _fill_outer(b, inserted.outer, 4, interface, tos)
        b.emit(Write(inserted, h.ETHERNET_SIZE, size, failed))


def _make_room(
    b: StageBuilder, interface: Place, size: Place, refused: Label, failed: Label
) -> None:
    def grow(flags: int) -> Condition:
        return b.call(Helper.SKB_ADJUST_ROOM, CONTEXT, size, frames.AFTER_ETHERNET, flags) == 0

    with b.block() as grown:
        b.goto(grown, grow(frames.AS_VXLAN))
        b.goto(refused, (interface.encapsulation != Encapsulation.CARRIER) | (SEGMENT_SIZE != 0))
        # A carrier has no other way. It sums in software, and needs no word of the inner headers.
        with b.when(PACKET_LENGTH < _MIN_UNPACKED_SIZE):
            b.set_length(_MIN_FRAME_SIZE, failed)
        b.write(b.variable(BE16, h.ETHERTYPE_IP4), h.ETHERTYPE_AT, failed, balanced=True)
        resize.retype(b)
        b.goto(failed, ~grow(0))


def _fill_outer(b: StageBuilder, outer: Place, family: int, interface: Place, tos: Place) -> None:
    """Fills the headers in, for a packet that has its final length."""
    ip, ends, udp = outer.ip, interface.tunnel, outer.vxlan.udp
    length = PACKET_LENGTH - (h.ETHERNET_SIZE + ip.type_.size)
    b.fill(udp, source=_source_port(b), destination=interface.port, length=length, checksum=0)
    b.fill(outer.vxlan, flags=frames.HAS_ID, id=b.state.tunnel_id << frames.ID_SHIFT)
    if family == 6:
        b.fill(ip, version_class_label=tos << 20 | 6 << 28, payload_length=length)
        b.fill(ip, next_header=UDP, hop_limit=ends.ttl)
        b.fill(ip, source=ends.local, destination=ends.remote)
        return
    b.fill(ip, version_and_words=0x45, tos=tos, length=length + h.IP4.size, fragment=0)
    b.fill(ip, ttl=ends.ttl, protocol=UDP, source=ends.local[0], destination=ends.remote[0])
    _number(b, ip)
    frames.mend_ip4_checksum(b, ip)


def _number(b: StageBuilder, ip: Place) -> None:
    """Gives the packet an identifier, since routers may cut it. Each CPU counts from a random one.

    Consecutive ones let the peer's GRO join the packets. GSO numbers the segments on from this.
    """
    counter = b.state.outer_id
    with b.when(counter == 0):
        b.set(counter, b.call(Helper.GET_PRANDOM_U32))
    b.set(ip.id, counter)
    b.set(counter, counter + 1)
    with b.when(SEGMENT_SIZE != 0):
        b.set(counter, (PACKET_LENGTH - b.packet.payload_at) // SEGMENT_SIZE + counter)


def _source_port(b: StageBuilder) -> Place:
    """Hashes the flow, so that the underlay and the peer's NIC spread flows over paths and CPUs."""
    flow, port = b.packet.flow, b.variable(U64, 0)
    with b.when(flow.protocol.among(TCP, UDP)):
        b.set(port, flow.transport.view(U32))
    mixed: Value = port + flow.source.high + flow.destination.high * 3
    for word in (flow.source.low, flow.destination.low):
        mixed = mixed * ODD_MIXER + word
    b.set(port, (mixed * ODD_MIXER >> 64 - _SOURCE_PORT_BITS) + _FIRST_SOURCE_PORT)
    return port


def _write_ethernet(b: StageBuilder, macs: Place, family: int, failed: Label) -> None:
    with b.block():
        header = b.variable(_ETHERNET)
        b.fill(header, addresses=macs, type=frames.ETHERTYPES[family])
        b.write(header.view(Array(U8, h.ETHERNET_SIZE)), 0, failed, balanced=True)


def _write_udp_checksum(b: StageBuilder, outer: Place, failed: Label) -> None:
    """The pseudo-header's addresses lie right before the UDP header, so one sum covers both."""
    with b.block():
        start = h.ETHERNET_SIZE + h.IP6.offset("source")
        total = b.sum(start, PACKET_LENGTH - start, failed)
        b.set(total, total + outer.ip.payload_length + UDP)
        checksum = b.variable(BE16)
        b.fold_sum(checksum, total)
        with b.when(checksum == 0):
            b.set(checksum, 0xFFFF)
        at = h.ETHERNET_SIZE + h.IP6.size + frames.UDP.offset("checksum")
        b.write(checksum, at, failed)


def _send_to_carrier(b: StageBuilder, interface: Place, failed: Label) -> None:
    """No route has a say in this, so the packet is encrypted or else lost."""
    carrier = b.lookup(layout.NICS, interface.carrier, failed)
    b.goto(failed, carrier.ifindex == 0)
    b.finish(b.call(Helper.REDIRECT, carrier.ifindex, 0))


def _send_outer(b: StageBuilder, interface: Place, nic: Place, failed: Label) -> None:
    with b.when(interface.encapsulation == Encapsulation.CARRIER):
        _send_to_carrier(b, interface, failed)
    with b.block() as unknown:
        _write_ethernet(b, next_hop.of_peer(b, interface, nic, unknown), 4, failed)
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    # The kernel would refuse a frame that still has a multicast destination.
    _write_ethernet(b, b.record(layout.MACS), 4, failed)
    b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, 0, 0, 0))
