"""What the PMs have in common whose rules each give one key an output."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from flowsig.compiler.ir.statements import Listing
from flowsig.compiler.ir.types import Table
from flowsig.nslp.model import Pm
from flowsig.pm import outputs
from flowsig.pm.classify.exact import Entry, Index
from flowsig.pm.module import Handler, Module, Rows
from flowsig.pm.rule_config import Config, Hits


class Selector(Module):
    """The base of PMs that look a key up, and send the packet to the output of its rule."""

    forks = True

    def __init__(self, pm: Pm, config: Config) -> None:
        super().__init__(pm)
        self._config = config
        self._taken: set[tuple[int, ...]] = set()
        self._entries = config.rules(self._entry)
        self._default = config.args.get("DEFAULT", self._target, outputs.DROP)
        self._index = Index(self._entries, self._default)
        self._hits = Hits([*config.texts, "DEFAULT"])
        self.tables = (*self._index.tables, self._hits.table)

    def rows(self) -> Mapping[Table, Rows]:
        return self._index.rows()

    def handlers(self) -> Mapping[str, Handler]:
        return self._config.handlers() | self._hits.handlers()

    @cached_property
    def _listing(self) -> Listing:
        rest = outputs.describe(self.pm, self._default)
        return self._config.listing(f"all else: {rest} (the default)")

    def _entry(self, text: str) -> Entry:
        raise NotImplementedError

    def _target(self, text: str) -> int:
        return outputs.read(self.pm, text)

    def _lines(self, labels: Iterable[str]) -> list[str]:
        """Each rule's label with its output, and then the default."""
        targets = [each.target for each in self._entries] + [self._default]
        pairs = zip([*labels, "all else"], targets, strict=True)
        return [f"{label}: {outputs.describe(self.pm, target)}" for label, target in pairs]
