"""LoadBalancer, FlowCache and FlowMonitor."""

import struct
import time
from collections import Counter

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.l2 import Ether
from scapy.layers.netflow import NetflowHeader, NetflowRecordV9, netflowv9_defragment

from flowsig.middleboxes import catalogue
from flowsig.middleboxes.load_balancer import maglev
from flowsig.pattern import contains, parse_filter
from tests.middleboxes.frames import (
    CLIENT,
    SECOND,
    SERVER,
    frame,
    one,
    periodic,
    ports,
    refusal,
    tcp,
    udp,
    updated,
)
from tests.pm.engines import both, pm_of

VIRTUAL = "203.0.113.10"
SIX = {"source": "fd00:18::2", "destination": "fd00:19::2"}


def owners(names, weight=1):
    weights = dict.fromkeys(names, 1) | {names[0]: weight}
    return [names[at] for at in maglev.slots(weights)]


def test_maglev_is_even_and_moves_little():
    names = [f"10.0.0.{at}" for at in range(10)]
    before, after = owners(names), owners(names[1:])
    assert max(Counter(before).values()) - min(Counter(before).values()) <= 1
    moved = sum(old != new for old, new in zip(before, after, strict=True) if old != names[0])
    assert moved < maglev.SLOTS * 0.03
    assert owners(names[::-1]) == before
    assert abs(owners(names[:2], weight=3).count(names[0]) - maglev.SLOTS * 0.75) <= 1


def backend(box, port, **more):
    return Ether(one(box, tcp(ours=port, destination=VIRTUAL, **more))).payload.dst


def test_flows_survive_a_change_of_back_ends():
    with both("LoadBalancer", f"{VIRTUAL}, BACKENDS 10.0.0.1 10.0.0.2, TIMEOUT 60") as box:
        chosen = [backend(box, port) for port in range(30)]
        assert min(map(chosen.count, ("10.0.0.1", "10.0.0.2"))) >= 8
        with updated(box, "backends", "10.0.0.3") as later:
            assert [backend(later, port) for port in range(30)] == chosen
            answer = tcp(b"x", ours=0, destination=chosen[0], back=True)
            assert one(later, answer, 1) == tcp(b"x", ours=0, destination=VIRTUAL, back=True)
            assert f"10.0.0.1 {chosen.count('10.0.0.1')} draining" in later.read("load")
            assert backend(later, 99) == backend(later, 1, flags="S") == "10.0.0.3"
            later.act("evict", chosen[2])
            assert backend(later, 2) == "10.0.0.3"
            later.clock += 61 * SECOND
            assert {backend(later, port) for port in range(9)} == {"10.0.0.3"}


@pytest.mark.parametrize(
    ("client", "virtual", "real", "text"),
    [(CLIENT, VIRTUAL, SERVER, SERVER), ("fd00:18::2", "fd00::9", "fd00:19::2", "[fd00:19::2]")],
)
def test_addresses_ports_and_checksums_are_rewritten_both_ways(client, virtual, real, text):
    near, far = {"source": client, "destination": virtual}, {"source": client, "destination": real}
    with both("LoadBalancer", f"{virtual}, PORT 80, BACKENDS {text}:8080") as box:
        for make in (udp, tcp):
            assert one(box, make(b"ask", **near)) == make(b"ask", theirs=8080, **far)
            answer = make(b"ok", theirs=8080, back=True, **far)
            assert one(box, answer, 1) == make(b"ok", back=True, **near)
        assert not box.push(udp(theirs=81, **near)) and box.counters["not-served"] == 1
        for other, port in ((udp(**far), 0), (udp(theirs=22, back=True, **far), 1)):
            assert one(box, other, port) == other
        assert box.read("flows").splitlines()[0].endswith(f":1000 {text}:8080")


def test_errors_and_echoes_follow_their_flows():
    with both("LoadBalancer", f"{VIRTUAL}, BACKENDS {SERVER}") as box:
        assert one(box, frame(ICMP(id=7), destination=VIRTUAL)) == frame(ICMP(id=7))
        reply = ICMP(type=0, id=7)
        assert one(box, frame(reply, back=True), 1) == frame(reply, back=True, destination=VIRTUAL)
        asked = udp(b"ask!", destination=VIRTUAL)
        error = frame(ICMP(type=3, code=3), one(box, asked)[14:], back=True)
        seen = frame(ICMP(type=3, code=3), asked[14:], back=True, destination=VIRTUAL)
        assert one(box, error, 1) == seen
        with updated(box, "backends", "") as later:
            assert later.push(asked) and not later.push(udp(ours=2, destination=VIRTUAL))


def test_a_flood_pushes_no_assured_flow_out():
    with both("LoadBalancer", f"{VIRTUAL}, BACKENDS {SERVER}, CAPACITY 4") as box:
        box.push(udp(destination=VIRTUAL))
        answer = one(box, udp(back=True), 1)
        box.push(udp(destination=VIRTUAL))
        assert all(box.push(udp(ours=port, destination=VIRTUAL)) for port in range(30))
        assert one(box, udp(back=True), 1) == answer == udp(back=True, destination=VIRTUAL)


def test_replies_of_the_whole_pool_are_let_back():
    pm = pm_of("LoadBalancer", f"{VIRTUAL}, BACKENDS 10.0.0.1, POOL 10.0.0.0/24")
    left = catalogue.configure(pm).rewritten(parse_filter(f"dst host {VIRTUAL}"))
    assert contains(left, parse_filter("dst net 10.0.0.0/24"))
    assert not contains(left, parse_filter("dst host 10.0.1.1"))


def test_a_flow_cache_follows_both_directions_until_they_end():
    with both("FlowCache", "TCP_TIMEOUT 100, TCP_DONE_TIMEOUT 5, UDP_TIMEOUT 20") as box:
        box.clock = SECOND
        box.push(tcp(b"12345"))
        box.push(tcp(flags="FA", back=True), 1)
        box.push(udp(**SIX))
        assert box.read("flows").splitlines() == [
            f"tcp {CLIENT}:1000 {SERVER}:80 closing 1 45 1 40",
            "udp [fd00:18::2]:1000 [fd00:19::2]:80 open 1 48 0 0",
        ]
        box.clock = 30 * SECOND
        assert box.read("count") == "1"
        box.push(tcp(flags="FA"))
        box.clock = 37 * SECOND
        assert box.read("count") == "0"
        box.push(tcp(flags="S"))
        assert box.read("flows").endswith("open 1 40 0 0") and box.counters["flows"] == 3
        box.act("flush", "")
        assert box.read("flows") == ""


def test_a_full_flow_cache_refuses_new_flows_alone():
    config = "RESOURCE_UDP_MAX_FLOWS 2, RESOURCE_TCP_MAX_FLOWS 2, ANNO 4, UDP_TIMEOUT 9"
    with both("FlowCache", config) as box:
        box.clock = SECOND
        talks = ((udp(ours=n), udp(ours=n, back=True), udp(ours=n)) for n in range(40))
        passed = [n for n, each in enumerate(talks) if all(map(box.push, each, (0, 1, 0)))]
        assert len(passed) == 4 and box.counters["full"] == 36
        assert all(ports(box, udp(ours=port, back=True), 1) == [0] for port in passed)
        box.clock = 12 * SECOND
        assert box.push(udp(ours=99))
        assert box.module.remarks == ("without effect: ANNO",)


def decoded(messages):
    """By scapy, which knows the records' form only from the templates."""
    packets = netflowv9_defragment([NetflowHeader(each) for each in messages])
    sets = (layer for packet in packets for layer in packet.iterpayloads())
    records = [each for layer in sets for each in layer.fields.get("records", ())]
    assert all(isinstance(each, NetflowRecordV9) for each in records)
    return [each.fields for each in records]


def test_a_flow_monitor_exports_what_an_independent_decoder_reads():
    with both("FlowMonitor", "COLLECTOR 127.0.0.1, IDLE_TIMEOUT 10, DOMAIN 7") as box:
        box.clock = SECOND
        box.push(tcp(flags="S", tos=8))
        box.push(udp(b"abc", **SIX))
        box.push(frame(ICMP(type=3, code=4), udp()[14:], destination="10.9.9.9", back=True), 1)
        box.clock = 3 * SECOND
        box.push(tcp(b"12345", flags="FA"))
        assert periodic(box) == [[], []]
        box.clock = 5 * SECOND
        for messages in periodic(box):
            (ended,) = decoded(messages)
            assert struct.unpack_from("!HH4xII", messages[0]) == (10, len(messages[0]), 0, 7)
        assert ended["flowEndMilliseconds"] - ended["flowStartMilliseconds"] == 2000
        assert abs(ended["flowEndMilliseconds"] / 1000 + 2 - time.time()) < 60
        wanted = {"IPV4_SRC_ADDR": CLIENT, "IPV4_DST_ADDR": SERVER, "L4_SRC_PORT": 1000}
        wanted |= {"L4_DST_PORT": 80, "PROTOCOL": 6, "TOS": 8, "IN_PKTS": 2, "IN_BYTES": 85}
        assert numbers(ended).items() >= (wanted | {"TCP_FLAGS": 0x13, "flowEndReason": 3}).items()
        box.clock = 12 * SECOND
        messages = periodic(box)[0]
        error, six = map(numbers, decoded(messages))
        assert (error["IPV4_SRC_ADDR"], error["PROTOCOL"], error["ICMP_TYPE"]) == (
            "10.9.9.9",
            1,
            772,
        )
        assert (six["IPV6_DST_ADDR"], six["IN_BYTES"], six["flowEndReason"]) == (
            "fd00:19::2",
            51,
            1,
        )
        assert [struct.unpack_from("!8xI", each)[0] for each in messages] == [1, 2]
        assert (box.read("flows"), box.read("exported")) == ("", "3")


def numbers(record):
    return {
        name: int.from_bytes(value) if isinstance(value, bytes) else value
        for name, value in record.items()
    }


def test_a_long_flow_is_exported_in_deltas_that_add_up():
    with both("FlowMonitor", "COLLECTOR [::1]:2055, ACTIVE_TIMEOUT 4, IDLE_TIMEOUT 6") as box:
        messages = []
        for second in range(1, 20):
            box.clock = second * SECOND
            if second <= 10:
                box.push(udp())
            messages += periodic(box)[0]
        counts = [numbers(each)["IN_PKTS"] for each in decoded(messages)]
        assert counts == [5, 4, 1] and not box.tables.items(box.module.persistent_tables[3])


def test_a_flow_that_ended_while_no_chore_ran_is_not_lost():
    with both("FlowMonitor", "COLLECTOR 127.0.0.1, CAPACITY 1") as box:
        for port in range(3):
            box.clock += 100 * SECOND
            box.push(udp(ours=port + 1))
        assert {each["L4_SRC_PORT"] for each in decoded(periodic(box)[0])} == {1, 2}


def test_a_full_monitor_passes_all_and_many_records_take_several_messages():
    with both("FlowMonitor", "COLLECTOR 127.0.0.1, CAPACITY 16") as box:
        box.clock = SECOND
        assert all(box.push(udp(ours=port)) for port in range(50))
        kept = 50 - box.counters["full"]
        box.clock = 99 * SECOND
        messages = periodic(box)[0]
        assert (
            len(decoded(messages)) == kept == 32
            and len(messages) == 2
            and max(map(len, messages)) <= 1232
        )


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("LoadBalancer", "BACKENDS 10.0.0.1", "ADDRESS is missing"),
        ("LoadBalancer", "10.0.0.9", "BACKENDS is missing"),
        ("LoadBalancer", "10.0.0.9, BACKENDS fd00::1", "is not IPv4"),
        ("LoadBalancer", "10.0.0.9, BACKENDS 10.0.0.1:80", "needs PORT"),
        ("LoadBalancer", "10.0.0.9, BACKENDS 10.0.0.1 10.0.0.1*2", "named twice"),
        ("LoadBalancer", "10.0.0.9, BACKENDS 10.0.0.1, POOL 10.1/16", "not in POOL"),
        ("FlowMonitor", "COLLECTOR collector.example:4739", "expected an IP address"),
        ("FlowCache", "TCP_TIMEOUT soon", "TCP_TIMEOUT: expected a time"),
    ],
)
def test_a_bad_configuration_is_refused(kind, config, cause):
    assert cause in refusal(kind, config)
