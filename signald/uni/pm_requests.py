"""Requests to one PM of a running service: its handlers and its capture."""

from typing import NamedTuple

from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import Fpr, Fpro, Generation, Platform, Pm
from flowsig.nslp.nni import Inspect, Inspection
from flowsig.nslp.uni import Outcome, Remark, Reply
from flowsig.text import suggestion
from signald.protocol.core.state import Refusal
from signald.uni.call import Call

MAX_HANDLER_LENGTH = 256


class _Found(NamedTuple):
    """A PM, and where it runs."""

    generation: Generation
    position: int
    pm: Pm

    @property
    def platform(self) -> Platform:
        return self.generation.fpr.fpros[self.position].platform

    def question(self, handler: str = "", value: str | None = None, since: int = 0) -> Inspect:
        generation = self.generation
        return Inspect(0, generation.key, generation.stamp, self.pm.name, since, handler, value)


def capture(call: Call) -> None:
    found = _find(call)
    _ask(call, found, found.question(since=call.request.since))


def read(call: Call) -> None:
    found = _find(call)
    _ask(call, found, found.question(_handler(call)))


def write(call: Call) -> None:
    """Writes to a handler. If that changes the PM's configuration, it updates the service."""
    node, request, found = call.node, call.request, _find(call)
    generation = found.generation
    key = generation.key
    if key.head != node.me.name:
        raise Refusal(f"send a write to the service's head, {key.head}")
    if earlier := node.jobs.outcomes.get((key.tenant, request.id)):
        call.respond(earlier)
        return
    if request.expected not in (None, generation.number):
        raise Refusal(
            f"the service is at generation {generation.number}; expected {request.expected}"
        )
    handler, deadline = _handler(call), node.env.now() + call.wait

    def work() -> Pm | str | None:
        if node.env.now() >= deadline:
            return "its time ran out behind other writes"
        return _edited(found.pm, handler, request.value)

    def go_on(edited: Pm | str | None) -> None:
        left = deadline - node.env.now()
        call.request = replace(request, timeout_ms=int(left * 1000))
        try:
            if isinstance(edited, str) or left <= 0:
                raise Refusal(edited if isinstance(edited, str) else "its time ran out")
            if edited is None:
                _ask(call, found, found.question(handler, request.value))
            else:
                _update(call, found, edited)
        except Refusal as error:
            call.refuse(str(error))

    node.env.compute(key.tenant, work, go_on)


def _edited(pm: Pm, handler: str, text: str) -> Pm | str | None:
    """Returns the PM with its new configuration, None if that stays, or the cause of a refusal.

    To check a configuration is to compile it, so this runs on a thread.
    """
    from flowsig.middleboxes import catalogue

    try:
        return catalogue.edited(pm, handler, text)
    except catalogue.PmError as error:
        return f"PM {pm.name}: {error}"


def _handler(call: Call) -> str:
    handler: str = call.request.handler
    if not 0 < len(handler) <= MAX_HANDLER_LENGTH:
        raise Refusal(f"a handler's name has 1 to {MAX_HANDLER_LENGTH} characters")
    return handler


def _find(call: Call) -> _Found:
    """Returns the one PM that the request names, or raises Refusal."""
    request = call.request
    generations = [
        current
        for each in call.visible(request.service)
        if (current := each.record.current)
        and request.tenant in ("", each.key.tenant)
        and request.flow in ("", each.key.flow)
    ]
    if not generations:
        raise Refusal(f"there is no service {request.service}")
    places = [
        _Found(generation, position, pm)
        for generation in generations
        for position, fpro in enumerate(generation.fpr.fpros)
        for pm in fpro.pms
        if pm.name == request.pm
    ]
    if not places:
        names = [pm.name for fpro in generations[0].fpr.fpros for pm in fpro.pms]
        hint = suggestion(request.pm, names) or f"; it has {', '.join(names) or 'none'}"
        raise Refusal(f"service {request.service} has no PM {request.pm}{hint}")
    if len(places) > 1:
        where = "; ".join(f"{each.generation.key} on {each.platform.name}" for each in places[:5])
        raise Refusal(f"more than one PM is called {request.pm}: {where}")
    found = places[0]
    if call.node.me.name not in (found.platform.name, found.generation.key.head):
        raise Refusal(f"{request.pm} is on {found.platform.name}; ask there, or at the head")
    return found


def _ask(call: Call, found: _Found, question: Inspect) -> None:
    name, number = found.platform.name, found.generation.number

    def answered(result: Inspection | str) -> None:
        if isinstance(result, str):
            outcome = Outcome.REFUSED if question.value is None else Outcome.UNKNOWN
            call.respond(Reply(call.request.id, outcome, name, result))
        elif result.cause:
            call.refuse(result.cause, name)
        else:
            call.done(
                generation=number, pcap=result.pcap, position=result.position, text=result.text
            )

    call.node.status.inspect(found.platform, question, call.wait, answered)


def _update(call: Call, found: _Found, edited: Pm) -> None:
    generation = found.generation
    key = generation.key
    fpr, remarks = _with_pm(generation.fpr, found, edited)
    request = uni.SetupRequest(
        id=call.request.id,
        timeout_ms=call.request.timeout_ms,
        service=key.service,
        tenant=key.tenant,
        flow=key.flow,
        head=fpr.fpros[0].platform.address,
        fpr=fpr,
        # An update that is ahead in the queue must not be undone by an FPR made before it.
        expected=generation.number,
    )

    def answered(reply: Reply) -> None:
        call.respond(replace(reply, remarks=reply.remarks + remarks) if reply.ok else reply)

    # An administrator's write lifts none of a tenant's limits, and a tenant's is bound by them.
    call.queue(key, request, generation.by_admin and call.tenant is None, answered)


def _with_pm(fpr: Fpr, found: _Found, edited: Pm) -> tuple[Fpr, tuple[Remark, ...]]:
    """Returns the FPR with the edited PM.

    Standbys change too, or a failover would bring the old configuration back.
    """
    old, fpro = found.pm, fpr.fpros[found.position]
    rank = _twins(fpro, old).index(old)
    standbys, remarks = [], []
    for standby in fpr.standbys:
        twins = _twins(standby.fpro, old)
        if standby.replaces != fpro.platform.name:
            standbys.append(standby)
        elif rank < len(twins):
            standbys.append(replace(standby, fpro=_configured(standby.fpro, twins[rank], edited)))
        else:
            standbys.append(standby)
            text = f"this standby has no PM like {old.name}, and stays as it is"
            remarks.append(Remark(standby.fpro.platform.name, text))
    changed = fpr.with_fpro(found.position, _configured(fpro, old, edited))
    return replace(changed, standbys=tuple(standbys)), tuple(remarks)


def _twins(fpro: Fpro, pm: Pm) -> list[Pm]:
    return [each for each in fpro.pms if (each.type, each.config) == (pm.type, pm.config)]


def _configured(fpro: Fpro, pm: Pm, like: Pm) -> Fpro:
    pms = (replace(each, config=like.config) if each is pm else each for each in fpro.pms)
    return replace(fpro, pms=tuple(pms))
