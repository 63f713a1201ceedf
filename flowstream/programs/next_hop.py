"""Finds the Ethernet addresses with which an IPv4 packet leaves, from the host's own tables.

Those for an interface's next hop are kept until the kernel's next tick, 10 ms at most. So they
follow the host's neighbours and routes with no help from user space.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Pointer
from flowsig.compiler.ir.types import BE16, BE32, U8, U16, U32, U64, Array, Layout
from flowsig.compiler.ir.values import CONTEXT, Operand, Place
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder

AF_INET = 2

_AS_OUTPUT, _NO_NEIGHBOUR = 2, 7
_ROUTE = Layout(
    family=U8,
    protocol=U8,
    ports=Array(U16, 2),
    length=U16,
    ifindex=U32,
    tos=U32,
    source=Array(BE32, 4),
    destination=Array(BE32, 4),
    vlan=Array(BE16, 2),
    source_mac=layout.MAC,
    destination_mac=layout.MAC,
)
"""struct bpf_fib_lookup."""


def by_route(b: StageBuilder, ip: Place, nic: Place, unknown: Label) -> Place:
    macs = b.variable(layout.MACS)
    with b.block():
        route = _question(b, ip)
        b.goto(unknown, _ask(b, route, ip.destination, nic, unknown) != 0)
        _copy_macs(b, macs, route)
    return macs


def gateway(b: StageBuilder, ip: Place, nic: Place, unknown: Label) -> Place:
    """Finds the NEXT_HOP that `by_route` would use, even if that has not answered ARP yet."""
    route = _question(b, ip)
    b.goto(unknown, ~_ask(b, route, ip.destination, nic, unknown).among(0, _NO_NEIGHBOUR))
    address = route.destination.view(Array(U8, 16))
    return b.record(layout.NEXT_HOP, family=route.family, address=address)


def _question(b: StageBuilder, ip: Place) -> Place:
    route = b.record(_ROUTE, tos=ip.tos, protocol=ip.protocol, length=h.IP4.size)
    b.set(route.source[0], ip.source)
    return route


def of_interface(
    b: StageBuilder, interface: Place, nic: Place, unknown: Label, in_xdp: bool = False
) -> Place:
    """Finds the addresses for the interface's next hop, from the cache if it can.

    In tc, each tick's first packet goes to `unknown`, so that the kernel keeps checking the hop.
    """
    address = b.variable(U64, interface.next_hop4.address.view(BE32))
    index = (address + nic.ifindex * 7) * 2 + int(in_xdp) & layout.HOPS.capacity - 1
    hop, tick = b.lookup(layout.HOPS, index, unknown), b.tick()
    with b.when(hop.tick != tick):
        b.fill(hop, tick=tick, ifindex=0)
        route = b.record(_ROUTE, length=h.IP4.size)
        b.goto(unknown, _ask(b, route, address, nic, unknown) != 0)
        # The look-up puts a gateway there, and a next hop is to be on the link.
        b.goto(unknown, route.destination[0] != address)
        _copy_macs(b, hop.macs, route)
        b.fill(hop, address=address, ifindex=nic.ifindex)
        if not in_xdp:
            b.goto(unknown)
    b.goto(unknown, (hop.address != address) | (hop.ifindex != nic.ifindex))
    return hop.macs


def _ask(b: StageBuilder, route: Place, destination: Operand, nic: Place, unknown: Label) -> Place:
    """Gives the kernel's verdict, which is 0 if it knows the neighbour."""
    # The look-up wants a device that forwards, and the tunnel device is Flowsig's own.
    device, flags = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, unknown), b.variable(U64, 0)
    b.fill(route, family=AF_INET, ifindex=device.ifindex)
    with b.when(nic.has_xdp == layout.XdpEgress.BY_OWN_ROUTES):
        b.set(route.ifindex, nic.ifindex)
        b.set(flags, _AS_OUTPUT)
    b.set(route.destination[0], destination)
    verdict = b.call(Helper.FIB_LOOKUP, CONTEXT, Pointer(route), _ROUTE.size, flags)
    b.goto(unknown, route.ifindex != nic.ifindex)
    return verdict


def _copy_macs(b: StageBuilder, macs: Place, route: Place) -> None:
    b.set(macs.view(layout.MAC), route.destination_mac)
    b.set(macs.view(layout.MAC, layout.MAC.size), route.source_mac)
