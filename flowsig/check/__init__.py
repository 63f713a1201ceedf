"""Works out what services do to packets, from the code that runs them. See docs/python.md.

Only the three functions here are public. Each raises ValueError for a faulty FPR or packet, and
loads the rest of the package when it is first called.

Start with `run`. `model` turns routes into a network of boxes, `explore` follows all packets
through it and `trace` a single one, and `properties` asks the questions.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowsig.check.findings import Finding
    from flowsig.check.why import Answer
    from flowsig.nslp.model import Fpr


def examine(fpr: Fpr, *checks: str) -> list[Finding]:
    """Runs the given checks on a route, or all of them, as `fpr-check` does."""
    from flowsig.check import findings, run
    from flowsig.check.model import from_fpr

    wanted = set(map(findings.Check, checks or findings.Check))
    return run.examine([from_fpr.Service(fpr, fpr.name)], wanted)


def explain(fpr: Fpr, packet: str) -> list[Answer]:
    """Says what becomes of a packet, as `why` does: one answer for each ingress that takes it."""
    from flowsig.check import why

    return why.explain(fpr, packet)


def follow(fpr: Fpr, packet: str, interface: str = "") -> list[str]:
    """Traces a packet's path, as `fpr-trace` does, in lines for people."""
    from flowsig.check import report
    from flowsig.check import run as asking
    from flowsig.check.model import from_fpr as building

    traces = asking.traces(building.network_of([building.Service(fpr)]), [(interface, packet)])
    return [line for each in traces for line in report.trace_lines(each)]
