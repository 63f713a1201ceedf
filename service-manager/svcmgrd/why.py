"""`why`: the trace of a packet through the FPR in force, beside what the platforms have counted."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from flowsig.check import report
from flowsig.check.model.from_fpr import Service
from flowsig.check.model.network import BuildError
from flowsig.check.packets.text import PacketError, describe
from flowsig.check.why import Answer, Outcome, explain
from flowsig.client import Client, finding, sets, watching
from flowsig.fpr import counters
from flowsig.lang.steps import Why
from flowsig.nslp import uni
from flowsig.nslp.model import Fpr
from flowsig.runtime.terminal import BOLD, GREEN, RED, YELLOW, Terminal
from svcmgrd.output import json
from svcmgrd.output.text import counts

_COLOURS = {Outcome.THROUGH: GREEN, Outcome.UNKNOWN: YELLOW}


def answer(out: Terminal, client: Client, step: Why, json_as: str) -> str:
    """Prints what becomes of the packet. Returns the cause of a failure, or ""."""
    services = finding.every(client, step.service, *step.selected, step.target)
    listed: list[dict[str, Any]] = []
    for service in services:
        service = sets.filled_service(client, service, step.target)
        others, unasked = finding.beside(client, service, step.target)
        named = _named(others)
        beside = [
            Service(each.fpr, name, each.key.tenant) for name, each in named.items() if each.fpr
        ]
        try:
            asked = step.packet, step.interface
            answers = explain(service.fpr or Fpr(""), *asked, beside, service.key.tenant)
        except (BuildError, PacketError) as error:
            return str(error)
        named[""] = service
        hits = partial(_hits, client, step, named)
        if json_as:
            whose = json.plain(service.key) | {"generation": service.generation}
            whose |= {"state": service.state, "cause": service.cause}
            listed += (
                _json(each, hits(each), named) | whose | {"unasked": unasked} for each in answers
            )
            continue
        if len(services) > 1:
            out.lines(f"{service.key}:", colour=BOLD)
        for each in answers:
            _print(out, each, hits(_cause(each)), named[_cause(each).taken_by])
        for name in unasked:
            out.lines(f"  {name} did not list its services, and one of them may take it")
    if json_as:
        json.print_watched(out, json_as, answers=listed)
    return ""


def _named(services: list[uni.ServiceInfo]) -> dict[str, uni.ServiceInfo]:
    ids = Counter(each.key.service for each in services)
    return {
        each.key.service
        if ids[each.key.service] == 1
        else str(each.key).removeprefix("service "): each
        for each in services
    }


def _cause(found: Answer) -> Answer:
    """Returns the answer to explain, preferring one whose packet does not get through."""
    return found.others if found.others and found.outcome is Outcome.THROUGH else found


def _hits(
    client: Client, step: Why, named: dict[str, uni.ServiceInfo], found: Answer
) -> int | None:
    if not (found.pm and found.rule):
        return None
    return watching.hits(client, named[found.taken_by].key, found.pm, found.rule, step.target)


def _print(out: Terminal, found: Answer, hits: int | None, service: uni.ServiceInfo) -> None:
    summary, colour = found.summary, _COLOURS.get(found.outcome, RED)
    if found.outcome is Outcome.THROUGH and service.state is not uni.State.ACTIVE:
        summary, colour = f"No rule stops it, but the service is {service.state}", RED
        summary += f": {service.cause}" * bool(service.cause)
    elif found.outcome is Outcome.THROUGH and found.others:
        summary, colour = f"Gets through, but not always: {_example(found.others)}", YELLOW
    out.lines(summary, colour=colour)
    out.lines(*(f"  {each}" for each in _details(found, hits, service)))


def _details(found: Answer, hits: int | None, service: uni.ServiceInfo) -> Iterator[str]:
    is_through, tallies = found.outcome is Outcome.THROUGH, counters.of_service(service)
    cause = _cause(found)
    if hits is not None:
        yield f"that rule has matched {_packets(hits)}"
    elif (dropped := _dropped(cause, service)) is not None:
        yield f"{cause.pm or cause.platform} has counted {_packets(dropped)} as {cause.counter}"
    if found.others and not is_through:
        yield f"but not always: {_example(found.others)}"
    if service.state is not uni.State.ACTIVE and not is_through:
        yield ": ".join(filter(None, (f"the service is {service.state}", service.cause)))
    head = service.coordinator.name if service.coordinator else service.key.head
    if service.shares and all(each.platform != head for each in service.shares):
        yield f"the other platforms' counters are known to the head, {head}"
    if is_through and not found.others:
        # Counters show what the FPR cannot: a tenant's limits, sizes and full tables.
        for each in tallies:
            if odd := {name: n for name, n in each.drops.items() if n and name != "dropped"}:
                where = f"{each.pm} on {each.platform}" if each.pm else each.platform
                yield f"of all traffic, {where} has dropped: {counts(odd)}"
        if tallies and not any(each.passed or each.dropped for each in tallies):
            yield "no packet has reached the service yet: check the routes that lead to it"
    if found.outcome is Outcome.NOT_TAKEN:
        yield "no service that you may see takes it; unless its address is claimed, the host has it"
    for trace in cause.traces[:1] if cause.outcome is Outcome.THROUGH else cause.traces:
        yield from report.trace_lines(trace, is_short=True)


def _example(other: Answer) -> str:
    packet, fate = describe(other.traces[0].frame), other.summary[0].lower() + other.summary[1:]
    forms = {Outcome.THROUGH: "{} {}", Outcome.DROPPED: "{} is {}"}
    return forms.get(other.outcome, "for {}, {}").format(packet, fate)


def _dropped(found: Answer, service: uni.ServiceInfo) -> int | None:
    own = (
        t for t in counters.of_service(service) if (t.platform, t.pm) == (found.platform, found.pm)
    )
    return next((each.drops.get(found.counter) for each in own), None)


def _packets(count: int) -> str:
    return f"{count} packet{'s' * (count != 1)}"


def _json(found: Answer, hits: int | None, named: dict[str, uni.ServiceInfo]) -> dict[str, Any]:
    return found._asdict() | {
        "hits": hits,
        "dropped": _dropped(found, named[found.taken_by]),
        "traces": report.traces_json(found.traces),
        "others": found.others and _json(found.others, None, named),
    }
