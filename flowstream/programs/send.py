"""Sends a packet out of an interface."""

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import CONTEXT, Operand, Place
from flowstream.programs import layout, replies
from flowstream.programs.builder import StageBuilder


def find_interface(b: StageBuilder, position: Operand, missing: Label) -> tuple[Place, Place]:
    """Looks up the rows of one of the share's interfaces and of its NIC."""
    key = b.variable(layout.INTERFACE_KEY)
    b.fill(key, share=b.state.dispatch.share, interface=position)
    b.set(b.state.tunnel_id, 0)
    with b.when(b.state.dispatch.exit == position):
        b.set(key, b.state.dispatch.shared_interface)
        b.set(b.state.tunnel_id, b.state.dispatch.tunnel_id)
    interface = b.lookup_cached(layout.INTERFACES, layout.INTERFACE_CACHE, key, missing)
    nic = b.lookup(layout.NICS, interface.nic, missing)
    b.goto(missing, nic.ifindex == 0)
    return interface, nic


def count_passage(b: StageBuilder, interface: Place) -> None:
    """Counts a packet that leaves, and records its flow if the replies depend on that."""
    for is_egress, counter in enumerate(("returned", "forwarded")):
        with b.when((interface.is_egress == is_egress) & (interface.is_appliance == 0)):
            b.count_for_service(counter)
            if is_egress:
                replies.note_flow(b, interface.nic)


def send(b: StageBuilder, interface: Place, nic: Place, failed: Label) -> None:
    with b.when(interface.is_tunnel != 0):
        flags = b.variable(U64, 0)
        with b.when(interface.family == 6):
            b.set(flags, layout.TUNNEL_IS_IP6)
        tunnel = b.variable(layout.TUNNEL_KEY, interface.tunnel)
        b.set(tunnel.id, tunnel.id | b.state.tunnel_id)
        key = (Pointer(tunnel), layout.TUNNEL_KEY.size)
        b.goto(failed, b.call(Helper.SKB_SET_TUNNEL_KEY, CONTEXT, *key, flags) != 0)
        device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, failed)
        b.finish(b.call(Helper.REDIRECT, device.ifindex, 0))
    with b.when(interface.is_wire != 0):
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    for family, next_hop in ((4, interface.next_hop4), (6, interface.next_hop6)):
        with b.when((next_hop.family != 0) & (b.packet.flow.family == family)):
            hop = (Pointer(next_hop), layout.NEXT_HOP.size)
            b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, *hop, 0))
    # Unlike bpf_fib_lookup, this needs no ip_forward, and holds the packet while ARP is asked.
    b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, 0, 0, 0))
