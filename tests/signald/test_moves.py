"""An update that moves a PM with flow state, one case at a time."""

import itertools

import pytest

from flowsig.check import changes
from flowsig.nslp.uni import Outcome, State
from tests.signald.simulation import Domain
from tests.signald.test_replicas import KEY, die, mend, rules, setup, shown

WALL = "STATEFUL, allow udp"


def started(stages="a b c", replicating="abcde"):
    domain = Domain(names="abcde", replicating=replicating)
    assert domain.ask("a", setup(domain, WALL, stages)).ok
    domain.run(1)
    return domain


def receivers(domain):
    return "".join(sorted({name for name, _ in domain.copied}))


def is_at_rest(domain):
    shares = [e for host in domain.hosts.values() for e in host.kernel.shares.get(KEY, {}).values()]
    return len({each.stamp for each in shares}) == 1 and not any(e.transfers for e in shares)


@pytest.mark.parametrize(
    ("before", "after", "gets_flows"),
    [
        ("a b c", "a d c", "d"),
        ("a b c", "a d e", "de"),
        ("a b c", "a de c", "de"),
        ("a bd c", "a e c", "e"),
        ("a bd c", "a de c", ""),
        ("a b c", "a b d c", ""),
    ],
)
def test_flows_go_to_a_stage_that_has_none_of_its_old_replicas(before, after, gets_flows):
    domain = started(before)
    reply = domain.ask("a", setup(domain, WALL, after))
    assert (reply.generation, reply.replaced, reply.remarks) == (2, 1, ())
    domain.run(3)
    assert receivers(domain) == gets_flows
    assert is_at_rest(domain) and shown(domain).generation == 2


def test_a_pm_without_state_moves_in_one_generation():
    domain = started()
    stamps = set()
    domain.written = lambda host, records: stamps.add(records[KEY].live)
    assert domain.ask("a", setup(domain, "udp", "a d c")).ok
    domain.run(3)
    assert len(stamps - {0}) == 1


@pytest.mark.parametrize("pause", [0, 5], ids=["just now", "long ago"])
def test_a_pm_leaves_a_dead_platform_without_its_flows(pause):
    domain = started()
    die(domain, "b")
    domain.run(pause)
    reply = domain.ask("a", setup(domain, WALL, "a d c"))
    assert reply.ok and [e.text[:15] for e in reply.remarks] == ["connections end"]


@pytest.mark.parametrize("plugin", "bd")
def test_a_platform_that_cannot_move_flows_is_named(plugin):
    domain = started(replicating=set("abcd") - {plugin})
    (remark,) = domain.ask("a", setup(domain, WALL, "a d c")).remarks
    assert remark.text.endswith(f"{plugin} cannot move flows")


@pytest.mark.parametrize(("pair", "blamed"), [("bd", "d"), ("ac", "c")])
def test_a_move_that_might_keep_its_flows_does_not_go_without(pair, blamed):
    domain = started()
    domain.blocked.add(tuple(pair))
    domain.later(3, domain.blocked.discard, ("a", "c"))
    reply = domain.ask("a", setup(domain, WALL, "a d c"))
    assert (reply.outcome, reply.platform) == (Outcome.REFUSED, blamed)
    mend(domain)
    domain.run(10)
    assert rules(domain).keys() == set("abc") and is_at_rest(domain)
    assert shown(domain).generation == 1


def test_a_crash_of_the_head_at_any_step_leaves_one_route_whole():
    outcomes = set()
    for step in itertools.count(1, 2):
        domain = started()
        head = domain["a"]
        head.crash_at = head.steps + step
        head.request(setup(domain, WALL, "a d c"), lambda reply: None)
        domain.run(1.5)
        head.crash_at = None
        domain.run(8)
        info = shown(domain)
        assert is_at_rest(domain) and info.state is State.ACTIVE
        outcomes.add((info.generation, "".join(rules(domain))))
        assert info.generation == 1 or receivers(domain) == "d"
        if not head.life:
            break
    assert outcomes == {(1, "abc"), (2, "acd")}


def test_a_plan_warns_only_of_a_pm_that_goes_for_good():
    fpr = Domain(names="abcd").fpr
    running = fpr("a b c", WALL)
    assert not list(changes.losses(fpr("a d c", WALL), running))
    assert [each[:9] for each in changes.losses(fpr("a c", WALL), running)] == ["PM b.wall"]
