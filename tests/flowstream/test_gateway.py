"""What a small office's gateway does, between the hosts' own stacks, in tc and in XDP."""

import os
import socket

import pytest
from msgspec.structs import replace
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from flowsig.check import why
from flowsig.nslp.model import Action, ActionKind, Direction, Interface
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import LONG, Rig, mac, wait_until, wall, with_fpro

NICS = ("eth0", "eth1")


@pytest.fixture(scope="module", params=["tc", pytest.param("xdp", marks=pytest.mark.long)])
def standing(request):
    with Rig(1, start=False) as rig:
        if request.param == "xdp":
            rig.prepare_for_xdp()
        rig.head.start(xdp_nics=NICS * (request.param == "xdp"), wire_nics=NICS)
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def listening(node, port, family=4):
    made = node.socket(family, socket.SOCK_STREAM)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.settimeout(LONG)
    made.bind(("", port))
    made.listen()
    return made


def dial(node, address, port, kind=socket.SOCK_STREAM, patience=LONG):
    made = node.socket(6 if ":" in address else 4, kind)
    made.settimeout(patience)
    made.connect((address, port))
    return made


def talks(caller, address, port, listener):
    """The address that the listener sees, once data has gone both ways."""
    near, data = dial(caller, address, port), os.urandom(50_000)
    far, (seen, *_) = listener.accept()
    with near, far:
        far.settimeout(LONG)
        assert arrives_intact(near, far, data) and arrives_intact(far, near, data)
    return seen


def is_refused(node, address, port, kind=socket.SOCK_STREAM):
    with pytest.raises(ConnectionRefusedError):
        made = dial(node, address, port, kind)
        made.send(b"odd")
        made.recv(9)
    return True


RULES = """
    reject dst port 25
    allow all
    inbound allow tcp dst port 8080
    inbound reject dst port 113
"""


def test_inbound_rules_and_rejections(rig):
    generation = rig.set_up([wall(RULES)])
    for family in (4, 6):
        inside, outside = rig.client_address(family), rig.server_address(family)
        with listening(rig.client, 8080, family) as web, listening(rig.client, 22, family):
            assert talks(rig.server, inside, 8080, web) == outside
            with pytest.raises(TimeoutError):
                dial(rig.server, inside, 22, patience=0.1)
        with listening(rig.server, 25, family), listening(rig.client, 113, family):
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                assert is_refused(rig.client, outside, 25, kind)
                assert is_refused(rig.server, inside, 113, kind)
    assert rig.head.counters(generation)["wall.rejected"] >= 8


def test_what_is_never_answered_and_the_rate(rig):
    generation = rig.set_up([wall("reject all")], wire=True)
    tap, ip = rig.client.tap("eth1"), IP(src="10.0.0.1", dst="10.0.0.77")
    ether = Ether(src=mac(0, 1), dst=mac(7, 7))
    tap.send(
        ether / ip / TCP(flags="R"),
        ether / ip / ICMP(type=3) / IP(src="10.0.0.77", dst="10.0.0.1") / UDP(),
        ether / IP(src="10.0.0.1", dst="224.0.0.251") / UDP(),
        ether / IP(src="0.0.0.0", dst="10.0.0.77") / UDP(),
        Ether(src=mac(0, 1), dst="ff:ff:ff:ff:ff:ff")
        / IP(src="10.0.0.1", dst="10.0.0.255")
        / UDP(),
        ether / ip / TCP(flags="A", seq=5, ack=77),
        ether / ip / TCP(flags="SF", seq=2**32 - 2) / b"abc",
    )
    heard = tap.heard(lambda each: IP in each, least=2)
    assert [(e.src, e.dst, str(e[TCP].flags), e.seq, e.ack) for e in heard] == [
        (mac(7, 7), mac(0, 1), "R", 77, 0),
        (mac(7, 7), mac(0, 1), "RA", 0, 3),
    ]
    flood = 20_000
    tap.send(*[bytes(ether / ip / UDP())] * flood)
    assert 500 < rig.head.counters(generation)["returned"] < flood / 2


def test_an_answer_goes_back_through_tunnels(three):
    three.set_up([wall("allow all, inbound deny all", "first")], [], [wall(RULES)])
    with listening(three.server, 25):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            assert is_refused(three.client, three.server_address(), 25, kind)


INSIDE, OWN, OUTSIDE = "10.0.0.1", "10.1.0.1", "10.1.0.2"
OFFICE = wall(f"reject tcp dst port 25, allow all, inbound allow dst port 8080 and dst {INSIDE}")
FORWARDS = (
    f"FORWARD tcp 80 {INSIDE}:8080\nFORWARD tcp 81-89 {INSIDE}:8080\nFORWARD udp 80 {INSIDE}:8080"
)


def set_up(rig, *pms, **options):
    return rig.activate(rig.prepare(replace(rig.design(*pms, **options), by_admin=True)))


def nat(config=""):
    return ("nat", "NAT", config)


def test_a_nat_without_an_address_and_its_forwards(rig):
    set_up(rig, [OFFICE, nat(f"{FORWARDS}\nFORWARD tcp 2222 {INSIDE}:22")])
    with listening(rig.server, 80) as far, listening(rig.client, 8080) as web:
        assert talks(rig.client, OUTSIDE, 80, far) == OWN
        for port in (80, 85):
            assert talks(rig.server, OWN, port, web) == OUTSIDE
            assert talks(rig.client, OWN, port, web) == OWN
    with listening(rig.client, 22), pytest.raises(TimeoutError):
        dial(rig.server, OWN, 2222, patience=0.1)
    inside = rig.client.socket()
    inside.bind(("", 8080))
    caller = dial(rig.server, OWN, 80, socket.SOCK_DGRAM)
    caller.send(bytes(3000))
    inside.settimeout(LONG)
    inside.sendto(*inside.recvfrom(4000))
    assert caller.recv(4000) == bytes(3000)
    inside.close()
    assert is_refused(rig.server, OWN, 80, socket.SOCK_DGRAM), "the inside host's error gets out"


@pytest.mark.long
def test_a_rejection_behind_a_nat_is_translated(rig):
    set_up(
        rig,
        [
            wall("allow all, inbound reject all"),
            nat(FORWARDS),
            wall("reject port 25, allow all", "last"),
        ],
    )
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        assert is_refused(rig.server, OWN, 80, kind) and is_refused(rig.client, OUTSIDE, 25, kind)


@pytest.mark.parametrize("config", ["PORTS 62000-62001", f"{OWN}, PORTS 62000-62001"])
def test_the_host_keeps_its_own_traffic(rig, config):
    with listening(rig.head, 62000) as own, listening(rig.head, 8443) as low:
        set_up(rig, [nat(config)])
        with listening(rig.server, 80) as far:
            held = dial(rig.client, OUTSIDE, 80)
            assert far.accept()[1] == (OWN, 62001) and held
            assert talks(rig.head, OUTSIDE, 80, far) == OWN
        for caller in (rig.server, rig.client):
            assert talks(caller, OWN, 62000, own) and talks(caller, OWN, 8443, low)
    rig.head.run(f"ping -c1 -W{LONG} -e 62001 {OUTSIDE}")
    rig.server.run(f"ping -c1 -W{LONG} -e 62001 {OWN}")
    rig.client.run(f"ping -c1 -W{LONG} {OUTSIDE}")


def test_the_host_draws_no_port_that_is_forwarded(rig):
    set_up(rig, [nat(f"FORWARD udp 40000-40009 {INSIDE}")])
    assert rig.head.run("cat /proc/sys/net/ipv4/ip_local_reserved_ports") == "40000-40009\n"
    greedy = replace(rig.design([nat(f"FORWARD tcp 32000-49999 {INSIDE}")]), by_admin=True)
    assert "under half of its ip_local_port_range" in rig.refusal(greedy)


def test_a_tenant_needs_the_claim_keys(rig):
    assert "claim-ports" in rig.refusal(rig.design([nat()]))
    assert "claim-" in rig.refusal(rig.design([nat(f"STATIC 10.1.0.9 {INSIDE}")]))
    ssh = replace(rig.design([nat(f"FORWARD tcp 22 {INSIDE}")]), by_admin=True)
    assert "the SSH port" in rig.refusal(ssh)


@pytest.mark.long
def test_a_tenant_with_the_claim_keys_is_held_to_its_prefixes():
    with Rig(1, claim_ports=((80, 81), (61000, 65535))) as rig:
        pms = [OFFICE, nat(f"FORWARD tcp 80 {INSIDE}:8080")]
        for prefix, is_own in (("10.0.0.0/24", True), ("10.0.0.8/29", False)):
            generation = rig.design(pms)
            confined = replace(generation.fpr, confined_to=(prefix,))
            rig.activate(rig.prepare(replace(generation, fpr=confined)))
            with listening(rig.client, 8080) as web:
                if is_own:
                    assert talks(rig.server, OWN, 80, web) == OUTSIDE
                    assert is_refused(rig.client, OUTSIDE, 25)
                else:
                    with pytest.raises(TimeoutError):
                        dial(rig.server, OWN, 80, patience=0.1)
                    wait_until(lambda g=generation: rig.head.counters(g)["foreign-source"], LONG)


def test_why_follows_a_forward_to_the_inbound_rules(rig):
    fpr = rig.design([OFFICE, nat(f"{FORWARDS}\nFORWARD tcp 2222 {INSIDE}:22")]).fpr

    def asked(packet, interface):
        [answer] = why.explain(fpr, packet, interface)
        return answer.summary

    assert "the reply comes back" in asked(f"tcp {OUTSIDE}:40000 > {OWN}:80 syn", "a-out")
    refused = asked(f"tcp {OUTSIDE}:40000 > {OWN}:2222 syn", "a-out")
    assert "no rule matches: inbound deny all" in refused
    assert "rule 1: reject tcp dst port 25 [rejected]" in asked("tcp dst port 25", "a-in")
    assert "the reply comes back" in asked(f"tcp 10.0.0.9:40000 > {OWN}:80 syn", "a-in")


def test_a_static_address(rig):
    set_up(rig, [OFFICE, nat(f"STATIC 10.1.0.9 {INSIDE}")])
    with listening(rig.server, 80) as far, listening(rig.client, 8080) as web:
        assert talks(rig.client, OUTSIDE, 80, far) == "10.1.0.9"
        assert talks(rig.server, "10.1.0.9", 8080, web) == OUTSIDE
        assert talks(rig.client, "10.1.0.9", 8080, web) == "10.1.0.9"


@pytest.mark.parametrize("only", ["none", "src net 10.0.0.0/24 and not dst port 81"])
def test_only_some_traffic_is_translated(rig, only):
    set_up(rig, [nat(f"ONLY {only}\n{FORWARDS}")])
    with listening(rig.server, 80) as one, listening(rig.server, 81) as other:
        assert talks(rig.client, OUTSIDE, 80, one) == (INSIDE if only == "none" else OWN)
        assert talks(rig.client, OUTSIDE, 81, other) == INSIDE
    with listening(rig.client, 8080) as web:
        assert talks(rig.server, OWN, 80, web) == talks(rig.server, INSIDE, 8080, web) == OUTSIDE
        assert talks(rig.client, OWN, 81, web) == OWN
    rig.server.run(f"ping -c1 -W{LONG} {INSIDE}")


def test_a_nat_ahead_of_the_tail_has_the_tails_address(three):
    with listening(three.tail, 62000) as own:
        set_up(three, [OFFICE], [nat(f"{FORWARDS}\nPORTS 62000-65535")], only="src net 10.0.0.0/24")
        assert talks(three.server, "10.3.0.1", 62000, own)
    for node in (three.tail, three.client):
        node.run(f"ping -c1 -W{LONG} -e 62001 10.3.0.2")
    with listening(three.server, 80) as far, listening(three.client, 8080) as web:
        assert talks(three.client, "10.3.0.2", 80, far) == "10.3.0.1"
        assert talks(three.server, "10.3.0.1", 80, web) == "10.3.0.2"
        assert talks(three.client, "10.3.0.1", 80, web) == "10.3.0.1"


def test_each_egress_has_its_own_address():
    with Rig(1) as rig:
        rig.head.run(f"ip link add eth2 up type veth peer name eth2 netns {rig.server.namespace}")
        rig.head.run("ip address add 10.2.0.1/24 dev eth2")
        rig.server.run("ip address add 10.2.0.2/24 dev eth2 && ip link set eth2 up")
        wait_until(lambda: "state UP" in rig.head.run("ip link show eth2"))
        reroute = Action("to", ActionKind.REROUTE, "a-out", pattern="dst 10.2.0.2")
        generation = rig.design([nat(FORWARDS)], actions=[replace(reroute, other_interface="two")])
        two = Interface("two", "eth2", Direction.EGRESS, "10.2.0.1")
        interfaces = (*generation.fpr.fpros[0].interfaces, two)
        generation = replace(with_fpro(generation, 0, interfaces=interfaces), by_admin=True)
        rig.activate(rig.prepare(generation))
        with listening(rig.server, 80) as far, listening(rig.client, 8080) as web:
            assert talks(rig.client, OUTSIDE, 80, far) == OWN
            assert talks(rig.client, "10.2.0.2", 80, far) == "10.2.0.1"
            assert talks(rig.server, "10.2.0.1", 80, web) == "10.2.0.2"
        rig.head.run(f"ping -c1 -W{LONG} -e 62001 10.2.0.2")
        assert "Time to live" in rig.client.run(f"ping -c1 -W{LONG} -t1 10.2.0.2", check=False)
        [answer] = why.explain(generation.fpr, f"src {INSIDE} and dst 10.2.0.2 and tcp dst port 80")
        assert answer.outcome is why.Outcome.THROUGH
        assert Ether(answer.traces[0].paths[0].frame)[IP].src == "10.2.0.1"
