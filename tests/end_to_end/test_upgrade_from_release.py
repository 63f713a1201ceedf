"""A running lab goes host by host from the last release, as git has it, to this one, and back."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path

import pytest

from tests.end_to_end.probes import arrives_intact, eventually, listen, setting, svcmgrd
from tests.lab import CLIENT, SERVER, Lab, from_checkout

PLATFORMS = ("edge", "core", "dc")
VIRTUAL, ELSEWHERE, OUTSIDE = "203.0.113.10", "198.19.7.7", "203.0.113.1"
SECOND_CLIENT = "198.18.1.2"
MAX_RUN = 600

ROUTE = """
service = "{service}"
tenant = "acme"

[platform]
edge = {{ address = "192.0.2.11", in = {{ nic = "lan0", address = "10.10.0.1", {more} }}, out = "wan0 10.10.1.1" }}
core = {{ address = "192.0.2.12", in = "wan0 10.10.1.2", out = "wan1 10.10.2.1" }}
dc   = {{ address = "192.0.2.13", in = "wan0 10.10.2.2", out = "lan0 10.10.3.1" }}

[pm]
"""  # noqa: E501
OFFICE = ROUTE.format(service="office", more=f'filter = "src {CLIENT}"') + (
    f"""
list  = {{ on = "edge", type = "Firewall", rules = "allow tcp dst port 80 or 81, allow udp dst port 7" }}
front = {{ on = "edge", type = "LoadBalancer", config = "{VIRTUAL}, PORT 81, BACKENDS {SERVER}:82" }}
wall  = {{ on = "core", type = "Firewall", rules = "STATEFUL, allow tcp and syn, allow udp" }}
cache = {{ on = "core", type = "FlowCache" }}
meter = {{ on = "core", type = "FlowMonitor", config = "IDLE_TIMEOUT 1h" }}
empty = {{ on = "core", type = "Firewall" }}
nat   = {{ on = "dc", type = "NAT", config = "{OUTSIDE}" }}
"""  # noqa: E501
)
PORTAL = ROUTE.format(
    service="portal", more=f'filter = "src {SECOND_CLIENT}", redirect = "{SERVER}:83"'
)


class Echoes:
    """Numbered datagrams that the server sends back, 1,000 a second."""

    def __init__(self, lab):
        self._server = listen(lab, SERVER, 7, socket.SOCK_DGRAM)
        self._client = lab.socket("client", kind=socket.SOCK_DGRAM)
        self._client.connect((SERVER, 7))
        for each in (self._client, self._server):
            each.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
            each.setblocking(False)
        self.sent, self.returned, self.peers = 0, [], set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.001) and self.sent < 1000 * MAX_RUN:
            self._client.send(b"%d" % self.sent)
            self.sent += 1
            self._drain()
        for _ in range(200):
            if len(self.returned) < self.sent:
                time.sleep(0.01)
                self._drain()

    def _drain(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                data, peer = self._server.recvfrom(64)
                self.peers.add(peer)
                self._server.sendto(data, peer)
        with contextlib.suppress(BlockingIOError):
            while True:
                self.returned.append(int(self._client.recv(64)))


def connected(lab, asked, port, source=CLIENT):
    with listen(lab, SERVER, port) as listener:
        listener.settimeout(20)
        near = lab.socket("client", timeout=20)
        near.bind((source, 0))
        near.connect(asked)
        far = listener.accept()[0]
    far.settimeout(20)
    return near, far


def connections(lab):
    return [
        connected(lab, (SERVER, 80), 80),
        connected(lab, (VIRTUAL, 81), 82),
        connected(lab, (ELSEWHERE, 80), 83, SECOND_CLIENT),
    ]


def talks(near, far):
    """The server speaks first, so nothing can have learnt the connection anew."""
    data = os.urandom(50_000)
    return arrives_intact(far, near, data) and arrives_intact(near, far, data)


def states(lab, *command):
    text = lab.exec("operator", *command, "svcmgrd", "service-list").stdout
    return [(name in text, text.count("active")) for name in ("office", "portal")]


def await_active(lab, *command):
    for _ in range(200):
        if states(lab, *command) == [(True, 2)] * 2:
            return
        time.sleep(0.1)
    raise AssertionError(lab.exec("operator", *command, "svcmgrd", "service-list").stdout)


def read(lab, pm, handler):
    return svcmgrd(lab, "pm-read", "office", pm, handler)[0]["text"]


def change_rules(lab, port, is_mixed):
    """Updates the portal, whichever releases its platforms have."""
    wall = f'wall = {{ on = "dc", type = "Firewall", rules = "deny udp port {port}, allow all" }}'
    (planned,) = lab.exec(
        "operator", "svcmgrd", "--json", "plan", "-", input=PORTAL + wall
    ).stdout.splitlines()
    assert ("has no dry runs" in planned) == is_mixed
    lab.exec("operator", "svcmgrd", "apply", "-", input=PORTAL + wall)
    (portal,) = svcmgrd(lab, "service-show", "portal")[0]["services"]
    assert f"udp port {port}" in str(portal["fpr"])


def tunnels(lab, service="office"):
    return svcmgrd(lab, "service-show", service)[0]["services"][0]["tunnels"]


def are_sealed(lab):
    found = (each for service in ("office", "portal") for each in tunnels(lab, service))
    return [each["protection"] for each in found] == ["sealed"] * 4


@pytest.mark.parametrize(
    "order", [("core", "edge", "dc"), pytest.param(("edge", "dc", "core"), marks=pytest.mark.long)]
)
def test_nothing_is_lost(checkout, tmp_path, order):
    released = from_checkout(checkout)
    for name, text in (("office", OFFICE), ("portal", PORTAL)):
        (tmp_path / f"{name}.toml").write_text(text)
    with Lab(tmp_path / "office.toml", checkout=checkout) as lab:
        lab.own("client", f"{SECOND_CLIENT}/32")
        for name in ("office", "portal"):
            lab.exec("operator", *released, "svcmgrd", "apply", tmp_path / f"{name}.toml")
        standing = []
        with Echoes(lab) as echoes:
            for step, name in enumerate(order):
                standing += connections(lab)
                lab.exec(name, *released, "sigmgr", "backup", lab.folder(name) / "before.db")
                pins = Path(setting(lab, name, "flowstream", "pin-dir"))
                assert [each.name for each in pins.glob("v*")] == ["v1"]
                lab.exec(name, "sigmgr", "restart")
                assert not (pins / "v1").exists()
                # An upgraded balancer checks its back end, which must be there.
                with listen(lab, SERVER, 82):
                    await_active(lab)
                change_rules(lab, 100 + step, is_mixed=step < 2)
                assert all(talks(*each) for each in connections(lab))
                if name == "edge":
                    text = OFFICE + 'late = { on = "dc", type = "Firewall", rules = "allow tcp" }'
                    done = lab.exec("operator", "svcmgrd", "apply", "-", input=text, check=False)
                    assert f"failed at {'dc' if step else 'core'}" in done.stderr
                    assert "upgrade it first" in done.stderr
                    text = f"{OFFICE}[set]\nbad = {{}}"
                    done = lab.exec("operator", "svcmgrd", "apply", "-", input=text, check=False)
                    assert "upgrade it first: it has no sets" in done.stderr
                    text = f"encrypt = true\n{OFFICE}"
                    done = lab.exec("operator", "svcmgrd", "apply", "-", input=text, check=False)
                    assert "upgrade it first: its release cannot encrypt" in done.stderr
                    old = "dc" if step else "core"
                    eventually(lambda old=old: f"{old} cannot seal" in tunnels(lab)[0]["detail"])
                    assert [each["protection"] for each in tunnels(lab)] == ["open"] * 2
            eventually(lambda: are_sealed(lab), 30)
            assert all(talks(*each) for each in standing)
        assert sorted(echoes.returned) == list(range(echoes.sent)) and len(echoes.peers) == 1
        (office,) = svcmgrd(lab, "service-show", "office")[0]["services"]
        assert all(each["counters"]["forwarded"] >= echoes.sent for each in office["shares"])
        for pm in ("cache", "meter"):
            (line,) = (
                e
                for e in read(lab, pm, "flows").splitlines()
                if f" {SERVER}:7 " in e and f"udp {CLIENT}" in e
            )
            counted = int(line.split()[-4 if pm == "cache" else -2])
            assert counted > echoes.sent * (0.5 if pm == "cache" else 0.999)

        # The last release's generation is in the history, though not who made it.
        made_by_release, *later = svcmgrd(lab, "history", "portal")[0]["revisions"]
        assert (made_by_release["by"], later[-1]["by"]) == ("", "admin operator")
        assert svcmgrd(lab, "rollback", "portal", made_by_release["generation"])[0]["ok"]

        # A Firewall without rules is refused only where a request brings one.
        reply = svcmgrd(lab, "apply", tmp_path / "office.toml")[0]
        assert (reply["outcome"], reply["generation"]) == ("unchanged", 1)
        assert "unsolicited 0" in read(lab, "list", "counters")
        for name in PLATFORMS:
            lab.exec(name, "sigmgr", "stop", "--flush")
            lab.exec(name, "sigmgr", "start")
        with listen(lab, SERVER, 82):
            await_active(lab)
        assert all(talks(*each) for each in connections(lab))

        for name in PLATFORMS:
            lab.exec(name, "sigmgr", "stop")
            lab.exec(name, *released, "sigmgr", "restore", lab.folder(name) / "before.db")
            lab.exec(name, *released, "sigmgr", "start")
        lab.exec("edge", *released, "sigmgr", "recover")
        await_active(lab, *released)
        assert all(talks(*each) for each in connections(lab))
