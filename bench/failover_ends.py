"""How long traffic stops when a pair's host or one of its cables is cut, beside keepalived.

sudo .venv/bin/python -m bench.failover_ends
"""

import argparse
import statistics
import time

from msgspec.structs import replace

from bench import common, scale
from bench.failover import of_keepalived, outage
from flowsig.nslp.model import DEFAULT_HEARTBEAT_MS
from tests.end_to_end.probes import EXAMPLES, eventually
from tests.lab import Lab

CASES = {
    "vrrp": ("floating, the host", "redundant-pair.toml", ("lan0", "wan0")),
    "cable": ("floating, one cable", "redundant-pair.toml", ("lan0",)),
    "bgp": ("announce, the host", "redundant-bgp.toml", ("lan0", "wan0")),
}


def of_pair(name, nics, cuts):
    fpr = common.route_of(EXAMPLES / name)

    def opened(fpro):
        return replace(fpro, pms=tuple(replace(each, config="allow all") for each in fpro.pms))

    standbys = tuple(replace(each, fpro=opened(each.fpro)) for each in fpr.standbys)
    fpr = replace(fpr, fpros=(opened(fpr.fpros[0]),), standbys=standbys)
    with Lab(EXAMPLES / name) as lab:
        lab.own("server", "198.19.0.0/16")
        operator = common.Operator(lab, fpr)

        def has_settled():
            shown = lab.call("operator", operator.client.service, "s0", tenant="bench")
            roles = [each.role for each in shown.shares]
            return not shown.cause and roles == ["carrying", "standby"]

        found = []
        for _ in range(5 * cuts):
            # Another heartbeat starts the probes afresh, or each cut would double the hold-down.
            for each in (DEFAULT_HEARTBEAT_MS + 1, DEFAULT_HEARTBEAT_MS):
                operator.send(*scale.setups(replace(fpr, heartbeat_ms=each), [0]))
                time.sleep(1)  # until the old generation has gone, and its probes with it
            for _ in range(2):  # a platform tells of its faults twice a second
                eventually(has_settled, 60)
                time.sleep(0.3 if found else 2)
            pause = outage(lab, "left", scale.address_of(0), nics)
            # Without a pause, the traffic had not yet come back to that host.
            found += [pause] * (pause > DEFAULT_HEARTBEAT_MS)
            if len(found) == cuts:
                return found
        raise SystemExit("too few cuts have hit the host with the traffic")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuts", type=int, default=20)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    common.describe_machine()
    print("The longest pause of a stream of echoes: median, range, and ratio to keepalived's")
    theirs = of_keepalived(DEFAULT_HEARTBEAT_MS, options.cuts)

    def show(label, found):
        median = statistics.median(found)
        spread = f"({min(found):.0f} to {max(found):.0f})"
        common.show(label, f"{median:7.1f} ms {spread}, {median / statistics.median(theirs):.2f}")

    show("keepalived and conntrackd", theirs)
    for label, name, nics in map(CASES.get, options.cases):
        show(label, of_pair(name, nics, options.cuts))


if __name__ == "__main__":
    main()
