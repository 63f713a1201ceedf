"""Two services, each of one platform, joined by a border tunnel."""

import pytest
from msgspec.structs import replace
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6TimeExceeded, IPv6

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind
from tests.flowstream.rig import Rig, address, wall, with_fpro


@pytest.fixture(scope="module")
def standing():
    with Rig(2) as rig:
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def half(rig, position, *pms, only="udp", service="1"):
    """The rig's platform at that position, as a route of its own."""
    whole = rig.design(*[()] * position, pms, service=service)
    fpro = whole.fpr.fpros[position]
    ingress, egress = (each.name for each in fpro.interfaces)
    border = Action("border", ActionKind.TUN_BORDER, (egress, ingress)[position], tunnel_id=77)
    actions = (
        replace(border, address=address(1, 2 - position)),
        Action("only", ActionKind.FILTER, ingress, pattern=only),
    )
    alone = replace(whole, fpr=replace(whole.fpr, fpros=(fpro,)), tunnel_ids=())
    return share_of(with_fpro(alone, 0, actions=actions), 0)


def test_traffic_crosses_a_border_and_an_update_switches_it_at_once(rig):
    rig.head.do(api.Prepare(half(rig, 0), activate=True))
    first, second = half(rig, 1, wall("udp port 8")), half(rig, 1, wall("udp port 9"))
    rig.tail.do(api.Prepare(first))
    assert rig.blocks(7)
    rig.tail.do(api.Activate(first.key, first.stamp))
    rig.tail.do(api.Prepare(second))
    rig.tail.stop()
    rig.tail.start()
    assert rig.echoes(9, size=3000) and rig.blocks(8)
    rig.tail.do(api.Activate(second.key, second.stamp))
    rig.tail.do(api.Remove(first.key, first.stamp))
    assert rig.echoes(8, family=6) and rig.blocks(9)
    rival = rig.tail.ask(api.Prepare(half(rig, 1, only="tcp", service="2")))
    assert (rival.cause, rival.code) == ("the tunnel id 77 is in use", "border-id-taken")


def test_errors_show_no_inner_address(rig):
    for position, node in enumerate(rig.platforms):
        node.do(api.Prepare(half(rig, position), activate=True))
    near = rig.client.tap("eth1")
    for ttl in (1, 2):
        four = IP(src=rig.client_address(), dst=rig.server_address(), ttl=ttl)
        six = IPv6(src=rig.client_address(6), dst=rig.server_address(6), hlim=ttl)
        near.send(*(rig.forward_frame() / each / UDP(dport=7) for each in (four, six)))
    errors = near.heard(lambda each: ICMP in each or ICMPv6TimeExceeded in each, least=4)
    assert sorted(each.payload.src for each in errors) == ["100:0:0:1::8"] * 2 + ["192.0.0.8"] * 2


def test_a_border_lets_in_only_what_was_agreed(rig):
    rig.head.do(api.Prepare(half(rig, 0), activate=True))
    narrow = half(rig, 1, only="udp dst port 7")
    rig.tail.do(api.Prepare(narrow, activate=True))
    far = rig.server.tap("eth0")
    assert rig.echoes(7) and rig.blocks(8)
    assert {each[UDP].dport for each in far.heard(lambda each: UDP in each)} == {7}
    assert rig.tail.do(api.Inspect(narrow.key, narrow.stamp)).counters["foreign-source"] == 1
