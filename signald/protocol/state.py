"""What a platform keeps in memory for one service, and the events that act on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import msgspec

from flowsig.check.worker.pool import Ruling
from flowsig.nslp.model import Fpr, Generation, Platform, ServiceKey
from flowsig.nslp.nni import DnsName, Record, Report, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import DeleteRequest, Remark, Reply, SetupRequest
from signald.protocol.environment import Timer

NEVER = float("inf")
DNS_REFUSAL = -1
"""Stands for DNS among a service's refusals, where the rest are stamps."""


class Phase(Enum):
    IDLE = auto()
    """The head, with no request in hand."""
    ROUTING = auto()
    """The routing helper completes the FPR."""
    PREPARING = auto()
    """The head waits for its own share and for the vote."""
    UNDOING = auto()
    """The head has aborted, and waits until the others hold nothing."""
    WRITING = auto()
    """The head writes its decision: the commit point."""
    ANNOUNCING = auto()
    """The head waits until its decision is in force, and then replies."""
    FOLLOWING = auto()
    """A platform after the head, with no vote to give."""
    VOTING = auto()
    """A platform after the head waits for its own share and for the next platform's vote."""
    CHECKING = auto()
    """The head has the FPR's long texts read, or has it checked against its expectations."""


class Refusal(Exception):
    """Refuses the request or the Prepare with this text. A `before` hook may raise it."""


@dataclass(slots=True)
class Job:
    """A request at the head, from its arrival to its reply."""

    request: SetupRequest | DeleteRequest
    by_admin: bool
    deadline: float
    respond: Callable[[Reply], None]
    is_own: bool = False
    """A failover or a recovery: its route was checked when it was asked for."""
    reply: Reply | None = None
    """What it will be told."""
    tries: int = 0
    asked: bytes = b""
    remarks: tuple[Remark, ...] = ()
    fpr: Fpr | None = None
    """What is being checked and prepared for it."""
    proved: tuple[int, ...] = ()
    premises: tuple[Premise, ...] = ()
    awaited: set[str] = field(default_factory=set)
    """The platforms whose word the reply waits for."""


@dataclass(slots=True)
class Attempt:
    """A generation on its way through the first phase."""

    generation: Generation
    position: int
    deadline: float
    premises: tuple[Premise, ...] = ()
    resend_at: float = NEVER
    sends: int = 0
    vote: Vote | None = None
    """The next platform's, or the objection that ended the attempt."""
    was_held: bool = False
    """This platform may have voted yes on it before, and so must keep it until it is told."""

    def neighbour(self, step: int) -> Platform | None:
        fpros, index = self.generation.fpr.fpros, self.position + step
        return fpros[index].platform if 0 <= index < len(fpros) else None


@dataclass(slots=True, eq=False)
class Service:
    record: Record
    phase: Phase
    floor: int = 0
    attempt: Attempt | None = None
    timer: Timer | None = None
    timer_at: float = NEVER
    retry_at: float = NEVER
    retry_delay: float = 0.0

    # The disk
    saved: Record | None = None
    saving: Record | None = None
    urgent: bool = False

    # The platform
    loaded: dict[int, bool] = field(default_factory=dict)
    """By stamp; False for one that may or may not be there."""
    active: int = 0
    asking: bool = False
    refusals: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The cause and the code, by stamp, negated for a removal. They stand until the next retry."""
    notes: tuple[str, ...] = ()
    names: tuple[DnsName, ...] = ()
    """What DNS has confirmed since signald started."""
    ailment: str = ""
    """Why the live share does not work, by the platform's health report."""
    fault: str = ""
    """The last word on this platform's share, as others have been told it."""

    # At the head
    jobs: list[Job] = field(default_factory=list)
    """The first is in hand unless the phase is IDLE."""
    job_deadline: float = NEVER
    draft: Record | None = None
    drains: list[tuple[float, int]] = field(default_factory=list)
    """When the generations below a stamp will have drained."""
    faults: dict[str, str] = field(default_factory=dict)
    agreement: dict[str, bool] = field(default_factory=dict)
    """By platform, as far as it has said: whether its copy of the live generation is the head's."""
    mend_at: float = 0.0

    # After the head
    distrust: str = ""
    """Why the generation that came with the last decision was not taken."""
    owes_report: bool = False
    last_report: Report | None = None

    @property
    def key(self) -> ServiceKey:
        return self.record.key

    @property
    def running(self) -> Fpr | None:
        current = self.record.current
        return current.fpr if current else None

    @property
    def routes(self) -> list[Fpr]:
        """The one in force, and the one that is about to be."""
        return [each for each in (self.running, self.jobs[0].fpr if self.jobs else None) if each]

    def retry_afresh(self) -> None:
        """Something has moved, so the wait for the next repetition starts anew."""
        self.retry_at, self.retry_delay = NEVER, 0.0

    def change(self, **fields: Any) -> None:
        self.record = msgspec.structs.replace(self.record, **fields)


@dataclass(slots=True)
class Asked:
    """The next request's turn has come."""

    job: Job


@dataclass(slots=True)
class Routed:
    job: Job
    result: Fpr | str


@dataclass(slots=True)
class Hashed:
    """The FPR, with hashes in place of its passwords."""

    fpr: Fpr


@dataclass(slots=True)
class Reviewed:
    """What the request changes has been read. There is a cause if it is refused."""

    fpr: Fpr
    cause: str
    premises: tuple[Premise, ...] = ()


@dataclass(slots=True)
class Checked:
    job: Job
    fpr: Fpr
    ruling: Ruling


@dataclass(slots=True)
class Written:
    """The head's decision is on disk, unless there is a cause."""

    cause: str


@dataclass(slots=True)
class Heard:
    """An NNI message. The table knows this event by the message's class."""

    sender: Platform
    message: Any


@dataclass(slots=True)
class Lost:
    platform: Platform
    cause: str


class Progress:
    """The platform or the disk has answered, or something else has changed."""


class Tick:
    """A deadline has come."""


class Repair:
    """The time has come to say again what has not been confirmed."""


Event = (
    Asked | Routed | Hashed | Reviewed | Checked | Written | Heard | Lost | Progress | Tick | Repair
)
