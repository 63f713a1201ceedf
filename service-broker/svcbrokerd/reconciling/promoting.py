"""Has a living replica take over the services of a head that is lost, whoever has set them up."""

import asyncio
import logging
import time
from functools import partial

from flowsig.nslp import uni
from flowsig.nslp.broker_api import HEARTBEAT
from svcbrokerd.booking.steps import words_of
from svcbrokerd.booking.uni_client import Heads
from svcbrokerd.observing.registry import Registry
from svcbrokerd.store.locks import RecordLock, RecordLocks

PREFIX = "promotions/"
TIMEOUT_MS = 3000
FIRST_RETRY, MAX_RETRY = 2.0, 30.0

log = logging.getLogger(__name__)


class Promoter:
    """One broker at a time acts for a lost head. Its claim lasts as long as its lease in etcd.

    So a broker that is cut off from etcd's majority promotes nobody.
    """

    def __init__(self, work: RecordLocks, registry: Registry, heads: Heads) -> None:
        self._work, self._registry, self._heads = work, registry, heads
        self._retries: dict[str, tuple[float, float]] = {}
        """For each lost head that has been tried, when to try again, and the pause until then."""

    def due(self) -> list[str]:
        """Names the lost heads for which a replica should be asked now."""
        lost, now = self._registry.lost, time.monotonic()
        orphaned = lost and lost.intersection(
            head
            for name, reports in self._registry.reports.platforms.items()
            if name not in lost
            for head in reports.heir_of
        )
        self._retries = {head: each for head, each in self._retries.items() if head in orphaned}
        return [head for head in orphaned if self._retries.get(head, (now,))[0] <= now]

    async def promote(self, head: str) -> None:
        pause = min(2 * self._retries[head][1], MAX_RETRY) if head in self._retries else FIRST_RETRY
        try:
            await self._work.on(PREFIX + head, partial(self._ask_replicas, head))
        finally:
            self._retries[head] = time.monotonic() + pause, pause

    def _is_heir(self, name: str, head: str) -> bool:
        registry = self._registry
        reports = registry.reports.platforms.get(name)
        is_alive = head in registry.lost and name not in registry.lost
        return is_alive and reports is not None and head in reports.heir_of

    async def _ask_replicas(self, head: str, claim: RecordLock) -> None:
        """Asks each in turn, since the head's services may have different replicas."""
        registry, claim.due = self._registry, None
        for name in filter(lambda each: self._is_heir(each, head), sorted(registry.known)):
            await claim.check()
            alive = tuple(sorted(registry.known.keys() - registry.lost))
            request = uni.PromoteRequest(platform=head, alive=alive, timeout_ms=TIMEOUT_MS)
            reply = await self._heads.send(registry.known[name], request)
            if reply.outcome is uni.Outcome.DONE:
                log.warning("%s is promoted in the place of %s", name, head)
                # All brokers hear of it before the claim ends, and so find nothing left to do.
                await asyncio.sleep(3 * HEARTBEAT)
            elif not reply.ok and head not in self._retries:
                log.warning("%s does not take over from %s: %s", name, head, words_of(reply))
