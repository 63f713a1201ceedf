"""Runs the replication in a thread of its own, and says how far it has come."""

import asyncio
import contextlib
import logging
import resource
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import uvloop

from flowsig.bpf.maps import Map
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Replica
from flowsig.pm.conntrack import tables as t
from flowsig.runtime import server
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import tls
from flowsig.runtime.settings import NslpSection, Settings, SignaldSection
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.replicas.links import ALONE_AFTER, Group, favour_thread
from flowstream.replicas.paths import Flag, Topology
from flowstream.replication.holdings import Holding, Holdings, Service, carriers
from flowstream.replication.leases import Leases
from flowstream.replication.receiver import Receiver
from flowstream.replication.sender import Sender
from flowstream.replication.stores import Stores

_NEWS_SECONDS = 0.01
_IDLE_SECONDS = 0.05
_MAX_LAG = 0.3
"""A replica whose news is older than this is not in step."""
_STALE_AFTER = 5
"""More seconds than the slowest heartbeat needs to find a death, which leaves all others behind."""
_NICENESS = -5
"""On a busy host a new flow must still reach the siblings at once. The probes come first."""
_MAX_CALLERS = 256

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """How a service's flow state stands at this replica."""

    lag_ms: int | None = None
    """How far it is behind the siblings that carry traffic, if any do."""
    fault: str = ""
    in_step_for: int = 0
    """The stamp of its newest share, if it has all flows of those siblings."""


class Replicator:
    """Its methods are for the daemon's main thread, but for `doubt`."""

    def __init__(self, pins: Pins, signald: SignaldSection, port: int, is_on: bool) -> None:
        self._pins, self._signald, self._port, self.is_on = pins, signald, port, is_on
        self._held: dict[ServiceKey, dict[int, Holding]] = {}
        self._holdings = Holdings()
        self._engine: _Engine | None = None
        self._groups: dict[int, set[int]] = {}
        """For each topology, the shares that have flow state."""

    def take(self, number: int, holding: Holding, fixed: Topology | None = None) -> None:
        """Takes a share's flow state. Its path is that of the probes, unless one is `fixed`."""
        if fixed:
            self._holdings.topologies[holding.topology] = fixed
        if self._engine is None:
            self._engine = _Engine(self._pins, self._holdings, self._signald, self._port)
        if any(store.pin is None for _, store in holding.stores.values()):
            conntrack = {each.name: self._pins.conntrack[each].descriptor for each in t.ALL}
            self._engine.stores.conntrack = conntrack
        self._engine.leases.take(holding)
        self._held.setdefault(holding.key, {})[number] = holding
        self._groups.setdefault(holding.topology, set()).add(number)
        self._engine.call(self._engine.put, holding.key, tuple(self._held[holding.key].values()))

    def take_silent(self, key: ServiceKey, number: int) -> None:
        """Notes a share that leaves no notices. While it stands, no copy is whole."""
        self._holdings.silent.setdefault(key, set()).add(number)

    def release(self, key: ServiceKey, number: int) -> None:
        if silent := self._holdings.silent.get(key):
            silent.discard(number)
            if not silent:
                del self._holdings.silent[key]
        held = self._held.get(key, {})
        if self._engine is None or not held:
            return
        if (holding := held.pop(number, None)) is None:
            # Its packets left no notices.
            self.start_over(key)
            return
        self._engine.leases.release(holding)
        self._groups[holding.topology].discard(number)
        if not self._groups[holding.topology]:
            del self._groups[holding.topology]
            self._holdings.topologies.pop(holding.topology, None)
        self._engine.call(self._engine.put, key, tuple(held.values()))
        if not held:
            del self._held[key]

    def start_over(self, key: ServiceKey) -> None:
        """Has the service's state copied again, after a change that left no notice."""
        if self._engine and key in self._held:
            self._engine.call(self._engine.start_over, key)

    def standing(self, key: ServiceKey) -> Standing:
        return self._engine.standings.get(key, Standing()) if self._engine else Standing()

    def faults(self) -> Iterable[tuple[ServiceKey, str]]:
        standings = self._engine.standings if self._engine else {}
        return ((key, each.fault) for key, each in standings.items() if each.fault)

    def doubt(self, group: Group) -> Flag:
        """For the probes' thread: whether this replica lacks flows of those that carry traffic."""
        engine, topology = self._engine, group.topology
        if engine is None or topology is None or group.number not in self._groups:
            return Flag(0)
        self._holdings.topologies[group.number] = topology
        now = time.monotonic()
        if engine.in_step.get(group.number) == carriers(topology):
            group.in_step_at = now
            return Flag(0)
        is_recent = group.in_step_at is not None and now < group.in_step_at + _STALE_AFTER
        return Flag.BEHIND if is_recent else Flag.LACKING

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None


class _Engine:
    """The thread. The others read `in_step` and `standings`, and reach the rest by `call`."""

    def __init__(self, pins: Pins, holdings: Holdings, signald: SignaldSection, port: int) -> None:
        # Each PM with tables of its own needs two programs for each.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._holdings, self._signald, self._port = holdings, signald, port
        self.stores, self.leases = Stores(), Leases()
        own = (Map(pins[e].spec, pins[e].descriptor) for e in (layout.NOTICES, layout.LOST_NOTICES))
        self._sender = Sender(holdings, self.stores, *own)
        self._receivers: dict[tuple[str, str], tuple[Receiver, asyncio.Task[None]]] = {}
        self._acceptor: server.Acceptor | None = None
        self._credentials: tls.Credentials | None = None
        self._failure = ""
        self._has_changed = False
        self._cold: set[ServiceKey] = set()
        self.in_step: dict[int, tuple[str, ...]] = {}
        """For each topology in which this replica is in step, the siblings that it follows."""
        self.standings: dict[ServiceKey, Standing] = {}
        self._loop = uvloop.new_event_loop()
        self._main = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._serve, name="replication", daemon=True)
        self._thread.start()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        self.call(self._main.cancel)
        self._thread.join()

    def put(self, key: ServiceKey, holdings: tuple[Holding, ...]) -> None:
        self._holdings.put(key, holdings)
        self._has_changed = True
        self._cold.add(key)
        if not holdings:
            self.start_over(key)

    def start_over(self, key: ServiceKey) -> None:
        self._sender.tell_loss(key)
        for receiver, _ in self._receivers.values():
            receiver.forget(key)

    def _serve(self) -> None:
        favour_thread(_NICENESS)
        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        with runner, contextlib.suppress(asyncio.CancelledError):
            runner.get_loop().run_until_complete(self._main)
        self.stores.close()

    async def _run(self) -> None:
        reported = 0.0
        try:
            while True:
                try:
                    self._sender.send_news()
                    if time.monotonic() > reported + self._holdings.pause:
                        reported = time.monotonic()
                        self._follow_shares()
                        self._report()
                except FileNotFoundError:
                    # A share has gone just now. The news of others may have gone with it.
                    self._sender.tell_loss(None)
                except Exception:
                    log.exception("flow state could not be replicated")
                    self.in_step = {}
                    self._sender.tell_loss(None)
                    await asyncio.sleep(1)
                await asyncio.sleep(_NEWS_SECONDS if self._holdings.services else _IDLE_SECONDS)
        finally:
            self._stop_listening()

    def _follow_shares(self) -> None:
        services = self._holdings.services
        if not services:
            self._stop_listening()
        elif self._acceptor is None:
            self._listen(next(iter(services.values())).holdings[0].me)
        tls.follow_files(self._credentials)
        if self._has_changed and (self._acceptor or not services):
            self._has_changed = False
            self.stores.keep_only(
                {store for each in services.values() for store in each.all_stores}
            )
            self._call_siblings()
        for key in [self._cold.pop() for _ in range(min(len(self._cold), 4))]:
            for _, store in services[key].stores if key in services else ():
                with contextlib.suppress(FileNotFoundError):
                    self.stores.warm(store)

    def _listen(self, me: Replica) -> None:
        try:
            if self._credentials is None:
                own = Settings(
                    signald=self._signald, change_nslp=NslpSection(platform_id=me.platform)
                )
                self._credentials = tls.Credentials.of(own, platform=True)
            listener = server.on_port(self._signald.sigmgr_api_addr, self._port, _MAX_CALLERS)
        except StartError as error:
            self._failure = str(error).splitlines()[0]
            return
        serve = partial(self._sender.serve, self._credentials)
        self._acceptor = server.Acceptor(serve, _report, limit=_MAX_CALLERS, per_address=8)
        self._acceptor.listen(listener)
        self._failure = ""

    def _stop_listening(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        self._acceptor = None

    def _call_siblings(self) -> None:
        wanted = {
            (each.platform, each.address): (service.holdings[0].me, each)
            for service in self._holdings.services.values()
            for each in service.siblings.values()
        }
        for key in self._receivers.keys() - wanted.keys():
            self._receivers.pop(key)[1].cancel()
        for key in wanted.keys() - self._receivers.keys():
            receiver = Receiver(*wanted[key], self._holdings, self.stores, self.leases)
            task = self._loop.create_task(receiver.run(self._credentials, self._port))
            self._receivers[key] = receiver, task

    def _report(self) -> None:
        topologies = dict(self._holdings.topologies)
        in_step = {number: carriers(each) for number, each in topologies.items()}
        standings, following = {}, set()
        for key, service in self._holdings.services.items():
            standings[key], is_in_step = self._judge(service)
            if is_in_step and not self._holdings.carries(service):
                following.add(key)
            if not is_in_step:
                for each in service.holdings:
                    in_step.pop(each.topology, None)
        self.in_step, self.standings, self._holdings.following = in_step, standings, following
        self._miss_siblings()

    def _miss_siblings(self) -> None:
        now, callers = time.monotonic(), self._sender.callers
        silent = {
            name
            for (name, _), (receiver, _) in self._receivers.items()
            if now > receiver.heard_at + ALONE_AFTER and name not in callers
        }

        def is_away(holding: Holding, name: str) -> bool:
            topology = self._holdings.topologies.get(holding.topology)
            return name in silent and topology is not None and name not in carriers(topology)

        self.leases.miss(is_away)

    def _judge(self, service: Service) -> tuple[Standing, bool]:
        now, lags, faults, is_in_step = time.monotonic(), [], [], True
        for peer in service.holdings[0].siblings:
            if (peer.platform, peer.address) not in self._receivers:
                cause = self._failure and f"flows are not replicated: {self._failure}"
                return Standing(None, cause), False
            receiver, task = self._receivers[peer.platform, peer.address]
            if task.done():
                self._receivers.pop((peer.platform, peer.address))
                self._has_changed = True
                task.result()
            found = receiver.progress(service)
            if receiver.failure and now > receiver.heard_at + ALONE_AFTER:
                faults.append(f"flows are not replicated from {peer.platform}: {receiver.failure}")
            if receiver.is_source(service):
                is_whole = found.copied_at is not None
                lags.append(max(receiver.lag, 0 if is_whole else now - found.since))
                is_in_step &= is_whole and receiver.lag < _MAX_LAG
                faults.append(receiver.fault(service))
                if lags[-1] > ALONE_AFTER:
                    faults.append(f"it lags behind the flows of {peer.platform}")
        lag_ms = round(1000 * max(lags)) if lags else None
        stamp = service.holdings[0].stamp * bool(is_in_step and lags)
        return Standing(lag_ms, next(filter(None, faults), ""), stamp), is_in_step


def _report(address: str, cause: str) -> None:
    log.info("replication to %s ended: %s", address, cause)
