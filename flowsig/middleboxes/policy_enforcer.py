"""Ordered rules that allow, deny, police or mark what they match."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from flowsig import pattern
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Listing
from flowsig.compiler.ir.types import BE16, U32, U64, Array, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm.classify.ruleset import RuleSet
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, PmError, Rows
from flowsig.pm.packet.parse import Unknown
from flowsig.pm.rule_config import Config, Hits

MAX_RULES = 10_000
LEAST_RATE, MAX_RATE = 125, 125 * 10**9
LEAST_BURST = 16_384
DEFAULT_BURST_NS = a.SECOND // 10

_FRACTION_BITS = 16
_BUCKET = Layout(cost=U64, burst=U64, paid_until=Array(U64, 2))
"""A token bucket, as in GCRA: the nanoseconds of a byte and of the burst, and each direction's
debt.
"""


class _Action(IntEnum):
    """What a rule does. For a mark, the DSCP is added to MARK."""

    ALLOW = 0
    DENY = 1
    LIMIT = 2
    MARK = 64


class _Rule(NamedTuple):
    outcome: int
    pattern: pattern.Pattern
    bucket: bytes = b""


def _rule(text: str) -> _Rule:
    outcome, matched, bucket = _parted(text)
    return _Rule(outcome, pattern.parse(matched), bucket)


def _parted(text: str) -> tuple[int, str, bytes]:
    verb, *words = text.split()
    verb = a.choice("allow", "deny", "drop", "limit", "mark")(verb)
    outcome, bucket = int(_Action.ALLOW if verb == "allow" else _Action.DENY), b""
    if verb in ("limit", "mark") and not words:
        raise PmError(f"{verb} needs a {'rate' if verb == 'limit' else 'DSCP'}")
    if verb == "mark":
        outcome = _Action.MARK + a.integer(0, 63)(words.pop(0))
    elif verb == "limit":
        rate = a.bandwidth(words.pop(0))
        if not LEAST_RATE <= rate <= MAX_RATE:
            raise PmError("a rate lies between 1kbps and 1000Gbps")
        burst = max(LEAST_BURST * a.SECOND // rate, DEFAULT_BURST_NS)
        if words[1:] and words[0].lower() == "burst":
            burst, words = a.integer(1, 1 << 30)(words[1]) * a.SECOND // rate, words[2:]
        cost = (a.SECOND << _FRACTION_BITS) // rate
        outcome, bucket = _Action.LIMIT, _BUCKET.pack(cost=cost, burst=burst)
    return outcome, " ".join(words) or "all", bucket


class PolicyEnforcer(Module):
    counters = ("passed", "denied", "limited", "marked")
    keywords = Keywords("DEFAULT")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._config = config = Config(pm.config, self.keywords.names, MAX_RULES)
        self._rules = config.rules(_rule)
        self._default = config.args.get("DEFAULT", a.choice("allow", "deny", "drop"), "deny")
        rest = _Action.ALLOW if self._default == "allow" else _Action.DENY
        self._outcomes = [*(int(each.outcome) for each in self._rules), int(rest)]
        self._set = RuleSet("policy", [each.pattern for each in self._rules], self._outcomes)
        self._hits = Hits([*config.texts, f"DEFAULT {self._default}"])
        self._buckets = Table("buckets", TableKind.ARRAY, U32, _BUCKET, len(self._outcomes))
        self._limits = _Action.LIMIT in self._outcomes
        self.tables = (*self._set.tables, self._hits.table, *(self._buckets,) * self._limits)

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        rules = Config(pm.config, cls.keywords.names, MAX_RULES).rules(_parted)
        return pattern.first_pitfall((f"rule {at}", each[1]) for at, each in enumerate(rules, 1))

    def describe(self) -> list[str]:
        return [*(" ".join(each.split()) for each in self._config.texts), f"{self._default} all"]

    def rows(self) -> Mapping[Table, Rows]:
        buckets = (
            (index_key(at), each.bucket) for at, each in enumerate(self._rules) if each.bucket
        )
        return {**self._set.rows(), **({self._buckets: Rows.of(buckets)} if self._limits else {})}

    def handlers(self) -> Mapping[str, Handler]:
        return self._config.handlers() | self._hits.handlers()

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b = ctx.b
        # Only a wire shows a PM these, and without them nothing that it allows could flow.
        with b.when(ctx.packet.finds_neighbour == 0) as passes:
            found = self._set.first_match(ctx, arrival.is_return)
            if arrival.is_return and _Action.DENY in self._outcomes:
                self._set.judge_syn_as_it_is(ctx, found, denying=[_Action.DENY])
            self._hits.count(b, found.rule)
            b.explain(lambda: self._listing, found.rule)
            b.goto(passes, found.outcome == _Action.ALLOW)
            if self._limits:
                with b.when(found.outcome == _Action.LIMIT):
                    self._police(ctx, found.rule, arrival.is_return, passes)
            if max(self._outcomes) >= _Action.MARK:
                with b.when(found.outcome >= _Action.MARK):
                    _mark(ctx, b.variable(U64, found.outcome - _Action.MARK << 2), passes)
                    b.goto(passes)
            ctx.drop("denied")

    @cached_property
    def _listing(self) -> Listing:
        patterns = [each.pattern for each in self._rules]
        return self._config.listing(f"{self._default} all (the default)", patterns=patterns)

    def _police(self, ctx: Context, rule: Operand, is_return: bool, passes: Label) -> None:
        """Polices a rule's rate.

        A packet passes unless the bucket is empty, even one above the burst.
        """
        b = ctx.b
        now, bucket = ctx.now(), b.lookup(self._buckets, rule, passes)
        paid_until = bucket.paid_until[int(is_return)]
        with b.when(paid_until >= now + bucket.burst):
            ctx.drop("limited")
        with b.when(paid_until < now):
            b.set(paid_until, now)
        half = 1 << _FRACTION_BITS - 1
        b.add(paid_until, PACKET_LENGTH * bucket.cost + half >> _FRACTION_BITS)
        b.goto(passes)


def _mark(ctx: Context, bits: Place, done: Label) -> None:
    """Sets the DSCP, and keeps the ECN bits."""
    b, packet = ctx.b, ctx.packet
    flow, at = packet.flow, packet.network_at
    b.goto(done, (flow.family == 0) | (packet.unknown == Unknown.ADDRESSES))
    old, new = b.read(BE16, at, done), b.variable(BE16)
    with b.when(flow.family == 6):
        b.set(new, old & 0xF03F | bits << 4)
        b.write(new, at, done)
    with b.when(flow.family == 4):
        b.set(new, old & 0xFF03 | bits)
        checksum = b.read(BE16, at + h.IP4.offset("checksum"), done)
        total = b.variable(U64, (checksum ^ 0xFFFF) + (old ^ 0xFFFF) + new)
        for _ in range(2):
            b.set(total, (total & 0xFFFF) + (total >> 16))
        b.set(checksum, total ^ 0xFFFF)
        b.write(new, at, done, balanced=True)
        b.write(checksum, at + h.IP4.offset("checksum"), done, balanced=True)
        with b.when(flow.network_at == at):
            b.set(flow.network.view(h.IP4).checksum, checksum)
    with b.when(flow.network_at == at):
        b.set(flow.network.view(BE16), new)
        b.set(flow.tos, flow.tos & 3 | bits)
    ctx.count("marked")
