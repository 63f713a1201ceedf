"""Changes to a service whose replicas are loaded in advance, one case at a time."""

import itertools

import pytest
from msgspec.structs import replace

from flowsig.client import applying
from flowsig.nslp import nni, uni
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import Outcome, State
from signald.uni.event_log import EventLog
from tests.signald.simulation import REFUSED_RULE, Domain

KEY = ServiceKey("a", "t", "1", "f")
STAGES = "ae bd cf"
_ids = map(str, itertools.count())


def names():
    return {"service": "1", "tenant": "t", "flow": "f", "head": "192.0.2.1", "id": next(_ids)}


def setup(domain, rule="udp", stages=STAGES):
    return uni.SetupRequest(**names(), fpr=domain.fpr(stages, rule))


def started(stages=STAGES, replicating="abcdef", **more):
    domain = Domain(names="abcdef", replicating=replicating, **more)
    assert domain.ask("a", setup(domain, "tcp", stages)).ok
    domain.run(1)
    return domain


def rules(domain):
    """For each platform that has the service, the rules of all its generations."""
    held = {name: host.kernel.shares.get(KEY, {}).values() for name, host in domain.hosts.items()}
    return {name: " ".join(e.fpro.pms[0].config for e in own) for name, own in held.items() if own}


def shown(domain, name="a"):
    return domain.ask(name, uni.ShowRequest(id="s", service="1")).services[0]


def die(domain, name):
    domain.cut.add(name)
    domain.isolate(name)


def mend(domain):
    domain.cut.clear()
    domain.blocked.clear()


@pytest.mark.parametrize("stages", [STAGES, "ae"])
def test_a_set_up_is_answered_once_every_head_has_opened_it(stages):
    domain = Domain(names="abcdef", replicating="abcdef")
    assert domain.ask("a", setup(domain, stages=stages)).pending == ()
    assert domain["e"].kernel.active[KEY] == domain["e"].disk.records[KEY].live


@pytest.mark.parametrize("name", "ebdcf")
def test_a_dead_replica_is_left_out_and_gets_the_service_when_it_is_back(name):
    domain = started()
    die(domain, name)
    reply = domain.ask("a", setup(domain))
    assert (reply.outcome, [e.platform for e in reply.remarks]) == (Outcome.DONE, [name])
    domain.run(40)
    assert rules(domain) == dict.fromkeys("abcdef", "udp") | {name: "tcp"}
    assert shown(domain).state is State.DEGRADED
    mend(domain)
    domain.run(5)
    assert rules(domain) == dict.fromkeys("abcdef", "udp")
    assert (shown(domain).state, shown(domain).generation) == (State.ACTIVE, 2)


@pytest.mark.parametrize(
    ("stages", "cut", "silent"),
    [(STAGES, "", "b"), (STAGES, "b", "d"), ("a bD c", "", "d"), (STAGES, "a", "e")],
    ids=["the first", "a standby that took over", "an active one", "unknown to the head"],
)
def test_a_silent_replica_that_carries_traffic_stops_an_update(stages, cut, silent):
    domain = started(stages)
    domain.cut |= set(cut)
    domain.isolate(silent)
    reply = domain.ask("a", setup(domain, stages=stages))
    assert (reply.outcome, reply.platform) == (Outcome.REFUSED, silent)
    assert reply.cause.startswith("it carries traffic, and so cannot be left out: ")
    assert set(rules(domain).values()) == {"tcp"}


def test_a_head_that_is_cut_off_from_everything_leaves_nobody_out():
    domain = started("ae")
    die(domain, "a")
    reply = domain.ask("a", setup(domain, stages="ae"))
    assert reply.platform == "e" and reply.cause.startswith("it may carry traffic")


@pytest.mark.parametrize(("stages", "silent"), [("ae", "e"), ("ae cf", "ef")])
def test_replicas_that_make_a_whole_path_are_left_out_only_on_an_administrators_word(
    stages, silent
):
    domain = started(stages)
    for _ in range(2):
        domain.isolate(silent)
        reply = domain.ask("a", setup(domain, "icmp", stages))
        assert reply.platform == "e" and reply.cause.startswith("it could take over")
        assert domain.ask("a", uni.ForgetRequest(id="f", platform="e")).outcome is Outcome.DONE
        assert "e" in domain.ask("a", setup(domain, "icmp", stages)).pending
        mend(domain)
        domain.run(10)
        assert domain.ask("a", setup(domain, "udp", stages)).pending == ()
        domain.run(1)
        assert set(rules(domain).values()) == {"udp"}


def test_a_silent_standby_that_is_taken_out_of_a_pair_is_named_as_pending():
    domain = started("ae")
    die(domain, "e")
    assert domain.ask("a", setup(domain, stages="a")).pending == ("e",)


def test_a_head_that_was_called_dead_is_named_in_each_reply_until_it_is_heard():
    domain = started("ae")
    die(domain, "a")
    domain.run(3)
    assert domain.ask("e", uni.PromoteRequest(id="p", timeout_ms=1000)).ok
    for stages in ("ae b", "ae bc", "ae c"):
        assert "a" in domain.ask("e", setup(domain, stages=stages)).pending
        domain.run(1)


def test_a_head_that_may_keep_a_whole_path_is_named_in_later_replies_too():
    domain = started("ae bc")
    domain.cut.add("e")
    domain.isolate("ec")
    domain.run(3)
    for rule in ("udp", "icmp"):
        assert "e" in domain.ask("a", setup(domain, rule, "ae b")).pending
        domain.run(1)


def test_a_repeated_request_does_not_vouch_for_a_head_that_has_not_switched():
    domain = started("a bd c")
    kernel = domain["a"].kernel
    apply, refusal = kernel.apply, api.Reply(False, cause="flowstream is not running")
    kernel.apply = lambda ask, at: refusal if isinstance(ask, api.Activate) else apply(ask, at)
    replies = [domain.ask("a", setup(domain, stages="a bd c")) for _ in range(2)]
    assert [(each.outcome, each.pending) for each in replies] == [
        (Outcome.DONE, ("a",)),
        (Outcome.UNCHANGED, ("a",)),
    ]


def test_a_term_that_is_begun_again_from_a_backup_names_what_it_discards():
    domain = started("ae b")
    backup = domain["e"].disk.copy()
    assert domain.ask("a", setup(domain, stages="ae b")).ok
    die(domain, "a")
    domain.run(3)
    assert domain.ask("e", uni.PromoteRequest(id="p", timeout_ms=1000)).ok
    domain.run(1)
    domain.isolate("e")
    domain["e"].crash(reboot=True)
    domain["e"].lose_store(backup)
    domain.run(3)
    assert domain.ask("e", uni.PromoteRequest(id="q", timeout_ms=1000)).ok
    mend(domain)
    domain.run(10)
    assert len({domain[each].node.services[KEY].record.term for each in "aeb"}) == 1
    assert any("generation 2, made at a" in each[3] for each in domain.events)


def test_a_reply_waits_until_a_head_that_was_left_out_has_no_path():
    domain = started()
    die(domain, "e")
    assert domain.ask("a", setup(domain)).pending == ()
    held = rules(domain)
    assert any(held[one] == held[other] == "udp" for one, other in ("bd", "cf"))


def test_a_head_that_is_lost_after_its_vote_is_named_as_pending():
    domain = started()

    def written(host, records):
        if host.name == "a" and not domain.blocked:
            domain.isolate("e")
            host.node.peers.lost(domain["e"].platform, "closed")

    domain.written = written
    assert domain.ask("a", setup(domain)).pending == ("e",)


def test_a_head_with_an_old_store_does_not_go_back_to_the_old_rules():
    domain = started()
    backup = domain["e"].disk.copy()
    assert domain.ask("a", setup(domain)).ok
    domain.isolate("e")
    domain["e"].crash()
    domain["e"].lose_store(backup)
    domain.run(2)
    assert domain["e"].kernel.active[KEY] == domain["a"].kernel.active[KEY]


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_returning_replica_joins_only_once_it_has_dropped_the_old_generation(is_updated):
    domain = started()
    die(domain, "b")
    assert domain.ask("a", setup(domain)).ok
    deliver = domain.deliver
    domain.deliver = lambda host, sender, message: (
        None
        if (host.name, type(message)) == ("b", nni.Decision)
        else deliver(host, sender, message)
    )
    mend(domain)
    domain.run(5)
    if is_updated:
        assert domain.ask("a", setup(domain, "icmp")).remarks[0].platform == "b"
    assert rules(domain)["b"] == "tcp"
    domain.deliver = deliver
    domain.run(20)
    assert rules(domain)["b"] == rules(domain)["a"]


def test_a_returning_replica_that_refuses_keeps_no_other_out():
    domain = started()
    for name in "df":
        die(domain, name)
    assert domain.ask("a", setup(domain, REFUSED_RULE + "d")).ok
    domain.run(5)
    mend(domain)
    domain.run(10)
    assert rules(domain) == dict.fromkeys("abcef", REFUSED_RULE + "d")
    assert shown(domain).cause.endswith("it cannot be given it: d: not here")


def test_a_deletion_reaches_a_replica_that_was_left_out():
    domain = started()
    die(domain, "d")
    assert domain.ask("a", setup(domain)).ok
    assert domain.ask("a", uni.DeleteRequest(**names())).pending == ("d",)
    mend(domain)
    domain.run(5)
    assert rules(domain) == {}


def test_standbys_are_loaded_for_as_long_as_the_whole_route_can():
    domain = started("a bd c", replicating="abc")
    for replicating, holders in (("abc", "abc"), ("abcd", "abcd"), ("abc", "abc")):
        domain.replicating = set(replicating)
        domain.run(20)
        assert rules(domain) == dict.fromkeys(holders, "tcp")
    assert shown(domain).generation == 1


def test_a_standby_that_cannot_replicate_and_was_out_of_reach_still_takes_over():
    domain = Domain(replicating="abc")
    domain.isolate("d")
    assert domain.ask("a", setup(domain, stages="a bd c")).ok
    mend(domain)
    domain.run(20)
    die(domain, "b")
    domain.run(10)
    assert rules(domain)["d"] == "udp"


def test_a_notify_goes_round_a_dead_replica():
    domain = started()
    die(domain, "b")
    domain.run(5)
    reply = domain.ask("a", uni.NotifyRequest(**names(), text="hello"))
    assert [each.platform for each in reply.remarks] == ["a", "d", "c"]


@pytest.mark.parametrize(
    ("name", "cut", "path"), [("a", "b", "a > d > c"), ("e", "a", "e > b > c")]
)
def test_a_change_of_the_path_is_an_event_at_the_heads(name, cut, path):
    domain = started()
    events = EventLog(domain[name].node)
    events.review()
    domain.cut.add(cut)
    for _ in range(2):
        domain.run(1)
        events.review()
    told = events.answer(uni.EventsRequest(), "t").events
    assert [(e.kind, e.platform, e.text) for e in told] == [("failover", cut, f"it runs on {path}")]


def asked_of(domain, request):
    """Returns the reply, and the platform and PM that each question went to."""
    domain.sent.clear()
    reply = domain.ask("a", request)
    sent = ((to, e) for _, to, e in domain.sent if isinstance(e, nni.Inspect))
    return reply, [(to, each.pm) for to, each in sent if each.pm]


@pytest.mark.parametrize(("cut", "pm", "at"), [("", "b", "b"), ("b", "b", "d"), ("", "d", "d")])
def test_a_read_and_a_capture_go_to_the_replica_that_carries_traffic(cut, pm, at):
    domain = started()
    domain.cut |= set(cut)
    fields = {"id": "r", "service": "1", "pm": f"{pm}.wall"}
    for request in (uni.ReadRequest(**fields, handler="config"), uni.CaptureRequest(**fields)):
        reply, asked = asked_of(domain, request)
        assert (reply.outcome, asked) == (Outcome.DONE, [(at, f"{at}.wall")])


def test_a_read_of_active_replicas_says_that_it_is_a_part():
    domain = started("a bD c")
    reply = domain.ask("a", uni.ReadRequest(id="r", service="1", pm="b.wall", handler="config"))
    assert reply.remarks[0].text.endswith("traffic also goes through d")


def write(handler, value=""):
    return uni.WriteRequest(id=next(_ids), service="1", pm="b.wall", handler=handler, value=value)


def test_a_write_of_state_goes_to_all_and_needs_those_that_carry_traffic():
    domain = Domain(replicating="abcd")
    fpr = domain.fpr("a bd c")

    def caching(fpro):
        return replace(fpro, pms=(replace(fpro.pms[0], type="FlowCache", config=""),))

    standbys = (replace(fpr.standbys[0], fpro=caching(fpr.standbys[0].fpro)),)
    fpr = replace(fpr.with_fpro(1, caching(fpr.fpros[1])), standbys=standbys)
    assert domain.ask("a", uni.SetupRequest(**names(), fpr=fpr)).ok
    reply, asked = asked_of(domain, write("flush"))
    assert (reply.outcome, asked) == (Outcome.DONE, [("b", "b.wall"), ("d", "d.wall")])
    domain.isolate("d")
    reply = domain.ask("a", write("flush"))
    assert (reply.outcome, [each.platform for each in reply.remarks]) == (Outcome.DONE, ["d"])
    domain.cut.add("b")
    reply = domain.ask("a", write("flush"))
    assert (reply.outcome, reply.platform) == (Outcome.UNKNOWN, "d")


def test_a_write_of_the_configuration_changes_every_twin():
    domain = started("a bDe c")
    assert domain.ask("a", write("config", "udp")).ok
    domain.run(1)
    assert rules(domain) == dict.fromkeys("ac", "tcp") | dict.fromkeys("bde", "udp")


@pytest.mark.parametrize(("replicating", "first"), [("abcd", "d"), ("", "b")])
def test_a_file_may_swap_replicas_that_are_loaded(replicating, first):
    domain = started("a bd c", replicating)
    change = applying.change(setup(domain, "tcp", "a db c"), [shown(domain)])
    assert change.request.fpr.fpros[1].platform.name == first
