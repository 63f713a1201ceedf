"""A back end's address stays hidden, and its direct connections work, whatever the table holds."""

import pytest
from scapy.layers.inet import ICMP, IP

from flowsig.middleboxes import catalogue
from tests.middleboxes.frames import frame, one, reconfigured, udp, updated
from tests.pm.conntrack.exchanges import (
    BACK,
    CLOSING,
    ETHERNET,
    HANDSHAKE,
    ONWARD,
    SECOND,
    SERVER,
    Segment,
    send,
)
from tests.pm.engines import both, pm_of

VIRTUAL, SECOND_VIRTUAL, OTHER = "203.0.113.10", "203.0.113.11", "198.19.1.3"
CONFIG = f"{VIRTUAL}, BACKENDS {SERVER}"


def carries(box, *segments, asked=VIRTUAL, real=SERVER, **ends):
    """Each arrives just as it would if its two ends talked straight to each other."""
    near, far = {"server": asked, **ends}, {"server": real, **ends}
    return all(
        send(box, each, **far if each.back else near) == each.packet(**near if each.back else far)
        for each in segments
    )


@pytest.mark.parametrize("ending", [CLOSING, [Segment(False, "R", 101)]])
def test_a_port_that_was_balanced_can_reach_the_back_end_directly(ending):
    with both("LoadBalancer", CONFIG) as box:
        assert carries(box, *HANDSHAKE, *ending)
        assert carries(box, *HANDSHAKE, BACK, *ending, asked=SERVER)
        assert carries(box, *HANDSHAKE, BACK)


def test_a_flow_without_a_connection_leaves_a_removed_back_end():
    with both("LoadBalancer", CONFIG) as box:
        assert one(box, udp(destination=VIRTUAL)) == udp()
        with updated(box, "backends", OTHER) as later:
            assert one(later, udp(destination=VIRTUAL)) == udp(destination=OTHER)
            answer = udp(back=True, destination=VIRTUAL)
            for real in (SERVER, OTHER):
                assert one(later, udp(back=True, destination=real), 1) == answer
            later.clock += 6 * SECOND
            assert not later.push(udp(back=True), 1)


def test_only_open_connections_are_draining():
    with both("LoadBalancer", CONFIG) as box:
        assert carries(box, *HANDSHAKE) and carries(box, *HANDSHAKE, *CLOSING, port=2)
        with updated(box, "backends", OTHER) as later:
            assert later.read("load") == f"{OTHER} 0\n{SERVER} 1 draining"
            assert carries(later, *CLOSING) and later.read("load") == f"{OTHER} 0"


@pytest.mark.parametrize("loss", ["time-out", "flood", "evict", "removed"])
def test_a_forgotten_flow_waits_for_its_client(loss):
    with both("LoadBalancer", f"{CONFIG}, PORT 80, TIMEOUT 9, CAPACITY 4") as box:
        assert carries(box, *HANDSHAKE) and box.push(udp(destination=VIRTUAL))
        if loss == "flood":
            assert all(box.push(udp(ours=n, destination=VIRTUAL)) for n in range(20))
            assert not box.push(udp(back=True), 1) and box.counters["no-flow"] == 1
            assert not send(box, HANDSHAKE[1], port=5) and carries(box, BACK)
            return
        if loss == "evict":
            box.act("evict", SERVER)
        else:
            box.clock += 11 * SECOND
        if loss == "removed":
            with updated(box, "backends", OTHER) as later:
                assert not send(later, BACK) and later.counters["no-flow"] == 1
            return
        assert not send(box, BACK) and not box.push(udp(back=True), 1)
        assert box.counters["no-flow"] == 2
        assert carries(box, ONWARD, BACK)


def test_a_back_ends_own_traffic_passes():
    with both("LoadBalancer", CONFIG) as box:
        own = (Segment(True, "S", 7), Segment(True, "PA", 8, 1, size=5))
        assert carries(box, *own, asked=SERVER, server_port=40000, port=443)
        assert carries(box, HANDSHAKE[1], BACK, asked=SERVER), "its SYN went round the service"
        for each in (frame(ICMP(), back=True), udp(ours=53, theirs=40000, back=True)):
            assert one(box, each, 1) == each


@pytest.mark.parametrize("kind", ["tcp", "udp", "ping"])
def test_two_balancers_may_share_a_back_end(kind):
    def question(virtual):
        if kind == "tcp":
            return ETHERNET + HANDSHAKE[0].packet(server=virtual)
        return udp(destination=virtual) if kind == "udp" else frame(ICMP(id=7), destination=virtual)

    def answer(asked):
        packet = IP(asked[len(ETHERNET) :])
        packet.src, packet.dst, inner = packet.dst, packet.src, packet.payload
        if kind == "ping":
            inner.type = 0
        else:
            inner.sport, inner.dport = inner.dport, inner.sport
        if kind == "tcp":
            inner.flags, inner.ack = "SA", inner.seq + 1
        del packet.chksum, inner.chksum
        return ETHERNET + bytes(packet)

    second_config = f"{SECOND_VIRTUAL}, BACKENDS {SERVER}"
    with both("LoadBalancer", CONFIG) as first, both("LoadBalancer", second_config) as second:
        asked = [question(each) for each in (VIRTUAL, SECOND_VIRTUAL, SERVER)]
        arrived = [one(second, one(first, each)) for each in asked]
        assert len(set(arrived)) == 3
        for sent, seen in zip(asked, arrived, strict=True):
            assert one(first, one(second, answer(seen), 1), 1) == answer(sent)


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        (CONFIG, f"{CONFIG}, PORT 80", "ports other than 80"),
        (CONFIG, f"{VIRTUAL}, BACKENDS {SERVER}:8080, PORT 80", "ports other than 80"),
        (f"{CONFIG}, PORT 80", CONFIG, ""),
        (CONFIG, f"{CONFIG}, TIMEOUT 100, CAPACITY 9", ""),
        (CONFIG, f"{VIRTUAL}, BACKENDS {OTHER}", ""),
        (f"{CONFIG}, POOL 198.19.0/24", f"{VIRTUAL}, BACKENDS {OTHER}, POOL 198.19/16", ""),
    ],
)
def test_changes_that_keep_a_connection(before, after, told):
    with both("LoadBalancer", before) as box:
        assert carries(box, *HANDSHAKE)
        with reconfigured(box, after) as later:
            assert carries(later, BACK, ONWARD, BACK)
            losses = " ".join(later.twins[0].module.losses(box.module))
            assert told in losses and bool(told) == bool(losses)


@pytest.mark.parametrize(
    ("after", "told", "arrival"),
    [
        (f"{CONFIG}, PORT 443", "to port 80 end", None),
        (f"{SECOND_VIRTUAL}, BACKENDS {SERVER}", f"to {VIRTUAL} end", VIRTUAL),
        (f"{VIRTUAL}, PORT 80, BACKENDS {OTHER}, POOL 198.19.1/24", "outside 198.19.1.0/24", OTHER),
    ],
)
def test_changes_that_end_a_connection_are_told(after, told, arrival):
    with both("LoadBalancer", f"{CONFIG}, PORT 80, POOL 198.19.0/24") as box:
        assert carries(box, *HANDSHAKE)
        with reconfigured(box, after) as later:
            assert told in " ".join(later.twins[0].module.losses(box.module))
            sent = send(later, ONWARD, server=VIRTUAL)
            assert sent == (arrival and ONWARD.packet(server=arrival))


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("LoadBalancer", f"{CONFIG}, PORT 80, PORT 443", "PORT is given more than once"),
        ("LoadBalancer", f"{CONFIG}, ADDRESS {SECOND_VIRTUAL}", "ADDRESS is given more than once"),
        ("NAT", "203.0.113.1, PORTS 2000-2999, PORTS 4000-4999", "PORTS is given more than once"),
        ("Firewall", "stateful, STATEFUL false, allow tcp", "STATEFUL is given more than once"),
        ("Shaper", "RATE 1Mbps, RATE 2Mbps", "RATE is given more than once"),
        ("PolicyEnforcer", "DEFAULT deny, allow tcp, DEFAULT allow", "DEFAULT is given more"),
        ("SignatureMatcher", 'PROTOCOL a "x", PROTOCOL a "y", drop any any a', "'a' is given more"),
        ("SignatureMatcher", "# None yet.", "needs rules"),
        ("IDS", "# None yet.", "needs rules"),
        ("LoadBalancer", f"{CONFIG} 0.0.0.0", "unspecified"),
        ("LoadBalancer", f"{CONFIG} 127.0.0.1", "loopback"),
        ("LoadBalancer", f"{CONFIG} 224.0.0.5", "multicast"),
        ("LoadBalancer", f"{CONFIG} 255.255.255.255", "broadcast"),
        ("LoadBalancer", f"{CONFIG} {VIRTUAL}", "is the virtual address"),
        ("LoadBalancer", "fd00::9, BACKENDS fe80::1", "link-local"),
        ("LoadBalancer", f"224.0.0.5, BACKENDS {SERVER}", "ADDRESS: 224.0.0.5 is a multicast"),
    ],
)
def test_a_request_may_not_bring_what_a_store_may_hold(kind, config, cause):
    assert cause in catalogue.refusal(pm_of(kind, config))
    assert catalogue.describe(pm_of(kind, config))


def test_keywords_that_add_up_may_be_repeated():
    assert not catalogue.refusal(pm_of("LoadBalancer", f"{CONFIG}, BACKENDS {OTHER}"))
    assert not catalogue.refusal(pm_of("NAT", "203.0.113.1, ADDRESS 203.0.113.2"))
