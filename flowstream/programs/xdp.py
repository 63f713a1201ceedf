"""The programs for XDP. They do what is common, and leave every other packet to tc.

Before its chain, such a packet just goes on, and tc starts afresh. After it, the packet gets a
resume record (see `recirculate`), whose number stands in for its Ethernet source: not every kernel
and driver lets XDP pass metadata on.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE64, U64
from flowsig.compiler.ir.values import PACKET_LENGTH, Place
from flowsig.pipeline import routing
from flowsig.pipeline.antispoof import confine
from flowsig.pm.packet import parse as packets
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import egress, ingress, layout, next_hop, recirculate
from flowstream.programs.builder import NOT_TAKEN, StageBuilder
from flowstream.programs.layout import Exit, Listening
from flowstream.programs.send import count_passage, find_interface

_SECOND = 10**9


def dispatcher() -> Builder:
    """Writes XDP's counterpart of `ingress.from_nic`."""
    b = StageBuilder()
    packet, flow, dispatch = b.packet, b.packet.flow, b.state.dispatch
    with b.block() as passes:
        listener = ingress.find_listener(b, passes)
        b.goto(passes, listener.listening == Listening.APPLIANCE)
        b.goto(b.dropped, b.read(BE16, recirculate.SOURCE_AT, passes) == recirculate.SIGN)
        arrival = b.variable(U64, listener.nic)
        own = b.variable(U64, 0)
        b.set(own.view(layout.MAC), b.lookup(layout.NICS, arrival, passes).mac)
        is_for_this_nic = b.read(BE64, 0, passes) >> 16 == own.view(BE64) >> 16
        b.goto(passes, (listener.listening == Listening.ROUTED) & ~is_for_this_nic)
        packets.parse_quickly(b, packet, b.state.scratch_packet)
        b.goto(passes, (packet.unknown != Unknown.NOTHING) | (flow.is_fragment != 0))
        b.goto(passes, packet.network_at != h.ETHERNET_SIZE)
        b.goto(passes, (listener.listening == Listening.ROUTED) & (flow.family != 4))
        ingress.find_transit(b, listener, arrival, is_for_this_nic, passes)
        ingress.classify(b, arrival)
        b.goto(passes, dispatch.share == 0)
        b.fill(b.state, start=dispatch.interface, budget=0)
        b.clear(b.state.passed)
        b.tail_call(dispatch.program)
    b.finish(NOT_TAKEN)
    return b.end()


def program() -> Builder:
    """Writes XDP's counterpart of `egress.program`."""
    b = StageBuilder()
    egress.count_for_pms(b)
    with b.when(b.state.exit == Exit.NONE):
        egress.drop_for_pm(b)
    with b.block() as hard:
        interface, nic = find_interface(b, b.state.exit, hard)
        b.goto(hard, (nic.has_xdp == 0) | (nic.mtu + h.ETHERNET_SIZE < PACKET_LENGTH))
        confine(b, b.packet, interface, b.drop_as)
        with b.when(interface.is_wire == 0):
            _route(b, interface, nic, hard)
        count_passage(b, interface)
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    with b.failing_as("unsent") as failed:
        b.set(b.state.resume.source, b.read(layout.MAC, recirculate.SOURCE_AT, failed))
        number = recirculate.save(b, b.state.exit + recirculate.LEAVING, 0, failed)
        b.write(b.variable(BE16, recirculate.SIGN), recirculate.SOURCE_AT, failed)
        b.write(number, recirculate.SOURCE_AT + BE16.size, failed)
    b.finish(NOT_TAKEN)
    return b.end()


def _route(b: StageBuilder, interface: Place, nic: Place, hard: Label) -> None:
    ip, now = b.read(h.IP4, h.ETHERNET_SIZE, hard), b.now(coarse=True)
    b.goto(hard, (ip.ttl <= 1) | (interface.next_hop4.family > next_hop.AF_INET))
    # The kernel checks a neighbour again only if it sends to it itself now and then.
    with b.when(now > b.state.used_neighbour_at + _SECOND):
        b.set(b.state.used_neighbour_at, now)
        b.goto(hard)
    with b.when(interface.next_hop4.family != 0):
        b.write(next_hop.of_interface(b, interface, nic, hard, in_xdp=True), 0, hard)
    with b.when(interface.next_hop4.family == 0):
        b.write(next_hop.by_route(b, ip, nic, hard), 0, hard)
    routing.lower_ttl(b, ip, h.ETHERNET_SIZE, b.dropped)
