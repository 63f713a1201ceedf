"""A replica of a dead head takes its services over, and the old head undoes nothing."""

import pytest

from flowsig.client import applying
from flowsig.nslp import nni, uni
from flowsig.nslp.model import Term
from flowsig.nslp.uni import Outcome, State
from flowsig.runtime.settings import Settings, SignaldSection
from signald.protocol.policy import Policy
from tests.signald.simulation import Domain
from tests.signald.test_replicas import KEY, die, mend, names, rules, setup, shown, started

ALL = "abcdef"


def promote(domain, name="e", tenant=None, **fields):
    return domain.ask(name, uni.PromoteRequest(id="p", **fields), tenant)


def promoted(**more):
    domain = started(**more)
    die(domain, "a")
    assert promote(domain).outcome is Outcome.DONE
    domain.run(0.2)
    return domain


def discards(domain, name):
    return [e[3] for e in domain.events if e[:2] == (name, "discarded")]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("e", {}, "a still answers"),
        ("b", {}, "no replica of any head"),
        ("e", {"platform": "b"}, "no replica of b"),
        ("e", {"tenant": "t"}, "only an administrator"),
    ],
)
def test_a_promotion_is_refused(name, fields, cause):
    domain = started()
    reply = promote(domain, name, **fields)
    assert reply.outcome is Outcome.REFUSED and cause in reply.cause
    assert domain.ask("a", setup(domain)).ok


def test_an_update_goes_through_and_the_old_head_becomes_a_replica():
    domain = promoted()
    assert promote(domain).outcome is Outcome.UNCHANGED
    assert domain.ask("e", setup(domain)).generation == 2
    for name in "ae":
        domain[name].crash(reboot=True)
    domain.run(3)
    mend(domain)
    domain.run(10)
    assert rules(domain) == dict.fromkeys(ALL, "udp")
    info = shown(domain, "e")
    assert (info.key, info.state, info.pending, len(info.shares)) == (KEY, State.ACTIVE, (), 6)
    reply = domain.ask("a", setup(domain, "icmp"))
    assert (reply.outcome, reply.coordinator) == (Outcome.REFUSED, domain["e"].platform)
    assert discards(domain, "e") == []


def test_it_takes_a_decision_that_only_others_have_heard():
    domain = started()
    domain.written = lambda host, records: domain.blocked.add(("a", "e"))
    assert domain.ask("a", setup(domain)).pending == ("e",)
    die(domain, "a")
    assert promote(domain).ok
    domain.run(1)
    assert rules(domain)["e"] == "udp"


def test_it_does_not_take_what_was_refused():
    domain = started()
    domain.watch = lambda request: hasattr(request, "share") and domain.isolate("a")
    assert domain.ask("a", setup(domain)).outcome is Outcome.REFUSED
    assert rules(domain)["e"] == "tcp udp"
    assert "was under way, and is dropped" in promote(domain).remarks[1].text
    domain.run(1)
    assert rules(domain) == dict.fromkeys(ALL, "tcp")


def test_a_replica_that_was_left_out_is_not_promoted():
    domain = started()
    die(domain, "e")
    assert domain.ask("a", setup(domain)).ok
    mend(domain)
    die(domain, "a")
    assert "was left out" in promote(domain).cause


def test_after_a_split_brain_the_higher_term_holds_and_events_name_the_rest():
    domain = started("ae")
    domain.isolate("a")
    domain["a"].clock_offset = 10**10
    assert promote(domain).ok
    assert domain.ask("a", uni.ForgetRequest(id="f", platform="e")).ok
    for rule in ("udp", "icmp"):
        assert domain.ask("a", setup(domain, rule, "ae")).ok
    assert domain.ask("a", uni.DeleteRequest(**names())).ok
    mend(domain)
    domain.run(10)
    assert rules(domain) == {"a": "tcp", "e": "tcp"}
    lost = ["generation 2", "generation 3", "the deletion"]
    for name in "ae":
        assert [each.split(",")[0] for each in discards(domain, name)] == lost


def test_an_old_head_that_reaches_only_the_middle_learns_of_the_term_there():
    domain = promoted()
    domain.blocked = {("a", "e"), ("e", "a")}
    domain.cut = {"e"}
    reply = domain.ask("a", setup(domain))
    assert reply.outcome is Outcome.REFUSED
    domain.run(5)
    assert shown(domain).coordinator.name == "e"
    assert set(rules(domain).values()) == {"tcp"}


def test_the_old_head_can_be_dropped_from_the_route_and_the_service_deleted():
    domain = promoted()
    request = setup(domain, "udp", "e bd cf")
    change = applying.change(request, [shown(domain, "e")])
    assert domain.ask("e", change.request).replaced == 1
    assert shown(domain, "e").key == KEY
    assert domain.ask("e", uni.DeleteRequest(**names() | {"head": "192.0.2.5"})).ok
    mend(domain)
    domain.run(10)
    assert rules(domain) == {}


def test_the_first_head_can_be_promoted_in_turn():
    domain = promoted()
    mend(domain)
    domain.run(5)
    assert "e still answers" in promote(domain, "a").cause
    die(domain, "e")
    assert promote(domain, "a").ok
    assert domain.ask("a", setup(domain)).ok
    mend(domain)
    domain.run(10)
    assert rules(domain) == dict.fromkeys(ALL, "udp")


def test_a_promoted_replica_recovers_its_store():
    domain = promoted()
    mend(domain)
    domain.run(5)
    domain["e"].crash(reboot=True)
    domain["e"].lose_store()
    domain.run(5)
    assert domain.ask("e", uni.RecoverRequest(id="r")).ok
    domain.run(5)
    assert (shown(domain, "e").state, rules(domain)) == (State.ACTIVE, dict.fromkeys(ALL, "tcp"))


def test_a_platform_that_is_no_replica_of_the_head_cannot_take_over():
    domain = started()
    term, stamp = Term(1, domain["b"].platform), domain["a"].microseconds()
    for name in "ace":
        domain["b"].send(domain[name].platform, nni.Decision(KEY, stamp, 0, stamp, term=term))
        domain["b"].send(domain[name].platform, nni.Superseded(KEY, term))
    domain.run(1)
    assert rules(domain) == dict.fromkeys(ALL, "tcp")
    assert domain.ask("a", setup(domain)).ok


def test_a_promoted_replica_needs_its_own_place_among_the_admin_heads():
    settings = Settings(signald=SignaldSection(admin_heads=("a",)))
    domain = promoted(options=lambda: {"policy": Policy(settings)})
    assert "e may not speak for an administrator" in domain.ask("e", setup(domain)).cause


def test_a_broker_promotes_no_replica_that_is_cut_off_from_a_living_one():
    domain = Domain(names="abe", replicating="abe")
    domain.run(0.6)
    assert domain.ask("a", setup(domain, stages="abe")).ok
    domain.run(0.5)
    die(domain, "a")
    domain.isolate("b")
    assert "b is a replica of the head too" in promote(domain, alive=("b", "e")).cause
    assert promote(domain, alive=("e",)).outcome is Outcome.DONE
