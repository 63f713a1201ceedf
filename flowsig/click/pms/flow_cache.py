"""Keeps a row for each flow, both directions together, in a table of bounded size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowsig.click import arguments as a
from flowsig.click import headers as h
from flowsig.click.ir.types import U8, U64, Layout
from flowsig.click.ir.values import Place
from flowsig.click.middlebox import flows
from flowsig.click.middlebox.flow_table import FlowTable, seconds
from flowsig.click.packet import Unknown
from flowsig.click.pm import Arrival, Handler, Keywords, Module, Site, Tables
from flowsig.nslp.model import Pm
from flowsig.nslp.pattern.names import TCP

_COUNTS = Layout(packets=U64, bytes=U64)
_LIMITS = ("RESOURCE_TCP_MAX_FLOWS", "RESOURCE_UDP_MAX_FLOWS")
_NO_EFFECT = [
    f"RESOURCE_{protocol}_{what}"
    for protocol in ("TCP", "UDP")
    for what in ("MAX_BUCKETS", "MAX_BUCKET_LENGTH", "INITIAL_BUCKETS")
] + ["ANNO"]
_KEYWORDS = ("TCP_TIMEOUT TCP_DONE_TIMEOUT UDP_TIMEOUT CAPACITY FULL", *_LIMITS, *_NO_EFFECT)


class FlowCache(Module):
    counters = ("passed", "flows", "full", "uncached")
    keywords = Keywords(" ".join(_KEYWORDS))

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self._tcp = args.get("TCP_TIMEOUT", a.time, 600 * a.SECOND)
        self._done = args.get("TCP_DONE_TIMEOUT", a.time, 15 * a.SECOND)
        self._other = args.get("UDP_TIMEOUT", a.time, 60 * a.SECOND)
        self._when_full = args.get("FULL", a.choice("drop", "pass"), "drop")
        stated = sum(args.get(each, a.integer(1, flows.MOST_FLOWS // 2), 0) for each in _LIMITS)
        capacity = flows.capacity(args, stated or flows.DEFAULT_CAPACITY)
        self._flows = FlowTable(
            flows.KEY,
            capacity,
            forward_ended=U8,
            return_ended=U8,
            forward=_COUNTS,
            back=_COUNTS,
        )
        self.lasting = self._flows.tables
        if ignored := [each for each in _NO_EFFECT if each in args]:
            self.remarks = (f"without effect: {', '.join(ignored)}",)

    def describe(self) -> list[str]:
        tcp, done, other = (each / a.SECOND for each in (self._tcp, self._done, self._other))
        return [
            f"keep {self._flows.capacity} flows; {self._when_full} those that find no room",
            f"forget TCP after {tcp:g} s idle, or {done:g} s once closed; others after {other:g} s",
        ]

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "flows": Handler("each flow, with packets and bytes forward and back", self._list),
            "count": Handler("how many flows there are", lambda each: str(len(self._live(each)))),
            "flush": Handler("forgets every flow", act=lambda each, _: self._flows.clear(each)),
        }

    def _live(self, tables: Tables) -> list[dict[str, Any]]:
        return [entry for _, entry in self._flows.standing(tables, tables.now() // a.SECOND)]

    def _list(self, tables: Tables) -> str:
        return flows.listing(map(_line, self._live(tables)))

    def emit(self, site: Site, arrival: Arrival) -> None:
        b, packet = site.b, site.packet
        with b.when((packet.flow.family != 0) & (packet.unknown == Unknown.NOTHING)) as done:
            b.goto(done, (packet.is_icmp_error != 0) | (packet.finds_neighbour != 0))
            now = b.variable(U64, site.now(coarse=True) // a.SECOND)
            flows.set_key(b, self._flows.key(site), packet, arrival.is_return)
            with b.block() as found:
                self._flows.find(site, now, found, done)
                with b.block() as made:
                    self._flows.make(site, made)
                    if self._when_full == "drop":
                        site.drop("full")
                    else:
                        site.count("uncached")
                    b.goto(done)
                site.count("flows")
            self._note(site, self._flows.current(site, done), arrival.is_return, now)

    def _note(self, site: Site, entry: Place, is_return: bool, now: Place) -> None:
        b, packet = site.b, site.packet
        is_closed = (entry.forward_ended != 0) & (entry.return_ended != 0)
        with b.block() as noted:
            with b.when(packet.flow.protocol != TCP):
                b.set(entry.expires, now + seconds(self._other))
                b.goto(noted)
            with b.when(is_closed & flows.opens(packet)):
                for each in (entry.forward, entry.back, entry.forward_ended, entry.return_ended):
                    b.clear(each)
                site.count("flows")
            flags = packet.flow.transport.view(h.TCP_HEADER).flags
            with b.when(flags & h.TCP_FIN != 0):
                b.set(entry.return_ended if is_return else entry.forward_ended, 1)
            with b.when(flags & h.TCP_RST != 0):
                b.fill(entry, forward_ended=1, return_ended=1)
            with b.when(is_closed):
                b.set(entry.expires, now + seconds(self._done))
                b.goto(noted)
            b.set(entry.expires, now + seconds(self._tcp))
        flows.count(b, entry.back if is_return else entry.forward, packet)


def _line(entry: dict[str, Any]) -> str:
    counts = (each for side in ("forward", "back") for each in _COUNTS.unpack(entry[side]).values())
    state = ("open", "closing", "closed")[entry["forward_ended"] + entry["return_ended"]]
    return " ".join((flows.text(entry["key"]), state, *map(str, counts)))
