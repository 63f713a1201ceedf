"""Arrays that stand in front of hash tables: the kernel inlines a look-up in an array alone."""

from __future__ import annotations

from flowsig.bpf.maps import Map
from flowstream.host.netlink import number, u32


class CachedMap:
    """A table whose rows also stand in an array, at their key's first word, if that entry is free.

    A entry holds the key, padded to 8 bytes, and then the value. No key is zero.
    """

    def __init__(self, table: Map, cache: Map) -> None:
        self._table, self._cache = table, cache

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._table[key] = value
        index, owner = self._slot(key)
        if owner == key or not any(owner):
            self._cache[index] = (key.ljust(8, b"\0") + value).ljust(self._cache.value_size, b"\0")

    def discard(self, key: bytes) -> None:
        index, owner = self._slot(key)
        if owner == key:
            self._cache[index] = bytes(self._cache.value_size)
        self._table.discard(key)

    def _slot(self, key: bytes) -> tuple[bytes, bytes]:
        index = u32(number(key[:4]) % self._cache.spec.capacity)
        return index, (self._cache.get(index) or b"")[: len(key)]
