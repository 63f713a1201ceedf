"""Elements that choose an output by a packet's bytes or headers."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from flowsig.click import segments
from flowsig.click.context import ElementContext, equal, header_length
from flowsig.click.element import Element
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Listing, Read
from flowsig.compiler.ir.types import U8, U64, Array, Table
from flowsig.compiler.ir.values import PACKET_LENGTH, Place
from flowsig.pattern import And, Compare, Const, Field, Not, Or, Pattern, PatternError
from flowsig.pattern.parser import parse_as_click
from flowsig.pm import arguments as a
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.module import PmError, Rows
from flowsig.pm.packet.parse import FLOW, MAX_EXTENSION_HEADERS
from flowsig.text import quoted, suggestion

_CLAUSE = re.compile(r"\s*(!?)\s*([0-9]{1,5})\s*/\s*([0-9a-f?]+)(?:\s*%\s*([0-9a-f]+))?", re.I)
_PATTERNS_A_PIECE = 32
_MAX_VALUE_LENGTH = 128
_NAME = re.compile(
    r"(?<![\w.:/@-])(?:(net|ether(?:\s+(?:src|dst|host)){0,2})\s+)?([A-Za-z_][\w.@-]*(?::\w+)?)"
)
_VERDICTS = {"allow": 0, "deny": -1, "drop": -1}
_FLOW_SCALARS = Array(U8, FLOW.offset("network"))


class _Clause(NamedTuple):
    is_negated: bool
    offset: int
    value: bytes
    mask: bytes


class Classifier(Element):
    """Sends a packet to the output of the first pattern of bytes that fits, as `12/0800`."""

    ports = "1/1-"
    takes_rest = True

    def configure(self, args: a.Arguments) -> None:
        self.patterns = [_clauses(each) for each in args.rest]
        self._texts = args.rest
        _check_outputs(self, len(self.patterns))

    @cached_property
    def _listing(self) -> Listing:
        return self.listing(self._texts)

    def push(self, ctx: ElementContext, port: int) -> None:
        clauses = (clause for each in self.patterns for clause in each)
        segments.cut_for_bytes(ctx, *((each.offset, each.mask) for each in clauses))
        self._try(ctx, 0)

    def _try(self, ctx: ElementContext, first: int) -> None:
        b, following = ctx.b, first + _PATTERNS_A_PIECE
        for output, clauses in enumerate(self.patterns[first:following], first):
            with b.block() as differs:
                for is_negated, offset, value, mask in clauses:
                    with b.block() as holds:
                        short = holds if is_negated else differs
                        seen = ctx.read(Array(U8, len(value)), ctx.start + offset, short)
                        is_equal = equal(seen, value, mask)
                        b.goto(differs, is_equal if is_negated else ~is_equal)
                b.explain(lambda: self._listing, output)
                ctx.send(output)
        b.go(ctx.step(self._try, following) if following < len(self.patterns) else ctx.output(-1))


def _check_outputs(element: Element, patterns: int) -> None:
    if patterns != len(element.targets):
        raise PmError(f"it has {patterns} patterns, but {len(element.targets)} connected outputs")


def _clauses(text: str) -> list[_Clause]:
    clauses, at = [], 0
    while at < len(text) and text != "-":
        found = _CLAUSE.match(text, at)
        if found is None:
            raise a.expected("'-', or clauses such as 12/0800 and !20/1f%3f", text)
        digits, given = found[3], found[4] or "f" * len(found[3])
        if len(given) != len(digits):
            raise PmError(f"{quoted(text)}: the value and its mask differ in length")
        if not 2 <= len(digits) <= 2 * _MAX_VALUE_LENGTH:
            raise PmError(
                f"{quoted(text)}: a value has 1 to {_MAX_VALUE_LENGTH} bytes, of two digits"
            )
        mask = "".join(
            "0" if digit == "?" else bits for digit, bits in zip(digits, given, strict=True)
        )
        value, mask = (each[: len(each) & ~1] for each in (digits.replace("?", "0"), mask))
        clauses.append(_Clause(bool(found[1]), int(found[2]), *map(bytes.fromhex, (value, mask))))
        at = found.end()
    return clauses


class IPFilter(Element):
    """Applies the first rule that matches: `allow`, `deny` or an output's number, and a pattern."""

    ports = "1/0-"
    takes_rest = True

    def configure(self, args: a.Arguments) -> None:
        self._compile(args.rest, [self._rule(each) for each in args.rest])

    def rows(self) -> Mapping[Table, Rows]:
        return self._whole.rows() | self._portless.rows()

    def push(self, ctx: ElementContext, port: int) -> None:
        flow = ctx.pm.packet.flow
        if self._is_uneven:
            ctx.cut()
        _read_flow(ctx, flow)
        if self._portless is not self._whole:
            ctx.b.go(ctx.step(self._judge, False), flow.transport_size < h.PORTS.size)
        ctx.b.go(ctx.step(self._judge, True))

    def _judge(self, ctx: ElementContext, has_ports: bool) -> None:
        found = (self._whole if has_ports else self._portless).first_match(ctx.pm)
        if ctx.b.explains:
            number = ctx.b.variable(U64, found.rule)
            for first, after in () if has_ports else self._left_out:
                with ctx.b.when(number >= first):
                    ctx.b.set(number, number + (after - first))
            ctx.b.explain(lambda: self._listing, number)
        ctx.send_by(found.outcome, self._outputs)

    @cached_property
    def _listing(self) -> Listing:
        return self.listing(self._texts, "deny all (the default)", patterns=self._patterns)

    def _rule(self, text: str) -> tuple[int, str]:
        action, *pattern = text.split(None, 1)
        if action.isdigit():
            return self.output_number(action), "".join(pattern)
        if action not in _VERDICTS:
            hint = suggestion(action, _VERDICTS)
            raise PmError(f"{quoted(text)} starts with no 'allow', 'deny' or output number{hint}")
        return self.output_number("0") if action == "allow" else -1, "".join(pattern)

    def _compile(self, texts: list[str], rules: list[tuple[int, str]]) -> None:
        # Outputs that lead to one place count as one, so thousands of them need no code.
        first: dict[tuple[Element, int], int] = {}
        same = [first.setdefault(target, port) for port, target in enumerate(self.targets)]
        self._outputs, dropped = sorted(first.values()), len(self.targets)
        patterns, outcomes = [], [same[port] if port >= 0 else dropped for port, _ in rules]
        for number, (_, text) in enumerate(rules, 1):
            try:
                text = re.sub("['\"]", "", text)
                named = _NAME.sub(self._resolved, text) if self.router.named else text
                patterns.append(parse_as_click(named or "all"))
            except PatternError as error:
                raise PmError(f"pattern {number} ({quoted(text)}): {error}") from None
        self._whole = self._portless = RuleSet(f"f{self.index}", patterns, [*outcomes, dropped])
        self.tables, self._texts, self._patterns = self._whole.tables, texts, patterns
        self._is_uneven = any(map(segments.is_uneven, patterns))
        without = [_without_ports(each) for each in patterns]
        if without != patterns:
            kept = [at for at, each in enumerate(without) if each != Const(False)]
            results = [*(outcomes[at] for at in kept), dropped]
            self._portless = RuleSet(f"g{self.index}", [without[at] for at in kept], results)
            self.tables += self._portless.tables
            gaps = pairwise([-1, *kept, len(patterns)])
            self._left_out = [(last + 1, at) for last, at in gaps if at > last + 1]

    def _resolved(self, found: re.Match[str]) -> str:
        before, name = found[1] or "", found[2]
        kinds = ["ip", "ip6", "ipnet", "ip6net", "bcast", "tcp", "udp", "eth"]
        if before:
            kinds = ["ipnet", "ip6net"] if before == "net" else ["eth"]
        return f"{before} {self.names.find(name, *kinds)}"


class IPClassifier(IPFilter):
    """Sends a packet to the output of the first pattern that it matches."""

    ports = "1/1-"

    def configure(self, args: a.Arguments) -> None:
        _check_outputs(self, len(args.rest))
        self._compile(args.rest, list(enumerate(args.rest)))


def _without_ports(pattern: Pattern) -> Pattern:
    """Returns the pattern as it applies to a later fragment, or a packet that has no ports."""
    match pattern:
        case Compare(field=Field.SRC_PORT | Field.DST_PORT):
            return Const(False)
        case Not(term):
            inner = _without_ports(term)
            return Const(not inner.value) if isinstance(inner, Const) else Not(inner)
        case And(terms) | Or(terms):
            deciding = Const(isinstance(pattern, Or))
            inner_terms = tuple(map(_without_ports, terms))
            if deciding in inner_terms:
                return deciding
            left = tuple(each for each in inner_terms if not isinstance(each, Const))
            return type(pattern)(left) if left else Const(not deciding.value)
    return pattern


def _read_flow(ctx: ElementContext, flow: Place) -> None:
    """Parses the flow. Unlike the platform, Click takes an ICMP error or a fragment as it is."""
    b = ctx.b
    b.clear(flow.view(_FLOW_SCALARS))
    b.fill(flow, network_at=ctx.network, end=PACKET_LENGTH, transport_at=PACKET_LENGTH)
    with b.block() as done:
        with b.block() as found:
            ip = flow.network.view(h.IP4)
            b.emit(Read(ip, ctx.network, h.IP4.size, done))
            with b.when(ip.version_and_words >> 4 == 6):
                _read_flow6(ctx, flow, done)
                b.goto(found)
            b.set(flow.source.low, ip.source)
            b.set(flow.destination.low, ip.destination)
            b.fill(flow, family=4, protocol=ip.protocol, tos=ip.tos, ttl=ip.ttl, length=ip.length)
            b.set(flow.network_size, h.IP4.size)
            with b.when(ip.fragment & (h.MORE_FRAGMENTS | h.FRAGMENT_OFFSET) != 0):
                b.set(flow.is_fragment, 1)
                b.goto(done, ip.fragment & h.FRAGMENT_OFFSET != 0)
            b.set(flow.transport_at, header_length(ip) + ctx.network)
        b.goto(done, flow.transport_at >= PACKET_LENGTH)
        size = b.variable(U64, PACKET_LENGTH - flow.transport_at)
        b.limit(size, h.TCP_HEADER.size)
        b.emit(Read(flow.transport, flow.transport_at, size, done))
        b.set(flow.transport_size, size)


def _read_flow6(ctx: ElementContext, flow: Place, done: Label) -> None:
    b, ip = ctx.b, flow.network.view(h.IP6)
    b.emit(Read(ip, ctx.network, h.IP6.size, done))
    b.fill(flow.source, high=ip.source.high, low=ip.source.low)
    b.fill(flow.destination, high=ip.destination.high, low=ip.destination.low)
    b.fill(flow, family=6, tos=ip.version_class_label >> 20, ttl=ip.hop_limit)
    b.fill(flow, length=ip.payload_length + h.IP6.size, network_size=h.IP6.size)
    b.fill(flow, protocol=ip.next_header, transport_at=ctx.network + h.IP6.size)
    at, skipped = flow.transport_at, (h.HOP_BY_HOP, h.ROUTING, h.DESTINATION_OPTIONS, h.SHIM6)
    with b.iterate(MAX_EXTENSION_HEADERS, MAX_EXTENSION_HEADERS) as (_, stop):
        b.goto(stop, ~flow.protocol.among(*skipped, h.FRAGMENT, h.AUTHENTICATION))
        header = b.read(h.EXTENSION, at, stop)
        size = b.variable(U64, (header.length + 1) * 8)
        with b.when(flow.protocol == h.AUTHENTICATION):
            b.set(size, (header.length + 2) * 4)
        with b.when(flow.protocol == h.FRAGMENT):
            b.set(size, h.EXTENSION.size)
            with b.when(header.fragment & 0xFFF9 != 0):
                b.set(flow.is_fragment, 1)
            with b.when(header.fragment & 0xFFF8 != 0):
                b.set(size, PACKET_LENGTH)
        b.fill(flow, protocol=header.next_header, transport_at=at + size)
