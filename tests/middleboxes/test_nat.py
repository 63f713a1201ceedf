"""The NAT on frames. Where a port is drawn at random, each engine is checked alone."""

from ipaddress import ip_address

import pytest
from scapy.layers.inet import GRE, ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from flowsig.middleboxes import catalogue
from flowsig.pattern import Span, parse_filter
from flowsig.pm.module import PmError
from flowsig.pm.standalone.runner import Standalone
from tests.pm.engines import pm_of

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUTSIDE = "203.0.113.1"
ANN, BOB = ("10.0.0.1", 5000), ("10.0.0.2", 5000)
SERVER, STRANGER = ("192.0.2.1", 80), ("192.0.2.99", 999)
INSIDE, BACK = 0, 1


def udp(source, destination):
    ports = UDP(sport=source[1], dport=destination[1])
    return IP(src=source[0], dst=destination[0]) / ports / bytes(20)


def tcp(source, destination, flags="A"):
    ports = TCP(sport=source[1], dport=destination[1], flags=flags)
    return IP(src=source[0], dst=destination[0]) / ports


def configure(config):
    return catalogue.configure(pm_of("NAT", config))


class Nat(Standalone):
    def send(self, packet, port=INSIDE):
        outputs = self.push(bytes(ETHER / packet), port)
        return [(each.port, each.frame[14:]) for each in outputs]

    def mapped(self, source, destination=SERVER, make=udp, **more):
        """The outside end, or None."""
        for port, sent in self.send(make(source, destination, **more)):
            end = IP(sent).src, IP(sent).sport
            assert (port, sent) == (BACK, bytes(make(end, destination, **more)))
            return end
        return None

    def reaches(self, outside, inside, source=SERVER, make=udp, **more):
        sent = self.send(make(source, outside, **more), BACK)
        assert sent in ([], [(INSIDE, bytes(make(source, inside, **more)))])
        return bool(sent)

    def wait(self, seconds):
        self.clock += seconds * 10**9


@pytest.fixture(params=("kernel", "interp"))
def nat(request):
    made = []

    def make(config=OUTSIDE):
        made.append(Nat(configure(config), request.param))
        made[-1].wait(1000)
        return made[-1]

    yield make
    for each in made:
        each.__exit__()


def test_mapping_and_filtering_are_endpoint_independent(nat):
    box = nat()
    for make in (udp, tcp):
        outside = box.mapped(ANN, make=make)
        assert outside[0] == OUTSIDE and outside[1] >= 1024
        assert box.mapped(ANN, STRANGER, make) == outside != box.mapped(BOB, make=make)
        assert box.reaches(outside, ANN, make=make)
        assert box.reaches(outside, ANN, ("198.51.100.7", 7), make)
    assert not box.reaches((OUTSIDE, 80), ANN)
    assert not box.reaches(ANN, ANN)
    assert (box.counters["mapped"], box.counters["unmapped"]) == (4, 2)
    assert box.mapped(ANN, make=tcp) == outside
    assert f"tcp 10.0.0.1:5000 {OUTSIDE}:{outside[1]} 7440" in box.read("mappings").split("\n")
    assert f"{OUTSIDE} udp 2 of 64512" in box.read("usage")


def test_a_subscriber_keeps_to_one_address(nat):
    box, used = nat("ADDRESS 203.0.113.8/31 198.51.100.3, PORTS 2000-2999"), set()
    for host in range(1, 7):
        ends = [(f"10.0.0.{host}", port) for port in (1, 2)]
        outside = [box.mapped(ends[0]), box.mapped(ends[1]), box.mapped(ends[0], make=tcp)]
        assert len({address for address, _ in outside}) == 1
        assert box.reaches(outside[1], ends[1])
        used.add(outside[0][0])
    assert used == {"203.0.113.8", "203.0.113.9", "198.51.100.3"}


def test_hairpinning(nat):
    box = nat()
    ann, bob = box.mapped(ANN), box.mapped(BOB)
    assert box.send(udp(ANN, bob)) == [(INSIDE, bytes(udp(ann, BOB)))]
    refusal = IP(src=BOB[0], dst=OUTSIDE) / ICMP(type=3, code=3) / udp(ann, BOB)
    told = IP(src=OUTSIDE, dst=ANN[0]) / ICMP(type=3, code=3) / udp(ANN, bob)
    assert box.send(refusal) == [(INSIDE, bytes(told))]
    assert box.counters["hairpinned"] == 2


def test_a_full_table_harms_no_standing_flow(nat):
    box = nat(f"{OUTSIDE}, PORTS 2000-2011")
    ends = [(f"10.0.1.{host}", 7) for host in range(12)]
    outside = [box.mapped(each) for each in ends]
    assert sorted(port for _, port in outside) == list(range(2000, 2012))
    assert all(map(box.reaches, outside, ends)) and [box.mapped(each) for each in ends] == outside
    assert box.mapped(ANN) is None and box.mapped(ANN, make=tcp)
    assert box.counters["full"] == 1
    box.wait(200)
    assert [box.mapped(each) for each in ends[1:]] == outside[1:]
    assert all(map(box.reaches, outside, ends))
    box.wait(102)
    assert box.mapped(ANN) is None, "the port must rest first"
    box.wait(120)
    assert box.mapped(ANN) == outside[0]


@pytest.mark.parametrize("answer", [None, "RA", "SA"])
def test_a_flood_of_syns_locks_no_one_out(nat, answer):
    box = nat(f"{OUTSIDE}, PORTS 2000-2011")
    kept = box.mapped(ANN, make=tcp, flags="S")
    assert box.reaches(kept, ANN, make=tcp, flags="SA") and box.mapped(ANN, make=tcp)
    for port in range(30):
        outside = box.mapped(("10.0.0.66", port + 1), STRANGER, tcp, flags="S")
        assert not answer or box.reaches(
            outside, ("10.0.0.66", port + 1), STRANGER, tcp, flags=answer
        )
    outside = box.mapped(BOB, make=tcp, flags="S")
    assert not box.reaches(outside, BOB, STRANGER, tcp), "that is for the port's last user"
    assert box.reaches(outside, BOB, make=tcp, flags="SA") and box.mapped(BOB, make=tcp) == outside
    assert box.reaches(outside, BOB, STRANGER, tcp) and box.reaches(kept, ANN, make=tcp)


def test_the_port_limit(nat):
    box = nat(f"{OUTSIDE}, PORTS 2000-2099, PORT_LIMIT 3")
    outside = [box.mapped((ANN[0], port)) for port in range(1, 6)]
    assert [bool(each) for each in outside] == [True] * 3 + [False] * 2
    assert box.counters["over-limit"] == 2
    assert box.mapped(BOB) and box.mapped(ANN, make=tcp)
    box.wait(200)
    assert box.mapped((ANN[0], 1)) == outside[0]
    box.wait(200)
    assert [bool(box.mapped((ANN[0], port))) for port in (7, 8, 9)] == [True, True, False]


def test_only_the_inside_keeps_udp_alive(nat):
    box = nat()
    outside = box.mapped(ANN)
    box.wait(300)
    assert box.reaches(outside, ANN)
    box.wait(1)
    assert not box.reaches(outside, ANN)


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        (">S", 240),
        (">S <SA", 240),
        (">S <SA >A", 7440),
        (">S <SA >FA", 7440),
        (">S <SA >FA <FA >A", 240),
        (">S <SA <R", 240),
        (">S <SA <R >A", 7440),
        (">S <SA >A ?R", 7440),
        (">S <SA !S >FA <FA", 7440),
        (">S <SA >FA <FA >S <SA >A", 7440),
    ],
)
def test_tcp_time_outs(nat, steps, seconds):
    """> is to the server and < from it; ! is to another peer and ? from it."""
    box = nat(f"{OUTSIDE}, PORTS 2000-2000")
    for way, *flags in steps.split():
        peer = SERVER if way in "<>" else STRANGER
        if way in ">!":
            assert box.mapped(ANN, peer, tcp, flags="".join(flags))
        else:
            assert box.reaches((OUTSIDE, 2000), ANN, peer, tcp, flags="".join(flags))
    assert box.read("mappings").split()[-1] == str(seconds)


def test_echoes_and_errors(nat):
    box = nat(f"{OUTSIDE}, PORTS 2000-2000")

    def echo(source, destination, kind, number):
        return IP(src=source, dst=destination) / ICMP(type=kind, id=number) / bytes(20)

    def expired(source, quoted):
        return IP(src=source, dst=quoted.src) / ICMP(type=11) / quoted

    asked, sent = echo(ANN[0], SERVER[0], 8, 77), echo(OUTSIDE, SERVER[0], 8, 2000)
    assert box.send(asked) == [(BACK, bytes(sent))]
    answer = echo(SERVER[0], ANN[0], 0, 77)
    assert box.send(echo(SERVER[0], OUTSIDE, 0, 2000), BACK) == [(INSIDE, bytes(answer))]
    assert box.send(echo(SERVER[0], OUTSIDE, 8, 2000), BACK) == []
    router = "198.51.100.1"
    assert box.send(expired(router, sent), BACK) == [(INSIDE, bytes(expired(router, asked)))]

    from_inside = expired("10.0.0.254", udp(SERVER, ANN))
    assert box.send(from_inside) == [], "an error opens no mapping"
    outside = box.mapped(ANN)
    box.wait(290)
    assert box.send(from_inside) == [(BACK, bytes(expired(OUTSIDE, udp(SERVER, outside))))]
    box.wait(11)
    assert box.read("mappings") == "", "nor does it renew one"


def test_what_is_not_translated(nat):
    box = nat()
    six = IPv6(src="fd00::1", dst="fd00::2") / UDP()
    assert box.send(six) == [(BACK, bytes(six))]
    head = IP(src=ANN[0], dst=SERVER[0])
    for packet in (head / GRE() / bytes(20), head / ICMP(type=5) / udp(SERVER, ANN)):
        assert box.send(packet) == []
    assert box.counters["untranslatable"] == 2
    assert box.mapped(ANN, make=tcp, flags="R") is None


def test_claims_and_what_leaves():
    module = configure(f"{OUTSIDE}, PORTS 2000-2999")
    assert module.claims == (("egress", ip_address(OUTSIDE), (2000, 2999), 0, False),)
    ours = Span(*[int(ip_address(OUTSIDE))] * 2)
    (four, six) = module.rewritten(parse_filter("tcp dst port 80"))
    assert (four.source, four.source_ports, four.destination_ports) == (
        ours,
        (2000, 2999),
        (80, 80),
    )
    assert (six,) == parse_filter("ip6 tcp dst port 80")


def test_only_another_pool_needs_other_tables():
    def forms(config):
        return {(each.name, each.capacity) for each in configure(config).persistent_tables}

    assert forms(OUTSIDE) <= forms(f"{OUTSIDE}, UDP_TIMEOUT 10min, PORT_LIMIT 100")
    assert not forms(OUTSIDE) <= forms("203.0.113.2")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("FORWARD tcp 80", "PORTS INSIDE"),
        ("FORWARD icmp 8 10.0.0.1", "PORTS INSIDE"),
        ("FORWARD tcp 0-9 10.0.0.1", "port 0"),
        ("FORWARD tcp 80-89 10.0.0.1:90-91", "one port, or to as many"),
        ("FORWARD tcp 80-89 10.0.0.1, FORWARD tcp 85 10.0.0.2", "tcp port 85 is forwarded twice"),
        ("STATIC 192.0.2.1 10.0.0.1, STATIC 192.0.2.2 10.0.0.1", "10.0.0.1 is named twice"),
        ("192.0.2.1, STATIC 192.0.2.1 10.0.0.1", "own address"),
        ("STATIC 192.0.2.1 224.0.0.1", "unicast"),
        ("ONLY sorce 10.0.0.1", "ONLY: unknown word"),
        ("fd00::1", "an IPv4 prefix"),
        ("224.0.0.1", "a unicast address"),
        ("10.0.0.0/8", "at most 256 addresses"),
        (f"{OUTSIDE}, PORTS 0-9", "port 0"),
        (f"{OUTSIDE}, UDP_TIMEOUT 0", "a second or more"),
        (f"{OUTSIDE}, PORT_LIMT 3", "PORT_LIMIT"),
    ],
)
def test_bad_configurations(config, cause):
    with pytest.raises(PmError, match=cause):
        configure(config)


def test_a_forward_keeps_its_ports_from_mappings_and_can_shift_them(nat):
    box = nat(f"{OUTSIDE}, PORTS 1000-1002, FORWARD udp 1000-1001 10.0.0.9:7000-7001")
    assert box.mapped(ANN) == (OUTSIDE, 1002)
    assert box.mapped(BOB) in (None, (OUTSIDE, 1002))
    inside = ("10.0.0.9", 7001)
    assert box.reaches((OUTSIDE, 1001), inside)
    assert box.mapped(inside) == (OUTSIDE, 1001)
    assert not box.reaches((OUTSIDE, 1001), inside, make=tcp)
