"""With a standby at every stage, any host or link may fail under busy connections."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.end_to_end.probes import eventually, listen, svcmgrd
from tests.end_to_end.replicas.test_ends import BGP, CHAIN, CLAIMED, PAIR, PATIENCE, Redundant
from tests.end_to_end.replicas.test_state import PORT, Connections
from tests.end_to_end.test_upgrade import later_version
from tests.lab import SERVER

pytestmark = pytest.mark.long

NEW_PORT, FORBIDDEN_PORT = PORT + 1, PORT + 2
YOUNG = 0.05
"""A connection that is younger than this at a cut may be lost."""
PMS = f"""
[pm.wall]
on = "{{}}"
type = "Firewall"
rules = ["allow tcp dst port {PORT} or {NEW_PORT}"]
[pm.ids]
on = "{{}}"
type = "IDS"
config = 'drop bad "evil"'
[pm.nat]
on = "{{}}"
type = "NAT"
config = "{CLAIMED}, PORTS 20000-29999"
"""
ON_CHAIN, ON_PAIR = PMS.format("edge", "core", "dc"), PMS.format("left", "left", "left")
ROUTES = {
    "chain": CHAIN.partition("[pm.")[0] + ON_CHAIN,
    "encrypted": "encrypt = true\n" + CHAIN.partition("[pm.")[0] + ON_CHAIN,
    "vrrp": PAIR.partition("[pm.")[0] + ON_PAIR,
    "xdp": PAIR.partition("[pm.")[0] + ON_PAIR,
    "bgp": BGP.partition("[pm.")[0].replace("198.18.0.0/16", f"{CLAIMED}/32") + ON_PAIR,
}
OUTER = ("lan0", "wan0")
OF_CHAIN = [("edge", "edge2", OUTER), ("core", "core2", ("wan0", "wan1")), ("dc", "dc2", OUTER)]
OF_PAIR = [("left", "right", OUTER)]
CLAIMS = (f"--set=flowstream.claim-addresses={CLAIMED}", "--set=flowstream.claim-ports=20000-29999")


class Newcomers(contextlib.ExitStack):
    """Opens a connection every 10 ms, and sends a forbidden datagram with each."""

    def __init__(self, lab):
        super().__init__()
        self._listener = self.enter_context(listen(lab, SERVER, NEW_PORT))
        self._forbidden = self.enter_context(listen(lab, SERVER, FORBIDDEN_PORT, socket.SOCK_DGRAM))
        self._opening, self._opened_at, self._accepted = [], {}, []
        self._began_at = {}
        self._ends = threading.Event()
        self._thread = threading.Thread(target=lab.call, args=("client", self._open))
        self._thread.start()
        self.callback(self._stop)

    def _stop(self):
        self._ends.set()
        self._thread.join()

    def _open(self):
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not self._ends.wait(0.01):
                with contextlib.suppress(OSError):
                    sender.sendto(b"?", (SERVER, FORBIDDEN_PORT))
                    near = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                    self._opening.append(near)
                    self._began_at[near] = time.monotonic()
                    near.connect_ex((SERVER, NEW_PORT))
                self._follow()

    def _follow(self):
        for near in _ready(self._opening, select.POLLOUT):
            self._opening.remove(near)
            self._opened_at[near] = time.monotonic()
        while _ready([self._listener]):
            self._accepted.append(self._listener.accept()[0])
            self._accepted[-1].setblocking(False)

    def await_some(self, since, age=0):
        """Until ten that began after that time have been open for so long."""

        def count():
            opened, now = self._opened_at.copy().items(), time.monotonic()
            return sum(self._began_at[near] > since and at < now - age for near, at in opened)

        eventually(lambda: count() >= 10, PATIENCE)

    def assert_alive(self, began, ended):
        """All must carry data, but for those that were opened just before or during the cut."""
        self._stop()
        eventually(lambda: self._follow() or not self._opening, PATIENCE)
        for each in (*self._opened_at, *self._accepted):
            self.enter_context(each)
        old = [near for near, at in self._opened_at.items() if at < began - YOUNG]
        new = [near for near in self._opened_at if self._began_at[near] > ended]
        assert old and new

        def all_hear():
            self._follow()
            while self._accepted:
                with contextlib.suppress(OSError):
                    self.enter_context(self._accepted.pop()).send(b"!")
            return len(_ready(old + new)) == len(old + new)

        with contextlib.suppress(AssertionError):
            eventually(all_hear, PATIENCE)
        deaf = set(old + new).difference(_ready(old + new))
        assert not [(self._began_at[e] - began, self._opened_at[e] - began) for e in deaf]
        assert {each.recv(1) for each in old + new} == {b"!"}
        assert not _ready([self._forbidden])


def _ready(sockets, event=select.POLLIN):
    poller, known = select.poll(), {each.fileno(): each for each in sockets}
    for each in known:
        poller.register(each, event)
    return [known[each] for each, _ in poller.poll(0)]


def await_rest(lab, stages):
    """Until the service is whole, and all standbys are in step."""
    carrying = [each[0] for each in stages]

    def is_so():
        (reply,) = svcmgrd(lab, "service-show", "office")
        (service,) = reply["services"]
        shares = {each["platform"]: each for each in service["shares"]}
        return service["state"] == "active" and all(
            each["role"] == "carrying" if name in carrying else each.get("lag_ms") in range(100)
            for name, each in shares.items()
        )

    eventually(is_so, 3 * PATIENCE)
    if "announce" in lab.text:
        eventually(lambda: "10.10.1.2" in lab.exec("server", "ip", "route", "show", CLAIMED).stdout)


@pytest.mark.parametrize("name", ROUTES)
def test_no_connection_breaks(tmp_path, name):
    stages = OF_CHAIN if name in ("chain", "encrypted") else OF_PAIR
    in_xdp = ["--set=flowstream.xdp-nics=lan0 wan0"] * (name == "xdp")
    with Redundant(tmp_path, ROUTES[name], *CLAIMS, *in_xdp) as lab:
        lab.apply()
        await_rest(lab, stages)
        assert ('"xdp"' in lab.shown()) == bool(in_xdp)
        with Connections(lab, SERVER, 500) as flows:
            for first, second, nics in stages:
                cuts = [(first,), (second,), *((first, each) for each in nics), (second, nics[0])]
                for node, *cables in cuts:
                    with flows.busy():
                        with Newcomers(lab) as newcomers:
                            newcomers.await_some(0, YOUNG)
                            began = time.monotonic()
                            lab.cut(node, *cables)
                            ended = time.monotonic()
                            newcomers.await_some(ended)
                            newcomers.assert_alive(began, ended)
                        lab.mend(node)
                        await_rest(lab, stages)
            assert flows.alive() == 500
            assert len({far.getpeername() for _, far in flows.pairs}) == 500


@contextlib.contextmanager
def undisturbed(folder):
    """A chain at the usual heartbeat, whose connections must live with no failover."""
    with Redundant(folder, ROUTES["chain"], *CLAIMS, heartbeat="") as lab:
        lab.apply()
        await_rest(lab, OF_CHAIN)

        def at_standbys():
            (service,) = svcmgrd(lab, "service-show", "office")[0]["services"]
            standbys = (each for each in service["shares"] if each["platform"].endswith("2"))
            return [each["counters"]["forwarded"] for each in standbys]

        with Connections(lab, SERVER, 500) as flows, flows.busy():
            before = at_standbys()
            yield lab
            await_rest(lab, OF_CHAIN)
            assert at_standbys() == before


def test_stopped_paused_restarted_or_upgraded_daemons_cause_no_failover(tmp_path):
    later_version(tmp_path)
    with undisturbed(tmp_path) as lab:
        for node in ("edge", "core", "core2", "dc"):
            for pid in lab.pids(node).values():
                os.kill(pid, signal.SIGSTOP)
                time.sleep(1.2)
                os.kill(pid, signal.SIGCONT)
            for daemon in ("signald", "transportd", "flowstream"):
                os.kill(lab.pids(node)[daemon], signal.SIGKILL)
                time.sleep(0.5)
                await_rest(lab, OF_CHAIN)
            lab.exec(node, "sigmgr", "stop")
            time.sleep(1.2)
            lab.exec(node, "sigmgr", "start")
            lab.exec(node, "env", f"PYTHONPATH={tmp_path}", "sigmgr", "restart")


def test_a_cut_control_network_causes_no_failover(tmp_path):
    with undisturbed(tmp_path) as lab:
        for nodes in (["edge"], ["core"], ["dc"], lab.platforms):
            for each in nodes:
                lab.cut(each, "ctl0")
            time.sleep(4)
            for each in nodes:
                lab.mend(each)
            await_rest(lab, OF_CHAIN)


def test_a_minute_of_load_on_all_cores_causes_no_failover(tmp_path):
    spin = "import time\nend = time.monotonic() + 60\nwhile time.monotonic() < end: pass"
    with undisturbed(tmp_path):
        busy = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2 * os.cpu_count())]
        assert {each.wait() for each in busy} == {0}
