"""What a small office's gateway does, between the hosts' own stacks, in tc and in XDP."""

import os
import socket

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.l2 import Ether

from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, mac, wait_until, wall

NICS = ("eth0", "eth1")
LONG = 20


@pytest.fixture(scope="module", params=["tc", "xdp"])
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
    heard = []
    wait_until(lambda: heard.extend(tap.heard(lambda each: IP in each)) or len(heard) > 1, LONG)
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
