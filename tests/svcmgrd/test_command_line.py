import json
import re
import signal
import subprocess

import pytest

from flowsig import __version__
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import Outcome, Remark, Reply, ServiceInfo, State
from tests.end_to_end.estate import service, write


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_reply_shows_its_time(svcmgrd, example, head):
    result = svcmgrd.run_file(example)
    assert (result.returncode, result.stderr) == (0, "")
    expected = r"set-up: service office \(tenant acme, flow main\) set up in [\d.]+ ms\n"
    assert re.fullmatch(expected, result.stdout)
    assert [each.name for each in head.requests[0].fpr.platforms] == ["edge", "core", "dc"]
    (reply,) = objects(svcmgrd("--json", "-k", "-", input=example))
    assert (reply["ok"], reply["outcome"], reply["label"]) == (True, "done", "set-up")
    assert reply["elapsed_ms"] > 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fpr-shwo office", "unknown command 'fpr-shwo'; did you mean 'fpr-show'?"),
        ("fpr-show ofice", "unknown FPR 'ofice'; did you mean 'office'?"),
        ("pm-config-string guard tcp prot 23", "unknown word 'prot'; did you mean"),
        ("pm-config-string buffer many", "PM 'buffer': "),
        ("pm-capture office tap nowhere/a.pcap", "there is no folder nowhere"),
        (
            "interface-add internal p p virtual ingress 1\npm-add x i Firewal True none p",
            "'Firewall'?",
        ),
    ],
)
def test_after_a_typing_mistake_nothing_was_sent(svcmgrd, example, head, line, cause):
    result = svcmgrd.run_file(example + line)
    assert (result.returncode, result.stdout, head.requests) == (2, "", [])
    (message,) = result.stderr.splitlines()
    assert message.startswith(f"a.svc:{len((example + line).splitlines())}: ")
    assert cause in message


def test_a_pm_that_is_not_required_may_be_unknown(svcmgrd, example, head):
    result = svcmgrd.run_file(example.replace("Mirror      True", "Dpi False") + "pm-show tap")
    assert (result.returncode, len(head.requests)) == (0, 1)
    assert "bypassed: unknown PM type 'Dpi'" in result.stdout


def test_check_sends_nothing(svcmgrd, example, head):
    result = svcmgrd.run_file(example, "--check", "-c", "absent.conf")
    assert (result.returncode, result.stdout, head.requests) == (0, "", [])


def test_missing_certificates_are_explained(svcmgrd, example, head, tmp_path):
    (tmp_path / "tls.conf").write_text("[signald]\nauthority = pki/authority.pem")
    result = svcmgrd.run_file(example, "-c", "tls.conf")
    assert (result.returncode, head.requests) == (2, [])
    assert "\n  sigmgr pki" in result.stderr


def test_a_refusal_stops_the_file(svcmgrd, example, head):
    head.reply = Reply("", Outcome.REFUSED, "dc", "no NIC lan0")
    result = svcmgrd.run_file(example + "service-list", "--json")
    assert (result.returncode, len(head.requests)) == (1, 1)
    assert re.fullmatch(
        r"a.svc:\d+: set-up: failed at dc after .* ms: no NIC lan0\n", result.stderr
    )
    (reply,) = objects(result)
    assert (reply["ok"], reply["platform"], reply["cause"]) == (False, "dc", "no NIC lan0")


def test_a_timeout_gives_the_command_that_tells(svcmgrd, example, head):
    head.reply = None
    result = svcmgrd.run_file(example.replace(f"{head.port} 10", f"{head.port} 0.3"))
    assert result.returncode == 1
    assert "outcome unknown" in result.stderr
    assert result.stderr.endswith(f"run: service-show office 127.0.0.1 {head.port}\n")


def test_names_and_replies_stay_text(svcmgrd, head):
    name = "[bold]:smile:\x1b[2J\x9b\n"
    service = ServiceInfo(ServiceKey("edge", "acme", name, "main"), State.ACTIVE, 3)
    head.reply = Reply("", Outcome.DONE, services=(service,), remarks=(Remark("edge", name),))
    shown = svcmgrd("service-list").stdout
    assert shown.count(r"[bold]:smile:\x1b[2J\x9b\n") == 2
    assert shown.replace("\n", "").isprintable()
    (listed,) = objects(svcmgrd("--json", "service-list"))[0]["services"]
    expected = {"tenant": "acme", "service": name, "flow": "main", "state": "active"}
    assert listed.items() >= expected.items()


def test_show_commands(svcmgrd, example):
    text = example + "\n".join(
        [
            "interface-config-string edge-in Eth0, BURST 10",
            "interface-show edge-in",
            "pm-show guard",
            "platform-show core",
            "fpr-show",
        ]
    )
    shown = [" ".join(line.split()) for line in svcmgrd.run_file(text).stdout.splitlines()]
    assert {
        "edge-in external lan0 ingress 10.10.0.1 Eth0 (no effect), BURST 10 (no effect)",
        "1 deny tcp port 23",
        "2 allow all",
        "c2 scrub-in scrub-out scrub",
        "FPR office: valid",
        "to-dc core tun-downstream core-out to dc-in (from-core)",
    } <= set(shown)
    _, interfaces, pms, platforms, fprs = objects(svcmgrd.run_file(text, "--json"))
    assert interfaces["interfaces"][0]["no_effect"] == ["Eth0", "BURST 10"]
    assert pms["pms"][0]["rules"] == ["deny tcp port 23", "allow all"]
    assert platforms["platforms"][0]["platform"]["name"] == "core"
    assert len(fprs["fprs"][0]["fpros"]) == 3


def test_a_capture_has_standard_output_to_itself(svcmgrd, head, tmp_path):
    head.reply = Reply("", Outcome.DONE, pcap=b"\xd4\xc3\xb2\xa1\0")
    result = svcmgrd(input=b"help\npm-capture s tap -\npm-capture s tap a.pcap", text=False)
    assert result.stdout == (tmp_path / "a.pcap").read_bytes() == head.reply.pcap
    head.reply = Reply("", Outcome.REFUSED, cause="no such PM")
    assert svcmgrd("pm-capture", "s", "tap", "a.pcap").returncode == 1
    assert (tmp_path / "a.pcap").read_bytes() == result.stdout


def test_a_closed_pipe_does_not_stop_the_file(svcmgrd, example, head):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([svcmgrd.program], env=svcmgrd.env, **pipes) as process:
        process.stdout.close()
        process.stdin.write(f"help\n{example}\nfpr-show".encode())
        process.stdin.close()
        assert process.stderr.read() == b""
    assert (process.returncode, len(head.requests)) == (0, 1)


def test_help_and_version(svcmgrd):
    assert "svcmgrd -k service.svc" in svcmgrd("--help").stdout
    assert svcmgrd("--version").stdout == f"svcmgrd {__version__}\n"
    assert (
        svcmgrd("-k", "absent.svc").stderr == "cannot read absent.svc: No such file or directory\n"
    )


def test_a_set_up_loads_no_heavy_library(svcmgrd, example):
    svcmgrd.env["PYTHONPROFILEIMPORTTIME"] = "1"
    loaded = {line.split("|")[-1].strip() for line in svcmgrd.run_file(example).stderr.splitlines()}
    assert "flowsig.client" in loaded
    assert not loaded & {"asyncio", "cryptography", "pyroute2", "readline", "rich"}


def test_a_slow_folder_shows_progress_and_ends_at_ctrl_c(svcmgrd, head):
    head.reply = None
    write(svcmgrd.folder / "net", name="", s0=service(0, more=f'api = "127.0.0.1:{head.port}"'))
    command = [svcmgrd.program, "apply", "net"]
    options = {"env": svcmgrd.env, "cwd": svcmgrd.folder, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        assert process.stderr.readline() == "apply: asking the heads\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
