"""Runs after the chain: counts, checks the source, routes (TTL, MTU, MSS), and sends."""

from functools import partial

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import CONTEXT, HAS_OUTER_TAG, SEGMENT_SIZE, Place
from flowsig.pattern.names import TCP
from flowsig.pipeline import routing
from flowsig.pipeline.antispoof import confine
from flowsig.pm.packet.parse import MAX_VLAN_TAGS
from flowstream.programs import next_hop
from flowstream.programs.builder import NOT_TAKEN, StageBuilder
from flowstream.programs.enums import DispatchFlag, Encapsulation, Exit, Rewriting, Stage, XdpEgress
from flowstream.programs.fragments import tracking
from flowstream.programs.layout import MAX_PMS, PMS_A_WORD
from flowstream.programs.send import count_passage, find_interface, send
from flowstream.programs.tunnels import sending

_IP_AT = h.ETHERNET_SIZE


def program(b: StageBuilder | None = None) -> Builder:
    b = b or StageBuilder()
    count_for_pms(b)
    with b.rarely(b.state.exit >= min(Exit)):
        _leave_by_no_interface(b)
    with b.failing_as("unsent") as failed:
        interface, nic = find_interface(b, b.state.exit, failed)
        confine(b, b.packet, interface, b.drop_as)
        with b.rarely((b.packet.flow.is_fragment != 0) & b.has(DispatchFlag.RENUMBERS)):
            tracking.renumber(b, b.state.origin, failed)
        with b.when(interface.is_wire == 0):
            b.goto(failed, b.packet.flow.family == 0)
            _untag(b, failed)
            sending.find_mtu(b, b.state.mtu, interface, nic)
            checks = partial(_expire, b), partial(_check_size, b, interface)
            routing.route(b, b.packet.flow, _IP_AT, *checks, failed)
            with b.when(interface.encapsulation != Encapsulation.NONE):
                routing.clamp_mss(b, b.packet, b.state.mtu, b.state.scratch)
        count_passage(b, interface)
        with b.when((interface.encapsulation == Encapsulation.NONE) & (interface.is_wire == 0)):
            _send_to_known_hop(b, interface, nic)
            _send_like_xdp(b, interface, nic)
        send(b, interface, nic, failed)
    return b.end()


def _send_to_known_hop(b: StageBuilder, interface: Place, nic: Place) -> None:
    with b.when((interface.next_hop4.family != 0) & (b.packet.flow.family == 4)) as unknown:
        # A NIC's sum of the packet leaves the Ethernet header out.
        b.write(next_hop.of_interface(b, interface, 4, nic, unknown), 0, unknown, balanced=True)
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))


def _send_like_xdp(b: StageBuilder, interface: Place, nic: Place) -> None:
    """Picks the gateway as XDP does. On a multipath route, tc's own choice would split a flow."""
    with b.when(b.has(DispatchFlag.RUNS_IN_XDP) & (nic.has_xdp != 0)) as as_usual:
        is_ip4 = b.packet.flow.family == 4
        b.goto(as_usual, is_ip4 & (nic.has_xdp != XdpEgress.BY_ANY_ROUTE))
        b.goto(as_usual, is_ip4 & (interface.next_hop4.family != 0))
        b.goto(as_usual, ~is_ip4 & (interface.next_hop6.family != 0))
        hop = next_hop.gateway(b, nic, as_usual)
        b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, Pointer(hop), hop.type_.size, 0))


def count_for_pms(b: StageBuilder) -> None:
    state = b.state
    for first in range(0, MAX_PMS, PMS_A_WORD):
        passed = state.passed[first // PMS_A_WORD]
        with b.block() as counted, b.loop(PMS_A_WORD) as position:
            b.goto(counted, passed == 0)
            with b.when(passed & 1 != 0):
                b.count(b.slot_of_pm(position + first), 0)
            b.set(passed, passed >> 1)


def drop_for_pm(b: StageBuilder) -> None:
    b.count(b.slot_of_pm(b.state.pm), b.state.counter)
    b.goto(b.dropped)


def _leave_by_no_interface(b: StageBuilder) -> None:
    state = b.state
    with b.when(state.exit == Exit.NONE):
        drop_for_pm(b)
    with b.when(state.exit == Exit.REJECT):
        b.count(b.slot_of_pm(state.pm), state.counter)
        b.tail_call(Stage.REJECT)
        b.goto(b.dropped)
    with b.when(state.exit != Exit.HOST):
        b.tail_call(Stage.HOLD)
        b.drop_as("unsent")
    with b.when(b.has(DispatchFlag.MAY_REACH_HOST) & (state.came_by_nic != 0)):
        b.finish(NOT_TAKEN)
    b.drop_as("unsent")


def _untag(b: StageBuilder, failed: Label) -> None:
    packet = b.packet
    with b.rarely(HAS_OUTER_TAG != 0) as bare, b.loop(MAX_VLAN_TAGS + 1):
        b.goto(bare, HAS_OUTER_TAG == 0)
        b.goto(failed, b.call(Helper.SKB_VLAN_POP, CONTEXT) != 0)
    with b.rarely(packet.network_at != _IP_AT):
        for place in (packet.transport_at, packet.payload_at, packet.network_at):
            b.set(place, place + _IP_AT - packet.network_at)


def _expire(b: StageBuilder) -> None:
    b.set(b.state.mtu, 0)
    _refuse(b, "ttl-expired")


def _check_size(b: StageBuilder, interface: Place, ip4: Place | None) -> None:
    packet, mtu = b.packet, b.state.mtu
    with b.block() as passes:
        size = b.variable(U64, packet.length)
        with b.rarely(SEGMENT_SIZE != 0):
            b.limit(size, packet.payload_at + SEGMENT_SIZE - _IP_AT)
        with b.rarely(size > mtu):
            _refuse_size(b, interface, ip4, size, passes)


def _refuse_size(
    b: StageBuilder, interface: Place, ip4: Place | None, size: Place, passes: Label
) -> None:
    packet, mtu = b.packet, b.state.mtu
    with b.when(interface.outer_family == 4):
        # The kernel sends it in outer fragments (over IPv6 it would not). TCP alone is told
        # instead: it resends in smaller segments at no loss, where a datagram would be gone.
        b.goto(passes, (packet.protocol != TCP) | (packet.flow.is_fragment != 0))
        # A connection from before the seal has segments that leave no room for its tags.
        room = routing.SEAL_TAGS * h.VLAN_TAG_SIZE
        b.goto(passes, (interface.keeps_addresses != 0) & (size <= mtu + room))
        if ip4 is None:
            b.goto(passes, mtu < h.IP6_MIN_MTU)
        else:
            b.goto(passes, ip4.fragment & h.DONT_FRAGMENT == 0)
    if ip4 is not None:
        # A program cannot fragment a joined packet. Its sender is told, DF or not.
        with b.when((ip4.fragment & h.DONT_FRAGMENT == 0) & (SEGMENT_SIZE == 0)):
            b.tail_call(Stage.FRAGMENT)
    _refuse(b, "too-big")


def _refuse(b: StageBuilder, counter: str) -> None:
    b.count_for_service(counter)
    with b.when((b.state.rewritten != 0) & b.lacks(DispatchFlag.REWRITES)):
        b.set(b.state.rewriting, Rewriting.UNDO)
        b.tail_call(Stage.REDIRECT)
        b.goto(b.dropped)
    b.tail_call(Stage.ICMP_ERROR)
    b.goto(b.dropped)
