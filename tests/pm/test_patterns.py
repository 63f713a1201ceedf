"""Each kind of pattern, with packets that it must and must not match, in both engines."""

import pytest
from scapy.layers.inet import GRE, ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
)
from scapy.layers.ipsec import AH
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether
from scapy.layers.sctp import SCTP
from scapy.packet import Raw

from tests.pm.engines import DROPPED, PASSED, UNREADABLE, firewall

A4, B4, A6, B6 = "10.1.2.3", "192.0.2.200", "2001:db8::1", "fd00:8000::ffff:0:0:9"
ETHER = Ether(src="02:00:00:00:00:01", dst="82:00:00:00:00:02")
OTHER = Ether(src=ETHER.src, dst=ETHER.dst, type=0x88B5) / bytes(46)


def v4(**fields):
    return ETHER / IP(**{"src": A4, "dst": B4} | fields)


def v6(**fields):
    return ETHER / IPv6(**{"src": A6, "dst": B6} | fields)


def tcp(**fields):
    return TCP(**{"sport": 40000, "dport": 80} | fields)


def udp(**fields):
    return UDP(**{"sport": 40000, "dport": 53} | fields)


U4, U6, T4, T6 = v4() / udp(), v6() / udp(), v4() / tcp(), v6() / tcp()
PING4, PING6 = v4() / ICMP(), v6() / ICMPv6EchoRequest()
CHAIN6 = v6() / IPv6ExtHdrHopByHop() / IPv6ExtHdrRouting() / IPv6ExtHdrDestOpt()

CASES = {
    "all": ([U4, T6, OTHER], []),
    "false": ([], [U4, OTHER]),
    "ip4": ([U4], [U6, OTHER]),
    "ip6": ([U6], [U4, OTHER]),
    "ip vers != 4": ([U6], [U4, OTHER]),
    "tcp": ([T4, T6, CHAIN6 / tcp()], [U4, U6, OTHER]),
    "tcpudp": ([T4, U6], [PING4]),
    "icmp": ([PING4], [PING6, U4]),
    "icmp6": ([PING6], [PING4]),
    "ip proto 47": ([v4() / GRE(), v6() / GRE()], [U4]),
    f"src host {A4}": ([U4], [v4(src=B4, dst=A4) / udp(), v6(src=f"::{A4}") / udp()]),
    f"dst host {B4}": ([U4], [v4(dst="192.0.2.201") / udp()]),
    f"host {A4}": ([U4, v4(src=B4, dst=A4) / udp()], [v4(src=B4) / udp()]),
    f"src host != {A4}": ([v4(src=B4) / udp(), U6], [U4]),
    "src and dst net 10.0.0.0/8": ([v4(dst="10.255.0.1") / udp()], [U4]),
    "dst net 192.0.2.128/25": ([U4], [v4(dst="192.0.2.127") / udp()]),
    "src net 10.0.0.3 mask 255.0.0.255": ([U4], [v4(src="10.1.2.4") / udp()]),
    "src net 0.0.0.0/0": ([U4], [U6, OTHER]),
    f"dst host {B6}": ([U6], [v6(dst="fd00:8000::9") / udp(), v6(dst="::ffff:0:0:9") / udp()]),
    "dst net fd00:8000::/17": ([U6], [v6(dst="fd00:7fff::") / udp()]),
    "dst net fd00:8000:0:0:8000::/65": ([U6], [v6(dst="fd00:8000::7fff:0:0:0") / udp()]),
    "ether src 2:0:0:0:0:1": ([U4, OTHER], [Ether(src=ETHER.dst, dst=ETHER.src) / U4[IP]]),
    "ether dst 82:0:0:0:0:2": ([U6], [Ether(src=ETHER.dst, dst=ETHER.src) / U4[IP]]),
    "port 53": ([U4, v6() / tcp(sport=53)], [T4, v4() / SCTP(dport=53)]),
    "port != 53": ([T4], [U4, v4() / udp(sport=53, dport=1), PING4]),
    "src port 40000": ([U4, T6], [v4() / udp(sport=1, dport=40000)]),
    "http port 8080": ([v4() / tcp(dport=8080), v6() / tcp(sport=8080)], [v4() / udp(dport=8080)]),
    "tcp dst port www": (
        [
            v4(options=[IPOption_NOP()] * 40) / tcp(),
            v4(flags="MF") / tcp(),
            ETHER / Dot1AD() / Dot1Q() / T4[IP],
            CHAIN6 / IPv6ExtHdrFragment(m=1) / IPv6ExtHdrDestOpt() / tcp(),
            v6() / AH(nh=6, payloadlen=4, icv=bytes(12)) / tcp(),
        ],
        [CHAIN6 / tcp(dport=81)],
    ),
    "sctp dst port 9": ([v4() / SCTP(dport=9)], [v4() / udp(dport=9)]),
    "dst port 53-80": ([U4, T4], [v4() / udp(dport=52), v4() / udp(dport=81)]),
    "dst port < 80": ([v4() / udp(dport=79)], [T4]),
    "dst port <= 80": ([T4], [v4() / udp(dport=81)]),
    "src port > 40000": ([v4() / udp(sport=65535)], [U4]),
    "src port >= 40000": ([U4], [v4() / udp(sport=39999)]),
    "dst port & 1 = 1": ([U4], [T4]),
    "tcp opt syn": ([T4, v6() / tcp(flags="SA")], [v4() / tcp(flags="A"), U4]),
    "tcp and syn and not ack": ([T4], [v4() / tcp(flags="SA")]),
    "tcp win < 100": ([v4() / tcp(window=99)], [v4() / tcp(window=100)]),
    "icmp type echo": ([PING4], [v4() / ICMP(type=0), U4]),
    "icmp6 type echo-reply": ([v6() / ICMPv6EchoReply()], [PING6]),
    "icmp code 3": ([v4() / ICMP(type=3, code=3)], [PING4]),
    "ip ttl < 5": ([v4(ttl=4) / udp(), v6(hlim=0) / udp()], [v4(ttl=5) / udp(), OTHER]),
    "ip tos 184": ([v4(tos=184) / udp(), v6(tc=184, fl=0xFFFFF) / udp()], [v4(tos=185) / udp()]),
    "ip dscp 46": ([v4(tos=185) / udp(), v6(tc=187) / udp()], [U4]),
    "ip ect": ([v4(tos=1) / udp(), v6(tc=2) / udp()], [v4(tos=4) / udp()]),
    "ip ce": ([v4(tos=3) / udp()], [v4(tos=2) / udp()]),
    "ip len 48": ([U6, U4 / bytes(20)], [U4]),
    "ip hl > 5": ([v4(options=[IPOption_NOP()] * 4) / udp()], [U4, U6]),
    "ip id 513": ([v4(id=513) / udp()], [v4(id=258) / udp()]),
    "ip frag": ([v4(flags="MF") / udp(), v6() / IPv6ExtHdrFragment(m=1) / udp()], [U4, U6]),
    "ip unfrag": ([v4(flags="DF") / udp(), U6], [v4(flags="MF") / udp(), OTHER]),
    "ip[9] = 17": ([U4], [T4]),
    "ip6[6] = 17": ([U6], [T6]),
    "udp[9:3] = 0x626364": ([U4 / b"abcd", U6 / b"xbcd"], [U4 / b"abce", U4 / b"abc"]),
    "udp[40:2] = 1": ([U4 / bytes(33) / b"\1"], [U4 / bytes(34), U4 / bytes(33)]),
    "ip6[38:2] = 9": ([U6], [v6(dst=A6) / udp()]),
    "udp[8] != 7": ([U4 / b"\0"], [U4 / b"\7", U4]),
    "udp[108:4] > 0x80000000": (
        [U6 / (bytes(100) + b"\x80\0\0\1")],
        [U6 / (bytes(100) + b"\x80\0\0\0"), U6 / (b"\xff" * 103)],
    ),
    "not tcp": ([U4, OTHER], [T4]),
    "udp or tcp and ip6": ([U4, T6], [T4]),
    "(udp or tcp) and ip6": ([U6, T6], [U4]),
    "ip4 ? udp : tcp": ([U4, T6], [T4, U6]),
}


@pytest.mark.parametrize("pattern", CASES)
def test_a_bare_pattern_blocks_what_it_matches(pattern):
    matching, others = CASES[pattern]
    with firewall(pattern) as verdict:
        assert [verdict(each) for each in matching] == [DROPPED] * len(matching)
        assert [verdict(each) for each in others] == [PASSED] * len(others)


def test_the_first_rule_wins_and_the_rest_is_dropped():
    with firewall(f"deny src host {A4} and udp, allow udp, allow tcp") as verdict:
        seen = [verdict(each) for each in (U4, U6, T4, PING4, OTHER)]
    assert seen == [DROPPED, PASSED, PASSED, DROPPED, DROPPED]


def test_arp_and_neighbour_discovery_pass_any_rules():
    arp = ETHER / ARP(hwsrc=ETHER.src, psrc=A4, pdst=B4)
    with firewall("deny all") as verdict:
        seen = [verdict(each) for each in (arp, v6(hlim=255) / ICMPv6ND_NS())]
        assert seen == [PASSED, PASSED]
        assert verdict(v6(hlim=254) / ICMPv6ND_NS()) == DROPPED


def test_a_reply_and_an_error_are_judged_as_the_flow_they_belong_to():
    back4, back6 = v4(src=B4, dst=A4), v6(src=B6, dst=A6)
    router = v4(src="203.0.113.1", dst=A4)
    allowed = [
        back4 / tcp(sport=80, dport=40000, flags="SA"),
        router / ICMP(type=11) / Raw(bytes(T4[IP] / bytes(1000))[:28]),
        back6 / ICMPv6DestUnreach() / (CHAIN6 / tcp())[IPv6],
    ]
    denied = [
        T4,
        router / ICMP(type=11) / U4[IP],
        router / ICMP(type=5) / T4[IP],
        router / ICMP(type=11) / Raw(bytes(T4[IP])[:27]),
        v4(src=B4, dst="10.9.9.9") / ICMP(type=3) / T4[IP],
    ]
    with firewall(
        f"STATEFUL false, allow tcp dst port 80 and (dst {B4} or dst {B6})", True
    ) as verdict:
        assert [verdict(each) for each in allowed] == [PASSED] * len(allowed)
        assert [verdict(each) for each in denied] == [DROPPED] * len(denied)


@pytest.mark.parametrize(
    "frame",
    [
        v4(version=5) / udp(),
        v4(len=19) / udp(),
        v4(len=27) / udp(),
        v4(frag=1) / udp(),
        v4() / tcp(dataofs=4),
        v4() / tcp(dataofs=6),
        v6(plen=9) / udp(),
        v6(plen=0) / udp(),
        v6() / IPv6ExtHdrDestOpt(len=5) / udp(),
        v6() / IPv6ExtHdrFragment(m=1) / IPv6ExtHdrFragment(m=1) / udp(),
        ETHER / Dot1Q() / Dot1Q() / Dot1Q() / Dot1Q() / Dot1Q() / U4[IP],
    ],
)
def test_a_flow_that_is_hidden_is_not_guessed(frame):
    with firewall("") as verdict:
        assert verdict(frame) == UNREADABLE
