"""The routes that an FPR can turn into once its head has it, which the lab must carry too."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

from msgspec.structs import replace

from flowsig.fpr.standby import switched
from flowsig.fpr.validate import InvalidFpr, incompleteness
from flowsig.nslp.model import ActionKind, Fpr, Standby


def of(fpr: Fpr) -> Iterator[Fpr]:
    """Yields the route, and the route with each standby and each pair of standbys in place."""
    yield fpr
    for count in (1, 2):
        for standbys in combinations(fpr.standbys, count):
            if len({each.replaces for each in standbys}) == count:
                # Standbys of an incomplete route are not validated until the helper has run.
                with suppress(InvalidFpr):
                    yield _with(fpr, standbys)


def _with(fpr: Fpr, standbys: tuple[Standby, ...]) -> Fpr:
    for each in standbys:
        position = fpr.position(each.replaces)
        if position is not None and incompleteness(fpr):
            fpr = _with_gaps(fpr, each, position)
        else:
            fpr = switched(fpr, each)
    return fpr


def _with_gaps(fpr: Fpr, standby: Standby, position: int) -> Fpr:
    """Puts a standby in place with no tunnels, so that the lab links it as across any gap."""
    fpr = fpr.with_fpro(position, standby.fpro)
    for index, kind in (
        (position - 1, ActionKind.TUN_DOWNSTREAM),
        (position + 1, ActionKind.TUN_UPSTREAM),
    ):
        if 0 <= index < len(fpr.fpros):
            fpro = fpr.fpros[index]
            kept = tuple(each for each in fpro.actions if each.kind is not kind)
            fpr = fpr.with_fpro(index, replace(fpro, actions=kept))
    return fpr
