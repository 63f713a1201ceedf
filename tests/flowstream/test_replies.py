"""A reply match takes no other service's traffic, whichever of the two came first."""

import struct

import pytest
from msgspec.structs import replace
from scapy.layers.inet import ICMP, IP, TCP, UDP

from flowsig.nslp.model import Direction
from flowsig.nslp.platform_api import Health
from flowstream.maps import classifier
from flowstream.programs import layout
from tests.flowstream.rig import LONG, Rig, address, in_a_row, wait_until, wall, with_fpro

LAN, WAN, OWN = address(0, 1), address(1, 2), address(1, 1)
BALANCER = ("lb", "LoadBalancer", f"{OWN}, PORT 80, BACKENDS {LAN}:8080, POOL 10.0.0.0/24")
NO_TELNET = wall("deny dst port 23, deny icmp type echo, allow all")


def inbound(rig, *pms, only, tenant="t"):
    """From the server's side to the client's."""
    generation = rig.design(only=only, service="inbound", tenant=tenant)
    lan, wan = generation.fpr.fpros[0].interfaces
    ingress = replace(wan, name=lan.name, direction=Direction.INGRESS)
    egress = replace(lan, name=wan.name, direction=Direction.EGRESS)
    modules, connections = in_a_row(ingress, pms, egress)
    changes = {"interfaces": (ingress, egress), "pms": modules, "connections": connections}
    return with_fpro(generation, 0, **changes)


def start(rig, *generations):
    for each in generations:
        rig.activate(rig.prepare(each))


def leaves_lan(rig, transport):
    wan = rig.server.tap("eth0")
    rig.client.tap("eth1").send(rig.forward_frame() / IP(src=LAN, dst=WAN, id=77) / transport)
    return bool(wan.heard(lambda frame: IP in frame and frame[IP].id == 77, quiet=0.1))


def connection(rig, target, port, real_port):
    """From the server's side; gives both ends."""
    listener, caller = rig.client.socket(kind=1), rig.server.socket(kind=1)
    listener.bind((LAN, real_port))
    listener.listen()
    caller.connect((target, port))
    with listener:
        called = rig.sockets.enter_context(listener.accept()[0])
    called.settimeout(LONG)
    return caller, called


def talks(caller, called):
    called.sendall(b"first")
    caller.sendall(caller.recv(5))
    return called.recv(5) == b"first"


@pytest.mark.parametrize("order", [1, -1], ids=["firewall first", "balancer first"])
def test_a_published_server_leaves_the_lan_behind_its_firewall(order):
    with Rig(1, claim_ports=((80, 80),)) as rig:
        guard = rig.design([NO_TELNET], service="guard")
        web = inbound(rig, BALANCER, only=f"tcp dst port 80 and dst host {OWN}")
        start(rig, *[guard, web][::order])
        ends = connection(rig, OWN, 80, 8080)
        assert talks(*ends)
        for source in (5000, 8080):
            for flags in ("S", "A"):
                assert not leaves_lan(rig, TCP(sport=source, dport=23, flags=flags))
        assert rig.head.counters(guard)["wall.dropped"] == 4
        assert leaves_lan(rig, TCP(sport=5000, dport=24))

        # The flow stays the balancer's through a restart and through updates of both.
        rig.head.stop()
        rig.head.start()
        assert talks(*ends)
        newer = [replace(each, stamp=each.stamp + 1000) for each in (guard, web)]
        start(rig, *newer)
        for each in (guard, web):
            rig.remove(each)
        assert talks(*ends)
        assert not leaves_lan(rig, TCP(sport=5000, dport=23))
        rig.remove(newer[0])
        assert talks(*ends)


def test_standing_flows_come_on_record_at_an_upgrade(monkeypatch):
    with Rig(1, claim_ports=((80, 80),)) as rig:
        with monkeypatch.context() as first_release:
            first_release.setattr(classifier.Entry, "yields_to", lambda *_: False)
            web = inbound(rig, BALANCER, only=f"tcp dst port 80 and dst host {OWN}")
            start(rig, rig.design([NO_TELNET], service="guard"), web)
            ends = connection(rig, OWN, 80, 8080)
            assert leaves_lan(rig, TCP(sport=5000, dport=23))
            rig.head.stop()
        monkeypatch.setattr(classifier, "LEARNING_SECONDS", 0.1)
        rig.head.start()
        assert talks(*ends)
        wait_until(lambda: rig.head.do(Health()) and not leaves_lan(rig, TCP(dport=23)))
        assert talks(*ends)


def test_a_claim_opens_no_way_round_another_service():
    virtual = "10.9.9.9"
    balancer = ("lb", "LoadBalancer", f"{virtual}, PORT 80, BACKENDS {LAN}, POOL {LAN}/32")
    with Rig(1, claim_addresses=(virtual,)) as rig:
        rig.head.run(f"sysctl -w net.ipv4.ip_forward=1 && ip route add {virtual} via {WAN}")
        guard = rig.design([NO_TELNET], service="guard")
        start(rig, guard, inbound(rig, balancer, only=f"tcp dst port 80 and dst host {virtual}"))
        lan, wan = rig.client.tap("eth1"), rig.server.tap("eth0")
        lan.send(rig.forward_frame() / IP(src=LAN, dst=virtual, id=77) / TCP(dport=23))
        wan.send(rig.return_frame() / IP(src=WAN, dst=virtual, id=77) / TCP(dport=23))
        assert not wan.heard(lambda frame: IP in frame and frame[IP].id == 77, quiet=0.1)
        counters = rig.head.counters(guard)
        assert (counters["wall.dropped"], counters["platform-unserved"]) == (1, 1)


def test_only_a_flow_that_left_has_replies(one):
    start(one, one.design([NO_TELNET], service="guard"), inbound(one, only=f"dst host {LAN}"))
    answers = (UDP(sport=7, dport=23), TCP(sport=7, dport=23, flags="SA"))
    assert not any(leaves_lan(one, each) for each in answers)
    lan = one.client.tap("eth1")
    for each in (UDP(sport=23, dport=7), TCP(sport=23, dport=7), ICMP(id=9)):
        one.server.tap("eth0").send(one.return_frame() / IP(src=WAN, dst=LAN) / each)
    assert len(lan.heard(lambda frame: IP in frame and frame[IP].src == WAN, least=3)) >= 3
    assert all(leaves_lan(one, each) for each in answers)
    for each in (UDP(sport=8, dport=23), TCP(sport=7, dport=23, flags="S"), ICMP(id=9)):
        assert not leaves_lan(one, each)


def test_a_balancers_pool_takes_no_replies_of_a_wider_service():
    server = address(3, 2)
    balancer = ("lb", "LoadBalancer", f"10.9.9.9, BACKENDS {server}, POOL 10.3.0.0/24")
    with Rig(3, claim_addresses=("10.9.9.9",)) as rig:
        rig.set_up([balancer], only="dst host 10.9.9.9", service="web")
        guard = rig.set_up([wall("allow all")], service="guard")
        assert rig.echoes(7)
        assert rig.head.counters(guard)["returned"] == 1


class Tenant:
    """Its published server lies behind its own firewall, which lets nothing out."""

    def __init__(self, rig, number):
        self.rig, self.server, name = rig, f"10.0.0.{16 * number + 1}", f"t{number}"
        network = f"src net 10.0.0.{16 * number}/28"
        rig.head.run(f"ip neighbour replace {self.server} lladdr 02:00:00:00:09:09 dev eth0")
        guard = rig.design([wall("deny all")], only=network, service="guard", tenant=name)
        self.services = guard, inbound(rig, only=f"dst host {self.server}", tenant=name)
        start(rig, *self.services)

    def is_asked(self, flows):
        """A flow's number is in its two ports."""
        frame = bytes(self.rig.return_frame() / IP(src=WAN, dst=self.server) / UDP(chksum=0))
        frames = (frame[:34] + struct.pack(">I", each + 2**16) + frame[38:] for each in flows)
        wan = self.rig.server.tap("eth0")
        with wan.socket:
            wan.send(*frames)

    def answers(self, flow):
        wan, ports = self.rig.server.tap("eth0"), UDP(sport=flow % 2**16, dport=1 + flow // 2**16)
        packet = IP(src=self.server, dst=WAN, id=77) / ports
        lan = self.rig.client.tap("eth1")
        with lan.socket, wan.socket:
            lan.send(self.rig.forward_frame() / packet)
            return bool(wan.heard(lambda frame: IP in frame and frame[IP].id == 77, quiet=0.1))


def test_one_tenants_flows_push_out_only_its_own_idle_ones(one):
    quiet, loud = Tenant(one, 1), Tenant(one, 2)
    quiet.is_asked([1])
    loud.is_asked([1, 2, 3])
    one.head.stop()
    one.head.start()
    for first in range(10, 100_000, 25_000):
        loud.is_asked([2, *range(first, first + 25_000)])
        assert loud.answers(3)
    assert quiet.answers(1) and loud.answers(2) and loud.answers(100_000)
    assert not loud.answers(1)
    assert one.head.counters(loud.services[0])["wall.dropped"] == 1
    loud.is_asked([1])
    assert loud.answers(1)


@pytest.mark.long
def test_full_quotas_leave_room_for_the_next_tenant_and_go_with_their_own(one):
    def rows():
        one.head.do(Health())
        pins = one.head.controller.plane.pins
        return [len(pins[each].items()) for each in (layout.SENT_FLOWS, layout.FLOW_TURNS)]

    wait_until(lambda: rows() == [0, 0], 30)
    tenants = []
    for number in range(1, 6):
        tenants.append(Tenant(one, number))
        tenants[-1].is_asked(range(1, 2**16 + 1))
        assert tenants[-1].answers(2**16)
        wait_until(lambda n=number: rows() == [n * (2**16 if n < 4 else 2**15)] * 2, 30)
    for tenant in tenants[:-1]:
        for each in tenant.services:
            one.remove(each)
    wait_until(lambda: rows() == [2**15] * 2, 30)
    assert tenants[-1].answers(2**16)
