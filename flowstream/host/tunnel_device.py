"""The one VXLAN device. It collects metadata, so the programs choose each packet's tunnel."""

import errno
import socket

from flowsig.pipeline.errors import Refusal
from flowstream.host import ethtool
from flowstream.host import netlink as nl
from flowstream.host.network import (
    IFLA_IFNAME,
    IFLA_LINKINFO,
    IFLA_MTU,
    INFO_DATA,
    INFO_KIND,
    VXLAN_PORT,
    Link,
    Network,
)

DEVICE = "flowsig0"

_NO_ARP = 0x80
_LEARNING, _COLLECT_METADATA = 7, 25
_AF_SPEC, _ADDRESS_GENERATION, _NONE = 26, 8, b"\1"
_INET_CONF = _FORWARDING = 1
_MTU = 65000


def check(network: Network, port: int) -> Link | None:
    """Returns the device if it is as it should be. Raises Refusal if it could not be made."""
    link = network.links.get(DEVICE)
    if link is not None and link.kind != "vxlan":
        raise Refusal(f"Flowsig needs the device name {DEVICE}, which another device has")
    if link is not None and link.udp_port == port:
        return link
    _check_free(network, port)
    return None


def make(network: Network, port: int) -> Link:
    """Returns the device, made if need be. A new one is down, so that it can be hooked first."""
    if link := check(network, port):
        _keep_gro_on()
        return link
    remove(network)
    options = nl.attribute(
        INFO_DATA,
        nl.attribute(_COLLECT_METADATA, b"\1"),
        nl.attribute(_LEARNING, b"\0"),
        nl.attribute(VXLAN_PORT, port.to_bytes(2)),
    )
    try:
        network.netlink.ask(
            nl.NEW_LINK,
            nl.LINK.pack(0, 0, 0, _NO_ARP, _NO_ARP),
            nl.attribute(IFLA_IFNAME, DEVICE.encode(), b"\0"),
            nl.attribute(IFLA_MTU, nl.u32(_MTU)),
            nl.attribute(IFLA_LINKINFO, nl.attribute(INFO_KIND, b"vxlan"), options),
            flags=nl.CREATE | nl.EXCLUSIVE,
        )
    except OSError as error:
        raise Refusal(f"cannot make the VXLAN device {DEVICE}: {error.strerror}") from None
    network.read()
    link = network.links[DEVICE]
    keep_without_address(network, link)
    return link


def remove(network: Network) -> None:
    """Deletes the device, unless one of another kind has its name."""
    link = network.links.get(DEVICE)
    if link is not None and link.kind == "vxlan":
        network.netlink.ask(nl.DEL_LINK, nl.LINK.pack(0, 0, link.index, 0, 0))
        del network.links[DEVICE]


def keep_without_address(network: Network, link: Link) -> None:
    """Keeps the kernel from giving one of Flowsig's devices an IPv6 link-local address."""
    mode = nl.attribute(socket.AF_INET6, nl.attribute(_ADDRESS_GENERATION, _NONE))
    try:
        header = nl.LINK.pack(0, 0, link.index, 0, 0)
        network.netlink.ask(nl.NEW_LINK, header, nl.attribute(_AF_SPEC, mode))
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:
            raise


def let_forward(network: Network, link: Link) -> None:
    """Turns IPv4 forwarding on for the device, so that programs may look routes up as from it."""
    setting = nl.attribute(_INET_CONF, nl.attribute(_FORWARDING, nl.u32(1)))
    header, family = nl.LINK.pack(0, 0, link.index, 0, 0), nl.attribute(socket.AF_INET, setting)
    network.netlink.ask(nl.NEW_LINK, header, nl.attribute(_AF_SPEC, family))
    link.forwards = (4, *link.forwards)


def _keep_gro_on() -> None:
    """Only GRO finds the inner TCP header, and newer kernels drop a GSO packet that has none."""
    ethtool.switch(DEVICE, ethtool.GRO, True)


def _check_free(network: Network, port: int) -> None:
    holder = next(
        (f"the device {each.name}" for each in network.links.values() if each.udp_port == port), ""
    )
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                holder = holder or f"another program (see `ss -ulpn sport = :{port}`)"
    if holder:
        raise Refusal(
            f"UDP port {port}, for VXLAN, is taken by {holder}; "
            "set another vxlan-port in [flowstream], the same on every platform"
        )
