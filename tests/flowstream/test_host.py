"""flowstream on a host with routing rules, a large routing table, and drivers of every kind."""

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowstream.host import netlink
from tests.flowstream.rig import Rig, address, mac, wait_until

NICS = ("eth0", "eth1")
FAR = "203.0.113.9"


@pytest.fixture
def rig():
    """With two more gateways beside the server, which hears the frames for them."""
    with Rig(1, start=False) as rig:
        for node, nic in ((rig.client, "eth1"), (rig.server, "eth0")):
            node.run(f"ethtool -K {nic} tx off txvlan off gro on")
        for host in (2, 3, 4):
            rig.head.run(f"ip neighbour add {address(1, host)} lladdr {mac(1, host)} dev eth1")
        rig.head.run(f"ip route add default via {address(1, 2)}")
        rig.head.start(xdp_nics=NICS)
        yield rig


def hook(rig, generation):
    rig.head.do(api.Health())
    return rig.head.do(api.Inspect(generation.key, generation.stamp)).hook


def journey(rig, source="10.0.0.1", count=40):
    """The gateways that a flow's packets go to, and whether most of them never came to tc."""
    near, far, in_tc = rig.client.tap("eth1"), rig.server.tap("eth0"), rig.head.tap("eth0")
    packet = IP(src=source, dst=FAR) / UDP(sport=5000, dport=9)
    # XDP leaves a tagged frame to tc, as it does one packet a second.
    frame = bytes(rig.forward_frame() / packet)
    near.send(*[frame] * (count - 1), frame[:12] + b"\x81\0\0\0" + frame[12:])
    heard = far.heard(lambda each: UDP in each, least=count)
    assert len(heard) == count
    gateways = {int(each.dst[-2:]) for each in heard}
    return gateways, len(in_tc.heard(lambda each: UDP in each)) < count // 2


def test_xdp_goes_on_when_forwarding_was_switched_on_and_off(rig):
    generation = rig.set_up()
    for value in (1, 0):
        rig.head.run(f"sysctl -w net.ipv4.ip_forward={value}")
        assert hook(rig, generation) == "xdp" and journey(rig) == ({2}, True)


@pytest.mark.parametrize("selector", ["oif eth1", "iif lo"])
def test_xdp_obeys_the_rules_that_tc_obeys_or_says_that_it_cannot(rig, selector):
    generation = rig.set_up()
    rig.head.run(f"ip route add default via {address(1, 3)} table 9")
    rig.head.run(f"ip rule add {selector} table 9")
    assert hook(rig, generation) != "xdp" and journey(rig) == ({3}, False)
    notes = rig.head.do(api.Prepare(share_of(generation, 0, b"record"))).notes
    assert notes[-1].endswith("XDP can follow the routing rules for eth1 only if that NIC forwards")
    rig.head.run("sysctl -w net.ipv4.ip_forward=1")
    assert hook(rig, generation) == "xdp" and journey(rig) == ({3}, True)


@pytest.mark.parametrize("forwards", [0, 1])
def test_a_flow_keeps_to_one_gateway_of_a_multipath_route(rig, forwards):
    hops = " ".join(f"nexthop via {address(1, host)}" for host in (2, 3, 4))
    rig.head.run(f"sysctl -w net.ipv4.ip_forward={forwards}; ip route replace default {hops}")
    assert hook(rig, rig.set_up()) == "xdp"
    for source in range(10, 20):
        gateways, is_express = journey(rig, f"10.0.0.{source}", count=10)
        assert len(gateways) == 1 and is_express


def test_no_frame_is_redirected_to_a_nic_that_cannot_send_it(rig):
    generation = rig.set_up()
    rig.server.run("ethtool -K eth0 gro off")
    assert hook(rig, generation) != "xdp" and journey(rig) == ({2}, False)
    (note,) = rig.head.do(api.Prepare(share_of(generation, 0, b"record"))).notes
    assert "eth1 cannot send what XDP redirects to it" in note
    rig.server.run("ethtool -K eth0 gro on")
    assert hook(rig, generation) == "xdp" and journey(rig) == ({2}, True)


def test_a_link_event_lists_no_routes_and_the_hosts_own_prefixes_stay_right(rig, monkeypatch):
    """Even to list the local table, the kernel walks every route of the main one."""
    dumped, dump = [], netlink.Netlink.dump

    def noted(self, kind, *parts):
        dumped.append(kind)
        return dump(self, kind, *parts)

    def lists_routes(command):
        rig.head.run(command)
        dumped.clear()
        rig.head.do(api.Health())
        has_listed, network = netlink.GET_ROUTE in dumped, rig.head.controller.network
        with rig.head.inside():
            fresh = type(network)()
        fresh.close()
        assert network.own_prefixes == fresh.own_prefixes, command
        return has_listed

    monkeypatch.setattr(netlink.Netlink, "dump", noted)
    flood = 'seq 20000 | awk \'{print "route add blackhole 11." int($1/256) "." $1%256 ".0/24"}\''
    for command in (
        "sysctl -w net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.addr_gen_mode=1",
        "ip link add side up type veth peer name far && ip link set far up",
        "ip address add 10.7.0.1/24 broadcast + dev side",
        f"{flood} | ip -batch - && ip link set side mtu 1400",
        "ip link set side down",
        "ip link set side up",
        "ip link set side down && ip address flush dev side && ip link set side up",
        "ip address add 10.8.0.1/24 dev side",
    ):
        assert not lists_routes(command), command
    lists_routes("ip route add local 10.9.0.0/16 dev side && ip route add local 10.6.0.0/16 dev lo")
    assert not lists_routes("ip link set far mtu 1300")
    lists_routes("ip address flush dev side")
    lists_routes("ip route add local 10.9.0.0/16 dev side && ip link delete side")


def test_a_tunnel_follows_an_mtu_that_only_a_socket_learns():
    """ICMP lowers it here, as IPsec would: neither changes a route."""
    with Rig(2) as rig:
        generation = rig.set_up()
        assert rig.echoes(7)
        outer = IP(src=address(1, 1), dst=address(1, 2), flags="DF", len=1500)
        sender = rig.head.socket()
        sender.bind((address(1, 1), 5000))
        sender.connect((address(1, 2), 9))
        error = IP(src=address(1, 2), dst=address(1, 1)) / ICMP(type=3, code=4, nexthopmtu=1300)
        rig.head.do(api.Health())
        quote = outer / UDP(sport=5000, dport=9)
        rig.tail.tap("eth0").send(Ether(src=mac(1, 2), dst=mac(1, 1)) / error / quote)
        far, near = rig.server.tap("eth0"), rig.client.tap("eth1")
        syn = TCP(dport=80, options=[("MSS", 1460)])
        opening = rig.forward_frame() / IP(src=rig.client_address(), dst=rig.server_address()) / syn

        def clamped():
            hook(rig, generation)
            near.send(opening)
            return [each.options for each in (f[TCP] for f in far.heard(lambda f: TCP in f))]

        wait_until(lambda: clamped() == [[("MSS", 1300 - 50 - 40)]], 10)
