"""One provider with four platforms, and three brokers on a real etcd.

client - a1 - a2 - a4 - server, and by a3 where a2 will not do.
"""

import itertools
import os
import random
import select
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowlab import programs, record
from flowsig import lang
from flowsig.client import Client
from flowsig.client.broker import BrokerClient
from flowsig.nslp import broker_api as api
from flowsig.nslp import uni
from flowsig.nslp.broker import Intent, Registration, WantedPm
from flowsig.nslp.model import Connection, Direction, Fpr, Fpro, Interface, Platform
from flowsig.runtime import settings
from tests.end_to_end.probes import arrives_intact, connect, eventually, pings, svcmgrd
from tests.end_to_end.steady import Steady
from tests.lab import CLIENT, SERVER, Lab

ROOT = Path(__file__).parents[2]
TOPOLOGY = """
version = 1
client = "a1"
server = "a4"
peerings = []
[provider.alpha]
platforms = ["a1", "a2", "a3", "a4"]
links = [["a1", "a2"], ["a2", "a4"], ["a1", "a3", 2], ["a3", "a4", 2]]
brokers = 3
"""
BROKERS = ("alpha-broker", "alpha-broker2", "alpha-broker3")
VICTIM = int(os.environ.get("FLOWSIG_VICTIM", "0"))
"""Which broker dies, with its etcd member. All three speak to that of the first."""
LONG = 60
# The ends have room to forward, but not for this PM.
WALL = WantedPm("wall", "Firewall", "udp dst port 69", cycles=10_000_000)
OFFICE = Intent("office", "acme", CLIENT, SERVER, (WALL,), objective="delay")


class Provider(Lab):
    def settings(self, first=0, folder=None):
        own = settings.read((folder or self.folder("operator")) / "svcmgrd.conf")
        addresses = own.broker.addresses
        order = addresses[first:] + addresses[:first]
        return replace(own, broker=replace(own.broker, addresses=order))

    def ask(self, request, own=None, timeout=LONG):
        with BrokerClient(own or self.settings()) as client:
            return self.call("operator", client.send, request, timeout)

    def do(self, request):
        reply = self.ask(request)
        assert reply.ok, reply
        return reply

    def at_head(self, request):
        with Client("10.1.0.1", 50001, self.settings()) as client:
            return self.call("operator", client.send, request)

    def running(self):
        """The route of each service, by the head's word."""
        reply = self.at_head(uni.ListRequest())
        assert reply.ok, reply
        alive = [each for each in reply.services if each.state is not uni.State.DELETING]
        return sorted((each.key.service, [at.name for at in each.route]) for each in alive)

    def processes(self, node):
        lab = record.load(self.name)
        return programs.running(lab, lab.nodes[node])

    def kill(self, node, *names):
        pids = self.processes(node)
        for pid in map(pids.get, names or pids):
            handle = os.pidfd_open(pid)
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            select.select([handle], [], [], LONG)
            os.close(handle)

    def await_platforms(self):
        def are_alive(first):
            shown = self.ask(api.Show(), self.settings(first)).platforms
            return [each.state for each in shown] == 4 * ["alive"]

        for first in range(3):
            eventually(lambda: are_alive(first), LONG)  # noqa: B023

    def logs(self):
        return "".join((self.folder(each) / "log/svcbrokerd.log").read_text() for each in BROKERS)


@pytest.fixture(scope="module")
def shared():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "alpha.toml").write_text(TOPOLOGY)
        helper = shutil.copy(ROOT / "plugins/route_in_order.py", folder)
        options = (
            *(f"--set={each}:broker.capacity=8e9" for each in ("a1", "a4")),
            *(f"--set={each}:broker.capacity=20e9" for each in ("a2", "a3")),
            *(f"--set={each}:tenant acme.prefixes=198.18.0.0/24" for each in BROKERS),
            *(f"--set={each}:tenant acme.max-services=1" for each in BROKERS),
            *(f"--set={each}:svcbrokerd.lost-after=5" for each in BROKERS),
            f"--set=a1:signald.plugin-routing={helper}",
            "--set=a1:signald.plugin-timeout=30",
        )
        with Provider(folder / "alpha.toml", *options) as lab:
            yield lab
            assert "Traceback" not in lab.logs()


@pytest.fixture
def lab(shared):
    shared.await_platforms()
    yield shared
    for each in shared.do(api.Show()).services:
        shared.do(api.Delete(each.service, each.tenant))
    eventually(lambda: not shared.do(api.Show()).services, LONG)
    shown = shared.do(api.Show())
    assert not shown.links and not any(each.booked for each in shown.platforms)
    assert shared.running() == []


def test_the_five_lines_of_the_manual_give_a_service(lab):
    lines = (ROOT / "docs/broker.md").read_text().split("```")[1]
    plan, sent, again, changed, shown = svcmgrd(
        lab,
        text=f"{lines}intent-send web\nintent-set web bandwidth=20\nintent-send web\nbroker-show",
    )
    assert [each["outcome"] for each in (sent, again, changed)] == ["done", "unchanged", "done"]
    assert plan["plan"] == sent["plan"] and any("ids" in each for each in plan["plan"]["reasons"])
    route = sent["plan"]["parts"][0]["route"]
    assert [pm for each in route for pm in each["pms"]] == ["firewall", "ids", "nat"]
    assert [each["booked"] for each in shown["links"]] == [20, 20]
    near, far = connect(lab, SERVER, 80, wait=LONG)
    assert far.getpeername()[0] == "100.127.0.2" and near.getsockname()[0] == CLIENT
    assert connect(lab, SERVER, 23, wait=0.2) is None

    done = lab.exec(
        "operator",
        *("svcmgrd", "-k", "-"),
        input=f"broker-show\nintent-create x x acme {CLIENT} {SERVER}\n"
        "intent-set x delay=1\nintent-send x",
        check=False,
    )
    assert "office" in done.stdout and "active" in done.stdout
    assert done.returncode == 1 and "constraint delay" in done.stderr and "2 ms" in done.stderr


def test_a_service_file_needs_only_end_points_and_a_chain(lab, tmp_path):
    file, changed = ROOT / "examples/broker.toml", tmp_path / "changed.toml"
    changed.write_text(file.read_text().replace("udp dst port 69", "tcp dst port 23"))
    lines = f"plan {file}", f"apply {file}", f"apply {file}", f"plan {file}", "export shop"
    first, applied, again, second, exported = svcmgrd(lab, text="\n".join(lines))
    assert {each["sign"] for each in first["differences"]} == {"+"}
    assert first["plan"] == applied["plan"] and not second["differences"]
    assert (applied["outcome"], again["outcome"]) == ("done", "unchanged")
    assert exported["text"] == svcmgrd(lab, "export", file)[0]["text"]
    assert connect(lab, SERVER, 23, wait=LONG)

    third, _ = svcmgrd(lab, text=f"plan {changed}\napply {changed}")
    assert [(each["sign"], each["name"]) for each in third["differences"]] == [("~", "guard")]
    assert connect(lab, SERVER, 80, wait=LONG) and connect(lab, SERVER, 23, wait=0.2) is None
    assert svcmgrd(lab, "delete", file)[0]["outcome"] == "done"


def test_a_folder_prunes_only_its_own_intents(lab, tmp_path):
    def write(folder, name, port):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "flowsig.toml").write_text(f'name = "{folder}"')
        ends = f'source = "{CLIENT}"\ndestination = "{SERVER}"\nfilter = "tcp dst port {port}"'
        (tmp_path / folder / f"{name}.toml").write_text(
            f'service = "{name}"\n{ends}\nchain = "Wire"'
        )

    def run(*lines):
        return svcmgrd(lab, text="\n".join(lines), check=False)

    def actions(result):
        return {each["service"]: each["action"] for each in result["services"]}

    for each in (("blue", "one", 1), ("blue", "two", 2), ("green", "three", 3)):
        write(*each)
    assert all(each["ok"] for each in run(f"apply {tmp_path}/blue", f"apply {tmp_path}/green"))
    (tmp_path / "blue/two.toml").unlink()
    write("green", "one", 1)
    pruned, stolen = run(f"apply {tmp_path}/blue --prune", f"apply {tmp_path}/green")
    assert pruned["ok"] and actions(pruned) == {"one": "none", "two": "delete"}
    assert "belongs to the folder blue" in stolen["cause"]
    assert [each["outcome"] for each in run("delete one", "delete three")] == ["done", "done"]
    assert not lab.do(api.Show()).services


def test_a_service_file_from_python(lab):
    ends = f'source = "{CLIENT}"\ndestination = "{SERVER}"'
    wanted = lang.loads(f'service = "office"\ntenant = "acme"\n{ends}\nchain = ["Wire"]')

    def use():
        with Client(settings=lab.settings()) as client:
            assert {each.sign for each in client.plan(wanted)} == {"+"}
            client.drain("a2")
            try:
                assert client.apply(wanted).changed and not client.apply(wanted).changed
                assert client.plan(wanted) == []
                assert lab.running() == [("office", ["a1", "a3", "a4"])]
            finally:
                client.undrain("a2")
            assert client.delete(wanted)
            assert {each.state for each in client.broker_status().platforms} == {"alive"}

    lab.call("operator", use)


def test_a_plan_is_held_to_its_expectations(lab):
    def run(*lines):
        head = f"intent-create w web acme {CLIENT} {SERVER}", "intent-chain w Firewall"
        return svcmgrd(lab, text="\n".join((*head, *lines)), check=False)[-1]

    no_telnet = "intent-expect w deny tcp dst port 23"
    for command in ("intent-plan w", "intent-send w"):
        reply = run("intent-config w firewall udp", no_telnet, command)
        assert (reply["outcome"], reply["constraint"]) == ("refused", "expectation")
        assert f"{SERVER}:23" in reply["cause"] and "PM firewall" in "".join(reply["remarks"])
    assert lab.running() == [] and not lab.do(api.Show()).services

    assert run("intent-config w firewall tcp", no_telnet, "intent-send w")["ok"]
    assert run("intent-config w firewall udp", "intent-send w")["constraint"] == "expectation"
    write = uni.WriteRequest(service="web", pm="firewall", handler="config", value="udp")
    assert f"{SERVER}:23" in lab.at_head(replace(write, timeout_ms=1000 * LONG)).cause
    assert run("intent-config w firewall udp", "intent-expect w none", "intent-send w")["ok"]


def test_a_change_that_fails_leaves_the_service(lab):
    lab.do(api.Send(OFFICE))
    assert lab.ask(api.Send(replace(OFFICE, bandwidth=1e6))).constraint == "bandwidth"
    assert lab.ask(api.Send(replace(OFFICE, destination="192.0.2.1"))).constraint == "end-point"
    # The planner has nothing against this one, but the platforms have.
    astray = (WantedPm("nat", "NAT", "192.0.2.9"),)
    for source in (CLIENT, "198.18.0.2/32"):
        reply = lab.ask(api.Send(replace(OFFICE, source=source, chain=astray)))
        assert reply.constraint == "platform" and "192.0.2.9" in reply.cause
        assert [each.intent for each in lab.do(api.Show()).services] == [OFFICE]
        assert pings(lab, SERVER, LONG)
    assert lab.do(api.Delete("office", "acme")).outcome == "done"
    assert lab.do(api.Delete("office", "acme")).outcome == "unchanged"


def test_draining_loses_no_packet(lab):
    rules = "udp dst port 69 or tcp dst port 23"
    lab.do(api.Send(replace(OFFICE, chain=(replace(WALL, config=rules),))))
    assert lab.running() == [("office", ["a1", "a2", "a4"])]
    with Steady(lab, tcp_port=80) as traffic:
        for drained, other in (("a2", "a3"), ("a3", "a2")):
            lab.do(api.Drain(drained))
            assert lab.running() == [("office", ["a1", other, "a4"])]
            lab.do(api.Undrain(drained))
        eventually(lambda: not lab.at_head(uni.ListRequest()).services[0].pending, LONG)
    traffic.assert_flawless()
    read = uni.ReadRequest(service="office", pm="wall", handler="config")
    assert lab.at_head(read).text.strip() == rules

    reply = lab.ask(api.Drain("a1"))
    assert not reply.ok and "its head, a1, is drained and cannot be moved" in reply.remarks[0]
    assert lab.ask(api.Send(replace(OFFICE, service="new"))).constraint == "end-point"
    lab.do(api.Undrain("a1"))
    assert "did you mean 'a2'" in lab.ask(api.Drain("A2")).cause


def test_a_nat_on_the_head_keeps_its_flows_through_a_drain(lab):
    nat = WantedPm("nat", "NAT", near="source")
    lab.do(api.Send(replace(OFFICE, chain=(nat,))))
    near, far = connect(lab, SERVER, 81, wait=LONG)
    # Left to itself, the planner would now take a platform that has more room.
    lab.do(api.Send(replace(OFFICE, chain=(replace(nat, near=""),))))
    lab.do(api.Drain("a2"))
    lab.do(api.Undrain("a2"))
    route = lab.do(api.Show()).services[0].plan.parts[0].route
    assert [(each.platform, each.pms) for each in route[:2]] == [("a1", ("nat",)), ("a3", ())]
    assert arrives_intact(far, near, b"still there")


def test_a_tenant_and_a_platform_keep_to_their_own(lab):
    acme = lab.settings(folder=lab.tenant_folder("acme"))
    own = Intent("office", "acme", CLIENT, SERVER, (WantedPm("wall", "Firewall", "tcp port 23"),))
    lab.do(api.Send(Intent("other", "globex", "198.18.0.9", SERVER)))
    assert lab.ask(api.Send(own), acme).ok
    for request, cause in [
        (api.Send(replace(own, service="more")), "max-services"),
        (api.Send(replace(own, tenant="globex")), "tenant acme's"),
        (api.Delete("other", "globex"), "tenant acme's"),
        (api.Propose(replace(own, source="198.18.0.0/23")), "its prefixes"),
        (api.Send(replace(own, bandwidth=5000)), "max-bandwidth"),
        (api.Send(replace(own, chain=(WantedPm("x", "Click"),))), "pm-types"),
        (api.Send(replace(own, chain=(WALL,))), "a cost of its own"),
        (api.Send(replace(own, chain=(WantedPm("x", "Firewall", "tcp prot 1"),))), "PM 'x'"),
        (api.Drain("a2"), "only an administrator"),
    ]:
        reply = lab.ask(request, acme)
        assert reply.outcome == "refused" and cause in reply.cause, reply
    shown = lab.ask(api.Show(), acme)
    assert [each.service for each in shown.services] == ["office"] and not shown.platforms

    certificate = lab.folder("a3") / "pki/platform.pem"
    a3 = replace(acme, signald=replace(acme.signald, certificate=certificate))
    claim = api.Register(Registration(Platform("a2", "10.1.0.3", 50002), (), 1e9))
    for who in (a3, acme, lab.settings()):
        assert "not of platform 'a2'" in lab.ask(claim, who).cause
    assert "not an operator's" in lab.ask(api.Show(), a3).cause


def test_the_routing_helper_has_the_broker_fill_a_gap(lab):
    def fpro(number, ingress, egress):
        name = f"a{number}"
        nics = settings.read(lab.folder(name) / "sigmgr.conf").nics
        ends = zip((ingress, egress), Direction, strict=True)
        interfaces = (Interface(f"{name}-{way}", nic, way, nics[nic].address) for nic, way in ends)
        through = Connection(f"{name}-through", f"{name}-ingress", f"{name}-egress")
        return Fpro(Platform(name, f"10.1.0.{number}", 50002), tuple(interfaces), (), (through,))

    names = {"service": "sketch", "tenant": "acme", "flow": "main", "head": "10.1.0.1"}
    fpr = Fpr("sketch", (fpro(1, "lan0", "net2"), fpro(4, "net2", "lan0")))
    reply = lab.at_head(uni.SetupRequest(**names, fpr=fpr, timeout_ms=1000 * LONG))
    assert reply.ok, reply
    assert lab.running() == [("sketch", ["a1", "a3", "a4"])]
    assert pings(lab, SERVER, LONG)
    assert lab.at_head(uni.DeleteRequest(**names)).ok


def test_killing_a_broker_loses_nothing_and_books_nothing_twice(lab):
    """The two ways have room for six services, and three operators want ever more."""
    numbers, standing, answers, faults = itertools.count(1), [], [], []
    enough = threading.Event()

    def another():
        number = next(numbers)
        only = f"udp dst port {number}"
        return api.Send(Intent(f"s{number}", "acme", CLIENT, SERVER, only=only, bandwidth=3000))

    def operate(first):
        own = []
        with BrokerClient(lab.settings(first)) as client:
            while not enough.is_set():
                request = another()
                reply = client.send(request, LONG)
                if reply.ok:
                    own.append(request.intent.service)
                elif reply.constraint == "bandwidth" and own:
                    reply = client.send(api.Delete(own.pop(0), "acme"), LONG)
                if not reply.ok and reply.constraint != "bandwidth":
                    faults.append(reply)
                answers.append(first)
                enough.wait(random.uniform(0, 0.15))
        standing.extend(own)

    def await_more():
        seen = len(answers)
        eventually(lambda: faults or all(answers[seen:].count(each) > 1 for each in range(3)), LONG)

    threads = [
        threading.Thread(target=lab.call, args=("operator", operate, first)) for first in range(3)
    ]
    for thread in threads:
        thread.start()
    try:
        await_more()
        lab.kill(BROKERS[VICTIM])
        await_more()
    finally:
        enough.set()
        for thread in threads:
            thread.join()
    assert not faults
    while (reply := lab.ask(request := another())).ok:
        standing.append(request.intent.service)
    assert reply.constraint == "bandwidth" and len(standing) == 6
    shown = lab.do(api.Show())
    assert sorted(each.service for each in shown.services) == sorted(standing)
    assert [each.booked for each in shown.links] == 4 * [9000]
    assert [name for name, _ in lab.running()] == sorted(standing)


def test_a_lost_platform_and_a_request_that_a_dead_broker_began(lab):
    """Both at once, since each waits for seconds of silence."""
    lab.do(api.Send(OFFICE))
    doomed = (VICTIM + 1) % 3
    first = lab.settings(doomed)
    first = replace(first, broker=replace(first.broker, addresses=first.broker.addresses[:1]))
    half = Intent("half", "acme", "198.18.0.9", SERVER, objective="delay")
    # A frozen platform holds the set-up up, and then dies.
    os.kill(lab.processes("a2")["signald"], signal.SIGSTOP)
    asking = threading.Thread(target=lab.ask, args=(api.Send(half), first))
    asking.start()
    eventually(lambda: not asking.is_alive() or len(lab.do(api.Show()).services) == 2, LONG)
    lab.kill(BROKERS[doomed], "supervisor", "svcbrokerd")
    asking.join()
    if sum(bool(each.intent) for each in lab.do(api.Show()).services) == 2:
        lab.do(api.Delete("half", "acme"))  # A machine so slow that a2 was lost first.
    lab.kill("a2")
    for nic in ("net1", "net2"):
        lab.set_link("a2", nic, up=False)

    eventually(lambda: ("office", ["a1", "a3", "a4"]) in lab.running(), LONG)
    assert pings(lab, SERVER, LONG)
    eventually(lambda: [each.service for each in lab.do(api.Show()).services] == ["office"], LONG)
    assert [each.state for each in lab.do(api.Show()).platforms][1] == "lost"
