"""Whether TCP connections can be made: SYN, SYN-ACK and ACK, each as its receiver must see it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from flowsig.check.analysis import UNPROVEN, Analysis, Played, across, crosses
from flowsig.check.explore import Arrived, Logs
from flowsig.check.findings import Check, Finding, Verdict
from flowsig.check.model.network import Edge
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets import build
from flowsig.check.packets.fields import family_of, fields_in, headers_of, values_of
from flowsig.check.packets.templates import MACS, PLAIN, Form, Template, agree, fields_of, macs_of
from flowsig.check.trace import Trace, Tracer
from flowsig.compiler import headers as h
from flowsig.pattern.names import TCP
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.terms import Number

FORMS = tuple(each for each in PLAIN if each.protocol == TCP)

_TURNED = {"src": "dst", "dst": "src", "sport": "dport", "dport": "sport"}
_CLIENTS_OWN = ("dscp", "ecn", "flow-label", "ttl", "df")
"""The fields that a client's ACK is assumed to have as its SYN had them."""
_SYN_ACK = h.TCP_SYN | h.TCP_ACK


class Handshakes(NamedTuple):
    """The SYNs of a template, sorted by how far their handshake gets."""

    arrive: Truth
    succeed: Truth
    excused: Truth
    unknown: list[Arrived]
    made: list[tuple[Logs, Truth]]


def connections(analysis: Analysis, edge: Edge) -> Iterator[Finding]:
    finding = partial(Finding, Check.TCP, service=edge.service)
    tried = {}
    for template in map(analysis.template, FORMS):
        tried[template] = handshakes(
            analysis,
            edge,
            template,
            syns(analysis, template) & analysis.all_ordinary(edge, template),
        )
    some = "some" if any(each.succeed.satisfiable() for each in tried.values()) else "all"
    unknown = [str(arrived.end) for each in tried.values() for arrived in each.unknown]
    doubt = f"a packet {unknown[0]}" if unknown else ""
    for template, each in tried.items():
        broken = each.arrive & ~(each.succeed | each.excused | analysis.union(each.unknown))
        if traces := analysis.shown([template], broken, partial(failing, edge)):
            summary = f"{some} TCP connections from {edge.title} fail after their SYN got through"
            yield finding(Verdict.VIOLATED, f"{summary}: {cause(traces)}", traces=traces)
            return
        if broken.satisfiable() and not doubt:
            doubt = f"some may fail: {UNPROVEN}"
    if doubt:
        yield finding(Verdict.UNKNOWN, f"whether TCP works from {edge.title}: {doubt}")
    elif some == "some":
        yield finding(
            Verdict.HOLDS, f"every SYN that gets through from {edge.title} makes a connection"
        )
    else:
        yield finding(
            Verdict.NOTE, f"no TCP connection can be made from {edge.title}: no SYN gets through"
        )


def syns(analysis: Analysis, template: Template) -> Truth:
    is_bare = analysis.algebra.equal(template.frame.length, template.at.payload_at)
    return analysis.algebra.equal(template.fields["flags"], h.TCP_SYN) & is_bare


def handshakes(analysis: Analysis, edge: Edge, template: Template, among: Truth) -> Handshakes:
    machine, first = analysis.machine, analysis.explored(edge, template)
    arrive, made = analysis.bdd.false, []
    passes = [first]

    def answered(
        at: Edge, before: Arrived, guard: Truth, flags: int, to: Edge, sender: Mapping[str, Number]
    ) -> Iterator[tuple[Arrived, Truth]]:
        """Follows the answer to `before`.

        Yields where it reaches the first sender as that expects it.
        """
        got = fields_of(machine, before.packets._replace(guard=guard))
        if "seq" not in got:
            return
        family = family_of(got)
        more = dict(zip(MACS[::-1], macs_of(machine, before.packets.frame), strict=True))
        if at is edge:
            more |= {
                name: template.fields[name] for name in _CLIENTS_OWN if name in template.fields
            }
        answer = answer_to(analysis, Form(family, TCP), got, flags, more)
        focus = analysis.focus.get(template)
        passes.append(
            analysis.explorer.explore(at, answer.packets, guard, before.logs, focus=focus)
        )
        wanted = answer_to(analysis, Form(family_of(sender), TCP), sender, flags).fields
        names = (*_TURNED, "flags", "ack", *(("seq",) if flags == h.TCP_ACK else ()))
        for each in passes[-1].of(Fate.DELIVERED):
            if each.end.edge is to:
                seen = fields_of(machine, each.packets._replace(guard=each.guard))
                if (fitting := each.guard & agree(machine, seen, wanted, names)).satisfiable():
                    yield each, fitting

    for syn in across(edge, first):
        guard, far = syn.guard & among, syn.end.edge
        got = fields_of(machine, syn.packets._replace(guard=guard))
        if not far or "seq" not in got or not guard.satisfiable():
            continue
        arrive |= guard
        sent = answer_to(analysis, Form(family_of(got), TCP), got, _SYN_ACK).fields
        for syn_ack, fitting in answered(far, syn, guard, _SYN_ACK, edge, template.fields):
            for ack, done in answered(edge, syn_ack, fitting, h.TCP_ACK, far, sent):
                made.append((ack.logs, done))
    unknown = [
        a for each in passes for a in each.of(Fate.UNKNOWN) if (a.guard & among).satisfiable()
    ]
    succeed = analysis.bdd.union(where for _, where in made)
    excused = analysis.bdd.union(map(analysis.excused, passes))
    return Handshakes(arrive, succeed, excused, unknown, made)


def answer_to(
    analysis: Analysis,
    form: Form,
    got: Mapping[str, Number],
    flags: int = _SYN_ACK,
    more: Mapping[str, Number] | None = None,
) -> Template:
    """Makes the answers to a set of packets, as `build.answer` does for one."""
    usual = values_of(build.build(form.family, {"proto": form.protocol}))
    given: dict[str, Number] = {**usual, "reserved": 0, "urgent": 0, "proto": got["proto"]}
    given |= {name: got[other] for name, other in _TURNED.items() if other in got}
    if form.protocol == TCP:
        given["seq"] = got["ack"] if flags == h.TCP_ACK else build.SERVER_SEQUENCE
        given["ack"] = analysis.algebra.wrap(analysis.algebra.apply("+", got["seq"], 1), 32)
        given["flags"] = flags
    return analysis.template(form, {**given, **(more or {})}, "answer")


def failing(edge: Edge, tracer: Tracer, sent: list[bytes], from_the_start: bool = False) -> Played:
    """Plays both hosts of a handshake with real packets.

    That shows a fault if the SYN arrives, or must, and no connection follows.
    """
    traces = [tracer.send(edge, sent[-1])]
    arrived = [
        path for path in traces[0].paths if crosses(edge, path.end) and build.answer(path.frame)
    ]
    for path in arrived:
        at, frame = path.end.edge, path.frame
        last = traces[0]
        for _ in range(2):
            reply = build.answer(frame)
            if not at or not reply:
                break
            traces.append(tracer.send(at, _as_client(reply, sent[-1]) if at is edge else reply))
            fitting = [
                each
                for each in traces[-1].delivered()
                if each.end.edge is last.edge and not misfit(last.frame, each.frame)
            ]
            if not fitting:
                break
            at, frame, last = last.edge, fitting[0].frame, traces[-1]
        else:
            return Played(tuple(traces), False)
    is_known = all(path.end.fate is not Fate.UNKNOWN for each in traces for path in each.paths)
    return Played(tuple(traces), is_known and (from_the_start or bool(arrived)))


def _as_client(ack: bytes, syn: bytes) -> bytes:
    made, headers, own = bytearray(ack), headers_of(ack), values_of(syn)
    for name, field in fields_in(headers).items():
        if name in _CLIENTS_OWN and name in own:
            field.write(made, headers, own[name])
    return build.with_checksums(bytes(made))


def cause(traces: tuple[Trace, ...]) -> str:
    last = traces[-1]
    kind = {h.TCP_SYN: "SYN", _SYN_ACK: "SYN-ACK"}.get(values_of(last.frame)["flags"], "ACK")
    for path in last.delivered():
        if kind != "SYN" and path.end.edge is traces[-2].edge:
            return f"the {kind} arrives with {misfit(traces[-2].frame, path.frame)}"
    return f"the {kind} {last.paths[0].end}" if last.paths else f"the {kind} is lost"


def misfit(sent: bytes, received: bytes) -> str:
    """Says what the host that sent one frame would find wrong with the other as its answer."""
    answer = build.answer(sent) or b""
    wanted, seen, fields = values_of(answer), values_of(received), fields_in(headers_of(answer))
    names = (*_TURNED, "flags", "ack", *(("seq",) if wanted.get("flags") == h.TCP_ACK else ()))
    for name in (each for each in names if each in wanted):
        if name not in seen or family_of(seen) != family_of(wanted):
            return "other headers"
        if seen[name] != wanted[name]:
            show = fields[name].show
            return f"{name} {show(seen[name])} where {show(wanted[name])} is expected"
    return ""
