"""A set of a million prefixes beside nftables' interval set: loading, one more entry, and packets.

sudo .venv/bin/python -m bench.sets
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from bench import common, middleboxes
from bench.boxes import rules, verdicts
from flowsig import lang
from tests.end_to_end.probes import connects, eventually
from tests.lab import SERVER, Lab

_FILE = """
service = "bench"
[platform]
edge = { address = "192.0.2.11", in = "lan0 10.10.0.1", out = "wan0 10.10.1.1" }
core = { address = "192.0.2.12", in = "wan0 10.10.1.2", out = "wan1 10.10.2.1" }
dc   = { address = "192.0.2.13", in = "wan0 10.10.2.2", out = "lan0 10.10.3.1" }
[set]
bad = {}
[pm]
"""
_TABLE = "table ip t { set bad { type ipv4_addr; flags interval; }; }"
_ADDITIONS = 100
_PAUSE = 0.03


def changes(options, folder):
    everywhere = ("edge", "core", "dc")
    pms = (
        f'{e}-wall = {{ on = "{e}", type = "Firewall", rules = "dst @bad" }}\n' for e in everywhere
    )
    path, listed, script = (Path(folder, each) for each in ("s.toml", "bad.txt", "bad.nft"))
    with_three = _FILE + "".join(pms)
    with_one = _FILE + 'edge-wall = { on = "edge", type = "Firewall", rules = "dst @bad" }'
    path.write_text(with_three)
    with Lab(path) as lab:

        def svcmgrd(line):
            text = f"service-select 192.0.2.11 50001\n{line}"
            return common.timed(lambda: lab.exec("operator", "svcmgrd", "-k", "-", input=text))

        def nft(*words):
            run = lambda: subprocess.run(["nft", *words], check=True)  # noqa: E731
            return common.timed(lab.call, "operator", run)

        def write_list(seed):
            prefixes = [*rules.blocklist(options.entries - 1, seed), SERVER]
            listed.write_text("\n".join(prefixes))
            return prefixes

        print(f"Loading {options.entries:,} prefixes from a file, by the command")
        peer = theirs = 0
        if options.peers:
            # Once, as it takes long. Its command reads the whole set before it adds to it.
            script.write_text(f"{_TABLE}\nadd element ip t bad {{ {', '.join(write_list(0))} }}\n")
            peer, theirs = nft("-f", script), nft("add element ip t bad { 200.0.0.1 }")
            nft("flush ruleset")
            common.show("nftables, one host", f"{peer:8.2f} s")
        for at, (label, text) in enumerate((("one", with_one), ("each", with_three))):
            path.write_text(text)
            svcmgrd(f"apply {path}")
            seconds = []
            for number in range(options.rounds):
                write_list(2 * number + at)
                seconds.append(svcmgrd(f"set-load bench bad {listed}"))
                assert not connects(lab, SERVER, 80, 0.3), "the set has no effect"
            median = statistics.median(seconds)
            ratio = f"{peer / median:6.1f}x" * options.peers
            common.show(f"Flowsig, a rule on {label} of three platforms", f"{median:8.2f} s{ratio}")

        print("Adding one entry to that set")
        if options.peers:
            common.show("nftables, by the command", f"{1000 * theirs:8.2f} ms")
        client = common.Operator(lab, lang.load(path).fpr).client

        def add(number):
            time.sleep(_PAUSE)
            return common.timed(client.set_add, "bench", "bad", f"200.0.{number}.1")

        ours = lab.call("operator", lambda: [add(each) for each in range(_ADDITIONS)])
        common.show_times("Flowsig, three platforms, from Python", ours)
        lab.call("operator", client.set_remove, "bench", "bad", SERVER)
        eventually(lambda: connects(lab, SERVER, 80, 0.3))
        client.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=("changes", "packets"))
    parser.add_argument("--entries", type=int, default=1_000_000, help="for the changes")
    parser.add_argument("--rounds", type=int, default=3, help="loads, of which the median is shown")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="for the changes")
    options = parser.parse_args()
    common.describe_machine()
    if "changes" in (options.parts or ["changes"]):
        with tempfile.TemporaryDirectory() as folder:
            changes(options, folder)
    if "packets" in (options.parts or ["packets"]):
        # One round of ten turns, since nftables takes long to load the set for each round.
        given = middleboxes.read_options(["--cases=set-million", "--rounds=1", "--seconds=30"])
        verdicts.show_packets(middleboxes.packets(given))


if __name__ == "__main__":
    main()
