"""The IR's statements. Jumps lead forward, but in bounded loops, so every program ends.

A back end gives each of these a meaning. Only the eBPF one can run KernelCall, which is for the
platform's own plumbing: an element never uses it. An Aside stands only in code that is written to
be checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.types import Table
from flowsig.compiler.ir.values import Area, Condition, Operand, Place, Row

if TYPE_CHECKING:
    from flowsig.pattern import Pattern


class Label:
    """A place in the code that jumps can name."""

    __slots__ = ()


class Point(Label):
    """A label across which no variable lives, so that a program can be cut or resumed there."""

    __slots__ = ()


class Seldom(Label):
    """A label from which, up to its Usual, few packets come. Only the code's order follows it."""

    __slots__ = ()


class Usual(Label):
    """The label that ends what the last open Seldom began."""

    __slots__ = ()


class Statement(Struct, eq=False):
    """The base of all statements. Each is equal only to itself."""


class Assign(Statement):
    """Stores a value. The target keeps as many of its low bits as it holds."""

    target: Place
    value: Operand


class FetchAdd(Statement):
    """Adds in one step that no other CPU can split."""

    target: Place
    amount: Operand
    before: Place


class Exchange(Statement):
    """Stores `new` if the target holds `expected`, in one step that no other CPU can split."""

    target: Place
    expected: Place
    new: Operand
    before: Place


class Clock(Statement):
    """Reads CLOCK_MONOTONIC, in nanoseconds."""

    target: Place
    coarse: bool = False


class Mark(Statement):
    """Puts a label at this place in the code."""

    label: Label


class Branch(Statement):
    """Jumps to the label if the condition holds."""

    condition: Condition
    label: Label


class Repeat(Statement):
    """Adds one to the counter, and goes back while that is below the bound."""

    counter: Place
    bound: int
    label: Label


class Iterate(Statement):
    """Runs what stands before its Iterated `count` times. The verifier reads that only once."""

    index: Place
    count: Place
    context: Place
    """Stack memory that the back end needs for the loop's callback."""
    rows: tuple[Row, ...]
    """The looked-up rows that are in use, which the loop's body must still reach."""
    stop: Label
    """The label right after the loop, to which the body jumps to leave it."""


class Iterated(Statement):
    """Ends the body of the loop that `opening` began."""

    opening: Iterate
    again: Label


class Read(Statement):
    """Copies `length` bytes of the packet, or what the target holds if that is less.

    Goes to `short`, with the target undefined, if the packet ends before or the length is 0.
    """

    target: Place
    offset: Operand
    length: Operand
    short: Label


class Write(Statement):
    """Copies bytes into the packet, as Read copies them out."""

    source: Place
    offset: Operand
    length: Operand
    short: Label
    balanced: bool = False
    """A checksum in the packet is adjusted for the change, so the sum of all its bytes stays."""


class Resize(Statement):
    """Inserts zeros after the Ethernet header, or removes bytes there if `change` is negative."""

    change: int
    failed: Label
    scratch: Place


class SetLength(Statement):
    """Cuts the frame's end off, or adds zeros. It fails below 14 and above MAX_FRAME_BYTES."""

    length: Place
    failed: Label


MAX_FRAME_BYTES = 16000


class AdjustChecksum(Statement):
    """Mends the transport checksum at `offset` for two or four bytes that changed (RFC 1624)."""

    offset: Operand
    old: Place
    new: Place
    in_pseudo_header: bool
    is_finished: Condition | None = None
    """If this holds, no NIC has yet to complete the checksum, so tc need not ask the kernel."""


class Lookup(Statement):
    """Makes `row` point at the key's row, or jumps to `missing`."""

    table: Table
    key: Place
    row: Row
    missing: Label
    is_first: bool = False
    """The key is known to be 0."""


class Advance(Statement):
    """Moves a row's pointer on by some bytes. Like KernelCall, it is not for PMs."""

    row: Row
    offset: int


class Update(Statement):
    """Writes a row, or jumps to `full`. With `only_new`, an existing key also jumps there."""

    table: Table
    key: Place
    value: Place
    full: Label
    only_new: bool = False


class Delete(Statement):
    """Removes the key's row, if there is one."""

    table: Table
    key: Place


class Handover(Statement):
    """Ends this program and starts one from a table. Does nothing if there is none."""

    table: Table
    index: Operand


class Return(Statement):
    """Ends the program with a verdict."""

    verdict: Operand


class Pointer(Struct, eq=False):
    """An argument of a KernelCall that is passed by its address."""

    place: Place


class KernelCall(Statement):
    helper: Helper
    arguments: tuple[Operand | Pointer | Area, ...]
    result: Place | None


class Aside(Statement):
    """The base of the statements that only the checker reads."""


class Listing(Struct, frozen=True, eq=False):
    """A list of things that the user wrote, such as rules or routes, of which a packet
    meets one."""

    owner: str
    """The element that has them, as `name :: Class`. Empty if they are the PM's own."""
    texts: Sequence[str]
    lines: Sequence[int]
    """The line of each in the PM's configuration, from 1. A default, which nobody wrote, has 0."""
    patterns: Sequence[Pattern] = ()
    """The patterns of the first so many entries, if the list is one where the first match wins."""
    is_inbound: bool = False
    """Its packets come from an egress."""


class Explain(Aside):
    """Tells the checker which entry of a listing the packet has met."""

    listing: Listing
    number: Operand


class FirstMatch(Aside):
    """Tells the checker that the code from here to `done` looks these words up in a rule index.

    The checker then reasons about the rules themselves, and not about their hash tables.
    """

    index: object
    """A PM's `RuleIndex`. Only the symbolic back end looks inside it."""
    words: Place
    result: Place
    done: Label


class InSet(Aside):
    """Stores 1 if a port or an address is in a named set, and else 0."""

    name: str
    family: Operand
    numbers: tuple[Place, ...]
    """The port, or the low and the high half of the address."""
    result: Place


class Assume(Aside):
    """Marks the code from here to `done` as left out of proofs. A traced packet still runs it."""

    done: Label


class Draw(Aside):
    """Stores 32 random bits."""

    target: Place


class Fork(Aside):
    """Tells the checker that a copy of the packet goes on from this point later."""

    point: Point
    parses: bool
