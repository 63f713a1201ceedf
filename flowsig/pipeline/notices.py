"""Rewrites a PM's code so that it leaves a notice for each row of flow state that it changes.

A notice names the row and not its content. So many changes make one notice, and memory is bounded.
"""

from collections.abc import Iterable, Mapping

from flowsig.bpf.asm import BudgetError
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U8, U16, U32, U64, Array, Layout, Sharing, Table, TableKind
from flowsig.compiler.ir.values import Operand, Place, Row
from flowsig.pm.arguments import SECOND
from flowsig.pm.replication import ITEM_KEY, ONLY_GROWTH, REFRESH_SECONDS, Replicated

KEY = Array(U64, 8)
ORIGIN = Layout(share=U32, position=U16, table=U16)
"""A share's number, a PM's position in it, and a table's position among that PM's flow state."""
NOTICE = Layout(origin=ORIGIN, key=KEY)
NOTICES = Table("fs_notices", TableKind.HASH, NOTICE, U8, 2**15)
LOST = Table("fs_notices_lost", TableKind.ARRAY, U32, U32, 1)
"""It is not 0 once a notice has found no room."""
REDIRECTS = 0xFFFF
"""Stands for the redirects in the place of a PM's position."""

_MAX_ROWS = 12
WATCH = Layout(rows=Array(NOTICE, _MAX_ROWS), written=NOTICE, new=U64, now=U64, zero=U32)
"""The working variables. `rows` has the key of each row that is in use, by the row's number."""

_NOTICED = (Sharing.SHARED, Sharing.GROWING, Sharing.SIGNAL)
_NEAR_SECONDS = REFRESH_SECONDS * 5 // 2
_MOMENT_SECONDS = 8


def notice_of(origin: bytes, key: bytes) -> bytes:
    """Returns the notice for a row that user space has changed."""
    return NOTICE.pack(origin=origin, key=key)


def watch(
    b: Builder,
    first: int,
    work: Place,
    share: Operand,
    position: int,
    tables: Mapping[str, tuple[int, Replicated]],
) -> None:
    """Adds the notices to the statements from `first` on. `tables` are by the code's names."""
    written = b.statements[first:]
    del b.statements[first:]
    _Pass(b, work, share, position, tables).rewrite(written)


class _Pass:
    def __init__(
        self,
        b: Builder,
        work: Place,
        share: Operand,
        position: int,
        tables: Mapping[str, tuple[int, Replicated]],
    ) -> None:
        self._b, self._work, self._tables = b, work, tables
        self._share, self._position = share, position
        self._rows: dict[Row, tuple[int, Replicated]] = {}

    def rewrite(self, statements: list[s.Statement]) -> None:
        for each in statements:
            if isinstance(each, s.Lookup) and each.table.name in self._tables:
                self._rows[each.row] = self._tables[each.table.name]
        changed = {each.root_ for each in _targets(statements) if self._sharing(each)}
        for each in statements:
            match each:
                case s.Lookup(_, key, row) if row in changed:
                    self._keep_key(self._notice_for(row), key)
                    self._b.emit(each)
                case s.Assign(target, value) if sharing := self._sharing(target):
                    self._assign(target, value, sharing)
                case s.FetchAdd(target) | s.Exchange(target) | s.Read(target):
                    self._b.emit(each)
                    if self._sharing(target) in _NOTICED:
                        self._note_change(target)
                case s.Update() | s.Delete() if each.table.name in self._tables:
                    self._write_row(each)
                case _:
                    self._b.emit(each)

    def _sharing(self, target: Place) -> Sharing | None:
        """Returns SHARED, GROWING, DEADLINE or MOMENT, or None if a write needs no notice."""
        if not isinstance(target.root_, Row) or target.root_ not in self._rows:
            return None
        state = self._rows[target.root_][1]
        start = target.offset_ % state.value.size
        end = start + target.type_.size
        met = {e.sharing for e in state.spans if e.offset < end and start < e.offset + e.size}
        if state.items and met == {Sharing.GROWING}:
            return Sharing.GROWING
        if met.intersection(_NOTICED):
            return Sharing.SHARED
        return next((e for e in (Sharing.DEADLINE, Sharing.MOMENT) if e in met), None)

    def _assign(self, target: Place, value: Operand, sharing: Sharing) -> None:
        b, new = self._b, self._work.new.view(target.type_)
        second = SECOND if target.type_.size == U64.size else 1
        b.set(new, value)
        with b.block() as done:
            with b.block() as quiet:
                if sharing in _NOTICED:
                    b.goto(done, target == new)
                elif sharing is Sharing.MOMENT:
                    b.goto(quiet, (target ^ new) < _MOMENT_SECONDS * second)
                else:
                    self._pass_over_deadline(target, new, second, quiet)
                with b.seldom():
                    b.set(target, new)
                    self._note_change(target)
                    b.goto(done)
            b.set(target, new)

    def _pass_over_deadline(self, old: Place, new: Place, second: int, quiet: s.Label) -> None:
        """A near deadline gets a notice each time that it has moved by about a tenth."""
        b, now = self._b, self._work.now
        b.goto(quiet, (old ^ new) <= second // 16)
        b.emit(s.Clock(now, coarse=True))
        if second == 1:
            b.set(now, now // SECOND)
        far = now + _NEAR_SECONDS * second
        b.goto(quiet, (old > far) & (new > far))
        b.goto(quiet, (new > now) & ((old ^ new) < (new - now) >> 4))

    def _write_row(self, statement: s.Update | s.Delete) -> None:
        number, state = self._tables[statement.table.name]
        # Each replica frees its own connections, and makes its own blank rows of items.
        if state.items or (state.is_conntrack and isinstance(statement, s.Delete)):
            self._b.emit(statement)
            return
        self._keep_key(self._work.written, statement.key)
        self._b.emit(statement)
        self._note(self._work.written, number, state)

    def _notice_for(self, row: Row) -> Place:
        if row.number >= _MAX_ROWS:
            raise BudgetError(f"a replicated PM may use {_MAX_ROWS} rows at a time")
        return self._work.rows[row.number]

    def _keep_key(self, notice: Place, key: Place) -> None:
        self._b.set(notice.key.view(key.type_), key)

    def _note_change(self, target: Place) -> None:
        assert isinstance(target.root_, Row)
        (number, state), notice = self._rows[target.root_], self._notice_for(target.root_)
        if state.items:
            item: Operand = target.offset_ // state.value.size
            if target.index_:
                item = target.index_[0] & state.items - 1
            if self._sharing(target) is Sharing.GROWING:
                item = item | ONLY_GROWTH
            self._b.set(notice.key.view(ITEM_KEY).item, item)
        self._note(notice, number, state)

    def _note(self, notice: Place, number: int, state: Replicated) -> None:
        b, work, size = self._b, self._work, state.key.size
        b.fill(notice.origin, share=self._share, position=self._position, table=number)
        if size < KEY.size:
            b.clear(notice.key.view(Array(U8, KEY.size - size), size))
        with b.block() as done:
            with b.block() as full:
                b.emit(s.Update(NOTICES, notice, work.zero.view(U8), full))
                b.goto(done)
            b.emit(s.Update(LOST, work.zero, notice.origin.share, done))


def _targets(statements: Iterable[s.Statement]) -> Iterable[Place]:
    writes = s.Assign | s.FetchAdd | s.Exchange | s.Read
    return (each.target for each in statements if isinstance(each, writes))
