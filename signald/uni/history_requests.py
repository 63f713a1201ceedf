"""The requests about a service's past: `history`, `rollback` and `confirm`."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import Fpr
from flowsig.nslp.uni import Outcome, Reply, Revision
from signald.protocol import rollback
from signald.protocol.core.state import Refusal, Service
from signald.protocol.head.jobs import UNCONFIRMED
from signald.protocol.status import shown_route
from signald.uni.call import Call

_MOVE_PAUSE = 0.1


def history(call: Call) -> None:
    service = _find(call)

    def show(revisions: list[Revision]) -> None:
        shown = tuple(replace(each, fpr=each.fpr and shown_route(each.fpr)) for each in revisions)
        current = service.record.current
        call.done(
            revisions=shown,
            generation=current.number if current else 0,
            unconfirmed=current.unconfirmed if current else None,
        )

    _with_history(call, service, show)


def roll_back(call: Call) -> None:
    service = _find(call)

    def go_back(revisions: list[Revision]) -> None:
        current, wanted = service.record.current, call.request.generation
        if current and current.unconfirmed and not wanted:
            # A failover may have made a generation since.
            wanted = current.unconfirmed.back_to
            if not wanted:
                raise Refusal("it has only just been set up; `delete` takes that back")
        revision = rollback.choose(revisions, current.number if current else 0, wanted)
        if isinstance(revision, str):
            raise Refusal(revision)
        fpr = rollback.route_of(call.node.reconciler.sets.held, service, revision)
        if isinstance(fpr, str):
            raise Refusal(fpr)
        text = f"rollback to generation {revision.generation}"
        # As with a write to a PM, going back lifts none of a tenant's limits.
        call.queue(
            service.key,
            _request(call, service, fpr),
            revision.by_admin and call.tenant is None,
            lambda reply: call.respond(replace(reply, text=text)),
            text,
            goes_back=True,
            folder=revision.folder,
        )

    if _is_coordinator(call, service):
        _with_history(call, service, go_back)


def confirm(call: Call) -> None:
    service = _find(call)
    if _is_coordinator(call, service):
        _confirm(call, service, call.node.env.now() + call.wait / 2)


def _confirm(call: Call, service: Service, patience: float) -> None:
    """Makes a generation without the deadline, so that every replica of the head knows."""
    current, env = service.record.current, call.node.env
    if current is None:
        raise Refusal(f"service {call.request.service} is deleted; `history` says why")
    if not current.unconfirmed:
        if current.note and current.note.what.startswith(UNCONFIRMED):
            raise Refusal(f"it is too late: the last change was {current.note.what}")
        call.respond(Reply(call.request.id, Outcome.UNCHANGED, generation=current.number))
    elif current.moves and env.now() < patience:
        # A refresh ends the moves, and their flows may still be under way.
        env.call_later(_MOVE_PAUSE, partial(_refusing, call, _confirm, call, service, patience))
    else:
        call.queue(
            service.key,
            _request(call, service, current.fpr),
            current.by_admin,
            call.respond,
            "confirm",
            is_own=True,
            is_refresh=True,
            confirms=True,
            asked=service.record.asked,
        )


def _request(call: Call, service: Service, fpr: Fpr) -> uni.SetupRequest:
    request = call.node.jobs.request_for(service, fpr)
    return replace(request, id=call.request.id, timeout_ms=call.request.timeout_ms)


def _find(call: Call) -> Service:
    """Returns the service that a request means. One that runs comes before a deleted one."""
    request, me = call.request, call.node.me.name
    known = [
        each
        for each in call.visible(request.service)
        if each.record.number
        and request.tenant in ("", each.key.tenant)
        and request.flow in ("", each.key.flow)
    ]
    found = [each for each in known if each.record.may_lead(me)]
    found = [each for each in found if each.record.live] or found
    if not found:
        where = f"; ask its head, {known[0].record.coordinator}" if known else ""
        raise Refusal(
            f"there is no service {request.service}" + " with this head" * bool(known) + where
        )
    if len(found) > 1:
        listed = "; ".join(str(each.key) for each in found[:5])
        raise Refusal(f"name the tenant and flow, as by service-select, to choose among: {listed}")
    return found[0]


def _is_coordinator(call: Call, service: Service) -> bool:
    """Otherwise it refuses the call, and says where to go."""
    if call.redirect(service):
        return False
    if (head := service.record.coordinator) != call.node.me.name:
        raise Refusal(f"ask its head, {head}; if that is dead, promote this one")
    return True


def _with_history(call: Call, service: Service, go_on: Callable[[list[Revision]], None]) -> None:
    def take(revisions: list[Revision] | str) -> None:
        if isinstance(revisions, str):
            call.refuse(revisions)
        elif call.node.services.get(service.key) is not service:
            call.refuse(f"there is no service {call.request.service}")
        else:
            _refusing(call, go_on, revisions)

    call.node.history.read(service, take)


def _refusing(call: Call, work: Callable[..., None], *arguments: object) -> None:
    """Runs the rest of a handler that has had to wait, which may still raise Refusal."""
    try:
        work(*arguments)
    except Refusal as error:
        call.refuse(str(error))
