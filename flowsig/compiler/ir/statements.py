"""The IR's statements. Jumps lead forward, but in bounded loops, so every program ends.

A back end gives each of these a meaning. Only the eBPF one can run KernelCall, which is for the
platform's own plumbing: an element never uses it. An Aside stands only in code that is written to
be checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.types import Table
from flowsig.compiler.ir.values import Area, Condition, Operand, Place, Row

if TYPE_CHECKING:
    from flowsig.pattern import Pattern


class Label:
    __slots__ = ()


class Point(Label):
    """A label across which no variable lives, so that a program can be cut or resumed there."""

    __slots__ = ()


class Statement:
    __slots__ = ()


@dataclass(slots=True, eq=False)
class Assign(Statement):
    """Keeps as many low bits as the target holds."""

    target: Place
    value: Operand


@dataclass(slots=True, eq=False)
class FetchAdd(Statement):
    """Adds in one step that no other CPU can split."""

    target: Place
    amount: Operand
    before: Place


@dataclass(slots=True, eq=False)
class Exchange(Statement):
    """Stores `new` if the target holds `expected`, in one step that no other CPU can split."""

    target: Place
    expected: Place
    new: Operand
    before: Place


@dataclass(slots=True, eq=False)
class Clock(Statement):
    """Nanoseconds of CLOCK_MONOTONIC."""

    target: Place
    coarse: bool = False


@dataclass(slots=True, eq=False)
class Mark(Statement):
    label: Label


@dataclass(slots=True, eq=False)
class Branch(Statement):
    condition: Condition
    label: Label


@dataclass(slots=True, eq=False)
class Repeat(Statement):
    """Adds one to the counter, and goes back while that is below the bound."""

    counter: Place
    bound: int
    label: Label


@dataclass(slots=True, eq=False)
class Iterate(Statement):
    """Runs what stands before its Iterated `count` times. The verifier reads that only once."""

    index: Place
    count: Place
    context: Place
    """Room for the back end."""
    rows: tuple[Row, ...]
    """Those that are in use."""
    stop: Label
    """Is marked right after the Iterated."""


@dataclass(slots=True, eq=False)
class Iterated(Statement):
    opening: Iterate
    again: Label


@dataclass(slots=True, eq=False)
class Read(Statement):
    """Copies `length` bytes of the packet, or what the target holds if that is less.

    Goes to `short`, with the target undefined, if the packet ends before or the length is 0.
    """

    target: Place
    offset: Operand
    length: Operand
    short: Label


@dataclass(slots=True, eq=False)
class Write(Statement):
    """The converse of Read."""

    source: Place
    offset: Operand
    length: Operand
    short: Label
    balanced: bool = False
    """A checksum in the packet is adjusted for the change, so the sum of all its bytes stays."""


@dataclass(slots=True, eq=False)
class Resize(Statement):
    """Inserts zeros after the Ethernet header, or removes bytes there if `change` is negative."""

    change: int
    failed: Label
    scratch: Place


@dataclass(slots=True, eq=False)
class SetLength(Statement):
    """Cuts the frame's end off, or adds zeros. It fails below 14 and above MAX_FRAME_BYTES."""

    length: Place
    failed: Label


MAX_FRAME_BYTES = 16000


@dataclass(slots=True, eq=False)
class AdjustChecksum(Statement):
    """Mends the transport checksum at `offset` for two or four bytes that changed (RFC 1624)."""

    offset: Operand
    old: Place
    new: Place
    in_pseudo_header: bool


@dataclass(slots=True, eq=False)
class Lookup(Statement):
    table: Table
    key: Place
    row: Row
    missing: Label


@dataclass(slots=True, eq=False)
class Advance(Statement):
    """The row now starts so many bytes later. For the platform's plumbing, like KernelCall."""

    row: Row
    offset: int


@dataclass(slots=True, eq=False)
class Update(Statement):
    table: Table
    key: Place
    value: Place
    full: Label
    only_new: bool = False


@dataclass(slots=True, eq=False)
class Delete(Statement):
    table: Table
    key: Place


@dataclass(slots=True, eq=False)
class Handover(Statement):
    """Ends this program and starts one from a table. Does nothing if there is none."""

    table: Table
    index: Operand


@dataclass(slots=True, eq=False)
class Return(Statement):
    verdict: Operand


@dataclass(slots=True, eq=False)
class Pointer:
    place: Place


@dataclass(slots=True, eq=False)
class KernelCall(Statement):
    helper: Helper
    arguments: tuple[Operand | Pointer | Area, ...]
    result: Place | None


class Aside(Statement):
    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class Listing:
    """Things that the user wrote, of which a packet meets one: rules, routes, or one element."""

    owner: str
    """The element that has them, as `name :: Class`. Empty if they are the PM's own."""
    texts: Sequence[str]
    lines: Sequence[int]
    """In the PM's configuration, from 1. It is 0 for what no one wrote, such as a default."""
    patterns: Sequence[Pattern] = ()
    """If the first match wins: the patterns of the first so many texts."""


@dataclass(slots=True, eq=False)
class Explain(Aside):
    """Says which of the listing the packet has met."""

    listing: Listing
    number: Operand


@dataclass(slots=True, eq=False)
class FirstMatch(Aside):
    """Says what the code from here to `done` computes: the index's result for these words."""

    index: object
    """A PM's `RuleIndex`. Only the symbolic back end looks inside it."""
    words: Place
    result: Place
    done: Label


@dataclass(slots=True, eq=False)
class Assume(Aside):
    """A proof leaves out the code from here to `done`. A single packet runs it."""

    done: Label


@dataclass(slots=True, eq=False)
class Draw(Aside):
    """32 random bits."""

    target: Place


@dataclass(slots=True, eq=False)
class Fork(Aside):
    """A copy of the packet goes on from there later."""

    point: Point
    parses: bool
