"""Compares a record with what platforms and peers report, and says what is needed. No I/O."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from flowsig.nslp.model import ActionKind
from flowsig.nslp.uni import NO_BORDER_KEY
from svcbrokerd import ownership
from svcbrokerd.domain import NOTHING, Infeasible, PartState
from svcbrokerd.observing import damage
from svcbrokerd.observing.registry import Registry
from svcbrokerd.planning import offers
from svcbrokerd.planning.graph import Graph
from svcbrokerd.planning.problem import Walk
from svcbrokerd.store import records
from svcbrokerd.store.records import INSIDE, Booking, Layout, Service

PEER_DELAY = 2.0
"""Seconds after a change of ours in which a peer's report may still be the earlier one."""
ABSENT = PartState("absent")


class Need(Enum):
    """What would close the difference."""

    SETTLE = auto()
    """Finish what is half done, or bring a booking in line with its intent."""
    UNDO = auto()
    """Release what is left of earlier attempts."""
    RESTORE = auto()
    """Give the head the service again."""
    MOVE = auto()
    """Plan anew between the same ends, since a platform is lost or offers something else."""
    REPLICATE = auto()
    """Give a stage the replicas that it lacks, while the others carry the traffic."""
    DRAIN = auto()
    RELIEVE = auto()
    """Take less of what is overbooked."""
    REPLACE = auto()
    """Set the service up anew, between other ends or through other providers."""
    TAKE_BACK = auto()
    """The platforms know more than the store."""


class Condition(NamedTuple):
    """How a record compares with what runs, and what would mend it."""

    cause: str = ""
    """Why the service is degraded."""
    need: Need | None = None
    remark: str = ""
    """What the operator should know, even if the service is not degraded."""
    has_wrong_ends: bool = False
    """Its head or its tail no longer offers the end point or the border."""
    is_cut: bool = False
    """A border or its key is lost, or no route within the domain is left."""
    is_provisional: bool = False
    """The reports may be older than the record, so it is to be judged again soon."""

    @property
    def must_move(self) -> bool:
        return self.need is Need.MOVE

    def after(self, failure: Exception | None) -> Condition:
        """Adds the reason why the last try at meeting the need has failed."""
        if failure is None or self.need is None:
            return self
        why = f"{_FAILED.get(self.need, 'it cannot be mended')}: {failure}"
        if self.need in (Need.DRAIN, Need.UNDO):
            return self._replace(remark=_joined(self.remark, why))
        is_cut = self.is_cut or (self.must_move and is_unschedulable(failure))
        is_cut = is_cut or NO_BORDER_KEY in why
        return self._replace(cause=_joined(self.cause, why), is_cut=is_cut)


_FAILED = {
    **dict.fromkeys((Need.MOVE, Need.DRAIN, Need.RELIEVE), "it cannot be moved"),
    Need.REPLICATE: "it gets no other replica",
    Need.REPLACE: "it cannot be set up again",
    Need.UNDO: "something is left of an earlier set-up",
    Need.TAKE_BACK: "it cannot be taken back",
}


def is_unschedulable(failure: Exception | None) -> bool:
    """Whether no plan fits. That lasts until something changes, unlike a refusal or a silence."""
    return isinstance(failure, Infeasible) and failure.constraint not in ("platform", "provider")


def _joined(*texts: str) -> str:
    return "; ".join(filter(None, texts))


class Facts(NamedTuple):
    """The domain, as far as it is the same for every service."""

    registry: Registry
    graph: Graph
    """The graph of all that is offered, by lost platforms too, and with nothing booked."""
    drained: frozenset[str]
    overbooked: Mapping[str, str]


def of_orphan(facts: Facts, booking_id: str, changed_at: float) -> Condition:
    """Judges a booking that platforms report and the store does not have."""
    holders, reports = facts.registry.holders(booking_id), facts.registry.reports.platforms
    if any(reports[name].as_of >= changed_at for name in holders):
        return Condition("the store has no record of it", Need.TAKE_BACK)
    return Condition(is_provisional=bool(holders))


def of_booking(facts: Facts, booking_id: str, booking: Booking, changed_at: float) -> Condition:
    registry, route = facts.registry, booking.layout.platforms
    if booking.is_released:
        is_back = not all(map(registry.is_gone, booking.awaited)) or not booking.awaited
        is_due = is_back or booking.held != NOTHING or registry.holders(booking_id)
        return Condition(need=Need.SETTLE if is_due else None)
    if booking.expires is not None:
        return Condition()
    ends = {route[-1]: "tail", route[0]: "head"}
    stages = {stage[0]: stage for stage in booking.layout.stages}
    if lost := [name for name in ends if all(map(registry.is_gone, stages[name]))]:
        causes = (f"its {ends[name]}, {name}, is lost and cannot be moved" for name in lost)
        borders = route[0] * bool(booking.entry), route[-1] * bool(booking.exit)
        return Condition(_joined(*causes), is_cut=any(name in lost for name in borders))
    if registry.is_gone(head := registry.reports.coordinator(booking_id, booking.layout.members)):
        return Condition(f"its head, {head}, is lost; its replicas serve, but take no changes")
    for name in booking.layout.ends - registry.known.keys():
        # Its offer went with the store, which is no reason to give the service other ends.
        return Condition(f"{name} is lost")
    if booking.coming is not None:
        return Condition(need=Need.SETTLE)
    at_head = _at_head(facts, booking_id, booking, changed_at)
    if at_head.need is Need.TAKE_BACK or booking.is_unverified:
        return at_head
    found = _against_offers(facts, booking, at_head)
    members, dead = booking.layout.members, list(filter(registry.is_dead, booking.layout.inner))
    remarks = (
        f"its {role}, {name}, is drained and cannot be moved"
        for first, role in ends.items()
        for name in stages[first]
        if name in facts.drained
    )
    gone = (
        f"{name} is lost" + ", but still forwards" * (not registry.is_dead(name))
        for name in members
        if registry.is_gone(name) and name not in dead
    )
    silent = (f"{name} is silent" for name in members if name in registry.silent)
    return found._replace(
        cause=_joined(*gone, found.cause) or _joined(*silent),
        remark=_joined(found.remark, *remarks),
        is_cut=NO_BORDER_KEY in at_head.cause,
        is_provisional=at_head.is_provisional,
    )


def _at_head(facts: Facts, booking_id: str, booking: Booking, changed_at: float) -> Condition:
    layout = booking.layout
    head = facts.registry.reports.coordinator(booking_id, layout.members)
    reports = facts.registry.reports.platforms.get(head)
    if reports is None:
        return Condition(remark=f"{head} does not report on it: upgrade {head}")
    report = reports.by_booking.get(booking_id)
    is_current = reports.is_complete and reports.as_of >= changed_at
    if report and (report.version > layout.version or booking.is_unverified):
        if not is_current:
            return Condition(is_provisional=True)
        return Condition("its head knows more of it than the store", Need.TAKE_BACK)
    if booking.is_unverified:
        return Condition(f"its head, {head}, does not have it; send its intent again, or delete it")
    if not layout.version:
        # The head has it without an owner. Our own get theirs together with their intent.
        return Condition(need=Need.RESTORE if records.peer_of(booking_id) else None)
    if report and report.version == layout.version and not report.is_edited:
        return Condition(report.health_error)
    if not is_current:
        return Condition(is_provisional=True)
    if report is None:
        return Condition(f"its head, {head}, does not have it", Need.RESTORE)
    what = "it was changed by hand" if report.is_edited else "an earlier version runs"
    return Condition(f"{what} at {head}", Need.RESTORE)


def _against_offers(facts: Facts, booking: Booking, at_head: Condition) -> Condition:
    layout = booking.layout
    harm = damage.assess(facts.registry, layout.segment, layout.solution.part.route)
    if any(map(facts.registry.is_dead, layout.inner)) and not harm.is_whole:
        return Condition(_joined(*harm.causes), Need.MOVE)
    try:
        walk = offers.walk_of(facts.graph, layout.segment, layout.solution)
    except Infeasible as error:
        if error.constraint == "end-point":
            return at_head._replace(cause=_joined(str(error), at_head.cause), has_wrong_ends=True)
        # There may be nowhere to go, and a hand edit is to be undone all the same.
        return Condition(_joined(str(error), at_head.cause), at_head.need or Need.MOVE)
    blocks = layout.solution.usage.blocks
    if cause := _renumbered(facts.registry, layout) or _refloated(layout, walk):
        return Condition(cause, Need.MOVE)
    if blocks and not blocks.keys() <= set(offers.blocks(facts.graph, walk.exit)):
        return Condition(f"{layout.platforms[-1]} no longer offers its NAT's ports", Need.MOVE)
    if at_head.need is not None:
        return at_head
    if harm.causes:
        return Condition(_joined(*harm.causes), Need.REPLICATE if harm.is_whole else Need.MOVE)
    lacking = _joined(*_lacking(facts, layout, walk))
    usage = layout.solution.usage
    short = [facts.overbooked.get(name, "") for name in (*usage.cycles, *usage.bandwidth)]
    cause = _joined(*short, lacking, at_head.cause)
    for name in layout.inner:
        if name in facts.drained:
            return Condition(cause, Need.DRAIN, f"{name} is drained")
    need = Need.RELIEVE if any(short) else Need.REPLICATE if lacking else None
    return Condition(cause, need, at_head.remark)


def _lacking(facts: Facts, layout: Layout, walk: Walk) -> Iterator[str]:
    """Says which stages have fewer replicas than they should."""
    segment, graph = layout.segment, facts.graph
    for stage in layout.stages[1:-1]:
        if len(stage) < segment.replicas:
            yield f"the stage of {stage[0]} has {len(stage)} of its {segment.replicas} replicas"
    for end, own in ((segment.entry, walk.entry), (segment.exit, walk.exit)):
        offered = (e for e in graph.terminals(end) if e[:2] == own[:2]) if own.floating else ()
        for name in (graph.names[e.platform] for each in offered for e in each.siblings):
            if not (name in layout.ends or name in facts.drained or facts.registry.is_gone(name)):
                yield f"{name} offers {own.floating[0]} too, and does not have the service"


def _refloated(layout: Layout, walk: Walk) -> str:
    assert layout.fpr is not None
    ends = layout.fpr.fpros[0], layout.fpr.fpros[-1]
    have = {each.address for fpro in ends for each in fpro.actions_of(ActionKind.FLOATING)}
    offered = {*walk.entry.floating, *walk.exit.floating}
    return "" if have == offered else "its ends offer other floating addresses"


def _renumbered(registry: Registry, layout: Layout) -> str:
    if layout.fpr is None or not layout.fpr.fpros:
        return "it was changed by hand"
    for fpro in layout.fpr.all_fpros:
        offer = registry.known[fpro.platform.name]
        addresses = {each.nic: each.address for each in offer.attachments}
        if offer.platform != fpro.platform:
            return f"{offer.platform.name} has another address"
        for each in fpro.interfaces:
            if addresses.get(each.nic) != each.address:
                return f"{each.nic} of {offer.platform.name} has another address"
    return ""


def state_of_part(booking: Booking | None, condition: Condition) -> PartState:
    """Returns what a peer is told of the part that is held for it."""
    if booking is None or not booking.is_standing:
        return ABSENT
    revision = booking.layout.purpose.revision
    if condition.is_cut or condition.has_wrong_ends:
        return PartState("broken", revision)
    return PartState("degraded" if condition.cause else "active", revision)


def of_parts(service: Service, states: Mapping[str, PartState]) -> Condition:
    """Judges what the other providers of a service say of their parts."""
    causes, need = [], None
    for peer, state in states.items():
        if state.health in ("absent", "broken"):
            what = "no longer has its part" if state == ABSENT else "cannot carry its part"
            return Condition(f"{peer} {what}", Need.REPLACE)
        if state.revision != service.revision:
            causes.append(f"{peer} runs another revision of its part")
            need = Need.SETTLE
        elif state.health == "degraded":
            causes.append(f"{peer} says that its part is degraded")
    return Condition(_joined(*causes), need)


def _at_peers(facts: Facts, service: Service, changed_at: float) -> Condition:
    states, silences, remarks, is_provisional = {}, [], [], False
    is_current = time.monotonic() - changed_at > PEER_DELAY
    for peer in service.peers:
        reports = facts.registry.reports.peers.get(peer)
        if reports is None:
            remarks.append(f"{peer} does not report on its part")
        elif reports.silence or not reports.is_complete:
            why = reports.silence or "its broker has not answered yet"
            silences.append(f"the state of {peer}'s part is not known: {why}")
        else:
            state = reports.parts.get(records.part_id(service.attempt), ABSENT)
            if is_current or (state != ABSENT and state.revision == service.revision):
                states[peer] = state
            else:
                is_provisional = True
    found = of_parts(service, states)
    return found._replace(
        cause=_joined(found.cause, *silences),
        remark=_joined(*remarks),
        is_provisional=is_provisional,
    )


def of_service(
    facts: Facts, service: Service, booking: Booking | None, own: Condition, changed_at: float
) -> Condition:
    """Judges a service. `own` is its booking's condition, whose need is met separately."""
    tidying = Need.UNDO if service.doomed else None
    if service.intent is None:
        return Condition(need=tidying)
    if not service.attempt:
        return Condition("it is not set up", Need.REPLACE)
    if booking is None or booking.is_released:
        is_coming_back = own.need is Need.TAKE_BACK
        return Condition("it has no booking", None if is_coming_back else Need.SETTLE)
    is_across = not service.attempt.startswith(INSIDE)
    peers = _at_peers(facts, service, changed_at) if is_across else Condition()
    layout, need = booking.layout, tidying
    if booking.is_unverified or own.need is Need.TAKE_BACK:
        pass
    elif facts.registry.is_gone(
        facts.registry.reports.coordinator(service.attempt, layout.members)
    ):
        # Another head would not have the end point behind it.
        pass
    elif own.has_wrong_ends or (is_across and own.is_cut):
        need = Need.REPLACE
    elif peers.need is not None:
        need = peers.need
    elif (
        booking.alternate
        or layout.purpose.revision != service.revision
        or ownership.intent_of(layout) != service.intent
    ):
        need = Need.SETTLE
    return Condition(
        _joined(own.cause, peers.cause),
        need,
        _joined(own.remark, peers.remark),
        is_provisional=peers.is_provisional,
    )
