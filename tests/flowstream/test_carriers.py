"""Every kind of packet crosses a tunnel that is inside WireGuard, and nothing else gets in."""

from unittest import mock

import msgspec
import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.l2 import Ether
from scapy.layers.vxlan import VXLAN

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import PublicKey
from flowstream.programs.tunnels import receiving
from tests.flowstream import test_tunnels as tunnels
from tests.flowstream.rig import Rig, address, mac, wait_until, wall
from tests.flowstream.test_tunnels import MARK, carries_bulk, is_marked


@pytest.fixture(scope="module", params=["this kernel", "older kernel"])
def standing(request, tmp_path_factory):
    works = receiving.works_in_tc() and request.param == "this kernel"
    with mock.patch.object(receiving, "works_in_tc", lambda: works), Rig(2, start=False) as rig:
        for node in rig.platforms:
            node.key_file = tmp_path_factory.mktemp("keys") / "keys"
            node.start(wire_nics=tunnels.NICS)
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def set_up(rig, *pms, underlay=4, **options):
    generation, keys = rig.design(*pms, underlay=underlay, **options), []
    for node, host in zip(rig.platforms, (1, 2), strict=True):
        (key,) = node.do(api.Keys((address(1, host, underlay),))).keys
        keys.append(PublicKey(node.name, key.address, key.key, key.port))
    fpr = msgspec.structs.replace(generation.fpr, encrypt=True)
    generation = msgspec.structs.replace(generation, fpr=fpr, keys=tuple(keys))

    def is_prepared():
        shares = (share_of(generation, position) for position in (0, 1))
        replies = [
            node.ask(api.Prepare(share, may_defer=True))
            for node, share in zip(rig.platforms, shares, strict=True)
        ]
        assert all(each.ok or each.code == "compiling" for each in replies), replies
        return all(each.ok for each in replies)

    wait_until(is_prepared, 30)
    return rig.activate(generation)


@pytest.mark.parametrize("underlay", [4, 6])
def test_tcp_needs_no_fragments_and_large_datagrams_cross(rig, underlay):
    def fragments():
        counted = rig.head.run("nstat -asz IpFragCreates Ip6FragCreates").splitlines()[1:]
        return sum(int(line.split()[1]) for line in counted)

    set_up(rig, [wall("udp port 8")], underlay=underlay)
    before = fragments()
    assert carries_bulk(rig, 4) and carries_bulk(rig, 6) and fragments() == before
    assert all(rig.echoes(7, family, size) for family in (4, 6) for size in (1400, 4000))
    assert rig.blocks(8)


def test_a_wire_gets_every_frame_across_unchanged(rig):
    set_up(rig, wire=True)
    link = rig.tail.tap("eth0")
    tunnels.check_wire(rig)
    heard = link.heard()
    assert heard and not any(map(is_marked, heard))


def test_joined_packets_of_another_tunnel_cross(rig):
    set_up(rig)
    ends = (rig.client, rig.client_address()), (rig.server, rig.server_address())
    for host, ((node, own), (_, peer)) in enumerate((ends, ends[::-1]), 1):
        node.run(
            f"ip link add inner up mtu 1300 type vxlan id 7 dstport 7777 local {own} remote {peer}"
            f" && ip address add 10.77.0.{host}/24 dev inner"
        )
    try:
        with mock.patch.object(rig, "server_address", lambda _: "10.77.0.2"):
            assert carries_bulk(rig, 4)
        assert int(rig.head.run("grep flowsigs1: /proc/thread-self/net/dev").split()[2]) > 500
    finally:
        for node, _ in ends:
            node.run("ip link delete inner")


def test_not_even_the_secret_gets_a_packet_in_that_is_not_encrypted(rig):
    generation = set_up(rig)
    server, before = rig.server.tap("eth0"), rig.tail.counters(generation)
    inner = tunnels.sealed(generation.secrets[0]) / tunnels.to_server(rig) / UDP() / MARK
    (tunnel,) = (each for each in rig.tail.controller.plane.shares.by_endpoint if each.carrier)
    tunnels.inject(rig, generation, inner)
    outer = IP(src=str(tunnel.carrier.peer), dst=str(tunnel.carrier.address)) / UDP(dport=4789)
    frame = outer / VXLAN(flags=8, vni=generation.tunnel_ids[0]) / inner
    rig.head.tap("eth1").send(Ether(src=mac(1, 1), dst=mac(1, 2)) / frame)
    assert server.heard(lambda each: is_marked(each) and ICMP not in each) == []
    assert tunnels.growth(rig, generation, before) == {"platform-wrong-peer": 1}
