"""Traffic from real sockets: sizes, TTL, ICMP errors, offloads, captures."""

import errno
import hashlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6PacketTooBig, ICMPv6TimeExceeded, IPv6
from scapy.packet import Raw

from flowsig.nslp.model import Action, ActionKind
from flowstream.programs.answers.icmp_error import ANSWERS_PER_SECOND, BURST
from flowstream.programs.layout import CAPTURE_CHUNKS
from tests.flowstream.rig import LONG, Rig, address, bytes_sent, mac, wait_until, wall

EXAMPLE = (
    [
        wall("http port 8080"),
        ("mirror", "Mirror", "udp port 10000"),
        ("queue", "SimpleQueue", "8012"),
    ],
    [wall("udp port 4600")],
    [wall("http port 8080")],
)
IP_MTU_DISCOVER, NEVER_SET_DF = 10, 0


def packet_to_server(rig, family, ttl=64):
    ends = {"src": rig.client_address(family), "dst": rig.server_address(family)}
    if family == 4:
        return rig.forward_frame() / IP(ttl=ttl, flags="DF", **ends)
    return rig.forward_frame() / IPv6(hlim=ttl, **ends)


def connect(rig, family, port=80):
    listener = rig.server.socket(family, socket.SOCK_STREAM)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((rig.server_address(family), port))
    listener.listen()
    client = rig.client.socket(family, socket.SOCK_STREAM)
    client.connect(listener.getsockname())
    server = rig.sockets.enter_context(listener.accept()[0])
    server.settimeout(LONG)
    return client, server


def arrives_intact(sender, receiver, size=4_000_000):
    data, digest = random.Random(size).randbytes(size), hashlib.sha256()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sender.sendall, data)
        while size:
            piece = receiver.recv(size)
            digest.update(piece)
            size -= len(piece)
    return digest.digest() == hashlib.sha256(data).digest()


def set_offloads(rig, state):
    for node in rig.nodes:
        features = " ".join(f"{each} {state}" for each in ("rx", "tx", "sg", "tso", "gso"))
        node.run(f"for nic in eth0 eth1; do ethtool -K $nic {features}; done", check=False)


def has_right_checksums(frame):
    again = frame.copy()
    for layer in list(again.iterpayloads())[1:3]:
        for name in ("chksum", "cksum"):
            layer.fields.pop(name, None)
        layer.raw_packet_cache = None
    return bytes(again) == bytes(frame)


def test_traffic_flows_only_while_the_service_is_active(three, family):
    generation = three.prepare(three.design(*EXAMPLE))
    assert three.blocks(7, family)
    three.activate(generation)
    assert three.echoes(7, family)
    for node in three.platforms:
        counters = node.counters(generation)
        assert (counters["forwarded"], counters["returned"], counters["wall.passed"]) == (1, 1, 2)
    three.remove(generation)
    assert three.blocks(7, family)


@pytest.mark.parametrize("offloads", ["on", "off"])
def test_the_example_carries_tcp_and_the_first_datagram_of_any_size(offloads):
    with Rig(3) as rig:
        set_offloads(rig, offloads)
        generation = rig.set_up(*EXAMPLE)
        for family, mss in ((4, 1410), (6, 1390)):
            for size in (100, 1472, 1452, 4000, 30_000):
                assert rig.echoes(10000, family, size), (family, size)
            assert rig.blocks(4600, family, 4000)
            client, server = connect(rig, family)
            timestamps = 12
            for end in (client, server):
                seen = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
                assert seen == mss - timestamps
            assert arrives_intact(client, server)
            assert arrives_intact(server, client)
        assert rig.head.counters(generation)["too-big"] == 0
        assert rig.platforms[1].counters(generation)["wall.dropped"] == 6


def test_over_an_ipv6_underlay_senders_learn_the_mtu(family):
    with Rig(2) as rig:
        rig.set_up(underlay=6)
        # Each end loses one datagram to learn it. IPv4's fragments carry no DF, and lose none.
        outcomes = [rig.echoes(7, family, 4000, patience=0.3) for _ in range(3)]
        assert outcomes == [family == 4, family == 4, True]
        client, server = connect(rig, family)
        assert arrives_intact(client, server)


def test_tcp_flows_after_gro_was_turned_off_everywhere_and_beside_a_packet_socket():
    with Rig(2) as rig:
        generation = rig.set_up()
        rig.tail.run("for nic in eth0 eth1 flowsig0; do ethtool -K $nic gro off; done")
        rig.tail.tap("eth0")
        assert rig.tail.counters(generation)["forwarded"] == 0
        assert arrives_intact(*connect(rig, 4))


def test_tcp_finds_a_narrow_link_behind_the_tail(family):
    with Rig(2) as rig:
        set_offloads(rig, "off")
        rig.tail.run("ip link set eth1 mtu 1300")
        generation = rig.set_up([wall("allow tcp dst port 80")])
        client, server = connect(rig, family)
        assert arrives_intact(client, server, 500_000)
        assert rig.tail.counters(generation)["too-big"] > 0
        assert "mtu 1300" in rig.client.run(f"ip route get {rig.server_address(family)}")


@pytest.mark.parametrize("offloads", ["on", "off"])
def test_ipv4_without_df_is_fragmented_for_a_narrow_link(offloads):
    with Rig(1) as rig:
        set_offloads(rig, offloads)
        rig.tail.run("ip link set eth1 mtu 600")
        rig.server.run("ip link set eth0 mtu 600")
        rig.set_up()
        client, server = rig.udp_pair(7)
        client.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, NEVER_SET_DF)
        for size in (572, 573, 1001, 1472, 4000):
            payload = random.Random(size).randbytes(size)
            client.send(payload)
            assert server.recv(5000) == payload


def test_joined_tcp_without_df_is_told_of_a_narrow_link():
    with Rig(1) as rig:
        rig.tail.run("ip link set eth1 mtu 600")
        generation = rig.set_up()
        client, server = connect(rig, 4)
        client.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, NEVER_SET_DF)
        assert arrives_intact(client, server, 500_000)
        assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) < 600
        assert rig.head.counters(generation)["too-big"] < 20


def test_an_oversized_tcp_segment_is_answered_with_the_tunnels_mtu(three, family):
    three.set_up()
    client = three.client.tap("eth1")
    segment = packet_to_server(three, family) / TCP(dport=80, flags="A")
    client.send(segment / Raw(bytes(1514 - len(segment))))
    (error,) = client.heard(lambda frame: ICMP in frame or ICMPv6PacketTooBig in frame, least=1)
    assert has_right_checksums(error)
    if family == 4:
        assert (error[ICMP].type, error[ICMP].code, error[ICMP].nexthopmtu) == (3, 4, 1450)
        assert error[IP].len == 576
    else:
        assert (error[ICMPv6PacketTooBig].mtu, len(error[IPv6])) == (1450, 1280)


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_the_mss_is_clamped_wherever_it_stands(three, family, padding):
    three.set_up()
    client, server = three.client.tap("eth1"), three.server.tap("eth0")
    for offered in (9000, 536):
        options = [("NOP", None)] * padding + [("SAckOK", b""), ("MSS", offered)]
        client.send(packet_to_server(three, family) / TCP(dport=81, options=options))
    syns = server.heard(lambda frame: TCP in frame and frame[TCP].dport == 81, least=2)
    assert [dict(each[TCP].options)["MSS"] for each in syns] == [{4: 1410, 6: 1390}[family], 536]
    assert all(map(has_right_checksums, syns))


def test_each_platform_lowers_the_ttl_and_answers_its_expiry(three, family):
    three.set_up([wall("allow udp dst port 33434")], only="udp dst port 33434")
    client, server = three.client.tap("eth1"), three.server.tap("eth0")
    for ttl in (1, 2, 3, 4):
        client.send(packet_to_server(three, family, ttl) / UDP(dport=33434) / Raw(b"odd"))
    (probe,) = server.heard(lambda frame: UDP in frame, least=1)
    assert probe.payload.fields["ttl" if family == 4 else "hlim"] == 1
    assert has_right_checksums(probe)
    expired = client.heard(
        lambda f: ICMPv6TimeExceeded in f or (ICMP in f and f[ICMP].type == 11), least=3
    )
    assert sorted(each.payload.src for each in expired) == [address(n, 2, family) for n in range(3)]
    assert all(map(has_right_checksums, expired))


def test_an_error_survives_a_checksum_that_the_sender_left_to_its_nic(family):
    with Rig(1) as rig:
        rig.head.run("ethtool -K eth0 tx off")
        rig.set_up()
        tap, (client, _) = rig.client.tap("eth1"), rig.udp_pair(7, family)
        client.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, 1)
        if family == 6:
            client.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 1)
        client.send(b"probe")
        (error,) = tap.heard(lambda frame: ICMP in frame or ICMPv6TimeExceeded in frame, least=1)
        assert has_right_checksums(error)
        assert bytes(error).endswith(b"probe")


def test_errors_are_rate_limited_and_never_answer_errors(one):
    generation = one.set_up()
    client = one.client.tap("eth1")
    client.send(packet_to_server(one, 4, ttl=1) / ICMP(type=3) / Raw(bytes(28)))
    assert client.heard(lambda frame: ICMP in frame) == []

    def answers_heard():
        return int(one.client.run("nstat -asz IcmpInTimeExcds").split()[2])

    before, started = answers_heard(), time.monotonic()
    client.send(*[bytes(packet_to_server(one, 4, ttl=1) / UDP())] * 5000)
    assert one.head.counters(generation)["ttl-expired"] == 5001
    seconds = time.monotonic() - started
    assert BURST <= answers_heard() - before <= cpu_count() * (BURST + seconds * ANSWERS_PER_SECOND)


def test_an_icmp_error_follows_the_flow_that_it_quotes(three, family):
    three.set_up([wall("allow udp dst port 9")], only="udp dst port 9")
    client = three.client.socket(family)
    client.connect((three.server_address(family), 9))
    client.send(b"is anyone there?")
    with pytest.raises(OSError, match=f"Errno {errno.ECONNREFUSED}"):
        client.recv(100)


def test_rules_see_a_reply_swapped(three, family):
    three.set_up([wall("allow udp dst port 53")])
    assert three.echoes(53, family)
    inside, outside = three.client.socket(family), three.server.socket(family)
    inside.bind((three.client_address(family), 53))
    inside.settimeout(0.05)
    outside.sendto(b"unasked", inside.getsockname())
    with pytest.raises(TimeoutError):
        inside.recv(100)


def test_a_mirror_keeps_both_directions_and_every_fragment(three, family):
    generation = three.set_up(*EXAMPLE)
    assert three.echoes(10000, family, 4000)
    assert three.echoes(10001, family, 100)
    frames = three.head.captured(generation, "mirror")
    ends = [three.client_address(family)] * 3 + [three.server_address(family)] * 3
    assert [frame.payload.src for frame in frames] == ends
    assert frames[0][UDP].dport == 10000
    assert three.head.captured(generation, "mirror") == frames


def test_a_mirror_keeps_large_packets_whole(one):
    generation = one.set_up([("mirror", "Mirror", "tcp")])
    client, server = connect(one, 4)
    assert arrives_intact(client, server, 300_000)

    def segments():
        frames = one.head.captured(generation, "mirror")
        return [each[TCP] for each in frames if each.sport == client.getsockname()[1]]

    # TCP may send a part again, cut in another way, and the mirror must have that too.
    wait_until(lambda: sum(len(each.payload) for each in segments()) == bytes_sent(client))
    syn, *others = segments()
    data, joined = random.Random(300_000).randbytes(300_000), bytearray(300_000)
    for each in (each for each in others if Raw in each):
        start = (each.seq - syn.seq - 1) % 2**32
        place = slice(start, start + len(each.load))
        assert each.load == data[place]
        joined[place] = each.load
    assert joined == data
    assert max(len(each.payload) for each in others) > 5000


def test_a_full_mirror_keeps_the_newest(one):
    generation = one.set_up([("mirror", "Mirror", ""), wall("all")])
    start = bytes(packet_to_server(one, 4) / UDP(dport=9) / Raw(bytes(4)))[:-4]
    one.client.tap("eth1").send(*(start + n.to_bytes(4) for n in range(CAPTURE_CHUNKS + 10)))
    numbers = [int.from_bytes(each.load) for each in one.head.captured(generation, "mirror")]
    assert numbers == list(range(10, CAPTURE_CHUNKS + 10))


def test_a_next_hop_is_used_where_the_host_has_no_route(one, family):
    far = {4: "203.0.113.9", 6: "2001:db8::9"}[family]
    hop = Action("hop", ActionKind.FORWARD, "a-out", address=one.server_address(family))
    one.set_up(actions=[hop])
    server = one.server.tap("eth0")
    one.client.socket(family).sendto(b"onward", (far, 9))
    (frame,) = server.heard(lambda frame: UDP in frame, least=1)
    assert (frame.dst, frame.payload.dst) == (mac(1, 2), far)
