"""Tunnels are sealed, and fare the same whatever adds and removes their headers."""

import contextlib
import os
import socket
from unittest import mock

import msgspec
import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

from flowsig.fpr import counters
from flowsig.nslp import platform_api as api
from flowstream.programs.tunnels import receiving
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import LONG, Rig, address, bytes_sent, mac, wait_until, wall

NICS = ("eth0", "eth1")
MARK = b"a marked payload"
WAYS = {
    "program": {},
    "device": {"encapsulation": "device"},
    "older kernel": {},
    "xdp": {"xdp_nics": NICS},
}


def has_vlans(node):
    return node.run("ip link add v link eth0 type vlan id 1 && ip link delete v && echo yes", False)


@contextlib.contextmanager
def rig_of(way, platforms=2):
    with Rig(platforms, start=False) as rig:
        if way == "xdp":
            rig.prepare_for_xdp()
        if way == "older kernel" and not has_vlans(rig.head):
            # Its GRO stops at a tag, and a new kernel drops a joined packet that GRO has not read.
            for node, nic in ((rig.head, "eth1"), (rig.tail, "eth0")):
                node.run(f"ethtool -K {nic} tso off")
        rig.way, rig.unpacks_in_tc = way, receiving.works_in_tc() and way != "older kernel"
        with mock.patch.object(receiving, "works_in_tc", lambda: rig.unpacks_in_tc):
            for node in rig.platforms:
                node.start(wire_nics=NICS, **WAYS[way])
        yield rig


@pytest.fixture(scope="module", params=WAYS)
def standing(request):
    with rig_of(request.param) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def is_marked(frame):
    return MARK in bytes(frame)


def to_server(rig, family=4, tos=0):
    ends = {"src": rig.client_address(family), "dst": rig.server_address(family)}
    return IP(**ends, tos=tos) if family == 4 else IPv6(**ends, tc=tos)


def sealed(secret):
    halves = (b"\2\0" + secret[at : at + 4] for at in (0, 4))
    return Ether(**dict(zip(("dst", "src"), (each.hex(":") for each in halves), strict=True)))


def tagged(secret, frame):
    tags = b"".join(b"\x81\0" + secret[at : at + 2] for at in range(0, 8, 2))
    return bytes(frame)[:12] + tags + bytes(frame)[12:]


def inject(rig, generation, *frames, underlay=4, tos=0):
    """Sends frames as the head would, with its address and the tunnel's id."""
    ends = {"src": address(1, 1, underlay), "dst": address(1, 2, underlay)}
    outer = Ether(src=mac(1, 1), dst=mac(1, 2))
    outer /= IP(**ends, tos=tos) if underlay == 4 else IPv6(**ends, tc=tos)
    outer /= UDP(sport=50000, dport=4789)
    header = bytes(VXLAN(flags=8, vni=generation.tunnel_ids[0]))
    rig.head.tap("eth1").send(*(outer / (header + bytes(each)) for each in frames))


def growth(rig, generation, before):
    after = rig.tail.counters(generation)
    return {name: after[name] - before[name] for name in after if after[name] != before[name]}


def carries_bulk(rig, family, size=1_000_000):
    listener, client = (e.socket(family, socket.SOCK_STREAM) for e in (rig.server, rig.client))
    listener.bind((rig.server_address(family), 0))
    listener.listen()
    client.connect(listener.getsockname())
    with listener.accept()[0] as server:
        server.settimeout(LONG)
        data = os.urandom(size)
        return arrives_intact(client, server, data) and arrives_intact(server, client, data)


def through_the_device(node):
    """How many packets the kernel's device has received and sent."""
    folder = "/proc/thread-self/net/dev"
    counts = node.run(f"grep flowsig0: {folder}").split()
    return int(counts[2]), int(counts[10])


@pytest.mark.parametrize("underlay", [4, 6])
def test_a_packet_without_the_secret_is_dropped_and_counted(rig, underlay):
    generation = rig.set_up(underlay=underlay)
    assert rig.echoes(7)
    (secret,), before = generation.secrets, rig.tail.counters(generation)
    packet, server = to_server(rig) / UDP(dport=9) / MARK, rig.server.tap("eth0")
    plain = rig.forward_frame() / packet
    near_misses = [(int.from_bytes(secret) ^ 1 << bit).to_bytes(8) for bit in (0, 31, 32, 63)]
    forged = [plain, *(sealed(each) / packet for each in (bytes(8), *near_misses))]
    forged += [tagged(each, plain) for each in near_misses]
    inject(rig, generation, *forged, underlay=underlay)
    assert server.heard(is_marked) == []
    assert growth(rig, generation, before) == {"platform-wrong-secret": len(forged)}
    inject(rig, generation, sealed(secret) / packet, tagged(secret, plain), underlay=underlay)
    assert len(server.heard(lambda each: is_marked(each) and ICMP not in each, least=2)) == 2


def test_a_tunnel_without_a_secret_is_plain_vxlan(rig):
    generation = msgspec.structs.replace(rig.design(), secrets=())
    rig.activate(rig.prepare(generation))
    assert rig.echoes(7)
    server = rig.server.tap("eth0")
    inject(rig, generation, rig.forward_frame() / to_server(rig) / TCP(flags="R") / MARK)
    assert len(server.heard(is_marked, least=1)) == 1


@pytest.mark.parametrize("later", ["udp port 8", f"ether src {mac(9, 9)}"])
def test_no_pm_sees_the_secret_and_one_that_reads_addresses_gets_them(rig, later):
    generation = rig.set_up([], [("tap", "Mirror", "udp"), wall(later)])
    assert rig.echoes(7)
    rig.client.tap("eth1").send(Ether(src=mac(9, 9), dst=mac(0, 2)) / to_server(rig) / UDP(dport=8))
    wait_until(lambda: rig.tail.counters(generation)["wall.dropped"])
    frames, (secret,) = rig.tail.captured(generation, "tap"), generation.secrets
    assert len(frames) == 3 and rig.tail.counters(generation)["wall.dropped"] == 1
    assert not any(secret[at : at + 4] in bytes(each) for each in frames for at in (0, 4))
    assert all(Dot1Q not in each for each in frames)
    assert (frames[0].src == mac(0, 1)) == ("ether" in later)


@pytest.mark.parametrize("underlay", [4, 6])
@pytest.mark.parametrize("later", ["udp port 8", f"ether src {mac(9, 9)}"], ids=["", "tags"])
def test_tcp_and_datagrams_cross(rig, underlay, later):
    rig.set_up([], [wall(later)], underlay=underlay)
    for family in (4, 6):
        assert carries_bulk(rig, family)
        assert rig.echoes(7, family, 1300) and (underlay == 6 or rig.echoes(7, family, 4000))


def test_a_wire_gets_every_frame_across_unchanged(rig):
    rig.set_up(wire=True)
    check_wire(rig)


def check_wire(rig):
    ether, packet = Ether(src=mac(9, 1), dst="ff:ff:ff:ff:ff:ff"), to_server(rig) / UDP() / MARK
    frames = [
        ether / packet,
        ether / to_server(rig, 6) / UDP() / MARK,
        ether / packet / bytes(1472 - len(MARK)),
        ether / Dot1Q(vlan=5, prio=3) / packet,
        ether / Dot1AD(vlan=5) / Dot1Q(vlan=6) / packet,
        ether / ARP(pdst="10.99.0.1") / MARK,
        Ether(src=mac(9, 1), dst=mac(9, 2), type=0x88B5) / MARK,
    ]
    near, far = rig.client.tap("eth1"), rig.server.tap("eth0")
    # The first finds the neighbour.
    for sender, receiver, sent in (
        (near, far, frames[:1]),
        (near, far, frames),
        (far, near, frames),
    ):
        sender.send(*sent)
        heard = receiver.heard(
            lambda each: is_marked(each) and each.src == mac(9, 1), least=len(sent)
        )
        padded = ([bytes(each).ljust(60, b"\0") for each in both] for both in (heard, sent))
        assert sorted(next(padded)) == sorted(next(padded))


@pytest.mark.parametrize("underlay", [4, 6])
def test_the_outer_headers_have_the_inner_class_and_a_port_for_each_flow(rig, underlay):
    generation = rig.set_up(underlay=underlay)
    assert rig.echoes(7)
    if rig.way == "xdp":
        # A packet socket sees nothing of what XDP takes.
        rig.tail.do(api.Remove(generation.key, generation.stamp))
    link = rig.tail.tap("eth0")
    flows = [(family, tos, port) for family in (4, 6) for tos in (0xB8, 2) for port in (1, 2, 3)]
    frames = [to_server(rig, *each[:2]) / UDP(sport=each[2], dport=9) / MARK for each in flows]
    rig.client.tap("eth1").send(*(rig.forward_frame() / each for each in frames * 3))
    ports = {}
    for frame in link.heard(lambda each: is_marked(each) and VXLAN in each, least=36):
        outer, inner = frame.payload, frame[VXLAN].payload.payload
        classes = [each.tos if isinstance(each, IP) else each.tc for each in (outer, inner)]
        assert classes[0] == classes[1] != 0
        ports.setdefault((inner.version, inner.sport), []).append(outer.sport)
    assert len(ports) == 6 and all(len(each) == 6 for each in ports.values())
    # XDP leaves one packet a second to tc, where IPv6 takes the device, with its own hash.
    usual = [max(each, key=each.count) for each in ports.values()]
    assert sum(map(list.count, ports.values(), usual)) >= 36 - 2 * (rig.way == "xdp")
    assert len(set(usual)) > 3


def test_a_mark_of_congestion_reaches_the_inner_packet(rig, family):
    generation = rig.set_up()
    assert rig.echoes(7, family)
    server, ether = rig.server.tap("eth0"), sealed(generation.secrets[0])
    packets = (to_server(rig, family, tos) / TCP(flags="R") / MARK for tos in (0xB8 | 2, 0xB8))
    inject(rig, generation, *(ether / each for each in packets), tos=3)
    (arrived,) = (each.payload for each in server.heard(is_marked, least=1))
    assert (arrived.tos if family == 4 else arrived.tc) == 0xB8 | 3
    if family == 4:
        assert arrived.chksum == IP(bytes(IP(**arrived.fields | {"chksum": None}))).chksum


def test_only_what_must_takes_the_kernels_device(rig):
    # An open tunnel has no probes, which the device would count too.
    generation = rig.activate(rig.prepare(msgspec.structs.replace(rig.design(), secrets=())))
    assert rig.echoes(7)
    before = [through_the_device(node) for node in rig.platforms]
    assert carries_bulk(rig, 4, 100_000)
    for node, earlier in zip(rig.platforms, before, strict=True):
        used = tuple(new > old for new, old in zip(through_the_device(node), earlier, strict=True))
        by_device = rig.way == "device" or (rig.way != "xdp" and not rig.unpacks_in_tc)
        assert used == (by_device, rig.way == "device")
        hook = node.do(api.Inspect(generation.key, generation.stamp)).hook
        assert (hook == "xdp") == (rig.way == "xdp")


def test_a_silent_tunnel_is_a_fault_until_it_answers_again(rig):
    def causes():
        return [each.cause for each in rig.head.do(api.Health()).faults]

    underlay = 6 if rig.way in ("device", "xdp") else 4
    rig.set_up(underlay=underlay)
    (session,) = rig.head.controller.plane.shares.links._groups[0].sessions.values()
    wait_until(lambda: session.answered)
    near, far = (address(1, host, underlay) for host in (1, 2))
    rig.head.run(f"ip neighbour replace {far} lladdr {mac(9, 9)} dev eth1")
    try:
        wait_until(causes)
        assert causes() == [f"its tunnel to b ({near} to {far} on eth1) answers no probe"]
    finally:
        rig.head.run(f"ip neighbour delete {far} dev eth1")
    wait_until(lambda: not causes())


def test_an_ipsec_policy_is_obeyed_as_soon_as_it_is_there(rig):
    generation = rig.set_up()
    assert rig.echoes(7)
    ends = f"src {address(1, 1)} dst {address(1, 2)} proto udp dport 4789"
    for node, way in ((rig.head, "out"), (rig.tail, "in")):
        # It has no keys, so nothing may pass.
        node.run(f"ip xfrm policy add {ends} dir {way} tmpl proto esp")
        try:
            with node.inside():
                node.controller.follow_host()
            before = rig.tail.counters(generation)
            assert rig.blocks(7) and "forwarded" not in growth(rig, generation, before)
            assert node.do(api.Inspect(generation.key, generation.stamp)).hook != "xdp"
        finally:
            node.run("ip xfrm policy flush")
        node.do(api.Health())
        assert rig.echoes(7)


def assert_no_segment_is_lost(rig, family):
    """TCP would hide a wrong cut by sending again. A busy machine also makes it send again, but
    then both copies arrive."""
    listener, client = (e.socket(family, socket.SOCK_STREAM) for e in (rig.server, rig.client))
    for each in (listener, client):
        # The window then fits into every queue on the way. A veth's has 256 frames.
        each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    listener.bind((rig.server_address(family), 0))
    listener.listen()
    client.connect(listener.getsockname())
    server = rig.sockets.enter_context(listener.accept()[0])
    server.settimeout(LONG)

    def check(sender, receiver, tap):
        assert arrives_intact(sender, receiver, os.urandom(300_000))
        port, segments = sender.getsockname()[1], []

        def has_all():
            segments.extend(tap.heard(lambda each: TCP in each and each.sport == port))
            return sum(len(each[TCP].payload) for each in segments) == bytes_sent(sender)

        wait_until(has_all)

    check(client, server, rig.server.tap("eth0"))
    check(server, client, rig.client.tap("eth1"))


@pytest.mark.parametrize("offloads", ["gro on", "tso off gso off", "tx off gro on"])
def test_joined_packets_are_cut_rightly_after_a_second_tunnel(offloads):
    with rig_of("program", 3) as rig:
        for node in (rig.platforms[1], rig.tail):
            node.run(f"ethtool -K eth1 {offloads}; ethtool -K eth0 {offloads}")
        for rule in ("udp port 8", f"ether src {mac(9, 9)}"):
            generation = rig.set_up([wall(rule)])
            for family in (4, 6):
                assert_no_segment_is_lost(rig, family)
            for node in rig.platforms:
                tallies = counters.of_share(node.name, {}, node.counters(generation).items())
                assert not any(each.dropped for each in tallies), tallies
            rig.remove(generation)
        for end in (rig.client, rig.server):
            assert end.run("nstat -asz TcpInCsumErrors").split()[2] == "0"
