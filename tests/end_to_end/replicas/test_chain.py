"""A stage with two replicas goes on when a host or a link fails silently."""

import time

import pytest
from msgspec.structs import replace

from flowsig.nslp.model import Standby
from tests.end_to_end.domain import GUARD, LONG, PLATFORMS, Domain, route, setup
from tests.end_to_end.probes import eventually, kernel_entries
from tests.end_to_end.steady import Steady
from tests.lab import SERVER, flowlab

RATE = 1000


def redundant(rule=GUARD, is_active=False, admits=None, **fields):
    pms = dict.fromkeys(("core", "spare"), (("Firewall", rule),))
    spare = replace(route(names=("edge", "spare", "dc"), pms=pms).fpros[1], actions=())
    fpr = route(pms=pms, admits=admits)
    return replace(fpr, standbys=(Standby("core", spare, is_active),), **fields)


@pytest.fixture(scope="module")
def shared():
    with Domain(platforms=tuple(PLATFORMS)) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    flowlab("mend", shared.name)
    shared.clear()


def having(lab, role):
    return {each.platform for each in lab.shown().shares if each.role == role} - {"edge", "dc"}


def await_carrying(lab, *names):
    eventually(lambda: having(lab, "carrying") == set(names), LONG)


def assert_goes_on(traffic):
    for way in (traffic.forward, traffic.back):
        assert (way.forbidden, way.duplicated, way.tcp_fault) == (0, 0, ""), str(traffic)
        assert way.lost < way.sent / 2 and (way.last_missing or 0) < way.sent - 10, str(traffic)


@pytest.mark.parametrize(
    "encrypt", [False, pytest.param(True, marks=pytest.mark.long)], ids=["sealed", "encrypted"]
)
def test_each_replica_may_fail_in_turn(lab, encrypt):
    before = kernel_entries(lab, "spare")
    first = lab.do(setup(fpr=redundant(encrypt=encrypt))).generation
    await_carrying(lab, "core")
    with Steady(lab, rate=RATE, tcp_port=80) as traffic:
        # The head cannot see the first of these links itself.
        flowlab("cut", lab.name, "core", "eth1")
        await_carrying(lab, "spare")
        eventually(lambda: "core: its tunnel to dc" in lab.shown().cause, LONG)
        flowlab("mend", lab.name)
        flowlab("cut", lab.name, "spare", "eth0", "eth1")
        await_carrying(lab, "core")
        time.sleep(0.3)
    assert_goes_on(traffic)
    assert lab.shown().generation == first
    flowlab("mend", lab.name)
    lab.clear()
    eventually(lambda: kernel_entries(lab, "spare").items() - before.items() == set(), LONG)


def test_a_stopped_daemon_or_a_cut_control_network_moves_nothing(lab):
    lab.do(setup(fpr=redundant()))
    await_carrying(lab, "core")
    with Steady(lab, rate=RATE, tcp_port=80) as traffic:
        with lab.frozen("core", "flowstream"), lab.frozen("edge", "flowstream"):
            time.sleep(0.3)
        flowlab("cut", lab.name, "core", "ctl0")
        lab.sigmgr("core", "restart")
        refused = lab.ask(setup(fpr=redundant("udp port 69 or 70"), timeout_ms=1500))
        assert (refused.outcome, refused.platform) == ("refused", "core")
    traffic.assert_flawless()
    assert lab.counted("spare")["forwarded"] == 0


def test_an_update_goes_on_without_a_dead_replica_which_gets_it_later(lab):
    lab.do(setup(fpr=redundant("udp port 70")))
    flowlab("cut", lab.name, "core")
    await_carrying(lab, "spare")
    reply = lab.do(setup(fpr=redundant()))
    assert [each.platform for each in reply.remarks if "left out" in each.text] == ["core"]
    assert having(lab, "absent") == {"core"}
    with Steady(lab, rate=RATE, tcp_port=80) as traffic:
        flowlab("mend", lab.name)
        await_carrying(lab, "core")
        time.sleep(0.3)
    traffic.assert_flawless()
    assert lab.shown().generation == reply.generation


def test_active_replicas_share_the_clients_and_each_sees_both_ways(lab):
    lab.own("client", "198.18.4.0/22")
    lab.do(setup(fpr=redundant(is_active=True, admits="src net 198.18.4.0/22")))
    await_carrying(lab, "core", "spare")
    time.sleep(0.2)
    server = lab.socket("server", kind=2)
    server.bind((SERVER, 7001))
    for number in range(1000):
        with lab.socket("client", kind=2) as client:
            client.bind((f"198.18.{4 + number // 250}.{1 + number % 250}", 0))
            client.sendto(b"?", server.getsockname())
            server.sendto(*server.recvfrom(10))
            assert client.recv(10) == b"?"
    for counts in map(lab.counted, ("core", "spare")):
        assert 450 <= counts["forwarded"] == counts["returned"] <= 550


def test_without_a_replica_a_silent_tunnel_degrades_the_service(lab):
    lab.do(setup())
    flowlab("cut", lab.name, "dc", "eth0")
    link = "core: its tunnel to dc (10.10.1.2 to 10.10.2.1 on eth1) answers no probe"
    eventually(lambda: link in lab.shown().cause, LONG)
    assert link in lab.exec("operator", "svcmgrd", "why", "s0", "22", check=False).stdout
    flowlab("mend", lab.name)
    lab.await_services([0])
