"""The host's IPsec policies. A tunnel that one covers must pass the IP stack, to be encrypted."""

import contextlib
import struct
from ipaddress import IPv4Network, IPv6Network, ip_network
from socket import AF_INET, AF_INET6

from flowsig.pipeline.plan import IpAddress
from flowstream.host import netlink as nl

_NETLINK_XFRM, _POLICY_EVENTS, _GET_POLICY = 6, 4, 21
_POLICY = struct.Struct("16s16s8xHBB116xB")
"""xfrm_userpolicy_info: the selector's ends, family and prefix lengths, and the direction."""
_FIRST_SOCKET_DIRECTION = 3
_ADDRESS_SIZES = {AF_INET.value: 4, AF_INET6.value: 16}


class Policies:
    """The addresses that the policies select, kept up to date by `catch_up`."""

    def __init__(self) -> None:
        self._selectors: list[tuple[IPv4Network | IPv6Network, ...]] = []
        self.events: nl.Netlink | None = None
        try:
            self.events = nl.Netlink([_POLICY_EVENTS], _NETLINK_XFRM)
        except OSError:
            # A kernel without this interface can be given no policy.
            return
        self._read()

    def cover(self, one: IpAddress, other: IpAddress) -> bool:
        """Whether a policy selects packets between the two, in either direction."""
        return any(
            (one in source and other in destination) or (other in source and one in destination)
            for destination, source in self._selectors
        )

    def catch_up(self) -> bool:
        """Reads the policies again if any has changed, and returns whether one has."""
        if self.events is None or self.events.events() == []:
            return False
        self._read()
        return True

    def close(self) -> None:
        if self.events is not None:
            self.events.close()

    def _read(self) -> None:
        self._selectors = []
        with contextlib.closing(nl.Netlink(protocol=_NETLINK_XFRM)) as netlink:
            messages = netlink.dump(_GET_POLICY)
        for message in messages:
            destination, source, family, *bits, direction = _POLICY.unpack_from(message)
            if direction < _FIRST_SOCKET_DIRECTION and (size := _ADDRESS_SIZES.get(family)):
                ends = zip((destination, source), bits, strict=True)
                networks = (ip_network((each[:size], n), strict=False) for each, n in ends)
                self._selectors.append(tuple(networks))
