"""Finds the entry for a key of several words. A few entries are code, and more are a table."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import BE64, U32, U64, Array, Layout, Table, TableKind
from flowsig.compiler.ir.values import Place, Value, all_of
from flowsig.pm.module import Rows

MAX_INLINE = 4
MAX_ENTRIES = 1 << 17

_FOUND = Layout(number=U32, target=U32)
_WORD = 2**64 - 1


class Entry(NamedTuple):
    """One key, and the target that it leads to."""

    words: tuple[int, ...]
    target: int
    free_bits: int = 0
    """How many bits at the key's end may be anything. The entry with the fewest wins."""


class Index:
    def __init__(self, entries: Sequence[Entry], default: int) -> None:
        self._entries, self._default = entries, default
        self._has_prefixes = any(each.free_bits for each in entries)
        self.tables: tuple[Table, ...] = ()
        if len(entries) > MAX_INLINE:
            width = len(entries[0].words)
            if self._has_prefixes:
                kind, key = TableKind.LPM_TRIE, Layout(bits=U32, words=Array(BE64, width))
            else:
                kind, key = TableKind.HASH, Layout(words=Array(U64, width))
            self.tables = (Table("entries", kind, key, _FOUND, len(entries)),)

    @property
    def targets(self) -> set[int]:
        return {self._default, *(each.target for each in self._entries)}

    def rows(self) -> Mapping[Table, Rows]:
        return {
            table: Rows.of(
                (self._key(each), _FOUND.pack(number=number, target=each.target))
                for number, each in enumerate(self._entries)
            )
            for table in self.tables
        }

    def nothing(self, b: Builder) -> Place:
        """Makes a result record whose `number` and `target` say that no entry matched."""
        return b.record(_FOUND, number=len(self._entries), target=self._default)

    def find(self, b: Builder, words: Sequence[Value], found: Place) -> None:
        """Writes the look-up. `found` stays as it is if no entry matches."""
        with b.block() as done:
            for table in self.tables:
                key = b.variable(table.key)
                if self._has_prefixes:
                    b.set(key.view(U64), _bits(len(words), 0))
                for at, word in enumerate(words):
                    b.set(key.words[at], word)
                b.set(found, b.lookup(table, key, done))
            inline = [] if self.tables else list(enumerate(self._entries))
            for number, entry in sorted(inline, key=lambda each: each[1].free_bits):
                tests = zip(words, entry.words, _masks(entry), strict=True)
                with b.when(all_of(_masked(word, mask) == want for word, want, mask in tests)):
                    b.fill(found, number=number, target=entry.target)
                    b.goto(done)

    def _key(self, entry: Entry) -> bytes:
        width = len(entry.words)
        if not self._has_prefixes:
            return struct.pack(f"{width}Q", *entry.words)
        bits = _bits(width, entry.free_bits)
        return struct.pack("Q", bits) + struct.pack(f">{width}Q", *entry.words)


def _bits(width: int, free: int) -> int:
    """Returns a prefix length for the kernel's trie, which counts the padding after
    the length too."""
    return 32 + 64 * width - free


def _masks(entry: Entry) -> list[int]:
    whole = -1 << entry.free_bits
    return [whole >> 64 * at & _WORD for at in reversed(range(len(entry.words)))]


def _masked(word: Value, mask: int) -> Value:
    return word if mask == _WORD else word & mask
