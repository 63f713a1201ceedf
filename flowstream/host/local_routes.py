"""Follows the local routing table: broadcast, anycast, and what `ip route add local` made.

To list these routes, the kernel walks the main table too, which may hold a million. So they are
listed once, and then follow the kernel's events.
"""

import struct
from collections.abc import Iterable
from ipaddress import ip_address
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from flowsig.pipeline.plan import IpAddress
from flowstream.host import netlink as nl

LOCAL_TABLE = 255

_DESTINATION, _DEVICE = 1, 4
_LOCAL, _BROADCAST, _ANYCAST = 2, 3, 4
_BY_KERNEL = 2
_UP = 1


class _Route(NamedTuple):
    address: IpAddress
    length: int
    device: int
    kind: int
    is_automatic: bool
    """The kernel made it for an address."""


class LocalRoutes:
    def __init__(self, netlink: nl.Netlink) -> None:
        self._netlink = netlink
        self._routes: set[_Route] = set()
        self.read()

    def prefixes(self) -> set[tuple[IpAddress, int]]:
        return {(each.address, each.length) for each in self._routes}

    def read(self) -> None:
        header = nl.ROUTE.pack(0, 0, 0, 0, LOCAL_TABLE, 0, 0, 0, 0)
        self._routes = set(filter(None, map(_route, self._netlink.dump(nl.GET_ROUTE, header))))

    def follow(self, events: Iterable[tuple[int, bytes]]) -> None:
        if not all(self._follow(*each) for each in events):
            self.read()

    def _follow(self, kind: int, message: bytes) -> bool:
        """Applies an event. Returns False if it leaves a manually added route in doubt."""
        if kind in (nl.NEW_ROUTE, nl.DEL_ROUTE):
            if (route := _route(message)) and route.is_automatic:
                (self._routes.add if kind == nl.NEW_ROUTE else self._routes.discard)(route)
            return bool(nl.ROUTE.unpack_from(message)[5] == _BY_KERNEL)
        # IPv4 tells of no route that goes with its device, or with the device's last address.
        if kind in (nl.NEW_LINK, nl.DEL_LINK):
            family, _, device, flags, _ = nl.LINK.unpack_from(message)
            # An event with a family is a bridge's, about its port.
            if family or (kind == nl.NEW_LINK and flags & _UP):
                return True
            self._routes = {
                each
                for each in self._routes
                if not (each.is_automatic and each.device == device)
                or (each.kind == _LOCAL and kind == nl.NEW_LINK)
            }
        elif kind == nl.DEL_ADDRESS:
            (device,) = struct.unpack_from("I", message, 4)
        else:
            return True
        return all(each.is_automatic or each.device != device for each in self._routes)


def _route(message: bytes) -> _Route | None:
    family, length, _, _, table, protocol, _, kind, _ = nl.ROUTE.unpack_from(message)
    if family not in (AF_INET, AF_INET6) or table != LOCAL_TABLE:
        return None
    found = nl.attributes(message, nl.ROUTE.size)
    address = ip_address(found.get(_DESTINATION, bytes(4 if family == AF_INET else 16)))
    is_automatic = protocol == _BY_KERNEL
    # The host's addresses themselves are read with its links.
    is_an_address = is_automatic and kind == _LOCAL and length == address.max_prefixlen
    if is_an_address or kind not in (_LOCAL, _BROADCAST, _ANYCAST):
        return None
    return _Route(address, length, nl.number(found.get(_DEVICE, b"")), kind, is_automatic)
