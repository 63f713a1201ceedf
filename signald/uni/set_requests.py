"""Requests that upload, change and show the sets of a running service."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from flowsig.fpr import sets
from flowsig.fpr.errors import InvalidFpr
from flowsig.nslp import uni
from flowsig.nslp.model import Generation
from flowsig.pattern.members import MAX_BYTES, Members, SetError
from signald.protocol.core.state import Refusal
from signald.uni.call import Call


def upload(call: Call) -> None:
    """Takes one piece of a content. The reply's position says how much the head has."""
    node, request, whose = call.node, call.request, call.tenant
    if not 0 < request.total <= MAX_BYTES or len(request.digest) != 64:
        raise Refusal(f"a set's contents have a digest, and at most {MAX_BYTES} bytes")
    contents, uploads = node.reconciler.sets, node.reconciler.sets.uploads
    if request.digest in contents.held:
        contents.keep(request.digest, contents.held[request.digest])
        call.done(position=request.total)
        return
    position, content = uploads.add(whose, request, contents.drop_spare)
    if content is None:
        contents.watch()
        call.done(position=position)
        return

    def checked(cause: str) -> None:
        if cause:
            call.refuse(f"the set is refused: {cause}")
        else:
            contents.keep(request.digest, content)
            uploads.finish(whose, request.digest, len(content))
            call.done(position=position)

    node.env.compute(whose or "", partial(_fault, request.digest, content), checked)


def _fault(digest: str, content: bytes) -> str:
    try:
        Members.decode(content).check()
    except SetError as error:
        return str(error)
    return "" if sets.digest_of(content) == digest else "its contents do not have that digest"


def change(call: Call) -> None:
    node, request, generation = call.node, call.request, _find(call)
    key, entries = generation.key, replace(request.entries, content=b"")
    if (record := node.services[key].record).coordinator != node.me.name:
        cause = f"send a change to the service's head, {record.coordinator}"
        call.refuse(cause, coordinator=record.head if record.term else None)
        return
    try:
        sets.check_sets((entries,))
    except InvalidFpr as error:
        raise Refusal(str(error)) from None
    update = uni.SetupRequest(
        id=request.id,
        timeout_ms=request.timeout_ms,
        service=key.service,
        tenant=key.tenant,
        flow=key.flow,
        head=generation.fpr.fpros[0].platform.address,
        fpr=generation.fpr,
    )

    def queue() -> None:
        what, change = f"set-{request.edit} {entries.name}", replace(request, entries=entries)
        call.queue(key, update, call.tenant is None, call.respond, what, set_change=change)

    _with_contents(call, generation, queue)


def show(call: Call) -> None:
    generation, name = _find(call), call.request.set
    if not name:
        call.done(generation=generation.number, sets=generation.fpr.sets)
        return
    if cause := sets.misuse(generation.fpr.sets, name):
        raise Refusal(cause)

    def answer() -> None:
        own = (each for each in generation.fpr.sets if each.name == name)
        (found,) = sets.filled(own, call.node.reconciler.sets.held)
        if found.digest and not found.content:
            raise Refusal(f"no platform that answers has the contents of {name}; load it again")
        call.done(generation=generation.number, sets=(found,))

    _with_contents(call, generation, answer)


def _with_contents(call: Call, generation: Generation, then: Callable[[], None]) -> None:
    """Goes on once this platform has tried to get what it lacks, as after a recovery."""

    def go_on(_: str = "") -> None:
        try:
            then()
        except Refusal as error:
            call.refuse(str(error))

    if call.node.reconciler.sets.lacks(generation):
        call.node.reconciler.sets.ensure(generation, go_on)
    else:
        go_on()


def _find(call: Call) -> Generation:
    found = call.running()
    if len(found) > 1:
        where = "; ".join(str(each.key) for each in found[:5])
        raise Refusal(f"more than one service is called {call.request.service}: {where}")
    return found[0]
