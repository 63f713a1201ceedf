"""A broker's replicas and moves, with real platforms and connections."""

import contextlib
import time

import pytest
from msgspec.structs import replace

from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent, WantedPm
from tests.end_to_end.probes import EXAMPLES, connect, eventually, svcmgrd
from tests.end_to_end.replicas.test_moves import steady
from tests.end_to_end.replicas.test_state import Connections
from tests.lab import CLIENT, SERVER, flowlab
from tests.svcbrokerd.test_domain import LONG, Provider

TOPOLOGY = """
version = 1
client = "a1"
server = "a5"
[provider.alpha]
platforms = ["a1", "a2", "a3", "a4", "a5"]
lans = [["a1", "a2", "a3", "a4"], ["a2", "a3", "a4", "a5"]]
"""
# The ends have room to forward, but not for these.
WALL = WantedPm("wall", "Firewall", "allow tcp dst port 8000, allow udp", cycles=2_000_000)
NAT = WantedPm("nat", "NAT", cycles=2_000_000)
# Other tests may hold the whole machine up for longer than three usual heartbeats.
OFFICE = Intent("office", "acme", CLIENT, SERVER, (WALL, NAT), heartbeat_ms=100)
LOST_AFTER = 4


class Domain(Provider):
    def service(self):
        (found,) = self.do(api.Show()).services
        return found

    def stages(self):
        route = self.service().plan.parts[0].route
        return [[each.platform for each in first.stage] for first in route]

    def await_state(self, state, cause=""):
        try:
            eventually(lambda: (now := self.service()).state == state and cause in now.cause, LONG)
        except AssertionError:
            raise AssertionError(f"not {state} ({cause}): {self.service()}") from None

    def shown(self):
        """Each try waits only briefly, as a platform that is cut off never answers."""
        request = uni.ShowRequest(service="office", timeout_ms=500)
        return eventually(lambda: self.at_head(request).services, LONG)[0]

    def await_rest(self):
        """Waits until each replica has the flows, and the earlier generation is gone."""

        def is_so():
            shown = self.shown()
            lags = [each.lag_ms for each in shown.shares if each.role == "standby"]
            return not (shown.cause or shown.pending) and all((e or 0) < 50 for e in lags)

        eventually(is_so, LONG)
        self.await_state("active")

    def carrying(self):
        return {each.platform for each in self.shown().shares if each.role == "carrying"}

    def booked(self):
        return {each.name for each in self.do(api.Show()).platforms if each.booked}


@contextlib.contextmanager
def domain(file, *options):
    common = "broker.load=0", f"alpha-broker:svcbrokerd.lost-after={LOST_AFTER}"
    with Domain(file, *(f"--set={each}" for each in (*common, *options))) as lab:
        count = sum(name[-1].isdigit() for name in lab.nodes)
        eventually(lambda: len(lab.do(api.Show()).platforms) == count, LONG)
        yield lab
        logs = (each for node in lab.nodes for each in lab.folder(node).glob("log/*.log"))
        _, _, traceback = "".join(each.read_text() for each in logs).partition("Traceback")
        assert not traceback, traceback[:4000]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    file = tmp_path_factory.mktemp("replicas") / "alpha.toml"
    file.write_text(TOPOLOGY)
    sizes = {"a1": 1e9, "a2": 90e9, "a3": 60e9, "a4": 30e9, "a5": 1e9}
    options = (f"{name}:broker.capacity={size:.0f}" for name, size in sizes.items())
    with domain(file, *options) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    flowlab("mend", shared.name)
    shared.do(api.Delete("office", "acme"))
    for each in shared.do(api.Show()).platforms:
        shared.do(api.Undrain(each.name))
    eventually(lambda: {e.state for e in shared.do(api.Show()).platforms} == {"alive"}, LONG)
    eventually(lambda: not (shared.booked() or shared.do(api.Show()).links), LONG)


@contextlib.contextmanager
def lossless(lab):
    """Checks every packet of a UDP flow, and 20 busy and 20 idle TCP connections."""
    with Connections(lab, SERVER, 40) as connections:
        idle, connections.pairs = connections.pairs[:20], connections.pairs[20:]
        assert idle[0][1].getpeername()[0] != CLIENT
        with steady(lab), connections.busy():
            yield
        connections.pairs += idle
        assert connections.alive() == 40


def test_a_drain_and_a_replica_more_lose_no_packet_and_no_connection(lab):
    lab.do(api.Send(OFFICE))
    assert lab.stages() == [["a1"], ["a2"], ["a5"]]
    with lossless(lab):
        lab.do(api.Drain("a2"))
        assert lab.stages()[1] == ["a3"]
        lab.do(api.Send(replace(OFFICE, replicas=2)))
        assert lab.stages()[1] == ["a3", "a4"] and lab.booked() == {"a1", "a3", "a4", "a5"}
        lab.await_rest()
        lab.do(api.Undrain("a2"))
        lab.do(api.Drain("a3"))
        assert lab.stages()[1] == ["a4", "a2"]
        lab.await_rest()
    text = lab.exec("operator", "svcmgrd", "broker-show").stdout
    assert "a1 > a4|a2 (wall, nat) > a5" in text
    assert lab.ask(api.Send(replace(OFFICE, replicas=3))).constraint == "replicas"


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"replica_mode": "active"}, {"encrypt": True}], ids=str)
def test_lost_replicas_are_replaced_and_no_connection_breaks(lab, more):
    wanted = replace(OFFICE, replicas=2, **more)
    lab.do(api.Send(wanted))
    lab.await_rest()
    assert lab.stages()[1] == ["a2", "a3"]
    with Connections(lab, SERVER, 20) as connections, connections.busy():
        time.sleep(0.3)
        flowlab("cut", lab.name, "a2")
        lab.await_state("degraded")
        eventually(lambda: "a2" not in lab.carrying(), LONG)
        with steady(lab):
            eventually(lambda: lab.stages()[1] == ["a3", "a4"], LONG)
            lab.await_state("active")
        time.sleep(0.5)
        flowlab("cut", lab.name, "a3")
        lab.await_state("degraded", "has 1 of its 2 replicas")
        assert lab.booked() == {"a1", "a4", "a5"}
        again = lab.do(api.Send(wanted))
        assert again.outcome == "unchanged" and "degraded" in again.remarks[0]
        with steady(lab):
            flowlab("mend", lab.name)
            lab.await_rest()
        assert lab.stages()[1][0] == "a4" and len(lab.stages()[1]) == 2


@pytest.mark.long
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_platform_that_still_forwards_keeps_its_services(lab, replicas):
    lab.do(api.Send(replace(OFFICE, replicas=replicas)))
    lab.await_rest()
    stages = lab.stages()
    with lossless(lab):
        lab.exec("a2", "sigmgr", "stop")
        try:
            lab.await_state("degraded", "a2 is lost, but still forwards")
            time.sleep(2)
            assert lab.stages() == stages
        finally:
            lab.exec("a2", "sigmgr", "start")
        lab.await_rest()


@pytest.mark.long
@pytest.mark.parametrize(("replicas", "after"), [(1, ["a3"]), (2, ["a3", "a4"])])
def test_a_silent_link_moves_a_service_with_its_connections(lab, replicas, after):
    lab.do(api.Send(replace(OFFICE, replicas=replicas)))
    lab.await_rest()
    with Connections(lab, SERVER, 20) as connections:
        time.sleep(0.3)
        flowlab("cut", lab.name, "a2", "net1", "net2")
        lab.await_state("degraded", "answers no probe")
        eventually(lambda: lab.stages()[1] == after, LONG)
        lab.await_rest()
        assert connections.alive() == 20
    wider = api.Propose(replace(OFFICE, service="x", replicas=3))
    assert "no probe is answered between a1 and a2" in lab.ask(wider).cause
    flowlab("mend", lab.name)
    eventually(lambda: lab.ask(wider).ok, LONG)


@pytest.mark.long
def test_a_drain_without_a_spare_leaves_the_traffic_to_the_replicas(lab):
    lab.do(api.Send(replace(OFFICE, replicas=3)))
    lab.await_rest()
    with lossless(lab):
        assert "other replicas have the traffic" in lab.do(api.Drain("a2")).remarks[0]
        assert "a2" not in lab.carrying()
        assert lab.do(api.Undrain("a2")).remarks == ()
        eventually(lambda: "a2" in lab.carrying(), LONG)


@pytest.mark.long
def test_a_drain_empties_a_stopped_platform(lab):
    lab.do(api.Send(OFFICE))
    lab.await_rest()
    lab.exec("a2", "sigmgr", "stop")
    try:
        lab.await_state("degraded", "still forwards")
        lab.do(api.Drain("a2"))
        assert lab.stages()[1] == ["a3"] and connect(lab, SERVER, 8000, wait=LONG)
    finally:
        lab.exec("a2", "sigmgr", "start")


@pytest.mark.long
def test_a_broker_without_its_store_takes_the_replicas_back(lab):
    wanted = replace(OFFICE, replicas=2)
    lab.do(api.Send(wanted))
    before, generation = lab.stages(), lab.shown().generation
    lab.exec("alpha-broker", "svcbrokerd", "stop")
    for each in (lab.folder("alpha-broker") / "state").glob("broker.db*"):
        each.unlink()
    lab.exec("alpha-broker", "svcbrokerd", "start")
    eventually(lambda: lab.do(api.Show()).services, LONG)
    lab.await_state("active")
    assert (lab.stages(), lab.service().intent) == (before, wanted)
    assert lab.booked() == {"a1", "a2", "a3", "a5"} and lab.shown().generation == generation


@pytest.mark.long
def test_the_example_outlives_a_host_of_each_stage(tmp_path):
    file = tmp_path / "office.toml"
    file.write_text("heartbeat = '100ms'\n" + (EXAMPLES / "broker-replicas.toml").read_text())
    tenant = "alpha-broker:tenant acme.prefixes=198.18.0.0/24"
    with domain(EXAMPLES / "redundant-domain.toml", tenant) as lab:
        own = Intent("own", "acme", CLIENT, SERVER, (WantedPm("nat", "NAT"),), heartbeat_ms=100)
        reply = lab.ask(api.Send(own), lab.settings(folder=lab.tenant_folder("acme")))
        assert reply.ok, reply
        assert [len(each) for each in lab.stages()] == [2, 1, 2]
        eventually(lambda: connect(lab, SERVER, 81, wait=1), LONG)
        lab.do(api.Delete("own", "acme"))

        lines = f"apply {file}", f"plan {file}", "export office", f"export {file}"
        _, planned, running, written = svcmgrd(lab, text="\n".join(lines))
        assert not planned["differences"] and running["text"] == written["text"]
        assert "replicas = 2" in running["text"] and "100ms" in running["text"]
        stages = lab.stages()
        assert (stages[0], stages[2]) == (["edge1", "edge2"], ["dc1", "dc2"])
        lab.await_rest()
        eventually(lambda: connect(lab, SERVER, 80, wait=1), LONG)
        with Connections(lab, SERVER, 20) as connections, connections.busy():
            assert connections.pairs[0][1].getpeername()[0] == "100.127.0.2"
            with steady(lab):
                for request in (api.Drain("edge1"), api.Undrain("edge1")):
                    lab.do(request)
            for name in ("dc1", "edge1"):
                lab.await_rest()
                time.sleep(2)
                flowlab("cut", lab.name, name)
                lab.await_state("degraded", f"{name}{',' * (name == 'edge1')} is lost")
                connections.open(2)
                assert lab.stages() == stages
                if name == "dc1":
                    flowlab("cut", lab.name, stages[1][0])
                    eventually(lambda: stages[1][0] not in lab.stages()[1], LONG)  # noqa: B023
                    stages = lab.stages()
                    assert len(stages[1]) == 2
                flowlab("mend", lab.name)
            lab.await_rest()
