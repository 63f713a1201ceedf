"""A PM's tables as user space sees them, in the kernel or in the interpreter."""

import struct
import time
from collections.abc import Callable

from flowsig.bpf.maps import Map
from flowsig.compiler.interpreter import Interpreter
from flowsig.compiler.ir.types import Table, TableKind, index_key
from flowsig.pm.module import PmError, Rows


class KernelTables:
    """Reads and writes a PM's tables in BPF maps."""

    def __init__(
        self,
        open_map: Callable[[Table], Map],
        now: Callable[[], int] = time.monotonic_ns,
        slot: int = 0,
    ) -> None:
        self._map, self._now, self.slot = open_map, now, slot

    def now(self) -> int:
        return self._now()

    def items(self, table: Table) -> list[tuple[bytes, bytes]]:
        found = self._map(table)
        if table.kind is TableKind.LPM_TRIE:
            return [(key, value) for key in found if (value := found.get(key)) is not None]
        if not found.is_per_cpu:
            return found.items()
        return [(key, _summed(value, table)) for key, value in found.items()]

    def get(self, table: Table, key: bytes) -> bytes | None:
        found = self._map(table)
        value = found.get(key)
        return _summed(value, table) if value is not None and found.is_per_cpu else value

    def put(self, table: Table, key: bytes, value: bytes) -> None:
        found = self._map(table)
        try:
            found[key] = value.ljust(found.value_size, b"\0") if found.is_per_cpu else value
        except OSError as error:
            raise PmError(f"the table {table.name} takes no more: {error.strerror}") from None

    def delete(self, table: Table, key: bytes) -> None:
        if table.is_array:
            self.put(table, key, bytes(table.value.size))
        else:
            self._map(table).discard(key)

    def fill(self, table: Table, rows: Rows) -> None:
        found = self._map(table)
        if found.is_per_cpu:
            for key, value in pairs_of(table, rows):
                self.put(table, key, value)
        else:
            found.fill(*rows)


class InterpretedTables:
    """Reads and writes a PM's tables in the interpreter."""

    slot = 0

    def __init__(self, interpreter: Interpreter, now: Callable[[], int]) -> None:
        self._interpreter, self._now = interpreter, now

    def now(self) -> int:
        return self._now()

    def items(self, table: Table) -> list[tuple[bytes, bytes]]:
        rows = self._interpreter.rows[table.name]
        if not table.is_array:
            return [(key, bytes(value)) for key, value in rows.items()]
        blank, keys = bytes(table.value.size), map(index_key, range(table.capacity))
        return [(key, bytes(rows.get(key, blank))) for key in keys]

    def get(self, table: Table, key: bytes) -> bytes | None:
        row = self._interpreter.find(table, key)
        return None if row is None else bytes(row)

    def put(self, table: Table, key: bytes, value: bytes) -> None:
        if not self._interpreter.insert(table, key, bytearray(value)):
            raise PmError(f"the table {table.name} takes no more")

    def delete(self, table: Table, key: bytes) -> None:
        self._interpreter.rows[table.name].pop(key, None)

    def fill(self, table: Table, rows: Rows) -> None:
        made = ((key, bytearray(value)) for key, value in pairs_of(table, rows))
        self._interpreter.rows[table.name].update(made)


def pairs_of(table: Table, rows: Rows) -> list[tuple[bytes, bytes]]:
    """Splits packed rows into pairs of key and value."""
    keys = struct.iter_unpack(f"{table.key.size}s", rows.keys)
    values = struct.iter_unpack(f"{table.value.size}s", rows.values)
    return [(key, value) for (key,), (value,) in zip(keys, values, strict=True)]


def _summed(value: bytes, table: Table) -> bytes:
    words, count = memoryview(value).cast("Q"), -(-table.value.size // 8)
    sums = (sum(words[index::count]) % 2**64 for index in range(count))
    return struct.pack(f"{count}Q", *sums)[: table.value.size]
