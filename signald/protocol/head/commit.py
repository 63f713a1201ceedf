"""The second phase at the head: tells each platform the decision until it has confirmed it."""

from flowsig.fpr.standby import fpro_of
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Generation, Platform
from flowsig.nslp.nni import Abort, Decision, Record, Report
from flowsig.pm.module import MAX_DRAIN_SECONDS
from signald.protocol import terms
from signald.protocol.core import persistence
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Drained, Heard, Saved
from signald.protocol.core.state import Phase, Service, other_ends, other_heads, participants
from signald.protocol.head import absence, repair
from signald.protocol.head.context import HeadContext

DRAIN_SECONDS = 0.25
_MAX_DRAINING = 16
"""With more old generations than this, the head no longer waits for their shapers."""
BEHIND = "knows a later decision than the head's store; run `sigmgr recover` on the head"


def tell(
    env: Environment, service: Service, platform: Platform, *, with_generation: bool = False
) -> None:
    """Sends a platform the latest decision, unless that is in doubt or about to be replaced."""
    record = service.record
    if record.unverified or not record.decided or service.at_head.draft or not service.may_speak:
        return
    decision = Decision(
        record.key,
        record.decided,
        record.live,
        record.keep_from,
        record.number,
        record.current if with_generation else None,
        awaited=bool(service.at_head.jobs) and platform.name in service.job.awaited,
        term=record.term,
        former_heads=absence.former_heads(record),
    )
    env.send(platform, decision)


def tell_pending(head: HeadContext, service: Service, event: object = None) -> None:
    """Sends the decision to each platform that has not confirmed it and is not down."""
    for platform in service.record.pending:
        if head.peers.worth_trying(platform):
            tell(head.env, service, platform)
    _start_draining(head, service)


def take_saved(head: HeadContext, service: Service, event: Saved) -> None:
    """Tells a decision that has had to wait for the disk."""
    was_silent = not service.may_speak
    persistence.take_saved(head, service, event)
    if was_silent and service.may_speak:
        tell_pending(head, service)


def awaited(record: Record, me: str, *, is_first: bool) -> tuple[Platform, ...]:
    """Returns the platforms that must hear of a decision before it is in force."""
    if record.current is None:
        return record.pending
    # The tail of a first set-up has opened already.
    return (other_heads if is_first else other_ends)(record.current, me)


def late(head: HeadContext, service: Service) -> tuple[str, ...]:
    """Names the platforms that a reply cannot vouch for."""
    record, me = service.record, head.me.name
    names = [each.name for each in record.pending]
    if record.current:
        # Even one that is out of reach may be letting traffic into the old generation.
        heads = {each.name for each in other_heads(record.current, me)} - service.at_head.switched
        heads |= absence.unaccounted(record)
        names = sorted(service.job.awaited | heads | absence.exposed(head, service))
    return tuple(names) if head.reconciler.in_step(service) else (me, *names)


def still_late(head: HeadContext, service: Service) -> tuple[str, ...]:
    """The same for a repeated request: the head and its replicas that may have earlier rules."""
    record = service.record
    if not record.live:
        return ()
    names = {e.name for e in record.pending if record.heirs and record.may_lead(e.name)}
    names -= service.at_head.switched
    return (head.me.name,) * (service.share.active != record.live) + tuple(sorted(names))


def take_report(head: HeadContext, service: Service, event: Heard) -> None:
    """Answers a participant that is behind, and notes what one that is up to date confirms."""
    report: Report = event.message
    record, sender = service.record, event.sender
    _abort_strays(head, service, sender, report)
    if service.phase is Phase.UNDOING:
        assert service.attempt is not None
        if report.floor >= service.attempt.generation.stamp:
            service.job.awaited.discard(sender.name)

    current = record.current
    is_member = current is not None and current.position(sender.name) is not None
    terms.name_discards(head, service, report.discards)
    if report.is_outdated and report.decided >= record.decided:
        _outrank(head, service, sender, report.decided)
        return
    if report.decided > record.decided:
        head.local.pass_stamp(report.decided)
        if is_member:
            service.at_head.faults[sender.name] = BEHIND
        return
    is_missing = is_member and all(each.stamp != record.live for each in report.holdings)
    if is_missing and report.fault and report.decided == record.decided:
        # It was sent the generation, and has rejected it. Digests bring the next try.
        service.at_head.faults[sender.name] = report.fault
        return
    if is_missing or (report.decided, report.keep_from) < (record.decided, record.keep_from):
        if is_member or report.holdings or any(each.name == sender.name for each in record.pending):
            tell(head.env, service, sender, with_generation=is_missing)
        return

    for platform in repair.compare(head, service, sender, report) if is_member else ():
        tell(head.env, service, platform)
    if is_member and report.fault:
        service.at_head.faults[sender.name] = report.fault
    else:
        service.at_head.faults.pop(sender.name, None)
    has_switched = report.serving if current else report.done
    if current and current.position(sender.name) == 0:
        # Unless its disk has the decision too, a reboot would bring the old rules back.
        has_switched = report.serving and report.done
    if has_switched and service.phase is Phase.ANNOUNCING:
        service.job.awaited.discard(sender.name)
    if has_switched and is_member:
        service.at_head.switched.add(sender.name)
        _start_draining(head, service)
    if report.done and record.keep_from == record.decided:
        others = tuple(each for each in record.pending if each.name != sender.name)
        if len(others) != len(record.pending):
            service.change(pending=others)


def _outrank(head: HeadContext, service: Service, sender: Platform, stamp: int) -> None:
    """Decides the same again, with a stamp above one that an earlier term has issued."""
    head.local.pass_stamp(stamp)
    record = service.record
    if service.phase is not Phase.IDLE or record.unverified:
        return
    decided = head.local.new_stamp()
    involved = (*record.pending, *participants(record.generations, head.me.name), sender)
    service.change(
        decided=decided,
        keep_from=record.keep_from if record.keep_from < record.decided else decided,
        pending=tuple({each.name: each for each in involved}.values()),
    )
    service.disk.urgent = True


def _abort_strays(head: HeadContext, service: Service, sender: Platform, report: Report) -> None:
    """Aborts the generations that a participant holds and that were never committed.

    The head can be sure of that only for its own epoch, or after a recovery.
    """
    if service.record.term and service.record.unverified:
        return
    attempt = service.attempt if service.phase is Phase.PREPARING else None
    in_hand = attempt.generation.stamp if attempt else 0
    for each in report.holdings:
        is_open = each.stamp > max(service.record.decided, report.decided)
        # After a recovery, what is still open at a platform that was asked came too late to count.
        is_known = each.epoch == head.local.epoch or sender.name in head.surveyed
        if is_open and is_known and each.stamp != in_hand:
            head.env.send(sender, Abort(service.key, each.stamp, service.record.term))


def _start_draining(head: HeadContext, service: Service) -> None:
    """Sets the time at which old generations go, if every end of the route has switched."""
    record = service.record
    if record.current is None or any(
        each in record.pending and each.name not in service.at_head.switched
        for each in other_ends(record.current, head.me.name)
    ):
        return
    is_draining = any(stamp == record.decided for _, stamp in service.at_head.drains)
    if record.keep_from < record.decided and not is_draining:
        service.at_head.drains.append((head.env.now() + _drain_seconds(record), record.decided))


def _drain_seconds(record: Record) -> float:
    """Returns how long a packet may be under way in the old generations, also in their shapers."""
    old = [each for each in record.generations if each.stamp < record.decided]
    if len(old) > _MAX_DRAINING:
        return DRAIN_SECONDS
    return min(DRAIN_SECONDS + max(map(_longest_hold, old), default=0), MAX_DRAIN_SECONDS)


def _longest_hold(generation: Generation) -> float:
    return sum(
        max(catalogue.longest_hold(fpro_of(generation.fpr, each.name).pms) for each in stage)
        for stage in generation.members
    )


def drained(head: HeadContext, service: Service) -> Drained | None:
    """Triggers when an old generation has had its time to drain."""
    drains = service.at_head.drains
    return Drained() if drains and min(drains)[0] <= head.env.now() else None


def retire(head: HeadContext, service: Service, event: Drained) -> None:
    """Raises `keep_from` past the generations that have drained, and tells the others."""
    now, record = head.env.now(), service.record
    keep_from = max(stamp for due, stamp in service.at_head.drains if due <= now)
    service.at_head.drains = [each for each in service.at_head.drains if each[0] > now]
    if record.live and service.share.active != record.live:
        # The head itself still sends on an old generation. The tail's next report asks again.
        return
    if keep_from > record.keep_from:
        service.change(generations=service.kept(keep_from, record.live), keep_from=keep_from)
        tell_pending(head, service)
