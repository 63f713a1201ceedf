"""Carries the flow state over when an update puts a PM on another platform.

Such an update takes three generations, of which only the second has a new number. The first is the
running route again, with `moves`, so its platforms offer their state. The second is the new route,
whose platforms vote once they have that state, and follow it until the first has drained. The
third, a refresh, ends the moves. A crash after any of them leaves one of the two routes whole.
"""

from collections.abc import Collection, Iterable
from functools import partial

from msgspec.structs import replace

from flowsig.fpr import moves
from flowsig.fpr.share import topology_of
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Fpr, Generation, Move, Pm, Site
from flowsig.nslp.uni import Remark, Reply
from signald.protocol.core.events import Keyed
from signald.protocol.core.state import Job, Service
from signald.protocol.head import commit
from signald.protocol.head.context import HeadContext


def candidates(head: HeadContext, service: Service, fpr: Fpr) -> list[moves.Moved]:
    """Lists the PMs that this FPR moves, whether or not they have flow state."""
    current = service.record.current
    if current is None:
        return []
    loaded = {each.name for each in current.platforms}
    written = current.fpr.all_platforms
    absent = {each.name for each in written} - loaded
    down = {each.name for each in written if head.peers.is_down(each)}
    found = moves.moved(current.fpr, fpr, absent | down)
    if down - absent:
        # The operator is to hear of the flows that are lost with a platform.
        every = moves.moved(current.fpr, fpr, absent)
        found += [each for each in every if down.issuperset(each.before)]
    return found


def stateful(found: Iterable[moves.Moved]) -> tuple[moves.Moved, ...]:
    """Keeps those that have flow state on both sides. It reads their rules, which may be slow."""

    def has_state(placed: moves.Placed) -> bool:
        return all(pm is moves.REDIRECTS or catalogue.has_flow_state(pm) for pm in placed.values())

    return tuple(each for each in found if all(map(has_state, each)))


def begin(head: HeadContext, service: Service, fpr: Fpr) -> bool:
    """Puts the first generation ahead of the request, and returns whether there is one."""
    job, current, at_head = service.job, service.record.current, service.at_head
    assert current is not None
    is_in_doubt = commit.BEHIND in at_head.faults.values() or not all(at_head.agreement.values())
    found, job.moved = job.moved, ()
    for before, after in found:
        sites = _sites(current.fpr, before), _sites(fpr, after)
        move = Move(head.env.random_bits(48), next(iter(before.values())).type, *sites)
        errors = [head.peers.error(name) for name in before]
        if service.record.unverified or is_in_doubt:
            _give_up(job, move, "the head's record of the service is in doubt")
        elif all(errors):
            _give_up(job, move, errors[0])
        else:
            job.moves += (move,)
    if job.moves:
        request = head.jobs.request_for(service, current.fpr)
        deadline = (head.env.now() + job.deadline) / 2
        first = Job(request, current.by_admin, deadline, lambda _: None, True, is_refresh=True)
        first.moves, first.asked = job.moves, service.record.asked
        first.respond = partial(_resume, head, service, job, first)
        job.fpr, job.is_resumed = fpr, True
        at_head.jobs.insert(0, first)
    return job.is_resumed


def _sites(fpr: Fpr, placed: dict[str, Pm]) -> tuple[Site, ...]:
    addresses = {each.name: each.address for each in fpr.all_platforms}
    return tuple(Site(name, addresses[name], pm.name) for name, pm in placed.items())


def _resume(head: HeadContext, service: Service, job: Job, first: Job, reply: Reply) -> None:
    """Goes on with the moves that the running generation offers."""
    current = service.record.current
    assert current is not None and job.fpr is not None
    head.moving[service] = None
    job.remarks += tuple(each for each in first.remarks if each.text.startswith(_WITHOUT))
    wanted, job.moves = first.moves, ()
    if reply.ok:
        job.moves = tuple(_from_carriers(head, current, each) for each in wanted)
    elif first.is_unheard and reply.platform in (each.name for each in job.fpr.platforms):
        # Were it back in a moment, the update would succeed and break connections for nothing.
        job.obstacle = reply
    else:
        for each in wanted:
            _give_up(job, each, f"{reply.platform}: {reply.cause}")


def _from_carriers(head: HeadContext, current: Generation, move: Move) -> Move:
    """A standby may be behind, so the state is taken from those that carry traffic."""
    path = head.reconciler.paths.get(topology_of(current), ()) if current.stages else ()
    return replace(move, sources=_among(move.sources, path) or move.sources)


def take_survey(job: Job, found: Keyed) -> None:
    """Drops the moves that the platforms of the coming generation cannot take part in."""
    loaded = [name for each in found.stages for name in each.platforms]
    loaded = loaded or [each.name for each in found.fpr.platforms]
    wanted, job.moves = job.moves, ()
    for move in wanted:
        sites = _among(move.sources if job.is_refresh else move.targets, loaded)
        if unable := _among(sites, found.without_moves):
            _give_up(job, move, f"{unable[0].platform} cannot move flows")
        elif not sites:
            _give_up(job, move, "no replica that has them can be reached")
        else:
            job.moves += (replace(move, **{"sources" if job.is_refresh else "targets": sites}),)


def _among(sites: tuple[Site, ...], names: Collection[str]) -> tuple[Site, ...]:
    return tuple(each for each in sites if each.platform in names)


_WITHOUT = "connections end"


def _give_up(job: Job, move: Move, cause: str) -> None:
    target = move.targets[0]
    text = f"{_WITHOUT}, since {target.pm} comes without its flows: {cause}"
    job.remarks += (Remark(target.platform, text),)
