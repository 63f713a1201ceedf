"""Leaves the host its own traffic at a tail whose address a NAT on an earlier platform has.

That NAT cannot give a packet back. So the tail keeps what is for one of the host's sockets, and the
replies to all pings but those that left by the service.
"""

from collections.abc import Callable

from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import U8
from flowsig.compiler.ir.values import Place
from flowsig.pattern.names import ICMP
from flowsig.pipeline.graph import SharedEgress
from flowsig.pm import host_ports
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder


def note_ping(b: StageBuilder, shared: SharedEgress) -> None:
    """Writes the code for a packet that leaves by the egress."""
    flow = b.packet.flow
    with b.rarely((flow.protocol == ICMP) & (flow.source.low == shared.address)) as done:
        key = _ping(b, flow.source.low, flow.destination.low)
        b.update(layout.SENT_PINGS, key, b.variable(U8, 1), done)


def sort(b: StageBuilder, shared: SharedEgress, to_host: Callable[[], None]) -> None:
    """Writes the code for a packet that comes in by the egress."""
    flow = b.packet.flow
    with b.when((flow.family == 4) & (flow.destination.low == shared.address)) as services:
        with b.block() as hosts:
            with b.rarely(flow.protocol == ICMP):
                b.lookup(layout.SENT_PINGS, _ping(b, flow.destination.low, flow.source.low), hosts)
                b.goto(services)
            port = flow.transport.view(h.PORTS).destination
            b.goto(services, (port < shared.ports.low) | (port > shared.ports.high))
            host_ports.if_taken(b, flow.protocol, port, hosts)
            b.goto(services)
        to_host()


def _ping(b: StageBuilder, own: Place, peer: Place) -> Place:
    identifier = b.packet.flow.transport.view(h.ICMP_HEADER).rest >> 16
    return b.record(layout.SENT_PINGS.key, own=own, peer=peer, identifier=identifier)
