"""What Click's elements do to packets, on both engines."""

import re
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPerror, IPOption, IPOption_LSRR, defragment
from scapy.layers.inet6 import (
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6NDOptDstLLAddr,
    ICMPv6NDOptSrcLLAddr,
    ICMPv6TimeExceeded,
    IPv6,
    IPv6ExtHdrDestOpt,
)
from scapy.layers.l2 import ARP, Dot1Q, Ether

from flowsig.click.router import classes
from flowsig.middleboxes import catalogue
from flowsig.pattern import parse_filter
from flowsig.pm.module import PmError
from tests.click.configurations import (
    ETHER,
    FAR,
    MS,
    NEAR,
    SECOND,
    arp,
    click,
    echo,
    ends,
    has_right_checksums,
    tcp,
    through,
    udp,
)
from tests.pm.engines import both, pm_of

ROOT = Path(__file__).parents[2]
FRAMED = f"EtherEncap(0x0800, {NEAR}, {FAR})"
INSIDE, OWN, OUTSIDE = "192.168.1.7", "203.0.113.2", "198.51.100.9"


def on_ip(elements):
    return f"Strip(14) -> CheckIPHeader -> {elements} -> {FRAMED}"


def outer(**fields):
    return ETHER / IP(**{"src": "1.1.1.1", "dst": "2.2.2.2", "id": 0, "ttl": 250} | fields)


def sorter(element, count):
    outputs = ", ".join(f"ToDevice(o{each})" for each in range(count))
    return click(f"FromDevice(a) -> {element} => {outputs}")


@pytest.mark.parametrize(
    ("elements", "given", "expected"),
    [
        ("Strip(20) -> Unstrip(20) -> Null", udp(), udp()),
        ("Strip(4) -> Truncate(30) -> Pad(32)", udp(), bytes(udp())[4:34] + bytes(2)),
        ("StoreData(45, abcdef)", udp(), bytes(udp())[:45] + b"ab"),
        ("EtherMirror", udp(), Ether(src=FAR, dst=NEAR) / udp()[IP]),
        ("VLANEncap(5, 1)", udp(), ETHER / Dot1Q(vlan=5, prio=1) / udp()[IP]),
        ("VLANDecap -> DecIPTTL", ETHER / Dot1Q() / udp()[IP], udp(ttl=63)),
        ("CheckIPHeader(14)", bytes(udp()) + bytes(9), udp()),
        (on_ip("SetIPDSCP(46) -> SetIPECN(ect1)"), udp(), udp(tos=46 * 4 + 1)),
        (on_ip("StoreIPAddress(9.9.9.9, src)"), tcp(), tcp("9.9.9.9")),
        (on_ip("IPMirror"), udp(), udp("10.0.1.1", "10.0.0.1", 2000, 1000)),
        (on_ip("SetTCPChecksum -> CheckTCPHeader"), tcp(data=b"odd", chksum=1), tcp(data=b"odd")),
        (
            on_ip("ICMPPingResponder"),
            echo(),
            outer(src="10.0.1.1", dst="10.0.0.1", id=1, ttl=255) / ICMP(type=0) / b"ping",
        ),
        (on_ip("IPEncap(ipip, 1.1.1.1, 2.2.2.2)"), udp(), outer() / udp()[IP]),
        (on_ip("StripIPHeader"), outer(options=[IPOption(b"\x94\4\0\0")]) / udp()[IP], udp()),
        (
            f"UDPIPEncap(1.1.1.1, 7, 2.2.2.2, dns) -> {FRAMED}",
            udp(),
            outer() / UDP(sport=7, dport=53) / bytes(udp()),
        ),
        (
            f"Strip(14) -> UDPIP6Encap(fd00::1, 7, fd00::2, 8) "
            f"-> EtherEncap(0x86dd, {NEAR}, {FAR})",
            udp(),
            ETHER
            / IPv6(src="fd00::1", dst="fd00::2", hlim=255)
            / UDP(sport=7, dport=8)
            / udp()[IP],
        ),
    ],
    ids=lambda each: each[:60] if isinstance(each, str) else "",
)
def test_one_packet_in_and_one_out(elements, given, expected):
    with through(elements) as box:
        assert [each.frame for each in box.box.push(bytes(given))] == [bytes(expected)]


def test_headers_are_checked():
    bad = [udp(chksum=1), udp(len=99), udp(version=5), udp("10.0.0.255"), bytes(udp())[:30]]
    with sorter("c :: CheckIPHeader(14, INTERFACES 10.0.0.9/24)", 2) as box:
        assert [box.ways(each) for each in [udp(), *bad]] == [["o0"]] + [["o1"]] * 5
        assert box.box.read("c.drops") == "5"
    routed = udp(options=[IPOption_LSRR(routers=["10.9.9.9"])])
    with sorter("CheckUDPHeader", 2) as box:
        assert box.ways(udp()) == box.ways(routed) == ["o0"]
        assert box.ways(bytes(udp())[:-1] + b"!") == box.ways(tcp()) == ["o1"]


def test_classifier():
    with sorter("Classifier(12/0806, 12/08?? !23/06, 47/02%02, -)", 4) as box:
        frames = (arp(1, "1.1.1.1", "2.2.2.2"), udp(), tcp(flags="S"), tcp(flags="A"))
        assert [box.ways(each) for each in frames] == [["o0"], ["o1"], ["o2"], ["o3"]]


def test_ip_classifier_reads_patterns_as_click_does():
    classifier = """AddressInfo(lab 10.7.0.1/16, one 10.1.1.1); FromDevice(a) -> IPClassifier(
        dst net lab, port < 1024, tcp and tcp not port 2000,
        udp and (src host one or dst port 010000), udp, -)"""
    with click(f"{classifier} => {', '.join(f'ToDevice(o{each})' for each in range(6))}") as box:
        hidden = (
            ETHER / IPv6(src="fd00::1", dst="fd00::2") / IPv6ExtHdrDestOpt() / UDP(sport=1, dport=2)
        )
        for frame, output in (
            (udp(destination="10.7.3.3"), 0),
            (udp(sport=53, dport=53), 1),
            (hidden, 1),
            (tcp(sport=1024), 2),
            (udp("10.1.1.1"), 3),
            (udp(dport=4096), 3),
            (udp(sport=53), 4),
            (udp(sport=53, dport=53, frag=1), 4),
            (tcp(sport=2000), 5),
        ):
            assert box.ways(frame) == [f"o{output}"], frame


def test_ten_thousand_rules_load():
    rules = (
        f"{n % 2} src host 10.1.{n // 250}.{n % 250} and udp dst port {n + 1}"
        for n in range(10_000)
    )
    with sorter(f"IPFilter({', '.join(rules)})", 2) as box:
        for n in (0, 4321, 9999):
            assert box.ways(udp(f"10.1.{n // 250}.{n % 250}", dport=n + 1)) == [f"o{n % 2}"]
            assert box.ways(udp(f"10.1.{n // 250}.{n % 250}", dport=n + 2)) == []


def test_a_large_configuration_is_cut_into_parts():
    with through(" -> ".join(["DecIPTTL"] * 120)) as box:
        assert bytes(box.one(udp(ttl=200))) == bytes(udp(ttl=80))


def test_a_loop_ends():
    with click("FromDevice(a) -> d :: DecIPTTL -> d; d [1] -> ToDevice(b)") as box:
        assert box.one(udp(ttl=9)).ttl == 1
        assert (box.push(udp(ttl=200)), box.box.stranded) == ([], 1)


def test_a_loop_through_a_tee_ends(monkeypatch):
    monkeypatch.setattr("flowsig.click.context.MAX_DOUBLINGS", 3)
    with click("FromDevice(a) -> t :: Tee => ToDevice(b), t") as box:
        assert box.ways(udp()) == ["b"] * 4


def test_copies_paint_and_switches():
    text = """
        FromDevice(a) -> t :: Tee(3) => Paint(1), Paint(0), ToHostSniffers;
        Paint@3, Paint@4 -> PaintSwitch => ToDevice(zero), s :: Switch(1);
        s => ToHost, r :: RoundRobinSwitch; r => ToDevice(r0), ToDevice(r1)
    """
    with click(text) as box:
        assert [box.ways(udp()) for _ in range(2)] == [["r0", "zero"], ["r1", "zero"]]
        box.box.act("s.switch", "0")
        assert (box.ways(udp()), box.box.read("s.switch")) == (["host", "zero"], "0")
        assert box.box.captured == [bytes(udp())] * 3


def test_counters_and_the_log():
    with through("c :: Counter -> Print(seen, 6) -> IPPrint(TIMESTAMP false, TTL true)") as box:
        box.push(udp())
        assert (box.box.read("c.count"), box.box.read("c.byte_count")) == ("1", "47")
        lines = "seen:   47 | 02000000 0002\nttl 64 10.0.0.1.1000 > 10.0.1.1.2000: udp 13"
        assert box.box.read("log") == lines
        box.box.act("c.reset", "")
        assert box.box.read("c.count") == "0"


def test_rates():
    def ways(box, count, gap):
        return [box.ways(udp()) + box.wait(gap) for _ in range(count)]

    with sorter("RatedSplitter(100, BURST_SIZE 3)", 2) as box:
        assert ways(box, 100, MS).count(["o0"]) == 3 + 9
    with sorter("Meter(100)", 2) as box:
        assert ways(box, 30, 20 * MS) == [["o0"]] * 30
        assert ways(box, 60, 2 * MS)[-1] == ["o1"]
    with sorter("RandomSample(0.25)", 2) as box:
        assert 10 < ways(box, 100, 0).count(["o0"]) < 40


def test_a_queue_fills_before_a_shaper_and_only_there():
    with through("q :: Queue(3) -> Shaper(100) -> DelayShaper(5ms)") as box:
        assert [box.push(udp(id=at)) for at in range(6)] == [[]] * 6
        assert (box.box.read("q.length"), box.box.read("q.drops")) == ("3", "2")
        outputs = box.box.advance(SECOND)
        assert [(Ether(frame).id, time // MS) for _, frame, time in outputs] == [
            (0, 5),
            (1, 10),
            (2, 20),
            (3, 30),
        ]
    with through("Queue(1) -> Unqueue") as box:
        assert [box.ways(udp()) for _ in range(3)] == [["b"]] * 3


def test_fragments_keep_only_the_options_that_are_copied():
    options = [IPOption(b"\7\3\4"), IPOption(b"\x94\4\0\0")]
    data = bytes(range(256)) * 3
    with through(on_ip("IPFragmenter(300)")) as box:
        pieces = [each[IP] for _, each in box.push(udp(data=data, options=options))]
        assert [(len(each), each.ihl) for each in pieces] == [(300, 7), (296, 6), (256, 6)]
        assert all(IP(bytes(each)).chksum == IP(bytes(_unsummed(each))).chksum for each in pieces)
        assert bytes(defragment(pieces)[0])[-len(data) :] == data
        assert box.push(udp(data=data, flags="DF")) == []


def _unsummed(packet):
    packet = packet.copy()
    del packet.chksum
    return packet


def test_icmp_errors_are_not_made_about_errors_or_for_groups():
    with through(on_ip("ICMPError(9.9.9.9, unreachable, needfrag, PMTU 1400)")) as box:
        error = box.one(udp(data=bytes(900)))
        assert (error[IP].len, error[ICMP].nexthopmtu, error[IPerror].dst) == (
            576,
            1400,
            "10.0.1.1",
        )
        assert has_right_checksums(error)
        for each in (error, udp(frag=1), udp(destination="224.0.0.1"), udp("127.0.0.1")):
            assert box.push(each) == []


@pytest.fixture
def gateway():
    with click((ROOT / "examples/pms/gateway.click").read_text()) as box:
        box.push(arp(2, INSIDE, "192.168.1.1"), "in")
        yield box


def test_a_gateway_resolves_translates_and_answers(gateway):
    assert gateway.one(arp(1, INSIDE, "192.168.1.1"), "in", "in").hwsrc == "02:00:00:00:01:01"
    assert gateway.one(udp(INSIDE, OUTSIDE), "in", "out")[ARP].pdst == "203.0.113.1"
    assert gateway.push(arp(2, "203.0.113.1", OWN, FAR), "out") == []
    ((device, sent),) = gateway.wait(10 * MS)
    assert (device, sent.dst, sent[IP].src, sent.ttl) == ("out", FAR, OWN, 63)
    reply = gateway.one(udp(OUTSIDE, OWN, 2000, sent.sport), "out", "in")
    assert (ends(reply), reply.dst) == ((OUTSIDE, 2000, INSIDE, 1000), NEAR)
    assert gateway.push(udp(OUTSIDE, OWN, 2001, sent.sport), "out") == []
    error = gateway.one(ETHER / IP(src=OUTSIDE, dst=OWN) / ICMP(type=3) / sent[IP], "out", "in")
    assert bytes(error[ICMP].payload) == bytes(udp(INSIDE, OUTSIDE, ttl=63)[IP])
    request = gateway.one(echo(INSIDE, OUTSIDE, id=5), "in", "out")
    answer = gateway.one(echo(OUTSIDE, OWN, type=0, id=request[ICMP].id), "out", "in")
    assert (answer[IP].dst, answer[ICMP].id) == (INSIDE, 5)
    expired = gateway.one(udp(INSIDE, OUTSIDE, ttl=1), "in", "in")
    assert (expired[ICMP].type, expired[IP].src) == (11, "192.168.1.1")
    assert all(map(has_right_checksums, (sent, reply, error, request, answer, expired)))
    assert gateway.box.read("nat.table").startswith(
        f"({INSIDE}, 1000, {OUTSIDE}, 2000) => ({OWN}, "
    )


def test_a_packet_for_a_silent_neighbour_is_dropped(gateway):
    assert gateway.ways(udp(INSIDE, OUTSIDE), "in") == ["out"]
    assert gateway.wait(5 * SECOND) == []
    assert (gateway.box.read("far/arp.drops"), gateway.box.next_due) == ("1", None)


def test_a_full_rewriter_keeps_guaranteed_flows_and_forgets_old_ones():
    rewriter = "r :: IPRewriter(pattern 9.9.9.9 100-199# - - 0 0, MAPPING_CAPACITY 2)"
    with through(rewriter) as box:

        def port(sport):
            return next((each.sport for _, each in box.push(udp(sport=sport))), None)

        assert [port(1), port(2), port(3), port(1)] == [100, 101, None, 100]
        box.wait(4 * SECOND)
        assert port(1) == 100
        box.wait(4 * SECOND)
        assert [port(4), port(1), port(2)] == [103, 100, None]
        assert (box.box.read("r.table_size"), box.box.read("r.mapping_failures")) == ("2", "2")
        box.wait(1000 * SECOND)
        assert (box.box.read("r.table_size"), port(1)) == ("0", 105)


def test_ftp_port_commands_are_rewritten():
    with through(
        "FTPPortMapper(r, r, 0) -> r :: TCPRewriter(pattern 9.9.9.9 1024-2000# - - 0 0)"
    ) as box:
        box.push(tcp(dport=21, seq=9))
        command = b"port 10,0,0,1,200,100\r\n"
        sent = box.one(tcp(dport=21, seq=10, data=command))
        assert (sent.load, sent.seq, has_right_checksums(sent)) == (
            b"port 9,9,9,9,4,1\r\n",
            10,
            True,
        )
        assert box.one(tcp(dport=21, seq=10 + len(command))).seq == 28
        sack = [("SAck", (28, 30))]
        answer = box.one(tcp("10.0.1.1", "9.9.9.9", 21, 1024, ack=28, options=sack))
        assert (answer[TCP].ack, answer[TCP].options[0][1]) == (33, (33, 35))
        assert has_right_checksums(answer)
        assert box.one(tcp("10.0.1.1", "9.9.9.9", 20, 1025)).dport == 200 * 256 + 100


def test_an_ipv6_router():
    text = f"""
        AddressInfo(own fd00::1 {FAR});
        FromDevice(a) -> c :: Classifier(20/3a 54/87, 20/3a 54/88, -);
        c => IP6NDAdvertiser(own), [1] n :: IP6NDSolicitor(own), s :: Strip(14);
        IP6NDAdvertiser@4, n -> ToDevice(a);
        s -> CheckIP6Header -> GetIP6Address(24) -> d :: DecIP6HLIM
            -> r :: LookupIP6Route(fd00::/64 0, ::/0 fd00::2 0) -> n;
        d [1] -> ICMP6Error(own, 3, 0) -> r
    """
    ip = ETHER / IPv6(src="fd00::2", dst="fd00::1", hlim=255)
    onward = ETHER / IPv6(src="fd00::2", dst="fd01::9", hlim=2) / UDP()
    with click(text) as box:
        advert = box.one(ip / ICMPv6ND_NS(tgt="fd00::1") / ICMPv6NDOptSrcLLAddr(lladdr=NEAR))
        assert (advert[ICMPv6ND_NA].tgt, advert.lladdr, advert.dst) == ("fd00::1", FAR, NEAR)
        query = box.one(onward)
        assert (query.tgt, query[IPv6].dst, query.dst) == (
            "fd00::2",
            "ff02::1:ff00:2",
            "33:33:ff:00:00:02",
        )
        box.push(ip / ICMPv6ND_NA(tgt="fd00::2") / ICMPv6NDOptDstLLAddr(lladdr=NEAR))
        ((_, sent),) = box.wait(10 * MS)
        assert (sent.dst, sent.hlim) == (NEAR, 1)
        error = box.one(sent)
        assert bytes(error[ICMPv6TimeExceeded].payload) == bytes(sent[IPv6])
        assert all(map(has_right_checksums, (advert, query, error)))


def test_return_traffic_bypasses_a_pm_that_does_not_read_it():
    config = "FromDevice(eth0) -> EtherMirror -> ToDevice(eth1)"
    assert "return traffic bypasses" in catalogue.describe(pm_of("Click", config))[-1]
    with both("Click", config) as box:
        assert box.push(bytes(udp()), 1) == [(0, bytes(udp()), 0)]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "has no element"),
        (
            "FromDevice(eth0) -> ToDevice(eth7)",
            "no port has the NIC field 'eth7'; the PM has eth0, eth1",
        ),
        ("FromDevice(eth1) -> ToDevice(eth0)", "no FromDevice\\(eth0\\) reads the ingress port"),
        ("InfiniteSource -> ToDevice(eth1)", "under 'clickc run' only"),
        ("FromDump(/etc/passwd) -> ToDevice(eth1)", "'FromDump' is not supported"),
        ("FromDevice(eth0) -> IPPrint(OUTFILE x) -> Discard", "unknown keyword 'OUTFILE'"),
    ],
)
def test_a_pm_is_refused(config, cause):
    with pytest.raises(PmError, match=cause):
        catalogue.check(pm_of("Click", config))


def test_handlers_edit_the_configuration():
    pm = pm_of("Click", "FromDevice(eth0) -> r :: RadixIPLookup(0/0 0) -> s :: Strip(1) -> Discard")
    pm = catalogue.edited(pm, "r.add", "10.0.0.0/8 10.0.0.1 0")
    pm = catalogue.edited(catalogue.edited(pm, "r.remove", "0/0"), "s.config", "2 // two")
    assert "RadixIPLookup(10.0.0.0/8 10.0.0.1 0) -> s :: Strip(2 // two\n) -> Discard" in pm.config
    with pytest.raises(PmError, match="too many"):
        catalogue.edited(pm, "s.config", "1) -> Strip(2")


def test_a_pm_tells_what_addresses_it_gives():
    config = "FromDevice(eth0) -> IPRewriter(pattern 9.9.9.9 - - - 0 0) -> ToDevice(eth1)"
    given = parse_filter("src net 10.0.0.0/8 and tcp dst port 80")
    found = catalogue.configure(pm_of("Click", config)).rewritten(given)
    assert found == [*given, *parse_filter("src host 9.9.9.9 and tcp")]


def test_sequence_numbers_are_shifted_and_the_answers_shifted_back():
    with click((ROOT / "examples/flowcheck/randomizer.click").read_text()) as box:
        syn, other = (box.one(tcp(sport=port, seq=2**32 - 1), "eth0") for port in (1000, 1001))
        assert len({2**32 - 1, syn.seq, other.seq}) == 3
        assert box.one(tcp(seq=2**32 - 1), "eth0") == syn
        data = box.one(tcp(flags="A", seq=0, ack=8, data=b"x"), "eth0")
        assert (data.seq, data.ack) == (syn.seq + 1, 8)
        sack = [("NOP", None), ("NOP", None), ("SAck", (syn.seq + 11, syn.seq + 21))]
        reply = tcp("10.0.1.1", "10.0.0.1", 80, 1000, flags="A", seq=8, ack=data.seq, options=sack)
        back = box.one(reply, "eth1")
        assert (back.seq, back.ack, back[TCP].options[2]) == (8, 0, ("SAck", (10, 20)))
        assert all(map(has_right_checksums, (syn, data, back)))
        for unknown in (udp(), tcp(sport=7, flags="A")):
            assert bytes(box.one(unknown, "eth0")) == bytes(unknown)


def test_the_manual_names_every_class():
    text = (ROOT / "docs/elements.md").read_text()
    assert set(classes()) <= set(re.findall(r"`(\w+)[`(]", text))
