"""What tenants share beside the fragments: the worker, the tickets, and the rows of counters."""

import contextlib
import os
import signal

from scapy.layers.inet import IP, UDP

from flowsig.nslp import platform_api as api
from flowstream.programs import layout
from tests.flowstream.rig import Rig, wait_until, wall
from tests.flowstream.test_fragments import listener

DELAY = ("slow", "Shaper", "DELAY 1ms, CAPACITY 100000")
DOUBLING = """FromDevice(virtual) -> both :: Tee; out :: ToDevice(virtual);
    both[0] -> out; both[1] -> out;"""


@contextlib.contextmanager
def worker_behind(rig):
    """As if it could not keep up."""
    pid = rig.head.controller.plane.slow_path._worker[0].pid
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def send(rig, port, count, size=10):
    header = IP(src=rig.client_address(), dst=rig.server_address()) / UDP(sport=5000, dport=port)
    rig.client.tap("eth1").send(*[bytes(rig.forward_frame() / header / bytes(size))] * count)


def two_tenants(rig, loud_pm):
    loud = rig.set_up([loud_pm], only="udp dst port 8", tenant="loud")
    quiet = rig.set_up([DELAY], only="udp dst port 7", tenant="quiet")
    assert rig.echoes(7, patience=20)
    listener(rig.server, 8)
    return loud, quiet, listener(rig.server, 7)


def test_a_busy_shaper_costs_another_tenant_nothing_and_its_own_drops_are_counted(one):
    loud, _, server = two_tenants(one, DELAY)
    with worker_behind(one):
        send(one, 8, 5000)
        send(one, 7, 100)
    server.settimeout(10)
    assert [server.recv(99) for _ in range(100)] == [bytes(10)] * 100
    wait_until(lambda: sum(map(one.head.counters(loud).get, ("forwarded", "unsent"))) == 5000)
    before = one.head.counters(loud)["forwarded"]
    send(one, 8, 1000)
    wait_until(lambda: one.head.counters(loud)["forwarded"] == before + 1000)


def test_one_tenants_copies_take_no_ticket_from_another(one):
    loud, _, server = two_tenants(one, ("twice", "Click", DOUBLING))
    with worker_behind(one):
        send(one, 7, 100)
        send(one, 8, 40_000)
    server.settimeout(10)
    assert [server.recv(99) for _ in range(100)] == [bytes(10)] * 100
    wait_until(lambda: one.head.counters(loud)["forwarded"] == 80_000)
    assert not one.head.controller.plane.pins[layout.RESUME_RECORDS]


def test_what_the_worker_has_no_room_for_is_counted():
    with Rig(1) as rig:
        for node in rig.nodes:
            node.run("ip link set eth0 mtu 65000; ip link set eth1 mtu 65000", check=False)
        generation = rig.set_up([("slow", "Shaper", "DELAY 60s, CAPACITY 100000")])
        pins = rig.head.controller.plane.pins
        for _ in range(3):
            send(rig, 7, 500, 60_000)
            wait_until(lambda: not pins[layout.RESUME_RECORDS], 20)
        held = -(-(64 << 20) // (60_000 + 42 + 14 + layout.RESUME_RECORD.size))
        wait_until(lambda: rig.head.counters(generation)["unsent"] == 1500 - held)


def test_counters_take_little_memory_and_count_for_every_pm(one):
    """A platform with thousands of PMs has their rows in a second table."""
    pins = one.head.controller.plane.pins
    spec = pins[layout.COUNTERS].spec
    assert spec.capacity * spec.value_size <= 1 << 19
    wires = [(f"w{each}", "Wire", "") for each in range(127)]
    for port in range(100, 133):
        one.set_up(wires, only=f"udp dst port {port}", service=str(port))
    last = one.set_up([wall("udp dst port 8")], only="udp dst port 7-8")
    share = one.head.controller.plane.shares.find(last.key, last.stamp)
    assert min(share.service_slot, *share.pm_slots) >= spec.capacity
    assert one.echoes(7) and one.blocks(8)
    counted = one.head.counters(last)
    assert [counted[each] for each in ("forwarded", "returned", "wall.dropped")] == [1, 1, 1]
    assert "1 " in one.head.do(api.ReadHandler(last.key, last.stamp, "wall", "hits")).text


def test_the_worker_holds_jumbo_frames():
    with Rig(1) as rig:
        for node in rig.nodes:
            node.run("ip link set eth0 mtu 9000; ip link set eth1 mtu 9000", check=False)
        rig.set_up([DELAY])
        assert rig.echoes(7, size=8900, patience=20)
