"""The rule by which a NAT's replicas draw and reuse ports."""

import itertools

from flowsig.pm.leases import LANES, Lease, lanes_of


def test_replicas_that_know_of_each_other_share_no_lane():
    names = set("abcd")
    for one, other in itertools.combinations(names, 2):
        assert not lanes_of(one, frozenset(names - {one})) & lanes_of(other, frozenset({one}))
    assert sum(len(lanes_of(each, frozenset(names - {each}))) for each in names) == LANES


def test_a_port_waits_for_every_sibling_that_stays():
    lease = Lease("a", "bc", 100)
    port = min(lease.lanes)
    assert lease.may_take(port, 0)
    lease.confirm("b", 300)
    assert not lease.may_take(port, 200)
    lease.confirm("c", 201)
    assert lease.may_take(port, 199) and not lease.may_take(port, 200)
    lease.meet("b", 400)
    assert lease.may_take(port, 200) and not lease.may_take(port, 300)


def test_lanes_go_at_once_and_come_with_a_later_confirmation():
    lease = Lease("a", "b", 100)
    of_two = lease.lanes
    lease.meet("bc", 200)
    of_three = lease.lanes
    lease.meet("b", 300)
    lease.confirm("b", 299)
    assert lease.lanes == of_three < of_two and lease.awaits("b")
    restarted = Lease("a", "b", 400, lease.row())
    assert restarted.lanes == of_three and not restarted.may_take(min(of_three), 350)
    restarted.confirm("b", 401)
    assert restarted.lanes == of_two and not restarted.awaits("b")
    restarted.meet("", 500)
    assert len(restarted.lanes) == LANES


def test_only_what_was_made_during_this_absence_needs_no_word_of_the_absent():
    lease = Lease("a", "bc", 100)
    port = min(lease.lanes)
    lease.miss("c")
    mark = lease.absence
    assert not lease.may_take(port, 200, mark)
    lease.confirm("b", 300)
    assert lease.may_take(port, 200, mark) and not lease.may_take(port, 200)
    for away in ("", "c"):
        lease.miss(away)
        assert not lease.may_take(port, 200, mark)
