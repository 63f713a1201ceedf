"""What a CDN and an ISP gain by NetPaaS: section 4.4.5 of CHANGE deliverable 5.3, on public data.

The paper's topology and traces are not public. Two networks of topohub stand in for them: CAIDA's
map of AS 7018, for its size, with made-up demand; and SNDlib's germany50, for its demand matrix.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections import Counter
from random import Random
from typing import Any, NamedTuple

from bench.domains import domain_of, prefix
from bench.optimal_allocation import least_cost
from flowsig.nslp.netpaas import Allocate, Rank
from svcbrokerd.netpaas import NetworkMap, allocate, rank
from svcbrokerd.netpaas.allocation import problem_of
from svcbrokerd.netpaas.search import Search

PAPER = {
    "user assign": {"same_pop": None, "less_traffic": 7, "less_on_worst_link": 60},
    "top 10": {"same_pop": 25, "less_traffic": 7, "less_on_worst_link": 60},
    "top 50": {"same_pop": 48, "less_traffic": 7.5, "less_on_worst_link": 60},
    "all": {"same_pop": 100, "less_traffic": 8, "less_on_worst_link": 60},
}
"""Percentages from its text: peaks for the traffic, and 100 for "nearly all"."""
CDN_SHARE = 0.19
"""That of the paper's largest CDN."""
DEMAND = 100_000.0
"""The CDN's, in Mbit/s."""

# The paper gives none of these.
CLUSTERS = 0.06
"""The share of the PoPs that have servers already."""
HEADROOM = 1.5
"""Their capacity over the demand."""
KM_A_MS = 200


class Network(NamedTuple):
    network_map: NetworkMap
    demands: dict[int, float]
    background: Counter[str]
    """Mbit/s on each link."""
    scale: int
    """How many of the paper's servers one stands for, so that they keep their share of PoPs."""


def network_of(name: str, random: Random) -> Network:
    import topohub

    topology = topohub.get(name)
    at = {node["id"]: position for position, node in enumerate(topology["nodes"])}
    links = {
        (at[edge["source"]], at[edge["target"]]): (max(edge["dist"], 1) / KM_A_MS, DEMAND)
        for edge in topology["edges"]
    }
    network_map = NetworkMap(domain_of(links, [0.0] * len(at)))
    given = topology["graph"].get("demands", {})
    matrix = [(at[a], at[b], rate) for a, row in given.items() for b, rate in row.items()]
    if not matrix:
        # A gravity model. Weights follow Zipf's law, and the best connected PoP is the largest.
        degrees = Counter(end for ends in links for end in ends)
        pops = [pop for pop, _ in degrees.most_common()]
        ends = random.choices(pops, [1 / place for place in range(1, len(pops) + 1)], k=40_000)
        matrix = [(a, b, 1) for a, b in zip(ends[::2], ends[1::2], strict=True)]
    total = sum(rate for *_, rate in matrix)
    demands: Counter[int] = Counter()
    for one, other, rate in matrix:
        demands.update({one: rate / total / 2 * DEMAND})
        demands.update({other: rate / total / 2 * DEMAND})
    factor = DEMAND * (1 - CDN_SHARE) / CDN_SHARE / total
    background = carried(network_map, [(a, b, rate * factor) for a, b, rate in matrix])
    return Network(network_map, dict(demands), background, max(round(500 / len(at)), 1))


def path_of(network_map: NetworkMap, user: int, server: int) -> Any:
    return network_map.path(network_map.place(prefix(user)), network_map.place(prefix(server)))


def carried(network_map: NetworkMap, flows: list[tuple[int, int, float]]) -> Counter[str]:
    loads: Counter[str] = Counter()
    for user, server, rate in flows:
        for link in path_of(network_map, user, server).links():
            loads[link.name] += rate
    return loads


def by_ranking(network: Network, servers: dict[int, float], random: Random) -> list[Any]:
    """Requests come in any order, and the CDN takes the first server that has capacity left."""
    left = {prefix(at): rate for at, rate in servers.items()}
    pops = {prefix(at): at for at in servers}
    rankings = {
        user: rank(network.network_map, Rank(prefix(user), tuple(left))).ranking
        for user in network.demands
    }
    requests = [(user, rate / 10) for user, rate in network.demands.items()] * 10
    flows = []
    for user, rate in random.sample(requests, len(requests)):
        for server in rankings[user]:
            if taken := min(rate, left[server]):
                flows.append((user, pops[server], taken))
                rate, left[server] = rate - taken, left[server] - taken
            if not rate:
                break
    return flows


def figures(network: Network, flows: list[Any], base: list[Any]) -> dict[str, float]:
    now, before = (
        carried(network.network_map, each) + network.background for each in (flows, base)
    )
    delay = sum(path_of(network.network_map, user, at).delay * rate for user, at, rate in flows)
    return {
        "mean_delay_ms": delay / DEMAND,
        "same_pop": 100 * sum(rate for user, at, rate in flows if user == at) / DEMAND,
        "less_traffic": 100 * (1 - now.total() / before.total()),
        "less_on_worst_link": 100 * (1 - max(now.values()) / max(before.values())),
    }


def clusters_of(network: Network, random: Random) -> dict[int, float]:
    size = len(network.network_map.names)
    pops = random.sample(range(size), round(CLUSTERS * size))
    return dict.fromkeys(pops, HEADROOM * DEMAND / len(pops))


def question(network: Network, clusters: dict[int, float], servers: int) -> Allocate:
    """Fifty of the paper's servers can carry all the demand. A PoP has room for ten."""
    demands, existing = (
        tuple((prefix(at), rate) for at, rate in each.items())
        for each in (network.demands, clusters)
    )
    return Allocate(demands, existing, DEMAND / 50 * network.scale, 3e8, servers)


def experiment(network: Network, random: Random) -> dict[str, dict[str, float]]:
    clusters = clusters_of(network, random)
    # The CDN knows nothing of the network, and balances its load.
    base = [(u, at, rate / len(clusters)) for u, rate in network.demands.items() for at in clusters]
    rows = {
        "base": figures(network, base, base),
        "user assign": figures(network, by_ranking(network, clusters, random), base),
    }
    for count in (10, 50):
        asked, started = question(network, clusters, count // network.scale), time.process_time()
        sites = allocate(network.network_map, asked).sites
        seconds = time.process_time() - started
        servers = Counter({int(e.platform[1:]): e.servers * asked.bandwidth for e in sites})
        flows = by_ranking(network, servers + Counter(clusters), random)
        rows[f"top {count}"] = figures(network, flows, base) | {"cpu_seconds": seconds}
    everywhere = dict.fromkeys(range(len(network.network_map.names)), DEMAND)
    rows["all"] = figures(network, by_ranking(network, everywhere, random), base)
    return rows


def accuracy(network: Network, random: Random, rounds: int) -> dict[str, float]:
    """Figure 4.14: the mean delay by local search, in percent above the optimum."""
    gaps = []
    for _ in range(rounds):
        clusters = clusters_of(network, random)
        for servers in (3, 5, 10):
            problem = problem_of(network.network_map, question(network, clusters, servers))
            search, optimum = Search(problem), least_cost(problem)
            search.run()
            assert optimum
            gaps.append(100 * (search.assignment.cost() / optimum - 1))
    return {"cases": len(gaps), "mean_gap": statistics.mean(gaps), "worst_gap": max(gaps)}


def ranking_speed(network: Network, random: Random) -> dict[str, float]:
    """Of 50 servers, in this process, with the paths known. The paper: 90,000 on 8 cores."""
    size = len(network.network_map.names)
    servers = tuple(map(prefix, random.sample(range(size), 50)))
    asked = [Rank(prefix(user), servers) for user in random.choices(list(network.demands), k=5000)]
    started = time.process_time()
    for each in asked:
        rank(network.network_map, each)
    seconds = time.process_time() - started
    return {"a_cpu_second": len(asked) / seconds, "mean_ms": 1000 * seconds / len(asked)}


def plot(results: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    titles = {
        "same_pop": "demand served in the user's PoP (%)",
        "less_traffic": "less traffic in the network (%)",
        "less_on_worst_link": "less traffic on the fullest link (%)",
    }
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for number, name in enumerate(("paper", "as7018", "germany50")):
            heights = [results[name][row][key] or 0 for row in PAPER]
            axes.bar([at + (number - 1) / 4 for at in range(len(PAPER))], heights, 0.25, label=name)
        axes.set(title=title, xticks=range(len(PAPER)), xticklabels=list(PAPER))
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.netpaas", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="places of germany50's clusters")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    random = Random(options.seed)
    large, small = network_of("caida/2024-08/7018", random), network_of("sndlib/germany50", random)
    runs = [experiment(small, random) for _ in range(options.rounds)]
    results = {
        "paper": PAPER,
        "as7018": experiment(large, random),
        "germany50": {
            row: {key: statistics.mean(run[row][key] for run in runs) for key in keys}
            for row, keys in runs[0].items()
        },
        "accuracy": accuracy(small, random, options.rounds),
        "ranking": ranking_speed(large, random),
    }
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
    print(json.dumps(rounded, indent=2))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
