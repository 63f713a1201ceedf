"""Keeps etcd's history short. Left alone, etcd keeps every old value until its quota is full."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from svcbrokerd.store import StoreError, StoreRefused
from svcbrokerd.store.gateway import PATIENCE, Gateway, RevisionGone

ROUND_SECONDS = 300.0
ROUND_BYTES = 1 << 20
ROUND_SHARE = 1 / 8
"""A large database gets a longer history, since it takes longer to read at one revision."""
RECLAIM_SECONDS = 5.0
"""The least time between two tries to free a full database."""
LONG_PATIENCE = 120.0

log = logging.getLogger(__name__)


class Compactor:
    """Each round compacts up to where the last one began, so one round's history always stays.

    Brokers need not agree on it: etcd ignores a compaction that another has overtaken.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._task: asyncio.Task[None] | None = None
        self._revision = self._bytes_left = 0
        self._round_due = self._reclaim_due = 0.0

    def count(self, size: int) -> None:
        """Notes a write of so many bytes. A broker that writes nothing compacts nothing."""
        self._bytes_left -= size
        if self._bytes_left <= 0 or time.monotonic() > self._round_due:
            self._start(self._compact)

    def reclaim_space(self) -> None:
        if time.monotonic() > self._reclaim_due:
            self._start(self._reclaim)

    async def close(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task], timeout=PATIENCE)
            self._task.cancel()

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except (StoreError, StoreRefused) as error:
                log.warning("cannot compact etcd: %s", error)

        if self._task is None or self._task.done():
            self._task = asyncio.create_task(run())

    async def _compact(self) -> None:
        self._bytes_left, self._round_due = ROUND_BYTES, time.monotonic() + ROUND_SECONDS
        status = await self._gateway.call("maintenance/status", {})
        self._bytes_left += max(int(int(status["dbSizeInUse"]) * ROUND_SHARE) - ROUND_BYTES, 0)
        begun, self._revision = self._revision, int(status["header"]["revision"])
        if begun:
            with contextlib.suppress(RevisionGone):
                await self._gateway.call("kv/compaction", {"revision": begun})

    async def _reclaim(self) -> None:
        """Frees a full database.

        Only defragmenting shrinks its file, and its alarm must be cleared too.
        """
        gateway, begun = self._gateway, time.monotonic()
        try:
            status = await gateway.call("maintenance/status", {})
            request = {"revision": status["header"]["revision"], "physical": True}
            with contextlib.suppress(RevisionGone):
                await gateway.call("kv/compaction", request, patience=LONG_PATIENCE)
            for url in gateway.urls:
                try:
                    await gateway.call_member(url, "maintenance/defragment", {}, LONG_PATIENCE)
                except StoreError as error:
                    log.warning("cannot defragment: %s", error)
            # If it is still full, the next write raises the alarm again.
            alarms = await gateway.call("maintenance/alarm", {"action": "GET"})
            for alarm in alarms.get("alarms", ()):
                if alarm.get("alarm") == "NOSPACE":
                    await gateway.call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})
            log.warning("etcd was full, and its history has been dropped")
        finally:
            # Defragmenting stops a member, so it gets a tenth of the time at most.
            now = time.monotonic()
            self._reclaim_due = now + max(RECLAIM_SECONDS, 10 * (now - begun))
