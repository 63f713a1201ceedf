"""Sets of packets, as binary decision diagrams over their bits."""

import os
from collections.abc import Iterable, Sequence
from random import Random
from typing import TypeAlias

from oxidd.bcdd import BCDDFunction, BCDDManager

Truth: TypeAlias = BCDDFunction

_CACHE_ENTRIES = 1 << 18


class Undecided(Exception):
    """The analysis cannot go on. The text says why."""


class Bdd:
    """Makes and combines the diagrams of one analysis. Each of them is a Truth."""

    def __init__(self, max_nodes: int) -> None:
        # Else it reserves a gigabyte, and aborts the process where that is refused.
        os.environ.setdefault("OXIDD_STACK_SIZE", str(32 << 20))
        self._manager = BCDDManager(max_nodes, _CACHE_ENTRIES, 1)
        self.true, self.false = self._manager.true(), self._manager.false()
        self._crowded, self._max_nodes = max_nodes // 2, max_nodes
        self._octets: dict[tuple[Truth, int, int], Truth] = {}

    def make_room(self) -> None:
        """Frees the nodes that are of no more use, before work that makes many at once."""
        if self._manager.approx_num_inner_nodes() > self._crowded:
            self._manager.gc()
            self._crowded = (self._manager.num_inner_nodes() + self._max_nodes) // 2

    def fresh(self, count: int) -> list[Truth]:
        """Makes variables from the lowest bit up. That is tested last, so prefixes stay small."""
        return [self._manager.var(each) for each in reversed(self._manager.add_vars(count))]

    def all_but(self, bits: Iterable[Truth]) -> Truth:
        """Returns all other variables, in the form that `exists` and `forall` take."""
        found, kept = self.true, {each.node_var() for each in bits}
        for each in reversed(range(self._manager.num_vars())):
            if each not in kept:
                found = self._manager.var(each) & found
        return found

    def any_point(self, bits: Iterable[Truth]) -> dict[int, bool]:
        """Picks those bits at random. Rules name round numbers, so few rules will match them."""
        chance, variables = Random(0), (bit.node_var() for bit in bits)
        return {each: bool(chance.getrandbits(1)) for each in variables if each is not None}

    def of(self, holds: object) -> Truth:
        return self.true if holds else self.false

    def union(self, parts: Iterable[Truth]) -> Truth:
        """Joins the sets pairwise. In a row, an ever larger first operand would be reworked."""
        level = list(parts) or [self.false]
        while len(level) > 1:
            odd = level[-1:] if len(level) % 2 else []
            level = [*map(Truth.__or__, level[::2], level[1::2]), *odd]
        return level[0]

    def exactly(self, bits: Sequence[Truth], number: int) -> Truth:
        found = self.true
        for bit in bits:
            found = bit & found if number & 1 else bit.imp_strict(found)
            number >>= 1
        return found

    def masked(self, bits: Sequence[Truth], mask: int, number: int, also: Truth) -> Truth:
        """Narrows `also` to where the variables under the mask have the number's bits.

        It goes by octets, which recur, since a call into the library costs more than a node.
        """
        for at in range(0, mask.bit_length(), 8):
            if own := mask >> at & 255:
                key = bits[at], own, number >> at & own
                if (octet := self._octets.get(key)) is None:
                    places = [each for each in range(8) if own >> each & 1]
                    value = sum((key[2] >> each & 1) << n for n, each in enumerate(places))
                    octet = self._octets[key] = self.exactly([bits[at + e] for e in places], value)
                also = octet & also
        return also

    def at_most(self, bits: Sequence[Truth], number: int) -> Truth:
        found = self.true
        for bit in bits:
            found = bit.imp(found) if number & 1 else bit.imp_strict(found)
            number >>= 1
        return found

    def plus(self, bits: Sequence[Truth], number: int) -> list[Truth]:
        total, carry = [], self.false
        for bit in bits:
            total.append(bit.equiv(carry) if number & 1 else bit ^ carry)
            carry = bit | carry if number & 1 else bit & carry
            number >>= 1
        return total
