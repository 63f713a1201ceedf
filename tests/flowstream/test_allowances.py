"""What the platform's configuration allows: tenants' prefixes, claims and `protect`."""

import pytest
from msgspec.structs import replace
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind
from flowstream.programs import layout
from tests.flowstream.rig import Rig, address, wait_until, wall, with_interface
from tests.flowstream.test_redirect import answered_by, bound, redirects

LAYERS = {4: IP, 6: IPv6}
OWN = ("10.0.0.0/28", "fd00:a0::/124")


def confined(rig, prefixes, **options):
    generation = rig.design(**options)
    for position, node in enumerate(rig.platforms):
        share = replace(share_of(generation, position), prefixes=prefixes[position])
        node.do(api.Prepare(share, activate=True))
    return generation


def test_a_tenant_keeps_to_its_prefixes_and_off_the_platforms_ports(one, family):
    generation = confined(one, [OWN])
    one.head.stop()
    one.head.start()
    assert one.echoes(7, family, size=4000)
    near, far, ip = one.client.tap("eth1"), one.server.tap("eth0"), LAYERS[family]
    own, foreign, server = address(0, 9, family), address(0, 99, family), one.server_address(family)
    segments = [UDP(dport=4789), TCP(dport=50001), UDP(dport=50002), TCP(dport=4789)]
    near.send(*(one.forward_frame() / ip(src=own, dst=server) / each for each in segments))
    near.send(one.forward_frame() / ip(src=foreign, dst=server) / UDP(dport=7))
    assert [each.dport for each in far.heard(lambda each: UDP in each or TCP in each, least=1)] == [
        4789
    ]
    far.send(one.return_frame() / ip(src=server, dst=foreign) / UDP(dport=7))
    back = one.return_frame() / ip(src=server, dst=one.client_address(family))
    far.send(*(back / each for each in (*segments[:2], TCP(dport=50002, flags="SA"))))
    assert [
        each.dport for each in near.heard(lambda each: UDP in each or TCP in each, least=1)
    ] == [50002]
    counters = one.head.counters(generation)
    assert (counters["foreign-source"], counters["guarded-port"]) == (2, 5)


def test_only_a_platform_between_tunnels_needs_no_prefixes(three, family):
    confined(three, [OWN, (), OWN])
    assert three.echoes(7, family)
    confined(three, [OWN, OWN, ()])
    assert three.blocks(7, family)


def test_a_redirect_to_a_guarded_port_is_dropped(one):
    generation = confined(one, [OWN], actions=redirects(one, "a-out", 4789))
    one.client.socket().sendto(b"x", ("203.0.113.7", 80))
    wait_until(lambda: one.head.counters(generation)["guarded-port"] == 1)


@pytest.fixture(scope="module")
def standing_pool():
    pool = ("10.0.0.64/28", "fd00:a0::60/124")
    with Rig(2, claim_addresses=pool, claim_ports=((20, 80), (81, 90), (4000, 60000))) as rig:
        yield rig


@pytest.fixture
def pooled(standing_pool):
    yield standing_pool
    standing_pool.clear()


def attracting(rig, claimed, **options):
    name = Action("name", ActionKind.ATTRACT_DNS, "a-in", hostname="www.example.org")
    generation = rig.design(actions=[name, *redirects(rig, "b-in")], **options)
    return with_interface(generation, 0, 0, address=claimed)


def test_an_address_of_the_pool_is_claimed_whole(pooled, family):
    claimed, client = address(0, 66, family), pooled.client
    generation = pooled.activate(pooled.prepare(attracting(pooled, claimed)))
    server = bound(pooled, family)
    for step in (pooled.head.stop, pooled.head.start, lambda: None):
        client.run("ip neighbour flush all")
        assert answered_by(client.socket(family), server, (claimed, 22), 3000) == (claimed, 22)
        step()
    assert pooled.head.do(api.Health()).faults == ()
    assert pooled.blocks(7, family)
    assert ("ff02::1:ff00:66" in pooled.head.run("ip maddress show dev eth0")) == (family == 6)
    rival = attracting(pooled, claimed, service="2", only="tcp dst port 80")
    assert f"{claimed} is claimed by service 1" in pooled.refusal(rival)
    pooled.remove(generation)
    client.run(f"ip neighbour flush all; ping -c1 -W0.1 {claimed}", check=False)
    assert "lladdr" not in client.run(f"ip neighbour show {claimed}")
    assert "ff02::1:ff00:66" not in pooled.head.run("ip maddress show dev eth0")


def test_of_the_hosts_own_address_only_the_filters_ports_are_claimed(pooled, family):
    own = address(0, 2, family)
    pooled.activate(pooled.prepare(attracting(pooled, own, only="udp dst port 80-81")))
    # Neither refused for an overlap, nor given the host's traffic.
    pooled.head.do(api.Prepare(share_of(pooled.design(tenant="other"), 0), activate=True))
    host = pooled.head.socket(family)
    host.bind((own, 82))
    for port, server in ((80, bound(pooled, family)), (82, host)):
        assert answered_by(pooled.client.socket(family), server, (own, port), 3000) == (own, port)
    rival = attracting(pooled, own, tenant="other", service="2", only="udp dst port 81-85")
    assert f"port 81 of {own} is claimed by another tenant's" in pooled.refusal(rival)
    pooled.head.do(api.Prepare(share_of(attracting(pooled, own, only="tcp dst port 80"), 0)))


@pytest.mark.parametrize(
    ("claimed", "only", "cause"),
    [
        ("10.0.0.99", None, "neither on eth0 nor among claim-addresses"),
        ("10.1.0.1", "tcp dst port 80", "it is on eth1"),
        ("10.0.0.66", "dst host 10.0.0.67", "take nothing for 10.0.0.66"),
        ("10.0.0.2", None, "only ports of it can be claimed"),
        ("10.0.0.2", "tcp dst port 80 or icmp", "only ports of it can be claimed"),
        ("10.0.0.2", "tcp dst port 85-95", "port 91 of 10.0.0.2 is not among claim-ports"),
        ("10.0.0.2", "tcp dst port 20-30", "port 22 of 10.0.0.2 is the SSH port"),
        ("10.0.0.2", "udp dst port 4789", "the tunnels' port"),
        ("10.0.0.2", "tcp dst port 50002", "a control port"),
    ],
)
def test_claims_that_are_refused(pooled, claimed, only, cause):
    share = share_of(attracting(pooled, claimed), 0)
    filters = (Action("only", ActionKind.FILTER, "a-in", pattern=only),) if only else ()
    share = replace(share, fpro=replace(share.fpro, actions=share.fpro.actions + filters))
    assert cause in pooled.head.ask(api.Prepare(share)).cause
    assert pooled.head.leftovers() == []


def test_protect():
    def forwards(family):
        client, server = rig.udp_pair(69, family)
        with client, server:
            server.settimeout(0.15)
            client.send(b"x")
            try:
                return bool(server.recv(9))
            except TimeoutError:
                return False

    with Rig(1, protect=("eth0",)) as rig:
        head = rig.head
        head.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        rig.set_up(only="udp dst port 7")
        for family in (4, 6):
            assert rig.echoes(7, family)
            assert not forwards(family)
        head.run("ip rule delete iif eth0")
        head.do(api.Health())
        head.stop()
        head.run("ip link delete eth0")
        rig.plug(0)
        for family in (4, 6):
            rig.client.run(f"ping -c1 -W2 {address(0, 2, family)}")
            assert not forwards(family)
        head.start()
        assert rig.echoes(7)
        head.do(api.Flush())
        for family in (4, 6):
            wait_until(lambda family=family: forwards(family))


def test_a_mirror_that_cannot_capture_is_a_fault_until_it_can(one):
    generation = one.set_up([wall("tcp"), ("tap", "Mirror", "udp")])
    assert one.echoes(7)
    assert one.head.do(api.Health()).faults == ()
    chunks, blank = one.head.controller._plane.pins[layout.CHUNKS], bytes(layout.CHUNK.size)
    others = [
        layout.CHUNK_KEY.pack(pm=2**20, index=each) for each in range(chunks.spec.capacity - 2)
    ]
    for key in others:
        chunks[key] = blank
    try:
        assert one.echoes(7)
        (fault,) = one.head.do(api.Health()).faults
    finally:
        for key in others:
            chunks.discard(key)
    assert (fault.key, fault.cause[:23]) == (generation.key, "PM 'tap' cannot capture")
    assert one.head.do(api.Health()).faults == ()
