"""Several providers' brokers in one process, over TLS on loopback, with stand-ins for platforms.

All else is the daemon's own: the Inter-AS NNI, planning, bookings and the SQLite store.
"""

from __future__ import annotations

import asyncio
import base64
import hashlib
import itertools
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from flowsig.nslp import uni
from flowsig.nslp.broker import Adjacency, Attachment, Registration
from flowsig.nslp.model import Platform
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role
from flowsig.runtime.settings import PeerSection, Settings, SignaldSection, SvcbrokerdSection
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.observing.registry import Registry
from svcbrokerd.providers import Providers
from svcbrokerd.store import PeerStore
from svcbrokerd.store.locks import RecordLocks
from svcbrokerd.store.sqlite import SqliteStore

SOURCE, DESTINATION = "198.18.0.2/32", "198.19.0.2/32"
CAPACITY = 3e9


class Site:
    """A provider's platforms, to be wired up. Inner addresses are in 10.0.0.0/8."""

    def __init__(self, name, number, size, capacity=CAPACITY):
        self.name, self.number, self.capacity = name, number, capacity
        self.nics = [[] for _ in range(size)]
        self.loads = [0.0] * size
        self._hosts = itertools.count(1)

    def platform(self, at):
        return f"{self.name}_box{at}"

    def _add(self, at, network, **offer):
        address = f"{network}.{next(self._hosts)}"
        self.nics[at].append(Attachment(f"net{len(self.nics[at])}", address, **offer))

    def link(self, one, other, delay=1.0):
        for near, far in ((one, other), (other, one)):
            neighbour = Adjacency(self.platform(far), delay)
            self._add(near, f"10.{self.number}.1", neighbours=(neighbour,))

    def border(self, at, site, far, delay=2.0):
        self._add(at, f"100.64.{self.number}", providers=(Adjacency(site.name, delay),))
        site._add(far, f"100.64.{site.number}", providers=(Adjacency(self.name, delay),))

    def attach(self, at, prefix):
        self._add(at, f"10.{self.number}.2", prefixes=(prefix,))

    def prefixes(self):
        return tuple(prefix for nics in self.nics for nic in nics for prefix in nic.prefixes)

    def registrations(self):
        return [
            Registration(
                Platform(self.platform(at), f"10.{self.number}.0.{at + 1}", 50002),
                tuple(nics),
                self.capacity,
                self.loads[at] * self.capacity,
                claim_ports=((10000, 59999),),
            )
            for at, nics in enumerate(self.nics)
        ]


class StandIns:
    """In place of a domain's heads: they keep the FPRs that they are sent."""

    def __init__(self):
        self.running = {}
        self.before_setup = None
        """An async function, which may give a cause to refuse with."""
        self.code = ""

    async def send(self, head, request):
        if isinstance(request, uni.KeysRequest):
            key = base64.b64encode(hashlib.sha256(request.border.encode()).digest()).decode()
            return uni.Reply("", uni.Outcome.DONE, keys=(uni.KeyInfo(request.border, key, 4800),))
        if isinstance(request, uni.DeleteRequest):
            self.running.pop(request.flow, None)
        elif self.before_setup and (cause := await self.before_setup()):
            return uni.Reply("", uni.Outcome.REFUSED, head.platform.name, cause, code=self.code)
        else:
            self.running[request.flow] = request.fpr
        return uni.Reply("", uni.Outcome.DONE, generation=1)


class _Registry(Registry):
    """All have registered already, and are of this release."""

    is_warm = True
    outdated = frozenset()


class Broker:
    def __init__(self, site, settings, folder):
        self.site, self.settings, self.heads = site, settings, StandIns()
        self.store = store = SqliteStore(folder)
        self.peer_store, self.registry = PeerStore(store), _Registry(store, 1e9)
        self.domain = Bookings(site.name, store, RecordLocks(store), self.registry, self.heads)
        self.register()

    def register(self):
        for each in self.site.registrations():
            self.registry.hear(each)

    async def start(self):
        self.providers = Providers(self.settings, self.domain, self.peer_store)
        self._task = asyncio.create_task(self.providers.serve())
        await asyncio.sleep(0)

    async def stop(self):
        """Abruptly: the work in hand is cancelled, and the connections are reset."""
        self._task.cancel()
        await asyncio.wait([self._task])


class Federation(dict):
    """The brokers by name. `own` and `peers` give each provider's keys for its two sections."""

    def __init__(self, folder: Path, sites, own=None, peers=None):
        super().__init__()
        self._stack = AsyncExitStack()
        ports = {site.name: self._hold_port() for site in sites}
        for site in sites:
            home = folder / site.name
            pki.Authority.create(home).issue(Role.BROKER, site.name, home / "broker.pem")
            section = SvcbrokerdSection(
                provider=site.name,
                inter_as_address="127.0.0.1",
                inter_as_port=ports[site.name],
                **(own or {}).get(site.name, {}),
            )
            peer = partial(PeerSection, addresses=("127.0.0.1",))
            keys = (peers or {}).get(site.name, {})
            settings = Settings(
                is_broker=True,
                svcbrokerd=section,
                signald=SignaldSection(authority=home / "authority.pem"),
                peers={
                    other.name: peer(
                        port=ports[other.name],
                        authority=folder / other.name / "authority.pem",
                        **{"prefixes": other.prefixes()} | keys,
                    )
                    for other in sites
                    if other is not site
                },
            )
            self[site.name] = Broker(site, settings, home / "state")

    def _hold_port(self):
        """Bound but not listening: the kernel gives it to no one else, and a broker can listen."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    async def __aenter__(self):
        for broker in self.values():
            self._stack.push_async_callback(broker.store.close)
        for broker in self.values():
            await broker.start()
            self._stack.push_async_callback(broker.stop)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
