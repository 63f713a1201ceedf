"""DistNSE beside its paper: what a chain costs, against giving it to the first willing provider."""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from random import Random

import uvloop

from bench.federation import Federation, Site
from flowsig.nslp.broker import Intent, WantedPm
from svcbrokerd.domain import Infeasible
from svcbrokerd.planning import segment_of
from svcbrokerd.providers.bids import BidRound, price_of

PAPER_SAVING = 40
PROVIDERS, PLATFORMS = 6, 8
LENGTHS = range(5, 11)
CAPACITY = 20e9
NO_LIMITS = {"max_services": 10**6, "max_bandwidth": 1e9, "max_cycles": 1e15}


def inputs(random: Random, folder: Path, spread: float) -> Federation:
    """Providers in a row. Each is a ring with chords, and has a prefix behind each platform."""
    sites = [Site(f"p{at}", at, PLATFORMS, CAPACITY) for at in range(PROVIDERS)]
    for site in sites:
        pairs = {tuple(sorted((at, (at + 1) % PLATFORMS))) for at in range(PLATFORMS)}
        while len(pairs) < PLATFORMS * 3 // 2:
            pairs.add(tuple(sorted(random.sample(range(PLATFORMS), 2))))
        for pair in sorted(pairs):
            site.link(*pair)
        for at in range(PLATFORMS):
            site.attach(at, f"198.18.{site.number * PLATFORMS + at}.0/24")
    for site, following in pairwise(sites):
        site.border(random.randrange(PLATFORMS), following, random.randrange(PLATFORMS))
    own = {
        site.name: {
            "cycle_price": random.uniform(1, spread),
            "bandwidth_price": random.uniform(1, spread) / 1000,
        }
        for site in sites
    }
    return Federation(folder, sites, own, dict.fromkeys(own, NO_LIMITS))


def request(random: Random, length: int) -> Intent:
    """A PM takes 0.1 to 1 Gcycles/s, and the traffic is 10 to 100 Mbit/s."""
    bandwidth = random.uniform(10, 100)
    chain = tuple(
        WantedPm(f"pm{at}", "Firewall", cycles=round(random.uniform(1e8, 1e9) / (125 * bandwidth)))
        for at in range(length)
    )
    source, destination = (
        f"198.18.{provider * PLATFORMS + random.randrange(PLATFORMS)}.{random.randrange(256)}/32"
        for provider in (0, PROVIDERS - 1)
    )
    return Intent("bench", "bench", source, destination, chain, "", bandwidth, method="distnse")


async def first_willing(brokers: Federation, intent: Intent) -> float:
    """The paper's baseline, after PolyViNE: each provider in turn takes as much as it can."""
    home = brokers["p0"].providers
    bid_round = BidRound("p0", segment_of(intent), home.host, home.links)
    hops = bid_round.hops(tuple(brokers))
    return price_of(bid_round.embedding(hops, await bid_round.partition(hops)))


async def run(random: Random, spread: float, rows: list[dict[str, float]]) -> None:
    """Each request is set up and stays. The baseline is priced on the same state, just before."""
    with tempfile.TemporaryDirectory() as folder:
        async with inputs(random, Path(folder), spread) as brokers:
            for length in random.sample(LENGTHS, len(LENGTHS)):
                intent = request(random, length)
                try:
                    baseline = await first_willing(brokers, intent)
                    started = time.perf_counter()
                    plan = await brokers["p0"].providers.set_up(intent, str(length))
                except Infeasible:
                    continue
                took = 1000 * (time.perf_counter() - started)
                price = sum(part.price for part in plan.parts)
                rows.append({"length": length, "distnse": price, "baseline": baseline, "ms": took})


def summary(rows: list[dict[str, float]]) -> dict[str, float]:
    ours, theirs = (statistics.mean(row[key] for row in rows) for key in ("distnse", "baseline"))
    return {
        "requests": len(rows),
        "distnse": round(ours, 2),
        "baseline": round(theirs, 2),
        "saving_percent": round(100 * (1 - ours / theirs), 1),
    }


def plot(results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for spread, found in results["by_price_spread"].items():
        savings = {length: each["saving_percent"] for length, each in found["by_length"].items()}
        axes.plot(
            list(savings), list(savings.values()), marker="o", label=f"prices of 1 to {spread}"
        )
    axes.axhline(PAPER_SAVING, color="black", linestyle="--", label="paper")
    axes.set(xlabel="PMs in the chain", ylabel="cheaper than the baseline (%)", ylim=(0, None))
    axes.set(title=f"DistNSE, {PROVIDERS} providers")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.distnse", description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="worlds for each spread")
    parser.add_argument("--spreads", type=float, nargs="+", default=[2, 5, 10], metavar="HIGHEST")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.spreads) < 1:
        parser.error("--rounds and --spreads must be 1 or more")
    found = {}
    for spread in options.spreads:
        random, rows = Random(options.seed), []
        for _ in range(options.rounds):
            uvloop.run(run(random, spread, rows))
        found[f"{spread:g}"] = summary(rows) | {
            "set_up_ms_median": round(statistics.median(row["ms"] for row in rows), 1),
            "by_length": {
                length: summary(same)
                for length in LENGTHS
                if (same := [row for row in rows if row["length"] == length])
            },
        }
    results = {"paper_saving_percent": PAPER_SAVING, "by_price_spread": found}
    print(json.dumps(results, indent=2))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
