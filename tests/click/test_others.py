"""What other people's configurations use beyond those of Click's own folder, on both engines."""

from collections import Counter

import pytest
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether

from clickc import running
from flowsig.pm.module import PmError
from tests.click.configurations import FAR, NEAR, SECOND, arp, click, echo, tcp, through, udp

REPORT = """
Script(print "starting on $DEVICE")
DriverManager(wait, print > ./report "rate: $(add $(c.rate) 1), count: $(c.count)", stop)
ControlSocket(tcp, 7777)
define($DEVICE a)
FromDevice($DEVICE, OUTBOUND false) -> c :: Counter -> RED(5, 50, 0.02) -> Queue -> ToDevice(b)
"""


def test_scripts_that_no_packet_notices_are_taken_with_a_remark():
    with click(REPORT) as router:
        assert router.one(udp(), to="b") == Ether(bytes(udp()))
        assert router.module.remarks == (
            "Script@1 is not run",
            "DriverManager@2 is not run",
            "ControlSocket@3 opens no socket",
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Script(wait 1, write s.switch 1)", "'write s.switch 1' may change what packets do"),
        ("Script(TYPE PACKET, print 1)", "TYPE"),
        ("FromDevice(a, OUTBOUND true) -> Discard", "never sees what the host sends"),
        ("FromDevice(a) -> RED(1, 2, 1) -> Queue -> Shaper(5) -> ToDevice(b)", "beside a shaper"),
        ("SourceIPHashMapper(1)", "'NODES SEED'"),
        ("FromDevice(a) -> AggregateIPFlows(ICMP true) -> Discard", "ICMP errors"),
    ],
)
def test_what_would_change_packets_is_refused(text, cause):
    with pytest.raises(PmError, match=cause):
        running.module_of(text)


def servers_of_clients(*servers):
    lines = ", ".join(f"- - 10.9.0.{each} - 0 1 {each}" for each in servers)
    text = f"""mapper :: SourceIPHashMapper(129 0xbadbeef, {lines});
        FromDevice(a) -> CheckIPHeader(14) -> IPRewriter(mapper) -> ToDevice(b)"""
    with click(text) as router:
        found = [
            {router.one(udp(f"10.0.0.{client}", sport=port))[IP].dst for port in (1, 2)}
            for client in range(60)
        ]
        assert router.push(udp(*found[0], "10.0.0.0", 2000, 1)) == [], "no output takes replies"
    return [server for (server,) in found]


def test_a_source_keeps_its_server_when_another_leaves():
    before, after = servers_of_clients(1, 2, 3), servers_of_clients(3, 1)
    assert sorted(Counter(before).values())[-3] >= 12
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"10.9.0.2"}


def test_a_switch_floods_learns_and_forgets():
    ports = "; ".join(f"FromDevice(p{n}) -> [{n}] s [{n}] -> ToDevice(p{n})" for n in range(3))
    there, back = udp(), Ether(src=FAR, dst=NEAR) / udp()[IP]
    with click(f"s :: EtherSwitch(TIMEOUT 10); {ports}") as router:
        assert sorted(router.ways(there, "p0")) == ["p1", "p2"]
        assert router.ways(back, "p2") == ["p0"]
        assert router.ways(there, "p0") == ["p2"]
        assert router.box.read("s.table") == f"{NEAR} 0\n{FAR} 2"
        assert sorted(router.ways(arp(1, "10.0.0.1", "10.0.0.2"), "p0")) == ["p1", "p2"]
        assert router.ways(there, "p2") == []
        router.wait(11 * SECOND)
        assert sorted(router.ways(there, "p0")) == ["p1", "p2"]


def test_flows_are_numbered_and_their_first_packets_found():
    text = """FromDevice(a) -> CheckIPHeader(14) -> flows :: AggregateIPFlows(UDP_TIMEOUT 5)
        -> first :: AggregateFirst -> ToDevice(first);
        first [1] -> PaintSwitch => ToDevice(forward), ToDevice(reply);
        flows [1] -> ToDevice(other)"""

    def back(**fields):
        return tcp("10.0.1.1", "10.0.0.1", 80, 1000, **fields)

    with click(text) as router:
        for frame, way in (
            (back(flags="S"), "first"),
            (tcp(flags="SA"), "reply"),
            (udp(dport=80), "first"),
            (udp(dport=80), "forward"),
            (echo(), "other"),
            (back(flags="FA"), "forward"),
            (back(flags="S"), "forward"),
            (tcp(flags="FA"), "reply"),
            (tcp(flags="S"), "first"),
            (back(flags="SA"), "reply"),
        ):
            assert router.ways(frame) == [way]
        router.wait(6 * SECOND)
        assert router.ways(udp(dport=80)) + router.ways(tcp(flags="A")) == ["first", "forward"]


@pytest.mark.parametrize("ahead", ["Null", "Strip(14)"])
def test_an_ethernet_header_is_kept_or_put_back(ahead):
    with through(f"{ahead} -> EnsureEther") as router:
        assert bytes(router.one(udp())) == bytes(udp())


def test_a_new_ip_packet_gets_an_ethernet_header():
    wrapping = "UDPIPEncap(1.0.0.1, 1, 1.0.0.2, 2)"
    with through(f"{wrapping} -> EnsureEther(0x0800, {FAR}, {NEAR})") as router:
        frame = router.one(udp())
        assert (frame.type, frame[IP].dst, frame.load) == (0x0800, "1.0.0.2", bytes(udp()))


def test_a_dump_goes_to_the_capture_and_on():
    with through("Tee => (-> Discard), (-> ToDump(/etc/x, SNAPLEN 0) ->)") as router:
        assert router.ways(udp()) == ["b"]
        assert router.box.captured == [bytes(udp())]


def test_a_packets_type_decides_whether_it_is_a_broadcast():
    for kind, frame, ways in (
        ("HOST", arp(1, "1.1.1.1", "1.1.1.2"), ["b"]),
        ("MULTICAST", udp(), []),
    ):
        with through(f"SetPacketType({kind}) -> DropBroadcasts") as router:
            assert router.ways(frame) == ways
