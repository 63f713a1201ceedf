"""A lab of four platforms in which any route from edge to dc works, and the requests for it."""

import configparser
import contextlib
import itertools
import json
import os
import select
import signal
import socket
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from flowsig.client import Client
from flowsig.nslp import messages, uni
from flowsig.nslp.model import Action, ActionKind, Connection, Direction, Interface, Platform, Pm
from flowsig.runtime import settings
from tests import routes
from tests.end_to_end.probes import PATIENCE, eventually, setting
from tests.flowlab import chains
from tests.lab import CLIENT, SERVER, Lab

ROUTE = ("edge", "core", "dc")
PLATFORMS = {
    name: Platform(name, f"192.0.2.{11 + index}", 50002)
    for index, name in enumerate((*ROUTE, "spare"))
}
UNI_PORT = 50001
ECHO_PORT = 7
GUARD = "udp port 69"
"""Blocks what the steady traffic must not get through."""
LONG = 40
"""Seconds for what has to happen, however busy the machine is."""


def address_of(name, direction):
    return f"10.10.{list(PLATFORMS).index(name)}.{1 + (direction is Direction.EGRESS)}"


def source(number):
    """The client's address that service `number` takes."""
    return f"198.18.1.{number}" if number else CLIENT


def route(number=0, names=ROUTE, pms=None, admits=None):
    """`pms` gives platforms their PMs, each (type, configuration); the default guards the last."""
    pms = {names[-1]: [("Firewall", GUARD)]} if pms is None else pms
    fpr = routes.chain([PLATFORMS[name] for name in names])
    fpros = [_furnished(fpro, pms.get(fpro.platform.name, ())) for fpro in fpr.fpros]
    pattern = f"src host {source(number)}" if admits is None else admits
    if pattern:
        only = Action("only", ActionKind.FILTER, f"{names[0]}.in", pattern=pattern)
        fpros[0] = replace(fpros[0], actions=(*fpros[0].actions, only))
    return replace(fpr, fpros=tuple(fpros))


def _furnished(fpro, wanted):
    name = fpro.platform.name
    pms, steps, last = [], [], f"{name}.in"
    for index, (kind, config) in enumerate(wanted):
        pm = f"{name}.pm{index}"
        into = Interface(f"{pm}.in", "in", Direction.INGRESS, number=1)
        out = Interface(f"{pm}.out", "out", Direction.EGRESS, number=2)
        pms.append(Pm(pm, kind, (into, out), config))
        steps += [(last, into.name), (into.name, out.name, pm)]
        last = out.name
    steps.append((last, f"{name}.out"))
    return replace(
        fpro,
        interfaces=tuple(
            replace(e, address=address_of(name, e.direction)) for e in fpro.interfaces
        ),
        pms=tuple(pms),
        connections=tuple(Connection(f"from-{step[0]}", *step) for step in steps),
    )


def _names(number, tenant, head):
    address = PLATFORMS[head].address
    return {"service": f"s{number}", "tenant": tenant, "flow": "main", "head": address}


def setup(number=0, fpr=None, tenant="acme", **fields):
    fpr = fpr or route(number)
    names = _names(number, tenant, fpr.fpros[0].platform.name) | {"timeout_ms": 1000 * LONG}
    return uni.SetupRequest(**names | fields, fpr=fpr)


def deletion(number=0, tenant="acme", head="edge", **fields):
    return uni.DeleteRequest(**_names(number, tenant, head) | {"timeout_ms": 1000 * LONG} | fields)


def notify(number=0, text="hello", tenant="acme"):
    return uni.NotifyRequest(**_names(number, tenant, "edge"), text=text)


def tenant_options(name, **keys):
    keys = {"nics": "eth0 eth1"} | keys
    return [f"--set=tenant {name}.{key.replace('_', '-')}={value}" for key, value in keys.items()]


def _command_file(platforms):
    text = "".join(
        chains.hop(
            name,
            PLATFORMS[name].address,
            f"eth0 {address_of(name, Direction.INGRESS)}",
            f"eth1 {address_of(name, Direction.EGRESS)}",
        )
        for name in platforms
    )
    middle = [name for name in platforms if name not in ("edge", "dc")]
    if "dc" not in platforms:
        return text + chains.route("alone", "edge")
    ways = (way for count in (1, 0, 2) for way in itertools.permutations(middle, count))
    return text + "".join(chains.route(f"r{n}", "edge", *way, "dc") for n, way in enumerate(ways))


class Domain(Lab):
    def __init__(self, *options, platforms=ROUTE):
        self.platforms = platforms
        descriptor, name = tempfile.mkstemp(suffix=".svc")
        with open(descriptor, "w") as file:
            file.write(_command_file(platforms))
        self._file = Path(name)
        super().__init__(self._file, *options)

    def __enter__(self):
        try:
            super().__enter__()
        finally:
            self._file.unlink()
        self.own("client", "198.18.1.0/24")
        self._caller = self.socket("client", kind=socket.SOCK_DGRAM)
        self._echo = self.socket("server", kind=socket.SOCK_DGRAM)
        self._echo.bind((SERVER, ECHO_PORT))
        return self

    def __exit__(self, failure, *rest):
        tracebacks = self.tracebacks()
        super().__exit__(failure, *rest)
        assert failure or not tracebacks, tracebacks

    def tracebacks(self):
        logs = (path for name in self.platforms for path in self.folder(name).glob("log/*"))
        texts = ((path, path.read_text(errors="replace")) for path in logs)
        return "".join(
            f"{path}: {text[max(text.find('Traceback') - 200, 0) :][:3000]}\n"
            for path, text in texts
            if "Traceback" in text
        )

    def log(self, node, daemon="signald"):
        return (self.folder(node) / f"log/{daemon}.log").read_text()

    # Requests

    def client(self, at="edge", tenant=None):
        folder = self.tenant_folder(tenant) if tenant else self.folder("operator")
        own = settings.for_operator(folder / "svcmgrd.conf")
        return Client(PLATFORMS[at].address, UNI_PORT, own)

    def ask_all(self, requests, at="edge", tenant=None):
        with self.client(at, tenant) as client:
            return self.call("operator", client.send_all, requests)

    def ask(self, request, at="edge", tenant=None):
        return self.ask_all([request], at, tenant)[0]

    def ask_as_root(self, node, request):
        """Over the local socket, which needs no certificate."""
        stream = messages.Stream(messages.MAX_REPLY_BYTES)
        request = replace(request, id=os.urandom(8).hex())
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(LONG)
            link.connect(str(self.run_dir(node) / "signald.sock"))
            link.sendall(messages.encode(request))
            while data := link.recv(1 << 16):
                for reply in map(messages.decode, stream.feed(data)):
                    if reply.id:
                        return reply
        raise AssertionError("signald closed the connection")

    def do(self, *requests, **where):
        replies = self.ask_all(requests, **where)
        failed = [each for each in replies if not each.ok]
        assert not failed, failed[:3]
        return replies[-1]

    def refusal(self, request, **where):
        """As "PLATFORM: cause"."""
        reply = self.ask(request, **where)
        assert reply.outcome is uni.Outcome.REFUSED, reply
        return f"{reply.platform}: {reply.cause}"

    def services(self, at="edge", tenant=None):
        """By service id; None if the platform does not answer."""
        reply = self.ask(uni.ListRequest(), at, tenant)
        return {each.key.service: each for each in reply.services} if reply.ok else None

    def shown(self):
        """Service 0. Each try waits only briefly, as a platform that is cut off never answers."""
        request = uni.ShowRequest(service="s0", timeout_ms=500)
        return eventually(lambda: self.ask(request).services, LONG)[0]

    def share(self, name):
        return next(each for each in self.shown().shares if each.platform == name)

    def counted(self, name):
        """The counters of service 0 on a platform, once that has answered in time."""
        counters = eventually(lambda: self.share(name).counters, LONG)
        return {each.name: each.value for each in counters}

    def await_services(self, numbers, *nodes):
        """Until each platform lists just these, active and with nothing pending."""
        wanted = {f"s{number}": ("active", ()) for number in numbers}
        deadline = time.monotonic() + LONG
        for node in nodes or ROUTE:
            while True:
                found = self.services(node)
                if found is not None and wanted == {
                    name: (each.state, each.pending) for name, each in found.items()
                }:
                    break
                odd = [each for each in (found or {}).values() if each.cause or each.pending]
                assert time.monotonic() < deadline, (node, found and list(found), odd[:2])
                time.sleep(0.05)

    def clear(self):
        """Starts what is stopped, and deletes every service."""
        for node in self.platforms:
            if self.services(node) is None:
                self.sigmgr(node, "restart")
        keys = [each.key for each in self.services().values()]
        if keys:
            self.do(*(deletion(key.service[1:], key.tenant) for key in keys))
        self.await_services([], *self.platforms)

    # Platforms

    def sigmgr(self, node, *arguments, **options):
        return self.exec(node, "sigmgr", *arguments, **options)

    def run_dir(self, node):
        return Path(setting(self, node, "sigmgr", "run-dir"))

    def processes(self, node):
        """The supervisor first."""
        return json.loads((self.run_dir(node) / "pids.json").read_text())

    def kill(self, node, *names):
        """With no name, the supervisor and all its daemons."""
        pids = self.processes(node)
        for name in names or pids:
            handle = os.pidfd_open(pids[name])
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            select.select([handle], [], [], LONG)
            os.close(handle)

    @contextlib.contextmanager
    def frozen(self, node, name):
        pid = self.processes(node)[name]
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def configure(self, node, section, **keys):
        path = self.folder(node) / "sigmgr.conf"
        parser = configparser.ConfigParser(interpolation=None)
        parser.read(path)
        parser.read_dict({section: {key.replace("_", "-"): value for key, value in keys.items()}})
        with open(path, "w") as file:
            parser.write(file)

    # Traffic

    def carried(self, numbers, wait=PATIENCE):
        """The services that take a datagram to the server and its answer back."""
        token, waiting, answered = os.urandom(8), set(numbers), set()
        for number in waiting:
            packet_info = bytes(4) + socket.inet_aton(source(number)) + bytes(4)
            control = [(socket.IPPROTO_IP, _IP_PKTINFO, packet_info)]
            self._caller.sendmsg([token + bytes([number])], control, 0, (SERVER, ECHO_PORT))
        deadline = time.monotonic() + wait
        while answered != waiting:
            left = max(deadline - time.monotonic(), 0)
            ready = select.select([self._echo, self._caller], [], [], left)[0]
            if self._caller in ready:
                data = self._caller.recv(64)
                answered |= set(data[8:]) if data[:8] == token else set()
            elif ready:
                self._echo.sendto(*self._echo.recvfrom(64))
            else:
                break
        return answered

    def await_traffic(self, numbers):
        waiting = set(numbers)

        def is_all_through():
            waiting.difference_update(self.carried(waiting, 0.02))
            return not waiting

        eventually(is_all_through, LONG)


_IP_PKTINFO = 8
