"""Keeps a service's traffic within bounds: a tenant's anti-spoofing set, and a border's guard."""

import hashlib
import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from ipaddress import ip_network
from typing import NamedTuple

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import BE16, BE64, U8, U16, U32, U64, Layout, Table, TableKind
from flowsig.compiler.ir.values import Place
from flowsig.nslp.model import Direction
from flowsig.nslp.platform_api import Share
from flowsig.pattern import Pattern, Span, swapped
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP
from flowsig.pipeline.ingress import Claim
from flowsig.pipeline.plan import IpAddress, Plan, ShareInterface
from flowsig.pipeline.traffic_match import blocks_of
from flowsig.pm.classify import inline
from flowsig.pm.packet.parse import Unknown

Drop = Callable[[str], None]
"""Writes the code that drops a packet, and counts it under the given name."""

EARLY_FRAGMENTS = "early-fragments"
ANYWHERE = ("0.0.0.0/0", "::/0")
GUARDED_KEY = Layout(protocol=U16, port=U16)
ANTISPOOF = Table(
    "fs_antispoof",
    TableKind.LPM_TRIE,
    Layout(bits=U32, family=U32, antispoof_set=U64, high=BE64, low=BE64, port=BE16),
    U8,
    2**20,
)
"""The sources that an interface with that `antispoof_set` lets out."""
GUARDED = Table("fs_guarded", TableKind.HASH, GUARDED_KEY, U8, 64)
"""The tunnels' port and the control ports, to which no tenant may send."""

_FIRST_EPHEMERAL_PORT = 32768


class AntispoofSet(NamedTuple):
    """The source addresses that a tenant's packets may leave with, as keys of ANTISPOOF."""

    number: int
    """The set's id. It follows from the prefixes, so it is the same after a restart."""
    keys: frozenset[bytes]


@lru_cache(1024)
def _set_of(
    prefixes: tuple[str, ...], ports: tuple[tuple[IpAddress, Span], ...] = ()
) -> AntispoofSet:
    """Builds a set. `ports` are the ports of the host's own addresses that may be a source."""
    text = " ".join((*prefixes, *(f"{address},{low}-{high}" for address, (low, high) in ports)))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    number = int.from_bytes(digest) | 1

    def key(address: IpAddress, bits: int, port: int = 0) -> bytes:
        head = struct.pack("IIQ", 96 + 128 - address.max_prefixlen + bits, address.version, number)
        whole = head + int(address).to_bytes(16) + port.to_bytes(2)
        return whole.ljust(ANTISPOOF.key.size, b"\0")

    keys = {key(each.network_address, each.prefixlen) for each in map(ip_network, prefixes)}
    for address, span in ports:
        keys |= {
            key(address, address.max_prefixlen + 16 - free, low) for free, low in blocks_of(span)
        }
    return AntispoofSet(number, frozenset(keys))


def antispoof_set_at(
    share: Share, plan: Plan, interface: ShareInterface, claims: list[Claim]
) -> AntispoofSet | None:
    """Returns the set for one interface of a share, or None if nothing is checked there."""
    if share.prefixes is None or interface.comeback is not None:
        return None
    # A tenant needs no prefixes for a wire, nor where its traffic only goes from tunnel to tunnel.
    edges = (each for each in plan.interfaces if not (each.is_tunnel or each.comeback))
    if not share.prefixes and (share.wire or not any(edges)):
        return _set_of(ANYWHERE)
    whole = [str(each.address) for each in claims if each.ports is None]
    if interface.is_tunnel and not any(
        e.is_border and e.interface == interface.name for e in share.tunnels
    ):
        # The platform at which they leave the route has checked these against its pool.
        whole += (each.address for each in share.claims if each.side is Direction.EGRESS)
    ports = {
        (each.address, span): None
        for each in claims
        if each.is_source and interface.is_egress
        for _, span in sorted(each.ports or ())
    }
    return _set_of((*share.prefixes, *whole), tuple(ports))


def guarded_keys(tunnel_port: int, control_ports: Iterable[int]) -> set[bytes]:
    """Returns the keys of GUARDED for a platform's own ports."""
    ports = [(UDP, tunnel_port), *((each, port) for port in control_ports for each in (TCP, UDP))]
    return {GUARDED_KEY.pack(protocol=each, port=port) for each, port in ports}


def confine(b: Builder, packet: Place, interface: Place, drop: Drop) -> None:
    """Writes the code that drops a tenant's packet with a foreign source or for a guarded port.

    `interface` is a row that has `antispoof_set` and `is_egress`.
    """
    flow = packet.flow
    with b.when(
        (interface.antispoof_set != 0) & (flow.family != 0) & (packet.finds_neighbour == 0)
    ) as done:
        key, header = b.record(ANTISPOOF.key), flow.transport.view(h.TCP_HEADER)
        b.fill(
            key,
            bits=8 * (key.type_.size - 4),
            family=flow.family,
            antispoof_set=interface.antispoof_set,
        )
        b.fill(key, high=flow.source.high, low=flow.source.low)
        with b.when(flow.protocol.among(TCP, UDP)):
            b.set(key.port, header.ports.source)
        with b.when(flow.protocol.among(ICMP, ICMP6)):
            b.set(key.port, flow.transport.view(h.ICMP_HEADER).rest >> 16)
        with b.when(interface.is_egress == 0):
            b.fill(key, high=flow.destination.high, low=flow.destination.low)
        with b.block() as inside:
            with b.block() as foreign:
                b.lookup(ANTISPOOF, key, foreign)
                b.goto(inside)
            drop("foreign-source")
        port = header.ports.destination
        b.lookup(GUARDED, b.record(GUARDED_KEY, protocol=flow.protocol, port=port), done)
        # A client may have drawn a control port's number as its own, and must get its replies.
        opens = (flow.protocol == TCP) & (header.flags & (h.TCP_SYN | h.TCP_ACK) == h.TCP_SYN)
        b.goto(done, (interface.is_egress == 0) & (port >= _FIRST_EPHEMERAL_PORT) & ~opens)
        drop("guarded-port")


def drop_unreadable(b: Builder, packet: Place, drop: Drop) -> None:
    """Writes the code that drops a packet whose headers could not be read."""
    with b.when(packet.unknown != Unknown.NOTHING):
        with b.when(packet.fragment_offset != 0):
            drop(EARLY_FRAGMENTS)
        drop("malformed")


def guard_border(b: Builder, flow: Place, allowed: Pattern, is_return: bool, drop: Drop) -> None:
    """Writes the code that drops what another domain sends beyond the agreed traffic."""
    with b.block(), b.when(~inline.condition(b, flow, swapped(allowed) if is_return else allowed)):
        drop("foreign-source")
