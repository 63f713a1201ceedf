import msgspec
import pytest

from flowsig.check.model.from_click import network_of_configurations
from flowsig.check.model.from_fpr import Service, network_of
from flowsig.check.model.network import BuildError, Origin
from flowsig.check.model.outcomes import Fate
from flowsig.check.packets.build import answer
from flowsig.nslp.model import Action, ActionKind, Connection, Direction, Interface
from tests.check.routes import Sender, design
from tests.flowstream.rig import wall, with_fpro, with_interface

WEB, REPLY = "tcp 9.0.0.1:999 > 8.0.0.1:80 syn", "tcp 8.0.0.1:80 > 9.0.0.1:999 syn,ack"


def test_each_platform_lowers_the_ttl_and_tunnels_clamp_the_mss():
    sender = Sender.of(design([wall("udp")], platforms=3))
    assert sender.send("a-in", f"{WEB} mss 1460") == f"leaves by c-out on c: {WEB} ttl 61 mss 1410"
    assert sender.send("c-out", REPLY) == f"leaves by a-in on a: {REPLY} ttl 61"
    assert sender.send("a-in", f"{WEB} ttl 2") == "is dropped by interface b-out on b (ttl-expired)"
    assert sender.send("a-in", "udp") == "is dropped by PM wall on a"


def test_a_later_platform_sees_the_lower_ttl():
    sender = Sender.of(design([], [wall("ip ttl 63")], platforms=2))
    assert sender.send("a-in", "udp") == sender.send("a-in", "ip6") == "is dropped by PM wall on b"


def test_what_is_not_taken():
    sender = Sender.of(design(only="tcp dst port 80"))
    assert sender.send("a-in", "udp") == "is not taken by interface a-in on a"
    assert sender.send("a-out", WEB) == "is not taken by interface a-out on a"
    for address in ("10.1.0.1", "224.0.0.1", "192.0.2.1"):
        assert sender.send("a-in", f"dst {address}").endswith("(it is no transit traffic)")
    assert sender.send("a-in", f"{WEB} offset 9").endswith("its first fragment, if that has passed")


def test_a_wire_changes_nothing():
    sender = Sender.of(design(wire=True))
    for packet in ("udp 10.0.0.1:68 > 255.255.255.255:67 ttl 1", f"hex {'00' * 20}"):
        assert sender.send("a-in", packet) == f"leaves by a-out on a: {packet}"


def test_a_tenant_is_confined():
    sender = Sender.of(design(), prefixes=("9.0.0.0/8",))
    assert sender.way("a-in", WEB).end.fate is Fate.DELIVERED
    assert sender.send("a-in", "src 7.0.0.1").endswith("(foreign-source)")
    assert sender.send("a-in", "udp 9.0.0.1 > 8.0.0.1:4789").endswith("(guarded-port)")


def test_the_narrower_filter_of_a_tenant_wins():
    wide, narrow = (Service(design(only=each).fpr, each) for each in ("tcp", "tcp dst port 80"))
    network = network_of([wide, narrow])
    for edge, fate in zip(network.ingresses, (Fate.UNTAKEN, Fate.DELIVERED), strict=True):
        sender = Sender(network)
        sender.edges["in"] = edge
        assert sender.way("in", WEB).end.fate is fate


def test_a_redirect_is_undone_for_its_replies():
    action = Action("to", ActionKind.REDIRECT, "a-in", address="7.0.0.7", port=8080)
    sender = Sender.of(design(actions=[action]))
    way = sender.way("a-in", WEB)
    assert [each.box.name for each in way.steps] == ["a-in", "to", "a-out"]
    assert sender.send("a-out", answer(way.frame)).endswith(f"{REPLY} seq 5000 ack 1 ttl 63")
    assert sender.send("a-out", "udp 7.0.0.7:8080 > 9.0.0.1").endswith("(no-flow)")


def test_a_reroute_and_the_replies_to_two_ingresses():
    actions = [
        Action("dns", ActionKind.REROUTE, "a-out", other_interface="side", pattern="udp port 53"),
        Action("nine", ActionKind.FILTER, "a-in", pattern="src net 9/8"),
        Action("six", ActionKind.FILTER, "guest", pattern="src net 6/8"),
    ]
    generation = design()
    fpro = generation.fpr.fpros[0]
    more = (
        Interface("side", "eth2", Direction.EGRESS, "10.7.0.1"),
        Interface("guest", "eth3", Direction.INGRESS, "10.8.0.1"),
    )
    generation = with_fpro(
        generation,
        0,
        interfaces=fpro.interfaces + more,
        connections=(*fpro.connections, Connection("more", "guest", "a-out")),
        actions=tuple(actions),
    )
    sender = Sender.of(generation, origins={("action", "dns"): ("f.svc", 7)})
    way = sender.way("guest", "udp 6.0.0.1 > 8.0.0.1:53")
    assert way.end.edge.name == "side"
    assert way.steps[1].decisions == (("", "reroute udp port 53 to side", Origin("f.svc", 7), 0),)
    assert sender.way("side", answer(way.frame)).end.edge.name == "guest"
    assert sender.way("a-in", WEB).end.edge.name == "a-out"
    assert sender.way("a-out", REPLY).end.edge.name == "a-in"


def forwarding(name, own, hop, **options):
    """A service on a platform of its own."""
    generation = design(actions=[Action("on", ActionKind.FORWARD, "a-out", address=hop)], **options)
    generation = with_interface(generation, 0, 0, address=own)
    platform = msgspec.structs.replace(generation.fpr.platforms[0], name=name)
    return Service(with_fpro(generation, 0, platform=platform).fpr, name)


def test_services_that_forward_to_each_other_are_joined():
    first = forwarding("p", "10.5.0.1", "10.6.0.1")
    network = network_of([first, forwarding("q", "10.6.0.1", "10.9.0.9", only="tcp")])
    sender = Sender(network)
    sender.edges = {each.title: each for each in network.edges}
    assert sender.send("a-out on q", REPLY).startswith("leaves by a-in on q")
    assert sender.send("a-in on p", WEB) == f"leaves by a-out on q: {WEB} ttl 62"
    assert sender.send("a-out on q", REPLY) == f"leaves by a-in on p: {REPLY} ttl 62"
    for passing_by in ("udp", "tcp and ip6"):
        assert sender.send("a-in on p", passing_by).startswith("leaves by a-out on p")
    circle = Sender(network_of([first, forwarding("q", "10.6.0.1", "10.5.0.1")]))
    assert circle.way("a-in", WEB).end.fate is Fate.LOOPS


def test_an_appliance_is_unknown_unless_it_is_described():
    assert Sender.of(design([("box", "External", "TO x, FROM y // ACTS_AS Wire")])).send(
        "a-in", WEB
    ) == ("reaches PM box on a, and nothing describes what the appliance does")
    described = design([("box", "External", "TO x, FROM y,\nACTS_AS Firewall udp,\n icmp")])
    sender = Sender.of(described, origins={("config", "box"): ("box.conf", 1)})
    assert sender.way("a-in", WEB).end.fate is Fate.DELIVERED
    (decision,) = sender.way("a-in", "icmp").steps[-1].decisions
    assert decision == ("", "deny icmp", Origin("box.conf", 3), 2)


@pytest.mark.parametrize(
    ("pm", "cause"),
    [
        (wall("tpc"), "f:3: platform 'a': PM 'wall': .*'tpc'"),
        (("wall", "External", "x, y, ACTS_AS Firewal"), "f:3: PM 'wall': ACTS_AS: .*'Firewall'"),
        (("wall", "External", "x, y, ACTS_AS"), "after ACTS_AS come"),
    ],
)
def test_a_bad_pm_is_named_with_its_line(pm, cause):
    with pytest.raises(BuildError, match=cause):
        Sender.of(design([pm]), origins={("PM", "wall"): ("f", 3)})


def test_an_incomplete_route_is_refused():
    with pytest.raises(BuildError, match="incomplete: platform 'a' has PMs but no connections"):
        Sender.of(with_fpro(design([wall("udp")]), 0, connections=()))


BOTH_WAYS = """FromDevice(eth1) -> Strip(14) -> CheckIPHeader -> DecIPTTL -> Unstrip(14)
    -> ToDevice(eth0);
FromDevice(eth0) -> ToDevice(eth1);"""
ONE_WAY = "FromDevice(in) -> MarkIPHeader(14) -> SetIPDSCP(5) -> ToDevice(out)"


def test_click_configurations_stand_in_a_row():
    sender = Sender(network_of_configurations([("a.click", BOTH_WAYS), ("b.click", ONE_WAY)]))
    assert sender.send("eth0", WEB) == f"leaves by out: {WEB} dscp 5"
    assert sender.send("out", REPLY) == f"leaves by eth0: {REPLY} ttl 63"


def test_what_a_click_pm_has_cut_short_goes_no_further():
    cutting = "FromDevice(eth0) -> Truncate(40) -> ToDevice(eth0)"
    sender = Sender(network_of_configurations([("cut", cutting), ("next", ONE_WAY)]))
    assert sender.send("eth0", WEB) == "is dropped by PM next (malformed)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\nFromDevice(a) -> Dicard", "f:2: .*'Discard'"), ("Idle -> Discard", "f:1: no FromDevice")],
)
def test_a_bad_configuration_is_named_with_its_line(text, cause):
    with pytest.raises(BuildError, match=cause):
        network_of_configurations([("f", text)])
