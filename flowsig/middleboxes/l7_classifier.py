"""Names each flow's application protocol, counts by it, and may send it to an output."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flowsig.compiler.ir.statements import Listing
from flowsig.compiler.ir.types import U64, Table
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm import outputs
from flowsig.pm.dpi import protocols
from flowsig.pm.dpi.regex import scan
from flowsig.pm.module import Context, Handler, Keywords, Module, PmError, Rows
from flowsig.pm.rule_config import Config, Hits, name


class _Rule(NamedTuple):
    name: str
    expression: str
    target: int


class L7Classifier(Module):
    counters = protocols.COUNTERS
    forks = True
    keywords = Keywords(f"DEFAULT {protocols.KEYWORDS}")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        self._config = config = Config(pm.config, self.keywords.names, protocols.MAX_PROTOCOLS)
        self._names: set[str] = set()
        rules = config.rules(self._rule) or [self._rule(each) for each in protocols.BUILT_IN]
        expressions = {each.name: each.expression for each in rules}
        guards = any(each.target == outputs.DROP for each in rules)
        first = outputs.read(pm, "0")
        unknown = config.args.get("DEFAULT", lambda text: outputs.read(pm, text), first)
        self._targets = [*(each.target for each in rules), unknown, first]
        decides = len(set(self._targets)) > 1
        self._classifier = protocols.Classifier(
            expressions, config.args, pm.config, guards, decides
        )
        self._hits = Hits(self._classifier.names)
        self.tables = (self._classifier.scanner.table, self._hits.table)
        self.persistent_tables, self.connections = (
            self._classifier.persistent_tables,
            self._classifier.connections,
        )

    def _rule(self, text: str) -> _Rule:
        first, *rest = a.words(text)
        is_own = bool(rest) and not rest[0].isalnum()
        if len(rest) > 1 + is_own:
            raise PmError('a rule is NAME ["EXPRESSION"] [OUTPUT]')
        if name(first) in self._names:
            raise PmError("an earlier rule has this name")
        self._names.add(first)
        found = (
            scan.expression(rest.pop(0), protocols.FLAGS) if is_own else protocols.built_in(first)
        )
        return _Rule(first, found, outputs.read(self.pm, rest[0] if rest else "0"))

    def describe(self) -> list[str]:
        pairs = zip(self._classifier.names, self._targets, strict=True)
        lines = (f"{protocol}: {outputs.describe(self.pm, target)}" for protocol, target in pairs)
        return [*lines, self._classifier.describe()]

    def losses(self, earlier: Module) -> Iterator[str]:
        return self._classifier.losses(earlier)

    def rows(self) -> Mapping[Table, Rows]:
        return self._classifier.scanner.rows()

    def handlers(self) -> Mapping[str, Handler]:
        return (
            self._config.handlers() | self._hits.handlers("protocol") | self._classifier.handlers()
        )

    def _listing(self) -> Listing:
        texts, lines = self.describe()[:-1], self._config.listing().lines
        return Listing("", texts, [*lines, *[0] * (len(texts) - len(lines))])

    def write(self, ctx: Context) -> None:
        b, anno = ctx.b, self._classifier.gather(ctx)
        with b.block():
            usual = self._targets[-1]
            target = b.variable(U64, usual)
            with self._classifier.classified(ctx) as row:
                self._hits.count(b, row.protocol)
                b.explain(self._listing, row.protocol)
                with b.when(ctx.packet.finds_neighbour == 0) as chosen:
                    for protocol, each in enumerate(self._targets):
                        if each != usual:
                            with b.when(row.protocol == protocol):
                                b.set(target, each)
                                b.goto(chosen)
            outputs.send_all(ctx, anno.arrival, target, self._targets)
