"""The request that has this platform leave its traffic to its replicas, or take it again."""

from collections.abc import Iterator
from functools import partial

from flowsig.fpr.share import topology_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.uni import MAX_STAYING, Outcome, Remark, Reply
from flowsig.text import quoted
from signald.protocol.core.state import Refusal
from signald.protocol.head.commit import DRAIN_SECONDS
from signald.uni.call import Call

_POLL_SECONDS = 0.1
_ALONE = "it has no replica of this platform loaded"
_UNFIT = "its other replicas are cut off, drained, stopped or behind; see service-show"


def drain(call: Call) -> None:
    request, node = call.request, call.node
    if request.platform != node.me.name:
        _redirect(call)
        return
    if node.reconciler.platform_error or not node.reconciler.can.replicates:
        raise Refusal(node.reconciler.platform_error or "its platform plugin runs no replicas")
    deadline = node.env.now() + call.wait - DRAIN_SECONDS - 2 * _POLL_SECONDS

    def answered(reply: api.Reply) -> None:
        outcome = Outcome.DONE if reply.is_drained == request.undoes else Outcome.UNCHANGED
        if not reply.ok:
            call.refuse(reply.refusal)
        elif request.undoes:
            call.respond(Reply(request.id, outcome))
        else:
            _follow(call, outcome, deadline)

    node.env.ask_platform(api.Drain(not request.undoes), answered)


def _redirect(call: Call) -> None:
    name = call.request.platform
    routes = (each.running.all_platforms for each in call.visible() if each.running)
    known = next((each for route in routes for each in route if each.name == name), None)
    if known is None:
        raise Refusal(f"it has no service with a platform {quoted(name)}; ask at that one itself")
    call.refuse(f"send the request to {known.address}", coordinator=known)


def _follow(call: Call, outcome: Outcome, deadline: float) -> None:
    """Replies once all traffic that can go has gone, or the time is up."""
    env, me = call.node.env, call.node.me.name

    def answered(health: api.Reply) -> None:
        staying = dict(_staying(call, health))
        if _UNFIT in staying.values() and env.now() < deadline:
            env.call_later(_POLL_SECONDS, partial(_follow, call, outcome, deadline))
            return
        reply = Reply(call.request.id, outcome)
        if staying:
            named = [Remark(me, f"{service} stays: {why}") for service, why in staying.items()]
            cause = f"it is drained, but still carries {len(named)} of its services"
            reply = Reply(reply.id, Outcome.REFUSED, me, cause, remarks=tuple(named[:MAX_STAYING]))
        # The neighbours choose by themselves, and the slowest heartbeat tells when all have.
        beats = (each.running.heartbeat_ms for each in call.visible() if each.running)
        pause = min(DRAIN_SECONDS + 3 * max(beats, default=0) / 1000, deadline - env.now())
        env.call_later(max(pause, DRAIN_SECONDS), partial(call.respond, reply))

    env.ask_platform(api.Health(), answered)


def _staying(call: Call, health: api.Reply) -> Iterator[tuple[str, str]]:
    me = call.node.me.name
    for service in call.visible():
        current = service.record.current
        if current is None or (position := current.position(me)) is None:
            continue
        if len(current.members[position]) == 1:
            yield str(service.key), _ALONE
        elif me in health.paths.get(topology_of(current), (me,)):
            yield str(service.key), _UNFIT
