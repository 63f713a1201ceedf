"""Which frames a service takes, and that none gets round its rules."""

import socket

import msgspec
import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, fragment6
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN
from scapy.packet import Raw

from flowstream.programs import layout
from tests.flowstream.rig import Rig, address, mac, wait_until, wall, with_interface

MARK = b"marked for this test"


def is_marked(frame):
    return MARK in bytes(frame) and ICMP not in frame and frame.payload.fields.get("nh") != 58


def ip_to_server(rig, family=4, **fields):
    ends = {"src": rig.client_address(family), "dst": rig.server_address(family)}
    return (IP if family == 4 else IPv6)(**(ends | fields))


def pieces(rig, family, port, number):
    datagram = UDP(sport=5, dport=port) / Raw(MARK * 150)
    if family == 4:
        split = fragment(ip_to_server(rig, id=number) / datagram, 1200)
    else:
        split = fragment6(ip_to_server(rig, 6) / IPv6ExtHdrFragment(id=number) / datagram, 1280)
    return [rig.forward_frame() / each for each in split]


DISGUISES = {
    "ip options": lambda rig: ip_to_server(rig, options=[IPOption_NOP()] * 12),
    "extension headers": lambda rig: (
        ip_to_server(rig, 6) / IPv6ExtHdrDestOpt() / IPv6ExtHdrDestOpt()
    ),
    "an atomic fragment": lambda rig: ip_to_server(rig, 6) / IPv6ExtHdrFragment(),
    "a link-local source": lambda rig: ip_to_server(rig, src="169.254.0.1"),
    "a source in 0/8": lambda rig: ip_to_server(rig, src="0.1.2.3"),
    "a priority tag": lambda rig: Dot1Q(vlan=0) / ip_to_server(rig),
    "three tags": lambda rig: Dot1AD(vlan=5) / Dot1Q(vlan=6) / Dot1Q(vlan=7) / ip_to_server(rig, 6),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_nothing_hides_a_port(three, disguise):
    generation = three.set_up([wall("udp dst port 4600")])
    server = three.server.tap("eth0")
    front = three.forward_frame() / DISGUISES[disguise](three)
    three.client.tap("eth1").send(*(front / UDP(dport=port) / MARK for port in (4600, 4601)))
    (arrived,) = server.heard(is_marked, least=1)
    assert (arrived[UDP].dport, Dot1Q in arrived) == (4601, False)
    assert three.head.counters(generation)["wall.dropped"] == 1


def test_later_fragments_follow_the_first(three, family):
    generation = three.set_up(
        [], [wall(f"allow udp dst port 7 and udp[48] = {MARK[0]}")], only="udp dst port 7-8"
    )
    client, server = three.client.tap("eth1"), three.server.tap("eth0")
    allowed, denied = pieces(three, family, 7, 1), pieces(three, family, 8, 2)
    client.send(allowed[0], denied[0], denied[2], allowed[2], allowed[1], denied[1])
    arrived = [bytes(each.payload.payload) for each in server.heard(is_marked)]
    assert arrived == [bytes(allowed[index].payload.payload) for index in (0, 2, 1)]
    assert three.platforms[1].counters(generation)["wall.dropped"] == 3


def test_removing_a_service_forgets_its_unfinished_datagrams(one):
    stays, goes = (one.set_up(only=f"udp dst port {port}", service=str(port)) for port in (7, 8))
    one.client.tap("eth1").send(pieces(one, 4, 7, 1)[0], pieces(one, 4, 8, 2)[0])
    datagrams = one.head.controller._plane.pins[layout.DATAGRAMS]
    assert len(datagrams.items()) == 2
    one.remove(goes)
    assert [layout.DATAGRAM_KEY.unpack(key)["id"] for key in datagrams] == [1]
    one.remove(stays)
    assert not datagrams


def test_a_header_that_cannot_be_judged_is_dropped(one):
    generation = one.set_up([wall("tcp dst port 8080")])
    header = bytes(TCP(dport=80) / (MARK * 2))
    endless = ip_to_server(one, 6)
    for _ in range(9):
        endless /= IPv6ExtHdrDestOpt()
    damaged = [
        ip_to_server(one, proto=6, flags="MF") / header[:8],
        ip_to_server(one, proto=6, len=1000) / header,
        ip_to_server(one, proto=6, ihl=4) / header,
        endless / TCP(dport=80) / MARK,
    ]
    first = ip_to_server(one, id=9, proto=6, flags="MF") / header[:24]
    overwriting = ip_to_server(one, id=9, proto=6, frag=1) / header[8:]
    server = one.server.tap("eth0")
    one.client.tap("eth1").send(*(one.forward_frame() / p for p in (*damaged, first, overwriting)))
    assert [each.id for each in server.heard(lambda frame: IP in frame, least=1)] == [9]
    assert one.head.counters(generation)["malformed"] == 5


def test_a_quote_opens_the_way_only_to_the_sender_of_the_quoted_packet(one):
    one.set_up([wall("STATEFUL false, allow udp dst port 7")])
    client, quoted = one.client.tap("eth1"), UDP(sport=5, dport=7) / MARK
    for sender in (one.client_address(), "10.0.0.77"):
        error = IP(src=one.server_address(), dst=one.client_address()) / ICMP(type=3, code=3)
        one.server.tap("eth0").send(
            one.return_frame() / error / ip_to_server(one, src=sender) / quoted
        )
    (arrived,) = client.heard(lambda frame: ICMP in frame, least=1)
    assert arrived[ICMP].payload.src == one.client_address()


def test_the_hosts_own_traffic_passes_by(family):
    with Rig(1) as rig:
        generation = rig.set_up([wall("deny all")])
        late = {4: "10.0.0.99", 6: "fd00:a0::99"}[family]
        rig.head.run(f"ip address add {late} dev lo nodad")
        # The kernel announces an IPv6 address from a work queue, and only then adds its route.
        wait_until(lambda: late in rig.head.run(f"ip -{family} route show table local"))
        rig.head.counters(generation)
        rig.client.run(f"ip route add {late} via {address(0, 2, family)}")
        for own in (address(0, 2, family), address(1, 1, family), late):
            rig.client.run(f"ping -c1 -W2 -s 3000 {own}")
        stray = Ether(src=mac(0, 1), dst=mac(0, 9)) / ip_to_server(rig, family) / UDP()
        group = ip_to_server(rig, family, dst={4: "224.0.0.9", 6: "ff02::9"}[family])
        rig.client.tap("eth1").send(stray, rig.forward_frame() / group / UDP())
        assert rig.head.counters(generation)["wall.dropped"] == 0


def test_what_no_service_takes_is_the_hosts_to_forward(family):
    with Rig(1) as rig:
        generation = rig.set_up([wall("all")], only="udp dst port 7")
        assert rig.blocks(8, family)
        rig.head.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        assert rig.echoes(8, family, 4000)
        assert rig.blocks(7, family, 4000)
        assert rig.head.counters(generation)["wall.dropped"] == 3


def test_a_tunnel_id_counts_only_from_its_peer():
    with Rig(2) as rig:
        generation = rig.activate(rig.prepare(msgspec.structs.replace(rig.design(), secrets=())))
        (tunnel_id,) = generation.tunnel_ids
        rig.head.run("ip address add 10.1.0.77/24 dev eth1")
        server = rig.server.tap("eth0")
        for source, number in (("10.1.0.77", tunnel_id), ("10.1.0.1", 1), ("10.1.0.1", tunnel_id)):
            sender = rig.head.socket()
            sender.bind((source, 0))
            inner = rig.forward_frame() / ip_to_server(rig) / UDP() / MARK
            sender.sendto(bytes(VXLAN(flags=8, vni=number) / inner), (address(1, 2), 4789))
        # Nor does an interface with a tunnel take anything else.
        bare = Ether(src=mac(1, 1), dst=mac(1, 2)) / ip_to_server(rig) / UDP() / MARK
        rig.head.tap("eth1").send(bare)
        assert len(server.heard(is_marked, least=1)) == 1
        counters = rig.tail.counters(generation)
        assert (counters["platform-wrong-peer"], counters["platform-unknown-tunnel"]) == (1, 1)


def test_tunnels_are_plain_vxlan_on_the_port_that_was_set():
    def is_probe(frame):
        return VXLAN(bytes(frame[UDP].payload)).vni == 0

    with Rig(2, tunnel_port=8472) as rig:
        generation = rig.set_up()
        link = rig.tail.tap("eth0")
        assert rig.echoes(7)
        (outer,) = link.heard(lambda frame: UDP in frame and not is_probe(frame), least=1)
        assert (outer[IP].src, outer[IP].dst, outer[UDP].dport) == ("10.1.0.1", "10.1.0.2", 8472)
        assert bytes(outer[UDP].payload)[:8] == bytes(VXLAN(flags=8, vni=generation.tunnel_ids[0]))


def test_the_narrower_filter_wins(three):
    filters = {
        "all": None,
        "range": "udp dst port 1000-2000",
        "inner": "udp dst port 1024-1500",
        "port": "udp dst port 1234 and dst host 10.3.0.2",
    }
    services = {name: three.set_up(only=filters[name], service=name) for name in sorted(filters)}

    def taker(port):
        before = {name: three.tail.counters(each) for name, each in services.items()}
        assert three.echoes(port)
        (name,) = (n for n, each in services.items() if three.tail.counters(each) != before[n])
        return name

    expected = {999: "all", 1000: "range", 1024: "inner", 1234: "port", 1501: "range", 2001: "all"}
    assert {port: taker(port) for port in expected} == expected
    three.remove(services.pop("inner"))
    assert (taker(1024), taker(1234)) == ("range", "port")


@pytest.mark.parametrize(
    ("second", "tenant", "cause"),
    [
        ("tcp dst port 80-90", "t", "strictly inside"),
        ("tcp dst port 85-95", "t", "overlaps 'tcp dst port 80-90' of service 1"),
        ("src net 10.0.0.0/8", "t", "strictly inside"),
        ("tcp dst port 81", "other", "another tenant"),
    ],
)
def test_overlapping_filters_are_refused_even_while_shut(one, second, tenant, cause):
    one.prepare(one.design(only="tcp dst port 80-90"))
    assert cause in one.refusal(one.design(only=second, service="2", tenant=tenant))
    one.prepare(one.design(only="tcp dst port 91", service="2", tenant=tenant))


def test_the_tail_refuses_replies_that_are_spoken_for(three):
    three.set_up(only="udp dst port 7")
    cause = three.refusal(three.design(only="udp", service="2", tenant="other"), position=2)
    assert cause.startswith("interface 'c-out' (eth1): what it takes, 'the replies to udp'")


def test_one_nic_can_be_both_ingress_and_egress(one):
    one.activate(one.prepare(with_interface(one.design(), 0, 1, nic="eth0", address=address(0, 2))))
    client = one.client.tap("eth1")
    client.send(one.forward_frame() / IP(src="10.0.0.77", dst=one.client_address()) / UDP() / MARK)
    (back,) = client.heard(is_marked, least=1)
    assert back.ttl == 63


def test_a_wire_carries_every_frame_unchanged():
    with Rig(2, wire_nics=("eth0", "eth1")) as rig:
        generation = rig.design([wall("deny udp port 9, allow all")], wire=True)
        rig.activate(rig.prepare(with_interface(generation, 0, 0, address="0.0.0.0")))
        assert "PROMISC" in rig.head.run("ip link show eth0")
        strangers = Ether(src=mac(7, 1), dst=mac(7, 2))
        frames = [
            Ether(src=mac(7, 1), dst="ff:ff:ff:ff:ff:ff") / ARP(pdst="10.9.9.9") / MARK,
            Ether(src=mac(7, 1), dst=mac(7, 2), type=0x88B5) / MARK,
            strangers / Dot1AD(vlan=5) / Dot1Q(vlan=6) / ip_to_server(rig, ttl=1) / UDP() / MARK,
            strangers / ip_to_server(rig) / TCP(options=[("MSS", 1460)]) / MARK,
            strangers / ip_to_server(rig, flags="DF") / TCP(flags="A") / (MARK * 73),
        ]
        blocked = strangers / Dot1Q(vlan=6) / ip_to_server(rig) / UDP(dport=9) / MARK
        client, server = rig.client.tap("eth1"), rig.server.tap("eth0")
        for sender, receiver in ((client, server), (server, client)):
            sender.send(blocked, *frames)
            assert sorted(map(bytes, receiver.heard(is_marked, least=len(frames)))) == sorted(
                map(bytes, frames)
            )
        assert "is a WIRE already" in rig.refusal(rig.design(service="2"))
        rig.remove(generation)
        assert "PROMISC" not in rig.head.run("ip link show eth0")


def test_a_tag_that_a_vlan_device_waits_for_is_left_to_it(one):
    # Not every kernel has 8021q, so the row that such a device would give is written here.
    one.set_up()
    with one.head.inside():
        key = layout.VLANS.key.pack(ifindex=socket.if_nametoindex("eth0"), id=5)
    vlans, server = one.head.controller._plane.pins[layout.VLANS], one.server.tap("eth0")
    vlans[key] = b"\1"
    for vlan in (5, 6):
        tagged = Dot1Q(vlan=vlan, prio=3) / ip_to_server(one) / UDP(dport=vlan) / MARK
        one.client.tap("eth1").send(one.forward_frame() / tagged)
    vlans.discard(key)
    assert [each[UDP].dport for each in server.heard(is_marked, least=1)] == [6]
