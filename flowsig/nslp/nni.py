"""The Internal-NNI: what platforms say to each other. Any of it may be lost, late or repeated."""

from enum import StrEnum
from typing import Annotated

from flowsig.nslp.model import Generation, Outlet, Platform, PublicKey, ServiceKey, Term, rank
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import Counter, Remark, Revision
from flowsig.nslp.wire import Object, Tag

MAX_HEIRS = 32


class Prepare(Object, frozen=True):
    """Asks a platform to load its share of a generation. Answered by a Vote."""

    generation: Annotated[Generation, Tag(1)]
    timeout_ms: Annotated[int, Tag(2)]
    """How long the sender waits for the vote."""
    premises: Annotated[tuple[Premise, ...], Tag(3, optional=True)] = ()
    direct: Annotated[bool, Tag(4, optional=True)] = False
    """The head asks each platform itself. Without it, the receiver must ask the next one."""

    @property
    def key(self) -> ServiceKey:
        return self.generation.key


class Objection(StrEnum):
    """Why a platform votes against a generation."""

    NONE = "none"
    REFUSED = "refused"
    SILENT = "silent"
    TUNNEL_ID_TAKEN = "tunnel-id-taken"
    STALE = "stale"


class Vote(Object, frozen=True):
    """Speaks for the sender, and for all that it has asked in turn."""

    key: Annotated[ServiceKey, Tag(1)]
    stamp: Annotated[int, Tag(2)]
    objection: Annotated[Objection, Tag(3)] = Objection.NONE
    platform: Annotated[str, Tag(4)] = ""
    cause: Annotated[str, Tag(5)] = ""
    floor: Annotated[int, Tag(6)] = 0
    """With `stale`: the stamp that a new generation must exceed."""
    remarks: Annotated[tuple[Remark, ...], Tag(7)] = ()
    is_current: Annotated[bool, Tag(8, optional=True)] = False
    """The sender is later than 2b4f961: it tests premises, and takes a direct Prepare."""
    outdated: Annotated[str, Tag(9, optional=True)] = ""
    """With a yes: the first of the platforms that it speaks for that is not current."""
    code: Annotated[str, Tag(70, optional=True)] = ""
    """With a refusal: the `code` for the operator's reply."""
    cannot_seal: Annotated[str, Tag(12, optional=True)] = ""
    """With a yes: the first of those platforms that would ignore the tunnels' secrets."""


class Abort(Object, frozen=True):
    """From the head: this generation was never committed. Answered by a Report."""

    key: Annotated[ServiceKey, Tag(1)]
    stamp: Annotated[int, Tag(2)]
    term: Annotated[Term | None, Tag(40)] = None


class Decision(Object, frozen=True):
    """From the head: commits, retires or deletes, by stating what holds. Answered by a Report."""

    key: Annotated[ServiceKey, Tag(1)]
    decided: Annotated[int, Tag(2)]
    """The decision's own stamp. The higher one wins."""
    live: Annotated[int, Tag(3)] = 0
    """The committed generation; 0 if the service is deleted."""
    keep_from: Annotated[int, Tag(4)] = 0
    """Generations below this stamp go, except the live one."""
    number: Annotated[int, Tag(5)] = 0
    generation: Annotated[Generation | None, Tag(6)] = None
    """The live one, for a platform that has reported that it lacks it."""
    awaited: Annotated[bool, Tag(7)] = False
    """An operator waits for the Report."""
    term: Annotated[Term | None, Tag(40)] = None
    former_heads: Annotated[tuple[Platform, ...], Tag(51, optional=True)] = ()
    """Replicas of the head that lack the live generation, and may still have an earlier one."""


class Superseded(Object, frozen=True):
    """Answers a message of an earlier term, which is not obeyed."""

    key: Annotated[ServiceKey, Tag(1)]
    term: Annotated[Term, Tag(2)]


class Discard(Object, frozen=True):
    """A committed change that a later term has not taken over."""

    term: Annotated[int, Tag(1)]
    coordinator: Annotated[str, Tag(2)]
    generation: Annotated[int, Tag(3)] = 0
    is_deletion: Annotated[bool, Tag(4)] = False


class Holding(Object, frozen=True):
    """A generation that a platform has."""

    stamp: Annotated[int, Tag(1)]
    epoch: Annotated[int, Tag(2)]
    digest: Annotated[bytes, Tag(3, optional=True)] = b""
    """The first 8 bytes of the SHA-256 of the encoded generation."""


class Report(Object, frozen=True):
    """To the head: where a platform stands. It confirms, asks, or tells of a fault."""

    key: Annotated[ServiceKey, Tag(1)]
    decided: Annotated[int, Tag(2)] = 0
    keep_from: Annotated[int, Tag(3)] = 0
    floor: Annotated[int, Tag(4)] = 0
    """No Prepare at or below this stamp will be accepted."""
    holdings: Annotated[tuple[Holding, ...], Tag(5)] = ()
    serving: Annotated[bool, Tag(6)] = False
    """The live generation's entries are open."""
    done: Annotated[bool, Tag(7)] = False
    """Both the kernel and the disk are as this report says."""
    fault: Annotated[str, Tag(8)] = ""
    term: Annotated[Term | None, Tag(40)] = None
    is_outdated: Annotated[bool, Tag(41)] = False
    """`decided` is of an earlier term."""
    discards: Annotated[tuple[Discard, ...], Tag(42)] = ()


class Abilities(Object, frozen=True):
    """How a platform can protect tunnels. The first release sends none, and can do neither."""

    seals: Annotated[bool, Tag(1)] = False
    encrypts: Annotated[bool, Tag(2)] = False
    keys: Annotated[tuple[str, ...], Tag(3)] = ()
    """Its current public keys. A generation that has another is due for renewal."""
    replicates: Annotated[bool, Tag(4, optional=True)] = False
    """It takes a generation that has stages."""
    moves_flows: Annotated[bool, Tag(50, optional=True)] = False
    """It heeds a generation's moves."""
    has_sets: Annotated[bool, Tag(90, optional=True)] = False
    """It takes a route that has sets."""
    has_dry_runs: Annotated[bool, Tag(100, optional=True)] = False
    """Its controller can judge a share without loading it."""


class Digest(Object, frozen=True):
    """Sums up the services that two platforms have in common. Also the sign of life."""

    instance: Annotated[int, Tag(1)]
    """New with each start of signald."""
    buckets: Annotated[bytes, Tag(2)] = b""
    trouble: Annotated[str, Tag(3)] = ""
    """What ails the platform as a whole."""
    contents: Annotated[bytes, Tag(4, optional=True)] = b""
    """Like `buckets`, of the live generations' digests. If it is absent, none are compared."""
    abilities: Annotated[Abilities | None, Tag(8, optional=True)] = None


class Offer(Object, frozen=True):
    """From a neighbour whose digest differs: a committed generation that the receiver may lack."""

    generation: Annotated[Generation, Tag(1)]

    @property
    def key(self) -> ServiceKey:
        return self.generation.key


class Notify(Object, frozen=True):
    """Travels the route in either direction. Answered by Notified."""

    id: Annotated[int, Tag(1)]
    key: Annotated[ServiceKey, Tag(2)]
    origin: Annotated[str, Tag(3)]
    timeout_ms: Annotated[int, Tag(4)]
    upstream: Annotated[bool, Tag(5)] = False
    text: Annotated[str, Tag(6)] = ""


class Notified(Object, frozen=True):
    """The platforms' answers to a Notify."""

    id: Annotated[int, Tag(1)]
    remarks: Annotated[tuple[Remark, ...], Tag(2)] = ()
    platform: Annotated[str, Tag(3)] = ""
    cause: Annotated[str, Tag(4)] = ""
    """Why the Notify failed at `platform`."""


class DryRun(Object, frozen=True):
    """A generation that a platform is to judge as it would a Prepare, without loading it."""

    generation: Annotated[Generation, Tag(1)]
    timeout_ms: Annotated[int, Tag(2)]
    premises: Annotated[tuple[Premise, ...], Tag(3)] = ()
    batch: Annotated[int, Tag(4)] = 0
    without: Annotated[tuple[ServiceKey, ...], Tag(5)] = ()
    """This and `batch` are the PlanRequest's."""


class Inspect(Object, frozen=True):
    """From the head: asks for a share's counters or, with `pm`, for a capture or a handler."""

    id: Annotated[int, Tag(1)]
    key: Annotated[ServiceKey, Tag(2)]
    stamp: Annotated[int, Tag(3)]
    pm: Annotated[str, Tag(4)] = ""
    since: Annotated[int, Tag(5)] = 0
    handler: Annotated[str, Tag(6)] = ""
    value: Annotated[str | None, Tag(7)] = None
    """To be written to the handler, which acts on the PM's state."""
    addresses: Annotated[tuple[str, ...], Tag(8, optional=True)] = ()
    """With the stamp 0, which no share has: asks for the current public key of each."""
    outlets: Annotated[tuple[Outlet, ...], Tag(9, optional=True)] = ()
    """With the stamp 0: asks for the MTU of each."""
    observer: Annotated[int, Tag(80, optional=True)] = 0
    """Asks for the packets that this observer has not seen yet, in `text`."""
    pattern: Annotated[str, Tag(81, optional=True)] = ""
    dry_run: Annotated[DryRun | None, Tag(100, optional=True)] = None
    """With the stamp 0: asks why it would be refused. 2b4f961 answers without `abilities`."""


class Inspection(Object, frozen=True):
    """The answer to an Inspect."""

    id: Annotated[int, Tag(1)]
    cause: Annotated[str, Tag(2)] = ""
    hook: Annotated[str, Tag(3)] = ""
    counters: Annotated[tuple[Counter, ...], Tag(4)] = ()
    pcap: Annotated[bytes, Tag(5)] = b""
    position: Annotated[int, Tag(6)] = 0
    text: Annotated[str, Tag(7)] = ""
    """What a handler gave. With counters: which WireGuard the share uses, if any."""
    abilities: Annotated[Abilities | None, Tag(8, optional=True)] = None
    keys: Annotated[tuple[PublicKey, ...], Tag(9, optional=True)] = ()
    mtus: Annotated[tuple[int, ...], Tag(10, optional=True)] = ()
    """In the order of the outlets, and 0 for one that is unknown."""
    carrying: Annotated[tuple[str, ...], Tag(11, optional=True)] = ()
    """With counters: the replicas that traffic goes through, as this platform sees it."""
    lag_ms: Annotated[int | None, Tag(20, optional=True)] = None
    """With counters: how far its flow state is behind that of the replicas with traffic."""
    is_broken: Annotated[bool, Tag(40, optional=True)] = False
    """It knows of no whole path, so `carrying` may be out of date."""
    is_drained: Annotated[bool, Tag(50, optional=True)] = False
    """With counters: it leaves the traffic to other replicas."""
    notes: Annotated[tuple[str, ...], Tag(100, optional=True)] = ()
    """After a dry run: what the operator should hear."""


class SetFetch(Object, frozen=True):
    """Asks any platform of a route for a piece of a set's large part. Answered by a SetPiece."""

    id: Annotated[int, Tag(1)]
    digest: Annotated[str, Tag(2)]
    offset: Annotated[int, Tag(3)] = 0


class SetPiece(Object, frozen=True):
    """The answer to a SetFetch. It is empty if the platform lacks that part."""

    id: Annotated[int, Tag(1)]
    total: Annotated[int, Tag(2)] = 0
    data: Annotated[bytes, Tag(3)] = b""


class HistoryFetch(Object, frozen=True):
    """Asks another replica of the head for revisions. Answered by a HistoryPage."""

    id: Annotated[int, Tag(1)]
    key: Annotated[ServiceKey, Tag(2)]
    known: Annotated[tuple[int, ...], Tag(3)] = ()
    """The times of those that the sender has."""


class HistoryPage(Object, frozen=True):
    """Some of the revisions that were asked for. It is empty if there are no more."""

    id: Annotated[int, Tag(1)]
    revisions: Annotated[tuple[Revision, ...], Tag(2)] = ()


class DnsName(Object, frozen=True):
    """A DNS record that a platform has published for a service."""

    hostname: Annotated[str, Tag(1)]
    address: Annotated[str, Tag(2)]
    ttl: Annotated[int, Tag(3)]


class Record(Object, frozen=True):
    """All that a platform knows of a service. This is also what it stores."""

    key: Annotated[ServiceKey, Tag(1)]
    head: Annotated[Platform, Tag(2)]
    generations: Annotated[tuple[Generation, ...], Tag(3)] = ()
    """Those that are loaded here or should be, oldest first."""
    decided: Annotated[int, Tag(4)] = 0
    live: Annotated[int, Tag(5)] = 0
    keep_from: Annotated[int, Tag(6)] = 0
    number: Annotated[int, Tag(7)] = 0
    pending: Annotated[tuple[Platform, ...], Tag(8)] = ()
    """At the head: who has yet to confirm the decision."""
    asked: Annotated[bytes, Tag(9)] = b""
    """At the head: a hash of the FPR as it was asked for, before a routing helper completed it."""
    unverified: Annotated[bool, Tag(10)] = False
    """At the head: it came from a backup, and may be out of date."""
    published: Annotated[tuple[DnsName, ...], Tag(11)] = ()
    """What this platform has put into DNS for the service, or may have."""
    is_released: Annotated[bool, Tag(12, optional=True)] = False
    """At the head: its broker has deleted it, so a broker that still wants it is out of date."""
    term: Annotated[Term | None, Tag(40)] = None
    """The highest that this platform has seen. `head` is then its coordinator."""
    decided_term: Annotated[Term | None, Tag(41)] = None
    """The term of the decision."""
    heirs: Annotated[tuple[str, ...], Tag(42, optional=True)] = ()
    """The platforms that have been replicas of its head."""
    presumed_dead: Annotated[tuple[str, ...], Tag(50, optional=True)] = ()
    """At the head: the replicas that an administrator has given up, until they are heard again."""
    former_heads: Annotated[tuple[Platform, ...], Tag(51, optional=True)] = ()
    """Those of the latest Decision. A replica that is promoted goes on telling them."""
    earlier_sets: Annotated[tuple[str, ...], Tag(100, optional=True)] = ()
    """The digests of the large parts of sets that an update last replaced, kept for a rollback."""

    @property
    def coordinator(self) -> str:
        return self.term.coordinator.name if self.term else self.key.head

    @property
    def order(self) -> tuple[tuple[int, str], int, int]:
        """Of two records, the one with the higher order has the later decision."""
        return rank(self.decided_term), self.decided, self.keep_from

    def may_lead(self, platform: str) -> bool:
        return platform in (self.key.head, self.coordinator, *self.heirs)

    def heirs_with(self, generation: Generation | None) -> tuple[str, ...]:
        """Returns `heirs` as it is once this generation is held."""
        if generation is None or not generation.stages:
            return self.heirs
        new = [each.name for each in generation.fpr.heads if each.name != self.key.head]
        return (*(each for each in self.heirs if each not in new), *new)[-MAX_HEIRS:]

    def generation(self, stamp: int) -> Generation | None:
        for generation in self.generations:
            if generation.stamp == stamp:
                return generation
        return None

    @property
    def current(self) -> Generation | None:
        return self.generation(self.live)


class Recall(Object, frozen=True):
    """Asks for the records of the services that the sender may coordinate, a page at a time."""

    id: Annotated[int, Tag(1)]
    after: Annotated[ServiceKey | None, Tag(2)] = None


class Recollection(Object, frozen=True):
    """One page of records, in answer to a Recall."""

    id: Annotated[int, Tag(1)]
    records: Annotated[tuple[Record, ...], Tag(2)] = ()
    more: Annotated[bool, Tag(3)] = False
