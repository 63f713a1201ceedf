import itertools
from collections import Counter

import pytest

from flowsig.nslp.uni import Outcome
from signald.protocol import digests, dispatch, participant, terms
from signald.protocol.head import absence, commit, promotion, recovery, refresh, survey
from signald.protocol.history import History
from signald.protocol.shares import reconciler
from tests.signald import replica_schedules, schedules


@pytest.mark.parametrize(
    "first", [0, 100, *(pytest.param(each, marks=pytest.mark.long) for each in (200, 300))]
)
def test_every_service_ends_whole_or_absent(first):
    outcomes = set()
    for seed in range(first, first + 100):
        history = schedules.run(seed).history
        outcomes |= {each.outcome for asked in history.values() for each in asked}
    assert outcomes == set(Outcome), "the schedules must reach every outcome"


@pytest.mark.parametrize(
    "seed",
    [9746, 42238, 54104, 57941],
    ids=[
        "unchanged after a lost store",
        "a Prepare after a recovery",
        "a full disk that passes",
        "a Prepare during a removal",
    ],
)
def test_rare_schedules(seed):
    assert schedules.run(seed).history


def test_a_seed_repeats_exactly():
    assert schedules.run(7).sent == schedules.run(7).sent


@pytest.mark.parametrize("reboots", [False, True], ids=["kill", "reboot"])
@pytest.mark.parametrize("victim", "abc")
def test_a_crash_at_every_step(victim, reboots):
    for step in itertools.count(1):
        schedule = schedules.Schedule(0)
        schedule.crashes_are_reboots, schedule.kernels_are_whole = reboots, not reboots
        host = schedule[victim]
        host.crash_at = host.steps + step
        schedule.submit("a", "1", "abc", "tcp")
        schedule.later(0.1, schedule.submit, "a", "1", "abdc", "udp")
        schedule.later(0.5, schedule.submit, "a", "1")
        schedule.later(0.6, schedule.submit, "a", "1", "abc", "icmp")
        schedule.run(0.9)
        has_crashed = host.life > 0
        schedule.calm()
        if not has_crashed:
            break
    assert step > 15


def newest_generation(self, service, wanted):
    return wanted[-1].stamp if wanted else 0


@pytest.mark.parametrize(
    ("place", "name", "fault", "finding"),
    [
        (reconciler.Reconciler, "_entry", newest_generation, "before the commit"),
        (commit, "_abort_strays", lambda *_: None, "never settles"),
        pytest.param(
            participant, "_release", lambda *_: None, "never settles", marks=pytest.mark.long
        ),
    ],
    ids=["opens before the commit", "never answers a doubt", "ignores an abort"],
)
def test_a_fault_put_in_on_purpose_is_caught(monkeypatch, place, name, fault, finding):
    monkeypatch.setattr(place, name, fault)
    monkeypatch.setattr(schedules, "MAX_CALM", 15)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(200):
            schedules.run(seed)


@pytest.mark.parametrize("first", [60, pytest.param(120, marks=pytest.mark.long)])
def test_replicas_end_with_the_highest_terms_generation(first):
    runs = (replica_schedules.run(seed).reached for seed in range(first, first + 60))
    cases = {"carries", "left out", "lower term", "discarded", "changed after a promotion"}
    cases |= {"could take over"}
    assert sum(runs, Counter()).keys() >= cases, "the schedules must reach every case"


def without_term(key, live, fault, term, entry=digests._entry):
    return entry(key, live, fault, None)


@pytest.mark.parametrize(
    ("seed", "fault", "finding"),
    [
        (377, (commit, "still_late", lambda *_: ()), "lacks an acknowledged change"),
        (2814, (absence, "former_heads", lambda _: ()), "lacks an acknowledged change"),
        (351, (digests, "_entry", without_term), "in an earlier term"),
        (119, (recovery, "_stands", lambda *_: True), "recover fails"),
        (2415, (terms, "is_credible", lambda *_: False), "recover fails"),
        (1022, (promotion, "_is_joining", lambda *_: False), "never settles"),
        (10026, (promotion, "_is_joining", lambda *_: False), "never settles"),
    ],
    ids=[
        "a repeated request names who is late",
        "a promoted replica tells the former heads",
        "a lost store learns of the term",
        "a recovery passes over what its term has discarded",
        "a wiped head learns of its successor",
        "a replica that was about to join deletes nothing",
        "nor does one whose first set-up was refused",
    ],
)
def test_rare_schedules_with_replicas(monkeypatch, seed, fault, finding):
    monkeypatch.setattr(schedules, "MAX_CALM", 25)
    # Messages about history would draw on the seed, and so make another schedule of it.
    monkeypatch.setattr(History, "follow", lambda *_: None)
    monkeypatch.setattr(replica_schedules.ReplicaSchedule, "check_history", lambda _: None)
    # None of these may need an operator's promotion.
    monkeypatch.setattr(replica_schedules.ReplicaSchedule, "ask", schedules.Schedule.ask)
    replica_schedules.run(seed)
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError, match=finding):
        replica_schedules.run(seed)


def test_a_head_may_fail_over_by_an_update_while_a_replica_cannot_be_loaded():
    assert replica_schedules.run(21031).has_late_replica


@pytest.mark.parametrize("seed", [29609, 40296], ids=["set up again", "dies in a new term"])
def test_a_head_may_crash_before_it_replies(seed):
    assert replica_schedules.run(seed).history


def but_deletions(record, term, discards=terms.discards):
    return tuple(each for each in discards(record, term) if not each.is_deletion)


def any_term(self, sender, key, term, is_current=dispatch.Dispatcher._is_current):
    was_head = sender.name == key.head and not term
    return is_current(self, sender, key, term) or (was_head and not self._leads(self.me, key))


@pytest.mark.long
@pytest.mark.parametrize(
    ("place", "name", "fault", "finding"),
    [
        (survey._Survey, "_ask_for_paths", lambda self: self._end(self._result()), "was left out"),
        (commit, "late", lambda *_: (), "lacks an acknowledged change"),
        (absence, "rival", lambda *_: "", "could take over"),
        (absence, "exposed", lambda *_, **__: set(), "lacks an acknowledged change"),
        (refresh.Refresher, "_has_other_replicas", lambda *_: False, "never settles"),
        (dispatch.Dispatcher, "_is_current", any_term, "obeyed a lower term"),
        (commit, "_outrank", lambda *_: None, "never settles"),
        (terms, "discards", lambda *_: (), "no event names"),
        (terms, "discards", but_deletions, "no event names the deletion"),
    ],
    ids=[
        "skips any replica",
        "vouches for every head",
        "skips a pair's standby",
        "replies while the old route is whole",
        "forgets a replica",
        "obeys any term",
        "ranks stamps above terms",
        "discards in silence",
        "discards a deletion in silence",
    ],
)
def test_a_fault_put_into_replicas_is_caught(monkeypatch, place, name, fault, finding):
    monkeypatch.setattr(place, name, fault)
    monkeypatch.setattr(schedules, "MAX_CALM", 40)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(500):
            replica_schedules.run(seed)


@pytest.mark.parametrize("seed", [15947, 17181], ids=["a full disk", "a number that recurs"])
def test_a_replica_fetches_history_again_after(seed):
    assert replica_schedules.run(seed).history


def test_a_recovery_says_what_to_do_if_the_service_runs_without_its_coordinator():
    assert replica_schedules.run(17595).reached["advised"]
