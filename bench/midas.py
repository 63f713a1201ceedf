"""MIDAS in a lab, beside its paper: the time from a request to a service that carries traffic."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.runtime import settings
from tests.end_to_end.probes import connects, eventually, pings
from tests.lab import CLIENT, SERVER, Lab

PAPER = {"set_up": 100, "mpc": 90}
"""Milliseconds, at most, with 5 providers."""
WARM_UP = 3
INTENT = Intent(
    "bench",
    "bench",
    f"{CLIENT}/32",
    f"{SERVER}/32",
    (WantedPm("firewall", "Firewall", "tcp dst port 23"),),
    method="midas",
)


def topology(providers: int) -> str:
    """A row of providers, each a row of three platforms: the traffic passes all of them."""
    rows = [[f"p{number}{each}" for each in "abc"] for number in range(providers)]
    peerings = [[one[-1], other[0]] for one, other in pairwise(rows)]
    lines = [f'version = 1\nclient = "{rows[0][0]}"\nserver = "{rows[-1][-1]}"']
    lines.append(f"peerings = {json.dumps(peerings)}")
    for number, row in enumerate(rows):
        lines += [f"[provider.p{number}]", f"platforms = {json.dumps(row)}"]
        lines.append(f"links = {json.dumps(list(pairwise(row)))}")
    return "\n".join(lines)


def cpu_seconds(pids: list[int]) -> float:
    tasks = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure(lab: Lab, rounds: int, winner: str) -> dict[str, object]:
    client = BrokerClient(settings.for_operator(lab.folder("operator") / "svcmgrd.conf"))
    daemons: dict[str, list[int]] = {"brokers": [], "platforms": []}
    for node in lab.nodes.values():
        for name, pid in node["pids"].items():
            daemons["brokers" if name == "svcbrokerd" else "platforms"].append(pid)

    def timed(request: api.Request) -> tuple[float, api.Reply]:
        started = time.perf_counter()
        reply = client.send(request)
        if not reply.ok:
            raise SystemExit(f"a request did not succeed: {reply.cause}")
        return 1000 * (time.perf_counter() - started), reply

    def one_round(number: int) -> dict[str, float]:
        choice, _ = timed(api.Propose(INTENT))
        before = {kind: cpu_seconds(pids) for kind, pids in daemons.items()}
        set_up, reply = timed(api.Send(INTENT))
        used = {
            f"cpu_of_{kind}": 1000 * (cpu_seconds(pids) - before[kind])
            for kind, pids in daemons.items()
        }
        found = re.search(rf"{winner} is the least .* in ([\d.]+) ms", " ".join(reply.plan.reasons))
        assert found, reply.plan.reasons
        if not number:
            assert eventually(lambda: pings(lab, SERVER)) and connects(lab, SERVER, 80)
            assert not connects(lab, SERVER, 23, 0.3), "the firewall has no effect"
        timed(api.Delete(INTENT.service, INTENT.tenant))
        return {"set_up": set_up, "choice": choice, "mpc": float(found[1])} | used

    with client:
        eventually(lambda: client.send(api.Propose(INTENT)).ok, 30)
        samples = [one_round(number) for number in range(WARM_UP + rounds)]
    columns = {key: [each[key] for each in samples[WARM_UP:]] for key in samples[0]}
    return {
        key: {
            "median": round(statistics.median(each), 1),
            "least": round(min(each), 1),
            "most": round(max(each), 1),
            "first_request": round(samples[0][key], 1),
        }
        for key, each in columns.items()
    }


def plot(results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, keys = figure.subplots(), ("set_up", "choice", "mpc")
    axes.bar_label(axes.bar([-0.2, 1.8], list(PAPER.values()), 0.4, label="paper, at most"))
    medians = [results["ms"][key]["median"] for key in keys]
    axes.bar_label(axes.bar([0.2, 1.2, 2.2], medians, 0.4, label="Flowsig, median"))
    axes.set_xticks(range(3), ["whole set-up", "discovery and choice", "MPC"])
    axes.set(ylabel="ms", title=f"MIDAS, {results['providers']} providers of 3 platforms")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.midas", description=__doc__)
    parser.add_argument("--providers", type=int, default=5, choices=range(3, 9))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if os.geteuid():
        parser.error("network namespaces need root")
    winner = f"p{options.providers // 2}"
    loads = ["broker.capacity=3e9", "broker.load=1e9", f"{winner}b:broker.load=0"]
    # Each round compares twice, and the first plans may have to be tried again.
    ration = f"peer p0.max-comparisons={2 * (WARM_UP + options.rounds) + 100}"
    loads += (f"p{number}-broker:{ration}" for number in range(1, options.providers))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "midas.toml"
        file.write_text(topology(options.providers))
        with Lab(file, *(word for each in loads for word in ("--set", each))) as lab:
            measured = lab.call("operator", measure, lab, options.rounds, winner)
    results = {"providers": options.providers, "cores": os.cpu_count()}
    results |= {"paper_ms": PAPER, "ms": measured}
    print(json.dumps(results, indent=2))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
