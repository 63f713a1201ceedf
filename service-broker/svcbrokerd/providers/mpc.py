"""Finds the least utilised provider by secure multi-party computation, in three rounds.

It is BGW on MPyC's Shamir sharing. A utilisation is shared as a vector with one 1, so that a
comparison is an inner product and all comparisons take one round:

1. Each candidate shares its vector. Each party shares a random mask and a zero for each candidate.
2. Each party computes shares of every candidate's rank, and reshares them to halve their degree.
3. The asker opens rank * mask + zero: 0 for the winner, and a random number for every other.

MPyC's runtime is not used: it is one to a process with fixed parties, and it stops the event loop
when a party sends something wrong.
"""

import asyncio
import hashlib
import importlib
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from itertools import accumulate, combinations
from operator import mul
from typing import Any

import msgspec

from svcbrokerd.domain import Infeasible
from svcbrokerd.providers.links import PATIENCE, Links
from svcbrokerd.providers.messages import Compare, Shares
from svcbrokerd.providers.rationing import ComparisonQuota

PRIME = 2**61 - 1
LEVELS = 101
"""Utilisation is compared in whole per cent."""
FEWEST_PARTIES = 3
MAX_WAITING = 1024
"""The most messages of one party that may wait."""
PAUSE = 60.0
"""Seconds without a comparison with a peer that has said that our ration is spent."""

_Exchange = Callable[[int, list[list[int]]], Awaitable[list[list[int]]]]


@cache
def _mpyc() -> tuple[Any, Any]:
    # Without the first, importing it parses our command line and replaces the loop policy.
    switches = {"READTHEDOCS": "True", "MPYC_NONUMPY": "1"}
    added = switches.keys() - os.environ.keys()
    os.environ.update({key: switches[key] for key in added})
    try:
        field = importlib.import_module("mpyc.finfields").GF(PRIME)
        return importlib.import_module("mpyc.thresha"), field
    finally:
        for key in added:
            del os.environ[key]


def _split(values: list[int], degree: int, parties: int) -> list[list[int]]:
    thresha, field = _mpyc()
    return list(thresha.random_split(field, values, degree, parties))


def _recombine(shares: Sequence[Sequence[int]]) -> list[int]:
    thresha, field = _mpyc()
    return [each % PRIME for each in thresha.recombine(field, list(enumerate(shares, 1)))]


def _unpack(party: str, data: bytes, count: int) -> list[int]:
    field = _mpyc()[1]
    if len(data) != count * field.byte_length:
        raise Infeasible("comparison", f"{party} sent the wrong number of shares")
    return list(field.from_bytes(data))


async def _masked_ranks(
    level: int | None, candidates: int, parties: int, exchange: _Exchange
) -> list[int]:
    """Returns one party's shares of the masked ranks.

    Of equals, the earlier candidate ranks first.
    """
    degree = (parties - 1) // 2
    vector = [] if level is None else [int(each == level) for each in range(LEVELS)]
    masks = [secrets.randbelow(PRIME) for _ in range(candidates)]
    zeros = _split([0] * candidates, 2 * degree, parties)
    dealt = zip(zeros, _split(masks + vector, degree, parties), strict=True)
    heard = await exchange(1, [one + other for one, other in dealt])
    sums = [sum(each[at] for each in heard) for at in range(2 * candidates)]
    vectors = [each[2 * candidates :] for each in heard[:candidates]]
    above = [[1 - each for each in accumulate(shares)] for shares in vectors]
    ranks = [0] * candidates
    for earlier, later in combinations(range(candidates), 2):
        later_wins = sum(map(mul, vectors[later], above[earlier]))
        ranks[earlier] += later_wins
        ranks[later] += 1 - later_wins
    ranks = _recombine(await exchange(2, _split([each % PRIME for each in ranks], degree, parties)))
    return [(rank * sums[candidates + at] + sums[at]) % PRIME for at, rank in enumerate(ranks)]


class Comparisons:
    def __init__(
        self,
        provider: str,
        address: str,
        links: Links,
        rations: ComparisonQuota,
        utilisation: Callable[[], Awaitable[float]],
    ) -> None:
        self._provider, self._address = provider, address
        self._links, self._utilisation = links, utilisation
        self._rations = rations
        self._paused_until: dict[str, float] = {}
        self._boxes: defaultdict[str, dict[tuple[str, int], asyncio.Future[bytes | None]]]
        self._boxes = defaultdict(dict)
        _mpyc()

    async def least_utilised(
        self, session: str, candidates: Sequence[str], others: Sequence[str]
    ) -> str:
        """The candidates have bid in this session, and `others` take part with no input.

        This provider is among the one or the other.
        """
        for name in candidates:
            if time.monotonic() < self._paused_until.get(name, 0):
                # A try would use up our rations at the others, and leave them waiting.
                raise self._spent(name)
        names = [*candidates, *others]
        parties = [
            (name, self._address if name == self._provider else await self._links.address_of(name))
            for name in names
        ]
        request = Compare(session, tuple(parties), len(candidates))
        tasks = [self._links.start(self._ask(name, request)) for name in names]
        try:
            replies = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        pairs = zip(names, replies, strict=True)
        opened = _recombine([_unpack(name, each.shares, len(candidates)) for name, each in pairs])
        if opened.count(0) != 1:
            raise Infeasible("comparison", "a party has not kept to the protocol")
        return candidates[opened.index(0)]

    async def _ask(self, name: str, request: Compare) -> Shares:
        if name == self._provider:
            return await self.take_part(name, request)
        try:
            return await self._links.call(name, request, Shares, 2 * PATIENCE)
        except Infeasible as error:
            if error.constraint != "ration":
                raise
            self._paused_until[name] = time.monotonic() + PAUSE
            raise self._spent(name) from None

    def _spent(self, name: str) -> Infeasible:
        key = f"`max-comparisons` in its [peer {self._provider}]"
        return Infeasible("ration", f"{name} allows no more comparisons for now ({key})")

    async def take_part(self, asker: str, request: Compare) -> Shares:
        names, candidates = [name for name, _ in request.parties], request.candidates
        if not max(FEWEST_PARTIES, candidates) <= len(set(names)) == len(names):
            raise Infeasible("comparison", f"it takes {FEWEST_PARTIES} different parties")
        if not {asker, self._provider} <= set(names):
            raise Infeasible("comparison", "the asker and the asked must both be parties")
        # Parties that were told different things never hear each other.
        session = hashlib.sha256(msgspec.json.encode((asker, request))).hexdigest()[:32]
        own, field = names.index(self._provider), _mpyc()[1]
        # A party with no input has nothing to give away.
        if own < candidates and asker != self._provider:
            await self._rations.spend(asker, request.session)

        async def exchange(round: int, dealt: list[list[int]]) -> list[list[int]]:
            for at, (name, address) in enumerate(request.parties):
                if at != own:
                    shares = Shares(session, round, field.to_bytes(dealt[at]))
                    await self._links.tell(name, address, shares)
            heard = []
            for at, name in enumerate(names):
                count = candidates if round == 2 else 2 * candidates + LEVELS * (at < candidates)
                heard.append(
                    dealt[own] if at == own else await self._hear(name, session, round, count)
                )
            return heard

        level = round(await self._utilisation() * (LEVELS - 1)) if own < candidates else None
        ranks = await _masked_ranks(level, candidates, len(names), exchange)
        return Shares(session, 3, field.to_bytes(ranks))

    def deliver(self, party: str, shares: Shares) -> None:
        box = self._box(party, shares.session, shares.round)
        if not box.done():
            box.set_result(shares.shares)

    async def _hear(self, party: str, session: str, round: int, count: int) -> list[int]:
        try:
            data = await self._box(party, session, round)
        finally:
            self._boxes[party].pop((session, round), None)
        if data is None:
            raise Infeasible("comparison", f"{party} sent no shares in time")
        return _unpack(party, data, count)

    def _box(self, party: str, session: str, round: int) -> asyncio.Future[bytes | None]:
        """Returns the future for one party's shares, which may come before their request does."""
        boxes, key = self._boxes[party], (session, round)
        if key not in boxes:
            if len(boxes) >= MAX_WAITING:
                raise Infeasible("busy", f"too many comparisons with {party} are under way")
            loop = asyncio.get_running_loop()
            boxes[key] = loop.create_future()
            loop.call_later(PATIENCE, self._expire, party, key)
        return boxes[key]

    def _expire(self, party: str, key: tuple[str, int]) -> None:
        box = self._boxes[party].pop(key, None)
        if box is not None and not box.done():
            box.set_result(None)
