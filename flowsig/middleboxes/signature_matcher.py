"""Allows or drops flows by their two ends and their application protocol."""

from collections import Counter
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import Condition, Place, any_of
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm import outputs
from flowsig.pm.conntrack import flow_key
from flowsig.pm.dpi import protocols
from flowsig.pm.dpi.regex import scan
from flowsig.pm.module import Context, Handler, Keywords, Module, PmError, Rows
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.rule_config import Config, Hits, name
from flowsig.text import quoted

MAX_RULES = 1024
"""Rules are tried in turn, but only when a flow starts and when its protocol is found."""

_ANY = 0xFFFF
_END = Layout(address=ADDRESS, mask=ADDRESS)
_SIGNATURE = Layout(client=_END, server=_END, protocol=U16, family=U8, allows=U8)

_Prefix = IPv4Network | IPv6Network | None


class _Rule(NamedTuple):
    allows: bool
    client: _Prefix
    server: _Prefix
    protocol: str


def _rule(text: str) -> _Rule:
    words = text.split()
    if len(words) not in (3, 4):
        raise PmError("a rule is allow|drop CLIENT SERVER [PROTOCOL]")
    client, server = (None if each.lower() == "any" else a.prefix(each) for each in words[1:3])
    if client and server and client.version != server.version:
        raise PmError("one end is IPv4 and the other IPv6")
    return _Rule(_allows(words[0]), client, server, words[3] if words[3:] else "any")


def _allows(word: str) -> bool:
    return a.choice("allow", "drop", "deny")(word) == "allow"


def _protocol(text: str) -> tuple[str, str]:
    words = a.words(text)
    if len(words) != 2:
        raise a.expected('NAME "EXPRESSION"', text)
    return name(words[0]), scan.expression(words[1], protocols.FLAGS)


def _end(prefix: _Prefix) -> bytes:
    return (
        flow_key.packed(prefix.network_address) + flow_key.packed(prefix.netmask) if prefix else b""
    )


class SignatureMatcher(Module):
    counters = protocols.COUNTERS
    forks = True
    keywords = Keywords(f"PROTOCOL DEFAULT {protocols.KEYWORDS}", repeatable="PROTOCOL")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._config = config = Config(pm.config, self.keywords.names, MAX_RULES)
        self._expressions = dict(config.args.every("PROTOCOL", _protocol))
        self._rules = config.rules(self._known_rule)
        self._default = config.args.get("DEFAULT", _allows, True)
        guards = any(not each.allows and each.protocol in self._expressions for each in self._rules)
        decides = any(each.protocol != "any" for each in self._rules)
        self._classifier = protocols.Classifier(
            self._expressions, config.args, pm.config, guards, decides
        )
        self._hits = Hits([*config.texts, "DEFAULT"])
        count = len(self._rules) or 1
        self._signatures = Table("signatures", TableKind.ARRAY, U32, _SIGNATURE, count)
        self.tables = (self._classifier.scanner.table, self._hits.table, self._signatures)
        self.persistent_tables, self.connections = (
            self._classifier.persistent_tables,
            self._classifier.connections,
        )
        self._allowed = outputs.read(pm, "0")
        self._refused = outputs.read(pm, "1" if outputs.ports(pm)[1:] else "drop")

    def _known_rule(self, text: str) -> _Rule:
        rule = _rule(text)
        if rule.protocol not in ("any", protocols.UNKNOWN, *self._expressions):
            self._expressions[rule.protocol] = protocols.built_in(rule.protocol)
        return rule

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        given = a.Arguments.of(pm.config, cls.keywords, rest=True)
        if not given.rest and "DEFAULT" not in given:
            yield "a SignatureMatcher needs rules; to pass everything, write `allow any any`"
        names = Counter(each for each, _ in given.every("PROTOCOL", _protocol))
        for each, count in names.items():
            if count > 1:
                yield f"the PROTOCOL {quoted(each)} is given more than once"

    def describe(self) -> list[str]:
        return [
            *(" ".join(each.split()) for each in self._config.texts),
            f"{'allow' if self._default else 'drop'} any any",
            f"what is not allowed: {outputs.describe(self.pm, self._refused)}",
            self._classifier.describe(),
        ]

    def losses(self, earlier: Module) -> Iterator[str]:
        return self._classifier.losses(earlier)

    def rows(self) -> Mapping[Table, Rows]:
        rows = Rows.of((index_key(at), self._row(each)) for at, each in enumerate(self._rules))
        return self._classifier.scanner.rows() | {self._signatures: rows}

    def _row(self, rule: _Rule) -> bytes:
        prefix, names = rule.client or rule.server, self._classifier.names
        return _SIGNATURE.pack(
            client=_end(rule.client),
            server=_end(rule.server),
            protocol=_ANY if rule.protocol == "any" else names.index(rule.protocol),
            family=prefix.version if prefix else 0,
            allows=rule.allows,
        )

    def handlers(self) -> Mapping[str, Handler]:
        return self._config.handlers() | self._hits.handlers() | self._classifier.handlers()

    def write(self, ctx: Context) -> None:
        b, anno = ctx.b, self._classifier.gather(ctx)
        with b.block():
            verdict = b.variable(U64, _memo(len(self._rules), self._default))
            with self._classifier.classified(ctx) as row:
                with b.when(row.memo == 0):
                    self._judge(ctx, anno.key, row.protocol, verdict)
                    b.set(row.memo, verdict)
                b.set(verdict, row.memo)
                # A SYN is no reply, so it must also pass with its sender as the client.
                is_syn = (anno.is_return != 0) & flow_key.opens(ctx.packet)
                with b.when(is_syn & (verdict & 1 != 0)):
                    key = ctx.scratch.view(flow_key.KEY)
                    flow_key.set_key(b, key, ctx.packet, is_return=False)
                    b.set(verdict, _memo(len(self._rules), self._default))
                    self._judge(ctx, key, row.protocol, verdict)
            target = b.variable(U64, self._allowed)
            # Only a wire shows a PM these, and without them nothing that it allows could flow.
            with b.when(ctx.packet.finds_neighbour == 0):
                self._hits.count(b, verdict >> 2)
                rest = f"{'allow' if self._default else 'drop'} any any (the default)"
                b.explain(lambda: self._config.listing(rest), verdict >> 2)
                with b.when(verdict & 1 == 0):
                    b.set(target, self._refused)
            outputs.send_all(ctx, anno.arrival, target, (self._allowed, self._refused))

    def _judge(self, ctx: Context, key: Place, protocol: Place, verdict: Place) -> None:
        b, count = ctx.b, len(self._rules)
        with b.iterate(count, count or 1) as (index, stop), b.block() as other:
            rule = b.lookup(self._signatures, index, stop)
            b.goto(other, (rule.family != 0) & (rule.family != key.family))
            b.goto(other, _outside(key.client, rule.client) | _outside(key.server, rule.server))
            # A flow that a rule may yet allow must get far enough to show its protocol.
            may_yet = (protocol == self._classifier.pending) & (rule.allows != 0)
            b.goto(other, ~((rule.protocol == _ANY) | (rule.protocol == protocol) | may_yet))
            b.set(verdict, index << 2 | 2 | rule.allows)
            b.goto(stop)


def _memo(rule: int, allows: bool) -> int:
    """Encodes a verdict for the flow's row. It is never zero, which stands for no verdict yet."""
    return rule << 2 | 2 | allows


def _outside(address: Place, end: Place) -> Condition:
    return any_of(
        getattr(address, half) & getattr(end.mask, half) != getattr(end.address, half)
        for half in ("low", "high")
    )
