"""Elements that number flows, and tell packets apart by that number."""

from flowsig.click.context import ElementContext
from flowsig.click.element import Element
from flowsig.compiler import headers as h
from flowsig.compiler.ir.types import BE16, BE32, U8, U32, U64, Layout, Table, TableKind
from flowsig.compiler.ir.values import Place
from flowsig.pattern.names import TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

CAPACITY = 65536

_KEY = Layout(one=BE32, other=BE32, one_port=BE16, other_port=BE16, protocol=U32)
_FLOW = Layout(expires=U64, number=U32, opener=U8, finished=U8)
"""`opener` is the side of the key that sent first. `finished` has a bit for each side's FIN."""
_BOTH_SIDES = 3


class AggregateIPFlows(Element):
    """Numbers TCP and UDP flows in the aggregate annotation, and paints replies 1."""

    ports = "1/1-2"
    keywords = "TCP_TIMEOUT TCP_DONE_TIMEOUT UDP_TIMEOUT ICMP"
    ignored = "REAP FRAGMENTS FRAGMENT_TIMEOUT"

    def configure(self, args: a.Arguments) -> None:
        if args.get("ICMP", a.boolean, False):
            raise PmError("ICMP errors cannot be numbered: they go to output 1")
        self._open = args.get("TCP_TIMEOUT", a.time, 86400 * a.SECOND)
        self._done = args.get("TCP_DONE_TIMEOUT", a.time, 30 * a.SECOND)
        self._udp = args.get("UDP_TIMEOUT", a.time, 60 * a.SECOND)
        self.tables = (Table(f"a{self.index}", TableKind.LRU_HASH, _KEY, _FLOW, CAPACITY),)

    def act(self, ctx: ElementContext) -> None:
        b, other = ctx.b, ctx.output(1)
        ip = ctx.ip(other)
        b.go(other, (ip.version_and_words >> 4 != 4) | ~ip.protocol.among(TCP, UDP))
        b.go(other, ip.fragment & h.FRAGMENT_OFFSET != 0)
        ports, flags = ctx.read(h.PORTS, ctx.transport_at(ip), other), b.variable(U64, 0)
        with b.when(ip.protocol == TCP):
            b.set(flags, ctx.read(h.TCP_HEADER, ctx.transport_at(ip), other).flags)
        key, side = b.variable(_KEY), b.variable(U64, 0)
        b.fill(key, one=ip.source, other=ip.destination, protocol=ip.protocol)
        b.fill(key, one_port=ports.source, other_port=ports.destination)
        source = b.variable(U64, ip.source << 16 | ports.source)
        with b.when(ip.destination << 16 | ports.destination < source):
            b.swap(key.one, key.other)
            b.swap(key.one_port, key.other_port)
            b.set(side, 1)
        now = ctx.pm.now()
        flow = self._flow(ctx, key, side, flags, now)
        with b.when(flags & h.TCP_RST != 0):
            b.set(flow.finished, _BOTH_SIDES)
        with b.when(flags & h.TCP_FIN != 0):
            b.set(flow.finished, side + 1 | flow.finished)
        b.set(flow.expires, now + self._udp)
        with b.when(key.protocol == TCP):
            b.set(flow.expires, now + self._open)
            with b.when(flow.finished == _BOTH_SIDES):
                b.set(flow.expires, now + self._done)
        b.set(ctx.annotation("AGGREGATE", U32), flow.number)
        b.set(ctx.annotation("PAINT"), flow.opener ^ side)

    def _flow(
        self, ctx: ElementContext, key: Place, side: Place, flags: Place, now: Place
    ) -> Place:
        b, (table,) = ctx.b, self.tables
        with b.block() as known:
            with b.block() as new:
                flow = b.lookup(table, key, new)
                b.goto(new, (flow.finished == _BOTH_SIDES) & (flags & h.TCP_SYN != 0))
                b.goto(known, flow.expires >= now)
            fresh = b.record(_FLOW, number=ctx.next_number() + 1, opener=side)
            b.update(table, key, fresh, known)
        return b.lookup(table, key, ctx.output(1))


class AggregateFirst(Element):
    """Passes the first packet of each aggregate; the others go to output 1."""

    ports = "1/1-2"

    def configure(self, args: a.Arguments) -> None:
        self.tables = (Table(f"a{self.index}", TableKind.LRU_HASH, U32, U32, CAPACITY),)

    def act(self, ctx: ElementContext) -> None:
        ctx.cut()
        b, number = ctx.b, ctx.b.variable(U32, ctx.annotation("AGGREGATE", U32))
        with b.block() as first:
            b.lookup(self.tables[0], number, first)
            ctx.send(1)
        b.insert(self.tables[0], number, number, ctx.output(1))
