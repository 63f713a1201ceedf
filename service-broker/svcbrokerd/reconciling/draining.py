"""Moves services off a platform that is drained, while the operator waits."""

import asyncio

from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import BookingSteps
from svcbrokerd.domain import Infeasible, Undecided
from svcbrokerd.reconciling.reconciler import MAX_AT_ONCE
from svcbrokerd.store.records import Booking


async def vacate(bookings: Bookings, platform: str) -> tuple[list[str], list[str]]:
    """Moves services off a platform.

    Returns a line for each that has left, and for each that stays.
    """
    observer, places = bookings.observer, asyncio.Semaphore(MAX_AT_ONCE)

    def is_on(booking: Booking) -> bool:
        layouts = filter(None, (booking.layout, booking.coming))
        return not booking.awaited and any(platform in each.platforms for each in layouts)

    async def move(booking_id: str, booking: Booking) -> str:
        """Moves one booking. Returns why that has failed, if it has."""
        if platform not in booking.layout.platforms[1:-1] and not booking.coming:
            return ""

        async def step(job: BookingSteps) -> None:
            await job.settle()
            now = job.booking
            if now and now.is_standing and platform in now.layout.platforms[1:-1]:
                if now.is_unverified:
                    raise Undecided("its head does not have it")
                await job.move(avoided=[platform])

        try:
            async with places:
                await bookings.on(booking_id, step)
        except (Infeasible, Undecided) as error:
            return f"it cannot be moved: {error}"
        return ""

    await observer.read_ledger()
    before = {key: each for key, each in (await bookings.all()).items() if is_on(each)}
    failures = await asyncio.gather(*map(move, before, before.values()))
    after, moved, staying = await bookings.all(), [], []
    for (booking_id, booking), failure in zip(before.items(), failures, strict=True):
        name, now = f"service {booking.service} (tenant {booking.tenant})", after.get(booking_id)
        if now is None or now.awaited:
            moved.append(f"{name} is gone")
        elif not is_on(now):
            moved.append(f"{name} has moved to {' > '.join(now.layout.platforms)}")
        else:
            found = observer.of_booking(booking_id, now)
            why = failure or found.remark or found.cause or "it is being set up or deleted"
            staying.append(f"{name} stays: {why}")
    reports = bookings.registry.reports.platforms.get(platform)
    for booking_id, report in reports.by_booking.items() if reports else ():
        if booking_id not in after and observer.of_booking(booking_id, None).need:
            name = f"service {report.key.service} (tenant {report.key.tenant})"
            staying.append(f"{name} stays: the store has no record of it")
    return moved, staying
