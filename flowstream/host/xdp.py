"""Puts the XDP dispatcher into a NIC's driver, and takes it out."""

import contextlib

from flowsig.bpf import programs
from flowsig.bpf.programs import Program
from flowstream.host import ethtool
from flowstream.host import netlink as nl
from flowstream.host.network import IFLA_XDP, Link

DISPATCHER = "flowsig_xdp"

_FD, _FLAGS, _IN_DRIVER, _NONE = 1, 3, 1 << 2, 2**32 - 1
_GENERIC, _CONTROL, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
_GET_DEVICE, _IFINDEX, _FEATURES = 1, 1, 3
_REDIRECTS, _SENDS = 2, 4
_ABLE_DRIVERS = (
    *("atlantic", "bnxt_en", "ena", "hv_netvsc", "i40e", "ice", "igb", "igc", "ixgbe", "mana"),
    *("mlx5_core", "qede", "sfc", "sfc_siena", "st_gmac", "tun", "veth", "vif", "virtio_net"),
)
"""Before Linux 6.3 a driver cannot be asked. In 6.1 these both redirect frames and send such."""


def attach(netlink: nl.Netlink, link: Link, program: Program) -> str:
    """Attaches the program in the driver. Returns the cause of a failure, or ""."""
    if link.xdp_program == program.number:
        return ""
    if cause := obstacle(link):
        return cause
    try:
        _set(netlink, link, program.descriptor)
    except OSError as error:
        return f"the driver of {link.name} refuses XDP: {error.strerror}"
    link.xdp_program = program.number
    return ""


def obstacle(link: Link) -> str:
    """Returns why the NIC cannot have the dispatcher, as far as that shows without a trial."""
    try:
        if link.xdp_program and not _is_ours(link):
            return f"{link.name} has another XDP program"
        if not _features(link) & _REDIRECTS:
            return f"the driver of {link.name} is not known to redirect frames in XDP"
        # A veth's tag is hidden by its other end, whatever this one says.
        if link.kind != "veth" and ethtool.strips_tags(link.name):
            return f"{link.name} hides VLAN tags from XDP: `ethtool -K {link.name} rxvlan off`"
    except OSError as error:
        return f"the driver of {link.name} cannot be asked about XDP: {error.strerror}"
    return ""


def can_send(link: Link) -> bool:
    """Whether the NIC can send what XDP redirects to it. Some can only with a program attached."""
    try:
        return bool(_features(link) & _SENDS)
    except OSError:
        return False


def _features(link: Link) -> int:
    with contextlib.closing(nl.Netlink(protocol=_GENERIC)) as netlink:
        try:
            name = nl.attribute(_FAMILY_NAME, b"netdev\0")
            (family,) = netlink.ask(_CONTROL, bytes((_GET_FAMILY, 1, 0, 0)), name)
        except FileNotFoundError:
            return (_REDIRECTS | _SENDS) * (ethtool.driver(link.name) in _ABLE_DRIVERS)
        (device,) = netlink.ask(
            nl.number(nl.attributes(family, 4)[_FAMILY_ID]),
            bytes((_GET_DEVICE, 1, 0, 0)),
            nl.attribute(_IFINDEX, nl.u32(link.index)),
        )
    return nl.number(nl.attributes(device, 4)[_FEATURES])


def detach(netlink: nl.Netlink, link: Link) -> None:
    if link.xdp_program and _is_ours(link):
        _set(netlink, link, _NONE)
        link.xdp_program = 0


def _is_ours(link: Link) -> bool:
    with contextlib.suppress(FileNotFoundError), programs.by_number(link.xdp_program) as program:
        return program.name == DISPATCHER
    return False


def _set(netlink: nl.Netlink, link: Link, descriptor: int) -> None:
    options = nl.attribute(_FD, nl.u32(descriptor)) + nl.attribute(_FLAGS, nl.u32(_IN_DRIVER))
    netlink.ask(nl.NEW_LINK, nl.LINK.pack(0, 0, link.index, 0, 0), nl.attribute(IFLA_XDP, options))
