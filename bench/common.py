"""What the benchmarks share: requests, timing and the lines that they print."""

import os
import platform
import statistics
import time
from functools import partial
from pathlib import Path

from flowsig.client import Client
from flowsig.lang import survey
from flowsig.nslp.uni import DeleteRequest, SetupRequest
from flowsig.runtime import settings
from tests.end_to_end.probes import SERVERS, connects, eventually, pings

EXAMPLE = Path(__file__).parents[1] / "examples/three-platforms.svc"


def describe_machine():
    print(f"Linux {platform.release()}, {os.cpu_count()} cores, Python {platform.python_version()}")


def add_earlier(parser):
    parser.add_argument("--earlier", metavar="PATH", type=Path, help="a checkout to measure beside")


def releases(options):
    """Each one's label, with its checkout."""
    return {"Flowsig": None} | ({"earlier": options.earlier.resolve()} if options.earlier else {})


def route_of(file):
    return survey(file).fprs[0]


def names(fpr, service="bench"):
    head = fpr.fpros[0].platform.address
    return {"service": service, "tenant": "bench", "flow": "1", "head": head, "timeout_ms": 60_000}


def setup(fpr, service="bench"):
    return SetupRequest(**names(fpr, service), fpr=fpr)


def deletion(fpr, service="bench"):
    return DeleteRequest(**names(fpr, service))


class Operator:
    """A standing TLS connection to the head, as the REPL has."""

    def __init__(self, lab, fpr):
        self._lab = lab
        own = settings.for_operator(lab.folder("operator") / "svcmgrd.conf")
        self.client = Client(fpr.fpros[0].platform.address, own.signald.service_api_port, own)

    def send(self, *requests, in_flight=1):
        """The seconds from the first request to the last reply."""

        def exchange():
            started = time.perf_counter()
            replies = self.client.send_all(requests, in_flight)
            return time.perf_counter() - started, replies

        seconds, replies = self._lab.call("operator", exchange)
        for reply in replies:
            if reply.outcome != "done" or reply.pending:
                raise SystemExit(f"a request did not succeed: {reply}")
        return seconds


def check_effect(lab, fpr):
    """A figure counts only if the service passes what it should and blocks what it should."""
    assert all(eventually(partial(pings, lab, address)) for address in SERVERS)
    blocked_port = int(fpr.fpros[0].pms[0].config.split()[-1])
    assert not connects(lab, SERVERS[0], blocked_port, 0.3), "the firewall has no effect"


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def show(label, figure):
    print(f"  {label:<46}{figure}", flush=True)


def show_times(label, samples, peers=()):
    median = statistics.median(samples)
    low, high, p99 = (
        1000 * statistics.quantiles(samples, n=100, method="inclusive")[at] for at in (24, 74, 98)
    )
    quartiles = f"({low:.1f} to {high:.1f})"
    ratios = "".join(f"{statistics.median(peer) / median:6.1f}x" for peer in peers)
    show(label, f"{1000 * median:8.2f} ms median {quartiles:>18} {p99:8.2f} ms p99{ratios}")
