"""Active replicas of a head and a tail, behind routers that spread flows by ECMP."""

import contextlib
import json
import socket
import time

import pytest

from tests.end_to_end.probes import eventually
from tests.end_to_end.replicas.test_beside import CLIENTS, Datagrams
from tests.end_to_end.replicas.test_ends import (
    BGP,
    CALM,
    CHAIN,
    CLAIMED,
    INSIDE,
    OUTSIDE,
    PAIR,
    PATIENCE,
    Redundant,
    assert_alive,
    nat,
)
from tests.end_to_end.replicas.test_state import PORT, Connections
from tests.lab import CLIENT, SERVER, SERVER6

WALL = f"""
[pm.wall]
type = "Firewall"
rules = ["allow tcp dst port 80 and syn", "allow dst port {PORT}"]
"""
THIRD = """
[platform.third]
address = "192.0.2.13"
in  = "lan0 10.10.0.4"
out = "wan0 10.10.1.4"
beside = "left"
"""
ROUTED = BGP.partition("[pm.")[0].replace("standby-for", "beside")
ROUTED = ROUTED.replace('"198.18.0.0/16"', f'["198.18.0.0/16", "{CLAIMED}/32"]')
TWO, THREE = ("left", "right"), ("left", "right", "third")
PMS = {"firewall": WALL, "nat": WALL + nat(CLAIMED)}
CLAIMS = (f"--set=flowstream.claim-addresses={CLAIMED}", "--set=flowstream.claim-ports=20000-29999")
BRISK = "heartbeat = '60ms'\n"
"""The replicas disagree for a heartbeat after each change, and no datagram may be lost."""


class Active(Redundant):
    def __init__(self, *arguments):
        super().__init__(*arguments, heartbeat=BRISK)

    def __enter__(self):
        super().__enter__()
        self.exec("client", "ip", "route", "add", "local", "198.18.0.0/20", "dev", "lo")
        return self

    def shares(self):
        (service,) = json.loads(self.shown())["services"]
        return {each["platform"]: each for each in service["shares"]}

    def counted(self, name):
        return eventually(lambda: self.shares()[name].get("counters"), PATIENCE)

    def await_carrying(self, names):
        def carrying():
            return {name for name, each in self.shares().items() if each["role"] == "carrying"}

        eventually(lambda: carrying() == set(names), PATIENCE)

    def await_spread(self, names):
        """Until the routers on both sides have a next hop for just these replicas."""
        last = {str(2 + THREE.index(each)) for each in names}

        def next_hops(node, address):
            command = ("ip", "-json", "route", "get", "fibmatch", address)
            (route,) = json.loads(self.exec(node, *command, check=False).stdout or "[{}]")
            return {each.get("gateway", "-")[-1] for each in route.get("nexthops", [route])}

        ways = ("client", SERVER), ("server", CLIENT), ("server", CLAIMED)
        eventually(lambda: all(next_hops(*each) == last for each in ways), PATIENCE)

    def run_on(self, names, pms, heartbeat=BRISK):
        text = self.text.replace(BRISK, heartbeat)
        self.apply(pms, text if "third" in names else text.replace(THIRD, ""))
        self.await_spread(names)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Active(tmp_path_factory.mktemp("active"), ROUTED + THIRD, *CLAIMS) as made:
        yield made


def assert_spread(lab, names, count):
    """Each datagram is answered at once, so its answer would overtake replicated state."""
    with Datagrams(lab) as flows:
        before = [lab.counted(name) for name in names]
        for _ in range(count):
            flows.open().close()
    for name, earlier in zip(names, before, strict=True):
        now = lab.counted(name)
        there, back = (now[way] - earlier[way] for way in ("forwarded", "returned"))
        print(name, there)
        assert there == back == pytest.approx(count / len(names), rel=0.1)


@pytest.mark.parametrize("case", [pytest.param("firewall", marks=pytest.mark.long), "nat"])
def test_flows_spread_and_each_replica_sees_both_ways(lab, case):
    lab.run_on(THREE, PMS[case], CALM)
    assert_spread(lab, THREE, 1000)
    with Connections(lab, SERVER, 30) as streams:
        assert streams.alive() == 30
    with pytest.raises(TimeoutError):
        lab.socket("client", timeout=0.2).connect((SERVER, 23))


def test_a_pm_whose_flows_have_no_owner_is_refused(lab):
    assert "PM hub works on whole frames" in lab.refusal('[pm.hub]\ntype = "Bridge"\n')


@pytest.mark.long
def test_replies_of_a_settled_firewall_go_straight_to_their_owner(lab):
    lab.run_on(THREE, WALL)
    with Datagrams(lab) as flows:
        server = flows._server
        server.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 3)

        def needs_one_handover_at_most():
            with contextlib.suppress(TimeoutError):
                return [flows.open().close() for _ in range(200)]

        eventually(needs_one_handover_at_most, PATIENCE)


@pytest.mark.long
@pytest.mark.parametrize("case", PMS)
def test_from_two_to_three_and_back_no_flow_breaks(lab, case):
    lab.run_on(TWO, PMS[case])
    with Datagrams(lab) as flows, Connections(lab, SERVER, 20) as streams:
        with flows.opening(), streams.busy():
            lab.run_on(THREE, PMS[case])
            eventually(lambda: lab.counted("third")["returned"] > 500, PATIENCE)
            streams.open(20)
            lab.run_on(TWO, PMS[case])
            streams.open(20)
            time.sleep(1)
        flows.use_all()
        assert streams.alive() == 60


@pytest.mark.long
def test_a_restart_and_a_drain_lose_no_packet(lab):
    lab.run_on(TWO, PMS["nat"])
    with Datagrams(lab) as flows:
        with flows.opening():
            for name in TWO:
                lab.exec(name, "sigmgr", "restart")
            eventually(lambda: "degraded" not in lab.shown(), PATIENCE)
            lab.exec("right", "svcmgrd", "platform-drain", "right")
            lab.await_spread(["left"])
            lab.exec("right", "svcmgrd", "platform-undrain", "right")
            lab.await_spread(TWO)
        flows.use_all()


@pytest.mark.long
@pytest.mark.parametrize("case", ["nat", "nat wan0", "firewall lan0"])
def test_cutting_either_replica_breaks_no_connection(tmp_path, case):
    pms, *nics = case.split()
    # Each has its own lab, as a link that fails again and again is held down for long.
    with Active(tmp_path, ROUTED, *CLAIMS) as lab:
        lab.run_on(TWO, PMS[pms])
        _cut_in_turn(lab, nics)


def _cut_in_turn(lab, nics):
    with Datagrams(lab) as flows, Connections(lab, SERVER, 20) as streams:
        for lost, left in (TWO, TWO[::-1]):
            for _ in range(50):
                flows.open()
            with streams.busy():
                time.sleep(0.2)
                lab.cut(lost, *nics)
                lab.await_spread([left])
            flows.use_all()
            with flows.opening(), streams.busy():
                lab.mend(lost)
                lab.await_spread(TWO)
        flows.use_all()
        assert streams.alive() == 20


def _assert_fragments_and_ip6_are_handed_over(pair):
    server = pair.socket("server", socket.AF_INET6, socket.SOCK_DGRAM, timeout=PATIENCE)
    server.bind(("::", PORT))
    clients6 = [f"fd00:18::1:{each}" for each in range(16)]
    for each in clients6:
        pair.exec("client", "ip", "address", "add", each, "dev", "eth0", "nodad")
    ways = (socket.AF_INET, CLIENTS[:16], SERVER), (socket.AF_INET6, clients6, SERVER6)
    for family, clients, target in ways:
        before = pair.counted("right")
        for each in clients:
            near = pair.socket("client", family, socket.SOCK_DGRAM, timeout=PATIENCE)
            near.bind((each, 0))
            near.sendto(bytes(4000), (target, PORT))
            server.sendto(*server.recvfrom(5000))
            assert len(near.recv(5000)) == 4000
        now = pair.counted("right")
        there, back = (now[way] - before[way] for way in ("forwarded", "returned"))
        assert 0 < there == back < 3 * len(clients)


@pytest.mark.long
@pytest.mark.parametrize("xdp_nics", ["", "lan0 wan0"])
def test_one_of_an_active_pair_holds_the_floating_addresses(tmp_path, xdp_nics):
    text = PAIR.partition("[pm.")[0].replace("standby-for", "beside") + WALL
    with Active(tmp_path, text, f"--set=flowstream.xdp-nics={xdp_nics}") as pair:
        pair.apply()
        pair.await_carrying(TWO)
        pair.await_pair("left")
        assert_spread(pair, TWO, len(CLIENTS))
        _assert_fragments_and_ip6_are_handed_over(pair)
        connections = pair.connect(SERVER), pair.connect(SERVER6)
        pair.cut("left")
        pair.await_holders(right=INSIDE | OUTSIDE)
        assert_alive(*connections)
        pair.mend("left")
        pair.await_pair("left")
        assert_alive(*connections)


@pytest.mark.long
def test_every_stage_of_a_chain_may_be_active(tmp_path):
    text = CHAIN.partition("[pm.")[0].replace("standby-for", "beside")
    text += f'{WALL}on = "edge"\n{nat(CLAIMED)}on = "dc"\n'
    with Active(tmp_path, text, *CLAIMS) as chain:
        chain.apply()
        chain.await_carrying(chain.platforms)
        chain.await_holders(edge={"10.10.0.1"}, dc={"10.10.1.1"})
        for stage in ("edge", "core", "dc"):
            assert_spread(chain, (stage, f"{stage}2"), len(CLIENTS))
        with Connections(chain, SERVER, 20) as streams:
            for node in ("edge", "dc", "edge2", "dc2"):
                with streams.busy():
                    time.sleep(0.2)
                    chain.cut(node)
                    assert_alive(chain.connect())
                    chain.mend(node)
                    chain.await_carrying(chain.platforms)
            assert streams.alive() == 20
