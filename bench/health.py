"""For how long a dead back end or uplink still gets new flows, and when it gets them again.

The balancer is on the first of three platforms, and the last one checks.
"""

import argparse
import contextlib
import random
import socket
import statistics
import tempfile
import time
from pathlib import Path

from bench.common import describe_machine
from tests.end_to_end.probes import listen
from tests.end_to_end.replicas.test_ends import Redundant
from tests.end_to_end.replicas.test_health import CHAIN, VIRTUAL
from tests.lab import SERVER

WATCHED_SECONDS, PAUSE = 2.0, 0.005
WITH_NAT = CHAIN[: CHAIN.index("[pm.lb]")] + '[pm.nat]\non = "dc"\ntype = "NAT"\n'


def outcomes(attempt):
    """Yields the time and the result of a new flow every few milliseconds."""
    started = time.monotonic()
    while (now := time.monotonic() - started) < WATCHED_SECONDS:
        yield now, attempt()
        time.sleep(PAUSE)


def back_end(lab):
    """Returns when the last flow was refused, and when the first arrived again."""

    def is_refused():
        with lab.socket("client", timeout=1) as near:
            return bool(near.connect_ex((VIRTUAL, 80)))

    def has_arrived():
        is_refused()
        with contextlib.suppress(OSError), back.accept()[0]:
            return True

    with listen(lab, SERVER, 81) as steady:
        steady.listen(4096)
        with listen(lab, SERVER, 82):
            time.sleep(1.5 + random.random())
        dead = max(at for at, failed in outcomes(is_refused) if failed)
        with listen(lab, SERVER, 82) as back:
            back.settimeout(0)
            return dead, next(at for at, arrived in outcomes(has_arrived) if arrived)


def uplink(lab):
    """Returns when a flow was first answered by the second uplink, and then by the first."""

    def source():
        with contextlib.suppress(OSError), lab.socket("client", kind=socket.SOCK_DGRAM) as near:
            near.settimeout(0.02)
            near.sendto(b"x", (SERVER, 9))
            sender = far.recvfrom(1)[1]
            far.sendto(b"x", sender)
            near.recv(1)
            return sender[0]

    with listen(lab, SERVER, 9, socket.SOCK_DGRAM) as far:
        far.settimeout(0.02)
        time.sleep(1 + random.random())
        lab.cut("dc", "wan0")
        dead = next(at for at, seen in outcomes(source) if seen == "10.10.4.1")
        time.sleep(random.random())
        lab.cut("dc", "wan0", is_cut=False)
        return dead, next(at for at, seen in outcomes(source) if seen == "10.10.3.1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    describe_machine()
    balanced = CHAIN[: CHAIN.index("[pm.lb6]")].replace(f" {SERVER}:83", "")
    for text, measure in (balanced, back_end), (WITH_NAT, uplink):
        with tempfile.TemporaryDirectory() as at, Redundant(Path(at), text, heartbeat="") as lab:
            lab.apply()
            times = zip(*(measure(lab) for _ in range(rounds)), strict=True)
            for what, each in zip(("is avoided", "is used again"), times, strict=True):
                label = f"a dead {measure.__name__.replace('_', ' ')} {what} after"
                middle = statistics.median(each)
                print(f"  {label:<40}{middle:5.2f} s ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
