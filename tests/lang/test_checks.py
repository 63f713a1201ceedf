"""Expectations, and where things stand in the files."""

from pathlib import Path

import pytest

from flowsig.check.validate_input import misread
from flowsig.lang import CommandError, Interpreter
from flowsig.lang.datamodel import Catalogue
from flowsig.lang.offline import history
from flowsig.middleboxes.catalogue import TYPES
from flowsig.nslp import codec
from flowsig.nslp.model import Demand, Expected, Fpr

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SEND = "ssreq-send up again 192.0.2.21 50001 10"


@pytest.fixture
def run():
    interpreter = Interpreter(Catalogue(TYPES, lambda _: None, misread))
    interpreter.run_file(EXAMPLES / "one-firewall.svc")
    return lambda *lines: [each.step for line in lines for each in interpreter.run_line(line)]


def test_expectations_travel_in_the_route(run):
    (send,) = run(
        "fpr-expect site deny tcp dst port 22",
        "fpr-expect site deny tcp dst port 22",
        "FPR-EXPECT site KEEP src, Dst udp",
        "fpr-expect site allow FROM inside tcp src port 80",
        SEND,
    )
    fpr = send.request.fpr
    assert fpr.expectations == (
        Expected(Demand.DENY, "tcp dst port 22"),
        Expected(Demand.KEEP, "udp", ("src", "dst")),
        Expected(Demand.ALLOW, "tcp src port 80", interface="inside"),
    )
    assert codec.decode(Fpr, codec.encode(fpr)) == fpr


def test_an_update_keeps_them_unless_it_states_others_or_none(run):
    silent, stating, dropping, other = (
        each.request
        for each in run(
            SEND,
            *("fpr-expect site deny udp", SEND),
            *("fpr-expect site none", SEND),
            *("fpr-expect site deny sctp", SEND),
        )
    )
    assert silent.following(stating.fpr) == stating.fpr
    assert dropping.following(stating.fpr) == silent.fpr
    assert other.following(stating.fpr).expectations == (Expected(Demand.DENY, "sctp"),)


def test_a_route_without_them_has_the_bytes_that_older_stores_hold():
    assert codec.encode(Fpr("r")) == bytes.fromhex("0001 00000001 72")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fpr-expect site dney tcp", "did you mean 'deny'"),
        ("fpr-expect site deny", "PATTERN is missing"),
        ("fpr-expect site deny # nothing", "PATTERN is missing"),
        ("fpr-expect site deny tcp dst prot 22", "prot"),
        ("fpr-expect site keep windw all", "did you mean 'window'"),
        ("fpr-expect site keep src", "PATTERN is missing"),
        ("fpr-expect site deny from web-in all", "not an external interface"),
        ("fpr-expect site deny from", "must follow 'from'"),
        ("fpr-expect site none tcp", "nothing follows"),
        ("fpr-check site lops", "did you mean 'loops'"),
        ("fpr-trace site tcp 1.2.3 > 4.5.6.7", "not an IP address"),
    ],
)
def test_mistakes_are_named(run, line, cause):
    with pytest.raises(CommandError, match=cause):
        run(line)


def test_each_version_keeps_its_origins():
    first, second = (
        {key: f"{Path(place.file).name}:{place.line}" for key, place in each.origins.items()}
        for each in history(EXAMPLES / "update.svc").changes
    )
    assert first == {
        ("interface", "outside"): "one-firewall.svc:3",
        ("interface", "inside"): "one-firewall.svc:4",
        ("PM", "web"): "one-firewall.svc:8",
        ("config", "web"): "web-server.rules:1",
    }
    assert second == first | {("config", "web"): "update.svc:4"}
