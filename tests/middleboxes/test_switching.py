"""Bridge, TupleFilter, Lookup, FlowPinner and PolicyEnforcer."""

from collections import Counter

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.l2 import Dot1Q, Ether

from flowsig.middleboxes import catalogue
from flowsig.pm.standalone.runner import HOST
from tests.middleboxes.frames import FORKED, SECOND, frame, one, ports, refusal, tcp, udp
from tests.pm.engines import both, pm_of

SIX = {"source": "fd00:18::2", "destination": "fd00:19::2"}


def between(source, destination, vlan=0):
    names = {"all": "ff:ff:ff:ff:ff:ff", "lacp": "01:80:c2:00:00:02"}
    src, dst = (names.get(each, f"02:00:00:00:00:0{each}") for each in (source, destination))
    ether = Ether(src=src, dst=dst)
    return bytes((ether / Dot1Q(vlan=vlan) if vlan else ether) / (b"x" * 50))


def test_a_bridge_floods_learns_follows_and_forgets():
    with both("Bridge", "TIMEOUT 10", FORKED) as box:
        assert sorted(ports(box, between("a", "b"), 0)) == [1, 2]
        assert ports(box, between("b", "a"), 2) == [0]
        assert ports(box, between("a", "b"), 0) == [2]
        assert ports(box, between("c", "b"), 1) == [2]
        assert ports(box, between("d", "b"), 2) == []
        assert sorted(ports(box, between("a", "b", vlan=7), 0)) == [1, 2]
        assert sorted(ports(box, between("b", "all"), 1)) == [0, 2]
        assert ports(box, between("a", "b"), 0) == [1]
        assert ports(box, between("all", "a"), 1) == ports(box, between("a", "lacp")) == []
        assert "02:00:00:00:00:0a 7 port0 0" in box.read("stations").splitlines()
        box.clock = 11 * SECOND
        assert box.read("stations") == ""
        assert sorted(ports(box, between("a", "b"), 0)) == [1, 2]
        assert [box.counters[each] for each in ("filtered", "link-local", "bad-source")] == [1] * 3


@pytest.mark.parametrize("more", [0, 500])
def test_a_tuple_belongs_to_one_output_both_ways(more):
    config = "udp 198.19.0.2 80, tcp 198.19.0.2 80 1, udp fd00:19::2 80 1, udp 198.19.0.2 53 host"
    config += "".join(f", udp 10.0.0.1 {port}" for port in range(more))
    with both("TupleFilter", config, FORKED) as box:
        sent = (udp(), tcp(), udp(**SIX), udp(theirs=53), udp(theirs=81), frame(ICMP()))
        assert [ports(box, each) for each in sent] == [[1], [2], [2], [HOST], [], []]
        assert ports(box, udp(back=True), 1) == ports(box, tcp(back=True), 2) == [0]
        assert ports(box, udp(back=True), 2) == ports(box, udp(theirs=81, back=True), 1) == []
        error = frame(ICMP(type=3, code=3), udp()[14:], back=True)
        assert ports(box, error, 1) == [0]
        assert (box.counters["dropped"], box.counters["spoofed"]) == (2, 2)
        lines = box.read("hits").splitlines()
        assert (lines[0], lines[-1]) == ("1 42 udp 198.19.0.2 80", "2 84 DEFAULT")


@pytest.mark.parametrize("more", [0, 50])
def test_a_look_up_takes_the_longest_prefix_of_its_last_field(more):
    config = "KEY dport dst, 80 198/8 0, 80 198.19.0.2 drop, 80 198.19/16 1, 80 fd00::/12 1"
    config += "".join(f", {port} 0.0.0.0/0 0" for port in range(more)) + ", DEFAULT host"
    with both("Lookup", config, FORKED) as box:
        ends = ("198.1.1.1", "198.19.0.2", "198.19.0.3", "199.0.0.1")
        assert [ports(box, udp(destination=each)) for each in ends] == [[1], [], [2], [HOST]]
        assert ports(box, udp(**SIX)) == [2]
        assert ports(box, udp(theirs=1, **SIX)) == ports(box, frame(ICMP())) == [HOST]
        assert ports(box, udp(back=True), 2) == [0]


def test_a_look_up_reads_any_bytes_that_the_packet_has():
    config = "KEY ether-src proto dscp ip[8:1] payload[1:3], 02:00:00:00:00:01 udp 10 64 0x620000 0"
    with both("Lookup", config) as box:
        assert ports(box, udp(b"ab\0\0", tos=40)) == [1]
        for other in (udp(b"ab\0\0"), udp(b"ac\0\0", tos=40), udp(b"ab", tos=40) + bytes(16)):
            assert not box.push(other)


def test_pinners_at_both_ends_choose_the_same_branch():
    fan_in = (("a", "ingress"), ("b", "ingress"), ("c", "ingress"), ("d", "egress"))
    fan_out = (*FORKED, ("eth3", "egress"))
    with both("FlowPinner", "", fan_out) as near, both("FlowPinner", "", fan_in) as far:
        chosen = [ports(near, udp(ours=port))[0] - 1 for port in range(90)]
        assert chosen == [ports(far, udp(ours=port, back=True), 3)[0] for port in range(90)]
        assert min(Counter(chosen)[each] for each in range(3)) >= 18
        assert near.read("hits").splitlines()[1].startswith(f"{chosen.count(0)} ")
    with both("FlowPinner", "BY hosts", fan_out) as box:
        assert len({ports(box, udp(ours=port))[0] for port in range(9)}) == 1
        assert len({ports(box, udp(source=f"10.0.0.{at}"))[0] for at in range(20)}) == 3


@pytest.mark.parametrize("more", [0, 40])
def test_a_policy_allows_denies_polices_and_marks(more):
    config = "".join(f"deny udp dst port {2000 + at}\n" for at in range(more))
    config += "deny tcp dst port 23, limit 8kbps burst 250 udp dst port 5, mark 46 udp, allow tcp"
    with both("PolicyEnforcer", config) as box:
        assert ports(box, tcp()) == [1] and ports(box, tcp(back=True), 1) == [0]
        assert ports(box, tcp(theirs=23)) == ports(box, frame(ICMP())) == []
        assert one(box, udp(b"x", tos=0x11)) == udp(b"x", tos=46 << 2 | 1)
        assert one(box, udp(tc=2, fl=0xFFFFF, **SIX)) == udp(tc=46 << 2 | 2, fl=0xFFFFF, **SIX)
        box.clock, hundred = SECOND, udp(bytes(58), theirs=5)
        assert [len(box.push(hundred)) for _ in range(5)] == [1, 1, 1, 0, 0]
        assert ports(box, udp(bytes(58), theirs=5, back=True), 1) == [0]
        passed = 0
        for _ in range(40):
            box.clock += SECOND // 20
            passed += len(box.push(hundred))
        assert passed == 20
        assert [box.counters[each] for each in ("denied", "limited", "marked")] == [2, 22, 2]
        assert box.read("hits").splitlines()[more] == "1 54 deny tcp dst port 23"


def test_rules_are_replaced_added_and_removed_and_settings_stay():
    pm = pm_of("PolicyEnforcer", "deny udp # why\r\nDEFAULT allow\r\ndeny  icmp")
    for handler, text, rules in (
        ("rules", "deny tcp, allow udp", ["deny tcp", "allow udp"]),
        ("add", "deny tcp", ["deny udp", "deny icmp", "deny tcp"]),
        ("remove", "1", ["deny icmp"]),
        ("remove", "deny icmp", ["deny udp"]),
    ):
        assert catalogue.describe(catalogue.edited(pm, handler, text)) == [*rules, "allow all"]
    with pytest.raises(catalogue.PmError, match="there is no rule '3'"):
        catalogue.edited(pm, "remove", "3")


def test_a_later_fragment_has_no_tuple_of_its_own():
    later = bytes(Ether(dst="02:00:00:00:00:02", src="02:00:00:00:00:01"))[:12] + b"\x08\0"
    later += bytes(IP(src="198.18.0.2", dst="198.19.0.2", proto=17, frag=9) / UDP(dport=80))
    with both("TupleFilter", "udp 198.19.0.2 80") as box:
        assert box.push(udp()) and not box.push(later)


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("TupleFilter", "udp 10.0.0.1 53, UDP 10.0.0.1 53 drop", "an earlier rule has this tuple"),
        ("TupleFilter", "icmp 10.0.0.1 0", "one of tcp, udp"),
        ("TupleFilter", "udp 10.0.0.1 53 1", "there is no output 1"),
        ("Lookup", "10.0.0.1 0", "KEY is missing"),
        ("Lookup", "KEY dprt", "dport"),
        ("Lookup", "KEY dst dport, 10/8 80 0", "only the key's last field"),
        ("Lookup", "KEY payload[0:1], 256 0", "from 0 to 255"),
        ("PolicyEnforcer", "limit udp", "a rate"),
        ("PolicyEnforcer", "mark 64 udp", "from 0 to 63"),
        ("PolicyEnforcer", "allow tcp prot 1", "rule 1"),
        ("FlowPinner", "BY luck", "one of flow, hosts, client"),
    ],
)
def test_a_bad_configuration_is_refused(kind, config, cause):
    assert cause in refusal(kind, config)
