"""Builds a share's chain from an FPRO's PMs and connections."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from flowsig import pattern
from flowsig.bpf.asm import BudgetError
from flowsig.fpr import traffic
from flowsig.fpr.traffic import Course, Filters, Rewriters
from flowsig.middleboxes import catalogue
from flowsig.middleboxes.simple_queue import SimpleQueue
from flowsig.nslp.model import ActionKind, Fpro, Pm
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.graph import (
    INTERFACE,
    MAX_PMS,
    MAX_TAIL_CALL_PAIRS,
    MAX_TAIL_CALL_PAIRS_WITH_REDIRECT,
    Chain,
    ChainPort,
    Choice,
    Reroute,
    Step,
)
from flowsig.pm.module import Module, PmError
from flowsig.text import quoted


class Bypassed(Module):
    """Stands in for a PM that is not required and cannot run. It passes every packet."""

    counters = ()

    @property
    def code_key(self) -> None:
        return None


def nodes_of(fpro: Fpro) -> dict[str, ChainPort]:
    nodes = {each.name: ChainPort(INTERFACE, at) for at, each in enumerate(fpro.interfaces)}
    for position, pm in enumerate(fpro.pms):
        nodes |= {port.name: ChainPort(position, at) for at, port in enumerate(pm.ports)}
    return nodes


def chain_of(fpro: Fpro, courses: Sequence[Course], is_wire: bool, notes: list[str]) -> Chain:
    if len(fpro.pms) > MAX_PMS:
        raise Refusal(f"a service can have at most {MAX_PMS} PMs on one platform")
    modules = [_configure(fpro, pm, is_wire, notes) for pm in fpro.pms]
    nodes = nodes_of(fpro)
    wires = tuple((nodes[c.source], nodes[c.target]) for c in fpro.connections if not c.pm)
    sources: dict[ChainPort, dict[Choice, None]] = {}
    for course in courses:
        for source, target in _hops(course):
            sources.setdefault(nodes[target], {})[Choice(nodes[source])] = None
    reroutes = tuple(
        Reroute(
            nodes[each.interface].port,
            nodes[each.other_interface].port,
            pattern.parse(each.pattern),
        )
        for each in fpro.actions_of(ActionKind.REROUTE)
    )
    redirects = fpro.actions_of(ActionKind.REDIRECT)
    _check_tail_calls(modules, courses, nodes, bool(redirects))
    return Chain(
        tuple(_steps(fpro, modules, nodes, wires)),
        _order(len(modules), wires),
        wires,
        tuple((target, tuple(choices)) for target, choices in sources.items()),
        reroutes,
        frozenset(nodes[each.interface].port for each in redirects),
        uplinks=tuple(nodes[each].port for each in traffic.uplinks(fpro)),
    )


def told_apart(
    chain: Chain, fpro: Fpro, courses: Sequence[Course], admitted: Filters, rewriters: Rewriters
) -> tuple[Chain, tuple[str, ...]]:
    """Decides by which connection replies go back, where several meet.

    Returns the chain, and a remark for each place where no filter tells them apart.
    """
    merges = {target for target, choices in chain.sources if len(choices) > 1}
    if not merges:
        return chain, ()
    nodes = nodes_of(fpro)
    arriving: dict[ChainPort, dict[tuple[ChainPort, str], list[Filters]]] = {
        each: {} for each in merges
    }
    ends = {}
    for course in courses:
        last = traffic.at_egress(fpro, course, admitted, rewriters)
        seen = [*traffic.along(fpro, course, admitted, rewriters)[:-2], last]
        for (source, target), filters in zip(_hops(course), seen, strict=True):
            if nodes[target] in merges and filters is not None:
                rerouted = (
                    course.reroute.pattern if course.reroute and target == course.egress else ""
                )
                arriving[nodes[target]].setdefault((nodes[source], rerouted), []).append(filters)
                ends[nodes[target]] = course.egress
    sources, notes = dict(chain.sources), {}
    for merge, paths in arriving.items():
        united = {path: traffic.union(filters) for path, filters in paths.items()}
        choices = (Choice(source, _admitted(each, text)) for (source, text), each in united.items())
        sources[merge] = tuple(choices) or sources[merge]
        plain = [filters for (_, rerouted), filters in united.items() if not rerouted]
        if len(set(plain)) < len(plain):
            notes[ends[merge]] = (
                f"no filter tells apart the ingresses that lead to {quoted(ends[merge])}, "
                "so replies go back by the first of them"
            )
    return chain._replace(sources=tuple(sources.items())), tuple(notes.values())


def _admitted(filters: Filters, rerouted: str) -> pattern.Pattern | None:
    terms: list[pattern.Pattern] = [pattern.parse(rerouted)] if rerouted else []
    if filters:
        terms.append(pattern.Or(tuple(map(pattern.parse, filters))))
    return pattern.And(tuple(terms)) if terms else None


def _hops(course: Course) -> list[tuple[str, str]]:
    *first, last = course.hops
    return [*((each.source, each.target) for each in first), (last.source, course.egress)]


def _configure(fpro: Fpro, pm: Pm, is_wire: bool, notes: list[str]) -> Module:
    try:
        module = catalogue.configure(pm)
        sources = [each.source for each in fpro.connections if each.pm == pm.name]
        if len(set(sources)) < len(sources) and not module.forks:
            raise PmError(f"a {pm.type} has one output for each input")
        if module.borrows_address:
            raise PmError(
                "it needs an ADDRESS, as the route ends in no egress with an IPv4 address"
            )
        if module.needs_wire and not is_wire:
            raise PmError(f"a {pm.type} works on whole frames: the head's ingress must be a WIRE")
    except (PmError, BudgetError) as error:
        if pm.required:
            raise Refusal(f"PM {quoted(pm.name)}: {error}") from None
        notes.append(f"PM {quoted(pm.name)} is not required, and is bypassed: {error}")
        return Bypassed(pm)
    notes += (f"PM {quoted(pm.name)}: {remark}" for remark in module.remarks)
    return module


def _steps(
    fpro: Fpro,
    modules: list[Module],
    nodes: dict[str, ChainPort],
    wires: Sequence[tuple[ChainPort, ChainPort]],
) -> Iterator[Step]:
    through: list[list[tuple[int, int]]] = [[] for _ in modules]
    for each in fpro.connections:
        if each.pm:
            source = nodes[each.source]
            through[source.pm].append((source.port, nodes[each.target].port))
    queues = {
        target.pm: queue.capacity
        for source, target in wires
        if source.pm != INTERFACE and isinstance(queue := modules[source.pm], SimpleQueue)
    }
    interface = len(fpro.interfaces)
    for position, module in enumerate(modules):
        directions = tuple(each.direction for each in module.pm.ports)
        code_key: Any = (
            type(module),
            module.code_key,
            module.tables,
            module.persistent_tables,
            directions,
        )
        yield Step(module, code_key, tuple(through[position]), queues.get(position, 0), interface)
        interface += len(module.appliance)


def _order(count: int, wires: Sequence[tuple[ChainPort, ChainPort]]) -> tuple[int, ...]:
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(count), ()))
    for source, target in wires:
        if INTERFACE not in (source.pm, target.pm):
            sorter.add(target.pm, source.pm)
    try:
        return tuple(sorter.static_order())
    except CycleError:
        # A packet passes a PM twice, by different ports. Any order works, if more slowly.
        return tuple(range(count))


def _check_tail_calls(
    modules: list[Module],
    courses: Sequence[Course],
    nodes: dict[str, ChainPort],
    is_redirected: bool,
) -> None:
    most = MAX_TAIL_CALL_PAIRS_WITH_REDIRECT if is_redirected else MAX_TAIL_CALL_PAIRS
    for course in courses:
        passed = [modules[nodes[hop.source].pm] for hop in course.hops if hop.pm]
        answering = 2 * any(each.rejects for each in passed)
        if sum(each.captures + each.changes_frames for each in passed) + answering > most:
            raise Refusal(
                f"a packet can pass at most {most} Mirrors on one platform, "
                "and PMs that change whole frames count as such"
            )
