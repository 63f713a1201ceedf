"""Services across providers: the Inter-AS NNI, MIDAS and DistNSE. See docs/providers.md.

Start with `Providers` below. As the source it runs `discovery`, collects `bids`, and sets up in
`two_phase`. `hosting` is the other side, which holds parts for peers.
"""

import asyncio
import logging

from msgspec.structs import replace

from flowsig.nslp.broker import Intent, Plan
from flowsig.runtime.errors import StartError
from flowsig.runtime.settings import Settings
from svcbrokerd import planning
from svcbrokerd.booking.bookings import Bookings
from svcbrokerd.domain import Infeasible, Segment, Undecided
from svcbrokerd.providers import distnse, midas, watching
from svcbrokerd.providers import messages as m
from svcbrokerd.providers.amending import Amender
from svcbrokerd.providers.bids import BidRound, Embedding
from svcbrokerd.providers.discovery import Discovery
from svcbrokerd.providers.hosting import PartHost
from svcbrokerd.providers.links import Links
from svcbrokerd.providers.mpc import Comparisons
from svcbrokerd.providers.rationing import ComparisonQuota
from svcbrokerd.providers.two_phase import Coordinator, Outbid, part_of, segments_of
from svcbrokerd.store import PeerStore, records
from svcbrokerd.store.records import Booking, Service

__all__ = ["Providers"]

SWEEP_SECONDS = 1.0
CATCHING_UP_SECONDS = 3.0
TRIES = 4
"""How often a set-up is tried, if other requests keep taking what was bid."""

log = logging.getLogger(__name__)


class Providers:
    """All that this broker does with other providers, as the source and as a host."""

    def __init__(self, settings: Settings, domain: Bookings, peer_store: PeerStore) -> None:
        self._domain, self._address = domain, settings.svcbrokerd.inter_as_address
        if domain.provider in settings.peers:
            raise StartError(f"{settings.path}: [peer {domain.provider}] names this provider")
        self.links = links = Links(settings, self._answer)
        self.host = host = PartHost(settings, domain, peer_store, links)
        self._discovery = Discovery(domain.provider, settings.peers, links, host)
        self._rations = rations = ComparisonQuota(settings.peers, peer_store)
        self._comparisons = Comparisons(
            domain.provider, self._address, links, rations, self._utilisation
        )
        self._coordinator = Coordinator(settings, domain, peer_store, links, host)
        self._amender = amender = Amender(settings, domain, links, host)
        self.verify, self.change = amender.verify, amender.change
        self._peers, self._feeds = settings.peers, watching.Feeds()
        domain.observer.on_booking = self._feeds.note

    async def serve(self) -> None:
        """Listens on the Inter-AS NNI until it is cancelled."""
        if self._address:
            self.links.start(self._keep_up())
            self.links.start(self.host.follow())
            for peer in self._peers:
                self.links.start(watching.watch(peer, self.links, self._domain.registry.reports))
            try:
                await self.links.listen()
            finally:
                self.host.policy.close()

    async def plan(self, intent: Intent, instead_of: str = "") -> Plan:
        """Plans an intent, and books nothing.

        What the attempt `instead_of` holds counts as free.
        """
        whole, embedding, reasons = await self._choose(intent, instead_of)
        segments = segments_of(whole, embedding)
        own = planning.solve(await self._domain.view(instead_of), segments[0])
        others = (
            part_of(award.hop.provider, segment, award.bid)
            for award, segment in zip(embedding[1:], segments[1:], strict=True)
        )
        parts = replace(own.part, price=embedding[0].bid.price), *others
        return Plan(parts, (*reasons, *own.reasons))

    async def set_up(self, intent: Intent, attempt: str, is_stored: bool = False) -> Plan:
        """Sets an intent up in all providers or none.

        After Infeasible, `remove` clears what is left. `is_stored` marks a service that an earlier
        release has set up, and that may cross a border which cannot be encrypted.
        """
        tries = TRIES
        while True:
            whole, embedding, reasons = await self._choose(intent)
            try:
                parts, own = await self._coordinator.set_up(
                    intent, attempt, whole, embedding, is_stored
                )
            except Outbid:
                if not (tries := tries - 1):
                    raise
            else:
                return Plan(tuple(parts), (*reasons, *own.reasons))

    async def plan_change(self, intent: Intent, record: Service) -> Plan:
        """What `change` would do. It books nothing."""
        return await self._amender.prepare(intent, record, None)

    async def remove(self, attempt: str) -> list[str]:
        """Asks the peers to let go. Returns those that have yet to say that they have."""
        return await self._coordinator.remove(attempt)

    async def take_back(self, booking_id: str, booking: Booking) -> None:
        """Notes again what was agreed with other providers about a booking."""
        if records.peer_of(booking_id):
            await self.host.take_back(booking_id, booking)
        else:
            await self._coordinator.take_back(booking_id, booking.layout.purpose)

    async def _choose(
        self, intent: Intent, instead_of: str = ""
    ) -> tuple[Segment, Embedding, list[str]]:
        whole = replace(planning.segment_of(intent), expectations=())
        paths, peers = await self._discovery.paths(intent.destination)
        wholes = [whole]
        if whole.most_delay is not None and whole.objective != "delay":
            # Each provider's best balance may keep the bound, though their sum does not.
            wholes.append(replace(whole, objective="delay"))
        bid_rounds = [
            BidRound(self._domain.provider, each, self.host, self.links, instead_of)
            for each in wholes
        ]
        failure: Infeasible | None = None
        remarks: list[str] = []
        for method in ("midas", "distnse") if intent.method == "auto" else (intent.method,):
            if failure is not None:
                remarks.append(f"MIDAS finds no plan: {failure}")
            for bid_round in bid_rounds:
                try:
                    embedding, reasons = await (
                        midas.choose(bid_round, paths[0], peers, self._comparisons)
                        if method == "midas"
                        else distnse.choose(bid_round, paths)
                    )
                except Infeasible as error:
                    failure = error
                else:
                    return bid_round.whole, embedding, remarks + reasons
        assert failure is not None
        raise failure

    async def _utilisation(self) -> float:
        return planning.utilisation(await self._domain.view())

    async def _answer(self, peer: str, request: m.Request) -> m.Reply:
        try:
            if not isinstance(request, m.Shares):
                await self._domain.observer.caught_up(CATCHING_UP_SECONDS)
            return await self._carry_out(peer, request)
        except Undecided as error:
            raise Infeasible("provider", str(error)) from None

    async def _carry_out(self, peer: str, request: m.Request) -> m.Reply:
        host = self.host
        match request:
            case m.Locate():
                return await host.reach(request.destination)
            case m.Ask():
                instead_of = f"{request.instead_of}@{peer}" if request.instead_of else ""
                bids = await host.bids(peer, request.segment, request.ranges, instead_of)
                if refusals := [each for each in bids if isinstance(each, Infeasible)]:
                    log.info("%s gets no bid for a sub-chain: %r", peer, str(refusals[0]))
                if request.session and len(refusals) < len(bids):
                    self._rations.note_bid(peer, request.session)
                return m.Bids(tuple(b.constraint if isinstance(b, Infeasible) else b for b in bids))
            case m.Compare():
                return await self._comparisons.take_part(peer, request)
            case m.Shares():
                self._comparisons.deliver(peer, request)
            case m.Reserve():
                return await host.reserve(peer, request)
            case m.Build():
                await host.build(peer, request)
            case m.Confirm():
                await host.confirm(peer, request)
            case m.Release():
                await host.release(peer, request)
            case m.Amend():
                return await host.amend(peer, request)
            case m.Apply():
                await host.apply(peer, request)
            case m.Conclude():
                return await host.conclude(peer, request)
            case m.Watch():
                return await self._feeds.answer(peer, request)
            case m.Inquire():
                return await host.standing(request)
        return m.Done()

    async def _keep_up(self) -> None:
        health_error = ""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.links.refresh()
            try:
                await self.host.sweep()
                await self._coordinator.release_strays()
            except Exception as error:
                if repr(error) != health_error:
                    log.error("cannot look after the parts held for peers: %r", error)
                health_error = repr(error)
