"""Whether one tenant's service can see, or be passed off as, another's traffic."""

from collections.abc import Iterator
from functools import partial

from flowsig.check.analysis import UNPROVEN, Analysis, Play, Played, across, sending
from flowsig.check.explore import Explored
from flowsig.check.findings import Check, Finding, Verdict
from flowsig.check.model.network import Edge
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets import build
from flowsig.check.packets.fields import family_of
from flowsig.check.packets.templates import PLAIN, Template, fields_of
from flowsig.check.properties.handshake import answer_to
from flowsig.check.trace import Trace, Tracer
from flowsig.pattern.names import TCP, UDP
from flowsig.symbolic.bdd import Truth


def tenants(analysis: Analysis) -> Iterator[Finding]:
    if len({edge.tenant for edge in analysis.network.edges}) < 2:
        return
    found: dict[str, Finding] = {}
    for edge in analysis.network.ingresses:
        finding = partial(Finding, Check.ISOLATION, service=edge.service)
        for template in map(analysis.template, PLAIN):
            for summary, where, play in _leaks(analysis, edge, template):
                if not where.satisfiable() or (summary in found and found[summary].traces):
                    continue
                if traces := analysis.shown([template], where, play):
                    found[summary] = finding(Verdict.VIOLATED, summary, traces=traces)
                else:
                    found[summary] = finding(Verdict.UNKNOWN, f"whether {summary}: {UNPROVEN}")
            for each in analysis.explored(edge, template).of(Fate.UNKNOWN):
                summary = f"whether tenants are apart: traffic of {edge.tenant} {each.end}"
                found[summary] = finding(Verdict.UNKNOWN, summary)
    apart = "no tenant's service takes, enters or gets the replies to another tenant's traffic"
    yield from found.values() or [Finding(Check.ISOLATION, Verdict.HOLDS, apart)]


def _leaks(analysis: Analysis, edge: Edge, template: Template) -> Iterator[tuple[str, Truth, Play]]:
    explored, plain = analysis.explored(edge, template), template.guard
    for other in _rivals(analysis, edge):
        if other.tenant > edge.tenant:
            both = plain & _taken(analysis, edge, explored)
            both &= _taken(analysis, other, analysis.explored(other, template))
            summary = f"{_of(edge)} and {_of(other)} both take some packets on {edge.nic}"
            yield f"{summary} of {edge.platform}", both, partial(_taken_twice, edge, other)
    for box, where in explored.entered:
        if box.tenant != edge.tenant:
            summary = f"packets of {_of(edge)} are sent into service {box.service} of {box.tenant}"
            yield summary, where, sending(edge, partial(_passes, box.tenant))
    for each in across(edge, explored) if template.form.protocol in (TCP, UDP) else ():
        far, got = (
            each.end.edge,
            fields_of(analysis.machine, each.packets._replace(guard=each.guard)),
        )
        if not far or got.get("proto") not in (TCP, UDP):
            continue
        form = template.form._replace(family=family_of(got), protocol=TCP if "seq" in got else UDP)
        for other in _rivals(analysis, far):
            reply = analysis.explorer.explore(
                other, answer_to(analysis, form, got).packets, each.guard
            )
            summary = f"replies to packets of {_of(edge)} are taken by {_of(other)}"
            where = each.guard & _taken(analysis, other, reply)
            yield summary, where, partial(_answer_taken, edge, other)


def _of(edge: Edge) -> str:
    return f"service {edge.service} of {edge.tenant}"


def _rivals(analysis: Analysis, edge: Edge) -> list[Edge]:
    """Returns other tenants' edges towards the same hosts."""
    place = (edge.platform, edge.nic, edge.is_ingress)
    same = (
        each
        for each in analysis.network.edges
        if (each.platform, each.nic, each.is_ingress) == place
    )
    return [each for each in same if each.tenant != edge.tenant]


def _taken(analysis: Analysis, edge: Edge, explored: Explored) -> Truth:
    return ~analysis.union(explored.untaken(edge))


def _passes(tenant: str, trace: Trace) -> bool:
    return any(step.box.tenant == tenant for path in trace.paths for step in path.steps)


def _taken_twice(one: Edge, other: Edge, tracer: Tracer, sent: list[bytes]) -> Played:
    traces = tracer.send(one, sent[0]), tracer.send(other, sent[0])
    return Played(traces, all(each.is_taken for each in traces))


def _answer_taken(edge: Edge, other: Edge, tracer: Tracer, sent: list[bytes]) -> Played:
    first = tracer.send(edge, sent[0])
    for path in first.delivered():
        if (reply := build.answer(path.frame)) and (second := tracer.send(other, reply)).is_taken:
            return Played((first, second), True)
    return Played((first,), False)
