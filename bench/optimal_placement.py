"""The optimum, as an integer program for HiGHS. It is the yardstick for `search`, and slow."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from svcbrokerd.planning.problem import Problem

_SCALE = 1000
"""Lifts the costs above the solver's tolerances."""


def least_cost(problem: Problem) -> float | None:
    """Returns the optimum's cost, or None if there is no plan.

    One unit flows through a copy of the graph for each count of PMs placed.
    """
    import highspy

    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.silent()
    solver.setOptionValue("mip_rel_gap", 0.0)
    solver.setOptionValue("mip_abs_gap", 0.0)
    graph, total = problem.graph, len(problem.demands)
    balance: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
    visits: defaultdict[int, list[Any]] = defaultdict(list)
    loads: defaultdict[int, list[Any]] = defaultdict(list)
    ends: dict[str, defaultdict[int, list[Any]]] = {
        each: defaultdict(list) for each in ("source", "destination")
    }
    delays = []

    def choice(cost: float) -> Any:
        return solver.addBinary(obj=cost * _SCALE)

    def visit(platform: int, placed: int, cost: float) -> Any:
        taken = choice(cost + problem.price(platform) * problem.forwarding)
        balance[platform, placed].append(taken)
        visits[platform].append(taken)
        loads[platform].append(taken * (problem.forwarding / max(graph.free[platform], 1.0)))
        return taken

    for terminal in filter(problem.has_capacity, problem.entries):
        ends["source"][terminal.platform].append(
            visit(terminal.platform, 0, problem.edge_cost(terminal, 0.0))
        )
    for terminal in filter(problem.has_capacity, problem.exits):
        taken = choice(problem.edge_cost(terminal, terminal.delay))
        ends["destination"][terminal.platform].append(taken)
        balance[terminal.platform, total].append(-1 * taken)
        delays.append(taken * terminal.delay)
    if not all(ends.values()):
        return None
    for here, links in enumerate(graph.links):
        for link in filter(problem.has_capacity, links):
            for placed in range(total + 1):
                taken = visit(link.target, placed, problem.edge_cost(link, link.delay))
                balance[here, placed].append(-1 * taken)
                delays.append(taken * link.delay)
        for placed, (demand, near) in enumerate(zip(problem.demands, problem.near, strict=True)):
            if near and here not in ends[near]:
                continue
            taken = choice(problem.price(here) * demand)
            balance[here, placed].append(-1 * taken)
            balance[here, placed + 1].append(taken)
            loads[here].append(taken * (demand / max(graph.free[here], 1.0)))
            if near:
                solver.addConstr(taken <= solver.qsum(ends[near][here]))
    solver.addConstr(solver.qsum(each for some in ends["source"].values() for each in some) == 1)
    for terms in balance.values():
        solver.addConstr(solver.qsum(terms) == 0)
    for terms in (*visits.values(), *loads.values()):
        solver.addConstr(solver.qsum(terms) <= 1)
    if problem.most_delay < float("inf"):
        solver.addConstr(solver.qsum(delays) <= problem.most_delay)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    return float(solver.getObjectiveValue()) / _SCALE
