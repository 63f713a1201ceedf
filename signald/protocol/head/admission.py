"""Decides whether a request at the head is worth preparing, and with which route.

A set-up is validated, completed by the routing helper if need be, reviewed and checked. Then
`coordinator` takes it on, as it does a deletion at once. The public functions are actions and
triggers of `signald.service`; an action returns the next phase, or None to stay.
"""

import hashlib
from functools import partial

from msgspec.structs import replace

from flowsig.check import changes
from flowsig.check.worker.pool import Case, Nesting
from flowsig.fpr import protection, standby
from flowsig.fpr.share import share_of, tunnel_count
from flowsig.fpr.validate import InvalidFpr, incompleteness, validate
from flowsig.middleboxes import cost
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import codec
from flowsig.nslp.model import Fpr, Generation
from flowsig.nslp.uni import DeleteRequest, Outcome, Remark, Reply, SetupRequest
from signald.protocol import terms
from signald.protocol.core import events
from signald.protocol.core.state import NEVER, Phase, Service
from signald.protocol.head import (
    commit,
    expectations,
    moving,
    ownership,
    review,
    sets,
    survey,
)
from signald.protocol.head.context import HeadContext
from signald.protocol.head.coordinator import own_objection, refuse, start, unchanged, write
from signald.protocol.policy import oversize


def next_request(head: HeadContext, service: Service) -> events.Asked | None:
    """Triggers when a request is waiting."""
    return events.Asked(service.job) if service.at_head.jobs else None


def begin(head: HeadContext, service: Service, event: events.Asked) -> Phase | None:
    """Starts on a request, unless it is repeated, is late, or expects another generation."""
    job, record = event.job, service.record
    request = job.request
    earlier = head.jobs.outcomes.get((request.tenant, request.id))
    if earlier is not None:
        if earlier.ok and not earlier.pending:
            # The store has the reply from before it was known who is late.
            earlier = replace(earlier, pending=commit.still_late(head, service))
        service.at_head.jobs.pop(0).respond(earlier)
        return None
    if service.successor:
        return refuse(head, service, terms.superseded(service.successor))
    if record.term != service.disk.saved.term:
        return refuse(head, service, head.persistence.error or "its term is not stored yet")
    if head.env.now() >= job.deadline:
        return refuse(head, service, "its time ran out behind other requests for this service")
    number = record.number if record.live else 0
    if request.expected not in (None, number):
        found = f"at generation {number}" if number else "absent"
        return refuse(head, service, f"the service is {found}; expected {request.expected}")
    if job.is_own and job.goes_back and not (record.current and record.current.unconfirmed):
        return refuse(head, service, "it has been confirmed meanwhile")
    if isinstance(request, DeleteRequest):
        # Also written for an absent service: the store may have lost what others still hold.
        job.reply = Reply(request.id, Outcome.DONE if record.live else Outcome.UNCHANGED)
        if not request.releases:
            job.reply = replace(job.reply, remarks=ownership.remarks_on_deletion(record.current))
        return write(head, service, None)
    if cause := ownership.objection(record, request):
        return refuse(head, service, cause)
    if job.obstacle:
        return refuse(head, service, job.obstacle.cause, job.obstacle.platform)
    if job.is_resumed:
        assert job.fpr is not None
        return start(head, service, job.fpr)
    return sets.begin(head, service) if job.set_change else _begin_setup(head, service)


def _asked_for(service: Service) -> Fpr:
    """Returns the request's FPR, with the expectations and secrets that it takes over."""
    request = service.job.request
    assert isinstance(request, SetupRequest)
    return protection.revealed(request.following(service.running), service.running)


def _begin_setup(head: HeadContext, service: Service) -> Phase | None:
    """Validates the FPR, and sends an incomplete one to the routing helper."""
    job, fpr = service.job, _asked_for(service)
    if cause := _validation_error(head, service, fpr):
        return refuse(head, service, cause)
    missing = incompleteness(fpr)
    if missing is None:
        return _hash_passwords(head, service, fpr)
    job.asked = hashlib.sha256(codec.encode(replace(fpr, name=""))).digest()
    current = _trusted_generation(head, service)
    is_alike = current and service.record.asked == job.asked and _keeps_marks(service, current)
    if current and is_alike and not passwords.in_clear(current.fpr):
        return unchanged(head, service)
    service.at_head.job_deadline = job.deadline
    head.env.complete_route(
        service.key,
        protection.hidden(fpr),
        missing,
        lambda result: head.table.post(service, events.Routed(job, result)),
    )
    return Phase.ROUTING


def take_route(head: HeadContext, service: Service, event: events.Routed) -> Phase | None:
    """Goes on with the routing helper's FPR, unless it answers a request that has ended."""
    if event.job is not service.job:
        return None
    if isinstance(event.result, str):
        return refuse(head, service, event.result)
    # The helper has no say in what is expected, and can take no protection away.
    asked = _asked_for(service)
    fpr = replace(
        protection.protected_like(event.result, asked),
        expectations=asked.expectations,
        sets=asked.sets,
    )
    if cause := _validation_error(head, service, fpr) or incompleteness(fpr):
        return refuse(head, service, f"the routing helper's FPR will not do: {cause}")
    return _hash_passwords(head, service, fpr)


def stop_routing(head: HeadContext, service: Service, event: events.Event) -> Phase | None:
    """Refuses the request if the routing helper has used its time up."""
    if head.env.now() < service.at_head.job_deadline:
        return None
    return refuse(head, service, "the routing helper did not answer in time")


def _validation_error(head: HeadContext, service: Service, fpr: Fpr) -> str:
    """Returns why this platform cannot be the head of an FPR, or ""."""
    if cause := oversize(fpr):
        return cause
    try:
        validate(fpr)
    except InvalidFpr as error:
        return str(error)
    heads = fpr.heads[: None if service.record.term else 1]
    own = next((each for each in heads if each.name == head.me.name), None)
    if own is None:
        return f"the route's head is {heads[0].name}, but this platform's id is {head.me.name}"
    return head.local.address_error(own) or protection.unknown_secret(fpr, None)


def _hash_passwords(head: HeadContext, service: Service, fpr: Fpr) -> Phase:
    """Has passwords hashed on a thread, so that no platform is sent or stores them in the clear."""
    if service.job.is_own or not (count := passwords.in_clear(fpr)):
        return take_hashed(head, service, events.Hashed(fpr))
    if cause := passwords.surplus(count):
        return refuse(head, service, cause)
    work = partial(passwords.hashed, fpr, service.key.tenant, service.key.service)
    service.at_head.job_deadline = NEVER
    head.env.compute(
        service.key.tenant, work, lambda done: head.table.post(service, events.Hashed(done))
    )
    return Phase.CHECKING


def take_hashed(head: HeadContext, service: Service, event: events.Hashed) -> Phase:
    """Replies at once if nothing would change, and otherwise has the changed PMs reviewed."""
    fpr = sets.settled(head, service, event.fpr)
    if isinstance(fpr, str):
        return refuse(head, service, fpr)
    current = _trusted_generation(head, service)
    job, running = service.job, service.record.current
    is_alike = current is not None and replace(current.fpr, name=fpr.name) == fpr
    is_alike = is_alike and not job.is_refresh
    is_same_owner = current is not None and current.owner == ownership.owner_after(service, fpr)
    if current and is_alike and is_same_owner and _keeps_marks(service, current):
        return unchanged(head, service)
    if cause := ownership.unconfirmed_objection(service):
        return refuse(head, service, cause)
    if job.is_own:
        is_same = running is not None and running.fpr.expectations == fpr.expectations
        job.proved = running.proved if running and is_same else ()
        return start(head, service, fpr)
    budget = cost.ADMIN_SECONDS if job.by_admin else cost.TENANT_SECONDS
    moved = moving.candidates(head, service, fpr)
    read = partial(
        review.read, fpr, service.running, moved, budget, lambda: head.env.now() < job.deadline
    )
    if not moved and review.is_quick(fpr):
        return take_review(head, service, read())
    service.at_head.job_deadline = NEVER
    head.env.compute(service.key.tenant, read, partial(head.table.post, service))
    return Phase.CHECKING


def take_review(head: HeadContext, service: Service, event: events.Reviewed) -> Phase:
    """Refuses the request, has it checked if any expectation bears on it, or prepares it."""
    job, fpr = service.job, event.fpr
    if event.cause:
        return refuse(head, service, event.cause)
    if head.env.now() >= job.deadline:
        return refuse(head, service, "its time ran out while its rules were being read")
    job.fpr, job.premises, job.moved = fpr, event.premises, event.moved
    nestings = tuple(expectations.nestings(head, service, fpr))
    if fpr.expectations or nestings:
        return _check(head, service, fpr, nestings)
    return start(head, service, fpr)


def _check(head: HeadContext, service: Service, fpr: Fpr, nestings: tuple[Nesting, ...]) -> Phase:
    """Has flowcheck test the FPR against its own expectations and those of overlapping services."""
    job, running = service.job, service.running
    # What the platform would refuse in any case is not worth a check.
    own = next(e for e in standby.variants(fpr) if e.fpros[0].platform.name == head.me.name)
    ids = (1,) * tunnel_count(fpr)
    draft = Generation(
        service.key, 0, 0, head.local.epoch, own, ids, job.by_admin, term=service.term
    )
    if cause := own_objection(head, job, draft):
        return refuse(head, service, cause)
    service.at_head.job_deadline = NEVER
    prefixes = head.policy.confine(share_of(draft, 0)).prefixes
    unaffected, in_place = changes.unaffected(fpr, running), changes.in_place(fpr, running)
    head.env.examine(
        service.key.tenant,
        Case(head.reconciler.sets.filled(fpr), prefixes, unaffected, in_place, nestings),
        job.deadline - head.env.now(),
        lambda ruling: head.table.post(service, events.Checked(fpr, ruling)),
    )
    return Phase.CHECKING


def take_ruling(head: HeadContext, service: Service, event: events.Checked) -> Phase:
    """Refuses the request if it violates an expectation, and otherwise prepares it."""
    job, ruling = service.job, event.ruling
    job.remarks = tuple(Remark(each.platform or head.me.name, each.text) for each in ruling.remarks)
    if ruling.refusal:
        return refuse(head, service, ruling.refusal)
    job.proved = ruling.proved
    job.premises += ruling.premises
    return start(head, service, event.fpr)


def take_keys(head: HeadContext, service: Service, event: events.Keyed) -> Phase:
    """Prepares the request with the platforms' keys, unless one has failed to give them."""
    if event.cause:
        service.job.is_unheard = True
        return refuse(head, service, event.cause, event.platform)
    moving.take_survey(service.job, event)
    service.job.keys, service.job.shortfall = event.keys, event.shortfall
    service.job.stages = event.stages
    if service.job.is_refresh:
        service.at_head.shortfall = event.shortfall
    service.job.remarks += survey.remarks(event)
    return start(head, service, event.fpr)


def _trusted_generation(head: HeadContext, service: Service) -> Generation | None:
    """Returns the live generation if a request for the same FPR may be answered "unchanged".

    After a loss of the store, other platforms may hold later generations than the one on record.
    And where the copies of a generation differ, it takes a new one to make them alike.
    """
    current = service.record.current
    all_agree = all(service.at_head.agreement.values())
    return current if current and current.epoch == head.local.epoch and all_agree else None


def _keeps_marks(service: Service, current: Generation) -> bool:
    """Whether the request leaves the service's folder, and any wait for a confirmation, alone."""
    ends_wait = service.job.goes_back and current.unconfirmed
    return current.folder == ownership.folder_after(service) and not ends_wait
