"""Caches the rows of a hash map in an array, because the kernel inlines only array look-ups."""

from flowsig.bpf.maps import Map
from flowstream.host.netlink import number, u32


class CachedMap:
    """Writes each row to the hash map, and also to the array if its slot there is free.

    The key's first word chooses the slot. A slot holds the key, padded to 8 bytes, and then the
    value. No key is zero. `StageBuilder.lookup_cached` is the reader.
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
