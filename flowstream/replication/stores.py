"""One table of flow state in the kernel, read and written as records."""

import contextlib
import functools
import hashlib
import mmap
import struct
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flowsig.bpf import syscall
from flowsig.bpf.asm import Code
from flowsig.bpf.maps import Map
from flowsig.bpf.programs import Program
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import Sharing, Table, index_key
from flowsig.pm.arguments import SECOND
from flowsig.pm.conntrack import tables as t
from flowsig.pm.replication import Replicated
from flowstream.maps import upgrade
from flowstream.replication import programs
from flowstream.replication.programs import BATCH, INSTRUCTION, Stance, Wanted

_NO_FRAME = bytes(64)


class Store(NamedTuple):
    """Where a table of flow state is: under a pin of its own, or in a conntrack zone."""

    state: Replicated
    pin: Path | None = None
    setting: bytes = b""

    @property
    def identity(self) -> Path | int:
        """It is the same for all generations that share the rows."""
        return self.pin or int(t.SETTING.unpack(self.setting)["zone"])

    @property
    def has_deadlines(self) -> bool:
        return bool(self.state.having(Sharing.DEADLINE))


@functools.lru_cache(256)
def form(state: Replicated) -> str:
    """The version of a table's records. It does not depend on the table's size."""
    spans = [(each.offset, each.size, each.sharing.value) for each in state.spans]
    text = f"{upgrade.form(replace(state.table, capacity=0))} {spans} {state.has_replies}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.lru_cache(64)
def _code(state: Replicated, imports: bool) -> Code:
    return tc.generate((programs.importer if imports else programs.exporter)(state).statements)


class Stores:
    """Runs the programs, whose buffers it shares with the kernel. It serves one thread."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._descriptors: dict[str, int] = {}
        self._order, self._keys, self._records = map(
            self._buffer, (programs.ORDER, programs.KEYS, programs.RECORDS)
        )
        self._programs: dict[tuple[Replicated, Path | None, bool], Program] = {}
        self.conntrack: dict[str, int] = {}
        """The descriptors of the conntrack maps. They are needed once there is a zone."""

    def close(self) -> None:
        self.keep_only(set())
        self._stack.close()

    def keep_only(self, stores: set[Store]) -> None:
        """Closes the other stores' programs, which would keep their tables in memory."""
        kept = {(each.state, each.pin) for each in stores}
        for key in [each for each in self._programs if each[:2] not in kept]:
            self._programs.pop(key).close()

    def warm(self, store: Store) -> None:
        """Loads the store's programs, so that its first flow need not wait for the verifier."""
        for imports in (False, True):
            self._program(store, imports)

    def read(self, store: Store, keys: bytes, wanted: Wanted = Wanted.ALL) -> Iterator[bytes]:
        """Yields the records for these keys. Each batch is read only when it is asked for."""
        size = store.state.key.size
        for at in range(0, len(keys), BATCH * size):
            batch = keys[at : at + BATCH * size]
            yield self._export(store, batch, count=len(batch) // size, wanted=wanted)

    def walk(self, store: Store) -> Iterator[bytes]:
        """Yields the records of all rows, in batches that may be empty."""
        state = store.state
        if store.pin is None:
            zones = Map(tc.map_spec(t.ZONES), self.conntrack[t.ZONES.name])
            zone = zones.get(index_key(store.identity)) or bytes(t.ZONE.size)
            slots = t.ZONE.unpack(zone)["used"]
            for first in range(0, slots, BATCH):
                count = min(BATCH, slots - first)
                yield self._export(store, first=first, count=count, walks=1, wanted=Wanted.PRESENT)
            return
        table, size = state.table, state.table.value.size
        with contextlib.closing(Map(tc.map_spec(table), syscall.open_pinned(store.pin))) as found:
            for keys, values in found.batches(256 if state.items else BATCH):
                if not state.items:
                    yield from self.read(store, keys, Wanted.PRESENT)
                    continue
                blank, most = bytes(size), BATCH // state.items
                used = [
                    keys[4 * at : 4 * at + 4]
                    for at in range(len(keys) // 4)
                    if not values.startswith(blank, at * size)
                ]
                yield b""
                for rows in (used[at : at + most] for at in range(0, len(used), most)):
                    count, wanted = len(rows) * state.items, Wanted.PRESENT
                    yield self._export(store, b"".join(rows), count=count, walks=1, wanted=wanted)

    def write(self, store: Store, records: bytes, clock: int, stance: Stance) -> int:
        """Takes records that were made at that time of the sender's clock.

        Returns how many found no room.
        """
        count, rest = divmod(len(records), _record_size(store.state))
        if rest or count > BATCH:
            raise ValueError("those are not records of that table")
        self._records[: len(records)] = records
        shift = time.monotonic_ns() - clock
        shifts = {"shift_ns": shift % 2**64, "shift_s": round(shift / SECOND) % 2**64}
        return self._run(store, True, count=count, stance=stance, **shifts)

    def _export(self, store: Store, keys: bytes = b"", **given: int) -> bytes:
        self._keys[: len(keys)] = keys
        return self._records[: self._run(store, False, **given) * _record_size(store.state)]

    def _run(self, store: Store, imports: bool, **given: int) -> int:
        program, now = self._program(store, imports), time.monotonic_ns()
        self._order[: INSTRUCTION.size] = INSTRUCTION.pack(
            now_ns=now, now_s=now // SECOND, setting=store.setting, **given
        )
        program.run(_NO_FRAME)
        return int(INSTRUCTION.unpack(self._order[: INSTRUCTION.size])["done"])

    def _program(self, store: Store, imports: bool) -> Program:
        key = store.state, store.pin, imports
        if key not in self._programs:
            code, descriptors = _code(store.state, imports), self._descriptors | self.conntrack
            with contextlib.ExitStack() as stack:
                if store.pin:
                    own = Map(tc.map_spec(store.state.table), syscall.open_pinned(store.pin))
                    stack.callback(own.close)
                    descriptors[store.state.table.name] = own.descriptor
                name = "fs_import" if imports else "fs_export"
                self._programs[key] = Program.load(name, code.link(descriptors), code.callbacks)
        return self._programs[key]

    def _buffer(self, table: Table) -> mmap.mmap:
        made = Map.create(tc.map_spec(table), is_mappable=True)
        self._stack.callback(made.close)
        self._descriptors[table.name] = made.descriptor
        return self._stack.enter_context(mmap.mmap(made.descriptor, table.value.size))


def keys_of(store: Store, records: bytes) -> bytes:
    size = store.state.key.size
    pattern = f"{size}s{_record_size(store.state) - size}x"
    return b"".join(key for (key,) in struct.iter_unpack(pattern, records))


@functools.lru_cache(256)
def _record_size(state: Replicated) -> int:
    return programs.record_of(state).size
