"""What gets from an ingress to where, whether anything loops, and which fields stay as they are."""

from collections.abc import Iterable, Iterator
from functools import partial

from flowsig.check.analysis import UNPROVEN, Analysis, sending
from flowsig.check.explore import Arrived
from flowsig.check.findings import Check, Finding, Verdict
from flowsig.check.model.network import Edge, Network
from flowsig.check.model.outcomes import End, Fate
from flowsig.check.packets.fields import FIELDS
from flowsig.check.packets.templates import PLAIN, Template, agree
from flowsig.check.properties.ranges import described
from flowsig.check.trace import Trace
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import Exit


def reach(analysis: Analysis, edge: Edge) -> Iterator[Finding]:
    note = partial(Finding, Check.REACH, service=edge.service)
    targets = _by_end(analysis, edge, Fate.DELIVERED)
    for target, arrivals in targets.items():
        sets = {template: analysis.union(each) for template, each in arrivals.items()}
        summary = f"{edge.title} reaches {target}: {described(analysis, edge, sets)}"
        yield note(Verdict.NOTE, summary, traces=example(analysis, edge, arrivals))
    unknown = list(_unknown(analysis, edge, Check.REACH, "where packets get to"))
    if not targets and not unknown:
        drops = _by_end(analysis, edge, Fate.DROPPED)
        traces = example(analysis, edge, next(iter(drops.values()), {}))
        yield note(Verdict.NOTE, f"nothing that comes in by {edge.title} leaves", traces=traces)
    yield from unknown


def loops(analysis: Analysis, edge: Edge) -> Iterator[Finding]:
    finding = partial(Finding, Check.LOOPS, service=edge.service)
    sides = [
        each
        for each in analysis.network.edges
        if each.service == edge.service and not each.is_ingress
    ]
    is_first = edge is next(
        each for each in analysis.network.ingresses if each.service == edge.service
    )
    for start in (edge, *sides) if is_first and _can_go_round(analysis.network) else (edge,):
        for arrivals in _by_end(analysis, start, Fate.LOOPS).values():
            box = next(iter(arrivals.values()))[0].end.box
            assert box
            if traces := example(analysis, start, arrivals):
                summary = f"packets from {start.title} go round in a loop through {box.title}"
                yield finding(Verdict.VIOLATED, summary, origin=box.origin, traces=traces)
            else:
                summary = f"packets from {start.title} may loop through {box.title}: {UNPROVEN}"
                yield finding(Verdict.UNKNOWN, summary, origin=box.origin)
            return
    unknown = list(_unknown(analysis, edge, Check.LOOPS, "whether packets loop"))
    yield from unknown or [finding(Verdict.HOLDS, f"no packet from {edge.title} loops")]


def _can_go_round(network: Network) -> bool:
    """Whether the boxes have a cycle.

    If not, loops need not be looked for from the egresses too.
    """
    if len({each.service for each in network.edges}) > 1:
        return True
    return any(Exit.FORKED is ending.exit for box in network.boxes for ending in box.code.endings)


def fields(analysis: Analysis, edge: Edge) -> Iterator[Finding]:
    for target, arrivals in _by_end(analysis, edge, Fate.DELIVERED).items():
        present, changing = set[str](), dict[str, tuple[Template, Arrived, Truth]]()
        for template, each in arrivals.items():
            present |= template.fields.keys()
            for arrived in each:
                for name, where in changed(analysis, template, arrived, template.compared).items():
                    changing.setdefault(name, (template, arrived, where))
        kept = ", ".join(name for name in FIELDS if name in present - changing.keys()) or "no field"
        summary = f"from {edge.title} to {target}: always unchanged: {kept}"
        traces: tuple[Trace, ...] = ()
        if names := [name for name in FIELDS if name in changing]:
            summary += f"; can change: {', '.join(names)}"
            template, arrived, where = changing[names[0]]
            traces = analysis.shown(
                [template], where, sending(edge, partial(_ends_as, arrived.end))
            )
        yield Finding(Check.FIELDS, Verdict.NOTE, summary, edge.service, traces=traces)
    yield from _unknown(analysis, edge, Check.FIELDS, "which fields stay")


def changed(
    analysis: Analysis, template: Template, arrived: Arrived, names: Iterable[str]
) -> dict[str, Truth]:
    """Returns, for each field that is not known to stay, the packets in which it may change."""
    after, found = template.compared_in(arrived.packets), {}
    for name in names:
        if (
            where := arrived.guard & ~agree(analysis.machine, template.compared, after, [name])
        ).satisfiable():
            found[name] = where
    return found


def example(
    analysis: Analysis, edge: Edge, arrivals: dict[Template, list[Arrived]]
) -> tuple[Trace, ...]:
    for template, each in arrivals.items():
        where, play = analysis.union(each), sending(edge, partial(_ends_as, each[0].end))
        plain = where & analysis.all_ordinary(edge, template)
        if traces := analysis.shown([template], plain if plain.satisfiable() else where, play):
            return traces
    return ()


def _ends_as(end: End, trace: Trace) -> bool:
    return any((path.end.fate, path.end.edge) == (end.fate, end.edge) for path in trace.paths)


def _by_end(analysis: Analysis, edge: Edge, fate: Fate) -> dict[str, dict[Template, list[Arrived]]]:
    found: dict[str, dict[Template, list[Arrived]]] = {}
    for template in map(analysis.template, PLAIN):
        for each in analysis.explored(edge, template).of(fate):
            name = each.end.edge.title if each.end.edge else str(each.end)
            found.setdefault(name, {}).setdefault(template, []).append(each)
    return found


def _unknown(analysis: Analysis, edge: Edge, check: Check, what: str) -> Iterator[Finding]:
    for end, arrivals in _by_end(analysis, edge, Fate.UNKNOWN).items():
        box = next(iter(arrivals.values()))[0].end.box
        summary = f"{what}: traffic from {edge.title} {end}"
        traces = example(analysis, edge, arrivals)
        yield Finding(
            check, Verdict.UNKNOWN, summary, edge.service, box.origin if box else None, traces
        )
