"""Builds the rows of INTERFACES, which say how a packet leaves.

Besides each share's own rows there are shared ones, which serve all shares that leave in the same
way and so stay in the CPU's cache. See `layout.DISPATCH`.
"""

import hashlib
import struct
from functools import lru_cache
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from flowsig.pipeline.routing import tunnel_overhead
from flowstream.host.netlink import number
from flowstream.host.network import Endpoint, IpAddress
from flowstream.maps.array_cache import CachedMap
from flowstream.programs import layout
from flowstream.programs.enums import Encapsulation, Spreading
from flowstream.refcount import RefCounter

_OUTER_TTL = 64
_ID_AT = layout.INTERFACE.offset("tunnel") + layout.TUNNEL_KEY.offset("id")
_SECRET_AT = layout.INTERFACE.offset("secret")


class InterfaceRow(NamedTuple):
    """All that an interface's row depends on, but its tunnel's id and secret, and the host."""

    endpoint: Endpoint
    address: bytes
    is_egress: bool
    is_wire: bool
    next_hops: tuple[IpAddress, ...]
    antispoof_set: int
    is_appliance: bool
    keeps_addresses: bool
    """It has a sealed tunnel, whose secret goes into tags."""
    choice: int = 0
    rank: int = 0
    spreading: Spreading = Spreading.NONE
    """These three are for a tunnel to several replicas; see `layout.INTERFACE`."""
    siblings: int = 0
    """With `spreading`, it is for an outer interface of an end that has active replicas."""

    @property
    def key(self) -> bytes:
        return _key(self)


@lru_cache(1024)
def _key(wanted: InterfaceRow) -> bytes:
    """Hashes it to a key that outlasts restarts. The last bit sets it apart from a share's own."""
    endpoint, address, is_egress, is_wire, next_hops, antispoof_set, is_appliance, keeps = wanted[
        :8
    ]
    ends = (endpoint.nic, endpoint.address, endpoint.peer or "-", address.hex(), *next_hops)
    kind = f"{is_egress:d}{is_wire:d}{is_appliance:d}" + "k" * keeps
    kind += f" {wanted.choice} {wanted.rank} {wanted.spreading:d}" * bool(
        wanted.choice or wanted.rank
    )
    kind += f" {wanted.siblings} {wanted.spreading:d}" * bool(wanted.siblings)
    text = " ".join(map(str, (kind, antispoof_set, *ends, *(endpoint.carrier or ()))))
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return digest[:7] + bytes([digest[7] | 0x80])


class Path(NamedTuple):
    """What an interface's row depends on in the host. `nic` and `carrier` are rows of NICS."""

    nic: int
    route_mtu: int
    encapsulation: Encapsulation
    port: int
    carrier: int


class SharedInterfaces:
    """Keeps each shared row for as long as some share uses it."""

    def __init__(self, table: CachedMap) -> None:
        self._table, self._refs = table, RefCounter()
        self._rows: dict[bytes, bytes] = {}

    def write(self, wanted: InterfaceRow, holder: int, path: Path) -> bytes:
        """Writes the shared row if it has changed, and returns it."""
        key, row = wanted.key, _row(wanted, path)
        self._refs.take(key, holder)
        if self._rows.get(key) != row:
            self._table[key] = self._rows[key] = row
        return row

    def release(self, wanted: InterfaceRow, holder: int) -> None:
        if self._refs.release(key := wanted.key, holder):
            self._rows.pop(key, None)
            self._table.discard(key)


@lru_cache(1024)
def _row(wanted: InterfaceRow, path: Path) -> bytes:
    endpoint = wanted.endpoint
    ends = endpoint.carrier or endpoint
    family = ends.peer.version if ends.peer else 0
    # The kernel sends IPv4 to a next hop of either family, but IPv6 only to one of its own.
    hops = {hop.version: _next_hop(hop) for hop in wanted.next_hops}
    return layout.INTERFACE.pack(
        address=wanted.address,
        family=endpoint.address.version,
        is_egress=wanted.is_egress,
        is_wire=wanted.is_wire,
        is_appliance=wanted.is_appliance,
        outer_family=family,
        keeps_addresses=wanted.keeps_addresses,
        overhead=family and tunnel_overhead(family, wanted.keeps_addresses),
        path=number(wanted.key),
        choice=wanted.choice,
        rank=wanted.rank,
        siblings=wanted.siblings,
        spreading=wanted.spreading,
        antispoof_set=wanted.antispoof_set,
        tunnel=_tunnel_key(ends.address, ends.peer) if ends.peer else b"",
        next_hop4=hops.get(4) or hops.get(6, b""),
        next_hop6=hops.get(6, b""),
        **path._asdict(),
    )


def _tunnel_key(local: IpAddress, peer: IpAddress) -> bytes:
    remote_end, local_end = (
        each.packed if each.version == 6 else struct.pack("I", int(each)) for each in (peer, local)
    )
    return layout.TUNNEL_KEY.pack(remote=remote_end, local=local_end, ttl=_OUTER_TTL)


def _next_hop(address: IpAddress) -> bytes:
    family = AF_INET if address.version == 4 else AF_INET6
    return layout.NEXT_HOP.pack(family=family, address=address.packed)


def with_tunnel(row: bytes, tunnel_id: int, secret: int) -> bytes:
    """Returns a shared row with what is the share's own filled in."""
    own = bytearray(row)
    struct.pack_into("I", own, _ID_AT, tunnel_id)
    struct.pack_into("Q", own, _SECRET_AT, secret)
    return bytes(own)


def tunnel_row(row: bytes, dispatch: bytes) -> bytes:
    """Makes the row of TUNNELS for the packets that come in by this interface's tunnel."""
    fields = layout.INTERFACE.unpack(row)
    same = {each: fields[each] for each in ("secret", "carrier", "outer_family", "encapsulation")}
    return layout.TUNNEL.pack(dispatch=dispatch, key=fields["tunnel"], **same)


@lru_cache(1024)
def ends_key(endpoint: Endpoint, tunnel_id: int) -> bytes:
    """Makes the key of MORE_TUNNELS for a tunnel with these ends."""
    ends = endpoint.carrier or endpoint
    assert ends.peer is not None
    fields = layout.TUNNEL_KEY.unpack(_tunnel_key(ends.address, ends.peer))
    return layout.ENDS_KEY.pack(remote=fields["remote"], local=fields["local"], id=tunnel_id)
