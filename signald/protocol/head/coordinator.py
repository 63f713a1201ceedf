"""Takes a request at the head from its turn in the queue to its reply.

A set-up is validated, completed by the routing helper if need be, reviewed and checked. Then it is
prepared on all platforms, and committed or undone. A deletion goes straight to the commit. The
public functions are actions and triggers of `signald.service`; an action returns the next phase, or
None to stay.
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
from flowsig.nslp.nni import Abort, Objection, Vote
from flowsig.nslp.uni import DeleteRequest, Outcome, Remark, Reply, SetupRequest
from signald.protocol import prepare, terms
from signald.protocol.core import events
from signald.protocol.core.state import NEVER, Phase, Service, participants
from signald.protocol.head import (
    absence,
    commit,
    expectations,
    moving,
    ownership,
    review,
    sets,
    survey,
    tunnels,
)
from signald.protocol.head.context import HeadContext
from signald.protocol.policy import oversize

MAX_TRIES = 4
MAX_CAUSE_LENGTH = 2000
MAX_LINGER = 2.0
"""Seconds that a reply waits for the others to confirm what is already decided."""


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
    if isinstance(request, DeleteRequest):
        # Also written for an absent service: the store may have lost what others still hold.
        job.reply = Reply(request.id, Outcome.DONE if record.live else Outcome.UNCHANGED)
        if not request.releases:
            job.reply = replace(job.reply, remarks=ownership.remarks_on_deletion(record.current))
        return _write(head, service, None)
    if cause := ownership.objection(record, request):
        return refuse(head, service, cause)
    if job.obstacle:
        return refuse(head, service, job.obstacle.cause, job.obstacle.platform)
    if job.is_resumed:
        assert job.fpr is not None
        return _attempt(head, service, job.fpr)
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
    if current and service.record.asked == job.asked and not passwords.in_clear(current.fpr):
        return _unchanged(head, service)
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
    if current and is_alike and current.owner == ownership.owner_after(service, fpr):
        return _unchanged(head, service)
    if job.is_own:
        is_same = running is not None and running.fpr.expectations == fpr.expectations
        job.proved = running.proved if running and is_same else ()
        return _attempt(head, service, fpr)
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
    return _attempt(head, service, fpr)


def _check(head: HeadContext, service: Service, fpr: Fpr, nestings: tuple[Nesting, ...]) -> Phase:
    """Has flowcheck test the FPR against its own expectations and those of overlapping services."""
    job, running = service.job, service.running
    # What the platform would refuse in any case is not worth a check.
    own = next(e for e in standby.variants(fpr) if e.fpros[0].platform.name == head.me.name)
    ids = (1,) * tunnel_count(fpr)
    draft = Generation(
        service.key, 0, 0, head.local.epoch, own, ids, job.by_admin, term=service.term
    )
    if cause := head.policy.objection(draft, 0):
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
    return _attempt(head, service, event.fpr)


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
    return _attempt(head, service, event.fpr)


def _trusted_generation(head: HeadContext, service: Service) -> Generation | None:
    """Returns the live generation if a request for the same FPR may be answered "unchanged".

    After a loss of the store, other platforms may hold later generations than the one on record.
    And where the copies of a generation differ, it takes a new one to make them alike.
    """
    current = service.record.current
    all_agree = all(service.at_head.agreement.values())
    return current if current and current.epoch == head.local.epoch and all_agree else None


def _unchanged(head: HeadContext, service: Service) -> Phase:
    request = service.job.request
    cause = head.status.degraded_cause(service)
    remarks = (Remark(head.me.name, f"the service is degraded: {cause}"),) if cause else ()
    reply = Reply(request.id, Outcome.UNCHANGED, generation=service.record.number, remarks=remarks)
    return _respond(head, service, replace(reply, pending=commit.still_late(head, service)))


def _attempt(head: HeadContext, service: Service, fpr: Fpr) -> Phase:
    """Makes a new generation, and starts the first phase with it."""
    job, current = service.job, service.record.current
    if job.moved and moving.begin(head, service, fpr):
        return Phase.IDLE
    if job.keys is None and (job.moves or survey.is_needed(head, fpr)):
        service.at_head.job_deadline = NEVER
        survey.start(head, service, fpr, partial(head.table.post, service))
        return Phase.CHECKING
    secrets, keys = tunnels.secrets_for(head, service, fpr), job.keys or ()
    found = current and (bool(current.secrets), current.keys, current.stages, current.moves)
    if job.is_refresh and found == (bool(secrets), keys, job.stages, job.moves):
        return _unchanged(head, service)
    job.tries += 1
    # Heads draw tunnel ids without asking each other; a platform that has one already objects.
    tunnel_ids = tuple(head.env.random_bits(24) or 1 for _ in range(tunnel_count(fpr)))
    generation = Generation(
        service.key,
        service.record.number + (not (job.is_refresh or job.set_change)),
        head.local.new_stamp(),
        head.local.epoch,
        fpr,
        tunnel_ids,
        job.by_admin,
        job.proved,
        ownership.owner_after(service, fpr),
        secrets,
        keys,
        job.stages,
        term=service.record.term,
        moves=job.moves,
    )
    if cause := head.policy.objection(standby.seen_by(generation, head.me.name), 0):
        return refuse(head, service, cause)
    wait = 0.9 * (job.deadline - head.env.now())
    attempt = prepare.start(head, service, generation, wait, job.premises)
    if job.is_relayed and not generation.stages:
        prepare.relay(head, attempt)
    else:
        prepare.ask(head, attempt, participants([generation], head.me.name), direct=True)
    return Phase.PREPARING


def count_votes(head: HeadContext, service: Service, event: events.Event) -> Phase | None:
    """Writes the decision once all have voted yes, and aborts at the first objection."""
    vote = prepare.tally(head, service, event)
    if vote is None:
        return None
    if vote.objection is not Objection.NONE:
        return _undo(head, service, vote)
    assert service.attempt is not None
    job, generation = service.job, service.attempt.generation
    if service.successor:
        cause = terms.superseded(service.successor)
        return _undo(head, service, prepare.against(generation, head.me.name, cause))
    if generation.secrets and vote.cannot_seal:
        job.cannot_seal = vote.cannot_seal
        return _undo(head, service, vote)
    warnings = ownership.remarks(generation) + tunnels.remarks(service, generation.fpr)
    job.reply = Reply(
        job.request.id,
        Outcome.DONE,
        generation=generation.number,
        remarks=job.remarks + vote.remarks + warnings,
        replaced=service.record.number if service.record.live else 0,
    )
    return _write(head, service, generation)


def _write(head: HeadContext, service: Service, generation: Generation | None) -> Phase:
    """Starts to write the decision: to commit a generation or, with None, to delete the service."""
    job, record = service.job, service.record
    assert job.reply is not None
    decided = generation.stamp if generation else head.local.new_stamp()
    generations = (*record.generations, generation) if generation else record.generations
    involved = {e.name: e for e in record.pending + participants(generations, head.me.name)}
    # An old generation stays until the tail has switched. Without one, a single decision will do.
    drains = generation is not None and record.live != 0
    if not drains:
        generations = (generation,) if generation else ()
    draft = service.at_head.draft = replace(
        record,
        generations=generations,
        decided=decided,
        live=generation.stamp if generation else 0,
        keep_from=record.keep_from if drains else decided,
        number=generation.number if generation else record.number,
        pending=tuple(involved.values()),
        asked=job.asked,
        unverified=False,
        decided_term=record.term,
        heirs=record.heirs_with(generation),
        is_released=isinstance(job.request, DeleteRequest)
        and (job.request.releases or record.is_released),
    )
    head.env.write(
        draft, lambda cause: head.table.post(service, events.Written(cause)), urgent=True
    )
    head.env.remember(job.request.tenant, job.reply)
    return Phase.WRITING


def take_written(head: HeadContext, service: Service, event: events.Written) -> Phase:
    """Puts the decision into force now that it is on disk, or aborts if the write has failed."""
    draft, service.at_head.draft = service.at_head.draft, None
    assert draft is not None
    if event.cause:
        if service.attempt is None:
            return refuse(head, service, event.cause)
        vote = prepare.against(service.attempt.generation, head.me.name, event.cause)
        return _undo(head, service, vote)
    job, is_first = service.job, not service.record.live
    if (new := draft.current) and draft.heirs and not job.is_refresh:
        job.earlier_routes = tuple(absence.routes(service, new.fpr))
    service.record = service.disk.saved = draft
    head.persistence.error = ""
    service.attempt, service.share.health_error = None, ""
    service.at_head.shortfall = job.shortfall
    service.timers.reset_backoff()
    service.at_head.faults.clear()
    service.at_head.switched.clear()
    service.at_head.agreement.clear()
    needed = commit.awaited(draft, head.me.name, is_first=is_first)
    job.awaited = {each.name for each in needed if not head.peers.is_down(each)}
    _linger(head, service)
    if needed or not (is_first and draft.live):
        commit.tell_pending(head, service)
    return Phase.ANNOUNCING


def finish(head: HeadContext, service: Service, event: events.Settled) -> Phase:
    """Replies to a committed request, and names the platforms that have not confirmed it yet."""
    job, record = service.job, service.record
    assert job.reply is not None
    _respond(head, service, replace(job.reply, pending=commit.late(head, service)), is_stored=True)
    if record.live and record.keep_from == record.decided:
        # A first set-up is in force before the others know, so they are told after the reply.
        commit.tell_pending(head, service)
    return Phase.IDLE


def _undo(head: HeadContext, service: Service, vote: Vote) -> Phase:
    """Aborts the attempt on all platforms."""
    attempt, job = service.attempt, service.job
    assert attempt is not None
    attempt.objection, attempt.deadline, attempt.resend_at = vote, NEVER, NEVER
    others = participants([attempt.generation], head.me.name)
    for platform in others:
        head.env.send(platform, Abort(service.key, vote.stamp, service.record.term))
    # The platform that objected holds nothing, or cannot say so. The others may hold a share.
    reachable = {each.name for each in others if not head.peers.is_down(each)}
    job.awaited = reachable - {vote.platform}
    _linger(head, service)
    return Phase.UNDOING


def finish_undoing(head: HeadContext, service: Service, event: events.Settled) -> Phase:
    """Tries again if another stamp, other tunnel ids, a relay or open tunnels may help."""
    attempt, job = service.attempt, service.job
    assert attempt is not None and attempt.objection is not None
    service.attempt, service.at_head.job_deadline, vote = None, NEVER, attempt.objection
    if vote.objection is Objection.NONE:
        # All would have run it, but one cannot seal.
        return _attempt(head, service, attempt.generation.fpr)
    if vote.objection is Objection.REFUSED and not (vote.is_current or job.is_relayed):
        # 2b4f961 refuses a Prepare that does not come from the platform before it.
        job.is_relayed, job.cannot_seal = True, job.cannot_seal or vote.platform
        return _attempt(head, service, attempt.generation.fpr)
    if vote.objection in (Objection.STALE, Objection.TUNNEL_ID_TAKEN) and job.tries < MAX_TRIES:
        head.local.pass_stamp(vote.floor)
        return _attempt(head, service, attempt.generation.fpr)
    if survey.leave_out(service, vote.platform):
        return _attempt(head, service, attempt.generation.fpr)
    job.is_unheard = vote.objection is Objection.SILENT
    return refuse(head, service, vote.cause, vote.platform, vote.code)


def stop_awaiting(head: HeadContext, service: Service, event: events.Lost) -> None:
    """Lets the reply go without the Report of a platform that cannot be reached."""
    service.job.awaited.discard(event.platform.name)


def _linger(head: HeadContext, service: Service) -> None:
    service.at_head.job_deadline = min(service.job.deadline, head.env.now() + MAX_LINGER)


def settled(head: HeadContext, service: Service) -> events.Settled | None:
    """Triggers when the reply has nothing more to wait for, here or on other platforms."""
    waits = service.job.awaited or service.share.asking or absence.is_closing(head, service)
    return None if waits and head.env.now() < service.at_head.job_deadline else events.Settled()


def refuse(
    head: HeadContext, service: Service, cause: str, platform: str = "", code: str = ""
) -> Phase:
    """Refuses the request that is being served. It blames `platform`, or else the head."""
    job, blamed, cause = service.job, platform or head.me.name, cause[:MAX_CAUSE_LENGTH]
    reply = Reply(job.request.id, Outcome.REFUSED, blamed, cause, remarks=job.remarks)
    heir = service.successor.coordinator if service.successor else None
    return _respond(head, service, replace(reply, coordinator=heir, code=code))


def _respond(
    head: HeadContext, service: Service, reply: Reply, *, is_stored: bool = False
) -> Phase:
    """Ends the request, and remembers the reply in case the request comes again."""
    job = service.at_head.jobs.pop(0)
    service.at_head.job_deadline = NEVER
    job.respond(reply)
    head.jobs.keep_outcome(job.request.tenant, reply)
    if reply.ok and not is_stored:
        head.env.remember(job.request.tenant, reply)
    return Phase.IDLE
