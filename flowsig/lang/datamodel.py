"""All that the commands have defined so far.

Things refer to each other by name, so a request carries them as they are when it is sent.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from enum import StrEnum
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from flowsig.fpr import protection
from flowsig.fpr.validate import InvalidFpr, validate
from flowsig.lang.errors import CommandError, Place
from flowsig.lang.reading import check_size
from flowsig.lang.steps import Origins, Target
from flowsig.nslp.broker import Intent
from flowsig.nslp.model import (
    DEFAULT_HEARTBEAT_MS,
    Action,
    Connection,
    Expected,
    Fpr,
    Fpro,
    Interface,
    NamedSet,
    Platform,
    Pm,
    Standby,
)
from flowsig.text import quoted, suggestion


class Kind(StrEnum):
    """The kinds of things that commands define. Each kind has its own namespace."""

    INTERFACE = "interface"
    PM = "PM"
    CONNECTION = "connection"
    PLATFORM = "platform"
    ACTION = "action"
    FPR = "FPR"
    SSREQ = "set-up request"
    SDREQ = "deletion request"
    NOTIFY = "Notify"
    INTENT = "intent"


class Catalogue(Struct, frozen=True):
    """What the caller knows of PMs and of the checker, which this package may not import."""

    types: Collection[str]
    fault: Callable[[Pm], str | None]
    """Returns why a PM of a known type cannot run, or None."""
    misread: Callable[[str, str], str | None] = lambda _label, _text: None
    """Returns why a text is not a valid CHECK, FIELD or PACKET, or None."""
    needs_address: Callable[[Pm], bool] = lambda _pm: False
    """Returns whether the PM's configuration is left for a broker to write."""


class PlatformEntry(Struct, frozen=True):
    platform: Platform
    interfaces: tuple[str, ...] = ()
    pms: tuple[str, ...] = ()
    connections: tuple[str, ...] = ()


class FprEntry(Struct, frozen=True):
    platforms: tuple[str, ...] = ()
    actions: tuple[tuple[str, str], ...] = ()
    """Pairs of platform and action."""
    standbys: tuple[tuple[str, str], ...] = ()
    """Pairs of platform and replica."""
    active: frozenset[str] = frozenset()
    """The replicas that carry flows beside their platforms."""
    heartbeat_ms: int = DEFAULT_HEARTBEAT_MS
    expectations: Mapping[Expected, Place | None] = {}
    drops_expectations: bool = False
    sets: Mapping[str, NamedSet] = {}
    encrypt: bool = False
    encrypted: tuple[str, ...] = ()
    """The egresses whose tunnels are encrypted, even without `encrypt`."""

    @property
    def members(self) -> tuple[str, ...]:
        return (*self.platforms, *(standby for _, standby in self.standbys))


class RequestEntry(Struct, frozen=True):
    service: str
    tenant: str
    flow: str
    head: str
    fpr: str = ""
    text: str = ""
    expected: int | None = None


_Entry = TypeVar("_Entry")


class Table(dict[str, _Entry], Generic[_Entry]):
    """The definitions of one kind, by name.

    An unknown name raises CommandError with a suggestion.
    """

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.places: dict[str, Place | None] = {}

    def __missing__(self, name: str) -> _Entry:
        raise CommandError(f"unknown {self.kind} {quoted(name)}{suggestion(name, self)}")

    def define(self, name: str, entry: _Entry, place: Place | None) -> None:
        if name in self:
            where = f", at {self.places[name]}" if self.places[name] else ""
            raise CommandError(f"the {self.kind} {quoted(name)} is already defined{where}")
        self[name], self.places[name] = entry, place


class DataModel:
    """The definitions of one session, with the place in a file where each was made."""

    def __init__(self, catalogue: Catalogue | None = None) -> None:
        self.catalogue = catalogue
        self.place: Place | None = None
        """This is where the running command stands."""
        self.used: tuple[Target, ...] = ()
        """The platforms that requests have gone to or that were selected, the latest first."""
        self.chosen: Target | None = None
        """That of `service-select`, until a request goes elsewhere."""
        self.selected = ("", "")
        """The tenant and the flow id of `service-select`."""
        self.interfaces = Table[Interface](Kind.INTERFACE)
        self.pms = Table[Pm](Kind.PM)
        self.connections = Table[Connection](Kind.CONNECTION)
        self.platforms = Table[PlatformEntry](Kind.PLATFORM)
        self.actions = Table[Action](Kind.ACTION)
        self.fprs = Table[FprEntry](Kind.FPR)
        self.intents = Table[Intent](Kind.INTENT)
        self.requests = {
            kind: Table[RequestEntry | None](kind) for kind in (Kind.SSREQ, Kind.SDREQ, Kind.NOTIFY)
        }
        """A request that is created but not yet built is None."""
        self.owners: dict[str, str] = {}
        """Maps each port to its PM."""
        self.configured_at: dict[str, Place | None] = {}
        """Where each PM's configuration begins."""
        tables: list[Table[Any]] = [self.interfaces, self.pms, self.connections, self.platforms]
        tables += [self.actions, self.fprs, self.intents, *self.requests.values()]
        self.tables = {table.kind: table for table in tables}

    @property
    def last_target(self) -> Target | None:
        return self.used[0] if self.used else None

    def use(self, target: Target | None) -> None:
        """Notes where a request goes."""
        if target:
            self.used = tuple(dict.fromkeys((target, *self.used)))
            self.chosen = target if self.chosen == target else None

    def copy(self) -> DataModel:
        other = DataModel(self.catalogue)
        other.used, other.chosen, other.owners = self.used, self.chosen, dict(self.owners)
        other.selected, other.configured_at = self.selected, dict(self.configured_at)
        for kind, table in self.tables.items():
            other.tables[kind].update(table)
            other.tables[kind].places.update(table.places)
        return other

    def erase(self) -> None:
        self.owners.clear()
        for table in self.tables.values():
            table.clear()
            table.places.clear()

    def delete(self, kind: Kind, name: str) -> None:
        users = [
            f"{user_kind} {quoted(user)}"
            for user_kind, user, used in self._uses_of(kind)
            if name in used
        ]
        if users:
            listed = ", ".join(users[:5]) + ", ..." * (len(users) > 5)
            raise CommandError(f"the {kind} {quoted(name)} is in use by {listed}")
        entry = self.tables[kind].pop(name)
        del self.tables[kind].places[name]
        if isinstance(entry, Pm):
            for port in entry.ports:
                del self.owners[port.name]

    def _uses_of(self, kind: Kind) -> Iterator[tuple[Kind, str, Collection[str]]]:
        """Yields everything that can refer to this kind, with the names that it refers to."""
        for name, platform in self.platforms.items():
            if kind in PLATFORM_PARTS:
                yield Kind.PLATFORM, name, getattr(platform, PLATFORM_PARTS[kind])
        match kind:
            case Kind.INTERFACE:
                for name, pm in self.pms.items():
                    yield Kind.PM, name, [port.name for port in pm.ports]
                for name, connection in self.connections.items():
                    yield Kind.CONNECTION, name, (connection.source, connection.target)
                for name, action in self.actions.items():
                    yield Kind.ACTION, name, (action.interface, action.other_interface)
            case Kind.PM:
                for name, connection in self.connections.items():
                    yield Kind.CONNECTION, name, (connection.pm,)
            case Kind.PLATFORM:
                for name, fpr in self.fprs.items():
                    yield Kind.FPR, name, fpr.members
            case Kind.ACTION:
                for name, fpr in self.fprs.items():
                    yield Kind.FPR, name, [action for _, action in fpr.actions]
            case Kind.FPR:
                for name, request in self.requests[Kind.SSREQ].items():
                    yield Kind.SSREQ, name, [request.fpr] if request else []

    def pm(self, name: str) -> Pm:
        pm = self.pms[name]
        return replace(pm, ports=tuple(self.interfaces[port.name] for port in pm.ports))

    def fpro(self, platform: str, actions: Collection[str] = ()) -> Fpro:
        entry = self.platforms[platform]
        return Fpro(
            entry.platform,
            tuple(self.interfaces[name] for name in entry.interfaces),
            tuple(self.pm(name) for name in entry.pms),
            tuple(self.connections[name] for name in entry.connections),
            tuple(self.actions[name] for name in actions),
        )

    def fpr(self, name: str) -> Fpr:
        entry = self.fprs[name]

        def fpro(platform: str) -> Fpro:
            return self.fpro(platform, [action for at, action in entry.actions if at == platform])

        standbys = (Standby(at, fpro(each), each in entry.active) for at, each in entry.standbys)
        fpros, expectations = tuple(map(fpro, entry.platforms)), tuple(entry.expectations)
        fpr = Fpr(name, fpros, tuple(standbys), expectations, (), entry.encrypt, entry.heartbeat_ms)
        fpr = replace(fpr, sets=tuple(entry.sets.values()))
        return protection.encrypted_at(fpr, entry.encrypted)

    def origins(self, name: str) -> Origins:
        """Returns where each part of an FPR was defined, for the checker's reports."""
        entry = self.fprs[name]
        places = {("expectation", str(each)): at for each, at in entry.expectations.items()}
        places |= {("action", each): self.actions.places[each] for _, each in entry.actions}
        for platform in map(self.platforms.__getitem__, entry.members):
            for each in platform.interfaces:
                places["interface", each] = self.interfaces.places[each]
            for each in platform.pms:
                places["PM", each] = self.pms.places[each]
                places["config", each] = self.configured_at[each]
        return {key: place for key, place in places.items() if place}

    def valid_fpr(self, name: str) -> Fpr:
        """Builds an FPR, and raises CommandError unless it is valid and its PMs can run."""
        fpr = self.fpr(name)
        if not fpr.fpros:
            raise CommandError(f"the FPR {quoted(name)} has no platform yet: use fpr-build")
        for fpro in fpr.all_fpros:
            for pm in fpro.pms:
                self.check_runs(pm, self.pms.places[pm.name])
            for action in fpro.actions:
                self._check_peer_is_defined(action)
        try:
            validate(fpr)
            for egress in self.fprs[name].encrypted:
                protection.check_encrypted_at(fpr, egress)
        except InvalidFpr as error:
            raise CommandError(f"FPR {quoted(name)}: {error}") from None
        return fpr

    def check_runs(self, pm: Pm, place: Place | None = None) -> None:
        """Raises CommandError if a required PM cannot run. A platform bypasses any other PM."""
        check_size(f"the configuration of PM {quoted(pm.name)} has", [pm.config], place)
        if self.catalogue and pm.required and (fault := self.catalogue.fault(pm)):
            raise CommandError(f"PM {quoted(pm.name)}: {fault}", place)

    def _check_peer_is_defined(self, action: Action) -> None:
        """Finds a mistyped peer.

        That cannot be done earlier, as one end is named before it exists.
        """
        peer = action.peer_action
        if peer and peer not in self.actions:
            others = (name for name in self.actions if name != action.name)
            raise CommandError(
                f"tunnel {quoted(action.name)} has one end only: "
                f"unknown action {quoted(peer)}{suggestion(peer, others)}",
                self.actions.places[action.name],
            )


PLATFORM_PARTS = {Kind.INTERFACE: "interfaces", Kind.PM: "pms", Kind.CONNECTION: "connections"}
"""The field of a PlatformEntry that lists each kind."""
