"""Sends a packet out of an interface."""

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.values import Operand, Place
from flowstream.programs import layout, replies
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Encapsulation
from flowstream.programs.replicas import steering
from flowstream.programs.tunnels import sending


def find_interface(
    b: StageBuilder, position: Operand, missing: Label, is_turned: bool = False
) -> tuple[Place, Place]:
    """Looks up the rows of one of the share's interfaces and of its NIC.

    With `is_turned`, what is to leave there is an answer to the packet.
    """
    key = b.variable(layout.INTERFACE_KEY)
    b.fill(key, share=b.state.dispatch.share, interface=position)
    b.fill(b.state, tunnel_id=0, secret=0)
    with b.when(b.state.dispatch.exit == position):
        b.set(key, b.state.dispatch.shared_interface)
        b.fill(b.state, tunnel_id=b.state.dispatch.tunnel_id, secret=b.state.dispatch.secret)
    interface = b.lookup_cached(layout.INTERFACES, layout.INTERFACE_CACHE, key, missing)
    with b.when(interface.tunnel.id | interface.secret != 0):
        b.fill(b.state, tunnel_id=interface.tunnel.id, secret=interface.secret)
    with b.rarely(interface.choice != 0):
        steering.choose_replica(b, interface, position, is_turned, missing)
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
                if not b.in_xdp:
                    steering.note_exit(b, interface)


def send(b: StageBuilder, interface: Place, nic: Place, failed: Label) -> None:
    with b.when(interface.encapsulation != Encapsulation.NONE):
        sending.in_tc(b, interface, nic, failed)
    with b.when(interface.is_wire != 0):
        b.finish(b.call(Helper.REDIRECT, nic.ifindex, 0))
    for family, next_hop in ((4, interface.next_hop4), (6, interface.next_hop6)):
        with b.when((next_hop.family != 0) & (b.packet.flow.family == family)):
            hop = (Pointer(next_hop), layout.NEXT_HOP.size)
            b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, *hop, 0))
    # Unlike bpf_fib_lookup, this needs no ip_forward, and holds the packet while ARP is asked.
    b.finish(b.call(Helper.REDIRECT_NEIGH, nic.ifindex, 0, 0, 0))
