"""Whether what the operator has stated holds."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from flowsig.check.analysis import UNPROVEN, Analysis, Play, Played, across, crosses, sending
from flowsig.check.explore import Arrived, Explored, Explorer, Logs
from flowsig.check.findings import Check, Demand, Expectation, Finding, Verdict
from flowsig.check.model.network import Edge
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets.fields import FIELDS, values_of
from flowsig.check.packets.samples import matches
from flowsig.check.packets.templates import FLOW_FIELDS, ODD, PLAIN, Template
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

    templates: tuple[Template, ...]
    where: Truth
    play: Play
    unknown: str = ""


class Opening(NamedTuple):
    """Connections that come before the packets that an expectation is about."""

    edge: Edge
    template: Template
    logs: Logs
    where: Truth
    later: Pattern

    def play(self, then: Play, tracer: Tracer, sent: list[bytes]) -> Played:
        first = handshake.failing(self.edge, tracer, sent[:1], from_the_start=True)
        traces, shows = then(tracer, sent[1:])
        # The likeliest packets to profit by a connection are its own.
        for own in first.traces:
            if (
                not shows
                and own.edge is traces[-1].edge
                and matches(self.later, own.frame, self.edge.sets)
            ):
                traces, shows = then(tracer, [own.frame] * len(sent[1:]))
        return Played((*first.traces, *traces), shows and not first.shows)


def _as_anothers(logs: Logs) -> Logs:
    return {box: tuple(w._replace(by_another=True) for w in log) for box, log in logs.items()}


def _opening(analysis: Analysis, expectation: Expectation) -> Opening | None:
    for edge in _edges(analysis, expectation._replace(edge="")):
        for form in handshake.FORMS:
            template = analysis.template(form, name="opening")
            among = analysis.matching(expectation.after, template, edge.sets) & handshake.syns(
                analysis, template
            )
            among &= analysis.all_ordinary(edge, template)
            for logs, where in handshake.handshakes(analysis, edge, template, among).made:
                return Opening(
                    edge, template, _as_anothers(logs), where, parse(expectation.pattern)
                )
    return None


def title(expectation: Expectation) -> str:
    fields = ",".join(expectation.fields)
    edge = expectation.edge and f"from {expectation.edge}"
    after = expectation.after and f"after {expectation.after}"
    return " ".join(
        filter(None, (expectation.demand.value, fields, expectation.pattern, edge, after))
    )


def judge(analysis: Analysis, expectation: Expectation) -> Iterator[Finding]:
    own, demand = _edges(analysis, expectation), expectation.demand
    edges = list(dict.fromkeys([*own, *(other for each in own for other in each.narrower)]))

    def finding(verdict: Verdict, text: str, traces: tuple[Trace, ...] = ()) -> Finding:
        summary, whose = f"{title(expectation)}: {text}", (expectation.service, expectation.origin)
        return Finding(Check.EXPECT, verdict, summary, *whose, traces, expectation.stated, (*own,))

    forms = {Demand.ALLOW: PLAIN, Demand.CONNECT: handshake.FORMS}.get(demand, PLAIN + ODD)
    named = own[0].sets if expectation.sets is None else expectation.sets
    sets = {
        template: analysis.matching(expectation.pattern, template, named)
        for template in map(analysis.template, forms)
    }
    if demand is Demand.CONNECT:
        sets = {
            template: where & handshake.syns(analysis, template) for template, where in sets.items()
        }
    if not (sets := {template: where for template, where in sets.items() if where.satisfiable()}):
        templates = map(analysis.template, forms) if "@" in expectation.pattern else ()
        if any(analysis.matching(expectation.pattern, e).satisfiable() for e in templates):
            yield finding(Verdict.HOLDS, "no packet matches, with what its sets hold now")
            return
        kind = "SYN" if demand is Demand.CONNECT else "packet of the kinds that are checked"
        yield finding(Verdict.UNKNOWN, f"no {kind} matches the pattern")
        return
    opening = None
    if expectation.after:
        if not (opening := _opening(analysis, expectation)):
            yield finding(Verdict.UNKNOWN, "no such earlier connection is known to work")
            return
        analysis = analysis.after(opening.logs, opening.where)
        sets = {template: where & opening.where for template, where in sets.items()}
    untaken = tuple(_untaken(analysis, edges, sets)) if demand is Demand.DENY else ()
    analysis = analysis.focused_on(sets)
    suspect, holding = _DEMANDS[demand]
    try:
        suspicions = suspect(analysis, expectation, edges, sets)
        if demand is Demand.KEEP and _is_kept_whatever_the_rules(
            analysis, expectation, edges, sets
        ):
            suspicions = iter(())
        verdict, text, traces = _tried(analysis, expectation, edges[0], suspicions, opening)
    except Undecided as error:
        verdict, text, traces = Verdict.UNKNOWN, str(error), ()
    if verdict is Verdict.VIOLATED and "@" in expectation.pattern:
        # What a large set holds may have been guessed.
        sent = (each.frame for each in traces if each.edge in edges)
        if not any(matches(parse(expectation.pattern), each, named) for each in sent):
            verdict, text, traces = Verdict.UNKNOWN, "it depends on all that a large set holds", ()
    if verdict is Verdict.HOLDS:
        text = holding.format(f"that comes in at {_listed(own)}")
    if untaken and verdict is Verdict.HOLDS:
        text += (
            f" the service; but it does not take {describe(untaken[0].frame)}, "
            "which a host that forwards lets by"
        )
    yield finding(verdict, text, traces)._replace(untaken=untaken)


def _tried(
    analysis: Analysis,
    expectation: Expectation,
    edge: Edge,
    suspicions: Iterator[Suspicion],
    opening: Opening | None,
) -> tuple[Verdict, str, tuple[Trace, ...]]:
    doubt = None
    for templates, where, play, unknown in suspicions:
        if not where.satisfiable() or (unknown and doubt):
            continue
        if opening:
            templates, play = (opening.template, *templates), partial(opening.play, play)
        plain = where & analysis.all_ordinary(edge, templates[-1])
        traces = analysis.shown(templates, plain, play) or analysis.shown(
            templates, where & ~plain, play
        )
        if traces and not unknown:
            return Verdict.VIOLATED, _fault(expectation, traces), traces
        text = f"such a packet {unknown}" if unknown else f"it may be broken: {UNPROVEN}"
        doubt = doubt or (Verdict.UNKNOWN, text, traces)
    return doubt or (Verdict.HOLDS, "", ())


def _listed(edges: list[Edge]) -> str:
    titles = list(dict.fromkeys(each.title for each in edges))
    more = f" or {len(titles) - _MAX_NAMED} more" * (len(titles) > _MAX_NAMED)
    return " or ".join(titles[:_MAX_NAMED]) + more


def _untaken(analysis: Analysis, edges: list[Edge], sets: dict[Template, Truth]) -> Iterator[Trace]:
    """Yields, for each NIC and family, a packet that no edge takes and that a host
    could forward."""
    places: dict[tuple[str, str], list[Edge]] = {}
    for edge in edges:
        if edge.nic:
            places.setdefault((edge.platform, edge.nic), []).append(edge)
    for (first, *others), family in product(places.values(), (4, 6)):
        for template, where in sets.items():
            if template.form.family != family:
                continue
            for edge in (first, *others):
                where &= analysis.left_alone(edge, template)
            plain, play = where & analysis.all_ordinary(first, template), sending(first, bool)
            if where.satisfiable():
                yield analysis.shown([template], plain if plain.satisfiable() else where, play)[0]
                break


def _edges(analysis: Analysis, expectation: Expectation) -> list[Edge]:
    for name in expectation.fields:
        if name not in FIELDS:
            raise ValueError(f"there is no field {quoted(name)}{suggestion(name, FIELDS)}")
    own = [each for each in analysis.network.edges if expectation.service in ("", each.service)]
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
    path = next((each for each in last.paths if crosses(last.edge, each.end)), last.paths[0])
    return f"{'the last of these packets' if len(traces) > 1 else 'this packet'} {path.end}"


def _gets_across(trace: Trace) -> bool:
    return any(crosses(trace.edge, path.end) for path in trace.paths)


def _is_lost(trace: Trace) -> bool:
    return not _gets_across(trace) and not _is_unknown(trace)


def _is_unknown(trace: Trace) -> bool:
    return any(path.end.fate is Fate.UNKNOWN for path in trace.paths)


def _altered(names: tuple[str, ...], trace: Trace) -> str:
    before = values_of(trace.frame)
    afters = [values_of(path.frame) for path in trace.paths if crosses(trace.edge, path.end)]
    return next((n for n in names for after in afters if before.get(n) != after.get(n)), "")


def _unknown(
    edge: Edge, templates: tuple[Template, ...], where: Truth, arrivals: list[Arrived]
) -> Iterator[Suspicion]:
    for each in arrivals:
        yield Suspicion(templates, where & each.guard, sending(edge, _is_unknown), str(each.end))


def _later(
    analysis: Analysis, edge: Edge, earlier: Template, template: Template, where: Truth
) -> Iterator[Explored]:
    """Follows the packets again, after another of their flow has left state behind."""
    explore = partial(analysis.explorer.explore, focus=analysis.focus.get(template))
    first = explore(edge, earlier.packets, where & earlier.guard, analysis.logs)
    if first.written:
        logs = first.left_behind(analysis.logs)
        yield explore(edge, template.packets, where & earlier.guard, logs)


def _passes(
    analysis: Analysis, edge: Edge, template: Template, where: Truth
) -> Iterator[tuple[tuple[Template, ...], Explored]]:
    yield (template,), analysis.explored(edge, template)
    if template.form.oddity or not analysis.explored(edge, template).written:
        return
    flow = {each.name: each.term for each in template.inputs if each.name in FLOW_FIELDS}
    earlier = analysis.template(template.form, flow, "earlier")
    for each in _later(analysis, edge, earlier, template, where):
        yield (earlier, template), each


def _deny(
    analysis: Analysis, _: Expectation, edges: list[Edge], sets: dict[Template, Truth]
) -> Iterator[Suspicion]:
    for edge in edges:
        for template, where in sets.items():
            for templates, explored in _passes(analysis, edge, template, where):
                leaving = where & analysis.union(across(edge, explored))
                yield Suspicion(templates, leaving, sending(edge, _gets_across))
                yield from _unknown(edge, templates, where, explored.of(Fate.UNKNOWN))


def _keep(
    analysis: Analysis, expectation: Expectation, edges: list[Edge], sets: dict[Template, Truth]
) -> Iterator[Suspicion]:
    for edge in edges:
        play = sending(edge, partial(_altered, expectation.fields))
        for template, where in sets.items():
            names = [name for name in expectation.fields if name in template.compared]
            for templates, explored in _passes(analysis, edge, template, where) if names else ():
                for each in across(edge, explored):
                    changing = analysis.bdd.union(changed(analysis, template, each, names).values())
                    yield Suspicion(templates, where & changing, play)
                yield from _unknown(edge, templates, where, explored.of(Fate.UNKNOWN))


def _is_kept_whatever_the_rules(
    analysis: Analysis, expectation: Expectation, edges: list[Edge], sets: dict[Template, Truth]
) -> bool:
    """Tries a proof in which long lists may decide anything, since they seldom bear on a field."""
    if not analysis.focus:
        return False
    loose = analysis.after(analysis.logs, analysis.given)
    loose.explorer = Explorer(analysis.machine)
    with analysis.machine.lists.blurred():
        return not any(each.where.satisfiable() for each in _keep(loose, expectation, edges, sets))


def _meant(
    analysis: Analysis, edges: list[Edge], sets: dict[Template, Truth]
) -> Iterator[tuple[Edge, Template, Truth]]:
    """Yields the ordinary packets of the sets, for each edge that is to let them through."""
    limits = []
    for template in sets:
        explored = [analysis.explored(edge, template) for edge in edges]
        for_hosts = analysis.bdd.union(map(analysis.for_platforms, explored))
        limits.append([*analysis.ordinary(edges[0], template), ~for_hosts])
    for limit in zip(*limits, strict=True):
        narrower = {
            template: where & each
            for (template, where), each in zip(sets.items(), limit, strict=True)
        }
        if any(each.satisfiable() for each in narrower.values()):
            sets = narrower
    for template, where in sets.items():
        untaken = [
            analysis.union(analysis.explored(edge, template).untaken(edge)) for edge in edges
        ]
        for edge, left in zip(edges, untaken, strict=True):
            yield edge, template, where & ~left
        yield edges[0], template, where & ~analysis.bdd.union(~each for each in untaken)


def _allow(
    analysis: Analysis, _: Expectation, edges: list[Edge], sets: dict[Template, Truth]
) -> Iterator[Suspicion]:
    for edge, template, where in _meant(analysis, edges, sets):
        explored, play = analysis.explored(edge, template), sending(edge, _is_lost)
        lost = where & ~(analysis.union(across(edge, explored)) | analysis.overloaded(explored))
        yield from _unknown(edge, (template,), lost, explored.of(Fate.UNKNOWN))
        lost &= ~analysis.union(explored.of(Fate.UNKNOWN))
        if "flags" not in template.fields or not lost.satisfiable():
            yield Suspicion((template,), lost, play)
            continue
        is_syn = analysis.algebra.equal(template.fields["flags"], h.TCP_SYN)
        yield Suspicion((template,), lost & is_syn, play)
        lost &= ~is_syn
        syn = analysis.template(template.form, {"flags": h.TCP_SYN})
        for each in _later(analysis, edge, syn, template, lost):
            yield from _unknown(edge, (syn, template), lost, each.of(Fate.UNKNOWN))
            lost &= ~analysis.union([*across(edge, each), *each.of(Fate.UNKNOWN)])
            lost &= ~analysis.overloaded(each)
        yield Suspicion((syn, template), lost, play)


def _connect(
    analysis: Analysis, _: Expectation, edges: list[Edge], sets: dict[Template, Truth]
) -> Iterator[Suspicion]:
    for edge, template, where in _meant(analysis, edges, sets):
        if where.satisfiable():
            tried = handshake.handshakes(analysis, edge, template, where)
            failed, play = (
                where & ~(tried.succeed | tried.excused),
                partial(handshake.failing, edge, from_the_start=True),
            )
            yield Suspicion((template,), failed & ~analysis.union(tried.unknown), play)
            yield from _unknown(edge, (template,), failed, tried.unknown)


_DEMANDS = {
    Demand.ALLOW: (_allow, "every such packet {} gets through"),
    Demand.DENY: (_deny, "no such packet {} gets through"),
    Demand.CONNECT: (_connect, "every such SYN {} makes a connection"),
    Demand.KEEP: (_keep, "no such packet {} leaves with another value"),
}
