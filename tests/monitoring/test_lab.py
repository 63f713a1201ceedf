"""Seeing what services do, through real daemons: commands, metrics, the dissector, odd names."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pexpect
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from flowsig.client import watching
from flowsig.nslp import broker_api, uni
from flowsig.nslp.broker import Attachment, Registration
from flowsig.nslp.model import Platform, Standby
from flowsig.runtime.metrics import METRICS
from tests.end_to_end.domain import (
    LONG,
    PLATFORMS,
    ROUTE,
    Domain,
    deletion,
    notify,
    route,
    setup,
    tenant_options,
)
from tests.end_to_end.probes import eventually, svcmgrd
from tests.lab import CLIENT, FLOWLAB, SERVER, flowlab
from tests.monitoring.reference import DISSECTOR, ROOT

PORTS = {"signald": 19501, "transportd": 19502, "flowstream": 19503}
BLOCKED = 8080
# Enough rules for a Prepare that GIST must cut into pieces.
PADDING = "".join(f"deny udp dst port {20000 + n}, " for n in range(900))
RULES = f"deny udp dst port {BLOCKED}, {PADDING}allow all"


@pytest.fixture(scope="module")
def folder():
    """One that the unprivileged daemons can reach and write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        for plugin in ("notify_log.py", "route_in_order.py"):
            shutil.copy(ROOT / "plugins" / plugin, name)
        yield Path(name)


@pytest.fixture(scope="module")
def odd_platform(folder):
    """The name of the lab's fourth platform: as odd as one word of a configuration can be."""
    name = f"a\"'<b>&$(>{folder}/ran)`\\\x1b[31m"
    with mock.patch.dict(PLATFORMS, {name: Platform(name, "192.0.2.15", 50002)}):
        yield name


@pytest.fixture(scope="module")
def lab(folder, odd_platform):
    options = (
        "--set=metrics.serve=yes",
        "--set=core:metrics.max-services=1",
        f"--set=edge:signald.key-log={folder}/keys",
        f"--set=signald.plugin-notify={folder}/notify_log.py",
        f"--set=edge:signald.plugin-routing={folder}/route_in_order.py",
        f"--set=dc:signald.plugin-platform={Path(FLOWLAB).with_name('flowstream_exec.py')}",
        *tenant_options("acme", prefixes="198.18.0.0/16"),
        *tenant_options("other", prefixes="198.18.0.0/16"),
    )
    with Domain(*options, platforms=(*ROUTE, odd_platform)) as lab:
        command = "tcpdump --immediate-mode -B 16384 -U -i any -w - portrange 50001-50002"
        with open(folder / "capture", "wb") as file:
            tcpdump = lab.popen("edge", *command.split(), stdout=file, stderr=subprocess.PIPE)
        while b"listening" not in (line := tcpdump.stderr.readline()):
            assert line
        lab.do(setup(0, route(0, pms={"edge": [("Mirror", "tcp")], "core": [("Firewall", RULES)]})))
        lab.await_traffic([0])
        tcpdump.send_signal(signal.SIGINT)
        lab.sender = lab.socket("client", kind=socket.SOCK_DGRAM)
        lab.sender.bind((CLIENT, 0))
        yield lab


def drop(lab, count):
    """Returns how many the firewall has dropped in all."""

    def dropped():
        read = uni.ReadRequest(service="s0", pm="core.pm0", handler="hits")
        return int(lab.do(read).text.split()[0])

    wanted = dropped() + count
    for _ in range(count):
        lab.sender.sendto(b"x", (SERVER, BLOCKED))
    eventually(lambda: dropped() == wanted, LONG)
    return wanted


def printed(lab, *words):
    return lab.exec("operator", "svcmgrd", *words).stdout


def events(lab, service="", tenant=None):
    return lab.do(uni.EventsRequest(service=service), tenant=tenant).events


def scrape(lab, node, port, path="/metrics"):
    def get():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=LONG)) as link:
            link.request("GET", path)
            reply = link.getresponse()
            return reply.read().decode() if reply.status == 200 else reply.status

    return lab.call(node, get)


def checked(text):
    """The samples of a scrape that promtool accepts."""
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def value(samples, name, **labels):
    (found,) = (e.value for e in samples if e.name == name and labels.items() <= e.labels.items())
    return found


def test_why_needs_no_address_and_tells_the_hits(lab):
    count = drop(lab, 3)
    assert printed(lab, "why", "s0", f"udp dst port {BLOCKED}").split("\n")[:2] == [
        f"Dropped on core by PM core.pm0 (Firewall), rule 1: deny udp dst port {BLOCKED}",
        f"  that rule has matched {count} packets",
    ]
    (shown,) = svcmgrd(lab, "why", "s0", "22")
    assert [(each["outcome"], each["state"]) for each in shown["answers"]] == [
        ("gets-through", "active")
    ]


def test_service_show_has_the_drops_of_each_pm(lab):
    count = drop(lab, 2)
    row = rf"^core +core.pm0 \(Firewall\) +[1-9]\d* +{count} +dropped {count}$"
    assert re.search(row, printed(lab, "service-show", "s0"), re.M)


def test_rates(lab):
    with lab.client() as client:
        meter = watching.Meter()
        lab.call("operator", meter.more, client)
        drop(lab, 7)
        view = lab.call("operator", meter.more, client)
    rates = {each.tally.pm: each for each in view.rates if each.tally.pm}
    assert rates["core.pm0"].dropped * view.seconds == pytest.approx(7)
    assert rates["edge.pm0"].passed * view.seconds == pytest.approx(7)
    assert (rates["core.pm0"].passed, rates["core.pm0"].causes) == (0, ("dropped",))


def test_top_is_live_on_a_terminal_and_a_snapshot_in_a_pipe(lab):
    piped = lab.popen("operator", "svcmgrd", "--json", "top", stdout=subprocess.PIPE)
    words, env = ["exec", lab.name, "operator", "svcmgrd", "top"], os.environ | {"TERM": "xterm"}
    options = {"encoding": "utf-8", "timeout": LONG, "dimensions": (24, 80)}
    with closing(pexpect.spawn(FLOWLAB, words, env=env, **options)) as top:
        top.expect_exact("DROPPED/S")
        top.expect(rf"core.pm0 +\d+ +\d+ +\d+ +{drop(lab, 5)} +dropped")
        top.sendintr()
        top.expect_exact("\x1b[?1049l")
        assert top.wait() == 0
    (service,) = json.loads(piped.communicate(timeout=LONG)[0])["services"]
    assert [each["pm"] for each in service["pms"]] == ["edge.pm0", "", "core.pm0", "", ""]


def test_a_tenant_sees_its_own_events(lab):
    lab.do(setup(1), tenant="acme")
    lab.do(uni.WriteRequest(service="s1", pm="dc.pm0", handler="rules", value="udp port 70"))
    lab.refusal(setup(1, expected=9), tenant="acme")
    lab.refusal(deletion(1), tenant="other")
    lab.do(deletion(1), tenant="acme")
    lab.do(deletion(1), tenant="acme")
    assert [(each.kind, each.by) for each in events(lab, "s1", "acme")] == [
        ("set-up", "tenant acme"),
        ("updated", "admin operator"),
        ("refused", "tenant acme"),
        ("deleted", "tenant acme"),
    ]
    assert [(each.kind, each.by) for each in events(lab, "", "other")] == [
        ("refused", "tenant other")
    ]
    assert len(events(lab, "s1")) == 5


def test_a_flood_of_refusals_is_bounded_and_pushes_no_change_out(lab):
    feed = watching.Feed("flood")
    with lab.client() as client:
        assert lab.call("operator", feed.more, client) == ()
        lab.ask_all([deletion(service="flood", head="core")] * 1100)
        missed, *kept = lab.call("operator", feed.more, client)
        assert lab.call("operator", feed.more, client) == ()
    assert (missed.kind, len(kept)) == ("missed", 1000)
    assert [each.kind for each in events(lab, "s0")] == ["set-up"]


def test_metrics(lab):
    count = drop(lab, 1)
    lab.do(setup(2))
    found = {name: checked(scrape(lab, "edge", port)) for name, port in PORTS.items()}
    assert value(found["signald"], "flowsig_services", state="active") == 2
    assert value(found["signald"], "flowsig_peer_up", peer="dc") == 1
    assert value(found["signald"], "flowsig_setup_duration_seconds_count") >= 2
    assert value(found["transportd"], "flowsig_gist_payload_bytes_total", direction="sent") > 20000
    assert all(value(each, "process_resident_memory_bytes") for each in found.values())
    core = checked(scrape(lab, "core", PORTS["flowstream"]))
    assert value(core, "flowsig_pm_drops_total", service="s0", pm="core.pm0") == count
    assert value(core, "flowsig_shares_left_out") == 1
    assert not any(each.labels.get("service") == "s2" for each in core)
    assert scrape(lab, "edge", PORTS["signald"], "/") == 404
    with pytest.raises(ConnectionRefusedError):
        lab.socket("operator").connect((PLATFORMS["edge"].address, PORTS["signald"]))
    lab.do(deletion(2))
    names = {re.sub("_count$", "", each.name) for each in sum(found.values(), core)}
    absent = {each.name for each in METRICS if each.daemon != "svcbrokerd"} - names
    assert absent == {"flowsig_service_degraded", "flowsig_service_carrying"}


def test_the_brokers_metrics(lab, folder):
    file = folder / "svcbrokerd.conf"
    file.write_text(
        "[svcbrokerd]\nprovider = alpha\nlog = broker.log\n[sigmgr]\nrun-dir = run\n"
        "state-dir = state\n[signald]\nsecurity = none\n[metrics]\nserve = yes\n"
    )
    lab.exec("operator", "svcbrokerd", "-c", file, "start")
    one = Registration(PLATFORMS["edge"], (Attachment("lan0", "10.0.0.1"),), 4e9, 1e9)
    with lab.socket("operator", timeout=LONG) as link, link.makefile("rb") as lines:
        link.connect(("127.0.0.1", 50010))
        link.sendall(broker_api.encode(broker_api.Register(one)))
        assert lines.readline() and lines.readline()
    found = checked(scrape(lab, "operator", 19504))
    assert value(found, "flowsig_broker_platform_up", platform="edge") == 1
    assert value(found, "flowsig_broker_platform_load_ratio", provider="alpha") == 0.25
    assert value(found, "flowsig_broker_requests_total", request="register", outcome="done") == 1


@pytest.mark.parametrize("passes", [[], ["-2"]])
def test_the_dissector(lab, folder, passes):
    fields = "gist.type nslp.type nslp.service nslp.pm.config gist.nli.identity nslp.reply.outcome"
    fields = [*fields.split(), "nslp.generation.number", "nslp.unknown", "_ws.expert.message"]
    command = ["tshark", *passes, "-n", "-r", folder / "capture", "-Tjson"]
    command += ["-X", f"lua_script:{DISSECTOR}", "-o", f"tls.keylog_file:{folder}/keys"]
    command += ["-Y", "gist or nslp or _ws.lua.error", *(f"-e{each}" for each in fields)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Lua" not in done.stderr, done.stderr
    packets = [each["_source"]["layers"] for each in json.loads(done.stdout)]
    seen = {name: {text for each in packets for text in each.get(name, ())} for name in fields}
    assert seen["gist.type"] >= {"0", "1", "2", "3"}
    assert seen["gist.nli.identity"] >= {"edge", "core"}
    assert (seen["nslp.service"], seen["nslp.reply.outcome"]) == ({"s0"}, {"done"})
    assert (seen["nslp.generation.number"], seen["nslp.unknown"]) == ({"1"}, set())
    assert not any(re.search("Lua|Malformed|short|past", e) for e in seen["_ws.expert.message"])
    # The request on the Service-UNI, and the Prepare that was joined from GIST's pieces.
    whole = (each for each in packets if RULES in each.get("nslp.pm.config", ()))
    assert {kind for each in whole for kind in each["nslp.type"]} >= {"2", "64"}


def test_names_stay_text(lab, folder):
    odd = f"\"a' <b>&$(touch {folder}/ran)`\\\x1b[31m\nforged"
    fpr = route(3, pms={"dc": [("Firewall", "udp")]})
    tail = fpr.fpros[2]
    connections = tuple(replace(each, pm=each.pm and odd) for each in tail.connections)
    tail = replace(tail, pms=(replace(tail.pms[0], name=odd),), connections=connections)
    names = {"service": "odd", "tenant": odd, "flow": odd}
    lab.do(setup(3, replace(fpr.with_fpro(2, tail), name=odd), **names))
    lab.do(setup(4, service=odd))
    head = PLATFORMS["edge"].address
    told = lab.do(uni.NotifyRequest(service=odd, tenant="acme", flow="main", head=head, text=odd))
    assert told.remarks[2].text == f"dc got {odd!r} for service {odd}"

    commands = "why odd udp\nservice-show odd\nservice-list\nevents\ntop odd\nservice-graph odd\n"
    commands += f"service-graph odd {folder}/graph.svg"
    texts = [lab.exec("operator", "svcmgrd", "-k", "-", input=commands).stdout]
    escaped = odd.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert texts[0].startswith(f"Dropped on dc by PM {escaped} (Firewall), rule 1: deny udp\n")
    assert f"[{escaped}: Firewall]" in texts[0]
    svg = ElementTree.parse(folder / "graph.svg").getroot()
    tags = {each.tag.partition("}")[2] for each in svg.iter()}
    assert tags == {"svg", "title", "style", "marker", "path", "rect", "text"}
    assert list(svg.itertext()).count(re.sub("[\x1b\n]", "\ufffd", odd)) == 2

    texts.append(scrape(lab, "dc", PORTS["flowstream"]))
    label = escaped.replace("`\\", "`\\\\")
    assert value(checked(texts[-1]), "flowsig_pm_packets_total", pm=label, tenant=label) == 0
    assert "$(touch" in lab.log("dc")
    texts += (path.read_text() for name in ROUTE for path in lab.folder(name).glob("log/*"))
    audit = (lab.folder("edge") / "state/audit.log").read_text()
    assert odd in {json.loads(line).get("service") for line in audit.splitlines()}
    assert not any("\x1b" in text for text in (*texts, audit))
    assert not any("\nforged" in text for text in (*texts, audit))
    assert not (folder / "ran").exists()
    lab.do(deletion(**names), deletion(service=odd))


def test_a_platforms_name_stays_text(lab, folder, odd_platform):
    def unjoined(middle):
        """Without connections or tunnels, so that the routing plugin gets every name."""
        fpr = route(6, ("edge", odd_platform, "dc"), {odd_platform: [("Firewall", "udp")]})
        head, second, tail = fpr.fpros
        second = replace(second, platform=replace(second.platform, name=middle))
        fpros = (
            replace(head, actions=head.actions[-1:]),
            replace(second, connections=(), actions=()),
            replace(tail, actions=()),
        )
        return replace(fpr, fpros=fpros)

    # A request can name one that no configuration can.
    absent = f"{odd_platform}\nforged"
    assert lab.refusal(setup(6, unjoined(absent))).startswith(f"{absent}: cannot be reached")
    lab.do(setup(6, unjoined(odd_platform)))
    (service,) = lab.do(uni.ShowRequest(service="s6")).services
    assert [each.platform for each in service.shares] == ["edge", odd_platform, "dc"]
    assert service.fpr.fpros[1].actions[0].name == f"tunnel-{odd_platform}.in"
    assert lab.do(notify(6)).remarks[1].text == f"{odd_platform} got 'hello' for service s6"

    commands = f"service-graph s6\nevents s6\nservice-graph s6 {folder}/platform.svg"
    texts = [lab.exec("operator", "svcmgrd", "-k", "-", input=commands).stdout]
    escaped = odd_platform.replace("\x1b", "\\x1b")
    assert f"\n{escaped} (192.0.2.15)\n" in texts[0]
    assert f"{escaped}\\nforged: cannot be reached" in texts[0]
    title = odd_platform.replace("\x1b", "\ufffd") + " (192.0.2.15)"
    assert title in ElementTree.parse(folder / "platform.svg").getroot().itertext()

    label = escaped.replace("`\\", "`\\\\")
    texts += scrape(lab, "edge", PORTS["signald"]), scrape(lab, odd_platform, PORTS["flowstream"])
    assert value(checked(texts[1]), "flowsig_peer_up", peer=label) == 1
    assert value(checked(texts[2]), "flowsig_shares", platform=label) == 1
    assert escaped in lab.log("edge", "transportd")
    for name in lab.platforms:
        files = (*lab.folder(name).glob("log/*"), lab.folder(name) / "state/audit.log")
        texts += (each.read_text() for each in files)
    assert not any("\x1b" in text or "\nforged" in text for text in texts)
    assert not (folder / "ran").exists()
    lab.do(deletion(6))


def test_a_failure_is_seen_as_it_happens(lab, odd_platform):
    """The last one: it leaves core dead."""
    spare = replace(route(names=("edge", odd_platform, "dc")).fpros[1], actions=())
    lab.do(setup(5, replace(route(5), standbys=(Standby("core", spare),))))
    words = "svcmgrd", "--json", "events-follow", "s5"
    follower = lab.popen("operator", *words, stdout=subprocess.PIPE)
    watchdog = threading.Timer(LONG, follower.kill)
    watchdog.start()
    kinds = (json.loads(line)["kind"] for line in follower.stdout)
    assert next(kinds) == "set-up"
    lab.kill("core")
    flowlab("cut", lab.name, "core", "eth0")
    wanted, seen = {"platform-lost", "degraded", "failover"}, set()
    while not seen >= wanted:
        seen.add(next(kinds))
    follower.send_signal(signal.SIGINT)
    watchdog.cancel()
    assert (follower.wait(LONG), seen) == (0, wanted)
    answer = printed(lab, "why", "s0", "22")
    assert answer.startswith("No rule stops it, but the service is degraded: ")
    assert "the link from edge to core is down" in answer
    found = checked(scrape(lab, "edge", PORTS["signald"]))
    assert value(found, "flowsig_service_degraded", service="s0") == 1
    assert value(found, "flowsig_peer_up", peer="core") == 0
    carrying = checked(scrape(lab, "edge", PORTS["flowstream"]))
    assert value(carrying, "flowsig_service_carrying") == 1
