"""Builds the rows of INTERFACES, which say how a packet leaves.

Besides each share's own rows there are shared ones, which serve all shares that leave in the same
way and so stay in the CPU's cache. See `layout.DISPATCH`.
"""

import hashlib
import struct
from functools import lru_cache
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from flowstream.host.netlink import u32
from flowstream.host.network import Endpoint, IpAddress
from flowstream.maps.array_cache import CachedMap
from flowstream.programs import layout
from flowstream.refcount import RefCounter

_OUTER_TTL = 64
_TUNNEL_AT = layout.INTERFACE.offset("tunnel")
_ID_AT = _TUNNEL_AT + layout.TUNNEL_KEY.offset("id")


class InterfaceRow(NamedTuple):
    """All that an interface's row depends on, except its tunnel id and the state of the host."""

    endpoint: Endpoint
    address: bytes
    is_egress: bool
    is_wire: bool
    next_hops: tuple[IpAddress, ...]
    antispoof_set: int
    is_appliance: bool

    @property
    def key(self) -> bytes:
        return _key(self)


@lru_cache(1024)
def _key(wanted: InterfaceRow) -> bytes:
    """Hashes it to a key that outlasts restarts. The last bit sets it apart from a share's own."""
    endpoint, address, is_egress, is_wire, next_hops, antispoof_set, is_appliance = wanted
    ends = (endpoint.nic, endpoint.address, endpoint.peer or "-", address.hex(), *next_hops)
    text = f"{is_egress:d}{is_wire:d}{is_appliance:d} {antispoof_set} {' '.join(map(str, ends))}"
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return digest[:7] + bytes([digest[7] | 0x80])


class SharedInterfaces:
    """Keeps each shared row for as long as some share uses it."""

    def __init__(self, table: CachedMap) -> None:
        self._table, self._refs = table, RefCounter()
        self._rows: dict[bytes, bytes] = {}

    def write(self, wanted: InterfaceRow, holder: int, nic: int, route_mtu: int) -> bytes:
        """Writes the shared row if it has changed, and returns it."""
        key, row = wanted.key, _row(wanted, nic, route_mtu)
        self._refs.take(key, holder)
        if self._rows.get(key) != row:
            self._table[key] = self._rows[key] = row
        return row

    def release(self, wanted: InterfaceRow, holder: int) -> None:
        if self._refs.release(key := wanted.key, holder):
            self._rows.pop(key, None)
            self._table.discard(key)


@lru_cache(1024)
def _row(wanted: InterfaceRow, nic: int, route_mtu: int) -> bytes:
    endpoint = wanted.endpoint
    # The kernel sends IPv4 to a next hop of either family, but IPv6 only to one of its own.
    hops = {hop.version: _next_hop(hop) for hop in wanted.next_hops}
    return layout.INTERFACE.pack(
        address=wanted.address,
        family=endpoint.address.version,
        is_egress=wanted.is_egress,
        is_tunnel=endpoint.peer is not None,
        is_wire=wanted.is_wire,
        is_appliance=wanted.is_appliance,
        nic=nic,
        route_mtu=route_mtu,
        antispoof_set=wanted.antispoof_set,
        tunnel=_tunnel_key(endpoint.address, endpoint.peer) if endpoint.peer else b"",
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
    """Returns the row with that tunnel id filled in."""
    return row[:_ID_AT] + u32(number) + row[_ID_AT + 4 :]


def tunnel_row(row: bytes, dispatch: bytes, family: int) -> bytes:
    """Makes the row of TUNNELS for the packets that come in by this interface's tunnel."""
    key = row[_TUNNEL_AT : _TUNNEL_AT + layout.TUNNEL_KEY.size]
    is_ip6 = layout.TUNNEL_IS_IP6 * (family == 6)
    return layout.TUNNEL.pack(dispatch=dispatch, is_ip6=is_ip6, key=key)
