"""eBPF maps, as dictionaries of bytes."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections.abc import Iterator
from ctypes import addressof, string_at
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.bpf.syscall import Command, bpf, buffer

_NO_PREALLOC, _MMAPABLE = 1, 1 << 10
_BATCH = 256


class MapType(IntEnum):
    """The types of map that Flowsig uses, numbered as in linux/bpf.h."""

    HASH = 1
    ARRAY = 2
    PROG_ARRAY = 3
    PERCPU_HASH = 5
    PERCPU_ARRAY = 6
    LRU_HASH = 9
    LPM_TRIE = 11
    ARRAY_OF_MAPS = 12


@dataclass(frozen=True, slots=True)
class MapSpec:
    """All that the kernel needs to create a map."""

    name: str
    type: MapType
    key_size: int
    value_size: int
    capacity: int
    inner: MapSpec | None = None
    """What an ARRAY_OF_MAPS holds."""


@functools.cache
def possible_cpus() -> int:
    """The number of CPUs that the host could ever have. A per-CPU map has a value for each."""
    spans = Path("/sys/devices/system/cpu/possible").read_text().strip().split(",")
    return sum(int(span.split("-")[-1]) - int(span.split("-")[0]) + 1 for span in spans)


class Map:
    """An open map whose keys and values are bytes.

    In a per-CPU map, a value holds that of each possible CPU in turn, each padded to 8 bytes.
    """

    def __init__(self, spec: MapSpec, descriptor: int) -> None:
        self.spec, self.descriptor = spec, descriptor
        self.value_size = spec.value_size
        self.is_per_cpu = spec.type in (MapType.PERCPU_ARRAY, MapType.PERCPU_HASH)
        if self.is_per_cpu:
            self.value_size = -(-spec.value_size // 8) * 8 * possible_cpus()
        self._inner: dict[int, Map] = {}
        self._key = buffer(spec.key_size)
        self._value = buffer(self.value_size)
        self._with_key = struct.pack("IQ", descriptor, addressof(self._key))
        self._with_value = self._with_key + struct.pack("Q", addressof(self._value))

    @classmethod
    def create(cls, spec: MapSpec, is_mappable: bool = False) -> Map:
        grows = spec.type in (MapType.HASH, MapType.PERCPU_HASH, MapType.LPM_TRIE)
        flags = _NO_PREALLOC * grows | _MMAPABLE * is_mappable
        sizes = (spec.key_size, spec.value_size, spec.capacity)
        with contextlib.ExitStack() as stack:
            model = 0
            if spec.inner:
                model = stack.enter_context(contextlib.closing(cls.create(spec.inner))).descriptor
            name = syscall.object_name(spec.name)
            attributes = struct.pack("6I4x16s", spec.type, *sizes, flags, model, name)
            return cls(spec, bpf(Command.MAP_CREATE, attributes))

    @classmethod
    def pinned(cls, spec: MapSpec, path: Path) -> Map:
        """Opens the map that is pinned at `path`, or else creates one and pins it there."""
        try:
            descriptor = syscall.open_pinned(path)
        except FileNotFoundError:
            made = cls.create(spec)
            syscall.pin(made.descriptor, path)
            return made
        kind, _, *sizes = struct.unpack("5I", syscall.information(descriptor, 20))
        if (kind, *sizes) != (spec.type, spec.key_size, spec.value_size, spec.capacity):
            os.close(descriptor)
            raise ValueError(f"{path} is not the map that was expected there")
        return cls(spec, descriptor)

    def inner(self, index: int) -> Map:
        """Returns the map at that place of an ARRAY_OF_MAPS, which is made if there is none.

        It stays open until this one is closed.
        """
        assert self.spec.inner
        if index not in self._inner:
            key = struct.pack("I", index)
            if (number := self.get(key)) is None:
                found = Map.create(self.spec.inner)
                self[key] = struct.pack("I", found.descriptor)
            else:
                found = Map(self.spec.inner, bpf(Command.MAP_GET_FD_BY_ID, number))
            self._inner[index] = found
        return self._inner[index]

    def get(self, key: bytes) -> bytes | None:
        self._set_key(key)
        try:
            bpf(Command.MAP_LOOKUP_ELEM, self._with_value)
        except FileNotFoundError:
            return None
        return self._value.raw

    def __setitem__(self, key: bytes, value: bytes) -> None:
        if len(value) != self.value_size:
            raise ValueError(f"a value of {self.spec.name} has {self.value_size} bytes")
        self._set_key(key)
        self._value.raw = value
        bpf(Command.MAP_UPDATE_ELEM, self._with_value)

    def start(self, key: bytes) -> None:
        """Adds a row of zeros, unless the map has that key."""
        if self.get(key) is None:
            self[key] = bytes(self.value_size)

    def fill(self, keys: bytes, values: bytes) -> None:
        """Writes many rows in one call. `keys` and `values` are each a plain concatenation."""
        count = len(keys) // self.spec.key_size
        if (len(keys), len(values)) != (count * self.spec.key_size, count * self.value_size):
            raise ValueError(f"those are not rows of {self.spec.name}")
        if count:
            kept = buffer(keys), buffer(values)
            attributes = struct.pack("16x2QII16x", *map(addressof, kept), count, self.descriptor)
            bpf(Command.MAP_UPDATE_BATCH, buffer(attributes))

    def discard(self, key: bytes) -> bool:
        """Deletes the key's row, and returns whether there was one."""
        self._set_key(key)
        with contextlib.suppress(FileNotFoundError):
            bpf(Command.MAP_DELETE_ELEM, self._with_key)
            return True
        return False

    def __bool__(self) -> bool:
        return self._next_key(None) is not None

    def __iter__(self) -> Iterator[bytes]:
        """Yields the keys. Nothing may change the map meanwhile; `items` has no such limit."""
        key = self._next_key(None)
        while key is not None:
            yield key
            key = self._next_key(key)

    def items(self) -> list[tuple[bytes, bytes]]:
        """Reads all rows of a hash or an array. It is safe while programs change them."""
        key_size, value_size = self.spec.key_size, self.value_size
        batch = _BATCH if value_size < 4096 else min(_BATCH, self.spec.capacity)
        found: list[tuple[bytes, bytes]] = []
        for keys, values in self.batches(batch):
            found_keys = struct.iter_unpack(f"{key_size}s", keys)
            found_values = struct.iter_unpack(f"{value_size}s", values)
            found += (key + value for key, value in zip(found_keys, found_values, strict=True))
        return found

    def batches(self, most: int, deletes: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """Yields all keys and values, so many at a time, each as a plain concatenation."""
        key_size, value_size = self.spec.key_size, self.value_size
        command = Command.MAP_LOOKUP_AND_DELETE_BATCH if deletes else Command.MAP_LOOKUP_BATCH
        keys, values = buffer(most * key_size), buffer(most * value_size)
        cursor, start = buffer(max(key_size, 8)), 0
        more = True
        while more:
            pointers = (start, addressof(cursor), addressof(keys), addressof(values))
            attributes = buffer(struct.pack("4QII", *pointers, most, self.descriptor))
            try:
                bpf(command, attributes)
            except FileNotFoundError:
                more = False
            (count,) = struct.unpack_from("I", attributes, 32)
            yield string_at(keys, count * key_size), string_at(values, count * value_size)
            start = addressof(cursor)

    def close(self) -> None:
        for each in self._inner.values():
            each.close()
        os.close(self.descriptor)

    def _set_key(self, key: bytes) -> None:
        if len(key) != self.spec.key_size:
            raise ValueError(f"a key of {self.spec.name} has {self.spec.key_size} bytes")
        self._key.raw = key

    def _next_key(self, key: bytes | None) -> bytes | None:
        if key is not None:
            self._set_key(key)
        answer = buffer(self.spec.key_size)
        start = 0 if key is None else addressof(self._key)
        attributes = struct.pack("IQQ", self.descriptor, start, addressof(answer))
        try:
            bpf(Command.MAP_GET_NEXT_KEY, attributes)
        except FileNotFoundError:
            return None
        return answer.raw
