"""Meets the needs that the observer finds, and tries again when that may be of use."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Collection

from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.replan import replan
from svcbrokerd.booking.steps import BookingSteps, Ended
from svcbrokerd.domain import Infeasible, Undecided
from svcbrokerd.intents import Intents
from svcbrokerd.observing import conditions
from svcbrokerd.observing.conditions import Need
from svcbrokerd.reconciling.recovery import Recovery
from svcbrokerd.store import BROKERS, Store, StoreError, StoreRefused, locks
from svcbrokerd.store.records import BOOKINGS, Booking

MAX_AT_ONCE = 64
"""The most records that are worked on at once, so that a head's queue stays short."""
HEAD_START = 1.0
"""Seconds that are left to the request that may be at work on it, and to each earlier broker."""
RETRY_SECONDS = 2.0
RETRY_SPACING = 1.0
"""The seconds between two tries that no event has prompted, however many services wait."""
FREED_RETRY_SECONDS = 5.0
"""The seconds between two rounds of tries that freed capacity has prompted."""

_REQUESTED = (Need.SETTLE, Need.UNDO, Need.DRAIN)
_MOVES = (Need.MOVE, Need.REPLICATE, Need.DRAIN, Need.RELIEVE)

log = logging.getLogger(__name__)


class Reconciler:
    """Schedules one try for each record that has a need, and retries those that fail."""

    def __init__(
        self, store: Store, bookings: Bookings, services: Intents, recovery: Recovery
    ) -> None:
        self._store, self._bookings, self._services = store, bookings, services
        self._recovery, self._observer = recovery, bookings.observer
        self._waiting: dict[str, float] = {}
        """When each record is to be tried."""
        self._running: dict[str, asyncio.Task[None]] = {}
        self._unschedulable: OrderedDict[str, float] = OrderedDict()
        self._faulty: OrderedDict[str, float] = OrderedDict()
        """When each record last failed, for lack of capacity or otherwise.

        Neither queue delays the other.
        """
        self._places, self._relief = asyncio.Semaphore(MAX_AT_ONCE), asyncio.Lock()
        self._inputs: tuple[object, ...] = ()
        self._freed, self._freed_at, self._retried_at = 0, 0.0, 0.0
        self._to_drain: set[str] = set()
        """The records that wait to leave a drained platform."""
        self._drained_at = 0.0
        """When a request, or another broker, last took one of them up."""

    @property
    def _rank(self) -> int:
        """This broker's place among the living ones.

        All see the same needs, and act in that order.
        """
        return sum(each < BROKERS + self._store.me for each in self._observer.brokers)

    def step(self) -> None:
        """Judges what has changed, and starts the tries that are due.

        Call it many times a second.
        """
        observer, now = self._observer, time.monotonic()
        for key in observer.review():
            if key in self._to_drain:
                self._drained_at = now
            self._forget(key)
            if need := observer.needs.get(key):
                turns = 0 if need is Need.TAKE_BACK else self._rank + (need in _REQUESTED)
                self._waiting[key] = now + turns * HEAD_START
                if need is Need.DRAIN:
                    self._to_drain.add(key)
        self._retry(now)
        if observer.is_ready:
            for key in [key for key, due in self._waiting.items() if due <= now]:
                if not self._is_seen_to(key, now):
                    self.start(key)

    def _is_seen_to(self, key: str, now: float) -> bool:
        """Whether a request or a broker is at work on it, or soon will be."""
        if key in self._to_drain and now < self._drained_at + (self._rank + 1) * HEAD_START:
            return True
        observer = self._observer
        return observer.needs.get(key) in _REQUESTED and locks.PREFIX + key in observer.claims

    def _forget(self, key: str) -> None:
        self._to_drain.discard(key)
        for each in (self._waiting, self._unschedulable, self._faulty):
            each.pop(key, None)

    def _retry(self, now: float) -> None:
        observer, registry = self._observer, self._bookings.registry
        silent = {name for name, each in registry.reports.peers.items() if each.silence}
        inputs = registry.changes, registry.reports.connections, observer.ledger.drained, silent
        if inputs != self._inputs:
            self._inputs = inputs
            self._wake([*self._unschedulable, *self._faulty])
        if self._freed != observer.freed and now > self._freed_at + FREED_RETRY_SECONDS:
            self._freed, self._freed_at = observer.freed, now
            self._wake([key for key in self._unschedulable if key.startswith(BOOKINGS)])
        # A measured load, or another provider's domain, changes without an event.
        if now > self._retried_at + RETRY_SPACING:
            self._retried_at = now
            for queue in filter(None, (self._unschedulable, self._faulty)):
                key, tried_at = next(iter(queue.items()))
                if now > tried_at + RETRY_SECONDS:
                    del queue[key]
                    self._waiting[key] = now

    def _wake(self, keys: Collection[str]) -> None:
        due = time.monotonic() + self._rank * HEAD_START
        for key in keys:
            self._forget(key)
            self._waiting[key] = due

    def start(self, key: str, *, is_claimed: bool = False) -> None:
        """Tries to meet the record's need now. With `is_claimed`, a claim on it is to be ended."""
        if key not in self._running:
            self._forget(key)
            self._observer.trying.add(key)
            self._running[key] = asyncio.create_task(self._try(key, is_claimed))

    async def _try(self, key: str, is_claimed: bool) -> None:
        observer = self._observer
        failure: Exception | None = None
        earlier = observer.failures.get(key)
        try:
            async with self._places:
                await self._meet(key, is_claimed)
        except Ended:
            pass
        except (Infeasible, Undecided, StoreError, StoreRefused) as error:
            failure = error.with_traceback(None)
            if earlier is None:
                log.warning("%s stays as it is for now: %s", self._named(key), error)
        except Exception as error:
            failure = error
            log.exception("cannot see to %s", key)
        finally:
            del self._running[key]
        observer.note_try(key, failure)
        if key in observer.needs and key not in self._waiting:
            queue = self._unschedulable if conditions.is_unschedulable(failure) else self._faulty
            queue[key] = time.monotonic()
        if earlier is not None and failure is None:
            # What has let this one through may let others through.
            self._wake(
                [*(self._unschedulable if conditions.is_unschedulable(earlier) else self._faulty)]
            )

    def _named(self, key: str) -> str:
        booking = self._observer.bookings.get(key.removeprefix(BOOKINGS))
        return f"service {booking.service} of {booking.tenant}" if booking else key

    async def _meet(self, key: str, is_claimed: bool) -> None:
        booking_id, need = key.removeprefix(BOOKINGS), self._observer.needs.get(key)
        if not key.startswith(BOOKINGS):
            # A claim that names no record finds no service, and so ends.
            await self._services.settle(key)
        elif need is Need.TAKE_BACK:
            await self._recovery.take_back(booking_id)
        elif need is Need.RELIEVE:
            # One at a time, so that no more are moved than must be.
            async with self._relief:
                await self._observer.read_ledger()
                await self._mend(booking_id, is_claimed)
        else:
            await self._mend(booking_id, is_claimed)

    async def _mend(self, booking_id: str, is_claimed: bool) -> None:
        observer = self._observer
        known = observer.bookings.get(booking_id)
        if known and not is_claimed:
            need = observer.of_booking(booking_id, known).need
            is_doubtful = self._unschedulable or BOOKINGS + booking_id in observer.failures
            if need in _MOVES and is_doubtful:
                # That there is no plan is found without a write to the store.
                await asyncio.sleep(0)
                accounts, segment = self._bookings.accounts, known.layout.segment
                giving_up, mends = self._given_up(need, known), need is Need.REPLICATE
                replan(accounts, observer.ledger, known, segment, *giving_up, mends=mends)

        async def step(job: BookingSteps) -> None:
            await job.settle()
            if job.booking is None:
                return
            need = observer.of_booking(booking_id, job.booking).need
            if need is Need.RESTORE and job.booking.layout.version:
                await job.restore()
            elif need is Need.RESTORE or need in _MOVES:
                await job.move(*self._given_up(need, job.booking), mends=need is Need.REPLICATE)

        await self._bookings.on(booking_id, step)

    def _given_up(
        self, need: Need | None, booking: Booking
    ) -> tuple[Collection[str], Collection[str]]:
        """Returns the platforms to leave, and the resources to take less of."""
        facts = self._observer.facts
        avoided = facts.drained.intersection(booking.layout.inner)
        return (
            avoided if need is Need.DRAIN else (),
            facts.overbooked if need is Need.RELIEVE else (),
        )

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()
