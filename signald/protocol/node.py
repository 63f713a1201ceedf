"""One platform's signalling: holds its services and hands each event to the state machine."""

from __future__ import annotations

import ipaddress
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from flowsig.fpr.share import tunnel_count
from flowsig.fpr.validate import InvalidFpr, validate_at
from flowsig.middleboxes import catalogue
from flowsig.nslp import nni
from flowsig.nslp.model import Fpr, Generation, Owner, Platform, ServiceKey
from flowsig.nslp.uni import Reply, SetupRequest
from flowsig.nslp.wire import Object
from signald.protocol import commit, notify, participant
from signald.protocol.environment import World
from signald.protocol.peers import Peers
from signald.protocol.policy import Policy, misnamed, oversize
from signald.protocol.reconciler import Shares
from signald.protocol.recovery import Recovery
from signald.protocol.rpc import Calls
from signald.protocol.state import (
    NEVER,
    Asked,
    Event,
    Heard,
    Job,
    Phase,
    Progress,
    Refusal,
    Repair,
    Service,
    Tick,
)
from signald.protocol.status import Queries
from signald.protocol.tombstones import Memory
from signald.service import ServiceMachine

HIGHEST_STAMP = 1 << 62
OWN_TIMEOUT = 5.0
FIRST_RETRY = 0.5
FIRST_REPEAT = 2.0
"""GIST loses a message only with its connection, so repeating sooner would only add to a load."""
MAX_RETRY = 8.0

_AT_REST = (Phase.IDLE, Phase.FOLLOWING)
_PROGRESS = Progress()

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        world: World,
        me: Platform,
        epoch: int,
        *,
        other_address: str = "",
        machine: ServiceMachine | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.world, self.me, self.epoch = world, me, epoch
        self.addresses = (me.address, other_address or me.address)
        self.machine = machine or ServiceMachine()
        self.policy = policy or Policy()
        self.services: dict[ServiceKey, Service] = {}
        self.promising: dict[Service, None] = {}
        """Those that this platform heads, and that have expectations."""
        self.outcomes: Memory[tuple[str, str], Reply] = Memory()
        self.on_own_request: Callable[[str, SetupRequest, Reply], None] = lambda *_: None
        self.calls = Calls(world)
        self.peers = Peers(self)
        self.queries = Queries(self)
        self.recovery = Recovery(self)
        self.shares = Shares(self)
        self.disk_trouble = ""
        self._last_stamp = 0
        self._events: deque[tuple[Service, Event]] = deque()
        self._is_stepping = False
        # Dictionaries serve as sets here, for their order: a simulation must repeat exactly.
        self._busy: dict[Service, None] = {}
        self._unsettled: dict[Service, None] = {}
        self._gone: Memory[ServiceKey, Service] = Memory()
        self._saving = 0
        self._save_watchers: list[Callable[[str], None]] = []

    def start(self, records: Iterable[nni.Record], outcomes: Iterable[tuple[str, Reply]]) -> None:
        for record in records:
            service = self.service(record.key, record.head)
            service.record = service.saved = record
            service.floor = max([record.decided, *(each.stamp - 1 for each in record.generations)])
            if record.key.head == self.me.name:
                self.pass_stamp(record.decided)
            self._follow_up(service)
        for tenant, reply in outcomes:
            self.keep_outcome(tenant, reply)
        self.shares.watch()
        self.peers.beat()

    @property
    def trouble(self) -> str:
        return self.shares.trouble or self.disk_trouble

    def service(self, key: ServiceKey, head: Platform) -> Service:
        service = self.services.get(key)
        if service is None:
            phase = Phase.IDLE if key.head == self.me.name else Phase.FOLLOWING
            service = self.services[key] = Service(nni.Record(key, head), phase)
            service.saved = service.record
        return service

    def new_stamp(self) -> int:
        # Two apart, so that a floor can lie between any two.
        self._last_stamp = max(self._last_stamp + 2, self.world.microseconds())
        return self._last_stamp

    def pass_stamp(self, stamp: int) -> None:
        if stamp < HIGHEST_STAMP:
            self._last_stamp = max(self._last_stamp, stamp)

    def keep_outcome(self, tenant: str, reply: Reply) -> None:
        self.outcomes.put((tenant, reply.id), reply, is_trivial=not reply.ok)

    def is_own_address(self, address: str) -> bool:
        return address in self.addresses or ipaddress.ip_address(self.me.address).is_unspecified

    def not_here(self, platform: Platform) -> str:
        """Why the others would not find this platform where an FPR says that it is."""
        me = self.me
        if platform.port == me.port and (
            platform.address == me.address or ipaddress.ip_address(me.address).is_unspecified
        ):
            return ""
        return (
            f"the route has {me.name} at {platform.address} port {platform.port}, "
            f"but it listens at {me.address} port {me.port}"
        )

    def flaw(self, generation: Generation) -> str:
        """What is wrong with a generation that comes from outside."""
        fpr = generation.fpr
        position = fpr.position(self.me.name)
        if position is None:
            return f"the route has no FPRO for this platform, whose id is {self.me.name}"
        if fpr.fpros[0].platform.name != generation.key.head:
            return "the route does not start at the service's head"
        if not 0 < generation.stamp < HIGHEST_STAMP:
            return "the generation's stamp is out of range"
        if cause := oversize(fpr):
            return cause
        ids = generation.tunnel_ids
        if len(ids) != tunnel_count(fpr) or not all(0 < each < 1 << 24 for each in ids):
            return "the tunnel ids do not fit the route"
        try:
            validate_at(fpr, position, catalogue.is_plain)
        except InvalidFpr as error:
            return str(error)
        return ""

    def receive(self, sender: Platform, message: Object) -> None:
        """`sender.name` has been authenticated."""
        self.peers.heard(sender)
        key = getattr(message, "key", None)
        if key is not None and (cause := misnamed(key)):
            log.debug("a message from %s is dropped: %s", sender.name, cause)
            return
        match message:
            case nni.Prepare() | nni.Offer():
                self._receive_generation(sender, message)
            case nni.Vote():
                if service := self.services.get(message.key):
                    self.post(service, Heard(sender, message))
            case nni.Report() if message.key.head == self.me.name:
                self.post(self.service(message.key, self.me), Heard(sender, message))
                self.recovery.fetch(message.key, sender)
            case nni.Decision() | nni.Abort() if message.key.head == sender.name != self.me.name:
                if self._is_sound(message):
                    self.post(self.service(message.key, sender), Heard(sender, message))
            case nni.Digest():
                self.peers.take_digest(sender, message)
            case nni.Notify():
                notify.receive(self, sender, message)
            case nni.Inspect() if message.key.head == sender.name:
                self.queries.answer(message, lambda found: self.world.send(sender, found))
            case nni.Recall():
                self.recovery.answer(sender, message)
            case nni.Notified() | nni.Inspection() | nni.Recollection():
                self.calls.take(sender, message)
            case _:
                log.debug("%s may not send this %s", sender.name, type(message).__name__)

    def _receive_generation(self, sender: Platform, message: nni.Prepare | nni.Offer) -> None:
        generation = message.generation
        fpr, is_prepare = generation.fpr, isinstance(message, nni.Prepare)
        cause = self.flaw(generation)
        if not cause:
            mine, theirs = fpr.position(self.me.name), fpr.position(sender.name)
            if not mine or theirs not in (mine - 1, mine - 1 if is_prepare else mine + 1):
                cause = f"{sender.name} is not the platform before this one on the route"
        if not cause:
            service = self.service(generation.key, fpr.fpros[0].platform)
            self.post(service, Heard(sender, message))
        elif is_prepare:
            participant.refuse(self, Heard(sender, message), cause)

    def _is_sound(self, message: nni.Decision | nni.Abort) -> bool:
        if isinstance(message, nni.Abort):
            return message.stamp < HIGHEST_STAMP
        if not max(message.live, message.keep_from) <= message.decided < HIGHEST_STAMP:
            return False
        body = message.generation
        return body is None or (
            (body.key, body.stamp) == (message.key, message.live) and not self.flaw(body)
        )

    def lose(self, platform: Platform, cause: str) -> None:
        self.calls.lost(platform, cause)
        self.peers.lost(platform, cause)

    def queue(self, service: Service, job: Job) -> None:
        service.jobs.append(job)
        self.post(service, _PROGRESS)

    def set_up(
        self,
        service: Service,
        fpr: Fpr,
        by_admin: bool,
        why: str,
        done: Callable[[Reply], None],
        owner: Owner | None = None,
    ) -> None:
        """A set-up of the head's own accord. It yields to any request that comes first."""
        key, record = service.key, service.record
        request = SetupRequest(
            id=f"own-{self.new_stamp()}",
            service=key.service,
            tenant=key.tenant,
            flow=key.flow,
            head=self.me.address,
            fpr=fpr,
            expected=record.number if record.live else 0,
            drops_expectations=True,
            owner=owner,
        )

        def ended(reply: Reply) -> None:
            self.on_own_request(why, request, reply)
            done(reply)

        deadline = self.world.now() + OWN_TIMEOUT
        self.queue(service, Job(request, by_admin, deadline, ended, is_own=True))

    def post_to_busy(self, event: Event) -> None:
        for service in list(self._busy):
            self.post(service, event)

    def post_to_unsettled(self, event: Event) -> None:
        for service in list(self._unsettled):
            self.post(service, event)

    def post(self, service: Service, event: Event) -> None:
        """Events are handled one at a time, each to its end."""
        self._events.append((service, event))
        if self._is_stepping:
            return
        self._is_stepping = True
        try:
            while self._events:
                self._step(*self._events.popleft())
        finally:
            self._is_stepping = False

    def _step(self, service: Service, event: Event) -> None:
        if self.services.get(service.key) is not service:
            return
        while True:
            before = service.phase
            self.machine.step(self, service, event)
            if service.drains and service.phase is not Phase.WRITING:
                commit.retire_drained(self, service)
            self.shares.converge(service)
            if service.phase is Phase.IDLE and service.jobs:
                event = Asked(service.jobs[0])
            elif service.phase not in _AT_REST and (
                service.phase is not before or event is not _PROGRESS
            ):
                event = _PROGRESS
            else:
                break
        self._follow_up(service)

    def run_hook(self, hook: Callable[..., None], *arguments: Any) -> str:
        """A user's hook can refuse a request, but it cannot stop the protocol."""
        try:
            hook(*arguments)
        except Refusal as refusal:
            return str(refusal) or "refused by a hook"
        except Exception as error:
            log.exception("the hook %s failed", hook.__qualname__)
            return f"the hook {hook.__qualname__} failed: {error!r}"
        return ""

    def _follow_up(self, service: Service) -> None:
        is_head = service.key.head == self.me.name
        fault, current = self.shares.fault(service), service.record.current
        if fault != service.fault:
            service.fault, service.owes_report = fault, not is_head
            if current is not None:
                log.warning("%s: %s", service.key, fault or "works again")
                notify.alarm(self, current, fault)
        _mark(self.promising, service, is_head and any(e.expectations for e in service.routes))
        self._save(service)
        if service.owes_report and not service.asking:
            participant.send_report(self, service)
        self.peers.count(service)
        self._count_usage(service)
        self._schedule(service)

    def _count_usage(self, service: Service) -> None:
        held = service.record.generations
        newest = service.attempt.generation if service.attempt else held[-1] if held else None
        if newest is None:
            self.policy.count(service.key, None)
        else:
            fpro = newest.fpr.fpros[newest.fpr.position(self.me.name) or 0]
            self.policy.count(service.key, len(fpro.pms))

    def _save(self, service: Service) -> None:
        record = service.record
        if record is service.saved or record is service.saving or service.phase is Phase.WRITING:
            return
        if self.disk_trouble and service.retry_at < NEVER and not service.urgent:
            return

        def written(cause: str) -> None:
            self._saving -= 1
            self.disk_trouble = cause
            if service.saving is record:
                service.saving = None
                if not cause and service.saved is not service.record:
                    service.saved = record
                self.post(service, _PROGRESS)
            if not self._saving:
                watchers, self._save_watchers = self._save_watchers, []
                for watcher in watchers:
                    watcher(cause)

        self._saving += 1
        service.saving = record
        self.world.write(record, written, urgent=service.urgent)
        service.urgent = False

    def when_saved(self, done: Callable[[str], None]) -> None:
        """Calls back once the writes under way have ended, with the cause if they failed."""
        if self._saving:
            self._save_watchers.append(done)
        else:
            done(self.disk_trouble)

    def _schedule(self, service: Service) -> None:
        record, now = service.record, self.world.now()
        is_busy = service.phase not in _AT_REST
        has_loose_ends = bool(
            record.pending
            or service.refusals
            or service.saved is not record
            or len(record.generations) > (record.current is not None)
            or (record.keep_from < record.decided and record.generations)
        )
        _mark(self._busy, service, is_busy)
        _mark(self._unsettled, service, has_loose_ends)
        if not has_loose_ends:
            service.retry_afresh()
        elif service.retry_at == NEVER:
            first = FIRST_RETRY if service.refusals else FIRST_REPEAT
            service.retry_delay = min(2 * service.retry_delay or first, MAX_RETRY)
            service.retry_at = now + service.retry_delay

        due = service.retry_at
        if service.phase is not Phase.WRITING:
            due = min(due, service.job_deadline, *(when for when, _ in service.drains))
            if service.attempt is not None:
                due = min(due, service.attempt.deadline, service.attempt.resend_at)
        if due < service.timer_at or (due == NEVER and service.timer is not None):
            if service.timer is not None:
                service.timer.cancel()
            service.timer, service.timer_at = None, due
            if due < NEVER:
                delay = max(due - now, 0) + 0.001
                service.timer = self.world.call_later(delay, lambda: self._wake(service))

        if is_busy or has_loose_ends or record.generations or service.loaded or service.asking:
            self._gone.discard(record.key)
        elif record.decided or service.floor:
            self._remember(service)
        else:
            # Nothing ever came of it, so it must not push the memory of a deletion out.
            del self.services[record.key]

    def _wake(self, service: Service) -> None:
        service.timer, service.timer_at = None, NEVER
        if self.world.now() >= service.retry_at:
            service.retry_at = NEVER
            service.refusals.clear()
            service.urgent = service.saved is not service.record and service.saving is None
            self.post(service, Repair())
        self.post(service, Tick())

    def _remember(self, service: Service) -> None:
        oldest = self._gone.put(service.key, service, is_trivial=not service.record.number)
        if oldest is not None:
            del self.services[oldest.key]
            self.world.erase(oldest.key)


def _mark(group: dict[Service, None], service: Service, belongs: bool) -> None:
    if belongs:
        group[service] = None
    else:
        group.pop(service, None)
