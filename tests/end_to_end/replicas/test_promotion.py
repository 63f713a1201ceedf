"""With the head dead, a promoted replica takes changes. The old head undoes none of them."""

import json
import time

import pytest

from flowlab.plan import CONTROL_NIC
from flowsig.client import Client
from flowsig.nslp import uni
from flowsig.runtime import settings
from tests.end_to_end.domain import LONG, UNI_PORT
from tests.end_to_end.probes import eventually
from tests.end_to_end.replicas.test_ends import PAIR, Redundant, assert_alive
from tests.lab import Lab

EDGE, EDGE2, DC = "192.0.2.11", "192.0.2.15", "192.0.2.13"
SERVICE = f"""
service = "office"
timeout = 8

[platform.edge]
address = "{EDGE}"
in = "lan0 10.10.0.2"
out = "wan0 10.10.1.1"

[platform.edge2]
address = "{EDGE2}"
in = "lan0 10.10.0.3"
out = "wan0 10.10.1.5"
standby-for = "edge"

[platform.dc]
address = "{DC}"
in = "wan0 10.10.1.2"
out = "lan0 10.10.3.1"

[pm.wall]
on = "edge"
type = "Firewall"
rules = ["deny tcp dst port PORT", "allow all"]
"""


def test_a_promoted_replica_takes_updates_and_the_old_head_undoes_none(tmp_path):
    file = tmp_path / "office.toml"
    file.write_text(SERVICE.replace("PORT", "23"))

    def apply(port):
        file.write_text(SERVICE.replace("PORT", str(port)))
        lab.exec("operator", "svcmgrd", "apply", file)

    def ask(address, request):
        own = settings.for_operator(lab.folder("operator") / "svcmgrd.conf")
        with Client(address, UNI_PORT, own) as client:
            return lab.call("operator", client.send, request)

    def shown(address):
        return ask(address, uni.ShowRequest(service="office")).services[0]

    def rules(address):
        return ask(address, uni.ReadRequest(service="office", pm="wall", handler="config")).text

    def events():
        return {each.kind for each in ask(EDGE2, uni.EventsRequest()).events}

    with Lab(file) as lab:
        apply(23)
        key = shown(EDGE).key
        refusal = lab.exec("edge2", "sigmgr", "promote", check=False)
        assert refusal.returncode == 1 and "edge still answers" in refusal.stderr
        eventually(lambda: shown(EDGE2).state is uni.State.ACTIVE, LONG)

        lab.exec("edge", "sigmgr", "stop", "--flush")
        eventually(lambda: "failover" in events(), LONG)
        assert "taken over from edge: 1" in lab.exec("edge2", "sigmgr", "promote").stdout
        apply(24)
        assert "port 24" in rules(EDGE2) and "promoted" in events()

        lab.exec("edge", "sigmgr", "start")
        eventually(lambda: shown(EDGE2).state is uni.State.ACTIVE, LONG)
        eventually(lambda: "port 24" in rules(EDGE), LONG)
        apply(25)
        assert "port 25" in rules(EDGE)
        found = {(e.key, e.generation, e.coordinator.name) for e in map(shown, (EDGE, EDGE2, DC))}
        assert found == {(key, 3, "edge2")}


@pytest.mark.long
def test_a_pair_is_changed_without_its_standby_and_then_without_its_head(tmp_path):
    def apply(port, **more):
        rules = f'rules = ["deny tcp dst port {port}", '
        done = lab.apply(text="timeout = 8\n" + lab.text.replace("rules = [", rules), **more)
        return done.stdout + done.stderr

    def is_active(port):
        shown = lab.exec("operator", "svcmgrd", "--json", "service-show", "office", check=False)
        return f"port {port}" in shown.stdout and '"degraded"' not in shown.stdout

    def is_in_step():
        (service,) = json.loads(lab.shown())["services"]
        return any(each.get("lag_ms") in range(100) for each in service["shares"])

    with Redundant(tmp_path, PAIR) as lab:
        apply(23)
        lab.await_pair("left")
        connection = lab.connect()

        lab.cut("right", CONTROL_NIC)
        assert "it could take over with the old rules" in apply(24, check=False)
        lab.exec("left", "sigmgr", "forget", "right")
        assert "right: it is left out for now" in apply(24)
        for _ in range(8):
            time.sleep(0.4)
            assert lab.floating("right") == set(), "a replica with the old rules carries traffic"
        assert_alive(connection)
        lab.mend("right")
        eventually(lambda: is_active(24) and is_in_step(), LONG)

        lab.cut("left")
        eventually(lambda: lab.floating("right"), LONG)
        lab.exec("right", "sigmgr", "promote")
        assert "generation 3" in apply(25)
        assert_alive(connection)
        lab.mend("left")
        eventually(lambda: is_active(25), LONG)
        lab.await_pair("left")
        assert_alive(connection)
