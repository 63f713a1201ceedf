"""Looks for regular expressions in payloads, across the segments of a stream."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

from flowsig import pattern
from flowsig.compiler.ir.statements import Label, Listing, Point
from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import Place
from flowsig.nslp.model import Pm
from flowsig.pattern.names import TCP
from flowsig.pm import allowances
from flowsig.pm import arguments as a
from flowsig.pm.classify import inline
from flowsig.pm.conntrack import flow_backup, flow_key
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.dpi import streams
from flowsig.pm.dpi.normaliser import Normaliser
from flowsig.pm.dpi.regex import dfa, scan
from flowsig.pm.dpi.search import RESUMED, SAVED, Search
from flowsig.pm.module import (
    CAPTURE_COUNTERS,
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
from flowsig.pm.rule_config import Config, name, resetter
from flowsig.text import quoted

MAX_RULES = 4096
DEFAULT_STREAMS = 32768

_HIT = Layout(resume=U16, verdict=U16)
_ANNOTATIONS = Layout(
    key=flow_key.KEY, onward=U32, verdict=U32, is_return=U8, is_chosen=U8, is_searched=U8
)


class _Verdict(IntEnum):
    CLEAN = 0
    ALERT = 1
    DROP = 2


class _Rule(NamedTuple):
    verdict: _Verdict
    name: str
    expression: str


def _rule(text: str) -> _Rule:
    words = a.words(text)
    if "->" in words or "<>" in words:
        raise PmError("this is a Suricata or Snort rule: run Suricata itself, as an External PM")
    if len(words) != 3:
        raise PmError('a rule is alert|drop NAME "EXPRESSION"')
    verdict = _Verdict[a.choice("alert", "drop")(words[0]).upper()]
    return _Rule(verdict, name(words[1]), scan.expression(words[2]))


class IDS(Module):
    counters = (*CAPTURE_COUNTERS, "alerted", "dropped", "blocked", "reordered", "invalid")
    captures = logs = True
    connection_data = SAVED
    keywords = Keywords("ONLY DIRECTION REORDERED CAPACITY")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._config = config = Config(pm.config, self.keywords.names, MAX_RULES)
        self._rules, args = config.rules(_rule), config.args
        for each, count in Counter(rule.name for rule in self._rules).items():
            if count > 1:
                raise PmError(f"{count} rules are called {quoted(each)}")
        if not self._rules:
            self.remarks = ("it has no rule, and passes everything",)
        self._only = args.get("ONLY", pattern.parse, pattern.Const(True))
        self._direction = args.get("DIRECTION", a.choice("both", "forward", "return"), "both")
        usual = "drop" if any(each.verdict is _Verdict.DROP for each in self._rules) else "pass"
        self._reordered = args.get("REORDERED", a.choice("drop", "pass"), usual)
        self._scanner = scan.Scanner(tuple(each.expression for each in self._rules), "", True)
        hits = len(self._scanner.dfa.hits) or 1
        self._hits = Table("hits", TableKind.ARRAY, U32, _HIT, hits)
        self._counts = Table("counts", TableKind.PER_CPU_ARRAY, U32, U64, hits)
        capacity = flow_key.capacity(args, DEFAULT_STREAMS)
        self._backup = flow_backup.Backup(Timeouts())
        self._normaliser = Normaliser(capacity, self._backup) if self._reordered == "drop" else None
        # A stream that goes unsearched for a while loses its place, so it is then kept apart.
        scope = zlib.crc32(
            f"{self._direction} {args.get('ONLY', str, '')}".encode(errors="replace")
        )
        self._search = Search(self._scanner, capacity, bool(self._normaliser), f"streams{scope:x}")
        self.tables = (self._scanner.table, self._hits, self._counts, allowances.ALLOWANCES)
        if self._normaliser:
            self.persistent_tables = (self._search.table, self._normaliser.table)
            self.connections = 0
            self.tables += (RESUMED,)
        else:
            self.tables += (self._search.table,)

    def losses(self, earlier: Module) -> Iterator[str]:
        """Says which connections end.

        The IDS takes up unknown streams, so only blocked ones matter.
        """
        if earlier.connections is not None and not self._normaliser:
            yield "it forgets which streams are blocked, so those may go on"

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        given = a.Arguments.of(pm.config, cls.keywords, rest=True)
        # One with no configuration at all waits for its rules, as in `intent-chain web IDS`.
        if pm.config.strip() and not given.rest:
            yield "an IDS's configuration needs rules"
        yield from pattern.first_pitfall(("ONLY", each) for each in given.every("ONLY", str))

    @classmethod
    def novelty(cls, pm: Pm) -> str:
        given = a.Arguments.of(pm.config, cls.keywords, rest=True)
        drops = any(each.split()[0].lower() == "drop" for each in given.rest)
        return "drops in any order of segments" if drops and "REORDERED" not in given else ""

    def describe(self) -> list[str]:
        searched = self._config.args.get("ONLY", str, "all")
        return [
            *(
                f'{each.verdict.name.lower()} {each.name} "{each.expression}"'
                for each in self._rules
            ),
            f"search {searched}, {self._direction.replace('both', 'both ways')}, with"
            f" {self._scanner.dfa.states} of {dfa.MAX_STATES} states;"
            f" {self._reordered} segments that come early or are invalid",
        ]

    def rows(self) -> Mapping[Table, Rows]:
        hits = (
            (index_key(at), _HIT.pack(resume=resume, verdict=self._verdict(rules)))
            for at, (rules, resume) in enumerate(self._scanner.dfa.hits)
        )
        return self._scanner.rows() | {self._hits: Rows.of(hits)}

    def _verdict(self, rules: tuple[int, ...]) -> int:
        return max(self._rules[each].verdict for each in rules)

    def log_entry(self, detail: int) -> LogEntry:
        number = self._deciding(self._scanner.dfa.hits[detail].rules)
        rule = self._rules[number]
        action = "blocked" if rule.verdict is _Verdict.DROP else "allowed"
        fields = {"action": action, "signature_id": number + 1, "signature": rule.name}
        return LogEntry("alert", fields)

    def _deciding(self, rules: tuple[int, ...]) -> int:
        return max(rules, key=lambda each: self._rules[each].verdict)

    def handlers(self) -> Mapping[str, Handler]:
        return self._config.handlers() | {
            "hits": Handler("each rule's matches", self._read_hits),
            "resumed": Handler("streams taken over from another replica", self._read_resumed),
            "reset": resetter(self._counts),
            "flush": flow_backup.flusher(
                self._search.table, bool(self._normaliser), "forgets every stream, blocked ones too"
            ),
        }

    def _read_resumed(self, tables: Tables) -> str:
        row = tables.get(RESUMED, flow_key.FIRST) if self._normaliser else None
        return str(int.from_bytes(row or b"", "little"))

    def _read_hits(self, tables: Tables) -> str:
        counts, matches = dict(tables.items(self._counts)), [0] * len(self._rules)
        for at, hit in enumerate(self._scanner.dfa.hits):
            for rule in hit.rules:
                matches[rule] += int.from_bytes(counts[index_key(at)], "little")
        pairs = zip(matches, self._rules, strict=True)
        return "\n".join(f"{count} {rule.name}" for count, rule in pairs)

    def write(self, ctx: Context) -> None:
        b, anno = ctx.b, ctx.annotations.view(_ANNOTATIONS)
        searching, leaving = b.point(), b.point()
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            b.set(anno.onward, arrival.onward[0])
            self._choose(ctx, arrival.is_return, searching)
            b.go(leaving)
        b.enter(searching)
        backs_up = bool(self._normaliser) and not b.explains
        with b.block() as searched:
            streams.locate(ctx)
            b.set(anno.verdict, _Verdict.CLEAN)
            if self._normaliser:
                is_chosen, is_searched = anno.is_chosen != 0, anno.is_searched != 0
                self._normaliser.run(ctx, anno.key, anno.is_return, is_chosen, is_searched)
                b.goto(searched, ~is_searched)
            on_hit, saved = partial(self._on_hit, ctx), partial(self._saved, ctx)
            blocks = anno.verdict == _Verdict.DROP
            self._search.run(ctx, on_hit, blocks, saved if backs_up else None)
        if backs_up:
            self._save(ctx)
        b.go(leaving, anno.verdict == _Verdict.CLEAN)
        ctx.capture()
        with b.when(anno.verdict == _Verdict.DROP):
            ctx.drop("dropped")
        ctx.count("alerted")
        b.enter(leaving)
        leave_by(ctx, anno.onward, (each.onward[0] for each in ctx.arrivals))

    def _saved(self, ctx: Context, missing: Label) -> Place:
        is_return = ctx.annotations.view(_ANNOTATIONS).is_return
        return self._backup.find(ctx, is_return, missing).data.view(SAVED)[is_return]

    def _save(self, ctx: Context) -> None:
        b, anno = ctx.b, ctx.annotations.view(_ANNOTATIONS)
        opens, passes = anno.is_chosen != 0, anno.verdict != _Verdict.DROP
        with (
            b.when((ctx.packet.protocol == TCP) & streams.is_part(ctx.packet)) as done,
            self._backup.saving(ctx, anno.is_return, opens, passes) as data,
        ):
            saved = data.view(SAVED)[anno.is_return]
            with b.when(anno.is_searched == 0):
                b.set(saved.is_set, 0)
                b.goto(done)
            self._search.save(ctx, saved)

    def _choose(self, ctx: Context, is_return: bool, searching: Point) -> None:
        """Chooses the packets to search.

        The normaliser sees all of TCP, to know what the receiver takes.
        """
        b, anno = ctx.b, ctx.annotations.view(_ANNOTATIONS)
        searches = self._direction != ("forward" if is_return else "return")
        if searches or self._normaliser:
            with b.block():
                only = pattern.swapped(self._only) if is_return else self._only
                with b.when(inline.condition(b, ctx.packet.flow, only)):
                    b.fill(anno, is_chosen=1, is_searched=int(searches))
        if self._normaliser:
            with b.when(ctx.packet.protocol == TCP):
                b.set(anno.is_return, int(is_return))
                flow_key.set_key(b, anno.key, ctx.packet, is_return)
                b.go(searching)
        b.go(searching, anno.is_searched != 0)

    @cached_property
    def _listing(self) -> Listing:
        """Lists, for each hit, the rule that gives its verdict."""
        written = self._config.listing()
        hits = self._scanner.dfa.hits
        rules = [self._deciding(hit.rules) for hit in hits]
        return Listing("", [written.texts[n] for n in rules], [written.lines[n] for n in rules])

    def _on_hit(self, ctx: Context, state: Place, halt: Label) -> None:
        b, number = ctx.b, state - self._scanner.dfa.first_hit
        with b.block():
            count = b.lookup(self._counts, number, halt)
            b.set(count, count + 1)
        b.explain(lambda: self._listing, number)
        allowances.log(ctx, number)
        hit = b.lookup(self._hits, number, halt)
        b.set(ctx.annotations.view(_ANNOTATIONS).verdict, hit.verdict)
        b.goto(halt, hit.verdict == _Verdict.DROP)
        b.set(state, hit.resume)
