"""The IR's types. A layout is declared once, and gives offsets to programs and to user space."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import Enum
from typing import Any


@dataclass(frozen=True, slots=True)
class Int:
    """An unsigned integer. Its byte order matters only in memory, as a value is a plain number."""

    size: int
    big_endian: bool = False

    @property
    def alignment(self) -> int:
        return self.size


U8, U16, U32, U64 = Int(1), Int(2), Int(4), Int(8)
BE16, BE32, BE64 = Int(2, True), Int(4, True), Int(8, True)


@dataclass(frozen=True, slots=True)
class Array:
    """A fixed number of items of one type."""

    item: Type
    count: int

    @property
    def size(self) -> int:
        return self.item.size * self.count

    @property
    def alignment(self) -> int:
        return self.item.alignment


class Sharing(Enum):
    """What a field of a table's row means to the other replicas."""

    SHARED = "shared"
    """Each change is sent at once. This holds for a field of which nothing is said."""
    GROWING = "growing"
    """Like SHARED, but a replica never takes a lower number."""
    COUNTER = "counter"
    """It is sent only with the changes of other fields."""
    DEADLINE = "deadline"
    """A time at which the row ends: seconds in a U32, or nanoseconds in a U64."""
    MOMENT = "moment"
    """Any other time, likewise. It is sent every few seconds while it changes."""
    LOCAL = "local"
    """It is not sent, and is zero after the row has come from another replica."""
    SIGNAL = "signal"
    """Like LOCAL, but a change sends the row. So the others learn that its flow is now here."""


class Layout:
    """A record of named fields, aligned as in C.

    The fields' names are part of a pinned table's schema, by which an upgrade finds the table
    again. To rename a field of such a table, give its earlier name to `stored_as`.
    """

    def __init__(self, **fields: Type) -> None:
        self.fields: dict[str, tuple[int, Type]] = {}
        self.stored_names: dict[str, str] = {}
        self.sharing: dict[str, Sharing] = {}
        self.alignment: int = max(kind.alignment for kind in fields.values())
        self._blank: dict[str, int | bytes] = {}
        codes, end = "<", 0
        for name, kind in fields.items():
            offset = end + -end % kind.alignment
            plain = isinstance(kind, Int) and not kind.big_endian
            codes += "x" * (offset - end) + (" BH I   Q"[kind.size] if plain else f"{kind.size}s")
            self._blank[name] = 0 if plain else b""
            self.fields[name] = (offset, kind)
            end = offset + kind.size
        self.size: int = end + -end % self.alignment
        self._struct = struct.Struct(codes + "x" * (self.size - end))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.fields == other.fields)

    def __hash__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={kind!r}" for name, (_, kind) in self.fields.items())
        return f"Layout({fields})"

    def stored_as(self, **earlier: str) -> Layout:
        """Keeps the names that these fields had when a release first pinned them.

        A field that has since been put into padding had the name "".
        """
        self.stored_names = earlier
        return self

    def shared_as(self, rest: Sharing | None = None, /, **fields: Sharing) -> Layout:
        """Says how replicas share these fields, and all the rest."""
        self.sharing = (dict.fromkeys(self.fields, rest) if rest else {}) | fields
        return self

    def offset(self, name: str) -> int:
        return self.fields[name][0]

    def pack(self, **values: int | bytes) -> bytes:
        """Returns the bytes of a record.

        A field that is not a native integer is given as bytes, and one that is left out is zero.
        """
        return self._struct.pack(*(self._blank | values).values())

    def unpack(self, data: bytes) -> dict[str, Any]:
        return dict(zip(self.fields, self._struct.unpack(data), strict=True))


Type = Int | Array | Layout


class TableKind(Enum):
    """The kinds of BPF map. The values are hashed into the names of pins, and must never change."""

    HASH = "EXACT"
    LRU_HASH = "RECENT"
    """When it is full, the row that was used longest ago is evicted."""
    LPM_TRIE = "PREFIX"
    """The key starts with a U32 count of bits, and the longest prefix of the rest wins."""
    ARRAY = "ARRAY"
    PER_CPU_ARRAY = "PER_CPU_ARRAY"
    PER_CPU_HASH = "PER_CPU_EXACT"
    PER_CPU_PAGES = "PER_CPU_PAGES"
    """An array that user space adds PAGE_ROWS to at a time. Its key is a PAGE_KEY. Not for PMs."""
    PROGRAMS = "PROGRAMS"


PAGE_ROWS = 2**12
PAGE_KEY = Layout(page=U32, row=U32)


@dataclass(frozen=True, slots=True)
class Table:
    """Declares a BPF map: its name, kind, key, value and number of rows."""

    name: str
    kind: TableKind
    key: Type
    value: Type
    capacity: int

    @property
    def is_array(self) -> bool:
        return self.kind in (TableKind.ARRAY, TableKind.PER_CPU_ARRAY)

    @property
    def is_per_cpu(self) -> bool:
        return self.kind in (TableKind.PER_CPU_ARRAY, TableKind.PER_CPU_HASH)


index_key = struct.Struct("I").pack
"""Makes the key of an array's row from its number."""


class SetOnce(Table):
    """A table of one random word, which the first packet or the first copy for a replica draws.

    The first packet makes it odd, and from then on a replica with traffic takes no other. All flows
    can share it without disturbing each other.
    """

    __slots__ = ()
