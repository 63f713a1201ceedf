"""A veth pair without offloads. A joined packet that goes in at one end comes out as segments.

The kernel cannot segment a packet that is in two tunnels, and a program cannot segment at all. So
another tunnel's traffic passes here on its way into an encrypted one, which has no VXLAN device.
"""

from flowstream.host import ethtool, tunnel_device
from flowstream.host import netlink as nl
from flowstream.host.network import (
    IFLA_IFNAME,
    IFLA_LINKINFO,
    IFLA_MTU,
    INFO_DATA,
    INFO_KIND,
    UP,
    Link,
    Network,
)

ENTRY, EXIT = "flowsigs0", "flowsigs1"

_PEER, _MTU = 1, 2**16 - 1


def make(network: Network) -> tuple[Link, Link]:
    """Returns the two ends, made if need be. A new pair is down, so that it can be hooked first."""
    if ENTRY not in network.links:
        kind = nl.attribute(INFO_KIND, b"veth")
        peer = nl.attribute(INFO_DATA, nl.attribute(_PEER, _end(EXIT)))
        details = nl.attribute(IFLA_LINKINFO, kind, peer)
        network.netlink.ask(nl.NEW_LINK, _end(ENTRY), details, flags=nl.CREATE | nl.EXCLUSIVE)
        network.read()
    ends = network.links[ENTRY], network.links[EXIT]
    if not ends[0].flags & UP:
        ethtool.switch(ENTRY, ethtool.TX_CHECKSUMS, False)
        for each in ends:
            tunnel_device.keep_without_address(network, each)
    return ends


def remove(network: Network) -> None:
    if (link := network.links.get(ENTRY)) and link.kind == "veth":
        network.netlink.ask(nl.DEL_LINK, nl.LINK.pack(0, 0, link.index, 0, 0))
        network.read()


def _end(name: str) -> bytes:
    named = nl.attribute(IFLA_IFNAME, name.encode(), b"\0")
    return nl.LINK.pack(0, 0, 0, 0, 0) + named + nl.attribute(IFLA_MTU, nl.u32(_MTU))
