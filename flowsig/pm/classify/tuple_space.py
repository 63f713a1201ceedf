"""A long list of patterns as tables. The program holds no rule, so other rules are only other rows.

This is tuple-space search with merged tuples. Terms with like masks form a group, whose mask has
only bits that they all have. A packet costs one hash for each group, and a comparison with the few
terms in that bucket.
"""

import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import chain
from operator import or_

from flowsig.compiler.ir.types import U16, U32, U64, Array, Layout, Table, TableKind
from flowsig.pattern import Field, Pattern
from flowsig.pm.classify import terms as t
from flowsig.pm.module import PmError, Rows

MAX_TERMS = 2**16 - 1
MAX_GROUPS = 64
MULTIPLIERS = (
    0x9E3779B97F4A7C15,
    0xBF58476D1CE4E5B9,
    0x94D049BB133111EB,
    0xD6E8FEB86659FD93,
    0xC2B2AE3D27D4EB4F,
    0xFF51AFD7ED558CCD,
)

_FULL_BUCKET = 4
_SAMPLE = 32
_BUCKETS_A_TERM = 16
"""Most buckets are empty, so that the CPU seldom guesses wrong."""
_TEST = Layout(mask=U64, low=U64, span=U64, word=U32, yes=U32, no=U32)
_PORTS = Layout(low=U16, high=U16)
_MAX_REMEMBERED = 64

Entry = tuple[t.Term, int, int]
"""A term, with its result and its first test."""

_terms = lru_cache(MAX_TERMS + 1)(t.terms)
"""A long list that changes keeps most of its rules."""


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class RuleIndex:
    """The tables and the look-up code for a long list of rules.

    `results` must grow with the rules' numbers. The last is for a packet that matches none.
    """

    def __init__(self, name: str, patterns: Sequence[Pattern], results: Sequence[int]) -> None:
        self.unmatched = results[-1]
        self.graph = t.Graph()
        terms: list[Entry] = [
            (term, result, self.graph.start(term.rest) if term.rest else t.MATCHED)
            for found, result in zip(map(_terms, patterns), results, strict=False)
            for term in found
        ]
        if len(terms) > MAX_TERMS:
            raise PmError(f"the rules have more than {MAX_TERMS} alternatives in all")
        self._widest = reduce(or_, {term.mask for term, _, _ in terms}, 0)
        is_wide = self.graph.is_wide or self._widest >> 64 * t.NARROW_KEY
        self.width = t.WIDE_KEY if is_wide else t.NARROW_KEY
        self.capacity = _power_of_two(max(len(terms) + 1, 64))
        self.most_tests = _power_of_two(max(len(self.graph.tests) + 2, 64))
        self._buckets = self.capacity * _BUCKETS_A_TERM
        self.shift = 65 - self._buckets.bit_length()
        key = Array(U64, self.width)
        self._group = Layout(mask=key, best=U64)
        self._term = Layout(
            mask=key, value=key, result=U64, source=_PORTS, destination=_PORTS, next=U32, test=U32
        )
        groups, buckets = Array(self._group, MAX_GROUPS), Array(U16, self._buckets)
        values: dict[str, Layout | Array] = {
            "index": Layout(unmatched=U64, count=U64, groups=groups, buckets=buckets),
            "terms": Array(self._term, self.capacity),
        }
        if self.graph.tests:
            values["tests"] = Array(_TEST, self.most_tests)
        self.tables = tuple(
            Table(f"{name}_{part}", TableKind.ARRAY, U32, value, 1)
            for part, value in values.items()
        )
        sizes = tuple((each.name, each.value.size) for each in self.tables)
        self.code_key = sizes, tuple(self.graph.fields)
        self.entries = terms
        self._agreeing: dict[tuple[int, int], list[Entry]] = {}

    @cached_property
    def outcomes(self) -> list[int]:
        """The low halves that its results have."""
        return sorted(
            {each[1] & 0xFFFFFFFF for each in self.entries} | {self.unmatched & 0xFFFFFFFF}
        )

    def agreeing(self, mask: int, key: int) -> list[Entry]:
        """Returns the entries that a key with these bits under the mask can match, in order."""
        if (mask, key) not in self._agreeing:
            if len(self._agreeing) >= _MAX_REMEMBERED:
                self._agreeing.clear()
            # The word with the protocol comes last, since keys often differ only in that.
            wider = mask & ~(t.WORD << 64)
            entries = self.agreeing(wider, key & wider) if wider != mask else self.entries
            if tested := mask & self._widest:
                entries = [e for e in entries if not (e[0].value ^ key) & e[0].mask & tested]
            self._agreeing[mask, key] = entries
        return self._agreeing[mask, key]

    def rows(self) -> dict[Table, Rows]:
        size = 8 * self.width
        pack = struct.Struct(f"<{size}s{size}sQ4H4xI").pack
        packed = [bytes(self._term.size)]
        values: dict[int, list[int]] = defaultdict(list)
        best: dict[int, int] = {}
        for (mask, value, ports, _), result, test in self.entries:
            key = mask.to_bytes(size, "little"), value.to_bytes(size, "little")
            packed.append(pack(*key, result, *ports, test))
            values[mask].append(value)
            best.setdefault(mask, result)
        groups = _grouped(values)
        next_home = {
            mask: self._homes(shared, values[mask]).pop
            for shared, masks in groups.items()
            for mask in masks
        }
        # Backwards, so that a bucket lists its terms in the order of the rules.
        buckets, links = array("H", bytes(2 * self._buckets)), [0] * (len(self.entries) + 1)
        for number in range(len(self.entries), 0, -1):
            home = next_home[self.entries[number - 1][0].mask]()
            links[number], buckets[home] = buckets[home], number
        entries = array("I", b"".join(packed))
        entries[self._term.offset("next") // 4 :: self._term.size // 4] = array("I", links)
        ranked = sorted((min(best[m] for m in masks), each) for each, masks in groups.items())
        listed = b"".join(
            self._group.pack(mask=mask.to_bytes(8 * self.width, "little"), best=first)
            for first, mask in ranked
        )
        index = struct.pack("<QQ", self.unmatched, len(groups))
        index += listed.ljust(MAX_GROUPS * self._group.size, b"\0") + buckets.tobytes()
        tests = b"".join(_TEST.pack(**each._asdict()) for each in self.graph.tests)
        contents = (index, entries.tobytes(), bytes(2 * _TEST.size) + tests)
        return {
            table: Rows(bytes(U32.size), content.ljust(table.value.size, b"\0"))
            for table, content in zip(self.tables, contents, strict=False)
        }

    def _homes(self, mask: int, values: list[int]) -> list[int]:
        sums: list[int] = []
        for word, factor in enumerate(MULTIPLIERS):
            at = 64 * word
            if bits := mask >> at & t.WORD:
                more = [(each >> at & bits) * factor for each in values]
                sums = list(map(int.__add__, sums, more)) if sums else more
        shift, last = self.shift, self._buckets - 1
        return [each >> shift & last for each in sums] or [0] * len(values)


def _grouped(values: dict[int, list[int]]) -> dict[int, list[int]]:
    """Merges masks into groups. Takes each mask's values, and returns each group's masks."""
    groups: dict[int, list[int]] = {}
    loads: dict[int, Counter[int]] = {}
    for mask in sorted(values, key=lambda mask: -len(values[mask])):
        options = [each for each in groups if not each & ~mask]
        options.sort(key=int.bit_count, reverse=True)
        # The last place is kept for the empty mask, which serves any term.
        more = _looser(mask) if len(groups) < MAX_GROUPS - 1 else [*options[:1], 0][:1]
        for shared in chain(options, more):
            if keys := _fitting(values[mask], shared, loads.get(shared, Counter())):
                break
        else:
            keys = Counter([value & shared for value in values[mask]])
        groups.setdefault(shared, []).append(mask)
        if (load := loads.setdefault(shared, keys)) is not keys:
            # Counter's own update is a loop in Python, and few keys are in both.
            for key in keys.keys() & load.keys():
                keys[key] += load[key]
            dict.update(load, keys)
    return groups


def _fitting(values: list[int], shared: int, load: Counter[int]) -> Counter[int] | None:
    """Counts the keys that the values would have in a group, or returns None if a
    bucket overflows."""
    # The first few mostly show a mask that tells too little apart.
    for some in (values[:_SAMPLE], values)[: 1 + (len(values) > _SAMPLE)]:
        keys = Counter([value & shared for value in some])
        if max(keys.values()) > _FULL_BUCKET:
            return None
    is_crowded = any(keys[key] + load[key] > _FULL_BUCKET for key in keys.keys() & load.keys())
    return None if is_crowded else keys


def _looser(mask: int) -> Iterator[int]:
    """Yields masks for a new group, from the one that most terms could share to the mask itself."""

    def whole_bytes(*fields: Field) -> int:
        bytes_ = (0xFF << t.KEY_SHIFTS[f] + at for f in fields for at in range(0, f.bits, 8))
        return sum(each for each in bytes_ if each & mask == each)

    source, destination = whole_bytes(Field.SRC4, Field.SRC6), whole_bytes(Field.DST4, Field.DST6)
    port = whole_bytes(Field.DST_PORT)
    singles = sorted((source, destination, port), key=int.bit_count, reverse=True)
    found = [*singles, source | destination, source | destination | port]
    yield from (*dict.fromkeys(each for each in found if each), mask)
