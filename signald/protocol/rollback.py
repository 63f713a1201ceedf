"""Takes a service back to an earlier generation: when asked, or when a change is not confirmed.

The deadline is part of the generation. So it is on disk with the commit, outlasts a restart, and
passes to a replica of the head that is promoted.
"""

import logging
from collections.abc import Container
from functools import partial

from msgspec.structs import replace

from flowsig.nslp.model import Fpr, Generation
from flowsig.nslp.uni import DeleteRequest, Reply, Revision, SetupRequest
from flowsig.text import quoted
from signald.protocol.core.state import Job, Service
from signald.protocol.head.context import HeadContext
from signald.protocol.head.jobs import OWN_TIMEOUT, UNCONFIRMED
from signald.protocol.history import History

FIRST_RETRY, MAX_RETRY = 0.5, 10.0

log = logging.getLogger(__name__)


def choose(revisions: list[Revision], running: int, wanted: int) -> Revision | str:
    """Returns the revision to go back to, or why there is none. 0 stands for the one before."""
    kept = [each for each in revisions if not each.is_deletion]
    found = [e for e in kept if e.generation == wanted or not (wanted or e.generation == running)]
    if found and found[-1].fpr:
        return found[-1]
    if found:
        return f"generation {found[-1].generation} is not kept, as it has passwords in the clear"
    if not wanted:
        return "its history has no earlier generation"
    have = ", ".join(str(each.generation) for each in kept) or "none"
    return f"its history has no generation {wanted}; it has {have}"


def route_of(digests: Container[str], service: Service, revision: Revision) -> Fpr | str:
    """Returns a revision's route with its sets stated anew, or why a set cannot go back."""
    fpr, running = revision.fpr, service.running
    assert fpr is not None
    present = {each.name for each in running.sets} if running else set()
    for each in fpr.sets:
        is_left_alone = each.is_kept and each.name in present
        if each.digest and each.digest not in digests and not is_left_alone:
            return (
                f"the entries that the set {quoted(each.name)} had in generation "
                f"{revision.generation} are too many to be kept; apply its file instead"
            )
    return replace(fpr, sets=tuple(replace(each, version=0) for each in fpr.sets))


class Deadlines:
    """Watches the unconfirmed changes of the services that this platform coordinates."""

    def __init__(self, head: HeadContext, history: History) -> None:
        self._head, self._history = head, history
        self._watched: dict[Service, int] = {}
        """The `until` of each."""

    def follow(self, service: Service) -> None:
        """Starts the timer of a new deadline."""
        current = self._unconfirmed(service)
        mark = current.unconfirmed if current else None
        if mark is None:
            if self._watched.pop(service, None):
                service.at_head.rollback_error = ""
        elif self._watched.get(service) != mark.until:
            self._watched[service], env = mark.until, self._head.env
            left = min(max((mark.until - env.microseconds()) / 1e6, 0), mark.seconds)
            env.call_later(left, partial(self._expire, service, mark.until, FIRST_RETRY))

    def _unconfirmed(self, service: Service) -> Generation | None:
        record = service.record
        current = record.current
        # A record from a backup may not know of the confirmation.
        is_due = current and current.unconfirmed and not record.unverified
        return current if is_due and record.coordinator == self._head.me.name else None

    def _expire(self, service: Service, until: int, pause: float) -> None:
        def ended(job: Job, reply: Reply) -> None:
            if reply.ok:
                head.jobs.on_own_request(job.what, job.request, reply)
            else:
                failed(f"{reply.platform}: {reply.cause}")

        def failed(cause: str) -> None:
            if self._watched.get(service) != until:
                return
            if cause != service.at_head.rollback_error:
                log.error("%s was not confirmed, and cannot go back: %s", service.key, cause)
            service.at_head.rollback_error = cause
            head.env.call_later(
                pause, partial(self._expire, service, until, min(2 * pause, MAX_RETRY))
            )

        def go_back(revisions: list[Revision] | str) -> None:
            current = self._unconfirmed(service)
            if current is None or self._watched.get(service) != until:
                return
            job = revisions if isinstance(revisions, str) else self._job(service, revisions)
            if isinstance(job, str):
                failed(job)
                return
            job.respond = partial(ended, job)
            head.jobs.queue(service, job)

        head = self._head
        if self._watched.get(service) == until:
            self._history.read(service, go_back)

    def _job(self, service: Service, revisions: list[Revision]) -> Job | str:
        head, current = self._head, service.record.current
        assert current is not None and current.unconfirmed is not None
        request: SetupRequest | DeleteRequest = head.jobs.request_for(service, current.fpr)
        by_admin, what = current.by_admin, f"{UNCONFIRMED}: deleted"
        if number := current.unconfirmed.back_to:
            revision = choose(revisions, current.number, number)
            if isinstance(revision, str):
                return revision
            fpr = route_of(head.reconciler.sets.held, service, revision)
            if isinstance(fpr, str):
                return fpr
            request = head.jobs.request_for(service, fpr)
            by_admin, what = revision.by_admin, f"{UNCONFIRMED}: back to generation {number}"
        else:
            names = ("id", "service", "tenant", "flow", "head", "expected")
            request = DeleteRequest(**{name: getattr(request, name) for name in names})
        deadline = head.env.now() + OWN_TIMEOUT
        job = Job(request, by_admin, deadline, lambda _: None, is_own=True, goes_back=True)
        job.by, job.what = head.jobs.own_name, what
        return job
