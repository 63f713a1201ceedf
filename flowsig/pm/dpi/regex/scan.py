"""Runs a DFA over a packet's bytes, however many there are."""

from collections.abc import Callable

from flowsig.compiler.ir.statements import Label, Read
from flowsig.compiler.ir.types import U8, U16, U32, U64, Array, Table, TableKind
from flowsig.compiler.ir.values import Operand, Place, Value
from flowsig.pm import arguments
from flowsig.pm.dpi.regex import dfa, syntax
from flowsig.pm.module import Context, Rows

MAX_PACKET_BYTES = 1 << 19
"""The largest GSO packet, with BIG TCP."""

CHUNK = Array(U8, 64)
_STEPS_AT_ONCE = 4
_SHORT = 40
"""Up to this many bytes are scanned inline, if their number is fixed."""

OnHit = Callable[[Place, Label], None]
"""Handles a hit. It must move the state off the hit, or jump to the label to end the scan."""


def expression(word: str, flags: str = "") -> str:
    """Returns what stands between a word's quotes.

    Backslashes stay, as they are the expression's.
    """
    if len(word) < 2 or word[0] != word[-1] or word[0] not in "\"'":
        raise arguments.expected("a regular expression in straight quotes", word)
    syntax.parse(word[1:-1], flags)
    return word[1:-1]


class Scanner:
    """A DFA as a table, with the code that runs it over a packet."""

    def __init__(self, expressions: tuple[str, ...], flags: str, resumes: bool) -> None:
        self.dfa = dfa.build(expressions, flags, resumes)
        size = 256 << (self.dfa.states - 1).bit_length()
        self.table = Table("dfa", TableKind.ARRAY, U32, Array(U16, size), 1)

    def rows(self) -> dict[Table, Rows]:
        row = self.dfa.transitions.ljust(self.table.value.size, b"\0")
        return {self.table: Rows(bytes(U32.size), row)}

    def skim(self, ctx: Context, state: Place, start: Place, end: Place, clean: Label) -> None:
        """A quick path for a few bytes: if there is no hit, it advances `state` and jumps to
        `clean`.
        """
        b, chunk = ctx.b, ctx.scratch.view(CHUNK)
        with b.when((end - start <= _SHORT) & (end >= _SHORT)) as other:
            table = b.lookup(self.table, 0, other)
            size, reached = b.variable(U64, end - start), b.variable(U64, state)
            # With the headers before them, so that they end where the piece does.
            b.emit(Read(chunk, end - _SHORT, _SHORT, other))
            with b.block() as aligned:
                for step in range(_STEPS_AT_ONCE - 1):
                    b.goto(aligned, size & _STEPS_AT_ONCE - 1 <= step)
                    at = b.variable(U64, _SHORT + step) - size
                    b.set(reached, table[reached << 8 | chunk[at]])
            for first in range(0, _SHORT, _STEPS_AT_ONCE):
                with b.when(size >= _SHORT - first):
                    b.set(reached, _stepped(table, reached, chunk, first))
            b.goto(other, reached >= self.dfa.first_hit)
            b.set(state, reached)
            b.goto(clean)

    def scan(
        self, ctx: Context, state: Place, start: Place, end: Place, on_hit: OnHit | None = None
    ) -> None:
        """Advances `state` over the bytes.

        Without `on_hit` it stops at the first hit, and stays there.
        """
        b, chunk = ctx.b, ctx.scratch.view(CHUNK)
        with b.when(start < end) as done:
            table = b.lookup(self.table, 0, done)
            chunks = (end - start + (CHUNK.size - 1)) // CHUNK.size
            with b.iterate(chunks, MAX_PACKET_BYTES // CHUNK.size) as (index, stop):
                at = b.variable(U64, index * CHUNK.size + start)
                size, before = b.variable(U64, end - at), b.variable(U64, state)
                b.limit(size, CHUNK.size)
                b.emit(Read(chunk, at, size, stop))
                self._run(ctx, table, state, size)
                if on_hit is not None:
                    # Only a chunk with a hit is read again, a byte at a time.
                    with b.when(state >= self.dfa.first_hit):
                        b.set(state, before)
                        self._step(ctx, table, state, chunk, 0, size, on_hit)
                b.goto(stop, state >= self.dfa.first_hit)

    def step(
        self, ctx: Context, state: Place, chunk: Place, start: Place, end: Place, on_hit: OnHit
    ) -> None:
        """Advances `state` over a part of a CHUNK that lies in a map's row."""
        with ctx.b.block() as done:
            self._step(ctx, ctx.b.lookup(self.table, 0, done), state, chunk, start, end, on_hit)

    def _step(
        self,
        ctx: Context,
        table: Place,
        state: Place,
        chunk: Place,
        start: Operand,
        end: Place,
        on_hit: OnHit,
    ) -> None:
        b = ctx.b
        with b.iterate(end - start, CHUNK.size) as (index, halt):
            b.set(state, table[state << 8 | chunk[index + start]])
            with b.when(state >= self.dfa.first_hit):
                on_hit(state, halt)

    def _run(self, ctx: Context, table: Place, state: Place, size: Place) -> None:
        b, chunk = ctx.b, ctx.scratch.view(CHUNK)
        with b.block() as rest:
            for at in range(0, CHUNK.size, _STEPS_AT_ONCE):
                b.goto(rest, size < at + _STEPS_AT_ONCE)
                b.set(state, _stepped(table, state, chunk, at))
        with b.block() as done:
            odd = size & _STEPS_AT_ONCE - 1
            for step in range(_STEPS_AT_ONCE - 1):
                b.goto(done, odd <= step)
                b.set(state, table[state << 8 | chunk[(size & CHUNK.size - _STEPS_AT_ONCE) + step]])


def _stepped(table: Place, state: Value, chunk: Place, first: int) -> Value:
    for at in range(first, first + _STEPS_AT_ONCE):
        state = table[state << 8 | chunk[at]]
    return state
