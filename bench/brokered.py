"""A lab whose brokers have many services, for the benchmarks of the broker."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Intent, WantedPm
from tests.end_to_end.probes import eventually
from tests.lab import CLIENT, SERVER
from tests.svcbrokerd.test_domain import Provider

STORES = {"sqlite": (1, "one broker on SQLite"), "etcd": (3, "three brokers on etcd")}
PATIENCE = 300

DOMAIN = """
version = 1
client = "a1"
server = "a4"
peerings = []
[provider.alpha]
platforms = ["a1", "a2", "a3", "a4"]
links = [["a1", "a2"], ["a2", "a4"], ["a1", "a3", 2], ["a3", "a4", 2]]
brokers = {brokers}
"""
WALL = WantedPm("wall", "Firewall", "tcp port 23")


def add_stores(parser):
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))


class Brokered(Provider):
    @property
    def brokers(self):
        return [name for name in self.nodes if "-broker" in name]

    def fill(self, count):
        """One after the other, on a standing connection. The first service takes pings."""
        with BrokerClient(self.settings()) as client:
            for number in range(count):
                only = f"udp dst port {number}" if number else "icmp"
                intent = Intent(
                    f"s{number}", "t", CLIENT, SERVER, (WALL,), only, 1, objective="delay"
                )
                reply = self.call("operator", client.send, api.Send(intent), PATIENCE)
                assert reply.ok, reply

    def services(self):
        return self.do(api.Show()).services

    def are_on(self, platform):
        """By the head's word."""
        return {route[1] for _, route in self.running()} == {platform}

    def cpu_seconds(self, nodes, daemon):
        """So far, for that daemon on each of the nodes."""
        files = (Path(f"/proc/{self.processes(node)[daemon]}/stat") for node in nodes)
        fields = (file.read_text().rpartition(")")[2].split() for file in files)
        return [(int(each[11]) + int(each[12])) / os.sysconf("SC_CLK_TCK") for each in fields]


@contextlib.contextmanager
def lab_of(topology, store, checkout, *settings):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "topology.toml")
        file.write_text(topology.format(brokers=STORES[store][0]))
        with Brokered(file, *(f"--set={each}" for each in settings), checkout=checkout) as lab:
            eventually(lambda: lab.ask(api.Show()).platforms, PATIENCE)
            # By then every platform has found every broker.
            time.sleep(4 * api.HEARTBEAT)
            yield lab
