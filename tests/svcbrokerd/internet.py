"""A lab of three providers, with what their operators can do to it and what can befall it.

    client - a1 - a2 - a4 ----- b1 - b2 ----- c1 - c3 - server
               \\      /                            |
                  a3 ---------------------------- c2

The router between a4 and b1 also serves as an end point within alpha.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import tempfile
import time
import urllib.request
from pathlib import Path

from flowlab import kernel, programs, record
from flowsig.client import Client
from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.runtime import ini, settings
from tests.end_to_end.probes import eventually
from tests.lab import SERVER, Lab

TOPOLOGY = """
version = 1
client = "a1"
server = "c3"
peerings = [["a4", "b1", 2], ["b2", "c1", 2], ["a3", "c2", 3]]
[provider.alpha]
platforms = ["a1", "a2", "a3", "a4"]
links = [["a1", "a2"], ["a2", "a4"], ["a1", "a3", 2], ["a3", "a4", 2]]
brokers = {brokers}
[provider.beta]
platforms = ["b1", "b2"]
[provider.gamma]
platforms = ["c1", "c2", "c3"]
links = [["c1", "c3"], ["c2", "c3"]]
"""
PLATFORMS = {"alpha": ("a1", "a2", "a3", "a4"), "beta": ("b1", "b2"), "gamma": ("c1", "c2", "c3")}
PROVIDER_OF = {name: provider for provider, names in PLATFORMS.items() for name in names}
NEAR = "100.64.1.2"
"""The end point within alpha."""
HOST_OF = {NEAR: "router1", SERVER: "server"}
CAPACITY = 20e9
ALLOWED, BLOCKED = 7000, 69
LONG = 60


def source_of(number):
    return f"198.18.1.{number}"


def intent(number, destination, blocked=BLOCKED, near="", **more):
    """Each number has a source address of its own."""
    wall = WantedPm("wall", "Firewall", f"udp dst port {blocked}", near, more.pop("cycles", 0))
    more.setdefault("objective", "delay")
    return Intent(f"s{number}", "acme", source_of(number), destination, (wall,), **more)


class Internet(Lab):
    def __enter__(self):
        super().__enter__()
        self.own("client", "198.18.1.0/24")
        self.call("router1", kernel.ip, ["route add 198.18.0.0/16 via 100.64.1.1"])
        self._offered = {each: self._conf(each).read_text() for each in PROVIDER_OF}
        self.dead = set()
        return self

    def brokers(self, provider):
        return [each for each in self.nodes if each.startswith(f"{provider}-broker")]

    def _operator(self, provider):
        node = "operator" if provider == "alpha" else f"{provider}-operator"
        return node, settings.read(self.folder(node) / "svcmgrd.conf")

    def ask(self, request, provider="alpha"):
        node, own = self._operator(provider)
        with BrokerClient(own) as client:
            return self.call(node, client.send, request, LONG)

    def do(self, request, provider="alpha"):
        reply = self.ask(request, provider)
        assert reply.ok, reply
        return reply

    def books(self, provider="alpha"):
        return self.do(api.Show(), provider)

    def state(self, service):
        """The broker's word, and its cause."""
        found = [
            (each.state, each.cause) for each in self.books().services if each.service == service
        ]
        return found[0] if found else ("absent", "")

    def await_state(self, service, state, cause=""):
        seen = []

        def is_so():
            seen[:] = self.state(service)
            return seen[0] == state and cause in seen[1]

        try:
            eventually(is_so, LONG)
        except AssertionError:
            raise AssertionError(f"{service} is not {state} ({cause}), but {seen}") from None

    def route(self, service):
        """Alpha's platforms, and then the other providers."""
        plan = next(each.plan for each in self.books().services if each.service == service)
        parts = plan.parts if plan else ()
        return [at.platform for each in parts for at in each.route] + [
            each.provider for each in parts[1:]
        ]

    def at(self, platform, request):
        node, own = self._operator(PROVIDER_OF[platform])
        with Client(self.nodes[platform]["address"], 50001, own) as client:
            return self.call(node, client.send, request)

    def shares(self, platform):
        reply = self.at(platform, uni.ListRequest())
        assert reply.ok, reply
        return [each for each in reply.services if each.state is not uni.State.DELETING]

    def write_by_hand(self, head, key, rules):
        names = {"service": key.service, "tenant": key.tenant, "flow": key.flow}
        return self.at(head, uni.WriteRequest(**names, pm="wall", handler="config", value=rules))

    def delete_by_hand(self, head, key):
        names = {"service": key.service, "tenant": key.tenant, "flow": key.flow}
        return self.at(head, uni.DeleteRequest(**names, head=self.nodes[head]["address"]))

    def _conf(self, platform):
        return self.folder(platform) / "sigmgr.conf"

    def offer(self, platform, keys=None):
        """Sets keys of sigmgr.conf, by section and key. All others are as they were at first."""
        conf = self._conf(platform)
        before = conf.read_text()
        conf.write_text(self._offered[platform])
        conf.write_text(ini.with_keys(conf, keys or {}, {}, replace=True) or conf.read_text())
        if conf.read_text() != before and platform not in self.dead:
            self.exec(platform, "sigmgr", "reload")

    def kill(self, node, *names):
        lab = record.load(self.name)
        pids = programs.running(lab, lab.nodes[node])
        # The supervisor goes first, or it would start the others again.
        for name in sorted(set(names or pids) & set(pids), key=lambda each: each != "supervisor"):
            with contextlib.suppress(ProcessLookupError):
                handle = os.pidfd_open(pids[name])
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                select.select([handle], [], [], LONG)
                os.close(handle)

    def switch_off(self, platform):
        self.dead.add(platform)
        self.kill(platform)
        for nic in self.nodes[platform]["nics"]:
            self.set_link(platform, nic, up=False)

    def switch_on(self, platform):
        self.reboot(platform)
        self.dead.discard(platform)

    def replace_disk(self, platform):
        self.kill(platform)
        shutil.rmtree(self.folder(platform) / "state")
        self.switch_on(platform)

    @contextlib.contextmanager
    def brokers_stopped(self, provider):
        for node in self.brokers(provider):
            self.kill(node, "supervisor", "svcbrokerd")
        yield self.brokers(provider)[0]
        for node in self.brokers(provider):
            self.exec(node, "svcbrokerd", "start")

    def lose_books(self, provider):
        with self.brokers_stopped(provider) as node:
            if len(self.brokers(provider)) == 1:
                for each in (self.folder(node) / "state").glob("broker.db*"):
                    each.unlink()
            else:
                # Every key from "/" up to "0", in base64.
                everything = b'{"key": "Lw==", "range_end": "MA=="}'
                url = f"http://{self.nodes[node]['nics']['ctl0']['addresses'][0]}:2379"
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                self.call(node, direct.open, f"{url}/v3/kv/deleterange", everything).close()

    def answered(self, probes, wait=0.3):
        """Of (source, destination, UDP port), those that get there and have their answer back."""
        with contextlib.ExitStack() as stack:

            def bound(node, *address):
                made = self.call(node, socket.socket, socket.AF_INET, socket.SOCK_DGRAM)
                stack.enter_context(made).bind(address)
                return made

            servers = [bound(HOST_OF[each[0]], *each) for each in {probe[1:] for probe in probes}]
            clients = {bound("client", probe[0], 0): probe for probe in probes}
            for client, probe in clients.items():
                client.sendto(b"?", probe[1:])
            found, deadline = set(), time.monotonic() + wait
            while len(found) < len(clients):
                # What waits in a socket counts, also if this process was held up for too long.
                left = max(deadline - time.monotonic(), 0)
                if not (ready := select.select([*servers, *clients], [], [], left)[0]):
                    break
                for each in ready:
                    sender = each.recvfrom(16)[1]
                    if each in clients:
                        found.add(clients[each])
                    else:
                        each.sendto(b"!", sender)
            return found

    def passes(self, wanted, port=ALLOWED, wait=0.3):
        return bool(self.answered([(wanted.source, wanted.destination, port)], wait))

    def await_traffic(self, wanted, blocked=BLOCKED):
        """Until the service passes one port and blocks the other."""
        allowed, denied = ((wanted.source, wanted.destination, each) for each in (ALLOWED, blocked))
        eventually(lambda: self.answered([allowed, denied]) == {allowed}, LONG)

    def is_idle(self, provider):
        """Nothing is booked there, and no living platform runs anything."""
        books = self.books(provider)
        living = set(PLATFORMS[provider]) - self.dead
        is_booked = books.services or books.links or any(each.booked for each in books.platforms)
        return not is_booked and not any(map(self.shares, living))

    def mend(self):
        """Every platform runs, and offers what it did at first."""
        for platform in PROVIDER_OF:
            self.offer(platform)
        for platform in sorted(self.dead):
            self.switch_on(platform)
        for provider in PLATFORMS:
            for each in self.books(provider).platforms:
                if each.state == "drained":
                    self.do(api.Undrain(each.name), provider)
            eventually(
                lambda: {each.state for each in self.books(provider).platforms} == {"alive"},  # noqa: B023
                LONG,
            )

    def restore(self):
        """Mends all, deletes every service, and checks that nothing is left."""
        self.mend()
        for each in self.books().services:
            self.do(api.Delete(each.service, each.tenant))
        eventually(lambda: all(map(self.is_idle, PLATFORMS)), LONG)

    def logs(self):
        logs = (each for node in self.nodes for each in self.folder(node).glob("log/*.log"))
        return "".join(each.read_text() for each in logs)


@contextlib.contextmanager
def internet(*settings, brokers=1):
    """Alpha has so many brokers. `settings` are for `flowlab up --set`."""
    settings += (f"a4:nic net3.prefixes={NEAR}/32",)
    settings += tuple(f"{each}:broker.capacity={CAPACITY}" for each in PROVIDER_OF)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "internet.toml")
        file.write_text(TOPOLOGY.format(brokers=brokers))
        with Internet(file, *(f"--set={each}" for each in settings)) as lab:
            lab.restore()
            yield lab
            _, _, traceback = lab.logs().partition("Traceback")
            assert not traceback, traceback[:4000]
