"""Cuts a chain into sub-chains."""

from collections.abc import Sequence

from msgspec.structs import replace

from flowsig.middleboxes import catalogue
from flowsig.nslp.broker import WantedPm
from svcbrokerd import planning
from svcbrokerd.domain import Segment


def piece(whole: Segment, start: int, end: int) -> Segment:
    coming = planning.traffic_after(whole.traffic, whole.chain[:start])
    return replace(whole, traffic=coming, chain=whole.chain[start:end])


def veiled(chain: Sequence[WantedPm]) -> tuple[WantedPm, ...]:
    """Removes the configurations that a bid does not depend on, since only the winner
    needs those."""
    return tuple(
        pm
        if catalogue.traits(pm).gets_address or catalogue.rewriter(pm.as_pm())
        else replace(pm, config="")
        for pm in chain
    )


def may_forge(chain: Sequence[WantedPm]) -> bool:
    """Whether a PM can write addresses that its provider has not checked, as it does a NAT's."""
    return any(
        not catalogue.traits(pm).gets_address and catalogue.rewriter(pm.as_pm()) for pm in chain
    )


def pinned(chain: Sequence[WantedPm]) -> tuple[int, int]:
    """Returns two cuts: the first provider runs all PMs before the one, and the last all from the
    other.
    """
    head = max((at + 1 for at, pm in enumerate(chain) if pm.near == "source"), default=0)
    late = (
        at for at, pm in enumerate(chain) if pm.near == "destination" or catalogue.needs_address(pm)
    )
    return head, next(late, len(chain))
