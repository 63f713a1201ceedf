"""The time to set the example up, from the request to the reply and to the first packet."""

import select
import socket
import time
from collections import defaultdict
from contextlib import nullcontext

from msgspec.structs import replace

from bench import common, ovn
from bench.baseline import Baseline
from tests.end_to_end.probes import listen
from tests.lab import SERVER, Lab

IDLE = 0.1
"""Seconds before each sample: the last one's clean-up is over, and the caches are cold."""
SETTLE = 0.3
"""Seconds that the kernel takes to remove a peer's devices, after the command has ended."""
PROBE_PORT = 7000

DIRECT = "ip and nft, started in each namespace"
BY_NETNS_EXEC = "ip and nft, through `ip netns exec`"
OVN = "OVN: three rules on one host"


class FirstPacket:
    def __init__(self, lab):
        self._receiver = listen(lab, SERVER, PROBE_PORT, socket.SOCK_DGRAM)
        self._sender = lab.socket("client", kind=socket.SOCK_DGRAM)

    def wait(self):
        """Sends every half millisecond until one arrives. Returns the seconds that it took."""
        mark, started = str(time.time()).encode(), time.perf_counter()
        for _ in range(10_000):
            self._sender.sendto(mark, (SERVER, PROBE_PORT))
            while select.select([self._receiver], [], [], 0.0005)[0]:
                if self._receiver.recv(100) == mark:
                    return time.perf_counter() - started
        raise SystemExit("no packet arrives")


def with_new_rules(fpr, number):
    """No platform has seen these FPROs, so each compiles and loads its program."""
    fpros = (
        replace(fpro, pms=(replace(fpro.pms[0], config=f"tcp port {number}"), *fpro.pms[1:]))
        for fpro in fpr.fpros
    )
    return replace(fpr, fpros=tuple(fpros))


def measure(options):
    fpr = common.route_of(options.file)
    replies, packets, deletions = defaultdict(list), defaultdict(list), defaultdict(list)
    with (
        Lab(options.file) as lab,
        Lab(options.file, "--no-daemons") as plain,
        ovn.one_host() as peer,
        Lab(options.file, checkout=options.earlier) if options.earlier else nullcontext() as old,
    ):
        operator, probe, plain_probe = (
            common.Operator(lab, fpr),
            FirstPacket(lab),
            FirstPacket(plain),
        )
        first = operator.send(common.setup(fpr))
        common.check_effect(lab, fpr)
        operator.send(common.deletion(fpr))
        baselines = {
            DIRECT: Baseline(plain, fpr),
            BY_NETNS_EXEC: Baseline(plain, fpr, by_netns_exec=True),
        }
        baselines[DIRECT].set_up()
        common.check_effect(plain, fpr)
        baselines[DIRECT].delete()

        earlier = old and {"operator": common.Operator(old, fpr), "probe": FirstPacket(old)}

        def sample(label, route, idle=IDLE, operator=operator, probe=probe):
            time.sleep(idle)
            replies[label].append(operator.send(common.setup(route)))
            packets[label].append(replies[label][-1] + probe.wait())
            time.sleep(idle)
            deletions[label.partition(",")[0]].append(operator.send(common.deletion(route)))

        for number in range(options.rounds):
            for label, baseline in baselines.items():
                time.sleep(IDLE)
                replies[label].append(common.timed(baseline.set_up))
                packets[label].append(replies[label][-1] + plain_probe.wait())
                deletions[label].append(common.timed(baseline.delete))
                time.sleep(SETTLE)
            if peer is not None:
                time.sleep(IDLE)
                replies[OVN].append(common.timed(peer.add_rules))
                peer.remove_rules()
            unseen = with_new_rules(fpr, 10_000 + number)
            turns = [("Flowsig", {}), *([("earlier", earlier)] if earlier else [])]
            for name, where in turns[:: -1 if number % 2 else 1]:
                sample(name, fpr, **where)
                sample(f"{name}, with no pause before it", fpr, idle=0, **where)
                sample(f"{name}, with rules never seen before", unseen, **where)
            for name, where in turns:
                where.get("operator", operator).client.close()
                sample(f"{name}, with a new TLS connection", fpr, **where)

    for title, table in (
        (f"Set-up, from request to reply ({options.rounds} rounds, in turns)", replies),
        ("Set-up, from request to first packet", packets),
        ("Deletion", deletions),
    ):
        peers = {label: table[label] for label in (DIRECT, BY_NETNS_EXEC, OVN) if label in table}
        print(f"{title}; ratios are to the first {len(peers)} rows")
        for label, samples in table.items():
            common.show_times(label, samples, () if label in peers else peers.values())
        if table is replies:
            common.show("Flowsig, the first after the daemons start", f"{1000 * first:8.2f} ms")
