"""The first phase, which is the same at the head and after it: prepare here, and ask the next."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowsig.nslp.model import Generation
from flowsig.nslp.nni import Objection, Prepare, Vote
from flowsig.nslp.premise import Premise
from flowsig.nslp.uni import Remark
from signald.protocol.state import NEVER, Attempt, Event, Heard, Lost, Service

if TYPE_CHECKING:
    from signald.protocol.node import Node

MAX_WAIT = 30.0
RESEND_AFTER = 1.0


def start(
    node: Node,
    service: Service,
    generation: Generation,
    position: int,
    wait: float,
    premises: tuple[Premise, ...],
) -> None:
    """Passes the Prepare on at once, so that all platforms load at the same time."""
    deadline = node.world.now() + min(wait, MAX_WAIT)
    service.attempt = Attempt(generation, position, deadline, premises)
    service.notes = ()
    _pass_on(node, service.attempt)


def _pass_on(node: Node, attempt: Attempt) -> None:
    following = attempt.neighbour(1)
    if following is None:
        return
    now = node.world.now()
    left = attempt.deadline - now
    # Each platform gives up sooner than the one before it, so the blame falls on the right one.
    margin = left / (2 * (len(attempt.generation.fpr.fpros) - attempt.position))
    timeout_ms = max(1, int((left - margin) * 1000))
    node.world.send(following, Prepare(attempt.generation, timeout_ms, attempt.premises))
    attempt.resend_at = now + RESEND_AFTER * 2**attempt.sends
    attempt.sends += 1


def tally(node: Node, service: Service, event: Event) -> Vote | None:
    """The vote of this platform and all after it, once it is known."""
    attempt = service.attempt
    assert attempt is not None
    stamp, following = attempt.generation.stamp, attempt.neighbour(1)
    waiting_for = following if attempt.vote is None else None

    if waiting_for is not None:
        if isinstance(event, Heard):
            if event.sender.name == waiting_for.name and event.message.stamp == stamp:
                attempt.vote, attempt.resend_at, waiting_for = event.message, NEVER, None
        elif isinstance(event, Lost) and event.platform == waiting_for:
            cause = f"cannot be reached at {waiting_for.address} port {waiting_for.port}"
            return Vote(
                service.key, stamp, Objection.SILENT, waiting_for.name, f"{cause}: {event.cause}"
            )

    if node.shares.trouble or stamp in service.refusals:
        cause, code = service.refusals.get(stamp) or (node.shares.trouble, "")
        objection = Objection.TUNNEL_ID_TAKEN if code == "tunnel-id-taken" else Objection.REFUSED
        return Vote(service.key, stamp, objection, node.me.name, cause)
    if attempt.vote is not None and attempt.vote.objection is not Objection.NONE:
        return attempt.vote
    if following and (untested := _untested(attempt)):
        cause = f"upgrade it first: its release cannot do or test this ({untested.matter})"
        return Vote(service.key, stamp, Objection.REFUSED, following.name, cause)
    if waiting_for is None and service.loaded.get(stamp):
        remarks = tuple(Remark(node.me.name, note) for note in service.notes)
        remarks += attempt.vote.remarks if attempt.vote else ()
        return Vote(service.key, stamp, remarks=remarks, knows_premises=True)

    now = node.world.now()
    if now >= attempt.deadline:
        if waiting_for is not None:
            cause = "did not answer in time"
            return Vote(service.key, stamp, Objection.SILENT, waiting_for.name, cause)
        cause = "its platform controller did not answer in time"
        return Vote(service.key, stamp, Objection.SILENT, node.me.name, cause)
    if now >= attempt.resend_at:
        _pass_on(node, attempt)
    return None


def _untested(attempt: Attempt) -> Premise | None:
    """A premise that the next platform has neither tested nor passed on."""
    if attempt.vote is None or attempt.vote.knows_premises:
        return None
    later = {each.name for each in attempt.generation.fpr.platforms[attempt.position + 1 :]}
    return next((each for each in attempt.premises if each.platform in later), None)
