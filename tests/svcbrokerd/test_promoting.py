"""Brokers on a real etcd have a replica of a lost head promoted."""

import re

import pytest
from msgspec.structs import replace

from flowsig.client import Client
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from tests.end_to_end.probes import connect, eventually
from tests.lab import SERVER, flowlab
from tests.svcbrokerd.test_domain import BROKERS, LONG
from tests.svcbrokerd.test_replicas import LOST_AFTER, OFFICE, WALL, Domain

TOPOLOGY = """
version = 1
client = ["edge1", "edge2", "edge3"]
server = "dc1"
[provider.alpha]
platforms = ["edge1", "edge2", "edge3", "dc1"]
lans = [["edge1", "edge2", "edge3", "dc1"]]
brokers = 3
"""
EDGE1, EDGE2, EDGE3, DC1 = (f"10.1.0.{each}" for each in range(1, 5))
BY_HAND = f"""
service = "byhand"
filter = "udp dst port 9"
timeout = 8
[platform]
edge1 = {{ address = "{EDGE1}", in = "IN1", out = "OUT1" }}
edge3 = {{ address = "{EDGE3}", in = "IN3", out = "OUT3", standby-for = "edge1" }}
[pm.wall]
on = "edge1"
type = "Firewall"
rules = ["deny udp src port PORT", "allow all"]
"""


def denying(port):
    wall = replace(WALL, config=f"deny tcp dst port {port}, allow all")
    return replace(OFFICE, chain=(wall,), only="tcp")


@pytest.mark.long
def test_one_broker_promotes_one_replica_and_the_old_head_undoes_nothing(tmp_path):
    topology, file = tmp_path / "alpha.toml", tmp_path / "byhand.toml"
    topology.write_text(TOPOLOGY)

    def ask(address, request):
        with Client(address, 50001, lab.settings()) as client:
            return lab.call("operator", client.send, request)

    def shown(address):
        return {e.key.service: e for e in ask(address, uni.ListRequest(with_routes=True)).services}

    def coordinators(address):
        return {name: e.coordinator and e.coordinator.name for name, e in shown(address).items()}

    def apply(port):
        text = BY_HAND.replace("PORT", str(port))
        for number, (inner, outer) in nics.items():
            text = text.replace(f"IN{number}", inner).replace(f"OUT{number}", outer)
        file.write_text(text)
        lab.exec("operator", "svcmgrd", "apply", file)

    options = (f"--set={each}:svcbrokerd.lost-after={LOST_AFTER}" for each in BROKERS)
    with Domain(topology, "--set=broker.load=0", *options) as lab:
        lab.await_platforms()
        lab.do(api.Send(denying(23)))
        assert lab.stages() == [["edge1", "edge2", "edge3"], ["dc1"]]
        nics = {
            each.platform.name[-1]: [f"{e.nic} {e.address}" for e in each.interfaces]
            for each in shown(EDGE1)["office"].fpr.all_fpros
            if each.platform.name != "dc1"
        }
        apply(1)
        eventually(lambda: connect(lab, SERVER, 80, wait=1), LONG)

        flowlab("cut", lab.name, "edge1")
        # Only the third is a replica of both.
        heirs = {"office": "edge2", "byhand": "edge3"}
        eventually(lambda: coordinators(EDGE3) == heirs, LONG)
        lab.await_state("degraded", "edge1 is lost")
        eventually(lambda: "take no changes" not in lab.service().cause, LONG)
        eventually(lambda: connect(lab, SERVER, 80, wait=1), LONG)
        eventually(lambda: lab.ask(api.Send(denying(80))).ok, LONG)
        apply(2)
        assert not connect(lab, SERVER, 80, wait=1)

        flowlab("mend", lab.name)
        lab.await_state("active")

        def has_followed():
            own, theirs = shown(EDGE1), shown(EDGE3)
            return all(name in own and own[name].fpr == theirs[name].fpr for name in heirs)

        eventually(lambda: has_followed() and coordinators(EDGE1) == heirs, LONG)
        assert {each.generation for each in shown(EDGE1).values()} == {2}
        assert not connect(lab, SERVER, 80, wait=1)
        promoted = re.findall(r"(\w+) is promoted in the place of edge1", lab.logs())
        assert sorted(promoted) == ["edge2", "edge3"]
        logs = [(lab.folder(each) / "log/svcbrokerd.log").read_text() for each in BROKERS]
        assert sum("is promoted" in each for each in logs) == 1

        flowlab("cut", lab.name, "edge2")
        eventually(lambda: coordinators(EDGE3)["office"] == "edge1", LONG)
        eventually(lambda: lab.ask(api.Delete("office", "acme")).ok, LONG)
        flowlab("mend", lab.name)
        eventually(lambda: not (lab.do(api.Show()).services or lab.booked()), LONG)
        eventually(lambda: not any("office" in shown(e) for e in (EDGE1, EDGE2, EDGE3, DC1)), LONG)
        assert "Traceback" not in lab.logs()
