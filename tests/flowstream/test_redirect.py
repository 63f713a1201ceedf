"""action-redirect and action-reroute, on real packets."""

import os
import socket

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6DestUnreach, ICMPv6TimeExceeded, IPv6

from flowsig.fpr.share import share_of
from flowsig.nslp.model import Action, ActionKind, Direction, Interface
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, address, mac, wall, with_fpro

VIRTUAL = {4: "203.0.113.7", 6: "2001:db8::7"}
OTHER = {4: "203.0.113.8", 6: "2001:db8::8"}
BOTH = "dst net 203.0.113.0/24 or dst net 2001:db8::/64"
LAYERS = {4: IP, 6: IPv6}


def redirects(rig, at, port=8080):
    return [
        Action(f"to{each}", ActionKind.REDIRECT, at, address=rig.server_address(each), port=port)
        for each in (4, 6)
    ]


def bound(rig, family, port=8080, kind=socket.SOCK_DGRAM):
    server = rig.server.socket(family, kind)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind((rig.server_address(family), port))
    return server


def connected(rig, family):
    with bound(rig, family, kind=socket.SOCK_STREAM) as listener:
        listener.listen()
        near = rig.client.socket(family, socket.SOCK_STREAM)
        near.connect((VIRTUAL[family], 80))
        far = rig.sockets.enter_context(listener.accept()[0])
    far.settimeout(5)
    near.settimeout(5)
    return near, far


def answered_by(client, server, target, size=50):
    payload = os.urandom(size)
    client.sendto(payload, target)
    server.sendto(*server.recvfrom(70_000))
    echoed, sender = client.recvfrom(70_000)
    assert echoed == payload
    return sender[:2]


def has_right_checksums(frame):
    again = frame.copy()
    for layer in again.iterpayloads():
        for name in {"chksum", "cksum"} & layer.fields.keys():
            delattr(layer, name)
    return bytes(again) == bytes(frame)


@pytest.mark.parametrize("at", ["a-in", "a-out", "b-in", "c-out"])
def test_replies_come_from_where_the_client_sent(three, family, at):
    three.set_up(only=BOTH, actions=redirects(three, at))
    server = bound(three, family)
    for target, size in (((VIRTUAL[family], 80), 50), ((OTHER[family], 81), 9000)):
        assert answered_by(three.client.socket(family), server, target, size) == target
    three.client.run(f"ping -c1 -W2 {VIRTUAL[family]} | grep 'from {VIRTUAL[family]}'")


@pytest.mark.parametrize("offloads", ["on", "off"])
def test_tcp_and_checksums(offloads):
    with Rig(2) as rig:
        for link in range(3):
            for node, nic in ((rig.nodes[link], "eth1"), (rig.nodes[link + 1], "eth0")):
                # A platform finishes what the sender left to its NIC, and the receiver checks it.
                node.run(
                    f"ethtool -K {nic} rx off tx {'off' if node in rig.platforms else offloads}"
                )
        # The client learns of this hop only from errors that quote what it sent.
        rig.tail.run("ip link set eth1 mtu 1300")
        for family in (4, 6):
            rig.server.run(
                f"ip route replace default via {address(2, 1, family)} mtu 1300 advmss 1440"
            )
        rig.set_up(only=BOTH, actions=redirects(rig, "a-in"))
        for family in (4, 6):
            near, far = connected(rig, family)
            assert arrives_intact(near, far, os.urandom(1 << 20))
            assert arrives_intact(far, near, os.urandom(1 << 20))


def test_pms_see_the_new_destination_only_behind_the_redirect(one, family):
    server, target = bound(one, family), (VIRTUAL[family], 80)
    for at, seen in (("a-in", 8080), ("a-out", 80)):
        rules = wall(f"allow udp dst port {seen}")
        generation = one.set_up([rules], only=BOTH, actions=redirects(one, at))
        assert answered_by(one.client.socket(family), server, target) == target
        assert one.head.counters(generation)["wall.passed"] >= 2


@pytest.mark.parametrize("transport", [UDP, TCP])
def test_icmp_errors_are_rewritten_with_their_flow(one, family, transport):
    one.set_up(only=BOTH, actions=redirects(one, "a-in"))
    one.client.run(f"ping -c1 -W2 {VIRTUAL[family]}")
    # The server's reset would end the flow.
    one.server.run(f"ip -{family} rule add ipproto tcp sport 8080 blackhole")
    near, far, ip = one.client.tap("eth1"), one.server.tap("eth0"), LAYERS[family]
    client, server = one.client_address(family), one.server_address(family)
    unreachable = ICMP(type=3, code=13) if family == 4 else ICMPv6DestUnreach(code=1)

    def error(tap, kind=unreachable):
        marks = {"type": kind.type, "code": kind.code}
        (frame,) = tap.heard(
            lambda each: (
                type(kind) in each
                and marks == {name: getattr(each[type(kind)], name) for name in marks}
            ),
            least=1,
        )
        assert has_right_checksums(frame)
        quote = frame[type(kind)].payload
        return frame[ip].src, frame[ip].dst, (quote.src, quote.sport, quote.dst, quote.dport)

    sent = ip(src=client, dst=VIRTUAL[family]) / transport(sport=999, dport=80) / b"hello"
    near.send(one.forward_frame() / sent)
    (arrived,) = far.heard(lambda each: transport in each, least=1)
    assert has_right_checksums(arrived)
    quote = (client, 999, VIRTUAL[family], 80)
    for sender, shown in ((server, VIRTUAL[family]), (address(7, 7, family),) * 2):
        far.send(one.return_frame() / ip(src=sender, dst=client) / unreachable / arrived[ip])
        assert error(near) == (shown, client, quote)

    reply = ip(src=VIRTUAL[family], dst=client) / transport(sport=80, dport=999) / b"hello"
    near.send(one.forward_frame() / ip(src=client, dst=VIRTUAL[family]) / unreachable / reply)
    assert error(far) == (client, server, (server, 8080, client, 999))

    one.server.run(f"ip -{family} rule delete ipproto tcp sport 8080 blackhole")
    setattr(sent, "ttl" if family == 4 else "hlim", 1)
    near.send(one.forward_frame() / sent)
    expired = ICMP(type=11) if family == 4 else ICMPv6TimeExceeded()
    assert error(near, expired) == (address(0, 2, family), client, quote)


def test_udp_without_a_checksum_gets_none(one):
    one.set_up(only=BOTH, actions=redirects(one, "a-in"))
    far = one.server.tap("eth0")
    sent = IP(src=one.client_address(), dst=VIRTUAL[4]) / UDP(sport=9, dport=80, chksum=0)
    one.client.tap("eth1").send(one.forward_frame() / sent)
    assert [each[UDP].chksum for each in far.heard(lambda each: UDP in each, least=1)] == [0]


def test_a_flow_is_not_mistaken_for_another(one, family):
    generation = one.set_up(only=BOTH, actions=redirects(one, "a-in"))
    client, server, target = one.client.socket(family), bound(one, family), (VIRTUAL[family], 80)
    assert answered_by(client, server, target) == target
    client.sendto(b"clashes", (OTHER[family], 80))
    server.sendto(b"unasked", (one.client_address(family), 9))
    assert answered_by(client, server, target) == target
    counters = one.head.counters(generation)
    assert (counters["not-redirected"], counters["no-flow"]) == (1, 1)


def test_flows_survive_an_update_and_a_restart(three, family):
    first = three.set_up(only=f"dst host {VIRTUAL[family]}", actions=redirects(three, "b-out"))
    near, far = connected(three, family)
    three.set_up([wall("udp")], only=BOTH, actions=redirects(three, "b-out"))
    three.remove(first)
    for node in three.platforms:
        node.stop()
        node.start()
    assert arrives_intact(far, near, os.urandom(100_000))


def test_one_address_and_port_needs_no_record_of_the_flow(one, family):
    only = f"dst host {VIRTUAL[family]} and udp dst port 80"
    one.set_up(only=only, actions=redirects(one, "a-in"))
    client = one.client.socket(family)
    client.bind(("", 999))
    bound(one, family).sendto(b"first", (one.client_address(family), 999))
    assert client.recvfrom(99)[1][:2] == (VIRTUAL[family], 80)


def test_the_tail_takes_only_the_targets_replies(three):
    only = "src net 10.0.0.0/24 and (tcp dst port 80-89 or sctp src port 5 or icmp)"
    generation = three.design(only=only, actions=redirects(three, "b-in"))
    assert share_of(generation, 1).admitted == (only,)
    hosts = "src net 10.0.0.0/24 and dst net 10.3.0.2/32 and "
    assert share_of(generation, 2).admitted == (
        hosts + "tcp dst port 8080",
        hosts + "sctp src port 5 and sctp dst port 8080",
        hosts + "proto 1",
    )
    three.activate(three.prepare(generation))
    rival = three.design(only="src net 10.0.0.0/24 and dst host 10.3.0.2", tenant="other")
    assert "another tenant" in three.refusal(rival, 2)


@pytest.mark.parametrize("pattern", ["udp dst port 53", "udp dst port 53 and ip ttl > 3"])
def test_reroute(pattern):
    with Rig(2) as rig:
        rig.tail.run(
            f"ip link add eth2 type veth peer name eth2 address {mac(9, 2)}"
            f" netns {rig.server.namespace}"
        )
        for node, host in ((rig.tail, 1), (rig.server, 2)):
            node.run(
                f"ip address add {address(9, host)}/24 dev eth2 && ip link set eth2 up && "
                f"ip address add {address(9, host, 6)}/64 dev eth2 nodad && ip link show eth2"
            )
        for family in (4, 6):
            rig.server.run(
                f"ip -{family} route add default via {address(9, 1, family)} table 9 && "
                f"ip -{family} rule add sport 53 table 9"
            )
        actions = [
            Action("turn", ActionKind.REROUTE, "b-out", other_interface="b-aside", pattern=pattern),
            *(
                Action(f"hop{each}", ActionKind.FORWARD, "b-aside", address=address(9, 2, each))
                for each in (4, 6)
            ),
        ]
        generation = rig.design([], [wall("udp port 69")], actions=actions)
        aside = Interface("b-aside", "eth2", Direction.EGRESS, address(9, 1))
        fpro = generation.fpr.fpros[1]
        generation = with_fpro(generation, 1, interfaces=(*fpro.interfaces, aside))
        rig.activate(rig.prepare(generation))
        taps = [rig.server.tap(nic) for nic in ("eth0", "eth2")]
        assert all(rig.echoes(port, family) for port in (7, 53) for family in (4, 6))
        seen = [[each.dport for each in tap.heard(lambda each: UDP in each)] for tap in taps]
        assert seen == [[7, 7], [53, 53]]
        assert rig.tail.counters(generation)["wall.passed"] == 8


def test_a_platform_has_no_table_of_connections_until_a_service_needs_one():
    with Rig(1) as rig:
        rig.set_up([("wall", "Firewall", "udp port 8")])
        assert not list(rig.head.pin_dir.glob("tables/conntrack*"))
        action = Action("to", ActionKind.REDIRECT, "a-in", address=rig.server_address(), port=8)
        rig.set_up(actions=[action])
        assert list(rig.head.pin_dir.glob("tables/conntrack*"))
