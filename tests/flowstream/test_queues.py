"""Packets that wait in the kernel's qdiscs. `tests/kernels` runs those for fq, where it exists."""

import json
import os
import socket
import time

import pytest
from scapy.layers.inet import IP, UDP

from flowsig.nslp import platform_api as api
from flowstream.programs import layout, queueing
from flowstream.shares import queues
from tests.flowstream.rig import Rig, wait_until, wall
from tests.flowstream.test_fragments import listener
from tests.flowstream.test_pms import arrives_intact

FRAME_BYTES, HEADERS = 1000, 42
TIMESTAMP = 35
CLICK = "FromDevice(pm-ingress) -> q :: Queue(100) -> {} -> ToDevice(pm-egress)"


def send(rig, count, port=7, first=0, size=FRAME_BYTES):
    header = IP(src=rig.client_address(), dst=rig.server_address()) / UDP(sport=5000, dport=port)
    head = bytes(rig.forward_frame() / header / bytes(size - HEADERS))[: HEADERS - 2] + bytes(2)
    frames = (head + n.to_bytes(size - HEADERS) for n in range(first, first + count))
    rig.client.tap("eth1").send(*frames)


def arrivals(server, count):
    """The number in each datagram, and the time at which the kernel got it."""
    found = []
    for _ in range(count):
        data, ((_, _, stamp),), _, _ = server.recvmsg(2000, 64)
        seconds, nanoseconds = memoryview(stamp).cast("q")
        found.append((int.from_bytes(data), seconds + nanoseconds / 1e9))
    return found


def stamping(rig, port=7, checks=True):
    """A socket of the server's, whose address the platform has already resolved."""
    assert not checks or rig.echoes(port, size=1, patience=20)
    server = listener(rig.server, port)
    server.setsockopt(socket.SOL_SOCKET, TIMESTAMP, 1)
    server.settimeout(10)
    return server


def is_paced(server, count, started, gap, early=0.002):
    """Whether all come, and none before its turn. A busy machine can only make them later."""
    found = arrivals(server, count)
    assert sorted(number for number, _ in found) == list(range(count))
    return all(at >= started + number * gap - early for number, at in found)


def turns_since(started):
    """How many frames of 1500 bytes may have left at 2 kBps. It is 0 unless the test is held up."""
    return int((time.monotonic() - started) / 0.7)


def backlog(node):
    qdiscs = json.loads(node.run("tc -s -j qdisc show dev flowsigq0"))
    return sum(each["qlen"] for each in qdiscs if each["kind"] == "htb")


def read(rig, generation, handler):
    return rig.head.do(api.ReadHandler(generation.key, generation.stamp, "pm", handler)).text


@pytest.fixture(scope="module")
def standing():
    with Rig(1, wire_nics=("eth0", "eth1")) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()
    assert standing.head.run("tc class show dev flowsigq0") == ""


def test_a_shaper_paces_and_loses_nothing_while_flowstream_is_down(rig):
    generation = rig.set_up([("pm", "Shaper", "800kbps, BURST 0"), wall("udp port 8")])
    assert rig.head.controller.plane.slow_path._worker is None
    server, started = stamping(rig), time.time()
    send(rig, 20)
    rig.head.stop()
    send(rig, 20, first=20)
    send(rig, 1, port=8)
    assert is_paced(server, 40, started, 0.01)
    send(rig, 60)
    rig.head.start()
    assert len(arrivals(server, 60)) == 60
    counted = rig.head.counters(generation)
    assert (counted["forwarded"], counted["wall.dropped"], counted["unsent"]) == (101, 1, 0)
    assert 60 < counted["pm.held"] < 101
    assert read(rig, generation, "length") == "forward 0\nreturn 0"


def test_the_capacity_holds_and_a_deletion_leaves_nothing(rig):
    generation = rig.set_up([("pm", "Shaper", "2kBps, BURST 0, CAPACITY 5")])
    started = time.monotonic()
    send(rig, 10, size=1500)
    forward, back = map(int, read(rig, generation, "length").split()[1::2])
    waiting, dropped = backlog(rig.head), rig.head.counters(generation)["pm.queue-full"]
    gone = turns_since(started)
    assert back == 0 and 5 - gone <= min(forward, waiting) <= max(forward, waiting) <= 5
    assert 4 - gone <= dropped <= 4


def test_packets_within_the_rate_pass_no_qdisc(rig):
    rig.set_up([("pm", "Shaper", "1Gbps")])
    before = rig.head.run("tc -s qdisc show dev flowsigq0")
    assert rig.echoes(7)
    assert rig.head.run("tc -s qdisc show dev flowsigq0") == before


@pytest.mark.parametrize(
    "elements", ["BandwidthShaper(100kBps)", "BandwidthRatedUnqueue(100kBps, BURST_BYTES 1)"]
)
def test_click_shapes_bytes_in_the_kernel(rig, elements):
    rig.set_up([("pm", "Click", CLICK.format(elements))])
    server, started = stamping(rig), time.time()
    rig.head.stop()
    send(rig, 10)
    assert is_paced(server, 10, started, 0.01)
    rig.head.start()


@pytest.mark.parametrize("offloads", ["on", "off"])
def test_joined_packets_come_back_whole_or_as_segments(rig, offloads):
    generation = rig.set_up([("pm", "Shaper", "100Mbps, BURST 0")])
    rig.head.run(f"ethtool -K flowsigq0 tx {offloads}")
    waiting, sender = (each.socket(kind=socket.SOCK_STREAM) for each in (rig.server, rig.client))
    waiting.bind(("", 0))
    waiting.listen()
    sender.settimeout(20)
    sender.connect((rig.server_address(), waiting.getsockname()[1]))
    with waiting.accept()[0] as receiver:
        assert arrives_intact(sender, receiver, os.urandom(500_000))
    rig.head.run("ethtool -K flowsigq0 tx on")
    wait_until(lambda: not rig.head.controller.plane.pins[layout.QUEUED])
    assert read(rig, generation, "length") == "forward 0\nreturn 0"


def test_a_pm_at_its_quota_costs_another_tenant_nothing(rig):
    slow = ("pm", "Shaper", "2kBps, BURST 0, CAPACITY 100000")
    loud = rig.set_up([slow], only="udp dst port 8", tenant="loud")
    rig.set_up([("pm", "Shaper", "8Mbps, BURST 0")], only="udp dst port 7", tenant="quiet")
    server, most = stamping(rig), layout.HELD_BYTES_A_PM // queueing.MIN_CHARGE
    send(rig, most + 500, port=8)
    counted = rig.head.counters(loud)
    assert counted["unsent"] > 400 and most - 50 < backlog(rig.head) <= most
    send(rig, 20)
    assert len(arrivals(server, 20)) == 20


@pytest.mark.parametrize(
    "damage", ["ip link delete flowsigq0", "tc qdisc delete dev flowsigq0 root"]
)
def test_the_device_is_mended_and_its_lost_packets_are_counted(rig, damage, monkeypatch):
    generation = rig.set_up([("pm", "Shaper", "2kBps, BURST 0")], only="udp dst port 8")
    rig.set_up([("pm", "Shaper", "800kbps, BURST 0")], only="udp dst port 7", service="2")
    server = stamping(rig)
    started = time.monotonic()
    send(rig, 4, port=8, size=1500)
    rig.head.run(damage)
    gone = turns_since(started)
    monkeypatch.setattr(queues, "_OVERDUE_NS", -(10**12))
    rig.head.controller.plane.slow_path.queues._sweep_due = 0
    rig.head.do(api.Health())
    assert 3 - gone <= rig.head.counters(generation)["unsent"] <= 3
    started = time.time()
    send(rig, 5)
    assert is_paced(server, 5, started, 0.01)


def test_a_delay_waits_in_fq_or_else_the_reply_names_the_worker(rig):
    has_fq = "fq" in rig.head.run("tc qdisc add dev lo root fq; tc qdisc show dev lo", check=False)
    generation = rig.set_up([("pm", "Shaper", "PACKETS 100, BURST 0, DELAY 50ms")], wire=True)
    rig.client.run("ip address add 10.9.0.1/24 dev eth1")
    rig.server.run("ip address add 10.9.0.2/24 dev eth0")
    notes = rig.head.controller.plane.shares.find(generation.key, generation.stamp).notes
    assert any("in the worker" in each and "no fq qdisc" in each for each in notes) != has_fq
    server, client, started = stamping(rig, checks=False), rig.client.socket(), time.time()
    if has_fq:
        rig.head.stop()
    for number in range(10):
        client.sendto(number.to_bytes(), ("10.9.0.2", 7))
    # ARP, which is no IP, is delayed each way first.
    assert is_paced(server, 10, started + 0.15, 0.01)
    if has_fq:
        rig.head.start()
