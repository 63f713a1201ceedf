"""One request that is being served, with its caller and the way to reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flowsig.nslp import uni
from flowsig.nslp.model import Generation, ServiceKey
from flowsig.nslp.uni import Outcome, Reply
from signald.protocol import terms
from signald.protocol.core.state import Job, Refusal, Service
from signald.protocol.node import SignallingNode

MAX_QUEUED = 64


@dataclass(slots=True)
class Call:
    """A request that is being served. Its handler must reply exactly once."""

    node: SignallingNode
    request: Any
    tenant: str | None
    """The caller's tenant, or None for an administrator."""
    respond: Callable[[Reply], None]
    by: str = ""
    """The caller's role and name."""

    @property
    def wait(self) -> float:
        """The seconds that the client waits, less a little for the reply's way back."""
        seconds: float = min(self.request.timeout_ms, uni.MAX_TIMEOUT_MS) / 1000
        return seconds - min(0.1 * seconds, 0.25)

    def done(self, **fields: Any) -> None:
        self.respond(Reply(self.request.id, Outcome.DONE, **fields))

    def refuse(self, cause: str, platform: str = "", **fields: Any) -> None:
        blamed = platform or self.node.me.name
        self.respond(Reply(self.request.id, Outcome.REFUSED, blamed, cause, **fields))

    def queue(
        self,
        key: ServiceKey,
        change: uni.SetupRequest | uni.DeleteRequest,
        by_admin: bool,
        respond: Callable[[Reply], None],
        what: str,
        **more: Any,
    ) -> None:
        """Queues a set-up or a deletion at this platform, which is the service's head.

        `what` says it in the words of the history, and `more` are other fields of the Job.
        """
        node = self.node
        service = node.table.service(key, node.me)
        if self.redirect(service):
            return
        if len(service.at_head.jobs) >= MAX_QUEUED:
            raise Refusal(f"{MAX_QUEUED} requests for this service are waiting already")
        deadline = node.env.now() + self.wait
        job = Job(change, by_admin, deadline, respond, by=self.by, what=what, **more)
        node.jobs.queue(service, job)

    def redirect(self, service: Service) -> bool:
        """Refuses the call if another platform has been promoted, and returns whether it has."""
        if (term := service.term) and term.coordinator.name != self.node.me.name:
            self.refuse(terms.superseded(term), coordinator=term.coordinator)
            return True
        return False

    def running(self) -> list[Generation]:
        """Returns the generations in force that the request may mean, or raises Refusal."""
        request = self.request
        found = [
            current
            for each in self.visible(request.service)
            if (current := each.record.current)
            and request.tenant in ("", each.key.tenant)
            and request.flow in ("", each.key.flow)
        ]
        if not found:
            raise Refusal(f"there is no service {request.service}")
        return found

    def visible(self, name: str | None = None) -> list[Service]:
        """Returns the services that the caller may see, or only those with this service id."""
        return [
            service
            for key, service in self.node.services.items()
            if name in (None, key.service) and self.tenant in (None, key.tenant)
        ]
