"""Routes and placement inside one domain. It does no I/O. See docs/placement.md.

Start with `solving`, which makes a `problem` of the domain's `graph` and runs the `search`.
"""

from svcbrokerd.planning.completion import complete
from svcbrokerd.planning.costs import cycles_of
from svcbrokerd.planning.graph import minus, owns, plus, utilisation
from svcbrokerd.planning.routes import fpr_of
from svcbrokerd.planning.solving import segment_of, solve, solve_in_place, traffic_after, traffic_of

__all__ = [
    "complete",
    "cycles_of",
    "fpr_of",
    "minus",
    "owns",
    "plus",
    "segment_of",
    "solve",
    "solve_in_place",
    "traffic_after",
    "traffic_of",
    "utilisation",
]
