"""The programs for XDP. They do what is common, and leave every other packet to tc.

Before its chain, such a packet just goes on, and tc starts afresh. After it, the packet gets a
ticket (see `detour`), whose number stands in for its Ethernet source: not every kernel and driver
lets XDP pass metadata on.
"""

from __future__ import annotations

from flowsig.bpf.asm import Helper
from flowsig.click import headers as h
from flowsig.click import packet as packets
from flowsig.click.ir.builder import Builder
from flowsig.click.ir.statements import Label
from flowsig.click.ir.types import BE16, BE64, U8, U64, Array
from flowsig.click.ir.values import ARRIVAL_IFINDEX, PACKET_LENGTH, Place
from flowsig.click.packet import Unknown
from flowsig.click.platform import routing
from flowsig.click.platform.confinement import confine
from flowstream.kernel import arrive, detour, leave, next_hop, tables
from flowstream.kernel.send import count_passage, find_door
from flowstream.kernel.stage import NOT_TAKEN, StageBuilder
from flowstream.kernel.tables import Exit, Listening

_MAC = Array(U8, 6)
_SECOND = 10**9


def dispatcher() -> Builder:
    b = StageBuilder()
    packet, flow, way = b.packet, b.packet.flow, b.state.way
    with b.block() as passes:
        listener = b.lookup_near(tables.LISTENERS, tables.NEAR_LISTENERS, ARRIVAL_IFINDEX, passes)
        b.goto(passes, listener.listening == Listening.APPLIANCE)
        b.goto(b.dropped, b.read(BE16, detour.SOURCE_AT, passes) == detour.SIGN)
        arrival = b.variable(U64, listener.nic)
        own = b.variable(U64, 0)
        b.set(own.view(_MAC), b.lookup(tables.NICS, arrival, passes).mac)
        is_for_this_nic = b.read(BE64, 0, passes) >> 16 == own.view(BE64) >> 16
        b.goto(passes, (listener.listening == Listening.ROUTED) & ~is_for_this_nic)
        packets.parse_quickly(b, packet, b.state.spare)
        b.goto(passes, (packet.unknown != Unknown.NOTHING) | (flow.is_fragment != 0))
        b.goto(passes, packet.network_at != h.ETHERNET_SIZE)
        b.goto(passes, (listener.listening == Listening.ROUTED) & (flow.family != 4))
        arrive.find_transit(b, listener, arrival, is_for_this_nic, passes)
        arrive.classify(b, arrival)
        b.goto(passes, way.share == 0)
        b.fill(b.state, start=way.door, fuel=0)
        b.clear(b.state.passed)
        b.hand_to(way.program)
    b.finish(NOT_TAKEN)
    return b.end()


def program() -> Builder:
    """In the place of `leave`."""
    b = StageBuilder()
    leave.count_for_pms(b)
    with b.when(b.state.exit == Exit.NONE):
        leave.drop_for_pm(b)
    with b.block() as hard:
        door, nic = find_door(b, b.state.exit, hard)
        b.goto(hard, (nic.has_xdp == 0) | (nic.mtu + h.ETHERNET_SIZE < PACKET_LENGTH))
        confine(b, b.packet, door, b.drop_as)
        with b.when(door.is_wire == 0):
            _route(b, door, nic, hard)
        count_passage(b, door)
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    with b.failing_as("unsent") as failed:
        b.set(b.state.ticket.source, b.read(_MAC, detour.SOURCE_AT, failed))
        number = detour.issue(b, b.state.exit + detour.LEAVING, 0, failed)
        b.write(b.variable(BE16, detour.SIGN), detour.SOURCE_AT, failed)
        b.write(number, detour.SOURCE_AT + BE16.size, failed)
    b.finish(NOT_TAKEN)
    return b.end()


def _route(b: StageBuilder, door: Place, nic: Place, hard: Label) -> None:
    ip, now = b.read(h.IP4, h.ETHERNET_SIZE, hard), b.now(coarse=True)
    b.goto(hard, (ip.ttl <= 1) | (door.next_hop4.family > next_hop.AF_INET))
    # The kernel checks a neighbour again only if it sends to it itself now and then.
    with b.when(now > b.state.used_neighbour_at + _SECOND):
        b.set(b.state.used_neighbour_at, now)
        b.goto(hard)
    with b.when(door.next_hop4.family != 0):
        b.write(next_hop.of_door(b, door, nic, hard, in_xdp=True), 0, hard)
    with b.when(door.next_hop4.family == 0):
        b.write(next_hop.by_route(b, ip, nic, hard), 0, hard)
    routing.lower_ttl(b, ip, h.ETHERNET_SIZE, b.dropped)
