"""Looks an address or a port up in a named set. The code does not depend on what the set holds.

A set's large part lies in PAGES, which generations share: its sorted bounds, and an index that
narrows the search to a few of them. Its changes lie in a row of HEADS, of which each share has its
own. So a change of a set loads no program, and a packet meets only one version.
"""

import dataclasses
import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import InSet, Label
from flowsig.compiler.ir.types import U16, U32, U64, Array, Layout, Table, TableKind
from flowsig.compiler.ir.values import Operand, Place
from flowsig.fpr.sets import MAX_CHANGE_WORDS
from flowsig.pattern.members import IPV4, IPV6, PORTS, Bounds, Members
from flowsig.pattern.tree import Member
from flowsig.pm.classify.terms import MAX_WORDS, PRESENT
from flowsig.pm.module import Rows

_PAGE_WORDS = 512
_MAX_INDEX_BITS = 18
_ONES = 2**64 - 1
_PLACES = {PORTS: 1, IPV4: 2, IPV6: 3}
"""Where a head has each part. That of a family is half its number, and no IP has an empty one."""
_PART = Layout(floor=U64, shift=U64, index=U32, buckets=U32, first=U32, last=U32)
"""`first` and `last` enclose the changes. Places of bounds count in their own size."""
_PARTS = Array(_PART, 4)
_HEAD = Layout(parts=_PARTS, words=Array(U64, MAX_CHANGE_WORDS))
_SEARCH = Layout(high=U64, low=U64, wide=U64, first=U64, last=U64)
_LISTED = Layout(key=U64, word=U32, is_source=U16, is_port=U16)

HEADS = Table("set_heads", TableKind.HASH, U64, _HEAD, 1 << 16)
PAGES = Table("set_pages", TableKind.ARRAY, U32, Array(U64, _PAGE_WORDS), 1 << 22)


def head_key(name: str, share: int = 0) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest()) + share


def find(b: Builder, flow: Place, member: Member, found: Place) -> None:
    """Writes the look-up, which sets `found` to 1 for a member and else to 0."""
    side = "source" if member.is_source else "destination"
    b.sets.add((member.name, member.is_port))
    if b.explains:
        port, address = getattr(flow.transport.view(h.PORTS), side), getattr(flow, side)
        numbers = (port,) if member.is_port else (address.low, address.high)
        b.emit(InSet(member.name, flow.family, numbers, found))
        return
    b.set(found, 0)
    with b.block() as done:
        with b.block() as missing:
            search = b.variable(_SEARCH)
            _take(b, flow, side, member.is_port, search)
            _look_up(b, head_key(member.name), search, found, missing)
            b.goto(done)
        b.drop_shareless()


class Many:
    """Looks a packet up in many sets by one loop, whose code is as short as that for one."""

    def __init__(self, name: str, words: Mapping[Member, int]) -> None:
        self.words = words
        self.table = Table(name, TableKind.ARRAY, U32, Array(_LISTED, MAX_WORDS), 1)

    def rows(self) -> Rows:
        listed = b"".join(
            _LISTED.pack(key=head_key(e.name), word=word, is_source=e.is_source, is_port=e.is_port)
            for e, word in self.words.items()
        )
        return Rows(bytes(U32.size), listed.ljust(self.table.value.size, b"\0"))

    def find(self, b: Builder, flow: Place, words: Place, is_swapped: bool) -> None:
        """Writes the look-ups. Each one's word gets 1 or 0, and PRESENT."""
        b.sets |= {(each.name, each.is_port) for each in self.words}
        with b.block() as done:
            with b.block() as missing:
                listed, count = b.lookup(self.table, 0, missing), b.variable(U64, 0)
                with b.iterate(len(self.words), MAX_WORDS) as (index, stop):
                    one, search, found = listed[index], b.record(_SEARCH), b.variable(U64)
                    for side, is_port in product(("destination", "source"), (False, True)):
                        is_side = one.is_source == int((side == "source") != is_swapped)
                        with b.when(is_side & (one.is_port == int(is_port))):
                            _take(b, flow, side, is_port, search)
                    _look_up(b, one.key, search, found, stop)
                    b.set(words[b.variable(U64, one.word)], found | PRESENT)
                    b.set(count, index + 1)
                b.goto(done, count == len(self.words))
            b.drop_shareless()


def _take(b: Builder, flow: Place, side: str, is_port: bool, search: Place) -> None:
    """Sets what is searched for. Until the search starts, `first` holds the part's place."""
    if is_port:
        port = getattr(flow.transport.view(h.PORTS), side)
        b.fill(search, high=port, low=_ONES, wide=0, first=_PLACES[PORTS])
        return
    address = getattr(flow, side)
    b.fill(search, high=address.low, low=_ONES, wide=0, first=flow.family >> 1)
    with b.when(flow.family == 6):
        b.fill(search, high=address.high, low=address.low, wide=1)


def _look_up(b: Builder, key: Operand, search: Place, found: Place, missing: Label) -> None:
    with b.block() as done:
        head = b.lookup_for_share(HEADS, key, missing)
        part = head.parts[b.variable(U64, search.first)]
        b.fill(search, first=part.first, last=part.last)
        _search(b, search, lambda *_: head.words)
        b.set(found, search.first & 1)
        b.goto(done, (part.buckets == 0) | (search.high < part.floor))
        with b.block():
            at = b.variable(U64, search.high - part.floor)
            b.set(at, at >> part.shift)
            with b.when(at > part.buckets):
                b.set(at, part.buckets)
            b.set(at, at + part.index)
            b.set(at, _page(b, at, done)[at])
            b.fill(search, first=at & 0xFFFFFFFF, last=at >> 32)
        _search(b, search, partial(_page, b))
        b.set(found, found ^ search.first & 1)


def _page(b: Builder, word: Place, missing: Label) -> Place:
    return b.lookup(PAGES, word >> _PAGE_WORDS.bit_length() - 1, missing)


def _search(b: Builder, search: Place, words_at: Callable[[Place, Label], Place]) -> None:
    """Moves `first` past all bounds before `last` that are at or below the number."""
    with b.when(search.first < search.last), b.iterate(32, 32) as (_, stop):
        middle = b.variable(U64, search.first + search.last >> 1)
        at = b.variable(U64, middle << search.wide)
        words = words_at(at, stop)
        with b.block() as halved:
            with b.block() as above:
                b.goto(above, words[at] > search.high)
                with b.when(words[at] == search.high):
                    b.set(at, at + search.wide)
                    b.goto(above, words[at] > search.low)
                b.set(search.first, middle + 1)
                b.goto(halved)
            b.set(search.last, middle)
        b.goto(stop, search.first >= search.last)


def _append(words: "array[int]", bounds: Bounds) -> int:
    """Adds bounds, and returns the place of the first. That is even, so a place tells a parity."""
    words.extend([0] * (-len(words) % 4))
    if bounds.width <= 8:
        first = len(words)
        words.extend(iter(bounds.numbers()))
        return first
    halves, first = array("Q", bounds.packed), len(words) // 2
    halves.byteswap()
    words.extend(halves)
    return first


def pages(large: Sequence[Members]) -> tuple[Table, Rows]:
    """Lays out the large parts of some sets. Row N starts with what `head` needs of the Nth."""
    words = array("Q", bytes(PAGES.value.size * max(len(large), 1)))
    for number, members in enumerate(large):
        for part, bounds in enumerate(members.parts):
            if len(bounds):
                at = number * _PAGE_WORDS + _PLACES[part] * _PART.size // 8
                words[at : at + _PART.size // 8] = array("Q", _indexed(words, bounds))
    words.extend([0] * (-len(words) % _PAGE_WORDS))
    count = len(words) // _PAGE_WORDS
    rows = Rows(array("I", range(count)).tobytes(), words.tobytes())
    return dataclasses.replace(PAGES, capacity=count), rows


def _indexed(words: "array[int]", bounds: Bounds) -> bytes:
    """Adds bounds and their index, whose buckets divide the span of their high words evenly."""
    first, step = _append(words, bounds), 1 + (bounds.width > 8)
    highs = words[first * step :: step]
    bits = min(max(len(highs).bit_length() - 4, 1), _MAX_INDEX_BITS)
    floor, span = highs[0], highs[-1] - highs[0]
    shift = max(span.bit_length() - bits, 0)
    buckets, index, start = (span >> shift) + 1, len(words), 0
    for limit in range(floor + (1 << shift), floor + (buckets + 2 << shift), 1 << shift):
        # Mostly the bucket's end is near, and a short search is much faster.
        near = start + 32
        is_near = near < len(highs) and highs[near] >= limit
        end = bisect_left(highs, limit, start, near if is_near else len(highs))
        words.append(first + start | first + end << 32)
        start = end
    return _PART.pack(floor=floor, shift=shift, index=index, buckets=buckets)


def most_bytes(entries: int) -> int:
    """Returns the most bytes that a set of so many ranges takes in the kernel."""
    return _HEAD.size + 36 * entries


def head(changes: Members, page: bytes = b"") -> bytes:
    """Makes a set's row of HEADS. `page` is its row of PAGES, if it has a large part."""
    parts, words = bytearray(page[: _PARTS.size].ljust(_PARTS.size, b"\0")), array("Q")
    for part, bounds in enumerate(changes.parts):
        first, at = _append(words, bounds), _PLACES[part] * _PART.size + _PART.offset("first")
        parts[at : at + 8] = array("I", [first, first + len(bounds)]).tobytes()
    return (bytes(parts) + words[:MAX_CHANGE_WORDS].tobytes()).ljust(_HEAD.size, b"\0")
