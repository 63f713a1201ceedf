"""What the store holds, as JSON. A change to a field's meaning is a new `store.FORMAT`."""

from __future__ import annotations

import hashlib
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from flowsig.nslp.broker import Intent, Part, Plan
from flowsig.nslp.model import Fpr
from svcbrokerd.domain import Border, Segment, Solution, Usage
from svcbrokerd.store import Store

LEDGER = "ledger"
BOOKINGS = "bookings/"
SERVICES = "services/"
INSIDE = "own-"
"""How the id of an attempt within this domain begins."""

_Record = TypeVar("_Record", bound=Struct)


class Ledger(Struct, frozen=True):
    """One key, so that of two plans made from the same figures only one can be booked."""

    booked: Usage = Usage()
    drained: frozenset[str] = frozenset()


class Purpose(Struct, frozen=True, omit_defaults=True):
    """What a booking is a part of. Of one that is held for a peer, only the revision is known."""

    intent: Intent | None = None
    """Without the configurations that the booking's segment has."""
    parts: tuple[Part, ...] = ()
    """Of a service across providers, without routes."""
    revision: str = ""


class Layout(Struct, frozen=True, omit_defaults=True):
    segment: Segment
    solution: Solution
    fpr: Fpr | None = None
    """Written before it is sent: from then on the head may have it."""
    purpose: Purpose = Purpose()
    version: int = 0
    """That of its `Owner` at the head. 0 in a record of format 1, which the head has unmarked."""

    @property
    def platforms(self) -> list[str]:
        return [each.platform for each in self.solution.part.route]


class Booking(Struct, frozen=True, omit_defaults=True):
    tenant: str
    service: str
    flow: str
    layout: Layout
    held: Usage
    """Its part of the ledger. During a change, enough for either layout."""
    expires: float | None
    """Seconds since 1970; None once it is confirmed."""
    entry: Border | None = None
    exit: Border | None = None
    generation: int = 0
    """The head's, when it last took `layout`; 0 if it never has."""
    coming: Layout | None = None
    """A change whose outcome is not known yet."""
    alternate: Layout | None = None
    """During a change across providers: the new layout, and once that runs, the old one."""
    is_released: bool = False
    awaited: tuple[str, ...] = ()
    """Of one that is released and holds nothing: the lost platforms that may still have a share."""
    is_unverified: bool = False
    """It may be out of date: it is from a platform after its head, or a backup taken mid-change."""

    @property
    def is_standing(self) -> bool:
        return self.expires is None and not self.is_released


class Service(Struct, frozen=True, omit_defaults=True):
    intent: Intent | None = None
    """The last that was acknowledged; None before that, and after a deletion."""
    attempt: str = ""
    """The one that carries it out. Within the domain it is the booking's id."""
    plan: Plan | None = None
    doomed: tuple[str, ...] = ()
    """Attempts to undo. Each stands here from before it begins until it is acknowledged."""
    revision: str = ""
    """Across providers: the one that every part should have."""

    @property
    def peers(self) -> list[str]:
        return [each.provider for each in self.plan.parts[1:]] if self.plan else []


def flow_of(booking: str) -> str:
    """Each booking is a flow of its own, so a late deletion cannot hit a later service."""
    return hashlib.sha256(booking.encode()).hexdigest()[:12]


def part_id(attempt: str) -> str:
    """What other providers know an attempt by."""
    return hashlib.sha256(attempt.encode()).hexdigest()[:32]


def peer_of(booking: str) -> str:
    """The provider that a booking is held for; empty for one of our own."""
    return booking.partition("@")[2]


def services_of(tenant: str) -> str:
    return f"{SERVICES}{quote(tenant, safe='')}/"


def names_of(key: str) -> tuple[str, str]:
    """The tenant and the service id."""
    tenant, _, service = key.removeprefix(SERVICES).partition("/")
    return unquote(tenant), service


async def read(store: Store, key: str, kind: type[_Record]) -> _Record | None:
    entry = await store.get(key)
    return None if entry is None else msgspec.json.decode(entry.value, type=kind)


async def read_all(store: Store, prefix: str, kind: type[_Record]) -> dict[str, _Record]:
    """By what follows the prefix."""
    return {
        key.removeprefix(prefix): msgspec.json.decode(entry.value, type=kind)
        for key, entry in (await store.items(prefix)).items()
    }
