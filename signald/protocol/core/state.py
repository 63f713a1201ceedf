"""What a platform keeps in memory for one service, grouped by the part that owns it."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field, structs

from flowsig.fpr.moves import Moved
from flowsig.nslp.model import (
    Folder,
    Fpr,
    Generation,
    Move,
    Platform,
    PublicKey,
    ServiceKey,
    Stage,
    Term,
    rank,
)
from flowsig.nslp.nni import Discard, DnsName, Record, Report, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import (
    DeleteRequest,
    PlanRequest,
    Remark,
    Reply,
    SetChangeRequest,
    SetupRequest,
)
from signald.protocol.core.environment import Timer

NEVER = float("inf")
DNS_REFUSAL = -1
"""The key of DNS among a service's refusals. The other keys are stamps."""


class Phase(Enum):
    """Where a service stands in the protocol on this platform."""

    IDLE = auto()
    """The head is serving no request."""
    ROUTING = auto()
    """The routing helper completes the FPR."""
    PREPARING = auto()
    """The head waits for its own share and for the votes."""
    UNDOING = auto()
    """The head has aborted, and waits until the others hold nothing."""
    WRITING = auto()
    """The head writes its decision: the commit point."""
    ANNOUNCING = auto()
    """The head waits until its decision is in force, and then replies."""
    FOLLOWING = auto()
    """A platform after the head has no vote to give."""
    VOTING = auto()
    """A platform after the head waits for its own share, and for any platform that it asked."""
    CHECKING = auto()
    """The head hashes passwords, reads long rules, checks expectations, or asks other platforms."""

    # Each event looks its phase up twice, and Enum's own hash is written in Python.
    __hash__ = object.__hash__


class Refusal(Exception):
    """Refuses the request or the Prepare with this text. A `before` hook may raise it."""


class Job(Struct):
    """A request at the head, from its arrival to its reply."""

    request: SetupRequest | DeleteRequest
    by_admin: bool
    deadline: float
    respond: Callable[[Reply], None]
    is_own: bool = False
    """The head itself asks, as in a failover. Such a route was checked when it was first set up."""
    is_refresh: bool = False
    """It is to change only the tunnels' secrets and keys, and which replicas take part."""
    by: str = ""
    what: str = "apply"
    """Who asks, and for what, as the history will have it."""
    goes_back: bool = False
    """It is a rollback, which also ends the wait for a confirmation."""
    confirms: bool = False
    """It is a refresh that ends that wait."""
    folder: Folder | None = None
    """The folder that the service is to have, if the request names none and none is on record."""
    set_change: SetChangeRequest | None = None
    """It is to change only this set, in the route that runs when its turn comes."""
    keys: tuple[PublicKey, ...] | None = None
    """The platforms' current keys, once they have been asked."""
    stages: tuple[Stage, ...] = ()
    """The replicas that are to load it, as found when the keys were asked for."""
    cannot_seal: str = ""
    """The platform for whose sake the tunnels stay open."""
    shortfall: str = ""
    """Which MTU is too low for a seal."""
    reply: Reply | None = None
    """The reply that is due once the decision is in force."""
    tries: int = 0
    is_relayed: bool = False
    """The route has a platform that takes a Prepare only from the one before it."""
    asked: bytes = b""
    remarks: tuple[Remark, ...] = ()
    fpr: Fpr | None = None
    """The complete route that is being checked and prepared."""
    proved: tuple[int, ...] = ()
    premises: tuple[Premise, ...] = ()
    awaited: set[str] = field(default_factory=set)
    """The platforms whose Report the reply waits for."""
    moved: tuple[Moved, ...] = ()
    """The PMs with flow state that it puts elsewhere, until `moves` have been made of them."""
    moves: tuple[Move, ...] = ()
    is_resumed: bool = False
    """It has been checked, and has then let the first generation of its moves go ahead."""
    obstacle: Reply | None = None
    """That generation's refusal, if it is to end this request too."""
    is_unheard: bool = False
    """It has failed because a platform did not answer."""
    earlier_routes: tuple[Sequence[tuple[str, ...]], ...] = ()
    """The stages on which the service may still run with the rules from before this request."""

    @property
    def is_dry_run(self) -> bool:
        return isinstance(self.request, PlanRequest)


class Attempt(Struct):
    """A generation that is being prepared and voted on."""

    generation: Generation
    deadline: float
    premises: tuple[Premise, ...] = ()
    askers: list[Platform] = field(default_factory=list)
    """The platforms that wait for this one's vote."""
    asked: dict[str, Platform] = field(default_factory=dict)
    """The platforms whose votes this one needs, by name."""
    is_direct: bool = False
    """Each of those answers for itself alone."""
    votes: dict[str, Vote] = field(default_factory=dict)
    """Their votes so far."""
    resend_at: float = NEVER
    sends: int = 0
    objection: Vote | None = None
    """At the head: the vote that ended the attempt."""
    was_held: bool = False
    """This platform may have voted yes on it before, and so must keep it until it is told."""

    def awaits(self, name: str) -> bool:
        return name in self.asked and name not in self.votes


class TimerState(Struct):
    """A service's single timer, and the backoff of its retries. `Timers` owns it."""

    timer: Timer | None = None
    timer_at: float = NEVER
    retry_at: float = NEVER
    retry_delay: float = 0.0

    def reset_backoff(self) -> None:
        """Makes the next retry wait the shortest time again, since there has been progress."""
        self.retry_at, self.retry_delay = NEVER, 0.0


class DiskState(Struct):
    """Which version of the record is on disk, and which is being written. `Persistence` owns it."""

    saved: Record
    saving: Record | None = None
    urgent: bool = False
    """Somebody waits for the next write, so it must not wait for a batch to fill."""


class ShareState(Struct):
    """What the platform controller and DNS hold of a service. `Reconciler` owns it."""

    loaded: dict[int, bool] = field(default_factory=dict)
    """The generations on the platform, by stamp. False marks one that may or may not be there."""
    active: int = 0
    """The stamp of the generation that traffic is let into, or 0."""
    asking: bool = False
    """A request to the controller or to DNS is under way. A service has one at a time."""
    refusals: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The cause and the code, by stamp, negated for a removal. They stand until the next retry."""
    notes: tuple[str, ...] = ()
    """The controller's remarks to the operator on the generation that is being prepared."""
    delay: str = ""
    """What the controller has last said that this generation waits for."""
    names: tuple[DnsName, ...] = ()
    """The names that DNS has confirmed since signald started."""
    health_error: str = ""
    """Why the live share does not work, by the controller's health report."""
    fault: str = ""
    """Why the share does not work, as the other platforms were last told."""


class HeadState(Struct):
    """What only a service's head keeps. The modules of `head/` own it."""

    jobs: list[Job] = field(default_factory=list)
    """The queue of requests. The first is being served unless the phase is IDLE."""
    job_deadline: float = NEVER
    """When the present phase stops waiting."""
    draft: Record | None = None
    """The record with the new decision, while it is being written."""
    drains: list[tuple[float, int]] = field(default_factory=list)
    """Pairs of a time and a stamp: by then the generations below that stamp will have drained."""
    switched: set[str] = field(default_factory=set)
    """The platforms that have reported that they let traffic into the live generation."""
    faults: dict[str, str] = field(default_factory=dict)
    """The fault that each other platform has reported for its share."""
    agreement: dict[str, bool] = field(default_factory=dict)
    """Whether each platform that has reported has the head's copy of the live generation."""
    repair_at: float = 0.0
    """The earliest time at which a damaged copy may be replaced again."""
    refresh_at: float = 0.0
    refresh_pause: float = 0.0
    refresh_error: str = ""
    """When the tunnels' secrets and keys may be refreshed again, and why that has failed."""
    shortfall: str = ""
    """Which MTU keeps the running generation's tunnels open."""
    rollback_error: str = ""
    """Why a change that was not confirmed in time has yet to go back."""
    discards: set[Discard] = field(default_factory=set)
    """The changes of earlier terms that an event has named."""


class ParticipantState(Struct):
    """What only a platform after the head keeps. `participant.py` owns it."""

    rejected_cause: str = ""
    """Why the generation that came with the last decision was not taken."""
    owes_report: bool = False
    last_report: Report | None = None
    discards: tuple[Discard, ...] = ()
    """What the present term has undone here. Every Report tells of it."""


class Service(Struct, eq=False):
    """One service on one platform. Hooks may read `key`, `phase` and `record`; the rest is private.

    Only the record outlasts a restart. `signald.service` explains its fields, and the floor.
    """

    record: Record
    phase: Phase
    disk: DiskState
    floor: int = 0
    """No Prepare at or below this stamp is accepted."""
    attempt: Attempt | None = None
    successor: Term | None = None
    """A term above the record's, which takes effect once the head has answered its requests."""
    history_at: object = None
    """The generation and the replicas for which missing revisions were last fetched."""
    timers: TimerState = field(default_factory=TimerState)
    share: ShareState = field(default_factory=ShareState)
    at_head: HeadState = field(default_factory=HeadState)
    participant: ParticipantState = field(default_factory=ParticipantState)

    @property
    def key(self) -> ServiceKey:
        return self.record.key

    @property
    def term(self) -> Term | None:
        """The highest term that this platform has seen."""
        return self.successor or self.record.term

    @property
    def may_speak(self) -> bool:
        """Whether a coordinator's decision may be told. A promoted one's must be on disk first."""
        record, saved = self.record, self.disk.saved
        is_stored = not record.term or saved.order[:2] == record.order[:2]
        return is_stored and not self.successor

    @property
    def job(self) -> Job:
        """The request that the head is serving."""
        return self.at_head.jobs[0]

    @property
    def running(self) -> Fpr | None:
        """The route that is in force, if there is one."""
        current = self.record.current
        return current.fpr if current else None

    @property
    def routes(self) -> list[Fpr]:
        """The route that is in force, and the one that is about to be."""
        coming = (each.fpr for each in self.at_head.jobs[:2] if not each.is_dry_run)
        return [each for each in (self.running, *coming) if each]

    @property
    def is_unsettled(self) -> bool:
        """Whether something is yet to be confirmed, loaded, saved or removed, and needs retries."""
        record = self.record
        return bool(
            record.pending
            or self.share.refusals
            or self.disk.saved is not record
            or len(record.generations) > (record.current is not None)
            or (record.keep_from < record.decided and record.generations)
            or (record.term and record.generations and record.term != record.decided_term)
        )

    def change(self, **fields: Any) -> None:
        """Replaces the record. It is immutable, so `is` tells whether it needs to be saved."""
        self.record = structs.replace(self.record, **fields)

    def kept(self, keep_from: int, live: int) -> tuple[Generation, ...]:
        """Returns the generations that stay under a decision with these stamps."""
        return tuple(e for e in self.record.generations if e.stamp >= keep_from or e.stamp == live)

    def is_discarded(self, generation: Generation) -> bool:
        """Whether an earlier term made it after the one that the present term has taken over."""
        record = self.record
        return generation.stamp > record.live and rank(generation.term) < rank(record.decided_term)

    def hold(self, generation: Generation) -> None:
        """Adds a generation to the record, so that the reconciler loads it and keeps it."""
        if self.record.generation(generation.stamp) is None:
            held = sorted((*self.record.generations, generation), key=lambda each: each.stamp)
            record, first = self.record, held[-1].fpr.fpros[0].platform
            head = first if first.name == record.coordinator else record.head
            self.change(generations=tuple(held), head=head, heirs=record.heirs_with(generation))


def other_heads(generation: Generation, me: str) -> tuple[Platform, ...]:
    """Returns the other replicas of the first stage. Each lets traffic in once it is told."""
    return tuple([each for each in generation.members[0] if each.name != me])


def other_ends(generation: Generation, me: str) -> tuple[Platform, ...]:
    """Returns the other platforms at which traffic gets in: the head's replicas, and the tails."""
    members = generation.members
    return other_heads(generation, me) + (members[-1] if len(members) > 1 else ())


def participants(generations: Iterable[Generation], me: str) -> tuple[Platform, ...]:
    """Returns each other platform that has any of these generations, once."""
    routes = (each.platforms for each in generations)
    return tuple({e.name: e for route in routes for e in route if e.name != me}.values())
