"""Stands for a virtual address, and sends each of its flows to one back end."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U16, U32, U64, Array, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import ALWAYS, NEVER, Condition, Place
from flowsig.fpr.health import Verdict
from flowsig.middleboxes.load_balancer import maglev
from flowsig.middleboxes.load_balancer.backends import (
    TARGET,
    Backend,
    Checking,
    backends_of,
    checking,
    unusable,
)
from flowsig.nslp.model import Direction, Pm
from flowsig.nslp.platform_api import Check
from flowsig.pattern import Box, Span
from flowsig.pattern.names import DCCP, SCTP, TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key, records, tcp
from flowsig.pm.conntrack.allocation import is_same_translation, set_translation
from flowsig.pm.conntrack.records import Connection
from flowsig.pm.conntrack.tables import CONNECTIONS, MAX_CONNECTIONS, TRANSLATION
from flowsig.pm.conntrack.tcp import State
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, is_passive, is_request
from flowsig.pm.module import (
    Arrival,
    Claim,
    Context,
    Handler,
    Keywords,
    Module,
    PmError,
    Rows,
    Tables,
)
from flowsig.pm.packet.parse import Unknown
from flowsig.pm.packet.rewrite import Side, is_echo, rewrite
from flowsig.pm.rule_config import with_setting
from flowsig.text import address_and_port, quoted

MAX_BACKENDS = 512

_SLOTS = Table("slots", TableKind.ARRAY, U32, Array(U16, maglev.SLOTS), 1)
_LIVE_SLOTS = replace(_SLOTS, name="live")
"""The slots again, with those of the back ends that are down dealt to the others."""
_AVOIDED = 1 << 8
"""A member's row holds its Verdict, and this bit while the flows that are checked avoid it."""
_KNOWN = Table("known", TableKind.HASH, TARGET, U64, 4 * MAX_BACKENDS)
"""Every back end that it has or had, with when that was last loaded. A packet from one of these
that belongs to no flow could show the client an address that it never asked for."""
_WORK = Layout(translation=TRANSLATION, target=TARGET, is_free=U64)
_WITH_CONNECTIONS = (TCP, SCTP, DCCP)
_PORTS_TRIED = 16
_FIRST_EPHEMERAL_PORT, _FIRST_USER_PORT = 0x8000, 1024
_LATE_ANSWER_SECONDS = 5
"""For so long after a flow has moved, its former back end may still answer."""
_HANDSHAKE_SECONDS = 120


class LoadBalancer(Module):
    counters = (
        "passed",
        "flows",
        "no-backend",
        "not-served",
        "malformed",
        "no-flow",
        "full",
        "conflict",
    )
    keywords = Keywords(
        "PORT BACKENDS POOL TIMEOUT CAPACITY CHECK", positional="ADDRESS", repeatable="BACKENDS"
    )

    connection_data = TRANSLATION
    local_tables = (_KNOWN,)

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self._address = args.need("ADDRESS", a.address)
        self._family = self._address.version
        self._port = args.get("PORT", a.integer(1, 0xFFFF), 0)
        given = [each for some in args.every("BACKENDS", backends_of) for each in some]
        self._pool = args.get("POOL", a.prefix, None)
        idle = min(-(-args.get("TIMEOUT", a.time, 900 * a.SECOND) // a.SECOND), 2**30)
        self._timeouts = Timeouts(udp=idle, tcp=idle, icmp=idle)
        if "BACKENDS" not in args:
            raise PmError("BACKENDS is missing")
        self._backends = [each._replace(port=each.port or self._port) for each in given]
        self._check()
        ports = Span(self._port, self._port) if self._port else None
        self.claims = (Claim(Direction.INGRESS, self._address, ports),)
        self._targets = Table("targets", TableKind.ARRAY, U32, TARGET, len(self._backends) or 1)
        self._members = replace(_KNOWN, name="members", capacity=self._targets.capacity)
        self.connections = args.get("CAPACITY", a.integer(1, MAX_CONNECTIONS), 0)
        self.tables, self.persistent_tables = (_SLOTS, self._targets, self._members), (_KNOWN,)
        self._checking = args.get("CHECK", checking, Checking("tcp") if self._port else None)
        self._checks_all = "CHECK" in args
        if self._checking and self._checking.kind != "icmp" and not self._port:
            raise PmError(f"CHECK {self._checking.kind} needs PORT")
        if self._checking and self._backends:
            self.checks = tuple(map(self._checking.of, self._backends))
            self.tables += (_LIVE_SLOTS,)

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        balancer = cls(pm)
        if cause := unusable(balancer._address):
            yield f"ADDRESS: {balancer._address} {cause}"
        for each in balancer._backends:
            if cause := unusable(each.address):
                yield f"BACKENDS: {each.name} {cause}"
            if each.address == balancer._address:
                yield f"BACKENDS: {each.name} is the virtual address"

    def _check(self) -> None:
        if len(self._backends) > MAX_BACKENDS:
            raise PmError(f"BACKENDS: there may be {MAX_BACKENDS} at most")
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
        virtual = address_and_port(self._address, self._port)
        lines = [f"{virtual} to {each.name}, weight {each.weight}" for each in self._backends]
        if self._checking and self.checks:
            flows = "all flows" if self._checks_all else "TCP flows"
            lines.append(f"check by {' '.join(self._checking).strip()}, for {flows}")
        return [*(lines or [f"{virtual} has no back end"]), "pass what is for other addresses"]

    def rows(self) -> Mapping[Table, Rows]:
        if not self._backends:
            return {}
        targets = Rows.of((index_key(at), each.packed) for at, each in enumerate(self._backends))
        members = Rows.of((each.packed, bytes(U64.size)) for each in self._backends)
        slots = Rows(flow_key.FIRST, self._slots(frozenset()))
        found = {_SLOTS: slots, self._targets: targets, self._members: members, _KNOWN: members}
        return found | ({_LIVE_SLOTS: slots} if self.checks else {})

    def _slots(self, avoided: frozenset[str]) -> bytes:
        return maglev.without(tuple((e.name, e.weight) for e in self._backends), avoided)

    def verdicts(self, tables: Tables) -> dict[Check, Verdict]:
        rows = (tables.get(self._members, each.packed) or b"\0" for each in self._backends)
        return {check: Verdict(row[0]) for check, row in zip(self.checks, rows, strict=False)}

    def set_verdicts(self, tables: Tables, verdicts: Mapping[Check, Verdict]) -> None:
        found = [verdicts.get(each, Verdict.UNKNOWN) for each in self.checks]
        down = [e.name for e, got in zip(self._backends, found, strict=True) if got is Verdict.DOWN]
        avoided = frozenset(down if len(down) < len(found) else ())
        tables.put(_LIVE_SLOTS, flow_key.FIRST, self._slots(avoided))
        for each, verdict in zip(self._backends, found, strict=True):
            row = verdict + _AVOIDED * (each.name in avoided)
            tables.put(self._members, each.packed, row.to_bytes(U64.size, "little"))

    def carry_over(self, tables: Tables) -> None:
        current = {each.packed for each in self._backends}
        former = sorted(
            (int.from_bytes(loaded, "little"), key)
            for key, loaded in tables.items(_KNOWN)
            if key not in current
        )
        for _, key in former[: -(_KNOWN.capacity - MAX_BACKENDS)]:
            tables.delete(_KNOWN, key)
        for key in current:
            tables.put(_KNOWN, key, tables.now().to_bytes(U64.size, "little"))

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, LoadBalancer)
        if earlier._address != self._address:
            yield f"connections to {earlier._address} end"
            return
        if self._port and earlier._port != self._port:
            others = f"port {earlier._port}" if earlier._port else f"ports other than {self._port}"
            yield f"connections to {others} end"
        if self._pool and not (earlier._pool and earlier._pool.subnet_of(self._pool)):  # type: ignore[arg-type]
            yield f"connections with back ends outside {self._pool} end"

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
                "the back ends; connections that stand keep theirs",
                lambda _: "\n".join(map(str, self._backends)),
                self._with_backends,
            ),
            "flows": Handler("each flow, with its back end", self._list),
            "load": Handler("the flows of each back end", self._load),
            "health": Handler("whether each back end is up, down or drained", self._health),
            "evict": Handler("forgets the flows of the back ends named", act=self._evict),
        }

    def _with_backends(self, text: str) -> str:
        backends = backends_of(" ".join(a.split(text, lines=True)))
        return with_setting(self.pm.config, "BACKENDS", [" ".join(map(str, backends))])

    def _live(self, tables: Tables) -> Iterator[tuple[bytes, Connection, Backend]]:
        """Yields the balanced connections: not the closed ones, nor those made straight to a back
        end.
        """
        for key, each in records.standing(tables, is_translated=True):
            is_served = each.ends.server == str(self._address)
            if is_served and each.translated and State[each.state] < State.LAST_ACK:
                port = each.translated.server_port if self._port else 0
                yield key, each, Backend(ip_address(each.translated.server), port)

    def _list(self, tables: Tables) -> str:
        return flow_key.listing(
            f"{flow_key.protocol_name(each.protocol)}"
            f" {address_and_port(ip_address(each.ends.client), each.ends.client_port)} {to}"
            for _, each, to in self._live(tables)
        )

    def _load(self, tables: Tables) -> str:
        current = dict.fromkeys((each.name for each in self._backends), 0)
        counts = current | Counter(backend.name for *_, backend in self._live(tables))
        return "\n".join(
            f"{name} {count}" + " draining" * (name not in current)
            for name, count in counts.items()
        )

    def _health(self, tables: Tables) -> str:
        states = dict.fromkeys((each.name for each in self._backends), Verdict.UNCHECKED.name)
        if self.checks:
            verdicts = self.verdicts(tables)
            states = {e: verdicts[check].name for e, check in zip(states, self.checks, strict=True)}
        busy = {backend.name for *_, backend in self._live(tables)}
        for key in sorted(key for key, _ in tables.items(_KNOWN)):
            name = Backend.unpacked(key, self._family).name
            states.setdefault(name, "draining" if name in busy else "drained")
        return "\n".join(f"{name} {state.lower()}" for name, state in states.items())

    def _evict(self, tables: Tables, text: str) -> None:
        named = {(each.address, each.port) for each in backends_of(text.replace(",", " "))}
        if not named:
            raise PmError(f"name the back ends, not {quoted(text)}")
        for key, _, backend in list(self._live(tables)):
            if {(backend.address, backend.port), (backend.address, 0)} & named:
                tables.delete(CONNECTIONS, key)

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b, packet = ctx.b, ctx.packet
        tracker, work = Tracker(ctx, self._timeouts, arrival.is_return), ctx.scratch.view(_WORK)
        is_whole = (packet.flow.family == self._family) & (packet.unknown == Unknown.NOTHING)
        with b.when(is_whole) as done:
            with b.block() as failed:
                tracker.begin(failed)
                with b.block() as translated:
                    (self._answer if arrival.is_return else self._serve)(
                        ctx, tracker, translated, done
                    )
                self._rewrite(ctx, tracker.key, work.translation, arrival.is_return, failed)
                b.goto(done)
            ctx.drop("malformed")

    def _rewrite(
        self, ctx: Context, key: Place, new: Place, is_return: bool, failed: Label
    ) -> None:
        far: Side = "source" if is_return else "destination"
        near: Side = "destination" if is_return else "source"
        address = new.server.low if self._family == 4 else new.server
        rewrite(ctx, far, address, new.server_port, failed, self._family)
        with ctx.b.rarely(new.client_port != key.client_port):
            rewrite(ctx, near, None, new.client_port, failed, self._family)

    def _serve(self, ctx: Context, tracker: Tracker, translated: Label, untouched: Label) -> None:
        """Handles a client's packet.

        A direct flow to a back end is tracked too, to tell its answers apart.
        """
        b, packet, key = ctx.b, ctx.packet, tracker.key
        new, is_served = (
            ctx.scratch.view(_WORK).translation,
            flow_key.is_at(key.server, self._address),
        )
        with b.rarely(~is_served):
            self._look_up(ctx, _KNOWN, key, key.protocol, untouched)
        if self._port:
            is_other = (key.server_port != self._port) | ~key.protocol.among(UDP, TCP)
            with b.when(is_served & is_other):
                ctx.drop("not-served")
        with b.block() as unknown:
            entry = tracker.find(unknown)
            b.goto(unknown, tracker.is_reopened(entry))
            b.set(new, entry.data.view(TRANSLATION))
            may_move = tracker.is_stale(entry) | tcp.is_syn(packet)
            if self.checks and self._checks_all:
                may_move |= ~key.protocol.among(*_WITH_CONNECTIONS)
            with b.rarely(may_move) as stays:
                b.goto(stays, ~is_served | is_passive(packet))
                self._leave_former_back_end(ctx, tracker, unknown)
                b.set(entry.edition, tracker.setting.edition)
            tracker.follow(entry)
            b.goto(translated)
        with b.seldom():
            self._start_flow(ctx, tracker, is_served, translated)

    def _start_flow(
        self, ctx: Context, tracker: Tracker, is_served: Condition, translated: Label
    ) -> None:
        b, packet, key = ctx.b, ctx.packet, tracker.key
        new = ctx.scratch.view(_WORK).translation
        set_translation(b, new, key)
        with b.when(is_served):
            self._choose(ctx, key, new)
        is_reset = (key.protocol == TCP) & (tcp.header(packet).flags & h.TCP_RST != 0)
        b.goto(translated, is_passive(packet) | is_reset)
        self._avoid_conflict(ctx, tracker)
        self._open(ctx, tracker)
        with b.when(is_served):
            ctx.count("flows")

    def _leave_former_back_end(self, ctx: Context, tracker: Tracker, moved: Label) -> None:
        """Moves a flow off a back end that was removed or is down. A connection must stay."""
        b, key, old = ctx.b, tracker.key, ctx.scratch.view(_WORK).translation
        if not self._backends:
            return
        with b.block() as stays:
            with b.block() as former:
                member = self._look_up(ctx, self._members, old, key.protocol, former)
                b.goto(stays, ~(self._is_checked(key) & (member >= _AVOIDED)))
            is_connected = key.protocol.among(*_WITH_CONNECTIONS) & ~tcp.is_syn(ctx.packet)
            b.goto(stays, is_connected & self._is_in_pool(old.server))
            b.set(tracker.find_reply(old, moved).expires, tracker.now + _LATE_ANSWER_SECONDS)
            b.goto(moved)

    def _is_in_pool(self, address: Place) -> Condition:
        """Tests whether an address is in the pool.

        The replies of any other may not reach the service.
        """
        if not self._pool:
            return ALWAYS
        masks, values = (divmod(int(each), 2**64) for each in (self._pool.netmask, self._pool[0]))
        return (address.high & masks[0] == values[0]) & (address.low & masks[1] == values[1])

    def _look_up(
        self, ctx: Context, table: Table, end: Place, protocol: Place, missing: Label
    ) -> Place:
        """Finds the row of the server of a KEY or TRANSLATION."""
        b, target = ctx.b, ctx.scratch.view(_WORK).target
        b.clear(target)
        b.set(target.address, end.server)
        if self._port:
            b.goto(missing, ~protocol.among(UDP, TCP))
            b.set(target.port, end.server_port)
        return b.lookup(table, target, missing)

    def _is_checked(self, key: Place) -> Condition:
        return NEVER if not self.checks else ALWAYS if self._checks_all else key.protocol == TCP

    def _choose(self, ctx: Context, key: Place, new: Place) -> None:
        b = ctx.b
        with b.block() as chosen:
            with b.block() as missing:
                if self._backends:
                    rest = (key.client_port << 16 | key.server_port) << 8 | key.protocol
                    slot = flow_key.hashed(b, (key.client.high, key.client.low, rest))
                    owner = b.variable(U32, b.lookup(_SLOTS, 0, missing)[slot])
                    # A proof covers every back end, and so also those that are left.
                    if self.checks and not b.explains:
                        with b.when(self._is_checked(key)):
                            b.set(owner, b.lookup(_LIVE_SLOTS, 0, missing)[slot])
                    target = b.lookup(self._targets, owner, missing)
                    b.set(new.server, target.address)
                    if self._port:
                        b.set(new.server_port, target.port)
                    b.goto(chosen)
            ctx.drop("no-backend")

    def _avoid_conflict(self, ctx: Context, tracker: Tracker) -> None:
        """Two flows must not look the same to a back end. The later gets another client port."""
        b, key, work = ctx.b, tracker.key, ctx.scratch.view(_WORK)
        new = work.translation
        with b.assumed():
            b.set(work.is_free, 0)
            with b.iterate(_PORTS_TRIED, _PORTS_TRIED) as (_, stop), b.block() as again:
                with b.block() as free:
                    reply = tracker.find_reply(new, free)
                    b.goto(free, is_same_translation(reply.data.view(TRANSLATION), key))
                    b.goto(free, tracker.find_behind(reply, free).state >= State.LAST_ACK)
                    is_ping = is_echo(ctx.packet.flow)
                    b.goto(stop, ~(key.protocol.among(UDP, TCP) | is_ping))
                    b.set(new.client_port, ctx.random() | _FIRST_EPHEMERAL_PORT)
                    with b.when(is_ping):
                        b.set(new.server_port, new.client_port)
                    b.goto(again)
                b.set(work.is_free, 1)
                b.goto(stop)
            with b.when(work.is_free == 0):
                ctx.drop("conflict")

    def _open(self, ctx: Context, tracker: Tracker) -> None:
        b, new = ctx.b, ctx.scratch.view(_WORK).translation
        with b.block() as opened:
            with b.block() as full:
                b.set(tracker.draft().view(TRANSLATION), new)
                tracker.translate(new)
                tracker.open(full)
                b.goto(opened)
            ctx.drop("full")

    def _answer(self, ctx: Context, tracker: Tracker, translated: Label, untouched: Label) -> None:
        b, packet, key = ctx.b, ctx.packet, tracker.key
        new = ctx.scratch.view(_WORK).translation
        with b.block() as unknown:
            reply = tracker.find_reply(key, unknown)
            b.set(new, reply.data.view(TRANSLATION))
            b.goto(translated, reply.expires > tracker.now)
            entry = tracker.find_behind(reply, unknown)
            b.goto(untouched, is_request(packet))
            tracker.follow(entry)
            b.goto(translated)
        with b.block():
            self._look_up(ctx, _KNOWN, key, key.protocol, untouched)
        with b.block() as direct:
            with b.when((key.protocol == TCP) & ~is_passive(packet)):
                b.goto(direct, tcp.is_syn(packet))
                # Its SYN may have gone round the service. Had it come this way, its flow would
                # still be known, unless that had to make room.
                with b.when(tcp.has_flags_of(packet, tcp.Segment.SYN_ACK)):
                    tracker.unless_lately_full(_HANDSHAKE_SECONDS, direct)
            # A ping, or a query to a well-known port, is the back end's own.
            asks = (key.client_port < _FIRST_USER_PORT) & (key.server_port >= _FIRST_USER_PORT)
            b.goto(
                untouched,
                is_request(packet) | (NEVER if self._port else asks & (key.protocol == UDP)),
            )
            ctx.drop("no-flow")
        set_translation(b, new, key)
        self._open(ctx, tracker)
