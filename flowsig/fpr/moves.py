"""Finds the PMs that an update puts on another platform."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from flowsig.nslp.model import ActionKind, Fpr, Fpro, Pm

REDIRECTS = Pm("redirect", "redirect")
"""Stands for a platform's redirects, which track connections as a PM does."""

Placed = dict[str, Pm]
"""One PM of a stage, as each replica has it, by the replica's name."""


class Moved(NamedTuple):
    """A PM where it was, and where it is to be."""

    before: Placed
    after: Placed


def owners(fpro: Fpro) -> tuple[Pm, ...]:
    """Returns all that may have flow state on a platform."""
    return (*fpro.pms, REDIRECTS) if fpro.actions_of(ActionKind.REDIRECT) else fpro.pms


def moved(old: Fpr, new: Fpr, absent: Collection[str] = ()) -> list[Moved]:
    """Pairs the PMs that leave with those that come: by name and type, or else by type and order.

    A PM does not move if one of its replicas keeps it, unless that one is `absent`.
    """
    before, after = list(_placed(old, absent)), list(_placed(new, ()))
    staying = _places(*before) & _places(*after)
    leaving, coming = ([e for e in each if not staying & _places(e)] for each in (before, after))
    pairs = []
    for by_name in (True, False):
        for each in list(leaving):
            heir = next((e for e in coming if _traits(e, by_name) & _traits(each, by_name)), None)
            if heir:
                leaving.remove(each)
                coming.remove(heir)
                pairs.append(Moved(each, heir))
    return [each for each in pairs if each.before.keys().isdisjoint(each.after)]


def _placed(fpr: Fpr, absent: Collection[str]) -> Iterator[Placed]:
    for first in fpr.fpros:
        stage = (first, *(e.fpro for e in fpr.standbys if e.replaces == first.platform.name))
        present = [each for each in stage if each.platform.name not in absent]
        for pm in owners(first):
            found = ((each.platform.name, _counterpart(pm, first, each)) for each in present)
            if placed := {name: own for name, own in found if own}:
                yield placed


def _counterpart(pm: Pm, home: Fpro, replica: Fpro) -> Pm | None:
    own, theirs = ([e for e in owners(each) if e.type == pm.type] for each in (home, replica))
    named = [each for each in theirs if each.name == pm.name]
    return next(iter(named or theirs[own.index(pm) :]), None)


def _places(*pms: Placed) -> set[tuple[str, str, str]]:
    return {(platform, pm.name, pm.type) for each in pms for platform, pm in each.items()}


def _traits(placed: Placed, with_name: bool) -> set[tuple[str, str]]:
    return {(pm.name * with_name, pm.type) for pm in placed.values()}
