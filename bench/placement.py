"""The broker's planner beside HiGHS and MIDAS's rule: its speed, and how good its plans are."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from random import Random

from bench import optimal_placement
from bench.domains import random_domain, random_segment
from svcbrokerd import planning
from svcbrokerd.domain import Infeasible
from svcbrokerd.planning import search
from svcbrokerd.planning.graph import Graph
from svcbrokerd.planning.problem import Problem, Walk


def spread(demands, free):
    """MIDAS's placement on a given route: first fit in order, and then, from the last PM back,
    the emptiest platform that keeps the order. Gives each PM's place on the route."""
    left, first_fits, place = list(free), [], 0
    for demand in demands:
        while place < len(left) and left[place] < demand:
            place += 1
        if place == len(left):
            return None
        left[place] -= demand
        first_fits.append(place)
    places, last = list(first_fits), len(left) - 1
    for index in reversed(range(len(demands))):
        left[first_fits[index]] += demands[index]
        last = places[index] = max(range(first_fits[index], last + 1), key=left.__getitem__)
        left[last] -= demands[index]
    return tuple(places)


def midas(problem: Problem) -> Walk | None:
    """First fit and worst fit, on the quickest route."""
    bare = replace(problem, demands=[], near=[], delay_weight=1.0, load_weight=0.0)
    route = search.best_walk(bare)
    if route is None:
        return None
    free = [problem.graph.free[each] - problem.forwarding for each in route.platforms]
    places = spread(problem.demands, free)
    walk = None if places is None else route._replace(places=places)
    return walk if walk and problem.allows(walk) else None


def speed(random: Random, platforms: int, rounds: int) -> dict[str, float]:
    """From the registrations to the FPR, with nothing kept between requests."""
    view, times, planned = random_domain(random, platforms), [], 0
    for _ in range(rounds):
        segment, start = random_segment(random, platforms, 10), time.perf_counter()
        with suppress(Infeasible):
            planning.fpr_of(view, segment, planning.solve(view, segment), None, None, "route")
            planned += 1
        times.append(1000 * (time.perf_counter() - start))
    return {
        "platforms": platforms,
        "requests": rounds,
        "planned": planned,
        "median_ms": statistics.median(times),
        "p95_ms": statistics.quantiles(times, n=20)[-1],
        "worst_ms": max(times),
    }


def quality(random: Random, rounds: int) -> dict[str, dict[str, float]]:
    excess: dict[str, list[float]] = {"flowsig": [], "midas": []}
    seconds, feasible = dict.fromkeys((*excess, "highs"), 0.0), 0
    for _ in range(rounds):
        size = random.randint(8, 20)
        segment = random_segment(random, size, random.randint(3, 10))
        problem = Problem.of(Graph(random_domain(random, size)), segment)
        start = time.perf_counter()
        least = optimal_placement.least_cost(problem)
        seconds["highs"] += time.perf_counter() - start
        feasible += least is not None
        for name, find in (("flowsig", search.best_walk), ("midas", midas)):
            start = time.perf_counter()
            walk = find(problem)
            seconds[name] += time.perf_counter() - start
            if walk is not None:
                assert least is not None and problem.allows(walk), "a plan breaks a constraint"
                excess[name].append(100 * (problem.cost(walk) / least - 1))
    return {
        name: {
            "feasible": feasible,
            "found": len(found),
            "mean_excess_percent": statistics.mean(found),
            "worst_excess_percent": max(found),
            "time_beside_highs": seconds[name] / seconds["highs"],
        }
        for name, found in excess.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.placement", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="requests for each figure")
    parser.add_argument("--platforms", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    found = {
        "speed": speed(Random(options.seed), options.platforms, options.rounds),
        "quality": quality(Random(options.seed), options.rounds),
    }
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
