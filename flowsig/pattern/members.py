"""What a set holds: IPv4 addresses, IPv6 addresses or ports, as sorted bounds.

A bound is a number at which membership changes, so a number is a member if an odd count of bounds
is at or below it. Two sets combine by exclusive or, which lets a small one state the changes to a
large one. The bounds stay packed, since a Python object for each of millions would be too slow.
"""

from __future__ import annotations

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import lt
from typing import NamedTuple

IPV4, IPV6, PORTS = range(3)
WIDTHS = (4, 16, 2)
"""The bytes of a number, for each of those three parts."""
MAX_ENTRIES = 1_500_000
MAX_BYTES = MAX_ENTRIES * 32 + 64

_FORMAT = 1
_HEADER = struct.Struct("!B3I")
_CODES = {4: "I", 2: "H"}


class SetError(ValueError):
    """A text or an encoding is no set."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line
        """The line or entry that is wrong, from 1, or 0 if it is no single one."""


class Bounds:
    """Rising numbers of one width, packed big-endian. `bisect` can search them."""

    def __init__(self, packed: bytes, width: int) -> None:
        self.packed, self.width = packed, width

    @classmethod
    def of(cls, numbers: Iterable[int], width: int) -> Bounds:
        if width not in _CODES:
            return cls(b"".join([each.to_bytes(width) for each in numbers]), width)
        made = array(_CODES[width], numbers)
        made.byteswap()
        return cls(made.tobytes(), width)

    def __len__(self) -> int:
        return len(self.packed) // self.width

    def __getitem__(self, at: int) -> int:
        return int.from_bytes(self.packed[at * self.width : (at + 1) * self.width])

    def numbers(self, start: int = 0, stop: int | None = None) -> Sequence[int]:
        piece = self.packed[start * self.width : None if stop is None else stop * self.width]
        if self.width not in _CODES:
            return [high << 64 | low for high, low in struct.iter_unpack("!QQ", piece)]
        made = array(_CODES[self.width], piece)
        made.byteswap()
        return made

    def has(self, number: int) -> bool:
        return bisect_right(self, number) % 2 == 1

    def ranges(self) -> Iterator[tuple[int, int]]:
        """Yields the first member of each range, and the number after its last."""
        numbers = chain(self.numbers(), [1 << 8 * self.width])
        return zip(numbers, numbers, strict=False)

    def count_toggled(self, few: Bounds) -> int:
        """Returns the length that `toggled` would have."""
        places = ((bisect_left(self, each), each) for each in few.numbers())
        common = sum(at < len(self) and self[at] == each for at, each in places)
        return len(self) + len(few) - 2 * common

    def toggled(self, few: Bounds) -> Bounds:
        """Returns the exclusive or. Its cost is in `few`, apart from one copy."""
        pieces, done, width = [], 0, self.width
        for number in few.numbers():
            at = bisect_left(self, number, done)
            pieces.append(self.packed[done * width : at * width])
            is_there = at < len(self) and self[at] == number
            pieces.append(b"" if is_there else number.to_bytes(width))
            done = at + is_there
        return Bounds(b"".join([*pieces, self.packed[done * width :]]), width)


class Members(NamedTuple):
    """The packed bounds of each part."""

    ipv4: bytes = b""
    ipv6: bytes = b""
    ports: bytes = b""

    @classmethod
    def decode(cls, data: bytes) -> Members:
        """Raises SetError. It does not look at the bounds; `check` does."""
        if not data:
            return cls()
        if len(data) < _HEADER.size or data[0] != _FORMAT:
            raise SetError("its contents are not in a format that this Flowsig reads")
        parts, at = [], _HEADER.size
        for count, width in zip(_HEADER.unpack_from(data)[1:], WIDTHS, strict=True):
            parts.append(data[at : (at := at + count * width)])
        if at != len(data):
            raise SetError("its contents have the wrong length")
        return cls(*parts)

    def encode(self) -> bytes:
        counts = map(len, self.parts)
        return b"".join([_HEADER.pack(_FORMAT, *counts), *self]) if any(self) else b""

    @property
    def parts(self) -> tuple[Bounds, ...]:
        return tuple(map(Bounds, self, WIDTHS))

    @property
    def size(self) -> int:
        """The number of ranges. Entries that overlap or adjoin make one."""
        return sum((len(each) + 1) // 2 for each in self.parts)

    def check(self) -> None:
        """Raises SetError unless the bounds rise, as every search takes for granted."""
        for numbers in (each.numbers() for each in self.parts):
            if not all(map(lt, numbers, islice(numbers, 1, None))):
                raise SetError("its contents are not sorted")

    def toggled(self, few: Members) -> Members:
        if not any(few):
            return self
        pairs = zip(self.parts, few.parts, strict=True)
        return Members(*(one.toggled(other).packed for one, other in pairs))

    def edited(self, changes: Members, entries: Members, adds: bool) -> Members:
        """Takes the changes to this set, and returns them with `entries` added or removed."""
        parts = zip(self.parts, changes.parts, entries.parts, strict=True)
        return Members(*(_edited(base, made, more, adds).packed for base, made, more in parts))


def _edited(base: Bounds, changes: Bounds, entries: Bounds, adds: bool) -> Bounds:
    made, end = list(changes.numbers()), 1 << 8 * base.width
    for low, high in entries.ranges():
        first, last = bisect_left(base, low), bisect_right(base, high)
        start, stop = bisect_left(made, low), bisect_right(made, high)
        # The sums tell whether the numbers just outside the range are members.
        wanted = {low} if (first + start) % 2 != adds else set()
        if high < end and (last + stop) % 2 != adds:
            wanted.add(high)
        made[start:stop] = sorted(wanted.symmetric_difference(base.numbers(first, last)))
    return Bounds.of(made, base.width)
