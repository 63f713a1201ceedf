"""Middleboxes with 64-byte packets on one core: Flowsig, a bare redirect, nftables and Click.

sudo .venv/bin/python -m bench.middleboxes --click PATH --json FILE
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from bench import common
from bench.boxes import contenders, loading, verdicts
from bench.boxes.cases import CASES
from bench.boxes.contenders import Running
from bench.boxes.testbed import FOREIGN_MAC, Testbed
from flowbench.tester import GENERATORS, Tester

PARTS = ("packets", "loading", "many")
_WARM_UP = 20_000
_MAX_LOSS = 0.01


def _all_cores():
    """Seconds in which some core was neither idle nor stolen, from an arbitrary start."""
    lines = Path("/proc/stat").read_text().splitlines()
    _, _, _, _, idle, waiting, _, _, stolen, *_ = lines[0].split()
    cores = sum(line.startswith("cpu") for line in lines) - 1
    unused = (int(idle) + int(waiting) + int(stolen)) / os.sysconf("SC_CLK_TCK")
    return cores * time.monotonic() - unused


def _own_threads(pid):
    """The generator's thread, in which the kernel does all of a packet's work, and the peer's."""
    peer = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9 if pid else 0
    return time.thread_time() + peer


def _trial(ports, hook, traffic, running, options):
    clock = partial(_own_threads, running.pid) if options.busy else _all_cores
    traffic = traffic._replace(to_mac=running.to_mac, from_mac=ports[0].mac)
    with Tester(*ports, GENERATORS[hook]) as tester:
        tester.generator = options.generator
        tester.trial(traffic, traffic.flows)
        rate = tester.trial(traffic, _WARM_UP).rate
        started = clock()
        trial = tester.trial(traffic, max(int(rate * options.seconds), traffic.flows))
        spent = clock() - started
    if trial.loss > _MAX_LOSS:
        print(f"  {trial.loss:.1%} were lost on {running.hook}", file=sys.stderr)
    seconds = spent if options.busy else trial.seconds
    return {"pps": trial.received / seconds, "ns": 1e9 * spent / trial.received, "loss": trial.loss}


def _check(bed, case, running):
    arrived = bed.exchange(case.good, case.blocked, running.to_mac)
    assert case.has_effect(arrived), f"no effect: {arrived!r}"
    for pm, counter, least in case.counted if running.read_counter else ():
        assert running.read_counter(pm, counter) >= least, f"{pm} counts too few as {counter}"


@contextlib.contextmanager
def _naming(entrant):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {entrant}")
        raise


def _entrants(options, plain, signalled):
    """(case, contender, the sink's hook, testbed, what starts it, the Case)"""
    with_flowtable, wire = contenders.has_flowtable(plain), CASES["wire"]()
    for position, name in enumerate(options.cases):
        # Every ratio rests on these two, so they get more turns.
        for hook in options.hooks if position % 3 == 0 else ():
            alone = partial(contextlib.nullcontext, Running(FOREIGN_MAC, hook))
            yield "generator", "generator", hook, None, alone, wire
            bare = partial(contenders.bare, plain, GENERATORS[hook])
            yield "bare", "bare", hook, plain, bare, wire
        case = CASES[name]()
        for (who, hook), bed in signalled.items():
            yield name, who, hook, bed, partial(contenders.flowsig, bed, case), case
        for who, text, start, more in (
            ("nftables", case.nft, contenders.nftables, [with_flowtable]),
            ("nftables", case.nft_ingress, contenders.nftables_ingress, []),
            ("Click", options.click and case.click, contenders.click, [options.click]),
        ):
            if text is not None and options.peers:
                yield name, who, "tc", plain, partial(start, plain, case, *more), case


def packets(options):
    samples, not_on_xdp = defaultdict(list), {}
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(Testbed("--no-daemons"))
        settings = {"tc": [], "xdp": ["--set=flowstream.xdp-nics=eth0 eth1"]}
        signalled = {
            (who, hook): stack.enter_context(Testbed(*settings[hook], checkout=checkout))
            for hook in options.hooks
            for who, checkout in common.releases(options).items()
        }
        entrants = list(_entrants(options, plain, signalled))
        with_flowtable, cores = contenders.has_flowtable(plain), os.sched_getaffinity(0)
        # Click inherits this. The daemons are free, and are counted wherever they run.
        os.sched_setaffinity(0, {max(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for name, who, hook, bed, start, case in entrants:
                with _naming(f"{name}, {who}, {hook}"), start() as running:
                    if hook == "xdp" and "xdp" not in running.hook.lower():
                        not_on_xdp[name] = running.hook
                        continue
                    ports = bed.ports if bed else plain.direct_ports()
                    sample = _trial(ports, hook, case.traffic, running, options)
                    if bed:
                        with Tester(*ports, GENERATORS[hook]):
                            _check(bed, case, running)
                samples[name, who, running.hook, hook].append(sample)
    rows = [
        dict(zip(("case", "contender", "hook", "sink"), key, strict=True))
        | {name: statistics.median(each[name] for each in found) for name in found[0]}
        | {"ns_each_round": [round(each["ns"]) for each in found]}
        for key, found in samples.items()
    ]
    return {"flowtable": with_flowtable, "not_on_xdp": not_on_xdp, "rows": verdicts.compared(rows)}


def _options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--click", metavar="PATH", help="user-level Click's program")
    common.add_earlier(parser)
    parser.add_argument("--json", metavar="FILE", type=Path, help="where to write the results")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--hooks", nargs="+", choices=GENERATORS, default=["tc", "xdp"])
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--generator", choices=GENERATORS, default="tc")
    parser.add_argument("--rounds", type=int, default=5, help="the median is shown")
    parser.add_argument("--seconds", type=float, default=0.4, help="of one trial")
    parser.add_argument("--pms", type=int, default=1000, help="on one platform")
    parser.add_argument(
        "--busy",
        action="store_true",
        help="on a machine with other work: count only the generator's and Click's CPU time",
    )
    options = parser.parse_args()
    if options.peers and "tc" not in options.hooks:
        parser.error("the peers are measured with the tc hook's sink: add it, or --no-peers")
    return options


def main():
    options, results = _options(), {}
    common.describe_machine()
    if "packets" in options.parts:
        results["packets"] = packets(options)
        verdicts.show_packets(results["packets"])
    if "loading" in options.parts:
        results["loading"] = [loading.load_times(n, s) for s in (False, True) for n in (10, 4000)]
        verdicts.show_loading(results["loading"])
    if "many" in options.parts:
        results["many"] = [
            loading.many_pms(options.pms, s, not options.busy) for s in (False, True)
        ]
        for each in results["many"]:
            verdicts.show_many(each)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
