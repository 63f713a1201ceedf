"""Three providers go host by host from the last release to this one, while traffic flows.

One service runs from the client through all three to the server. Another stays within alpha: it
ends at a cable from a3 to the server's second NIC.
"""

import contextlib

import pytest
from msgspec.structs import replace

from flowlab import kernel
from flowsig.client import Client
from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent, WantedPm
from flowsig.runtime import settings
from tests.end_to_end.probes import EXAMPLES, eventually
from tests.end_to_end.steady import Steady
from tests.lab import CLIENT, SERVER, Lab

LONG = 60
RATE = 1000
PROVIDERS = ("alpha", "beta", "gamma")
SECOND_CLIENT, SECOND_SERVER, GATEWAY = "198.18.0.9", "172.16.0.2", "172.16.0.1"
RULE = "udp dst port 69"
NEAR = Intent("near", "acme", SECOND_CLIENT, SECOND_SERVER, (WantedPm("wall", "Firewall", RULE),))
FAR = Intent(
    "far",
    "acme",
    f"{CLIENT}/32",
    f"{SERVER}/32",
    (
        WantedPm("first", "Firewall", RULE, "source"),
        WantedPm("last", "Firewall", RULE, "destination"),
    ),
)
# Each broker meets platforms and peers of both releases. In the reverse order, the roles change.
ORDER = ("b2", "alpha", "a1", "c3", "c1", "gamma", "b1", "a3", "beta", "a2", "b3", "c2")


class Providers(Lab):
    def brokers(self, provider):
        return [name for name in self.nodes if name.startswith(f"{provider}-broker")]

    def _ask(self, node, connect, request):
        with connect(settings.read(self.folder(node) / "svcmgrd.conf")) as client:
            return self.call(node, client.send, request)

    def at_broker(self, request, provider="alpha"):
        reply = self._ask(f"{provider}-broker", BrokerClient, request)
        assert reply.ok, reply
        return reply

    def at_platform(self, node, request):
        reply = self._ask(node, lambda own: Client(settings=own), request)
        assert reply.ok, reply
        return reply

    def books(self):
        """For each provider: its platforms, its links and its services."""

        def service(shown):
            parts = [replace(each, price=0) for each in shown.plan.parts]
            return shown.tenant, shown.service, shown.state, shown.intent, parts

        return [
            (
                [(each.name, each.state, round(each.booked)) for each in reply.platforms],
                reply.links,
                sorted(map(service, reply.services)),
            )
            for reply in (self.at_broker(api.Show(), each) for each in PROVIDERS)
        ]

    def await_books(self, wanted):
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.books() == wanted, LONG)
            return
        assert self.books() == wanted

    def remarks(self):
        shown = (self.at_broker(api.Show(), each).services for each in PROVIDERS)
        return [each.cause for services in shown for each in services if each.cause]

    def upgrade(self, name):
        if name not in PROVIDERS:
            self.exec(name, "sigmgr", "restart")
            return
        brokers = self.brokers(name)
        for each in brokers:
            self.exec(each, "svcbrokerd", "stop")
        self.exec(brokers[0], "svcbrokerd", "backup", self.folder(brokers[0]) / "before.backup")
        for each in brokers:
            self.exec(each, "svcbrokerd", "start")

    def plug_second_server(self):
        self.own("client", f"{SECOND_CLIENT}/32")
        other = self.nodes["server"]["namespace"]
        self.call("a3", kernel.ip, [f"link add lan0 type veth peer name eth1 netns {other}"])
        for node, nic, address in (("a3", "lan0", GATEWAY), ("server", "eth1", SECOND_SERVER)):
            self.call(
                node, kernel.ip, [f"address add {address}/24 dev {nic}", f"link set {nic} up"]
            )
        self.call("server", kernel.ip, [f"route add {SECOND_CLIENT} via {GATEWAY}"])


def undoes_a_hand_edit(lab, head, pm):
    shown = lab.at_platform(head, uni.ListRequest()).services
    names = {"service": "near" if pm == "wall" else "far" if head == "a1" else shown[0].key.service}
    names |= {"pm": pm, "handler": "config"}
    assert lab.at_platform(head, uni.WriteRequest(**names, value="icmp")).outcome == "done"

    def is_undone():
        return lab.at_platform(head, uni.ReadRequest(**names)).text.strip() == RULE

    return eventually(is_undone, LONG)


@pytest.mark.parametrize(
    ("brokers", "order"),
    [
        pytest.param(1, ORDER, id="sqlite"),
        pytest.param(1, ORDER[::-1], id="reversed", marks=pytest.mark.long),
        pytest.param(3, ORDER, id="etcd", marks=pytest.mark.long),
    ],
)
def test_nothing_is_lost_and_all_is_reconciled(checkout, tmp_path, brokers, order):
    topology = (EXAMPLES / "providers.toml").read_text()
    for each in ("alpha", "gamma"):
        heading = f"[provider.{each}]\n"
        topology = topology.replace(heading, f"{heading}brokers = {brokers}\n")
    (tmp_path / "providers.toml").write_text(topology)
    options = (
        f"--set=a3:nic lan0.address={GATEWAY}",
        f"--set=a3:nic lan0.prefixes={SECOND_SERVER}/32",
        # On a busy machine a restart may take longer than the default.
        "--set=svcbrokerd.lost-after=30",
    )
    with Providers(tmp_path / "providers.toml", *options, checkout=checkout) as lab:
        lab.plug_second_server()
        eventually(lambda: [len(each[0]) for each in lab.books()] == [3, 3, 3], LONG)
        # This closes the short way, so beta holds a part too.
        lab.at_broker(api.Drain("c2"), "gamma")
        lab.at_broker(api.Send(NEAR))
        plan = lab.at_broker(api.Send(FAR)).plan
        assert tuple(each.provider for each in plan.parts) == PROVIDERS
        before = lab.books()
        assert [each[2] for *_, services in before for each in services] == 4 * ["active"]

        with (
            Steady(lab, tcp_port=80, rate=RATE) as far,
            Steady(lab, client=SECOND_CLIENT, server=SECOND_SERVER, tcp_port=80, rate=RATE) as near,
        ):
            for name in order:
                lab.upgrade(name)
                if name in PROVIDERS:
                    lab.await_books(before)
                if name == "alpha" and order is ORDER:
                    another = api.Send(replace(FAR, service="new", source="198.18.0.77/32"))
                    reply = lab._ask("alpha-broker", BrokerClient, another)
                    assert "alpha cannot encrypt the border" in reply.cause
                    assert (
                        "until a1 is upgraded"
                        in (lab.folder("alpha-broker") / "log/svcbrokerd.log").read_text()
                    )
            eventually(lambda: not lab.remarks(), LONG)
            lab.await_books(before)
            for intent in (NEAR, FAR):
                assert lab.at_broker(api.Send(intent)).outcome == "unchanged"
            # The ports that a hand edit opens here are closed by the far service's other PM.
            assert undoes_a_hand_edit(lab, "a1", "first") and undoes_a_hand_edit(lab, "c1", "last")
            for intent in (NEAR, FAR):
                assert lab.at_broker(api.Send(replace(intent, bandwidth=20))).outcome == "done"
            (shown,) = lab.at_platform("a1", uni.ShowRequest(service="far")).services
            assert [each.protection for each in shown.tunnels] == ["sealed", "open"]
        far.assert_flawless()
        near.assert_flawless()
        assert undoes_a_hand_edit(lab, "a1", "wall")
        assert {each.booked for books in lab.books()[1:] for each in books[1]} == {20}

        for intent in (NEAR, FAR):
            assert lab.at_broker(api.Delete(intent.service, intent.tenant)).outcome == "done"
        for platforms, links, services in lab.books():
            assert not links and not services
            for name, state, booked in platforms:
                assert (state, booked) == ("drained" if name == "c2" else "alive", 0)
                eventually(lambda: not lab.at_platform(name, uni.ListRequest()).services, LONG)  # noqa: B023
        for broker in (each for provider in PROVIDERS for each in lab.brokers(provider)):
            assert "Traceback" not in (lab.folder(broker) / "log/svcbrokerd.log").read_text()
