"""Chooses the addresses and ports at which an analysis looks closely into large sets.

A diagram of 50,000 entries takes seconds and most of the budget, and few proofs need one. So a
large set is at first taken to hold anything outside the focus. What holds then, holds for it too.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

from flowsig import pattern
from flowsig.check.findings import Expectation
from flowsig.check.model.network import Network
from flowsig.fpr.sets import members_of
from flowsig.nslp.model import NamedSet
from flowsig.pattern import And, Compare, Field, Not, Operator, Or, Pattern
from flowsig.pattern.lists import of_ranges
from flowsig.pattern.members import IPV4, IPV6, PORTS, Members
from flowsig.pattern.tree import full_mask
from flowsig.symbolic.sets import FEW_BOUNDS

_EXAMPLES = 4
_PARTS: dict[object, int] = {
    **dict.fromkeys((Field.SRC4, Field.DST4), IPV4),
    **dict.fromkeys((Field.SRC6, Field.DST6), IPV6),
    **dict.fromkeys((Field.SRC_PORT, Field.DST_PORT), PORTS),
}
_Range = tuple[int, int, int]
"""A part, with the first number and the one after the last."""


def focus(
    network: Network, before: Network | None, expectations: Sequence[Expectation]
) -> Members | None:
    """Returns what the expectations name, what an update changes, and a few entries of each set.

    It is None if no set is large.
    """
    new, old = _large(network, expectations), _large(before, ())
    if not (new or old):
        return None
    parts = [each.parts for each in (*new.values(), *old.values())]

    def is_small(part: int, low: int, high: int) -> bool:
        counts = (bisect_left(each[part], high) - bisect_left(each[part], low) for each in parts)
        return max(counts) <= FEW_BOUNDS

    found = [each for text in _texts(network, expectations) for each in _named(pattern.parse(text))]
    for each in parts:
        for part, bounds in enumerate(each):
            starts = range(0, len(bounds), len(bounds) // _EXAMPLES // 2 * 2 or 2)
            found += ((part, bounds[at], bounds[at] + 1) for at in starts)
    for one, other in product(new, old):
        if one.name == other.name and one.identity != other.identity:
            found += islice(_differences(new[one], old[other]), FEW_BOUNDS)
    return of_ranges(each for each in dict.fromkeys(found) if is_small(*each))


def _large(network: Network | None, expectations: Iterable[Expectation]) -> dict[NamedSet, Members]:
    groups = [box.sets for box in network.boxes] if network else []
    groups += (each.sets or () for each in expectations)
    sets = {each for group in groups for each in group if each.content}
    return {each: members_of(each) for each in sets if 2 * each.size > FEW_BOUNDS}


def _texts(network: Network, expectations: Sequence[Expectation]) -> set[str]:
    texts = {text for each in expectations for text in (each.pattern, each.after)}
    return (texts | {each.takes for each in network.edges}) - {""}


def _named(tested: Pattern) -> Iterator[_Range]:
    match tested:
        case And(terms) | Or(terms):
            yield from (each for term in terms for each in _named(term))
        case Not(term):
            yield from _named(term)
        case Compare(field, mask, Operator.EQ, value) if field in _PARTS:
            yield _PARTS[field], value, (value | full_mask(field) ^ mask) + 1


def _differences(one: Members, other: Members) -> Iterator[_Range]:
    for part, (ours, theirs) in enumerate(zip(one.parts, other.parts, strict=True)):
        bounds = iter([*sorted(set(ours.numbers()) ^ set(theirs.numbers())), 1 << 8 * ours.width])
        yield from ((part, low, high) for low, high in zip(bounds, bounds, strict=False))
