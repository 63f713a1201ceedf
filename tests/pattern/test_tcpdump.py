"""Patterns as tcpdump's users type them match what tcpdump matches."""

import random
import re
import subprocess
from functools import cache

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import ICMPv6EchoRequest, ICMPv6ND_NS, IPv6
from scapy.layers.l2 import ARP, Ether
from scapy.packet import Raw
from scapy.utils import PcapReader, wrpcap

from flowsig.check.packets.samples import matches
from flowsig.pattern import PatternError, parse, pitfall, rule_pitfalls
from tests.pm.engines import DROPPED, firewall

FILTERS = r"""
ip
not ip and not ip6
ip and tcp
arp
not arp and not port 22
ether proto 0x88cc or ether proto \ip6
ip and ip proto \tcp
ip6 protochain 17
portrange 20-80
tcp dst portrange 1-1023 or 8080-8081
less 74
greater 75
tcp and greater 100 and less 200
broadcast
ether multicast and not ether broadcast
ip multicast
ip6 multicast
ether[0] & 1 = 0 and ip[16] >= 224
ether[10:2] = 2 and ether[12:2] != 0x0800
ip and src net 10
ip and (dst net 192.168 or 10.1.2)
ip and tcp[tcpflags] & tcp-syn != 0
ip and tcp[tcpflags] == tcp-syn
ip and tcp[tcpflags] & (tcp-syn|tcp-fin) != 0 and not src net 10.0.0.0/8
ip and (tcp[tcpflags]&(tcp-rst|tcp-ack))==(tcp-rst|tcp-ack)
ip and not (tcp[13] & (tcp-push | tcp-ece) != 0 or udp)
icmp[icmptype] != icmp-echo and icmp[icmptype] != icmp-echoreply
icmp6[icmp6type] == icmp6-neighborsolicit
(ip[0] & 0xf) << 2 > 20
ip[1] >> 2 = 46
ip[2:2] - 60 < 50
ip[2:2]-20 >= 100
ip[8] * 2 / 3 | 1 == 43
ip[6:2] & 0x1fff == 0 and ip[8]+1 != 65
ip[8] > (ip[0] & 0xf) * 8
tcp port 80 and (((ip[2:2] - ((ip[0]&0xf)<<2)) - ((tcp[12]&0xf0)>>2)) != 0)
ip and tcp[((tcp[12:1] & 0xf0) >> 2):4] = 0x47455420
ip and tcp[(tcp[12]>>2):4] = 0x5353482D
""".strip().splitlines()
"""`ip and` keeps some from the differences that the manual lists."""


def any_frame(chance):
    pick = chance.choice
    to = pick(["02:00:00:00:00:01"] * 3 + ["ff:ff:ff:ff:ff:ff", "01:00:5e:00:00:05"])
    ether = Ether(dst=to, src=pick(["02:00:00:00:00:02", "02:00:00:00:01:03"]))
    if chance.random() < 0.05:
        return ether / ARP(hwsrc=ether.src, psrc="10.0.0.1", pdst="10.0.0.2") / bytes(200)
    if chance.random() < 0.03:
        return Ether(dst=to, src=ether.src, type=0x88CC) / bytes(200)
    hosts = ["10.1.2.3", "10.9.9.9", "192.168.7.7", "198.51.100.1"]
    ip4 = IP(src=pick(hosts), dst=pick([*hosts, "224.0.0.5"]), ttl=pick([1, 44, 64, 255]))
    ip4.tos, ip4.options = pick([0, 184]), [IPOption_NOP()] * pick([0, 0, 4, 8])
    ip6 = IPv6(src="fd00::1", dst=pick(["fd00::2", "ff02::1"]))
    ports = {"sport": pick([22, 80, 40000]), "dport": pick([21, 80, 443, 8080, 50000])}
    flags = pick(["S", "SA", "A", "PA", "FA", "RA", "R", "SEC"])
    tcp = TCP(**ports, flags=flags, options=[("NOP", None)] * pick([0, 4, 12]))
    data = Raw(pick([b"", b"GET / HTTP/1.1\r\n\r\n  ", b"SSH-2.0-a", bytes(21), bytes(150)]))
    icmp = ICMP(type=pick([0, 8, 13])) / bytes(20)
    return ether / pick(
        [ip4 / tcp / data] * 4
        + [ip4 / UDP(**ports) / data / bytes(12), ip4 / icmp, ip6 / tcp / data]
        + [ip6 / UDP(**ports) / data, ip6 / ICMPv6EchoRequest(), ip6 / ICMPv6ND_NS()]
    )


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    chance, path = random.Random(1), tmp_path_factory.mktemp("capture") / "frames.pcap"
    frames = [any_frame(chance) for _ in range(120)]
    for number, frame in enumerate(frames):
        frame.time = number
    wrpcap(str(path), frames)
    with PcapReader(str(path)) as reader:
        return path, [each.original for each in reader]


@cache
def always_passes(frame):
    return ARP in Ether(frame) or ICMPv6ND_NS in Ether(frame)


def differences(text, capture):
    path, frames = capture
    with path.open("rb") as file:
        command = ["tcpdump", "-ttqn", "-r", "-", text]
        shown = subprocess.run(command, stdin=file, capture_output=True, text=True, check=True)
    theirs = {int(each) for each in re.findall(r"^(\d+)\.0{6} ", shown.stdout, re.M)}
    with firewall(text) as verdict:
        ours = {
            at
            for at, frame in enumerate(frames)
            if (matches(parse(text), frame) if always_passes(frame) else verdict(frame) == DROPPED)
        }
    return theirs, [Ether(frames[at]) for at in sorted(ours ^ theirs)]


@pytest.mark.parametrize("text", FILTERS)
def test_a_filter_matches_what_tcpdump_does(capture, text):
    assert not pitfall(text)
    matched, differing = differences(text, capture)
    if re.search("less|greater", text):
        differing = [each for each in differing if IP in each or IPv6 in each]
    assert 0 < len(matched) < len(capture[1])
    assert not differing


def test_long_lists_read_the_same_fields(capture):
    padding = "".join(f" or tcp src port {n}" for n in range(1000, 1120, 2))
    for text in ("ether proto 0x88cc", "ether[10:2] = 2", "multicast"):
        assert not differences(f"({text}){padding}", capture)[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vlan 10", "VLAN's own device"),
        ("host example.org", "names are not looked up"),
        ("arp host 10.0.0.1", "do not look into ARP"),
        ("ip broadcast", "depends on a network"),
        ("less", "needs a frame's size"),
        ("ether proto 5", "needs a type"),
        ("ether[5:2] = 1", "within one address"),
        ("tcp[tcpflags] & tcp-syn", "must be compared with a value"),
        ("tcp[tcpflags] & tcp-sin != 0", "did you mean 'tcp-syn'"),
        ("tcp[tcpflags == 2", "']' is missing"),
        ("tcp[tcpflags] == (2", "')' is missing"),
        ("tcp[0:2] == tcp[2:2]", "more than 256 cases"),
        ("ip[8] / 0 == 1", "divides by zero"),
        ("(" * 5000 + "tcp[tcpflags]" + ")" * 5000 + " = 1", "nested more than 32"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_taken_says_why(text, cause):
    with pytest.raises(PatternError, match=re.escape(cause)):
        parse(text)


def test_an_address_in_arp_is_a_contradiction():
    assert "contradicts itself" in pitfall("arp and host 10.0.0.1")


def test_a_firewall_cannot_deny_arp():
    assert "ARP always passes" in next(rule_pitfalls("allow tcp, deny arp"))
    assert not list(rule_pitfalls("allow arp, deny not arp and not ip, allow all"))


def test_any_mix_of_words_is_read_or_refused():
    chance = random.Random(2)
    words = re.findall(r"[\w-]+|\S", " ".join(FILTERS))
    outcomes = set()
    for _ in range(3000):
        text = re.findall(r"[\w.-]+|[<>=!]+|\S", chance.choice(FILTERS))
        text[chance.randrange(len(text))] = chance.choice(["", *words])
        try:
            outcomes.add(bool(parse(" ".join(text[: chance.choice((99, 99, 5))]))))
        except PatternError:
            outcomes.add(False)
    assert outcomes == {True, False}
