"""Which replicas the ends get, and what the operator is told of replicas and of their lack."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from flowsig.nslp.broker import Placed
from svcbrokerd.domain import Infeasible, Segment
from svcbrokerd.planning import staging
from svcbrokerd.planning.graph import Terminal
from svcbrokerd.planning.problem import Problem, Walk

_ENDLESS = float("inf")


def leading(terminals: list[Terminal]) -> list[Terminal]:
    """Keeps the first by name of those that share addresses, so all services prefer the same."""
    return [each for each in terminals if all(e.platform > each.platform for e in each.siblings)]


def in_order(names: list[str], terminal: Terminal, earlier: Placed) -> Terminal:
    """Puts the siblings that an end has already ahead of new ones."""
    ranks = {each.platform: rank for rank, each in enumerate(earlier.replicas)}
    ordered = sorted(terminal.siblings, key=lambda e: ranks.get(names[e.platform], len(ranks)))
    return terminal._replace(siblings=tuple(ordered))


def stage_names(problem: Problem, walk: Walk) -> list[str]:
    """Names each stage by its platforms."""
    return ["|".join(problem.graph.names[at] for at in stage) for stage in walk.stages]


def reasons(problem: Problem, segment: Segment, walk: Walk) -> Iterator[str]:
    """Says how each end is made redundant, or that it is not."""
    names = stage_names(problem, walk)
    ends = (
        ("head", names[0], walk.entry, segment.entry),
        ("tail", names[-1], walk.exit, segment.exit),
    )
    for role, name, terminal, end in ends:
        if terminal.siblings:
            yield f"the {role}, {name}, shares the floating {' and '.join(terminal.floating)}"
        elif segment.replicas > 1:
            lack = f"no other platform that is up has {end.prefix} behind the same floating address"
            yield f"the {role}, {name}, has no replica: {lack}"
    if max(map(len, walk.stages)) > 1:
        yield "each replica, and each link between two, is booked for the whole load"


def check_any(problem: Problem, segment: Segment, walk: Walk) -> None:
    """Refuses a plan in which no stage has the replicas that are asked for."""
    if not problem.hosts(walk):
        route = " -> ".join(stage_names(problem, walk))
        cause = f"no stage of the route {route} can have {_wanted(segment)}"
        raise Infeasible("replicas", f"{cause}, and no PM needs another stage")


def _wanted(segment: Segment) -> str:
    return f"{segment.replicas}{' active' * (segment.replica_mode == 'active')} replicas"


def obstacle(problem: Problem, segment: Segment) -> Infeasible:
    """Finds the constraint that fails for replicas, where a route without any would fit."""
    whose = f"with {_wanted(segment)}" if segment.replicas > 1 else "from all replicas of its ends"
    slow = replace(problem, most_delay=_ENDLESS)
    narrow, roomy = replace(slow, bandwidth=0.0), copy.copy(problem.graph)
    roomy.free = [_ENDLESS] * len(roomy.free)
    if not staging.best_walk(replace(narrow, graph=roomy)):
        rule = "each needs one NIC linked to all of the stage before, and one to all of the next"
        return Infeasible("replicas", f"there is no route {whose}: {rule}")
    if problem.most_delay < _ENDLESS and (walk := staging.best_walk(slow)):
        cause = f"a route {whose} takes {walk.delay:g} ms, more than {problem.most_delay:g}"
        return Infeasible("delay", cause)
    if staging.best_walk(narrow):
        cause = f"no route {whose} has {problem.bandwidth:g} Mbit/s free on every link"
        return Infeasible("bandwidth", cause)
    return Infeasible("capacity", f"no route {whose} has room for the whole load on each replica")
