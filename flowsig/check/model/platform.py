"""A platform's interfaces and actions as modules. They call the code of `flowsig.pipeline`."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flowsig.check.model.network import NOT_TRANSIT, UNTAKEN
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Listing, Read
from flowsig.compiler.ir.types import U8, U32, U64, Layout, Table, TableKind
from flowsig.compiler.ir.values import ALWAYS, Condition, Place, all_of, any_of
from flowsig.nslp.model import Pm
from flowsig.pattern import Box, Pattern, Span
from flowsig.pipeline import antispoof, outside, redirect, replies, routing
from flowsig.pipeline.antispoof import ANTISPOOF, GUARDED, AntispoofSet
from flowsig.pipeline.branches import Branches
from flowsig.pipeline.graph import ChainPort, Swap
from flowsig.pipeline.plan import ShareInterface
from flowsig.pm.conntrack.tracker import is_request
from flowsig.pm.module import Arrival, Context, Module, Rows
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.packet.rewrite import Side, port_of

OUTSIDE, INSIDE = 0, 1
"""The ports of an Interface and of a Redirect."""
MTU = 1500
"""The MTU that is assumed for the links under tunnels, since the true one is unknown offline."""

_CONFINED_INTERFACE = Layout(antispoof_set=U64, is_egress=U8)
_TARGETS = Table("targets", TableKind.ARRAY, U32, redirect.ROW, 2)
_FLOW = Layout(
    client=ADDRESS, server=ADDRESS, client_port=U32, server_port=U32, family=U32, protocol=U32
)
_HANDED_ON = Table("handed_on", TableKind.LRU_HASH, _FLOW, U32, 2**16)
_UPLINKS = Table("uplinks", TableKind.PER_CPU_ARRAY, U32, U64, 1)
_SENT = Table("sent", TableKind.LRU_HASH, replies.FLOW_KEY, U32, 2**16)


class Entry(NamedTuple):
    is_claimed: bool
    boxes: tuple[Box, ...]
    port: int | None
    """The port by which the matching traffic leaves the module. None if it is another service's."""
    is_contested: bool = False
    """It takes only the replies to flows that left by its interface."""


class Listener(NamedTuple):
    """A NIC on which services take traffic."""

    is_wire: bool
    local: tuple[Box, ...]
    """What is addressed to the host, or to an address that a service has claimed on it."""
    entries: tuple[Entry, ...]
    """The matches on the NIC, of which the first that matches wins."""

    def sort(self, ctx: Context, untaken: Label) -> Iterator[int]:
        """Sorts a packet to its port. A loop over this writes its body once for each port.

        That body must leave its block.
        """
        b, flow = ctx.b, ctx.packet.flow
        if not self.is_wire:
            b.goto(untaken, routing.is_never_forwarded(ctx.packet))
        is_local = _is_addressed(flow, self.local)
        for entry in self.entries:
            with b.block():
                ports = flow.transport.view(h.PORTS)
                if entry.is_claimed:
                    ports = routing.ports_for_claims(b, ctx.packet, ALWAYS)
                matches = any_of(_lies_in(flow, ports, box) for box in entry.boxes)
                with b.when(matches if entry.is_claimed else matches & ~is_local) as missed:
                    if entry.is_contested:
                        b.goto(missed, is_request(ctx.packet))
                        b.lookup(_SENT, replies.flow_key(b, flow, 0, is_return=True), missed)
                    if entry.port is None:
                        b.goto(untaken)
                    else:
                        yield entry.port
        b.goto(untaken)


def _is_addressed(flow: Place, boxes: Sequence[Box]) -> Condition:
    return any_of(_lies_in(flow, flow.transport.view(h.PORTS), box) for box in boxes)


def _lies_in(flow: Place, ports: Place, box: Box) -> Condition:
    whole, tests = Box.everything(box.family), [flow.family == box.family]
    for name in ("source", "destination"):
        address, span = getattr(flow, name), getattr(box, name)
        if span != getattr(whole, name):
            tests.append(_within(address.low, span) if box.family == 4 else _wide(address, span))
        if (span := getattr(box, f"{name}_ports")) != whole.source_ports:
            tests.append(_within(getattr(ports, name), span))
    if box.protocol != whole.protocol:
        tests.append(_within(flow.protocol, box.protocol))
    return all_of(tests)


def _within(value: Place, span: Span) -> Condition:
    if span.low == span.high:
        return value == span.low
    return (value >= span.low) & (value <= span.high)


def _wide(address: Place, span: Span) -> Condition:
    (first, low), (last, high) = (divmod(each, 2**64) for each in span)
    above = (address.high > first) | ((address.high == first) & (address.low >= low))
    return above & ((address.high < last) | ((address.high == last) & (address.low <= high)))


class _Plumbing(Module):
    def __init__(self, code_key: Hashable) -> None:
        super().__init__(Pm("", type(self).__name__))
        self._code_key = code_key

    @property
    def code_key(self) -> Hashable:
        return self._code_key


class Duties(NamedTuple):
    """What a platform does at one interface."""

    is_egress: bool
    is_wire: bool
    listener: Listener | None
    """The NIC's matches, or None at a tunnel."""
    claimed: tuple[Box, ...]
    guard: Pattern | None
    tunnel_overhead: int
    """It is 0 where there is no tunnel."""
    antispoof_set: AntispoofSet | None
    guarded: frozenset[bytes]
    swap: Swap | None = None


class Interface(_Plumbing):
    def __init__(self, duties: Duties) -> None:
        super().__init__(duties)
        self._duties = duties
        self.tables = (ANTISPOOF, GUARDED) if duties.antispoof_set else ()
        entries = duties.listener.entries if duties.listener else ()
        self.tables += (_SENT,) * any(each.is_contested for each in entries)

    def rows(self) -> Mapping[Table, Rows]:
        antispoof_set = self._duties.antispoof_set
        keys = (
            {ANTISPOOF: antispoof_set.keys, GUARDED: self._duties.guarded} if antispoof_set else {}
        )
        return {table: Rows.of((key, b"\1") for key in sorted(keys[table])) for table in keys}

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        (self._take if arrival.port == OUTSIDE else self._send)(ctx)

    def _take(self, ctx: Context) -> None:
        b, duties, flow = ctx.b, self._duties, ctx.packet.flow
        antispoof.drop_unreadable(b, ctx.packet, ctx.drop)
        if duties.listener:
            with b.block() as taken:
                with b.block() as untaken:
                    for _ in duties.listener.sort(ctx, untaken):
                        b.goto(taken)
                if not duties.is_wire:
                    is_hosts = _is_addressed(flow, duties.listener.local)
                    is_hosts &= ~_is_addressed(flow, duties.claimed)
                    with b.when(routing.is_never_forwarded(ctx.packet) | is_hosts):
                        ctx.drop(NOT_TRANSIT)
                ctx.drop(UNTAKEN)
        if duties.guard is not None:
            antispoof.guard_border(b, flow, duties.guard, duties.is_egress, ctx.drop)
        if duties.swap:
            outside.at_egress(b, ctx.packet, duties.swap, True, ctx.drop)

    def _send(self, ctx: Context) -> None:
        b, duties, packet, flow = ctx.b, self._duties, ctx.packet, ctx.packet.flow
        if duties.swap:
            outside.at_egress(b, packet, duties.swap, False, ctx.drop)
        if duties.antispoof_set:
            interface = b.record(
                _CONFINED_INTERFACE,
                antispoof_set=duties.antispoof_set.number,
                is_egress=duties.is_egress,
            )
            antispoof.confine(b, packet, interface, ctx.drop)
        if _SENT in self.tables:
            with b.block() as noted:
                key = replies.flow_key(b, flow, 0, is_return=False)
                b.update(_SENT, key, b.variable(U32, 1), noted)
        if duties.is_wire:
            return
        with b.block() as sent:
            with b.block() as failed:
                b.goto(failed, flow.family == 0)
                at = packet.network_at
                routing.route(b, flow, at, lambda: ctx.drop("ttl-expired"), lambda _: None, failed)
                # Another platform would parse it again. The flow of an ICMP error is its quote.
                with b.when(flow.network_at == at):
                    b.set(flow.ttl, flow.ttl - 1)
                    b.emit(Read(flow.network, at, h.IP4.size, failed))
                if duties.tunnel_overhead:
                    mtu = b.variable(U64, MTU - duties.tunnel_overhead)
                    routing.clamp_mss(b, packet, mtu, ctx.scratch)
                b.goto(sent)
            ctx.drop("unsent")


class Redirect(_Plumbing):
    tables = (_TARGETS,)

    def __init__(self, interface: ShareInterface) -> None:
        self._rows = {
            each.address.version: redirect.row_of(interface, each) for each in interface.redirects
        }
        super().__init__(tuple(self._rows.items()))

    def rows(self) -> Mapping[Table, Rows]:
        rows = self._rows.items()
        return {
            _TARGETS: Rows.of(((family // 6).to_bytes(4, "little"), row) for family, row in rows)
        }

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, new = ctx.b, ctx.scratch.view(redirect.ENDPOINT)
        side: Side = "source" if arrival.is_return else "destination"
        with b.block() as done:
            for family in self._rows:
                with b.when(ctx.packet.flow.family == family):
                    with b.block() as failed:
                        row = b.lookup(_TARGETS, family // 6, done)
                        redirect.choose(ctx, row, side, new, done)
                        redirect.apply(ctx, side, new, family, failed)
                        b.goto(done)
                    ctx.drop("not-redirected")


def uplinks_down(b: Builder) -> Place:
    """In a trace all uplinks are up. In a proof any may be down, since the row is a CPU's."""
    down = b.variable(U64, 0)
    with b.block() as unknown:
        b.set(down, b.lookup(_UPLINKS, 0, unknown))
    return down


class Junction(_Plumbing):
    """A branch in the connections.

    Packets come in by port 0, and leave for `targets` from port 1 on.
    """

    tables = (_UPLINKS,)

    def __init__(
        self,
        junctions: Branches,
        node: ChainPort,
        targets: Sequence[ChainPort],
        listing: Listing | None,
    ) -> None:
        super().__init__(object())
        self._branches, self._node, self._targets = junctions, node, targets
        self._listing = listing

    def write(self, ctx: Context) -> None:
        b, listing = ctx.b, self._listing
        numbers = itertools.count()

        def go(node: ChainPort, condition: Condition) -> None:
            with b.when(condition):
                if listing and listing.texts[number := next(numbers)]:
                    b.explain(lambda: listing, number)
                ctx.leave(1 + self._targets.index(node))

        b.enter(ctx.arrivals[0].point)
        self._branches.after(b, ctx.packet.flow, self._node, go)


class NextHop(_Plumbing):
    """An action-forward to a NIC on which services listen. Replies go back the way they came.

    What no service takes goes from port 0 to port 1. Each even port from 2 on leads to a service,
    and the next port to where that service's other traffic goes.
    """

    tables = (_HANDED_ON,)

    def __init__(self, families: tuple[int, ...], listener: Listener) -> None:
        super().__init__((families, listener))
        self._families, self._listener = families, listener

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, flow = ctx.b, ctx.packet.flow
        with b.block() as onward:
            if arrival.port:
                b.lookup(_HANDED_ON, _flow_key(ctx, "destination", "source"), onward)
                ctx.leave(0)
                return
            b.goto(onward, ~flow.family.among(*self._families))
            for port in self._listener.sort(ctx, onward):
                with b.block() as noted:
                    key = _flow_key(ctx, "source", "destination")
                    b.update(_HANDED_ON, key, b.variable(U32, 1), noted)
                ctx.leave(port)


def _flow_key(ctx: Context, client: Side, server: Side) -> Place:
    b, flow = ctx.b, ctx.packet.flow
    key = b.record(_FLOW, family=flow.family, protocol=flow.protocol)
    b.fill(key, client=getattr(flow, client), client_port=port_of(b, flow, client))
    b.fill(key, server=getattr(flow, server), server_port=port_of(b, flow, server))
    return key
