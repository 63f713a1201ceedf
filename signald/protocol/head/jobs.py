"""Queues the requests that change a service, and remembers how they ended."""

from collections.abc import Callable

from flowsig.nslp.model import Fpr, Owner
from flowsig.nslp.uni import DeleteRequest, Outcome, Reply, SetupRequest
from signald.protocol.core.bounded import BoundedMap
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Queued
from signald.protocol.core.local import LocalPlatform
from signald.protocol.core.state import Job, Service
from signald.protocol.core.table import ServiceTable

OWN_TIMEOUT = 5.0
REFRESH = "rekeying"
"""Why the head sets a service up that needs new secrets or keys, or has a replica back."""
UNCONFIRMED = "not confirmed"
"""How the reason begins for which the head takes a change back."""


class Jobs:
    """The way in for set-ups and deletions, whether an operator or the head itself asks."""

    def __init__(self, env: Environment, local: LocalPlatform, table: ServiceTable) -> None:
        self._env, self._local, self._table = env, local, table
        self.own_name = f"platform {local.me.name}"
        self.outcomes: BoundedMap[tuple[str, str], Reply] = BoundedMap()
        """The replies, by tenant and request id. A request that comes again gets its first one."""
        self.on_own_request: Callable[[str, SetupRequest | DeleteRequest, Reply], None] = (
            lambda *_: None
        )
        """Is told why the head made a request of its own, and how it ended."""

    def keep_outcome(self, tenant: str, reply: Reply) -> None:
        self.outcomes.put((tenant, reply.id), reply, is_trivial=not reply.ok)

    def queue(self, service: Service, job: Job) -> None:
        service.at_head.jobs.append(job)
        self._table.post(service, Queued())

    def request_for(self, service: Service, fpr: Fpr, owner: Owner | None = None) -> SetupRequest:
        """Makes a request of the head's own. It fails if another gets in before it."""
        key, record = service.key, service.record
        return SetupRequest(
            id=f"own-{self._local.new_stamp()}",
            service=key.service,
            tenant=key.tenant,
            flow=key.flow,
            head=self._local.me.address,
            fpr=fpr,
            expected=record.number if record.live else 0,
            drops_expectations=True,
            owner=owner,
        )

    def set_up(
        self,
        service: Service,
        fpr: Fpr,
        by_admin: bool,
        why: str,
        done: Callable[[Reply], None],
        owner: Owner | None = None,
    ) -> None:
        """Queues a set-up that the head itself wants."""
        request, record = self.request_for(service, fpr, owner), service.record
        ends_moves = why == REFRESH and bool(record.current and record.current.moves)

        def ended(reply: Reply) -> None:
            if reply.outcome is not Outcome.UNCHANGED and not (ends_moves and reply.ok):
                self.on_own_request(why, request, reply)
            done(reply)

        deadline = self._env.now() + OWN_TIMEOUT
        job = Job(request, by_admin, deadline, ended, is_own=True, by=self.own_name, what=why)
        if why == REFRESH:
            job.is_refresh, job.asked = True, record.asked
        self.queue(service, job)
