"""The same client for asyncio. Each method is `Client`'s, in a thread with its own connection."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from flowsig.client import captures, observing, watching
from flowsig.client.blocking import Client, pauses
from flowsig.nslp.uni import Event
from flowsig.runtime.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

MAX_AT_ONCE = 8


def _awaited(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def awaited(self: AsyncClient, /, *arguments: P.args, **named: P.kwargs) -> T:
        return await self._run(lambda client: method(client, *arguments, **named))

    return awaited


class AsyncClient:
    """Has `Client`'s methods as coroutines.

    Cancelling a call ends the wait, but does not take back a request that was sent.
    """

    def __init__(
        self,
        address: str | None = None,
        port: int | None = None,
        settings: Settings | str | Path | None = None,
    ) -> None:
        self._first = Client(address, port, settings)
        self._clients, self._own = [self._first], threading.local()
        self._threads = ThreadPoolExecutor(MAX_AT_ONCE, "flowsig")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Waits for the requests that are under way, and closes the connections."""
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        for each in self._clients:
            each.close()

    async def _run(self, work: Callable[[Client], T]) -> T:
        def in_thread() -> T:
            if not hasattr(self._own, "client"):
                self._own.client = Client(*self._first.target, self._first.settings)
                self._clients.append(self._own.client)
            return work(self._own.client)

        return await asyncio.get_running_loop().run_in_executor(self._threads, in_thread)

    send = _awaited(Client.send)
    send_all = _awaited(Client.send_all)
    ask = _awaited(Client.ask)
    services = _awaited(Client.services)
    service = _awaited(Client.service)
    read = _awaited(Client.read)
    write = _awaited(Client.write)
    set_load = _awaited(Client.set_load)
    set_add = _awaited(Client.set_add)
    set_remove = _awaited(Client.set_remove)
    set_show = _awaited(Client.set_show)
    notify = _awaited(Client.notify)
    capture = _awaited(Client.capture)
    plan = _awaited(Client.plan)
    apply = _awaited(Client.apply)
    delete = _awaited(Client.delete)
    dry_run = _awaited(Client.dry_run)
    confirm = _awaited(Client.confirm)
    history = _awaited(Client.history)
    rollback = _awaited(Client.rollback)
    platform_at = _awaited(Client.platform_at)
    counters = _awaited(Client.counters)
    rates = _awaited(Client.rates)
    graph = _awaited(Client.graph)
    keys = _awaited(Client.keys)
    border_key = _awaited(Client.border_key)
    broker_status = _awaited(Client.broker_status)
    drain = _awaited(Client.drain)
    undrain = _awaited(Client.undrain)

    async def frames(
        self,
        service: str,
        pm: str,
        *,
        seconds: float | None = None,
        tenant: str = "",
        flow: str = "",
    ) -> AsyncIterator[bytes]:
        """Works like `Client.frames`, but captures from the first step of the iteration."""
        async for each in self._following(
            captures.from_now(service, pm, tenant, flow).frames, seconds
        ):
            yield each

    async def observe(
        self,
        service: str,
        pattern: str = "",
        *,
        seconds: float | None = None,
        tenant: str = "",
        flow: str = "",
    ) -> AsyncIterator[dict[str, Any]]:
        observation = observing.Observation(service, pattern, tenant, flow)
        async for each in self._following(observation.more, seconds):
            yield each

    async def events(self, service: str = "", *, seconds: float | None = 0) -> AsyncIterator[Event]:
        async for each in self._following(watching.Feed(service).more, seconds):
            yield each

    async def _following(
        self, more: Callable[[Client], Iterable[T]], seconds: float | None
    ) -> AsyncIterator[T]:
        for pause in chain([0], pauses(seconds)):
            await asyncio.sleep(pause)
            for each in await self._run(more):
                yield each
