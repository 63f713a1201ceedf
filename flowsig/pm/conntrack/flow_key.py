"""A flow's key, in the kernel and in text; and what tables of flows have in common."""

import struct
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv6Address

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Lookup
from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout, Table, TableKind
from flowsig.compiler.ir.values import SEGMENT_SIZE, Condition, Operand, Place, Row, Value
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP, WITH_PORTS
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, Tables
from flowsig.pm.packet.parse import ADDRESS, Unknown
from flowsig.text import address_and_port

DEFAULT_CAPACITY = 65536
MAX_FLOWS = 1 << 22
MAX_LISTED = 10_000

KEY = Layout(
    client=ADDRESS, server=ADDRESS, client_port=U16, server_port=U16, protocol=U8, family=U8
)
"""A flow's key. The client is on the ingress's side. Both ports of an ICMP echo are its id."""

SWEEP = Table("sweep", TableKind.ARRAY, U32, U64, 1)
"""When a periodic task may next read its whole table."""
FIRST = bytes(U32.size)
"""The key of an array's first row."""

Address = IPv4Address | IPv6Address

_NAMES = {TCP: "tcp", UDP: "udp", ICMP: "icmp", ICMP6: "icmp6"}
_HALVES = struct.Struct("QQ")
_ODD = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)
SWEEP_PAUSE_NS_A_ROW = 50_000


def capacity(args: a.Arguments, default: int = DEFAULT_CAPACITY) -> int:
    """Reads the CAPACITY keyword: how many flows a PM's table holds."""
    return args.get("CAPACITY", a.integer(1, MAX_FLOWS), default)


def has_ports(packet: Place) -> Condition:
    """Tests whether the packet's protocol has ports, and they could be read."""
    protocols = (UDP, TCP, *sorted(WITH_PORTS - {TCP, UDP}))
    return packet.flow.protocol.among(*protocols) & (packet.unknown == Unknown.NOTHING)


def opens(packet: Place) -> Condition:
    """Tests for the first segment of a TCP connection."""
    flags = packet.flow.transport.view(h.TCP_HEADER).flags
    is_own = (packet.protocol == TCP) & (packet.fragment_offset == 0)
    return is_own & (flags & (h.TCP_SYN | h.TCP_ACK) == h.TCP_SYN)


def set_ports(b: Builder, packet: Place, source: Place, destination: Place) -> None:
    """Copies the flow's ports to two places, which stay as they are if it has none."""
    flow = packet.flow
    ports, icmp = flow.transport.view(h.PORTS), flow.transport.view(h.ICMP_HEADER)
    with b.block() as done:
        with b.when(has_ports(packet)):
            b.set(source, ports.source)
            b.set(destination, ports.destination)
            b.goto(done)
        b.goto(done, packet.unknown != Unknown.NOTHING)
        for protocol, kinds in h.ECHOES.items():
            with b.when((flow.protocol == protocol) & icmp.type.among(*kinds)):
                b.set(source, icmp.rest >> 16)
                b.set(destination, icmp.rest >> 16)


def set_key(b: Builder, key: Place, packet: Place, is_return: bool) -> None:
    """Fills in a KEY from the packet, so that both directions of a flow get the same."""
    flow, ports = packet.flow, (key.client_port, key.server_port)
    b.set(key.view(U64, KEY.offset("client_port")), 0)
    b.set(key.server if is_return else key.client, flow.source)
    b.set(key.client if is_return else key.server, flow.destination)
    b.fill(key, protocol=flow.protocol, family=flow.family)
    set_ports(b, packet, ports[is_return], ports[not is_return])


def row_of(b: Builder, table: Table, key: Place, make: Callable[[], None], absent: Label) -> Place:
    """Looks the row up. If it is missing, `make` writes the code that may put it there."""
    new, found = Label(), Label()
    row = b.lookup(table, key, new)
    b.goto(found)
    b.mark(new)
    with b.block():
        make()
    assert isinstance(row.root_, Row)
    b.emit(Lookup(b.aliases.get(table, table), key, row.root_, absent))
    b.mark(found)
    return row


def hashed(b: Builder, words: Iterable[Operand], seed: int = 0) -> Value:
    """Hashes words to 32 bits, the same on every platform. It spreads flows, and is no secret."""
    mixed = b.variable(U64, seed)
    for word in words:
        b.set(mixed, (mixed >> 32 ^ mixed ^ word) * _ODD[0])
    b.set(mixed, (mixed >> 32 ^ mixed) * _ODD[1])
    return mixed >> 32


def count(b: Builder, counts: Place, packet: Place) -> None:
    """Adds the packet to `counts.packets` and `counts.bytes`.

    A GSO packet counts as its segments.
    """
    with b.block():
        packets, size = b.variable(U64, 1), b.variable(U64, packet.length)
        with b.when((SEGMENT_SIZE != 0) & (packet.payload_at > packet.network_at)):
            headers = packet.payload_at - packet.network_at
            with b.when(size > headers):
                b.set(packets, (size - headers - 1) // SEGMENT_SIZE + 1)
                b.set(size, (packets - 1) * headers + size)
        b.add(counts.packets, packets)
        b.add(counts.bytes, size)


def is_at(place: Place, address: Address) -> Condition:
    """Tests whether a place holds this address. The caller must have checked the family."""
    high, low = divmod(int(address), 2**64)
    return place.low == low if address.version == 4 else (place.low == low) & (place.high == high)


def packed(address: Address) -> bytes:
    """Returns an address as the bytes of a `parse.ADDRESS`."""
    return _HALVES.pack(*divmod(int(address), 2**64))


def unpacked(data: bytes, family: int) -> Address:
    """Reads an address from the bytes of a `parse.ADDRESS`."""
    high, low = _HALVES.unpack(data)
    return IPv4Address(low) if family == 4 else IPv6Address(high << 64 | low)


def protocol_name(number: int) -> str:
    """Returns an IP protocol's name, or its number as text."""
    return _NAMES.get(number, str(number))


def text(key: bytes) -> str:
    """Writes a KEY as its protocol, client and server."""
    found = KEY.unpack(key)
    ends = (
        address_and_port(unpacked(found[side], found["family"]), found[f"{side}_port"])
        for side in ("client", "server")
    )
    return " ".join((protocol_name(found["protocol"]), *ends))


def listing(lines: Iterable[str]) -> str:
    """Sorts and joins the lines for a handler's output, up to MAX_LISTED of them."""
    kept: list[str] = []
    for line in lines:
        if len(kept) == MAX_LISTED:
            return "\n".join([*sorted(kept), f"(only {MAX_LISTED} are listed)"])
        kept.append(line)
    return "\n".join(sorted(kept))


def flusher(table: Table, summary: str = "forgets every flow") -> Handler:
    """Makes a handler that deletes every row of a table."""

    def flush(tables: Tables, _: str) -> None:
        for key, _row in tables.items(table):
            tables.delete(table, key)

    return Handler(summary, act=flush)


def swept(tables: Tables, table: Table) -> list[tuple[bytes, bytes]]:
    """Reads a whole table, or nothing if the last read was too recent.

    A large table must not keep the worker busy.
    """
    now = tables.now()
    if now < int.from_bytes(tables.get(SWEEP, FIRST) or b"", "little"):
        return []
    rows = tables.items(table)
    tables.put(SWEEP, FIRST, (now + len(rows) * SWEEP_PAUSE_NS_A_ROW).to_bytes(8, "little"))
    return rows
