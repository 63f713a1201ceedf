"""Picks real packets out of a set, the plainest first."""

from collections.abc import Iterator, Sequence
from random import Random

from flowsig.check.packets import build
from flowsig.check.packets.templates import Input, Template
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.terms import Atom, Bits, Number, Sum, Term, ones

_VARIED = ("src", "dst", "sport", "icmp-id")
"""The fields that are varied between tries, because PMs hash them."""


def witnesses(templates: Sequence[Template], among: Truth, count: int) -> Iterator[list[bytes]]:
    """Yields lists of frames, one for each template, that together meet the condition
    or may do so."""
    algebra = templates[0].machine.algebra
    inputs = list(
        {each.term: each for template in templates[::-1] for each in template.inputs}.values()
    )
    for template in templates:
        among &= template.guard
        payload = algebra.atoms_named(template.frame.tail)
        inputs += (Input("payload", each, 0) for each in payload if algebra.is_tested(each))
    bits = {each.term: algebra.bits(each.term, 0, each.term.high.bit_length()) for each in inputs}
    if not among.satisfiable():
        return
    # Best are those that meet it whatever hashes, chance and shared state do.
    certain = among.forall(algebra.bdd.all_but(bit for each in bits.values() for bit in each))
    for attempt in range(count):
        left, chance = certain if certain.satisfiable() and attempt < 2 else among, Random(attempt)
        values: dict[Term, int] = {}
        for name, term, usual in inputs:
            if attempt and name in _VARIED:
                usual ^= chance.getrandbits(min(4 + attempt, 16))
            left, values[term] = _nearest(
                left, bits[term], usual, algebra.bdd.exactly(bits[term], usual)
            )
        yield [_frame(template, values) for template in templates]


def _nearest(among: Truth, bits: list[Truth], usual: int, is_usual: Truth) -> tuple[Truth, int]:
    if (found := among & is_usual).satisfiable():
        return found, usual
    for at in reversed(range(len(bits))):
        wanted = bits[at] if usual >> at & 1 else ~bits[at]
        if (found := among & wanted).satisfiable():
            among = found
        else:
            usual ^= 1 << at
    return among, usual


def _frame(template: Template, values: dict[Term, int]) -> bytes:
    def value(number: Number) -> int:
        if isinstance(number, Bits):
            pieces = number.pieces
            return number.constant | sum((value(t) >> s & ones(w)) << at for at, t, s, w in pieces)
        if isinstance(number, Sum):
            return number.constant + sum(value(term) * factor for term, factor in number.items)
        return number if isinstance(number, int) else values.get(number, 0)

    made = bytearray(map(value, template.frame.head)).ljust(value(template.frame.length), b"\0")
    for term, byte in values.items():
        if isinstance(term, Atom) and term.name == template.frame.tail:
            at = value(term.arguments[0])
            if len(template.frame.head) <= at < len(made):
                made[at] = byte
    return build.with_checksums(bytes(made))
