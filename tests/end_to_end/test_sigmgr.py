"""sigmgr, as an operator meets it on a fresh host."""

import json
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.end_to_end.domain import LONG, PLATFORMS, Domain, route, setup
from tests.end_to_end.probes import eventually
from tests.lab import Lab

ALONE = route(names=("edge",))


@pytest.fixture(scope="module")
def shared():
    with Domain("--no-daemons", platforms=("edge",)) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    file = shared.folder("edge") / "sigmgr.conf"
    text = file.read_text()
    yield shared
    file.write_text(text)
    shared.sigmgr("edge", "stop")


def status(lab):
    return json.loads(lab.sigmgr("edge", "status", "--json", check=False).stdout)


def failure(lab, *arguments):
    done = lab.sigmgr("edge", *arguments, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr


def test_a_usual_start_warns_of_nothing(lab):
    lab.sigmgr("edge", "start")
    told = lab.log("edge").lower()
    assert "is ready" in told and "warning" not in told


def test_start_twice_restart_and_stop(lab):
    assert "is not running" in failure(lab, "reload")
    assert "sigmgr start" in failure(lab, "recover")
    assert "is ready" in lab.sigmgr("edge", "start").stdout
    lab.do(setup(fpr=ALONE))
    first = status(lab)
    assert first["running"]
    assert "running already" in lab.sigmgr("edge", "start").stdout
    assert "running already" in failure(lab, "run")
    assert status(lab) == first
    lab.sigmgr("edge", "restart")
    assert set(status(lab)["pids"].values()).isdisjoint(first["pids"].values())
    lab.await_services([0], "edge")

    # A mistake in the file stops nothing that runs.
    second = lab.processes("edge")
    lab.configure("edge", "signald", secruity="none")
    for command in ("restart", "reload"):
        assert "security" in failure(lab, command)
    assert lab.processes("edge") == second and lab.services()


def test_daemons_that_outlive_their_supervisor_are_replaced(lab):
    lab.sigmgr("edge", "start")
    orphans = lab.processes("edge")
    lab.kill("edge", "sigmgr")
    assert not status(lab)["running"]
    lab.sigmgr("edge", "start")
    assert status(lab)["running"]
    assert set(lab.processes("edge").values()).isdisjoint(orphans.values())


@pytest.mark.parametrize(
    ("address", "port", "kind"),
    [
        (PLATFORMS["edge"].address, 50001, socket.SOCK_STREAM),
        (PLATFORMS["edge"].address, 50002, socket.SOCK_DGRAM),
    ],
)
def test_a_port_in_use(lab, address, port, kind):
    with lab.socket("edge", kind=kind) as taken:
        if kind == socket.SOCK_STREAM:
            taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind((address, port))
        if kind == socket.SOCK_STREAM:
            taken.listen()
        said = failure(lab, "start")
    assert str(port) in said and "in use" in said
    assert status(lab)["pids"] == {}


def test_run_stays_in_the_foreground(lab):
    running = lab.popen("edge", "sigmgr", "run", stdout=subprocess.PIPE, text=True)
    assert running.stdout.readline() == "edge is ready\n"
    pids = status(lab)["pids"]
    assert pids["sigmgr"] == running.pid
    running.send_signal(signal.SIGINT)
    assert running.wait(LONG) == 0
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids.values()))


def test_security_none(lab, tmp_path):
    lab.configure("edge", "signald", security="none", authority=tmp_path / "absent.pem")
    lab.sigmgr("edge", "start")
    file = tmp_path / "svcmgrd.conf"
    file.write_text(f"[signald]\nsecurity = none\nservice-api-addr = {PLATFORMS['edge'].address}\n")
    assert (
        '"ok": true' in lab.exec("operator", "svcmgrd", "-c", file, "--json", "service-list").stdout
    )


FRESH_HOST = """
cp -a /etc/. {scratch}
rm -rf {scratch}/flowsig {scratch}/sigmgr.conf {scratch}/svcmgrd.conf
cp {config} {scratch}/sigmgr.conf
mount --bind {scratch} /etc
mount -t tmpfs var /var
mount -t tmpfs run /run
mount -t bpf bpf /sys/fs/bpf
unset SIGMGR_CONF SVCMGRD_CONF
"""


def test_the_papers_file_and_the_commands_that_make_certificates(shared_inputs, tmp_path):
    """With every path at its default, in a mount namespace that has an /etc and /var of its own."""
    prelude = FRESH_HOST.format(
        scratch=shlex.quote(str(tmp_path)), config=shlex.quote(str(shared_inputs / "sigmgr.conf"))
    )
    with Lab(shared_inputs / "three-platforms.svc", "--no-daemons") as lab:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ("unshare", "--mount", "--propagation", "private", "sh")
        shell = lab.popen("platform0", *command, text=True, bufsize=1, **pipes)

        def run(script):
            print(f"{script}\necho status $?", file=shell.stdin)
            output = ""
            while not (line := shell.stdout.readline()).startswith("status "):
                assert line, output
                output += line
            return int(line.split()[1]), output

        assert run(f"set -e\n{prelude}set +e")[0] == 0
        failed, said = run("sigmgr start")
        advice = [line.partition("(")[0] for line in said.splitlines() if line.startswith("  ")]
        assert failed and len(advice) == 2
        for line in (*advice, "sigmgr start", "sigmgr pki issue admin me"):
            failed, said = run(line)
            assert not failed, said
        status, listed = run("svcmgrd service-list 10.0.2.163 50001")
        assert status == 0 and listed.startswith("No services.\nAsked ")
        assert (
            run("test -s /var/signald.log -a -s /var/transportd.log && sigmgr stop --flush")[0] == 0
        )


def test_run_tells_systemd_when_it_is_ready_and_logs_are_rotated(lab, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        lab.popen("edge", "env", f"NOTIFY_SOCKET={tmp_path}/notify", "sigmgr", "run")
        assert manager.recv(100) == b"READY=1"
    assert status(lab)["running"]
    logs = list((lab.folder("edge") / "log").glob("*.log"))
    assert len(logs) >= 4
    for each in logs:
        each.rename(tmp_path / each.name)
    lab.sigmgr("edge", "reload")
    eventually(lambda: all(each.exists() for each in logs))
