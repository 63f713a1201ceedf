"""How long flowcheck takes, from the start of the command to its end, beside Z3.

Z3 gets the stateless firewalls, as ranges of five fields: it reads no file and compiles nothing.
Install it with `.venv/bin/pip install -e .[bench]`.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from ipaddress import IPv4Network
from pathlib import Path

from msgspec.structs import replace

from bench.boxes.rules import BLOCKED_SOURCE, PORT, Rules
from bench.common import describe_machine
from flowsig.check.worker.pool import Case, CheckPool
from flowsig.lang.offline import survey
from flowsig.nslp.model import Demand, Expected

FLOWCHECK = str(Path(sys.executable).with_name("flowcheck"))
PEER = str(Path(__file__).with_name("checking_peer.py"))
PMS_ON_A_PLATFORM = 25
ENOUGH_SECONDS = 60
"""A command that has taken this long in all gets no more rounds."""
PROTOCOLS = {"tcp": (6, 6), "udp": (17, 17)}


def span(prefix):
    network = IPv4Network(prefix)
    return int(network[0]), int(network[-1])


def blocked(number):
    """What box `number` drops, and no other does."""
    return f"11.{number >> 8}.{number & 255}.0/24", 1000 + number


def stateless(number):
    net, port = blocked(number)
    return "Firewall", f"deny src net {net}, deny tcp dst port {port}, allow all"


def stateless_ranges(number):
    net, port = blocked(number)
    by_port = {"proto": PROTOCOLS["tcp"], "dport": (port, port)}
    return [(False, {"src": span(net)}), (False, by_port), (True, {})]


def mixed(number):
    """Of ten boxes: four stateless firewalls, three Click PMs, two stateful firewalls and a NAT."""
    net, port = blocked(number)
    match number % 10:
        case 1 | 4 | 7:
            return "Click", (
                "FromDevice(in) -> Classifier(12/0800) -> CheckIPHeader(14) -> "
                f"IPFilter(deny dst net {net}, deny tcp dst port {port}, allow all) -> "
                f"SetIPDSCP({number % 64}) -> Counter -> ToDevice(out)"
            )
        case 2 | 6:
            return "Firewall", f"STATEFUL, deny dst net {net}, deny tcp dst port {port}, allow all"
        case 9:
            return "NAT", f"ADDRESS 100.64.{number >> 8}.{number & 255}"
    return "Firewall", f"deny dst net {net}, deny tcp dst port {port}, allow all"


def command_file(boxes):
    """Each box is a type and its `pm-config` command's ending."""
    groups = [boxes[at : at + PMS_ON_A_PLATFORM] for at in range(0, len(boxes), PMS_ON_A_PLATFORM)]
    lines, route = (
        [],
        [f"fpr-create r\nfpr-build r {' '.join(f'p{n}' for n in range(len(groups)))}"],
    )
    for n, group in enumerate(groups):
        p, last = f"p{n}", f"p{n}-in"
        lines += (
            f"platform-add {p} 192.0.2.{n + 1} 50002",
            f"interface-add external {p}-in eth0 FromNetFront ingress 10.0.{n}.1",
            f"interface-add external {p}-out eth1 ToNetFront egress 10.0.{n}.2",
            f"platform-config-interface {p} {p}-in {p}-out",
        )
        for rank, (kind, config) in enumerate(group):
            pm = f"{p}-{rank}"
            lines += (
                f"interface-add internal {pm}-in in virtual ingress 1",
                f"interface-add internal {pm}-out out virtual egress 2",
                f"pm-add {pm} builtin {kind} True none {pm}-in {pm}-out",
                f"pm-config-{'file' if isinstance(config, Path) else 'string'} {pm} {config}",
                f"pm-connect {'internal' if rank else 'external'} {pm}-to {last} {pm}-in",
                f"pm-connect internal {pm}-by {pm}-in {pm}-out {pm}",
                f"platform-config-pm {p} {pm}",
                f"platform-config-connection {p} {pm}-to {pm}-by",
            )
            last = f"{pm}-out"
        lines.append(f"pm-connect external {p}-on {last} {p}-out")
        lines.append(f"platform-config-connection {p} {p}-on")
        if n:
            route += (
                f"action-tun-downstream down{n} up{n} p{n - 1}-out {p}-in",
                f"action-tun-upstream up{n} down{n} {p}-in p{n - 1}-out",
                f"fpr-add-actions r p{n - 1} down{n}\nfpr-add-actions r {p} up{n}",
            )
    return "\n".join((*lines, *route, ""))


def ranges_of(rules):
    def service(name, port):
        return {"proto": PROTOCOLS[name], "dport": (port, port)}

    denied = [
        *(
            {"src": span(a), "dst": span(z), "proto": PROTOCOLS["udp"], "dport": (low, low + 9)}
            for a, z, low in rules.ranges
        ),
        *({"dst": span(a), **service(*rest)} for a, *rest in rules.servers),
        *({"src": span(a), **service(*rest)} for a, *rest in rules.nets),
        *({"src": span(a)} for a in rules.hosts),
    ]
    return [*((False, each) for each in denied), (True, service("udp", PORT))]


class Bench:
    def __init__(self, folder, rounds, only, is_alone):
        self.folder, self.rounds, self.only = folder, rounds, only
        self.is_alone, self.surprises = is_alone, []

    def file(self, name, text):
        path = self.folder / name
        path.write_text(text)
        return path

    def run(self, command, given=""):
        """The median of the seconds, the most memory in MiB, and the last output."""
        times, memory = [], 0
        while len(times) < self.rounds and sum(times) < ENOUGH_SECONDS:
            with self.file("input", given).open() as source:
                started = time.perf_counter()
                with subprocess.Popen(command, stdin=source, stdout=subprocess.PIPE) as process:
                    output = process.stdout.read()
                    memory = max(memory, os.wait4(process.pid, 0)[2].ru_maxrss >> 10)
                times.append(time.perf_counter() - started)
        if not output:
            raise SystemExit(f"{command} gave no answer")
        return statistics.median(times), memory, json.loads(output)

    def case(self, label, file, options, verdicts=("holds",), peer=None):
        """`peer` is Z3's question, and gives flowcheck's answer to the same."""
        if self.only not in label:
            return
        seconds, memory, answer = self.run([FLOWCHECK, file, "--json", *options])
        line = f"  {label:<50}{seconds:7.2f} s{memory:6} MiB  {answer['verdict']:<12}"
        if peer and not self.is_alone:
            theirs, _, said = self.run([sys.executable, PEER], json.dumps(peer))
            ours = answer["verdict"] == "holds" if "deny" in peer else _dead(answer)
            line += f"Z3 {theirs:6.2f} s{theirs / seconds:6.1f}x"
            if said != ours:
                self.surprises.append(f"{label}: Z3 says {said}, and flowcheck {ours}")
        print(line, flush=True)
        if answer["verdict"] not in verdicts:
            wrong = (each for each in answer["findings"] if each["verdict"] == answer["verdict"])
            self.surprises.append(f"{label}: {next(wrong, {}).get('summary', 'it holds')}")


def _dead(answer):
    if answer["verdict"] == "cannot-tell":
        return None
    return sum(each["verdict"] != "holds" for each in answer["findings"])


def chains(bench, length):
    port = blocked(length - 2)[1]
    deny = ["--deny", f"tcp dst port {port}"]
    file = bench.file(f"stateless{length}.svc", command_file([stateless(n) for n in range(length)]))
    peer = {
        "firewalls": [stateless_ranges(n) for n in range(length)],
        "deny": {"proto": PROTOCOLS["tcp"], "dport": (port, port)},
    }
    bench.case(f"{length} firewalls: one expectation", file, ["--only=expect", *deny], peer=peer)
    bench.case(f"{length} firewalls: all checks", file, deny)
    file = bench.file(f"mixed{length}.svc", command_file([mixed(n) for n in range(length)]))
    bench.case(f"{length} mixed boxes: one expectation", file, ["--only=expect", *deny])
    bench.case(f"{length} mixed boxes: all checks", file, deny)
    options = [*deny, "--budget", "steps=10k"]
    bench.case(f"{length} mixed boxes: a budget of 10,000 steps", file, options, ("cannot-tell",))


def firewall(bench, count):
    rules = Rules(count)
    listed = bench.file("wall.rules", "\n".join(rules.lines()))
    file = bench.file("wall.svc", command_file([("Firewall", listed)]))
    deny, walls = ["--deny", f"src host {BLOCKED_SOURCE}"], {"firewalls": [ranges_of(rules)]}
    peer = walls | {"deny": {"src": span(BLOCKED_SOURCE)}}
    bench.case(f"{count} rules: one expectation", file, ["--only=expect", *deny], peer=peer)
    either = ("holds", "violated")
    bench.case(f"{count} rules: those that never match", file, ["--only=rules"], either, walls)
    bench.case(f"{count} rules: all checks", file, deny, either)


def long_list(bench, count):
    """The same rules as an allow list, and as a blocklist ahead of `allow all`."""
    denying = Rules(count).lines()
    lists = {
        "an allow list": (denying, f"src host {BLOCKED_SOURCE}"),
        "a blocklist": ([*denying[:-1], "deny tcp dst port 23", "allow all"], "tcp dst port 23"),
    }
    for kind, (lines, denied) in lists.items():
        label, files = f"{count} rules, {kind}", []
        for turn in range(bench.rounds + 1):
            lines[count // 2] = f"deny src host 100.0.0.{turn}"
            listed = bench.file(f"long{turn}.rules", "\n".join(lines))
            files.append(bench.file(f"long{turn}.svc", command_file([("Firewall", listed)])))
        options, peer = ["--only=expect", "--deny", denied], None
        if lines is denying:
            ranges = ranges_of(Rules(count))
            ranges[count // 2] = False, {"src": span("100.0.0.0")}
            peer = {"firewalls": [ranges], "deny": {"src": span(BLOCKED_SOURCE)}}
        bench.case(f"{label}: one expectation", files[0], options, peer=peer)
        bench.case(f"{label}: an update", files[1], ["--only=update", "--against", files[0]])
        if bench.only in (label := f"{label}: at the head"):
            first, *later = asyncio.run(at_the_head(bench, files, Expected(Demand.DENY, denied)))
            again = f"{statistics.median(later):.2f} s ({min(later):.2f} to {max(later):.2f})"
            print(f"  {label:<50}{first:7.2f} s, and after a change of one rule {again}")


async def at_the_head(bench, files, expected):
    """The seconds that a head waits for its worker's proof of each file in turn."""
    cases = [Case(replace(survey(each).fprs[0], expectations=(expected,))) for each in files]
    pool, times = CheckPool(), []
    with contextlib.closing(pool):
        for case in cases:
            started = time.perf_counter()
            ruling = await pool.rule("bench", case, ENOUGH_SECONDS)
            times.append(time.perf_counter() - started)
            if ruling.proved != (0,):
                bench.surprises.append(f"the head has no proof of {expected}: {ruling}")
            await asyncio.sleep(1)
    await asyncio.sleep(0.1)  # for the worker's end
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the cases with this in their label")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    parser.add_argument("--alone", action="store_true", help="without Z3")
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.keep or Path(folder), options.rounds, options.only, options.alone)
        bench.folder.mkdir(exist_ok=True)
        for length in (100, 1000):
            chains(bench, length)
        firewall(bench, 4000)
        long_list(bench, 50_000)
    if bench.surprises:
        raise SystemExit("\n".join(bench.surprises))


if __name__ == "__main__":
    main()
