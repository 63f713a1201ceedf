"""TCP throughput through the example, and through the same topology made with ip and nft."""

import contextlib
import json
import statistics
import subprocess

from bench import common
from bench.baseline import Baseline
from tests.end_to_end.probes import eventually
from tests.lab import SERVER, Lab

RUNS = 7


def gigabits(lab, seconds):
    server = lab.popen("server", "iperf3", "-s", "-1", stdout=subprocess.DEVNULL)
    eventually(lambda: ":5201" in lab.exec("server", "ss", "-Hltn").stdout)
    report = lab.exec("client", "iperf3", "-J", "-c", SERVER, "-t", seconds).stdout
    server.wait()
    return json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1e9


def measure(options):
    fpr = common.route_of(options.file)
    with contextlib.ExitStack() as stack:
        labs = {
            label: stack.enter_context(Lab(options.file, checkout=checkout))
            for label, checkout in common.releases(options).items()
        }
        for lab in labs.values():
            common.Operator(lab, fpr).send(common.setup(fpr))
        plain = stack.enter_context(Lab(options.file, "--no-daemons"))
        Baseline(plain, fpr).set_up()
        rates = {each: [] for each in (*labs.values(), plain)}
        for each in rates:
            common.check_effect(each, fpr)
        for _ in range(RUNS):
            for each, found in rates.items():
                found.append(gigabits(each, options.seconds))
    kernel = statistics.median(rates[plain])
    print(f"TCP throughput (one stream, median of {RUNS} runs of {options.seconds} s, in turns)")
    common.show("ip and nft", f"{kernel:8.2f} Gbit/s")
    for label, lab in labs.items():
        rate = statistics.median(rates[lab])
        common.show(label, f"{rate:8.2f} Gbit/s  {rate / kernel:5.2f}x")
