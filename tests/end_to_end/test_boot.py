"""With forwarding on and no `protect`, what a stored service would take never passes unjudged."""

import socket

import pytest

from tests.end_to_end.domain import Domain, deletion, route, setup
from tests.end_to_end.probes import eventually
from tests.end_to_end.steady import Steady
from tests.lab import CLIENT, CLIENT6, SERVER, SERVER6

FORWARDING = ("net.ipv4.conf.all.forwarding=1", "net.ipv6.conf.all.forwarding=1")
TAKEN = "udp dst port 69 or udp dst port 7000 or udp dst port 7"


@pytest.fixture(scope="module")
def lab():
    with Domain(platforms=("edge",)) as lab:
        lab.exec("edge", "sysctl", "-w", *FORWARDING)
        yield lab


def passes(lab, port):
    with (
        lab.socket("server", kind=socket.SOCK_DGRAM, timeout=0.3) as server,
        lab.socket("client", kind=socket.SOCK_DGRAM) as client,
    ):
        server.bind((SERVER, port))
        client.bind((CLIENT, 0))
        client.sendto(b"?", (SERVER, port))
        try:
            return server.recv(9) == b"?"
        except TimeoutError:
            return False


def test_nothing_forbidden_passes_through_a_reboot_and_a_new_nic(lab):
    lab.do(setup(0, route(names=("edge",), admits="")))
    with Steady(lab) as four, Steady(lab, client=CLIENT6, server=SERVER6) as six:
        lab.reboot("edge")
        lab.await_traffic([0])
        lab.kill("edge")
        lab.delete_nic("edge", "eth0")
        lab.make_nic_again("edge", "eth0")
        lab.sigmgr("edge", "start")
        lab.await_traffic([0])
    for way in (four.forward, four.back, six.forward, six.back):
        assert way.forbidden == 0 < way.lost < way.sent, (str(four), str(six))
    lab.do(deletion())
    eventually(lambda: passes(lab, 69))
    eventually(lambda: not lab.exec("edge", "nft", "list", "tables").stdout)


def test_the_stored_services_forward_when_the_start_returns(lab):
    # So many rules take a while to compile.
    rules = "".join(f"deny udp dst port {n}, " for n in range(7000, 12000, 3)) + "allow all"
    lab.do(setup(0, route(names=("edge",), admits=TAKEN, pms={"edge": [("Firewall", rules)]})))
    lab.sigmgr("edge", "stop", "--flush")
    lab.sigmgr("edge", "start")
    assert passes(lab, 69) and not passes(lab, 7000)
    lab.do(deletion())


def test_a_service_that_cannot_be_loaded_holds_back_its_own_traffic_and_no_other(lab):
    lab.do(
        setup(0, route(names=("edge",), admits=TAKEN, pms={"edge": [("Firewall", "udp port 69")]}))
    )
    lab.sigmgr("edge", "stop", "--flush")
    assert passes(lab, 69)
    # What a boot does, with no daemon yet.
    lab.exec("edge", "flowstream", "--protect")
    assert [passes(lab, each) for each in (69, 7000, 70)] == [False, False, True]
    lab.exec("edge", "ip", "link", "set", "eth1", "down")
    lab.exec("edge", "ip", "link", "set", "eth1", "name", "renamed")
    lab.exec("edge", "ip", "link", "set", "renamed", "up")
    lab.exec("edge", "ip", "route", "replace", SERVER, "dev", "renamed")
    lab.sigmgr("edge", "start")
    eventually(lambda: "eth1" in lab.services()["s0"].cause)
    # The rules come back, so signald has asked for them.
    lab.exec("edge", "nft", "flush", "ruleset")
    eventually(lambda: "flowsig-stored" in lab.exec("edge", "nft", "list", "tables").stdout)
    eventually(lambda: passes(lab, 70))
    assert not passes(lab, 69)
    lab.do(deletion())
    eventually(lambda: passes(lab, 69))
