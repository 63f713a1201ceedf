"""Finds the expectations that must hold across services whose traffic overlaps."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from flowsig.check import changes
from flowsig.check.worker.pool import Nesting
from flowsig.nslp.model import Expected, Fpr, ServiceKey
from flowsig.nslp.uni import PlanRequest
from signald.protocol.core.state import Service
from signald.protocol.head.context import HeadContext


def nestings(head: HeadContext, service: Service, fpr: Fpr) -> Iterator[Nesting]:
    """Yields what flowcheck must test beyond the FPR itself.

    A narrower service takes traffic from a wider one, and so must meet the wider one's
    expectations.
    """
    current, filled = service.running, head.reconciler.sets.filled
    for other, route in _neighbours(head, service, head.table.with_expectations):
        if (due := _due(fpr, route, route.expectations)) and not changes.is_alike(fpr, current):
            whose = f"it takes traffic of {other}, and an expectation of that"
            yield Nesting(whose, due, None, filled(route).sets)
    if not any(each.is_guard for each in fpr.expectations):
        return
    placed = changes.in_place(fpr, current)
    if new := tuple(each for each in fpr.expectations if each not in placed):
        for other, route in _neighbours(head, service, head.table.services.values()):
            if due := _due(route, fpr, new):
                whose = f"{other} takes some of its traffic, and there an expectation"
                yield Nesting(whose, due, filled(route), filled(fpr).sets)


def _neighbours(
    head: HeadContext, service: Service, among: Iterable[Service]
) -> Iterator[tuple[ServiceKey, Fpr]]:
    """Yields the routes of the tenant's other services. Only those may overlap with this one."""
    request, own = service.job.request, service.key
    whose, gone = (service.record.coordinator, own.tenant), {own}
    if isinstance(request, PlanRequest):
        gone.update(request.without)
        planned = head.dry_runs.routes(own, service.job.by_admin, request.batch).items()
        yield from ((key, e) for key, e in planned if key != own and key.tenant == own.tenant)
    for other in list(among):
        if (other.record.coordinator, other.key.tenant) == whose and other.key not in gone:
            yield from ((other.key, each) for each in other.routes)


def _due(inner: Fpr, outer: Fpr, expectations: tuple[Expected, ...]) -> tuple[Expected, ...]:
    """Returns the outer route's expectations that apply to the inner one, at its interfaces."""
    return tuple(
        replace(each, interface=own)
        for own, other in changes.nested(inner, outer)
        for each in expectations
        if each.is_guard and each.interface in ("", other)
    )
