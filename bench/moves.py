"""How soon a broker sets services up, and moves them off a platform that is drained or lost.

Run as root: python -m bench.moves
"""

import argparse
import statistics
import time
from collections import defaultdict
from datetime import datetime

from bench import brokered, common
from flowsig.nslp import broker_api as api
from tests.end_to_end.probes import eventually, pings
from tests.lab import SERVER

REST = 1.5
"""Seconds in which the platforms finish with the generations that a step has replaced."""


def times(log, text):
    found = (line[:23] for line in log.splitlines() if text in line)
    return sorted(datetime.strptime(each, "%Y-%m-%d %H:%M:%S,%f").timestamp() for each in found)


def measure(lab, count):
    """Yields labels with seconds."""

    def step(label, parts, function, *arguments):
        before = sum(lab.cpu_seconds(lab.brokers, "svcbrokerd"))
        yield label, common.timed(function, *arguments) / parts
        time.sleep(REST)
        # The kernel counts in hundredths of a second, which is too coarse for a few services.
        if count >= 100:
            used = sum(lab.cpu_seconds(lab.brokers, "svcbrokerd")) - before
            yield f"{label}: the brokers' CPU time", used / parts

    def log():
        files = (lab.folder(each) / "log/svcbrokerd.log" for each in lab.brokers)
        return "".join(each.read_text() for each in files)

    yield from step("a set-up", count, lab.fill, count)
    assert lab.are_on("a2")
    for drained, other in (("a2", "a3"), ("a3", "a2"), ("a2", "a3")):
        yield from step("a drain", 1, lab.do, api.Drain(drained))
        assert lab.are_on(other)
        lab.do(api.Undrain(drained))

    killed = time.time()
    lab.kill("a3")
    lab.set_link("a3", "net1", up=False)

    def moves():
        time.sleep(0.2)
        return [each for each in times(log(), "moved to a1 > a2") if each > killed]

    eventually(lambda: len(moves()) == count, brokered.PATIENCE)
    assert lab.are_on("a2") and pings(lab, SERVER)
    detected = times(log(), "a3 is lost")[0]
    yield "from a kill until the platform is lost", detected - killed
    yield "from there until the last has moved", moves()[-1] - detected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, nargs="+", default=[1, 100], metavar="N")
    parser.add_argument("--rounds", type=int, default=3, help="labs for each figure")
    brokered.add_stores(parser)
    common.add_earlier(parser)
    options = parser.parse_args()
    common.describe_machine()
    releases = common.releases(options)
    for store in options.stores:
        for count in options.services:
            samples = defaultdict(lambda: {name: [] for name in releases})
            for turn in range(options.rounds):
                for name in list(releases)[:: -1 if turn % 2 else 1]:
                    with brokered.lab_of(brokered.DOMAIN, store, releases[name]) as lab:
                        for label, seconds in measure(lab, count):
                            samples[label][name].append(seconds)
            print(f"{brokered.STORES[store][1]}; services: {count}; {', '.join(releases)}")
            for label, by_release in samples.items():
                medians = map(statistics.median, by_release.values())
                common.show(label, "".join(f"{1000 * each:10.1f} ms" for each in medians))


if __name__ == "__main__":
    main()
