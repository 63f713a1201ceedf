"""What the store holds, as JSON. A change to a field's meaning is a new `store.FORMAT`."""

import hashlib
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from flowsig.nslp.broker import Intent, Part, Plan
from flowsig.nslp.model import Folder, Fpr
from svcbrokerd.domain import Border, Segment, Solution, Usage
from svcbrokerd.store import Store

LEDGER = "ledger"
BOOKINGS = "bookings/"
SERVICES = "services/"
INSIDE = "own-"
"""How the id of an attempt within this domain begins."""

_Record = TypeVar("_Record", bound=Struct)


class Ledger(Struct, frozen=True):
    """All booked capacity.

    It is one key, so of two plans from the same figures only one is booked.
    """

    booked: Usage = Usage()
    drained: frozenset[str] = frozenset()


class Purpose(Struct, frozen=True, omit_defaults=True):
    """The service that a booking is a part of. For a peer's part, only the revision is known."""

    intent: Intent | None = None
    """The intent, without the configurations that the booking's segment has."""
    parts: tuple[Part, ...] = ()
    """All providers' parts, without routes, if the service crosses providers."""
    revision: str = ""


class Layout(Struct, frozen=True, omit_defaults=True):
    """One version of a booking: what was asked, its plan, and the FPR made of that."""

    segment: Segment
    solution: Solution
    fpr: Fpr | None = None
    """The FPR is stored before it is sent, since from then on the head may have it."""
    purpose: Purpose = Purpose()
    version: int = 0
    """The version of its `Owner` at the head. It is 0 in a record of format 1, which has none."""

    @property
    def platforms(self) -> list[str]:
        """The first platform of each stage."""
        return [each.platform for each in self.solution.part.route]

    @property
    def stages(self) -> list[list[str]]:
        return [[each.platform for each in first.stage] for first in self.solution.part.route]

    @property
    def members(self) -> list[str]:
        """All its platforms, with the replicas."""
        return [name for stage in self.stages for name in stage]

    @property
    def inner(self) -> list[str]:
        """The platforms that others can take the place of: all but those of the two ends."""
        return [name for stage in self.stages[1:-1] for name in stage]

    @property
    def ends(self) -> set[str]:
        return {*self.stages[0], *self.stages[-1]}

    @property
    def route_text(self) -> str:
        return " > ".join(map("|".join, self.stages))


class Booking(Struct, frozen=True, omit_defaults=True):
    """The capacity and the route that this domain holds for one attempt at a service."""

    tenant: str
    service: str
    flow: str
    layout: Layout
    held: Usage
    """Its part of the ledger. During a change, that is enough for either layout."""
    expires: float | None
    """When its lease ends, in seconds since 1970. None once it is confirmed."""
    entry: Border | None = None
    exit: Border | None = None
    generation: int = 0
    """The generation that the head gave `layout`, or 0 if it has never taken it."""
    coming: Layout | None = None
    """A change whose outcome is not known yet."""
    alternate: Layout | None = None
    """During a change across providers: the new layout, and once that runs, the old one."""
    is_released: bool = False
    awaited: tuple[str, ...] = ()
    """Once it is released and holds nothing: the lost platforms that may still have a share."""
    is_unverified: bool = False
    """Whether it may be out of date, being from a member's copy or from a backup taken mid-change.
    """

    @property
    def is_standing(self) -> bool:
        return self.expires is None and not self.is_released


class Service(Struct, frozen=True, omit_defaults=True):
    """An operator's service: its intent, and the attempts at carrying that out."""

    intent: Intent | None = None
    """The last intent that was acknowledged. None before that, and after a deletion."""
    attempt: str = ""
    """The attempt that carries the intent out. Within the domain it is the booking's id."""
    plan: Plan | None = None
    doomed: tuple[str, ...] = ()
    """Attempts to undo. Each stands here from before it begins until it is acknowledged."""
    revision: str = ""
    """Across providers, the revision that every part should have."""
    has_agreed_borders: bool = False
    """Its borders were made on the terms of both sides, so a new path must meet those too."""
    folder: Folder | None = None

    @property
    def peers(self) -> list[str]:
        return [each.provider for each in self.plan.parts[1:]] if self.plan else []


def flow_of(booking: str) -> str:
    """Returns a booking's flow id.

    Each has its own, so a late deletion cannot hit a later service.
    """
    return hashlib.sha256(booking.encode()).hexdigest()[:12]


def part_id(attempt: str) -> str:
    """Returns the id by which other providers know an attempt."""
    return hashlib.sha256(attempt.encode()).hexdigest()[:32]


def peer_of(booking: str) -> str:
    """Returns the provider that a booking is held for, or nothing for one of our own."""
    return booking.partition("@")[2]


def services_of(tenant: str) -> str:
    """Returns the prefix of the keys of a tenant's services."""
    return f"{SERVICES}{quote(tenant, safe='')}/"


def names_of(key: str) -> tuple[str, str]:
    """Returns the tenant and the service id of a service's key."""
    tenant, _, service = key.removeprefix(SERVICES).partition("/")
    return unquote(tenant), service


async def read(store: Store, key: str, kind: type[_Record]) -> _Record | None:
    """Reads one record, or returns None if the key does not exist."""
    entry = await store.get(key)
    return None if entry is None else msgspec.json.decode(entry.value, type=kind)


async def read_all(store: Store, prefix: str, kind: type[_Record]) -> dict[str, _Record]:
    """Reads all records under a prefix, by the rest of their keys."""
    return {
        key.removeprefix(prefix): msgspec.json.decode(entry.value, type=kind)
        for key, entry in (await store.items(prefix)).items()
    }
