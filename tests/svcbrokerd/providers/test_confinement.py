"""What tenants and peers can draw, send and learn, with real daemons and packets.

With FLOWSIG_CHECKOUT, the daemons are those of the release in that folder.
"""

import configparser
import contextlib
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.nslp.model import Demand, Expected
from flowsig.runtime import settings
from tests.end_to_end.probes import eventually, svcmgrd
from tests.end_to_end.steady import Steady
from tests.lab import CLIENT, SERVER, Lab, from_checkout
from tests.svcbrokerd.providers.test_lab import tap

OTHER_RELEASE = os.environ.get("FLOWSIG_CHECKOUT")
LONG = 60
ROW = """
version = 1
client = "a1"
server = "c1"
peerings = [["a1", "b1"], ["b1", "c1"]]
provider.alpha.platforms = ["a1"]
provider.beta.platforms = ["b1"]
provider.gamma.platforms = ["c1"]
"""
DIAMOND = """
version = 1
client = "a1"
server = "a4"
peerings = []
provider.alpha.platforms = ["a1", "a2", "a3", "a4"]
provider.alpha.links = [["a1", "a2"], ["a2", "a4"], ["a1", "a3", 2], ["a3", "a4", 2]]
"""
TENANT = (
    "--set=alpha-broker:tenant acme.prefixes=198.18.0.0/28",
    "--set=alpha-broker:tenant acme.pm-types=Click Firewall NAT",
    "--set=svcbrokerd.lost-after=30",
)
GAMMA_RUNS_CLICK = "--set=gamma-broker:peer alpha.pm-types=Click Firewall"
FORGED = {9: "198.18.0.9", 10: "198.18.0.99", 11: "192.0.2.11"}
"""By port: an address of the tenant, one of its provider, and one of neither."""
VXLAN = 4789
OWN, PROVIDERS, ALL = {7, 9}, {7, 9, 10}, {7, 9, 10, 11, VXLAN}
# It writes bare bytes, so no platform can tell from the configuration what will leave.
FORGER = WantedPm(
    "forger",
    "Click",
    f"FromDevice(in) -> c :: Classifier({', '.join(f'23/11 36/{p:04x}' for p in FORGED)}, -);"
    "out :: ToDevice(out); c[3] -> out; FromDevice(out) -> ToDevice(in);"
    + "".join(
        f"c[{at}] -> StoreData(26, \\<{socket.inet_aton(each).hex()}>) -> out;"
        for at, each in enumerate(FORGED.values())
    ),
    near="destination",
)
WALL = WantedPm("wall", "Firewall", "udp dst port 69")
SHOP = Intent("shop", "acme", CLIENT, f"{SERVER}/32", (WALL, FORGER), objective="delay")


class Providers(Lab):
    def ask(self, request, tenant=None, at="operator"):
        folder = self.tenant_folder(tenant) if tenant else self.folder(at)
        with BrokerClient(settings.read(folder / "svcmgrd.conf")) as client:
            return self.call(at, client.send, request, LONG)

    def do(self, request, tenant=None):
        reply = self.ask(request, tenant)
        assert reply.ok, reply
        return reply

    def await_plan(self):
        near = replace(SHOP, service="trial", chain=(), method="distnse")
        self.await_reply(api.Propose(near), lambda reply: reply.ok)

    def await_reply(self, request, condition, **who):
        deadline = time.monotonic() + LONG
        while not condition(reply := self.ask(request, **who)):
            assert time.monotonic() < deadline, reply
            time.sleep(0.05)

    def restart(self, broker, *, changes=None, loses_store=False, release=OTHER_RELEASE):
        command = (*(from_checkout(release) if release else ()), "svcbrokerd")
        self.exec(broker, *command, "stop")
        parser, path = configparser.ConfigParser(), self.folder(broker) / "svcbrokerd.conf"
        parser.read(path)
        for (section, key), value in (changes or {}).items():
            parser.remove_option(section, key)
            parser.read_dict({section: {key: value}} if value else {})
        with open(path, "w") as file:
            parser.write(file)
        if loses_store:
            shutil.rmtree(self.folder(broker) / "state")
        self.exec(broker, *command, "start")

    def let_out(self):
        """The ports whose datagrams reach the server's wire. That of port 7 is sent last."""
        seen = {}

        def has_arrived():
            with self.socket("client", kind=socket.SOCK_DGRAM) as client:
                for port in (*FORGED, VXLAN, 7):
                    client.sendto(b"probe", (SERVER, port))
            with contextlib.suppress(TimeoutError):
                while 7 not in seen:
                    if (frame := wire.recv(2000))[42:47] == b"probe":
                        seen[int.from_bytes(frame[36:38])] = socket.inet_ntoa(frame[26:30])
            return 7 in seen

        with tap(self.nodes["server"]["namespace"]) as wire:
            wire.settimeout(1)
            eventually(has_arrived, LONG)
        assert all(source == FORGED.get(port, CLIENT) for port, source in seen.items()), seen
        return set(seen)


@contextlib.contextmanager
def started(topology, *options, release=OTHER_RELEASE):
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        Path(file.name).write_text(topology)
        with Providers(file.name, *TENANT, *options, checkout=release) as lab:
            lab.await_plan()
            yield lab
            for name in (each for each in lab.nodes if each.endswith("broker")):
                assert "Traceback" not in (lab.folder(name) / "log/svcbrokerd.log").read_text()


@pytest.fixture(scope="module")
def shared():
    with started(ROW, GAMMA_RUNS_CLICK) as lab:
        yield lab


@pytest.fixture
def row(shared):
    shared.await_plan()
    yield shared
    shared.do(api.Delete("shop", "acme"))


def test_a_peer_without_prefixes_draws_and_sends_nothing_new(row):
    shop = replace(SHOP, chain=(WALL,), method="distnse")
    other = replace(shop, service="other", only="tcp")
    row.do(api.Send(shop))
    for broker, peer, prefix, constraint in (
        ("alpha-broker", "gamma", "198.19.0.0/16", "end-point"),
        ("gamma-broker", "alpha", "198.18.0.0/16", "prefixes"),
    ):
        key = f"peer {peer}", "prefixes"
        row.restart(broker, changes={key: ""})
        try:
            reply = row.ask(api.Send(other))
            assert reply.constraint == constraint, reply
            assert "`prefixes` in" in reply.cause and f"[peer {peer}]" in reply.cause
            # What runs goes on, and its rules can still be changed.
            row.do(api.Send(replace(shop, chain=(replace(WALL, config="udp dst port 9-11"),))))
            assert row.let_out() == {7}
            row.do(api.Send(shop))
        finally:
            row.ask(api.Delete("other", "acme"))
            row.restart(broker, changes={key: prefix})


def test_a_peers_part_is_confined_to_the_peer_or_to_its_tenant(row):
    shop = replace(SHOP, method="distnse")
    assert "forger" in row.do(api.Send(shop)).plan.parts[-1].pms
    assert row.let_out() == PROVIDERS
    row.do(api.Send(shop), "acme")
    assert row.let_out() == OWN
    row.restart("gamma-broker", loses_store=True)
    eventually(lambda: row.ask(api.Show(), at="gamma-broker").services, LONG)
    row.do(api.Send(replace(shop, bandwidth=20)))
    assert row.let_out() == OWN


def test_comparisons_are_rationed_and_set_ups_go_on(row):
    shop = replace(SHOP, chain=(WALL,), method="midas")

    def is_compared():
        return "by MPC" in " ".join(row.do(api.Propose(shop)).plan.reasons)

    assert [is_compared() for _ in range(7)] == [True] * 4 + [False] * 3
    for each in ("alpha", "beta", "gamma"):
        row.restart(f"{each}-broker")
    row.await_plan()
    assert "`max-comparisons`" in " ".join(row.do(api.Send(shop)).plan.reasons)


def test_a_plan_refuses_the_new_pms_that_a_head_would(row):
    for pm, cause in (
        (WantedPm("pm", "Firewall"), "needs rules"),
        (WantedPm("pm", "Firewall", "udp dst port 69 161"), "69 161"),
        (WantedPm("pm", "NAT", "192.0.2.1, PORT_LIMIT 5, PORT_LIMIT 6"), "more than once"),
    ):
        reply = row.ask(api.Propose(replace(SHOP, chain=(pm,), method="distnse")))
        assert not reply.ok and "PM 'pm'" in reply.cause and cause in reply.cause, reply


@pytest.mark.long
def test_a_provider_that_cannot_confine_gets_no_pm_that_writes_addresses(checkout):
    shop = replace(SHOP, method="distnse")
    with started(ROW, GAMMA_RUNS_CLICK, release=checkout) as lab:
        lab.exec("a1", "sigmgr", "restart")
        lab.restart("alpha-broker", release=None)
        lab.await_reply(api.Propose(shop), lambda reply: reply.ok, tenant="acme")
        assert "gamma must be upgraded" in lab.ask(api.Send(shop), "acme").cause
        lab.do(api.Send(replace(shop, chain=(replace(WALL, config="udp dst port 9-11"),))), "acme")
        assert lab.let_out() == {7}


def test_a_tenants_service_stays_confined():
    with started(DIAMOND) as lab:
        lab.do(api.Send(replace(SHOP, confined_to=("198.18.0.0/28",))))
        assert lab.let_out() == ALL, "an administrator's own service has no limits"
        lab.do(api.Delete("shop", "acme"))
        lab.do(api.Send(SHOP), "acme")
        assert lab.let_out() == OWN
        lab.do(api.Send(replace(SHOP, confined_to=("0.0.0.0/0",))), "acme")
        assert lab.let_out() == OWN
        lab.do(api.Drain("a2"))
        assert lab.let_out() == OWN
        assert svcmgrd(lab, "pm-write", "shop", "wall", "config", "tcp")[0]["ok"]
        assert lab.let_out() == OWN
        lab.restart("alpha-broker", loses_store=True)
        eventually(lambda: any(each.intent for each in lab.ask(api.Show()).services), LONG)
        assert lab.do(api.Send(replace(SHOP, bandwidth=20))).outcome == "done"
        assert lab.let_out() == OWN
        denied = replace(SHOP, expectations=(Expected(Demand.ALLOW, "udp dst port 11"),))
        assert lab.ask(api.Propose(denied), "acme").constraint == "expectation"


@pytest.mark.long
def test_a_stored_service_is_confined_without_loss_once_its_ends_are_upgraded(checkout):
    shop = replace(SHOP, chain=(WantedPm("empty", "Firewall"), *SHOP.chain))
    with started(DIAMOND, release=checkout) as lab:
        lab.do(api.Send(shop), "acme")
        assert lab.let_out() == ALL
        with Steady(lab, tcp_port=80) as traffic:
            lab.restart("alpha-broker", release=None)
            for end in ("a1", "a4"):
                lab.await_plan()
                reply = lab.ask(api.Send(replace(SHOP, service="new", only="icmp")), "acme")
                assert f"upgrade {end} first" in reply.cause
                assert f"upgrade {end} first" in lab.do(api.Send(shop), "acme").remarks[0]
                lab.exec(end, "sigmgr", "restart")
                lab.await_reply(
                    api.Propose(shop),
                    lambda reply, end=end: f"upgrade {end}" not in str(reply),
                    tenant="acme",
                )
            assert lab.let_out() == ALL
            assert lab.do(api.Send(shop), "acme").outcome == "done"
            assert lab.let_out() == OWN
            lab.exec("a2", "sigmgr", "restart")
            eventually(
                lambda: [each.state for each in lab.ask(api.Show()).services] == ["active"], LONG
            )
            lab.do(api.Drain("a2"))
            assert lab.let_out() == OWN
        traffic.assert_flawless()
