"""Takes a request that `admission` has let through to its reply.

A set-up is prepared on all platforms, and committed or undone. A deletion goes straight to the
commit, and a dry run only asks the platforms. Most public functions are actions and triggers of
`signald.service`; an action returns the next phase, or None to stay.
"""

from functools import partial

from msgspec.structs import replace

from flowsig.fpr import standby
from flowsig.fpr.share import tunnel_count
from flowsig.nslp.model import ChangeNote, Fpr, Generation
from flowsig.nslp.nni import Abort, DryRun, Objection, Vote
from flowsig.nslp.uni import DeleteRequest, Outcome, PlanRequest, Remark, Reply
from signald.protocol import history, prepare, terms
from signald.protocol.core import events
from signald.protocol.core.state import NEVER, Job, Phase, Service, participants
from signald.protocol.head import (
    absence,
    commit,
    moving,
    ownership,
    survey,
    tunnels,
)
from signald.protocol.head.context import HeadContext

MAX_TRIES = 4
MAX_CAUSE_LENGTH = 2000
MAX_LINGER = 2.0
"""Seconds that a reply waits for the others to confirm what is already decided."""


def unchanged(head: HeadContext, service: Service) -> Phase:
    request = service.job.request
    cause = head.status.degraded_cause(service)
    remarks = (Remark(head.me.name, f"the service is degraded: {cause}"),) if cause else ()
    reply = Reply(request.id, Outcome.UNCHANGED, generation=service.record.number, remarks=remarks)
    mark = service.record.current.unconfirmed if service.record.current else None
    pending = commit.still_late(head, service)
    return _respond(head, service, replace(reply, pending=pending, unconfirmed=mark))


def start(head: HeadContext, service: Service, fpr: Fpr) -> Phase:
    """Makes a new generation, and starts the first phase with it."""
    job, current = service.job, service.record.current
    if job.moved and not job.is_dry_run and moving.begin(head, service, fpr):
        return Phase.IDLE
    if job.keys is None and (job.moves or survey.is_needed(head, fpr)):
        service.at_head.job_deadline = NEVER
        survey.start(head, service, fpr, partial(head.table.post, service))
        return Phase.CHECKING
    secrets, keys = tunnels.secrets_for(head, service, fpr), job.keys or ()
    found = current and (bool(current.secrets), current.keys, current.stages, current.moves)
    if (
        job.is_refresh
        and not job.confirms
        and found == (bool(secrets), keys, job.stages, job.moves)
    ):
        return unchanged(head, service)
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
        **ownership.marks(service, head.env.microseconds()),
    )
    if cause := own_objection(head, job, standby.seen_by(generation, head.me.name)):
        return refuse(head, service, cause)
    wait = 0.9 * (job.deadline - head.env.now())
    if isinstance(request := job.request, PlanRequest):
        wait_ms = max(1, int(1000 * min(wait, prepare.MAX_WAIT)))
        run = DryRun(generation, wait_ms, job.premises, request.batch, request.without)
        service.at_head.job_deadline = NEVER
        head.dry_runs.ask(run, partial(head.table.post, service))
        return Phase.CHECKING
    attempt = prepare.start(head, service, generation, wait, job.premises)
    if job.is_relayed and not generation.stages:
        prepare.relay(head, attempt)
    else:
        prepare.ask(head, attempt, participants([generation], head.me.name), direct=True)
    return Phase.PREPARING


def own_objection(head: HeadContext, job: Job, generation: Generation) -> str:
    """Returns what the head's policy has against it. A dry run's quotas are judged by its batch."""
    judge = head.policy.rejected_cause if job.is_dry_run else head.policy.objection
    return judge(generation, 0)


def take_judgement(head: HeadContext, service: Service, event: events.Judged) -> Phase:
    """Answers a dry run as the set-up would be answered."""
    job, record = service.job, service.record
    if cause := event.cause or head.persistence.error:
        return refuse(head, service, cause, event.platform)
    remarks, replaced = job.remarks + event.remarks, record.number if record.live else 0
    reply = Reply(job.request.id, Outcome.DONE, remarks=remarks, replaced=replaced)
    return _respond(head, service, replace(reply, generation=record.number + 1))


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
        unconfirmed=generation.unconfirmed,
    )
    return write(head, service, generation)


def write(head: HeadContext, service: Service, generation: Generation | None) -> Phase:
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
    deletion = None if generation else ChangeNote(head.env.microseconds(), job.by, job.what)
    draft = service.at_head.draft = replace(
        record,
        earlier_sets=history.archive(head.env, head.me.name, record, generation, deletion),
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
        return start(head, service, attempt.generation.fpr)
    if vote.objection is Objection.REFUSED and not (vote.is_current or job.is_relayed):
        # 2b4f961 refuses a Prepare that does not come from the platform before it.
        job.is_relayed, job.cannot_seal = True, job.cannot_seal or vote.platform
        return start(head, service, attempt.generation.fpr)
    if vote.objection in (Objection.STALE, Objection.TUNNEL_ID_TAKEN) and job.tries < MAX_TRIES:
        head.local.pass_stamp(vote.floor)
        return start(head, service, attempt.generation.fpr)
    if survey.leave_out(service, vote.platform):
        return start(head, service, attempt.generation.fpr)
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
    if job.is_dry_run:
        return Phase.IDLE
    head.jobs.keep_outcome(job.request.tenant, reply)
    if reply.ok and not is_stored:
        head.env.remember(job.request.tenant, reply)
    return Phase.IDLE
