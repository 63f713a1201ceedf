"""What a `log` rule and an observer cost under a flood, beside the same rule without either.

sudo .venv/bin/python -m bench.logging_cost
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
from collections import defaultdict

from bench import common
from bench.boxes import contenders
from bench.boxes.cases import Case
from bench.boxes.testbed import PLATFORM, Testbed
from flowbench.tester import GENERATORS, Tester

RULES = {"plain": "deny udp", "logged": "deny log udp", "observed": "deny udp"}
_PACKETS_A_TURN = 50_000


def _accounted(bed):
    lines = (bed.lab.folder(PLATFORM) / "log/packets.log").read_text().splitlines()
    entries = list(map(json.loads, lines))
    left_out = sum(each["left_out"]["packets"] for each in entries if "left_out" in each)
    return sum("firewall" in each for each in entries), left_out


def _compare(hook, turns):
    settings = ["--set=flowstream.xdp-nics=eth0 eth1"] * (hook == "xdp")
    with contextlib.ExitStack() as stack:
        entrants, rates = {}, defaultdict(list)
        for name, rule in RULES.items():
            bed = stack.enter_context(Testbed(*settings))
            case = Case([("Firewall", f"{rule}, allow all")])
            running = stack.enter_context(contenders.flowsig(bed, case))
            assert ("xdp" in running.hook.lower()) == (hook == "xdp"), running.hook
            tester = stack.enter_context(Tester(*bed.ports, GENERATORS[hook]))
            traffic = case.traffic._replace(to_mac=running.to_mac, from_mac=bed.ports[0].mac)
            entrants[name] = bed, running, tester, traffic
        command = "svcmgrd", "observe", "bench"
        observer = entrants["observed"][0].lab.popen("operator", *command, stdout=subprocess.PIPE)
        _, _, tester, traffic = entrants["observed"]
        time.sleep(2)
        tester.trial(traffic, 10)
        assert b"dropped by Firewall" in observer.stdout.readline()
        reader = stack.enter_context(
            subprocess.Popen(["cat"], stdin=observer.stdout, stdout=subprocess.DEVNULL)
        )
        stack.callback(observer.kill)
        for _ in range(turns):
            for name, (_, _, tester, traffic) in entrants.items():
                rates[name].append(tester.trial(traffic, _PACKETS_A_TURN).rate)
        assert reader.poll() is None
        for name, found in rates.items():
            ratio = statistics.median(a / b for a, b in zip(found, rates["plain"], strict=True))
            common.show(
                f"{hook}, {name}", f"{statistics.median(found) / 1e6:.2f} Mpps, {ratio:.3f}"
            )
        time.sleep(3)
        bed, running, *_ = entrants["logged"]
        logged, left_out = _accounted(bed)
        assert logged + left_out == running.read_counter("Firewall", "dropped")
        common.show(f"{hook}, entries", f"{logged} written, {left_out} counted as left out")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=40)
    options = parser.parse_args()
    common.describe_machine()
    for hook in ("tc", "xdp"):
        _compare(hook, options.turns)


if __name__ == "__main__":
    main()
