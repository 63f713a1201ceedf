"""Follows all packets of a template through the boxes, to all their ends."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from flowsig.check.model import outcomes
from flowsig.check.model.network import Box, Edge, Link
from flowsig.check.model.outcomes import MAX_VISITS, End, Fate
from flowsig.compiler.ir.statements import Listing, Point
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import Code
from flowsig.symbolic.machine import Machine, Outcome, Packets
from flowsig.symbolic.tables import Contents, Log
from flowsig.symbolic.terms import Number

Logs = Mapping[Box, Log]
"""The state that a flow has left in each box. It travels with the flow."""

NO_LOGS: Logs = {}
_STEPS_A_HOP = 20


@dataclass(eq=False)
class Arrived:
    end: End
    packets: Packets
    logs: Logs
    reached: Truth
    """The packets that got as far as the last box."""

    @cached_property
    def guard(self) -> Truth:
        """Returns the condition under which packets end this way. It may turn out to be false."""
        return self.reached & self.packets.guard


class Met(NamedTuple):
    box: Box
    listing: Listing
    number: Number
    reached: Truth
    guard: Truth


@dataclass(eq=False)
class Explored:
    arrivals: list[Arrived] = field(default_factory=list)
    met: list[Met] = field(default_factory=list)
    entered: list[tuple[Box, Truth]] = field(default_factory=list)
    written: list[tuple[Box, Truth, Log]] = field(default_factory=list)

    def left_behind(self, before: Logs) -> Logs:
        """Returns the boxes' state after these packets, however far each of them got."""
        logs = dict(before)
        for box, reached, log in self.written:
            logs[box] = (*logs.get(box, ()), *_only_for(log, reached))
        return logs

    def of(self, *fates: Fate) -> list[Arrived]:
        return [
            each for each in self.arrivals if each.end.fate in fates and each.guard.satisfiable()
        ]

    def untaken(self, edge: Edge) -> list[Arrived]:
        """Returns the packets that are not the service's traffic at the edge where they came in."""
        first = edge.entry and edge.entry.box
        return [each for each in self.of(Fate.UNTAKEN) if each.end.box is first]


class _Flow(NamedTuple):
    link: Link
    point: Point | None
    packets: Packets
    """The packets, under a guard that knows nothing of earlier boxes.

    So what a box does is worked out on small diagrams, and once for all the flows that bring it the
    same fields.
    """
    guard: Truth
    logs: Logs
    visits: Mapping[Hashable, tuple[Number, ...]]
    """The frame's length at each earlier visit to a place."""


class Explorer:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._codes: dict[Hashable, tuple[Code, Contents]] = {}
        self._of_box: dict[Box, tuple[Code, Contents]] = {}
        self._focus: Truth | None = None
        self._outcomes: dict[Hashable, Outcome] = {}
        self._pure: dict[Hashable, list[tuple[Outcome, list[Number]]]] = {}

    def explore(
        self,
        edge: Edge,
        packets: Packets,
        guard: Truth,
        logs: Logs = NO_LOGS,
        most_hops: float = math.inf,
        focus: Truth | None = None,
    ) -> Explored:
        """Follows the packets for which `guard` holds, from an edge to all their ends.

        `focus` is a plain set that holds them all. A long list of rules is run only on that.
        """
        self._focus = focus
        found, any_packet = Explored(), packets.guard
        if edge.entry is None:
            return Explored([Arrived(outcomes.NO_ENTRY, packets, logs, guard)])
        flows = [_Flow(edge.entry, None, packets, guard & any_packet, logs, {})]
        while flows and (most_hops := most_hops - 1) >= 0:
            # Held packets catch up first, so that they go on as one flow with the others.
            is_any_inside = any(each.point for each in flows)
            waiting = [each for each in flows if is_any_inside and not each.point]
            moving = [each for each in flows if each.point] if is_any_inside else flows
            flows = waiting + [e for flow in moving for e in self._advance(flow, any_packet, found)]
            if len(flows) > 1:
                flows = self._joined(flows)
        return found

    def _advance(self, flow: _Flow, any_packet: Truth, found: Explored) -> Iterator[_Flow]:
        machine, (box, port) = self._machine, flow.link
        machine.spend(_STEPS_A_HOP)
        place, length = (box, flow.point or port), flow.packets.frame.length
        earlier = flow.visits.get(place, ())
        end = outcomes.refusal(box, port)
        if (
            earlier
            and sum(not self._is_shorter(length, each, flow.guard) for each in earlier)
            >= MAX_VISITS
        ):
            end = End(Fate.LOOPS, box)
        found.entered.append((box, flow.guard))
        if end:
            found.arrivals.append(Arrived(end, flow.packets, flow.logs, flow.guard))
            return
        log = _within(flow.logs.get(box, ()), flow.guard)
        outcome = self._run(flow, log)
        logs = flow.logs
        if len(outcome.log) > len(log):
            logs = {**logs, box: outcome.log}
            found.written.append((box, flow.guard, outcome.log[len(log) :]))
        visits = {**flow.visits, place: (*earlier, length)}
        for where, listing, number in outcome.explained:
            found.met.append(Met(box, listing, number, flow.guard, where))
        for ending, packets in outcome.endings:
            following = outcomes.after(box, ending)
            if isinstance(following, End):
                if following.fate is Fate.DELIVERED and box.module.changes_frames:
                    packets = self._parsed(packets, any_packet)._replace(guard=packets.guard)
                found.arrivals.append(Arrived(following, packets, logs, flow.guard))
            elif following and (guard := flow.guard & packets.guard).satisfiable():
                if box.module.changes_frames:
                    packets = self._parsed(packets, any_packet)
                yield _Flow(
                    following, None, packets._replace(guard=any_packet), guard, logs, visits
                )
        for point, packets in outcome.forks:
            if (guard := flow.guard & packets.guard).satisfiable():
                yield _Flow(flow.link, point, packets, guard, logs, visits)

    def _joined(self, flows: list[_Flow]) -> list[_Flow]:
        found: dict[Hashable, _Flow] = {}
        for each in flows:
            key = (each.link, each.point, _key(each.packets) if each.point else each.packets.frame)
            if other := found.get(key):
                packets = each.packets
                if packets.words != other.packets.words:
                    packets = self._machine.parsed(packets)
                logs, guard = _joined_logs(each, other), each.guard | other.guard
                each = each._replace(packets=packets, logs=logs, guard=guard)
            found[key] = each
        return list(found.values())

    def _parsed(self, packets: Packets, any_packet: Truth) -> Packets:
        return self._machine.parsed(packets._replace(guard=any_packet))

    def _run(self, flow: _Flow, log: Log) -> Outcome:
        box, port = flow.link
        if box not in self._of_box:
            same = box.identity
            if same not in self._codes:
                self._codes[same] = box.code, Contents(self._machine.algebra, box.module, box.code)
            self._of_box[box] = self._codes[same]
        code, contents = self._of_box[box]
        start = flow.point or code.starts[port]
        packets, memory = flow.packets, self._machine.memory
        if self._focus is not None and code.has_long_list:
            packets = packets._replace(guard=packets.guard & self._focus)
        alike = self._pure.setdefault((contents, start, packets.guard), [])
        for outcome, values in () if log or flow.point else alike:
            if values == [memory.load(packets.words, *each) for each in outcome.reads or ()]:
                ended = [(end, packets._replace(guard=each.guard)) for end, each in outcome.endings]
                return outcome._replace(endings=ended)
        key = (contents, start, _key(packets), log)
        if key not in self._outcomes:
            outcome = self._machine.run(code, start, packets, contents, log, box.sets)
            self._outcomes[key] = outcome
            if outcome.reads is not None and not flow.point:
                alike.append((outcome, [memory.load(packets.words, *at) for at in outcome.reads]))
        return self._outcomes[key]

    def _is_shorter(self, length: Number, earlier: Number, guard: Truth) -> bool:
        return guard.imp(self._machine.algebra.compare("<", length, earlier)).valid()


def _joined_logs(one: _Flow, other: _Flow) -> Logs:
    if one.logs is other.logs:
        return one.logs
    logs = {**one.logs, **other.logs}
    for box in logs:
        ours, theirs = one.logs.get(box, ()), other.logs.get(box, ())
        if ours is not theirs:
            logs[box] = (*_only_for(ours, one.guard), *_only_for(theirs, other.guard))
    return logs


def _only_for(log: Log, guard: Truth) -> Log:
    narrowed = {where: where & guard for where in {each.where for each in log}}
    return tuple(each._replace(where=narrowed[each.where]) for each in log)


def _key(packets: Packets) -> Hashable:
    return packets.guard, packets.frame, tuple(packets.words.items())


def _within(log: Log, guard: Truth) -> Log:
    """Simplifies a box's state by leaving out the conditions that `guard` decides."""
    if not log:
        return log
    decided = {}
    for where in {each.where for each in log}:
        both = where & guard
        decided[where] = (
            where.manager.true() if both == guard else where if both.satisfiable() else None
        )
    return tuple(
        each._replace(where=now) for each in log if (now := decided[each.where]) is not None
    )
