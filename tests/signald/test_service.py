"""The protocol, one case at a time. test_schedules.py throws them all at it together."""

import itertools

import pytest
from msgspec.structs import replace

from flowsig.nslp import nni, uni
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind, Platform, ServiceKey, Standby
from flowsig.nslp.uni import Outcome, State
from flowsig.runtime.settings import DnsSection, Settings
from signald.protocol.core.events import Asked, Heard
from signald.protocol.core.state import Phase
from signald.protocol.policy import Policy
from signald.service import Refusal, ServiceMachine
from signald.uni.event_log import EventLog
from tests.routes import chain
from tests.signald.simulation import REFUSED_RULE, Domain

KEY = ServiceKey("a", "t", "1", "f")
_ids = map(str, itertools.count())


@pytest.fixture
def domain():
    return Domain()


def names(**more):
    fields = {"service": "1", "tenant": "t", "flow": "f", "head": "192.0.2.1", "id": next(_ids)}
    return fields | more


def setup(domain, route="abc", rule="udp port 9", **more):
    return uni.SetupRequest(**names(**more), fpr=chain(domain.route(route), rule))


def holders(domain):
    return "".join(
        name * len(host.kernel.shares.get(KEY, ())) for name, host in domain.hosts.items()
    )


def listed(domain, name="a", tenant=None):
    return domain.ask(name, uni.ListRequest(id="l"), tenant).services


def test_a_first_set_up_is_answered_after_one_round_trip(domain):
    reply = domain.ask("a", setup(domain))
    assert (reply.outcome, reply.generation, holders(domain)) == (Outcome.DONE, 1, "abc")
    assert KEY in domain["a"].kernel.active
    assert KEY in domain["c"].kernel.active
    assert domain["a"].disk.records[KEY].live
    first_four = [(sender, to, type(message)) for sender, to, message in domain.sent[:4]]
    assert first_four[:2] == [("a", "b", nni.Prepare), ("a", "c", nni.Prepare)]
    assert set(first_four[2:]) == {("b", "a", nni.Vote), ("c", "a", nni.Vote)}


@pytest.mark.parametrize("outdated", ["b", "c", "d", "bc", "bd", "cd", "bcd"])
def test_a_route_with_the_last_release_is_changed_without_a_wait(domain, outdated):
    for name in outdated:
        domain[name].is_outdated = True
    for rule in ("udp port 9", "udp port 10"):
        assert domain.ask("a", setup(domain, "abcd", rule, timeout_ms=500)).ok
        domain.run(1)
        assert holders(domain) == "abcd"
    reply = domain.ask("a", setup(domain, "abcd", REFUSED_RULE + "d"))
    assert (reply.platform, reply.cause) == ("d", "not here")
    reply = domain.ask("a", setup(domain, "abcd", "allow tcp"))
    assert reply.platform == outdated[0] and "upgrade it first" in reply.cause
    domain.run(1)
    assert holders(domain) == "abcd"


def test_the_same_request_again_changes_nothing(domain):
    domain.ask("a", setup(domain))
    before = dict(domain["b"].kernel.shares[KEY])
    reply = domain.ask("a", setup(domain))
    assert (reply.outcome, reply.generation) == (Outcome.UNCHANGED, 1)
    assert domain["b"].kernel.shares[KEY] == before


def test_an_update_keeps_the_old_generation_until_it_has_drained(domain):
    domain.ask("a", setup(domain))
    assert domain.ask("a", setup(domain, "adc")).generation == 2
    assert holders(domain) == "aabccd"
    assert domain["a"].kernel.active[KEY] == domain["c"].kernel.active[KEY]
    domain.run(1)
    assert holders(domain) == "acd"
    assert listed(domain)[0].pending == ()


@pytest.mark.parametrize("refuser", "abc")
def test_a_refusal_names_the_platform_and_leaves_nothing(domain, refuser):
    reply = domain.ask("a", setup(domain, rule=REFUSED_RULE + refuser))
    assert (reply.outcome, reply.platform, reply.cause) == (Outcome.REFUSED, refuser, "not here")
    assert holders(domain) == ""
    assert listed(domain) == ()


def test_a_refused_update_leaves_the_old_service(domain):
    domain.ask("a", setup(domain))
    stamp = domain["a"].kernel.active[KEY]
    assert not domain.ask("a", setup(domain, rule=REFUSED_RULE + "b")).ok
    assert holders(domain) == "abc"
    assert domain["a"].kernel.active[KEY] == domain["c"].kernel.active[KEY] == stamp


@pytest.mark.parametrize("timeout_ms", [300, 60_000])
@pytest.mark.parametrize("silent", "bc")
def test_a_silent_platform_is_named_within_the_timeout(domain, silent, timeout_ms):
    domain[silent].crash(down_for=100)
    reply = domain.ask("a", setup(domain, timeout_ms=timeout_ms))
    assert (reply.outcome, reply.platform) == (Outcome.REFUSED, silent)
    assert holders(domain) == ""


def test_a_platform_under_another_name_is_not_used(domain):
    route = [*domain.route("ab"), replace(domain["c"].platform, name="x")]
    reply = domain.ask("a", uni.SetupRequest(**names(), fpr=chain(route)))
    assert reply.platform == "x"
    assert holders(domain) == ""


def test_a_mistyped_address_degrades_no_other_service(domain):
    domain.ask("a", setup(domain))
    route = [domain["a"].platform, Platform("b", "192.0.2.99", 50002)]
    assert not domain.ask("a", uni.SetupRequest(**names(service="2"), fpr=chain(route))).ok
    assert [each.state for each in listed(domain)] == [State.ACTIVE]


def test_a_tunnel_id_that_is_taken_is_drawn_again(domain):
    kernel, refused = domain["c"].kernel, []
    apply = kernel.apply

    def refuse_once(request, instance):
        if isinstance(request, api.Prepare) and not refused:
            refused.append(request.share.tunnels)
            return api.Reply(False, cause="taken", code="tunnel-id-taken")
        return apply(request, instance)

    kernel.apply = refuse_once
    assert domain.ask("a", setup(domain)).ok
    assert [share.tunnels != refused[0] for share in kernel.shares[KEY].values()] == [True]


@pytest.mark.parametrize("where", "ac")
def test_a_border_id_that_is_taken_is_refused_with_its_code(domain, where):
    kernel = domain[where].kernel
    apply, refusal = kernel.apply, api.Reply(False, cause="taken", code="border-id-taken")
    kernel.apply = lambda ask, at: refusal if isinstance(ask, api.Prepare) else apply(ask, at)
    reply = domain.ask("a", setup(domain))
    assert (reply.platform, reply.code) == (where, uni.BORDER_ID_TAKEN)


@pytest.mark.parametrize("slow", "ab")
def test_a_share_that_compiles_for_too_long_is_given_up(domain, slow):
    kernel = domain[slow].kernel
    apply = kernel.apply

    def compiling(request, instance):
        if isinstance(request, api.Prepare):
            return api.Reply(False, code="compiling")
        return apply(request, instance)

    kernel.apply = compiling
    reply = domain.ask("a", setup(domain, timeout_ms=1000))
    assert (reply.outcome, reply.platform) == (Outcome.REFUSED, slow)
    domain.run(1)
    assert holders(domain) == ""
    kernel.apply = apply
    assert domain.ask("a", setup(domain)).ok


def test_deleting_twice_succeeds_and_says_so(domain):
    domain.ask("a", setup(domain))
    assert domain.ask("a", uni.DeleteRequest(**names())).outcome is Outcome.DONE
    assert holders(domain) == ""
    assert domain.ask("a", uni.DeleteRequest(**names())).outcome is Outcome.UNCHANGED


def test_a_deletion_is_remembered_for_a_dead_platform(domain):
    domain.ask("a", setup(domain))
    domain.run(0.2)
    domain["b"].crash(down_for=60)
    assert domain.ask("a", uni.DeleteRequest(**names())).pending == ("b",)
    assert holders(domain) == "b"
    assert [(each.state, each.pending) for each in listed(domain)] == [(State.DELETING, ("b",))]
    domain["a"].crash()
    domain.run(62)
    assert (holders(domain), listed(domain)) == ("", ())


def test_a_repeated_request_revives_nothing(domain):
    first = setup(domain)
    domain.ask("a", first)
    domain.ask("a", uni.DeleteRequest(**names()))
    domain["a"].crash()
    domain.run(0.2)
    assert domain.ask("a", first).ok
    assert holders(domain) == ""


def test_a_late_message_revives_nothing(domain):
    domain.ask("a", setup(domain))
    domain.run(0.2)
    early = list(domain.sent)
    domain.ask("a", uni.DeleteRequest(**names()))
    for sender, to, message in early:
        domain[to].node.dispatcher.receive(domain[sender].platform, message)
        domain.run(0.01)
        assert holders(domain) == ""


def test_a_request_may_name_the_generation_it_expects(domain):
    assert domain.ask("a", setup(domain, expected=0)).ok
    assert "at generation 1" in domain.ask("a", setup(domain, "ab", expected=0)).cause
    assert not domain.ask("a", uni.DeleteRequest(**names(expected=2))).ok
    assert domain.ask("a", uni.DeleteRequest(**names(expected=1))).ok


def test_a_request_must_go_to_its_head(domain):
    assert "send the request to its head" in domain.ask("b", uni.DeleteRequest(**names())).cause


def test_only_the_head_decides(domain):
    domain.ask("a", setup(domain))
    domain["c"].node.dispatcher.receive(domain["b"].platform, nni.Decision(KEY, 2**61, 0, 2**61))
    domain.run(0.1)
    assert holders(domain) == "abc"


def test_silence_degrades_and_removes_nothing(domain):
    domain.ask("a", setup(domain))
    domain["b"].crash(down_for=100)
    domain.run(99)
    (service,) = listed(domain)
    assert service.state is State.DEGRADED
    assert "the link from a to b is down" in service.cause
    assert holders(domain) == "abc"
    domain.run(3)
    assert listed(domain)[0].state is State.ACTIVE


def test_a_failed_share_degrades_the_service_and_is_told_upstream(domain):
    domain.ask("a", setup(domain))
    domain["c"].kernel.faults = (api.Fault(KEY, domain["c"].kernel.active[KEY], "eth1 is down"),)
    domain.run(1)
    assert listed(domain)[0].cause == "c: eth1 is down"
    domain["c"].kernel.faults = ()
    domain.run(1)
    assert listed(domain)[0].state is State.ACTIVE
    for name in "ab":
        told = [(each.origin, each.text) for each in domain[name].notified]
        assert told == [("c", "degraded: eth1 is down"), ("c", "active")]


@pytest.mark.parametrize(("origin", "order"), [("a", "abc"), ("c", "cba")])
def test_notify_travels_both_ways(domain, origin, order):
    domain.ask("a", setup(domain))
    domain.run(0.1)
    reply = domain.ask(origin, uni.NotifyRequest(**names(), text="hi"))
    assert [each.text for each in reply.remarks] == [f"{name} got hi" for name in order]


def test_a_full_disk_refuses_and_loses_nothing(domain):
    domain.ask("a", setup(domain))
    domain["a"].disk_is_full = True
    for request in (setup(domain, "adc"), uni.DeleteRequest(**names())):
        assert domain.ask("a", request).cause == "the disk is full"
        assert holders(domain) == "abc"


def test_a_platform_that_lost_all_is_mended_by_its_neighbour(domain):
    domain.ask("a", setup(domain))
    domain.run(1)
    domain["a"].crash(down_for=100)
    domain["b"].crash(reboot=True)
    domain["b"].lose_store()
    domain.run(6)
    assert holders(domain) == "abc"


@pytest.mark.parametrize("from_backup", [False, True])
def test_a_head_that_lost_its_store_disowns_nothing_and_recovers(domain, from_backup):
    domain.ask("a", setup(domain, "ab"))
    backup = domain["a"].disk.copy() if from_backup else None
    domain.ask("a", setup(domain))
    domain.run(1)
    domain["a"].crash(reboot=True)
    domain["a"].lose_store(backup)
    domain.run(30)
    assert holders(domain) == "bc"
    assert domain.ask("a", uni.RecoverRequest(id="r")).ok
    domain.run(1)
    assert holders(domain) == "abc"
    assert [(each.state, each.generation) for each in listed(domain)] == [(State.ACTIVE, 2)]


def test_a_head_whose_clock_went_back_with_its_store_goes_on(domain):
    domain.ask("a", setup(domain))
    domain.run(1)
    domain["a"].crash(reboot=True)
    domain["a"].lose_store()
    domain["a"].clock_offset = -(10**11)
    domain.run(0.06)
    assert domain.ask("a", setup(domain, rule="tcp")).ok
    domain.run(3)
    assert holders(domain) == "abc"


def test_forget_gives_up_on_a_platform_or_a_head(domain):
    domain.ask("a", setup(domain))
    domain.run(0.2)
    domain["b"].crash(down_for=1000)
    domain.ask("a", setup(domain, "adc"))
    domain.run(5)
    assert listed(domain)[0].pending == ("b",)
    assert domain.ask("a", uni.ForgetRequest(id="f", platform="b")).outcome is Outcome.DONE
    assert listed(domain)[0].pending == ()
    domain["a"].crash(down_for=1000)
    domain.ask("c", uni.ForgetRequest(id="f", platform="a", as_head=True))
    domain.run(10)
    assert holders(domain) == "abd"


def test_a_tenant_sees_and_touches_only_its_own(domain):
    assert domain.ask("a", setup(domain)).ok
    assert len(listed(domain, tenant="t")) == 1
    assert listed(domain, tenant="u") == ()
    for request in (
        uni.DeleteRequest(**names()),
        setup(domain, "ab"),
        uni.NotifyRequest(**names()),
        uni.ShowRequest(id="s", service="1"),
        uni.CaptureRequest(id="c", service="1", pm="a.wall"),
        uni.ForgetRequest(id="f", platform="b"),
    ):
        assert domain.ask("a", request, "u").outcome is Outcome.REFUSED
    assert holders(domain) == "abc"


def test_an_incomplete_fpr_goes_to_the_helper_once(domain):
    whole = chain(domain.route("abc"))
    bare = whole.with_fpro(1, replace(whole.fpros[1], connections=()))
    assert "there is no helper" in domain.ask("a", uni.SetupRequest(**names(), fpr=bare)).cause
    domain.complete = lambda fpr, missing: bare
    assert "will not do" in domain.ask("a", uni.SetupRequest(**names(), fpr=bare)).cause
    domain.complete = lambda fpr, missing: whole
    assert domain.ask("a", uni.SetupRequest(**names(), fpr=bare)).outcome is Outcome.DONE
    domain.complete = None
    assert domain.ask("a", uni.SetupRequest(**names(), fpr=bare)).outcome is Outcome.UNCHANGED


def test_hooks_see_transitions_and_may_refuse():
    phases = []

    class Choosy(ServiceMachine):
        def before(self, service, event):
            if isinstance(event, Asked) and service.key.service == "head":
                raise Refusal("not this one")
            if isinstance(event, Heard) and service.key.service == "broken":
                raise KeyError("oops")

        def after(self, service, event, previous):
            if service.phase is not previous and service.key == KEY:
                phases.append(service.phase)

    domain = Domain(options=lambda: {"machine": Choosy()})
    assert domain.ask("a", setup(domain, service="head")).cause == "not this one"
    reply = domain.ask("a", setup(domain, service="broken"))
    assert reply.platform in ("b", "c") and "KeyError('oops')" in reply.cause
    assert domain.ask("a", setup(domain, "a")).ok
    assert phases == [Phase.PREPARING, Phase.WRITING, Phase.ANNOUNCING, Phase.IDLE]


def test_a_refused_request_leaves_no_trace_at_the_head(domain):
    assert not domain.ask("a", setup(domain, rule=REFUSED_RULE + "a")).ok
    domain.run(3)
    assert domain["a"].node.services == {}


def test_the_head_moves_to_a_standby_and_back(domain):
    spare = chain(domain.route("d")).fpros[0]
    fpr = replace(chain(domain.route("abc")), standbys=(Standby("b", spare),))
    assert domain.ask("a", uni.SetupRequest(**names(), fpr=fpr)).ok
    for dead, route in (("b", "adc"), ("d", "abc")):
        domain[dead].crash(reboot=True, down_for=10)
        domain.run(9)
        (service,) = listed(domain)
        assert ("".join(each.name for each in service.route), service.state) == (route, "active")
        domain.run(5)
        assert holders(domain) == "".join(sorted(route))


def test_a_failover_is_told_before_the_recovery_whenever_the_review_comes(domain):
    node, spare = domain["a"].node, chain(domain.route("d")).fpros[0]
    fpr = replace(chain(domain.route("abc")), standbys=(Standby("b", spare),))
    assert domain.ask("a", uni.SetupRequest(**names(), fpr=fpr)).ok
    events = EventLog(node)
    node.jobs.on_own_request = events.note_own
    node.machine.after = lambda *_: events.review()
    domain["b"].crash(reboot=True, down_for=100)
    domain.run(9)
    events.review()
    told = events.answer(uni.EventsRequest(), None).events
    assert [each.kind for each in told] == ["platform-lost", "degraded", "failover", "recovered"]


def attracting(domain, service, hostname):
    fpr = chain(domain.route("ab"))
    action = Action("name", ActionKind.ATTRACT_DNS, "a.in", hostname=hostname, ttl=5)
    head = replace(fpr.fpros[0], actions=(*fpr.fpros[0].actions, action))
    return uni.SetupRequest(**names(service=service), fpr=fpr.with_fpro(0, head))


@pytest.fixture
def with_dns():
    dns = DnsSection(server="192.0.2.53", zone="example.org", key_name="k", key_file=None)
    return Domain(options=lambda: {"policy": Policy(Settings(dns=dns))})


def test_a_name_stands_as_long_as_any_service_has_it(with_dns):
    domain, name = with_dns, ("www.example.org", "198.51.100.1")
    assert "not in its zone" in domain.ask("a", attracting(domain, "1", "badexample.org")).cause
    for service in "12":
        assert domain.ask("a", attracting(domain, service, "WWW.example.org.")).ok
        assert domain.zone == {name}
    domain["a"].crash()
    domain.run(0.2)
    domain.ask("a", uni.DeleteRequest(**names(service="1")))
    assert domain.zone == {name}
    domain.ask("a", uni.DeleteRequest(**names(service="2")))
    assert domain.zone == set()


def test_a_name_is_taken_out_after_dns_and_the_head_were_down(with_dns):
    domain = with_dns
    domain.ask("a", attracting(domain, "1", "www.example.org"))
    zone, domain.zone = domain.zone, None
    assert domain.ask("a", uni.DeleteRequest(**names())).pending == ("a",)
    domain["a"].crash()
    domain.run(5)
    domain.zone = zone
    domain.run(10)
    assert zone == set()


def test_a_service_is_degraded_until_its_name_is_published(with_dns):
    domain = with_dns
    domain.zone = None
    assert domain.ask("a", attracting(domain, "1", "www.example.org")).ok
    assert listed(domain)[0].cause == "a: DNS is down"
    domain.zone = set()
    domain.run(10)
    assert (listed(domain)[0].state, len(domain.zone)) == (State.ACTIVE, 1)


def test_an_unknown_outcome_is_not_told_as_a_refusal(domain):
    events = EventLog(domain.hosts["a"].node)
    write = uni.WriteRequest(service="1", pm="wall", handler="reset")
    for outcome in (Outcome.UNKNOWN, Outcome.REFUSED):
        events.note_request(write, uni.Reply("", outcome), "admin", None)
    assert events.counts == {uni.EventKind.REFUSED: 1}
