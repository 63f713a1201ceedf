"""What `why` answers, from an FPR alone."""

import pytest

from flowsig.check.why import Outcome, explain
from tests.end_to_end.domain import route


def answer(packet, admits="", **pms):
    (found,) = explain(route(pms=pms, admits=admits), packet)
    return found


def test_it_names_platform_pm_and_rule():
    rules = "allow udp, deny tcp dst port 8080, allow all"
    found = answer("8080", edge=[("Firewall", "udp port 69")], core=[("Firewall", rules)])
    assert found.summary == (
        "Dropped on core by PM core.pm0 (Firewall), rule 2: deny tcp dst port 8080"
    )
    assert (found.platform, found.pm, found.others) == ("core", "core.pm0", None)


def test_a_default_is_no_rule():
    found = answer("8080", dc=[("Firewall", "allow tcp dst port 80")])
    assert found.summary.endswith("(Firewall), no rule matches: deny all (the default)")


def test_a_client_does_not_send_from_a_blocked_port():
    found = answer("8080", dc=[("Firewall", "tcp port 23")])
    assert found.summary == "Gets through: it leaves by dc.out on dc, and the reply comes back"
    assert found.others is None


def test_the_filter_does_not_take_it():
    found = answer("8080", admits="tcp dst port 80")
    assert found.summary == (
        "Not taken on edge: it does not match the filter only (tcp dst port 80) at edge.in"
    )


def test_what_a_pattern_leaves_open_fits_the_filter():
    assert answer("8080", admits="src net 10.7.0.0/16").outcome is Outcome.THROUGH


def test_only_the_reply_is_lost():
    config = """FromDevice(in) -> ToDevice(out);
        FromDevice(out) -> Strip(14) -> CheckIPHeader
        -> f :: IPFilter(deny src port 8080, allow all) -> Unstrip(14) -> ToDevice(in);"""
    found = answer("8080", core=[("Click", config)])
    assert found.outcome is Outcome.REPLY_LOST
    assert found.summary.startswith(
        "The reply is dropped on core by PM core.pm0 (Click), element f :: IPFilter, rule 1: deny"
    )


@pytest.mark.parametrize("packet", ["8080", "udp dst port 53", "icmp"])
def test_a_nat_and_a_stateful_firewall_let_replies_back(packet):
    pms = [("Firewall", "STATEFUL, allow all"), ("NAT", "203.0.113.7")]
    assert answer(packet, dc=pms).summary.endswith("and the reply comes back")


def test_a_rule_for_some_clients_is_not_overlooked():
    found = answer("8080", core=[("Firewall", "src net 10.0.0.0/8 and tcp dst port 8080")])
    assert found.outcome is Outcome.THROUGH
    assert (found.others.outcome, found.others.pm) == (Outcome.DROPPED, "core.pm0")
    found = answer("8080", core=[("Firewall", "allow src net 10.0.0.0/8")])
    assert (found.outcome, found.others.outcome) == (Outcome.DROPPED, Outcome.THROUGH)


def test_an_appliance_cannot_be_seen_through():
    assert answer("8080", core=[("External", "TO eth2, FROM eth3")]).outcome is Outcome.UNKNOWN
