"""Operators' intents: each is carried out by one attempt, in this domain or across providers."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from flowsig.check.examiner import Examiner
from flowsig.nslp.broker import Intent, Plan
from flowsig.nslp.model import Expected
from svcbrokerd import expecting, planning, records
from svcbrokerd.bookings import RETRY_SECONDS, Bookings
from svcbrokerd.domain import End, Infeasible, Segment, Solution, Usage, View
from svcbrokerd.job import Undecided
from svcbrokerd.records import Service
from svcbrokerd.replanning import replan
from svcbrokerd.store import Store
from svcbrokerd.work import Turn, Work

if TYPE_CHECKING:
    from svcbrokerd.providers import Providers

LEASE_SECONDS = 60.0
REMOVAL_SECONDS = 5.0
INSIDE = "own-"
"""How the id of an attempt within this domain begins."""

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


def segment_of(intent: Intent) -> Segment:
    return Segment(
        End(prefix=intent.source),
        End(prefix=intent.destination),
        planning.traffic_of(intent),
        intent.chain,
        intent.bandwidth,
        intent.packet_size,
        intent.most_delay,
        intent.objective,
        keeps=intent.keeps,
        expectations=intent.expectations or (),
    )


def plan_of(solution: Solution) -> Plan:
    return Plan((solution.part,), solution.reasons)


class _Job:
    """One service, during one turn."""

    def __init__(self, turn: Turn, record: Service) -> None:
        self.turn, self.record = turn, record

    async def save(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        if record != self.record:
            is_wanted = record.intent is not None or record.doomed
            await self.turn.write(msgspec.json.encode(record) if is_wanted else None)
            self.record = record

    async def doom(self, **changes: Any) -> None:
        doomed = tuple(filter(None, (*self.record.doomed, self.record.attempt)))
        await self.save(attempt="", plan=None, doomed=doomed, **changes)

    def others(self, attempt: str) -> tuple[str, ...]:
        return tuple(each for each in self.record.doomed if each != attempt)


class Services:
    def __init__(
        self, store: Store, work: Work, bookings: Bookings, providers: Providers | None
    ) -> None:
        self._store, self._work = store, work
        self._bookings, self._providers = bookings, providers
        self.examiner = Examiner()
        self._removals: dict[str, asyncio.Task[None]] = {}

    async def _on(self, key: str, step: Callable[[_Job], Awaitable[_Result]]) -> _Result:
        async def run(turn: Turn) -> _Result:
            job = _Job(turn, await records.read(self._store, key, Service) or Service())
            is_settled = True
            try:
                return await step(job)
            except Undecided:
                is_settled = False
                raise
            finally:
                left = job.record
                is_settled &= not left.doomed and bool(left.intent) == bool(left.attempt)
                turn.due = None if is_settled else time.time() + RETRY_SECONDS

        return await self._work.on(key, run)

    async def _across(self, intent: Intent) -> Providers | None:
        """Whom to ask, if the intent leaves the domain."""
        registry = self._bookings.registry
        await registry.warm()
        # An end point behind a platform that is lost is ours all the same.
        view = View(self._bookings.provider, registry.known, Usage())
        is_ours = planning.owns(view, intent.source), planning.owns(view, intent.destination)
        return self._providers if is_ours == (True, False) else None

    async def plan(self, intent: Intent) -> tuple[Plan, tuple[str, ...]]:
        """What `send` would do now, and what cannot be told of its expectations."""
        key = records.services_of(intent.tenant) + intent.service
        record = await records.read(self._store, key, Service)
        return await self._plan(intent.following(record.intent if record else None), record)

    async def _plan(self, intent: Intent, record: Service | None) -> tuple[Plan, tuple[str, ...]]:
        expecting.check_patterns(intent, record.intent if record else None)
        providers = await self._across(intent)
        case, kept = self._case(intent), _unaffected(intent, record)
        if providers:
            plan = await providers.plan(intent)
            return plan, await expecting.verify_across(
                *case, plan, kept
            ) if intent.expectations else ()
        solution = await self._solve(intent, record)
        remarks = await expecting.verify(*case, solution, kept) if intent.expectations else ()
        return plan_of(solution), remarks

    async def _verify(self, intent: Intent, record: Service) -> tuple[str, ...]:
        expecting.check_patterns(intent, record.intent)
        if not intent.expectations:
            return ()
        if (
            record.plan
            and not record.attempt.startswith(INSIDE)
            and _is_same_service(record.intent, intent)
        ):
            # It stays as it runs, and providers that are full would not bid for it again.
            kept = _unaffected(intent, record)
            return await expecting.verify_across(*self._case(intent), record.plan, kept)
        return (await self._plan(intent, record))[1]

    def _case(self, intent: Intent) -> tuple[Examiner, Intent, View, Segment]:
        view = View(self._bookings.provider, self._bookings.registry.known, Usage())
        return self.examiner, intent, view, segment_of(intent)

    async def _solve(self, intent: Intent, record: Service | None) -> Solution:
        booking = await self._bookings.get(record.attempt) if record else None
        accounts, segment = self._bookings.accounts, segment_of(intent)
        ledger, _ = await accounts.read()
        if booking is None or not _has_same_ends(booking.layout.segment, segment):
            view = accounts.view(ledger, booking.held if booking else Usage())
            return planning.solve(view, segment)
        if booking.layout.segment == segment:
            return booking.layout.solution
        route = booking.layout.platforms
        view = accounts.view(ledger, booking.held, despite=(route[0], route[-1]))
        return replan(view, segment, booking.layout.solution)

    async def send(self, intent: Intent) -> tuple[Plan, bool, tuple[str, ...]]:
        """Returns once the service runs and is on disk: with whether anything has changed, and
        what cannot be told of its expectations."""

        async def step(job: _Job) -> tuple[Plan, bool, tuple[str, ...]]:
            await self._undo(job)
            wanted = intent.following(job.record.intent)
            remarks = await self._verify(wanted, job.record)
            return *await self._send(job, wanted), remarks

        return await self._on(records.services_of(intent.tenant) + intent.service, step)

    async def _send(self, job: _Job, intent: Intent) -> tuple[Plan, bool]:
        old = job.record
        if old.intent is None or not old.attempt:
            return await self._attempt(job, intent), True
        if not old.attempt.startswith(INSIDE):
            if _is_same_service(old.intent, intent) and old.plan is not None:
                await job.save(intent=intent)
                return old.plan, old.intent != intent
        elif _has_same_ends(segment_of(old.intent), segment_of(intent)):
            solution, has_changed = await self._bookings.update(old.attempt, segment_of(intent))
            await job.save(intent=intent, plan=plan_of(solution))
            return plan_of(solution), has_changed
        return await self._replace(job, intent), True

    async def _replace(self, job: _Job, intent: Intent) -> Plan:
        """The old one goes first, since platforms refuse two services for the same traffic."""
        await self._plan(replace(intent, expectations=None), job.record)
        await job.doom()
        await self._undo(job)
        try:
            return await self._attempt(job, intent)
        except Infeasible:
            await self._settle(job)
            raise

    async def _attempt(self, job: _Job, intent: Intent) -> Plan:
        providers = await self._across(intent)
        attempt = ("" if providers else INSIDE) + secrets.token_hex(16)
        await job.save(doomed=(*job.record.doomed, attempt))
        try:
            if providers is not None:
                plan = await providers.set_up(intent, attempt)
            else:
                plan = await self._set_up(intent, attempt)
        except Infeasible:
            await self._undo(job)
            raise
        doomed = job.others(attempt)
        await job.save(intent=intent, attempt=attempt, plan=plan, doomed=doomed, trouble="")
        return plan

    async def _set_up(self, intent: Intent, attempt: str) -> Plan:
        domain, segment = self._bookings, segment_of(intent)
        solution = await domain.reserve(
            attempt, intent.tenant, segment, LEASE_SECONDS, intent.service
        )
        await domain.build(attempt, None, None)
        await domain.confirm(attempt)
        return plan_of(solution)

    async def delete(self, tenant: str, service: str) -> tuple[bool, str]:
        """Whether there was such a service, and why something of it is left, if it is."""

        async def step(job: _Job) -> tuple[bool, str]:
            existed = job.record != Service()
            await job.doom(intent=None)
            return existed, await self._undo(job)

        return await self._on(records.services_of(tenant) + service, step)

    async def _undo(self, job: _Job) -> str:
        cause = ""
        for attempt in job.record.doomed:
            if attempt.startswith(INSIDE):
                await self._bookings.release(attempt)
                if left := await self._bookings.get(attempt):
                    cause = left.trouble
            elif self._providers is None:
                cause = "other providers have parts of it, and inter-as-address is not set"
                continue
            elif not await self._remove(self._providers, attempt):
                cause = "a provider has yet to confirm that it has let go"
                continue
            await job.save(doomed=job.others(attempt))
        return cause

    async def _remove(self, providers: Providers, attempt: str) -> bool:
        """Waits the first time alone: a provider that is down must not hold later requests up."""
        if attempt not in self._removals:
            self._removals[attempt] = asyncio.create_task(providers.remove(attempt))
            await asyncio.wait([self._removals[attempt]], timeout=REMOVAL_SECONDS)
        if not self._removals[attempt].done():
            return False
        self._removals.pop(attempt).result()
        return True

    async def _settle(self, job: _Job) -> None:
        await self._undo(job)
        if job.record.intent is not None and not job.record.attempt:
            try:
                await self._attempt(job, job.record.intent)
            except Infeasible as error:
                await job.save(trouble=f"it cannot be set up again: {error}")

    async def settle(self, key: str) -> None:
        """Undoes what was never acknowledged, and restores what was."""

        async def step(job: _Job) -> None:
            await self._settle(job)
            intent, attempt = job.record.intent, job.record.attempt
            booking = await self._bookings.get(attempt) if attempt.startswith(INSIDE) else None
            if (
                intent
                and booking
                and (booking.coming or booking.layout).segment != segment_of(intent)
            ):
                await self._bookings.update(attempt, segment_of(intent))

        await self._on(key, step)


def _is_same_service(old: Intent | None, new: Intent) -> bool:
    return old is not None and replace(old, expectations=new.expectations) == new


def _unaffected(intent: Intent, record: Service | None) -> tuple[Expected, ...]:
    old = record.intent if record else None
    return old.expectations or () if old and _is_same_service(old, intent) else ()


def _has_same_ends(one: Segment, other: Segment) -> bool:
    return (one.entry, one.exit) == (other.entry, other.exit)
