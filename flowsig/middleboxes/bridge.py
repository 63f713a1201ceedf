"""A learning bridge (IEEE 802.1D) among all the PM's ports, with no spanning tree."""

import struct
from collections.abc import Mapping

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Point
from flowsig.compiler.ir.types import BE32, U64, Table, TableKind
from flowsig.compiler.ir.values import HAS_OUTER_TAG, OUTER_TAG, Place
from flowsig.nslp.model import Pm
from flowsig.pattern.names import ETHER_GROUP_BIT
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key
from flowsig.pm.module import Context, Handler, Keywords, Module, PmError, Tables
from flowsig.pm.packet.stations import ADDRESSES, STATION, destination_of, learn, source_of

MAX_PORTS = 16

_VLAN_BITS = 0xFFF
# The first of the block is left out: spanning tree frames pass, so that switches see a loop.
_LINK_LOCAL = range(0x0180C2000001, 0x0180C2000010)


class Bridge(Module):
    counters = ("passed", "flooded", "filtered", "link-local", "bad-source")
    forks = True
    needs_wire = True
    keywords = Keywords("TIMEOUT CAPACITY")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        if len(pm.ports) > MAX_PORTS:
            raise PmError(f"a Bridge has at most {MAX_PORTS} ports")
        args = a.Arguments.of(pm.config, self.keywords)
        self._timeout = args.get("TIMEOUT", a.time, 300 * a.SECOND)
        # The key is the VLAN, above the address.
        self._stations = Table(
            "stations", TableKind.LRU_HASH, U64, STATION, flow_key.capacity(args, 4096)
        )
        self.tables = (self._stations,)

    def describe(self) -> list[str]:
        seconds, most = self._timeout / a.SECOND, self._stations.capacity
        return [f"learn up to {most} stations, each for {seconds:g} s", "flood all else"]

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "stations": Handler("address, VLAN, port and idle seconds of each", self._list),
            "flush": flow_key.flusher(self._stations, "forgets every station"),
        }

    def _list(self, tables: Tables) -> str:
        rows, lines = tables.items(self._stations), []
        now = tables.now()
        for key, value in rows:
            (number,), row = struct.unpack("Q", key), STATION.unpack(value)
            if now <= row["seen"] + self._timeout:
                address, port = number.to_bytes(8)[2:].hex(":"), self.pm.ports[row["port"]].name
                lines.append(f"{address} {number >> 48} {port} {(now - row['seen']) // a.SECOND}")
        return flow_key.listing(lines)

    def write(self, ctx: Context) -> None:
        b = ctx.b
        exits = {each.port: b.point() for each in ctx.arrivals}
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            others = {port: point for port, point in exits.items() if port != arrival.port}
            with b.block() as unknown:
                self._switch(ctx, arrival.port, others, unknown)
            ctx.leave_xdp(arrival.point)
            ctx.count("flooded")
            *copied, last = others.values()
            for point in copied:
                ctx.copy(point)
            b.go(last)
        for port, point in exits.items():
            b.enter(point)
            ctx.leave(port)

    def _switch(self, ctx: Context, port: int, others: Mapping[int, Point], unknown: Label) -> None:
        b = ctx.b
        header = b.read(ADDRESSES, 0, unknown)
        vlan = self._vlan(ctx)
        source = source_of(b, header)
        with b.when((source & ETHER_GROUP_BIT != 0) | (source == 0)):
            ctx.drop("bad-source")
        now = ctx.now(coarse=True)
        learn(b, self._stations, vlan << 48 | source, port, now)
        destination = destination_of(b, header)
        with b.when(destination & ETHER_GROUP_BIT != 0):
            b.goto(unknown, (destination < _LINK_LOCAL.start) | (destination >= _LINK_LOCAL.stop))
            ctx.drop("link-local")
        station = b.lookup(self._stations, vlan << 48 | destination, unknown)
        b.goto(unknown, station.seen + self._timeout < now)
        for other, point in others.items():
            b.go(point, station.port == other)
        ctx.drop("filtered")

    def _vlan(self, ctx: Context) -> Place:
        b = ctx.b
        vlan = b.variable(U64, OUTER_TAG & _VLAN_BITS)
        with b.when(HAS_OUTER_TAG == 0) as untagged:
            b.set(vlan, 0)
            tag = b.read(BE32, ADDRESSES.size, untagged)
            with b.when((tag >> 16).among(*h.ETHERTYPES_VLAN)):
                b.set(vlan, tag & _VLAN_BITS)
        return vlan
