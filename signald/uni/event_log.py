"""What has happened lately, for `svcmgrd events`. It is bounded, and outlasts a restart."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from flowsig.fpr import health
from flowsig.fpr.share import topology_of
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import Event, EventKind, Outcome, Reply
from signald.protocol.head.jobs import REFRESH, UNCONFIRMED
from signald.protocol.node import SignallingNode

MAX_KEPT = 1000
"""Changes, refusals and failures each have a ring of this size, so none pushes another out."""
MAX_TEXT_LENGTH = 512

_FAILURES = (EventKind.DEGRADED, EventKind.RECOVERED, EventKind.DOWN, EventKind.UP)
_RINGS = {EventKind.REFUSED: 1} | dict.fromkeys(_FAILURES, 2)
_REVIEWS_TO_REPORT = 4


@dataclass(slots=True)
class _Down:
    """What fails its health check in one generation of a service, each with its platform."""

    named: set[tuple[str, str]] = field(default_factory=set)
    stamp: int = 0
    doubted_for: int = 0


_Write = uni.WriteRequest | uni.SetChangeRequest | uni.RollbackRequest | uni.ConfirmRequest


class Kept(NamedTuple):
    """An event as it is kept."""

    time: int
    tenant: str | None
    """Who may see it, beside administrators."""
    event: Event


class EventLog:
    """Records changes, refusals and failures, and shows each tenant only its own."""

    def __init__(self, node: SignallingNode) -> None:
        self._node = node
        self._rings = [deque[Kept]() for _ in range(3)]
        self._last = 0
        self._forgotten: dict[str | None, int] = {}
        """The time of each tenant's last dropped event. Under None is that of anybody's."""
        self._forgotten_before = 0
        self._lost: set[str] = set()
        self._conditions: object = None
        self._paths: dict[int, tuple[str, ...]] = {}
        self._unhealthy: dict[ServiceKey, object] = {}
        self.degraded: dict[ServiceKey, str] = {}
        self._down: dict[ServiceKey, _Down] = {}
        self.counts = Counter[EventKind]()
        node.on_event = lambda kind, key, *rest: self._add(kind, key.tenant, key, *rest)
        self._store: Callable[[int, Kept | None], None] = lambda *_: None

    def resume(self, stored: Iterable[Kept], store: Callable[[int, Kept | None], None]) -> None:
        """Takes over the stored events. `store` adds one by its time, or with None removes it."""
        self._store = store
        for each in stored:
            self._keep(each)
        for ring in self._rings:
            if len(ring) == MAX_KEPT:
                # Whose events were dropped before the restart is not known.
                self._forgotten_before = max(self._forgotten_before, ring[0].time - 1)

    def note_request(self, request: uni.Request, reply: Reply, by: str, tenant: str | None) -> None:
        """Records how a request ended.

        Only the calling `tenant` sees a refusal, whichever tenant the request names.
        """
        if not isinstance(request, uni.SetupRequest | uni.DeleteRequest | _Write):
            return
        key = ServiceKey(self._node.me.name, request.tenant, request.service, request.flow)
        if reply.outcome is Outcome.REFUSED:
            key = (isinstance(request, _Write) and self._written(request, tenant)) or key
            self._add(EventKind.REFUSED, tenant, key, reply.cause, reply.platform, by=by)
        elif reply.outcome is not Outcome.DONE:
            return
        elif isinstance(request, uni.DeleteRequest):
            self._add(EventKind.DELETED, key.tenant, key, by=by)
        elif isinstance(request, uni.SetupRequest):
            kind = EventKind.UPDATED if reply.replaced else EventKind.SET_UP
            self._add(kind, key.tenant, key, generation=reply.generation, by=by)
        elif isinstance(request, uni.WriteRequest) and not reply.replaced:
            return
        elif written := self._written(request, tenant):
            kind, text = EventKind.UPDATED, reply.text
            if isinstance(request, uni.RollbackRequest):
                kind = EventKind.ROLLED_BACK
            elif isinstance(request, uni.ConfirmRequest):
                kind = EventKind.CONFIRMED
            elif isinstance(request, uni.SetChangeRequest):
                text = f"the set {request.entries.name} was changed"
            else:
                text = f"{request.handler} of {request.pm} was written"
            self._add(kind, written.tenant, written, text, "", reply.generation, by)

    def _written(self, request: _Write, tenant: str | None) -> ServiceKey | None:
        """Finds the service that was written to, since a write may leave tenant and flow out."""
        fitting = (
            key
            for key, service in self._node.services.items()
            if key.service == request.service
            and (current := service.record.current)
            and tenant in (None, key.tenant)
            and request.tenant in ("", key.tenant)
            and request.flow in ("", key.flow)
            and (
                not isinstance(request, uni.WriteRequest)
                or any(pm.name == request.pm for fpro in current.fpr.fpros for pm in fpro.pms)
            )
        )
        return next(fitting, None)

    def note_own(
        self, what: str, request: uni.SetupRequest | uni.DeleteRequest, reply: Reply
    ) -> None:
        """Records how a set-up of the head's own, such as a failover, ended."""
        key = ServiceKey(self._node.me.name, request.tenant, request.service, request.flow)
        if not reply.ok:
            self._add(EventKind.REFUSED, None, key, reply.cause, reply.platform, by=what)
            return
        if isinstance(request, uni.DeleteRequest) or what.startswith(UNCONFIRMED):
            self._add(EventKind.ROLLED_BACK, key.tenant, key, what, generation=reply.generation)
            return
        kind = EventKind.FAILOVER if what == "failover" else EventKind.UPDATED
        if what == REFRESH:
            replicas = "replicas, and its " * bool(request.fpr.standbys)
            text = f"its {replicas}tunnels' secrets and keys were brought up to date"
            self._add(kind, key.tenant, key, text, generation=reply.generation)
            return
        route = " > ".join(each.name for each in request.fpr.platforms)
        self._add(kind, key.tenant, key, f"it runs on {route}", generation=reply.generation)

    def review(self) -> None:
        """Records what has failed or recovered. It polls, so that set-ups pay nothing for it."""
        node = self._node
        lost = {name: peer.down for name, peer in node.peers.known.items() if peer.down}
        for name in sorted(lost.keys() - self._lost):
            self._add(EventKind.PLATFORM_LOST, None, text=lost[name], platform=name)
        for name in sorted((self._lost - lost.keys()) & node.peers.known.keys()):
            self._add(EventKind.PLATFORM_BACK, None, platform=name)
        self._lost = set(lost)
        self._note_failovers()
        for key in list(self._down):
            self._note_checks(key)
        failing = {name for name, peer in node.peers.known.items() if peer.platform_error}
        conditions = bool(node.status.platform_error), self._lost, failing
        has_changed, self._conditions = conditions != self._conditions, conditions
        is_calm, unhealthy = not any(conditions), self._unhealthy
        self._unhealthy = {}
        for key, service in node.services.items():
            record = service.record
            if service.at_head.jobs and service.job.is_own and key in self.degraded:
                # A failover is in force before it is noted, and the recovery must not come first.
                self._unhealthy[key] = None
                continue
            fault = service.share.fault or service.at_head.rollback_error
            if is_calm and not (fault or service.at_head.faults or record.unverified):
                continue
            state = (
                record.live,
                record.unverified,
                fault,
                tuple(service.at_head.faults.items()),
            )
            self._unhealthy[key] = state
            if has_changed or unhealthy.get(key) != state:
                self._judge(key)
        for key in [each for each in self.degraded if each not in self._unhealthy]:
            self._judge(key)

    def _note_failovers(self) -> None:
        """Records at each replica of the head that traffic has left a platform for another."""
        node, before, paths = self._node, self._paths, self._node.reconciler.paths
        self._paths = paths
        left = {at: [e for e in before.get(at, ()) if e not in now] for at, now in paths.items()}
        for key, service in node.services.items() if any(left.values()) else ():
            current = service.record.current
            if not (current and current.stages and current.position(node.me.name) == 0):
                continue
            if gone := left.get(topology := topology_of(current)):
                stages = ([e for e in s.platforms if e in paths[topology]] for s in current.stages)
                text = f"it runs on {' > '.join(map('+'.join, stages))}"
                self._add(EventKind.FAILOVER, key.tenant, key, text, gone[0], current.number)

    def _note_checks(self, key: ServiceKey) -> None:
        """Records each back end and uplink that has failed its health check, or no longer does."""
        node, known = self._node, self._down.pop(key, None) or _Down()
        service = node.services.get(key)
        if not (service and service.record.current):
            return
        faults = {**service.at_head.faults, node.me.name: service.share.fault}
        down = {(name, each) for name, fault in faults.items() for each in health.failing(fault)}
        unheard = {name for name, _ in known.named if node.peers.error(name)}
        unheard |= {node.me.name} if node.status.platform_error else set()
        # A platform's fault is forgotten with an update or a restart, until it reports it again.
        if unheard or known.stamp not in (0, service.record.live):
            known.doubted_for = _REVIEWS_TO_REPORT
        elif known.doubted_for:
            known.doubted_for -= 1
        down |= known.named if known.doubted_for else set()
        for name, what in sorted(down - known.named):
            self._add(EventKind.DOWN, key.tenant, key, f"{what} fails its health check", name)
        for name, what in sorted(known.named - down):
            self._add(EventKind.UP, key.tenant, key, f"{what} no longer counts as down", name)
        if down:
            self._down[key] = _Down(down, service.record.live, known.doubted_for)

    def _judge(self, key: ServiceKey) -> None:
        service = self._node.services.get(key)
        cause = self._node.status.degraded_cause(service) if service else ""
        if cause and key not in self._down:
            self._note_checks(key)
        if cause and key not in self.degraded:
            self.degraded[key] = cause
            self._add(EventKind.DEGRADED, key.tenant, key, cause)
        elif cause or key in self._down:
            return
        elif self.degraded.pop(key, "") and service and service.record.current:
            self._add(EventKind.RECOVERED, key.tenant, key)

    def _add(
        self,
        kind: EventKind,
        tenant: str | None,
        key: ServiceKey | None = None,
        text: str = "",
        platform: str = "",
        generation: int = 0,
        by: str = "",
    ) -> None:
        # Times serve as positions. Unlike a count, they outlast restarts and betray no other event.
        self._last = max(self._last + 1, self._node.env.microseconds())
        names = (key.service, key.tenant, key.flow) if key else ("", "", "")
        service, whose, flow, platform, text = (
            e[:MAX_TEXT_LENGTH] for e in (*names, platform, text)
        )
        event = Event(self._last, kind, service, whose, flow, generation, platform, text, by)
        self.counts[kind] += 1
        self._store(self._last, kept := Kept(self._last, tenant, event))
        self._keep(kept)

    def _keep(self, kept: Kept) -> None:
        self._last = max(self._last, kept.time)
        ring = self._rings[_RINGS.get(kept.event.kind, 0)]
        ring.append(kept)
        if len(ring) > MAX_KEPT:
            gone = ring.popleft()
            self._store(gone.time, None)
            if len(self._forgotten) > MAX_KEPT:
                self._forgotten.clear()
            for reader in (None, gone.tenant):
                self._forgotten[reader] = max(self._forgotten.get(reader, 0), gone.time)

    def answer(self, request: uni.EventsRequest, tenant: str | None) -> Reply:
        """Returns the events after `request.since` that the caller may see, oldest first."""
        since = request.since
        new = (takewhile(lambda each: each.time > since, reversed(ring)) for ring in self._rings)
        events = [
            each.event
            for each in heapq.merge(*new, reverse=True)
            if tenant is None or tenant == each.tenant
            if each.event.service in (request.service or each.event.service, "")
        ]
        if 0 < since < max(self._forgotten.get(tenant, 0), self._forgotten_before):
            events.append(Event(since, EventKind.MISSED, text="more came than the platform keeps"))
        self._last = max(self._last, self._node.env.microseconds())
        return Reply(request.id, Outcome.DONE, events=tuple(events[::-1]), position=self._last)
