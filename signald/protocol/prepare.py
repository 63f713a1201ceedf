"""The first phase, which is the same at the head and after it: prepare here, and ask others.

The head asks all platforms at once, and each answers for itself. A Prepare that is not `direct`
also makes its receiver ask the next platform, and answer for both. That is all that 2b4f961 knows.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from flowsig.nslp.model import Generation, Platform
from flowsig.nslp.nni import Objection, Prepare, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import BORDER_ID_TAKEN, Remark
from signald.protocol.context import Context
from signald.protocol.core.events import Event, Heard, Lost, Tallied
from signald.protocol.core.state import Attempt, Service

MAX_WAIT = 30.0
RESEND_AFTER = 1.0
EARLIER_VOTES_WAIT = 1.0
"""Seconds for which a refusal waits for the platforms ahead of it on the route. So where several
refuse, the operator hears of the first, and not of the fastest."""


def start(
    ctx: Context,
    service: Service,
    generation: Generation,
    wait: float,
    premises: tuple[Premise, ...],
) -> Attempt:
    """Starts an attempt, which has the reconciler load this platform's share."""
    service.attempt = Attempt(generation, ctx.env.now() + min(wait, MAX_WAIT), premises)
    service.share.notes, service.share.delay = (), ""
    return service.attempt


def ask(ctx: Context, attempt: Attempt, platforms: Iterable[Platform], *, direct: bool) -> None:
    """Sends these platforms the Prepare. The attempt then needs a yes from each."""
    attempt.asked, attempt.is_direct = {each.name: each for each in platforms}, direct
    if attempt.asked:
        _send(ctx, attempt)


def relay(ctx: Context, attempt: Attempt) -> None:
    """Asks the next platform to answer for the rest of the route."""
    fpr = attempt.generation.fpr
    following = (fpr.position(ctx.me.name) or 0) + 1
    ask(ctx, attempt, fpr.platforms[following : following + 1], direct=False)


def _send(ctx: Context, attempt: Attempt) -> None:
    now, generation = ctx.env.now(), attempt.generation
    # Each platform gives up sooner than the one that asks it, so the blame falls on the right one.
    left = (attempt.deadline - now) * (1 - 0.5 / len(generation.fpr.fpros))
    message = Prepare(generation, max(1, int(left * 1000)), attempt.premises, attempt.is_direct)
    for name, platform in attempt.asked.items():
        if name not in attempt.votes:
            ctx.env.send(platform, message)
    attempt.resend_at = now + RESEND_AFTER * 2**attempt.sends
    attempt.sends += 1


def against(
    generation: Generation,
    platform: str,
    cause: str,
    objection: Objection = Objection.REFUSED,
    floor: int = 0,
) -> Vote:
    """Returns a vote against a generation, which blames this platform."""
    key, stamp = generation.key, generation.stamp
    return Vote(key, stamp, objection, platform, cause, floor, is_current=True)


def tally(ctx: Context, service: Service, event: Event) -> Vote | None:
    """Takes an event into the count. Returns the vote of this platform and all that it asked."""
    if isinstance(event, Tallied):
        return event.vote
    attempt = service.attempt
    assert attempt is not None
    if isinstance(event, Heard):
        vote: Vote = event.message
        if attempt.awaits(event.sender.name) and vote.stamp == attempt.generation.stamp:
            if vote.objection not in (Objection.NONE, Objection.REFUSED):
                return _own_objection(ctx, service) or vote
            attempt.votes[event.sender.name] = vote
            if vote.objection is Objection.REFUSED:
                attempt.deadline = min(attempt.deadline, ctx.env.now() + EARLIER_VOTES_WAIT)
    elif isinstance(event, Lost):
        lost = event.platform
        if attempt.awaits(lost.name) and attempt.asked[lost.name] == lost:
            cause = f"cannot be reached at {lost.address} port {lost.port}: {event.cause}"
            return against(attempt.generation, lost.name, cause, Objection.SILENT)
    verdict = _verdict(ctx, service)
    if verdict is None and ctx.env.now() >= attempt.resend_at:
        _send(ctx, attempt)
    return verdict


def tallied(ctx: Context, service: Service) -> Tallied | None:
    """Triggers when the vote is known, as when this platform's share is the last to be loaded."""
    vote = _verdict(ctx, service)
    return Tallied(vote) if vote else None


def _verdict(ctx: Context, service: Service) -> Vote | None:
    """Returns the vote if it is known. A yes needs the share loaded here, and a yes from all."""
    attempt = service.attempt
    assert attempt is not None
    if objection := _own_objection(ctx, service):
        return objection
    generation, all_agree = attempt.generation, len(attempt.votes) == len(attempt.asked)
    is_over = ctx.env.now() >= attempt.deadline
    is_next = bool(service.share.loaded.get(generation.stamp))
    for name in attempt.asked:
        vote = attempt.votes.get(name)
        if vote and vote.objection is not Objection.NONE:
            return vote if is_next or is_over else None
        is_next = is_next and vote is not None
    if is_next:
        return _consent(ctx, service, attempt)
    if not is_over:
        return None
    if all_agree:
        cause = "its platform controller did not answer in time"
        cause += f": {service.share.delay}" * bool(service.share.delay)
        return against(generation, ctx.me.name, cause, Objection.SILENT)
    silent = next(filter(attempt.awaits, attempt.asked))
    return against(generation, silent, "did not answer in time", Objection.SILENT)


def _own_objection(ctx: Context, service: Service) -> Vote | None:
    assert service.attempt is not None
    generation = service.attempt.generation
    cause, code = service.share.refusals.get(generation.stamp, (ctx.reconciler.platform_error, ""))
    if not cause:
        return None
    objection = Objection.TUNNEL_ID_TAKEN if code == "tunnel-id-taken" else Objection.REFUSED
    vote = against(generation, ctx.me.name, cause, objection)
    return replace(vote, code=code) if code == BORDER_ID_TAKEN else vote


def _consent(ctx: Context, service: Service, attempt: Attempt) -> Vote:
    """Joins the votes into one yes, unless a platform is too old to have tested its premises."""
    generation = attempt.generation
    remarks = [Remark(ctx.me.name, note) for note in service.share.notes]
    outdated, cannot_seal = "", "" if ctx.reconciler.can.seals else ctx.me.name
    for name in attempt.asked:
        vote = attempt.votes[name]
        remarks += vote.remarks
        outdated = outdated or (vote.outdated if vote.is_current else name)
        cannot_seal = cannot_seal or (vote.cannot_seal if vote.is_current else name)
    if outdated and (cause := untested(generation, attempt.premises, outdated)):
        return against(generation, outdated, cause)
    # A platform that was asked both directly and by the one before it has spoken twice.
    unique = tuple(dict.fromkeys(remarks))
    return Vote(
        service.key,
        generation.stamp,
        remarks=unique,
        is_current=True,
        outdated=outdated,
        cannot_seal=cannot_seal,
    )


def untested(generation: Generation, premises: Iterable[Premise], outdated: str) -> str:
    """Names a premise that an outdated platform ignores, or fails to pass on, or returns ""."""
    fpr = generation.fpr
    affected = {each.name for each in fpr.platforms[fpr.position(outdated) :]}
    matter = next((each.matter for each in premises if each.platform in affected), "")
    return matter and f"upgrade it first: its release cannot do or test this ({matter})"
