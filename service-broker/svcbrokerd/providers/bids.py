"""Collects the providers' bids for one request."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from svcbrokerd.domain import End, Infeasible, Segment
from svcbrokerd.providers import chains
from svcbrokerd.providers.discovery import Path
from svcbrokerd.providers.hosting import PartHost
from svcbrokerd.providers.links import PATIENCE, Links, Unreachable
from svcbrokerd.providers.messages import MAX_RANGES, Ask, Bid, Bids, Range
from svcbrokerd.store import records


class Hop(NamedTuple):
    provider: str
    entry: End
    exit: End


class Award(NamedTuple):
    """A sub-chain, and the provider that gets it."""

    hop: Hop
    range: Range
    bid: Bid


Embedding = tuple[Award, ...]


def price_of(embedding: Embedding) -> float:
    return sum(each.bid.price for each in embedding)


def delay_of(embedding: Embedding) -> float:
    return sum(each.bid.delay for each in embedding)


class BidRound:
    """Asks providers for bids, and remembers them.

    `whole` is the service as one segment, from its source to its destination. What the attempt
    `instead_of` holds is counted as free.
    """

    def __init__(
        self, provider: str, whole: Segment, host: PartHost, links: Links, instead_of: str = ""
    ) -> None:
        self._instead_of = instead_of
        self._provider, self.whole, self._host, self._links = provider, whole, host, links
        self.session = secrets.token_hex(16)
        self.length = len(whole.chain)
        self.head, self.tail = chains.pinned(whole.chain)
        if self.head > self.tail:
            early, late = whole.chain[self.tail].name, whole.chain[self.head - 1].name
            cause = f"{early} must be in the last provider, but {late}, after it, in the first"
            raise Infeasible("proximity", cause)
        self._veiled = chains.veiled(whole.chain)
        self._answers: defaultdict[Hop, dict[Range, Bid | Infeasible]] = defaultdict(dict)
        self._turns: defaultdict[Hop, asyncio.Lock] = defaultdict(asyncio.Lock)

    def hops(self, path: Path) -> list[Hop]:
        entries = [self.whole.entry, *(End(provider=each) for each in path[:-1])]
        exits = [*(End(provider=each) for each in path[1:]), self.whole.exit]
        return list(map(Hop, path, entries, exits))

    async def ask(self, hop: Hop, ranges: Iterable[Range]) -> dict[Range, Bid | Infeasible]:
        wanted, known = list(dict.fromkeys(ranges)), self._answers[hop]
        async with self._turns[hop]:
            new = [each for each in wanted if each not in known]
            for start in range(0, len(new), MAX_RANGES):
                batch = new[start : start + MAX_RANGES]
                try:
                    known.update(zip(batch, await self._fetch(hop, batch), strict=True))
                except Infeasible as error:
                    known.update(dict.fromkeys(batch, error))
        return {each: known[each] for each in wanted}

    async def _fetch(self, hop: Hop, ranges: list[Range]) -> Sequence[Bid | Infeasible]:
        name, segment = hop.provider, replace(self.whole, entry=hop.entry, exit=hop.exit)
        if name == self._provider:
            return await self._host.bids(name, segment, ranges, self._instead_of)
        instead_of = records.part_id(self._instead_of) if self._instead_of else None
        veiled = replace(segment, chain=self._veiled, confined_to=())
        request = Ask(veiled, tuple(ranges), instead_of, self.session)
        bids = (await self._links.call(name, request, Bids, 2 * PATIENCE)).bids
        if len(bids) != len(ranges):
            raise Unreachable(name, "its answer does not fit the question")
        hints = {
            "prefixes": f"the source must be within `prefixes` in its [peer {self._provider}], "
            "and be no one else's",
            "version": "it has a platform to upgrade first",
        }
        return [
            Infeasible(bid, f"{name} refuses {self.named(asked)}: {hints.get(bid, bid)}")
            if isinstance(bid, str)
            else bid
            for asked, bid in zip(ranges, bids, strict=True)
        ]

    def named(self, range: Range) -> str:
        return ", ".join(pm.name for pm in self.whole.chain[slice(*range)]) or "to forward"

    def embedding(self, hops: Sequence[Hop], cuts: Sequence[int]) -> Embedding:
        """Builds an embedding from the bids, in which hop N gets the PMs from cut N to the next.

        Raises Infeasible if a bid is missing or the delay is too long.
        """
        awards = []
        for hop, range in zip(hops, pairwise(cuts), strict=True):
            bid = self._answers[hop][range]
            if isinstance(bid, Infeasible):
                raise bid
            awards.append(Award(hop, range, bid))
        return self.in_time(tuple(awards))

    def in_time(self, embedding: Embedding) -> Embedding:
        most, delay = self.whole.most_delay, delay_of(embedding)
        if most is not None and delay > most + 1e-9:
            path = " -> ".join(each.hop.provider for each in embedding)
            raise Infeasible("delay", f"{path} takes {delay:g} ms, more than {most:g}")
        return embedding

    async def partition(self, hops: Sequence[Hop]) -> list[int]:
        """Each provider in turn takes as many PMs as it can, and the last is asked for the rest."""
        cuts = [0]
        for hop in hops[:-1]:
            start = cuts[-1]
            ends = range(max(start, self.head), self.tail + 1)
            bids = await self.ask(hop, ((start, end) for end in ends))
            taken = [end for (_, end), bid in bids.items() if isinstance(bid, Bid)]
            cuts.append(max(taken, default=ends[0]))
        await self.ask(hops[-1], [(cuts[-1], self.length)])
        return [*cuts, self.length]
