"""Maglev's consistent hashing: back ends take turns at the slots, each in an order of its own."""

import hashlib
from array import array
from collections.abc import Mapping
from functools import lru_cache

SLOTS = 8192
"""The size of the table. It is a power of two, so every odd step visits all slots."""


def slots(weights: Mapping[str, int]) -> list[int]:
    """Returns the position of each slot's back end. The order of the names does not matter."""
    walkers = []
    for position, (name, weight) in sorted(enumerate(weights.items()), key=lambda each: each[1]):
        digest = hashlib.sha256(name.encode()).digest()
        start, step = int.from_bytes(digest[:4]), int.from_bytes(digest[4:8]) | 1
        walkers.append([position, weight, start % SLOTS, step % SLOTS, 0])
    owners, free, heaviest = [-1] * SLOTS, SLOTS, max(weights.values())
    while True:
        for walker in walkers:
            position, weight, at, step, credit = walker
            credit += weight
            if credit >= heaviest:
                while owners[at] >= 0:
                    at = (at + step) % SLOTS
                owners[at], free, credit = position, free - 1, credit - heaviest
                if not free:
                    return owners
            walker[2], walker[4] = at, credit


@lru_cache(64)
def without(weights: tuple[tuple[str, int], ...], avoided: frozenset[str]) -> bytes:
    """Packs the slots, with those of the avoided back ends dealt to the others, who keep theirs."""
    if not avoided:
        return array("H", slots(dict(weights))).tobytes()
    left = [at for at, (name, _) in enumerate(weights) if name not in avoided]
    pairs = zip(
        array("H", without(weights, frozenset())),
        slots(dict(weights[at] for at in left)),
        strict=True,
    )
    return array(
        "H", (left[e] if weights[own][0] in avoided else own for own, e in pairs)
    ).tobytes()
