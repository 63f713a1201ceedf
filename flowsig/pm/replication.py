"""Which of a PM's tables its replicas share, and what each byte of their rows means to them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from flowsig.compiler.ir.types import U32, Array, Layout, Sharing, Table, TableKind, Type
from flowsig.pm.conntrack import tables as t
from flowsig.pm.module import Module

ITEM_KEY = Layout(row=U32, item=U32)
"""Names one item of a table whose rows are arrays."""
ONLY_GROWTH = 1 << 30
"""It is set in an `item` of which only a growing field is news. The rest may be a sibling's."""
REFRESH_SECONDS = 60
"""Tables with deadlines are copied this often, so a distant deadline needs no notice."""

_KINDS = (TableKind.HASH, TableKind.LRU_HASH, TableKind.ARRAY)


class Span(NamedTuple):
    """Neighbouring bytes of a row that are shared in the same way."""

    offset: int
    size: int
    sharing: Sharing


@dataclass(frozen=True, slots=True)
class Replicated:
    """A table as replicas share it. Its unit is a row, or an item if it has `items` to a row."""

    table: Table
    spans: tuple[Span, ...]
    items: int = 0
    has_replies: bool = False
    """Each of its connections also has an entry as the server sees it."""
    value: Type = field(default=U32, compare=False)

    def __hash__(self) -> int:
        return hash((self.table.name, len(self.spans)))

    @property
    def key(self) -> Type:
        return ITEM_KEY if self.items else self.table.key

    @property
    def is_conntrack(self) -> bool:
        return self.table is t.CONNECTIONS

    def having(self, *kinds: Sharing) -> list[Span]:
        return [each for each in self.spans if each.sharing in kinds]


def replicated(module: Module) -> tuple[Replicated, ...]:
    """Returns all flow state of a PM."""
    own = (each for each in module.persistent_tables if each not in module.local_tables)
    tracked = () if module.connections is None else (connections(module.connection_data),)
    return (*(of_table(each) for each in own if each.kind in _KINDS), *tracked)


@lru_cache
def connections(data: Type) -> Replicated:
    """Describes a zone whose entries hold such data."""
    at = t.ENTRY.offset("data")
    spans = [each for each in _spans(t.ENTRY) if each.offset < at] + list(_spans(data, at))
    return Replicated(t.CONNECTIONS, tuple(spans), 0, data is t.TRANSLATION, t.ENTRY)


def of_table(table: Table) -> Replicated:
    """Describes one of a PM's own tables."""
    row = table.value
    if table.key == U32 and isinstance(row, Array) and isinstance(row.item, Layout):
        return Replicated(table, tuple(_spans(row.item)), row.count, value=row.item)
    return Replicated(table, tuple(_spans(row)), value=row)


def _spans(kind: Type, at: int = 0, sharing: Sharing = Sharing.SHARED) -> Iterator[Span]:
    if isinstance(kind, Layout):
        for name, (offset, part) in kind.fields.items():
            yield from _spans(part, at + offset, kind.sharing.get(name, sharing))
    elif isinstance(kind, Array) and isinstance(kind.item, Layout):
        for index in range(kind.count):
            yield from _spans(kind.item, at + index * kind.item.size, sharing)
    else:
        yield Span(at, kind.size, sharing)
