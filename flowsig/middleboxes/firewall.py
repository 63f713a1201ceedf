"""Passes or drops by rules, and by the connections that they let in. See docs/pms/firewall.md."""

import copy
import re
import struct
from collections.abc import Hashable, Iterator, Mapping

from flowsig import pattern
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Listing
from flowsig.compiler.ir.types import U32, U64, Array, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import PACKET_LENGTH, Condition, Place
from flowsig.nslp.model import Pm
from flowsig.pattern import RuleList
from flowsig.pattern.names import TCP
from flowsig.pattern.opening import of_opening
from flowsig.pattern.parser import without_comments
from flowsig.pm import arguments as a
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.conntrack import records, tcp, timeouts
from flowsig.pm.conntrack.tables import MAX_CONNECTIONS
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, is_passive, is_request
from flowsig.pm.module import (
    SCRATCH_BYTES,
    Context,
    Handler,
    Keywords,
    Module,
    PmError,
    Rows,
    Tables,
    leave_by,
)

_KEYWORDS = f"STATEFUL CONNECTIONS {timeouts.KEYWORDS}"
_OPTION = re.compile(
    rf"(?:\s|{a.COMMENT}|#[^\n]*+)*+((?:{_KEYWORDS.replace(' ', '|')})\b[^,\n#/]*),?", re.I | re.S
)
_HITS = Layout(packets=U64, bytes=U64)
_MAX_HITS_A_ROW = 256
_PORTS = Layout(onward=U32, is_return=U32)


class Firewall(Module):
    counters: tuple[str, ...] = ("passed", "dropped")
    keywords = Keywords(_KEYWORDS)

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._options, text = _split(pm.config)
        given = a.Arguments.of(self.arguments(pm), self.keywords)
        self._list = pattern.parse_rules(text)
        self._rules = _rule_set("rules", self._list)
        self._earlier: RuleSet | None = None
        """The stateless list that it replaces, whose connections it adopts."""
        self._standing: list[RuleSet] = []
        """For each direction, the rules by which a standing connection is judged."""
        self._timeouts = Timeouts().overridden(given)
        self.is_stateful_by_default = "STATEFUL" not in given and not _ends_open(self._list)
        if given.get("STATEFUL", _is_on, self.is_stateful_by_default):
            self.counters += ("opened", "unsolicited", "full", "invalid")
            self.connections = given.get("CONNECTIONS", a.integer(1, MAX_CONNECTIONS), 0)
            self.adoption_seconds = max(self._timeouts.tcp, self._timeouts.udp)
            self._standing = self._for_standing_connections()
        elif name := next((each for each in _KEYWORDS.split()[1:] if each in given), None):
            raise PmError(f"{name} needs STATEFUL")
        capacity = 1 << len(self._list.rules).bit_length()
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
        is_open = is_stated or _ends_open(pattern.parse_rules(_split(pm.config)[1]))
        return "" if is_open else "is an allow list, and so stateful"

    @property
    def code_key(self) -> Hashable:
        ports = tuple(each.direction for each in self.pm.ports)
        sets = [self._rules, self._earlier, *self._standing]
        code_keys = tuple(each and each.code_key for each in sets)
        return code_keys, self.tables, self._timeouts, ports

    def adopting(self, earlier: Module) -> Module:
        assert isinstance(earlier, Firewall)
        heir = copy.copy(self)
        is_same = earlier._list == self._list
        heir._earlier = self._rules if is_same else _rule_set("earlier", earlier._list)
        heir._name_tables()
        return heir

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, Firewall)
        if self._standing and earlier._lines() != self._lines():
            yield "connections that its new rules would not let open end"

    def rows(self) -> Mapping[Table, Rows]:
        return {table: rows for each in self._rule_sets() for table, rows in each.rows().items()}

    def describe(self) -> list[str]:
        if not self._standing:
            return self._lines()
        count = f"up to {self.connections} " if self.connections else ""
        return [
            f"pass both ways the packets of {count}connections that the rules allow;"
            f" {self._timeouts}",
            "drop other return traffic",
            *self._lines(),
        ]

    def handlers(self) -> Mapping[str, Handler]:
        found = {
            "rules": Handler("the rules in force", lambda _: "\n".join(self._lines()), self._edit),
            "hits": Handler("each rule's packets and bytes", self._read_hits),
            "reset": Handler("sets the hits to zero", act=self._reset),
        }
        if self._standing:
            summary = "protocol, client, server, state and seconds left"
            found["connections"] = Handler(summary, _list_connections)
            found["flush"] = records.flusher("forgets all connections")
        return found

    def write(self, ctx: Context) -> None:
        b, ports = ctx.b, ctx.scratch.view(_PORTS, SCRATCH_BYTES - _PORTS.size)
        # With state the two directions have little in common. Without, they share one copy.
        for side in (False, True) if self._standing else (None,):
            arrivals = [each for each in ctx.arrivals if side in (None, each.is_return)]
            if not arrivals:
                continue
            judging = b.point()
            for arrival in arrivals:
                b.enter(arrival.point)
                b.fill(ports, onward=arrival.onward[0], is_return=int(arrival.is_return))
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
            self._rules.judge_syn_as_it_is(ctx, found, 0, is_return)
            self._apply(ctx, found)

    def _judge_with_state(self, ctx: Context, is_return: bool, allowed: Label) -> None:
        b, packet, tracker = ctx.b, ctx.packet, Tracker(ctx, self._timeouts, is_return)
        is_ip, invalid = packet.flow.family != 0, Label()
        with b.block() as admitted:
            with b.when(is_ip):
                with b.block() as unknown:
                    tracker.begin(invalid)
                    self._follow(ctx, tracker, is_return, invalid, unknown)
                    b.goto(allowed)
                if self._earlier:
                    self._adopt(ctx, tracker, self._earlier, is_return, admitted)
                if is_return:
                    ctx.drop("unsolicited")
            self._apply(ctx, self._rules.first_match(ctx, is_return))
            b.goto(allowed, ~is_ip | is_passive(packet))
            if not is_return:
                may_open = tcp.has_flags_of(packet, tcp.Segment.SYN, tcp.Segment.ACK)
                b.goto(invalid, (packet.flow.protocol == TCP) & ~may_open)
        b.goto(allowed, is_passive(packet))
        if self._earlier or not is_return:
            with b.block() as full:
                tracker.draft()
                tracker.open(full)
                ctx.count("opened")
                b.goto(allowed)
            ctx.drop("full")
        b.mark(invalid)
        ctx.drop("invalid")

    def _follow(
        self, ctx: Context, tracker: Tracker, is_return: bool, invalid: Label, unknown: Label
    ) -> None:
        b = ctx.b
        if is_return:
            b.goto(unknown, is_request(ctx.packet))
        entry = tracker.find(unknown)
        if not is_return:
            b.goto(unknown, tracker.is_reopened(entry))
        with b.rarely(tracker.is_stale(entry) & ~is_passive(ctx.packet)):
            with b.when(self._standing[is_return].first_match(ctx, is_return).outcome != 1):
                b.set(entry.expires, 0)
                b.goto(unknown)
            # A reply shows less than the client's packets do, so it may not have the last word.
            if self._standing[is_return] is self._standing[False]:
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
            for rules in dict.fromkeys((earlier, self._standing[is_return])):
                with b.block():
                    b.goto(strange, rules.first_match(ctx, is_return).outcome != 1)
            b.goto(adopted)

    def _apply(self, ctx: Context, found: Place) -> None:
        b = ctx.b
        b.explain(self._listing, found.rule)
        with b.block() as counted:
            row = b.lookup(self._hits, found.rule >> self._a_row.bit_length() - 1, counted)
            hits = row[found.rule]
            b.fill(hits, packets=hits.packets + 1, bytes=hits.bytes + PACKET_LENGTH)
        with b.when(found.outcome != 1):
            ctx.drop("dropped")

    def _for_standing_connections(self) -> list[RuleSet]:
        """Returns the rules by which standing connections are judged, for each direction.

        Most lists test only addresses, protocols and ports, and so serve as they are.
        """
        sets, rules = [self._rules], self._list.rules
        for is_return, name in ((False, "onward"), (True, "back")):
            patterns = tuple(of_opening(each.pattern, each.allow, is_return) for each in rules)
            is_same = patterns == sets[-1].patterns
            sets.append(sets[-1] if is_same else RuleSet(name, patterns, _verdicts(self._list)))
        return sets[1:]

    def _rule_sets(self) -> list[RuleSet]:
        return list(dict.fromkeys(filter(None, (self._rules, self._earlier, *self._standing))))

    def _name_tables(self) -> None:
        self.tables = (*(table for each in self._rule_sets() for table in each.tables), self._hits)

    def _lines(self) -> list[str]:
        rest = "allow all" if self._list.allow_by_default else "deny all"
        lines = [str(rule) for rule in self._list.rules]
        return lines if lines[-1:] in (["allow all"], ["deny all"]) else [*lines, rest]

    def _listing(self) -> Listing:
        rules = self._list.rules
        rest = "allow all" if self._list.allow_by_default else "deny all"
        texts = [*map(str, rules), f"{rest} (the default)"]
        return Listing("", texts, [*(r.line for r in rules), 0], [r.pattern for r in rules])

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
            for (packets, octets), line in zip(counts, self._lines(), strict=False)
        )

    def _reset(self, tables: Tables, _: str) -> None:
        for key in self._row_keys():
            tables.put(self._hits, key, bytes(self._hits.value.size))

    def _row_keys(self) -> list[bytes]:
        return [index_key(index) for index in range(self._hits.capacity)]


def _split(config: str) -> tuple[list[str], str]:
    """Splits the leading options from the rules, which keep their line numbers."""
    # Else a comment would hide all the rules of a text whose lines end in a bare CR.
    config, options, end = re.sub(r"\r\n?", "\n", config), [], 0
    while found := _OPTION.match(config, end):
        options.append(" ".join(found[1].split()))
        end = found.end()
    return options, "\n" * config.count("\n", 0, end) + config[end:]


def _is_on(text: str) -> bool:
    return not text or a.boolean(text)


def _ends_open(rules: RuleList) -> bool:
    """Whether the list allows all that no narrower rule decides."""
    ends = (each.allow for each in rules.rules if each.pattern == pattern.Const(True))
    return next(ends, rules.allow_by_default) or rules.allow_by_default


def _verdicts(rules: RuleList) -> list[bool]:
    return [*(each.allow for each in rules.rules), rules.allow_by_default]


def _rule_set(name: str, rules: RuleList) -> RuleSet:
    return RuleSet(name, [each.pattern for each in rules.rules], _verdicts(rules))


def _list_connections(tables: Tables) -> str:
    return records.listing(
        f"{each} {'answered' if each.is_replied else 'unanswered'} {each.seconds_left}"
        for _, each in records.standing(tables)
    )
