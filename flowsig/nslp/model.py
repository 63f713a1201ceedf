"""The flow-processing route (FPR): what an operator asks the platforms to do."""

from enum import StrEnum
from functools import cached_property
from typing import Annotated, Self

import msgspec

from flowsig.nslp.wire import Object, Tag

DEFAULT_DNS_TTL = 60
BEST_EFFORT = "best-effort"
DEFAULT_HEARTBEAT_MS = 20
HEARTBEATS_MS = range(5, 1001)
MAX_REPLICAS = 8
"""The most platforms of one stage that are loaded at a time."""


class Direction(StrEnum):
    """Which way forward traffic crosses an interface."""

    INGRESS = "ingress"
    EGRESS = "egress"


class Interface(Object, frozen=True):
    """An external interface (a NIC and one of its addresses) or a port of a PM."""

    name: Annotated[str, Tag(1)]
    nic: Annotated[str, Tag(2)]
    direction: Annotated[Direction, Tag(3)]
    address: Annotated[str, Tag(4)] = ""
    """External interfaces only; in its canonical spelling."""
    number: Annotated[int, Tag(5)] = 0
    """Ports only."""
    config: Annotated[str, Tag(6)] = ""

    @property
    def is_wire(self) -> bool:
        return "WIRE" in (word.strip().upper() for word in self.config.split(","))


class Pm(Object, frozen=True, dict=True):
    """A processing module: one middlebox."""

    name: Annotated[str, Tag(1)]
    type: Annotated[str, Tag(2)]
    ports: Annotated[tuple[Interface, ...], Tag(3)] = ()
    config: Annotated[str, Tag(4)] = ""
    image: Annotated[str, Tag(5)] = ""
    required: Annotated[bool, Tag(6)] = True
    constraints: Annotated[tuple[str, ...], Tag(7)] = ()
    """Each is `key=value`."""


class Connection(Object, frozen=True):
    """Packets go from `source` to `target`: through `pm` if one is named, else along a wire."""

    name: Annotated[str, Tag(1)]
    source: Annotated[str, Tag(2)]
    target: Annotated[str, Tag(3)]
    pm: Annotated[str, Tag(4)] = ""


class ActionKind(StrEnum):
    """The kinds of action. `flowsig.fpr.actions` declares what each takes."""

    TUN_DOWNSTREAM = "tun-downstream"
    TUN_UPSTREAM = "tun-upstream"
    TUN_BORDER = "tun-border"
    FILTER = "filter"
    FORWARD = "forward"
    REDIRECT = "redirect"
    REROUTE = "reroute"
    ATTRACT_DNS = "attract-dns"
    FLOATING = "floating"
    ANNOUNCE = "announce"
    CHECK = "check"


class Action(Object, frozen=True):
    """Something done at one of the platform's external interfaces."""

    name: Annotated[str, Tag(1)]
    kind: Annotated[ActionKind, Tag(2)]
    interface: Annotated[str, Tag(3)]
    peer_action: Annotated[str, Tag(4)] = ""
    """Tunnels: the action at the other end."""
    other_interface: Annotated[str, Tag(5)] = ""
    """Tunnels: the interface at the other end. Reroute: the other egress."""
    pattern: Annotated[str, Tag(6)] = ""
    """Filter and reroute."""
    address: Annotated[str, Tag(7)] = ""
    """Forward: the next hop. Redirect: the new destination. Border: the tunnel's other end.
    Floating: the address that moves. Check: the address that must answer."""
    port: Annotated[int, Tag(8)] = 0
    """Redirect: the new destination port; 0 keeps the packet's."""
    hostname: Annotated[str, Tag(9)] = ""
    ttl: Annotated[int, Tag(10)] = 0
    """Attract-DNS: seconds."""
    tunnel_id: Annotated[int, Tag(11)] = 0
    """Border: the tunnel id, the same in every generation."""
    encrypt: Annotated[bool, Tag(12)] = False
    """Tun-downstream: the tunnel goes through WireGuard."""
    secret: Annotated[str, Tag(13)] = ""
    """Border: 16 hexadecimal digits that both domains know. Replies have a fingerprint instead."""
    is_open: Annotated[bool, Tag(14, optional=True)] = False
    """Border: it is meant to have no secret."""
    own_key: Annotated[str, Tag(15)] = ""
    peer_key: Annotated[str, Tag(16)] = ""
    """Border: with the public keys of both ends, in base64, it goes through WireGuard."""
    peer_port: Annotated[int, Tag(17)] = 0
    """Border: the UDP port of `peer_key`."""
    prefix: Annotated[str, Tag(30)] = ""
    """Announce: what routers are to send to the interface."""


class Platform(Object, frozen=True, dict=True):
    """Who a platform is, and where its Internal-NNI listens."""

    name: Annotated[str, Tag(1)]
    address: Annotated[str, Tag(2)]
    port: Annotated[int, Tag(3)]


class Fpro(Object, frozen=True, dict=True):
    """One platform's part of a route."""

    platform: Annotated[Platform, Tag(1)]
    interfaces: Annotated[tuple[Interface, ...], Tag(2)] = ()
    """The external interfaces. A PM holds its own ports."""
    pms: Annotated[tuple[Pm, ...], Tag(3)] = ()
    connections: Annotated[tuple[Connection, ...], Tag(4)] = ()
    actions: Annotated[tuple[Action, ...], Tag(5)] = ()

    def interface(self, name: str) -> Interface:
        return next(each for each in self.interfaces if each.name == name)

    def actions_of(self, kind: ActionKind) -> tuple[Action, ...]:
        return self._actions_by_kind.get(kind, ())

    @cached_property
    def _actions_by_kind(self) -> dict[ActionKind, tuple[Action, ...]]:
        kinds = {each.kind for each in self.actions}
        return {kind: tuple([e for e in self.actions if e.kind is kind]) for kind in kinds}


class Standby(Object, frozen=True):
    """A replica of one of the route's platforms. It has no tunnels of its own, but shares those."""

    replaces: Annotated[str, Tag(1)]
    fpro: Annotated[Fpro, Tag(2)]
    is_active: Annotated[bool, Tag(3)] = False
    """It carries a part of the flows beside that platform, rather than waiting for it to fail."""


class Demand(StrEnum):
    """What an expectation asks of the packets that match its pattern."""

    ALLOW = "allow"
    """Every such packet leaves by an egress."""
    DENY = "deny"
    """No such packet leaves by an egress."""
    CONNECT = "connect"
    """Every such SYN leads to a finished handshake."""
    KEEP = "keep"
    """Every such packet that leaves has the fields that it came with."""


class Expected(Object, frozen=True):
    """Something that must hold of a route. Its head refuses a generation that violates it."""

    demand: Annotated[Demand, Tag(1)]
    pattern: Annotated[str, Tag(2)]
    """The packets that it is about, as they come in."""
    fields: Annotated[tuple[str, ...], Tag(3)] = ()
    """Keep: the header fields."""
    interface: Annotated[str, Tag(4)] = ""
    """The external interface at which they come in, if not at every ingress."""
    best_effort: Annotated[bool, Tag(5, optional=True)] = False
    """Deny and keep: a change goes ahead even if this can be neither proved nor refuted."""

    @property
    def is_guard(self) -> bool:
        """Whether it says what must not happen, and so needs a proof unless it is `best_effort`."""
        return self.demand in (Demand.DENY, Demand.KEEP)

    def __str__(self) -> str:
        mark, where = BEST_EFFORT * self.best_effort, self.interface and f"from {self.interface}"
        words = (self.demand, mark, ",".join(self.fields), where, self.pattern)
        return " ".join(filter(None, words))


class NamedSet(Object, frozen=True):
    """Addresses or ports that patterns name as `@NAME`: a large part, and a few changes to it."""

    name: Annotated[str, Tag(1)]
    size: Annotated[int, Tag(2)] = 0
    """How many separate ranges it has. The head works this and `has_ports` out."""
    has_ports: Annotated[bool, Tag(3)] = False
    digest: Annotated[str, Tag(4)] = ""
    """The SHA-256 of its large part, in hexadecimal, if it has one."""
    changes: Annotated[bytes, Tag(5)] = b""
    """The numbers whose membership differs from the large part's."""
    version: Annotated[int, Tag(6)] = 0
    """From 1. A request states a set with 0; with an earlier version it leaves the set alone."""
    is_kept: Annotated[bool, Tag(7)] = False
    """A set-up leaves its contents alone."""
    content: Annotated[bytes, Tag(8)] = b""
    """The large part. It is in no request or generation."""

    def with_members_of(self, other: Self) -> Self:
        return msgspec.structs.replace(other, name=self.name, is_kept=self.is_kept)

    def following(self, running: Self | None) -> Self:
        """The set that a request asks for. One that was read before a change does not undo it."""
        if running and (self.is_kept or 0 < self.version < running.version):
            return self.with_members_of(running)
        return self

    @property
    def identity(self) -> tuple[str, str, bytes]:
        """Two sets with the same identity have the same name and members."""
        return self.name, self.digest, self.changes


class Fpr(Object, frozen=True):
    """The platforms in order, head first."""

    name: Annotated[str, Tag(1)]
    fpros: Annotated[tuple[Fpro, ...], Tag(2)] = ()
    standbys: Annotated[tuple[Standby, ...], Tag(3)] = ()
    expectations: Annotated[tuple[Expected, ...], Tag(4)] = ()
    confined_to: Annotated[tuple[str, ...], Tag(5, optional=True)] = ()
    """For brokers: platforms treat its packets as those of a tenant with these prefixes."""
    encrypt: Annotated[bool, Tag(6)] = False
    """All its tunnels go through WireGuard."""
    heartbeat_ms: Annotated[int, Tag(7)] = DEFAULT_HEARTBEAT_MS
    """With replicas: how often each link is probed. After three misses it counts as down."""
    sets: Annotated[tuple[NamedSet, ...], Tag(90)] = ()

    @property
    def platforms(self) -> tuple[Platform, ...]:
        return tuple([fpro.platform for fpro in self.fpros])

    @property
    def all_fpros(self) -> tuple[Fpro, ...]:
        """Those of the route, and then those of its replicas."""
        return *self.fpros, *(each.fpro for each in self.standbys)

    @property
    def all_platforms(self) -> tuple[Platform, ...]:
        """Those of the route, and then its replicas."""
        return tuple([fpro.platform for fpro in self.all_fpros])

    @property
    def heads(self) -> tuple[Platform, ...]:
        """The route's first platform, and then its replicas."""
        first = self.fpros[0].platform
        return first, *(each.fpro.platform for each in self.standbys if each.replaces == first.name)

    def position(self, platform: str) -> int | None:
        for index, fpro in enumerate(self.fpros):
            if fpro.platform.name == platform:
                return index
        return None

    def with_fpro(self, position: int, fpro: Fpro) -> Self:
        fpros = (*self.fpros[:position], fpro, *self.fpros[position + 1 :])
        return msgspec.structs.replace(self, fpros=fpros)


class ServiceKey(Object, frozen=True, dict=True):
    """Names a service throughout its domain."""

    head: Annotated[str, Tag(1)]
    """The head's platform id: unlike its address, a certificate vouches for it."""
    tenant: Annotated[str, Tag(2)]
    service: Annotated[str, Tag(3)]
    flow: Annotated[str, Tag(4)]

    def __str__(self) -> str:
        return f"service {self.service} (tenant {self.tenant}, flow {self.flow}, head {self.head})"


class Owner(Object, frozen=True):
    """Marks a service that a broker made, so that the broker can tell what became of it."""

    booking: Annotated[str, Tag(1)]
    version: Annotated[int, Tag(2)]
    """Grows with each change that the broker makes. A head refuses to go back."""
    annotation: Annotated[bytes, Tag(3)] = b""
    """What the broker needs to take the service back after it has lost its store."""
    is_edited: Annotated[bool, Tag(4)] = False
    """Someone else has changed the service since."""


class PublicKey(Object, frozen=True):
    """The WireGuard key with which a platform's tunnels end at one of its addresses."""

    platform: Annotated[str, Tag(1)]
    address: Annotated[str, Tag(2)]
    key: Annotated[str, Tag(3)]
    """In base64, as `wg` writes it."""
    port: Annotated[int, Tag(4)]


class Outlet(Object, frozen=True):
    """A NIC whose MTU is asked for. With a `peer`, it is that of the path to the peer."""

    nic: Annotated[str, Tag(1)]
    address: Annotated[str, Tag(2)]
    peer: Annotated[str, Tag(3)] = ""


class Stage(Object, frozen=True):
    """The replicas that have one place of the route loaded, the preferred one first."""

    platforms: Annotated[tuple[str, ...], Tag(1)] = ()
    active: Annotated[int, Tag(2)] = 1
    """So many of the first share the flows. The others are standbys."""


class Site(Object, frozen=True):
    """A PM on one platform, with that platform's control address."""

    platform: Annotated[str, Tag(1)]
    address: Annotated[str, Tag(2)]
    pm: Annotated[str, Tag(3)]


class Move(Object, frozen=True):
    """The way of a PM's flow state from one generation's platforms to the next one's."""

    id: Annotated[int, Tag(1)]
    type: Annotated[str, Tag(2)]
    """The PM's type, or `redirect`."""
    sources: Annotated[tuple[Site, ...], Tag(3)] = ()
    targets: Annotated[tuple[Site, ...], Tag(4)] = ()


class Handover(Object, frozen=True):
    """The last decision of a term that a later term has taken over."""

    term: Annotated[int, Tag(1)]
    coordinator: Annotated[str, Tag(2)]
    decided: Annotated[int, Tag(3)] = 0
    live: Annotated[int, Tag(4)] = 0
    generation: Annotated[int, Tag(5)] = 0


class Term(Object, frozen=True):
    """The time for which a promoted replica coordinates a service. Term 0 is its first head's."""

    number: Annotated[int, Tag(1)]
    coordinator: Annotated[Platform, Tag(2)]
    history: Annotated[tuple[Handover, ...], Tag(3)] = ()
    """The terms that it follows from, oldest first. What they decided later is discarded."""


def rank(term: Term | None) -> tuple[int, str]:
    """Orders terms. Two replicas that are promoted apart may draw the same number."""
    return (term.number, term.coordinator.name) if term else (0, "")


class ChangeNote(Object, frozen=True):
    """Who changed a service, when and how."""

    time: Annotated[int, Tag(1)]
    """Microseconds since 1970, by the head's clock."""
    by: Annotated[str, Tag(2)] = ""
    what: Annotated[str, Tag(3)] = ""


class Folder(Object, frozen=True):
    """The folder of service files that a service was applied from."""

    name: Annotated[str, Tag(1)]
    tenant: Annotated[str, Tag(2)] = ""
    """Whose name it is; empty for the administrators. So nobody prunes what another has applied."""

    def seen_by(self, tenant: str | None) -> str:
        """Returns its name, followed by whose it is unless it is the caller's own."""
        whose = f" of tenant {self.tenant}" if self.tenant else " of the administrators"
        return self.name + whose * (self.tenant != (tenant or ""))


class Unconfirmed(Object, frozen=True):
    """Marks a change that the head takes back unless an operator confirms it."""

    until: Annotated[int, Tag(1)]
    """Microseconds since 1970, by the head's clock."""
    seconds: Annotated[int, Tag(2)]
    """The whole time that was given. It bounds the wait if the clock is set back."""
    back_to: Annotated[int, Tag(3)] = 0
    """The number of the generation before it, or 0 if there was no service."""


class Generation(Object, frozen=True, dict=True):
    """One version of a service. The head makes it whole; every platform holds the same."""

    key: Annotated[ServiceKey, Tag(1)]
    number: Annotated[int, Tag(2)]
    """What users see: 1, then one more with each update."""
    stamp: Annotated[int, Tag(3)]
    """Names the generation and orders it among all that its head ever did. Below 2**63."""
    epoch: Annotated[int, Tag(4)]
    """The epoch of the head's store when the generation was made."""
    fpr: Annotated[Fpr, Tag(5)]
    tunnel_ids: Annotated[tuple[int, ...], Tag(6)] = ()
    """One tunnel id for each tun-downstream action, in route order."""
    by_admin: Annotated[bool, Tag(7)] = False
    """An administrator asked for it, so the tenant's limits do not apply."""
    proved: Annotated[tuple[int, ...], Tag(8, optional=True)] = ()
    """The places, from 0, of the FPR's expectations that the head has proved."""
    owner: Annotated[Owner | None, Tag(9, optional=True)] = None
    secrets: Annotated[tuple[bytes, ...], Tag(10, optional=True)] = ()
    """Eight random bytes for each tunnel id. There are none if a platform cannot seal tunnels."""
    keys: Annotated[tuple[PublicKey, ...], Tag(11)] = ()
    """Those of both ends of each encrypted tunnel, borders apart."""
    stages: Annotated[tuple[Stage, ...], Tag(12)] = ()
    """One for each FPRO, if replicas have it loaded. A replica that was out of reach is in none."""
    term: Annotated[Term | None, Tag(40)] = None
    """The term in which it was made, if that is not 0."""
    moves: Annotated[tuple[Move, ...], Tag(50, optional=True)] = ()
    """Its PMs that are about to leave their platforms, or have just come to them."""
    note: Annotated[ChangeNote | None, Tag(100, optional=True)] = None
    """Of the change that gave it its number."""
    amended: Annotated[ChangeNote | None, Tag(101, optional=True)] = None
    """Of the last change of a set since then."""
    folder: Annotated[Folder | None, Tag(102, optional=True)] = None
    unconfirmed: Annotated[Unconfirmed | None, Tag(103, optional=True)] = None

    @property
    def coordinator(self) -> str:
        """The platform that made it."""
        return self.term.coordinator.name if self.term else self.key.head

    @cached_property
    def members(self) -> tuple[tuple[Platform, ...], ...]:
        """For each place of the route, the platforms that have this generation loaded."""
        fpr = self.fpr
        if not self.stages:
            return tuple([(each.platform,) for each in fpr.fpros])
        known = {each.name: each for each in fpr.all_platforms}
        return tuple(
            tuple(known[e] for e in stage.platforms if e in known) for stage in self.stages
        )

    @cached_property
    def platforms(self) -> tuple[Platform, ...]:
        """All platforms that have it loaded, in the order of the route."""
        return tuple([each for stage in self.members for each in stage])

    def position(self, platform: str) -> int | None:
        """The place of the route for which this platform has it loaded."""
        for index, stage in enumerate(self.members):
            for each in stage:
                if each.name == platform:
                    return index
        return None
