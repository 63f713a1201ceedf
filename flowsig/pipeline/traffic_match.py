"""The traffic that an interface takes, as boxes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from flowsig.pattern import Box, Span, parse_filter
from flowsig.pipeline.errors import Refusal

NOT_IP = 0

_MAX_SWEEP_STEPS = 200_000


class TrafficMatch(NamedTuple):
    """The traffic that an interface takes, as boxes, with the text that shows it."""

    text: str
    boxes: tuple[Box, ...]

    def volume(self) -> int:
        """Counts the flows that it matches. Of two matches for a packet, the smaller one wins."""
        return _volume(self.boxes)


@lru_cache(256)
def traffic_match_of(patterns: tuple[str, ...], is_return: bool, is_wire: bool) -> TrafficMatch:
    """Makes the match for some filters, or for their replies. No filters stand for all traffic."""
    boxes = [box for each in patterns for box in parse_filter(each)]
    if not patterns:
        boxes = [Box.everything(family) for family in (4, 6, NOT_IP)[: 2 + is_wire]]
    text = " or ".join(patterns) or "all traffic"
    if is_return:
        boxes, text = [box.swapped() for box in boxes], f"the replies to {text}"
    return TrafficMatch(text, tuple(dict.fromkeys(boxes)))


@lru_cache(256)
def blocks_of(span: Span) -> tuple[tuple[int, int], ...]:
    """Cuts a span into the fewest aligned blocks of 2**N: each as N and its first value."""
    (low, high), blocks = span, []
    while low <= high:
        free = (high - low + 1).bit_length() - 1
        if low:
            free = min(free, (low & -low).bit_length() - 1)
        blocks.append((free, low))
        low += 1 << free
    return tuple(blocks)


def _volume(boxes: Sequence[Box]) -> int:
    steps = 0

    def sweep(rows: set[tuple[Span, ...]]) -> int:
        nonlocal steps
        if len(rows) <= 1:
            return sum(math.prod(high - low + 1 for low, high in row) for row in rows)
        edges = sorted({edge for (low, high), *_ in rows for edge in (low, high + 1)})
        steps += len(edges) * len(rows)
        if steps > _MAX_SWEEP_STEPS:
            raise Refusal("the filter has too many alternatives that overlap each other")
        return sum(
            (end - start) * sweep({row[1:] for row in rows if row[0].low <= start <= row[0].high})
            for start, end in pairwise(edges)
        )

    # All of IPv4 counts as much as all of IPv6.
    return sum(
        sweep({box.spans for box in boxes if box.family == family}) << 192 * (family == 4)
        for family in {box.family for box in boxes}
    )
