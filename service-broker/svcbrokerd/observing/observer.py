"""Follows the store, the platforms and the peers, and judges only the records that they affect."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec

from flowsig.nslp.broker_api import HEARTBEAT
from svcbrokerd.domain import NOTHING, Undecided, View
from svcbrokerd.observing import conditions
from svcbrokerd.observing.conditions import Condition, Facts, Need
from svcbrokerd.observing.registry import Registry
from svcbrokerd.planning import offers
from svcbrokerd.planning.graph import Graph
from svcbrokerd.store import BROKERS, Entry, Store, locks, records
from svcbrokerd.store.records import BOOKINGS, LEDGER, SERVICES, Booking, Ledger, Service

MAX_REVIEW = 0.05
"""Judging pauses after this many seconds, since the broker hears nobody meanwhile."""
CALM_SECONDS, MAX_DEFERRAL = 0.15, 1.0
"""A move writes its record several times. So judging waits for a calm store, but not for long."""
MAX_LAG = 60.0
"""Seconds for which the time of a record's change is remembered."""
LONG_AGO = float("-inf")

log = logging.getLogger(__name__)

_Record = TypeVar("_Record", Booking, Service)


class Observer:
    """Keeps a copy of the store's records, and the need of each that differs from what runs.

    The copy may lag, so whoever acts on a need first reads the record again.
    """

    def __init__(self, provider: str, store: Store, registry: Registry) -> None:
        self._provider, self._store, self._registry = provider, store, registry
        self.bookings: dict[str, Booking] = {}
        self.services: dict[str, Service] = {}
        self.needs: dict[str, Need] = {}
        """Each record's need, by its key in the store."""
        self.failures: dict[str, Exception] = {}
        """Why the last try at meeting a need has failed."""
        self.trying: set[str] = set()
        self.unclaimed: set[str] = set()
        """The keys of what is to be taken back, and has not been tried yet."""
        self.on_booking: Callable[[str, Booking | None, Condition], None] = lambda *_: None
        self.ledger, self._ledger_revision = Ledger(), 0
        self.claims: set[str] = set()
        self.brokers: set[str] = set()
        """The keys of the claims and of the living brokers, so that an idle broker need not poll
        the store.
        """
        self.freed = 0
        """Counts the times that capacity was given back."""
        self._is_loading = False
        self._is_behind = False
        self._unread: dict[str, Entry | None] = {}
        self._revisions: dict[str, int] = {}
        """The revision of each copied record."""
        self._changed_at: OrderedDict[str, float] = OrderedDict()
        self._by_attempt: dict[str, str] = {}
        """Each service's key, by its attempt and by what peers call that."""
        self._dirty: dict[str, None] = {}
        self._later: OrderedDict[str, float] = OrderedDict()
        self._facts = Facts(registry, Graph(View(provider, {}, NOTHING)), frozenset(), {})
        self._facts_of: tuple[int, Ledger | None] = -1, None
        self._judged_by: tuple[object, ...] = ()
        self._drained = frozenset[str]()
        self._connections = self._changes_seen = 0
        self._written_at = self._reviewed_at = LONG_AGO

    def start(self) -> asyncio.Task[None]:
        self._is_loading = True
        return asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        async for change in self._store.watch(""):
            if change.is_whole:
                self._unread = dict.fromkeys(self._keys())
                self._is_loading, self._is_behind = False, True
                self.ledger, self._ledger_revision = Ledger(), 0
                self.claims, self.brokers, self._revisions = set(), set(), {}
            now = time.monotonic()
            for key, entry in change.entries.items():
                if key == LEDGER or key.startswith((BOOKINGS, SERVICES)):
                    self._unread[key] = entry
                    if not change.is_whole:
                        self._changed_at[key] = self._written_at = now
                        self._changed_at.move_to_end(key)
                elif key.startswith((locks.PREFIX, BROKERS)):
                    keys = self.brokers if key.startswith(BROKERS) else self.claims
                    (keys.add if entry else keys.discard)(key)

    def _keys(self) -> Iterator[str]:
        yield from (BOOKINGS + each for each in self.bookings)
        yield from self.services

    def is_missing(self, booking_id: str) -> bool:
        """Whether neither the store nor any platform has the booking."""
        is_stored = booking_id in self.bookings
        return not is_stored and self.is_ready and not self._registry.holders(booking_id)

    def unknown(self, parts: Mapping[str, object]) -> set[str]:
        """Returns those of a peer's parts that belong to no service."""
        return parts.keys() - self._by_attempt.keys()

    async def caught_up(self, seconds: float) -> None:
        """Returns once the books hold all that the platforms report, so that it is safe to plan."""
        await self._registry.warm()
        deadline = time.monotonic() + seconds
        while not self.is_ready or self.unclaimed:
            if time.monotonic() > deadline:
                raise Undecided("the broker is still taking services back from the platforms")
            await asyncio.sleep(0.01)

    @property
    def is_ready(self) -> bool:
        registry = self._registry
        reports = registry.reports
        return (
            registry.is_warm
            and not (self._is_loading or self._is_behind)
            and self._connections == reports.connections
            and all(
                each.is_complete or name in registry.lost
                for name, each in reports.platforms.items()
            )
        )

    async def read_bookings(self) -> dict[str, Booking]:
        """Returns the bookings as the store has them now, by id."""
        found = await self._read_all(BOOKINGS, Booking, self.bookings, BOOKINGS)
        return {key.removeprefix(BOOKINGS): each for key, each in found.items()}

    async def read_services(self, prefix: str) -> dict[str, Service]:
        """Returns the services as the store has them now, by key."""
        return await self._read_all(prefix, Service, self.services, "")

    async def _read_all(
        self, prefix: str, kind: type[_Record], copies: Mapping[str, _Record], left_out: str
    ) -> dict[str, _Record]:
        """Reads only the revisions, as long as they show that every copy is up to date."""
        entries = await self._store.items(prefix, with_values=False)
        if any(self._revisions.get(key) != each.revision for key, each in entries.items()):
            entries = await self._store.items(prefix)
        return {
            key: copies[key.removeprefix(left_out)]
            if self._revisions.get(key) == entry.revision
            else msgspec.json.decode(entry.value, type=kind)
            for key, entry in entries.items()
        }

    async def read_ledger(self) -> None:
        """Reads the ledger now, for a caller that cannot wait for the watch to bring a change."""
        self._take_ledger(await self._store.get(LEDGER))

    def _take_ledger(self, entry: Entry | None) -> None:
        if entry is None or entry.revision <= self._ledger_revision:
            return
        old, new = self.ledger.booked, msgspec.json.decode(entry.value, type=Ledger)
        self.freed += any(new.booked.cycles.get(name, 0) < old.cycles[name] for name in old.cycles)
        self.ledger, self._ledger_revision = new, entry.revision

    @property
    def facts(self) -> Facts:
        registry, ledger = self._registry, self.ledger
        changes, counted = self._facts_of
        if changes != registry.changes or counted is not ledger:
            graph = self._facts.graph
            if changes != registry.changes:
                graph = Graph(View(self._provider, dict(registry.known), NOTHING))
            self._facts = Facts(
                registry, graph, ledger.drained, offers.overbooked(graph, ledger.booked)
            )
            self._facts_of = registry.changes, ledger
        return self._facts

    def _age_of(self, key: str, record: object, known: object) -> float:
        """Returns when a record changed. One that differs from our copy has done so just now."""
        is_known = record is known or record == known
        return self._changed_at.get(key, LONG_AGO) if is_known else time.monotonic()

    def of_booking(self, booking_id: str, booking: Booking | None) -> Condition:
        key = BOOKINGS + booking_id
        changed_at = self._age_of(key, booking, self.bookings.get(booking_id))
        if booking is None:
            found = conditions.of_orphan(self.facts, booking_id, changed_at)
        else:
            found = conditions.of_booking(self.facts, booking_id, booking, changed_at)
        return self._explained(key, found)

    def of_service(
        self, key: str, service: Service, booking: Booking | None, own: Condition | None = None
    ) -> Condition:
        """Judges a service. `own` is its booking's condition, if that has just been worked out."""
        changed_at = self._age_of(key, service, self.services.get(key))
        if attempt := service.attempt:
            own = own or self.of_booking(attempt, booking)
            booked_at = self._age_of(BOOKINGS + attempt, booking, self.bookings.get(attempt))
            changed_at = max(changed_at, booked_at)
        return self._explained(
            key, conditions.of_service(self.facts, service, booking, own or Condition(), changed_at)
        )

    def _explained(self, key: str, condition: Condition) -> Condition:
        is_same_need = self.needs.get(key) is condition.need
        return condition.after(self.failures.get(key)) if is_same_need else condition

    def note_try(self, key: str, failure: Exception | None) -> None:
        self.trying.discard(key)
        self.unclaimed.discard(key)
        if failure is None:
            self.failures.pop(key, None)
        elif key in self.needs:
            self.failures[key] = failure
        self._dirty[key] = None

    def review(self) -> list[str]:
        """Judges what has changed since the last call. Returns the keys whose need is another."""
        now, registry = time.monotonic(), self._registry
        is_busy = now < self._written_at + CALM_SECONDS and now < self._reviewed_at + MAX_DEFERRAL
        is_urgent = not self.is_ready or self._changes_seen != registry.changes
        if self._is_loading or (is_busy and not is_urgent):
            return []
        self._read()
        self._mark()
        self._changes_seen = registry.changes
        changed, deadline = [], time.monotonic() + MAX_REVIEW
        judged: dict[str, Condition] = {}
        while self._dirty and time.monotonic() < deadline:
            key, _ = self._dirty.popitem()
            try:
                if self._judge(key, judged):
                    changed.append(key)
            except Exception:
                log.exception("cannot judge %s", key)
        self._is_behind &= bool(self._dirty)
        self._reviewed_at = LONG_AGO if self._dirty else now
        return changed

    def _read(self) -> None:
        unread, self._unread = self._unread, {}
        self._take_ledger(unread.pop(LEDGER, None))
        for key, entry in unread.items():
            self._dirty[key] = None
            self._revisions.pop(key, None)
            if entry is not None:
                self._revisions[key] = entry.revision
            if key.startswith(BOOKINGS):
                booking_id = key.removeprefix(BOOKINGS)
                self.bookings.pop(booking_id, None)
                if entry is not None:
                    self.bookings[booking_id] = msgspec.json.decode(entry.value, type=Booking)
                continue
            if old := self.services.pop(key, None):
                self._by_attempt.pop(old.attempt, None)
                self._by_attempt.pop(records.part_id(old.attempt), None)
            if entry is not None:
                self.services[key] = new = msgspec.json.decode(entry.value, type=Service)
                if new.attempt:
                    self._by_attempt |= {new.attempt: key, records.part_id(new.attempt): key}

    def _mark(self) -> None:
        """Finds the records that must be judged again."""
        registry, facts, now = self._registry, self.facts, time.monotonic()
        reports = registry.reports
        if self._connections != reports.connections:
            self._connections, self._is_behind = reports.connections, True
        state = (
            (facts.graph, facts.overbooked),
            (frozenset(registry.silent), reports.connections),
            [(name, each.is_complete, each.silence) for name, each in reports.peers.items()],
        )
        if state != self._judged_by:
            self._judged_by = state
            self._dirty |= dict.fromkeys((*self._keys(), *self.needs))
            reports.changed_bookings |= reports.bookings()
        if toggled := facts.drained ^ self._drained:
            self._drained = facts.drained
            offered = (registry.known[name] for name in toggled & registry.known.keys())
            # One with a floating address must join the services of its siblings.
            floats = any(nic.floating for each in offered for nic in each.attachments)
            reports.changed_bookings.update(
                booking_id
                for booking_id, booking in self.bookings.items()
                if floats or not toggled.isdisjoint(booking.layout.members)
            )
        for booking_id in reports.changed_shares:
            # One that stands is judged by its head's word alone.
            if not (booking := self.bookings.get(booking_id)) or not booking.is_standing:
                reports.changed_bookings.add(booking_id)
        reports.changed_shares.clear()
        self._dirty |= dict.fromkeys(BOOKINGS + each for each in reports.changed_bookings)
        self._dirty |= dict.fromkeys(filter(None, map(self._by_attempt.get, reports.changed_parts)))
        reports.changed_bookings.clear()
        reports.changed_parts.clear()
        while self._later and next(iter(self._later.values())) <= now:
            self._dirty[self._later.popitem(last=False)[0]] = None
        while self._changed_at and next(iter(self._changed_at.values())) < now - MAX_LAG:
            self._changed_at.popitem(last=False)

    def _judge(self, key: str, judged: dict[str, Condition]) -> bool:
        """Returns whether the need is another. `judged` has this review's bookings so far."""
        found, is_passing = Condition(), False
        if key.startswith(BOOKINGS):
            booking_id = key.removeprefix(BOOKINGS)
            booking = self.bookings.get(booking_id)
            found = judged[booking_id] = self.of_booking(booking_id, booking)
            self.on_booking(booking_id, booking, found)
            is_passing = booking is not None and booking.coming is not None
            if service_key := self._by_attempt.get(booking_id):
                self._dirty[service_key] = None
        elif service := self.services.get(key):
            booking = self.bookings.get(service.attempt)
            found = self.of_service(key, service, booking, judged.get(service.attempt))
        if found.is_provisional:
            self._later.setdefault(key, time.monotonic() + HEARTBEAT)
            is_passing |= found.need is None
        if is_passing and (key in self.failures or key in self.trying):
            # A try touches the record. If that ended the need, a failing try would never pause.
            return False
        if found.need is self.needs.get(key):
            return False
        self.failures.pop(key, None)
        self.needs.pop(key, None)
        self.unclaimed.discard(key)
        if found.need is not None:
            self.needs[key] = found.need
        if found.need is Need.TAKE_BACK:
            self.unclaimed.add(key)
        return True
