"""Middleboxes with 64-byte packets: Flowsig, a bare redirect, C, nftables and Click.

sudo .venv/bin/python -m bench.middleboxes --click PATH --json FILE
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from bench import common
from bench.boxes import by_hand, contenders, cores, loading, verdicts
from bench.boxes.cases import CASES
from bench.boxes.contenders import Running
from bench.boxes.testbed import FOREIGN_MAC, Testbed
from flowbench.tester import GENERATORS, Tester

PARTS = ("packets", "cores", "loading", "many")
_WARM_UP = 20_000
_TURN_SECONDS = 0.015
"""The machine's speed drifts within a second, so only short turns see the same machine."""
_MAX_LOSS = 0.01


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


def _entrants(options, name, case, bed_for):
    """(case, contender, the sink's hook, testbed, what starts it). All can stand at once."""

    def plain(*role):
        return bed_for(role, "--no-daemons")

    for hook in options.hooks:
        alone = partial(contextlib.nullcontext, Running(FOREIGN_MAC, hook))
        yield "generator", "generator", hook, plain("bare", hook), alone
        bed = plain("bare", hook)
        yield "bare", "bare", hook, bed, partial(contenders.bare, bed, GENERATORS[hook])
        settings = ["--set=flowstream.xdp-nics=eth0 eth1"] * (hook == "xdp")
        for who, checkout in common.releases(options).items():
            bed = bed_for(who, *settings, checkout=checkout)
            yield name, who, hook, bed, partial(contenders.flowsig, bed, case)
        if case.c and by_hand.is_possible():
            bed = plain("C", hook)
            yield name, "C", hook, bed, partial(contenders.in_c, bed, case, GENERATORS[hook])
    for who, text, start, more in (
        ("nftables", case.nft, contenders.nftables, []),
        ("nftables", case.nft_ingress, contenders.nftables_ingress, []),
        ("Click", options.click and case.click, contenders.click, [options.click]),
    ):
        if text is not None and options.peers:
            yield name, who, "tc", plain(start), partial(start, plain(start), case, *more)


def _turn(tester, traffic, count):
    # The others' turns have pushed this one's tables out of the caches.
    tester.trial(traffic, min(traffic.flows, _WARM_UP))
    return tester.trial(traffic, count)


def _round(options, case, entrants, not_on_xdp):
    """Each entrant's nanoseconds for a packet, in each turn.

    The generator's core does all of a packet's work and never idles, so its time is CPU time.
    """
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, who, hook, bed, start in entrants:
            with _naming(f"{name}, {who}, {hook}"):
                running = stack.enter_context(start())
                if hook == "xdp" and "xdp" not in running.hook.lower():
                    not_on_xdp[name] = running.hook
                    continue
                ports = bed.direct_ports() if who == "generator" else bed.ports
                traffic = case.traffic._replace(to_mac=running.to_mac, from_mac=ports[0].mac)
                tester = stack.enter_context(Tester(*ports, GENERATORS[hook]))
                tester.generator = options.generator
                tester.trial(traffic, traffic.flows)
                rate = tester.trial(traffic, _WARM_UP).rate
                if name != who:
                    _check(bed, case, running)
            count = max(int(rate * _TURN_SECONDS), traffic.flows)
            trials[name, who, running.hook, hook] = partial(_turn, tester, traffic, count)
        turns = max(round(options.seconds / _TURN_SECONDS) * 1000 // case.traffic.flows, 3)
        found = defaultdict(list)
        for _ in range(turns):
            for key, run in trials.items():
                trial = run()
                if trial.loss > _MAX_LOSS:
                    print(f"  {trial.loss:.1%} were lost: {key}", file=sys.stderr)
                found[key].append(1e9 * trial.seconds / trial.received)
    return found


def _figures(turns):
    """A round's medians. Each turn is set against the generator's and the redirect's beside it."""

    def over(times, base, sink):
        (others,) = (each for key, each in turns.items() if key[0] == base and key[3] == sink)
        return statistics.median(one - other for one, other in zip(times, others, strict=True))

    for key, times in turns.items():
        yield dict(zip(("case", "contender", "hook", "sink"), key, strict=True)) | {
            "ns": statistics.median(times),
            "own_ns": over(times, "generator", key[3]),
            "over_bare_ns": over(times, "bare", key[3]),
        }


def packets(options):
    rounds, not_on_xdp = [], {}
    with contextlib.ExitStack() as stack:

        @cache
        def bed_for(_role, *settings, checkout=None):
            return stack.enter_context(Testbed(*settings, checkout=checkout))

        cases = {name: CASES[name]() for name in options.cases}
        entrants = {name: [*_entrants(options, name, cases[name], bed_for)] for name in cases}
        with_flowtable = contenders.has_flowtable(entrants[options.cases[0]][0][3])
        allowed = os.sched_getaffinity(0)
        # Click inherits this. The daemons are free.
        os.sched_setaffinity(0, {max(allowed)})
        stack.callback(os.sched_setaffinity, 0, allowed)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for name, case in cases.items():
                rounds.append([*_figures(_round(options, case, entrants[name], not_on_xdp))])
    return {"flowtable": with_flowtable, "not_on_xdp": not_on_xdp, "rows": verdicts.over(rounds)}


def read_options(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--click", metavar="PATH", help="user-level Click's program")
    common.add_earlier(parser)
    parser.add_argument("--json", metavar="FILE", type=Path, help="where to write the results")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=[e for e in CASES if e != "set-million"]
    )
    parser.add_argument("--hooks", nargs="+", choices=GENERATORS, default=["tc", "xdp"])
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--generator", choices=GENERATORS, default="tc")
    parser.add_argument("--rounds", type=int, default=5, help="the median is shown")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each, in one round")
    parser.add_argument("--pms", type=int, default=1000, help="on one platform")
    parser.add_argument(
        "--busy",
        action="store_true",
        help="on a machine with other work: leave the kernel's memory out",
    )
    options = parser.parse_args(words)
    if options.peers and "tc" not in options.hooks:
        parser.error("the peers are measured with the tc hook's sink: add it, or --no-peers")
    return options


def main():
    options, results = read_options(), {}
    common.describe_machine()
    if "packets" in options.parts:
        results["packets"] = packets(options)
        verdicts.show_packets(results["packets"])
    if "cores" in options.parts:
        results["cores"] = cores.measure(options.cases, options.rounds)
        verdicts.show_cores(results["cores"])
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
