"""Why a packet does not get through a route: where it or its reply ends, and by which rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from flowsig import pattern
from flowsig.check import neighbours, run
from flowsig.check.analysis import crosses
from flowsig.check.findings import Budget, Check, Demand, Expectation, Verdict
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import Edge, Network
from flowsig.check.model.outcomes import End, Fate
from flowsig.check.packets import build
from flowsig.check.packets.fields import values_of
from flowsig.check.packets.text import parse_packet
from flowsig.check.properties import handshake
from flowsig.check.trace import Decision, Path, Trace, Tracer
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import ActionKind, Fpr

_FIRST_CLIENT_PORT = 32768
"""The first port that is tried for a client. A question about port 23 is about the server's."""
_BUDGET = Budget(steps=500_000)
"""The budget for a pattern's other packets, which must not hold the answer up for long."""


class Outcome(StrEnum):
    """What becomes of a packet and its replies."""

    THROUGH = "gets-through"
    DROPPED = "dropped"
    NOT_TAKEN = "not-taken"
    REPLY_LOST = "reply-lost"
    UNKNOWN = "cannot-tell"


class Answer(NamedTuple):
    """The answer of `why` for one ingress."""

    outcome: Outcome
    summary: str
    traces: tuple[Trace, ...]
    """The packet, and the replies that were tried."""
    platform: str = ""
    pm: str = ""
    rule: str = ""
    counter: str = ""
    """The counter that counts such a drop."""
    others: Answer | None = None
    """Another packet of the same pattern that fares otherwise."""
    taken_by: str = ""
    """The name of another service, if the packet's path ends in that one."""


def explain(
    fpr: Fpr, packet: str, interface: str = "", beside: Sequence[Service] = (), tenant: str = ""
) -> list[Answer]:
    """Says what becomes of a packet, as the first of its flow, at each ingress that takes it.

    A bare number is a TCP port. `beside` are the platforms' other services, each with a name.
    Raises BuildError and PacketError.
    """
    services = [Service(fpr, tenant=tenant)]
    while True:
        answers = _answers(network_of(services), fpr, pattern.with_port(packet), interface)
        told = (each for answer in answers for each in (answer, answer.others) if each)
        known = {each.name for each in services}
        left = [each for each in beside if each.name not in known]
        more = neighbours.concerned(left, (trace for each in told for trace in each.traces))
        if not more:
            return answers
        services += more


def _answers(network: Network, fpr: Fpr, packet: str, interface: str) -> list[Answer]:
    own, answers = Network([], [each for each in network.edges if not each.service]), []
    for edge in run.edges_named(own, interface):
        frame = parse_packet(packet, edge.takes, not edge.is_ingress, edge.sets)
        answer = _judged(fpr, _played(network, edge, frame))
        answers.append(answer._replace(others=_otherwise(fpr, network, edge, packet, answer)))
    return [each for each in answers if each.outcome is not Outcome.NOT_TAKEN] or answers


def _sent(network: Network, tracer: Tracer, edge: Edge, frame: bytes) -> Trace:
    """Sends a frame into whichever service takes it on the edge's NIC."""
    first = tracer.send(edge, frame)
    rivals = (e for e in network.edges if e.place == edge.place and e.service != edge.service)
    traces = chain([first], (tracer.send(each, frame) for each in rivals))
    return next((each for each in traces if each.is_taken), first)


def _played(network: Network, edge: Edge, frame: bytes) -> tuple[Trace, ...]:
    """Traces the packet, and then the hosts' answers for as long as each arrives."""
    tracer = Tracer()
    traces = [_sent(network, tracer, edge, frame)]
    while len(traces) < (3 if build.is_syn(frame) else 2):
        path = _across(traces[-1])
        if not (path and path.end.edge and (reply := build.answer(path.frame))):
            break
        if len(traces) > 1 and _misfit(traces[-2], traces[-1]):
            break
        traces.append(_sent(network, tracer, path.end.edge, reply))
    return tuple(traces)


def _across(trace: Trace) -> Path | None:
    arrived = (e for e in trace.paths if crosses(trace.edge, e.end) or _is_hairpin(trace, e))
    return next(arrived, None)


def _is_hairpin(trace: Trace, path: Path) -> bool:
    """Whether a NAT has led the packet to another host on the side that it came from."""
    if path.end.edge is None or not trace.edge.is_ingress:
        return False
    return any(catalogue.traits(step.box.module.pm).gets_address for step in path.steps) and (
        values_of(path.frame).get("dst") != values_of(trace.frame).get("dst")
    )


def _misfit(sent: Trace, reply: Trace) -> str:
    path = _across(reply)
    if path and path.end.edge and not _faces(path.end.edge, sent.edge):
        return f"leaves by {path.end.edge.title}, not by {sent.edge.title}"
    cause = path and handshake.misfit(sent.frame, path.frame)
    return f"arrives with {cause}" if cause else ""


def _faces(edge: Edge, other: Edge) -> bool:
    """Whether what leaves by one gets to the hosts that send in at the other."""
    return edge is other or (edge.place == other.place and edge.service != other.service)


def _judged(fpr: Fpr, traces: tuple[Trace, ...]) -> Answer:
    answer, first, last = _fate(fpr, traces), traces[0].edge.service, traces[-1].edge.service
    if first:
        answer = answer._replace(summary=f"{answer.summary}; service {first} takes it")
    if replier := next((e.edge.service for e in traces[1:] if e.edge.service != first), None):
        answer = answer._replace(summary=f"{answer.summary}; service {replier} takes the reply")
    return answer._replace(taken_by=first if answer.outcome is Outcome.THROUGH else last)


def _fate(fpr: Fpr, traces: tuple[Trace, ...]) -> Answer:
    last, is_reply = traces[-1], len(traces) > 1
    if arrived := _across(last):
        if is_reply and (cause := _misfit(traces[-2], last)):
            return Answer(Outcome.REPLY_LOST, f"The reply {cause}", traces, _platform(arrived.end))
        end = (_across(traces[0]) or arrived).end
        summary = f"Gets through: it {end}" + ", and the reply comes back" * is_reply
        return Answer(Outcome.THROUGH, summary, traces, _platform(end))
    unknown = (each for each in last.paths if each.end.fate is Fate.UNKNOWN)
    path = next(unknown, last.paths[0])
    end, subject = path.end, "the reply" if is_reply else "it"
    box, platform = end.box, _platform(end)
    pm = box.name if box and box.kind == "PM" else ""
    answer = Answer(Outcome.DROPPED, "", traces, platform, pm)
    if end.fate is Fate.UNKNOWN:
        return answer._replace(outcome=Outcome.UNKNOWN, summary=f"Cannot tell: {subject} {end}")
    if end.fate is Fate.UNTAKEN:
        verb, rest = "not taken", f": {_untaken(fpr, end)}"
        answer = answer._replace(outcome=Outcome.NOT_TAKEN)
    elif end.fate is Fate.DROPPED and box:
        decision = _deciding(path)
        verb, rest = "dropped", f" by {box.kind} {box.name}" + f" ({box.module.pm.type})" * bool(pm)
        rest += f", {_rule(decision)}" if decision else ""
        rest += "" if end.cause == "dropped" else f" [{end.cause}]"
        answer = answer._replace(rule=decision.text if decision else "", counter=end.cause)
    else:
        verb, rest = "lost", f": it {end}"
    where = f" on {platform}" * bool(platform)
    if is_reply:
        summary = f"The reply is {verb}{where}{rest}"
        return answer._replace(outcome=Outcome.REPLY_LOST, summary=summary)
    return answer._replace(summary=f"{verb.capitalize()}{where}{rest}")


def _platform(end: End) -> str:
    return end.box.platform if end.box else ""


def _deciding(path: Path) -> Decision | None:
    """Finds the rule that decided a path. In a Click PM that is the one ahead of the Discard."""
    decisions = path.steps[-1].decisions[::-1] if path.steps else ()
    return next((each for each in decisions if each.text), decisions[0] if decisions else None)


def _rule(decision: Decision) -> str:
    number = f"rule {decision.number}" if decision.number and decision.text else ""
    element = f"element {decision.owner}" if "::" in decision.owner else ""
    name = ", ".join(filter(None, (element, number)))
    name = name or ("no rule matches" if decision.text.endswith("(the default)") else "rule")
    return " ".join(": ".join(filter(None, (name, decision.text))).split())


def _untaken(fpr: Fpr, end: End) -> str:
    name = end.box.name if end.box else "the interface"
    if end.cause:
        return f"it is addressed to the platform, or cannot be routed, so {name} leaves it alone"
    filters = [
        f"{each.name} ({each.pattern})"
        for fpro in fpr.fpros
        for each in fpro.actions_of(ActionKind.FILTER)
        if (fpro.platform.name, each.interface) == (_platform(end), name)
    ]
    if filters:
        return f"it does not match the filter {' or '.join(filters)} at {name}"
    return f"{name} takes only the service's own traffic"


def _otherwise(fpr: Fpr, network: Network, edge: Edge, text: str, found: Answer) -> Answer | None:
    """Looks for another packet of the pattern that fares otherwise than the one that was tried."""
    try:
        pattern.parse(text)
    except pattern.PatternError:
        return None
    text = f"({text}) and ({edge.takes})" if edge.takes else text
    if values_of(found.traces[0].frame).get("sport", 0) >= _FIRST_CLIENT_PORT:
        text = f"({text}) and not src port < {_FIRST_CLIENT_PORT}"
    for traces in _witnesses(network, edge, text, found):
        other = _judged(fpr, _played(network, edge, traces[0].frame))
        if other.outcome is not found.outcome and _is_plain(other):
            return other
    return None


def _witnesses(
    network: Network, edge: Edge, text: str, found: Answer
) -> Iterator[tuple[Trace, ...]]:
    demands = {
        Outcome.THROUGH: Demand.CONNECT if build.is_syn(found.traces[0].frame) else Demand.ALLOW,
        Outcome.DROPPED: Demand.DENY,
    }
    if found.outcome in demands:
        expectation = Expectation(demands[found.outcome], text, edge=edge.name)
        near = Network(network.boxes, [each for each in network.edges if not each.service])
        findings = run.ask(near, [expectation], {Check.EXPECT}, _BUDGET)
        yield from (each.traces for each in findings if each.verdict is Verdict.VIOLATED)


def _is_plain(answer: Answer) -> bool:
    """Whether the packet is an ordinary one, which the platforms do not refuse for its TTL or the
    like.
    """
    return answer.outcome is Outcome.THROUGH or bool(answer.pm)
