"""The head's way from a request to its reply."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from flowsig.check import changes
from flowsig.check.worker.pool import Case, Nesting
from flowsig.fpr.share import share_of, tunnel_count
from flowsig.fpr.validate import InvalidFpr, incompleteness, validate
from flowsig.middleboxes import cost
from flowsig.middleboxes.bras import passwords
from flowsig.nslp import codec
from flowsig.nslp.model import Fpr, Generation, Platform
from flowsig.nslp.nni import Abort, Objection, Vote
from flowsig.nslp.uni import DeleteRequest, Outcome, Remark, Reply, SetupRequest
from signald.protocol import commit as announce
from signald.protocol import expectations, ownership, prepare
from signald.protocol.policy import oversize
from signald.protocol.state import (
    NEVER,
    Asked,
    Checked,
    Event,
    Hashed,
    Lost,
    Phase,
    Reviewed,
    Routed,
    Service,
    Written,
)

if TYPE_CHECKING:
    from signald.protocol.node import Node

MAX_TRIES = 4
MAX_CAUSE_LENGTH = 2000
MAX_INLINE_LENGTH = 4096
"""Characters of rules that are read in the event loop."""
MAX_LINGER = 2.0
"""Seconds that a reply waits for the others to confirm what is already decided."""


def begin(node: Node, service: Service, event: Asked) -> Phase | None:
    job, record = event.job, service.record
    request = job.request
    earlier = node.outcomes.get((request.tenant, request.id))
    if earlier is not None:
        service.jobs.pop(0).respond(earlier)
        return None
    if node.world.now() >= job.deadline:
        return refuse(node, service, "its time ran out behind other requests for this service")
    number = record.number if record.live else 0
    if request.expected not in (None, number):
        found = f"at generation {number}" if number else "absent"
        return refuse(node, service, f"the service is {found}; expected {request.expected}")
    if isinstance(request, DeleteRequest):
        # Also written for an absent service: the store may have lost what others still hold.
        job.reply = Reply(request.id, Outcome.DONE if record.live else Outcome.UNCHANGED)
        if not request.releases:
            job.reply = replace(job.reply, remarks=ownership.remarks_on_deletion(record.current))
        return _write(node, service, None)
    if cause := ownership.objection(record, request):
        return refuse(node, service, cause)
    return _begin_setup(node, service)


def _asked_for(service: Service) -> Fpr:
    request = service.jobs[0].request
    assert isinstance(request, SetupRequest)
    return request.following(service.running)


def _begin_setup(node: Node, service: Service) -> Phase | None:
    job, fpr = service.jobs[0], _asked_for(service)
    if cause := _flaw(node, fpr):
        return refuse(node, service, cause)
    lack = incompleteness(fpr)
    if lack is None:
        return _offer(node, service, fpr)
    job.asked = hashlib.sha256(codec.encode(replace(fpr, name=""))).digest()
    if service.record.asked == job.asked and _is_final(_vouched_for(node, service)):
        return _unchanged(node, service)
    service.job_deadline = job.deadline
    node.world.complete_route(
        service.key, fpr, lack, lambda result: node.post(service, Routed(job, result))
    )
    return Phase.ROUTING


def _is_final(current: Generation | None) -> bool:
    return current is not None and not passwords.in_clear(current.fpr)


def take_route(node: Node, service: Service, event: Routed) -> Phase | None:
    if event.job is not service.jobs[0]:
        return None
    if isinstance(event.result, str):
        return refuse(node, service, event.result)
    # The helper has no say in what is expected.
    fpr = replace(event.result, expectations=_asked_for(service).expectations)
    if cause := _flaw(node, fpr) or incompleteness(fpr):
        return refuse(node, service, f"the routing helper's FPR will not do: {cause}")
    return _offer(node, service, fpr)


def stop_routing(node: Node, service: Service, event: Event) -> Phase | None:
    if node.world.now() < service.job_deadline:
        return None
    return refuse(node, service, "the routing helper did not answer in time")


def _flaw(node: Node, fpr: Fpr) -> str:
    if cause := oversize(fpr):
        return cause
    try:
        validate(fpr)
    except InvalidFpr as error:
        return str(error)
    first = fpr.fpros[0].platform
    if first.name != node.me.name:
        return f"the route's head is {first.name}, but this platform's id is {node.me.name}"
    return node.not_here(first)


def _offer(node: Node, service: Service, fpr: Fpr) -> Phase:
    if service.jobs[0].is_own or not (count := passwords.in_clear(fpr)):
        return take_hashed(node, service, Hashed(fpr))
    if cause := passwords.surplus(count):
        return refuse(node, service, cause)
    work = partial(passwords.hashed, fpr, service.key.tenant, service.key.service)
    service.job_deadline = NEVER
    node.world.compute(service.key.tenant, work, lambda done: node.post(service, Hashed(done)))
    return Phase.CHECKING


def take_hashed(node: Node, service: Service, event: Hashed) -> Phase:
    fpr = event.fpr
    current = _vouched_for(node, service)
    job, running = service.jobs[0], service.record.current
    is_alike = current is not None and replace(current.fpr, name=fpr.name) == fpr
    if current and is_alike and current.owner == ownership.owner_after(service, fpr):
        return _unchanged(node, service)
    if job.is_own:
        is_same = running is not None and running.fpr.expectations == fpr.expectations
        job.proved = running.proved if running and is_same else ()
        return _attempt(node, service, fpr)
    budget = cost.ADMIN_SECONDS if job.by_admin else cost.TENANT_SECONDS
    review = partial(_review, fpr, service.running, budget, lambda: node.world.now() < job.deadline)
    if changes.text_size(fpr) <= MAX_INLINE_LENGTH and cost.is_quick(list(changes.all_pms(fpr))):
        return take_review(node, service, review())
    service.job_deadline = NEVER
    node.world.compute(service.key.tenant, review, partial(node.post, service))
    return Phase.CHECKING


def _review(
    fpr: Fpr, running: Fpr | None, budget: float, is_awaited: Callable[[], bool]
) -> Reviewed:
    if not is_awaited():
        return Reviewed(fpr, "its time ran out behind the tenant's other requests")
    pms, kept = changes.all_pms(fpr), changes.all_pms(running) if running else ()
    cause = cost.overdraft(pms, kept, budget) or changes.refusal(fpr, running)
    return Reviewed(fpr, cause, () if cause else tuple(changes.premises(fpr, running)))


def take_review(node: Node, service: Service, event: Reviewed) -> Phase:
    job, fpr = service.jobs[0], event.fpr
    if event.cause:
        return refuse(node, service, event.cause)
    if node.world.now() >= job.deadline:
        return refuse(node, service, "its time ran out while its rules were being read")
    job.fpr = fpr
    job.premises = event.premises
    nestings = tuple(expectations.nestings(node, service, fpr))
    if fpr.expectations or nestings:
        return _check(node, service, fpr, nestings)
    return _attempt(node, service, fpr)


def _check(node: Node, service: Service, fpr: Fpr, nestings: tuple[Nesting, ...]) -> Phase:
    job, running = service.jobs[0], service.running
    # What the platform would refuse in any case is not worth a check.
    draft = Generation(service.key, 0, 0, node.epoch, fpr, (1,) * tunnel_count(fpr), job.by_admin)
    if cause := node.policy.objection(draft, 0):
        return refuse(node, service, cause)
    service.job_deadline = NEVER
    node.world.examine(
        service.key.tenant,
        Case(
            fpr,
            node.policy.confine(share_of(draft, 0)).prefixes,
            changes.unaffected(fpr, running),
            changes.in_place(fpr, running),
            nestings,
        ),
        job.deadline - node.world.now(),
        lambda ruling: node.post(service, Checked(job, fpr, ruling)),
    )
    return Phase.CHECKING


def take_ruling(node: Node, service: Service, event: Checked) -> Phase:
    job, ruling = event.job, event.ruling
    job.remarks = tuple(Remark(each.platform or node.me.name, each.text) for each in ruling.remarks)
    if ruling.refusal:
        return refuse(node, service, ruling.refusal)
    job.proved = ruling.proved
    job.premises += ruling.premises
    return _attempt(node, service, event.fpr)


def _vouched_for(node: Node, service: Service) -> Generation | None:
    """After a loss of the store, later generations than the one on record may be about.

    And where the copies of a generation differ, it takes a new one to make them alike.
    """
    current = service.record.current
    is_sound = current and current.epoch == node.epoch and all(service.agreement.values())
    return current if is_sound else None


def _unchanged(node: Node, service: Service) -> Phase:
    request = service.jobs[0].request
    trouble = node.queries.trouble(service)
    remarks = (Remark(node.me.name, f"the service is degraded: {trouble}"),) if trouble else ()
    reply = Reply(request.id, Outcome.UNCHANGED, generation=service.record.number, remarks=remarks)
    return _respond(node, service, reply)


def _attempt(node: Node, service: Service, fpr: Fpr) -> Phase:
    job = service.jobs[0]
    job.tries += 1
    # Heads draw tunnel ids without asking each other; a platform that has one already objects.
    tunnel_ids = tuple(node.world.random_bits(24) or 1 for _ in range(tunnel_count(fpr)))
    generation = Generation(
        service.key,
        service.record.number + 1,
        node.new_stamp(),
        node.epoch,
        fpr,
        tunnel_ids,
        job.by_admin,
        job.proved,
        ownership.owner_after(service, fpr),
    )
    if cause := node.policy.objection(generation, 0):
        return refuse(node, service, cause)
    wait = 0.9 * (job.deadline - node.world.now())
    prepare.start(node, service, generation, 0, wait, job.premises)
    return Phase.PREPARING


def count_votes(node: Node, service: Service, event: Event) -> Phase | None:
    vote = prepare.tally(node, service, event)
    if vote is None:
        return None
    if vote.objection is not Objection.NONE:
        return _undo(node, service, vote)
    assert service.attempt is not None
    job, generation = service.jobs[0], service.attempt.generation
    job.reply = Reply(
        job.request.id,
        Outcome.DONE,
        generation=generation.number,
        remarks=job.remarks + vote.remarks + ownership.remarks(generation),
        replaced=service.record.number if service.record.live else 0,
    )
    return _write(node, service, generation)


def _write(node: Node, service: Service, generation: Generation | None) -> Phase:
    job, record = service.jobs[0], service.record
    assert job.reply is not None
    decided = generation.stamp if generation else node.new_stamp()
    generations = (*record.generations, generation) if generation else record.generations
    involved: dict[str, Platform] = {each.name: each for each in record.pending}
    for each in generations:
        involved |= {platform.name: platform for platform in each.fpr.platforms[1:]}
    # An old generation stays until the tail has switched; with none, one decision says it all.
    drains = generation is not None and record.live != 0
    if not drains:
        generations = (generation,) if generation else ()
    service.draft = replace(
        record,
        generations=generations,
        decided=decided,
        live=generation.stamp if generation else 0,
        keep_from=record.keep_from if drains else decided,
        number=generation.number if generation else record.number,
        pending=tuple(involved.values()),
        asked=job.asked,
        unverified=False,
        is_released=isinstance(job.request, DeleteRequest)
        and (job.request.releases or record.is_released),
    )
    node.world.write(service.draft, lambda cause: node.post(service, Written(cause)), urgent=True)
    node.world.remember(job.request.tenant, job.reply)
    return Phase.WRITING


def commit(node: Node, service: Service, event: Written) -> Phase:
    draft, service.draft = service.draft, None
    assert draft is not None
    if event.cause:
        if service.attempt is None:
            return refuse(node, service, event.cause)
        stamp = service.attempt.generation.stamp
        vote = Vote(service.key, stamp, Objection.REFUSED, node.me.name, event.cause)
        return _undo(node, service, vote)
    job, is_first = service.jobs[0], not service.record.live
    service.record = service.saved = draft
    node.disk_trouble = ""
    service.attempt, service.ailment = None, ""
    service.retry_afresh()
    service.faults.clear()
    service.agreement.clear()
    if draft.current is None:
        needed = draft.pending
    else:
        needed = () if is_first else draft.current.fpr.platforms[1:][-1:]
    job.awaited = {each.name for each in needed if not node.peers.is_down(each)}
    _linger(node, service)
    if not (is_first and draft.live):
        announce.tell_pending(node, service)
    return Phase.ANNOUNCING


def finish(node: Node, service: Service, event: Event) -> Phase | None:
    if _lingers(node, service):
        return None
    job, record = service.jobs[0], service.record
    assert job.reply is not None
    late = sorted(job.awaited) if record.live else [each.name for each in record.pending]
    if not node.shares.in_step(service):
        late.insert(0, node.me.name)
    _respond(node, service, replace(job.reply, pending=tuple(late)), is_stored=True)
    if record.live and record.keep_from == record.decided:
        # A first set-up is in force before the others know, so they are told after the reply.
        announce.tell_pending(node, service)
    return Phase.IDLE


def _undo(node: Node, service: Service, vote: Vote) -> Phase:
    attempt, job = service.attempt, service.jobs[0]
    assert attempt is not None
    attempt.vote, attempt.deadline, attempt.resend_at = vote, NEVER, NEVER
    others = attempt.generation.fpr.platforms[1:]
    for platform in others:
        node.world.send(platform, Abort(service.key, vote.stamp))
    job.awaited = set()
    for platform in others:
        # Whoever it stopped at holds nothing, or cannot say so. What it had passed on, does.
        if platform.name != vote.platform and not node.peers.is_down(platform):
            job.awaited.add(platform.name)
    _linger(node, service)
    return Phase.UNDOING


def finish_undoing(node: Node, service: Service, event: Event) -> Phase | None:
    if _lingers(node, service):
        return None
    attempt, job = service.attempt, service.jobs[0]
    assert attempt is not None and attempt.vote is not None
    service.attempt, service.job_deadline, vote = None, NEVER, attempt.vote
    if vote.objection in (Objection.STALE, Objection.TUNNEL_ID_TAKEN) and job.tries < MAX_TRIES:
        node.pass_stamp(vote.floor)
        return _attempt(node, service, attempt.generation.fpr)
    return refuse(node, service, vote.cause, vote.platform)


def stop_awaiting(node: Node, service: Service, event: Lost) -> None:
    service.jobs[0].awaited.discard(event.platform.name)


def _linger(node: Node, service: Service) -> None:
    service.job_deadline = min(service.jobs[0].deadline, node.world.now() + MAX_LINGER)


def _lingers(node: Node, service: Service) -> bool:
    waits = bool(service.jobs[0].awaited) or service.asking
    return waits and node.world.now() < service.job_deadline


def refuse(node: Node, service: Service, cause: str, platform: str = "") -> Phase:
    job, blamed = service.jobs[0], platform or node.me.name
    reply = Reply(
        job.request.id, Outcome.REFUSED, blamed, cause[:MAX_CAUSE_LENGTH], remarks=job.remarks
    )
    return _respond(node, service, reply)


def _respond(node: Node, service: Service, reply: Reply, *, is_stored: bool = False) -> Phase:
    job = service.jobs.pop(0)
    service.job_deadline = NEVER
    job.respond(reply)
    node.keep_outcome(job.request.tenant, reply)
    if reply.ok and not is_stored:
        node.world.remember(job.request.tenant, reply)
    return Phase.IDLE
