"""Replicas with the real replicator, leases and NAT, on a simulated clock and network.

The NAT and the programs that copy its tables run in the kernel. Both are told the time.
"""

import asyncio
import contextlib
import contextvars
import selectors
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest import mock

from flowsig.bpf import syscall
from flowsig.compiler.ir.types import index_key
from flowsig.middleboxes.nat.mappings import _SLOT
from flowsig.middleboxes.nat.module import NAT
from flowsig.nslp.model import ServiceKey
from flowsig.pipeline import notices
from flowsig.pm.arguments import SECOND
from flowsig.pm.leases import LEASE
from flowsig.pm.replication import ITEM_KEY, ONLY_GROWTH, replicated
from flowsig.pm.standalone.runner import Standalone
from flowstream.replicas import links, paths
from flowstream.replication import holdings, leases, receiver, replicator, sender, stores
from flowstream.replication.messages import Name
from tests.pm.engines import pm_of

KEY = ServiceKey("in", "t", "1", "f")
OUTSIDE, FIRST_PORT, PORTS = "203.0.113.1", 5000, 12
STEP = 0.25
"""Seconds between the rounds that a daemon makes every 10 to 100 ms. That widens each race."""

_host = contextvars.ContextVar("host")


class Loop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer."""

    def __init__(self):
        self.now, selector = 0.0, selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, seconds):
        self.now += seconds
        return []

    def _write_to_self(self):
        pass

    def time(self):
        return self.now


class Wire(asyncio.Transport):
    """One end of a TCP connection. What is blocked waits, as it would for a retransmission."""

    def __init__(self, network, way, protocol):
        self.network, self.way, self.protocol = network, way, protocol
        self.other, self.queue, self.is_closed = None, [], False
        # Its own, since the order in which a sender writes to its callers differs from run to run.
        self.random = Random(f"{network.seed} {way} {network.loop.now:.3f}")

    def write(self, data):
        self.queue.append(data)
        if len(self.queue) == 1:
            self.network.loop.call_later(self.random.uniform(0, 0.02), self._deliver)

    def _deliver(self):
        if self.way in self.network.blocked and not self.is_closed:
            self.network.loop.call_later(STEP, self._deliver)
            return
        queue, self.queue = self.queue, []
        if self.way in self.network.blocked or self.other.is_closed:
            return
        self.other.protocol.data_received(b"".join(queue))
        if self.is_closed:
            self.other.abort()

    def abort(self):
        if not self.is_closed:
            self.is_closed = True
            self.write(b"")
            self.protocol.connection_lost(None)

    close = abort

    def is_closing(self):
        return self.is_closed

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name, default=None):
        return default


class _Nat(NAT):
    def write(self, ctx):
        ctx.b.is_replicated = True
        super().write(ctx)


class _Stores(stores.Stores):
    def keep_only(self, stores):
        """The next schedule needs the same programs."""


class Kernel(Standalone):
    """A replica's NAT and its pinned tables. They outlast its daemon, and are used again."""

    def __init__(self, folder, config):
        config = f"{OUTSIDE}, PORTS {FIRST_PORT}-{FIRST_PORT + PORTS - 1}, {config}"
        super().__init__(_Nat(pm_of("NAT", config)), "kernel")
        self.states, self.stores = replicated(self.module), _Stores()
        self._closer.callback(self.stores._stack.close)
        self._closer.callback(stores.Stores.keep_only, self.stores, set())
        self.slots, self.named = self.states[0].table, []
        self.pins = {each: self.tables._map(each) for each in (notices.NOTICES, notices.LOST)}
        folder.mkdir()
        self.lease = folder / LEASE.name
        for table in self.module.persistent_tables:
            syscall.pin(self.tables._map(table).descriptor, folder / table.name)
        for state in self.states:
            name = Name(KEY, "nat", "NAT", 0, state.table.name, stores.form(state))
            self.named.append((name, stores.Store(state, folder / state.table.name)))

    def empty(self, seed):
        for table in self.module.persistent_tables:
            self.tables.delete(table, index_key(0))
        list(self.pins[notices.NOTICES].batches(1024, deletes=True))
        # Else the kernel would draw it, and no schedule would repeat.
        self.tables.put(self.states[1].table, index_key(0), (2 * seed).to_bytes(8, "little"))

    def mappings(self):
        row = self.tables.get(self.slots, index_key(0)) or bytes(self.slots.value.size)
        return [_SLOT.unpack(row[at * _SLOT.size :][: _SLOT.size]) for at in range(PORTS)]

    def pass_on(self, frame, port, share, tells_renewals):
        """Runs the NAT, and leaves the notices that a chain would."""
        before, outputs = self.mappings(), self.push(frame, port)
        for item, (old, new) in enumerate(zip(before, self.mappings(), strict=True)):
            changed = {name for name in new if old[name] != new[name]} - {"absence"}
            if not tells_renewals and old["expires"] < new["expires"]:
                changed.discard("expires")
            if changed:
                key = ITEM_KEY.pack(item=item | ONLY_GROWTH * (changed == {"reach"}))
                notice = notices.notice_of(notices.ORIGIN.pack(share=share), key)
                self.pins[notices.NOTICES][notice] = b"\0"
        return outputs


class _Engine(replicator._Engine):
    def _listen(self, me):
        self._acceptor = SimpleNamespace(close=lambda: None)


class Host:
    def __init__(self, network, name, kernel):
        self.network, self.name, self.kernel = network, name, kernel
        self.booted = -network.random.uniform(100, 5000)
        self.held, self.daemon, self.tasks = {}, None, []
        self.context = contextvars.Context()
        self.context.run(_host.set, self)
        self.start()

    def now(self):
        return self.network.loop.now - self.booted

    def call(self, function, *arguments):
        return self.context.run(function, *arguments)

    def start(self):
        if self.daemon is None:
            daemon = self.daemon = replicator.Replicator(None, None, 0, True)
            daemon._engine = self.call(_Engine, self.kernel.pins, daemon._holdings, None, 0)
            for number, holding in self.held.items():
                self.call(daemon.take, number, holding)

    def stop(self):
        if self.daemon:
            engine, self.daemon = self.daemon._engine, None
            for task in (engine._main, *(each for _, each in engine._receivers.values())):
                task.cancel()
            while self.tasks:
                self.tasks.pop().cancel()

    def take(self, number, stage):
        me = next(each for each in stage if each.platform == self.name)
        siblings, kernel = tuple(each for each in stage if each is not me), self.kernel
        origin = partial(notices.ORIGIN.pack, share=number)
        named = {origin(table=at): each for at, each in enumerate(kernel.named)}
        holding = holdings.Holding(KEY, number, number, me, siblings, named, {kernel.lease: "nat"})
        self.held[number] = holding
        self.call(self.daemon.take, number, holding)

    def release(self, number):
        del self.held[number]
        self.call(self.daemon.release, KEY, number)

    async def serve(self, wire, caller):
        accepted = SimpleNamespace(setsockopt=lambda *_: None, wire=wire)
        with contextlib.suppress(OSError):
            await self.daemon._engine._sender.serve(None, accepted, caller)


class Network:
    """Platforms, whose addresses are their names. Use it within `simulated()`."""

    def __init__(self, random, kernels):
        self.random, self.seed, self.loop = random, random.random(), Loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, found: self.errors.append(found))
        self.blocked = set()
        """Pairs of a sender and a receiver between which nothing passes."""
        self.hosts = {name: Host(self, name, kernel) for name, kernel in kernels.items()}

    async def connect(self, near, far):
        ways = (near.name, far.name), (far.name, near.name)
        await asyncio.sleep(STEP * 10 if self.blocked.intersection(ways) else 0.001)
        if not (far.daemon and far.daemon._engine._acceptor):
            raise ConnectionRefusedError
        reader = asyncio.StreamReader()
        own = Wire(self, ways[0], asyncio.StreamReaderProtocol(reader))
        own.other = Wire(self, ways[1], asyncio.Protocol())
        own.other.other = own
        far.tasks.append(far.call(self.loop.create_task, far.serve(own.other, near.name)))
        return reader, asyncio.StreamWriter(own, own.protocol, reader, self.loop)

    def close(self):
        for host in self.hosts.values():
            host.stop()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()


async def _open_connection(address, port, **_):
    near = _host.get()
    return await near.network.connect(near, near.network.hosts[address])


async def _handshake(accepted, protocol, credentials):
    accepted.wire.protocol = protocol
    return accepted.wire


@contextlib.contextmanager
def simulated():
    """Takes the clock, the sockets and the thread out of the replicator."""
    clock = SimpleNamespace(
        monotonic=lambda: _host.get().now(), monotonic_ns=lambda: int(_host.get().now() * SECOND)
    )
    idle = SimpleNamespace(start=lambda: None)
    timed = leases, links, paths, receiver, replicator, sender, stores
    changes = (
        *((each, "time", clock) for each in timed),
        (replicator, "uvloop", SimpleNamespace(new_event_loop=lambda: _host.get().network.loop)),
        (replicator, "threading", SimpleNamespace(Thread=lambda **_: idle)),
        (replicator, "Stores", lambda: _host.get().kernel.stores),
        (replicator, "_NEWS_SECONDS", STEP),
        (replicator, "_IDLE_SECONDS", STEP),
        (receiver, "_PING_SECONDS", 2 * STEP),
        (holdings.Holdings, "pause", STEP * 0.99),
        (asyncio, "open_connection", _open_connection),
        (sender.server, "handshake", _handshake),
    )
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
