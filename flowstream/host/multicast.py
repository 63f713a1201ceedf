"""Joins the multicast groups in which neighbours ask for claimed IPv6 addresses.

Each is an `autojoin` address, so the membership outlives the daemon, and switches hear of it.
"""

import struct
from collections.abc import Iterable
from ipaddress import IPv6Network
from socket import AF_INET6

from flowstream.host import netlink as nl
from flowstream.host.network import IpAddress, Link

_SOLICITED_NODES = IPv6Network("ff02::1:ff00:0/104")
_NEW_ADDRESS, _DEL_ADDRESS = 20, 21
_LOCAL, _FLAGS = 2, 8
_NO_DAD, _NO_PREFIX_ROUTE, _AUTOJOIN = 0x02, 0x200, 0x400


def listen_for(netlink: nl.Netlink, link: Link, claimed: Iterable[IpAddress]) -> None:
    """Joins the solicited-node groups of these addresses, and leaves all other such groups."""
    wanted = {_SOLICITED_NODES[int(each) & 0xFFFFFF] for each in claimed if each.version == 6}
    present = {each for each in link.addresses if each in _SOLICITED_NODES}
    header = struct.pack("4BI", AF_INET6, 128, 0, 0, link.index)
    flags = nl.attribute(_FLAGS, nl.u32(_NO_DAD | _NO_PREFIX_ROUTE | _AUTOJOIN))
    for group in wanted - present:
        address = nl.attribute(_LOCAL, group.packed)
        netlink.ask(_NEW_ADDRESS, header, address, flags, flags=nl.CREATE)
        link.addresses.append(group)
    for stale in present - wanted:
        netlink.ask(_DEL_ADDRESS, header, nl.attribute(_LOCAL, stale.packed), flags)
        link.addresses.remove(stale)
