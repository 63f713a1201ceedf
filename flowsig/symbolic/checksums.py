"""Follows Internet checksums modulo 65535, where neither byte order nor carries matter."""

from collections.abc import Hashable

from flowsig.symbolic.terms import Bits, Number, Sum, Term, Terms, bounds, ones

MODULUS = 0xFFFF

Residue = dict[Hashable, int]
"""A linear form modulo 65535: the factor of each unknown, and the constant under the key None."""


class Checksums:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._residues: dict[Term, Residue] = {}

    def folded(self, total: Term, width: int) -> Number:
        """Adds the low `width` bits to the bits above them. `width` is a multiple of 16."""
        top = total.high >> width
        high = max(ones(width) + top - 1, (total.high & ones(width)) + top)
        return self._congruent(("folded", width), total, min(total.low, 1), high)

    def remainder(self, total: Number) -> Number:
        if isinstance(total, int):
            return total % MODULUS
        return self._congruent("remainder", total, 0, MODULUS - 1)

    def _congruent(self, name: Hashable, total: Term, low: int, high: int) -> Number:
        residue = self._residue(total)
        if high - low < MODULUS and residue.keys() <= {None}:
            return low + (residue.get(None, 0) - low) % MODULUS
        found = self._terms.atom(name, (total,), low, high)
        if isinstance(found, Term):
            self._residues[found] = residue
        return found

    def _residue(self, term: Term) -> Residue:
        if term in self._residues:
            return self._residues[term]
        if not isinstance(term, Sum | Bits):
            return {term: 1}
        parts: list[tuple[Residue, int]] = [({None: term.constant}, 1)]
        if isinstance(term, Sum):
            parts += ((self._residue(each), factor) for each, factor in term.items)
        else:
            for position, whole, start, width in term.pieces:
                parts.append((self._shifted(whole, start), 1 << position))
                parts.append((self._shifted(whole, start + width), -1 << position + width))
        found: Residue = {}
        for residue, times in parts:
            for unknown, factor in residue.items():
                found[unknown] = (found.get(unknown, 0) + factor * times) % MODULUS
        found = self._residues[term] = {each: factor for each, factor in found.items() if factor}
        return found

    def _shifted(self, term: Term, by: int) -> Residue:
        low, high = bounds(term)
        if low >> by == high >> by:
            return {None: low >> by}
        return {(term, by): 1} if by else self._residue(term)
