"""What the terms of a rule list mean for a set of packets, and which of them it can meet."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from flowsig.pm.classify import terms as t
from flowsig.pm.classify.tuple_space import Entry, RuleIndex
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.conditions import Algebra
from flowsig.symbolic.terms import Atom, Number, Term, ones, pieces_of

_FEW_TERMS, _MAX_NODES_ASKED = 64, 5000
_SOURCE_PORT_AT, _DESTINATION_PORT_AT = 80, 64


class _Field(NamedTuple):
    """Some bits of the key that depend on the packet."""

    position: int
    every: int
    number: Number
    bits: tuple[Truth, ...]
    """Its variables from the lowest, if it is a plain input. Otherwise there are none."""


class _Hull(NamedTuple):
    """The bits of the key that all packets of a set have in common, and what that says of ports."""

    fixed: int
    constant: int
    ports: t.Ports


class Search:
    """One list's search for the key `words`."""

    def __init__(self, algebra: Algebra, index: RuleIndex, words: Sequence[Number]) -> None:
        self._algebra, self._words, self.bdd = algebra, words, algebra.bdd
        self._ports = algebra.slice(words[1], 16, 16), algebra.slice(words[1], 0, 16)
        self._fixed = self._constant = 0
        self._fields: list[_Field] = []
        for at, word in enumerate(words[: index.width]):
            constant, pieces = (word, ()) if isinstance(word, int) else pieces_of(word)
            self._constant |= constant << 64 * at
            self._fixed |= t.WORD << 64 * at
            for position, whole, start, width in pieces:
                self._fixed ^= ones(width) << 64 * at + position
                piece = algebra.slice(whole, start, width)
                is_plain = isinstance(whole, Atom) and algebra.is_tested(whole)
                is_plain &= (whole.low, whole.high) == (0, ones(whole.high.bit_length()))
                bits = tuple(algebra.bits(whole, start, width)) if is_plain else ()
                self._fields.append(_Field(64 * at + position, ones(width), piece, bits))
        self.variables = self._ports, *((each.position, each.number) for each in self._fields)
        """Searches that have the same give a term that they keep the same set."""
        # The field that is tested last comes first, so that each adds only its own nodes.
        self._fields.sort(key=lambda each: -((each.bits and each.bits[0].node_level()) or 0))
        self._tests = {t.MATCHED: algebra.bdd.true, t.UNMATCHED: algebra.bdd.false}
        self._listed = {number: test for test, number in index.graph.tests.items()}
        self.index, self._hulls = index, dict[Truth, _Hull]()

    def bits(self) -> Iterator[Truth]:
        for _, every, field, _ in self._fields:
            if isinstance(field, Term) and self._algebra.is_tested(field):
                yield from self._algebra.bits(field, 0, every.bit_length())

    def within(
        self, among: Truth, entries: Sequence[Entry], keep: Collection[int] = ()
    ) -> Sequence[Entry]:
        """Leaves out the entries that none of these packets can match, but for those to `keep`."""
        if len(entries) <= _FEW_TERMS:
            among = self.bdd.true
        fixed, constant, ports = self._hull(among)
        if entries is self.index.entries:
            entries = self.index.agreeing(fixed, constant)
        else:
            entries = [
                each
                for at, each in enumerate(entries)
                if not (each[0].value ^ constant) & each[0].mask & fixed or at in keep
            ]
        if ports == t.ANY_PORTS or keep:
            return entries
        return [e for e in entries if e[0].ports is t.ANY_PORTS or t.overlap(e[0].ports, ports)]

    def first_to_take_all(self, among: Truth, entries: Sequence[Entry]) -> int:
        """Finds an entry that all these packets are sure to match, as they do the last."""
        fixed, constant, ports = self._hull(among)
        free = ~fixed
        return next(
            at
            for at, (term, _, test) in enumerate(entries)
            if not term.mask & free and constant & term.mask == term.value
            if test == t.MATCHED and t.includes(term.ports, ports)
        )

    def region(self, among: Truth) -> Truth:
        """Widens a small set to all packets with the same keys, and a large one to all packets."""
        if among.node_count() > _MAX_NODES_ASKED:
            return self.bdd.true
        return among.exists(self.bdd.all_but(bit for each in self._fields for bit in each.bits))

    def _hull(self, among: Truth) -> _Hull:
        if among not in self._hulls:
            fixed, constant = self._fixed, self._constant
            if not among.valid() and 1 < among.node_count() <= _MAX_NODES_ASKED:
                for field in self._fields:
                    for at, bit in enumerate(field.bits, field.position):
                        if (both := among & bit) == among or not both.satisfiable():
                            fixed, constant = fixed | 1 << at, constant | both.satisfiable() << at
            most = constant | ~fixed
            source, destination = (
                (constant >> at & ones(16), most >> at & ones(16))
                for at in (_SOURCE_PORT_AT, _DESTINATION_PORT_AT)
            )
            self._hulls[among] = _Hull(fixed, constant, (*source, *destination))
        return self._hulls[among]

    def matching(self, entry: Entry) -> Truth:
        """Returns the packets that match an entry which `within` has left."""
        (mask, value, ports, _), _, test = entry
        algebra, found = self._algebra, self.test(test)
        for position, every, field, bits in self._fields:
            if own := mask >> position & every:
                if bits:
                    found = self.bdd.masked(bits, own, value >> position & every, found)
                else:
                    masked = field if own == every else algebra.apply("&", field, own)
                    found &= algebra.equal(masked, value >> position & every)
        if ports != t.ANY_PORTS:
            found &= algebra.within(self._ports[0], *ports[:2])
            found &= algebra.within(self._ports[1], *ports[2:])
        return found

    def test(self, number: int) -> Truth:
        waiting = [number]
        while number not in self._tests:
            test = self._listed[waiting[-1]]
            if open_ends := [each for each in (test.yes, test.no) if each not in self._tests]:
                waiting += open_ends
                continue
            masked = self._algebra.apply("&", self._words[test.word], test.mask)
            holds = self._algebra.within(masked, test.low, test.low + test.span)
            self._tests[waiting.pop()] = holds.ite(self._tests[test.yes], self._tests[test.no])
        return self._tests[number]
