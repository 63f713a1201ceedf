"""The rate that a Shaper holds, beside the kernel's own HTB on the egress of a router.

sudo .venv/bin/python -m bench.shaping --gigabits 5
"""

import argparse
import statistics

from bench import common
from bench.throughput import gigabits
from flowlab import kernel
from tests.end_to_end.domain import Domain, route, setup

_FRAME, _PAYLOAD = 1514, 1448
"""The bytes of a full frame, and those that TCP with timestamps carries in it."""
_BURST_SECONDS = 0.02
_TOLERANCE = 0.02


def _shape_by_hand(lab, rate):
    """As the Shaper's defaults: bursts of 20 ms, and room for 1,000 frames."""
    burst = round(rate * 1e9 / 8 * _BURST_SECONDS)
    lab.call("edge", kernel.set_sysctls, {"ipv4/ip_forward": 1})
    for command in (
        "qdisc add dev eth1 root handle 1: htb default 1",
        f"class add dev eth1 classid 1:1 htb rate {rate}gbit burst {burst} cburst {burst}",
        f"qdisc add dev eth1 parent 1:1 bfifo limit {1000 * _FRAME}",
    ):
        done = lab.exec("edge", "tc", *command.split())
        assert done.returncode == 0, done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabits", type=float, default=5)
    parser.add_argument("--seconds", type=int, default=4, help="of one run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    common.describe_machine()
    pms = {"edge": [("Shaper", f"{options.gigabits}Gbps")]}
    with Domain(platforms=("edge",)) as lab, Domain("--no-daemons", platforms=("edge",)) as plain:
        lab.do(setup(0, route(0, ("edge",), pms)))
        _shape_by_hand(plain, options.gigabits)
        labs = {"HTB on a router's egress": plain, "Flowsig's Shaper": lab}
        rates = {label: [] for label in labs}
        for _ in range(options.rounds):
            for label, each in labs.items():
                rates[label].append(gigabits(each, options.seconds) * _FRAME / _PAYLOAD)
    print(f"One TCP stream under {options.gigabits:g} Gbit/s, in whole frames: median (range)")
    for label, found in rates.items():
        error = statistics.median(found) / options.gigabits - 1
        figure = f"{statistics.median(found):.3f} Gbit/s ({min(found):.3f} to {max(found):.3f})"
        verdict = "within" if abs(error) <= _TOLERANCE else "not within"
        common.show(label, f"{figure}, {error:+.2%}: {verdict} {_TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
