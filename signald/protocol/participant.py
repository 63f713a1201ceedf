"""The participant's side of two-phase commit: vote, follow the head's decision, and report."""

from flowsig.fpr.standby import seen_by
from flowsig.nslp import codec
from flowsig.nslp.model import Generation, rank
from flowsig.nslp.nni import MAX_HEIRS, Decision, Holding, Objection, Prepare, Report, Vote
from signald.protocol import history, prepare, terms
from signald.protocol.context import Context
from signald.protocol.core.events import Event, Heard
from signald.protocol.core.state import Phase, Service


def take_prepare(ctx: Context, service: Service, event: Heard) -> Phase | None:
    """Starts to load a generation, unless it is stale or not allowed."""
    message: Prepare = event.message
    generation, attempt = message.generation, service.attempt
    if attempt is None or attempt.generation.stamp != generation.stamp:
        if refusal := _refusal(ctx, service, generation):
            ctx.env.send(event.sender, refusal)
            return None
        wait = message.timeout_ms / 1000
        attempt = prepare.start(ctx, service, generation, wait, message.premises)
        attempt.was_held = service.record.generation(generation.stamp) is not None
        service.floor = generation.stamp - 1
        service.hold(generation)
    if event.sender not in attempt.askers:
        attempt.askers.append(event.sender)
    if not (message.direct or attempt.asked or generation.stages):
        prepare.relay(ctx, attempt)
    return Phase.VOTING


def _refusal(ctx: Context, service: Service, generation: Generation) -> Vote | None:
    me = ctx.me.name
    if generation.stamp <= service.floor:
        cause = "it has seen a later request from this head; is the head's clock right?"
        return prepare.against(generation, me, cause, Objection.STALE, service.floor)
    position = generation.position(me)
    assert position is not None
    cause = ctx.policy.objection(seen_by(generation, me), position)
    return prepare.against(generation, me, cause) if cause else None


def vote(ctx: Context, service: Service, event: Event) -> Phase | None:
    """Sends the vote once it is known. After a no, the generation is dropped at once."""
    result = prepare.tally(ctx, service, event)
    if result is None:
        return None
    attempt, service.attempt = service.attempt, None
    assert attempt is not None
    for asker in attempt.askers:
        ctx.env.send(asker, result)
    if result.objection is not Objection.NONE and not attempt.was_held:
        _release(service, result.stamp)
    return Phase.FOLLOWING


def follow_decision(ctx: Context, service: Service, event: Heard) -> Phase | None:
    """Makes the record match the head's decision, unless a later one is known already."""
    decision: Decision = event.message
    record = service.record
    _owe_report(service)
    service.participant.rejected_cause = ""
    if decision.decided < record.decided:
        return None
    if decision.generation is not None:
        service.participant.rejected_cause = _hold_if_allowed(ctx, service, decision.generation)
    keep_from = max(decision.keep_from, record.keep_from)
    if (rank(decision.term), decision.decided, keep_from) != record.order:
        # A coordinator with a store from a backup may begin a term of the same rank again.
        if decision.term and decision.term != record.decided_term:
            service.participant.discards = terms.discards(record, decision.term)
            terms.name_discards(ctx, service, service.participant.discards)
        if decision.live != record.live:
            service.share.health_error = ""
            _archive(ctx, service, decision)
        service.change(
            generations=service.kept(keep_from, decision.live),
            decided=decision.decided,
            live=decision.live,
            keep_from=keep_from,
            number=decision.number,
            term=decision.term or record.term,
            decided_term=decision.term or record.term,
            former_heads=decision.former_heads[:MAX_HEIRS],
        )
        if decision.term:
            held = service.record.generations
            service.change(generations=tuple(e for e in held if not service.is_discarded(e)))
        service.timers.reset_backoff()
    current = service.record.current
    is_head = current is not None and current.position(ctx.me.name) == 0
    service.disk.urgent = decision.awaited and (is_head or not decision.live)
    return _raise_floor(service, decision.decided)


def _archive(ctx: Context, service: Service, decision: Decision) -> None:
    """Has a replica of the head keep the generation that the decision replaces."""
    record = service.record
    is_discarded = decision.term != record.decided_term and service.participant.discards
    new = record.generation(decision.live)
    # Without the new generation there is no telling, and the others' histories will fill the gap.
    if not is_discarded and (new or not decision.live):
        service.change(earlier_sets=history.archive(ctx.env, ctx.me.name, record, new, None))


def abort(ctx: Context, service: Service, event: Heard) -> Phase | None:
    """Drops a generation that the head says was never committed."""
    stamp: int = event.message.stamp
    _owe_report(service)
    if stamp != service.record.live:
        _release(service, stamp)
    return _raise_floor(service, stamp)


def take_offer(ctx: Context, service: Service, event: Heard) -> None:
    """Holds a generation that a neighbour offers, as if it were prepared.

    The neighbour may be out of date itself, so only the head can say that it is committed.
    """
    generation: Generation = event.message.generation
    record = service.record
    is_open = generation.stamp > record.decided and not service.is_discarded(generation)
    if is_open or generation.stamp == record.live:
        _hold_if_allowed(ctx, service, generation)


def _hold_if_allowed(ctx: Context, service: Service, generation: Generation) -> str:
    """Holds a generation that came without a Prepare, or returns why the policy forbids it."""
    if service.record.generation(generation.stamp) is not None:
        return ""
    me = ctx.me.name
    cause = ctx.policy.rejected_cause(seen_by(generation, me), generation.position(me) or 0)
    if not cause:
        service.hold(generation)
    return cause


def ask_head(ctx: Context, service: Service, event: object = None) -> None:
    """Has a Report sent, which the head answers if this platform is behind."""
    if ctx.peers.worth_trying(service.record.head):
        _owe_report(service)


def send_report(ctx: Context, service: Service) -> None:
    """Tells the head where this platform stands, and goes on doing so until all is done.

    Call it only while no request to the controller is under way.
    """
    record = service.record
    is_saving = service.disk.saving is not None
    serving = bool(record.live) and service.share.active == record.live
    # Until it is on disk the head has no use for it, unless a switch of generations waits.
    if is_saving and record.keep_from == record.decided == service.floor:
        return
    report = Report(
        record.key,
        record.decided,
        record.keep_from,
        service.floor,
        tuple(Holding(each.stamp, each.epoch, codec.digest(each)) for each in record.generations),
        serving,
        service.disk.saved is record and ctx.reconciler.in_step(service),
        service.share.fault or service.participant.rejected_cause,
        record.term,
        rank(record.decided_term) != rank(record.term),
        service.participant.discards,
    )
    if report != service.participant.last_report:
        ctx.env.send(record.head, report)
    service.participant.owes_report = not report.done
    service.participant.last_report = report if service.participant.owes_report else None


def _release(service: Service, stamp: int) -> None:
    held = service.record.generations
    if service.record.generation(stamp) is not None:
        service.change(generations=tuple(each for each in held if each.stamp != stamp))


def _owe_report(service: Service) -> None:
    service.participant.owes_report, service.participant.last_report = True, None


def _raise_floor(service: Service, stamp: int) -> Phase | None:
    """Raises the floor, and ends a vote that this makes pointless."""
    service.floor = max(service.floor, stamp)
    if service.attempt is not None and service.attempt.generation.stamp <= service.floor:
        service.attempt = None
        return Phase.FOLLOWING
    return None
