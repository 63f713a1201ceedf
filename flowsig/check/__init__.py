"""What services do to packets, worked out from the code that runs them. See docs/python.md.

Only these three functions are public. Each raises ValueError for a faulty FPR or packet, and loads
the rest of the package when it is first called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowsig.check.findings import Finding
    from flowsig.check.why import Answer
    from flowsig.nslp.model import Fpr


def examine(fpr: Fpr, *checks: str) -> list[Finding]:
    """As `fpr-check`: runs those checks, or all."""
    from flowsig.check import findings, run
    from flowsig.check.model import from_fpr

    wanted = set(map(findings.Check, checks or findings.Check))
    return run.examine([from_fpr.Service(fpr, fpr.name)], wanted)


def explain(fpr: Fpr, packet: str) -> list[Answer]:
    """As `why`: one answer for each ingress that takes the packet."""
    from flowsig.check import why

    return why.explain(fpr, packet)


def follow(fpr: Fpr, packet: str, interface: str = "") -> list[str]:
    """As `fpr-trace`: the packet's way, in lines for people."""
    from flowsig.check import report
    from flowsig.check import run as asking
    from flowsig.check.model import from_fpr as building

    traces = asking.traces(building.network_of([building.Service(fpr)]), [(interface, packet)])
    return [line for each in traces for line in report.trace_lines(each)]
