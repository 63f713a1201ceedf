"""Builds the reply to `broker-show`."""

from msgspec.structs import replace

from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Plan
from flowsig.nslp.uni import Outcome
from svcbrokerd import ownership
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.observing.conditions import Condition
from svcbrokerd.observing.observer import Observer
from svcbrokerd.store import records
from svcbrokerd.store.records import BOOKINGS, Booking, Service


async def of(bookings: Bookings, tenant: str | None) -> api.Reply:
    """Lists platforms, links and services. A tenant sees only its own services."""
    prefix = records.SERVICES if tenant is None else records.services_of(tenant)
    observer, registry = bookings.observer, bookings.registry
    services, held = await observer.read_services(prefix), await bookings.all()
    await observer.read_ledger()
    shown = []
    for key, service in services.items():
        if service.intent is not None:
            info = _service(observer, key, service, held.pop(service.attempt, None))
            shown.append(
                replace(info, folder=service.folder.seen_by(tenant) if service.folder else "")
            )
        elif not any(each in held and not held[each].awaited for each in service.doomed):
            cause = str(observer.failures.get(key, ""))
            shown.append(api.ServiceInfo(*records.names_of(key), "deleting", cause))
    if tenant is not None:
        return api.Reply(Outcome.DONE, provider=bookings.provider, services=tuple(shown))
    # One that only awaits a lost platform holds nothing, and is nobody's concern.
    shown += (_booking(observer, key, each) for key, each in held.items() if not each.awaited)
    for key in observer.failures:
        booking_id = key.removeprefix(BOOKINGS)
        if key.startswith(BOOKINGS) and booking_id not in observer.bookings:
            cause = observer.of_booking(booking_id, None).cause
            keys = {each.key for each in registry.holders(booking_id).values()}
            shown += (api.ServiceInfo(e.tenant, e.service, "degraded", cause) for e in keys)
    ledger = observer.ledger
    platforms = (
        api.PlatformInfo(
            name,
            "lost" if name in registry.lost else "drained" if name in ledger.drained else "alive",
            each.capacity,
            each.load,
            ledger.booked.cycles.get(name, 0.0),
            round(registry.silence(name), 3),
        )
        for name, each in sorted(registry.known.items())
    )
    return api.Reply(
        Outcome.DONE,
        provider=bookings.provider,
        platforms=tuple(platforms),
        links=tuple(api.LinkInfo(*each) for each in sorted(ledger.booked.bandwidth.items())),
        services=tuple(shown),
    )


def _service(
    observer: Observer, key: str, service: Service, booking: Booking | None
) -> api.ServiceInfo:
    plan = service.plan
    if plan and booking:
        now = ownership.plan_of(booking.layout, plan.parts)
        plan = Plan(now.parts, plan.reasons) if service.peers else now
    state, cause = _state(booking, observer.of_service(key, service, booking))
    return api.ServiceInfo(*records.names_of(key), state, cause, plan, service.intent)


def _booking(observer: Observer, booking_id: str, booking: Booking) -> api.ServiceInfo:
    state, cause = _state(booking, observer.of_booking(booking_id, booking))
    plan = ownership.plan_of(booking.layout)
    return api.ServiceInfo(booking.tenant, booking.service, state, cause, plan)


def _state(booking: Booking | None, condition: Condition) -> tuple[api.ServiceState, str]:
    text = "; ".join(filter(None, (condition.cause, condition.remark)))
    if booking and booking.is_released:
        return "deleting", text
    if condition.cause:
        return "degraded", text
    if booking and (booking.coming or booking.alternate):
        return "changing", text
    return "reserved" if booking and booking.expires is not None else "active", text
