import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct
from msgspec.structs import replace

from flowsig.fpr.share import share_of
from flowsig.fpr.validate import InvalidFpr, incompleteness, validate, validate_at
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Connection,
    Direction,
    Fpr,
    Fpro,
    Generation,
    Interface,
    Platform,
    Pm,
    ServiceKey,
)

IN, OUT = Direction.INGRESS, Direction.EGRESS
DOWN, UP = ActionKind.TUN_DOWNSTREAM, ActionKind.TUN_UPSTREAM


def hop(n, last):
    ports = (Interface(f"a{n}", "p0", IN), Interface(f"b{n}", "p1", OUT))
    actions = [Action(f"up{n}", UP, f"in{n}", f"down{n - 1}", f"out{n - 1}")] * (n > 0)
    actions += [Action(f"down{n}", DOWN, f"out{n}", f"up{n + 1}", f"in{n + 1}")] * (n < last)
    return Fpro(
        Platform(f"p{n}", f"10.0.0.{n + 1}", 50002),
        (
            Interface(f"in{n}", "eth0", IN, f"10.1.{n}.2"),
            Interface(f"out{n}", "eth1", OUT, f"10.1.{n + 1}.1"),
        ),
        (Pm(f"fw{n}", "Firewall", ports),),
        (
            Connection(f"x{n}", f"in{n}", f"a{n}"),
            Connection(f"y{n}", f"a{n}", f"b{n}", f"fw{n}"),
            Connection(f"z{n}", f"b{n}", f"out{n}"),
        ),
        tuple(actions),
    )


ROUTE = Fpr("route", tuple(hop(n, 2) for n in range(3)))


def changed(node, path, value):
    """A copy with one place set. `-` removes an item, `+` as an index adds one."""
    if not path:
        return value
    step, _, rest = path.partition(".")
    if not isinstance(node, tuple):
        return replace(node, **{step: changed(getattr(node, step), rest, value)})
    if step == "+":
        return (*node, value)
    item = changed(node[int(step)], rest, value)
    return node[: int(step)] + (item,) * (item != "-") + node[int(step) + 1 :]


def test_a_sound_route_passes_everywhere():
    validate(ROUTE)
    for position in range(3):
        validate_at(ROUTE, position)
    assert incompleteness(ROUTE) is None


def action(kind, interface, **fields):
    return Action("extra", ActionKind(kind), interface, **fields)


FAULTS = [
    ("1.platform.address", "10.0.0", "not an IP address"),
    ("1.platform.address", "FD00::1", "must be spelled fd00::1"),
    ("1.platform.port", 70000, "1 to 65535"),
    ("1.platform.name", "", "1 to 255 characters"),
    ("0.interfaces.0.address", "224.0.0.1", "not the address of one host"),
    ("0.interfaces.0.nic", "../eth0", "cannot name a NIC"),
    ("0.interfaces.0.nic", "a" * 16, "cannot name a NIC"),
    ("0.interfaces.0.direction", OUT, "no external ingress"),
    ("1.pms.0.ports.0.name", "in1", "'in1' is used twice"),
    ("1.pms.0.ports.0.address", "10.0.0.9", "external, not a port"),
    ("1.pms.0.constraints", ("fast",), "not KEY=VALUE"),
    ("1.connections.0.target", "nowhere", "'nowhere' is no interface"),
    ("1.connections.0", "-", "'in1' is not connected"),
    ("1.connections.1", "-", "port 'a1' of PM 'fw1' is not connected"),
    ("1.connections.1.pm", "", "name it: 'fw1'"),
    ("1.connections.1.pm", "fw0", "no port of PM 'fw0'"),
    ("1.connections.0.target", "b1", "cannot end at the egress 'b1'"),
    ("1.connections.2.target", "a1", "loop: 'a1' -> 'b1' -> 'a1'"),
    ("1.connections.+", Connection("w", "in1", "out1"), "'in1' is connected twice"),
    ("1.actions.0", "-", "'down0' has one end only"),
    ("1.actions.1", "-", "'up2' has one end only"),
    ("1.actions.0.peer_action", "dwon0", "did you mean 'down0'"),
    ("1.actions.0.other_interface", "out2", "its peer 'down0' is at 'out0'"),
    ("1.actions.0.interface", "out1", "needs an ingress"),
    ("1.interfaces.0.address", "fd00::2", "one family"),
    ("2.actions.+", action("tun-downstream", "out2"), "no next platform"),
    ("0.actions.+", action("tun-upstream", "in0"), "no previous platform"),
    ("0.actions.+", action("tun-downstream", "out0"), "not both"),
    ("0.actions.+", action("filter", "in0", pattern="tpc"), "did you mean 'tcp'"),
    ("0.actions.+", action("filter", "in1", pattern="tcp"), "no external interface of 'p0'"),
    ("1.actions.+", action("filter", "in1", pattern="tcp"), "carries the tunnel 'up1' only"),
    ("2.actions.+", action("forward", "out2", address="gateway"), "not an IP address"),
    ("2.actions.+", action("reroute", "out2", other_interface="in2", pattern="tcp"), "an egress"),
    ("0.actions.+", action("attract-dns", "in0", hostname="a..b"), "not a host name"),
]


@pytest.mark.parametrize(("path", "value", "cause"), FAULTS, ids=[each[2] for each in FAULTS])
def test_the_sender_and_the_platform_both_find(path, value, cause):
    fpr = changed(ROUTE, f"fpros.{path}", value)
    with pytest.raises(InvalidFpr, match=cause):
        validate(fpr)
    with pytest.raises(InvalidFpr, match=cause):
        validate_at(fpr, int(path[0]))


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("fpros", (), "has no platform"),
        ("fpros.2.platform.name", "p0", "'p0' is used twice"),
        ("fpros.2.platform.address", "10.0.0.1", "are both at 10.0.0.1"),
        ("fpros.2.connections.0.name", "x0", "'x0' is used twice"),
        ("fpros.1", "-", "has one end only"),
    ],
)
def test_faults_of_the_route(path, value, cause):
    with pytest.raises(InvalidFpr, match=cause):
        validate(changed(ROUTE, path, value))


def test_an_egress_may_be_reached_by_a_reroute_alone():
    fpr = changed(ROUTE, "fpros.2.interfaces.+", Interface("spare", "eth2", OUT, "10.2.0.1"))
    with pytest.raises(InvalidFpr, match="'spare' is not connected"):
        validate(fpr)
    reroute = action("reroute", "out2", other_interface="spare", pattern="udp")
    validate(changed(fpr, "fpros.2.actions.+", reroute))


@pytest.mark.parametrize(
    ("fpr", "cause"),
    [
        (changed(ROUTE, "fpros.1.connections", ()), "platform 'p1' has PMs but no connections"),
        (
            changed(changed(ROUTE, "fpros.1.actions.1", "-"), "fpros.2.actions", ()),
            "no tunnel joins 'p1' to 'p2'",
        ),
    ],
)
def test_an_incomplete_route_may_be_sent_but_not_prepared(fpr, cause):
    validate(fpr)
    assert incompleteness(fpr) == cause
    with pytest.raises(InvalidFpr, match=cause):
        validate_at(fpr, 1)


def places(node, path=""):
    if isinstance(node, Struct):
        for name in node.__struct_fields__:
            yield from places(getattr(node, name), f"{path}.{name}")
    elif isinstance(node, tuple):
        for index, item in enumerate(node):
            yield f"{path}.{index}"[1:], st.just("-")
            yield from places(item, f"{path}.{index}")
    elif isinstance(node, Direction | ActionKind | bool):
        yield path[1:], st.from_type(type(node))
    else:
        names = st.sampled_from(["in1", "out0", "a1", "b1", "fw1", "up1", "down1", "::1", "\0"])
        yield path[1:], st.integers() if isinstance(node, int) else names | st.text(max_size=9)


CHANGES = st.one_of(st.tuples(st.just(path), values) for path, values in places(ROUTE))


@settings(max_examples=400)
@given(st.lists(CHANGES, min_size=1, max_size=3))
def test_any_damage_is_refused_cleanly_or_harmless(changes):
    fpr = ROUTE
    for path, value in changes:
        with contextlib.suppress(IndexError):
            fpr = changed(fpr, path, value)
    with contextlib.suppress(InvalidFpr):
        validate(fpr)
    generation = Generation(ServiceKey("p0", "t", "s", "f"), 1, 1, 1, fpr, (1, 2, 3, 4))
    for position in range(3):
        try:
            validate_at(fpr, position)
        except InvalidFpr:
            continue
        share = share_of(generation, position)
        assert {each.interface for each in share.tunnels} <= {
            each.name for each in share.fpro.interfaces
        }
