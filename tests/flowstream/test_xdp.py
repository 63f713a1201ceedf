"""XDP does to packets what tc does."""

import json
import os
import socket
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, address, mac, wait_until, wall, with_devices

NICS = ("eth0", "eth1")
SILENCE = """table inet t { chain c {
    type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }"""
NAT = ("nat", "NAT", "10.1.0.77")
GATEWAY = Path(__file__).parents[2] / "examples/pms/gateway.click"
REDIRECTS = [
    Action(f"to{each}", ActionKind.REDIRECT, "a-in", address=address(1, 2, each), port=8)
    for each in (4, 6)
]


def click(path):
    return [("click", "Click", f"FromDevice(in) -> {path} -> ToDevice(out)")]


IP4 = "c :: Classifier(12/0800, -); c [1] -> Discard; c [0] -> Strip(14) -> CheckIPHeader"
FRAMED = f"EtherEncap(0x0800, {mac(0, 1)}, {mac(1, 2)})"
CASES = {
    "firewall": ([wall("udp port 8")], {}),
    "wire": ([wall("udp port 8")], {"wire": True}),
    "NAT": ([NAT], {}),
    "mirror": ([("tap", "Mirror", "udp dst port 7")], {}),
    "redirect": ([wall("tcp port 9")], {"actions": REDIRECTS}),
    "padded": (click("Truncate(62) -> Pad(300)"), {"wire": True}),
    "wrapped": (
        click(f"{IP4} -> UDPIPEncap(10.8.0.1, 7, 10.8.0.2, 7) -> {FRAMED}"),
        {"wire": True},
    ),
    "cut up": (click(f"{IP4} -> IPFragmenter(68, false) -> {FRAMED}"), {"wire": True}),
}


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


def without_numbers(frame):
    """Leaves out the identifier that Click draws or counts up."""
    if IP in frame:
        frame[IP].id = frame[IP].chksum = 0
    return bytes(frame)


@pytest.mark.parametrize("case", CASES)
def test_both_hooks_give_the_same_frames_and_counts(rig, case):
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
        return (
            sorted(map(without_numbers if case in ("wrapped", "cut up") else bytes, forward)),
            sorted(shown),
            counts,
        )

    pms, options = CASES[case]
    generation = rig.activate(rig.prepare(with_devices(rig.design(pms, **options))))
    rig.head.run("ip link set eth1 mtu 1400")
    rig.server.run(f"nft '{SILENCE}'")
    try:
        assert hook(rig, generation) == "xdp" and has_program(rig)
        outcome()  # Neighbours are found, and the NAT makes its mappings.
        express = outcome()
        restart(rig, ())
        assert hook(rig, generation) != "xdp" and not has_program(rig)
        assert outcome() == express and len(express[0]) >= 20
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


def passes_tc(rig, frames, arrived):
    """Sends the frames, of which all must arrive. Returns how many tc saw."""
    seen, far = rig.head.tap("eth0"), rig.server.tap("eth0")
    rig.client.tap("eth1").send(*frames)
    assert len(far.heard(arrived, least=len(frames))) == len(frames)
    return len(seen.heard(lambda each: UDP in each))


def test_mirrors_redirects_and_routed_ipv6_stay_in_xdp(rig, family):
    generation = rig.set_up([("tap", "Mirror", "udp")], actions=REDIRECTS)
    kind, ends = IP if family == 4 else IPv6, {"src": rig.client_address(family)}
    frame = rig.forward_frame() / kind(**ends, dst=address(1, 9, family)) / UDP(sport=5, dport=7)
    rig.server.socket(family).bind(("", 8))

    def is_redirected(each):
        return UDP in each and each.dport == 8

    passes_tc(rig, [frame], is_redirected)
    assert passes_tc(rig, [frame] * 40, is_redirected) < 10
    assert len(rig.head.captured(generation, "tap")) == 41


def test_a_click_router_asks_by_arp_in_tc_and_forwards_in_xdp(rig):
    design = rig.design([("gateway", "Click", GATEWAY.read_text())], wire=True)
    assert hook(rig, rig.activate(rig.prepare(with_devices(design)))) == "xdp"
    frame = Ether(src=mac(0, 1), dst="02:00:00:00:01:01") / IP(src="192.168.1.9", dst="192.0.2.9")
    frame /= UDP(sport=5, dport=7)
    far = rig.server.tap("eth0")
    rig.client.tap("eth1").send(frame)
    (query,) = far.heard(lambda each: ARP in each and each.pdst == "203.0.113.1", least=1)
    answer = ARP(op=2, hwsrc=mac(9, 9), psrc=query.pdst, hwdst=query.hwsrc, pdst=query.psrc)
    far.send(Ether(src=mac(9, 9), dst=query.src) / answer)
    far.heard(quiet=0.2)

    def is_translated(each):
        is_later = bytes(each).endswith(b"later")
        return is_later and (each.dst, each[IP].src) == (mac(9, 9), "203.0.113.2")

    # The first frame is tried again after ever longer pauses, so it may come at any time.
    assert passes_tc(rig, [frame / b"later"] * 40, is_translated) == 0


@pytest.mark.parametrize(
    ("pms", "cause"),
    [
        ([("slow", "Shaper", "1Gbps")], "PM 'slow' needs tc"),
        (click("t :: Tee; t [1] -> ToDevice(in); t [0]"), "a PM copies packets"),
    ],
)
def test_a_chain_that_cannot_says_why_and_runs_in_tc(rig, pms, cause):
    generation = with_devices(rig.design(pms))
    (note,) = rig.head.do(api.Prepare(share_of(generation, 0), activate=True)).notes
    assert note == f"it runs in tc, not in XDP: {cause}"
    assert hook(rig, generation) != "xdp" and rig.echoes(7)
    rig.head.do(api.Flush())
    wait_until(lambda: not has_program(rig))
