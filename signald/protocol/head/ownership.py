"""Keeps track of who has made a service: its broker or its folder, and its last change."""

from typing import Any

from msgspec.structs import replace

from flowsig.middleboxes.bras import passwords
from flowsig.nslp.model import ChangeNote, Folder, Fpr, Generation, Owner, Unconfirmed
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


def folder_after(service: Service) -> Folder | None:
    """Returns the service's folder once the present request is done."""
    job, current = service.job, service.record.current
    assert isinstance(job.request, SetupRequest)
    if (name := job.request.folder) is None:
        return current.folder if current else job.folder
    return Folder(name, "" if job.by_admin else service.key.tenant) if name else None


def unconfirmed_objection(service: Service) -> str:
    """Returns why the present request cannot be made with, or during, a wait for a confirmation."""
    job, current = service.job, service.record.current
    assert isinstance(job.request, SetupRequest)
    if current is None or job.is_own or job.set_change or job.goes_back:
        return ""
    if current.unconfirmed:
        # Else going back would undo this change too, and its maker would not know.
        return (
            f"generation {current.number} is not confirmed yet; run `confirm` or `rollback` first"
        )
    if job.request.confirm_seconds and passwords.in_clear(current.fpr):
        return "it could not go back to passwords in the clear; apply it once without --confirm"
    return ""


def marks(service: Service, now: int) -> dict[str, Any]:
    """Returns the fields of the next generation that say where it comes from."""
    job, current = service.job, service.record.current
    assert isinstance(job.request, SetupRequest)
    note, waiting = ChangeNote(now, job.by, job.what), current.unconfirmed if current else None
    if job.goes_back or job.confirms:
        waiting = None
    elif seconds := job.request.confirm_seconds:
        waiting = Unconfirmed(now + seconds * 10**6, seconds, current.number if current else 0)
    found: dict[str, Any] = {"note": note, "folder": folder_after(service), "unconfirmed": waiting}
    if current and (job.is_refresh or job.set_change):
        found["note"] = current.note or ChangeNote(current.stamp)
        found["amended"] = note if job.set_change else current.amended
    return found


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
