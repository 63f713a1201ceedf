"""What all checks share: packet templates, their paths, and the confirmation by a real packet."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ipaddress import ip_network
from typing import NamedTuple

from flowsig import pattern
from flowsig.check.explore import NO_LOGS, Arrived, Explored, Explorer, Logs
from flowsig.check.findings import Budget
from flowsig.check.model.network import NOT_TRANSIT, Edge, Network
from flowsig.check.model.outcomes import End, Fate
from flowsig.check.packets.matching import Matcher
from flowsig.check.packets.templates import FLOW_FIELDS, Form, Template
from flowsig.check.packets.witnesses import witnesses
from flowsig.check.trace import Trace, Tracer
from flowsig.nslp.model import Direction
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.machine import Machine
from flowsig.symbolic.sets import Sets
from flowsig.symbolic.terms import Number

OVERLOADS = ("full", "over-limit", "queue-full", "limited")
"""The counters of drops that are caused by load, and not by the packet itself."""
UNPROVEN = "it depends on a hash, on chance or on state, and no packet that was tried showed it"

_ATTEMPTS, _REPEATS = 12, 8
_NOT_UNICAST = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 224.0.0.0/3 ::/127 fe80::/10 ff00::/8"


class Played(NamedTuple):
    traces: tuple[Trace, ...]
    shows: bool


Play = Callable[[Tracer, list[bytes]], Played]
"""Sends a witness's frames, and says whether what was predicted happened."""


class _Remembering(Tracer):
    """Caches explorations, since several checks want the paths of the same first packet."""

    def __init__(self, seed: int, firsts: dict[tuple[Edge, bytes, int], Trace]) -> None:
        super().__init__(seed)
        self._firsts, self._is_used = firsts, False
        self._skipped: Trace | None = None

    def send(self, edge: Edge, frame: bytes) -> Trace:
        if self._skipped:
            super().send(self._skipped.edge, self._skipped.frame)
            self._skipped = None
        if self._is_used:
            return super().send(edge, frame)
        self._is_used, key = True, (edge, frame, self._seed)
        self._skipped = self._firsts.get(key)
        if not self._skipped:
            self._firsts[key] = super().send(edge, frame)
        return self._firsts[key]


class Analysis:
    def __init__(self, network: Network, budget: Budget) -> None:
        self.network, self.machine = network, Machine(*budget)
        self.algebra, self.bdd = self.machine.algebra, self.machine.algebra.bdd
        self.explorer = Explorer(self.machine)
        self._templates: dict[object, Template] = {}
        self._explored: dict[tuple[Edge, Template], Explored] = {}
        self._firsts: dict[tuple[Edge, bytes, int], Trace] = {}
        self.logs, self.given = NO_LOGS, self.bdd.true
        """The state that an earlier connection has left in the boxes, and which connections leave
        it.
        """
        self.focus: dict[Template, Truth] = {}
        """For some templates, the only flows that are followed."""
        self._matchers: dict[str, Matcher] = {}
        self._matching: dict[tuple[str, Template, Sets], Truth] = {}

    def template(
        self, form: Form, given: Mapping[str, Number] | None = None, name: str = ""
    ) -> Template:
        key = (form, name, *(given or {}).items())
        if key not in self._templates:
            self._templates[key] = Template(self.machine, form, given, name)
        return self._templates[key]

    def explored(self, edge: Edge, template: Template) -> Explored:
        """Follows a template's packets from an edge, each as the first packet of its flow."""
        if (edge, template) not in self._explored:
            focus = self.focus.get(template)
            guard = template.guard & self.given & (self.bdd.true if focus is None else focus)
            self._explored[edge, template] = self.explorer.explore(
                edge, template.packets, guard, self.logs, focus=focus
            )
        return self._explored[edge, template]

    def left_alone(self, edge: Edge, template: Template) -> Truth:
        """Returns the transit packets that the edge does not take. No PM's code is run for this."""
        explored = self.explorer.explore(edge, template.packets, template.guard, most_hops=1)
        return self.union(each for each in explored.untaken(edge) if not each.end.cause)

    def after(self, logs: Logs, given: Truth) -> Analysis:
        later = copy.copy(self)
        later.logs, later.given, later._explored = logs, given, {}
        return later

    def focused_on(self, sets: Mapping[Template, Truth]) -> Analysis:
        """Returns an analysis that follows only the flows of these packets, if that saves work.

        Most rules of a long list have no bearing on one expectation.
        """
        if not self.network.has_long_list:
            return self
        narrower = self.after(self.logs, self.given)
        narrower.focus = {}
        for template, where in sets.items():
            terms = [each.term for each in template.inputs if each.name in FLOW_FIELDS]
            bits = (bit for t in terms for bit in self.algebra.bits(t, 0, t.high.bit_length()))
            narrower.focus[template] = where.exists(self.bdd.all_but(bits))
        return narrower

    def matching(self, text: str, template: Template, sets: Sets = None) -> Truth:
        if (text, template, sets) not in self._matching:
            if text not in self._matchers:
                self._matchers[text] = Matcher([pattern.parse(text)])
            self._matching[text, template, sets] = template.guard & self._matchers[text].matches(
                self.machine, template.packets, sets
            )
        return self._matching[text, template, sets]

    def union(self, arrivals: Iterable[Arrived]) -> Truth:
        return self.bdd.union(each.guard for each in arrivals)

    def overloaded(self, explored: Explored) -> Truth:
        """Returns the packets that are dropped only under load, and not by a queue of size zero."""
        dropped = self.union(each for each in explored.arrivals if each.end.cause in OVERLOADS)
        if not dropped.satisfiable():
            return dropped
        inputs = {each.term for template in self._templates.values() for each in template.inputs}
        bits = (bit for t in inputs for bit in self.algebra.bits(t, 0, t.high.bit_length()))
        return dropped & ~dropped.forall(self.bdd.all_but(bits))

    def for_platforms(self, explored: Explored) -> Truth:
        return self.union(each for each in explored.arrivals if each.end.cause == NOT_TRANSIT)

    def excused(self, explored: Explored) -> Truth:
        return self.overloaded(explored) | self.for_platforms(explored)

    def ordinary(self, edge: Edge, template: Template) -> Iterator[Truth]:
        """Yields what is true of the packets that an operator has in mind, unless told
        otherwise."""
        within, fields = self.algebra.within, template.fields
        for end in ("src", "dst"):
            yield ~self.bdd.union(
                within(fields[end], *each) for each in _SPECIAL[template.form.family]
            )
        for mac in template.macs.values():
            yield within(self.algebra.slice(mac, 40, 1), 0, 0) & ~within(mac, 0, 0)
        yield within(fields["ttl"], 32, 255)
        is_echo = self.matching("icmp type echo or icmp6 type echo", template)
        yield is_echo if "icmp-type" in fields else self.bdd.true
        claimed = (
            self.algebra.equal(fields[end], int(each.address))
            for box in self.network.boxes
            for each in box.module.claims
            for end in ("src", "dst")[: 1 + (edge.is_ingress and each.side is Direction.EGRESS)]
            if (edge.is_ingress or each.side is Direction.EGRESS)
            and each.address.version == template.form.family
        )
        yield ~self.bdd.union(claimed)

    def all_ordinary(self, edge: Edge, template: Template) -> Truth:
        return template.guard & ~self.bdd.union(~each for each in self.ordinary(edge, template))

    def shown(self, templates: Sequence[Template], among: Truth, play: Play) -> tuple[Trace, ...]:
        """Confirms a prediction with a real packet.

        Returns its traces, or nothing if none behaved so.
        """
        if (certain := among & self.machine.memberships.certain).satisfiable():
            among = certain
        for attempt, frames in enumerate(witnesses(templates, among, _ATTEMPTS)):
            tracer, traces = _Remembering(attempt, self._firsts), list[Trace]()
            # What takes turns, or counts, shows its other side only to later packets.
            for _ in range(_REPEATS if attempt == _ATTEMPTS - 1 else 1):
                played = play(tracer, frames)
                traces += played.traces
                self.machine.spend(
                    sum(50 * len(path.steps) for t in played.traces for path in t.paths)
                )
                if played.shows:
                    return tuple(traces)
        return ()


def sending(edge: Edge, shows: Callable[[Trace], object]) -> Play:
    """Makes a Play that sends all frames in at the edge, and judges the last one."""

    def play(tracer: Tracer, frames: list[bytes]) -> Played:
        traces = tuple(tracer.send(edge, each) for each in frames)
        return Played(traces, bool(shows(traces[-1])))

    return play


def crosses(edge: Edge, end: End) -> bool:
    """Whether a packet that came in at the edge leaves on the other side of the network."""
    return end.edge is not None and end.edge.is_ingress != edge.is_ingress


def across(edge: Edge, explored: Explored) -> list[Arrived]:
    return [each for each in explored.of(Fate.DELIVERED) if crosses(edge, each.end)]


_SPECIAL = {
    family: [
        (int(each[0]), int(each[-1]))
        for each in map(ip_network, _NOT_UNICAST.split())
        if each.version == family
    ]
    for family in (4, 6)
}
