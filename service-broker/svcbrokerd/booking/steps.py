"""The steps that keep one booking, the ledger and the head in agreement."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from flowsig.nslp import uni
from svcbrokerd import ownership, planning
from svcbrokerd.booking.capacity import CapacityLedger, either
from svcbrokerd.booking.replan import replan
from svcbrokerd.booking.uni_client import Heads
from svcbrokerd.domain import NOTHING, Infeasible, Segment, Solution, Undecided, Usage, View
from svcbrokerd.observing.registry import Registry
from svcbrokerd.store.locks import RecordLock
from svcbrokerd.store.records import BOOKINGS, Booking, Layout, Ledger, Purpose

MAX_TRIES = 3

log = logging.getLogger(__name__)


def words_of(reply: uni.Reply) -> str:
    """Returns a refusal's cause, with the platform that gave it."""
    return f"{reply.platform}: {reply.cause}" if reply.platform else reply.cause


class Refused(Infeasible):
    def __init__(self, reply: uni.Reply) -> None:
        is_clash = reply.code == uni.BORDER_ID_TAKEN
        super().__init__("tunnel" if is_clash else "platform", words_of(reply))
        self.platform = reply.platform


class Ended(Infeasible):
    """The booking is gone: its lease ran out, or a broker has released it."""

    def __init__(self) -> None:
        super().__init__("lease", "the reservation has ended")


def _needs(layout: Layout, alternate: Layout | None) -> Usage:
    usage = layout.solution.usage
    return either(usage, alternate.solution.usage) if alternate else usage


def _version_after(earlier: int) -> int:
    """Returns a new version.

    It comes from the clock, so that it exceeds those of a lost store too.
    """
    return max(earlier + 1, time.time_ns() // 1000)


class BookingSteps:
    """The steps that can be taken on one booking while its lock is held."""

    def __init__(
        self,
        accounts: CapacityLedger,
        registry: Registry,
        heads: Heads,
        turn: RecordLock,
        booking: Booking | None,
    ) -> None:
        self._accounts, self._registry, self._heads, self._turn = accounts, registry, heads, turn
        self.id, self.booking = turn.key.removeprefix(BOOKINGS), booking

    def standing(self) -> Booking:
        booking = self.booking
        if booking is None or booking.is_released or _has_expired(booking):
            raise Ended
        return booking

    async def save(self, **changes: Any) -> None:
        assert self.booking is not None
        booking = replace(self.booking, **changes)
        if booking.held != self.booking.held:
            await self.book(lambda _: booking)
        elif booking != self.booking:
            await self._turn.write(msgspec.json.encode(booking))
        self.booking = booking

    async def book(self, decide: Callable[[Ledger], Booking | None]) -> None:
        held = self.booking.held if self.booking else NOTHING
        self.booking = await self._accounts.book(self._turn, held, decide)

    def layout_for(
        self, booking: Booking, segment: Segment, solution: Solution, purpose: Purpose
    ) -> Layout:
        view = View(solution.part.provider, self._registry.known, NOTHING)
        fpr = planning.fpr_of(view, segment, solution, booking.entry, booking.exit, booking.service)
        return Layout(segment, solution, fpr, purpose, _version_after(booking.layout.version))

    @property
    def _head(self) -> str:
        assert self.booking is not None
        return self._registry.reports.coordinator(self.id, self.booking.layout.members)

    async def _ask_head(self, kind: type[uni.ServiceRequest], **fields: Any) -> uni.Reply:
        booking, name = self.booking, self._head
        assert booking is not None
        fields |= {"service": booking.service, "tenant": booking.tenant, "flow": booking.flow}
        for _ in range(2):
            head = self._registry.known.get(name)
            if head is None:
                return uni.Reply("", uni.Outcome.REFUSED, cause=f"{name} has not registered")
            reply = await self._heads.send(head, kind(**fields, head=head.platform.address))
            if reply.coordinator is None:
                break
            # No platform reports on a deleted service, so only its old head tells of a promotion.
            name = reply.coordinator.name
        return reply

    async def _offer(self, layout: Layout) -> uni.Reply:
        """Sends a layout to the head, which answers `unchanged` if it has that already."""
        assert self.booking is not None
        owner = ownership.owner_of(self.id, self.booking, layout)
        reply = await self._ask_head(
            uni.SetupRequest, fpr=layout.fpr, drops_expectations=True, owner=owner
        )
        await self._end_if_released(reply)
        return reply

    async def _end_if_released(self, reply: uni.Reply) -> None:
        if reply.cause == uni.RELEASED:
            assert self.booking is not None
            log.warning("%s was deleted after this store was saved", _named(self.booking))
            with contextlib.suppress(Undecided):
                await self.release()
            raise Ended

    async def check_not_deleted(self) -> None:
        """Raises Ended if the head knows of a deletion that the store does not."""
        booking = self.standing()
        head = self._registry.known[self._head]
        request = uni.ShowRequest(service=booking.service, owned_flow=booking.flow)
        reply = await self._heads.send(head, request)
        await self._end_if_released(reply)
        if not reply.ok and head.platform.name in self._registry.reports.platforms:
            raise Undecided(words_of(reply))

    async def build(self, **then: Any) -> None:
        """Sets a new booking up, and stores `then` with the head's answer."""
        layout = self.standing().layout
        reply = await self._offer(layout)
        if reply.ok:
            await self.save(generation=reply.generation, **then)
            return
        if reply.outcome is uni.Outcome.REFUSED:
            await self.save(layout=replace(layout, fpr=None))
        raise Refused(reply)

    async def restore(self) -> bool:
        """Makes the head run what is booked, and tells whether it ran something else."""
        reply = await self._offer(self.standing().layout)
        if not reply.ok:
            raise Refused(reply)
        await self.save(generation=reply.generation, is_unverified=False)
        return reply.outcome is uni.Outcome.DONE

    async def settle(self) -> None:
        """Carries on with whatever was left half done."""
        booking = self.booking
        if booking is None:
            return
        if booking.is_released or _has_expired(booking):
            await self.release()
        elif booking.coming is not None:
            with contextlib.suppress(Refused):
                await self._switch(may_have_come=True)

    async def release(self) -> None:
        """Deletes the service and frees its capacity. Lost platforms are remembered until they
        return.

        Raises Undecided if a living platform may still have a share.
        """
        booking, is_gone = self.booking, self._registry.is_gone
        if booking is None:
            return
        awaited: set[str] = set()
        if booking.layout.fpr is not None:
            await self.save(is_released=True)
            layouts = filter(None, (booking.layout, booking.coming, booking.alternate))
            involved = {name for each in layouts for name in each.members}.union(booking.awaited)
            head = self._head
            if not is_gone(head):
                reply = await self._ask_head(uni.DeleteRequest, releases=True)
                if not reply.ok:
                    raise Undecided(words_of(reply))
                involved.update(reply.pending)
            if is_gone(head) or booking.awaited:
                await self._clear(involved.union(self._registry.holders(self.id)) - {head})
            awaited = set(filter(is_gone, involved))
        if awaited:
            await self.save(
                held=NOTHING, coming=None, alternate=None, awaited=tuple(sorted(awaited))
            )
        else:
            await self.book(lambda _: None)

    async def _clear(self, platforms: set[str]) -> None:
        """Removes the shares from these platforms, where their head cannot tell them to."""
        booking, registry = self.booking, self._registry
        assert booking is not None
        head = self._head
        request = uni.ForgetRequest(platform=head, as_head=True, flow=booking.flow)
        for name in sorted(platforms):
            if not registry.is_gone(name):
                reply = await self._heads.send(registry.known[name], request)
                if not reply.ok and name not in registry.reports.platforms:
                    raise Undecided(f"{head} is lost, and {name} must be upgraded to let go")
                if not reply.ok:
                    raise Undecided(words_of(reply))

    def _replanned(self, ledger: Ledger, segment: Segment, purpose: Purpose, **how: Any) -> Layout:
        old = self.standing()
        solution = replan(self._accounts, ledger, old, segment, **how)
        return self.layout_for(old, segment, solution, purpose)

    async def change(self, segment: Segment, purpose: Purpose, **how: Any) -> None:
        """Plans anew by `replan`, which takes `how`, and updates the service."""
        old = self.standing()

        def decide(ledger: Ledger) -> Booking:
            layout = self._replanned(ledger, segment, purpose, **how)
            return replace(old, held=either(old.held, layout.solution.usage), coming=layout)

        await self.book(decide)
        await self._switch()

    async def _switch(self, *, may_have_come: bool = False) -> None:
        """Has the head run the coming layout."""
        old = self.standing()
        coming = old.coming
        assert coming is not None
        reply = await self._offer(coming)
        is_unreached = not reply.ok and not reply.platform
        if reply.outcome is uni.Outcome.UNKNOWN or (may_have_come and is_unreached):
            raise Undecided(words_of(reply))
        if not reply.ok:
            await self.save(held=_needs(old.layout, old.alternate), coming=None)
            raise Refused(reply)
        is_swap = (
            old.alternate is not None and coming.purpose.revision == old.alternate.purpose.revision
        )
        alternate = old.layout if is_swap else old.alternate
        await self.save(
            layout=coming,
            coming=None,
            alternate=alternate,
            held=_needs(coming, alternate),
            generation=reply.generation,
            is_unverified=False,
        )

    async def move(
        self,
        avoided: Collection[str] = (),
        overbooked: Collection[str] = (),
        *,
        mends: bool = False,
    ) -> None:
        """Moves the service to a new route, and tries another if a platform on that refuses."""
        booking, avoided = self.standing(), set(avoided)
        layout = booking.layout
        for tries_left in reversed(range(MAX_TRIES)):
            try:
                await self.change(
                    layout.segment,
                    layout.purpose,
                    avoided=avoided,
                    overbooked=overbooked,
                    mends=mends,
                )
                break
            except Refused as refusal:
                if not tries_left or refusal.platform in ("", *layout.ends):
                    raise
                avoided.add(refusal.platform)
        now = self.standing().layout.route_text
        if now != layout.route_text:
            log.warning("%s has moved to %s", _named(booking), now)

    async def prepare(self, segment: Segment, purpose: Purpose) -> Solution:
        """Books room for another revision, beside the one that runs."""
        old = self.standing()

        def decide(ledger: Ledger) -> Booking:
            alternate = self._replanned(ledger, segment, purpose)
            return replace(old, held=_needs(old.layout, alternate), alternate=alternate)

        await self.book(decide)
        alternate = self.standing().alternate
        assert alternate is not None
        return alternate.solution

    async def swap(self) -> None:
        """Runs the alternate layout, and keeps the capacity for the one that ran."""
        old = self.standing()
        assert old.alternate is not None
        await self.save(coming=replace(old.alternate, version=_version_after(old.layout.version)))
        await self._switch()

    async def drop_alternate(self) -> None:
        await self.save(alternate=None, held=self.standing().layout.solution.usage)


def _named(booking: Booking) -> str:
    return f"service {booking.service} of {booking.tenant}"


def _has_expired(booking: Booking) -> bool:
    return booking.expires is not None and booking.expires <= time.time()
