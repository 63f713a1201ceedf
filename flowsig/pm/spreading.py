"""Spreads flows over replicas or appliances, by a hash that is the same both ways."""

import hashlib
from functools import lru_cache
from itertools import cycle

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Operand, Place, Value

BUCKETS = 256
ODD_MIXER = 0x9E3779B97F4A7C15
"""A product with it has all bits of the other factor mixed into its high bits."""


def add_end(b: Builder, total: Place, address: Place, salt: Operand = 0) -> None:
    """Adds one end of a flow to its hash. A sum does not depend on the order of the ends."""
    with b.block():
        word = b.variable(U64, ((address.high + salt) * ODD_MIXER + address.low) * ODD_MIXER)
        b.set(total, (word >> 32 ^ word) * ODD_MIXER + total)


def bucket_of(total: Place) -> Value:
    """Returns the bucket of a hash."""
    return total >> 56


@lru_cache(256)
def dealt(names: tuple[str, ...]) -> list[str]:
    """Deals the buckets out evenly. Each name keeps most of its own when another comes or goes."""

    def preferred(name: str) -> list[int]:
        seed = name.encode(errors="backslashreplace")
        return sorted(range(BUCKETS), key=lambda at: hashlib.sha256(bytes([at]) + seed).digest())

    if len(names) == 1:
        return [names[0]] * BUCKETS
    wishes = {name: iter(preferred(name)) for name in sorted(names)}
    owners: dict[int, str] = {}
    for name, _ in zip(cycle(wishes), range(BUCKETS)):
        owners[next(each for each in wishes[name] if each not in owners)] = name
    return [owners[each] for each in range(BUCKETS)]
