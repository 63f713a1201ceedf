"""The BRAS, with a client made of scapy's frames."""

import random

import pytest
from scapy.layers import ppp
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.l2 import ARP, Ether

from tests.middleboxes.frames import SECOND, SERVER, one, periodic, refusal, updated
from tests.middleboxes.subscriber import Subscriber
from tests.pm.engines import both

OWN, ROUTER = "02:00:0a:00:00:01", "02:00:00:00:bb:01"
NETWORK = "ADDRESS 10.0.0.1, POOL 10.0.0.0/29"
CONFIG = f"{NETWORK}, GATEWAY {ROUTER}"


def subscriber(box, number=1):
    def exchange(frame, _):
        return [each.frame for each in box.push(frame, 0) if each.port == 0]

    return Subscriber(exchange, f"02:00:00:00:aa:{number:02x}")


def packet(source, destination, size=30, **fields):
    return IP(src=source, dst=destination, **fields) / UDP(sport=1, dport=2) / (b"x" * size)


def up(client, **fields):
    return bytes(client.frame(0x21, packet(client.address, SERVER, **fields)))


def down(client, **fields):
    return bytes(Ether(src=ROUTER, dst=OWN) / packet(SERVER, client.address, **fields))


def test_a_session_carries_packets_both_ways_and_is_accounted_for():
    with both("BRAS", f"{CONFIG}, USER alice 'a b', USER bob b") as box:
        alice = subscriber(box).connect(b"alice", b"a b")
        assert alice.address == "10.0.0.2"
        routed = Ether(src=OWN, dst=ROUTER) / packet(alice.address, SERVER, ttl=63)
        assert one(box, up(alice)) == bytes(routed)
        wrapped = alice.frame(0x21, packet(SERVER, alice.address, 100, ttl=63))
        wrapped.src, wrapped.dst = OWN, alice.mac
        assert one(box, down(alice, size=100), 1) == bytes(wrapped)
        assert box.read("sessions") == f"1 {alice.mac} 10.0.0.2 alice open 1 58 1 128"
        (echo,) = alice.ask(alice.frame(0xC021, ppp.PPP_LCP_Echo(code=9, id=3, data=b"hi")), 1)
        assert (echo[ppp.PPP_LCP_Echo].code, echo[ppp.PPP_LCP_Echo].data[:2]) == (10, b"hi")
        alice.ask(alice.discovery(0xA7), 0)
        assert box.push(up(alice)) == box.push(down(alice), 1) == []
        box.push(up(alice.connect(b"alice", b"a b")))
        assert box.read("accounts") == "alice 2 116 1 128"
        bob = subscriber(box, 2).connect(b"bob", b"b")
        with updated(box, "users", "bob b") as later:
            periodic(later)
            assert later.push(up(bob)) and not later.push(up(alice))


def test_nothing_passes_for_who_is_not_let_in():
    with both("BRAS", f"{CONFIG}, USER alice a") as box:
        alice, other = subscriber(box).connect(b"alice", b"a"), subscriber(box, 2)
        other.discover()
        other.link()
        other.ask(other.frame(0x8021, ppp.PPP_IPCP(code=1, id=1)), 0)
        other.address = "10.0.0.3"
        assert not box.push(up(other))
        assert not other.log_in(b"alice", b"guess", count=3)
        other.session, other.address = alice.session, alice.address
        other.ask(other.discovery(0xA7), 0)
        assert not box.push(up(other))
        assert not box.push(bytes(alice.frame(0x21, packet("10.0.0.5", SERVER))))
        assert not box.push(up(alice, ttl=1))
        assert not box.push(bytes(Ether(src=alice.mac, dst=OWN) / packet(alice.address, SERVER)))
        assert box.push(up(alice))
        causes = ("no-session", "spoofed", "ttl-expired", "foreign")
        assert [box.counters[each] for each in causes] == [1, 2, 1, 1]


def test_options_are_negotiated_and_the_mru_holds():
    with both("BRAS", f"{CONFIG}, DNS 9.9.9.9, SERVICE home") as box:
        client = subscriber(box)
        client.ask(client.discovery(0x09, b"office"), 0)
        client.discover()
        for option, code in (
            (ppp.PPP_LCP_ACCM_Option(), 4),
            (ppp.PPP_LCP_MRU_Option(max_recv_unit=1500), 3),
        ):
            request = ppp.PPP_LCP_Configure(code=1, options=[option])
            answer = client.ask(client.frame(0xC021, request), 2)[0][ppp.PPP_LCP_Configure]
            assert answer.code == code
        assert answer.options[0].max_recv_unit == 1492
        client.connect(mru=1000)
        (rejection,) = client.ask(client.frame(0x8057, b"\1\1\0\4"), 1)
        assert rejection[ppp.PPP_LCP_Protocol_Reject].rejected_protocol == 0x8057
        assert box.push(down(client, size=972), 1)[0].port == 0
        (output,) = box.push(down(client, size=973, flags="DF"), 1)
        error = Ether(output.frame)
        assert (output.port, error[IP].dst, error[ICMP].nexthopmtu) == (1, SERVER, 1000)
        del error[IP].chksum, error[ICMP].chksum
        assert bytes(error) == output.frame
        request = ppp.PPP_IPCP(code=1, options=[ppp.PPP_IPCP_Option_DNS1(data="0.0.0.0")])
        nak = client.ask(client.frame(0x8021, request), 2)[0]
        assert nak[ppp.PPP_IPCP].options[0].data == "9.9.9.9"


def test_it_finds_its_gateway_and_answers_for_its_subscribers():
    with both("BRAS", f"{NETWORK}, GATEWAY 10.0.0.2") as box:
        client = subscriber(box).connect()
        assert client.address == "10.0.0.3"
        assert Ether(one(box, up(client)))[ARP].pdst == "10.0.0.2"
        for wanted, answers in ((client.address, [OWN]), ("10.0.0.6", [])):
            asked = ARP(hwsrc=ROUTER, psrc="10.0.0.2", pdst=wanted)
            outputs = box.push(bytes(Ether(src=ROUTER, dst="ff:ff:ff:ff:ff:ff") / asked), 1)
            assert [Ether(each.frame)[ARP].hwsrc for each in outputs] == answers
        assert Ether(one(box, up(client))).dst == ROUTER


def test_sessions_are_bounded_and_end():
    with both("BRAS", f"{CONFIG}, CAPACITY 3, TIMEOUT 100") as box:
        busy, idle, slow, late = (subscriber(box, number) for number in range(4))
        busy.connect()
        idle.connect()
        slow.discover()
        late.discover()
        assert late.session == 0
        box.clock = 60 * SECOND
        box.push(up(busy))
        periodic(box)
        late.connect()
        box.act("disconnect", late.address)
        (told,) = late.ask(late.frame(0xC021, ppp.PPP_LCP_Echo(code=9)), 1)
        assert told[ppp.PPPoED].code == 0xA7
        box.clock = 120 * SECOND
        periodic(box)
        assert [line.split()[1] for line in box.read("sessions").splitlines()] == [busy.mac]


def test_damaged_control_frames_harm_no_other_session():
    roll = random.Random(3)
    with both("BRAS", f"{CONFIG}, USER a b") as box:
        steady, sent = subscriber(box).connect(b"a", b"b"), []
        noisy = Subscriber(
            lambda frame, count: sent.append(frame) or steady._exchange(frame, count)
        )
        noisy.mac = "02:00:00:00:aa:09"
        noisy.connect(b"a", b"b")
        twin = box.twins[1]
        for _ in range(150):
            for frame in map(bytearray, sent[roll.randrange(2, 9) :]):
                frame[roll.randrange(18, len(frame))] = roll.choice((0, 1, 2, 5, 255))
                twin.module.slow_path(twin.tables, 0, bytes(frame[: roll.choice((23, 99, 99))]))
        assert box.push(up(steady))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NETWORK, "GATEWAY is missing"),
        (f"{CONFIG}, USER alice", "a password"),
        (f"{CONFIG}, ETHER 01:00:00:00:00:01", "group address"),
    ],
)
def test_a_bad_configuration_is_refused(config, cause):
    assert cause in refusal("BRAS", config)
