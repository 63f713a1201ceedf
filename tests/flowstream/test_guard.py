"""Where no dispatcher stands, a forwarding host drops just what a service would take."""

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import ICMPv6DestUnreach, IPv6, IPv6ExtHdrFragment, fragment6
from scapy.layers.l2 import Ether

from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Rig, mac, wait_until, wall
from tests.flowstream.test_macvlan import MAKE, arriving

NIC_MAC = mac(0, 2)


@pytest.fixture
def rig():
    with Rig(1) as rig:
        rig.head.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        assert rig.echoes(9) and rig.echoes(9, 6)
        yield rig


def tables(rig):
    return rig.head.run("nft list tables").split()[2::3]


def test_the_rules_match_what_a_dispatcher_would_take(rig, family):
    client, server = rig.client_address(family), rig.server_address(family)
    stranger, ip = ("10.0.0.77", IP) if family == 4 else ("fd00:a0::77", IPv6)
    taken = [f"udp and src host {client} and dst port {each}" for each in ("0", "20-29", "65535")]
    taken += [f"udp and src net {each} and dst port 53" for each in ("10.0.0.0/28", "10.0.0.0/30")]
    taken += [f"udp and src host {each} and dst port 53" for each in ("fd00:a0::1", "fd00:a0::9")]
    rig.head.do(api.Guard((api.Awaited("eth0", tuple(taken), False),)))

    def error(source, quoted):
        kind = ICMP(type=3, code=3) if family == 4 else ICMPv6DestUnreach()
        return ip(src=stranger, dst=server) / kind / ip(src=server, dst=source) / quoted

    def later(source):
        if family == 4:
            return fragment(IP(src=source, dst=server) / UDP(dport=22) / bytes(2000), 1200)[1]
        whole = IPv6(src=source, dst=server) / IPv6ExtHdrFragment() / UDP(dport=22) / bytes(2000)
        return fragment6(whole, 1280)[1]

    own = ip(src=client, dst=server)
    held = [own / UDP(sport=5, dport=each) for each in (0, 20, 29, 53, 65535)]
    held += [later(client), error(client, UDP(sport=22, dport=5))]
    passed = [own / UDP(sport=22, dport=each) for each in (1, 19, 30, 65534)]
    passed += [own / TCP(dport=22), ip(src=stranger, dst=server) / UDP(dport=22), later(stranger)]
    passed += [error(client, UDP(sport=5, dport=22)), error(stranger, UDP(sport=22, dport=5))]
    far = rig.server.tap("eth0")
    rig.client.tap("eth1").send(*(rig.forward_frame() / each for each in held + passed))
    heard = far.heard(
        lambda each: ip in each and each[ip].src in (client, stranger), least=len(passed)
    )
    assert [bytes(each[ip].payload) for each in heard] == [bytes(each.payload) for each in passed]
    rig.head.do(api.Guard())
    assert arriving(rig, (22,), NIC_MAC) == [22] and tables(rig) == []


def test_very_many_filters_make_few_rules(rig):
    taken = [f"udp dst port {2 * at} and src host 10.9.{at >> 8}.{at & 255}" for at in range(3000)]
    taken.append("udp dst port 23")
    rig.head.do(api.Guard(tuple(api.Awaited("eth0", (each,), False) for each in taken)))
    assert arriving(rig, (23, 25), NIC_MAC) == [25]
    assert rig.head.run("nft list ruleset").count(" drop") < 10


def test_a_nic_that_is_made_again_while_the_daemon_is_down(rig):
    rig.set_up([wall("udp dst port 23")], only="udp dst port 20-29")
    rig.head.stop()
    rig.head.run("ip link delete eth0")
    rig.plug(0)
    assert arriving(rig, (22, 23, 80), NIC_MAC) == [80]
    rig.head.start()
    assert arriving(rig, (22, 23, 80), NIC_MAC) == [22, 80]


@pytest.mark.parametrize(("protect", "left"), [((), [80]), (("eth0",), [])])
def test_a_macvlan_that_is_made_while_the_daemon_is_down(rig, protect, left):
    rig.head.stop()
    rig.head.start(protect=protect)
    rig.set_up([wall("udp dst port 23")], only="udp dst port 20-29")
    rig.head.stop()
    rig.head.run(MAKE)
    assert arriving(rig, (22, 23, 80)) == left
    rig.head.start()


def test_a_macvlan_on_another_nic_is_spared_and_lost_tables_come_back(rig):
    def is_guarded():
        rig.head.do(api.Health())
        with rig.head.inside():
            rig.head.controller.follow_shares()
        return tables(rig) == ["flowsig-loaded"]

    rig.head.run("ip link add side type veth peer name far && ip link set side up")
    rig.head.run(f"ip link set far netns {rig.client.namespace} up")
    rig.head.run(MAKE.replace("eth0", "side"))
    rig.set_up([wall("udp dst port 23")], only="udp dst port 20-29")
    wait_until(is_guarded)
    rig.head.run("nft flush ruleset")
    wait_until(is_guarded)
    far = rig.server.tap("eth0")
    packet = IP(src=rig.client_address(), dst=rig.server_address()) / UDP(dport=23)
    rig.client.tap("far").send(Ether(src=mac(0, 1), dst="00:00:5e:00:01:33") / packet)
    assert len(far.heard(lambda each: UDP in each, least=1)) == 1
    rig.head.do(api.Flush())
    assert tables(rig) == []


def test_a_host_that_does_not_forward_gets_no_table():
    with Rig(1) as rig:
        rig.set_up()
        rig.head.stop()
        assert tables(rig) == []
        rig.head.start()
