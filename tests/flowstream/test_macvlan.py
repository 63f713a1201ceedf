"""A macvlan device on an ingress's NIC is no way round the NIC's services."""

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Rig, mac, wall, with_interface

VIRTUAL_MAC = "00:00:5e:00:01:33"
MAKE = f"""ip link add vrrp.51 link eth0 address {VIRTUAL_MAC} up type macvlan mode private
    ip address add 10.0.0.254/32 dev vrrp.51"""


@pytest.fixture
def rig():
    with Rig(1) as rig:
        rig.head.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        assert rig.echoes(9) and rig.echoes(9, 6)
        yield rig


def arriving(rig, ports, to=VIRTUAL_MAC):
    """Those of the ports that a datagram reaches, in both families alike."""
    far, near = rig.server.tap("eth0"), rig.client.tap("eth1")
    for kind, family in ((IP, 4), (IPv6, 6)):
        header = kind(src=rig.client_address(family), dst=rig.server_address(family))
        near.send(*(Ether(src=mac(0, 1), dst=to) / header / UDP(dport=each) for each in ports))
    heard = [each[UDP].dport for each in far.heard(lambda each: UDP in each, 0.2)]
    assert all(heard.count(each) == 2 for each in heard)
    return sorted(set(heard))


@pytest.mark.parametrize("is_made_first", [True, False])
def test_the_nics_services_judge_what_comes_to_its_macvlan(rig, is_made_first):
    if is_made_first:
        rig.head.run(MAKE)
    generation = rig.set_up([wall("udp dst port 23")], only="udp dst port 20-29")
    if not is_made_first:
        rig.head.run(MAKE)
        rig.head.do(api.Health())
    assert arriving(rig, (22, 23, 80)) == [22, 80]
    rig.head.stop()
    assert arriving(rig, (22, 23, 80)) == [22, 80]
    rig.head.start()
    assert arriving(rig, (22, 23, 80)) == [22, 80]
    counted = rig.head.counters(generation)
    assert (counted["wall.dropped"], counted["forwarded"]) == (6, 6)
    rig.remove(generation)
    assert arriving(rig, (23,)) == [23]


def test_a_macvlans_own_services_come_first_and_the_nics_get_the_rest(rig):
    rig.head.run(MAKE)
    rig.set_up([wall("udp dst port 23 or udp dst port 24")], only="udp dst port 20-29")
    own = rig.design([wall("udp dst port 25")], only="udp dst port 24-25", service="2")
    rig.activate(rig.prepare(with_interface(own, 0, 0, nic="vrrp.51", address="10.0.0.254")))
    assert arriving(rig, (22, 23, 24, 25, 80)) == [22, 24, 80]
    assert arriving(rig, (22, 23, 24, 25, 80), to=mac(0, 2)) == [22, 25, 80]


def test_protect_covers_the_macvlan(rig):
    rig.head.stop()
    rig.head.start(protect=("eth0",))
    rig.set_up(only="udp dst port 22")
    rig.head.run(MAKE)
    rig.head.do(api.Health())
    assert arriving(rig, (22, 80)) == [22]


def test_a_macvlan_in_another_namespace_is_left_alone(rig):
    rig.set_up([wall("udp dst port 23")])
    rig.head.run(f"{MAKE}\nip link set vrrp.51 netns {rig.server.namespace} up")
    rig.head.do(api.Health())
    guest = rig.server.tap("vrrp.51")
    arriving(rig, (23,))
    assert len(guest.heard(lambda each: UDP in each, least=2)) == 2
