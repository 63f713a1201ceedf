"""Takes back from the platforms what a broker made, and the store does not have."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from svcbrokerd import ownership
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import BookingSteps, words_of
from svcbrokerd.domain import Undecided
from svcbrokerd.intents import Intents, LockedService
from svcbrokerd.store import records
from svcbrokerd.store.records import Booking

if TYPE_CHECKING:
    from svcbrokerd.providers import Providers

log = logging.getLogger(__name__)


class Recovery:
    """Rebuilds the store's records from the marks that services carry on the platforms."""

    def __init__(self, bookings: Bookings, services: Intents, providers: Providers | None) -> None:
        self._bookings, self._services, self._providers = bookings, services, providers

    async def take_back(self, booking_id: str) -> None:
        reports = self._bookings.registry.holders(booking_id).values()
        key = next((each.key for each in reports), None)
        if key is None:
            return
        if records.peer_of(booking_id):
            await self._bookings.on(booking_id, lambda job: self._adopt(job, key, None))
            return

        async def step(service: LockedService) -> None:
            await self._bookings.on(booking_id, lambda job: self._adopt(job, key, service))

        await self._services.on(records.services_of(key.tenant) + key.service, step)

    async def _adopt(
        self, job: BookingSteps, key: ServiceKey, service: LockedService | None
    ) -> None:
        """Stores a service that was found.

        The booking goes last, so a broker that dies starts again.
        """
        old = job.booking
        if old is not None and (not old.is_standing or old.coming):
            return
        found = await self._fetch(job.id, key, asks_members=old is None)
        if found is None:
            return
        if old and not old.is_unverified and old.layout.version >= found.layout.version:
            return
        if self._providers is not None:
            await self._providers.take_back(job.id, found)
        if service is not None:
            await self._adopt_intent(service, job.id, found)
        await job.book(lambda _: found)
        log.warning("service %s of %s is taken back from the platforms", key.service, key.tenant)

    async def _fetch(
        self, booking_id: str, key: ServiceKey, *, asks_members: bool
    ) -> Booking | None:
        """Asks the head, or else a member, what it has at this moment.

        A report may be out of date.
        """
        registry = self._bookings.registry
        holders = registry.holders(booking_id)
        head = registry.reports.coordinator(booking_id, [key.head, *holders])
        asked = [] if registry.is_gone(head) else [head]
        if asks_members:
            asked += sorted(holders.keys() - {head}, key=lambda each: -holders[each].version)
        request = uni.ShowRequest(service=key.service, owned_flow=key.flow)
        for name in asked:
            reply = await self._bookings.heads.send(registry.known[name], request)
            if reply.cause == uni.RELEASED:
                return None
            if not reply.ok:
                raise Undecided(words_of(reply))
            for shown in reply.services:
                if shown.key == key and shown.owner and shown.owner.booking == booking_id:
                    return replace(ownership.booking_of(shown), is_unverified=name != head)
        return None

    async def _adopt_intent(self, job: LockedService, attempt: str, found: Booking) -> None:
        record, layout = job.record, found.layout
        if attempt in record.doomed:
            return
        intent, is_another = ownership.intent_of(layout), record.attempt not in ("", attempt)
        rival = await self._bookings.get(record.attempt) if is_another else None
        if rival and rival.is_standing and rival.layout.version > layout.version:
            await job.save(doomed=(*record.doomed, attempt))
            return
        if intent is None and record.attempt == attempt:
            return
        if intent is None:
            raise Undecided("its note has no intent")
        await job.save(
            intent=intent,
            attempt=attempt,
            plan=ownership.plan_of(layout),
            revision=layout.purpose.revision,
            has_agreed_borders=bool(found.exit and found.exit.own_key),
            doomed=(*record.doomed, record.attempt) if is_another else record.doomed,
        )
