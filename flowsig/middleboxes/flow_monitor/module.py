"""Counts each direction of each flow, and exports the counts as IPFIX."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, U8, U32, U64, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import Place
from flowsig.middleboxes.flow_monitor import ipfix
from flowsig.middleboxes.flow_monitor.ipfix import EndReason
from flowsig.nslp.model import Pm
from flowsig.pattern.names import ICMP, ICMP6, TCP
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key
from flowsig.pm.conntrack.flow_table import FlowTable, seconds
from flowsig.pm.conntrack.tracker import note_full
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, Tables
from flowsig.pm.packet.parse import Unknown
from flowsig.text import address_and_port

IPFIX_PORT = 4739
LINGER_SECONDS = 2
"""How long a flow stays after a FIN or a reset, for the last acknowledgements."""

_EXPORTED = Layout(first=U64, packets=U64, bytes=U64, last=U64)
_PROGRESS = Layout(swept=U64, next=U64, sequence=U64, opened=U64, standing=U64)
"""The state of the periodic export.

A slot is free only once the export has seen its flow end, so `swept` is the flows' clock.
"""
_PERIODIC = Table("chore", TableKind.ARRAY, U32, _PROGRESS, 1)
_OPENED = Table("opened", TableKind.ARRAY, U32, U64, 1)
_ENDING = h.TCP_FIN | h.TCP_RST
_ENDPOINT = re.compile(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)")


def _collector(text: str) -> tuple[flow_key.Address, int]:
    found = _ENDPOINT.fullmatch(text)
    address, port = (found[1] or found[3] or "", found[2] or found[4]) if found else (text, None)
    return a.address(address), IPFIX_PORT if port is None else a.integer(1, 0xFFFF)(port)


class FlowMonitor(Module):
    """Counts flows.

    In its keys the client is the source, and ICMP's type and code are the server's port.
    """

    counters = ("passed", "flows", "full")
    keywords = Keywords("COLLECTOR IDLE_TIMEOUT ACTIVE_TIMEOUT DOMAIN CAPACITY")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self.collector = args.get("COLLECTOR", _collector, None)
        self.uses_worker = self.collector is not None
        self._idle = args.get("IDLE_TIMEOUT", a.time, 15 * a.SECOND)
        self._active = args.get("ACTIVE_TIMEOUT", a.time, 60 * a.SECOND)
        self._domain = args.get("DOMAIN", a.integer(), 1)
        capacity = flow_key.capacity(args)
        self._flows = FlowTable(
            flow_key.KEY,
            capacity,
            "CAPACITY" not in args,
            tcp_flags=U8,
            tos=U8,
            packets=U64,
            bytes=U64,
            first=U64,
            last=U64,
        )
        # By slot, and apart from the flows, since user space never writes what packets write.
        self._exported = Table("exported", TableKind.HASH, U32, _EXPORTED, 2 * capacity)
        self.persistent_tables = (*self._flows.tables, self._exported, _PERIODIC, _OPENED)
        # Each replica exports what it has metered itself.
        self.local_tables = self.persistent_tables

    def describe(self) -> list[str]:
        idle, active = self._idle / a.SECOND, self._active / a.SECOND
        lines = [f"pass all; count {self._flows.capacity} flows, each until {idle:g} s idle"]
        if self.collector:
            lines.append(f"export IPFIX to {address_and_port(*self.collector)}, every {active:g} s")
        return lines

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "flows": Handler("each flow, with its packets and bytes", self._list),
            "count": Handler("how many there are", lambda each: str(len(self._live(each)))),
            "exported": Handler(
                "how many records went out", lambda each: str(_progress(each)["sequence"])
            ),
        }

    def _live(self, tables: Tables) -> list[dict[str, Any]]:
        return [entry for _, entry in self._flows.standing(tables, tables.now() // a.SECOND)]

    def _list(self, tables: Tables) -> str:
        return flow_key.listing(
            f"{flow_key.text(each['key'])} {each['packets']} {each['bytes']}"
            for each in self._live(tables)
        )

    def losses(self, earlier: Module) -> Iterator[str]:
        if set(earlier.persistent_tables) != set(self.persistent_tables):
            yield "it forgets the counts that it has not exported; no connection ends"

    def periodic(self, tables: Tables) -> Iterable[bytes]:
        now, progress = tables.now(), _progress(tables)
        opened = int.from_bytes(tables.get(_OPENED, flow_key.FIRST) or b"", "little")
        if now < progress["next"] or (opened == progress["opened"] and not progress["standing"]):
            return ()
        standing = dict(self._flows.standing(tables, progress["swept"]))
        records, sequence = list(self._due(tables, standing, now)), progress["sequence"]
        progress = {
            "swept": now // a.SECOND,
            "next": now + len(standing) * flow_key.SWEEP_PAUSE_NS_A_ROW,
            "sequence": sequence + len(records),
            "opened": opened,
            "standing": len(standing),
        }
        tables.put(_PERIODIC, flow_key.FIRST, _PROGRESS.pack(**progress))
        return list(ipfix.messages(records, self._domain, sequence, int(time.time())))

    def _due(
        self, tables: Tables, standing: Mapping[int, dict[str, Any]], now: int
    ) -> Iterator[ipfix.Record]:
        marks, epoch = dict(tables.items(self._exported)), time.time_ns() - tables.now()
        for number, entry in standing.items():
            mark = _EXPORTED.unpack(marks.pop(index_key(number), bytes(_EXPORTED.size)))
            if mark["first"] != entry["first"] or not mark["packets"]:
                mark = {"packets": 0, "bytes": 0, "last": entry["first"]}
            if entry["expires"] <= now // a.SECOND:
                reason = EndReason.ENDED if entry["tcp_flags"] & _ENDING else EndReason.IDLE
            elif mark["last"] + self._active <= now:
                reason = EndReason.ACTIVE
            else:
                continue
            if entry["packets"] > mark["packets"]:
                reached = _EXPORTED.pack(**{name: entry[name] for name in _EXPORTED.fields})
                tables.put(self._exported, index_key(number), reached)
                yield _record(entry, mark, reason, epoch)
        for key in marks:
            tables.delete(self._exported, key)

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, packet = ctx.b, ctx.packet
        with b.when((packet.flow.family != 0) & (packet.unknown < Unknown.PROTOCOL)) as done:
            _set_key(b, self._flows.key(ctx), packet, done)
            now = ctx.now(coarse=True)
            second = b.variable(U64, now // a.SECOND)
            with b.block() as found:
                clock = b.lookup(_PERIODIC, 0, done).swept if self.collector else second
                self._flows.find(ctx, clock, found, done)
                with b.block() as made:
                    self._flows.make(ctx, made)
                    ctx.count("full")
                    note_full(ctx, second)
                    b.goto(done)
                b.fill(self._flows.current(ctx, done), first=now, tos=packet.flow.tos)
                b.add(b.lookup(_OPENED, 0, done), 1)
                ctx.count("flows")
            entry = self._flows.current(ctx, done)
            flow_key.count(b, entry, packet)
            b.fill(entry, last=now, expires=second + seconds(self._idle))
            with b.when((packet.protocol == TCP) & (packet.unknown == Unknown.NOTHING)):
                flags = packet.flow.transport.view(h.TCP_HEADER).flags
                b.set(entry.tcp_flags, entry.tcp_flags | flags)
                with b.when(entry.tcp_flags & _ENDING != 0):
                    b.set(entry.expires, second + LINGER_SECONDS)


def _progress(tables: Tables) -> dict[str, int]:
    return _PROGRESS.unpack(tables.get(_PERIODIC, flow_key.FIRST) or bytes(_PROGRESS.size))


def _record(
    entry: dict[str, Any], mark: dict[str, int], reason: EndReason, epoch: int
) -> ipfix.Record:
    """Makes a record of what the flow has had since its last export, the mark."""
    key = flow_key.KEY.unpack(entry["key"])
    is_icmp = key["protocol"] in (ICMP, ICMP6)
    return ipfix.Record(
        flow_key.unpacked(key["client"], key["family"]).packed,
        flow_key.unpacked(key["server"], key["family"]).packed,
        key["server_port"] * is_icmp,
        key["client_port"],
        key["server_port"] * (not is_icmp),
        key["protocol"],
        entry["tos"],
        entry["tcp_flags"],
        entry["packets"] - mark["packets"],
        max(entry["bytes"] - mark["bytes"], 0),
        (epoch + mark["last"]) // 10**6,
        (epoch + entry["last"]) // 10**6,
        reason,
    )


def _set_key(b: Builder, key: Place, packet: Place, short: Label) -> None:
    flow = packet.flow
    flow_key.set_key(b, key, packet, is_return=False)
    with b.when(packet.is_icmp_error != 0):
        # The flow is that of its quote, but what travels is the error itself.
        b.set(key.protocol, packet.protocol)
        with b.when(flow.family == 4):
            b.set(key.client.low, b.read(h.IP4, packet.network_at, short).source)
        with b.when(flow.family == 6):
            source = b.read(h.IP6, packet.network_at, short).source
            b.fill(key.client, high=source.high, low=source.low)
    with b.when(key.protocol.among(ICMP, ICMP6) & (packet.unknown == Unknown.NOTHING)):
        b.fill(key, client_port=0, server_port=flow.transport.view(BE16))
        with b.when(packet.is_icmp_error != 0):
            b.set(key.server_port, b.read(BE16, packet.transport_at, short))
