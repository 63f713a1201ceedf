"""Moves services off a platform that is drained, while the operator waits."""

import asyncio

from flowsig.nslp import uni
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.steps import BookingSteps, words_of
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
        return not booking.awaited and any(platform in each.members for each in layouts)

    async def move(booking_id: str, booking: Booking) -> str:
        """Moves one booking. Returns why that has failed, if it has."""
        if platform not in booking.layout.inner and not booking.coming:
            return ""

        async def step(job: BookingSteps) -> None:
            await job.settle()
            now = job.booking
            if now and now.is_standing and platform in now.layout.inner:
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
    relieved = await _hand_over(bookings, platform, {k: e for k, e in after.items() if is_on(e)})
    for (booking_id, booking), failure in zip(before.items(), failures, strict=True):
        name, now = f"service {booking.service} (tenant {booking.tenant})", after.get(booking_id)
        if now is None or now.awaited:
            moved.append(f"{name} is gone")
        elif not is_on(now):
            moved.append(f"{name} has moved to {now.layout.route_text}")
        elif booking_id in relieved:
            moved.append(f"{name} stays loaded, and its other replicas have the traffic")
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


async def _hand_over(bookings: Bookings, platform: str, staying: dict[str, Booking]) -> set[str]:
    """Has the platform leave its traffic to its replicas. Returns the bookings for which it has."""
    replicated = {
        key: each
        for key, each in staying.items()
        if any(platform in stage and len(stage) > 1 for stage in each.layout.stages)
    }
    if not replicated or bookings.registry.is_gone(platform):
        return set()
    request = uni.DrainRequest(platform=platform)
    reply = await bookings.heads.send(bookings.registry.known[platform], request)
    if not (reply.ok or 0 < len(reply.remarks) < uni.MAX_STAYING):
        return set()
    named = "".join(each.text for each in reply.remarks)
    return {key for key, each in replicated.items() if each.flow not in named}


async def take_back(bookings: Bookings, platform: str) -> tuple[str, ...]:
    """Lets the platform take traffic from its replicas again. Returns a remark if it may not."""
    registry = bookings.registry
    if platform in registry.outdated:
        return ()
    if registry.is_gone(platform):
        return (
            f"{platform} is lost; if it has left its traffic to replicas, undrain it when back",
        )
    request = uni.DrainRequest(platform=platform, undoes=True)
    reply = await bookings.heads.send(registry.known[platform], request)
    return () if reply.ok else (f"it takes no traffic back from replicas: {words_of(reply)}",)
