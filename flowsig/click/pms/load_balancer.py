"""Stands for a virtual address, and sends each of its flows to one back end."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from flowsig.click import arguments as a
from flowsig.click import headers as h
from flowsig.click.ir.statements import Label
from flowsig.click.ir.types import U8, U16, U32, U64, Array, Layout, Table, TableKind, index_key
from flowsig.click.ir.values import ALWAYS, Place
from flowsig.click.middlebox import flows, maglev
from flowsig.click.middlebox.flow_table import FlowTable, seconds
from flowsig.click.middlebox.rules import with_setting
from flowsig.click.packet import ADDRESS, Unknown
from flowsig.click.pm import Arrival, Claim, Handler, Keywords, Module, PmError, Rows, Site, Tables
from flowsig.click.rewrite import rewrite
from flowsig.nslp.model import Direction, Pm
from flowsig.nslp.pattern import Box, Span
from flowsig.nslp.pattern.names import TCP, UDP
from flowsig.text import quoted

MOST_BACKENDS = 512

_BACKEND = re.compile(r"(?:\[([^\]]*)\](?::([^*]*))?|([^:*]*):([^:*]*)|([^*]*))(?:\*(.*))?")
_TARGET = Layout(address=ADDRESS, port=U16)
_KEYS = {
    4: Layout(client=U64, client_port=U16, port=U16, protocol=U32),
    6: Layout(client=ADDRESS, client_port=U16, port=U16, protocol=U32),
}
"""`port` is the virtual address's, which a reply shows too unless there is only one."""
_SLOTS = Table("slots", TableKind.ARRAY, U32, Array(U16, maglev.SLOTS), 1)


class _State(IntEnum):
    NEW = 0
    ANSWERED = 1
    CLOSED = 2


class _Backend(NamedTuple):
    address: flows.Address
    port: int
    weight: int = 1

    @property
    def name(self) -> str:
        return flows.endpoint(self.address, self.port)

    def __str__(self) -> str:
        return self.name + f"*{self.weight}" * (self.weight != 1)


def _backends(text: str) -> list[_Backend]:
    backends = []
    for word in text.split():
        found = _BACKEND.fullmatch(word)
        if found is None:
            raise a.expected("ADDRESS[:PORT][*WEIGHT]", word)
        address, port = a.address(found[1] or found[3] or found[5] or ""), found[2] or found[4]
        weight = 1 if found[6] is None else a.integer(1, 100)(found[6])
        backends.append(_Backend(address, a.integer(1, 0xFFFF)(port) if port else 0, weight))
    return backends


class LoadBalancer(Module):
    counters = ("passed", "flows", "no-backend", "not-served", "malformed")
    keywords = Keywords(
        "PORT BACKENDS POOL TIMEOUT CAPACITY", positional="ADDRESS", repeatable="BACKENDS"
    )

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self._address = args.need("ADDRESS", a.address)
        self._family = family = self._address.version
        self._port = args.get("PORT", a.integer(1, 0xFFFF), 0)
        given = [each for some in args.every("BACKENDS", _backends) for each in some]
        self._pool = args.get("POOL", a.prefix, None)
        self._timeout = seconds(args.get("TIMEOUT", a.time, 900 * a.SECOND))
        if "BACKENDS" not in args:
            raise PmError("BACKENDS is missing")
        self._backends = [each._replace(port=each.port or self._port) for each in given]
        self._check()
        ports = Span(self._port, self._port) if self._port else None
        self.claims = (Claim(Direction.INGRESS, self._address, ports),)
        self._targets = Table("targets", TableKind.ARRAY, U32, _TARGET, len(self._backends) or 1)
        self._flows = FlowTable(_KEYS[family], flows.capacity(args), state=U8, target=_TARGET)
        self.tables, self.lasting = (_SLOTS, self._targets), self._flows.tables

    def _check(self) -> None:
        if len(self._backends) > MOST_BACKENDS:
            raise PmError(f"BACKENDS: there may be {MOST_BACKENDS} at most")
        if self._pool and self._pool.version != self._family:
            raise PmError(f"POOL is not IPv{self._family}, as ADDRESS is")
        names = Counter(each.name for each in self._backends)
        for each in self._backends:
            for is_wrong, cause in (
                (each.address.version != self._family, f"is not IPv{self._family}, as ADDRESS is"),
                (each.port and not self._port, "has a port, which needs PORT"),
                (self._pool and each.address not in self._pool, "is not in POOL"),
                (names[each.name] > 1, "is named twice"),
            ):
                if is_wrong:
                    raise PmError(f"BACKENDS: {each.name} {cause}")

    def describe(self) -> list[str]:
        virtual = flows.endpoint(self._address, self._port)
        lines = [f"{virtual} to {each.name}, weight {each.weight}" for each in self._backends]
        return [*(lines or [f"{virtual} has no back end"]), "pass what is for other addresses"]

    def rows(self) -> Mapping[Table, Rows]:
        if not self._backends:
            return {}
        owners = maglev.slots({each.name: each.weight for each in self._backends})
        targets = (
            (index_key(at), _TARGET.pack(address=flows.packed(each.address), port=each.port))
            for at, each in enumerate(self._backends)
        )
        slots = Rows(flows.FIRST, array("H", owners).tobytes())
        return {_SLOTS: slots, self._targets: Rows.of(targets)}

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        # Not just today's back ends: those that were taken out still answer their flows.
        everything, virtual = Box.everything(self._family), int(self._address)
        pool = everything.destination
        if self._pool:
            pool = Span.of(self._pool)
        found = []
        for box in boxes:
            low, high = box.destination
            is_served = box.family == self._family and low <= virtual <= high
            if is_served:
                ports = everything.destination_ports if self._port else box.destination_ports
                found.append(box._replace(destination=pool, destination_ports=ports))
            if not is_served or low < high:
                found.append(box)
        return list(dict.fromkeys(found))

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "backends": Handler(
                "the back ends; flows that stand keep theirs",
                lambda _: "\n".join(map(str, self._backends)),
                self._with_backends,
            ),
            "flows": Handler("each flow, with its back end", self._list),
            "load": Handler("the flows of each back end", self._load),
            "evict": Handler("forgets the flows of the back ends named", act=self._evict),
        }

    def _with_backends(self, text: str) -> str:
        backends = _backends(" ".join(a.split(text, lines=True)))
        return with_setting(self.pm.config, "BACKENDS", [" ".join(map(str, backends))])

    def _live(self, tables: Tables) -> Iterator[tuple[int, bytes, _Backend]]:
        for number, entry in self._flows.standing(tables, tables.now() // a.SECOND):
            target = _TARGET.unpack(entry["target"])
            address = flows.unpacked(target["address"], self._family)
            yield number, entry["key"], _Backend(address, target["port"])

    def _client(self, key: dict[str, Any]) -> str:
        client = key["client"]
        address = flows.unpacked(client, 6) if self._family == 6 else type(self._address)(client)
        return (
            f"{flows.protocol_name(key['protocol'])} {flows.endpoint(address, key['client_port'])}"
        )

    def _list(self, tables: Tables) -> str:
        unpack = _KEYS[self._family].unpack
        return flows.listing(
            f"{self._client(unpack(key))} {to}" for _, key, to in self._live(tables)
        )

    def _load(self, tables: Tables) -> str:
        current = dict.fromkeys((each.name for each in self._backends), 0)
        counts = current | Counter(backend.name for *_, backend in self._live(tables))
        return "\n".join(
            f"{name} {count}" + " draining" * (name not in current)
            for name, count in counts.items()
        )

    def _evict(self, tables: Tables, text: str) -> None:
        named = {(each.address, each.port) for each in _backends(text.replace(",", " "))}
        if not named:
            raise PmError(f"name the back ends, not {quoted(text)}")
        for number, _, backend in list(self._live(tables)):
            if {(backend.address, backend.port), (backend.address, 0)} & named:
                self._flows.end(tables, number)

    def emit(self, site: Site, arrival: Arrival) -> None:
        b, packet = site.b, site.packet
        is_whole = (packet.flow.family == self._family) & (packet.unknown == Unknown.NOTHING)
        with b.when(is_whole) as done:
            with b.block() as failed:
                (self._answer if arrival.is_return else self._serve)(site, done, failed)
                b.goto(done)
            site.drop("malformed")

    def _key(self, site: Site, is_return: bool) -> Place:
        b, flow, key = site.b, site.packet.flow, self._flows.key(site)
        client = flow.destination if is_return else flow.source
        b.set(key.client, client.low if self._family == 4 else client)
        b.fill(key, client_port=0, port=0, protocol=flow.protocol)
        ports = (key.client_port, key.port)
        flows.set_ports(b, site.packet, ports[is_return], ports[not is_return])
        return key

    def _serve(self, site: Site, done: Label, failed: Label) -> None:
        b, packet = site.b, site.packet
        b.goto(done, ~flows.is_at(packet.flow.destination, self._address))
        key, target = self._key(site, False), b.variable(_TARGET)
        if self._port:
            with b.when((key.port != self._port) | ~packet.flow.protocol.among(UDP, TCP)):
                site.drop("not-served")
        with b.block() as chosen:
            now = b.variable(U64, site.now(coarse=True) // a.SECOND)
            with b.block() as placed:
                with b.block() as found:
                    self._flows.find(site, now, found, failed)
                    self._choose(site, key, target, failed)
                    b.goto(chosen, packet.is_icmp_error != 0)
                    # The hash gives a flow that is pushed out its back end again, mostly.
                    self._flows.make(
                        site, placed, lambda slot: slot.state != _State.ANSWERED, lambda _: ALWAYS
                    )
                    b.goto(failed)
                with b.when(~flows.opens(packet)):
                    entry = self._flows.current(site, failed)
                    b.set(entry.expires, now + self._timeout)
                    b.set(target, entry.target)
                    b.goto(chosen)
                self._choose(site, key, target, failed)
            entry = self._flows.current(site, failed)
            b.fill(entry, target=target, state=_State.NEW, expires=now + self._timeout)
            site.count("flows")
        address = target.address.low if self._family == 4 else target.address
        port = target.port if self._port else None
        rewrite(site, "destination", address, port, failed, self._family)

    def _choose(self, site: Site, key: Place, target: Place, failed: Label) -> None:
        b, source = site.b, site.packet.flow.source
        if not self._backends:
            site.drop("no-backend")
        with b.block():
            rest = (key.client_port << 16 | key.port) << 8 | key.protocol
            slot = flows.hashed(b, (source.high, source.low, rest))
            b.set(target, b.lookup(self._targets, b.lookup(_SLOTS, 0, failed)[slot], failed))

    def _answer(self, site: Site, done: Label, failed: Label) -> None:
        b, flow = site.b, site.packet.flow
        key = self._key(site, True)
        with b.block():
            port, now = (
                b.variable(U64, key.port),
                b.variable(U64, site.now(coarse=True) // a.SECOND),
            )
            if self._port:
                b.set(key.port, self._port)
            with b.block() as found:
                self._flows.find(site, now, found, done)
                b.goto(done)
            entry = self._flows.current(site, done)
            real = entry.target.address
            b.goto(done, (real.low != flow.source.low) | (real.high != flow.source.high))
            if self._port:
                b.goto(done, entry.target.port != port)
            b.set(entry.expires, now + self._timeout)
            with b.when(entry.state == _State.NEW):
                b.set(entry.state, _State.ANSWERED)
            ends = flow.transport.view(h.TCP_HEADER).flags & (h.TCP_FIN | h.TCP_RST) != 0
            with b.when((site.packet.protocol == TCP) & ends):
                b.set(entry.state, _State.CLOSED)
        address: Place | int = int(self._address)
        if self._family == 6:
            high, low = divmod(int(self._address), 2**64)
            address = b.record(ADDRESS, high=high, low=low)
        rewrite(site, "source", address, self._port or None, failed, self._family)
