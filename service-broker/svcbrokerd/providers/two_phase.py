"""Sets a service up in all of its providers, or in none. The source's broker leads."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from flowsig.nslp.broker import Intent, Part
from flowsig.runtime.settings import Settings
from svcbrokerd import ownership
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import Border, Infeasible, Segment, Solution, Undecided
from svcbrokerd.providers import borders, chains, guards
from svcbrokerd.providers import messages as m
from svcbrokerd.providers.bids import Embedding, delay_of
from svcbrokerd.providers.hosting import PartHost
from svcbrokerd.providers.links import PATIENCE, Links
from svcbrokerd.store import PeerStore, records
from svcbrokerd.store.records import Purpose

ASKED = "providers/1/asked/"
"""The key, for each attempt, of the list of peers that may hold a part of it."""
STRAY_SECONDS = 10.0
"""For so long a peer must report a part that no attempt of ours has, before it is released."""

log = logging.getLogger(__name__)


class Outbid(Infeasible):
    """Another request has taken what was bid, and nothing is held any more."""


def segments_of(whole: Segment, embedding: Embedding) -> list[Segment]:
    """Cuts the service into the providers' segments.

    Each gets its bid delay, and a share of the rest.
    """
    most = whole.most_delay
    slack = 0.0 if most is None else max(most - delay_of(embedding), 0) / len(embedding)
    return [
        replace(
            chains.piece(whole, *each.range),
            entry=each.hop.entry,
            exit=each.hop.exit,
            most_delay=None if most is None else each.bid.delay + slack,
        )
        for each in embedding
    ]


def part_of(provider: str, segment: Segment, bid: m.Bid) -> Part:
    return Part(provider, tuple(pm.name for pm in segment.chain), (), bid.delay, bid.price)


async def together(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Waits for all even if one fails, so that no release overtakes the step that it undoes."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return results


class Coordinator:
    def __init__(
        self, own: Settings, domain: Bookings, peer_store: PeerStore, links: Links, host: PartHost
    ) -> None:
        self._peers, self._lease = own.peers, own.svcbrokerd.lease
        self._domain, self._peer_store, self._links, self._host = domain, peer_store, links, host
        self._unreleased: set[str] = set()
        self._strays: dict[tuple[str, str], float] = {}

    async def set_up(
        self, intent: Intent, attempt: str, whole: Segment, embedding: Embedding, is_stored: bool
    ) -> tuple[list[Part], Solution]:
        """Returns the parts, and the solution of our own. `borders.agree` explains `is_stored`."""
        peers = [each.hop.provider for each in embedding[1:]]
        segments, booking = segments_of(whole, embedding), records.part_id(attempt)
        await self._peer_store.put(ASKED + attempt, msgspec.json.encode(peers))
        is_reserved = False
        try:
            requests = (
                m.Reserve(booking, segment, self._lease, award.bid.price)
                for segment, award in zip(segments[1:], embedding[1:], strict=True)
            )
            (own, price), *reserved = await together(
                [
                    self._reserve(intent, attempt, segments[0]),
                    *(
                        self._links.call(peer, request, m.Reserved, 2 * PATIENCE)
                        for peer, request in zip(peers, requests, strict=True)
                    ),
                ]
            )
            is_reserved = True
            for peer, segment, reply in zip(peers, segments[1:], reserved, strict=True):
                if segment.confined_to and not reply.confines and chains.may_forge(segment.chain):
                    cause = "its release cannot confine a PM to the tenant's prefixes"
                    raise Infeasible("version", f"the broker of {peer} must be upgraded: {cause}")
            others = map(part_of, peers, segments[1:], (each.bid for each in reserved))
            parts = [replace(own.part, price=price), *others]
            purpose = ownership.purpose_of(intent, segments[0], parts)
            agreed = [
                borders.agree(*sides, must_encrypt=whole.encrypt, is_stored=is_stored)
                for sides in await self._sides(peers, own, reserved)
            ]
            await self._build(attempt, peers, agreed, purpose)
            await self._confirm(attempt, peers)
        except Infeasible as error:
            is_clear = False
            with contextlib.suppress(Undecided):
                await self._domain.release(attempt)
                is_clear = not await self.remove(attempt)
            is_race = error.constraint in ("capacity", "bandwidth", "delay", "price")
            if is_clear and is_race and not is_reserved:
                raise Outbid(error.constraint, str(error)) from None
            raise
        return parts, own

    async def _reserve(
        self, intent: Intent, attempt: str, segment: Segment
    ) -> tuple[Solution, float]:
        domain = self._domain
        own = await domain.reserve(attempt, intent.tenant, segment, self._lease, intent.service)
        return own, await self._host.price(domain.provider, segment, own, attempt)

    async def _sides(
        self, peers: list[str], own: Solution, reserved: list[m.Reserved]
    ) -> list[tuple[borders.Side, borders.Side]]:
        """Returns the two sides of each border along the path."""
        terms = await borders.terms_of(self._domain, own, self._peers[peers[0]], at_exit=True)
        exits = [borders.Side(self._domain.provider, own.exit_address, terms)]
        entries = []
        for peer, each in zip(peers, reserved, strict=True):
            entries.append(borders.Side(peer, each.entry, each.entry_terms))
            exits.append(borders.Side(peer, each.exit, each.exit_terms))
        return list(zip(exits[:-1], entries, strict=True))

    async def _build(
        self, attempt: str, peers: list[str], agreed: list[tuple[Border, Border]], purpose: Purpose
    ) -> None:
        first, *ahead = (near for near, _ in agreed)
        behind = (far for _, far in agreed)
        guards.allow_border(await self._domain.view(), self._peers[peers[0]], first)
        await together(
            self._links.call(
                peer, m.Build(records.part_id(attempt), entry, exit), m.Done, self._lease
            )
            for peer, entry, exit in zip(peers, behind, [*ahead, None], strict=True)
        )
        # Only now can traffic enter.
        await self._domain.build(attempt, None, first, purpose)

    async def _confirm(self, attempt: str, peers: list[str]) -> None:
        """Confirms all parts, the witness's last.

        The others ask the witness if we die before that.
        """
        *others, witness = peers
        request = m.Confirm(records.part_id(attempt), witness)
        calls = (self._links.call(each, request, m.Done) for each in others)
        await together([self._domain.confirm(attempt), *calls])
        await self._links.call(witness, request, m.Done)

    async def remove(self, attempt: str) -> list[str]:
        """Asks the peers to let go. Returns those that have yet to say that they have."""
        note = await self._peer_store.get(ASKED + attempt)
        if note is None:
            return []
        reports = self._domain.registry.reports.peers

        async def release(peer: str) -> bool:
            if peer not in self._peers:
                log.warning("%s is no peer any more, and may still hold a part", peer)
                return True
            if attempt in self._unreleased and peer in reports and reports[peer].silence:
                # A provider that is down must not hold later requests up.
                return False
            try:
                await self._links.call(
                    peer, m.Release(records.part_id(attempt)), m.Done, 2 * PATIENCE
                )
            except Infeasible:
                return False
            return True

        peers = msgspec.json.decode(note, type=list[str])
        done = await together(map(release, peers))
        if left := [peer for peer, is_done in zip(peers, done, strict=True) if not is_done]:
            self._unreleased.add(attempt)
            return left
        await self._peer_store.delete(ASKED + attempt)
        self._unreleased.discard(attempt)
        return []

    async def take_back(self, attempt: str, purpose: Purpose) -> None:
        if peers := [each.provider for each in purpose.parts[1:]]:
            await self._peer_store.put(ASKED + attempt, msgspec.json.encode(peers))

    async def release_strays(self) -> None:
        """Releases peers' parts that neither our store nor any of our platforms knows of."""
        observer, registry, now = self._domain.observer, self._domain.registry, time.monotonic()
        living = registry.known.keys() - registry.lost
        # A platform that makes no reports may run a service that the store has lost.
        is_known = observer.is_ready and living and living <= registry.reports.platforms.keys()
        self._strays = {
            (peer, part): self._strays.get((peer, part), now)
            for peer, reports in registry.reports.peers.items()
            for part in (observer.unknown(reports.parts) if is_known else ())
        }
        due = [each for each, since in self._strays.items() if now - since > STRAY_SECONDS]
        if not due:
            return
        attempts = [key.removeprefix(ASKED) for key in await self._peer_store.items(ASKED)]
        ours = set(map(records.part_id, (*attempts, *registry.reports.bookings())))
        for peer, part in due:
            self._strays[peer, part] = now
            if part not in ours:
                log.warning("%s holds the part %s for no service: it is released", peer, part[:12])
                with contextlib.suppress(Infeasible):
                    await self._links.call(peer, m.Release(part), m.Done, 2 * PATIENCE)
