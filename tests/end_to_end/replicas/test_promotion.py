"""With the head dead, a promoted replica takes changes. The old head undoes none of them."""

from flowsig.client import Client
from flowsig.nslp import uni
from flowsig.runtime import settings
from tests.end_to_end.domain import LONG, UNI_PORT
from tests.end_to_end.probes import eventually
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
