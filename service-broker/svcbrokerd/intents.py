"""Operators' intents: each is carried out by one attempt, in this domain or across providers."""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from flowsig.nslp.broker import Intent, Plan
from flowsig.nslp.model import Folder
from svcbrokerd import ownership, planning, verify
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import BookingSteps, Ended
from svcbrokerd.domain import Infeasible, Undecided
from svcbrokerd.observing import conditions
from svcbrokerd.observing.conditions import Need
from svcbrokerd.proposals import Proposals, is_same_service, wanted_after
from svcbrokerd.store import Store, StoreRefused, records
from svcbrokerd.store.locks import RecordLock, RecordLocks
from svcbrokerd.store.records import INSIDE, Booking, Service

if TYPE_CHECKING:
    from svcbrokerd.providers import Providers

_NO_PEERS = "other providers have parts of it, and inter-as-address is not set"

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class LockedService:
    """A service's record, while its lock is held."""

    def __init__(self, turn: RecordLock, record: Service) -> None:
        self._turn, self.key, self.record = turn, turn.key, record

    async def save(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        if record != self.record:
            is_wanted = record.intent is not None or record.doomed
            await self._turn.write(msgspec.json.encode(record) if is_wanted else None)
            self.record = record

    async def doom(self, **changes: Any) -> None:
        doomed = tuple(filter(None, (*self.record.doomed, self.record.attempt)))
        await self.save(attempt="", plan=None, revision="", doomed=doomed, **changes)

    def others(self, attempt: str) -> tuple[str, ...]:
        return tuple(each for each in self.record.doomed if each != attempt)


class Intents:
    """Plans, sets up, changes and deletes services by their intents."""

    def __init__(
        self, store: Store, work: RecordLocks, bookings: Bookings, providers: Providers | None
    ) -> None:
        self._store, self._work = store, work
        self._bookings, self._providers = bookings, providers
        self.proposals = Proposals(bookings, providers)

    async def on(self, key: str, step: Callable[[LockedService], Awaitable[_Result]]) -> _Result:
        """Runs `step` while no other task and no other broker works on the service."""

        async def run(turn: RecordLock) -> _Result:
            job = LockedService(turn, await records.read(self._store, key, Service) or Service())
            # Whatever is left undone shows in the records, where the reconciler finds it.
            turn.due = None
            return await step(job)

        return await self._work.on(key, run)

    async def plan(self, intent: Intent) -> tuple[Plan, tuple[str, ...]]:
        """Returns the plan that `send` would follow now, and what cannot be told of its
        expectations.
        """
        key = records.services_of(intent.tenant) + intent.service
        record = await records.read(self._store, key, Service) or Service()
        wanted, remarks = await self._wanted(key, record, intent)
        plan, doubts = await self.proposals.propose(key, record, wanted)
        return plan, remarks + doubts

    async def _wanted(
        self, key: str, record: Service, sent: Intent
    ) -> tuple[Intent, tuple[str, ...]]:
        """Works out the intent to carry out.

        One that is sent again is not refused for its confinement.
        """
        old, wanted = record.intent, wanted_after(record.intent, sent)
        if wanted.replicas > 1 and await self.proposals.across(wanted):
            cause = f"{wanted.destination} is in another provider's domain"
            raise Infeasible("replicas", f"{cause}, and replicas are placed only within one")
        if old and old != wanted and old == replace(wanted, confined_to=old.confined_to):
            try:
                await self.proposals.propose(key, record, wanted)
            except Infeasible as error:
                return old, (f"it is not confined to the tenant's present prefixes: {error}",)
        return wanted, ()

    async def send(
        self, intent: Intent, folder: Folder | None = None
    ) -> tuple[Plan, bool, tuple[str, ...]]:
        """Sets an intent up or updates it, and returns once it runs and is on disk.

        Returns its plan, whether anything has changed, and remarks on its expectations and health.
        Without `folder` the service keeps its own, and with a nameless one it has none.
        """

        async def step(job: LockedService) -> tuple[Plan, bool, tuple[str, ...]]:
            await self._undo(job)
            old = job.record
            wanted, remarks = await self._wanted(job.key, old, intent)
            verify.check_patterns(wanted, old.intent)
            if wanted.expectations:
                remarks += (await self.proposals.propose(job.key, old, wanted))[1]
            try:
                has_changed = await self._converge(job, wanted) or old.intent != wanted
            except Ended:
                await self._replace(job, wanted)
                has_changed = True
            if folder is not None:
                await job.save(folder=folder if folder.name else None)
                has_changed = has_changed or job.record.folder != old.folder
            assert job.record.plan is not None
            if job.record.attempt == old.attempt:
                remarks += await self._health(job)
            return job.record.plan, has_changed, remarks

        return await self.on(records.services_of(intent.tenant) + intent.service, step)

    async def _health(self, job: LockedService) -> tuple[str, ...]:
        booking = await self._bookings.get(job.record.attempt)
        cause = self._bookings.observer.of_service(job.key, job.record, booking).cause
        return (f"the service is degraded: {cause}",) if cause else ()

    async def _converge(self, job: LockedService, intent: Intent) -> bool:
        """Makes the platforms run the intent, and tells whether they ran something else."""
        record = job.record
        booking = await self.proposals.kept(job.key, record, intent)
        if booking is None:
            await self._replace(job, intent)
            return True
        if not record.attempt.startswith(INSIDE):
            return await self._converge_across(job, intent, booking)
        segment = planning.segment_of(intent)
        purpose = ownership.purpose_of(intent, segment)
        layout, has_changed = await self._bookings.update(record.attempt, segment, purpose)
        await job.save(intent=intent, plan=ownership.plan_of(layout))
        return has_changed

    async def _converge_across(self, job: LockedService, intent: Intent, booking: Booking) -> bool:
        record, providers = job.record, self._providers
        if providers is None or record.plan is None:
            raise Infeasible("provider", _NO_PEERS)
        own: Booking | None = booking
        was_mended = False
        # Otherwise the update below asks the head, and once is enough.
        if booking.alternate or booking.coming or not is_same_service(record.intent, intent):
            own, was_mended = await self._bookings.conclude(record.attempt, record.revision)
        if own is None:
            raise Ended
        states, were_mended = await providers.verify(record)
        need = conditions.of_parts(record, states).need
        if need is Need.REPLACE:
            await self._replace(job, intent)
            return True
        is_outdated = need is Need.SETTLE or own.layout.purpose.revision != record.revision
        if is_outdated or not is_same_service(record.intent, intent):
            revision = secrets.token_hex(8)
            plan = await providers.change(intent, record, revision)
            await job.save(intent=intent, plan=plan, revision=revision)
            return True
        segment = own.layout.segment
        purpose = ownership.purpose_of(intent, segment, record.plan.parts, record.revision)
        _, has_changed = await self._bookings.update(record.attempt, segment, purpose)
        await job.save(intent=intent)
        return has_changed or was_mended or were_mended

    async def _replace(self, job: LockedService, intent: Intent) -> None:
        """Deletes the service and sets it up anew, since platforms refuse two for the
        same traffic."""
        if attempt := job.record.attempt:
            # Nothing is taken down unless there is a plan for what comes after it.
            bare = replace(intent, expectations=None)
            if providers := await self.proposals.across(bare):
                await providers.plan(bare, attempt)
            else:
                planning.solve(await self._bookings.view(attempt), planning.segment_of(bare))
            await job.doom()
            await self._undo(job)
        try:
            await self._attempt(job, intent)
        except Infeasible:
            if job.record.intent not in (None, intent):
                with contextlib.suppress(Infeasible):
                    await self._attempt(job, job.record.intent or intent)
            raise

    async def _attempt(self, job: LockedService, intent: Intent, tries: int = 3) -> None:
        providers = await self.proposals.across(intent)
        attempt = ("" if providers else INSIDE) + secrets.token_hex(16)
        is_stored = job.record.intent == intent and not job.record.has_agreed_borders
        await job.save(doomed=(*job.record.doomed, attempt))
        try:
            if providers is not None:
                plan = await providers.set_up(intent, attempt, is_stored)
            else:
                segment, names = planning.segment_of(intent), (intent.tenant, intent.service)
                purpose = ownership.purpose_of(intent, segment)
                layout = await self._bookings.set_up(attempt, names, segment, purpose)
                plan = ownership.plan_of(layout)
            await job.save(
                intent=intent,
                attempt=attempt,
                plan=plan,
                doomed=job.others(attempt),
                has_agreed_borders=providers is not None and not is_stored,
            )
        except (Infeasible, StoreRefused) as error:
            await self._undo(job)
            # A border's id is drawn at random, and only its platforms know which are in use.
            if not (isinstance(error, Infeasible) and error.constraint == "tunnel" and tries > 1):
                raise
            await self._attempt(job, intent, tries - 1)

    async def delete(self, tenant: str, service: str) -> tuple[bool, str]:
        """Deletes a service.

        Returns whether it existed, and why something of it is left, if it is.
        """

        async def step(job: LockedService) -> tuple[bool, str]:
            existed, attempt = job.record != Service(), job.record.attempt
            await job.doom(intent=None, folder=None)
            if cause := await self._undo(job):
                return existed, f"{cause}; the broker goes on trying"
            return existed, _left_on_lost(await self._bookings.get(attempt) if attempt else None)

        return await self.on(records.services_of(tenant) + service, step)

    async def _undo(self, job: LockedService) -> str:
        """Releases the doomed attempts. Returns why something is left, if it is."""
        cause = ""
        for attempt in job.record.doomed:
            try:
                await self._bookings.release(attempt)
            except Undecided as error:
                # The booking says that it is released, and is seen to by itself.
                cause = str(error)
            if not attempt.startswith(INSIDE):
                if self._providers is None:
                    cause = _NO_PEERS
                    continue
                if holders := await self._providers.remove(attempt):
                    cause = f"{', '.join(holders)} has yet to confirm that it has let go"
                    continue
            await job.save(doomed=job.others(attempt))
        return cause

    async def settle(self, key: str) -> None:
        """Undoes what was never acknowledged, and restores what was."""

        async def step(job: LockedService) -> None:
            left = await self._undo(job)
            record, intent = job.record, job.record.intent
            booking = await self._bookings.get(record.attempt) if record.attempt else None
            need = self._bookings.observer.of_service(key, record, booking).need
            if intent is not None and need in (Need.SETTLE, Need.REPLACE):
                try:
                    if record.attempt:
                        await self._bookings.on(record.attempt, BookingSteps.check_not_deleted)
                    await self._converge(job, intent)
                except Ended:
                    if not job.record.attempt:
                        raise
                    # Its head has said that a broker deleted it after this store was saved.
                    await job.doom(intent=None, folder=None)
                    left = await self._undo(job)
                if job.record.attempt not in ("", record.attempt):
                    log.warning("service %s of %s is set up anew", intent.service, intent.tenant)
            if left and job.record.doomed:
                raise Undecided(left)

        await self.on(key, step)


def _left_on_lost(booking: Booking | None) -> str:
    if booking is None or not booking.awaited:
        return ""
    lost = ", ".join(booking.awaited)
    return f"its capacity is free; the share on {lost}, which is lost, goes when that is back"
