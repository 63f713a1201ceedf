"""One broker at a time works on a record, and what one leaves undone another takes up.

A claim under `work/KEY` names the broker at work. Every write is conditional on it, so a broker
that was taken for dead can change nothing. A claim stays behind while there is more to do.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from weakref import WeakValueDictionary

import msgspec

from svcbrokerd.store import ABSENT, Store, StoreError, StoreRefused

PREFIX = "work/"
MAX_WAIT = 60.0
"""Seconds to wait for a living broker that works on the record."""
STORE_PATIENCE = 10.0

_TAKEN_OVER = "another broker has taken the work over"
_Result = TypeVar("_Result")


class _Claim(msgspec.Struct, omit_defaults=True):
    broker: str = ""
    due: float = 0.0
    """If no broker holds it, when to look at the record again, in seconds since 1970."""


class RecordLock:
    """The right to change one record."""

    def __init__(self, store: Store, key: str, revision: int) -> None:
        self._store, self.key, self.revision = store, key, revision
        self.due: float | None = 0.0
        """When the record next needs work: at once unless the step says otherwise, and None for
        never.
        """

    @property
    def condition(self) -> dict[str, int]:
        """The revision of the claim, which every write must expect."""
        return {PREFIX + self.key: self.revision}

    async def check(self) -> None:
        found = await self._store.get(PREFIX + self.key)
        if found is None or found.revision != self.revision:
            raise StoreError(_TAKEN_OVER)

    async def write(self, value: bytes | None) -> None:
        if not await self._store.commit(self.condition, {self.key: value}):
            raise StoreError(_TAKEN_OVER)


class RecordLocks:
    """Gives out the locks on records, among this broker's tasks and among brokers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def on(self, key: str, step: Callable[[RecordLock], Awaitable[_Result]]) -> _Result:
        """Runs `step` with the record's lock, and from the start again while the store fails."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            deadline = time.monotonic() + STORE_PATIENCE
            while True:
                try:
                    return await self._take_turn(key, step)
                except StoreError:
                    if time.monotonic() > deadline:
                        raise
                await asyncio.sleep(0.1)

    async def _take_turn(
        self, key: str, step: Callable[[RecordLock], Awaitable[_Result]]
    ) -> _Result:
        turn = RecordLock(self._store, key, await self._claim(PREFIX + key))
        try:
            return await step(turn)
        except (StoreError, StoreRefused, asyncio.CancelledError):
            turn.due = 0.0
            raise
        finally:
            left = None if turn.due is None else msgspec.json.encode(_Claim(due=turn.due))
            # If this fails the claim stays ours, and `due` gives it out again.
            with contextlib.suppress(StoreError, StoreRefused):
                await self._store.commit(turn.condition, {PREFIX + key: left})

    async def _claim(self, key: str) -> int:
        store, deadline = self._store, time.monotonic() + MAX_WAIT
        mine, revision = msgspec.json.encode(_Claim(store.me)), ABSENT
        while (taken := await store.commit({key: revision}, {key: mine})) is None:
            while found := await store.get(key):
                holder = msgspec.json.decode(found.value, type=_Claim).broker
                if holder in ("", store.me) or holder not in await store.brokers():
                    break
                if time.monotonic() > deadline:
                    raise StoreError("another broker is still at work on it")
                await asyncio.sleep(0.05)
            revision = found.revision if found else ABSENT
        return taken

    async def due(self) -> list[str]:
        """The records that need work now, and that nobody works on."""
        claims: Mapping[str, _Claim] = {
            key.removeprefix(PREFIX): msgspec.json.decode(entry.value, type=_Claim)
            for key, entry in (await self._store.items(PREFIX)).items()
        }
        now = time.time()
        waiting = {key: each.broker for key, each in claims.items() if each.due <= now}
        others = set(waiting.values()) - {"", self._store.me}
        if others:
            others &= await self._store.brokers()
        return [
            key
            for key, broker in waiting.items()
            if broker not in others and key not in self._locks
        ]
