"""Keeps track of the broker that owns a service, and of changes that others make to it."""

from msgspec.structs import replace

from flowsig.nslp.model import Fpr, Generation, Owner
from flowsig.nslp.nni import Record
from flowsig.nslp.uni import RELEASED, Remark, SetupRequest
from signald.protocol.core.state import Service


def objection(record: Record, request: SetupRequest) -> str:
    """Returns why a broker's request is out of date, or "".

    A broker that has stalled, or has an old store, must not undo what was done since.
    """
    if request.owner is None:
        return ""
    if record.is_released:
        return RELEASED
    current = record.current
    if current and current.owner and current.owner.version > request.owner.version:
        return "a broker has made a later change to this service"
    return ""


def owner_after(service: Service, fpr: Fpr) -> Owner | None:
    """Returns the service's owner once the present request has given it this FPR."""
    request, current = service.job.request, service.record.current
    assert isinstance(request, SetupRequest)
    if request.owner or current is None or current.owner is None:
        return request.owner
    is_edited = current.owner.is_edited or replace(current.fpr, name=fpr.name) != fpr
    return replace(current.owner, is_edited=is_edited)


def remarks(generation: Generation) -> tuple[Remark, ...]:
    """Warns an operator who has changed a service that a broker owns."""
    if generation.owner is None or not generation.owner.is_edited:
        return ()
    text = "a broker owns this service and will undo the change; change its intent instead"
    return (Remark(generation.key.head, text),)


def remarks_on_deletion(current: Generation | None) -> tuple[Remark, ...]:
    """Warns an operator who deletes a service that a broker owns."""
    if current is None or current.owner is None:
        return ()
    text = "a broker owns this service and will set it up again; use `intent-delete`"
    return (Remark(current.key.head, text),)
