"""The first phase, which is the same at the head and after it: prepare here, and ask the next."""

from flowsig.nslp.model import Generation
from flowsig.nslp.nni import Objection, Prepare, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import Remark
from signald.protocol.context import Context
from signald.protocol.core.events import Event, Heard, Lost, Tallied
from signald.protocol.core.state import NEVER, Attempt, Service

MAX_WAIT = 30.0
RESEND_AFTER = 1.0


def start(
    ctx: Context,
    service: Service,
    generation: Generation,
    position: int,
    wait: float,
    premises: tuple[Premise, ...],
) -> None:
    """Starts an attempt. The Prepare goes on at once, so that all platforms load in parallel."""
    deadline = ctx.env.now() + min(wait, MAX_WAIT)
    service.attempt = Attempt(generation, position, deadline, premises)
    service.share.notes = ()
    _pass_on(ctx, service.attempt)


def _pass_on(ctx: Context, attempt: Attempt) -> None:
    following = attempt.neighbour(1)
    if following is None:
        return
    now = ctx.env.now()
    left = attempt.deadline - now
    # Each platform gives up sooner than the one before it, so the blame falls on the right one.
    margin = left / (2 * (len(attempt.generation.fpr.fpros) - attempt.position))
    timeout_ms = max(1, int((left - margin) * 1000))
    ctx.env.send(following, Prepare(attempt.generation, timeout_ms, attempt.premises))
    attempt.resend_at = now + RESEND_AFTER * 2**attempt.sends
    attempt.sends += 1


def tally(ctx: Context, service: Service, event: Event) -> Vote | None:
    """Takes an event into the count. Returns the vote of this and all later platforms, if known."""
    if isinstance(event, Tallied):
        return event.vote
    attempt = service.attempt
    assert attempt is not None
    stamp, following = attempt.generation.stamp, attempt.neighbour(1)
    if following is not None and attempt.vote is None:
        if isinstance(event, Heard):
            if event.sender.name == following.name and event.message.stamp == stamp:
                attempt.vote, attempt.resend_at = event.message, NEVER
        elif isinstance(event, Lost) and event.platform == following:
            cause = f"cannot be reached at {following.address} port {following.port}: {event.cause}"
            return Vote(service.key, stamp, Objection.SILENT, following.name, cause)
    vote = _verdict(ctx, service)
    if vote is None and ctx.env.now() >= attempt.resend_at:
        _pass_on(ctx, attempt)
    return vote


def tallied(ctx: Context, service: Service) -> Tallied | None:
    """Triggers when the vote is known, as when this platform's share is the last to be loaded."""
    vote = _verdict(ctx, service)
    return Tallied(vote) if vote else None


def _verdict(ctx: Context, service: Service) -> Vote | None:
    """Returns the vote if it is known.

    Any objection ends the wait. A yes needs both the share loaded here and the next platform's yes.
    """
    attempt = service.attempt
    assert attempt is not None
    stamp, following = attempt.generation.stamp, attempt.neighbour(1)
    waiting_for = following if attempt.vote is None else None
    if ctx.reconciler.platform_error or stamp in service.share.refusals:
        cause, code = service.share.refusals.get(stamp) or (ctx.reconciler.platform_error, "")
        objection = Objection.TUNNEL_ID_TAKEN if code == "tunnel-id-taken" else Objection.REFUSED
        return Vote(service.key, stamp, objection, ctx.me.name, cause)
    if attempt.vote is not None and attempt.vote.objection is not Objection.NONE:
        return attempt.vote
    if following and (untested := _untested(attempt)):
        cause = f"upgrade it first: its release cannot do or test this ({untested.matter})"
        return Vote(service.key, stamp, Objection.REFUSED, following.name, cause)
    if waiting_for is None and service.share.loaded.get(stamp):
        remarks = tuple(Remark(ctx.me.name, note) for note in service.share.notes)
        remarks += attempt.vote.remarks if attempt.vote else ()
        return Vote(service.key, stamp, remarks=remarks, knows_premises=True)
    if ctx.env.now() < attempt.deadline:
        return None
    if waiting_for is not None:
        return Vote(
            service.key, stamp, Objection.SILENT, waiting_for.name, "did not answer in time"
        )
    cause = "its platform controller did not answer in time"
    return Vote(service.key, stamp, Objection.SILENT, ctx.me.name, cause)


def _untested(attempt: Attempt) -> Premise | None:
    """Returns a premise that the next platform has ignored, because its release is too old."""
    if attempt.vote is None or attempt.vote.knows_premises:
        return None
    later = {each.name for each in attempt.generation.fpr.platforms[attempt.position + 1 :]}
    return next((each for each in attempt.premises if each.platform in later), None)
