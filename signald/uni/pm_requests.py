"""Requests to one PM of a running service: its handlers and its capture."""

from functools import partial
from itertools import chain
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
    fpro: Fpro
    pm: Pm

    @property
    def platform(self) -> Platform:
        return self.fpro.platform

    @property
    def stage(self) -> list[Fpro]:
        """All FPROs of the PM's place on the route, whether they are loaded or not."""
        return next(each for each in _stages(self.generation.fpr) if self.fpro in each)

    def twin(self, fpro: Fpro, *, is_exact: bool) -> Pm | None:
        """Returns another replica's PM of the same type, and if exact of the same configuration."""
        pm = self.pm
        own, theirs = (
            [e for e in each.pms if e.type == pm.type and (e.config == pm.config or not is_exact)]
            for each in (self.fpro, fpro)
        )
        named = (each for each in theirs if each.name == pm.name)
        return next(chain(named, theirs[own.index(pm) :]), None)

    def loaded(self) -> list["_Found"]:
        """Lists the PM and its twins where they are loaded. A replica's own name means just it."""
        generation, stage = self.generation, self.stage
        return [
            _Found(generation, each, pm)
            for each in stage
            if generation.position(each.platform.name) is not None
            and (pm := self.twin(each, is_exact=False))
            and (self.fpro is stage[0] or pm.name == self.pm.name)
        ]


def capture(call: Call) -> None:
    _ask(call, _find(call), since=call.request.since)


def read(call: Call) -> None:
    _ask(call, _find(call), _handler(call))


def write(call: Call) -> None:
    """Writes to a handler. If that changes the PM's configuration, it updates the service."""
    node, request, found = call.node, call.request, _find(call)
    generation = found.generation
    key = generation.key
    if (record := node.services[key].record).coordinator != node.me.name:
        cause = f"send a write to the service's head, {record.coordinator}"
        call.refuse(cause, coordinator=record.head if record.term else None)
        return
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
                _ask(call, found, handler, request.value)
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
    request, generations = call.request, call.running()
    places = [
        found
        for generation in generations
        for stage in _stages(generation.fpr)
        for found in _named(generation, stage, request.pm)[:1]
    ]
    if not places:
        names = [pm.name for fpro in generations[0].fpr.fpros for pm in fpro.pms]
        hint = suggestion(request.pm, names) or f"; it has {', '.join(names) or 'none'}"
        raise Refusal(f"service {request.service} has no PM {request.pm}{hint}")
    if len(places) > 1:
        where = "; ".join(f"{each.generation.key} on {each.platform.name}" for each in places[:5])
        raise Refusal(f"more than one PM is called {request.pm}: {where}")
    found = places[0]
    names = [each.platform.name for each in found.loaded()]
    if not names:
        raise Refusal(f"{request.pm} is on {found.platform.name}, which has not loaded the service")
    if call.node.me.name not in (*names, call.node.table.coordinator(found.generation.key)):
        raise Refusal(f"{request.pm} is on {', '.join(names)}; ask there, or at the head")
    return found


def _stages(fpr: Fpr) -> list[list[Fpro]]:
    return [
        [fpro, *(each.fpro for each in fpr.standbys if each.replaces == fpro.platform.name)]
        for fpro in fpr.fpros
    ]


def _named(generation: Generation, stage: list[Fpro], name: str) -> list[_Found]:
    return [_Found(generation, fpro, pm) for fpro in stage for pm in fpro.pms if pm.name == name]


def _ask(
    call: Call, found: _Found, handler: str = "", value: str | None = None, since: int = 0
) -> None:
    """Asks the replica that carries traffic, or writes to all. Away from the head, asks here."""
    node, generation, twins = call.node, found.generation, found.loaded()
    question = Inspect(0, generation.key, generation.stamp)
    if node.table.coordinator(generation.key) != node.me.name:
        twins = [each for each in twins if each.platform.name == node.me.name]

    def go_on(path: Inspection | str) -> None:
        carrying = () if isinstance(path, str) else path.carrying
        needed = [each for each in twins if each.platform.name in carrying] or twins
        asked = needed[:1] if value is None else twins
        results: dict[str, Inspection | str] = {}

        def take(name: str, result: Inspection | str) -> None:
            results[name] = result
            if len(results) == len(asked):
                names = [each.platform.name for each in needed]
                call.respond(_reply(call, generation, results, names, is_write=value is not None))

        for each in asked:
            own = replace(question, pm=each.pm.name, since=since, handler=handler, value=value)
            node.status.inspect(each.platform, own, call.wait, partial(take, each.platform.name))

    if len(twins) > 1:
        node.status.answer(question, go_on)
    else:
        go_on("")


def _reply(
    call: Call,
    generation: Generation,
    results: dict[str, Inspection | str],
    needed: list[str],
    *,
    is_write: bool,
) -> Reply:
    """Joins the replicas' answers. Only those that carry traffic can make the request fail."""
    causes = {name: e if isinstance(e, str) else e.cause for name, e in results.items()}
    if failed := next((name for name in needed if causes.get(name)), ""):
        is_untouched = all(isinstance(e, Inspection) and e.cause for e in results.values())
        outcome = Outcome.UNKNOWN if is_write and not is_untouched else Outcome.REFUSED
        return Reply(call.request.id, outcome, failed, causes[failed])
    remarks = [
        Remark(name, f"it may have missed the write: {e}") for name, e in causes.items() if e
    ]
    if len(results) < len(needed):
        text = f"this is its part alone; traffic also goes through {', '.join(needed[1:])}"
        remarks.append(Remark(needed[0], text))
    result = results[needed[0]]
    assert isinstance(result, Inspection)
    return Reply(
        call.request.id,
        Outcome.DONE,
        generation=generation.number,
        remarks=tuple(remarks),
        pcap=result.pcap,
        position=result.position,
        text=result.text,
    )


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
    call.queue(
        key,
        request,
        generation.by_admin and call.tenant is None,
        answered,
        f"pm-write {found.pm.name} {call.request.handler}",
    )


def _with_pm(fpr: Fpr, found: _Found, edited: Pm) -> tuple[Fpr, tuple[Remark, ...]]:
    """Returns the FPR with the edited PM.

    Its twins change too, or a failover would bring the old configuration back.
    """
    changed, remarks = {}, []
    for fpro in found.stage:
        if twin := found.twin(fpro, is_exact=True):
            changed[fpro.platform] = _configured(fpro, twin, edited)
        else:
            text = f"this replica has no PM like {found.pm.name}, and stays as it is"
            remarks.append(Remark(fpro.platform.name, text))
    fpros = tuple(changed.get(each.platform, each) for each in fpr.fpros)
    standbys = tuple(replace(e, fpro=changed.get(e.fpro.platform, e.fpro)) for e in fpr.standbys)
    return replace(fpr, fpros=fpros, standbys=standbys), tuple(remarks)


def _configured(fpro: Fpro, pm: Pm, like: Pm) -> Fpro:
    pms = (replace(each, config=like.config) if each is pm else each for each in fpro.pms)
    return replace(fpro, pms=tuple(pms))
