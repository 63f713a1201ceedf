"""Connections in a form that depends on no host's clock, hash key or table layout."""

import struct
from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from itertools import islice

import msgspec

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import index_key
from flowsig.compiler.ir.values import Place
from flowsig.pm.arguments import SECOND
from flowsig.pm.conntrack import flow_key
from flowsig.pm.conntrack import tables as t
from flowsig.pm.conntrack.tcp import State
from flowsig.pm.module import Handler, Tables
from flowsig.text import address_and_port

VERSION = 1
MAX_LISTED = 100_000

_COUNTS = struct.Struct("4Q")


class Ends(msgspec.Struct, frozen=True):
    """The addresses and ports of a connection. Both ports of an ICMP echo are its identifier."""

    client: str
    client_port: int
    server: str
    server_port: int

    def __str__(self) -> str:
        ends = ((self.client, self.client_port), (self.server, self.server_port))
        return " ".join(address_and_port(ip_address(address), port) for address, port in ends)


class Connection(msgspec.Struct, frozen=True):
    """One tracked connection. It has no sequence numbers, so once taken over it has no window."""

    protocol: int
    ends: Ends
    """The connection as the PM looks it up."""
    seconds_left: int
    state: str = State.NONE.name
    is_replied: bool = False
    is_assured: bool = False
    translated: Ends | None = None
    """The connection as it is on the PM's other side, if that differs."""
    counts: tuple[int, int, int, int] | None = None
    """Packets and bytes forward, and then back."""
    is_at_egress: bool = False
    is_inbound: bool = False

    def __str__(self) -> str:
        return f"{flow_key.protocol_name(self.protocol)} {self.ends}"


class Snapshot(msgspec.Struct, frozen=True):
    """The connections of one zone."""

    connections: tuple[Connection, ...]
    version: int = VERSION


def standing(
    tables: Tables, is_translated: bool = False, is_counted: bool = False
) -> Iterator[tuple[bytes, Connection]]:
    """Yields the PM's live connections with their keys. The flags say what an entry's data hold."""
    now = tables.now() // SECOND
    number = t.SETTING.unpack(tables.get(t.SETTINGS, index_key(tables.slot)) or b"")["zone"]
    zone = t.ZONE.unpack(tables.get(t.ZONES, index_key(number)) or bytes(t.ZONE.size))
    for at in range(zone["used"] if zone["rows"] else 0):
        slot = tables.get(t.SLOTS, t.SLOT_KEY.pack(zone=number, number=at))
        if slot and (row := tables.get(t.CONNECTIONS, key := slot[: t.KEY.size])):
            entry = t.ENTRY.unpack(row)
            if entry["slot"] == at and entry["expires"] > now:
                ends = t.KEY.unpack(key)
                other = t.TRANSLATION.unpack(entry["data"][: t.TRANSLATION.size])
                connection = Connection(
                    ends["protocol"],
                    ends_of(**ends),
                    entry["expires"] - now - 1,
                    State(entry["state"]).name,
                    bool(entry["is_replied"]),
                    bool(entry["is_assured"]),
                    ends_of(**ends | other) if is_translated else None,
                    _COUNTS.unpack(entry["data"]) if is_counted else None,
                    ends["kind"] == t.Kind.AT_EGRESS,
                    ends["kind"] == t.Kind.INBOUND,
                )
                yield key, connection


def ends_of(
    client: bytes, server: bytes, client_port: int, server_port: int, family: int, **_: object
) -> Ends:
    """Makes Ends from the fields of a key."""
    near, far = (str(flow_key.unpacked(each, family)) for each in (client, server))
    return Ends(near, client_port, far, server_port)


def packed(connection: Connection, zone: int, now: int) -> tuple[bytes, bytes]:
    """Returns a connection's key and entry.

    The entry has no edition, so its next packet is judged.
    """
    ends, other = connection.ends, connection.translated
    client = ip_address(ends.client)
    kind = t.Kind.INBOUND if connection.is_inbound else t.Kind.CONNECTION
    key = t.KEY.pack(
        client=flow_key.packed(client),
        client_port=ends.client_port,
        server=flow_key.packed(ip_address(ends.server)),
        server_port=ends.server_port,
        zone=zone,
        protocol=connection.protocol,
        family=client.version,
        kind=t.Kind.AT_EGRESS if connection.is_at_egress else kind,
    )
    data = _COUNTS.pack(*connection.counts) if connection.counts else b""
    if other:
        data = t.TRANSLATION.pack(
            server=flow_key.packed(ip_address(other.server)),
            client_port=other.client_port,
            server_port=other.server_port,
        )
    entry = t.ENTRY.pack(
        expires=now + connection.seconds_left + 1,
        since=now,
        state=State[connection.state],
        is_replied=connection.is_replied,
        is_assured=connection.is_assured,
        sides=2 * t.TCP_SIDE.pack(is_liberal=1),
        is_closing=State[connection.state] >= State.FIN_WAIT,
        data=data,
    )
    return key, entry


def take_over(b: Builder, entry: Place, now: Place) -> None:
    """Completes an entry from another replica, as `packed` does one from a snapshot."""
    b.set(entry.since, now)
    for side in (0, 1):
        b.set(entry.sides[side].is_liberal, 1)


def flusher(summary: str) -> Handler:
    """Makes a handler that forgets all of the PM's connections."""

    def flush(tables: Tables, _: str) -> None:
        for key, _connection in standing(tables):
            tables.delete(t.CONNECTIONS, key)

    return Handler(summary, act=flush)


def listing(lines: Iterable[str]) -> str:
    """Joins the first MAX_LISTED lines for a handler's output."""
    found = list(islice(lines, MAX_LISTED + 1))
    if len(found) > MAX_LISTED:
        found[-1] = f"and more than these {MAX_LISTED}"
    return "\n".join(found)
