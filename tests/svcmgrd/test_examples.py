"""Every file in examples/ runs in its lab, and does to packets what its comments say."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.end_to_end.probes import eventually

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FLOWLAB = Path(sys.executable).with_name("flowlab")
TRAFFIC = [sys.executable, EXAMPLES / "traffic.py"]
DEMO = [sys.executable, EXAMPLES / "demo.py"]
SERVER = ("198.19.0.2", "fd00:19::2")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on(node, *command):
    return run(FLOWLAB, "exec", "example", node, *command)


@contextlib.contextmanager
def lab(name, *flows, options=(), tenant=()):
    run(FLOWLAB, "up", EXAMPLES / name, "--name", "example", *options)
    try:
        serve = [FLOWLAB, "exec", "example", "server", *TRAFFIC, "serve", *flows]
        with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline()
            run(FLOWLAB, "exec", *tenant, "example", "operator", "svcmgrd", "-k", EXAMPLES / name)
            yield
    finally:
        run(FLOWLAB, "down", "example")


def reached(flow, seconds, addresses=SERVER):
    found = on("client", *TRAFFIC, "probe", str(seconds), ",".join(addresses), flow)
    return tuple(line.split()[0] for line in found.splitlines())


def test_every_example_is_run_here():
    sources = Path(__file__).read_text() + DEMO[1].read_text()
    sources += (EXAMPLES / "demo_providers.py").read_text()
    for name in ("test_claims.py", "test_main_job.py"):
        sources += (EXAMPLES.parent / "tests/end_to_end" / name).read_text()
    assert [each.name for each in EXAMPLES.glob("*.svc") if f'"{each.name}"' not in sources] == []


def test_one_firewall_and_its_update():
    with lab("one-firewall.svc", "tcp/443", "tcp/8443"):
        assert (reached("tcp/443", 10), reached("tcp/8443", 0.5)) == (SERVER, ())
        shown = on("operator", "svcmgrd", "-k", EXAMPLES / "update.svc")
        assert "is unchanged at generation 1" in shown
        assert "updated to generation 2" in shown
        assert reached("tcp/8443", 10) == SERVER


@pytest.mark.long
def test_filter():
    outside = "198.19.1.2"
    with lab("filter.svc", "udp/7", options=("--server", outside)):
        assert reached("udp/7", 10, SERVER[1:]) == SERVER[1:]
        assert reached("udp/7", 0.5, [outside]) == ()


def test_redirect():
    with lab("redirect.svc", "tcp/8080"):
        virtual = ("198.19.0.80", "fd00:19::80")
        assert (reached("tcp/80", 10, virtual), reached("tcp/8080", 0.5)) == (virtual, ())


@pytest.mark.long
def test_reroute():
    def sent_by(nic):
        return int(on("gateway", "cat", f"/sys/class/net/{nic}/statistics/tx_bytes"))

    with lab("reroute.svc", "udp/873", "udp/7"):
        assert reached("udp/7", 10) == reached("udp/873", 10) == SERVER
        for flow, nic, other in (("7", "wan0", "wan1"), ("873", "wan1", "wan0")):
            before = sent_by(nic), sent_by(other)
            on("client", "bash", "-c", f"printf %9000s >/dev/udp/{SERVER[0]}/{flow}")
            assert sent_by(nic) - before[0] > 2000 > sent_by(other) - before[1]


@pytest.mark.long
def test_standby():
    def shown():
        return on("operator", "svcmgrd", "service-show", "office")

    with lab("standby.svc", "udp/7", "udp/69"):
        assert "spare (standby for core)" in shown()
        on("core", "sigmgr", "stop", "--flush")
        eventually(lambda: re.search(r"spare +active +carrying", shown()), 40)
        assert (reached("udp/7", 10), reached("udp/69", 0.5)) == (SERVER, ())


def test_tenant():
    options = ("--set=tenant acme.nics=lan0 wan0", "--set=tenant acme.prefixes=198.18.0.0/24")
    with lab("tenant.svc", "udp/7", options=options, tenant=("--tenant", "acme")):
        assert reached("udp/7", 10, SERVER[:1]) == SERVER[:1]
        audit = on("gateway", "sh", "-c", 'cat "${SIGMGR_CONF%/*}/state/audit.log"')
        assert '"role": "tenant", "name": "acme"' in audit
        stranger = [FLOWLAB, "exec", "--tenant", "nobody", "example", "operator", "true"]
        assert b"has no tenant 'nobody'" in subprocess.run(stranger, capture_output=True).stderr


def test_routing_helper():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        helper = shutil.copy(EXAMPLES.parent / "plugins/route_in_order.py", folder)
        options = (f"--set=signald.plugin-routing={helper}",)
        with lab("routing-helper.svc", "tcp/80", "tcp/23", options=options):
            assert (reached("tcp/80", 10), reached("tcp/23", 0.5)) == (SERVER, ())


def test_ctrl_c_in_the_demo_leaves_nothing():
    before = run("ip", "netns", "list")
    with subprocess.Popen([DEMO[0], "-u", DEMO[1]], stdout=subprocess.PIPE) as demo:
        assert demo.stdout.readline().startswith(b"1.")
        demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=120)
    assert demo.returncode == 130
    assert run("ip", "netns", "list") == before
