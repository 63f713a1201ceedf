"""Bounds how often a PM logs or answers a packet, so that a flood costs little more than drops."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U32, U64, Layout, Table, TableKind, index_key
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pm.arguments import SECOND
from flowsig.pm.module import Context, Tables

_ROW = Layout(logs_until=U64, answers_until=U64, left_out=U64)
ALLOWANCES = Table("allowances", TableKind.PER_CPU_ARRAY, U32, _ROW, 1)
"""Token buckets, each as the time up to which it is spent. A PM that uses them lists this table."""
LOGS_PER_SECOND = 100
ANSWERS_PER_SECOND = 1000
"""Both are for each CPU. A second's worth may go at once."""


def log(ctx: Context, detail: Operand, per_second: int = LOGS_PER_SECOND) -> None:
    """Logs the packet, or counts it as left out. `Module.log_entry` gets the detail."""
    b = ctx.b
    if b.explains:
        return
    with b.block() as done:
        row = b.lookup(ALLOWANCES, 0, done)
        with b.block() as spent:
            spend(b, ctx.now(coarse=True), row.logs_until, per_second, spent)
            with b.seldom():
                ctx.log(detail, spent)
                b.goto(done)
        b.set(row.left_out, row.left_out + 1)


def spend_answer(ctx: Context, spent: Label) -> None:
    """Falls through if the PM may send one more answer now."""
    b = ctx.b
    with b.block():
        until = b.lookup(ALLOWANCES, 0, spent).answers_until
        spend(b, ctx.now(coarse=True), until, ANSWERS_PER_SECOND, spent)


def left_out(tables: Tables) -> int:
    """Returns how many packets the PM has not logged."""
    count: int = _ROW.unpack(tables.get(ALLOWANCES, index_key(0)) or bytes(_ROW.size))["left_out"]
    return count


def spend(b: Builder, now: Place, until: Place, per_second: int, spent: Label) -> None:
    """Takes a token from the bucket that is spent up to `until`, or jumps."""
    b.goto(spent, until >= now + SECOND)
    with b.when(until < now):
        b.set(until, now)
    b.set(until, until + SECOND // per_second)
