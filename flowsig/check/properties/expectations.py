"""Whether what the operator has stated holds."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from flowsig.check.analysis import UNPROVEN, Inquiry, Play, Played, across, crosses, sending
from flowsig.check.explore import Arrived, Explored, Logs
from flowsig.check.findings import Check, Demand, Expectation, Finding, Verdict
from flowsig.check.model.network import Edge
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets.fields import FIELDS, values_of
from flowsig.check.packets.samples import matches
from flowsig.check.packets.templates import FLOW_FIELDS, ODD, PLAIN, Shape
from flowsig.check.packets.text import describe
from flowsig.check.properties import handshake
from flowsig.check.properties.reach import changed
from flowsig.check.trace import Trace, Tracer
from flowsig.compiler import headers as h
from flowsig.pattern import Pattern, parse
from flowsig.symbolic.bdd import Truth, Undecided
from flowsig.text import quoted, suggestion

_MAX_NAMED = 4


class Suspicion(NamedTuple):
    """Packets that may break the expectation. `unknown` says what they reach, if that is why."""

    shapes: tuple[Shape, ...]
    where: Truth
    play: Play
    unknown: str = ""


class Opening(NamedTuple):
    """Connections that come before the packets that an expectation is about."""

    edge: Edge
    shape: Shape
    logs: Logs
    where: Truth
    later: Pattern

    def play(self, then: Play, tracer: Tracer, sent: list[bytes]) -> Played:
        first = handshake.failing(self.edge, tracer, sent[:1], from_the_start=True)
        traces, shows = then(tracer, sent[1:])
        # The likeliest packets to profit by a connection are its own.
        for own in first.traces:
            if not shows and own.edge is traces[-1].edge and matches(self.later, own.frame):
                traces, shows = then(tracer, [own.frame] * len(sent[1:]))
        return Played((*first.traces, *traces), shows and not first.shows)


def _as_anothers(logs: Logs) -> Logs:
    return {box: tuple(w._replace(by_another=True) for w in log) for box, log in logs.items()}


def _opening(inquiry: Inquiry, expectation: Expectation) -> Opening | None:
    for edge in _edges(inquiry, expectation._replace(edge="")):
        for form in handshake.FORMS:
            shape = inquiry.shape(form, name="opening")
            among = inquiry.matching(expectation.after, shape) & handshake.syns(inquiry, shape)
            among &= inquiry.all_ordinary(edge, shape)
            for logs, where in handshake.handshakes(inquiry, edge, shape, among).made:
                return Opening(edge, shape, _as_anothers(logs), where, parse(expectation.pattern))
    return None


def title(expectation: Expectation) -> str:
    fields = ",".join(expectation.fields)
    edge = expectation.edge and f"from {expectation.edge}"
    after = expectation.after and f"after {expectation.after}"
    return " ".join(
        filter(None, (expectation.demand.value, fields, expectation.pattern, edge, after))
    )


def judge(inquiry: Inquiry, expectation: Expectation) -> Iterator[Finding]:
    own, demand = _edges(inquiry, expectation), expectation.demand
    edges = list(dict.fromkeys([*own, *(other for each in own for other in each.narrower)]))

    def finding(verdict: Verdict, text: str, traces: tuple[Trace, ...] = ()) -> Finding:
        summary, whose = f"{title(expectation)}: {text}", (expectation.service, expectation.origin)
        return Finding(Check.EXPECT, verdict, summary, *whose, traces, expectation.stated, (*own,))

    forms = {Demand.ALLOW: PLAIN, Demand.CONNECT: handshake.FORMS}.get(demand, PLAIN + ODD)
    sets = {
        shape: inquiry.matching(expectation.pattern, shape) for shape in map(inquiry.shape, forms)
    }
    if demand is Demand.CONNECT:
        sets = {shape: where & handshake.syns(inquiry, shape) for shape, where in sets.items()}
    if not (sets := {shape: where for shape, where in sets.items() if where.satisfiable()}):
        kind = "SYN" if demand is Demand.CONNECT else "packet of the kinds that are checked"
        yield finding(Verdict.UNKNOWN, f"no {kind} matches the pattern")
        return
    opening = None
    if expectation.after:
        if not (opening := _opening(inquiry, expectation)):
            yield finding(Verdict.UNKNOWN, "no such earlier connection is known to work")
            return
        inquiry = inquiry.after(opening.logs, opening.where)
        sets = {shape: where & opening.where for shape, where in sets.items()}
    untaken = tuple(_untaken(inquiry, edges, sets)) if demand is Demand.DENY else ()
    suspect, holding = _DEMANDS[demand]
    try:
        suspicions = suspect(inquiry, expectation, edges, sets)
        verdict, text, traces = _tried(inquiry, expectation, edges[0], suspicions, opening)
    except Undecided as error:
        verdict, text, traces = Verdict.UNKNOWN, str(error), ()
    if verdict is Verdict.HOLDS:
        text = holding.format(f"that comes in at {_listed(own)}")
    if untaken and verdict is Verdict.HOLDS:
        text += (
            f" the service; but it does not take {describe(untaken[0].frame)}, "
            "which a host that forwards lets by"
        )
    yield finding(verdict, text, traces)._replace(untaken=untaken)


def _tried(
    inquiry: Inquiry,
    expectation: Expectation,
    edge: Edge,
    suspicions: Iterator[Suspicion],
    opening: Opening | None,
) -> tuple[Verdict, str, tuple[Trace, ...]]:
    doubt = None
    for shapes, where, play, unknown in suspicions:
        if not where.satisfiable() or (unknown and doubt):
            continue
        if opening:
            shapes, play = (opening.shape, *shapes), partial(opening.play, play)
        plain = where & inquiry.all_ordinary(edge, shapes[-1])
        traces = inquiry.shown(shapes, plain, play) or inquiry.shown(shapes, where & ~plain, play)
        if traces and not unknown:
            return Verdict.VIOLATED, _fault(expectation, traces), traces
        text = f"such a packet {unknown}" if unknown else f"it may be broken: {UNPROVEN}"
        doubt = doubt or (Verdict.UNKNOWN, text, traces)
    return doubt or (Verdict.HOLDS, "", ())


def _listed(edges: list[Edge]) -> str:
    titles = list(dict.fromkeys(each.title for each in edges))
    more = f" or {len(titles) - _MAX_NAMED} more" * (len(titles) > _MAX_NAMED)
    return " or ".join(titles[:_MAX_NAMED]) + more


def _untaken(inquiry: Inquiry, edges: list[Edge], sets: dict[Shape, Truth]) -> Iterator[Trace]:
    """For each NIC and family, a packet that a host could forward, and that no edge there takes."""
    places: dict[tuple[str, str], list[Edge]] = {}
    for edge in edges:
        if edge.nic:
            places.setdefault((edge.platform, edge.nic), []).append(edge)
    for (first, *others), family in product(places.values(), (4, 6)):
        for shape, where in sets.items():
            if shape.form.family != family:
                continue
            for edge in (first, *others):
                where &= inquiry.left_alone(edge, shape)
            plain, play = where & inquiry.all_ordinary(first, shape), sending(first, bool)
            if where.satisfiable():
                yield inquiry.shown([shape], plain if plain.satisfiable() else where, play)[0]
                break


def _edges(inquiry: Inquiry, expectation: Expectation) -> list[Edge]:
    for name in expectation.fields:
        if name not in FIELDS:
            raise ValueError(f"there is no field {quoted(name)}{suggestion(name, FIELDS)}")
    own = [each for each in inquiry.network.edges if expectation.service in ("", each.service)]
    wanted = expectation.edge
    if found := [each for each in own if (each.name == wanted if wanted else each.is_ingress)]:
        return found
    names = [each.name for each in own]
    raise ValueError(
        f"there is no edge {quoted(wanted)}{suggestion(wanted, names)}"
        if wanted
        else "there is no ingress"
    )


def _fault(expectation: Expectation, traces: tuple[Trace, ...]) -> str:
    last = traces[-1]
    if expectation.demand is Demand.CONNECT:
        return handshake.cause(traces)
    if expectation.demand is Demand.KEEP:
        return f"this packet's {_altered(expectation.fields, last)} is changed"
    way = next((each for each in last.ways if crosses(last.edge, each.end)), last.ways[0])
    return f"{'the last of these packets' if len(traces) > 1 else 'this packet'} {way.end}"


def _gets_across(trace: Trace) -> bool:
    return any(crosses(trace.edge, way.end) for way in trace.ways)


def _is_lost(trace: Trace) -> bool:
    return not _gets_across(trace) and not _is_unknown(trace)


def _is_unknown(trace: Trace) -> bool:
    return any(way.end.fate is Fate.UNKNOWN for way in trace.ways)


def _altered(names: tuple[str, ...], trace: Trace) -> str:
    before = values_of(trace.frame)
    afters = [values_of(way.frame) for way in trace.ways if crosses(trace.edge, way.end)]
    return next((n for n in names for after in afters if before.get(n) != after.get(n)), "")


def _unknown(
    edge: Edge, shapes: tuple[Shape, ...], where: Truth, arrivals: list[Arrived]
) -> Iterator[Suspicion]:
    for each in arrivals:
        yield Suspicion(shapes, where & each.guard, sending(edge, _is_unknown), str(each.end))


def _later(
    inquiry: Inquiry, edge: Edge, earlier: Shape, shape: Shape, where: Truth
) -> Iterator[Explored]:
    """The packets, after another of their flow has left state behind."""
    first = inquiry.explorer.explore(edge, earlier.packets, where & earlier.guard, inquiry.logs)
    if first.written:
        logs = first.left_behind(inquiry.logs)
        yield inquiry.explorer.explore(edge, shape.packets, where & earlier.guard, logs)


def _passes(
    inquiry: Inquiry, edge: Edge, shape: Shape, where: Truth
) -> Iterator[tuple[tuple[Shape, ...], Explored]]:
    yield (shape,), inquiry.explored(edge, shape)
    if shape.form.oddity or not inquiry.explored(edge, shape).written:
        return
    flow = {each.name: each.term for each in shape.inputs if each.name in FLOW_FIELDS}
    earlier = inquiry.shape(shape.form, flow, "earlier")
    for each in _later(inquiry, edge, earlier, shape, where):
        yield (earlier, shape), each


def _deny(
    inquiry: Inquiry, _: Expectation, edges: list[Edge], sets: dict[Shape, Truth]
) -> Iterator[Suspicion]:
    for edge in edges:
        for shape, where in sets.items():
            for shapes, explored in _passes(inquiry, edge, shape, where):
                leaving = where & inquiry.union(across(edge, explored))
                yield Suspicion(shapes, leaving, sending(edge, _gets_across))
                yield from _unknown(edge, shapes, where, explored.of(Fate.UNKNOWN))


def _keep(
    inquiry: Inquiry, expectation: Expectation, edges: list[Edge], sets: dict[Shape, Truth]
) -> Iterator[Suspicion]:
    for edge in edges:
        play = sending(edge, partial(_altered, expectation.fields))
        for shape, where in sets.items():
            names = [name for name in expectation.fields if name in shape.compared]
            for shapes, explored in _passes(inquiry, edge, shape, where) if names else ():
                for each in across(edge, explored):
                    changing = inquiry.logic.union(changed(inquiry, shape, each, names).values())
                    yield Suspicion(shapes, where & changing, play)
                yield from _unknown(edge, shapes, where, explored.of(Fate.UNKNOWN))


def _meant(
    inquiry: Inquiry, edges: list[Edge], sets: dict[Shape, Truth]
) -> Iterator[tuple[Edge, Shape, Truth]]:
    """The ordinary packets among them, for each edge that is to let them through."""
    limits = []
    for shape in sets:
        explored = [inquiry.explored(edge, shape) for edge in edges]
        for_hosts = inquiry.logic.union(map(inquiry.for_platforms, explored))
        limits.append([*inquiry.ordinary(edges[0], shape), ~for_hosts])
    for limit in zip(*limits, strict=True):
        narrower = {
            shape: where & each for (shape, where), each in zip(sets.items(), limit, strict=True)
        }
        if any(each.satisfiable() for each in narrower.values()):
            sets = narrower
    for shape, where in sets.items():
        untaken = [inquiry.union(inquiry.explored(edge, shape).untaken(edge)) for edge in edges]
        for edge, left in zip(edges, untaken, strict=True):
            yield edge, shape, where & ~left
        yield edges[0], shape, where & ~inquiry.logic.union(~each for each in untaken)


def _allow(
    inquiry: Inquiry, _: Expectation, edges: list[Edge], sets: dict[Shape, Truth]
) -> Iterator[Suspicion]:
    for edge, shape, where in _meant(inquiry, edges, sets):
        explored, play = inquiry.explored(edge, shape), sending(edge, _is_lost)
        lost = where & ~(inquiry.union(across(edge, explored)) | inquiry.overloaded(explored))
        yield from _unknown(edge, (shape,), lost, explored.of(Fate.UNKNOWN))
        lost &= ~inquiry.union(explored.of(Fate.UNKNOWN))
        if "flags" not in shape.fields or not lost.satisfiable():
            yield Suspicion((shape,), lost, play)
            continue
        is_syn = inquiry.algebra.equal(shape.fields["flags"], h.TCP_SYN)
        yield Suspicion((shape,), lost & is_syn, play)
        lost &= ~is_syn
        syn = inquiry.shape(shape.form, {"flags": h.TCP_SYN})
        for each in _later(inquiry, edge, syn, shape, lost):
            yield from _unknown(edge, (syn, shape), lost, each.of(Fate.UNKNOWN))
            lost &= ~inquiry.union([*across(edge, each), *each.of(Fate.UNKNOWN)])
            lost &= ~inquiry.overloaded(each)
        yield Suspicion((syn, shape), lost, play)


def _connect(
    inquiry: Inquiry, _: Expectation, edges: list[Edge], sets: dict[Shape, Truth]
) -> Iterator[Suspicion]:
    for edge, shape, where in _meant(inquiry, edges, sets):
        if where.satisfiable():
            tried = handshake.handshakes(inquiry, edge, shape, where)
            failed, play = (
                where & ~(tried.succeed | tried.excused),
                partial(handshake.failing, edge, from_the_start=True),
            )
            yield Suspicion((shape,), failed & ~inquiry.union(tried.unknown), play)
            yield from _unknown(edge, (shape,), failed, tried.unknown)


_DEMANDS = {
    Demand.ALLOW: (_allow, "every such packet {} gets through"),
    Demand.DENY: (_deny, "no such packet {} gets through"),
    Demand.CONNECT: (_connect, "every such SYN {} makes a connection"),
    Demand.KEEP: (_keep, "no such packet {} leaves with another value"),
}
