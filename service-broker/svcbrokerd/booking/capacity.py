"""The capacity that is booked, and the platforms that are drained."""

import asyncio
import random
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from svcbrokerd import planning
from svcbrokerd.domain import NOTHING, Usage, View
from svcbrokerd.observing.registry import Registry
from svcbrokerd.store import ABSENT, Store, StoreError, StoreRefused
from svcbrokerd.store.locks import RecordLock
from svcbrokerd.store.records import LEDGER, Booking, Ledger

# etcd takes 128 operations and 1.5 MiB in a transaction.
MAX_IN_BATCH = 64
MAX_BATCH_BYTES = 1 << 19
MAX_BATCH_SECONDS = 0.1
"""A batch plans for this long at most, since the broker hears nobody meanwhile."""


class _Order(NamedTuple):
    turn: RecordLock
    held: Usage
    decide: Callable[[Ledger], Booking | None]
    result: asyncio.Future[Booking | None]

    def end(self, outcome: Booking | Exception | None) -> None:
        if self.result.done():
            return
        if isinstance(outcome, Exception):
            self.result.set_exception(outcome)
        else:
            self.result.set_result(outcome)


def either(one: Usage, other: Usage) -> Usage:
    """Returns the capacity that is enough for both usages, one after the other."""

    def larger(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
        return {key: max(first.get(key, 0), second.get(key, 0)) for key in first | second}

    return Usage(*map(larger, astuple(one), astuple(other)))


class CapacityLedger:
    def __init__(self, provider: str, store: Store, registry: Registry) -> None:
        self._provider, self._store, self.registry = provider, store, registry
        self._poster: asyncio.Task[None] | None = None
        self._orders: list[_Order] = []
        self._most = MAX_IN_BATCH

    async def read(self) -> tuple[Ledger, int]:
        entry = await self._store.get(LEDGER)
        if entry is None:
            return Ledger(), ABSENT
        return msgspec.json.decode(entry.value, type=Ledger), entry.revision

    def view(
        self,
        ledger: Ledger,
        own: Usage = NOTHING,
        despite: Collection[str] = (),
        awaited: Collection[str] = (),
    ) -> View:
        """Returns the domain as if `own` were not booked, the platforms `despite` were not drained,
        and those `awaited` were not lost.
        """
        registry = self.registry
        out = registry.lost.difference(awaited) | ledger.drained.difference(despite)
        platforms = {name: each for name, each in registry.known.items() if name not in out}
        booked, dead = planning.minus(ledger.booked, own), registry.probes.dead_links
        return View(self._provider, platforms, booked, outdated=registry.outdated, dead_links=dead)

    async def book(
        self, turn: RecordLock, held: Usage, decide: Callable[[Ledger], Booking | None]
    ) -> Booking | None:
        """Stores a booking, or its end, together with the difference that it makes.

        `held` is what it has had. `decide` runs again if another broker has booked meanwhile.
        """
        order = _Order(turn, held, decide, asyncio.get_running_loop().create_future())
        self._orders.append(order)
        try:
            while not order.result.done():
                if self._poster is None or self._poster.done():
                    self._poster = asyncio.create_task(self._post())
                poster = self._poster
                await asyncio.wait([poster])
                poster.result()
        except BaseException:
            order.result.cancel()
            raise
        return order.result.result()

    async def _post(self) -> None:
        """Writes all waiting bookings in one transaction, since the ledger's writes
        cannot overlap."""
        self._orders = [each for each in self._orders if not each.result.done()]
        most, self._most = self._most, MAX_IN_BATCH
        batch: list[tuple[_Order, Booking | Exception | None]] = []
        try:
            ledger, revision = await self.read()
            expected, changes = {LEDGER: revision}, dict[str, bytes | None]()
            size, deadline = 0, time.monotonic() + MAX_BATCH_SECONDS
            for order in self._orders[:most]:
                try:
                    booking = order.decide(ledger)
                except Exception as error:
                    batch.append((order, error))
                else:
                    value = None if booking is None else msgspec.json.encode(booking)
                    size += len(value or b"")
                    if changes and size > MAX_BATCH_BYTES:
                        break
                    booked = planning.minus(ledger.booked, order.held)
                    booked = planning.plus(booked, booking.held if booking else NOTHING)
                    ledger = replace(ledger, booked=booked)
                    expected |= order.turn.condition
                    changes[order.turn.key] = value
                    batch.append((order, booking))
                if time.monotonic() > deadline:
                    break
            whole = changes | {LEDGER: msgspec.json.encode(ledger)}
            if changes and not await self._store.commit(expected, whole):
                await self._find_conflict(revision, [order for order, _ in batch])
                return
        except (StoreError, StoreRefused) as error:
            if isinstance(error, StoreRefused) and len(batch) > 1:
                # One order may be to blame, and the others must not fail with it.
                self._most = len(batch) // 2
                return
            # It may have been written, so each must start again from what is stored.
            for order in [order for order, _ in batch] or self._orders:
                order.end(error)
            return
        for order, outcome in batch:
            order.end(outcome)

    async def _find_conflict(self, revision: int, orders: list[_Order]) -> None:
        if (await self.read())[1] != revision:
            await asyncio.sleep(random.uniform(0, 0.005))
            return
        for order in orders:
            try:
                await order.turn.check()
            except StoreError as error:
                order.end(error)

    async def mark(self, platform: str, *, is_drained: bool) -> bool:
        """Marks a platform as drained or not. Returns False if it was so already."""
        while True:
            ledger, revision = await self.read()
            if (platform in ledger.drained) == is_drained:
                return False
            value = msgspec.json.encode(replace(ledger, drained=ledger.drained ^ {platform}))
            if await self._store.commit({LEDGER: revision}, {LEDGER: value}):
                return True
