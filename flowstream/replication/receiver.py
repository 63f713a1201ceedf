"""Calls one sibling, takes its news, and asks for whole copies until this replica is in step."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Replica
from flowsig.pm.replication import REFRESH_SECONDS
from flowsig.runtime.security import tls
from flowsig.text import quoted
from flowstream.replication import messages as m
from flowstream.replication.holdings import Holdings, Service, carriers
from flowstream.replication.leases import Leases
from flowstream.replication.programs import Stance
from flowstream.replication.stores import Stores, keys_of

_PING_SECONDS = 0.1
_REDIAL_SECONDS = 0.2
_CROWDED_SECONDS = 10
_HASTE_SECONDS = 1
"""A NAT that is short of ports asks for a confirmation again after so long."""


@dataclass(eq=False)
class Progress:
    """How far one service's state has come from the sibling."""

    basis: object
    """Whatever makes a new copy necessary when it changes."""
    since: float
    """When a copy became necessary."""
    copied_at: float | None = None
    misfit: str = ""
    crowded_at: float | None = None
    confirmed_at: float | None = None
    """When a sibling without traffic last confirmed that it has no flows of its own."""
    looks_at: float = 0.0
    """When to look again whether a lease is in haste."""


class Receiver:
    """Follows the sibling for all services that the two have in common."""

    def __init__(
        self, me: Replica, peer: Replica, holdings: Holdings, stores: Stores, leases: Leases
    ) -> None:
        self._leases = leases
        self._me, self.peer, self._holdings, self._stores = me, peer, holdings, stores
        self._progress: dict[ServiceKey, Progress] = {}
        self._answers: asyncio.Queue[m.Done] = asyncio.Queue()
        self.failure = "it has not answered yet"
        """Why there is no connection, if there is none."""
        self.heard_at = time.monotonic()
        """All news up to this time has come."""
        self._round_trip = 0.0

    @property
    def lag(self) -> float:
        """For how many seconds news is on its way."""
        return max(self._round_trip, time.monotonic() - self.heard_at - _PING_SECONDS)

    def progress(self, service: Service) -> Progress:
        topology = self._holdings.topologies.get(service.topology)
        basis = service.identity, topology and carriers(topology)
        found = self._progress.get(service.key)
        if found is None or found.basis != basis:
            found = self._progress[service.key] = Progress(basis, time.monotonic())
        return found

    def is_source(self, service: Service) -> bool:
        """Whether the sibling carries traffic of the service."""
        topology = self._holdings.topologies.get(service.topology)
        return topology is not None and self.peer.platform in carriers(topology)

    def fault(self, service: Service) -> str:
        found = self.progress(service)
        if found.crowded_at and time.monotonic() < found.crowded_at + _CROWDED_SECONDS:
            return f"it has no room for all flows of {self.peer.platform}"
        return found.misfit

    def forget(self, key: ServiceKey | None) -> None:
        """Asks for a new copy of that service, or of all."""
        for each in list(self._progress) if key is None else self._progress.keys() & {key}:
            old = self._progress[each]
            since = old.since if old.copied_at is None else time.monotonic()
            self._progress[each] = Progress(old.basis, since)
            if each not in self._holdings.services:
                del self._progress[each]

    async def run(self, credentials: tls.Credentials | None, port: int) -> None:
        while True:
            try:
                await self._call(credentials, port)
            except* (OSError, tls.Untrusted, ValueError) as errors:
                self.failure = tls.explain(errors.exceptions[0])
            self.forget(None)
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _call(self, credentials: tls.Credentials | None, port: int) -> None:
        async with asyncio.timeout(m.SILENCE_SECONDS / 2):
            reader, writer = await asyncio.open_connection(
                self.peer.address,
                port,
                ssl=credentials.client_context if credentials else None,
                local_addr=None if credentials else (self._me.address, 0),
                limit=1 << 19,
            )
        try:
            certificate = writer.get_extra_info("peercert")
            self._answers = asyncio.Queue(1)
            if credentials:
                credentials.expect(certificate, tls.Role.PLATFORM, self.peer.platform)
            m.send(writer, m.Hello(m.VERSION, self._me.platform))
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen(reader))
                group.create_task(self._catch_up(writer))
                while True:
                    m.send(writer, m.Ping(time.monotonic()))
                    await asyncio.sleep(_PING_SECONDS)
                    if credentials:
                        credentials.peer(certificate)
        finally:
            writer.transport.abort()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while True:
            match message := await m.receive(reader):
                case m.Rows():
                    self._write(message)
                    await asyncio.sleep(0)
                case m.Ping(sent):
                    self.failure, self.heard_at = "", sent
                    self._round_trip = time.monotonic() - sent
                case m.Lost(service):
                    self.forget(service)
                case m.Done() if self._answers.empty():
                    self._answers.put_nowait(message)
                case _:
                    raise ConnectionError("it sent a message out of turn")

    def _write(self, rows: m.Rows) -> None:
        service = self._holdings.shared_with(self.peer.platform, rows.name.service)
        if service and (store := service.find(rows.name)):
            stance = Stance.FOLLOWING
            if self._holdings.carries(service):
                stance = Stance.CARRYING if rows.is_news else Stance.MERGING
            # The share may have gone just now, and its pins with it.
            with contextlib.suppress(FileNotFoundError):
                if self._stores.write(store, rows.records, rows.clock, stance):
                    self.progress(service).crowded_at = time.monotonic()

    async def _catch_up(self, writer: asyncio.StreamWriter) -> None:
        while True:
            for key in list(self._holdings.services):
                service = self._holdings.shared_with(self.peer.platform, key)
                if service:
                    with contextlib.suppress(FileNotFoundError):
                        await self._ask(writer, service, self.progress(service))
            await asyncio.sleep(self._holdings.pause)

    async def _ask(self, writer: asyncio.StreamWriter, service: Service, found: Progress) -> None:
        began = time.monotonic()
        if self.is_source(service):
            if not self._is_due(service, found, found.copied_at):
                return
            await self._copy(writer, service, found)
            is_confirmed = found.copied_at is not None and found.copied_at >= began
        elif service.leases and self._is_due(service, found, found.confirmed_at):
            m.send(writer, m.Confirm(service.key))
            if is_confirmed := (await self._answers.get()).is_whole:
                found.confirmed_at = began
        else:
            return
        if is_confirmed:
            self._leases.confirm(service.leases, self.peer.platform, began)
        # A large table must not be copied without a pause.
        found.looks_at = time.monotonic() + max(_HASTE_SECONDS, 4 * (time.monotonic() - began))

    def _is_due(self, service: Service, found: Progress, last: float | None) -> bool:
        now = time.monotonic()
        if last is None or now > last + REFRESH_SECONDS:
            return True
        if not service.leases or now < found.looks_at:
            return False
        found.looks_at = now + _HASTE_SECONDS
        return self._leases.awaits(service.leases, self.peer.platform)

    async def _copy(self, writer: asyncio.StreamWriter, service: Service, found: Progress) -> None:
        """First drops the rows that the sibling no longer has, which makes room for its own."""
        began, is_refresh = time.monotonic(), found.copied_at is not None
        for name, store in () if is_refresh else service.stores:
            for records in self._stores.walk(store):
                if self._holdings.carries(service):
                    break
                await asyncio.sleep(0)
                if records:
                    m.send(writer, m.Check(name, keys_of(store, records)))
                    if not (await self._answers.get()).is_whole:
                        return
        m.send(writer, m.Copy(service.key, is_refresh))
        done = await self._answers.get()
        if done.is_whole:
            found.copied_at, found.misfit = began, _misfit(service, done.names, self.peer)


def _misfit(service: Service, names: tuple[m.Name, ...], peer: Replica) -> str:
    for name in names:
        for own, _ in () if service.find(name) else service.counterparts(name):
            return (
                f"PM {quoted(own.pm)} cannot take the flows of {peer.platform}, "
                "where its configuration or release gives them another form"
            )
    return ""
