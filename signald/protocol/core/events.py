"""The events that act on a service. The table in `signald.service` says what each does."""

from typing import Any

from msgspec import Struct

from flowsig.check.worker.pool import Ruling
from flowsig.fpr.moves import Moved
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Fpr, Platform, PublicKey, Stage, Term
from flowsig.nslp.nni import DnsName, Record, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import Remark
from signald.protocol.core.state import Job


class Event(Struct):
    """Something that has happened to a service."""


# The steps of a request at the head.


class Queued(Event):
    """A request has joined the service's queue."""


class Asked(Event):
    """The next request's turn has come."""

    job: Job


class Routed(Event):
    """The routing helper has answered with a complete FPR, or with the cause why there is none."""

    job: Job
    result: Fpr | str


class Hashed(Event):
    """The FPR's passwords have been replaced with their hashes."""

    fpr: Fpr


class Reviewed(Event):
    """The PMs that the request changes have been read. There is a cause if it is refused."""

    fpr: Fpr
    cause: str
    premises: tuple[Premise, ...] = ()
    moved: tuple[Moved, ...] = ()


class Checked(Event):
    """flowcheck has ruled on the FPR's expectations."""

    fpr: Fpr
    ruling: Ruling


class Keyed(Event):
    """The platforms have told their keys and MTUs, unless there is a cause, and one to blame."""

    fpr: Fpr
    keys: tuple[PublicKey, ...]
    cause: str = ""
    platform: str = ""
    shortfall: str = ""
    stages: tuple[Stage, ...] = ()
    without_moves: tuple[str, ...] = ()
    """The platforms that cannot move flows."""


class Judged(Event):
    """The platforms have answered a dry run. If one would refuse, there is its name and a cause."""

    remarks: tuple[Remark, ...]
    cause: str = ""
    platform: str = ""


class Tallied(Event):
    """The vote of this platform and of all that it asked is known."""

    vote: Vote


class Written(Event):
    """The head's decision is on disk, unless there is a cause."""

    cause: str


class Settled(Event):
    """All that the reply waits for has been confirmed, or the time for that is up."""


class Drained(Event):
    """The packets that were under way in an old generation have had time to leave."""


# A change of the coordinator.


class TermHeard(Event):
    """Another platform has told of a term that may be higher than any known here."""

    term: Term


class Succeeded(Event):
    """A higher term takes effect here."""


class Promoted(Event):
    """This platform begins a term, with this record."""

    record: Record


# From other platforms.


class Heard(Event):
    """An NNI message has come. The table knows this event by the message's class."""

    sender: Platform
    message: Any


class Lost(Event):
    """Another platform cannot be reached."""

    platform: Platform
    cause: str


# From this platform's controller, DNS and disk.


class ControllerAnswered(Event):
    """The platform controller has loaded, activated or removed a share, or has refused to."""

    request: api.Prepare | api.Activate | api.Remove
    reply: api.Reply


class LoadCancelled(Event):
    """A share that had to wait for a compilation is no longer wanted, or cannot be loaded now."""


class ControllerChanged(Event):
    """The platform controller has gone away, or is back and has listed its shares."""


class HealthChanged(Event):
    """The live share has failed, or works again if there is no cause."""

    cause: str


class DnsUpdated(Event):
    """DNS has exactly these names for the service, unless there is a cause."""

    names: tuple[DnsName, ...]
    cause: str


class Saved(Event):
    """A record that was written in the background is on disk, unless there is a cause."""

    record: Record
    cause: str


# From the timers.


class Tick(Event):
    """A deadline has come."""


class Repair(Event):
    """It is time to repeat what has not been confirmed."""
