"""A rewritten packet is, byte for byte, the one that scapy builds with the new values."""

from ipaddress import ip_address

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import ICMPv6EchoRequest, ICMPv6PacketTooBig, IPv6, IPv6ExtHdrDestOpt
from scapy.layers.l2 import Dot1Q, Ether
from scapy.layers.sctp import SCTP

from flowsig.pm.module import Module
from flowsig.pm.packet.parse import ADDRESS
from flowsig.pm.packet.rewrite import rewrite
from tests.pm.engines import both_of, pm_of

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OLD = {4: ("10.1.2.3", 1234), 6: ("fd00::1:2", 1234)}
NEW = {4: ("203.0.113.250", 65001), 6: ("2001:db8:ffff::fffe", 65001)}
FAR = {4: ("192.0.2.9", 80), 6: ("fd99::9", 80)}
ROUTER = {4: "198.51.100.1", 6: "fd55::1"}


class Rewriter(Module):
    """Changes the source going forward, and the destination going back."""

    counters = ("passed", "failed")

    def __init__(self, family):
        super().__init__(pm_of("Rewriter"))
        self.family = family

    def emit(self, ctx, arrival):
        b, (text, port) = ctx.b, NEW[self.family]
        address = int(ip_address(text))
        if self.family == 6:
            address = b.record(ADDRESS, high=address >> 64, low=address % 2**64)
        with b.block() as failed:
            side = "destination" if arrival.is_return else "source"
            rewrite(ctx, side, address, port, failed, self.family)
            ctx.leave(arrival.onward[0])
        ctx.drop("failed")


@pytest.fixture(scope="module", params=(4, 6))
def rig(request):
    with both_of(Rewriter(request.param)) as box:
        yield request.param, box


def packets(family, source, destination, echo_id):
    ip = (IP if family == 4 else IPv6)(src=source[0], dst=destination[0])
    ports = {"sport": source[1], "dport": destination[1]}
    found = [ip / TCP(**ports) / b"an odd size..", ip / UDP(**ports) / bytes(range(30))]
    if family == 6:
        echo = ICMPv6EchoRequest(id=echo_id, data=b"x" * 9)
        return [*found, ip / echo, ip / IPv6ExtHdrDestOpt() / TCP(**ports)]
    long = IP(src=source[0], dst=destination[0], options=[IPOption_NOP()] * 8)
    unsummed = ip / UDP(**ports, chksum=0) / bytes(30)
    return [*found, ip / ICMP(id=echo_id) / bytes(30), long / TCP(**ports), unsummed]


def check(box, port, before, after):
    for given, wanted in zip(before, after, strict=True):
        (output,) = box.push(bytes(given), port)
        assert output.frame == bytes(wanted), given.summary()


@pytest.mark.parametrize("link", [ETHER, ETHER / Dot1Q(vlan=5)], ids=["plain", "tagged"])
def test_both_ends(rig, link):
    family, box = rig
    for port, order in ((0, 1), (1, -1)):
        before, after = (
            [link / each for each in packets(family, *(end, FAR[family])[::order], end[1])]
            for end in (OLD[family], NEW[family])
        )
        check(box, port, before, after)


def error(family, sender, receiver, quoted, size):
    if family == 4:
        head = IP(src=sender, dst=receiver) / ICMP(type=3, code=4)
        return ETHER / head / bytes(quoted)[: size and 4 * IP(bytes(quoted)).ihl + size]
    return ETHER / IPv6(src=sender, dst=receiver) / ICMPv6PacketTooBig() / bytes(quoted)


@pytest.mark.parametrize("size", [None, 8], ids=["whole", "eight bytes"])
def test_errors_and_their_quotes(rig, size):
    family, box = rig
    far, router = FAR[family], ROUTER[family]

    def back(end):
        return [error(family, router, end[0], q, size) for q in packets(family, end, far, end[1])]

    def forth(end, sender=None):
        quotes = packets(family, far, end, end[1])
        return [error(family, sender or end[0], far[0], each, size) for each in quotes]

    check(box, 1, back(OLD[family]), back(NEW[family]))
    check(box, 0, forth(OLD[family]), forth(NEW[family]))
    check(box, 0, forth(OLD[family], router), forth(NEW[family], router))


def test_a_udp_checksum_never_becomes_zero(rig):
    family, box = rig

    def datagram(end, filler):
        ip = (IP if family == 4 else IPv6)(src=end[0], dst=FAR[family][0])
        return ETHER / ip / UDP(sport=end[1], dport=80) / (filler + bytes(30))

    filler = Ether(bytes(datagram(NEW[family], bytes(2))))[UDP].chksum.to_bytes(2)
    assert Ether(bytes(datagram(NEW[family], filler)))[UDP].chksum == 0xFFFF
    check(box, 0, [datagram(OLD[family], filler)], [datagram(NEW[family], filler)])


def test_an_sctp_port_cannot_change(rig):
    family, box = rig
    ip = (IP if family == 4 else IPv6)(src=OLD[family][0], dst=FAR[family][0])
    assert box.push(bytes(ETHER / ip / SCTP(sport=1) / bytes(20))) == []
    assert box.counters["failed"] == 1
