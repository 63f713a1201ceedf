"""XDP does to packets what tc does."""

import json
import os
import socket

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, address, wait_until, wall

NICS = ("eth0", "eth1")
SILENCE = """table inet t { chain c {
    type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }"""
NAT = ("nat", "NAT", "10.1.0.77")


@pytest.fixture(scope="module")
def standing():
    with Rig(1, start=False) as rig:
        rig.prepare_for_xdp()
        yield rig


@pytest.fixture
def rig(standing):
    standing.head.start(xdp_nics=NICS, wire_nics=NICS, claim_addresses=("10.1.0.77/32",))
    yield standing
    standing.clear()
    standing.head.stop()


def hook(rig, generation):
    return rig.head.do(api.Inspect(generation.key, generation.stamp)).hook


def restart(rig, xdp_nics):
    rig.head.stop()
    rig.head.start(xdp_nics=xdp_nics)


def has_program(rig):
    return "xdp" in json.loads(rig.head.run("ip -j link show eth0"))[0]


def frames(rig):
    ends = {"src": rig.client_address(), "dst": rig.server_address()}
    ends6 = {"src": rig.client_address(6), "dst": rig.server_address(6)}
    udp = UDP(sport=5000, dport=7)
    packets = [
        *(IP(**ends, id=n) / udp / bytes(n) for n in range(20)),
        IP(**ends) / UDP(sport=5000, dport=7, chksum=0),
        IP(**ends) / UDP(sport=5000, dport=8),
        IP(**ends) / TCP(sport=5001, dport=7, flags="A"),
        IP(**ends, ttl=1) / udp,
        IP(**ends, flags="DF") / udp / bytes(1400),
        IP(**ends, len=200) / udp,
        IPv6(**ends6) / udp,
        *fragment(IP(**ends, id=99) / udp / bytes(200), 120),
        Dot1Q(vlan=5) / IP(**ends) / udp,
    ]
    return [rig.forward_frame() / each for each in packets]


@pytest.mark.parametrize(
    ("pms", "wire"), [([wall("udp port 8")], False), ([wall("udp port 8")], True), ([NAT], False)]
)
def test_both_hooks_give_the_same_frames_and_counts(rig, pms, wire):
    def is_ours(frame):
        quoted = frame[ICMP].payload if ICMP in frame and IP in frame else frame
        return getattr(quoted, "dport", 0) in (7, 8) or getattr(frame, "frag", 0) > 0

    def outcome():
        before = rig.head.counters(generation)
        near, far = rig.client.tap("eth1"), rig.server.tap("eth0")
        near.send(*frames(rig))
        forward = far.heard(is_ours, quiet=0.3)
        back = near.heard(lambda each: is_ours(each) and each[IP].src == address(0, 2))
        after = rig.head.counters(generation)
        counts = {name: after[name] - before[name] for name in after if "pass" not in name}
        del counts["forwarded"], counts["returned"]
        shown = [(each[ICMP].type, bytes(each[ICMP].payload)) for each in back]
        return sorted(map(bytes, forward)), sorted(shown), counts

    generation = rig.set_up(pms, wire=wire)
    rig.head.run("ip link set eth1 mtu 1400")
    rig.server.run(f"nft '{SILENCE}'")
    try:
        assert hook(rig, generation) == "xdp" and has_program(rig)
        outcome()  # Neighbours are found, and the NAT makes its mappings.
        express = outcome()
        restart(rig, ())
        assert hook(rig, generation) != "xdp" and not has_program(rig)
        assert outcome() == express and len(express[0]) >= 24
    finally:
        rig.server.run("nft delete table inet t")
        rig.head.run("ip link set eth1 mtu 1500")


def test_most_packets_never_reach_tc_even_with_the_daemon_down(rig):
    generation = rig.set_up([wall("udp port 8"), NAT, wall("udp port 9", "second")])
    assert rig.echoes(7, size=4000) and rig.blocks(8) and rig.echoes(7, family=6)
    rig.head.stop()
    listener, sender = (each.socket(kind=socket.SOCK_STREAM) for each in (rig.server, rig.client))
    listener.bind(("", 80))
    listener.listen()
    sender.settimeout(20)
    sender.connect((rig.server_address(), 80))
    with listener.accept()[0] as receiver:
        assert arrives_intact(sender, receiver, os.urandom(1_000_000))
    # A packet socket sees what comes to tc, but not what XDP sends on.
    seen = rig.head.tap("eth0")
    assert all(rig.echoes(7) for _ in range(40))
    assert len(seen.heard(lambda each: UDP in each)) < 20
    rig.head.start()
    assert hook(rig, generation) == "xdp" and rig.head.counters(generation)["forwarded"] > 700


def test_a_chain_that_cannot_says_why_and_runs_in_tc(rig):
    generation = rig.design([("tap", "Mirror", "udp")])
    (note,) = rig.head.do(api.Prepare(share_of(generation, 0), activate=True)).notes
    assert note == "it runs in tc, not in XDP: PM 'tap' needs tc"
    assert hook(rig, generation) != "xdp" and rig.echoes(7)
    rig.head.do(api.Flush())
    wait_until(lambda: not has_program(rig))
