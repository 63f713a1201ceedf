"""What a broker does unasked: it finishes work, ends leases, and moves services."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from svcbrokerd.bookings import RETRY_SECONDS, Bookings, stranded
from svcbrokerd.domain import Infeasible
from svcbrokerd.job import Undecided
from svcbrokerd.records import BOOKINGS, Booking
from svcbrokerd.services import Services
from svcbrokerd.store import Store, StoreError, StoreRefused
from svcbrokerd.work import Turn, Work

LOOK_SECONDS = 0.1
STORE_SECONDS = 0.5
MOVES = "moves/"
MOST_MOVES = 64
"""At a time, so that a head's queue stays short."""

log = logging.getLogger(__name__)

_WHOLE, _INNER = slice(None), slice(1, -1)


class Upkeep:
    def __init__(self, store: Store, work: Work, bookings: Bookings, services: Services) -> None:
        self._store, self._work = store, work
        self._bookings, self._services = bookings, services
        self._moves = asyncio.Semaphore(MOST_MOVES)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._trouble = ""
        self._told: dict[str, set[str]] = {}
        """By platform: what the log has said of the services that stay on it."""

    async def run(self) -> None:
        registry = self._bookings.registry
        lost: set[str] = set()
        stored_at = moved_at = 0.0
        try:
            while True:
                registry.review()
                now = time.monotonic()
                for platform in registry.lost - lost:
                    self._leave(platform)
                lost = set(registry.lost)
                if now - stored_at >= STORE_SECONDS:
                    stored_at = now
                    self._start("stay alive", self._store.keep_alive)
                    self._start("save the registrations", registry.save)
                    self._start("look for work", self._take_up_work)
                if now - moved_at >= RETRY_SECONDS:
                    moved_at = now
                    self._start("move services", self._move_stragglers)
                await asyncio.sleep(LOOK_SECONDS)
        finally:
            for task in self._running.values():
                task.cancel()

    def _start(self, name: str, chore: Callable[[], Awaitable[object]]) -> None:
        """Unless it is still running."""

        async def run() -> None:
            try:
                await chore()
            except (StoreError, StoreRefused, Undecided, Infeasible) as error:
                if str(error) != self._trouble:
                    log.error("cannot %s: %s", name, error)
                self._trouble = str(error)
            except Exception:
                log.exception("cannot %s", name)
            finally:
                del self._running[name]

        if name not in self._running:
            self._running[name] = asyncio.create_task(run())

    async def _take_up_work(self) -> None:
        for key in await self._work.due():
            self._settle(key)

    def _settle(self, key: str) -> None:
        if key.startswith(MOVES):
            self._leave(key.removeprefix(MOVES))
        elif key.startswith(BOOKINGS):
            self._start(f"settle {key}", lambda: self._bookings.settle(key.removeprefix(BOOKINGS)))
        else:
            self._start(f"settle {key}", lambda: self._services.settle(key))

    def _leave(self, platform: str) -> None:
        self._start(f"move services off {platform}", lambda: self.vacate(platform))

    async def _move_stragglers(self) -> None:
        """Those that had nowhere to go, or that were being set up at the time."""
        await self._bookings.registry.warm()
        ledger, _ = await self._bookings.accounts.read()
        shunned = ledger.drained | self._bookings.registry.lost
        self._told = {name: each for name, each in self._told.items() if name in shunned}
        for platform in shunned & ledger.booked.cycles.keys():
            self._leave(platform)

    async def vacate(self, platform: str) -> tuple[list[str], list[str]]:
        """Moves services off it. Returns a line for each that has left, and each that stays."""

        def is_on(booking: Booking, part: slice = _WHOLE) -> bool:
            layouts = filter(None, (booking.layout, booking.coming))
            return any(platform in each.platforms[part] for each in layouts)

        async def move(key: str, booking: Booking, shunned: dict[str, str]) -> tuple[str, bool]:
            name, after = f"service {booking.service} (tenant {booking.tenant})", booking
            if is_on(booking, _INNER):
                async with self._moves:
                    moved = await self._bookings.move(key, shunned)
                if moved is None:
                    return f"{name} is gone", False
                after = moved
            if not is_on(after):
                return f"{name} has moved to {' > '.join(after.layout.platforms)}", False
            causes = "; ".join(stranded(after.layout.platforms, shunned))
            return f"{name} stays: {causes or after.trouble or 'it is being set up'}", True

        async def step(turn: Turn) -> tuple[list[str], list[str]]:
            shunned, found = await asyncio.gather(self._bookings.shunned(), self._bookings.all())
            moves = [move(key, each, shunned) for key, each in found.items() if is_on(each)]
            ends = await asyncio.gather(*moves)
            turn.due = None
            staying = [line for line, stays in ends if stays]
            for line in set(staying) - self._told.get(platform, set()):
                log.warning("%s", line)
            self._told[platform] = set(staying)
            return [line for line, stays in ends if not stays], staying

        # One broker for a platform: several would only get in each other's way.
        return await self._work.on(MOVES + platform, step)
