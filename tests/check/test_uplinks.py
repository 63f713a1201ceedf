"""What the checker and `why` make of uplinks and of a balancer's health checks."""

import pytest

from flowsig.check import run, why
from flowsig.check.findings import Check
from flowsig.check.model.from_fpr import Service
from flowsig.fpr.health import checks_at
from flowsig.lang import CommandError
from flowsig.lang.offline import survey
from flowsig.middleboxes import catalogue

GATEWAY = """
service = "office"
[platform.edge]
address = "192.0.2.11"
in = "lan0 10.10.0.1"
out = [
  { nic = "wan0", address = "10.10.1.1", check = "198.19.0.2" },
  { nic = "wan1", address = "10.10.2.1", check = "198.19.0.3" },
]
[pm.wall]
type = "Firewall"
rules = "deny tcp dst port 23, allow all"
"""
REDIRECTED = GATEWAY.replace('"198.19.0.3"', '"198.19.0.3", redirect = "198.19.0.9"')
BALANCER = "[pm.lb]\ntype = 'LoadBalancer'\nconfig = '203.0.113.10, BACKENDS 198.19.0.5{}'\n"


@pytest.fixture
def route(tmp_path):
    def read(text):
        (file := tmp_path / "office.toml").write_text(text)
        return survey(file).fprs[0]

    return read


def verdicts(fpr):
    return [each.verdict for each in run.examine([Service(fpr)], {Check.EXPECT})]


def test_an_expectation_must_hold_by_every_uplink(route):
    expect = "[expect]\ndeny = 'tcp dst port 23'\nconnect = 'tcp dst port 80'\nkeep = 'dst all'"
    assert set(verdicts(route(GATEWAY + expect))) == {"holds"}
    assert verdicts(route(REDIRECTED + expect))[-1] != "holds"


def test_why_names_the_uplink(route):
    (answer,) = why.explain(route(GATEWAY + "[pm.nat]\ntype = 'NAT'"), "80")
    decisions = [e.text for step in answer.traces[0].paths[0].steps for e in step.decisions]
    assert answer.outcome is why.Outcome.THROUGH
    assert "by edge-out while 198.19.0.2 answers" in decisions


def test_an_egress_without_a_check_stands_in_for_none(route):
    with pytest.raises(CommandError, match="'edge-out2' is not connected"):
        route(GATEWAY.replace(', check = "198.19.0.3"', ""))


@pytest.mark.parametrize(
    ("text", "more", "kinds"),
    [
        (GATEWAY, "", []),
        (GATEWAY, ", PORT 80", ["tcp"]),
        (GATEWAY, ", PORT 80, CHECK none", []),
        (GATEWAY, ", CHECK ICMP", ["icmp"]),
        (GATEWAY, ", PORT 80, CHECK http /ok?deep=1", ["http"]),
        (REDIRECTED, ", PORT 80", []),
    ],
)
def test_which_back_ends_are_checked(route, text, more, kinds):
    checks = checks_at(route(text + BALANCER.format(more)), 0, catalogue.rewriter)
    assert [each.kind for each in checks] == kinds


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (", CHECK tcp", "CHECK tcp needs PORT"),
        (", PORT 80, CHECK http", "http /PATH"),
        (", PORT 80, CHECK http /a HTTP/1.0", "http /PATH"),
    ],
)
def test_a_faulty_check_is_named(route, more, cause):
    with pytest.raises(catalogue.PmError, match=cause):
        catalogue.check(route(GATEWAY + BALANCER.format(more)).fpros[0].pms[-1])
