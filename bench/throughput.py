"""TCP throughput and the rate of small packets through the example, beside ip and nft."""

import contextlib
import json
import statistics
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

from bench import common
from bench.baseline import Baseline
from flowbench.ports import Port
from flowbench.tester import Tester
from flowbench.traffic import Traffic
from flowlab import kernel, network, record
from flowsig.bpf.programs import Hook
from tests.end_to_end.probes import eventually
from tests.lab import SERVER, Lab

RUNS = 7
FLOWS = 1000
PACKETS_A_SECOND = 100_000
"""About as many as the kernel carries, which sets the length of a run."""
KERNEL = "ip and nft"
_FIRST_INDEX = 20_000
_ALGORITHMS = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")
_LIKE_A_NIC = ("tx", "off", "txvlan", "off", "gro", "on")


def gigabits(lab, seconds, algorithm="cubic"):
    server = lab.popen("server", "iperf3", "-s", "-1", stdout=subprocess.DEVNULL)
    eventually(lambda: ":5201" in lab.exec("server", "ss", "-Hltn").stdout)
    report = lab.exec("client", "iperf3", "-J", "-c", SERVER, "-t", seconds, "-C", algorithm).stdout
    server.wait()
    return json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1e9


def cable(lab):
    """Replaces each link of two NICs by one veth pair, so that no time goes to the lab's switch.

    Returns the names of those NICs, by node.
    """
    state, segments, cabled = record.load(lab.name), defaultdict(list), defaultdict(list)
    for name, node in state.nodes.items():
        for nic_name, nic in node.nics.items():
            segments[nic.segment].append((name, nic_name, nic))
    for ends in (each for each in segments.values() if len(each) == 2):
        words = []
        for name, nic_name, nic in ends:
            lab.call(name, kernel.ip, [f"link delete {nic_name}"])
            cabled[name].append(nic_name)
            namespace, index = lab.nodes[name]["namespace"], _FIRST_INDEX + nic.number
            words.append(f"name {nic_name} index {index} address {nic.mac} netns {namespace}")
        with kernel.inside(state.switch):
            kernel.ip([f"link add {words[0]} type veth peer {words[1]}"])
    for name, nics in cabled.items():
        commands = network.setup_commands(state.nodes[name])
        lab.call(name, kernel.ip, [each for each in commands if set(each.split()) & set(nics)])
    return cabled


def _like_nics(lab, nics):
    """A veth gives XDP its frames, and takes XDP's, only if both its ends are set like this."""
    for node, names in nics.items():
        for name in names:
            lab.exec(node, "ethtool", "-K", name, *_LIKE_A_NIC)


def _with_flowsig(lab, fpr, xdp_nics=None):
    for fpro in fpr.fpros if xdp_nics else ():
        name = fpro.platform.name
        config, listed = lab.folder(name) / "sigmgr.conf", " ".join(xdp_nics[name])
        section = "[flowstream]\n"
        config.write_text(config.read_text().replace(section, f"{section}xdp-nics = {listed}\n"))
        lab.exec(name, "sigmgr", "restart")
    operator = common.Operator(lab, fpr)
    operator.send(common.setup(fpr))

    def hooks():
        shown = lab.call("operator", operator.client.service, "bench", tenant="bench")
        return {each.hook for each in shown.shares}

    assert not xdp_nics or eventually(lambda: hooks() == {"xdp"}), hooks()


def _compare(measures, unit):
    """Takes the contenders in turns. A ratio is to the kernel's best in the same turn."""
    turns = [{label: each() for label, each in measures.items()} for _ in range(RUNS)]
    for label in measures:
        found = [each[label] for each in turns]
        ratios = [each[label] / max(v for k, v in each.items() if KERNEL in k) for each in turns]
        figure = f"{statistics.median(found):6.2f} {unit} ({min(found):.2f} to {max(found):.2f})"
        if KERNEL not in label:
            figure += f"  {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        common.show(label, figure)


def measure(options):
    fpr = common.route_of(options.file)
    with contextlib.ExitStack() as stack:
        labs = {KERNEL: stack.enter_context(Lab(options.file, "--no-daemons"))}
        for label, checkout in common.releases(options).items():
            labs[label] = stack.enter_context(Lab(options.file, checkout=checkout))
        for label, lab in labs.items():
            cable(lab)
            Baseline(lab, fpr).set_up() if label == KERNEL else _with_flowsig(lab, fpr)
            common.check_effect(lab, fpr)
        for algorithm in (each for each in ("cubic", "bbr") if each in _ALGORITHMS.read_text()):
            print(f"TCP with {algorithm} (one stream, {RUNS} runs of {options.seconds} s)")
            run = partial(gigabits, seconds=options.seconds, algorithm=algorithm)
            _compare({label: partial(run, lab) for label, lab in labs.items()}, "Gbit/s")


def _packet_rate(stack, lab, nics, fpr, seconds):
    """Returns a function that measures how many millions of packets arrive in a second."""
    head = fpr.fpros[0].platform.name
    sending, receiving = (
        Port(f"{lab.nodes[each]['namespace']}/{nics[each][0]}") for each in ("client", "server")
    )
    first = Port(f"{lab.nodes[head]['namespace']}/{fpr.fpros[0].interfaces[0].nic}")
    tester = stack.enter_context(Tester(sending, receiving, Hook.XDP))
    traffic = Traffic(flows=FLOWS, to_mac=first.mac, from_mac=sending.mac)
    # Every kernel has this generator, and it feeds both hooks.
    tester.choose(traffic, "tc")

    def run():
        trial = tester.trial(traffic, PACKETS_A_SECOND * seconds)
        return trial.received / trial.seconds / 1e6

    return run


def packets(options):
    fpr, runs = common.route_of(options.file), {}
    with contextlib.ExitStack() as stack:
        for label in (KERNEL, f"{KERNEL}, with GRO", "Flowsig in tc", "Flowsig in XDP"):
            lab = stack.enter_context(Lab(options.file, *["--no-daemons"] * (KERNEL in label)))
            nics, is_xdp = cable(lab), "XDP" in label
            _like_nics(lab, nics if is_xdp or "GRO" in label else {})
            if KERNEL in label:
                Baseline(lab, fpr).set_up()
            else:
                _with_flowsig(lab, fpr, nics if is_xdp else None)
            common.check_effect(lab, fpr)
            runs[label] = _packet_rate(stack, lab, nics, fpr, options.seconds)
        print(f"Packets of 64 bytes ({FLOWS} flows, all on one core, median of {RUNS} runs)")
        _compare(runs, "Mpps")
