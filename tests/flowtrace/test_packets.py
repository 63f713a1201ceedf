"""Probes as scapy reads them, and replies of any shape."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP
from scapy.layers.inet6 import IPv6

from flowtrace import BadInput, changes, probes, replies
from flowtrace.flow import Flow, MarkedFlow
from flowtrace.packet import Packet

ENDS = {4: ("198.18.1.1", "198.18.5.2"), 6: ("fd00:1::1", "fd00:5::2")}
RICH = "IP / TCP / MSS / SACKP / TS / MPCAPABLE / raw('data')"


def made(text, version=4, kind=Flow):
    return kind(probes.parse(text), *ENDS[version], 40_000).make(3)


def error_about(quote):
    return replies.read(bytes(IP(src="198.18.3.2", dst=ENDS[4][0]) / ICMP(type=11) / quote), 0)


def test_probes_as_the_paper_writes_them():
    assert IP(made("IP/TCP/mss(9000)").data)[TCP].options == [("MSS", 9000)]
    syn = IP(made("IP / tcp{dst=21}").data)
    assert (syn.ttl, syn.dport, syn[TCP].flags) == (3, 21, "S")
    text = r"IP / tcp{src=5, dst=21, seq=7+1, ack=9, flags=16} / raw('PORT 1,189,68\r\n')"
    data = IP(made(text).data)[TCP]
    assert (data.sport, data.seq, data.ack, data.flags) == (5, 8, 9, "A")
    assert data.load == b"PORT 1,189,68\r\n"


@pytest.mark.parametrize(
    ("text", "wire"),
    [
        ("MSS", "020405b4"),
        ("WSCALE", "03030e01"),
        ("SACKP", "01010402"),
        ("nop/nop/timestamp{val=1, ecr=2}", "0101080a 00000001 00000002"),
        ("sack({{1, 2}})", "050a 00000001 00000002 0000"),
        ("MPCAPABLE", "1e040101"),
        ("mpcapable{skey=1, csum=true}", "1e0c0081 0000000000000001"),
        ("mpjoin{token=1, nonce=2, id=3}", "1e0c1003 00000001 00000002"),
        ("TFO", "01012202"),
        (r"md5('0123456789abcde\x66')", "1312" + b"0123456789abcdef".hex() + "0000"),
        ("option(253, 'a', 0xff)", "fd0461ff"),
    ],
)
def test_tcp_options(text, wire):
    assert made(f"TCP/{text}").data[40:] == bytes.fromhex(wire)


def test_ip_fields_and_options():
    packet = IP(made("ip{dscp=46, ecn=1, id=9, flags=2} / rr(2) / ICMPEchoReq(5, 6)").data)
    assert (packet.tos, packet.id, packet.flags, packet.ihl) == (185, 9, "DF", 8)
    assert (packet.options[0].option, packet[ICMP].id, packet[ICMP].seq) == (7, 5, 6)
    packet = IPv6(made("ipv6{tc=185, flowlabel=7} / UDP", 6).data)
    assert (packet.tc, packet.fl, packet.hlim) == (185, 7, 3)


@pytest.mark.parametrize(("version", "ip"), [(4, IP), (6, IPv6)])
@pytest.mark.parametrize("text", [RICH, "UDP", "udp/raw('odd')", "ICMP"])
def test_lengths_and_checksums(version, ip, text):
    data = made(text, version).data
    packet = ip(data)
    for layer in (packet, packet.payload):
        for name in layer.fields.keys() & {"chksum", "cksum", "len", "plen", "dataofs"}:
            delattr(layer, name)
    assert bytes(packet) == data


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("layer", ["tcp", "icmp"])
def test_the_mark_is_a_right_checksum(version, layer):
    packet = made(layer, version, MarkedFlow)
    assert packet[f"{layer}.checksum"] == 0xFFFF and packet.has_right_checksum


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column 1: expected a header or an option"),
        ("IP/TPC", "is no header or option"),
        ("IP/tcp{dst=65536}", "dst takes a number from 0 to 65535"),
        ("IP/tcp{port=1}", "has no key"),
        ("IP/tcp{dst=1", "expected ',' or '}'"),
        ("IP/UDP/MSS", "must follow TCP"),
        ("TCP/IP", "must come first"),
        ("ip{ttl=3}/TCP", "ttl is set by -M and -m"),
        ("TCP" + "/TS" * 4, "48 bytes, and 40 fit"),
        ("TCP/raw('a)", "lacks its closing quote"),
        (r"TCP/raw('\q')", "is no escape"),
        ("TCP/mss(len('a'))", "expected a number or a string"),
        ("TCP/mss" + "(" * 5000, "expected a number or a string"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_probes(text, message):
    with pytest.raises(BadInput) as refusal:
        made(text)
    assert message in str(refusal.value)


NAMES = ["ip", "ipv6", "tcp", "udp", "icmp", "raw", *probes._TCP_OPTIONS, *probes._IP_OPTIONS]
VALUES = ["0", "15", "300", "9" * 30, "'ab'", "{1}", "SYN|ACK", "id=0", "kind=1", "data='x'", "é"]
parts = st.builds(
    lambda name, values: f"{name}({','.join(values)})",
    st.sampled_from(NAMES),
    st.lists(st.sampled_from(VALUES), max_size=2),
)


@settings(max_examples=120)
@given(st.sampled_from(["", "TCP/"]), st.lists(parts, max_size=3).map("/".join) | st.text())
def test_any_text_is_a_sound_probe_or_refused(start, text):
    with contextlib.suppress(BadInput):
        packet = made(start + text)
        assert packet.is_whole and packet.has_right_checksum


@pytest.mark.parametrize("text", [RICH, "UDP", "ICMP", "rr/TCP"])
def test_a_quote_cut_anywhere_shows_no_change(text):
    sent = made(text)
    for size in range(len(sent.data) - len(sent.transport) + 8, len(sent.data) + 1):
        reply = error_about(sent.data[:size])
        assert replies.candidates(reply, [sent]) == [0]
        assert changes.hop_of(3, sent, 0, reply).changes == ()


def test_others_errors_are_ignored():
    other = Flow(probes.parse(RICH), *ENDS[4], 40_001).make(3)
    assert replies.candidates(error_about(other.data), [made(RICH)]) == []


def test_a_nat_that_leaves_the_quote_alone_is_seen():
    sent = made(RICH)
    outside = IP(sent.data)
    outside.src, outside.sport = "203.0.113.7", 61_000
    reply = error_about(bytes(outside))
    assert replies.candidates(reply, [made(RICH), sent]) == [1]
    findings = changes.locate([changes.hop_of(3, sent, 0, reply)])
    assert {each.field: each.new for each in findings} == {"ip.src": outside.src, "tcp.src": 61_000}


@settings(max_examples=120)
@given(st.dictionaries(st.integers(0, 71), st.integers(0, 255), max_size=6), st.integers(0, 72))
def test_any_quote_can_be_compared(damage, size):
    sent = made(RICH)
    reply = error_about(bytes(damage.get(at, old) for at, old in enumerate(sent.data[:size])))
    if reply:
        replies.candidates(reply, [sent])
        for each in changes.locate([changes.hop_of(3, sent, 0, reply)]):
            assert each.old != each.new and json.dumps(each.new, default=bytes.hex)


def test_ip6_extension_headers_are_skipped():
    sent = made("UDP", 6).data
    header = sent[:4] + (len(sent) - 32).to_bytes(2) + b"\x3c" + sent[7:40]
    packet = Packet(header + bytes([17, 0, 1, 4, 0, 0, 0, 0]) + sent[40:])
    assert packet["udp.src"] == 40_000 and len(packet["ip.options"]) == 8
