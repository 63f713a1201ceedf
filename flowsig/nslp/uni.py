"""The Service-UNI: what an operator asks of a platform, and the reply."""

import re
from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec.structs import replace

from flowsig.nslp.model import (
    ChangeNote,
    Folder,
    Fpr,
    NamedSet,
    Owner,
    Platform,
    ServiceKey,
    Unconfirmed,
)
from flowsig.nslp.wire import Object, Tag
from flowsig.text import quoted

API_PORT = 50001
MAX_TIMEOUT_MS = 3_600_000
MAX_ID_LENGTH = 128
SET_TIMEOUT_MS = 60_000
MAX_CONFIRM_SECONDS = 86_400
MAX_STAYING = 100
"""The most services that the reply to a drain names."""
CAPTURE_END = 2**62
"""A position that no capture reaches."""
RELEASED = "its broker has deleted this service"
CANNOT_ENCRYPT = "its platform plugin does not say that it can encrypt"
NO_BORDER_KEY = "this host does not have the border's key"
"""The causes that brokers act on, so their wording is part of the protocol."""
BORDER_ID_TAKEN = "border-id-taken"


def misnamed_folder(name: str) -> str:
    """Returns what is wrong with a folder's name, or ""."""
    if re.fullmatch("[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        return ""
    return f"a folder's name has up to 64 of A-Z, a-z, 0-9, . _ and -, unlike {quoted(name)}"


class Request(Object, frozen=True, kw_only=True):
    """The base of all requests."""

    id: Annotated[str, Tag(1)] = ""
    """Unique to this request; the client fills it in. Sent again, it gets the first outcome."""
    timeout_ms: Annotated[int, Tag(2)] = 10_000
    """How long the client waits. The head gives up in time to say why."""

    is_for_admins: ClassVar[bool] = False
    """signald refuses it from a tenant."""
    is_audited: ClassVar[bool] = True
    """signald records it in the audit log. Only requests that change nothing may opt out."""


class ServiceRequest(Request, frozen=True, kw_only=True):
    """The base of the requests that name one service."""

    service: Annotated[str, Tag(3)]
    tenant: Annotated[str, Tag(4)]
    flow: Annotated[str, Tag(5)]
    head: Annotated[str, Tag(6)]
    """The head's control address."""


class SetupRequest(ServiceRequest, frozen=True, kw_only=True):
    """Sets a service up, or updates it. It goes to the head."""

    fpr: Annotated[Fpr, Tag(7)]
    expected: Annotated[int | None, Tag(8)] = None
    """Refuse unless this is the service's generation; 0 stands for no service."""
    drops_expectations: Annotated[bool, Tag(9, optional=True)] = False
    """Without it, an FPR that has no expectations takes over those in force."""
    owner: Annotated[Owner | None, Tag(10, optional=True)] = None
    """For brokers. Without it, a service keeps the owner that it has."""
    folder: Annotated[str | None, Tag(100, optional=True)] = None
    """The name of the folder that it comes from, or "". Without it, a service keeps its own."""
    confirm_seconds: Annotated[int, Tag(101)] = 0
    """Go back after so long, unless a ConfirmRequest comes first."""

    def following(self, current: Fpr | None) -> Fpr:
        """The FPR that is asked for, where `current` is in force."""
        fpr = self.fpr
        if current and fpr.sets:
            earlier = {each.name: each for each in current.sets}
            fpr = replace(fpr, sets=tuple(e.following(earlier.get(e.name)) for e in fpr.sets))
        if fpr.expectations or self.drops_expectations or not current:
            return fpr
        return replace(fpr, expectations=current.expectations) if current.expectations else fpr


class PlanRequest(SetupRequest, frozen=True, kw_only=True):
    """A dry run of a set-up. It is refused if that would be, and changes nothing."""

    is_audited = False

    batch: Annotated[int, Tag(102)] = 0
    """A random number. Earlier dry runs with the same one count as if they had been set up."""
    without: Annotated[tuple[ServiceKey, ...], Tag(103)] = ()
    """With `batch`: the running services that count as gone, since they are deleted or replaced."""


class DeleteRequest(ServiceRequest, frozen=True, kw_only=True):
    """Deletes a service. It goes to the head."""

    expected: Annotated[int | None, Tag(8)] = None
    releases: Annotated[bool, Tag(9, optional=True)] = False
    """For brokers: from now on the head refuses a set-up of this service that names an owner."""


class NotifyRequest(ServiceRequest, frozen=True, kw_only=True):
    """Sends a text along a service's route, to each platform's notify plugin."""

    text: Annotated[str, Tag(7)] = ""


class ListRequest(Request, frozen=True, kw_only=True):
    """The services that the platform has a part in, as far as the caller may see them."""

    is_audited = False

    with_routes: Annotated[bool, Tag(8, optional=True)] = False
    """Each that is in force comes with its FPR."""
    service: Annotated[str, Tag(100, optional=True)] = ""
    """Only those with this id."""
    with_deleted: Annotated[bool, Tag(101, optional=True)] = False
    """Also those that are deleted and still remembered, as `deleting`."""


class ShowRequest(Request, frozen=True, kw_only=True):
    """Every such service with this id, with its FPR and the state of each share."""

    is_audited = False

    service: Annotated[str, Tag(3)]
    owned_flow: Annotated[str, Tag(8)] = ""
    """For brokers: only the service with this flow, with its FPR and its owner but no shares."""


class EventsRequest(Request, frozen=True, kw_only=True):
    """What has happened lately on this platform, as far as the caller may see it."""

    is_audited = False

    service: Annotated[str, Tag(3)] = ""
    """Empty for all."""
    since: Annotated[int, Tag(8)] = 0
    """An earlier reply's `position`: only later events."""


class NamedRequest(Request, frozen=True, kw_only=True):
    """The base of the requests that find a service by its id."""

    service: Annotated[str, Tag(3)]
    tenant: Annotated[str, Tag(4)] = ""
    flow: Annotated[str, Tag(5)] = ""
    """Tenant and flow are needed only where several services have the id."""


class PmRequest(NamedRequest, frozen=True, kw_only=True):
    pm: Annotated[str, Tag(7)]


class CaptureRequest(PmRequest, frozen=True, kw_only=True):
    """A PM's capture, from whichever platform has the PM. Goes to the head."""

    since: Annotated[int, Tag(8)] = 0
    """An earlier reply's `position`: only later frames. Past the end, it gives no frame."""


class ObserveRequest(NamedRequest, frozen=True, kw_only=True):
    """A service's packets since the last request, as JSON lines in `text`. Goes to the head."""

    observer: Annotated[int, Tag(80)]
    """A random number that the client keeps for as long as it looks."""
    pattern: Annotated[str, Tag(81)] = ""


class ReadRequest(PmRequest, frozen=True, kw_only=True):
    """Reads one of a PM's handlers. Goes to the head."""

    is_audited = False

    handler: Annotated[str, Tag(8)]


class WriteRequest(PmRequest, frozen=True, kw_only=True):
    """Writes to one of a PM's handlers.

    If that changes its configuration, the head updates the service.
    """

    handler: Annotated[str, Tag(8)]
    value: Annotated[str, Tag(9)] = ""
    expected: Annotated[int | None, Tag(10)] = None
    """Refuse unless this is the service's generation."""


class SetUploadRequest(Request, frozen=True, kw_only=True):
    """A piece of a set's large part, ahead of a request that names it. Answered with `position`."""

    is_audited = False

    digest: Annotated[str, Tag(90)]
    total: Annotated[int, Tag(91)]
    offset: Annotated[int, Tag(92)] = 0
    data: Annotated[bytes, Tag(93)] = b""


class HistoryRequest(NamedRequest, frozen=True, kw_only=True):
    """A service's `revisions`, oldest first. Goes to the head, or to a replica of it."""

    is_audited = False


class RollbackRequest(NamedRequest, frozen=True, kw_only=True):
    """Makes a new generation with an earlier one's route. Goes to the head."""

    generation: Annotated[int, Tag(100)] = 0
    """0 for the one before the present one."""


class ConfirmRequest(NamedRequest, frozen=True, kw_only=True):
    """Keeps a change that would otherwise go back. Goes to the head."""


class SetRequest(NamedRequest, frozen=True, kw_only=True):
    """The base of the requests about a service's sets."""


class SetEdit(StrEnum):
    """What is done with a request's entries."""

    LOAD = "load"
    ADD = "add"
    REMOVE = "remove"


class SetChangeRequest(SetRequest, frozen=True, kw_only=True):
    """Changes one set, by an update that keeps the generation's number. Goes to the head."""

    edit: Annotated[SetEdit, Tag(90)]
    entries: Annotated[NamedSet, Tag(91)]
    """It has the name of the set that is to change."""


class SetShowRequest(SetRequest, frozen=True, kw_only=True):
    """A service's sets, or one of them with its large part."""

    is_audited = False

    set: Annotated[str, Tag(90)] = ""


class RecoverRequest(Request, frozen=True, kw_only=True):
    """Rebuilds a head's records from the other platforms. For administrators."""

    is_for_admins = True

    platforms: Annotated[tuple[Platform, ...], Tag(7)] = ()
    """Whom to ask besides those that the head knows."""


class ForgetRequest(Request, frozen=True, kw_only=True):
    """Gives up on a platform that is gone for good. For administrators."""

    is_for_admins = True

    platform: Annotated[str, Tag(7)]
    as_head: Annotated[bool, Tag(8)] = False
    """Remove the shares of the services that it heads, rather than stop waiting for it."""
    flow: Annotated[str, Tag(9)] = ""
    """With `as_head`: only those of the services with this flow."""


class PromoteRequest(Request, frozen=True, kw_only=True):
    """Makes this replica of a dead head the coordinator of its services. For administrators."""

    is_for_admins = True

    platform: Annotated[str, Tag(7)] = ""
    """Only the services that this platform coordinates."""
    alive: Annotated[tuple[str, ...], Tag(52)] = ()
    """A service is left alone if one of these is a replica of its head, and does not answer."""


class KeysRequest(Request, frozen=True, kw_only=True):
    """Lists a platform's public WireGuard keys, after any change. For administrators."""

    is_for_admins = True

    renews: Annotated[bool, Tag(7)] = False
    """Retire the keys of the tunnels within the domain. Their heads move them to new ones."""
    border: Annotated[str, Tag(8)] = ""
    """List only the key for borders at this address, and make it if there is none. With `renews`,
    retire that one instead, and make another."""


class DrainRequest(Request, frozen=True, kw_only=True):
    """Has a platform leave its traffic to its replicas. For administrators.

    Another platform that knows the named one refuses it, and gives that as the `coordinator`.
    """

    is_for_admins = True

    platform: Annotated[str, Tag(7)]
    undoes: Annotated[bool, Tag(8)] = False
    """Let it carry traffic again."""


class State(StrEnum):
    """How a service or a share is doing."""

    ACTIVE = "active"
    DEGRADED = "degraded"
    PREPARED = "prepared"
    """Loaded, and waiting for the head's decision."""
    DELETING = "deleting"
    """Deleted, but a platform has yet to confirm it."""


class Counter(Object, frozen=True):
    """One counter of a share or a PM."""

    name: Annotated[str, Tag(1)]
    value: Annotated[int, Tag(2)] = 0


class ReplicaRole(StrEnum):
    """What a replica does at the moment."""

    CARRYING = "carrying"
    STANDBY = "standby"
    DRAINED = "drained"
    """A standby that gets traffic only if no other replica can take it."""
    ABSENT = "absent"
    """It was out of reach when the generation was made, and does not have it."""


class ShareInfo(Object, frozen=True):
    """The state and the counters of one platform's share."""

    platform: Annotated[str, Tag(1)]
    state: Annotated[State, Tag(2)]
    cause: Annotated[str, Tag(3)] = ""
    hook: Annotated[str, Tag(4)] = ""
    counters: Annotated[tuple[Counter, ...], Tag(5)] = ()
    role: Annotated[ReplicaRole | None, Tag(6, optional=True)] = None
    """Only in a service with replicas."""
    lag_ms: Annotated[int | None, Tag(20, optional=True)] = None
    """How far its flow state is behind that of the replicas that carry traffic."""


class Protection(StrEnum):
    """What a tunnel withstands."""

    OPEN = "open"
    SEALED = "sealed"
    """Packets without its secret are dropped."""
    ENCRYPTED = "encrypted"
    """It is sealed, and goes through WireGuard."""


class TunnelInfo(Object, frozen=True):
    """How one tunnel of a service is protected."""

    platform: Annotated[str, Tag(1)]
    interface: Annotated[str, Tag(2)]
    peer: Annotated[str, Tag(3)]
    """The next platform, or the address of a border's other end."""
    protection: Annotated[Protection, Tag(4)]
    detail: Annotated[str, Tag(5)] = ""
    """Why it is open, or which WireGuard each end uses."""


class KeyInfo(Object, frozen=True):
    """One of a platform's WireGuard keys."""

    address: Annotated[str, Tag(1)]
    key: Annotated[str, Tag(2)]
    """The public key, in base64."""
    port: Annotated[int, Tag(3)]
    is_for_borders: Annotated[bool, Tag(4)] = False
    is_retired: Annotated[bool, Tag(5)] = False
    """It goes once no tunnel uses it."""
    tunnels: Annotated[int, Tag(6)] = 0


class ServiceInfo(Object, frozen=True):
    """What a platform says of one service."""

    key: Annotated[ServiceKey, Tag(1)]
    state: Annotated[State, Tag(2)]
    generation: Annotated[int, Tag(3)] = 0
    cause: Annotated[str, Tag(4)] = ""
    """Why it is degraded."""
    route: Annotated[tuple[Platform, ...], Tag(5)] = ()
    pending: Annotated[tuple[str, ...], Tag(6)] = ()
    """The platforms that have yet to confirm the head's last decision."""
    fpr: Annotated[Fpr | None, Tag(7)] = None
    shares: Annotated[tuple[ShareInfo, ...], Tag(8)] = ()
    """With `fpr`, in the reply to a ShowRequest only."""
    proved: Annotated[tuple[int, ...], Tag(9, optional=True)] = ()
    """The places, from 0, of the expectations of `fpr` that the head has proved."""
    owner: Annotated[Owner | None, Tag(10, optional=True)] = None
    """In the reply to a ShowRequest with `owned_flow` only."""
    tunnels: Annotated[tuple[TunnelInfo, ...], Tag(11, optional=True)] = ()
    """With `shares`."""
    coordinator: Annotated[Platform | None, Tag(40, optional=True)] = None
    """After a promotion: the platform that takes its requests."""
    folder: Annotated[str, Tag(100, optional=True)] = ""
    """The folder that it was applied from. Another caller's is followed by whose it is."""
    unconfirmed: Annotated[Unconfirmed | None, Tag(101, optional=True)] = None


class Revision(Object, frozen=True):
    """One entry of a service's history: a generation, or the deletion that ended it."""

    generation: Annotated[int, Tag(1)]
    note: Annotated[ChangeNote, Tag(2)]
    is_deletion: Annotated[bool, Tag(3)] = False
    fpr: Annotated[Fpr | None, Tag(4)] = None
    """As it last ran. One with passwords in the clear, which 2b4f961 stored, is not kept."""
    amended: Annotated[ChangeNote | None, Tag(5)] = None
    """Of the last change of a set while it ran."""
    by_admin: Annotated[bool, Tag(6)] = False
    folder: Annotated[Folder | None, Tag(7)] = None


class Remark(Object, frozen=True):
    """What one platform has to say."""

    platform: Annotated[str, Tag(1)]
    text: Annotated[str, Tag(2)] = ""


class EventKind(StrEnum):
    """What has happened."""

    SET_UP = "set-up"
    UPDATED = "updated"
    DELETED = "deleted"
    REFUSED = "refused"
    DEGRADED = "degraded"
    RECOVERED = "recovered"
    FAILOVER = "failover"
    PLATFORM_LOST = "platform-lost"
    PLATFORM_BACK = "platform-back"
    PROMOTED = "promoted"
    DISCARDED = "discarded"
    DOWN = "down"
    UP = "up"
    CONFIRMED = "confirmed"
    ROLLED_BACK = "rolled-back"
    MISSED = "missed"
    """Stands in for events that were not kept, or could not be fetched."""


class Event(Object, frozen=True):
    """One entry of a platform's list of events."""

    time: Annotated[int, Tag(1)]
    """Microseconds since 1970, by the platform's clock."""
    kind: Annotated[EventKind, Tag(2)]
    service: Annotated[str, Tag(3)] = ""
    tenant: Annotated[str, Tag(4)] = ""
    flow: Annotated[str, Tag(5)] = ""
    generation: Annotated[int, Tag(6)] = 0
    platform: Annotated[str, Tag(7)] = ""
    """The one that refused, was lost or is back."""
    text: Annotated[str, Tag(8)] = ""
    by: Annotated[str, Tag(9)] = ""
    """Who asked for it."""


class Outcome(StrEnum):
    """How a request has ended."""

    DONE = "done"
    UNCHANGED = "unchanged"
    """A success with nothing to do: the service stood as asked, or was absent already."""
    REFUSED = "refused"
    """Nothing has changed."""
    UNKNOWN = "unknown"
    """No answer came: from the head, or from the platform whose PM's state was written to."""


class Reply(Object, frozen=True):
    """The answer to any request. Only the fields that the request bears on are set."""

    id: Annotated[str, Tag(1)]
    outcome: Annotated[Outcome, Tag(2)]
    platform: Annotated[str, Tag(3)] = ""
    """The one that refused or could not be reached."""
    cause: Annotated[str, Tag(4)] = ""
    generation: Annotated[int, Tag(5)] = 0
    remarks: Annotated[tuple[Remark, ...], Tag(6)] = ()
    """Notes on a set-up, such as a bypassed PM; or the platforms' answers to a Notify."""
    pending: Annotated[tuple[str, ...], Tag(7)] = ()
    """The platforms that the head will go on telling."""
    services: Annotated[tuple[ServiceInfo, ...], Tag(8)] = ()
    pcap: Annotated[bytes, Tag(9)] = b""
    replaced: Annotated[int, Tag(10)] = 0
    """The generation that an update replaced. Numbers go on after a deletion, so none recurs."""
    text: Annotated[str, Tag(11)] = ""
    """What a handler gave."""
    position: Annotated[int, Tag(12)] = 0
    """Where the capture, or the list of events, ends now."""
    events: Annotated[tuple[Event, ...], Tag(13)] = ()
    keys: Annotated[tuple[KeyInfo, ...], Tag(14)] = ()
    coordinator: Annotated[Platform | None, Tag(40, optional=True)] = None
    """With a refusal: the promoted platform to which the request must go."""
    code: Annotated[str, Tag(70, optional=True)] = ""
    """With a refusal, for programs: `border-id-taken` if another service has a border's id."""
    sets: Annotated[tuple[NamedSet, ...], Tag(90, optional=True)] = ()
    revisions: Annotated[tuple[Revision, ...], Tag(100, optional=True)] = ()
    unconfirmed: Annotated[Unconfirmed | None, Tag(101, optional=True)] = None
    """The service goes back unless it is confirmed."""

    @property
    def ok(self) -> bool:
        return self.outcome in (Outcome.DONE, Outcome.UNCHANGED)


TYPES: dict[int, type[Object]] = {
    1: Reply,
    2: SetupRequest,
    3: DeleteRequest,
    4: NotifyRequest,
    5: ListRequest,
    6: ShowRequest,
    7: CaptureRequest,
    8: RecoverRequest,
    9: ForgetRequest,
    10: ReadRequest,
    11: WriteRequest,
    12: EventsRequest,
    13: KeysRequest,
    14: PromoteRequest,
    15: DrainRequest,
    20: SetUploadRequest,
    21: SetChangeRequest,
    22: SetShowRequest,
    24: ObserveRequest,
    25: PlanRequest,
    26: HistoryRequest,
    27: RollbackRequest,
    28: ConfirmRequest,
}
"""The messages by their number in the header. Numbers from 64 on are the Internal-NNI's."""
