"""The programs for XDP. They do what is common, and leave every other packet to tc.

Before its chain, such a packet just goes on, and tc starts afresh. Later, the packet gets a
resume record (see `recirculate`), whose number stands in for its Ethernet source: not every kernel
and driver lets XDP pass metadata on.
"""

from collections.abc import Callable

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE64, U64
from flowsig.compiler.ir.values import CONTEXT, PACKET_LENGTH, Place
from flowsig.pipeline import routing
from flowsig.pipeline.antispoof import confine
from flowsig.pm.packet import parse as packets
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import (
    capture,
    egress,
    ingress,
    layout,
    next_hop,
    recirculate,
    redirect,
)
from flowstream.programs.builder import NOT_TAKEN, StageBuilder
from flowstream.programs.enums import DispatchFlag, Encapsulation, Exit, Listening, Parsing, Stage
from flowstream.programs.fragments import tracking
from flowstream.programs.replicas import steering
from flowstream.programs.send import count_passage, find_interface
from flowstream.programs.tunnels import frames, receiving, sending

_SECOND = 10**9
_IP_AT = h.ETHERNET_SIZE
_MOST_ADDED = frames.INNER_AT[6] + frames.TAGS.size


def dispatcher() -> Builder:
    """Writes XDP's counterpart of `ingress.from_nic`."""
    b = StageBuilder(in_xdp=True)
    packet, flow, dispatch = b.packet, b.packet.flow, b.state.dispatch
    unpacked = receiving.Unpacked(b.variable(U64, 0), b.record(frames.ADDRESSES))
    with b.block() as passes:
        listener = ingress.find_listener(b, passes)
        b.goto(passes, listener.listening == Listening.APPLIANCE)
        b.goto(b.dropped, b.read(BE16, recirculate.SOURCE_AT, passes) == recirculate.SIGN)
        arrival = b.variable(U64, listener.nic)
        own = b.variable(U64, 0)
        b.set(own.view(layout.MAC), b.lookup(layout.NICS, arrival, passes).mac)
        is_for_this_nic = b.read(BE64, 0, passes) >> 16 == own.view(BE64) >> 16
        with b.when(listener.listening != Listening.WIRE):
            b.goto(passes, ~is_for_this_nic)
            with b.when(listener.tunnel_port != 0) as other:
                receiving.in_xdp(b, listener.tunnel_port, unpacked, other, passes)
            b.goto(passes, (listener.listening == Listening.TUNNELS) & (unpacked.size == 0))
        packets.parse_quickly(b, packet, b.state.scratch_packet)
        b.goto(passes, (packet.unknown != Unknown.NOTHING) | (flow.is_fragment != 0))
        b.goto(passes, packet.network_at != _IP_AT)
        with b.block() as placed:
            with b.when(unpacked.size != 0):
                receiving.pass_congestion_on(b)
                steering.note_sender(b)
                b.goto(placed)
            ingress.find_transit(b, listener, arrival, is_for_this_nic, passes)
            ingress.classify(b, arrival)
            b.goto(passes, dispatch.share == 0)
        # Unless the host tells its IPv6 routes, each such packet would be handed over at the end.
        with b.when((flow.family == 6) & b.lacks(DispatchFlag.IS_WIRE)):
            b.goto(passes, b.lookup(layout.NICS, layout.TUNNEL_DEVICE, passes).has_xdp == 0)
        b.fill(b.state, start=dispatch.interface, rewritten=0, budget=recirculate.BUDGET)
        b.fill(b.state, came_by_nic=1, parsing=0)
        with b.when(unpacked.size != 0):
            b.set(b.state.came_by_nic, 0)
        with b.when(b.has(DispatchFlag.RENUMBERS)):
            tracking.note_origin(b)
        b.clear(b.state.passed)
        b.clear(b.state.ruling)
        b.tail_call(dispatch.program)
    receiving.repack(b, unpacked)
    b.finish(NOT_TAKEN)
    return b.end()


def egress_program(b: StageBuilder | None = None) -> Builder:
    """Writes XDP's counterpart of `egress.program`."""
    b = b or StageBuilder(in_xdp=True)
    egress.count_for_pms(b)
    with b.rarely(b.state.exit == Exit.NONE):
        egress.drop_for_pm(b)
    with b.failing_as("unsent") as failed:
        with b.when(b.state.exit < min(Exit)) as hard:
            _leave(b, hard, failed)
        recirculate.hand_over(b, failed)
    b.finish(NOT_TAKEN)
    return b.end()


def _parse() -> Builder:
    """Reads a frame that a PM has changed. If it has become a fragment, tc has to track it."""
    b = StageBuilder(in_xdp=True)
    packets.parse_quickly(b, b.packet, b.state.scratch_packet)
    with b.when((b.packet.unknown == Unknown.NOTHING) & (b.packet.flow.is_fragment == 0)):
        b.tail_call(b.state.dispatch.program)
    b.set(b.state.exit, Exit.TC)
    b.tail_call(Stage.EGRESS)
    b.drop_as("unsent")
    return b.end()


STAGES: dict[Stage, Callable[[], Builder]] = {
    Stage.EGRESS: egress_program,
    Stage.CAPTURE: capture.program,
    Stage.REDIRECT: redirect.program,
    Stage.REPLICATED_REDIRECT: lambda: redirect.program(is_replicated=True),
    Stage.PARSE: _parse,
}
"""XDP's counterpart of `shared.STAGES`."""


def _leave(b: StageBuilder, hard: Label, failed: Label) -> None:
    """Sends the packet out. It is unchanged at `hard`, where tc is to take over."""
    packet, mtu = b.packet, b.state.mtu
    interface, nic = find_interface(b, b.state.exit, hard)
    is_tunnel = interface.encapsulation == Encapsulation.PROGRAM
    b.goto(
        hard, (nic.has_xdp == 0) | ((interface.encapsulation != Encapsulation.NONE) & ~is_tunnel)
    )
    sending.find_mtu(b, mtu, interface, nic)
    b.goto(hard, mtu + _IP_AT < PACKET_LENGTH)
    # A PM's headers may have used up the room for the tunnel's.
    with b.rarely(is_tunnel & (b.state.parsing == Parsing.CHANGED)):
        b.goto(hard, b.call(Helper.XDP_ADJUST_HEAD, CONTEXT, -_MOST_ADDED) != 0)
        b.goto(failed, b.call(Helper.XDP_ADJUST_HEAD, CONTEXT, _MOST_ADDED) != 0)
    confine(b, packet, interface, b.drop_as)
    macs = b.variable(layout.MACS)
    with b.when((interface.is_wire == 0) | is_tunnel):
        _find_macs(b, macs, interface, nic, hard)
    with b.when(interface.is_wire == 0):
        _lower_ttl(b, hard, failed)
    count_passage(b, interface)
    with b.block() as addressed:
        with b.when(is_tunnel):
            with b.when(interface.is_wire == 0):
                routing.clamp_mss(b, packet, mtu, b.state.scratch)
            sending.in_xdp(b, interface, macs, failed)
            b.goto(addressed)
        with b.when(interface.is_wire == 0):
            b.write(macs, 0, failed)
    b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))


def _find_macs(b: StageBuilder, macs: Place, interface: Place, nic: Place, hard: Label) -> None:
    family, now = b.packet.flow.family, b.now(coarse=True)
    # The kernel checks a neighbour again only if it sends to it itself now and then.
    with b.rarely(now > b.state.used_neighbour_at + _SECOND):
        b.set(b.state.used_neighbour_at, now)
        b.goto(hard)
    with b.block() as found:
        with b.when(interface.encapsulation != Encapsulation.NONE):
            b.set(macs, next_hop.of_peer(b, interface, nic, hard))
            b.goto(found)
        b.goto(hard, family == 0)
        for each, hop in ((4, interface.next_hop4), (6, interface.next_hop6)):
            with b.when((family == each) & (hop.family != 0)):
                b.set(macs, next_hop.of_interface(b, interface, each, nic, hard))
                b.goto(found)
        next_hop.by_route(b, macs, nic, hard)


def _lower_ttl(b: StageBuilder, hard: Label, failed: Label) -> None:
    packet = b.packet
    b.goto(hard, (packet.flow.family == 0) | (packet.network_at != _IP_AT))
    routing.route(b, packet.flow, _IP_AT, lambda: b.goto(hard), lambda _: None, failed)
