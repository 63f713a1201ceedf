"""Joins the protocol to the real world: the clock, transportd, the platform and the disk."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from flowsig.check.worker.pool import Case, CheckPool, Ruling
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Platform
from flowsig.nslp.nni import DnsName
from flowsig.nslp.wire import Object
from flowsig.runtime.background import Background
from flowsig.runtime.settings import Settings
from signald.adapters.gist import GistClient
from signald.adapters.plugins import Plugins
from signald.adapters.store_writer import StoreWriter
from signald.protocol.core.environment import T
from signald.resourced import Resourced

log = logging.getLogger(__name__)


class DaemonEnvironment:
    """Implements `Environment` with the daemon's event loop, sockets and threads."""

    def __init__(
        self,
        settings: Settings,
        writer: StoreWriter,
        resourced: Resourced,
        receive: Callable[[Platform, Object], None],
        lose: Callable[[Platform, str], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer, self._resourced = writer, resourced
        self._plugins = Plugins(settings)
        self._background = Background()
        self._check_pool = CheckPool()
        self._checks: set[asyncio.Future[None]] = set()
        self._dns = None
        if settings.dns is not None:
            from signald.adapters.dns_update import DnsUpdater

            self._dns = DnsUpdater(settings.dns)
        self.link = GistClient(settings, receive, lose)
        self.now, self.call_later = time.monotonic, self._loop.call_later
        self.random_bits = random.SystemRandom().getrandbits
        self.send = self.link.send
        self.write, self.remember, self.erase = writer.write, writer.remember, writer.erase
        self.write_set = writer.write_set
        self.archive, self.read_history = writer.archive, writer.read_history
        self.run_notify_plugin = self._plugins.notify
        self.complete_route = self._plugins.complete_route

    def microseconds(self) -> int:
        return time.time_ns() // 1000

    def compute(self, tenant: str, work: Callable[[], T], done: Callable[[T], None]) -> None:
        def finished(future: asyncio.Future[T]) -> None:
            if not future.cancelled():
                done(future.result())

        asyncio.wrap_future(self._background.submit(tenant, work)).add_done_callback(finished)

    def examine(
        self, tenant: str, case: Case, seconds: float, done: Callable[[Ruling], None]
    ) -> None:
        async def run() -> None:
            done(await self._check_pool.rule(tenant, case, seconds))

        task = asyncio.ensure_future(run())
        self._checks.add(task)
        task.add_done_callback(self._checks.discard)

    def ask_platform(self, request: api.AnyRequest, done: Callable[[api.Reply], None]) -> None:
        if type(self._resourced) is Resourced:
            self._resourced.ask(request, done)
            return

        def later(reply: api.Reply) -> None:
            self._loop.call_soon(done, reply)

        # A user's subclass may answer at once, or fail.
        try:
            self._resourced.ask(request, later)
        except Exception as error:
            log.exception("%s failed", type(self._resourced).__name__)
            later(api.Reply(False, cause=f"{type(self._resourced).__name__} failed: {error!r}"))

    def update_dns(
        self, add: tuple[DnsName, ...], remove: tuple[DnsName, ...], done: Callable[[str], None]
    ) -> None:
        if self._dns is None:
            self._loop.call_soon(done, "it started with no [dns] section in its configuration")
        else:
            self._dns.update(add, remove, done)

    def close(self) -> None:
        if self._dns is not None:
            self._dns.close()
        for task in self._checks:
            task.cancel()
        self._check_pool.close()
        self.link.close()
        self._plugins.close()
        self._resourced.close()
        self._writer.close()
