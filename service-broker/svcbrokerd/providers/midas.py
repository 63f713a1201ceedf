"""MIDAS: of the providers on the traffic's path that can run the chain, the least utilised does."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Sequence
from itertools import pairwise

from svcbrokerd.domain import Infeasible
from svcbrokerd.providers.bids import BidRound, Embedding
from svcbrokerd.providers.discovery import Path
from svcbrokerd.providers.mpc import FEWEST_PARTIES, Comparisons


async def choose(
    bid_round: BidRound, path: Path, peers: Sequence[str], comparisons: Comparisons
) -> tuple[Embedding, list[str]]:
    hops, head, tail = bid_round.hops(path), bid_round.head, bid_round.tail
    reasons = [f"MIDAS: the traffic's path is {' -> '.join(path)}"]
    options = {
        name: [0, *[head] * at, *[tail] * (len(path) - 1 - at), bid_round.length]
        for at, name in enumerate(path)
    }
    ranges = zip(*map(pairwise, options.values()), strict=True)
    await asyncio.gather(*map(bid_round.ask, hops, ranges))
    feasible = {}
    for name, cuts in options.items():
        with contextlib.suppress(Infeasible):
            feasible[name] = bid_round.embedding(hops, cuts)
    free = bid_round.named((head, tail))
    if not feasible:
        embedding = bid_round.embedding(hops, await bid_round.partition(hops))
        return embedding, [*reasons, f"no one provider can run {free}: each takes what it can"]
    candidates = list(feasible)
    if head == tail:
        return feasible[candidates[0]], reasons
    if len(candidates) == 1:
        return feasible[candidates[0]], [*reasons, f"only {candidates[0]} can run {free}"]
    others = [] if path[0] in candidates else [path[0]]
    helpers = [each for each in dict.fromkeys((*path[1:], *peers)) if each not in candidates]
    others += helpers[: max(FEWEST_PARTIES - len(candidates) - len(others), 0)]
    reasons.append(f"{', '.join(candidates)} can run {free}")
    try:
        if len(candidates) + len(others) < FEWEST_PARTIES:
            raise Infeasible("comparison", "it takes a third provider to keep it private")
        started = time.perf_counter()
        winner = await comparisons.least_utilised(bid_round.session, candidates, others)
        took = 1000 * (time.perf_counter() - started)
        how = f"by MPC among {len(candidates) + len(others)} providers in {took:.1f} ms"
        reasons.append(f"{winner} is the least utilised, {how}")
    except Infeasible as error:
        lot = hashlib.sha256(repr(bid_round.whole.traffic).encode()).digest()
        winner = candidates[int.from_bytes(lot) % len(candidates)]
        reasons.append(f"{winner} is drawn by lot, and utilisation is not compared: {error}")
    return feasible[winner], reasons
