"""Arrays that stand in front of hash tables: the kernel inlines a look-up in an array alone."""

from __future__ import annotations

from flowsig.bpf.maps import Map
from flowstream.host.netlink import number, u32


class Fronted:
    """A table whose rows also stand in an array, at their key's first word, if that cell is free.

    A cell holds the key, padded to 8 bytes, and then the value. No key is zero.
    """

    def __init__(self, table: Map, front: Map) -> None:
        self._table, self._front = table, front

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._table[key] = value
        index, owner = self._cell(key)
        if owner == key or not any(owner):
            self._front[index] = (key.ljust(8, b"\0") + value).ljust(self._front.value_size, b"\0")

    def discard(self, key: bytes) -> None:
        index, owner = self._cell(key)
        if owner == key:
            self._front[index] = bytes(self._front.value_size)
        self._table.discard(key)

    def _cell(self, key: bytes) -> tuple[bytes, bytes]:
        index = u32(number(key[:4]) % self._front.spec.capacity)
        return index, (self._front.get(index) or b"")[: len(key)]
