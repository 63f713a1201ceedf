"""Puts the questions of `flowcheck`, `svcmgrd` and the daemons to a network or to routes."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import islice

from flowsig.check import changes
from flowsig.check.findings import Budget, Check, Expectation, Finding, Verdict
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import BuildError, Edge, Network, Origin
from flowsig.check.packets.text import parse_packet
from flowsig.check.trace import Trace, Tracer
from flowsig.fpr.standby import MAX_MIXTURES, mixtures, switched
from flowsig.nslp.model import Expected
from flowsig.text import quoted, suggestion


def expectation_of(each: Expected, service: str = "", origin: Origin | None = None) -> Expectation:
    """Turns what a route states into an expectation of the network."""
    where = each.fields, each.interface
    return Expectation(each.demand, each.pattern, service, origin, *where, stated=each)


def stated(service: Service) -> list[Expectation]:
    return [
        expectation_of(each, service.name, service.origin("expectation", str(each)))._replace(
            sets=service.expected_sets
        )
        for each in service.fpr.expectations
    ]


def examine(
    services: Sequence[Service],
    checks: Collection[Check],
    budget: Budget = Budget(),  # noqa: B008
    more: Sequence[Expectation] = (),
    before: Network | None = None,
) -> list[Finding]:
    """Checks services, and expectations through their replicas too. `more` is expected of all."""
    own = [each for service in services for each in stated(service)]
    expectations = [*own, *more]
    findings = ask(network_of(services), expectations, checks, budget, before)
    for service in services if Check.RULES in checks else ():
        own_faults = (e for e in findings if e.service == service.name and e.check is Check.RULES)
        is_told = any(each.summary.endswith("it contradicts itself") for each in own_faults)
        if not is_told and (cause := changes.refusal(service.fpr, None)):
            findings.append(Finding(Check.RULES, Verdict.VIOLATED, cause, service.name))
    for service in services if Check.EXPECT in checks else ():
        for replicas in islice(mixtures(service.fpr), MAX_MIXTURES):
            other = service._replace(fpr=reduce(switched, replicas, service.fpr))
            names = {each.name for fpro in other.fpr.fpros for each in fpro.interfaces}
            given = (each for each in more if not each.edge or each.edge in names)
            if not (expectations := [*stated(other), *given]):
                continue
            network = network_of([other])
            places = (f"{each.fpro.platform.name} in place of {each.replaces}" for each in replicas)
            where = f"with {' and '.join(places)}, "
            findings += (
                each._replace(summary=where + each.summary)
                for each in ask(network, expectations, {Check.EXPECT}, budget)
                if each.verdict is not Verdict.HOLDS
            )
    return findings


def ask(
    network: Network,
    expectations: Sequence[Expectation],
    checks: Collection[Check],
    budget: Budget,
    before: Network | None = None,
) -> list[Finding]:
    """Runs checks on a network that has been built already."""
    from flowsig.check.properties import check

    for each in expectations:
        if each.edge:
            edges_named(network, each.edge, each.origin)
    return check(network, expectations, checks, budget, before)


def edges_named(network: Network, name: str, origin: Origin | None = None) -> list[Edge]:
    """Returns the edges of that name, or all ingresses if there is no name."""
    if not name:
        return network.ingresses
    found = [each for each in network.edges if each.name == name]
    if not found:
        names = list(dict.fromkeys(each.name for each in network.edges))
        hint = suggestion(name, names) or f"; they are at {', '.join(names[:20])}"
        raise BuildError(f"no hosts send in at {quoted(name)}{hint}", origin)
    return found


def traces(network: Network, packets: Iterable[tuple[str, str]]) -> list[Trace]:
    """Traces packets, each given as an edge's name and a text.

    Later ones meet earlier ones' state.
    """
    tracer = Tracer()
    return [
        tracer.send(edge, parse_packet(text, edge.takes, not edge.is_ingress, edge.sets))
        for name, text in packets
        for edge in edges_named(network, name)
    ]
