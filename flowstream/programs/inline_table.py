"""Decides which of a PM's tables need a map of their own."""

from functools import lru_cache

from flowsig.compiler.ir.types import Table, TableKind
from flowsig.pm.module import Module
from flowstream.programs.layout import COUNTER_ROW


@lru_cache(32)
def inline_table_of(module: Module) -> Table | None:
    """Returns a PM's only table, if it fits into its row of counters, as a few rules' hits do.

    Its program then has no map of its own, and so serves every service that has the same chain.
    """
    if len(module.tables) != 1 or module.persistent_tables or module.uses_worker:
        return None
    (table,) = module.tables
    is_small = table.capacity == 1 and table.value.size <= COUNTER_ROW.fields["inline"][1].size
    fits = table.kind is TableKind.PER_CPU_ARRAY and is_small and not module.rows()
    return table if fits else None


def own_tables(module: Module) -> tuple[Table, ...]:
    """Returns those of the PM's tables that are maps of their own."""
    return (*module.tables, *module.persistent_tables) if inline_table_of(module) is None else ()
