"""The head holds every generation to the service's expectations."""

import shutil
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.nslp import uni
from flowsig.nslp.model import Demand, Expected
from tests.end_to_end.domain import LONG, Domain, route, setup, tenant_options
from tests.end_to_end.probes import PATIENCE, connects
from tests.end_to_end.test_plugins import PLUGINS, unwired
from tests.lab import CLIENT, SERVER

NO_TELNET = Expected(Demand.DENY, "tcp dst port 23")
WEB = Expected(Demand.CONNECT, f"src host {CLIENT} and tcp dst port 80")


@pytest.fixture(scope="module")
def shared():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        helper = shutil.copy(PLUGINS / "route_in_order.py", name)
        tenant = tenant_options("acme", prefixes="198.18.0.0/16")
        with Domain(f"--set=signald.plugin-routing={helper}", *tenant) as lab:
            yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def blocking(rule, *expectations, kind="Firewall"):
    return replace(route(pms={"dc": [(kind, rule)]}), expectations=expectations)


def in_force(lab):
    (service,) = lab.do(uni.ShowRequest(service="s0")).services
    return service.generation, service.fpr.expectations


def test_set_ups_updates_and_writes_are_held_to_them(lab):
    reply = lab.ask(setup(fpr=blocking("tcp dst port 22", NO_TELNET)), tenant="acme")
    assert (reply.outcome, reply.platform) == (uni.Outcome.REFUSED, "edge")
    assert "> 198.19.0.2:23" in reply.cause and "leaves by dc.out on dc" in reply.cause
    assert "PM dc.pm0 on dc" in [each.text.strip() for each in reply.remarks]
    assert lab.services() == lab.services("dc") == {}

    assert (
        lab.do(setup(fpr=blocking("tcp dst port 23", NO_TELNET, WEB)), tenant="acme").remarks == ()
    )
    assert lab.do(setup(fpr=blocking("tcp dst port 23"))).outcome is uni.Outcome.UNCHANGED
    lab.sigmgr("edge", "restart")
    assert ":23" in lab.refusal(setup(fpr=blocking("udp")))
    write = uni.WriteRequest(service="s0", pm="dc.pm0", handler="config", timeout_ms=1000 * LONG)
    assert "dropped by PM dc.pm0" in lab.refusal(replace(write, value="tcp dst port 23 or 80"))
    assert in_force(lab) == (1, (NO_TELNET, WEB))
    assert connects(lab, SERVER, 80) and not connects(lab, SERVER, 23, PATIENCE)

    lab.do(replace(write, value="tcp dst port 23 or 25"))
    lab.do(setup(fpr=blocking("tcp dst port 23 or 26")))
    assert in_force(lab) == (3, (NO_TELNET, WEB))
    lab.do(setup(fpr=blocking("udp"), drops_expectations=True))
    assert in_force(lab) == (4, ()) and connects(lab, SERVER, 23)


def test_a_route_that_the_helper_completes_is_checked(lab):
    assert ":23" in lab.refusal(setup(fpr=unwired(blocking("udp", NO_TELNET))))
    lab.do(setup(fpr=unwired(blocking("tcp", NO_TELNET))))
    assert ":23" in lab.refusal(setup(fpr=unwired(blocking("udp"))))
    assert in_force(lab)[1] == (NO_TELNET,)


def test_what_cannot_be_told_is_a_remark(lab):
    (remark,) = lab.do(setup(fpr=blocking("sctp", Expected(Demand.CONNECT, "udp")))).remarks
    assert remark.platform == "edge" and remark.text.startswith("cannot tell: ")


def test_an_expectation_that_makes_no_sense_is_refused(lab):
    for expected, cause in (
        (Expected(Demand.DENY, "tcp prot 23"), "cannot be read"),
        (Expected(Demand.KEEP, "all", ("colour",)), "unknown field 'colour'"),
        (Expected(Demand.DENY, "all", interface="nowhere"), "no external interface"),
        (Expected(Demand.DENY, "all", interface="core.in"), "no hosts send in at 'core.in'"),
    ):
        assert cause in lab.refusal(setup(fpr=blocking("udp", expected)))
    assert "too many" in lab.refusal(setup(fpr=blocking("udp", *[NO_TELNET] * 257)))


def test_the_tail_refuses_a_deny_that_its_host_would_break(lab):
    unasked = Expected(Demand.DENY, "udp src port 69", interface="dc.out")
    lab.exec("dc", "sysctl", "-w", "net.ipv4.conf.eth1.forwarding=1")
    cause = lab.refusal(setup(fpr=blocking("udp dst port 69", unasked)))
    assert cause.startswith("dc: ") and "forwards IPv4 from eth1" in cause
    lab.exec("dc", "sysctl", "-w", "net.ipv4.conf.eth1.forwarding=0")
    lab.do(setup(fpr=blocking("udp dst port 69", unasked)))
