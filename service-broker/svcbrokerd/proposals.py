"""What sending an intent would do, and whether its expectations would hold. It books nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowsig.check.worker.pool import CheckPool
from flowsig.nslp.broker import Intent, Plan
from svcbrokerd import planning, verify
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import NOTHING, View
from svcbrokerd.observing.conditions import Need
from svcbrokerd.planning.confining import is_within
from svcbrokerd.store.records import INSIDE, Booking, Service

if TYPE_CHECKING:
    from svcbrokerd.providers import Providers


def is_same_service(old: Intent | None, new: Intent) -> bool:
    """Whether two intents differ in their expectations at most."""
    return old is not None and replace(old, expectations=new.expectations) == new


def wanted_after(current: Intent | None, sent: Intent) -> Intent:
    """Returns the intent to carry out. An administrator's change keeps a tenant's confinement.

    That ends only if the change takes other traffic altogether.
    """
    if current and not sent.confined_to and is_within(sent.source, current.confined_to):
        sent = replace(sent, confined_to=current.confined_to)
    return sent.following(current)


class Proposals:
    def __init__(self, bookings: Bookings, providers: Providers | None) -> None:
        self._bookings, self._providers = bookings, providers
        self.check_pool = CheckPool()

    def _whole_domain(self) -> View:
        """Returns all platforms, since an end point behind a lost one is ours all the same."""
        return View(self._bookings.provider, self._bookings.registry.known, NOTHING)

    async def across(self, intent: Intent) -> Providers | None:
        """Returns the other providers if the intent leaves the domain, and None if it does not."""
        await self._bookings.registry.warm()
        view = self._whole_domain()
        is_ours = planning.owns(view, intent.source), planning.owns(view, intent.destination)
        return self._providers if is_ours == (True, False) else None

    async def kept(self, key: str, record: Service, intent: Intent) -> Booking | None:
        """Returns the service's booking, if the intent can be met by an update of what runs."""
        old = record.intent
        booking = await self._bookings.get(record.attempt) if record.attempt else None
        if old is None or booking is None or booking.is_released:
            return None
        if (old.source, old.destination) != (intent.source, intent.destination):
            return None
        need = self._bookings.observer.of_service(key, record, booking).need
        return None if need is Need.REPLACE else booking

    async def propose(
        self, key: str, record: Service, intent: Intent
    ) -> tuple[Plan, tuple[str, ...]]:
        """Returns the plan for an intent, and what cannot be told of its expectations."""
        verify.check_patterns(intent, record.intent)
        booking, segment = await self.kept(key, record, intent), planning.segment_of(intent)
        old = record.intent
        unaffected = old.expectations or () if old and is_same_service(old, intent) else ()
        case = self.check_pool, intent, self._whole_domain(), segment
        providers = await self.across(intent) if booking is None else self._providers
        if providers and (booking is None or not record.attempt.startswith(INSIDE)):
            if booking is None or record.plan is None:
                plan = await providers.plan(intent, record.attempt)
            elif is_same_service(old, intent):
                plan = record.plan
            else:
                plan = await providers.plan_change(intent, record)
            if not intent.expectations:
                return plan, ()
            return plan, await verify.verify_across(*case, plan, unaffected)
        if booking is None:
            solution = planning.solve(await self._bookings.view(record.attempt), segment)
        else:
            solution = await self._bookings.plan_update(booking, segment)
        remarks = await verify.verify(*case, solution, unaffected) if intent.expectations else ()
        return Plan((solution.part,), solution.reasons), remarks
