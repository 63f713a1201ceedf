"""Reads the PMs that a request adds, changes or moves. It touches no state of the protocol."""

from collections.abc import Callable

from flowsig.check import changes
from flowsig.fpr.moves import Moved
from flowsig.middleboxes import cost
from flowsig.nslp.model import Fpr
from signald.protocol.core.events import Reviewed
from signald.protocol.head import moving

MAX_INLINE_LENGTH = 4096
"""Rules of up to this many characters are read in the event loop, and longer ones on a thread."""


def is_quick(fpr: Fpr) -> bool:
    """Whether its PMs may be read in the event loop."""
    return changes.text_size(fpr) <= MAX_INLINE_LENGTH and cost.is_quick(list(changes.all_pms(fpr)))


def read(
    fpr: Fpr, running: Fpr | None, moved: list[Moved], budget: float, is_awaited: Callable[[], bool]
) -> Reviewed:
    """Finds why the request is refused, or else its premises and the flow state that it moves."""
    if not is_awaited():
        return Reviewed(fpr, "its time ran out behind the tenant's other requests")
    pms, kept = changes.all_pms(fpr), changes.all_pms(running) if running else ()
    if cause := cost.overdraft(pms, kept, budget) or changes.refusal(fpr, running):
        return Reviewed(fpr, cause)
    return Reviewed(fpr, "", tuple(changes.premises(fpr, running)), moving.stateful(moved))
