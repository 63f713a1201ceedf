"""Takes what comes out of an appliance back into its chain, and notes the probes that come out."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import BE64, U64
from flowsig.compiler.ir.values import ARRIVAL_IFINDEX
from flowsig.pm.packet import parse as packets
from flowstream.programs import ingress, layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import DispatchFlag
from flowstream.programs.fragments import tracking

PROBE_MAC = bytes.fromhex("02 66 73 70 72 62")
"""The source of every probe."""


def program() -> Builder:
    b = StageBuilder()
    flow, dispatch = b.packet.flow, b.state.dispatch
    nic = b.variable(U64, b.lookup(layout.LISTENERS, ARRIVAL_IFINDEX, b.dropped).nic)
    with b.when(b.read(BE64, len(PROBE_MAC), b.dropped) >> 16 == int.from_bytes(PROBE_MAC)):
        b.add(b.lookup(layout.PROBES, nic, b.dropped), 1)
        b.goto(b.dropped)
    row = b.lookup(layout.APPLIANCES, nic, b.dropped)
    b.set(dispatch, row.dispatch)
    start = b.variable(U64, row.start)
    packets.parse(b, b.packet, b.state.scratch_packet)
    # The appliance's own chatter is no traffic of a routed service.
    with b.when(b.lacks(DispatchFlag.IS_WIRE)):
        b.goto(b.dropped, (flow.family == 0) | packets.stays_on_link(flow))
    tracking.place(b, nic)
    ingress.enter(b, start, came_by_nic=False)
    return b.end()
