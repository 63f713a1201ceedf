"""The svcbrokerd daemon: puts its parts together."""

import asyncio
import contextlib
import resource
import sys
import time
from functools import partial

from flowsig.runtime import settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import daemon
from flowsig.runtime.security import tls
from svcbrokerd import metrics
from svcbrokerd.api.requests import RequestHandler
from svcbrokerd.api.server import Server
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.booking.uni_client import Heads
from svcbrokerd.intents import Intents
from svcbrokerd.observing.registry import Registry
from svcbrokerd.reconciling.loop import ControlLoop
from svcbrokerd.reconciling.promoting import Promoter
from svcbrokerd.reconciling.reconciler import Reconciler
from svcbrokerd.reconciling.recovery import Recovery
from svcbrokerd.store import PeerStore, Store, StoreError, StoreRefused, check_format
from svcbrokerd.store.locks import RecordLocks
from svcbrokerd.store.opening import open_store

STORE_WAIT = 30.0
"""How many seconds to wait for an etcd that starts at the same time."""


async def _join(store: Store, registry: Registry, provider: str) -> None:
    deadline = time.monotonic() + STORE_WAIT
    while True:
        try:
            await check_format(store, provider)
            await store.keep_alive()
            return await registry.load()
        except (StoreError, StoreRefused) as error:
            # A refusal is waited out too, as the store makes room in an etcd that is full.
            if time.monotonic() > deadline:
                raise StartError(str(error)) from None
        await asyncio.sleep(0.1)


async def serve(process: daemon.Daemon) -> None:
    own, section = process.settings, process.settings.svcbrokerd
    credentials = tls.for_daemon(own)
    # Every platform keeps a connection, and so does the broker to every head.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    store = open_store(own)
    work, registry, heads = (
        RecordLocks(store),
        Registry(store, section.lost_after),
        Heads(credentials),
    )
    await _join(store, registry, section.provider)
    bookings = Bookings(section.provider, store, work, registry, heads)
    providers = None
    if section.inter_as_address:
        from svcbrokerd.providers import Providers

        providers = Providers(own, bookings, PeerStore(store))
    services = Intents(store, work, bookings, providers)
    reconciler = Reconciler(store, bookings, services, Recovery(bookings, services, providers))
    promoter = Promoter(work, registry, heads) if section.etcd else None
    control_loop = ControlLoop(store, work, bookings, reconciler, promoter)
    handler = RequestHandler(own, store, bookings, services)
    process.on_reload.append(partial(setattr, handler, "settings"))
    process.metrics.append(partial(metrics.samples, section.provider, registry, handler))
    server = Server(credentials, handler.answer)
    server.listen(section)
    tasks = [asyncio.create_task(each) for each in (control_loop.run(), _refresh(credentials))]
    if providers is not None:
        tasks.append(asyncio.create_task(providers.serve()))
    try:
        # A port that is taken must show before the daemon says that it is ready.
        ended, _ = await asyncio.wait(tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
        if not ended:
            tasks.append(asyncio.create_task(process.run_until_stopped()))
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        heads.close()
        services.proposals.check_pool.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)
        await registry.save()
        with contextlib.suppress(StoreError):
            await store.close()


async def _refresh(credentials: tls.Credentials | None) -> None:
    while True:
        await asyncio.sleep(0.5)
        tls.follow_files(credentials)


if __name__ == "__main__":
    sys.exit(daemon.main("svcbrokerd", serve, read=settings.for_broker))
