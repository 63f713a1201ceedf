"""A carrier-grade NAT for IPv4 (RFC 4787, 5382, 5508 and 6888). See docs/pms/nat.md."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network, collapse_addresses

from flowsig import pattern
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, U64, Layout
from flowsig.compiler.ir.values import Condition, Place
from flowsig.middleboxes.nat import forwards, states
from flowsig.middleboxes.nat.mappings import PROTOCOLS, Mappings, Others
from flowsig.nslp.model import Direction, Pm
from flowsig.pattern import Box, Span
from flowsig.pattern.names import ICMP, TCP
from flowsig.pm import allowances, host_ports
from flowsig.pm import arguments as a
from flowsig.pm.classify import inline
from flowsig.pm.conntrack import records, tcp, timeouts
from flowsig.pm.conntrack.tables import TRANSLATION
from flowsig.pm.conntrack.tracker import is_passive
from flowsig.pm.leases import LEASE
from flowsig.pm.module import (
    SCRATCH_BYTES,
    Claim,
    Context,
    Handler,
    Keywords,
    LogEntry,
    Module,
    PmError,
    Tables,
    leave_by,
)
from flowsig.pm.packet.rewrite import port_of, rewrite

MAX_ADDRESSES, MAX_PREFIXES = 256, 16

_ECHO_REPLY, _ECHO_REQUEST = 0, 8
_ALL_PORTS, _PORTS_OF_THE_HOST = (1024, 65535), "61000-65535"
"""The second lie above the default of Linux's ip_local_port_range."""
_BESIDE_HOST = "BESIDE_HOST"
"""The platform adds this keyword. The host then gets what no mapping is for."""
_NEW_KEYWORDS = "FORWARD STATIC ONLY LOG"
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
    connection_data = TRANSLATION
    keywords = Keywords(
        f"PORTS PORT_LIMIT HOLD_DOWN {timeouts.KEYWORDS} {_NEW_KEYWORDS} {_BESIDE_HOST}",
        positional="ADDRESS",
        repeatable="ADDRESS FORWARD STATIC",
    )

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        given = a.Arguments.of(pm.config, self.keywords)
        self.borrows_address, self._has_ports = "ADDRESS" not in given, "PORTS" in given
        listed = (prefix for each in given.every("ADDRESS", _prefixes) for prefix in each)
        self._pool = tuple(collapse_addresses(listed))
        if sum(each.num_addresses for each in self._pool) > MAX_ADDRESSES:
            raise PmError(f"ADDRESS: a NAT has at most {MAX_ADDRESSES} addresses")
        if len(self._pool) > MAX_PREFIXES:
            raise PmError(f"ADDRESS: the addresses must form at most {MAX_PREFIXES} prefixes")
        self._ports = Span(*given.get("PORTS", a.port_range, _ALL_PORTS))
        if not self._ports.low:
            raise PmError("PORTS: port 0 cannot be used")
        self._limit = given.get("PORT_LIMIT", a.integer(0, 65535), 0)
        self._hold_down = given.get("HOLD_DOWN", timeouts.seconds, 120)
        self._timeouts = states.TIMEOUTS.overridden(given)
        self._addresses = [address for each in self._pool for address in each]
        self._fixed = fixed = forwards.Forwards(
            given.every("FORWARD", forwards.read_forward),
            given.every("STATIC", forwards.read_static),
            next(iter(self._addresses), None),
        )
        if shared := {each.outside for each in fixed.statics}.intersection(self._addresses):
            raise PmError(f"STATIC: {min(shared)} is the NAT's own address; use FORWARD")
        self._only_text = " ".join(given.get("ONLY", str, "").split())
        self._only = given.get("ONLY", _pattern, None)
        self._tracks_direct = self._only not in (None, pattern.Const(False))
        if fixed.forwards or self._tracks_direct:
            self.connections = 0
        self.logs = given.get("LOG", lambda text: not text or a.boolean(text), False)
        self.shares_ports = _BESIDE_HOST in given
        self.tables = (allowances.ALLOWANCES,) * self.logs
        others = Others(fixed.forwards, self.shares_ports)
        self._mappings = Mappings(
            self._pool, self._ports, self._limit, self._hold_down, others, self.logs
        )
        self.persistent_tables = self._mappings.tables
        pooled = (Claim(Direction.EGRESS, each, self._ports) for each in self._addresses)
        self.claims = (*pooled, *fixed.claims())

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        given = a.Arguments.of(pm.config, cls.keywords)
        if _BESIDE_HOST in given:
            yield f"only the platform sets {_BESIDE_HOST}"
        if "ONLY" in given and (pitfall := pattern.pitfall(given.need("ONLY", str))):
            yield f"ONLY: {pitfall}"

    @classmethod
    def novelty(cls, pm: Pm) -> str:
        given = a.Arguments.of(pm.config, cls.keywords)
        new = (f"has {name}" for name in _NEW_KEYWORDS.split() if name in given)
        return next(new, "" if "ADDRESS" in given else "has no ADDRESS")

    def config_at(self, outside: Sequence[IPv4Address], is_beside_host: bool) -> str:
        addresses = outside[:1] if self.borrows_address else self._addresses
        if not set(addresses).intersection(outside):
            return self.pm.config
        added = [f"ADDRESS {outside[0]}"] * self.borrows_address
        added += [f"PORTS {_PORTS_OF_THE_HOST}"] * (not self._has_ports)
        added += [_BESIDE_HOST] * (is_beside_host and len(addresses) == 1)
        return "\n".join([self.pm.config, *added])

    @property
    def code_key(self) -> Hashable:
        ports = tuple(each.direction for each in self.pm.ports)
        fixed = self._fixed.forwards, self._fixed.statics, self._only, self.shares_ports
        return self._pool, self._ports, self._limit, self._hold_down, self._timeouts, ports, fixed

    def describe(self) -> list[str]:
        pool = " ".join(str(each).removesuffix("/32") for each in self._pool)
        lines = [*map(str, self._fixed.forwards), *map(str, self._fixed.statics)]
        sources = f"the IPv4 sources of {self._only_text}" if self._only_text else "IPv4 sources"
        outside = f"{pool}, ports {self._ports.low}-{self._ports.high}"
        if self.borrows_address:
            ports = f"{self._ports.low}-{self._ports.high}"
            outside = (
                f"the egress's address, ports {ports if self._has_ports else _PORTS_OF_THE_HOST}"
            )
        lines.append(f"translate {sources} to {outside}")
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
        elif gone := [
            each
            for each in (*earlier._fixed.forwards, *earlier._fixed.statics)
            if each not in (*self._fixed.forwards, *self._fixed.statics)
        ]:
            yield f"it will no longer {gone[0]}, so those connections end"
        elif earlier._only != self._only:
            yield "connections end that the new ONLY translates otherwise"

    def log_entry(self, detail: int) -> LogEntry:
        _, address, port = self._mappings.end_of(detail)
        return LogEntry("nat", {"outside_ip": str(address), "outside_port": port})

    def rewritten(self, boxes: Sequence[Box]) -> Sequence[Box]:
        found: dict[Box, None] = {}
        for box in boxes:
            if box.family != 4:
                found[box] = None
                continue
            found |= dict.fromkeys([*self._fixed.rewritten(box), *[box] * (self._only is not None)])
            for protocol in PROTOCOLS.values():
                if box.protocol.low <= protocol <= box.protocol.high:
                    ports = box.source_ports if protocol == ICMP else self._ports
                    narrowed = box._replace(protocol=Span(protocol, protocol), source_ports=ports)
                    for each in self._pool:
                        found[narrowed._replace(source=Span.of(each))] = None
        return list(found)

    def write(self, ctx: Context) -> None:
        if self.borrows_address:
            raise PmError("it needs an ADDRESS, as it is in no route")
        b, ports = ctx.b, _ports(ctx)
        outward, inward, leaving = b.point(), b.point(), b.point()
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            with b.when(ctx.packet.flow.family != 4):
                ctx.leave(arrival.onward[0])
            b.fill(ports, onward=arrival.onward[0], back=arrival.port, is_hairpin=0)
            b.go(inward if arrival.is_return else outward)
        b.enter(outward)
        self._outward(ctx)
        b.go(leaving, ~self._is_for_outside(ctx))
        b.fill(ports, onward=ports.back, is_hairpin=1)
        b.enter(inward)
        self._inward(ctx)
        with b.when(ports.is_hairpin != 0):
            ctx.count("hairpinned")
        b.enter(leaving)
        leave_by(
            ctx, ports.onward, (p for each in ctx.arrivals for p in (each.port, each.onward[0]))
        )

    def _is_for_outside(self, ctx: Context) -> Condition:
        address = ctx.packet.flow.destination.low
        return self._mappings.has_address(address) | self._fixed.has_address(address)

    def _outward(self, ctx: Context) -> None:
        b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
        untranslatable, unmapped = Label(), Label()
        with b.block() as translated:
            if self.shares_ports:
                self._leave_to_host(ctx)
            if self.connections is not None:
                limits, any_end = self._timeouts, self._tracks_direct
                self._fixed.outward(ctx, limits, any_end, translated, untranslatable)
            self._fixed.translate_static(ctx, "source", translated, untranslatable)
            if self._only is not None:
                # A hairpin needs an outside source, or its answers would not come this way.
                with b.block():
                    matches = inline.condition(b, flow, self._only)
                    b.goto(translated, ~matches & ~self._is_for_outside(ctx))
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
            _drop_at(ctx, untranslatable, "untranslatable")
            _drop_at(ctx, unmapped, "unmapped")

    def _leave_to_host(self, ctx: Context) -> None:
        """Gives the host what the inside sends to one of its sockets."""
        b, flow = ctx.b, ctx.packet.flow
        port = flow.transport.view(h.PORTS).destination
        is_in_range = (port >= self._ports.low) & (port <= self._ports.high)
        with b.rarely(self._mappings.has_address(flow.destination.low) & is_in_range) as other:
            b.goto(other, self._fixed.is_forwarded(flow))
            with b.block() as taken:
                host_ports.if_taken(b, flow.protocol, port, taken)
                b.goto(other)
            ctx.to_host()

    def _inward(self, ctx: Context) -> None:
        b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
        untranslatable, unmapped = Label(), Label()
        with b.block() as translated:
            if self.connections is not None:
                with b.block():
                    is_direct = None
                    if self._only is not None and self._tracks_direct:
                        mirrors = inline.condition(b, flow, pattern.swapped(self._only))
                        is_direct = mirrors & ~self._is_for_outside(ctx)
                    self._fixed.inward(ctx, self._timeouts, is_direct, translated, untranslatable)
            self._fixed.translate_static(ctx, "destination", translated, untranslatable)
            if self._only is not None:
                b.goto(translated, ~self._is_for_outside(ctx))
            kind = _kind(ctx, _ECHO_REPLY, untranslatable)
            port, now = port_of(b, flow, "destination"), _clock(ctx)
            mapping = self._mappings.inward(ctx, kind, port, now, unmapped)
            states.check_sender(b, flow, mapping, unmapped)
            with b.when(~is_passive(packet)):
                states.follow_inward(b, packet, mapping, now, self._timeouts)
            rewrite(ctx, "destination", mapping.address, mapping.port, untranslatable)
            b.goto(translated)
            _drop_at(ctx, untranslatable, "untranslatable")
            b.mark(unmapped)
            if self.shares_ports:
                is_hosts = self._mappings.has_address(flow.destination.low)
                with b.when(is_hosts & (_ports(ctx).is_hairpin == 0)):
                    ctx.to_host()
            ctx.drop("unmapped")

    def _listing(self, tables: Tables) -> str:
        return records.listing(
            f"{protocol} {IPv4Address(inside)}:{inside_port} {outside}:{port} {left}"
            for protocol, inside, inside_port, outside, port, left in self._mappings.standing(
                tables
            )
        )

    def _usage(self, tables: Tables) -> str:
        counts = {(each, name): 0 for each in self._addresses for name in PROTOCOLS}
        for each in self._mappings.standing(tables):
            counts[each.outside, each.protocol] += 1
        size = self._ports.high - self._ports.low + 1
        return "\n".join(f"{at} {name} {count} of {size}" for (at, name), count in counts.items())


def _prefixes(text: str) -> list[IPv4Network]:
    found = [a.prefix4(word) for word in text.split() or [""]]
    for each in found:
        if not forwards.is_unicast(each[0]):
            raise a.expected("a unicast address", str(each))
    return found


def _pattern(text: str) -> pattern.Pattern:
    try:
        return pattern.parse(text)
    except pattern.PatternError as error:
        raise PmError(str(error)) from None


def _ports(ctx: Context) -> Place:
    return ctx.scratch.view(_PORTS, SCRATCH_BYTES - _PORTS.size)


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


def _drop_at(ctx: Context, label: Label, counter: str) -> None:
    ctx.b.mark(label)
    ctx.drop(counter)
