"""History, rollback, unconfirmed changes and dry runs, in the simulation."""

import pytest
from msgspec.structs import asdict, replace

from flowsig.nslp import nni, uni
from flowsig.nslp.uni import Outcome, State
from tests.signald.simulation import REFUSED_RULE, Domain
from tests.signald.test_promotion import promote
from tests.signald.test_replicas import KEY, die, mend, names, rules, setup, shown, started

PLAIN = "a b c"


def ask(domain, kind, name="a", tenant=None, **fields):
    return domain.ask(name, kind(id=names()["id"], service="1", **fields), tenant)


def past(domain, name="a"):
    revisions = ask(domain, uni.HistoryRequest, name).revisions
    return [(e.generation, e.fpr.fpros[0].pms[0].config if e.fpr else "deleted") for e in revisions]


def tentative(domain, stages=PLAIN, seconds=5):
    return replace(setup(domain, "udp", stages), confirm_seconds=seconds)


def test_a_rollback_is_a_new_generation_and_undoes_a_deletion():
    domain = started(PLAIN)
    assert "no earlier generation" in ask(domain, uni.RollbackRequest).cause
    for rule in ("udp", REFUSED_RULE + "c", "icmp"):
        domain.ask("a", setup(domain, rule, PLAIN))
    assert ask(domain, uni.RollbackRequest, generation=1).generation == 4
    assert ask(domain, uni.RollbackRequest, generation=4).outcome is Outcome.UNCHANGED
    assert "it has 1, 2, 3, 4" in ask(domain, uni.RollbackRequest, generation=9).cause
    assert domain.ask("a", uni.DeleteRequest(**names())).ok
    domain["a"].crash(reboot=True)
    domain.run(2)
    assert ask(domain, uni.RollbackRequest).generation == 5
    assert past(domain) == [
        (1, "tcp"),
        (2, "udp"),
        (3, "icmp"),
        (4, "tcp"),
        (4, "deleted"),
        (5, "tcp"),
    ]
    assert rules(domain) == dict.fromkeys("abc", "tcp")


@pytest.mark.parametrize("kind", [uni.HistoryRequest, uni.RollbackRequest, uni.ConfirmRequest])
def test_only_its_head_tells_and_only_its_own_tenant(kind):
    domain = started(PLAIN)
    assert ask(domain, kind, tenant="other").cause == "there is no service 1"
    assert "ask its head, a" in ask(domain, kind, "b").cause
    domain.sent.clear()
    domain["a"].node.dispatcher.receive(domain["b"].platform, nni.HistoryFetch(1, KEY))
    domain.run(0.1)
    assert not any(isinstance(each, nni.HistoryPage) for *_, each in domain.sent)


def test_a_replica_that_joins_late_has_the_whole_history_when_the_head_dies():
    domain = started(PLAIN)
    for rule, stages in (("udp", PLAIN), ("icmp", "ae b c"), ("port 1", "ae b c")):
        assert domain.ask("a", setup(domain, rule, stages)).ok
    whole = past(domain)
    domain.run(1)
    die(domain, "a")
    assert past(domain, "e") == whole and len(whole) == 4
    assert "promote" in ask(domain, uni.RollbackRequest, "e").cause
    assert promote(domain).ok
    assert ask(domain, uni.RollbackRequest, "e", generation=3).generation == 5
    domain.run(1)
    assert rules(domain)["c"] == "icmp"
    mend(domain)
    domain.run(20)
    assert past(domain) == past(domain, "e") == [*whole, (5, "icmp")]


def test_a_head_that_lost_its_store_gets_the_history_back():
    domain = started()
    assert domain.ask("a", setup(domain)).ok
    domain.run(1)
    domain["a"].crash()
    domain["a"].lose_store()
    domain.run(3)
    assert past(domain) == [(1, "tcp"), (2, "udp")]


@pytest.mark.parametrize("step", range(1, 25))
@pytest.mark.parametrize("is_reboot", [False, True])
def test_no_crash_of_the_head_keeps_an_unconfirmed_change(step, is_reboot):
    for delay in (0, 4.999):
        domain = started(PLAIN)
        domain.crashes_are_reboots, head = is_reboot, domain["a"]
        domain.later(delay, lambda head=head: setattr(head, "crash_at", head.steps + step))
        domain.run(0.0001)
        head.request(tentative(domain), lambda _: None)
        domain.run(20)
        assert rules(domain) == dict.fromkeys("abc", "tcp")
        assert (shown(domain).unconfirmed, shown(domain).state) == (None, State.ACTIVE)


def test_it_waits_its_time_and_no_longer_if_the_clock_is_set_back():
    domain = started(PLAIN)
    assert domain.ask("a", tentative(domain)).unconfirmed.back_to == 1
    domain["a"].clock_offset = -(10**10)
    domain["a"].crash()
    domain.run(4.5)
    assert rules(domain)["a"] == "udp"
    domain.run(3)
    assert rules(domain)["a"] == "tcp"
    assert "too late" in ask(domain, uni.ConfirmRequest).cause


@pytest.mark.parametrize("at", [1, 4.99, 4.995, 4.998, 5, 5.002, 5.01])
def test_a_confirmation_either_holds_or_fails(at):
    domain = started(PLAIN)
    began = domain.network.now
    assert domain.ask("a", tentative(domain)).ok
    domain.run(began + at - domain.network.now)
    is_confirmed = ask(domain, uni.ConfirmRequest).ok
    domain.run(20)
    assert rules(domain) == dict.fromkeys("abc", "udp" if is_confirmed else "tcp")
    assert is_confirmed if at == 1 else not (is_confirmed and at == 5.01)
    assert shown(domain).generation == 3 - is_confirmed


def test_a_first_set_up_goes_back_by_a_deletion():
    domain = Domain()
    assert domain.ask("a", tentative(domain)).ok
    assert "not confirmed yet" in domain.ask("a", setup(domain, "icmp", PLAIN)).cause
    domain.run(6)
    assert (rules(domain), past(domain)) == ({}, [(1, "udp"), (1, "deleted")])


def test_it_goes_back_once_the_route_answers_and_is_degraded_until_then():
    domain = started(PLAIN)
    assert domain.ask("a", tentative(domain)).ok
    domain.isolate("c")
    domain.run(30)
    assert "not confirmed, and cannot go back yet" in shown(domain).cause
    mend(domain)
    domain.run(30)
    assert (rules(domain), shown(domain).cause) == (dict.fromkeys("abc", "tcp"), "")


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_a_promoted_replica_keeps_the_deadline_or_the_confirmation(is_confirmed):
    domain = started()
    assert domain.ask("a", tentative(domain, "ae bd cf", 20)).ok
    assert not is_confirmed or ask(domain, uni.ConfirmRequest).ok
    die(domain, "a")
    assert promote(domain).ok
    domain.run(40)
    assert rules(domain)["e"] == rules(domain)["c"] == ("udp" if is_confirmed else "tcp")


def test_a_dry_run_writes_and_loads_nothing_and_names_a_dead_platform():
    domain = started(PLAIN)
    request = uni.PlanRequest(**asdict(setup(domain, "udp", "a d c")))
    domain.written = domain.watch = lambda *seen: noticed.extend(seen[-1:])
    noticed = []
    assert domain.ask("a", request).generation == 2
    domain.run(1)
    assert {type(each).__name__ for each in noticed} == {"Health"}
    assert KEY not in domain["d"].node.services
    domain.isolate("d")
    assert domain.ask("a", request).platform == "d"


def test_the_first_platform_that_refuses_is_named():
    for seed in range(20):
        domain = Domain(seed)
        for name in "bcd":
            domain[name].controller = -1
        domain.run(1)
        assert domain.ask("a", setup(domain, stages="a b c d")).platform == "b"
