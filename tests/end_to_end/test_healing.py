"""Daemons die, platforms reboot and links fail; services go on, or come back by themselves."""

import time

import pytest

from flowsig.nslp import uni
from tests.end_to_end.domain import LONG, ROUTE, Domain, deletion, setup
from tests.end_to_end.probes import eventually, kernel_entries
from tests.end_to_end.steady import Steady

HUNDRED = range(100)
DAEMONS = ("signald", "transportd", "flowstream")


@pytest.fixture(scope="module")
def shared():
    with Domain() as lab:
        lab.empty = {name: kernel_entries(lab, name) for name in ROUTE}
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def test_kill_9_of_every_daemon_loses_no_packet(lab):
    lab.do(*map(setup, range(10)))
    lab.await_services(range(10))
    with Steady(lab, tcp_port=80) as traffic:
        for daemon in DAEMONS:
            for node in ROUTE:
                lab.kill(node, daemon)
            lab.await_services(range(10))
        # With the supervisors dead too, nothing at all runs on the platforms.
        for node in ROUTE:
            lab.kill(node)
        time.sleep(0.5)
        assert [lab.pids(node) for node in ROUTE] == [{}] * 3
        for starting in [lab.popen(node, "sigmgr", "start") for node in ROUTE]:
            assert starting.wait(LONG) == 0
        lab.await_services(range(10))
    print(traffic)
    traffic.assert_flawless()
    lab.do(*map(deletion, range(10)))
    assert lab.carried(range(10)) == set()
    assert {name: kernel_entries(lab, name) for name in ROUTE} == lab.empty


@pytest.mark.long
def test_100_services_come_back_after_reboots(lab):
    lab.do(*map(setup, HUNDRED))
    lab.await_services(HUNDRED)
    with Steady(lab) as traffic:
        for nodes in (*ROUTE, "--all"):
            lab.reboot(nodes)
            lab.await_traffic(HUNDRED)
        lab.await_services(HUNDRED)
        lab.kill("edge")
        for node in ROUTE[1:]:
            lab.reboot(node)
            lab.await_traffic(HUNDRED)
    for way in (traffic.forward, traffic.back):
        assert way.lost > 0, "the reboots were real"
        assert (way.forbidden, way.duplicated) == (0, 0)
    lab.sigmgr("edge", "start")
    lab.await_services(HUNDRED)


def degraded(lab, number=0):
    def cause():
        service = lab.services()[f"s{number}"]
        return service.state is uni.State.DEGRADED and service.cause

    return eventually(cause, LONG)


@pytest.mark.parametrize(("node", "nic"), [("edge", "eth0"), ("core", "eth1"), ("dc", "eth1")])
def test_a_nic_that_is_deleted_and_made_again(lab, node, nic):
    lab.do(setup())
    lab.delete_nic(node, nic)
    try:
        cause = degraded(lab)
    finally:
        lab.make_nic_again(node, nic)
    assert node in cause and nic in cause
    lab.await_traffic([0])
    lab.await_services([0])


@pytest.mark.parametrize(("nic", "named"), [("eth1", "eth1"), ("ctl0", "to core is down")])
def test_a_link_that_goes_down_degrades_the_service(lab, nic, named):
    lab.do(setup())
    lab.await_services([0])
    lab.set_link("core", nic, up=False)
    try:
        assert named in degraded(lab)
        shown = lab.exec("operator", "svcmgrd", "service-show", "s0").stdout
        assert "degraded" in shown and named in shown
        assert lab.carried([0]) == ({0} if nic == "ctl0" else set()), "silence removes nothing"
    finally:
        lab.set_link("core", nic, up=True)
    lab.await_services([0])
    lab.await_traffic([0])


def test_a_deletion_while_the_middle_is_down(lab):
    lab.do(setup())
    lab.await_services([0])
    lab.kill("core")
    assert lab.do(deletion()).pending == ("core",)
    assert lab.services("dc") == {}
    assert kernel_entries(lab, "dc") == lab.empty["dc"]
    assert kernel_entries(lab, "core") != lab.empty["core"]
    shown = lab.exec("operator", "svcmgrd", "service-show", "s0").stdout
    assert shown.splitlines()[1].split()[3:] == ["deleting", "0", "core"]
    # The head must remember it on its disk, too.
    lab.kill("edge", "signald")
    lab.sigmgr("core", "start")
    lab.await_services([])
    assert kernel_entries(lab, "core") == lab.empty["core"]
