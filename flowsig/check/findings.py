"""What a check is asked, and what it answers."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from flowsig.check.model.network import Edge, Origin
from flowsig.check.trace import Trace
from flowsig.nslp.model import Demand as Demand
from flowsig.nslp.model import Expected, NamedSet


class Check(StrEnum):
    """The kinds of check, by the names that users give."""

    EXPECT = "expect"
    REACH = "reach"
    LOOPS = "loops"
    FIELDS = "fields"
    TCP = "tcp"
    ISOLATION = "isolation"
    RULES = "rules"
    UPDATE = "update"


class Verdict(StrEnum):
    """What a check has found."""

    HOLDS = "holds"
    VIOLATED = "violated"
    UNKNOWN = "cannot-tell"
    NOTE = "note"
    """A fact that is neither good nor bad."""


class Expectation(NamedTuple):
    """Something that is to hold of a network, with the place where it was stated."""

    demand: Demand
    pattern: str
    """The packets that it is about, as they come in."""
    service: str = ""
    """The service whose ingresses it is about. Empty for all."""
    origin: Origin | None = None
    fields: tuple[str, ...] = ()
    """For `keep`: the fields that must not change, by their names in `fields.FIELDS`."""
    edge: str = ""
    """The name of the edge at which they come in, if not at every ingress. It may be an egress:
    then they are to leave by an ingress."""
    after: str = ""
    """A pattern for the SYN of a connection that was made earlier, from an ingress."""
    stated: Expected | None = None
    """The expectation as its route states it."""
    sets: tuple[NamedSet, ...] | None = None
    """The sets that it names, if not those of the service at its edge."""


class Finding(NamedTuple):
    """One result of a check, with the packets that show it."""

    check: Check
    verdict: Verdict
    summary: str
    """The finding in one sentence, without the packet."""
    service: str = ""
    origin: Origin | None = None
    traces: tuple[Trace, ...] = ()
    """The packets that show it, in the order in which they were sent, from empty tables. For an
    update there are two, of one packet: before and after."""
    stated: Expected | None = None
    """The route's expectation that it is about."""
    scope: tuple[Edge, ...] = ()
    """For an expectation: the edges at which the packets of the verdict come in."""
    untaken: tuple[Trace, ...] = ()
    """For a `deny`: packets that match, but that the service leaves to the host.

    There is one for each NIC and family that has any.
    """


class Budget(NamedTuple):
    """Limits a check's work.

    That is counted and not timed, so every machine gives the same answer.
    """

    steps: int = 5_000_000
    """The most statements that may be run, and terms that may be made."""
    nodes: int = 8_000_000
    """The most nodes that the decision diagrams may have at any one time."""


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Returns the worst verdict among some findings."""
    verdicts = {each.verdict for each in findings}
    return next((v for v in (Verdict.VIOLATED, Verdict.UNKNOWN) if v in verdicts), Verdict.HOLDS)
