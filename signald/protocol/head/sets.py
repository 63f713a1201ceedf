"""Works out the sets of a new generation."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from flowsig.fpr import sets
from flowsig.nslp.model import Fpr, NamedSet
from flowsig.nslp.uni import SetChangeRequest, SetEdit
from flowsig.pattern.members import SetError
from flowsig.text import quoted
from signald.protocol.core.events import Hashed, Reviewed
from signald.protocol.core.state import NEVER, Phase, Service
from signald.protocol.head.context import HeadContext

_MAX_QUICK_BYTES = 256


def begin(head: HeadContext, service: Service) -> Phase:
    """Makes the route that a change of a set asks for. It then goes on as any update does."""
    change, running = service.job.set_change, service.running
    assert change is not None
    if current := service.record.current:
        # As with a write to a PM, an administrator's change lifts none of a tenant's limits.
        service.job.by_admin &= current.by_admin
    contents = dict(head.reconciler.sets.held)

    def work() -> Fpr | str:
        return _changed(running, change, contents) if running else "the service is deleted"

    def done(made: Fpr | str) -> None:
        if isinstance(made, str):
            head.table.post(service, Reviewed(Fpr(""), made))
            return
        for each in made.sets:
            if each.content:
                head.reconciler.sets.keep(each.digest, each.content)
        head.table.post(service, Hashed(made))

    service.at_head.job_deadline = NEVER
    if _is_quick(change):
        head.env.call_later(0, partial(done, work()))
    else:
        head.env.compute(service.key.tenant, work, done)
    return Phase.CHECKING


def _is_quick(change: SetChangeRequest) -> bool:
    """Whether it may be worked out in the event loop."""
    is_small = not change.entries.digest and len(change.entries.changes) <= _MAX_QUICK_BYTES
    return change.edit is SetEdit.LOAD or is_small


def _changed(running: Fpr, change: SetChangeRequest, contents: Mapping[str, bytes]) -> Fpr | str:
    """Returns the route after a change of one set, or why that is refused."""
    name = change.entries.name
    if cause := sets.misuse(running.sets, name):
        return cause
    old = next(each for each in running.sets if each.name == name)
    try:
        new = _whole(change.entries, contents)
        if change.edit is not SetEdit.LOAD:
            adds = change.edit is SetEdit.ADD
            new = sets.edited(_whole(old, contents), sets.members_of(new), adds)
    except SetError as error:
        return f"set {quoted(name)}: {error}"
    new = old.with_members_of(new)
    return replace(running, sets=tuple(new if each is old else each for each in running.sets))


def settled(head: HeadContext, service: Service, fpr: Fpr) -> Fpr | str:
    """Gives each set its version and size, or returns why one is refused."""
    if not fpr.sets:
        return fpr
    running, contents = service.running, head.reconciler.sets.held
    earlier, made = {each.name: each for each in (running.sets if running else ())}, []
    for each in fpr.sets:
        old = earlier.get(each.name)
        if old and old.identity == each.identity:
            made.append(each.with_members_of(old))
            continue
        try:
            version = old.version + 1 if old else 1
            made.append(replace(sets.measured(_whole(each, contents)), version=version))
        except SetError as error:
            return f"set {quoted(each.name)}: {error}"
    service.job.fpr = replace(fpr, sets=sets.emptied(made))
    return service.job.fpr


def _whole(one: NamedSet, contents: Mapping[str, bytes]) -> NamedSet:
    if one.digest and one.digest not in contents:
        raise SetError("the head does not have its contents; load it again")
    return replace(one, content=contents.get(one.digest, b""))
