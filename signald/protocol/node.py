"""Builds one platform's signalling from its parts, and runs them after each event."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from flowsig.fpr.standby import fpro_of
from flowsig.nslp.model import Platform
from flowsig.nslp.nni import Record
from flowsig.nslp.uni import Reply
from signald.protocol import participant
from signald.protocol.context import Context
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Event
from signald.protocol.core.local import LocalPlatform
from signald.protocol.core.persistence import Persistence
from signald.protocol.core.state import Phase, Service
from signald.protocol.core.table import ServiceTable
from signald.protocol.core.timers import Timers
from signald.protocol.digests import Digests
from signald.protocol.dispatch import Dispatcher
from signald.protocol.dry_run import DryRuns
from signald.protocol.head import failover
from signald.protocol.head.context import HeadContext
from signald.protocol.head.jobs import Jobs
from signald.protocol.head.recovery import Recovery
from signald.protocol.head.refresh import Refresher
from signald.protocol.history import History
from signald.protocol.notify import Notifier
from signald.protocol.peers import Peers
from signald.protocol.policy import Policy
from signald.protocol.rollback import Deadlines
from signald.protocol.rpc import RpcClient
from signald.protocol.shares.reconciler import Reconciler
from signald.protocol.shares.sets import SetContents
from signald.protocol.status import Status

log = logging.getLogger(__name__)


class StateMachine(Protocol):
    """What the node needs of `signald.service.ServiceMachine`."""

    def step(self, context: HeadContext, service: Service, event: Event) -> None: ...


class SignallingNode:
    """One platform's signalling. Each part gets the others that it uses, never the node."""

    def __init__(
        self,
        env: Environment,
        me: Platform,
        epoch: int,
        machine: StateMachine,
        policy: Policy,
        service_address: str = "",
    ) -> None:
        self.env, self.me, self.machine, self.policy = env, me, machine, policy
        self.local = local = LocalPlatform(
            me, service_address or me.address, epoch, env.microseconds
        )
        self.table = table = ServiceTable(me.name, self._handle, env.erase)
        self.services, rpc = table.services, RpcClient(env)
        self.persistence = Persistence(env, table)
        self.peers = peers = Peers(env, me.name, table)
        sets = SetContents(env, me.name, table, rpc)
        self.reconciler = Reconciler(env, local, table, policy, sets)
        self.status = status = Status(env, me, peers, rpc, self.reconciler, self.persistence)
        self.notifier = Notifier(env, me.name, table, rpc, peers)
        self.jobs = jobs = Jobs(env, local, table)
        self._timers = Timers(env, table)
        self._digests = Digests(env, me.name, table, peers, status)
        self.on_event: Callable[..., None] = lambda *_: None
        """Is told of promotions and of what they discard."""
        common = env, me, policy, peers, self.reconciler, local, lambda *e: self.on_event(*e)
        dry_runs = DryRuns(Context(*common), rpc)
        self._context = HeadContext(*common, table, self.persistence, jobs, status, dry_runs)
        self.history = History(env, me.name, table, rpc)
        self._deadlines = Deadlines(self._context, self.history)
        self.recovery = Recovery(self._context, rpc)
        self.dispatcher = Dispatcher(
            env,
            me,
            table,
            peers,
            rpc,
            self._digests,
            self.notifier,
            status,
            self.recovery,
            sets,
            dry_runs,
            self.history,
        )
        peers.on_down = partial(failover.watch, self._context)

    def start(self, records: Iterable[Record], outcomes: Iterable[tuple[str, Reply]]) -> None:
        """Takes over what the store holds, and starts the health checks and the digests."""
        for record in records:
            service = self.table.service(record.key, record.head)
            service.record = service.disk.saved = record
            service.floor = max([record.decided, *(each.stamp - 1 for each in record.generations)])
            service.phase = Phase.FOLLOWING
            if record.coordinator == self.me.name:
                service.phase = Phase.IDLE
                self.local.pass_stamp(record.decided)
            self._publish(service)
        for tenant, reply in outcomes:
            self.jobs.keep_outcome(tenant, reply)
        self.reconciler.watch()
        self._digests.send_periodically()
        Refresher(self._context).run_periodically()

    def _handle(self, service: Service, event: Event) -> None:
        self.machine.step(self._context, service, event)
        self._publish(service)

    def _publish(self, service: Service) -> None:
        """Passes a service's new state on to all who follow it. This never changes the phase."""
        fault, current = self.reconciler.fault(service), service.record.current
        if fault != service.share.fault:
            service.share.fault = fault
            service.participant.owes_report = service.record.coordinator != self.me.name
            if current is not None:
                log.warning("%s: %s", service.key, fault or "works again")
                self.notifier.alarm(current, fault)
        self.persistence.save(service)
        if service.participant.owes_report and not service.share.asking:
            participant.send_report(self._context, service)
        self._digests.update(service)
        self.history.follow(service)
        self._deadlines.follow(service)
        self._count(service)
        is_unsettled = service.is_unsettled
        self._timers.schedule(service, is_unsettled)
        self.table.index(service, is_unsettled)

    def _count(self, service: Service) -> None:
        """Tells the policy how much the newest generation has here."""
        held = service.record.generations
        newest = service.attempt.generation if service.attempt else held[-1] if held else None
        pms = len(fpro_of(newest.fpr, self.me.name).pms) if newest else None
        self.policy.count(service.key, pms, newest.fpr.sets if newest else ())
