"""A carrier-grade NAT for IPv4 (RFC 4787, 5382, 5508 and 6888). See docs/pms/nat.md."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network, collapse_addresses

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, U64, Layout
from flowsig.compiler.ir.values import Place
from flowsig.middleboxes.nat import states
from flowsig.middleboxes.nat.mappings import PROTOCOLS, Mappings
from flowsig.nslp.model import Direction, Pm
from flowsig.pattern import Box, Span
from flowsig.pattern.names import ICMP, TCP
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import records, tcp, timeouts
from flowsig.pm.conntrack.tracker import is_passive
from flowsig.pm.leases import LEASE
from flowsig.pm.module import (
    SCRATCH_BYTES,
    Claim,
    Context,
    Handler,
    Keywords,
    Module,
    PmError,
    Tables,
    leave_by,
)
from flowsig.pm.packet.rewrite import port_of, rewrite

MAX_ADDRESSES, MAX_PREFIXES = 256, 16

_ECHO_REPLY, _ECHO_REQUEST = 0, 8
_PORTS = Layout(onward=U32, back=U32, is_hairpin=U8)


class NAT(Module):
    counters = (
        "passed",
        "mapped",
        "hairpinned",
        "unmapped",
        "full",
        "over-limit",
        "untranslatable",
    )
    local_tables = (LEASE,)
    keywords = Keywords(
        f"PORTS PORT_LIMIT HOLD_DOWN {timeouts.KEYWORDS}",
        positional="ADDRESS",
        repeatable="ADDRESS",
    )

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        given = a.Arguments.of(pm.config, self.keywords)
        given.need("ADDRESS", _prefixes)
        listed = (prefix for each in given.every("ADDRESS", _prefixes) for prefix in each)
        self._pool = tuple(collapse_addresses(listed))
        if sum(each.num_addresses for each in self._pool) > MAX_ADDRESSES:
            raise PmError(f"ADDRESS: a NAT has at most {MAX_ADDRESSES} addresses")
        if len(self._pool) > MAX_PREFIXES:
            raise PmError(f"ADDRESS: the addresses must form at most {MAX_PREFIXES} prefixes")
        self._ports = Span(*given.get("PORTS", a.port_range, (1024, 65535)))
        if not self._ports.low:
            raise PmError("PORTS: port 0 cannot be used")
        self._limit = given.get("PORT_LIMIT", a.integer(0, 65535), 0)
        self._hold_down = given.get("HOLD_DOWN", timeouts.seconds, 120)
        self._timeouts = states.TIMEOUTS.overridden(given)
        self._mappings = Mappings(self._pool, self._ports, self._limit, self._hold_down)
        self.persistent_tables = self._mappings.tables
        self.claims = tuple(
            Claim(Direction.EGRESS, address, self._ports) for each in self._pool for address in each
        )

    @property
    def code_key(self) -> Hashable:
        ports = tuple(each.direction for each in self.pm.ports)
        return self._pool, self._ports, self._limit, self._hold_down, self._timeouts, ports

    def describe(self) -> list[str]:
        pool = " ".join(str(each).removesuffix("/32") for each in self._pool)
        lines = [f"translate IPv4 sources to {pool}, ports {self._ports.low}-{self._ports.high}"]
        if self._limit:
            lines.append(f"give a subscriber at most {self._limit} ports of each protocol")
        return [*lines, str(self._timeouts), f"rest a freed port for {self._hold_down} s"]

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "mappings": Handler("inside and outside end, and seconds left", read=self._listing),
            "usage": Handler("ports in use, by address and protocol", read=self._usage),
        }

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, NAT)
        if (earlier._pool, earlier._ports) != (self._pool, self._ports):
            yield "another ADDRESS or PORTS starts with no mappings, so all its connections end"

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        found: dict[Box, None] = {}
        for box in boxes:
            if box.family != 4:
                found[box] = None
                continue
            for protocol in PROTOCOLS.values():
                if box.protocol.low <= protocol <= box.protocol.high:
                    ports = box.source_ports if protocol == ICMP else self._ports
                    narrowed = box._replace(protocol=Span(protocol, protocol), source_ports=ports)
                    for each in self._pool:
                        found[narrowed._replace(source=Span.of(each))] = None
        return list(found)

    def write(self, ctx: Context) -> None:
        b, ports = ctx.b, ctx.scratch.view(_PORTS, SCRATCH_BYTES - _PORTS.size)
        outward, inward, leaving = b.point(), b.point(), b.point()
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            with b.when(ctx.packet.flow.family != 4):
                ctx.leave(arrival.onward[0])
            b.fill(ports, onward=arrival.onward[0], back=arrival.port, is_hairpin=0)
            b.go(inward if arrival.is_return else outward)
        b.enter(outward)
        self._outward(ctx)
        b.go(leaving, ~self._mappings.has_address(ctx.packet.flow.destination.low))
        b.fill(ports, onward=ports.back, is_hairpin=1)
        b.enter(inward)
        self._inward(ctx)
        with b.when(ports.is_hairpin != 0):
            ctx.count("hairpinned")
        b.enter(leaving)
        leave_by(
            ctx, ports.onward, (p for each in ctx.arrivals for p in (each.port, each.onward[0]))
        )

    def _outward(self, ctx: Context) -> None:
        b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
        untranslatable, unmapped = Label(), Label()
        with b.block() as translated:
            kind = _kind(ctx, _ECHO_REQUEST, untranslatable)
            port, now = port_of(b, flow, "source"), _clock(ctx)
            resets = (flow.protocol == TCP) & (tcp.header(packet).flags & h.TCP_RST != 0)
            opens_none = is_passive(packet) | resets
            if b.is_replicated:
                # Its mapping may be on its way from a sibling, and another port would reset it.
                opens_none |= (flow.protocol == TCP) & (tcp.header(packet).flags & h.TCP_SYN == 0)

            def follow(mapping: Place) -> None:
                with b.when(~is_passive(packet)):
                    states.follow_outward(b, packet, mapping, now, self._timeouts)

            address, outer_port = self._mappings.outward(
                ctx, kind, port, now, ~opens_none, follow, unmapped
            )
            rewrite(ctx, "source", address, outer_port, untranslatable, any_sender=True)
            b.goto(translated)
            _drops(ctx, untranslatable, unmapped)

    def _inward(self, ctx: Context) -> None:
        b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
        untranslatable, unmapped = Label(), Label()
        with b.block() as translated:
            kind = _kind(ctx, _ECHO_REPLY, untranslatable)
            port, now = port_of(b, flow, "destination"), _clock(ctx)
            mapping = self._mappings.inward(ctx, kind, port, now, unmapped)
            states.check_sender(b, flow, mapping, unmapped)
            with b.when(~is_passive(packet)):
                states.follow_inward(b, packet, mapping, now, self._timeouts)
            rewrite(ctx, "destination", mapping.address, mapping.port, untranslatable)
            b.goto(translated)
            _drops(ctx, untranslatable, unmapped)

    def _listing(self, tables: Tables) -> str:
        return records.listing(
            f"{protocol} {IPv4Address(inside)}:{inside_port} {outside}:{port} {left}"
            for protocol, inside, inside_port, outside, port, left in self._mappings.standing(
                tables
            )
        )

    def _usage(self, tables: Tables) -> str:
        counts = {(each.address, name): 0 for each in self.claims for name in PROTOCOLS}
        for each in self._mappings.standing(tables):
            counts[each.outside, each.protocol] += 1
        size = self._ports.high - self._ports.low + 1
        return "\n".join(f"{at} {name} {count} of {size}" for (at, name), count in counts.items())


def _prefixes(text: str) -> list[IPv4Network]:
    found = [a.prefix4(word) for word in text.split() or [""]]
    for each in found:
        if each[0].is_multicast or each[0].is_loopback or int(each[0]) >> 24 in (0, 255):
            raise a.expected("a unicast address", str(each))
    return found


def _clock(ctx: Context) -> Place:
    return ctx.b.variable(U64, ctx.now(coarse=True) // a.SECOND)


def _kind(ctx: Context, echo: int, untranslatable: Label) -> Place:
    """Returns the position of the packet's protocol in PROTOCOLS."""
    b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
    kind = b.variable()
    # A redirect or a source quench is an error too, but its flow is not its quote's.
    is_quoted = flow.network_at != packet.network_at
    b.goto(untranslatable, packet.unknown != 0)
    with b.block() as known:
        for position, protocol in enumerate(PROTOCOLS.values()):
            b.set(kind, position)
            if protocol != ICMP:
                b.goto(known, flow.protocol == protocol)
        b.goto(untranslatable, flow.protocol != ICMP)
        # A quote shows an echo that went the other way.
        wanted = b.variable(U64, echo)
        with b.when((packet.is_icmp_error != 0) & is_quoted):
            b.set(wanted, _ECHO_REQUEST + _ECHO_REPLY - echo)
        b.goto(untranslatable, flow.transport.view(h.ICMP_HEADER).type != wanted)
    return kind


def _drops(ctx: Context, untranslatable: Label, unmapped: Label) -> None:
    for label, counter in ((untranslatable, "untranslatable"), (unmapped, "unmapped")):
        ctx.b.mark(label)
        ctx.drop(counter)
