"""The shipped plugins do their jobs in a lab, and a bad one fails no more than its request."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.fpr.validate import incompleteness
from flowsig.nslp import uni
from tests.end_to_end.domain import LONG, ROUTE, Domain, deletion, notify, route, setup
from tests.end_to_end.probes import PATIENCE, connects, eventually, kernel_entries
from tests.lab import SERVER

PLUGINS = Path(__file__).parents[2] / "plugins"
MISDEEDS = {"hang": "did not answer", "crash": "signal 9", "rubbish": "no JSON object"}
MOODY = """#!/bin/sh
request=$(cat)
case $request in
*'"prepare"'* | *'"notify"'* | *'"route"'*)
    case $request in
    *please-hang*) sleep 60 ;;
    *please-crash*) kill -9 $$ ;;
    *please-rubbish*) echo '<html>'; exit ;;
    esac
esac
printf '%s\\n' "$request" | {plugin}
"""
LATE = """#!/bin/sh
mkdir "$0.asked" 2>/dev/null && echo '{{"ok": false, "cause": "not there yet"}}' && exit
exec {plugin}
"""


@pytest.fixture(scope="module")
def folder():
    """A copy that the unprivileged daemons can reach, wherever the checkout is."""
    with tempfile.TemporaryDirectory() as name:
        copy = Path(shutil.copytree(PLUGINS, name, dirs_exist_ok=True))
        copy.chmod(0o755)
        wrapped = {
            "notify": """sed 's/.*/{"ok": true, "text": "fine"}/'""",
            "routing": copy / "route_in_order.py",
            "platform": """sed 's/.*/{"ok": true}/'""",
        }
        for kind, plugin in wrapped.items():
            (copy / kind).write_text(MOODY.format(plugin=plugin))
            (copy / kind).chmod(0o755)
        # As if flowstream were the last daemon to get ready.
        late, real = (
            copy / "flowstream_exec.py",
            Path(sys.executable).with_name("flowstream_exec.py"),
        )
        late.write_text(LATE.format(plugin=real))
        late.chmod(0o755)
        yield copy


@pytest.fixture(scope="module")
def shared(folder):
    with Domain(
        f"--set=signald.plugin-notify={folder}/notify_log.py",
        f"--set=edge:signald.plugin-routing={folder}/route_in_order.py",
        f"--set=edge:signald.service-class={folder}/subclasses.py:FrozenFlows",
        f"--set=core:signald.resourced-class={folder}/subclasses.py:TimedResourced",
        f"--set=dc:signald.plugin-platform={folder}/flowstream_exec.py",
    ) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def unwired(fpr):
    def bare(fpro):
        actions = tuple(each for each in fpro.actions if each.pattern)
        return replace(fpro, actions=actions, connections=() if fpro.pms else fpro.connections)

    return replace(fpr, fpros=tuple(map(bare, fpr.fpros)))


def test_flowstream_exec_as_the_platform_plugin(lab):
    empty = kernel_entries(lab, "dc")
    lab.do(setup(fpr=route(pms={"dc": [("Firewall", "tcp port 23"), ("Mirror", "tcp")]})))
    assert "plugin-host" in lab.processes("dc")
    assert connects(lab, SERVER, 80) and not connects(lab, SERVER, 23, PATIENCE)
    assert len(lab.do(uni.CaptureRequest(service="s0", pm="dc.pm1")).pcap) > 24
    lab.do(deletion())
    eventually(lambda: kernel_entries(lab, "dc") == empty)


def test_the_routing_helper_completes_a_route(lab):
    request = setup(fpr=unwired(route(pms={"core": [("Mirror", "udp"), ("Firewall", "tcp")]})))
    assert incompleteness(request.fpr)
    lab.do(request)
    assert lab.carried([0], 5) == {0} and not connects(lab, SERVER, 80, PATIENCE)
    assert incompleteness(lab.do(uni.ShowRequest(service="s0")).services[0].fpr) is None
    assert lab.do(request).outcome is uni.Outcome.UNCHANGED
    without = setup(1, unwired(route(1, names=("core", "dc"))))
    assert "no routing helper" in lab.refusal(without, at="core")


def test_notify_goes_both_ways(lab):
    lab.do(setup())
    lab.await_services([0])
    for origin, order in (("edge", ROUTE), ("dc", ROUTE[::-1])):
        remarks = lab.do(notify(text=f"news of {origin}"), at=origin).remarks
        assert [each.text for each in remarks] == [
            f"{node} got 'news of {origin}' for service s0" for node in order
        ]
    lab.set_link("core", "eth1", up=False)
    try:
        eventually(lambda: "edge got 'degraded: " in lab.log("edge"), LONG)
    finally:
        lab.set_link("core", "eth1", up=True)
    eventually(lambda: "edge got 'active' for service s0 from core" in lab.log("edge"), LONG)


def test_the_subclasses(lab):
    lab.do(setup(flow="frozen"))
    try:
        assert "edge: this service is frozen" in lab.refusal(deletion(flow="frozen"))
        assert "IDLE -> PREPARING" in lab.log("edge")
        assert "prepared in" in lab.log("core")
    finally:
        lab.configure("edge", "signald", service_class="")
        lab.sigmgr("edge", "restart")
        lab.do(deletion(flow="frozen"))


def test_the_nftables_platform(folder):
    plugin = f"--set=signald.plugin-platform={folder}/platform_nftables.py"
    with Domain(plugin, platforms=("edge",)) as lab:

        def route_packets():
            lab.call("edge", Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")

        def blocking(rule):
            return setup(fpr=route(names=("edge",), pms={"edge": [("Firewall", rule)]}, admits=""))

        def blocked():
            return [port for port in (23, 25) if not connects(lab, SERVER, port, 2 * PATIENCE)]

        route_packets()
        assert "flowstream" not in lab.processes("edge")
        assert blocked() == []
        lab.do(blocking("tcp port 23"))
        assert blocked() == [23]
        lab.do(blocking("tcp port 25"))
        assert "only a Firewall like" in lab.refusal(blocking("icmp"))
        lab.reboot("edge")
        route_packets()
        lab.await_services([0], "edge")
        eventually(lambda: blocked() == [25])
        lab.do(deletion())
        assert lab.exec("edge", "nft", "list", "tables").stdout == ""
        lab.do(blocking("tcp port 23"))
        lab.sigmgr("edge", "stop", "--flush")
        assert lab.exec("edge", "nft", "list", "tables").stdout == ""


def test_a_plugin_that_misbehaves_fails_that_request_alone(folder):
    options = [f"--set=signald.plugin-{k}={folder}/{k}" for k in ("notify", "routing", "platform")]
    with Domain(*options, "--set=signald.plugin-timeout=1.5", platforms=("edge",)) as lab:
        whole = route(names=("edge",))
        lab.do(setup(fpr=whole))
        pids = lab.processes("edge")
        for misdeed, cause in MISDEEDS.items():
            word = f"please-{misdeed}"
            bad = [
                notify(text=word),
                setup(1, unwired(whole), flow=word),
                setup(2, whole, flow=word),
            ]
            *failed, good = lab.ask_all([*bad, notify()])
            for reply, plugin in zip(failed, ("notify", "routing", "platform"), strict=True):
                assert f"the plugin {plugin} " in reply.cause and cause in reply.cause
            assert good.ok
            lab.do(setup(3, unwired(whole)), deletion(3))
        lab.await_services([0], "edge")
        assert lab.processes("edge") == pids
