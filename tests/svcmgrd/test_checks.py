"""fpr-check and fpr-trace, which ask no platform."""

import json
import subprocess
import sys

from tests.svcmgrd.conftest import EXAMPLES


def site(*lines):
    rules = EXAMPLES / "web-server.rules"
    text = (EXAMPLES / "one-firewall.svc").read_text().partition("ssreq-create")[0]
    return text.replace("web-server.rules", str(rules)) + "\n".join(lines)


def test_a_failed_check_stops_the_file_before_it_sends(svcmgrd, head):
    done = svcmgrd.run_file(
        site(
            "fpr-trace site tcp dst port 443",
            "fpr-expect site deny tcp dst port 443",
            "fpr-check site expect",
            "service-list",
        )
    )
    assert done.returncode == 1 and head.requests == []
    assert "a.svc:24: fpr-check: 1 violated" in done.stderr
    trace, finding = done.stdout.split("VIOLATED")
    for text in (trace, finding):
        assert "> 198.19.0.2:443" in text and "it leaves by inside on gateway" in text
        assert "PM web on gateway  [a.svc:8]" in text and "web-server.rules:3]" in text
    assert "[a.svc:23]" in finding


def test_json(svcmgrd):
    lines = "fpr-expect site deny udp", "fpr-check site", "fpr-trace site from inside udp"
    done = svcmgrd.run_file(site(*lines), "--json")
    checked, traced = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, checked["version"], checked["verdict"]) == (0, 1, "holds")
    assert {"expect", "reach", "loops"} <= {each["check"] for each in checked["findings"]}
    (trace,) = traced["traces"]
    (way,) = trace["ways"]
    assert (trace["edge"], way["fate"], way["box"]) == ("inside", "dropped", "web")


def test_programs_that_check_nothing_do_not_load_the_checker():
    code = (
        "import sys, signald.main, svcbrokerd.daemon, svcmgrd.session\n"
        "print(*sorted(m for m in sys.modules if m.startswith(('flowsig.check.', 'oxidd'))))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded == [
        "flowsig.check.changes",
        "flowsig.check.validate_input",
        "flowsig.check.worker",
        "flowsig.check.worker.pool",
    ]
