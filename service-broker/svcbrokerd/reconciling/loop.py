"""What a broker does unasked: it stays alive, takes work over, and lets the reconciler run."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.reconciling.promoting import Promoter
from svcbrokerd.reconciling.reconciler import Reconciler
from svcbrokerd.store import Store, StoreError, StoreRefused
from svcbrokerd.store.locks import RecordLocks

LOOK_SECONDS = 0.1
STORE_SECONDS = 0.5

log = logging.getLogger(__name__)


class ControlLoop:
    """Runs the observer and the reconciler ten times a second, and the store's housekeeping."""

    def __init__(
        self,
        store: Store,
        work: RecordLocks,
        bookings: Bookings,
        reconciler: Reconciler,
        promoter: Promoter | None = None,
    ) -> None:
        self._store, self._work, self._promoter = store, work, promoter
        self._bookings, self._reconciler = bookings, reconciler
        self._running: dict[str, asyncio.Task[None]] = {}
        self._last_error = ""

    async def run(self) -> None:
        registry, stored_at = self._bookings.registry, 0.0
        following = self._bookings.observer.start()
        try:
            while not following.done():
                registry.review()
                self._reconciler.step()
                if (now := time.monotonic()) - stored_at >= STORE_SECONDS:
                    stored_at = now
                    self._start("stay alive", self._store.keep_alive)
                    self._start("save the registrations", registry.save)
                    self._promote()
                    if self._bookings.observer.claims:
                        self._start("look for work", self._take_up_work)
                await asyncio.sleep(LOOK_SECONDS)
            following.result()
        finally:
            self._reconciler.close()
            for task in (following, *self._running.values()):
                task.cancel()

    def _promote(self) -> None:
        if promoter := self._promoter:
            for head in promoter.due():
                self._start(f"promote a replica of {head}", partial(promoter.promote, head))

    def _start(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        """Starts a background task, unless the one of that name is still running."""

        async def run() -> None:
            try:
                await work()
            except (StoreError, StoreRefused) as error:
                if str(error) != self._last_error:
                    log.error("cannot %s: %s", name, error)
                self._last_error = str(error)
            except Exception:
                log.exception("cannot %s", name)
            finally:
                del self._running[name]

        if name not in self._running:
            self._running[name] = asyncio.create_task(run())

    async def _take_up_work(self) -> None:
        """Starts on what a dead broker has left, and on the leases that have ended."""
        for key in await self._work.due():
            if self._bookings.observer.is_ready:
                self._reconciler.start(key, is_claimed=True)
