"""What a platform after the head does: vote, follow the head's decision, and report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowsig.nslp import codec
from flowsig.nslp.model import Generation
from flowsig.nslp.nni import Decision, Holding, Objection, Prepare, Report, Vote
from signald.protocol import prepare as voting
from signald.protocol.state import Event, Heard, Phase, Service

if TYPE_CHECKING:
    from signald.protocol.node import Node


def prepare(node: Node, service: Service, event: Heard) -> Phase | None:
    message: Prepare = event.message
    generation = message.generation
    stamp = generation.stamp
    if service.attempt is not None and service.attempt.generation.stamp == stamp:
        return None
    if stamp <= service.floor:
        cause = "it has seen a later request from this head; is the head's clock right?"
        vote = Vote(service.key, stamp, Objection.STALE, node.me.name, cause, service.floor)
        node.world.send(event.sender, vote)
        return None
    position = generation.fpr.position(node.me.name)
    assert position is not None
    if cause := node.policy.objection(generation, position):
        refuse(node, event, cause)
        return None
    was_held = service.record.generation(stamp) is not None
    service.floor = stamp - 1
    voting.start(node, service, generation, position, message.timeout_ms / 1000, message.premises)
    assert service.attempt is not None
    service.attempt.was_held = was_held
    hold(service, generation)
    return Phase.VOTING


def refuse(node: Node, event: Heard, cause: str) -> None:
    generation: Generation = event.message.generation
    vote = Vote(generation.key, generation.stamp, Objection.REFUSED, node.me.name, cause)
    node.world.send(event.sender, vote)


def vote(node: Node, service: Service, event: Event) -> Phase | None:
    result = voting.tally(node, service, event)
    if result is None:
        return None
    attempt, service.attempt = service.attempt, None
    assert attempt is not None
    upstream = attempt.neighbour(-1)
    assert upstream is not None
    node.world.send(upstream, result)
    if result.objection is not Objection.NONE and not attempt.was_held:
        _release(service, result.stamp)
    return Phase.FOLLOWING


def follow_decision(node: Node, service: Service, event: Heard) -> Phase | None:
    decision: Decision = event.message
    record = service.record
    _owe_report(service)
    service.distrust = ""
    if decision.decided < record.decided:
        return None
    if decision.generation is not None:
        service.distrust = _hold_if_allowed(node, service, decision.generation)
    keep_from = max(decision.keep_from, record.keep_from)
    if (decision.decided, keep_from) != (record.decided, record.keep_from):
        if decision.live != record.live:
            service.ailment = ""
        service.change(
            generations=tuple(
                each
                for each in service.record.generations
                if each.stamp >= keep_from or each.stamp == decision.live
            ),
            decided=decision.decided,
            live=decision.live,
            keep_from=keep_from,
            number=decision.number,
        )
        service.retry_afresh()
    service.urgent = decision.awaited and not decision.live
    return _raise_floor(service, decision.decided)


def abort(node: Node, service: Service, event: Heard) -> Phase | None:
    stamp: int = event.message.stamp
    _owe_report(service)
    if stamp != service.record.live:
        _release(service, stamp)
    return _raise_floor(service, stamp)


def take_offer(node: Node, service: Service, event: Heard) -> None:
    """A neighbour may be out of date itself, so its word counts only as a Prepare would."""
    generation: Generation = event.message.generation
    record = service.record
    if generation.stamp > record.decided or generation.stamp == record.live:
        _hold_if_allowed(node, service, generation)


def _hold_if_allowed(node: Node, service: Service, generation: Generation) -> str:
    """A generation that comes without a Prepare gets no more than one would."""
    if service.record.generation(generation.stamp) is not None:
        return ""
    cause = node.policy.distrust(generation, generation.fpr.position(node.me.name) or 0)
    if not cause:
        hold(service, generation)
    return cause


def ask_head(node: Node, service: Service, event: object = None) -> None:
    if node.peers.worth_trying(service.record.head):
        _owe_report(service)


def send_report(node: Node, service: Service) -> None:
    """Called when the platform has nothing in hand. Reports again until there is no more to say."""
    record = service.record
    is_saving = service.saving is not None
    serving = bool(record.live) and service.active == record.live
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
        service.saved is record and node.shares.in_step(service),
        service.fault or service.distrust,
    )
    if report != service.last_report:
        node.world.send(record.head, report)
    service.owes_report = not report.done
    service.last_report = report if service.owes_report else None


def hold(service: Service, generation: Generation) -> None:
    record = service.record
    if record.generation(generation.stamp) is None:
        held = sorted((*record.generations, generation), key=lambda each: each.stamp)
        service.change(generations=tuple(held), head=held[-1].fpr.fpros[0].platform)


def _release(service: Service, stamp: int) -> None:
    held = service.record.generations
    if service.record.generation(stamp) is not None:
        service.change(generations=tuple(each for each in held if each.stamp != stamp))


def _owe_report(service: Service) -> None:
    service.owes_report, service.last_report = True, None


def _raise_floor(service: Service, stamp: int) -> Phase | None:
    service.floor = max(service.floor, stamp)
    if service.attempt is not None and service.attempt.generation.stamp <= service.floor:
        service.attempt = None
        return Phase.FOLLOWING
    return None
