"""What a list lets back, how it fares in a flood, and what a change does to its connections."""

import pytest
from scapy.layers.inet import ICMP, IP, fragment

from flowsig.middleboxes import catalogue
from flowsig.pm.standalone.runner import Standalone
from tests.middleboxes.frames import frame, reconfigured, udp
from tests.pm.conntrack.exchanges import (
    BACK,
    CLIENT,
    CLOSING,
    HANDSHAKE,
    ONWARD,
    SECOND,
    SERVER,
    Segment,
    passes,
)
from tests.pm.engines import both, pm_of

SYN, SYN_FROM_OUTSIDE = HANDSHAKE[0], Segment(True, "S", 7)
LONG = [f"deny udp dst port {port}" for port in range(100, 120)]


def test_an_allow_list_lets_only_replies_back():
    with both("Firewall", "allow tcp dst port 80") as box:
        assert not passes(box, SYN_FROM_OUTSIDE) and not passes(box, BACK)
        assert passes(box, *HANDSHAKE, BACK) and not passes(box, SYN_FROM_OUTSIDE)
        assert not passes(box, BACK, port=22)


@pytest.mark.parametrize(
    ("config", "is_stateful"),
    [
        ("allow tcp", True),
        ("allow tcp, deny all", True),
        ("STATEFUL false, allow tcp", False),
        ("deny udp, allow all", False),
        ("udp port 9", False),
        ("STATEFUL, udp port 9", True),
    ],
)
def test_which_lists_are_stateful(config, is_stateful):
    with both("Firewall", config) as box:
        assert passes(box, BACK) != is_stateful


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Firewall", "tcp dst port 22"),
        ("Firewall", "\n".join([*LONG, "deny tcp dst port 22", "allow all"])),
        ("Firewall", "STATEFUL false, allow tcp dst port 80, allow tcp dst port 23"),
        ("PolicyEnforcer", "deny tcp dst port 22, DEFAULT allow"),
    ],
)
def test_no_list_takes_a_syn_for_a_reply(kind, config):
    with both(kind, config) as box:
        assert not passes(box, SYN_FROM_OUTSIDE, port=22)
        assert passes(box, BACK, HANDSHAKE[1], port=22)
        assert passes(box, SYN_FROM_OUTSIDE, port=23)
        assert not passes(box, SYN_FROM_OUTSIDE, port=23, server_port=22)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("TupleFilter", f"tcp {SERVER} 80"),
        ("SignatureMatcher", f"drop any {CLIENT}, DEFAULT allow"),
    ],
)
def test_nor_do_the_other_filters(kind, config):
    with both(kind, config) as box:
        assert passes(box, *HANDSHAKE) and not passes(box, SYN_FROM_OUTSIDE, port=22)


def test_an_error_that_quotes_a_syn_is_still_a_reply():

    error = frame(ICMP(type=3, code=1), SYN.packet(22), back=True)
    for config in ("tcp dst port 22", "allow tcp dst port 80"):
        with both("Firewall", config) as box:
            assert passes(box, SYN, port=22) and box.push(error, 1)


@pytest.mark.parametrize("engine", ["kernel", "interp"])
@pytest.mark.parametrize("story", [HANDSHAKE[:1], HANDSHAKE[:2], HANDSHAKE + CLOSING])
def test_only_an_established_connection_is_safe_from_a_flood(engine, story):
    module = catalogue.configure(pm_of("Firewall", "CONNECTIONS 8, allow tcp"))
    with Standalone(module, engine) as box:
        assert all(passes(box, *HANDSHAKE, port=port) for port in range(3))
        assert all(passes(box, *story, port=port) for port in range(100, 140))
        assert all(passes(box, *HANDSHAKE, port=port) for port in range(3, 8))
        assert not passes(box, SYN, port=8) and box.counters["full"] == 1
        assert all(passes(box, BACK, port=port) for port in range(8))
        assert len(box.read("connections").splitlines()) == 8


def test_a_refused_syn_leaves_nothing():
    with both("Firewall", "allow tcp") as box:
        assert passes(box, SYN, Segment(True, "RA", 0, 101))
        assert box.read("connections") == ""


def test_udp_is_safe_once_it_goes_on_after_an_answer():
    with both("Firewall", "CONNECTIONS 3, allow udp") as box:
        for port, sides in enumerate(((0, 1, 0), (0, 1), (0, 1, 1))):
            assert all(box.push(udp(ours=port, back=side), side) for side in sides)
        box.clock += 3 * SECOND
        assert box.push(udp(ours=1, back=True), 1)
        assert all(box.push(udp(ours=port)) for port in range(100, 120))
        assert [bool(box.push(udp(ours=n, back=True), 1)) for n in range(3)] == [True, True, False]


def test_a_segment_in_fragments_does_not_close_the_window():

    data = IP(Segment(False, "PA", 101, 501, size=2000).packet())
    with both("Firewall", "allow tcp") as box:
        assert passes(box, *HANDSHAKE)
        assert box.push(frame()[:14] + bytes(fragment(data, 1000)[0]))
        assert passes(box, Segment(True, "A", 501, 2101))


@pytest.mark.parametrize("first", [ONWARD, BACK])
@pytest.mark.parametrize(
    ("rules", "lives"),
    [
        ("deny tcp dst port 80, allow tcp", False),
        (f"deny src host {CLIENT}, allow tcp", False),
        ("deny syn and tcp dst port 80, allow tcp", False),
        (", ".join([*LONG, "allow tcp dst port 81 and syn"]), False),
        (", ".join([*LONG, "allow tcp dst port 80 and syn"]), True),
        ("allow tcp dst port 80 and syn and not ack", True),
        ("deny ip len > 100, allow tcp", True),
        ("CONNECTIONS 5, TCP_TIMEOUT 50, UDP_TIMEOUT 5, ICMP_TIMEOUT 1, allow tcp", True),
        ("TCP_TRANSITORY_TIMEOUT 9, allow tcp", True),
        ("STATEFUL false, allow tcp", True),
    ],
)
def test_a_change_is_applied_to_standing_connections(rules, lives, first):
    with both("Firewall", "allow tcp dst port 80") as box:
        assert passes(box, *HANDSHAKE)
        with reconfigured(box, rules) as later:
            is_told = bool(list(later.twins[0].module.losses(box.module)))
            assert passes(later, first._replace(size=200)) == lives or first is ONWARD
            # A rule that denies only SYNs lets the client pick its connection up again.
            if "deny syn" not in rules or first is BACK:
                assert passes(later, BACK) == lives
            assert lives or is_told


def test_a_test_of_the_clients_packets_waits_for_one():
    with both("Firewall", "allow tcp") as box:
        assert passes(box, *HANDSHAKE)
        with reconfigured(box, "allow tcp and ip ttl > 100") as later:
            assert passes(later, BACK) and not passes(later, ONWARD) and not passes(later, BACK)


def test_a_list_that_turns_stateful_adopts_what_it_passed():
    def answers(port, theirs=53):
        return bool(later.push(udp(ours=port, theirs=theirs, back=True), 1))

    rules = "allow tcp dst port 80 and syn or tcp dst port 81, allow udp dst port 53 or 69"
    with both("Firewall", "STATEFUL false, allow tcp, allow udp dst port 53") as box:
        box.clock = 1000 * SECOND
        with reconfigured(box, rules) as later:
            assert passes(later, BACK, ONWARD) and passes(later, ONWARD, BACK, port=2)
            assert answers(1) and not answers(1, theirs=69), "the old list did not pass that"
            assert not passes(later, BACK, server_port=82), "the new list does not"
            assert not passes(later, SYN_FROM_OUTSIDE, port=3)
            later.clock += 200 * SECOND
            assert answers(1)
            later.clock += 200 * SECOND
            assert answers(1) and not answers(2) and passes(later, BACK, port=4)
            later.clock += 5 * 86400 * SECOND
            assert not passes(later, BACK, port=5)


@pytest.mark.parametrize(
    "config", ["", " \n", "# Telnet\n// and more\n", "STATEFUL", "STATEFUL,\n# x"]
)
def test_a_list_without_rules_is_refused_but_still_loads(config):
    assert "needs rules" in catalogue.refusal(pm_of("Firewall", config))
    assert catalogue.describe(pm_of("Firewall", config))[-1] == "allow all"
    assert not catalogue.refusal(pm_of("Firewall", f"{config}\nallow all"))
