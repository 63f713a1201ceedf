"""Rows of DOORS. A common one serves all shares that leave the same way; see `tables.WAY`."""

from __future__ import annotations

import hashlib
import struct
from functools import lru_cache
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from flowstream.host.netlink import u32
from flowstream.host.network import Anchor, IpAddress
from flowstream.maps.array_cache import Fronted
from flowstream.programs import layout

_OUTER_TTL = 64
_TUNNEL_AT = layout.DOOR.offset("tunnel")
_ID_AT = _TUNNEL_AT + layout.TUNNEL_KEY.offset("id")


class Outlet(NamedTuple):
    """All that a door's row depends on, but for its tunnel id and the state of the host."""

    anchor: Anchor
    address: bytes
    is_egress: bool
    is_wire: bool
    next_hops: tuple[IpAddress, ...]
    fence: int
    is_appliance: bool

    @property
    def key(self) -> bytes:
        return _key(self)


@lru_cache(1024)
def _key(outlet: Outlet) -> bytes:
    """The same after a restart. Its last bit keeps it apart from the keys of shares' own rows."""
    digest = hashlib.blake2b(repr(outlet).encode(), digest_size=8).digest()
    return digest[:7] + bytes([digest[7] | 0x80])


class CommonDoors:
    def __init__(self, table: Fronted) -> None:
        self._table = table
        self._holders: dict[bytes, set[int]] = {}
        self._rows: dict[bytes, bytes] = {}

    def write(self, outlet: Outlet, holder: int, nic: int, route_mtu: int) -> bytes:
        """Returns the row."""
        key, row = outlet.key, _row(outlet, nic, route_mtu)
        self._holders.setdefault(key, set()).add(holder)
        if self._rows.get(key) != row:
            self._table[key] = row
            self._rows[key] = row
        return row

    def release(self, outlet: Outlet, holder: int) -> None:
        key = outlet.key
        holders = self._holders.get(key, set())
        holders.discard(holder)
        if not holders:
            self._holders.pop(key, None)
            self._rows.pop(key, None)
            self._table.discard(key)


@lru_cache(1024)
def _row(outlet: Outlet, nic: int, route_mtu: int) -> bytes:
    anchor = outlet.anchor
    # The kernel sends IPv4 to a next hop of either family, but IPv6 only to one of its own.
    hops = {hop.version: _next_hop(hop) for hop in outlet.next_hops}
    return layout.DOOR.pack(
        address=outlet.address,
        family=anchor.address.version,
        is_egress=outlet.is_egress,
        is_tunnel=anchor.peer is not None,
        is_wire=outlet.is_wire,
        is_appliance=outlet.is_appliance,
        nic=nic,
        route_mtu=route_mtu,
        fence=outlet.fence,
        tunnel=_tunnel_key(anchor.address, anchor.peer) if anchor.peer else b"",
        next_hop4=hops.get(4) or hops.get(6, b""),
        next_hop6=hops.get(6, b""),
    )


def _tunnel_key(local: IpAddress, peer: IpAddress) -> bytes:
    remote_end, local_end = (
        each.packed if each.version == 6 else struct.pack("I", int(each)) for each in (peer, local)
    )
    return layout.TUNNEL_KEY.pack(remote=remote_end, local=local_end, ttl=_OUTER_TTL)


def _next_hop(address: IpAddress) -> bytes:
    family = AF_INET if address.version == 4 else AF_INET6
    return layout.NEXT_HOP.pack(family=family, address=address.packed)


def with_tunnel_id(row: bytes, number: int) -> bytes:
    return row[:_ID_AT] + u32(number) + row[_ID_AT + 4 :]


def tunnel_row(door_row: bytes, way: bytes, family: int) -> bytes:
    """Of TUNNELS, for the same tunnel."""
    key = door_row[_TUNNEL_AT : _TUNNEL_AT + layout.TUNNEL_KEY.size]
    return layout.TUNNEL.pack(way=way, is_ip6=layout.TUNNEL_IS_IP6 * (family == 6), key=key)
