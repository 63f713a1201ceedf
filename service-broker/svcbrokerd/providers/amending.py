"""Changes a running service in all of its providers, or in none. The path stays.

1. Each provider books room for the new revision beside the old. No packet notices.
2. One after the other, each runs it by a hitless update.
3. Each gives the old revision up. One that does not hear of this in time goes back to it.
"""

import asyncio
import contextlib
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec.structs import replace

from flowsig.nslp.broker import Intent, Part, Plan
from flowsig.runtime.settings import Settings
from svcbrokerd import ownership, planning
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import Infeasible, PartState, Undecided
from svcbrokerd.providers import distnse, watching
from svcbrokerd.providers import messages as m
from svcbrokerd.providers.bids import Award, BidRound, Embedding
from svcbrokerd.providers.hosting import PartHost
from svcbrokerd.providers.links import PATIENCE, Links
from svcbrokerd.providers.two_phase import part_of, segments_of, together
from svcbrokerd.store import records
from svcbrokerd.store.records import Service

DRAIN_SECONDS = 0.25
"""A pause for the packets that are past a PM's new place, and have yet to reach its old one."""

_REASSIGNABLE = ("capacity", "proximity", "policy", "quota", "delay")
"""The refusals that another share-out of the PMs may get round."""


def _as_it_runs(bid_round: BidRound, parts: tuple[Part, ...]) -> Embedding:
    """Each PM stays with its provider, where its state is. A new one joins the one ahead of it."""
    earlier = {name: at for at, part in enumerate(parts) for name in part.pms}
    places = list(accumulate((earlier.get(pm.name, 0) for pm in bid_round.whole.chain), max))
    inner = (bisect_left(places, at) for at in range(1, len(parts)))
    cuts = [0, *(min(max(cut, bid_round.head), bid_round.tail) for cut in inner), bid_round.length]
    hops = bid_round.hops(tuple(each.provider for each in parts))
    bids = (m.Bid(each.price, each.delay) for each in parts)
    return bid_round.in_time(tuple(map(Award, hops, pairwise(cuts), bids)))


def _in_order(old: Sequence[Part], new: Sequence[Part]) -> list[tuple[str, bool]]:
    """The providers in the order of their updates, each with whether it hands a PM over.

    A PM starts in its new provider before it ends in its old one, so that no packet gets past it.
    Apart from that, those that lose a PM go last, and later providers before earlier ones.
    """
    heirs = {name: each.provider for each in new for name in each.pms}
    waiting = {
        each.provider: {heirs[name] for name in each.pms if name in heirs} - {each.provider}
        for each in reversed(old)
    }
    ranks = {
        was.provider: (not set(was.pms) <= set(now.pms), set(now.pms) <= set(was.pms))
        for was, now in zip(old, new, strict=True)
    }
    order = []
    while waiting:
        ready = [name for name, firsts in waiting.items() if firsts.isdisjoint(waiting)]
        if not ready:
            cause = f"{' and '.join(sorted(waiting))} would swap PMs, and packets could miss one"
            raise Infeasible("order", f"{cause}; move one PM at a time")
        chosen = min(ready, key=ranks.__getitem__)
        order.append((chosen, bool(waiting.pop(chosen))))
    return order


class Amender:
    def __init__(self, own: Settings, domain: Bookings, links: Links, host: PartHost) -> None:
        self._lease = own.svcbrokerd.lease
        self._domain, self._links, self._host = domain, links, host

    async def verify(self, record: Service) -> tuple[dict[str, PartState], bool]:
        """Has each peer run the acknowledged revision.

        Returns their states, and whether any had not.
        """
        request = m.Conclude(records.part_id(record.attempt), record.revision)

        async def ask(peer: str) -> m.Concluded:
            try:
                return await self._links.call(peer, request, m.Concluded, self._lease)
            except Infeasible as error:
                if not watching.is_unknown_request(error):
                    raise
                return m.Concluded(PartState("active"), False)

        replies: list[m.Concluded] = await together(map(ask, record.peers))
        states = {peer: each.state for peer, each in zip(record.peers, replies, strict=True)}
        return states, any(each.has_changed for each in replies)

    async def change(self, intent: Intent, record: Service, revision: str) -> Plan:
        """Changes the service everywhere. If it raises Infeasible, nothing has changed."""
        try:
            plan = await self.prepare(intent, record, revision)
        except Infeasible:
            # A peer that cannot be told gives the room back when its lease ends.
            with contextlib.suppress(Infeasible):
                await self._conclude(record, record.revision)
            raise
        try:
            await self._apply(record, plan, revision)
        except (Infeasible, Undecided) as error:
            try:
                await self._conclude(record, record.revision)
            except Infeasible:
                raise Undecided(f"{error}; the broker goes back to the earlier intent") from None
            raise
        try:
            await self._conclude(record, revision)
        except Infeasible as error:
            raise Undecided(f"{error}; the broker goes back to the earlier intent") from None
        return plan

    async def prepare(self, intent: Intent, record: Service, revision: str | None) -> Plan:
        """Plans a change with every provider, and books it. Without a revision it books nothing."""
        assert record.plan is not None
        parts = record.plan.parts
        whole = replace(planning.segment_of(intent), expectations=())
        bid_round = BidRound(self._domain.provider, whole, self._host, self._links, record.attempt)
        path = tuple(each.provider for each in parts)
        reasons = [f"the path {' -> '.join(path)} stays, so that no packet is lost"]
        try:
            try:
                embedding = _as_it_runs(bid_round, parts)
                return await self._book(intent, record, revision, bid_round, embedding, reasons)
            except Infeasible as error:
                if error.constraint not in _REASSIGNABLE:
                    raise
                reasons.append(f"the PMs are shared out anew: {error}")
                try:
                    embedding, _ = await distnse.choose(bid_round, [path])
                except Infeasible:
                    raise error from None
            return await self._book(intent, record, revision, bid_round, embedding, reasons)
        except Infeasible as error:
            if error.constraint not in (*_REASSIGNABLE, "bandwidth"):
                raise
            hint = "a change keeps the service's path, so for another, delete it and send it again"
            raise Infeasible(error.constraint, f"{error}; {hint}") from None

    async def _book(
        self,
        intent: Intent,
        record: Service,
        revision: str | None,
        bid_round: BidRound,
        embedding: Embedding,
        reasons: list[str],
    ) -> Plan:
        domain, attempt = self._domain, record.attempt
        first, *others = segments_of(bid_round.whole, embedding)

        async def ask(peer: str, request: m.Amend) -> Part:
            try:
                reply = await self._links.call(peer, request, m.Reserved, 2 * PATIENCE)
            except Infeasible as error:
                if not watching.is_unknown_request(error):
                    raise
                cause = f"the broker of {peer} must be upgraded to change a running service"
                raise Infeasible("version", f"{cause}; or delete it and send it again") from None
            return part_of(peer, request.segment, reply.bid)

        booking = await domain.get(attempt)
        if booking is None:
            raise Infeasible("lease", "the service has no booking")
        if intent.encrypt and not (booking.exit and booking.exit.own_key):
            cause = "its border is not encrypted, and a change keeps it"
            raise Infeasible("encryption", f"{cause}; delete the service and send it again")
        own = await domain.plan_update(booking, first)
        price = await self._host.price(domain.provider, first, own, attempt)
        requests = (
            m.Amend(records.part_id(attempt), each, revision or "", self._lease, revision is None)
            for each in others
        )
        parts = replace(own.part, price=price), *await together(map(ask, record.peers, requests))
        assert record.plan is not None
        _in_order(record.plan.parts, parts)
        if revision is not None:
            purpose = ownership.purpose_of(intent, first, parts, revision)
            own = await domain.prepare(attempt, first, purpose)
        return Plan((replace(own.part, price=price), *parts[1:]), (*reasons, *own.reasons))

    async def _apply(self, record: Service, plan: Plan, revision: str) -> None:
        assert record.plan is not None
        for provider, hands_over in _in_order(record.plan.parts, plan.parts):
            if hands_over:
                await asyncio.sleep(DRAIN_SECONDS + sum(each.delay for each in plan.parts) / 1000)
            if provider == self._domain.provider:
                await self._domain.apply(record.attempt, revision)
            else:
                request = m.Apply(records.part_id(record.attempt), revision)
                await self._links.call(provider, request, m.Done, self._lease)

    async def _conclude(self, record: Service, revision: str) -> None:
        async def conclude_own() -> None:
            booking, _ = await self._domain.conclude(record.attempt, revision)
            if booking is None or booking.layout.purpose.revision != revision:
                raise Infeasible("platform", "our own part runs another revision")

        _, (states, _) = await together(
            [conclude_own(), self.verify(replace(record, revision=revision))]
        )
        for peer, state in states.items():
            if state.revision != revision:
                raise Infeasible("provider", f"{peer} runs another revision")
