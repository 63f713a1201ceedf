"""The rule by which every platform chooses its path, and the verdict on one link."""

import itertools
import random
from collections import Counter
from ipaddress import ip_address
from unittest import mock

import pytest

from flowsig.nslp.platform_api import Replica
from flowstream.host.network import Endpoint
from flowstream.replicas import paths, sessions
from flowstream.replicas.links import Group, Links
from flowstream.replicas.paths import Flag, State, Topology


@pytest.fixture
def clock():
    with mock.patch("time.monotonic", return_value=1000.0) as now:
        yield now


def stages(*sizes, active=1):
    return [
        [Replica(f"{'abcde'[at]}{rank}", "", rank < active) for rank in range(size)]
        for at, size in enumerate(sizes)
    ]


def told(topology, down=(), shaky=(), flags=None):
    """Gives each platform's state. Only the first end of a link need have noticed."""
    for name in topology.places:
        masks = [
            sum(
                1 << at
                for at, far in enumerate(topology.near(name, step))
                if (name, far) not in bad
            )
            for bad in (set(down), {*down, *shaky})
            for step in (-1, 1, 0)
        ]
        topology.states[name] = State(1, *masks, (flags or {}).get(name, 0))
    topology.choose()
    return topology


@pytest.mark.parametrize("seed", range(60))
def test_every_platform_takes_the_first_whole_path(clock, seed):
    rng = random.Random(seed)
    route = stages(*(rng.randint(1, 3) for _ in range(rng.randint(2, 4))))
    names = [[each.platform for each in stage] for stage in route]
    links = [
        pair for near, far in itertools.pairwise(names) for pair in itertools.product(near, far)
    ]
    down = [each[:: rng.choice((1, -1))] for each in links if rng.random() < 0.3]
    dead = {frozenset(each) for each in down}
    ways = itertools.product(*names)
    whole = [e for e in ways if not dead & set(map(frozenset, itertools.pairwise(e)))]
    for me in itertools.chain(*names):
        topology = told(Topology(route, me), down)
        assert topology.carrying == (whole[0] if whole else tuple(each[0] for each in names))


def test_what_speaks_against_a_replica(clock):
    def middle(**facts):
        return told(Topology(stages(1, 2, 1), "a0"), **facts).path[1]

    assert middle(shaky=[("a0", "b0")]) == middle(flags={"b0": Flag.BEHIND}) == ("b1",)
    assert middle(shaky=[("a0", "b0")], flags={"b1": Flag.BEHIND}) == ("b0",)
    assert middle(down=[("b1", "c0")], flags={"b0": Flag.BEHIND}) == ("b0",)
    assert middle(flags={"b0": Flag.CUT_OFF, "b1": Flag.BEHIND}) == ("b1",)


def test_an_empty_replica_gives_way_to_one_that_was_in_step_until_the_carrier_died(clock):
    def middle(**flags):
        return told(Topology(stages(1, 3, 1), "a0"), down=[("a0", "b0")], flags=flags).path[1]

    assert middle(b1=Flag.LACKING, b2=Flag.BEHIND) == ("b2",)
    assert middle(b1=Flag.LACKING, b2=Flag.LACKING) == ("b1",)


def test_two_neighbours_may_die_together(clock):
    down = [("a1", "b0"), ("b1", "a0"), ("a1", "a0"), ("b1", "b0")]
    for me in ("a1", "b1"):
        assert told(Topology(stages(2, 2), me), down).carrying == ("a1", "b1")


def test_traffic_moves_back_only_if_every_daemon_can_follow(clock):
    topology = told(Topology(stages(1, 2, 1), "a0"), [("a0", "b0")])
    clock.return_value += 2 * paths.STALLED_AFTER
    assert told(topology).path[1] == ("b1",)
    assert told(topology, [("a0", "b1")]).path[1] == ("b0",)


def test_an_update_keeps_the_path(clock):
    earlier = told(Topology(stages(1, 2, 1), "c0"), [("a0", "b0")])
    later = Topology(stages(1, 3, 1), "c0")
    later.follow(earlier)
    later.choose()
    assert later.path[1] == ("b1",)


def test_active_replicas_get_even_parts_and_keep_most_of_them(clock):
    two, three = (told(Topology(stages(1, n, 1, active=n), "a0")).ranks(1) for n in (2, 3))
    assert set(Counter(two).values()) == {128} and set(Counter(three).values()) == {85, 86}
    assert sum(old != new != 2 for old, new in zip(two, three, strict=True)) < 26
    other_side = told(Topology(stages(1, 3, 1, active=3), "c0"))
    assert other_side.ranks(-1) == three
    assert set(told(other_side, [("a0", "b1")]).ranks(-1)) == {0, 2}


def test_a_session_counts_misses_and_holds_a_flapping_link_down(clock):
    ends = Endpoint("eth0", ip_address("10.0.0.1"), ip_address("10.0.0.2"))
    session, numbers = (
        sessions.Session(sessions.Link(0, 1, "b0", sessions.probe_row(ends))),
        itertools.count(1),
    )
    session.judge(next(numbers))
    for hold_down in (1, 2, 4):
        # However long the sender was held up, it takes three probes.
        clock.return_value += 10
        ups = [(session.judge(session.answered), session.is_up)[1] for _ in range(3)]
        assert ups == [True, True, False]
        session.judge(next(numbers))
        clock.return_value += hold_down - 0.1
        assert session.is_up and not session.is_steady
        clock.return_value += 0.2
        assert session.is_steady


def test_a_new_standby_leaves_a_late_platform_the_time_to_bring_its_links_up(clock):
    behind = dict.fromkeys(("b0", "b1"), Flag.BEHIND)
    topology = told(Topology(stages(1, 2, 1), "b1"), down=[("a0", "b0")], flags=behind)
    assert "b1" in topology.carrying
    group, links = Group(2, 0.02, topology), mock.Mock(doubts=[])
    flags = [Links._flags(links, group, topology) for _ in range(sessions.MISSES + 1)]
    assert flags == [Flag.BEHIND] * sessions.MISSES + [0]


def test_active_replicas_of_an_end_carry_only_while_they_reach_each_other(clock):
    def carrying(**facts):
        return told(Topology(stages(3, active=3), "a1"), **facts).carrying

    assert carrying() == carrying(shaky=[("a0", "a1")]) == ("a0", "a1", "a2")
    assert carrying(down=[("a1", "a0"), ("a2", "a0")]) == ("a1", "a2")
    assert carrying(down=[("a0", "a2"), ("a1", "a2")]) == ("a0", "a1")


def test_a_replica_that_joins_an_end_gets_flows_only_once_all_have_heard_of_it(clock):
    topology = told(Topology(stages(3, active=3), "a0", 0.2), flags={"a2": Flag.BEHIND})
    assert set(topology.ranks(0)) == {0, 1}
    assert told(topology).carrying == ("a0", "a1", "a2")
    assert set(topology.ranks(0)) == {0, 1} and not topology.choose()
    clock.return_value += 0.3
    assert topology.choose() and set(topology.ranks(0)) == {0, 1, 2}
