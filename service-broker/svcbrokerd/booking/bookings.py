"""The broker's own domain: books segments, and sets them up at their heads.

A booking's id is unique to one attempt at one service. Each call may be repeated without harm.
One that is not confirmed before its lease ends is released, also after a restart.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from flowsig.nslp.broker_api import MAX_NAME_LENGTH
from svcbrokerd import planning
from svcbrokerd.booking.capacity import CapacityLedger
from svcbrokerd.booking.replan import replan
from svcbrokerd.booking.steps import BookingSteps, Ended, Refused
from svcbrokerd.booking.uni_client import Heads
from svcbrokerd.domain import NOTHING, Border, Infeasible, Segment, Solution, View
from svcbrokerd.observing.observer import Observer
from svcbrokerd.observing.registry import Registry
from svcbrokerd.store import Store, records
from svcbrokerd.store.locks import RecordLock, RecordLocks
from svcbrokerd.store.records import BOOKINGS, Booking, Layout, Ledger, Purpose

LEASE_SECONDS = 60.0
"""The lease of a set-up within the domain."""

_Result = TypeVar("_Result")


class Bookings:
    """Reserves, builds, changes and releases the bookings of this domain."""

    def __init__(
        self, provider: str, store: Store, work: RecordLocks, registry: Registry, heads: Heads
    ) -> None:
        self.provider, self.registry, self.heads = provider, registry, heads
        self.accounts = CapacityLedger(provider, store, registry)
        self.observer = Observer(provider, store, registry)
        self._store, self._work = store, work

    async def get(self, booking: str) -> Booking | None:
        return await records.read(self._store, BOOKINGS + booking, Booking)

    async def all(self) -> dict[str, Booking]:
        return await self.observer.read_bookings()

    async def on(self, booking: str, step: Callable[[BookingSteps], Awaitable[_Result]]) -> _Result:
        """Runs `step` while no other task and no other broker works on the booking."""

        async def run(turn: RecordLock) -> _Result:
            job = BookingSteps(
                self.accounts, self.registry, self.heads, turn, await self.get(booking)
            )
            try:
                return await step(job)
            finally:
                left = job.booking
                turn.due = left.expires if left and not left.is_released else None

        return await self._work.on(BOOKINGS + booking, run)

    async def view(self, without: str = "") -> View:
        """Returns the domain with its free capacity, as if the booking `without` were released."""
        await self.registry.warm()
        own = await self.get(without) if without else None
        return self.accounts.view((await self.accounts.read())[0], own.held if own else NOTHING)

    def _new(
        self, ledger: Ledger, booking: str, names: tuple[str, str], segment: Segment, lease: float
    ) -> Booking:
        tenant, service = names
        solution = planning.solve(self.accounts.view(ledger), segment)
        name, flow = (service or booking)[:MAX_NAME_LENGTH], records.flow_of(booking)
        layout = Layout(segment, solution)
        return Booking(tenant, name, flow, layout, solution.usage, time.time() + lease)

    async def reserve(
        self, booking: str, tenant: str, segment: Segment, lease: float, service: str = ""
    ) -> Solution:
        """Plans and books in one step, so that no capacity is booked twice. Raises Infeasible.

        The platforms know it by `service`, or else by the booking's id.
        """

        async def step(job: BookingSteps) -> Solution:
            if job.booking is None:
                names = tenant, service
                await job.book(lambda ledger: self._new(ledger, booking, names, segment, lease))
            return job.standing().layout.solution

        await self.registry.warm()
        return await self.on(booking, step)

    async def build(
        self,
        booking: str,
        entry: Border | None,
        exit: Border | None,
        purpose: Purpose = Purpose(),  # noqa: B008
    ) -> None:
        """Sets the segment up on its platforms. Raises Infeasible with their refusal."""

        async def step(job: BookingSteps) -> None:
            old = job.standing()
            if old.generation and (old.entry, old.exit) == (entry, exit):
                return
            joined = replace(old, entry=entry, exit=exit)
            layout = job.layout_for(joined, old.layout.segment, old.layout.solution, purpose)
            await job.save(layout=layout, entry=entry, exit=exit, generation=0)
            try:
                await job.build()
            except Refused:
                if old.layout.fpr is not None:
                    # The head may still run what an earlier call has built.
                    await job.save(layout=layout)
                raise

        await self.on(booking, step)

    async def confirm(self, booking: str) -> None:
        """Ends a booking's lease, so that it stays. Raises Infeasible if the lease has run out."""

        async def step(job: BookingSteps) -> None:
            job.standing()
            await job.save(expires=None)

        await self.on(booking, step)

    async def set_up(
        self, booking: str, names: tuple[str, str], segment: Segment, purpose: Purpose
    ) -> Layout:
        """Reserves, builds and confirms under one lock. `names` are the tenant and the service."""

        async def step(job: BookingSteps) -> Layout:
            def decide(ledger: Ledger) -> Booking:
                new = self._new(ledger, booking, names, segment, LEASE_SECONDS)
                return replace(
                    new, layout=job.layout_for(new, segment, new.layout.solution, purpose)
                )

            if job.booking is None or job.booking.layout.fpr is None:
                await job.book(decide)
            await job.build(expires=None)
            return job.standing().layout

        await self.registry.warm()
        return await self.on(booking, step)

    async def release(self, booking: str) -> None:
        """Deletes a booking.

        Raises Undecided if a platform has yet to let go; the reconciler goes on.
        """
        await self.on(booking, BookingSteps.release)

    async def plan_update(self, booking: Booking, segment: Segment) -> Solution:
        """Returns the plan that `update` or `prepare` would follow now."""
        return replan(self.accounts, (await self.accounts.read())[0], booking, segment)

    async def update(self, booking: str, segment: Segment, purpose: Purpose) -> tuple[Layout, bool]:
        """Makes a service run as the segment says, and tells whether that changed it."""

        async def step(job: BookingSteps) -> tuple[Layout, bool]:
            await job.settle()
            layout = job.standing().layout
            if (layout.segment, layout.purpose) == (segment, purpose):
                has_changed = await self._verify(job)
            else:
                await job.change(segment, purpose)
                now = job.standing().layout
                has_changed = (now.segment, now.fpr) != (layout.segment, layout.fpr)
            return job.standing().layout, has_changed

        await self.registry.warm()
        return await self.on(booking, step)

    async def _verify(self, job: BookingSteps) -> bool:
        """Checks a booking against its head and today's offers.

        Returns whether it had to be mended.
        """
        if self.observer.of_booking(job.id, job.standing()).must_move:
            await job.move()
            return True
        return await job.restore()

    async def prepare(self, booking: str, segment: Segment, purpose: Purpose) -> Solution:
        """Books room for another revision of a part. No packet notices until `apply`."""

        async def step(job: BookingSteps) -> Solution:
            await job.settle()
            return await job.prepare(segment, purpose)

        return await self.on(booking, step)

    async def apply(self, booking: str, revision: str) -> None:
        """Runs a revision that is prepared, and keeps the room for the one that ran."""

        async def step(job: BookingSteps) -> None:
            await job.settle()
            old = job.standing()
            if old.alternate and old.alternate.purpose.revision == revision:
                await job.swap()
            elif old.layout.purpose.revision != revision:
                raise Ended

        await self.on(booking, step)

    async def conclude(self, booking: str, revision: str) -> tuple[Booking | None, bool]:
        """Runs this revision if it has it, and gives the other up.

        Returns the booking as it then is, and whether the head had run something else.
        """

        async def step(job: BookingSteps) -> tuple[Booking | None, bool]:
            has_changed = False
            with contextlib.suppress(Infeasible):
                await job.settle()
                old = job.standing()
                if old.alternate is None:
                    has_changed = await self._verify(job)
                elif old.alternate.purpose.revision == revision:
                    await job.swap()
                    has_changed = True
            if job.booking is None or not job.booking.is_standing:
                return None, False
            await job.drop_alternate()
            return job.booking, has_changed

        return await self.on(booking, step)
