"""Finds the tunnels whose underlay has no room for a seal in VLAN tags.

Over IPv4, and inside WireGuard, what does not fit goes in outer fragments. Over IPv6 it cannot.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flowsig.fpr import protection
from flowsig.fpr.share import is_wire, keeps_addresses
from flowsig.nslp.model import ActionKind, Direction, Fpr, Fpro, Outlet

_OPEN_OVERHEAD, _SEALED_OVERHEAD = 70, 86
_OWN_TAG = 4
"""A NIC takes a frame with one VLAN tag on top of its MTU."""
_MIN_IPV6_MTU = 1280


class Place(NamedTuple):
    """An outlet, and the platform that has it."""

    platform: str
    outlet: Outlet


class Shortfall(NamedTuple):
    """A tunnel that would lose packets if it were sealed."""

    place: Place
    mtu: int
    needed: int

    def __str__(self) -> str:
        platform, outlet = self.place
        return (
            f"sealed, the tunnel from {platform} to {outlet.peer} needs an MTU of {self.needed} "
            f"on {outlet.nic} and has {self.mtu}; raise it, or set encrypt"
        )


def tunnels_at_risk(fpr: Fpr) -> list[Place]:
    """Lists the ends of the tunnels that would carry tags over IPv6, and in the clear."""
    tagged = _clear_tunnels(fpr) if keeps_addresses(fpr) else ()
    return [each for each in tagged if ":" in each.outlet.peer]


def to_measure(fpr: Fpr) -> list[Place]:
    """Lists the places whose MTUs `shortfalls` needs. For most routes there are none."""
    tunnels = tunnels_at_risk(fpr)
    return [*tunnels, *_outer_nics(fpr)] if tunnels else []


def shortfalls(fpr: Fpr, mtus: Mapping[Place, int]) -> Iterator[Shortfall]:
    """Yields each tunnel that a seal would harm. An MTU that is unknown is left out or is 0.

    A wire cannot tell its senders a size, so any frame that its NICs take must fit. A routed
    service can, so it is harmed only where the seal is what keeps full-size packets or IPv6 out.
    """
    full = min(filter(None, (mtus.get(each) for each in _outer_nics(fpr))), default=0)
    for place in tunnels_at_risk(fpr):
        mtu = mtus.get(place, 0)
        if is_wire(fpr):
            sizes = [full + _OWN_TAG] if full and mtu else []
        else:
            sizes = [each for each in (full, _MIN_IPV6_MTU) if 0 < each <= mtu - _OPEN_OVERHEAD]
        if sizes and (needed := max(sizes) + _SEALED_OVERHEAD) > mtu:
            yield Shortfall(place, mtu, needed)


def _clear_tunnels(fpr: Fpr) -> Iterator[Place]:
    def place(fpro: Fpro, interface: str, peer: str) -> Place:
        own = fpro.interface(interface)
        return Place(fpro.platform.name, Outlet(own.nic, own.address, peer))

    for near, far in zip(fpr.fpros, fpr.fpros[1:], strict=False):
        for action in near.actions_of(ActionKind.TUN_DOWNSTREAM):
            if not protection.is_encrypted(fpr, action):
                ours, theirs = action.interface, action.other_interface
                yield place(near, ours, far.interface(theirs).address)
                yield place(far, theirs, near.interface(ours).address)


def _outer_nics(fpr: Fpr) -> Iterator[Place]:
    """Yields the NICs by which traffic enters and leaves the route."""
    for fpro, side in ((fpr.fpros[0], Direction.INGRESS), (fpr.fpros[-1], Direction.EGRESS)):
        borders = {each.interface for each in fpro.actions_of(ActionKind.TUN_BORDER)}
        for interface in fpro.interfaces:
            if interface.direction is side and interface.name not in borders:
                yield Place(fpro.platform.name, Outlet(interface.nic, interface.address))
