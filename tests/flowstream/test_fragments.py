"""Fragments in any order, of senders that a PM makes look alike, and of tenants that flood."""

import itertools
import socket

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6

from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind
from tests.flowstream.rig import Rig, wait_until, wall

OUTSIDE = "10.1.0.77"
CLICK = f"""rewriter :: IPAddrPairRewriter(pattern {OUTSIDE} - 0 1, drop);
    FromDevice(virtual) -> Strip(14) -> CheckIPHeader -> rewriter;
    rewriter -> Unstrip(14) -> ToDevice(virtual);
    Idle -> [1] rewriter [1] -> Discard;"""
_SO_RCVBUFFORCE = 33
_numbers = itertools.count(100)


@pytest.fixture(scope="module")
def standing():
    with Rig(1, claim_addresses=(f"{OUTSIDE}/32",), wire_nics=("eth0", "eth1")) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def pieces(front, source, destination, payload, number=None, ports=(5000, 7), size=1200):
    number = number or next(_numbers)
    datagram = UDP(sport=ports[0], dport=ports[1]) / payload
    if ":" in source:
        whole = IPv6(src=source, dst=destination) / IPv6ExtHdrFragment(id=number) / datagram
        return [bytes(front / each) for each in fragment6(whole, size + 48)]
    whole = IP(src=source, dst=destination, id=number) / datagram
    return [bytes(front / each) for each in fragment(whole, size)]


def listener(node, port, family=4):
    made = node.socket(family)
    made.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 24)
    made.bind(("", port))
    return made


def forward(rig, payload, family=4, **options):
    ends = rig.client_address(family), rig.server_address(family)
    return pieces(rig.forward_frame(), *ends, payload, **options)


def swept(rig, generation, counter):
    rig.head.do(api.Health())
    return rig.head.counters(generation)[counter]


@pytest.mark.parametrize("shape", ["one platform", "three platforms"])
def test_a_datagram_arrives_whatever_the_order_of_its_fragments(rig, three, shape, family):
    rig = rig if shape == "one platform" else three
    generation = rig.set_up([("w", "Wire", "")], [wall("udp dst port 8")])
    assert rig.echoes(9, family)
    server, client = listener(rig.server, 7, family), rig.client.tap("eth1")
    for at, order in enumerate(itertools.permutations(range(4))):
        payload = bytes((at + each) % 251 for each in range(4000))
        sent = forward(rig, payload, family)
        client.send(*(sent[each] for each in order))
        assert server.recv(9000) == payload
    assert swept(rig, generation, "early-fragments") == 0


def test_early_fragments_get_the_verdict_of_their_first_with_the_daemon_down(rig):
    generation = rig.set_up([wall("udp dst port 8")], only="udp dst port 7-8")
    assert rig.echoes(7)
    server, far = listener(rig.server, 7), rig.server.tap("eth0")
    rig.head.stop()
    try:
        for port, filler in ((8, b"denied"), (7, b"wanted")):
            rig.client.tap("eth1").send(*forward(rig, filler * 500, ports=(5000, port))[::-1])
        assert server.recv(9000) == b"wanted" * 500
    finally:
        rig.head.start()
    assert far.heard(lambda each: b"denied" in bytes(each)) == []
    assert rig.head.counters(generation)["wall.dropped"] == 3


def test_a_bump_in_the_wire_sends_early_jumbo_fragments_on_unchanged():
    with Rig(1, wire_nics=("eth0", "eth1")) as rig:
        for node in rig.nodes:
            node.run("ip link set eth0 mtu 9000; ip link set eth1 mtu 9000", check=False)
        rig.set_up(wire=True)
        far = rig.server.tap("eth0")
        sent = forward(rig, bytes(each % 251 for each in range(20_000)), size=8960)
        rig.client.tap("eth1").send(*sent[::-1])
        assert sorted(map(bytes, far.heard(lambda each: IP in each, least=len(sent)))) == sorted(
            sent
        )


def test_fragments_that_come_early_out_of_a_tunnel_wait_too(three):
    """The first platform swaps them, since it makes only the short ones wait."""
    slow = """FromDevice(virtual) -> kinds :: Classifier(20/2000, -);
        out :: ToDevice(virtual); kinds[1] -> out;
        kinds[0] -> Queue -> DelayUnqueue(0.05) -> out;"""
    three.set_up([("slow", "Click", slow)], [wall("udp dst port 8")])
    server = listener(three.server, 7)
    server.settimeout(10)
    three.client.tap("eth1").send(*forward(three, b"x" * 3000))
    assert server.recv(9000) == b"x" * 3000


def test_an_early_fragment_that_no_service_takes_goes_to_the_host(rig):
    rig.set_up(only="udp dst port 8")
    rig.head.run("sysctl -w net.ipv4.ip_forward=1")
    try:
        server = listener(rig.server, 7)
        rig.client.tap("eth1").send(*forward(rig, b"x" * 3000)[::-1])
        assert server.recv(9000) == b"x" * 3000
    finally:
        rig.head.run("sysctl -w net.ipv4.ip_forward=0")


def test_a_fragment_whose_first_never_comes_is_counted(rig, family):
    generation = rig.set_up(only="udp dst port 7")
    far = rig.server.tap("eth0")
    rig.client.tap("eth1").send(*forward(rig, b"orphan" * 500, family)[1:])
    wait_until(lambda: swept(rig, generation, "early-fragments") == 2, 20)
    assert far.heard(lambda each: b"orphan" in bytes(each)) == []


def interleaved(datagrams):
    return [each for together in zip(*datagrams, strict=True) for each in together]


@pytest.mark.parametrize("step", [1, -1], ids=["first first", "first last"])
@pytest.mark.parametrize("pm", [("nat", "NAT", OUTSIDE), ("nat", "Click", CLICK)])
def test_subscribers_with_one_identifier_keep_their_own_bytes(rig, pm, step):
    rig.set_up([pm, wall("udp dst port 8")])
    server = listener(rig.server, 7)
    payloads, number = [bytes([each]) * 3000 for each in range(10, 30)], next(_numbers)
    sent = [
        pieces(rig.forward_frame(), f"10.0.0.{each[0]}", rig.server_address(), each, number)
        for each in payloads
    ]
    rig.client.tap("eth1").send(*interleaved(sent)[::step])
    assert sorted(server.recv(9000) for _ in payloads) == payloads


def test_a_reply_whose_first_fragment_comes_last_gets_back_through_a_nat(rig):
    rig.set_up([("nat", "NAT", OUTSIDE)])
    client, server = rig.udp_pair(7)
    client.send(b"question")
    _, (outside, port) = server.recvfrom(99)
    sent = pieces(rig.return_frame(), rig.server_address(), outside, b"a" * 3000, ports=(7, port))
    rig.server.tap("eth0").send(*sent[::-1])
    assert client.recv(9000) == b"a" * 3000


def test_a_redirect_keeps_datagrams_for_two_destinations_apart(rig, family):
    target = rig.server_address(family)
    rig.set_up(actions=[Action("to", ActionKind.REDIRECT, "a-in", address=target)])
    server, number = listener(rig.server, 7, family), next(_numbers)
    payloads = [bytes([each]) * 3000 for each in (1, 2)]
    sent = [
        pieces(
            rig.forward_frame(),
            rig.client_address(family),
            f"10.99.0.{each[0]}" if family == 4 else f"fd00:99::{each[0]}",
            each,
            number,
            ports=(5000 + each[0], 7),
        )
        for each in payloads
    ]
    rig.client.tap("eth1").send(*interleaved(sent))
    assert sorted(server.recv(9000) for _ in payloads) == payloads


def test_whole_packets_that_the_platform_cuts_up_get_identifiers_of_their_own(rig):
    rig.set_up([("nat", "NAT", OUTSIDE)])
    assert rig.echoes(9)
    rig.head.run("ip link set eth1 mtu 600")
    try:
        rig.head.do(api.Health())
        far = rig.server.tap("eth0")
        for source in ("10.0.0.11", "10.0.0.12"):
            header = IP(src=source, dst=rig.server_address(), id=7) / UDP(sport=5000, dport=7)
            rig.client.tap("eth1").send(rig.forward_frame() / header / bytes(1000))
        ids = [each.id for each in far.heard(lambda each: IP in each, least=4)]
        assert sorted(map(ids.count, ids)) == [2] * 4
    finally:
        rig.head.run("ip link set eth1 mtu 1500")
        rig.head.run("ip address add fd00:a1::1/64 dev eth1 nodad")


@pytest.mark.parametrize("kept", [0, 1], ids=["first fragments", "later fragments"])
def test_one_tenants_flood_costs_another_no_datagram(rig, kept):
    flooded = rig.set_up(only="src host 10.0.0.66", tenant="loud")
    rig.set_up(only=f"src host {rig.client_address()}", tenant="quiet")
    assert rig.echoes(9)
    server, client = listener(rig.server, 7), rig.client.tap("eth1")
    sent = forward(rig, b"q" * 2000)
    model = pieces(rig.forward_frame(), "10.0.0.66", rig.server_address(), bytes(24), size=16)[kept]
    client.send(sent[kept])
    client.send(*(model[:18] + each.to_bytes(2) + model[20:] for each in range(10_000)))
    client.send(sent[1 - kept])
    assert server.recv(9000) == b"q" * 2000
    wait_until(lambda: swept(rig, flooded, "early-fragments") == 10_000 * kept, 20)
