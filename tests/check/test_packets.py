import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6
from scapy.layers.l2 import Ether

from flowsig.check.packets.build import answer
from flowsig.check.packets.fields import values_of
from flowsig.check.packets.samples import matches
from flowsig.check.packets.text import PacketError, changes, describe, parse_packet
from flowsig.pattern import parse

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
V4, V6 = {"src": "10.0.0.1", "dst": "10.0.0.2", "id": 0}, {"src": "fd00::1", "dst": "fd00::2"}
SYN = {"sport": 1234, "dport": 80, "window": 65535}
PACKETS = {
    "tcp 10.0.0.1:1234 > 10.0.0.2:80 syn ttl 5": IP(**V4, ttl=5) / TCP(**SYN),
    "tcp 10.0.0.1:1234 > 10.0.0.2:80 ack seq 0 ack 7 df 1": IP(**V4, flags="DF")
    / TCP(**SYN, flags="A", ack=7),
    "tcp 10.0.0.1:1234 > 10.0.0.2:80 flags none": IP(**V4) / TCP(**SYN, flags=0),
    "tcp [fd00::1]:1234 > [fd00::2]:80 syn,ack dscp 46 ecn 1 flow-label 9 mss 1400": IPv6(
        **V6, tc=185, fl=9
    )
    / TCP(**SYN, flags="SA", options=[("MSS", 1400)]),
    "udp 10.0.0.1:5 > 10.0.0.2:53 payload 616263": IP(**V4) / UDP(sport=5) / b"abc",
    "udp 10.0.0.1:5 > 10.0.0.2:53 length 128": IP(**V4) / UDP(sport=5) / bytes(100),
    "icmp 10.0.0.1 > 10.0.0.2 echo icmp-id 3": IP(**V4) / ICMP(id=3),
    "icmp 10.0.0.1 > 10.0.0.2 echo-reply": IP(**V4) / ICMP(type=0),
    "icmp6 fd00::1 > fd00::2 echo": IPv6(**V6) / ICMPv6EchoRequest(),
    "proto 99 10.0.0.1 > 10.0.0.2": IP(**V4, proto=99),
    "ipip 10.0.0.1 > 10.0.0.2 carrying udp 10.0.0.1:53 > 10.0.0.2:53": IP(**V4) / IP(**V4) / UDP(),
}


@pytest.mark.parametrize("text", PACKETS)
def test_text_and_bytes_agree_with_scapy(text):
    frame = bytes(ETHER / PACKETS[text])
    assert describe(frame) == text
    assert parse_packet(text) == frame
    assert parse_packet(f"hex {frame.hex()}") == parse_packet(frame[14:].hex()) == frame


@pytest.mark.parametrize(
    ("text", "packet"),
    [
        ("tcp dst port 8080", "tcp 198.18.0.2:40000 > 198.19.0.2:8080 syn"),
        ("udp port 53", "udp 198.18.0.2:40000 > 198.19.0.2:53"),
        ("not tcp and ip ttl < 3", "udp 198.18.0.2:40000 > 198.19.0.2:80 ttl 2"),
        ("src net 10/8 and dst port > 1023", "tcp 10.18.0.2:40000 > 198.19.0.2:1024 syn"),
        ("icmp6", "icmp6 fd00:18::2 > fd00:19::2 echo"),
        ("tcp and ack and not syn", "tcp 198.18.0.2:40000 > 198.19.0.2:80 ack"),
        ("udp[9] == 7", "udp 198.18.0.2:40000 > 198.19.0.2:80 payload 0007"),
        ("1.1.1.1 -> 2.2.2.2:ssh SYN ACK", "tcp 1.1.1.1:40000 > 2.2.2.2:22 syn,ack"),
    ],
)
def test_what_is_left_open_is_filled_in(text, packet):
    assert describe(parse_packet(text)) == packet


def test_a_filter_fills_in_the_rest_where_it_can():
    assert matches(parse("udp and dst net 10.1/16"), parse_packet("udp", "dst net 10.1/16"))
    assert matches(parse("udp"), parse_packet("udp", "tcp"))
    reply = parse_packet("udp", is_return=True)
    assert describe(reply) == "udp 198.19.0.2:80 > 198.18.0.2:40000"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "pattern"),
        ("tcp and udp", "no packet was found"),
        ("tpc 1.1.1.1 > 2.2.2.2", "did you mean 'tcp'"),
        ("tcp 1.1.1.1 > 2.2.2", "'2.2.2' is not an IP address"),
        ("tcp 1.1.1.1 > fd00::1", "one family"),
        ("tcp 1.1.1.1:70000 > 2.2.2.2", "at most 65535"),
        ("icmp 1.1.1.1:7 > 2.2.2.2", "icmp has no ports"),
        ("udp 1.1.1.1 > 2.2.2.2 syn", "has no 'syn'"),
        ("udp 1.1.1.1 > 2.2.2.2 ttl", "a value is missing"),
        ("udp 1.1.1.1 > 2.2.2.2 tll 4", "did you mean 'ttl'"),
        ("udp 1.1.1.1 > 2.2.2.2 length 65535", "at most"),
        ("hex 0g", "pairs of hexadecimal digits"),
        ("hex 00", "a frame has 14"),
    ],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(PacketError, match=cause):
        parse_packet(text)


def test_hosts_answer():
    syn_ack = answer(parse_packet("tcp 1.1.1.1:5 > 2.2.2.2:80 syn seq 4294967295"))
    assert describe(syn_ack) == "tcp 2.2.2.2:80 > 1.1.1.1:5 syn,ack seq 5000"
    ack = answer(syn_ack)
    assert describe(ack) == "tcp 1.1.1.1:5 > 2.2.2.2:80 ack seq 0 ack 5001"
    assert answer(ack) is None
    pong = answer(bytes(ETHER / IPv6(**V6) / ICMPv6EchoRequest(id=4, data=b"x")))
    assert pong[14:] == bytes(IPv6(src="fd00::2", dst="fd00::1") / ICMPv6EchoReply(id=4, data=b"x"))
    assert answer(pong) is None


def test_changes_name_each_field():
    before = parse_packet("tcp 1.1.1.1:5 > 2.2.2.2:80 mss 1460")
    after = parse_packet("tcp 3.3.3.3:5 > 2.2.2.2:80 ttl 63 mss 1410")
    assert list(map(str, changes(before, after))) == [
        "src 1.1.1.1 -> 3.3.3.3",
        "ttl 64 -> 63",
        "mss 1460 -> 1410",
    ]
    wrapped = parse_packet(f"ipip 1.1.1.1 > 4.4.4.4 carrying {describe(before)}")
    assert [each.field for each in changes(before, wrapped)] == ["dst", "proto", "length"]


def test_a_frame_that_is_cut_short_is_still_described():
    whole = parse_packet("tcp 1.1.1.1:5 > 2.2.2.2:80 mss 1460")
    for size in range(14, len(whole)):
        assert describe(whole[:size]).startswith("hex" if size < 34 else "tcp 1.1.1.1 > 2.2.2.2")
        assert "sport" not in values_of(whole[:size])
