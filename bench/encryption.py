"""The example with `encrypt = true`, beside the same chain made by hand over the same WireGuard.

    sudo .venv/bin/python -m bench.encryption

There are two ways by hand: the kernel's VXLAN inside WireGuard, which carries what Flowsig's
tunnels do, and routes straight into WireGuard, which saves those headers.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess

from msgspec.structs import replace

from bench import common
from bench.baseline import CLIENTS, SERVERS, Baseline
from bench.throughput import gigabits
from flowsig.nslp import uni
from flowsig.nslp.model import ActionKind
from tests.lab import Lab

PORT = 51820
MTU = 1500 - 60
"""All that WireGuard leaves over IPv4, as Flowsig takes it."""
QUEUE_LENGTH = 4096
"""That of Flowsig's devices."""
_numbers = itertools.count()


def _wg(*words, given=None):
    return subprocess.check_output(["wg", *words], input=given, text=True).strip()


def _join(lab, ends, number):
    """Joins two platforms by a pair of devices. Returns each interface as it is on its device."""
    private_keys = [_wg("genkey") for _ in ends]
    public_keys = [_wg("pubkey", given=each) for each in private_keys]
    moved = {}
    for side, (node, interface) in enumerate(ends):
        # wireguard-go needs a name that no other namespace has.
        name, address = f"wg{os.getpid()}-{next(_numbers)}", f"100.65.{number}.{side + 1}"
        if lab.exec(node, "ip", "link", "add", name, "type", "wireguard", check=False).returncode:
            lab.exec(node, "wireguard-go", name)
        peer = "peer", public_keys[1 - side], "allowed-ips", "0.0.0.0/0,::/0"
        remote = "endpoint", f"{ends[1 - side][1].address}:{PORT + number}"
        own = "listen-port", PORT + number, "private-key", "/dev/stdin"
        lab.exec(node, "wg", "set", name, *own, *peer, *remote, input=private_keys[side])
        lab.exec(node, "ip", "address", "add", f"{address}/30", "dev", name)
        lab.exec(node, "ip", "link", "set", name, "up", "mtu", MTU, "txqueuelen", QUEUE_LENGTH)
        moved[interface.name] = replace(interface, nic=name, address=address)
    return moved


def by_hand(lab, fpr, *, with_vxlan):
    moved, routes = {}, []
    for number, (near, far) in enumerate(itertools.pairwise(fpr.fpros)):
        (action,) = near.actions_of(ActionKind.TUN_DOWNSTREAM)
        names = action.interface, action.other_interface
        ends = [(e.platform.name, e.interface(n)) for e, n in zip((near, far), names, strict=True)]
        moved |= _join(lab, ends, number)
        for (node, interface), prefixes in zip(ends, (SERVERS, CLIENTS), strict=True):
            routes += [(node, prefix, moved[interface.name].nic) for prefix in prefixes]
    fpros = (
        replace(e, interfaces=tuple(moved.get(i.name, i) for i in e.interfaces)) for e in fpr.fpros
    )
    Baseline(lab, replace(fpr, fpros=tuple(fpros))).set_up()
    for node, prefix, device in () if with_vxlan else routes:
        lab.exec(node, "ip", "route", "replace", prefix, "dev", device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=int, default=2, help="of each run")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    common.describe_machine()
    fpr = common.route_of(common.EXAMPLE)
    with contextlib.ExitStack() as stack:
        labs = {"Flowsig": stack.enter_context(Lab(common.EXAMPLE))}
        operator = common.Operator(labs["Flowsig"], fpr)
        operator.send(common.setup(replace(fpr, encrypt=True)))
        shown = labs["Flowsig"].call("operator", operator.client.service, "bench").tunnels
        assert {each.protection for each in shown} == {uni.Protection.ENCRYPTED}
        for label, with_vxlan in (
            ("by hand, with VXLAN", True),
            ("by hand, with routes alone", False),
        ):
            labs[label] = stack.enter_context(Lab(common.EXAMPLE, "--no-daemons"))
            by_hand(labs[label], fpr, with_vxlan=with_vxlan)
        for lab in labs.values():
            common.check_effect(lab, fpr)
        rates = {label: [] for label in labs}
        for _ in range(options.runs):
            for label, lab in labs.items():
                rates[label].append(1000 * gigabits(lab, options.seconds))
    print(f"TCP over {shown[0].detail} ({options.runs} runs of {options.seconds} s, in turns)")
    ours = statistics.median(rates["Flowsig"])
    for label, found in rates.items():
        median = statistics.median(found)
        figure = f"{median:6.0f} Mbit/s median ({min(found):.0f} to {max(found):.0f})"
        common.show(label, figure + f"  Flowsig has {ours / median:.2f}x" * (label != "Flowsig"))


if __name__ == "__main__":
    main()
