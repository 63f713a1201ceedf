"""Finds the Ethernet addresses with which a packet leaves, from the host's own tables.

Those for an interface's next hop, and for a tunnel's peer, are kept until the kernel's next tick,
10 ms at most. So they follow the host's neighbours and routes with no help from user space.
"""

from collections.abc import Callable
from socket import AF_INET, AF_INET6

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import BE16, BE32, U8, U16, U32, U64, Array, Layout
from flowsig.compiler.ir.values import CONTEXT, Operand, Place, any_of
from flowsig.pattern.names import UDP
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import XdpEgress

FAMILIES = {4: int(AF_INET), 6: int(AF_INET6)}

_AS_OUTPUT, _DOES_NOT_FORWARD, _NO_NEIGHBOUR = 2, 5, 7
_CLASS_AND_LABEL = 2**28 - 1
_ADDRESS = Array(BE32, 4)
_ROUTE = Layout(
    family=U8,
    protocol=U8,
    ports=Array(U16, 2),
    length=U16,
    ifindex=U32,
    tos=U32,
    source=_ADDRESS,
    destination=_ADDRESS,
    vlan=Array(BE16, 2),
    source_mac=layout.MAC,
    destination_mac=layout.MAC,
)
"""struct bpf_fib_lookup."""


def by_route(b: StageBuilder, macs: Place, nic: Place, unknown: Label) -> None:
    """Finds the addresses by the route to the packet's own destination."""
    with b.block():
        route = _route_of_packet(b, unknown)
        b.goto(unknown, _ask(b, route, nic, unknown) != 0)
        _copy_macs(b, macs, route)


def gateway(b: StageBuilder, nic: Place, unknown: Label) -> Place:
    """Finds the NEXT_HOP that `by_route` would use, even if that has not answered ARP yet."""
    route = _route_of_packet(b, unknown)
    b.goto(unknown, ~_ask(b, route, nic, unknown).among(0, _NO_NEIGHBOUR))
    address = route.destination.view(Array(U8, 16))
    return b.record(layout.NEXT_HOP, family=route.family, address=address)


def _route_of_packet(b: StageBuilder, short: Label) -> Place:
    route = b.record(_ROUTE)
    with b.block() as made:
        with b.when(b.packet.flow.family == 4):
            ip = b.read(h.IP4, h.ETHERNET_SIZE, short)
            b.fill(route, family=FAMILIES[4], tos=ip.tos, protocol=ip.protocol)
            b.set(route.source[0], ip.source)
            b.set(route.destination[0], ip.destination)
            b.goto(made)
        ip = b.read(h.IP6, h.ETHERNET_SIZE, short)
        b.fill(route, family=FAMILIES[6], protocol=ip.next_header)
        b.fill(route, source=ip.source, destination=ip.destination)
        b.set(route.tos.view(BE32), ip.version_class_label & _CLASS_AND_LABEL)
    return route


def of_interface(
    b: StageBuilder, interface: Place, family: int, nic: Place, unknown: Label
) -> Place:
    """Finds the addresses for the next hop that the interface has for packets of that family."""
    hop = interface.next_hop4 if family == 4 else interface.next_hop6

    def ask(route: Place) -> None:
        b.fill(route, family=hop.family, destination=hop.address)
        b.goto(unknown, _ask(b, route, nic, unknown) != 0)
        # The look-up puts a gateway there, and a next hop is to be on the link.
        wanted = hop.address.view(_ADDRESS)
        b.goto(unknown, any_of(route.destination[at] != wanted[at] for at in range(4)))

    return _cached(b, interface.path + family // 6, nic, ask, unknown)


def of_peer(b: StageBuilder, interface: Place, nic: Place, unknown: Label) -> Place:
    """Finds the addresses by the route to the other end of the interface's tunnel."""
    ends = interface.tunnel

    def ask(route: Place) -> None:
        b.fill(route, family=FAMILIES[6], protocol=UDP, source=ends.local, destination=ends.remote)
        with b.when(interface.outer_family == 4):
            b.set(route.family, FAMILIES[4])
            b.set(route.source[0], ends.local[0])
            b.set(route.destination[0], ends.remote[0])
        b.goto(unknown, _ask(b, route, nic, unknown) != 0)

    return _cached(b, interface.path, nic, ask, unknown)


def _cached(
    b: StageBuilder, path: Operand, nic: Place, ask: Callable[[Place], None], unknown: Label
) -> Place:
    """In tc, each tick's first packet goes to `unknown`, so that the kernel keeps checking the hop.

    So do those of a path whose row another path has for this tick.
    """
    key = b.variable(U64, path)
    hop = b.lookup(layout.HOPS, key * 2 + int(b.in_xdp) & layout.HOPS.capacity - 1, unknown)
    tick = b.tick()
    is_known = (hop.path == key) & (hop.ifindex == nic.ifindex)
    with b.rarely((hop.tick != tick) | ~is_known if b.in_xdp else hop.tick != tick):
        b.fill(hop, tick=tick, ifindex=0)
        route = b.record(_ROUTE)
        ask(route)
        _copy_macs(b, hop.macs, route)
        b.fill(hop, path=key, ifindex=nic.ifindex)
        if not b.in_xdp:
            b.goto(unknown)
    b.goto(unknown, ~is_known)
    return hop.macs


def _ask(b: StageBuilder, route: Place, nic: Place, unknown: Label) -> Place:
    """Gives the kernel's verdict, which is 0 if it knows the neighbour.

    The look-up wants a device that forwards. Where the NIC does not, the tunnel device stands in.
    """
    verdict = b.variable(U64, _DOES_NOT_FORWARD)

    def look_up(ifindex: Place, flags: int) -> None:
        b.fill(route, ifindex=ifindex, length=h.IP4.size)
        b.set(verdict, b.call(Helper.FIB_LOOKUP, CONTEXT, Pointer(route), _ROUTE.size, flags))

    is_ip6 = route.family == FAMILIES[6]
    with b.block() as asked:
        with b.when((nic.has_xdp == XdpEgress.BY_OWN_ROUTES) | is_ip6):
            look_up(nic.ifindex, _AS_OUTPUT)
            b.goto(asked, (verdict != _DOES_NOT_FORWARD) | ~is_ip6)
        look_up(b.lookup(layout.NICS, layout.TUNNEL_DEVICE, unknown).ifindex, 0)
    b.goto(unknown, route.ifindex != nic.ifindex)
    return verdict


def _copy_macs(b: StageBuilder, macs: Place, route: Place) -> None:
    b.set(macs.view(layout.MAC), route.destination_mac)
    b.set(macs.view(layout.MAC, layout.MAC.size), route.source_mac)
