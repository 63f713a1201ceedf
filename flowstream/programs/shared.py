"""The programs that all services share, by their places in the program array."""

from collections.abc import Callable, Iterable

from flowsig.compiler.ir.builder import Builder
from flowsig.pm.module import Module
from flowstream.programs import (
    appliance,
    capture,
    egress,
    ingress,
    queueing,
    recirculate,
    redirect,
    reordering,
)
from flowstream.programs.answers import icmp_error, neighbour, probes, rejection
from flowstream.programs.enums import Stage
from flowstream.programs.fragments import fragment
from flowstream.programs.replicas import handover

STAGES: dict[Stage, Callable[[], Builder]] = {
    Stage.EGRESS: egress.program,
    Stage.ICMP_ERROR: icmp_error.program,
    Stage.CAPTURE: capture.program,
    Stage.FRAGMENT: fragment.program,
    Stage.REDIRECT: redirect.program,
    Stage.REPLICATED_REDIRECT: lambda: redirect.program(is_replicated=True),
    Stage.NEIGHBOUR: neighbour.program,
    Stage.KEEP_FRAGMENT: reordering.keep,
    Stage.RESEND: reordering.resend,
    Stage.FROM_TUNNEL: ingress.from_tunnel,
    Stage.PARSE: recirculate.parse,
    Stage.FROM_COPY: recirculate.from_copy,
    Stage.HOLD: queueing.hold,
    Stage.FROM_APPLIANCE: appliance.program,
    Stage.FROM_LOWER_NIC: ingress.from_lower_nic,
    Stage.ECHO: probes.echo,
    Stage.REJECT: rejection.program,
    Stage.HAND_OVER: lambda: handover.program(ingress.enter),
}
AT_START = (*(e for e in STAGES if e < Stage.PARSE and e != Stage.REDIRECT), Stage.ECHO)
"""These are loaded at the start. The others are loaded when a chain first needs them.

REDIRECT would bring the large maps of connection tracking with it.
"""


def needed_by(modules: Iterable[Module], makes_copies: bool, redirects: bool) -> set[Stage]:
    """Returns the shared programs beyond AT_START that a chain of these PMs tail-calls."""
    needed = {Stage.FROM_COPY, Stage.PARSE} if makes_copies else set()
    if redirects:
        needed.add(Stage.REDIRECT)
    for module in modules:
        if module.changes_frames or module.rewrites:
            needed.add(Stage.PARSE)
        if module.uses_worker or module.holds:
            needed |= {Stage.HOLD, Stage.PARSE}
        if module.rejects:
            needed |= {Stage.REJECT, Stage.PARSE}
        if module.appliance:
            needed.add(Stage.FROM_APPLIANCE)
    return needed
