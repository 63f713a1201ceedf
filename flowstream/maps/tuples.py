"""Cuts filters into tuple-space entries, each of which one exact look-up under a mask finds."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from flowsig.pattern import Box
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.traffic_match import TrafficMatch, blocks_of
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import layout

MAX_TUPLE_ENTRIES = 4096

_WIDTHS = (128, 128, 8, 16, 16)
_PROTOCOL, _SOURCE_PORT = 2, 3
_HALF = 2**64 - 1
_RANK_DIGITS = 53


class TupleEntry(NamedTuple):
    """The packets of one family whose five fields, but for their `free` low bits, are `values`."""

    family: int
    free: tuple[int, ...]
    values: tuple[int, ...]

    def bits(self) -> tuple[int, int]:
        """Returns the mask and the value, with all five fields concatenated."""
        bitmask, joined = 0xF, self.family
        for width, free, value in zip(_WIDTHS, self.free, self.values, strict=True):
            bitmask = bitmask << width | (1 << width) - (1 << free)
            joined = joined << width | value
        return bitmask, joined

    def mask(self, unknown: Unknown = Unknown.NOTHING) -> bytes:
        return _blurred(self.free, unknown)[1]

    def key(self, unknown: Unknown) -> bytes:
        """Returns its key in ENTRIES, with 0 for the NIC."""
        (free, mask), values = _blurred(self.free, unknown), self.values
        return layout.ENTRY_KEY.pack(
            mask=mask,
            source=_address(values[0], free[0]),
            destination=_address(values[1], free[1]),
            family=self.family,
            protocol=values[2] >> free[2],
            source_port=values[3] >> free[3],
            destination_port=values[4] >> free[4],
        )


@dataclass(frozen=True, slots=True)
class Match:
    """What one interface takes, in the forms that the classifier needs."""

    text: str
    boxes: tuple[Box, ...]
    volume: int
    """The number of flows that it matches. A filter that lies inside another has fewer."""
    bits: tuple[tuple[int, int], ...]
    masks: tuple[tuple[bool, bytes], ...]
    """Its masks, each after a flag that says whether it is for IPv6."""
    keys: tuple[bytes, ...]

    @property
    def rank(self) -> int:
        """The volume as a floating-point number, which sorts as the volume does."""
        length = self.volume.bit_length()
        return length << _RANK_DIGITS | (self.volume << _RANK_DIGITS >> length)


@lru_cache(256)
def match_of(traffic: TrafficMatch) -> Match:
    """Cuts the traffic into entries. Raises Refusal if there would be too many."""
    boxes = traffic.boxes
    entries: dict[TupleEntry, None] = {}
    for box in boxes:
        entries.update(dict.fromkeys(_entries(box)))
        if len(entries) > MAX_TUPLE_ENTRIES:
            raise Refusal(
                f"the filter needs more than {MAX_TUPLE_ENTRIES} table entries: use fewer ranges"
            )
    levels = (Unknown.NOTHING, Unknown.PORTS, Unknown.PROTOCOL)
    return Match(
        text=traffic.text,
        boxes=boxes,
        volume=traffic.volume(),
        bits=tuple(entry.bits() for entry in entries),
        masks=tuple({(entry.family == 6, entry.mask()) for entry in entries}),
        keys=tuple(dict.fromkeys(entry.key(level) for entry in entries for level in levels)),
    )


@lru_cache(1024)
def _blurred(free: tuple[int, ...], unknown: Unknown) -> tuple[tuple[int, ...], bytes]:
    """Returns the free bits and the mask for a packet of whose flow some fields are unknown."""
    known = {Unknown.PORTS: _SOURCE_PORT, Unknown.PROTOCOL: _PROTOCOL}.get(unknown, len(_WIDTHS))
    free = free[:known] + _WIDTHS[known:]
    halves = (each for address in free[:2] for each in (address - 64, address))
    return free, bytes((*(min(max(each, 0), 64) for each in halves), *free[2:], unknown + 1))


def _address(value: int, free: int) -> bytes:
    return struct.pack("QQ", value >> max(free, 64), (value & _HALF) >> free)


def _entries(box: Box) -> Iterator[TupleEntry]:
    for blocks in product(*map(blocks_of, box.spans)):
        free, values = zip(*blocks, strict=True)
        yield TupleEntry(box.family, free, values)
