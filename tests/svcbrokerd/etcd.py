"""Real etcd members on loopback."""

import contextlib
import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from flowsig.runtime.settings import SvcbrokerdSection
from tests.end_to_end.probes import eventually

ETCD = ("nice", "-n-10", shutil.which("etcd") or Path(sys.executable).with_name("etcd"))
"""A broker gives a member two seconds, so it must not wait for a CPU behind the other tests."""
QUICK = ("--heartbeat-interval=20", "--election-timeout=200")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Member:
    def __init__(self, folder, number, cluster, options):
        self.url, peer = f"http://127.0.0.1:{23700 + number}", _peer(number)
        self.data = folder / f"etcd{number}"
        self._command = [
            *ETCD,
            *(f"--name=m{number}", f"--data-dir={self.data}", f"--initial-cluster={cluster}"),
            *(f"--{each}-client-urls={self.url}" for each in ("listen", "advertise")),
            *(f"--{each}-peer-urls={peer}" for each in ("listen", "initial-advertise")),
            *QUICK,
            *options,
        ]

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, method, **request):
        with _OPENER.open(f"{self.url}/v3/{method}", json.dumps(request).encode(), 10) as reply:
            return json.load(reply)

    def metrics(self):
        with _OPENER.open(f"{self.url}/metrics", timeout=10) as reply:
            return reply.read().decode()

    def wait(self):
        def answers():
            with contextlib.suppress(OSError):
                return self.ask("kv/range", key="AA==")

        eventually(answers, 60)


def _peer(number):
    return f"http://127.0.0.1:{23750 + number}"


@contextlib.contextmanager
def cluster(folder, *options, size=1):
    names = ",".join(f"m{number}={_peer(number)}" for number in range(size))
    members = [Member(folder, number, names, options) for number in range(size)]
    with contextlib.ExitStack() as stack:
        for each in members:
            each.start()
            stack.callback(each.kill)
        for each in members:
            each.wait()
        yield members


def section_of(*members):
    return SvcbrokerdSection(provider="alpha", etcd=tuple(each.url for each in members))
