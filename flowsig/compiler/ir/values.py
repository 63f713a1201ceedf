"""Expressions and conditions. They have no effects; arithmetic is unsigned, modulo 2**64."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from flowsig.compiler.ir.types import U32, Array, Int, Layout, Type


class Value:
    """A number that is known only when a packet runs.

    Python's operators build expressions of it.
    """

    __slots__ = ()

    def __add__(self, other: Operand) -> Value:
        return Arithmetic("+", self, other)

    def __sub__(self, other: Operand) -> Value:
        return Arithmetic("-", self, other)

    def __mul__(self, other: Operand) -> Value:
        return Arithmetic("*", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        """Division by zero gives zero."""
        return Arithmetic("/", self, other)

    def __mod__(self, other: Operand) -> Value:
        """The remainder by zero is the number itself."""
        return Arithmetic("%", self, other)

    def __and__(self, other: Operand) -> Value:
        return Arithmetic("&", self, other)

    def __or__(self, other: Operand) -> Value:
        return Arithmetic("|", self, other)

    def __xor__(self, other: Operand) -> Value:
        return Arithmetic("^", self, other)

    def __lshift__(self, bits: Operand) -> Value:
        """A shift counts modulo 64."""
        return Arithmetic("<<", self, bits)

    def __rshift__(self, bits: Operand) -> Value:
        return Arithmetic(">>", self, bits)

    def __eq__(self, other: Operand) -> Condition:  # type: ignore[override]
        return Comparison("==", self, other)

    def __ne__(self, other: Operand) -> Condition:  # type: ignore[override]
        return Comparison("!=", self, other)

    def __lt__(self, other: Operand) -> Condition:
        return Comparison("<", self, other)

    def __le__(self, other: Operand) -> Condition:
        return Comparison("<=", self, other)

    def __gt__(self, other: Operand) -> Condition:
        return Comparison(">", self, other)

    def __ge__(self, other: Operand) -> Condition:
        return Comparison(">=", self, other)

    def among(self, *numbers: int) -> Condition:
        return any_of(self == number for number in numbers)


Operand = Value | int


@dataclass(slots=True, eq=False)
class Arithmetic(Value):
    """The result of one operator on two values."""

    operator: str
    left: Value
    right: Operand


@dataclass(slots=True, eq=False)
class Row:
    """A pointer to the row that a look-up found. Writing through it changes the table."""

    number: int
    """Rows that are in use at the same time have different numbers."""
    stack_offset: int


class Area:
    """Memory that every program has."""


STACK = Area()
"""Where the variables are."""
CONTEXT = Area()


class Place(Value):
    """Typed memory. Fields are attributes and items are subscripts; an integer is also a value.

    Its own attributes end in `_`, which leaves every plain name to the fields.
    """

    __slots__ = ("index_", "offset_", "root_", "type_")

    def __init__(
        self, root: Area | Row, offset: int, kind: Type, index: tuple[Value, Array] | None = None
    ) -> None:
        self.root_ = root
        self.offset_ = offset
        self.type_ = kind
        self.index_ = index

    def __getattr__(self, name: str) -> Place:
        if not isinstance(self.type_, Layout) or name not in self.type_.fields:
            raise AttributeError(f"there is no field {name}")
        offset, kind = self.type_.fields[name]
        return Place(self.root_, self.offset_ + offset, kind, self.index_)

    def __getitem__(self, index: Operand) -> Place:
        """A computed index is taken modulo the array's length, which must be a power of two."""
        array = self.type_
        if not isinstance(array, Array):
            raise TypeError("only an array has items")
        if isinstance(index, int):
            return self.view(array.item, index * array.item.size)
        if self.index_ or array.count & (array.count - 1) or not isinstance(self.root_, Row):
            raise TypeError("a computed index needs one array of 2**N items, in a table's row")
        return Place(self.root_, self.offset_, array.item, (index, array))

    def view(self, kind: Type, offset: int = 0) -> Place:
        """Some of the same bytes, as another type."""
        if not 0 <= offset <= self.type_.size - kind.size:
            raise TypeError("the view reaches outside its place")
        return Place(self.root_, self.offset_ + offset, kind, self.index_)

    def integer(self) -> Int:
        if not isinstance(self.type_, Int):
            raise TypeError("only an integer is a value")
        return self.type_


def words(size: int, *places: Place) -> Iterator[tuple[Int, int]]:
    """Covers `size` bytes with the largest integers that are aligned in all the places."""
    offset = 0
    while offset < size:
        width = 8
        while width > size - offset or any((each.offset_ + offset) % width for each in places):
            width //= 2
        yield Int(width), offset
        offset += width


# The offsets are those of struct __sk_buff. The interpreter has only the length; the rest is 0.
PACKET_LENGTH = Place(CONTEXT, 0, U32)
LINK_CLASS = Place(CONTEXT, 4, U32)
"""The packet's `pkt_type`: PACKET_HOST (0) if the frame was sent to the NIC's own address."""
MARK = Place(CONTEXT, 8, U32)
KNOWN_ETHERTYPE = Place(CONTEXT, 16, U32)
"""The ethertype that the kernel takes the frame for, in the byte order of the wire."""
HAS_OUTER_TAG = Place(CONTEXT, 20, U32)
"""Whether the frame has a VLAN tag that the kernel holds apart from its bytes."""
OUTER_TAG = Place(CONTEXT, 24, U32)
OUTER_TAG_TYPE = Place(CONTEXT, 28, U32)
"""That tag's ethertype, in the byte order of the wire."""
PRIORITY = Place(CONTEXT, 32, U32)
ARRIVAL_IFINDEX = Place(CONTEXT, 40, U32)
SEGMENT_SIZE = Place(CONTEXT, 176, U32)
"""Not 0 if the packet stands for several (GSO): the payload that each of them will have."""


class Condition:
    """A test that is decided for each packet. Join conditions with `&`, `|` and `~`."""

    __slots__ = ()

    def __and__(self, other: Condition) -> Condition:
        return Junction(True, (self, other))

    def __or__(self, other: Condition) -> Condition:
        return Junction(False, (self, other))

    def __invert__(self) -> Condition:
        return Negation(self)

    def __bool__(self) -> bool:
        raise TypeError("a condition is decided for each packet: use &, | and ~")


@dataclass(slots=True, eq=False)
class Comparison(Condition):
    """Compares two values as unsigned numbers."""

    operator: str
    left: Value
    right: Operand


@dataclass(slots=True, eq=False)
class Junction(Condition):
    """Holds if all of its parts do, or without `needs_all` if any does."""

    needs_all: bool
    parts: tuple[Condition, ...]


@dataclass(slots=True, eq=False)
class Negation(Condition):
    """Holds if its part does not."""

    part: Condition


def all_of(parts: Iterable[Condition]) -> Condition:
    """Returns a condition that holds if every part does."""
    return Junction(True, tuple(parts))


def any_of(parts: Iterable[Condition]) -> Condition:
    """Returns a condition that holds if at least one part does."""
    return Junction(False, tuple(parts))


ALWAYS = all_of(())
NEVER = any_of(())
