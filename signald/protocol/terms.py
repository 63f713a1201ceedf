"""Who coordinates a service after a promotion, and what becomes of an earlier term's changes.

`signald.service` has the theory, and `head/promotion.py` begins a term.
"""

from msgspec.structs import replace

from flowsig.nslp.model import Handover, Platform, Term, rank
from flowsig.nslp.nni import Discard, Record
from flowsig.nslp.uni import EventKind
from signald.protocol.context import Context
from signald.protocol.core.events import Promoted, Succeeded, TermHeard
from signald.protocol.core.state import HeadState, ParticipantState, Phase, Service

MAX_TERM = 1 << 32
MAX_HISTORY = 32
MAX_DISCARDS = 100


def superseded(term: Term) -> str:
    """Tells the operator where to send a request."""
    name, address = term.coordinator.name, term.coordinator.address
    return f"{name} has been promoted, and coordinates this service; send the request to {address}"


def is_credible(service: Service | None, sender: Platform, term: Term) -> bool:
    """Whether to take this platform's word for a term. Only a replica of the head may lead."""
    if not 0 < term.number < MAX_TERM or len(term.history) > MAX_HISTORY:
        return False
    if service is None or not service.record.generations:
        return True
    record = service.record
    is_member = any(each.position(sender.name) is not None for each in record.generations)
    return record.may_lead(sender.name) or (is_member and record.may_lead(term.coordinator.name))


def learn(ctx: Context, service: Service, event: TermHeard) -> None:
    """Notes a higher term. A coordinator first ends the request that it is serving."""
    if rank(event.term) > rank(service.term):
        service.successor = event.term


def due(ctx: Context, service: Service) -> Succeeded | None:
    """Triggers when a higher term is waiting to take effect."""
    return Succeeded() if service.successor else None


def succeed(ctx: Context, service: Service, event: Succeeded) -> Phase:
    """Follows the new coordinator. One that hears of a term of its own has lost its store."""
    term = service.successor
    assert term is not None
    is_own = term.coordinator.name == ctx.me.name
    service.change(term=term, head=term.coordinator, unverified=is_own)
    service.change(pending=(), asked=b"", presumed_dead=())
    _begin_afresh(ctx, service)
    if is_own:
        return Phase.IDLE
    service.participant.owes_report = True
    text = f"it coordinates from now on, in term {term.number}"
    ctx.note(EventKind.PROMOTED, service.key, text, term.coordinator.name, 0)
    return Phase.FOLLOWING


def take_over(ctx: Context, service: Service, event: Promoted) -> Phase:
    """Makes this platform the coordinator. It tells the others once the record is on disk."""
    term = event.record.term
    assert term is not None
    lost = discards(service.record, term)
    service.record, service.share.health_error = event.record, ""
    _begin_afresh(ctx, service)
    text = f"it coordinates from now on, in term {term.number}"
    ctx.note(EventKind.PROMOTED, service.key, text, ctx.me.name, event.record.number)
    name_discards(ctx, service, lost)
    return Phase.IDLE


def _begin_afresh(ctx: Context, service: Service) -> None:
    service.successor = service.attempt = None
    service.at_head, service.participant = HeadState(), ParticipantState()
    service.floor, service.disk.urgent = max(service.floor, service.record.decided), True
    service.timers.reset_backoff()
    ctx.local.pass_stamp(service.record.decided)


def lineage(record: Record) -> tuple[Handover, ...]:
    """Returns how far each term had got on the way to this record's decision."""
    term = record.decided_term
    number, name = rank(term)
    last = Handover(number, name or record.key.head, record.decided, record.live, record.number)
    return (*(term.history if term else ()), last)[-MAX_HISTORY:]


def discards(record: Record, term: Term) -> tuple[Discard, ...]:
    """Returns the changes in a record that a later term has not taken over."""
    own, theirs = lineage(record), {(e.term, e.coordinator): e for e in term.history}
    common = next((e for e in reversed(own) if (e.term, e.coordinator) in theirs), None)
    if common is None or not record.decided:
        return ()
    fork = min(common, theirs[common.term, common.coordinator], key=lambda each: each.decided)
    lost = []
    for number in range(fork.generation + 1, record.number + 1)[-MAX_DISCARDS:]:
        maker = next(each for each in own[own.index(common) :] if each.generation >= number)
        lost.append(Discard(maker.term, maker.coordinator, number))
    if not record.live and (fork.live or lost):
        last = Discard(own[-1].term, own[-1].coordinator, record.number)
        lost.append(replace(last, is_deletion=True))
    return tuple(lost)


def name_discards(ctx: Context, service: Service, lost: tuple[Discard, ...]) -> None:
    """Makes an event of each, once, however many platforms tell of it."""
    for each in lost[: MAX_DISCARDS + 1]:
        if each not in service.at_head.discards:
            service.at_head.discards.add(each)
            what = "the deletion" if each.is_deletion else f"generation {each.generation}"
            heir = service.record.coordinator
            text = f"{what}, made at {each.coordinator}, was unknown when {heir} was promoted"
            ctx.note(EventKind.DISCARDED, service.key, text, each.coordinator, each.generation)
