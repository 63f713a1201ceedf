"""What the platform offers its PMs: tables, claims, forks, copies and the worker."""

import os
import signal
import socket
from pathlib import Path

import pytest
from msgspec.structs import replace
from scapy.layers.inet import ICMP, IP, UDP, fragment

from flowsig.compiler.ir.types import U8
from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Connection, Direction, Interface
from flowsig.pattern import Box
from flowsig.pm.module import Module
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, address, wait_until, wall, with_fpro

POOLED = "10.1.0.77"
OWN = address(1, 1)
PORTS = "PORTS 20000-20099"


@pytest.fixture(scope="module")
def standing():
    with Rig(1, claim_addresses=(f"{POOLED}/32",), claim_ports=((20000, 20099),)) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


@pytest.fixture
def made(monkeypatch):
    """Puts a PM type into the catalogue, by its `emit`."""
    kinds, known = {}, catalogue.kind
    monkeypatch.setattr(catalogue, "kind", lambda name: kinds.get(name) or known(name))

    def add(emit, **attributes):
        kinds[emit.__name__] = type(emit.__name__, (Module,), {"emit": emit, **attributes})
        return emit.__name__, emit.__name__, ""

    return add


def nat(outside):
    return "nat", "NAT", f"{outside}, {PORTS}"


def read(rig, generation, pm, handler):
    return rig.head.do(api.ReadHandler(generation.key, generation.stamp, pm, handler)).text


def seen_as(client, server):
    """The client's end, as the server sees it. The reply must come back."""
    client.send(b"out")
    _, end = server.recvfrom(100)
    server.sendto(b"back", end)
    assert client.recv(100) == b"back"
    return end


@pytest.mark.parametrize("outside", [POOLED, OWN])
def test_a_nat_keeps_its_mappings_over_an_update_and_a_restart(rig, outside):
    first = rig.set_up([nat(outside)])
    ends = rig.udp_pair(7)
    mapped = seen_as(*ends)
    assert mapped[0] == outside and 20000 <= mapped[1] <= 20099
    assert " 0% packet loss" in rig.client.run(f"ping -c1 -W5 {rig.server_address()}")
    assert " 0% packet loss" in rig.server.run(f"ping -c1 -W5 -e 20001 {OWN}")
    second = rig.set_up([wall("tcp"), (*nat(outside)[:2], f"{outside}, {PORTS}, HOLD_DOWN 120")])
    rig.remove(first)
    rig.head.stop()
    ends[1].sendto(b"unasked", mapped)
    assert ends[0].recv(100) == b"unasked"
    rig.head.start()
    assert seen_as(*ends) == mapped and f":{mapped[1]}" in read(rig, second, "nat", "mappings")
    assert rig.echoes(8, size=4000) and rig.echoes(9, family=6)


@pytest.mark.parametrize("outside", [POOLED, OWN])
def test_a_packet_for_a_nats_outside_turns_round(rig, outside):
    rig.set_up([nat(outside)])
    client, server = rig.udp_pair(7)
    listener = rig.client.socket()
    listener.sendto(b"out", server.getsockname())
    mapped = server.recvfrom(100)[1]
    client.sendto(b"hairpin", mapped)
    data, sender = listener.recvfrom(100)
    assert (data, sender[0]) == (b"hairpin", outside)


def test_the_platforms_errors_go_back_through_a_nat(rig):
    rig.set_up([nat(OWN)])
    near = rig.client.tap("eth1")
    sent = IP(src=rig.client_address(), dst=rig.server_address(), ttl=1) / UDP(sport=5, dport=7)
    near.send(rig.forward_frame() / sent)
    (error,) = near.heard(lambda each: ICMP in each, least=1)
    assert (error[IP].dst, error[ICMP].type) == (rig.client_address(), 11)
    assert (error[ICMP].payload.src, error[ICMP].payload.sport) == (rig.client_address(), 5)


@pytest.mark.parametrize(
    ("pm", "cause"),
    [
        (("nat", "NAT", "10.1.0.78"), "nor among claim-addresses"),
        (("nat", "NAT", f"{OWN}, PORTS 20000-20100"), "port 20100 of 10.1.0.1 is not among"),
        (("nat", "NAT", f"{OWN}, PORTS 20-30"), "the SSH port"),
        (("box", "External", "eth0, eth1"), "not among appliance-nics"),
        (("flows", "FlowMonitor", "COLLECTOR 10.1.0.2"), "not among collectors"),
        (("switch", "Bridge", ""), "must be a WIRE"),
    ],
)
def test_a_pm_gets_only_what_the_configuration_gives(rig, pm, cause):
    assert cause in rig.refusal(rig.design([pm]))


def test_a_tenants_nat_passes_its_fence_and_takes_no_one_elses_replies(rig, made):
    def anything(self, ctx, arrival):
        pass

    def prepare(*pms, **options):
        design = rig.design(pms, only="src net 10.0.0.0/24", **options)
        share = share_of(design, 0, rewriters=catalogue.rewriter)
        rig.head.do(api.Prepare(replace(share, prefixes=("10.0.0.0/24",)), activate=True))

    everything = [Box.everything(4)]
    prepare(made(anything, rewritten=lambda self, boxes: everything))
    rig.set_up(only="src net 10.9.0.0/24", tenant="other")
    assert rig.echoes(7)
    prepare(nat(OWN))
    assert seen_as(*rig.udp_pair(8))[0] == OWN


def test_a_tenant_gets_only_so_much_memory(rig):
    design = rig.design([("meter", "FlowMonitor", "CAPACITY 4194304")])
    share = replace(share_of(design, 0), prefixes=("10.0.0.0/24",))
    assert "tenant-memory in [flowstream] is 256" in rig.head.ask(api.Prepare(share)).cause


def test_a_router_forks_and_replies_find_their_way(rig):
    design = rig.design(
        [("router", "Router", "default router-egress, 10.1.0.2/32 spare"), wall("all")]
    )
    fpro = design.fpr.fpros[0]
    spare = Interface("spare", "virtual", Direction.EGRESS, number=3)
    router = replace(fpro.pms[0], ports=(*fpro.pms[0].ports, spare))
    more = (
        Connection("fork", "router-ingress", "spare", "router"),
        Connection("by", "spare", "a-out"),
    )
    forked = with_fpro(design, 0, pms=(router, fpro.pms[1]), connections=(*more, *fpro.connections))
    rig.activate(rig.prepare(forked))
    assert rig.echoes(7) and rig.blocks(8, family=6)


def test_copies_go_on_and_a_circle_of_them_ends(rig, made):
    def doubling(self, ctx, arrival):
        copied = ctx.b.point()
        ctx.copy(copied)
        ctx.b.enter(copied)

    def endless(self, ctx, arrival):
        again = ctx.b.point()
        ctx.b.enter(again)
        ctx.copy(again)
        ctx.copy(again)

    far, near = rig.server.tap("eth0"), rig.client.tap("eth1")
    sent = (
        rig.forward_frame() / IP(src=rig.client_address(), dst=rig.server_address()) / UDP(dport=7)
    )
    sink = rig.server.socket()
    sink.bind(("", 7))
    rig.set_up([made(doubling), wall("udp port 8")])
    assert rig.echoes(9)
    near.send(sent, *fragment(sent / bytes(100), 64))
    assert len(far.heard(lambda each: IP in each and each.dst == "02:00:00:00:01:02", least=6)) >= 6
    generation = rig.set_up([made(endless)])
    near.send(sent)
    wait_until(lambda: rig.head.counters(generation)["unsent"])
    assert 2 < rig.head.counters(generation)["forwarded"] <= 1025


def test_a_changed_frame_is_judged_anew(rig, made):
    def to_port_23(self, ctx, arrival):
        if not arrival.is_return:
            with ctx.b.block() as short:
                ctx.b.write(ctx.b.variable(U8, 23), 37, short)

    generation = rig.set_up([made(to_port_23, changes_frames=True), wall("udp port 23")])
    assert rig.blocks(7)
    wait_until(lambda: rig.head.counters(generation)["wall.dropped"] == 1)


def test_a_chain_too_large_for_one_program_runs_in_parts(rig, made):
    def long(self, ctx, arrival):
        for _ in range(700):
            ctx.b.set(ctx.annotations[0], ctx.annotations[0] + 1)

    _, kind, _ = made(long)
    generation = rig.set_up(
        [*((f"long{n}", kind, "") for n in range(3)), ("tap", "Mirror", ""), wall("udp port 8")]
    )
    rig.head.stop()
    rig.head.start()
    assert rig.echoes(7) and rig.blocks(8) and len(rig.head.captured(generation, "tap")) >= 2
    assert len(rig.head.own_tables()) == 1


def test_a_small_firewall_counts_its_hits_without_a_table(rig):
    generation = rig.set_up([wall("udp port 8")])
    assert rig.blocks(8) and not rig.head.own_tables()
    assert read(rig, generation, "wall", "hits").splitlines()[0] == "1 142 deny udp port 8"
    rig.head.do(api.WriteHandler(generation.key, generation.stamp, "wall", "reset"))
    assert read(rig, generation, "wall", "hits").startswith("0 0 ")
    assert "dropped 1" in read(rig, generation, "wall", "counters")
    asked = api.ReadHandler(generation.key, generation.stamp, "wall", "hist")
    assert "did you mean 'hits'" in rig.head.ask(asked).cause


def test_the_worker_holds_packets_without_privileges_and_is_started_again(rig):
    def worker():
        return rig.head.controller._plane.slow_path._worker[0].pid

    rig.set_up([("slow", "Shaper", "DELAY 20ms"), wall("udp port 8")])
    assert rig.echoes(7, size=4000, patience=20) and rig.blocks(8)
    listener, sender = (
        rig.server.socket(kind=socket.SOCK_STREAM),
        rig.client.socket(kind=socket.SOCK_STREAM),
    )
    listener.bind(("", 80))
    listener.listen()
    sender.settimeout(20)
    sender.connect((rig.server_address(), 80))
    with listener.accept()[0] as receiver:
        assert arrives_intact(sender, receiver, os.urandom(200_000))
    first = worker()
    assert "\nUid:\t0" not in Path(f"/proc/{first}/status").read_text()
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: not rig.head.do(api.Health()).faults and worker() != first)
    assert rig.echoes(9, patience=20)
