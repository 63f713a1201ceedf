"""This provider's side of a service: its bids, and the parts that it holds for peers."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from ipaddress import ip_network
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from flowsig.runtime.settings import Settings
from svcbrokerd import planning
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import Infeasible, Segment, Solution, Undecided
from svcbrokerd.observing import conditions
from svcbrokerd.providers import borders, chains, guards, policy
from svcbrokerd.providers import messages as m
from svcbrokerd.providers.addresses import PeerSources
from svcbrokerd.providers.links import Links
from svcbrokerd.store import PeerStore
from svcbrokerd.store.records import Booking, Purpose

HELD = "providers/1/held/"
GRACE = 1.0
"""Seconds past a lease in which another broker of this domain may still note a confirmation."""

log = logging.getLogger(__name__)


class Holding(msgspec.Struct, frozen=True):
    """The record of a part that is held for a peer.

    Its key is HELD, the peer's id, "@" and the peer.
    """

    bandwidth: float
    cycles: float
    entry: str
    exit: str
    """The providers ahead of the part and behind it."""
    expires: float
    """When the lease ends, in seconds since 1970."""
    is_confirmed: bool = False
    witness: str = ""
    """Whom to ask after the lease whether all were confirmed; empty once that is known."""
    fallback: str | None = None
    """During a change: the revision to go back to when the lease ends."""

    @classmethod
    def of(cls, segment: Segment, expires: float) -> Holding:
        sizes = segment.bandwidth, sum(policy.demands(segment))
        return cls(*sizes, segment.entry.provider, segment.exit.provider, expires)


class PartHost:
    def __init__(
        self, own: Settings, domain: Bookings, peer_store: PeerStore, links: Links
    ) -> None:
        self._peers, self._lease = own.peers, own.svcbrokerd.lease
        self._domain, self._peer_store, self._links = domain, peer_store, links
        self.policy = policy.Policy(own)
        self._quotas: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._planning: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._known: dict[str, Holding] = {}
        """A copy of the holdings, so that a sweep reads nothing. It may lag."""

    async def follow(self) -> None:
        """Keeps the copy up to date, until it is cancelled."""
        async for entries, is_whole in self._peer_store.watch(HELD):
            if is_whole:
                self._known.clear()
            for key, entry in entries.items():
                self._known.pop(key.removeprefix(HELD), None)
                if entry is not None:
                    self._known[key.removeprefix(HELD)] = _decode(entry.value)

    async def reach(self, destination: str) -> m.Reach:
        try:
            wanted = ip_network(destination)
        except ValueError as error:
            raise Infeasible("end-point", str(error)) from None
        platforms = (await self._domain.view()).platforms.values()
        nics = [nic for each in platforms for nic in each.attachments]
        lengths = (
            prefix.prefixlen
            for prefix in map(ip_network, {each for nic in nics for each in nic.prefixes})
            if prefix.prefixlen <= wanted.prefixlen and wanted.network_address in prefix
        )
        borders = {each.name for nic in nics for each in nic.providers}
        return m.Reach(max(lengths, default=None), tuple(sorted(borders)))

    async def bids(
        self, asker: str, whole: Segment, ranges: Sequence[m.Range], instead_of: str = ""
    ) -> list[m.Bid | Infeasible]:
        """Bids for sub-chains, and books nothing. The asker is a peer, or this provider itself.

        What the booking `instead_of` holds is counted as free.
        """
        peer = None if asker == self._domain.provider else self._peers[asker]
        whole = guards.readable(peer, guards.checked(whole)) if peer else whole
        view = await self._domain.view(instead_of)
        held = await self._held_for(asker, instead_of) if peer else []
        sources = self._sources(asker) if peer else None
        found: dict[int, m.Bid | Infeasible] = {}
        solved: dict[int, tuple[Segment, Solution]] = {}
        for at, (start, end) in enumerate(ranges):
            try:
                segment = chains.piece(whole, start, end)
                if peer and sources:
                    segment = guards.allowed(peer, sources, segment)
                    self._check_quota(asker, held, segment)
                solved[at] = segment, planning.solve(view, segment)
            except Infeasible as error:
                found[at] = error
            # However many requests it has, an asker gets one plan in each turn of the loop.
            async with self._planning[asker]:
                await asyncio.sleep(0)
        prices = await self.policy.prices(asker, view, list(solved.values()))
        for (at, (_, solution)), price in zip(solved.items(), prices, strict=True):
            found[at] = _declined() if price is None else m.Bid(price, solution.part.delay)
        return [found[at] for at in range(len(ranges))]

    def _sources(self, peer: str) -> PeerSources:
        return PeerSources(peer, self._peers, self._domain.registry.known.values())

    async def _held_for(self, peer: str, without: str = "") -> list[Holding]:
        return [
            _decode(note)
            for key, note in (await self._peer_store.items(HELD)).items()
            if key.partition("@")[2] == peer and key != HELD + without
        ]

    def _check_quota(
        self, name: str, others: list[Holding], segment: Segment, own: Holding | None = None
    ) -> None:
        """Checks a peer's quota.

        A running part may keep what it has, though the quota was lowered.
        """
        peer, new = self._peers[name], Holding.of(segment, 0)
        bandwidth = new.bandwidth + sum(each.bandwidth for each in others)
        cycles = new.cycles + sum(each.cycles for each in others)
        for key, grows, wanted, most in (
            ("max-services", not own, len(others) + 1, peer.max_services),
            (
                "max-bandwidth",
                not own or new.bandwidth > own.bandwidth,
                bandwidth,
                peer.max_bandwidth,
            ),
            ("max-cycles", not own or new.cycles > own.cycles, cycles, peer.max_cycles),
        ):
            if grows and wanted > most:
                raise Infeasible("quota", f"it would exceed its {key}, {most:g}")

    def _turn(self, booking: str) -> asyncio.Lock:
        return self._locks.setdefault(booking, asyncio.Lock())

    async def _holding(self, booking: str) -> Holding | None:
        note = await self._peer_store.get(HELD + booking)
        return None if note is None else _decode(note)

    async def _note(self, booking: str, holding: Holding) -> None:
        await self._peer_store.put(HELD + booking, msgspec.json.encode(holding))
        self._known[booking] = holding

    async def _leased(self, booking: str) -> Holding:
        holding = await self._holding(booking)
        if holding is None or (not holding.is_confirmed and holding.expires <= time.time()):
            raise Infeasible("lease", "there is no such reservation")
        return holding

    async def reserve(self, peer: str, request: m.Reserve) -> m.Reserved:
        booking, segment = f"{request.booking}@{peer}", guards.checked(request.segment)
        segment = guards.allowed(self._peers[peer], self._sources(peer), segment)
        lease = min(request.lease, self._lease)
        async with self._turn(booking):
            if await self._holding(booking):
                raise Infeasible("lease", "the id is in use")
            async with self._quotas[peer]:
                self._check_quota(peer, await self._held_for(peer), segment)
                await self._note(booking, Holding.of(segment, time.time() + lease))
            try:
                # A tenant of its own, so that a peer can pose as none of ours.
                solution = await self._domain.reserve(
                    booking, f"provider-{peer}", segment, lease, request.booking[:12]
                )
                price = await self.price(peer, segment, solution, booking)
                if price > request.price * (1 + 1e-9):
                    raise Infeasible("price", f"it costs {price:g} now, not {request.price:g}")
                entry_terms, exit_terms = [
                    await borders.terms_of(
                        self._domain, solution, self._peers.get(end.provider), at_exit=is_exit
                    )
                    if end.provider
                    else None
                    for end, is_exit in ((segment.entry, False), (segment.exit, True))
                ]
            except Infeasible:
                await self._let_go(booking)
                raise
        exit = solution.exit_address if segment.exit.provider else ""
        return m.Reserved(
            m.Bid(price, solution.part.delay),
            solution.entry_address,
            exit,
            confines=True,
            entry_terms=entry_terms,
            exit_terms=exit_terms,
        )

    async def price(self, asker: str, segment: Segment, solution: Solution, booking: str) -> float:
        """Prices a part. The policy sees the domain without the booking, as it did for the bid."""
        view = await self._domain.view(booking)
        (price,) = await self.policy.prices(asker, view, [(segment, solution)])
        if price is None:
            raise _declined()
        return price

    async def build(self, peer: str, request: m.Build) -> None:
        async with self._turn(booking := f"{request.booking}@{peer}"):
            holding, view = await self._leased(booking), await self._domain.view()
            if holding.is_confirmed or bool(holding.exit) != (request.exit is not None):
                raise Infeasible("message", "it does not fit the reservation")
            for neighbour, border in ((holding.entry, request.entry), (holding.exit, request.exit)):
                if border is not None:
                    guards.allow_border(view, self._peers.get(neighbour), border)
                    if not border.own_key and self._peers.get(neighbour, self._peers[peer]).encrypt:
                        # Only the source knows whether this moves a service of an earlier release.
                        log.warning(
                            "the border to %s of part %s is not encrypted", neighbour, booking
                        )
            await self._domain.build(booking, request.entry, request.exit)

    async def confirm(self, peer: str, request: m.Confirm) -> None:
        async with self._turn(booking := f"{request.booking}@{peer}"):
            holding = await self._leased(booking)
            await self._domain.confirm(booking)
            can_ask = request.witness in self._peers and request.witness != self._domain.provider
            witness = request.witness if can_ask else ""
            await self._note(booking, replace(holding, is_confirmed=True, witness=witness))

    async def amend(self, peer: str, request: m.Amend) -> m.Reserved:
        booking, segment = f"{request.booking}@{peer}", guards.checked(request.segment)
        async with self._turn(booking):
            holding, running = await self._leased(booking), await self._domain.get(booking)
            if running is None or not holding.is_confirmed:
                raise Infeasible("lease", "there is no such part")
            layout = running.layout
            segment = guards.allowed(
                self._peers[peer], self._sources(peer), segment, layout.segment
            )
            if (segment.entry, segment.exit) != (layout.segment.entry, layout.segment.exit):
                raise Infeasible("end-point", "a part keeps its ends")
            if not request.is_dry and request.revision == layout.purpose.revision:
                raise Infeasible("lease", "the revision is in use")
            solution = await self._domain.plan_update(running, segment)
            price = await self.price(peer, segment, solution, booking)
            async with self._quotas[peer]:
                self._check_quota(peer, await self._held_for(peer, booking), segment, holding)
                if request.is_dry:
                    return m.Reserved(m.Bid(price, solution.part.delay), "", "", confines=True)
                new = Holding.of(segment, time.time() + min(request.lease, self._lease))
                either = replace(
                    new,
                    bandwidth=max(new.bandwidth, holding.bandwidth),
                    cycles=max(new.cycles, holding.cycles),
                    is_confirmed=True,
                    fallback=layout.purpose.revision,
                )
                await self._note(booking, either)
            solution = await self._domain.prepare(
                booking, segment, Purpose(revision=request.revision)
            )
        return m.Reserved(m.Bid(price, solution.part.delay), "", "", confines=True)

    async def apply(self, peer: str, request: m.Apply) -> None:
        async with self._turn(booking := f"{request.booking}@{peer}"):
            holding = await self._leased(booking)
            if holding.fallback is None or holding.expires <= time.time():
                raise Infeasible("lease", "no change is prepared")
            await self._domain.apply(booking, request.revision)

    async def conclude(self, peer: str, request: m.Conclude) -> m.Concluded:
        async with self._turn(booking := f"{request.booking}@{peer}"):
            holding = await self._holding(booking)
            if holding is None or not holding.is_confirmed:
                return m.Concluded(conditions.ABSENT, False)
            return await self._conclude(booking, holding, request.revision)

    async def _conclude(self, booking: str, holding: Holding, revision: str) -> m.Concluded:
        running, has_changed = await self._domain.conclude(booking, revision)
        if running is None:
            await self._let_go(booking)
        elif holding.fallback is not None:
            await self.take_back(booking, running)
        condition = self._domain.observer.of_booking(booking, running)
        return m.Concluded(conditions.state_of_part(running, condition), has_changed)

    async def take_back(self, booking: str, running: Booking) -> None:
        """Counts a part that runs against its peer's quota."""
        await self._note(booking, replace(Holding.of(running.layout.segment, 0), is_confirmed=True))

    async def release(self, peer: str, request: m.Release) -> None:
        async with self._turn(booking := f"{request.booking}@{peer}"):
            if await self._holding(booking) or await self._domain.get(booking):
                await self._let_go(booking)

    async def _let_go(self, booking: str) -> None:
        # If a platform has yet to let go, the reconciler goes on.
        with contextlib.suppress(Undecided):
            await self._domain.release(booking)
        await self._peer_store.delete(HELD + booking)
        self._known.pop(booking, None)

    async def standing(self, request: m.Inquire) -> m.Standing:
        """Says whether a part is confirmed. Only the providers of a service know its id."""
        holding = await self._holding(f"{request.booking}@{request.origin}")
        return m.Standing(False if holding is None else holding.is_confirmed or None)

    async def sweep(self) -> None:
        """Lets go of what a peer has left half done, and of all that an evicted one holds."""
        due, now, observer = [], time.time(), self._domain.observer
        evicted = {name for name, peer in self._peers.items() if not peer.max_services}
        for booking, holding in self._known.items():
            is_over = holding.expires + GRACE < now
            if evicted and booking.partition("@")[2] in evicted:
                due.append(self._settle(booking, holding, is_evicted=True))
            elif is_over and (not holding.is_confirmed or holding.witness):
                due.append(self._settle(booking, holding, is_evicted=False))
            elif is_over and (holding.fallback is not None or observer.is_missing(booking)):
                due.append(self._go_back(booking, holding))
        await asyncio.gather(*due)

    async def _go_back(self, booking: str, holding: Holding) -> None:
        """Undoes a change that was never concluded, or forgets a part that has gone."""
        async with self._turn(booking):
            if await self._holding(booking) != holding:
                return
            if holding.fallback is not None:
                log.warning("the change to the part %s was not concluded: it is undone", booking)
                await self._conclude(booking, holding, holding.fallback)
            elif not await self._domain.get(booking):
                await self._let_go(booking)

    async def _settle(self, booking: str, holding: Holding, *, is_evicted: bool) -> None:
        number, _, origin = booking.partition("@")
        stands: bool | None = False
        if holding.is_confirmed and not is_evicted:
            stands = None
            with contextlib.suppress(Infeasible):
                question = m.Inquire(origin, number)
                stands = (await self._links.call(holding.witness, question, m.Standing)).confirmed
        async with self._turn(booking):
            if stands is None or await self._holding(booking) != holding:
                return
            if stands:
                await self._note(booking, replace(holding, witness=""))
            else:
                why = "it may hold none" if is_evicted else "the service was never completed"
                log.warning("the part %s of %s is released: %s", number[:12], origin, why)
                await self._let_go(booking)


def _decode(note: bytes) -> Holding:
    return msgspec.json.decode(note, type=Holding)


def _declined() -> Infeasible:
    return Infeasible("policy", "the policy declines it")
