"""Passes or drops by rules, and by the connections that they let in. See docs/pms/firewall.md."""

import copy
import re
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence

from flowsig import pattern
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Listing
from flowsig.compiler.ir.types import U32, U64, Array, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import PACKET_LENGTH, Condition, Place
from flowsig.nslp.model import Pm
from flowsig.pattern import Rule, RuleList
from flowsig.pattern.names import TCP
from flowsig.pattern.opening import is_of_flow, of_opening
from flowsig.pattern.parser import without_comments
from flowsig.pm import allowances
from flowsig.pm import arguments as a
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.conntrack import records, tcp, timeouts
from flowsig.pm.conntrack.tables import MAX_CONNECTIONS, Kind
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, is_passive, is_request
from flowsig.pm.module import (
    SCRATCH_BYTES,
    Context,
    Handler,
    Keywords,
    LogEntry,
    Module,
    PmError,
    Rows,
    Tables,
    leave_by,
)
from flowsig.pm.packet.parse import stays_on_link

_KEYWORDS = f"STATEFUL CONNECTIONS {timeouts.KEYWORDS}"
_OPTION = re.compile(
    rf"(?:\s|{a.COMMENT}|#[^\n]*+)*+((?:{_KEYWORDS.replace(' ', '|')})\b[^,\n#/]*),?", re.I | re.S
)
_HITS = Layout(packets=U64, bytes=U64)
_MAX_HITS_A_ROW = 256
_PORTS = Layout(onward=U32, is_return=U32, back=U32)
_ALLOWS, _REJECTS, _LOGS = 1, 2, 4
"""The bits of a rule's outcome."""


class Firewall(Module):
    counters: tuple[str, ...] = ("passed", "dropped")
    keywords = Keywords(_KEYWORDS)

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._options, text = _split(pm.config)
        given = a.Arguments.of(self.arguments(pm), self.keywords)
        self._list = listed = pattern.parse_rules(text)
        self._rules = _rule_set("rules", listed.rules, listed.allow_by_default)
        self._inbound = _rule_set("inbound", listed.inbound) if listed.inbound else None
        self.rejects = any(each.rejects for each in (*listed.rules, *listed.inbound))
        self.logs = any(each.logs for each in (*listed.rules, *listed.inbound))
        self._earlier: RuleSet | None = None
        """The stateless list that it replaces, whose connections it adopts."""
        self._sides: list[list[RuleSet]] = []
        """The rules for standing connections: for outbound ones, and then for any inbound ones."""
        self._timeouts = Timeouts().overridden(given)
        self.is_stateful_by_default = "STATEFUL" not in given and not _ends_open(self._list)
        if given.get("STATEFUL", _is_on, self.is_stateful_by_default):
            self.counters += ("opened", "unsolicited", "full", "invalid")
            self.connections = given.get("CONNECTIONS", a.integer(1, MAX_CONNECTIONS), 0)
            self.adoption_seconds = max(self._timeouts.tcp, self._timeouts.udp)
            default = listed.allow_by_default
            self._sides = [_for_standing_connections("", self._rules, listed.rules, default)]
            if self._inbound:
                self._sides.append(_for_standing_connections("in_", self._inbound, listed.inbound))
        elif listed.inbound:
            raise PmError("`inbound` rules need state, so STATEFUL cannot be false")
        elif name := next((each for each in _KEYWORDS.split()[1:] if each in given), None):
            raise PmError(f"{name} needs STATEFUL")
        self.counters += ("rejected",) * self.rejects
        # A default behind a last rule for all is never met, and has no line in `hits`.
        self._first_inbound = len(listed.rules) + (
            not listed.rules or listed.rules[-1].text != "all"
        )
        last = self._first_inbound + len(listed.inbound) if listed.inbound else len(listed.rules)
        capacity = 1 << last.bit_length()
        self._a_row = min(capacity, _MAX_HITS_A_ROW)
        row = Array(_HITS, self._a_row)
        self._hits = Table("hits", TableKind.PER_CPU_ARRAY, U32, row, capacity // self._a_row)
        self._name_tables()

    @classmethod
    def arguments(cls, pm: Pm) -> str:
        parted = (each.partition(" ") for each in _split(pm.config)[0])
        return "\n".join(f"{name.upper()} {value}" for name, _, value in parted)

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        if not re.search(r"[^\s,]", without_comments(_split(pm.config)[1])):
            yield "a Firewall needs rules; to pass everything, write `allow all`"
        yield from pattern.rule_pitfalls(_split(pm.config)[1])

    @classmethod
    def novelty(cls, pm: Pm) -> str:
        is_stated = "STATEFUL" in a.Arguments.of(cls.arguments(pm), cls.keywords)
        listed = pattern.parse_rules(_split(pm.config)[1])
        if listed.inbound or any(each.rejects or each.logs for each in listed.rules):
            return "has a rule with `inbound`, `reject` or `log`"
        is_open = is_stated or _ends_open(listed)
        return "" if is_open else "is an allow list, and so stateful"

    @property
    def code_key(self) -> Hashable:
        ports = tuple(each.direction for each in self.pm.ports)
        sets = [self._rules, self._earlier, self._inbound, *(e for s in self._sides for e in s)]
        code_keys = tuple(each and each.code_key for each in sets)
        inbound = self._inbound and (self._first_inbound, len(self._list.inbound))
        return code_keys, self.tables, self._timeouts, ports, inbound, self.rejects, self.logs

    def adopting(self, earlier: Module) -> Module:
        assert isinstance(earlier, Firewall)
        heir = copy.copy(self)
        is_same = earlier._list == self._list
        heir._earlier = (
            self._rules
            if is_same
            else _rule_set("earlier", earlier._list.rules, earlier._list.allow_by_default)
        )
        heir._name_tables()
        return heir

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, Firewall)
        if self._sides and earlier._list.lines() != self._list.lines():
            yield "connections that its new rules would not let open end"

    def rows(self) -> Mapping[Table, Rows]:
        return {table: rows for each in self._rule_sets() for table, rows in each.rows().items()}

    def describe(self) -> list[str]:
        if not self._sides:
            return self._list.lines()
        count = f"up to {self.connections} " if self.connections else ""
        return [
            f"pass both ways the packets of {count}connections that the rules allow;"
            f" {self._timeouts}",
            "judge other return traffic by the inbound rules"
            if self._inbound
            else "drop other return traffic",
            *self._list.lines(),
        ]

    def handlers(self) -> Mapping[str, Handler]:
        found = {
            "rules": Handler(
                "the rules in force", lambda _: "\n".join(self._list.lines()), self._edit
            ),
            "hits": Handler("each rule's packets and bytes", self._read_hits),
            "reset": Handler("sets the hits to zero", act=self._reset),
        }
        if self._sides:
            summary = "protocol, client, server, state and seconds left"
            found["connections"] = Handler(summary, _list_connections)
            found["flush"] = records.flusher("forgets all connections")
        return found

    def log_entry(self, detail: int) -> LogEntry:
        rules = self._list.inbound if detail >> 32 else self._list.rules
        rule = rules[detail & 0xFFFFFFFF]
        number = (detail & 0xFFFFFFFF) + 1
        fields = {"action": rule.verdict, "rule": str(rule), "rule_number": number}
        return LogEntry("firewall", fields | {"inbound": rule.is_inbound})

    def write(self, ctx: Context) -> None:
        b, ports = ctx.b, _ports(ctx)
        # With state the two directions have little in common. Without, they share one copy.
        for side in (False, True) if self._sides else (None,):
            arrivals = [each for each in ctx.arrivals if side in (None, each.is_return)]
            if not arrivals:
                continue
            judging = b.point()
            for arrival in arrivals:
                b.enter(arrival.point)
                b.fill(ports, onward=arrival.onward[0], is_return=int(arrival.is_return))
                if self.rejects:
                    b.set(ports.back, arrival.port)
                b.go(judging)
            b.enter(judging)
            with b.block() as allowed:
                # Only a wire shows a PM these, and without them nothing that it allows could flow.
                b.goto(allowed, ctx.packet.finds_neighbour != 0)
                if side is None:
                    self._judge_without_state(ctx, ports.is_return != 0)
                else:
                    self._judge_with_state(ctx, side, allowed)
            leave_by(ctx, ports.onward, (each.onward[0] for each in arrivals))

    def _judge_without_state(self, ctx: Context, is_return: Condition) -> None:
        with ctx.b.block():
            found = self._rules.first_match(ctx, is_return)
            denying = [0, *(_LOGS,) * self.logs, *(_REJECTS, _REJECTS | _LOGS) * self.rejects]
            self._rules.judge_syn_as_it_is(ctx, found, denying, is_return)
            self._apply(ctx, found, is_inbound=False)

    def _judge_with_state(self, ctx: Context, is_return: bool, allowed: Label) -> None:
        b, packet, tracker = ctx.b, ctx.packet, Tracker(ctx, self._timeouts, is_return)
        is_ip, invalid, full = packet.flow.family != 0, Label(), Label()
        with b.block() as admitted:
            with b.when(is_ip):
                with b.block() as unknown:
                    tracker.begin(invalid)
                    self._follow(ctx, tracker, False, invalid, unknown)
                    b.goto(allowed)
                self._follow_inbound(ctx, is_return, invalid, allowed)
                if self._earlier:
                    self._adopt(ctx, tracker, self._earlier, is_return, admitted)
                if is_return and self._inbound:
                    self._admit(ctx, self._inbound, True, invalid, allowed)
                    inbound = Tracker(ctx, self._timeouts, False, Kind.INBOUND)
                    inbound.begin(invalid)
                    _open(ctx, inbound, full, allowed)
                elif is_return:
                    ctx.drop("unsolicited")
            if is_return:
                self._apply(ctx, self._rules.first_match(ctx, True), is_inbound=False)
                b.goto(allowed)
            else:
                self._admit(ctx, self._rules, False, invalid, allowed)
        if self._earlier or not is_return:
            b.goto(allowed, is_passive(packet))
            tracker.begin(invalid)
            _open(ctx, tracker, full, allowed)
        if self._earlier or self._inbound or not is_return:
            b.mark(full)
            ctx.drop("full")
        b.mark(invalid)
        ctx.drop("invalid")

    def _admit(
        self, ctx: Context, rules: RuleSet, is_inbound: bool, invalid: Label, allowed: Label
    ) -> None:
        """Judges a packet of no connection, and falls through if it is to open one."""
        b, packet = ctx.b, ctx.packet
        with b.block():
            self._apply(ctx, rules.first_match(ctx), is_inbound)
        b.goto(allowed, (packet.flow.family == 0) | is_passive(packet))
        may_open = tcp.has_flags_of(packet, tcp.Segment.SYN, tcp.Segment.ACK)
        b.goto(invalid, (packet.flow.protocol == TCP) & ~may_open)

    def _follow_inbound(
        self, ctx: Context, is_return: bool, invalid: Label, allowed: Label
    ) -> None:
        """Deals with a packet of an inbound connection, and falls through for any other."""
        b, tracker = ctx.b, Tracker(ctx, self._timeouts, not is_return, Kind.INBOUND)
        if self._inbound:
            with b.block() as unknown:
                tracker.begin(invalid)
                self._follow(ctx, tracker, True, invalid, unknown)
                b.goto(allowed)
        elif not (is_return or b.explains):
            # An earlier list may have had inbound rules.
            with b.block() as unknown:
                b.goto(unknown, is_request(ctx.packet))
                tracker.begin(invalid)
                tracker.find(unknown)
                ctx.drop("dropped")

    def _follow(
        self, ctx: Context, tracker: Tracker, is_inbound: bool, invalid: Label, unknown: Label
    ) -> None:
        b, is_reply, standing = ctx.b, tracker.is_reply, self._sides[is_inbound]
        if is_reply:
            b.goto(unknown, is_request(ctx.packet))
        entry = tracker.find(unknown)
        if not is_reply:
            b.goto(unknown, tracker.is_reopened(entry))
        with b.rarely(tracker.is_stale(entry) & ~is_passive(ctx.packet)):
            with b.when(_denies(standing[is_reply].first_match(ctx, is_reply))):
                # An inbound entry stays, or its server's next packet would open it from inside.
                if not is_inbound:
                    b.set(entry.expires, 0)
                elif is_reply:
                    ctx.drop("dropped")
                b.goto(unknown)
            # A reply shows less than the client's packets do, so it may not have the last word.
            if standing[is_reply] is standing[False]:
                b.set(entry.edition, tracker.setting.edition)
        tracker.follow(entry, invalid)

    def _adopt(
        self, ctx: Context, tracker: Tracker, earlier: RuleSet, is_return: bool, adopted: Label
    ) -> None:
        """Takes up a connection that stood before the firewall had state, so that it goes on."""
        b, packet = ctx.b, ctx.packet
        with b.block() as strange:
            age = b.variable(U64, tracker.now - tracker.setting.adopts_since)
            is_midway = (packet.flow.protocol == TCP) & (tcp.header(packet).flags & h.TCP_SYN == 0)
            b.goto(strange, is_midway & (age > self._timeouts.tcp))
            b.goto(strange, ~is_midway & (age > self._timeouts.udp))
            b.goto(strange, is_request(packet))
            for rules in dict.fromkeys((earlier, self._sides[False][is_return])):
                with b.block():
                    b.goto(strange, _denies(rules.first_match(ctx, is_return)))
            b.goto(adopted)

    def _apply(self, ctx: Context, found: Place, is_inbound: bool) -> None:
        b, inbound = ctx.b, self._list.inbound
        b.explain(lambda: self._listing(is_inbound), found.rule)
        with b.block() as counted:
            at = found.rule + self._first_inbound if is_inbound else found.rule
            at = b.variable(U64, at) if is_inbound else at
            hits = b.lookup(self._hits, at >> self._a_row.bit_length() - 1, counted)[at]
            b.fill(hits, packets=hits.packets + 1, bytes=hits.bytes + PACKET_LENGTH)
        if self.logs:
            with b.when(found.outcome & _LOGS != 0):
                allowances.log(ctx, found.rule | is_inbound << 32)
        with b.when(_denies(found)):
            if self.rejects:
                with b.when(found.outcome & _REJECTS != 0):
                    _reject(ctx, is_inbound)
            if is_inbound:
                with b.when(found.rule == len(inbound)):
                    ctx.drop("unsolicited")
            ctx.drop("dropped")

    def _rule_sets(self) -> list[RuleSet]:
        standing = (each for side in self._sides for each in side)
        sets = (self._rules, self._earlier, self._inbound, *standing)
        return list(dict.fromkeys(filter(None, sets)))

    def _name_tables(self) -> None:
        self.tables = (*(table for each in self._rule_sets() for table in each.tables), self._hits)
        self.tables += (allowances.ALLOWANCES,) * (self.logs or self.rejects)

    def _listing(self, is_inbound: bool) -> Listing:
        rules = self._list.inbound if is_inbound else self._list.rules
        rest = "allow all" if self._list.allow_by_default else "deny all"
        texts = [*map(str, rules), f"{'inbound ' * is_inbound}{rest} (the default)"]
        lines, patterns = [*(r.line for r in rules), 0], [r.pattern for r in rules]
        return Listing("the inbound list" * is_inbound, texts, lines, patterns, is_inbound)

    def _edit(self, text: str) -> str:
        if _split(text)[0]:
            raise PmError("`rules` takes only rules; options are written with them to `config`")
        # On the first line, so that an error names the line of the text that was written.
        return ", ".join([*self._options, text])

    def _read_hits(self, tables: Tables) -> str:
        rows = (tables.get(self._hits, key) or b"" for key in self._row_keys())
        size = self._hits.value.size
        counts = struct.iter_unpack("QQ", b"".join(row.ljust(size, b"\0") for row in rows))
        return "\n".join(
            f"{packets} {octets} {line}"
            for (packets, octets), line in zip(counts, self._list.lines(), strict=False)
        )

    def _reset(self, tables: Tables, _: str) -> None:
        for key in self._row_keys():
            tables.put(self._hits, key, bytes(self._hits.value.size))

    def _row_keys(self) -> list[bytes]:
        return [index_key(index) for index in range(self._hits.capacity)]


def _split(config: str) -> tuple[list[str], str]:
    """Splits the leading options from the rules, which keep their line numbers."""
    # Else a comment would hide all the rules of a text whose lines end in a bare CR.
    config, options, end = config.replace("\r\n", "\n").replace("\r", "\n"), [], 0
    while found := _OPTION.match(config, end):
        options.append(" ".join(found[1].split()))
        end = found.end()
    return options, "\n" * config.count("\n", 0, end) + config[end:]


def _is_on(text: str) -> bool:
    return not text or a.boolean(text)


def _ends_open(rules: RuleList) -> bool:
    """Whether the list allows all that no narrower rule decides, in both directions."""
    if rules.inbound:
        return False
    everything = pattern.Const(True)
    ends = (each.allow for each in rules.rules if each.pattern == everything)
    return next(ends, rules.allow_by_default) or rules.allow_by_default


def _outcomes(rules: Sequence[Rule], allow_by_default: bool) -> list[int]:
    found = [e.allow * _ALLOWS | e.rejects * _REJECTS | e.logs * _LOGS for e in rules]
    return [*found, allow_by_default * _ALLOWS]


def _denies(found: Place) -> Condition:
    return found.outcome & (_ALLOWS | _REJECTS) != _ALLOWS


def _rule_set(name: str, rules: Sequence[Rule], allow_by_default: bool = False) -> RuleSet:
    return RuleSet(name, [each.pattern for each in rules], _outcomes(rules, allow_by_default))


def _for_standing_connections(
    prefix: str, opening: RuleSet, rules: Sequence[Rule], allow_by_default: bool = False
) -> list[RuleSet]:
    """Returns the rules by which standing connections are judged: by a request, and by a reply.

    Most lists test only addresses, protocols and ports, and so serve as they are.
    """
    if all(map(is_of_flow, opening.patterns)):
        return [opening, opening]
    sets = [opening]
    for is_reply, name in ((False, "onward"), (True, "back")):
        patterns = tuple(
            e.pattern if is_of_flow(e.pattern) else of_opening(e.pattern, e.allow, is_reply)
            for e in rules
        )
        if patterns == sets[-1].patterns:
            sets.append(sets[-1])
        else:
            sets.append(RuleSet(prefix + name, patterns, _outcomes(rules, allow_by_default)))
    return sets[1:]


def _ports(ctx: Context) -> Place:
    return ctx.scratch.view(_PORTS, SCRATCH_BYTES - _PORTS.size)


def _open(ctx: Context, tracker: Tracker, full: Label, opened: Label) -> None:
    with ctx.b.block():
        tracker.draft()
        tracker.open(full)
        ctx.count("opened")
        ctx.b.goto(opened)


def _reject(ctx: Context, is_inbound: bool) -> None:
    """Drops the packet, and answers it if RFC 1812 (4.3.2.7) and the rate allow that."""
    b, packet, flow = ctx.b, ctx.packet, ctx.packet.flow
    with b.assumed() as silent:
        b.goto(silent, (flow.family == 0) | is_passive(packet) | stays_on_link(flow))
        b.goto(silent, (flow.family == 4) & (flow.source.low >> 28 == 0xF))
        is_reset = tcp.header(packet).flags & h.TCP_RST != 0
        b.goto(silent, (flow.protocol == TCP) & (is_reset | (flow.is_fragment != 0)))
        allowances.spend_answer(ctx, silent)
        for arrival in ctx.arrivals:
            if arrival.is_return == is_inbound:
                with b.when(_ports(ctx).back == arrival.port):
                    ctx.reject("rejected", arrival.port)
    ctx.drop("rejected")


def _list_connections(tables: Tables) -> str:
    return records.listing(
        f"{each} {'answered' if each.is_replied else 'unanswered'} {each.seconds_left}"
        + " inbound" * each.is_inbound
        for _, each in records.standing(tables)
    )
