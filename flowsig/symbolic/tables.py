"""What a PM's tables hold for one flow.

As in SymNet, flows are taken to be independent. A row that a flow finds by its own fields holds
what the configuration and that flow have put there, and no flow hits a row by chance. A row of an
array that all flows share, and that the code writes to, may hold anything. So may a per-CPU row,
whose writes therefore need no record.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import NamedTuple

from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.types import SetOnce, Table, TableKind
from flowsig.compiler.ir.values import Place
from flowsig.pm.conntrack import tables as conntrack
from flowsig.pm.module import Module
from flowsig.pm.tables import pairs_of
from flowsig.symbolic.bdd import Truth, Undecided
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.context import Code
from flowsig.symbolic.terms import MAX_CASES, Atom, Bits, Case, Cases, Number, bounds, ones

IS_THERE = -1
"""The offset of an imaginary byte, which says whether the table has the row."""

_MAX_ITEMS_TOLD_APART, _MAX_ROWS_TOLD_APART = 64, 256


class TableRow(NamedTuple):
    """A row of a table, named by a key that may depend on the packet."""

    table: Table
    key: tuple[Number, ...]
    """The key as it lies in memory, in words of eight bytes."""


class RowField(NamedTuple):
    """Some bytes of a row. In an array they lie `item` times `stride` bytes further on."""

    row: TableRow
    offset: int
    size: int
    item: Number = 0
    stride: int = 0


class Written(NamedTuple):
    """A write to a table, which happened for the packets `where`."""

    where: Truth
    field: RowField
    value: Number | None
    """None means that nothing is known of the whole table any more."""
    by_another: bool = False
    """Another flow wrote it, whose fields may be this one's by chance."""


Log = tuple[Written, ...]


class Contents:
    """The tables of one PM, as its configuration fills them."""

    def __init__(self, algebra: Algebra, module: Module, code: Code) -> None:
        self._algebra, self._module, self._code = algebra, module, code
        self._at_first: dict[RowField, Number] = {}
        self._values: dict[Hashable, list[int]] = {}
        self._matches: dict[TableRow, list[tuple[Truth, bytes]]] = {}

    def load(self, field: RowField, log: Sequence[Written], guard: Truth) -> Number:
        """Returns the field's value, after those writes of the log that may have hit it."""
        algebra, table = self._algebra, field.row.table
        if table.is_per_cpu:
            return algebra.unknown(_max_value(field))
        if field not in self._at_first:
            self._at_first[field] = self._first(field)
        value = self._at_first[field]
        for where, other, written, by_chance in log:
            if other.row.table is not table and other.row.table != table:
                continue
            if written is None:
                value = algebra.choose(where, algebra.unknown(_max_value(field)), value)
                continue
            for same_item, distance in self._overlaps(field, other, by_chance):
                same_row = algebra.all_equal(field.row.key, other.row.key, by_chance)
                applies = where & same_item & same_row
                if (applies & guard).satisfiable():
                    start, end = max(distance, 0), min(distance + other.size, field.size)
                    width = 8 * (end - start)
                    part = algebra.slice(written, 8 * (start - distance), width)
                    if not guard.imp(applies).valid():
                        part = algebra.choose(applies, part, algebra.slice(value, 8 * start, width))
                    value = algebra.spliced(value, 8 * start, width, part)
        return value

    def count(self, table: Table) -> int:
        """Returns the number of rows that the configuration puts into the table."""
        return len(self._rows[table]) if not table.is_per_cpu and self._has_rows(table) else 0

    def _has_rows(self, table: Table) -> bool:
        """The table of connections starts empty, which spares building a long list's rows."""
        return table not in conntrack.ALL and table in self._rows

    def _overlaps(
        self, ours: RowField, theirs: RowField, by_chance: bool
    ) -> Iterator[tuple[Truth, int]]:
        """Yields each case in which two fields overlap, with the distance between their starts."""
        algebra, distance = self._algebra, theirs.offset - ours.offset
        stride = ours.stride or theirs.stride
        if not stride or IS_THERE in (ours.offset, theirs.offset):
            if -theirs.size < distance < ours.size:
                yield algebra.bdd.true, distance
        elif theirs.stride in (0, stride):
            first = (-theirs.size - distance) // stride + 1
            last = (ours.size - 1 - distance) // stride
            for items in range(first, last + 1):
                item = algebra.sum(((ours.item, 1),), items) if items else ours.item
                yield algebra.equal(item, theirs.item, by_chance), distance + items * stride
        elif _reach(ours).start < _reach(theirs).stop and _reach(theirs).start < _reach(ours).stop:
            raise Undecided(f"the table {ours.row.table.name} is read as two kinds of array")

    def _first(self, field: RowField) -> Number:
        algebra, (table, key) = self._algebra, field.row
        if self._is_shared(field):
            name = (self, table, field.offset, field.size)
            return algebra.atom(name, (*key, field.item), 0, _max_value(field))
        if not self._has_rows(table):
            return 0
        is_long = len(self._rows[table]) > _MAX_ROWS_TOLD_APART
        if table.is_array and is_long and not _is_fixed(key[0]):
            return self._one_of(field, list(self._rows[table].values()))
        by_value: defaultdict[Number, list[Truth]] = defaultdict(list)
        for where, row in self._matching(field.row):
            by_value[self._in_row(field, row)].append(where)
        cases = [(algebra.bdd.union(where), value) for value, where in by_value.items()]
        return algebra.cases([*cases, (~algebra.bdd.union(where for where, _ in cases), 0)])

    def _in_row(self, field: RowField, row: bytes) -> Number:
        if field.offset == IS_THERE:
            return 1
        if isinstance(field.item, Bits | Atom) and len(row) <= field.stride * _MAX_ROWS_TOLD_APART:
            return self._algebra.cases(self._runs(field, row))
        if not _is_fixed(field.item) and _count(field.item) > _MAX_ITEMS_TOLD_APART:
            return self._one_of(field, [row])
        items = self._algebra.values(field.item)
        return self._algebra.cases((where, _item(field, row, item)) for where, item in items)

    def _runs(self, field: RowField, row: bytes) -> Iterator[Case]:
        low, high = bounds(field.item)
        for value, items in groupby(range(low, high + 1), partial(_item, field, row)):
            first, *rest = items
            yield self._algebra.within(field.item, first, first + len(rest)), value

    def _one_of(self, field: RowField, rows: list[bytes]) -> Number:
        """Returns any value of those rows. The packet does not say which: mostly a hash decides."""
        algebra, (table, key) = self._algebra, field.row
        name = (self, table, field.offset, field.size, field.stride, *rows)
        if name not in self._values:
            self._values[name] = _values_in(field, rows)
        values, arguments = self._values[name], (*key, field.item)
        if len(values) > MAX_CASES or len(values) > values[-1] - values[0]:
            return algebra.atom(name, arguments, values[0], values[-1])
        choice = algebra.atom(name, arguments, 0, len(values) - 1)
        return algebra.cases((where, values[at]) for where, at in algebra.values(choice))

    def _matching(self, found: TableRow) -> list[tuple[Truth, bytes]]:
        if found not in self._matches:
            rows, key = self._rows[found.table], self._algebra.join(_placed(found.key))
            if found.table.kind is TableKind.LPM_TRIE:
                matches = list(self._by_prefix(rows, key))
            elif _is_fixed(key):
                size = found.table.key.size
                named = (
                    (where, rows.get(n.to_bytes(size, "little")))
                    for where, n in self._algebra.values(key)
                )
                matches = [(where, row) for where, row in named if row is not None]
            else:
                matches = [
                    (self._algebra.equal(key, int.from_bytes(name, "little")), row)
                    for name, row in rows.items()
                ]
            self._matches[found] = [each for each in matches if each[0].satisfiable()]
        return self._matches[found]

    def _by_prefix(self, rows: Mapping[bytes, bytes], key: Number) -> Iterator[tuple[Truth, bytes]]:
        algebra, left = self._algebra, self._algebra.bdd.true
        for name in sorted(rows, key=lambda name: -int.from_bytes(name[:4], "little")):
            length, width = int.from_bytes(name[:4], "little"), 8 * (len(name) - 4)
            address = algebra.swapped(algebra.slice(key, 32, width), width // 8)
            covers = algebra.within(algebra.slice(key, 0, 32), length, 2**32) & algebra.equal(
                algebra.slice(address, width - length, length),
                int.from_bytes(name[4:]) >> width - length,
            )
            yield covers & left, rows[name]
            left &= ~covers

    def _is_shared(self, field: RowField) -> bool:
        table, key = field.row
        if isinstance(table, SetOnce) or not table.is_array:
            return False
        if not all(map(_is_fixed, (*key, field.item))):
            return False
        ours = _reach(field)
        return any(
            (row is None or bounds(key[0])[0] <= row <= bounds(key[0])[1])
            and theirs.start < ours.stop
            and ours.start < theirs.stop
            for row, theirs in self._written.get(table, ())
        )

    @cached_property
    def _rows(self) -> dict[Table, dict[bytes, bytes]]:
        return {table: dict(pairs_of(table, rows)) for table, rows in self._module.rows().items()}

    @cached_property
    def _written(self) -> dict[Table, set[tuple[int | None, range]]]:
        """The bytes that the code may change, each with its row's number if that is a constant."""
        found: defaultdict[Table, set[tuple[int | None, range]]] = defaultdict(set)
        rows: dict[object, tuple[Table, int | None]] = {}
        for before, each in pairwise(self._code.statements):
            target = getattr(each, "target", None)
            if isinstance(each, s.Lookup):
                is_set = isinstance(before, s.Assign) and before.target is each.key
                key = getattr(before, "value", None)
                rows[each.row] = each.table, key if is_set and isinstance(key, int) else None
            elif isinstance(each, s.Update):
                found[each.table].add((None, range(each.table.value.size)))
            elif isinstance(target, Place) and target.root_ in rows:
                table, row = rows[target.root_]
                found[table].add((row, extent(target)))
        return found


def extent(place: Place) -> range:
    """Returns the offsets that the place can cover, whatever its index."""
    array = place.index_[1] if place.index_ else None
    more = array.size - array.item.size if array else 0
    return range(place.offset_, place.offset_ + place.type_.size + more)


def _max_value(field: RowField) -> int:
    return 1 if field.offset == IS_THERE else ones(8 * field.size)


def _reach(field: RowField) -> range:
    low, high = bounds(field.item)
    return range(field.offset + low * field.stride, field.offset + high * field.stride + field.size)


def _item(field: RowField, row: bytes, item: int) -> int:
    start = field.offset + item * field.stride
    return int.from_bytes(row[start : start + field.size], "little")


def _count(number: Number) -> int:
    """Returns an upper bound on the number of values that it can have."""
    if isinstance(number, Cases):
        return sum(_count(value) for _, value in number.cases)
    return bounds(number)[1] - bounds(number)[0] + 1


def _values_in(field: RowField, rows: list[bytes]) -> list[int]:
    """Returns every value that the field has in any item of any of the rows."""
    found: set[tuple[int, ...]] = set()
    for row in rows:
        starts = range(field.offset, field.offset + field.size)
        found |= set(zip(*(row[at :: field.stride or len(row)] for at in starts), strict=False))
    if 1 < len(rows) < field.row.table.capacity:
        found.add((0,))
    return sorted({int.from_bytes(each, "little") for each in found})


def _placed(key: Sequence[Number]) -> Iterator[tuple[int, Number]]:
    return ((64 * at, word) for at, word in enumerate(key))


def _is_fixed(number: Number) -> bool:
    """Whether it has few values, as the number of a rule or a backend has, and a flow has not."""
    if isinstance(number, Cases):
        return all(_is_fixed(value) for _, value in number.cases)
    return isinstance(number, int) or number.high - number.low < MAX_CASES
