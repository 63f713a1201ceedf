"""Plans a running service anew, and disturbs as little of it as it can."""

import contextlib
from collections.abc import Collection

from msgspec.structs import replace

from svcbrokerd import planning
from svcbrokerd.booking.capacity import CapacityLedger
from svcbrokerd.domain import Infeasible, Segment, Solution, Usage, View
from svcbrokerd.observing import damage
from svcbrokerd.observing.damage import Damage
from svcbrokerd.observing.registry import Registry
from svcbrokerd.planning import confining, costs
from svcbrokerd.store.records import Booking, Layout, Ledger

_NO_SPARE = "no other platform has the room, and the links to all replicas on both sides"


def replan(
    accounts: CapacityLedger,
    ledger: Ledger,
    booking: Booking,
    segment: Segment,
    avoided: Collection[str] = (),
    overbooked: Collection[str] = (),
    *,
    mends: bool = False,
) -> Solution:
    """Plans a booking anew, between the same head and tail.

    It stays where it is, unless it must leave the `avoided` platforms, or take less of one of the
    `overbooked` resources. With `mends` it makes up for the platforms and links that it lacks.
    """
    layout, held, registry = booking.layout, booking.held, accounts.registry
    earlier, members = layout.solution, layout.members
    harm = damage.assess(registry, layout.segment, earlier.part.route)
    has_replicas = len(members) > len(layout.platforms) or layout.segment.replicas > 1
    if segment.confined_to != layout.segment.confined_to:
        confining.check_ends(accounts.view(ledger), segment, layout.ends)
    must_leave = avoided or overbooked or mends or (segment == layout.segment and not harm.is_whole)
    if not must_leave and _aims(segment) == _aims(layout.segment):
        # The head leaves a lost replica out, and refuses if that one still carries traffic.
        awaited = members if has_replicas and harm.is_whole else ()
        view = accounts.view(ledger, held, members, awaited)._replace(granted=held, dead_links=())
        with contextlib.suppress(Infeasible):
            return planning.solve_in_place(view, segment, earlier)
    ledger = replace(ledger, drained=ledger.drained.union(avoided))
    despite = set(members).difference(avoided) if has_replicas else layout.ends
    awaited = [
        name
        for stage in (layout.stages if has_replicas else ())
        for name in stage
        if len(stage) > 1 and (name in layout.ends or not registry.is_dead(name))
    ]
    view = accounts.view(ledger, held, despite, awaited)
    tolerated = harm.links if harm.is_whole else set()
    dead = {e for e in view.dead_links if e not in tolerated and harm.cut_off.isdisjoint(e[::2])}
    granted = _granted(booking, overbooked)
    view = view._replace(granted=granted, dead_links=dead, tolerated_links=tolerated)
    if has_replicas or segment.replicas > 1:
        found = _replicated(view, registry, layout, segment, harm)
        if mends and not (avoided or overbooked) and harm.is_whole:
            _check_mended(layout, found)
    else:
        found = _elsewhere(view, segment, earlier)
    if (booking.entry and found.entry_address != earlier.entry_address) or (
        booking.exit and found.exit_address != earlier.exit_address
    ):
        raise Infeasible("end-point", "its border to another provider has another address")
    before, after = (each.usage.cycles | each.usage.bandwidth for each in (earlier, found))
    if overbooked and not any(after.get(name, 0) < before.get(name, 0) for name in overbooked):
        raise Infeasible("capacity", "it has nothing there that could run elsewhere")
    return found


def _aims(segment: Segment) -> object:
    return segment.objective, segment.replicas, segment.replica_mode


def _replicated(
    view: View, registry: Registry, layout: Layout, segment: Segment, harm: Damage
) -> Solution:
    """Finds a route with replicas. It may lack as many as it does now, or any if it is down."""
    is_as_asked = segment.replicas <= layout.segment.replicas
    may_be_short = is_as_asked and (harm.missing > 0 or not harm.is_whole)
    found = planning.solve(view, segment, layout.solution, may_be_short=may_be_short)
    left = damage.assess(registry, segment, found.part.route)
    if not left.is_whole or (harm.is_whole and left.missing > harm.missing):
        raise Infeasible("replicas", _NO_SPARE)
    if not is_as_asked and all(len(each.stage) < segment.replicas for each in found.part.route):
        raise Infeasible("replicas", f"no stage of its route can have {segment.replicas} replicas")
    return found


def _check_mended(layout: Layout, found: Solution) -> None:
    """Refuses a plan that mends nothing, or takes a PM from all replicas that have its flows."""
    route = layout.solution.part.route
    holders = {pm: {e.platform for e in each.stage} for each in found.part.route for pm in each.pms}
    moves = any(
        holders[pm].isdisjoint(e.platform for e in each.stage) for each in route for pm in each.pms
    )
    if moves or found.part.route == route:
        raise Infeasible("replicas", _NO_SPARE)


def _granted(booking: Booking, overbooked: Collection[str]) -> Usage:
    """Returns what the booking may keep.

    On an overbooked head or tail, that is enough to forward.
    """
    segment = booking.layout.segment
    forwarding = costs.FORWARDING * costs.packets_a_second(segment.bandwidth, segment.packet_size)
    cycles = {name: each for name, each in booking.held.cycles.items() if name not in overbooked}
    links = {name: each for name, each in booking.held.bandwidth.items() if name not in overbooked}
    return Usage(dict.fromkeys(booking.layout.ends, forwarding) | cycles, links)


def _elsewhere(view: View, segment: Segment, earlier: Solution) -> Solution:
    """Finds another route.

    The head's and the tail's PMs stay if they can, so that little state has to move.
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
            reason = f"held at its end of the route, where it runs: {', '.join(held)}"
            return replace(found, reasons=(*found.reasons, reason))
    return planning.solve(view, segment, keep=earlier)
