"""What it costs to compile PMs: which are sure to be quick, and a budget for the others."""

import contextlib
import time
from collections.abc import Collection, Iterable

from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm

TENANT_SECONDS, ADMIN_SECONDS = 5, 60
"""The CPU time for compiling the PMs that one request adds or changes."""

_MAX_QUICK_TEXT, _TEXT_FOR_A_PM = 8192, 256


def is_quick(pms: Collection[Pm]) -> bool:
    """Whether the PMs compile so quickly that an event loop may do it itself."""
    text = sum(len(pm.config) + _TEXT_FOR_A_PM for pm in pms)
    is_slow = any(catalogue.traits(pm).is_slow_to_compile for pm in pms)
    return text <= _MAX_QUICK_TEXT and not is_slow


def overdraft(pms: Iterable[Pm], running: Iterable[Pm], seconds: float) -> str:
    """Why the PMs that are not yet running cost too much. It compiles them to find out.

    Each PM has limits of its own, so the one with the most text is taken on trust. A request with
    a single large PM thus loses no time here.
    """
    known = {(pm.type, pm.config) for pm in running}
    new = [pm for pm in pms if (pm.type, pm.config) not in known and not is_quick([pm])]
    new.sort(key=lambda pm: len(pm.config))
    end = time.thread_time() + seconds
    for count, pm in enumerate(new[:-1], 1):
        # One that fails has had its cost too, and its platform will say why.
        with contextlib.suppress(ValueError):
            catalogue.configure(pm)
        if time.thread_time() > end:
            return (
                f"its PMs take more than {seconds:g} s to compile, which is the budget of a "
                f"request: that ran out after {count} of {len(new)} new ones; add fewer at a time"
            )
    return ""
