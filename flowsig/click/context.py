"""The context in which an element writes its code: the packet, its annotations and the outputs.

Click's packet is the tail of the real frame, from `start` on. Where it starts, and where its IP
header is, are known while compiling: an element is written once for each View that reaches it. So
Strip costs nothing, and the frame changes its size only to grow, or when it leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import ClassVar, NamedTuple

from flowsig.click.codegen import CodeGenerator
from flowsig.click.language import ClickError, FlatElement
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Label, Listing, Point, Read, Write
from flowsig.compiler.ir.types import BE16, BE32, U8, U32, U64, Array, Layout, Type
from flowsig.compiler.ir.values import (
    ALWAYS,
    PACKET_LENGTH,
    Condition,
    Operand,
    Place,
    Value,
    words,
)
from flowsig.pm.module import PmError
from flowsig.pm.packet import gso
from flowsig.text import comma_hint

USER_ANNO_BYTES = 48
ANNOTATIONS = Layout(
    user=Array(U64, USER_ANNO_BYTES // 8),
    timestamp=U64,
    due=U64,
    waited=U32,
    is_to_group=U8,
    doublings=U8,
).stored_as(user="annotations")
"""What a packet carries from element to element. `user` is Click's annotation area. `due` is when
the shapers so far let the packet go, and `waited` counts its waits for a neighbour."""
ANNO_FIELDS = {
    "DST_IP": 0,
    "DST_IP6": 0,
    "PAINT": 16,
    "ICMP_PARAMPROB": 17,
    "FIX_IP_SRC": 19,
    "VLAN_TCI": 20,
    "AGGREGATE": 20,
    "MISC_IP": 20,
}
"""The offsets in the user annotations that have names."""
MAC = Array(BE16, 3)
ETHERNET = Layout(destination=MAC, source=MAC, type=BE16)

MAX_VIEWS = 16
MAX_DOUBLINGS = 16
"""How often one packet may double into copies, so that a loop through a Tee comes to an end."""
_MOVED_AT_ONCE = Array(U64, 128)


class View(NamedTuple):
    """The offsets in the frame of Click's packet, and of its IP header if that is marked."""

    start: int
    network: int | None


FRAME = View(0, h.ETHERNET_SIZE)
BARE_IP = View(h.ETHERNET_SIZE, h.ETHERNET_SIZE)


class ElementBase:
    """The part of an element that code generation needs. `element.Element` adds the rest."""

    counted: ClassVar[tuple[str, ...]] = ()
    """The names of its counters. Each is also a handler."""
    ignores = False
    """It discards every packet, so a Tee need not make a copy for it."""
    leads_to_host = False
    """A ToHost lies behind it. The host takes only a packet that comes straight from its NIC."""
    cuts_packets = False
    """It has GSO packets cut into segments. This is known once its code has been written."""
    targets: Sequence[tuple[ElementBase, int]]
    """For each output, the element and the input that it leads to."""

    def __init__(self, node: FlatElement, index: int) -> None:
        self.node, self.name, self.index = node, node.name, index

    def push(self, ctx: ElementContext, port: int) -> None:
        raise NotImplementedError

    @cached_property
    def itself(self) -> Listing:
        return Listing(f"{self.name} :: {self.node.kind}", [""], [self.node.where.line])

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Gives an error this element's name and place."""
        try:
            yield
        except ClickError:
            raise
        except PmError as error:
            label = self.name if "@" in self.name else f"{self.name} :: {self.node.kind}"
            hint = "" if "comma" in str(error) else comma_hint(self.node.config)
            raise ClickError(self.node.where, f"{label}: {error}{hint}") from None


class ElementContext:
    """What one element's code is written with, for the packets that reach it with one View.

    `pm` is the context of the whole PM, and `b` is its builder.
    """

    def __init__(self, program: CodeGenerator, element: ElementBase, view: View) -> None:
        self.program, self.element, self.view = program, element, view
        self.pm = program.pm
        self.b = self.pm.b
        self.annotations = self.pm.annotations.view(ANNOTATIONS)

    @property
    def start(self) -> int:
        return self.view.start

    @property
    def length(self) -> Value:
        return PACKET_LENGTH - self.start

    @property
    def segments(self) -> Operand:
        """The segments of a GSO packet, or 1. Like the three lengths below, it writes code."""
        return gso.count(self.b, self.pm.packet)

    @property
    def total_length(self) -> Value:
        return gso.total(self.b, self.pm.packet, self.length)

    @property
    def longest(self) -> Value:
        return gso.longest(self.b, self.pm.packet, self.length)

    @property
    def shortest(self) -> Value:
        return gso.shortest(self.b, self.pm.packet, self.length)

    def cut(self, condition: Condition = ALWAYS) -> None:
        """Has a GSO packet cut into its segments. Call it before the element changes anything.

        A program cannot cut a packet. The kernel does so on the way to the worker, from which each
        segment comes back to the start of this piece of code.
        """
        if not self.b.explains and not self.element.leads_to_host:
            self.element.cuts_packets = True
            with self.b.when(gso.IS_JOINED & condition):
                self.pm.hold(self.program.current, 0)

    def leave_xdp(self) -> None:
        """Has tc run this piece of code again. Call it before the element changes anything."""
        self.pm.leave_xdp(self.program.current)

    def lengthen(self, end: Operand) -> None:
        """Adds zeros to a frame that ends before `end`. The element must have changed nothing."""
        with self.b.when(end > PACKET_LENGTH):
            self.leave_xdp()
            self.b.set_length(end, self.malformed)

    @property
    def network(self) -> int:
        if self.view.network is None:
            raise PmError("it needs an IP header: put CheckIPHeader or MarkIPHeader before it")
        return self.view.network

    @property
    def malformed(self) -> Point:
        return self.program.dropping("malformed")

    @property
    def destination(self) -> Place:
        return self.annotation("DST_IP", BE32)

    @property
    def destination6(self) -> Place:
        return self.annotation("DST_IP6", h.ADDRESS6)

    def annotation(self, which: str | int, kind: Type = U8) -> Place:
        offset = ANNO_FIELDS[which] if isinstance(which, str) else which
        return self.annotations.user.view(kind, offset)

    def output(self, port: int, otherwise: str = "discarded") -> Point:
        """Returns the point to which that output leads. If there is no such output, it drops."""
        if not 0 <= port < len(self.element.targets):
            return self.program.dropping(otherwise)
        return self.entry(*self.element.targets[port])

    def entry(self, element: ElementBase, port: int) -> Point:
        """The point at which the packet, as it is now, enters that input of that element."""
        if element.ignores:
            return self.program.dropping("discarded")
        return self.step(element.push, port, of=element)

    def send(self, port: int, condition: Condition = ALWAYS) -> None:
        """Sends the packet out by that output. Output -1 drops it."""
        self.b.go(self.output(port), condition)

    def reject(self, condition: Condition, port: int = 1) -> None:
        """Sends the packet by that output if the condition holds, and counts it in `drops`."""
        with self.b.when(condition):
            self.count(drops=self.segments)
            self.send(port)

    def next_number(self, row: int | None = None) -> Place:
        """Returns the first word of the element's state, or of that row, and counts it up."""
        number, index = self.b.variable(), self.element.index if row is None else row
        word = self.b.lookup(self.program.states, index, self.malformed).view(U64)
        self.b.emit(FetchAdd(word, 1, number))
        return number

    def send_copies(self, ports: Iterable[int]) -> None:
        b, targets, doublings = self.b, self.element.targets, self.annotations.doublings
        if wanted := [each for each in ports if not targets[each][0].ignores]:
            with b.when(doublings + len(wanted).bit_length() <= MAX_DOUBLINGS):
                b.set(doublings, doublings + len(wanted).bit_length())
                for each in wanted:
                    self.pm.copy(self.output(each))

    def send_by(self, port: Value, among: list[int] | None = None) -> None:
        """Sends the packet by an output that is chosen at run time. An unknown number drops it."""
        ports = list(range(len(self.element.targets))) if among is None else among
        if len(ports) > 4:
            half = len(ports) // 2
            with self.b.when(port < ports[half]):
                self.send_by(port, ports[:half])
            self.send_by(port, ports[half:])
            return
        for each in ports:
            self.send(each, port == each)
        self.send(-1)

    def step(self, write: Callable[..., None], *args: int, of: ElementBase | None = None) -> Point:
        """The point at which more code of this element, or `of` another, starts.

        `write(ctx, *args)` writes that code later, once for each View that reaches it.
        """
        program, element, view = self.program, of or self.element, self.view

        def written() -> None:
            with element.blamed(), self.b.block():
                program.views[write, args] += 1
                if program.views[write, args] > MAX_VIEWS:
                    raise PmError(
                        f"packets reach it with headers in more than {MAX_VIEWS} places; "
                        "does a loop add or strip a header each time round?"
                    )
                if write == element.push and self.b.explains:
                    self.b.explain(lambda: element.itself)
                write(ElementContext(program, element, view), *args)

        return program.piece_for((write, args, view), written)

    def state(self, kind: Type) -> Place:
        """Looks up the element's own row, which all CPUs share."""
        return self.b.lookup(self.program.states, self.element.index, self.malformed).view(kind)

    def count(self, **amounts: Operand) -> None:
        with self.b.block() as done:
            row = self.b.lookup(self.program.counts, self.element.index, done)
            for name, amount in amounts.items():
                place = row[self.element.counted.index(name)]
                self.b.set(place, place + amount)

    def read(self, kind: Type, offset: Operand, short: Label | None = None) -> Place:
        return self.b.read(kind, offset, short or self.malformed)

    def write(self, source: Place, offset: Operand, balanced: bool = False) -> None:
        self.b.write(source, offset, self.malformed, balanced)

    def mark_network(self, offset: int) -> None:
        self.view = self.view._replace(network=self.start + offset)

    def strip(self, count: int) -> None:
        self.view = self.view._replace(start=self.start + count)
        if self.start > h.ETHERNET_SIZE:
            self.lengthen(self.start)

    def unstrip(self, count: int) -> None:
        if count > self.start:
            self.shift(count - self.start)
        self.view = self.view._replace(start=self.start - count)

    def push(self, count: int) -> None:
        """Makes space for a header before the packet, and for an Ethernet header before that."""
        missing = count + h.ETHERNET_SIZE - self.start
        if missing > 0:
            self.shift(missing, keeps_head=self.start >= h.ETHERNET_SIZE)
        self.unstrip(count)

    def shift(self, count: int, keeps_head: bool = False) -> None:
        """Moves the packet within the frame. With `keeps_head` the frame's first 14 bytes stay."""
        b, (start, network) = self.b, self.view
        with b.block():
            head = None if keeps_head or not count else self.read(ETHERNET, max(-count, 0))
            b.resize(count, self.malformed)
            if head is not None:
                self.write(head, max(count, 0))
        is_kept = network is not None and network + count >= 0
        self.view = View(start + count, (network or 0) + count if is_kept else None)

    def make_frame(self) -> None:
        """Strips the frame down to Click's packet."""
        self.shift(-self.start)

    def make_bare_ip(self) -> None:
        """Moves the packet so that it starts right after the frame's Ethernet header."""
        self.shift(h.ETHERNET_SIZE - self.start, keeps_head=self.start >= h.ETHERNET_SIZE)

    def set_length(self, length: Operand) -> None:
        stays_frame = isinstance(length, int) and self.start + length >= h.ETHERNET_SIZE
        if self.start < h.ETHERNET_SIZE and not stays_frame:
            self.make_bare_ip()
        self.b.set_length(length + self.start, self.malformed)

    def replace(self, length: int) -> None:
        """Makes it a new frame without annotations, whose bytes are all yet to be written."""
        with self.b.when(length > PACKET_LENGTH):
            self.leave_xdp()
        self.b.set_length(length, self.malformed)
        self.b.clear(self.annotations.user)
        self.b.set(self.annotations.is_to_group, 0)
        self.view = FRAME

    def move_down(self, target: Operand, source: Operand, count: Operand) -> None:
        b, piece = self.b, self.pm.scratch.view(_MOVED_AT_ONCE)
        size = piece.type_.size
        with b.block():
            total = b.variable(U64, count)
            with b.iterate((total + (size - 1)) // size, 2**16 // size) as (index, stop):
                b.emit(Read(piece, index * size + source, total - index * size, stop))
                b.emit(Write(piece, index * size + target, total - index * size, stop))

    def ip(self, short: Label | None = None) -> Place:
        return self.read(h.IP4, self.network, short)

    def transport_at(self, ip: Place) -> Value:
        return header_length(ip) + self.network

    @contextmanager
    def changing(self, ip: Place) -> Iterator[None]:
        """Writes the header back, with its checksum mended for what the body has changed."""
        b = self.b
        with b.block():
            before = b.sum_of(ip)
            yield
            mend(b, ip.checksum, before, b.sum_of(ip))
            self.write(ip, self.network, balanced=True)


def header_length(ip: Place) -> Value:
    return (ip.version_and_words & 15) * 4


def folded(b: Builder, total: Operand) -> Place:
    """Adds the carries of a sum of 16-bit words back in."""
    result = b.variable(U64, total)
    for _ in range(2):
        b.set(result, (result & 0xFFFF) + (result >> 16))
    return result


def mend(b: Builder, checksum: Place, old: Value, new: Operand) -> None:
    """RFC 1624, for a sum that went from `old` to `new`."""
    with b.block():
        b.set(checksum, folded(b, (checksum ^ 0xFFFF) + (old ^ 0xFFFF) + new) ^ 0xFFFF)


def store(b: Builder, target: Place, data: bytes) -> None:
    for word, offset in words(len(data), target):
        b.set(target.view(word, offset), int.from_bytes(data[offset:][: word.size], "little"))


def constant(b: Builder, kind: Type, data: bytes) -> Place:
    """A variable that starts with these bytes, and is zero after them."""
    place = b.variable(kind)
    store(b, place, data.ljust(kind.size, b"\0"))
    return place


def equal(place: Place, data: bytes, mask: bytes = b"") -> Condition:
    found = ALWAYS
    for word, offset in words(len(data), place):
        value, bits = (
            int.from_bytes(each[offset:][: word.size], "little")
            for each in (data, mask or b"\xff" * len(data))
        )
        if bits:
            seen = place.view(word, offset)
            found &= (seen if bits == 256**word.size - 1 else seen & bits) == value & bits
    return found
