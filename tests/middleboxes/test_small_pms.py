"""Wire, EtherMirror, Router and Shaper, on both engines."""

import random
from ipaddress import ip_address, ip_network

import pytest
from scapy.layers.inet import IP, UDP, IPOption_NOP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import ARP, Ether

from flowsig.middleboxes import catalogue
from flowsig.pm.classify import lpm
from flowsig.pm.module import PmError
from tests.pm.engines import both, pm_of

MS = 10**6
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
FORK = (("in", "ingress"), ("left", "egress"), ("right", "egress"))


def datagram(destination="10.0.0.2", size=18, **fields):
    ip = IPv6(src="fd00::1") if ":" in destination else IP(src="192.0.2.1")
    for name, value in {"dst": destination, **fields}.items():
        setattr(ip, name, value)
    return bytes(ETHER / ip / UDP(sport=1, dport=2) / bytes(size))


def ports(outputs):
    return [each.port for each in outputs]


def test_a_wire_changes_nothing():
    with both("Wire") as box:
        assert box.push(datagram(), 0) == [(1, datagram(), 0)]
        assert box.push(datagram(), 1) == [(0, datagram(), 0)]


@pytest.mark.parametrize(("config", "port"), [("", 1), ("REFLECT true", 0)])
def test_ether_mirror_swaps_the_addresses(config, port):
    frame = datagram()
    with both("EtherMirror", config) as box:
        assert box.push(frame, 0) == [(port, frame[6:12] + frame[:6] + frame[12:], 0)]


@pytest.mark.parametrize("most_nodes", [1, 8192])
def test_the_router_takes_the_longest_prefix(monkeypatch, most_nodes):
    monkeypatch.setattr(lpm, "_MAX_NODES", most_nodes)
    draw = random.Random(1)
    routes, addresses = {}, []
    for base, bits in ((ip_address("10.0.0.0"), 32), (ip_address("fd00::"), 128)):
        for _ in range(30):
            addresses.append(base + (draw.getrandbits(22) & 0x330F0F))
            prefix = ip_network((addresses[-1], bits - draw.randrange(20)), strict=False)
            routes[prefix] = draw.choice(["left", "right", "drop"])
    with both("Router", "\n".join(f"{k} {v}" for k, v in routes.items()), FORK) as box:
        for address in (each + draw.choice([0, 1, 256, 2**23]) for each in addresses * 2):
            covering = [each for each in routes if address in each]
            way = routes.get(max(covering, key=lambda each: each.prefixlen, default=None))
            expected = {"left": [1], "right": [2]}.get(way, [])
            assert ports(box.push(datagram(str(address)), 0)) == expected
        assert all(box.counters[each] for each in ("passed", "dropped", "no-route"))


def test_the_router_checks_headers_and_lets_replies_back():
    options = [IPOption_NOP()] * 4
    with both("Router", "default right", FORK) as box:
        assert ports(box.push(datagram(options=options), 0)) == [2]
        assert ports(box.push(bytes(ETHER / ARP(psrc="10.0.0.1", hwsrc=ETHER.src)), 0)) == [1]
        assert ports(box.push(datagram(), 2)) == [0]
        for bad in (
            datagram(chksum=1),
            datagram(chksum=1, options=options),
            datagram(src="224.0.0.1"),
            datagram("fd00::2", src="ff02::1"),
        ):
            assert box.push(bad, 0) == []
        assert box.counters["bad-header"] == 4


def test_routes_are_edited_by_handlers():
    pm = catalogue.edited(pm_of("Router", "default left", FORK), "add", "10.0.0.0/8 drop")
    pm = catalogue.edited(pm, "remove", "::/0")
    assert catalogue.describe(pm) == ["0.0.0.0/0 left", "10.0.0.0/8 drop"]


def test_the_shaper_spaces_packets_and_drops_past_its_capacity():
    frames = [datagram(size=958, id=at) for at in range(6)]
    with both("Shaper", "8Mbps, BURST 0, CAPACITY 3") as box:
        outputs = [each for frame in frames for each in box.push(frame, 0)]
        assert box.read("length") == "forward 3\nreturn 0"
        assert ports(box.push(frames[0], 1)) == [0]
        outputs += box.advance(10 * MS)
        assert outputs == [(1, frames[at], at * MS) for at in range(4)]
        assert box.counters == {"passed": 5, "queue-full": 2, "held": 3}
        assert box.push(frames[0], 0) == [(1, frames[0], 10 * MS)]


def test_the_shaper_delays_one_way():
    with both("Shaper", "DELAY 30ms, DIRECTION return") as box:
        assert ports(box.push(datagram(), 0)) == [1]
        assert box.push(datagram(), 1) == []
        assert box.advance(100 * MS) == [(0, datagram(), 30 * MS)]


def test_a_shaper_without_capacity_polices():
    with both("Shaper", "PACKETS 100, BURST 40ms, CAPACITY 0") as box:
        assert sum(len(box.push(datagram(), 0)) for _ in range(10)) == 5
        assert box.next_due is None


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("Wire", "fast", "unexpected argument 'fast'"),
        ("Router", "", "needs a route"),
        ("Router", "10.0.0.0/33 left", "expected a prefix"),
        ("Router", "default rigth", "did you mean 'right'"),
        ("Router", "default left, ::/0 right", "already leads to 'left'"),
        ("Shaper", "", "needs a RATE"),
        ("Shaper", "10 mph", "RATE: expected a rate"),
        ("Shaper", "1Mbps, DELYA 1ms", "did you mean 'DELAY'"),
    ],
)
def test_bad_configurations_name_the_cause(kind, config, cause):
    with pytest.raises(PmError, match=cause):
        catalogue.check(pm_of(kind, config, FORK))
