"""Plans a running service anew, and disturbs as little of it as it can."""

import contextlib
from collections.abc import Collection

from msgspec.structs import replace

from svcbrokerd import planning
from svcbrokerd.booking.capacity import CapacityLedger
from svcbrokerd.domain import Infeasible, Segment, Solution, Usage, View
from svcbrokerd.planning import confining, costs
from svcbrokerd.store.records import Booking, Ledger


def replan(
    accounts: CapacityLedger,
    ledger: Ledger,
    booking: Booking,
    segment: Segment,
    avoided: Collection[str] = (),
    overbooked: Collection[str] = (),
) -> Solution:
    """Plans a booking anew, between the same head and tail.

    It stays where it is, unless it must leave the `avoided` platforms, or take less of one of the
    `overbooked` resources.
    """
    layout, held = booking.layout, booking.held
    route, earlier = layout.platforms, layout.solution
    if segment.confined_to != layout.segment.confined_to:
        confining.check_ends(accounts.view(ledger), segment, route)
    if not (avoided or overbooked) and segment.objective == layout.segment.objective:
        view = accounts.view(ledger, held, despite=route)._replace(granted=held)
        with contextlib.suppress(Infeasible):
            return planning.solve_in_place(view, segment, earlier)
    ledger = replace(ledger, drained=ledger.drained.union(avoided))
    view = accounts.view(ledger, held, despite=(route[0], route[-1]))
    found = _elsewhere(view._replace(granted=_granted(booking, overbooked)), segment, earlier)
    if (booking.entry and found.entry_address != earlier.entry_address) or (
        booking.exit and found.exit_address != earlier.exit_address
    ):
        raise Infeasible("end-point", "its border to another provider has another address")
    before, after = (each.usage.cycles | each.usage.bandwidth for each in (earlier, found))
    if overbooked and not any(after.get(name, 0) < before.get(name, 0) for name in overbooked):
        raise Infeasible("capacity", "it has nothing there that could run elsewhere")
    return found


def _granted(booking: Booking, overbooked: Collection[str]) -> Usage:
    """Returns what the booking may keep.

    On an overbooked head or tail, that is enough to forward.
    """
    segment, route = booking.layout.segment, booking.layout.platforms
    forwarding = costs.FORWARDING * costs.packets_a_second(segment.bandwidth, segment.packet_size)
    cycles = {name: each for name, each in booking.held.cycles.items() if name not in overbooked}
    links = {name: each for name, each in booking.held.bandwidth.items() if name not in overbooked}
    return Usage({route[0]: forwarding, route[-1]: forwarding} | cycles, links)


def _elsewhere(view: View, segment: Segment, earlier: Solution) -> Solution:
    """Finds another route.

    The head's and the tail's PMs stay if they can, as a move loses state.
    """
    route = earlier.part.route
    sides = dict.fromkeys(route[-1].pms, "destination") | dict.fromkeys(route[0].pms, "source")
    held = [pm.name for pm in segment.chain if pm.name in sides and not pm.near]
    if held:
        chain = (
            replace(pm, near=sides[pm.name]) if pm.name in held else pm for pm in segment.chain
        )
        with contextlib.suppress(Infeasible):
            found = planning.solve(view, replace(segment, chain=tuple(chain)), keep=earlier)
            reason = f"held at its end of the route, to keep its state: {', '.join(held)}"
            return replace(found, reasons=(*found.reasons, reason))
    return planning.solve(view, segment, keep=earlier)
