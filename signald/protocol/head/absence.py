"""Keeps the replicas that an update leaves out from carrying traffic with the earlier rules.

Such replicas are harmless once one stage of the route has dropped the earlier generation. But if
each stage has one of them, as a pair has in its standby, they need nobody else. A platform that is
dead cannot be told from one that is cut off, so then it takes an administrator's word.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from flowsig.fpr.standby import stages_of
from flowsig.nslp.model import Fpr, Platform
from flowsig.nslp.nni import Record
from signald.protocol.core.events import Repair
from signald.protocol.core.state import Phase, Service, participants
from signald.protocol.head.context import HeadContext

Route = Sequence[tuple[str, ...]]
"""The platforms of each stage."""


def routes(service: Service, fpr: Fpr) -> Iterator[Route]:
    """Yields the routes that an earlier generation may have, also one that is off the record."""
    record, running = service.record, service.running
    for generation in record.generations:
        yield [tuple(each.name for each in stage) for stage in generation.members]
    if running:
        yield [each.platforms for each in stages_of(running)]
    staying = _names(fpr.heads) & _names(running.heads if running else ())
    # Of a head that has missed a deletion, or its own removal, the route is not known.
    yield from ([(e,)] for e in sorted(_names(record.pending) - staying) if record.may_lead(e))


def _names(platforms: Iterable[Platform]) -> set[str]:
    return {each.name for each in platforms}


def former_heads(record: Record) -> tuple[Platform, ...]:
    """Returns the replicas of the head that are left out, and have yet to confirm that."""
    if not record.heirs:
        return ()
    staying = _names(record.current.members[0] if record.current else ())
    return tuple(e for e in record.pending if record.may_lead(e.name) and e.name not in staying)


def unaccounted(record: Record) -> set[str]:
    """Names the left-out heads that may still have a whole generation which is off the record."""
    heads = _names(former_heads(record))
    outside = _names(record.pending) - _names(record.current.platforms if record.current else ())
    return heads if outside - heads else heads.intersection(record.presumed_dead)


def rival(service: Service, fpr: Fpr, silent: Collection[str]) -> str:
    """Names a silent replica of the head that could take over with earlier rules, or returns ""."""
    record = service.record
    holders = _names((*record.pending, *participants(record.generations, "")))
    doubtful = holders.intersection(silent).difference(record.presumed_dead)
    whole = (each for each in routes(service, fpr) if _is_whole(each, doubtful))
    return next((name for route in whole for name in route[0] if name in doubtful), "")


def exposed(head: HeadContext, service: Service, *, for_long: bool = False) -> set[str]:
    """Names the ends outside the live generation from which an earlier one is still whole.

    With `for_long`, only the platforms that are down count as having it.
    """
    record, current = service.record, service.record.current
    if current is None or not service.job.earlier_routes:
        return set()
    holders = {each.name for each in record.pending if not for_long or head.peers.is_down(each)}
    if record.keep_from < record.decided and not for_long:
        holders.add(head.me.name)
    outside = holders - _names(current.platforms)
    written = _names(current.fpr.all_platforms)
    whole = (each for each in service.job.earlier_routes if _is_whole(each, holders))
    # A tail that has left the route drains, as in any update.
    return outside & {e for route in whole for e in (*route[0], *written.intersection(route[-1]))}


def is_closing(head: HeadContext, service: Service) -> bool:
    """Whether a reply should wait for a stage to drop the earlier generation."""
    return bool(exposed(head, service)) and not exposed(head, service, for_long=True)


def _is_whole(route: Route, holders: set[str]) -> bool:
    return all(map(holders.intersection, route))


def presume_dead(service: Service, name: str) -> bool:
    """Takes an administrator's word on a replica, and returns whether that is news."""
    record = service.record
    replicas = (each for held in record.generations if held.stages for each in held.platforms)
    if name in record.presumed_dead or all(each.name != name for each in replicas):
        return False
    service.change(presumed_dead=(*record.presumed_dead, name))
    return True


def note_alive(head: HeadContext, platform: Platform) -> None:
    """That word holds only until the platform is heard again."""
    for service in list(head.table.presuming):
        names = service.record.presumed_dead
        if platform.name in names and service.phase is not Phase.WRITING:
            service.change(presumed_dead=tuple(each for each in names if each != platform.name))
            head.table.post(service, Repair())
