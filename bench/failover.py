"""How long traffic stops when the cables of a middle stage's host are cut, beside keepalived.

    sudo .venv/bin/python -m bench.failover

The peer is the same two hosts as routers, with a VRRP address on each side, a stateful firewall of
nftables, and Debian's conntrackd.
"""

import argparse
import contextlib
import itertools
import random
import shutil
import socket
import statistics
import subprocess
import threading
import time

from msgspec.structs import replace

from bench import common, scale
from bench.baseline import CLIENTS, SERVERS
from bench.replication import start_conntrackd
from flowlab import kernel, network, record
from flowsig.nslp.model import DEFAULT_HEARTBEAT_MS
from tests.end_to_end.probes import EXAMPLES, eventually, pings
from tests.lab import SERVER, Lab

EXAMPLE = EXAMPLES / "redundant-chain.toml"
PAIR, NICS = ("core", "core2"), ("wan0", "wan1")
FLOATING = ("10.10.1.100", "10.10.2.100")
GAP = 0.0005
"""Seconds between two datagrams."""
KEEPALIVED_DEFAULT_MS = 1000
GLOBALS = "global_defs {\n  vrrp_higher_prio_send_advert true\n}\n"
"""Without it, a master whose cable is back sends no ARP, and the traffic stays with the other."""
INSTANCE = """vrrp_instance {nic} {{
  interface {nic}
  virtual_router_id 1
  version 3
  advert_int {seconds}
  priority {priority}
  virtual_ipaddress {{
    {address}/32
  }}
}}
"""


def outage(lab, node, address, nics=NICS):
    """Cuts the node under steady echoes, and returns the longest pause between two, in ms."""
    state = record.load(lab.name)
    client, server = (lab.socket(each, kind=socket.SOCK_DGRAM) for each in ("client", "server"))
    server.bind((address, 0))
    cut = threading.Timer(
        random.uniform(0.05, 0.1), network.set_cut, (state, state.node(node), nics, True)
    )
    arrivals, deadline = [], time.perf_counter() + 10
    with client, server:
        client.setblocking(False)
        server.setblocking(False)
        cut.start()
        ended = None
        while not (ended and arrivals and arrivals[-1] > ended):
            assert time.perf_counter() < deadline, "the traffic did not come back"
            client.sendto(b"?", server.getsockname())
            with contextlib.suppress(BlockingIOError):
                server.sendto(*server.recvfrom(10))
                client.recv(10)
                arrivals.append(time.perf_counter())
            if not (ended or cut.is_alive()):
                ended = time.perf_counter() + 0.02
            time.sleep(GAP)
    network.set_cut(state, state.node(node), nics, False)
    return 1000 * max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def outages(lab, carrier, address, milliseconds, cuts):
    """`carrier` names the node that has the traffic, once the pair has settled."""
    found = []
    for _ in range(5 * cuts):
        pause = outage(lab, eventually(carrier, 60), address)
        # Without a pause, the traffic was on its way back to the other node.
        found += [pause] * (pause > 1.5 * milliseconds)
        if len(found) == cuts:
            return found
        time.sleep(0.2)
    raise SystemExit("too few cuts have hit the node with the traffic")


def of_flowsig(milliseconds, cuts, services=1):
    fpr = replace(common.route_of(EXAMPLE), heartbeat_ms=milliseconds)
    with Lab(EXAMPLE) as lab:
        lab.own("server", "198.19.0.0/16")
        operator = common.Operator(lab, fpr)
        operator.send(*scale.setups(fpr, range(services)), in_flight=16)

        def settled():
            shown = lab.call("operator", operator.client.service, "s0", tenant="bench")
            carrying = [e.platform for e in shown.shares if e.role == "carrying"]
            return not shown.cause and carrying[1]

        return outages(lab, settled, scale.address_of(services - 1), milliseconds, cuts)


def of_keepalived(milliseconds, cuts):
    with Lab(EXAMPLE, "--no-daemons") as lab:
        hops = dict.fromkeys(
            PAIR, ((SERVERS[0], "10.10.2.2", "wan1"), (CLIENTS[0], "10.10.1.1", "wan0"))
        )
        hops["edge"] = ((SERVERS[0], FLOATING[0], "wan0"),)
        hops["dc"] = ((CLIENTS[0], FLOATING[1], "wan0"),)
        for node, routes in hops.items():
            lab.call(node, kernel.set_sysctls, {"ipv4/ip_forward": 1})
            lab.call(
                node, kernel.ip, [f"route replace {a} via {b} dev {c} onlink" for a, b, c in routes]
            )
        start_conntrackd(lab, dict(zip(PAIR, ("192.0.2.12", "192.0.2.14"), strict=True)))
        for node, priority in zip(PAIR, (200, 199), strict=True):
            folder, times = lab.folder(node), {"seconds": milliseconds / 1000, "priority": priority}
            instances = (
                INSTANCE.format(nic=nic, address=at, **times)
                for nic, at in zip(NICS, FLOATING, strict=True)
            )
            (folder / "vrrp.conf").write_text(GLOBALS + "".join(instances))
            files = (
                "-f",
                folder / "vrrp.conf",
                "-p",
                folder / "main.pid",
                "-r",
                folder / "vrrp.pid",
            )
            lab.popen(node, "keepalived", "-nP", *files, stderr=subprocess.DEVNULL)

        def master():
            held = {e: lab.exec(e, "ip", "-o", "address").stdout.count(".100/32") for e in PAIR}
            return (
                sorted(held.values()) == [0, 2]
                and pings(lab, SERVER, 1)
                and max(PAIR, key=held.get)
            )

        return outages(lab, master, SERVER, milliseconds, cuts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuts", type=int, default=20)
    parser.add_argument("--services", type=int, default=1000)
    parser.add_argument("--slow-cuts", type=int, default=20, help="at keepalived's default")
    options = parser.parse_args()
    if not shutil.which("conntrackd"):
        raise SystemExit("the peer needs Debian's conntrackd")
    common.describe_machine()
    print("The longest pause of a stream of echoes: median, and range")

    def show(label, found):
        figure = f"{statistics.median(found):7.1f} ms ({min(found):.0f} to {max(found):.0f})"
        common.show(label, f"{figure}, {len(found)} cuts")

    for interval in (DEFAULT_HEARTBEAT_MS, 10):
        show(f"Flowsig, every {interval} ms", of_flowsig(interval, options.cuts))
        show(f"keepalived, every {interval} ms", of_keepalived(interval, options.cuts))
    many = of_flowsig(DEFAULT_HEARTBEAT_MS, options.cuts, options.services)
    show(f"Flowsig, {options.services} services", many)
    show("keepalived at its default", of_keepalived(KEEPALIVED_DEFAULT_MS, options.slow_cuts))


if __name__ == "__main__":
    main()
