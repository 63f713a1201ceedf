"""The firewall's state and handlers. Its patterns are in test_patterns and test_ruleset."""

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from flowsig.middleboxes import catalogue
from flowsig.pm.module import PmError
from tests.pm.engines import both, pm_of

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
HOSTS = {IP: ("10.0.0.1", "192.0.2.1"), IPv6: ("fd00::1", "fd99::2")}
SECOND = 10**9


def passes(box, transport, back=False, family=IP):
    source, destination = HOSTS[family][:: -1 if back else 1]
    frame = bytes(ETHER / family(src=source, dst=destination) / transport)
    return bool(box.push(frame.ljust(60, b"\0"), int(back)))


def tcp(box, flags, back=False, port=4000, family=IP):
    source, destination = (80, port) if back else (port, 80)
    return passes(
        box,
        TCP(sport=source, dport=destination, flags=flags, seq=int("S" not in flags), ack=1),
        back,
        family,
    )


@pytest.mark.parametrize("padding", [0, 300], ids=["inline", "in tables"])
def test_each_rule_counts_its_packets(padding):
    rules = [f"deny udp dst port {1000 + n}" for n in range(padding)] + ["allow tcp dst port 80"]
    with both("Firewall", "\n".join(["STATEFUL false", *rules])) as box:
        assert tcp(box, "S") and tcp(box, "SA", back=True)
        assert not passes(box, TCP(dport=81))
        assert box.read("hits").split("\n")[-2:] == ["2 120 allow tcp dst port 80", "1 60 deny all"]
        assert box.read("rules").split("\n") == [*rules, "deny all"]
        assert box.counters == {"passed": 2, "dropped": 1}
        box.act("reset", "")
        assert box.read("hits").endswith("0 0 allow tcp dst port 80\n0 0 deny all")


@pytest.mark.parametrize("family", HOSTS)
def test_only_replies_come_back(family):
    with both("Firewall", "STATEFUL, allow tcp dst port 80 and syn") as box:
        assert not tcp(box, "SA", back=True, family=family)
        assert not tcp(box, "A", family=family)
        assert tcp(box, "S", family=family)
        assert tcp(box, "SA", back=True, family=family)
        assert tcp(box, "A", family=family)
        assert not tcp(box, "SA", back=True, port=4001, family=family)
        counted = {"passed": 3, "dropped": 1, "opened": 1, "unsolicited": 2}
        assert box.counters == counted | {"full": 0, "invalid": 0}
        ends = "10.0.0.1:4000 192.0.2.1:80" if family is IP else "[fd00::1]:4000 [fd99::2]:80"
        assert box.read("connections") == f"tcp {ends} answered 432000"
        box.act("flush", "")
        assert not tcp(box, "A", back=True, family=family)


def test_time_outs_echoes_and_errors():
    with both("Firewall", "# Both.\nstateful true\nUDP_TIMEOUT 30 // s\nallow all") as box:
        assert passes(box, ICMP(id=5)) and passes(box, ICMP(type=0, id=5), back=True)
        assert not passes(box, ICMP(type=0, id=6), back=True)
        assert not passes(box, ICMP(id=5), back=True)
        query = UDP(sport=9, dport=53)
        error = ICMP(type=3, code=3) / IP(src=HOSTS[IP][0], dst=HOSTS[IP][1]) / query
        assert not passes(box, error, back=True)
        assert passes(box, query) and passes(box, error, back=True)
        assert tcp(box, "S") and tcp(box, "SA", back=True) and tcp(box, "A")
        for seconds, is_open in ((30, True), (61, False)):
            box.clock = seconds * SECOND
            assert passes(box, UDP(sport=53, dport=9), back=True) == is_open
        assert tcp(box, "FA") and tcp(box, "FA", back=True)
        assert box.read("connections").endswith("80 answered 30")
        assert tcp(box, "A") and box.read("connections").endswith("80 answered 120")
        assert tcp(box, "S") and box.read("connections").endswith("80 unanswered 120")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_other_line_ends(end):
    config = end.join(["\ufeff# A comment.", "STATEFUL", "allow tcp", ""])
    assert catalogue.describe(pm_of("Firewall", config))[2:] == ["allow tcp", "deny all"]


def test_writing_rules_keeps_the_options():
    pm = pm_of("Firewall", "STATEFUL\nCONNECTIONS 8\nallow tcp")
    changed = catalogue.edited(pm, "rules", "allow udp\nallow icmp")
    assert catalogue.describe(changed)[0] == catalogue.describe(pm)[0]
    assert catalogue.describe(changed)[2:] == ["allow udp", "allow icmp", "deny all"]
    with pytest.raises(PmError, match=r"line 2 .*unknown word"):
        catalogue.edited(pm, "rules", "allow udp\nallow icpm")
    with pytest.raises(PmError, match="only rules"):
        catalogue.edited(pm, "rules", "STATEFUL false, allow udp")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("CONNECTIONS 9, tcp port 23", "CONNECTIONS needs STATEFUL"),
        ("STATEFUL perhaps", "true or false"),
        ("STATEFUL, CONNECTIONS 0", "from 1 to"),
        ("STATEFUL\nallow tcp\nallow pigeon", "line 3"),
    ],
)
def test_bad_configurations(config, cause):
    with pytest.raises(PmError, match=cause):
        catalogue.configure(pm_of("Firewall", config))
