"""What an update changes for packets."""

from collections.abc import Iterator
from functools import partial

from flowsig.check.analysis import UNPROVEN, Analysis, Played
from flowsig.check.explore import Explored
from flowsig.check.findings import Check, Finding, Verdict
from flowsig.check.model.network import Edge, Network
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets.fields import values_of
from flowsig.check.packets.templates import PLAIN, Template, agree
from flowsig.check.properties.changed_rules import affected, changed_entries
from flowsig.check.properties.ranges import described
from flowsig.check.trace import Trace, Tracer
from flowsig.symbolic.bdd import Truth

_GAINED = "these now get through"


def differences(analysis: Analysis, before: Network) -> Iterator[Finding]:
    found: list[Finding] = []
    changed = changed_entries(before, analysis.network) if before.has_long_list else None
    for old, new in _pairs(before.ingresses, analysis.network.ingresses):
        if old and new and changed is not None:
            narrower = analysis.focused_on(dict(affected(analysis, changed, old, new)))
            found += _between(narrower, old, new)
        elif old and new:
            found += _between(analysis, old, new)
        elif edge := old or new:
            summary = f"the ingress {edge.title} is {'removed' if old else 'new'}"
            found.append(Finding(Check.UPDATE, Verdict.NOTE, summary, edge.service))
    same = "the update changes no field of any packet that comes in, nor where it leaves"
    yield from found or [Finding(Check.UPDATE, Verdict.HOLDS, same)]


def _place(edge: Edge | None) -> tuple[str, str] | None:
    return (edge.platform, edge.nic or edge.name) if edge else None


def _pairs(old: list[Edge], new: list[Edge]) -> Iterator[tuple[Edge | None, Edge | None]]:
    """Pairs old and new edges by the hosts that they face. A service's name only breaks ties."""
    left, unpaired = list(old), []
    for edge in new:
        same = [
            each for each in left if (_place(each), each.service) == (_place(edge), edge.service)
        ]
        if same:
            left.remove(same[0])
            yield same[0], edge
        else:
            unpaired.append(edge)
    for edge in unpaired:
        partner = next((each for each in left if _place(each) == _place(edge)), None)
        left = [each for each in left if each is not partner]
        yield partner, edge
    yield from ((each, None) for each in left)


def _between(analysis: Analysis, old: Edge, new: Edge) -> Iterator[Finding]:
    finding = partial(Finding, Check.UPDATE, service=new.service)
    kinds: dict[str, dict[Template, Truth]] = {}
    unknown: dict[str, None] = {}
    for template in map(analysis.template, PLAIN):
        was, now = analysis.explored(old, template), analysis.explored(new, template)
        lost = [*was.of(Fate.UNKNOWN), *now.of(Fate.UNKNOWN)]
        unknown |= {str(each.end): None for each in lost}
        known = ~(analysis.union(lost) | analysis.overloaded(was) | analysis.overloaded(now))
        for kind, where in _changes(analysis, template, was, now):
            if (where := where & known).satisfiable():
                sets = kinds.setdefault(kind, {})
                sets[template] = sets.get(template, where) | where
    for kind, sets in kinds.items():
        play, traces = partial(_differs, old, new), tuple[Trace, ...]()
        for template, where in sets.items():
            plain = where & analysis.all_ordinary(new, template)
            traces = traces or analysis.shown(
                [template], plain if plain.satisfiable() else where, play
            )
        # What was not followed may have passed too, and the description must set it apart.
        passed = {
            each: analysis.union(analysis.explored(old, each).of(Fate.DELIVERED))
            | ~analysis.focus.get(each, analysis.bdd.true)
            for each in sets
        }
        which = described(analysis, new, sets, None if kind == _GAINED else passed)
        summary = f"from {new.title}, {kind}: {which}"
        if traces:
            yield finding(Verdict.NOTE, summary, traces=traces[-2:])
        else:
            yield finding(Verdict.NOTE, f"perhaps, {summary}; {UNPROVEN}")
    for end in unknown:
        yield finding(Verdict.UNKNOWN, f"what the update changes: traffic from {new.title} {end}")


def _changes(
    analysis: Analysis, template: Template, was: Explored, now: Explored
) -> Iterator[tuple[str, Truth]]:
    machine, old, new = analysis.machine, was.of(Fate.DELIVERED), now.of(Fate.DELIVERED)
    yield _GAINED, analysis.union(new) & ~analysis.union(old)
    yield "these no longer get through", analysis.union(old) & ~analysis.union(new)
    for ours, theirs, verb in ((new, old, "now"), (old, new, "no longer")):
        for each in ours:
            there = [other for other in theirs if _place(other.end.edge) == _place(each.end.edge)]
            moved = each.guard & analysis.union(theirs) & ~analysis.union(there)
            yield f"these {verb} leave by {each.end.edge and each.end.edge.title}", moved
    for each in new:
        after = template.compared_in(each.packets)
        for other in old:
            if _place(other.end.edge) == _place(each.end.edge):
                both, before = each.guard & other.guard, template.compared_in(other.packets)
                for name in {**after, **before}:
                    yield (
                        f"these leave with another {name}",
                        both & ~agree(machine, before, after, [name]),
                    )


def _differs(old: Edge, new: Edge, tracer: Tracer, sent: list[bytes]) -> Played:
    traces = Tracer().send(old, sent[0]), Tracer().send(new, sent[0])
    was, now = (
        [(_place(path.end.edge), values_of(path.frame)) for path in each.delivered()]
        for each in traces
    )
    return Played(traces, was != now)
