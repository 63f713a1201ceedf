"""The optimum, as an integer program for HiGHS. It is the yardstick for `search`, and slow."""

from __future__ import annotations

from typing import Any

from svcbrokerd.netpaas.search import Problem


def least_cost(problem: Problem) -> float | None:
    """Returns the least sum of demand times distance, or None if the demand cannot be met."""
    import highspy

    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.silent()
    solver.setOptionValue("mip_rel_gap", 0.0)
    total = sum(problem.demands)
    counts = [solver.addIntegral(ub=min(each, problem.servers)) for each in problem.slots]
    opened = [solver.addBinary() for _ in counts]
    solver.addConstr(solver.qsum(counts) <= problem.servers)
    solver.addConstr(solver.qsum(opened) <= problem.locations)
    for count, is_open in zip(counts, opened, strict=True):
        solver.addConstr(count <= is_open * problem.servers)
        solver.addConstr(is_open <= count)
    capacities = [*(count * problem.capacity for count in counts), *problem.existing]
    served: list[list[Any]] = [[] for _ in problem.demands]
    for at, (distances, capacity) in enumerate(zip(problem.distances, capacities, strict=True)):
        sent = []
        for user, (distance, demand) in enumerate(zip(distances, problem.demands, strict=True)):
            if distance is not None:
                share = solver.addVariable(ub=1, obj=distance * demand / total)
                served[user].append(share)
                sent.append(share * demand)
                if at < len(opened):
                    solver.addConstr(share <= opened[at])
        if sent:
            solver.addConstr(solver.qsum(sent) <= capacity)
    for shares in served:
        solver.addConstr(solver.qsum(shares) == 1)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    return float(solver.getObjectiveValue()) * total
