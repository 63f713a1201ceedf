"""Reads and writes of a PM's handlers, on their way through the protocol."""

import itertools

import pytest
from msgspec.structs import replace

from flowsig.nslp import platform_api as api
from flowsig.nslp import uni
from flowsig.nslp.model import ServiceKey, Standby
from flowsig.nslp.uni import Outcome
from tests.routes import chain
from tests.signald.simulation import Domain

KEY = ServiceKey("a", "t", "1", "f")
_ids = map(str, itertools.count())


def set_up(domain, fpr):
    names = {"service": "1", "tenant": "t", "flow": "f", "head": "192.0.2.1"}
    assert domain.ask("a", uni.SetupRequest(id=next(_ids), **names, fpr=fpr)).ok


@pytest.fixture
def domain():
    domain = Domain()
    set_up(domain, chain(domain.route("abc")))
    domain.run(0.2)
    return domain


def write(value, handler="config", pm="b.wall", **more):
    return uni.WriteRequest(id=next(_ids), service="1", pm=pm, handler=handler, value=value, **more)


def in_force(domain, name):
    kernel = domain[name].kernel
    return kernel.shares[KEY][kernel.active[KEY]].fpro.pms[0].config


def test_a_write_is_an_update_that_outlasts_a_reboot(domain):
    request = write("udp port 8")
    reply = domain.ask("a", request)
    assert (reply.outcome, reply.generation, reply.replaced) == (Outcome.DONE, 2, 1)
    assert domain.ask("a", request) == reply
    assert domain.ask("a", write("udp port 8")).outcome is Outcome.UNCHANGED
    domain.run(5)
    domain["b"].crash(reboot=True)
    domain.run(5)
    assert [in_force(domain, name) for name in "abc"] == ["udp port 9", "udp port 8", "udp port 9"]


@pytest.mark.parametrize(
    ("asked", "request_", "tenant", "cause"),
    [
        ("a", write("udp port 8", expected=7), None, "at generation 1; expected 7"),
        ("a", write("udp prot 8"), None, "prot"),
        ("a", write("", "confg"), None, "confg"),
        ("a", write("", ""), None, "a handler's name"),
        ("a", write("", pm="b.wal"), None, "has no PM b.wal"),
        ("b", write("udp port 8"), None, "to the service's head, a"),
        ("a", write("udp port 8"), "u", "there is no service 1"),
        ("a", uni.ReadRequest(id="r", service="1", pm="b.wall", handler="config"), "u", "no serv"),
        # An administrator set it up, past limits that the tenant may not pass by a write.
        ("a", write("udp port 8"), "t", "no section [tenant t]"),
    ],
)
def test_a_refusal_changes_nothing(domain, asked, request_, tenant, cause):
    reply = domain.ask(asked, request_, tenant)
    assert reply.outcome is Outcome.REFUSED and cause in reply.cause
    assert in_force(domain, "b") == "udp port 9"


def test_of_two_writes_that_cross_none_is_lost_unnoticed(domain):
    replies = []
    domain["a"].request(write("udp port 1", pm="a.wall"), replies.append)
    domain["a"].request(write("udp port 2"), replies.append)
    domain.run(5)
    assert [each.outcome for each in replies] == [Outcome.DONE, Outcome.REFUSED]
    assert [in_force(domain, name) for name in "ab"] == ["udp port 1", "udp port 9"]


@pytest.mark.parametrize(("own", "after"), [("udp port 9", "udp port 8"), ("tcp", "tcp")])
def test_a_standby_follows_a_write_or_is_named(domain, own, after):
    spare = chain(domain.route("d"), own).fpros[0]
    set_up(domain, replace(chain(domain.route("abc")), standbys=(Standby("b", spare),)))
    reply = domain.ask("a", write("udp port 8"))
    assert [e.platform for e in reply.remarks if "has no PM" in e.text] == ["d"] * (own == after)
    domain["b"].crash(down_for=1000)
    domain.run(30)
    assert in_force(domain, "d") == after


def test_reads_acts_and_captures_reach_the_platform_that_has_the_pm(domain):
    fpr = chain(domain.route("abc"))
    monitor = replace(fpr.fpros[2].pms[0], type="FlowCache", config="")
    set_up(domain, fpr.with_fpro(2, replace(fpr.fpros[2], pms=(monitor,))))
    asked = []
    domain.watch = asked.append
    names = {"service": "1", "pm": "c.wall"}
    assert domain.ask("a", uni.ReadRequest(id="r", **names, handler="flows")).generation == 2
    assert domain.ask("a", write("", "flush", "c.wall")).generation == 2
    assert domain.ask("a", uni.CaptureRequest(id="c", **names, since=5)).ok
    stamp = domain["c"].kernel.active[KEY]
    assert [each for each in asked if hasattr(each, "pm")] == [
        api.ReadHandler(KEY, stamp, "c.wall", "flows"),
        api.WriteHandler(KEY, stamp, "c.wall", "flush", ""),
        api.Capture(KEY, stamp, "c.wall", 5),
    ]
    domain["c"].crash(down_for=1000)
    assert domain.ask("a", write("", "flush", "c.wall")).outcome is Outcome.UNKNOWN
