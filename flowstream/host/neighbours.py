"""Reads the host's table of neighbours."""

import contextlib
import errno
import socket
import struct
from ipaddress import ip_address

from flowstream.host import netlink as nl
from flowstream.host.network import IpAddress

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}

_GET, _HEADER = 30, struct.Struct("B3xiHBB")
_ADDRESS, _MAC, _DEVICE = 1, 2, 8
_HAS_ANSWERED = 0x02 | 0x04 | 0x08 | 0x10
"""The states reachable, stale, delay and probe."""


def having_answered(index: int, version: int) -> list[IpAddress]:
    """Returns some of a NIC's neighbours that have answered."""
    header = _HEADER.pack(FAMILIES[version], 0, 0, 0, 0)
    return [
        ip_address(nl.attributes(each, _HEADER.size)[_ADDRESS])
        for each in nl.sample(_GET, header, nl.attribute(_DEVICE, nl.u32(index)))
        if _HEADER.unpack_from(each)[2] & _HAS_ANSWERED
    ]


def mac_of(nic: str, address: IpAddress) -> bytes:
    """Returns a neighbour's Ethernet address. Raises OSError if the host does not know it."""
    header = _HEADER.pack(FAMILIES[address.version], socket.if_nametoindex(nic), 0, 0, 0)
    with contextlib.closing(nl.Netlink()) as netlink:
        (entry,) = netlink.ask(_GET, header, nl.attribute(_ADDRESS, address.packed))
    mac = nl.attributes(entry, _HEADER.size).get(_MAC, b"")
    if len(mac) != 6:
        raise OSError(errno.EHOSTUNREACH, f"{address} has not answered on {nic}")
    return mac
