"""flowcheck as a user runs it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from bench import checking
from clickc import captures
from flowcheck.main import main
from flowsig.check import changes
from flowsig.lang import survey

ROOT = Path(__file__).resolve().parents[2]
FLOWCHECK = str(Path(sys.executable).with_name("flowcheck"))
SITE = "examples/one-firewall.svc"
SEND = "ssreq-send up again 192.0.2.21 50001 10"


@pytest.fixture
def flowcheck(capsys, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda *_: None)

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in line else out + err

    return run


def test_a_pattern_with_two_readings_is_bad_input(flowcheck):
    status, text = flowcheck("examples/one-firewall.svc --deny 'tcp or udp and port 53'")
    assert status == 2 and "two readings" in text


def after_site(*lines):
    Path("a.svc").write_text("\n".join((f"service-processing {SITE}", *lines)))
    return "a.svc"


def verdicts(document):
    return [each["verdict"] for each in document["findings"]]


def test_the_manual_shows_what_it_prints(flowcheck):
    blocks = (ROOT / "docs/flowcheck.md").read_text().split("```")[1::2]
    shown = [each.split("\n")[1:] for each in blocks if each.startswith("console")]
    assert shown
    for command, *lines in shown:
        assert flowcheck(command.removeprefix("$ flowcheck "))[1].split("\n") == lines


def test_the_examples_of_the_help_run(flowcheck):
    for name in ("old.svc", "new.svc"):
        Path(name).write_text(f"service-processing {SITE}")
    lines = [each.strip() for each in flowcheck("--help")[1].split("\n") if "  flowcheck " in each]
    assert [flowcheck(each.removeprefix("flowcheck "))[0] for each in lines] == [0, 0, 0, 0]


def test_a_violation_has_its_packet_its_way_and_a_pcap(flowcheck):
    status, found = flowcheck(f"{SITE} --only expect --allow 'tcp dst port 80' --pcap out --json")
    (finding,) = found["findings"]
    (trace,) = finding["traces"]
    (way,) = trace["ways"]
    assert (status, found["version"], found["verdict"]) == (1, 1, "violated")
    assert trace["packet"].startswith("tcp 203.0.113.") and way["fate"] == "dropped"
    step = way["steps"][-1]
    assert (step["name"], step["file"], step["line"]) == ("web", SITE, 8)
    assert [(e["file"], e["line"]) for e in step["decisions"]] == [("examples/web-server.rules", 2)]
    with open(trace["pcap"], "rb") as file:
        assert [frame.hex() for _, frame in captures.read(file, "")] == [trace["frame"]]


def test_from_applies_to_what_follows_it(flowcheck):
    asked = "--deny 'tcp dst port 80'"
    _, found = flowcheck(f"{SITE} --only expect {asked} --from inside {asked} --json")
    assert verdicts(found) == ["violated", "holds"]


def test_after_makes_a_connection_first(flowcheck):
    file = after_site("pm-config-string web STATEFUL, allow tcp dst port 80", SEND)
    asked = "--deny 'tcp src port 80'"
    line = f"{file} --only expect --from inside {asked} --after 'tcp dst port 80' {asked} --json"
    assert verdicts(flowcheck(line)[1]) == ["holds", "violated"]


def test_what_cannot_be_told_has_a_status_of_its_own(flowcheck):
    for line, why in (
        ("examples/pms/external.svc --only expect --deny udp", "appliance"),
        (f"{SITE} --budget 10", "budget"),
        ("examples/routing-helper.svc", "routing helper"),
    ):
        status, text = flowcheck(line)
        assert status == 3 and why in text


def test_an_update_is_compared_and_keeps_the_expectations(flowcheck):
    file = after_site("fpr-expect site deny udp", SEND)
    Path("b.svc").write_text(f"service-processing {SITE}\npm-config-string web tcp\n{SEND}")
    status, text = flowcheck(f"{file} b.svc --only expect")
    assert status == 1 and "VIOLATED" in text and "[a.svc:2]" in text

    for line in ("examples/update.svc", f"examples/update.svc --against {SITE}"):
        _, found = flowcheck(f"{line} --only update --json")
        pairs = [each["traces"] for each in found["findings"] if each["traces"]]
        fates = [[each["ways"][0]["fate"] for each in pair] for pair in pairs]
        assert fates.count(["dropped", "delivered"]) >= 1 + ("--against" in line)


def test_options_are_about_what_stands_at_the_end(flowcheck):
    line = "examples/update.svc --only expect"
    assert flowcheck(f"{line} --allow 'tcp dst port 8443'")[0] == 0
    assert flowcheck(f"{line} --deny 'tcp dst port 8443'")[0] == 1
    deleted = "examples/three-platforms.svc examples/three-platforms-delete.svc"
    assert flowcheck(f"{deleted} --only expect --deny udp")[0] == 1


def test_a_standby_is_held_to_the_expectations(flowcheck):
    lines = ["service-processing examples/standby.svc", "fpr-expect office deny udp port 69"]
    send = "ssreq-send up again 192.0.2.11 50001 10"
    Path("a.svc").write_text("\n".join((*lines, send)))
    assert flowcheck("a.svc --only expect")[0] == 0
    Path("a.svc").write_text("\n".join((*lines, "pm-config-string scrub2 udp port 70", send)))
    status, text = flowcheck("a.svc --only expect")
    assert status == 1 and "with spare in place of core" in text


def test_replicas_that_differ_are_checked_together(flowcheck):
    """Either stage stops the traffic, but their two standbys together do not."""
    hosts = ("edge", 0, 1), ("a", 1, 2), ("a2", 1, 3), ("b", 2, 2), ("b2", 2, 3), ("dc", 3, 2)
    text = 'service = "s"\n[expect]\ndeny = "udp dst port 69"\n'
    for number, (name, link, host) in enumerate(hosts, 1):
        text += f'[platform.{name}]\naddress = "192.0.2.{number}"\n'
        text += f'in = "e0 10.0.{link}.{host}"\nout = "e1 10.0.{link + 1}.{10 + number}"\n'
        text += f'standby-for = "{name[0]}"\n' * name.endswith("2")
    for name in ("a", "a2", "b", "b2"):
        rule = "udp dst port 70" if name.endswith("2") else "udp dst port 69"
        text += f'[pm.wall-{name}]\non = "{name}"\ntype = "Firewall"\nconfig = "{rule}"\n'
    Path("a.toml").write_text(text)
    status, text = flowcheck("a.toml --only expect")
    assert status == 1 and text.count("in place of") == 2
    assert "with a2 in place of a and b2 in place of b" in text


REWRITING = '"Click"\nconfig = "FromDevice(in) -> ToDevice(out)"'


@pytest.mark.parametrize(
    ("pm", "cause"),
    [(REWRITING, "may change addresses in any way"), ('"Bridge"', "works on whole frames")],
)
def test_flows_are_not_shared_where_they_have_no_owner(flowcheck, pm, cause):
    text = Path(__file__).parents[2].joinpath("examples/redundant-chain.toml").read_text()
    text = text.replace("standby-for", "beside").partition('"Firewall"')[0] + pm
    Path("a.toml").write_text(text)
    (fpr,) = survey(Path("a.toml")).fprs
    assert changes.refusal(fpr, None).startswith(f"PM wall {cause}, so its flows cannot be shared")


def test_traces_share_the_state_that_they_leave(flowcheck):
    file = after_site("pm-config-string web STATEFUL, allow udp", SEND)
    out, back = "udp 1.1.1.1:5 > 2.2.2.2:53", "udp 2.2.2.2:53 > 1.1.1.1:5"

    def fates(options):
        return [e["ways"][0]["fate"] for e in flowcheck(f"{file} {options} --json")[1]["traces"]]

    assert fates(f"--from inside --trace '{back}'") == ["dropped"]
    assert fates(f"--trace '{out}' --from inside --trace '{back}'") == ["delivered"] * 2


def test_click_files_stand_in_a_row(flowcheck):
    for name, port in (("one.click", 22), ("two.conf", 23)):
        Path(name).write_text(
            "FromDevice(a) -> Classifier(12/0800) -> CheckIPHeader(14)\n"
            f"  -> IPFilter(deny tcp dst port {port}, allow all) -> ToDevice(b)\n"
        )
    asked = "--only expect --deny 'ip4 tcp dst port 22 or 23'"
    assert flowcheck(f"one.click two.conf {asked}")[0] == 0
    status, text = flowcheck(f"one.click {asked}")
    assert status == 1 and "[one.click:2]" in text


def test_a_long_way_is_shortened_in_text_alone(flowcheck):
    boxes = [checking.stateless(n) for n in range(20)]
    boxes[10] = checking.mixed(9)
    Path("a.svc").write_text(checking.command_file(boxes))
    line = "a.svc --only expect --deny 'ip4 udp'"
    text = flowcheck(line)[1]
    assert "PM p0-10 " in text and "PM p0-19 " in text and "PM p0-5 " not in text
    steps = flowcheck(f"{line} --json")[1]["findings"][0]["traces"][0]["ways"][0]["steps"]
    assert sum(each["kind"] == "PM" for each in steps) == 20


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.svc", "cannot read absent.svc"),
        ("a.svc", "a.svc:2: "),
        ("bad.click", "bad.click:2: "),
        ("empty.svc", "no FPR to check"),
        ("examples/providers.svc", "intent-plan"),
        (f"{SITE} examples/pms/guard.click", "not both"),
        (f"{SITE} --only lops", "did you mean 'loops'"),
        (f"{SITE} --deny 'tcp prot 1'", "--deny: "),
        (f"{SITE} --keep colour all", "unknown field 'colour'"),
        (f"{SITE} --from insde --deny all", "did you mean 'inside'"),
        (f"{SITE} --deny all --from inside", "--from goes ahead"),
        (f"{SITE} --after tpc --deny all", "--after: "),
        (f"{SITE} --trace 'tcp and udp'", "no packet"),
        (f"{SITE} --budget 1,5M", "is given twice"),
        (f"{SITE} --trace udp --pcap a.svc", "cannot write a.svc"),
    ],
)
def test_bad_input(flowcheck, line, cause):
    after_site("pm-config-string web alow tcp", SEND)
    Path("bad.click").write_text("FromDevice(a)\n -> Countr -> ToDevice(b)")
    Path("empty.svc").write_text("# nothing\n")
    status, text = flowcheck(line)
    assert status == 2 and cause in text


def test_names_stay_text(flowcheck):
    text = Path(SITE).read_text().replace("gateway", "'g\x1b[2J$(x)'")
    Path(SITE).write_text(text)
    shown = flowcheck(f"{SITE} --trace udp")[1]
    assert "g\\x1b[2J$(x)" in shown and "\x1b" not in shown


def test_colour_and_a_closed_pipe():
    arguments = [str(ROOT / SITE), "--only", "expect", "--deny", "tcp"]
    for no_colour in ("", "1"):
        env = os.environ | {"TERM": "xterm", "NO_COLOR": no_colour}
        output = pexpect.spawn(FLOWCHECK, arguments, env=env).read()
        assert b"VIOLATED" in output and (b"\x1b[31m" in output) == (not no_colour)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([FLOWCHECK, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
