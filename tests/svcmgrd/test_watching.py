"""The commands that watch, where they need no running service."""

from xml.etree import ElementTree

import pytest

from flowsig import lang
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import Outcome, Reply, ServiceInfo, State
from svcmgrd import monitor
from svcmgrd.session import Session, new_interpreter
from tests.svcmgrd.conftest import EXAMPLES


def test_fpr_graph_sends_nothing(svcmgrd, head, example):
    parts = example.partition("ssreq-create")[0]
    done = svcmgrd.run_file(
        parts + "fpr-graph office\nfpr-graph office a.svg\nfpr-graph office b/c"
    )
    assert "[scrub: Firewall] -> (core-out: wan1 10.10.2.1)\n" in done.stdout
    assert "scrub" in ElementTree.parse(svcmgrd.folder / "a.svg").getroot().itertext()
    assert "cannot write b/c: No such file" in done.stderr
    assert (done.returncode, head.requests) == (1, [])


@pytest.mark.parametrize(
    ("packet", "status", "cause"),
    [("99999", 2, "at most 65535"), ("80", 1, "why: there is no service web")],
)
def test_why_fails_with_the_cause(svcmgrd, head, packet, status, cause):
    head.reply = Reply("", Outcome.REFUSED, "edge", "there is no service web")
    done = svcmgrd("why", "web", packet)
    assert done.returncode == status and cause in done.stderr


def running(tenant, state=State.ACTIVE, **fields):
    return ServiceInfo(ServiceKey("edge", tenant, "web", "main"), state, **fields)


def test_top_tells_of_a_service_that_has_no_counters(svcmgrd, head, monkeypatch, capsys):
    monkeypatch.setattr(monitor, "INTERVAL", 0)
    ailing = running("acme", State.DEGRADED, cause="edge: flowstream is not running")
    head.reply = Reply("", Outcome.DONE, services=(ailing,))
    with Session(svcmgrd.env["SVCMGRD_CONF"], as_json=False) as session:
        session.carry_out(new_interpreter().run_line("top"))
    assert capsys.readouterr().out == "web is degraded: edge: flowstream is not running\n"


def test_export_and_graph_choose_the_same_service(svcmgrd, head):
    fpr = lang.load(EXAMPLES / "three-platforms.toml").fpr
    acme, gone = running("acme", fpr=fpr), running("gone", State.DELETING)
    head.reply = Reply("", Outcome.DONE, services=(gone, acme))
    done = svcmgrd.run_file("service-graph web\nexport web")
    assert done.returncode == 0 and 'tenant = "acme"' in done.stdout
    head.reply = Reply("", Outcome.DONE, services=(acme, running("other", fpr=fpr)))
    assert "2 services are 'web' (acme main, other main)" in svcmgrd("export", "web").stderr
