"""DistNSE: the providers of every path bid for sub-chains, and the cheapest embedding wins."""

import asyncio
from collections.abc import Sequence
from itertools import combinations_with_replacement

from svcbrokerd.domain import Infeasible
from svcbrokerd.providers.bids import Award, BidRound, Embedding, Hop, delay_of, price_of
from svcbrokerd.providers.discovery import Path
from svcbrokerd.providers.messages import Bid, Range

SHORT_CHAIN = 4
"""With so few PMs to place, there are bids for every sub-chain."""

_MAX_KEPT = 64


async def choose(bid_round: BidRound, paths: Sequence[Path]) -> tuple[Embedding, list[str]]:
    async def attempt(path: Path) -> Embedding | Infeasible:
        try:
            return await _cheapest(bid_round, bid_round.hops(path))
        except Infeasible as error:
            return error

    outcomes = await asyncio.gather(*map(attempt, paths))
    lines = [
        f"{' -> '.join(path)} "
        + (f"fails: {each}" if isinstance(each, Infeasible) else f"costs {price_of(each):.4g}")
        for path, each in zip(paths, outcomes, strict=True)
    ]
    embeddings = [each for each in outcomes if not isinstance(each, Infeasible)]
    if not embeddings:
        assert isinstance(outcomes[0], Infeasible)
        raise Infeasible(outcomes[0].constraint, "; ".join(lines))
    return min(embeddings, key=price_of), ["DistNSE: the cheapest bids win", *lines]


async def _cheapest(bid_round: BidRound, hops: Sequence[Hop]) -> Embedding:
    head, tail, length = bid_round.head, bid_round.tail, bid_round.length
    first_fit = await bid_round.partition(hops)
    inner = range(head, tail + 1) if tail - head <= SHORT_CHAIN else {head, tail, *first_fit[1:-1]}
    cuts = sorted(inner)
    ranges: list[list[Range]] = [
        [(0, end) for end in cuts],
        *[list(combinations_with_replacement(cuts, 2))] * (len(hops) - 2),
        [(start, length) for start in cuts],
    ]
    answers = await asyncio.gather(*map(bid_round.ask, hops, ranges))
    embeddings: dict[int, list[Embedding]] = {0: [()]}
    """By the number of PMs that they place."""
    for hop, bids in zip(hops, answers, strict=True):
        longer: dict[int, list[Embedding]] = {}
        for (start, end), bid in bids.items():
            if isinstance(bid, Bid) and start in embeddings:
                award = Award(hop, (start, end), bid)
                longer.setdefault(end, []).extend((*each, award) for each in embeddings[start])
        embeddings = {placed: _unbeaten(found) for placed, found in longer.items()}
    if length not in embeddings:
        return bid_round.embedding(hops, first_fit)
    most = bid_round.whole.most_delay
    quick = (each for each in embeddings[length] if most is None or delay_of(each) <= most + 1e-9)
    return bid_round.in_time(next(quick, embeddings[length][-1]))


def _unbeaten(embeddings: list[Embedding]) -> list[Embedding]:
    """Returns the Pareto front of price and delay, from the cheapest to the quickest."""
    kept: list[Embedding] = []
    for each in sorted(embeddings, key=lambda each: (price_of(each), delay_of(each))):
        if not kept or delay_of(each) < delay_of(kept[-1]):
            kept.append(each)
    return kept if len(kept) <= _MAX_KEPT else [*kept[: _MAX_KEPT - 1], kept[-1]]
