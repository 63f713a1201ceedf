"""Limits how often a peer may compare against our utilisation.

An asker that makes its own input up halves the range with each comparison, so seven give it all.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from flowsig.runtime.settings import PeerSection
from svcbrokerd.domain import Infeasible
from svcbrokerd.store import PeerStore

COMPARED = "providers/1/compared/"
"""The key of each peer's comparison times, so that a restart or another broker gives it no more."""
PERIOD = 24 * 3600.0
BID_SECONDS = 30.0
"""For so long after a bid, a comparison may follow it."""
MAX_BIDS = 4096
"""The most bids that are remembered for one peer."""


class ComparisonQuota:
    def __init__(self, peers: Mapping[str, PeerSection], peer_store: PeerStore) -> None:
        self._peers, self._peer_store = peers, peer_store
        self._bids: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def note_bid(self, peer: str, session: str) -> None:
        bids = self._bids[peer]
        bids[session] = time.monotonic() + BID_SECONDS
        if len(bids) > MAX_BIDS:
            del bids[next(iter(bids))]

    async def spend(self, peer: str, session: str) -> None:
        """Counts one comparison against a peer's quota. Raises Infeasible if it may not have it."""
        if self._bids[peer].pop(session, 0) < time.monotonic():
            raise Infeasible("comparison", "we have made no bid for this request")
        async with self._turns[peer]:
            note, now = await self._peer_store.get(COMPARED + peer), time.time()
            times = msgspec.json.decode(note or b"[]", type=list[float])
            recent, most = (
                [at for at in times if at > now - PERIOD],
                self._peers[peer].max_comparisons,
            )
            if len(recent) >= most:
                raise Infeasible("ration", f"it has had its max-comparisons, {most} in 24 hours")
            await self._peer_store.put(COMPARED + peer, msgspec.json.encode([*recent, now]))
