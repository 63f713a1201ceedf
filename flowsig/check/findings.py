"""What a check is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from flowsig.check.model.network import Edge, Origin
from flowsig.check.trace import Trace
from flowsig.nslp.model import Demand as Demand
from flowsig.nslp.model import Expected


class Check(StrEnum):
    EXPECT = "expect"
    REACH = "reach"
    LOOPS = "loops"
    FIELDS = "fields"
    TCP = "tcp"
    ISOLATION = "isolation"
    RULES = "rules"
    UPDATE = "update"


class Verdict(StrEnum):
    HOLDS = "holds"
    VIOLATED = "violated"
    UNKNOWN = "cannot-tell"
    NOTE = "note"
    """A fact that is neither good nor bad."""


class Expectation(NamedTuple):
    demand: Demand
    pattern: str
    """Of packets as they come in."""
    service: str = ""
    """Whose ingresses it is about. Empty for all."""
    origin: Origin | None = None
    fields: tuple[str, ...] = ()
    """To keep: names in `fields.FIELDS`."""
    edge: str = ""
    """The name of the edge at which they come in, if not at every ingress. It may be an egress:
    then they are to leave by an ingress."""
    after: str = ""
    """A pattern for the SYN of a connection that was made earlier, from an ingress."""
    stated: Expected | None = None
    """As its route has it."""


class Finding(NamedTuple):
    check: Check
    verdict: Verdict
    summary: str
    """One sentence, without the packet."""
    service: str = ""
    origin: Origin | None = None
    traces: tuple[Trace, ...] = ()
    """The packets that show it, in the order in which they were sent, from empty tables. For an
    update there are two, of one packet: before and after."""
    stated: Expected | None = None
    """The route's expectation that it is about."""
    scope: tuple[Edge, ...] = ()
    """Of an expectation: where the packets come in that the verdict is about."""
    untaken: tuple[Trace, ...] = ()
    """Of a `deny`: packets that match, but that the service leaves to the host. There is one for
    each NIC and family that has any."""


class Budget(NamedTuple):
    """Work is counted and not timed, so that an answer is the same on every machine."""

    steps: int = 5_000_000
    """Statements that are run, and terms that are made."""
    nodes: int = 8_000_000
    """Of the decision diagrams, at any one time."""


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    verdicts = {each.verdict for each in findings}
    return next((v for v in (Verdict.VIOLATED, Verdict.UNKNOWN) if v in verdicts), Verdict.HOLDS)
