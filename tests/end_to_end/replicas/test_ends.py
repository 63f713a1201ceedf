"""Replicas of a head and a tail, with real keepalived and BIRD, and silently cut cables."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from flowlab import network, record
from tests.end_to_end.probes import eventually
from tests.lab import CLIENT, SERVER, SERVER6, Lab

EXAMPLES = Path(__file__).parents[3] / "examples"
PAIR, CHAIN, BGP = ((EXAMPLES / f"redundant-{e}.toml").read_text() for e in ("pair", "ends", "bgp"))
INSIDE, OUTSIDE = {"10.10.0.1", "fd00:10::1"}, {"10.10.1.1", "fd00:11::1"}
CLAIMED = "203.0.113.7"
PATIENCE, REPLICATED_AFTER = 20, 0.2
CALM = "heartbeat = '150ms'\n"
"""BFD and VRRP take a host for dead if a busy machine holds them up for two heartbeats."""

ONLY_IP6 = """
service = "office"
[platform.left]
address = "192.0.2.11"
in  = { nic = "lan0", address = "fd00:10::2", floating = "fd00:10::1" }
out = { nic = "wan0", address = "fd00:11::2", floating = "fd00:11::1" }
[platform.right]
address = "192.0.2.12"
in  = "lan0 fd00:10::3"
out = "wan0 fd00:11::3"
standby-for = "left"
"""


class Redundant(Lab):
    def __init__(self, folder, text, *options, heartbeat=CALM):
        self.file, self.text = folder / "service.toml", heartbeat + text
        self.file.write_text(self.text)
        super().__init__(self.file, *options)

    def __enter__(self):
        super().__enter__()
        self.platforms = [name for name, e in record.load(self.name).nodes.items() if e.is_platform]
        self.listener = self.socket("server", socket.AF_INET6, timeout=PATIENCE)
        self.listener.bind(("::", 80))
        self.listener.listen()
        return self

    def __exit__(self, failure, *rest):
        logs = [(self.folder(e) / "log/flowstream.log").read_text() for e in self.platforms]
        super().__exit__(failure, *rest)
        assert not any("Traceback" in each for each in logs), logs

    def apply(self, more="", text=None, check=True):
        self.file.write_text((text or self.text) + more)
        return self.exec("operator", "svcmgrd", "apply", self.file, check=check)

    def refusal(self, more="", text=None):
        done = self.apply(more, text, check=False)
        assert done.returncode
        return done.stdout + done.stderr

    def shown(self):
        return self.exec("operator", "svcmgrd", "--json", "service-show", "office").stdout

    def cut(self, node, *nics, is_cut=True):
        lab = record.load(self.name)
        self.call(node, network.set_cut, lab, lab.node(node), nics, is_cut)

    def mend(self, node):
        self.cut(node, is_cut=False)

    def floating(self, node):
        links = json.loads(self.exec(node, "ip", "-json", "address").stdout)
        return {e["local"] for link in links for e in link["addr_info"]} & (INSIDE | OUTSIDE)

    def await_holders(self, **wanted):
        """Until each of these nodes has just these floating addresses."""
        eventually(lambda: all(self.floating(n) == set(e) for n, e in wanted.items()), PATIENCE)

    def await_pair(self, carrier):
        self.await_holders(**{"left": (), "right": ()} | {carrier: INSIDE | OUTSIDE})

    def pid(self, node, program="keepalived"):
        """The id of its main process, or None."""
        lab = record.load(self.name)
        with contextlib.suppress(OSError):
            pid = int((lab.memory(lab.node(node)) / f"run/{program}/main.pid").read_text())
            return pid if Path(f"/proc/{pid}/cmdline").read_bytes() else None

    def connect(self, address=SERVER):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        near = self.socket("client", family, timeout=PATIENCE)
        near.connect((address, 80))
        far = self.listener.accept()[0]
        far.settimeout(PATIENCE)
        self._sockets.append(far)
        assert_alive((near, far))
        time.sleep(REPLICATED_AFTER)
        return near, far

    def neighbour(self, node, address):
        found = json.loads(self.exec(node, "ip", "-json", "neighbour", "show", address).stdout)
        return found[0].get("lladdr") if found else None

    def await_routes(self, carrier):
        """Until the routers on both sides have that replica's routes in force."""
        wanted = {"left": ["10.10.0.2", "10.10.1.2"], "right": ["10.10.0.3", "10.10.1.3"]}[carrier]

        def next_hop(node, address):
            shown = self.exec(node, "ip", "-json", "route", "get", address, check=False).stdout
            return json.loads(shown or "[{}]")[0].get("gateway")

        ways = ("client", SERVER), ("server", CLIENT)
        eventually(lambda: [next_hop(*each) for each in ways] == wanted, PATIENCE)

    def mac(self, node, nic):
        return record.load(self.name).node(node).nics[nic].mac


def assert_alive(*connections):
    for near, far in connections:
        for sender, receiver in ((near, far), (far, near)):
            sender.sendall(b"alive")
            assert receiver.recv(16) == b"alive"


def nat(address):
    return f'[pm.nat]\ntype = "NAT"\nconfig = "ADDRESS {address}, PORTS 20000-29999"\n'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    claims = (f"claim-addresses={CLAIMED}", "claim-ports=20000-29999")
    options = (f"--set=flowstream.{each}" for each in claims)
    with Redundant(tmp_path_factory.mktemp("pair"), PAIR, *options) as made:
        yield made


@pytest.fixture
def pair(lab):
    lab.apply()
    lab.await_pair("left")
    yield lab
    lab.mend("left")
    lab.mend("right")


def test_connections_outlive_each_host_in_turn(pair):
    connections = pair.connect(SERVER), pair.connect(SERVER6)
    pair.cut("left")
    pair.await_holders(right=INSIDE | OUTSIDE)
    assert_alive(*connections)
    with pytest.raises(TimeoutError):
        pair.socket("client", timeout=0.2).connect((SERVER, 23))
    pair.mend("left")
    pair.await_pair("left")
    assert_alive(*connections)
    pair.cut("right")
    assert_alive(*connections, pair.connect())


@pytest.mark.parametrize("nic", ["lan0", pytest.param("wan0", marks=pytest.mark.long)])
def test_one_cut_cable_moves_all_addresses(pair, nic):
    connection = pair.connect()
    pair.cut("left", nic)
    pair.await_pair("right")
    assert_alive(connection)
    eventually(lambda: f"{nic} is cut off" in pair.shown(), PATIENCE)


@pytest.mark.long
def test_a_standby_with_a_cut_cable_takes_nothing(pair):
    connection = pair.connect()
    pair.cut("right", "lan0")
    log = pair.folder("right") / "log/flowstream.log"
    eventually(lambda: log.read_text().rstrip().endswith("priority 0"), PATIENCE)
    pair.await_pair("left")
    assert_alive(connection)


@pytest.mark.long
def test_one_replica_keeps_the_addresses_when_both_are_cut_off(pair):
    pair.connect()
    for node in pair.platforms:
        pair.cut(node, "lan0")
    eventually(lambda: pair.shown().count("lan0 is cut off") > 2, PATIENCE)
    pair.await_pair("left")


def test_stopped_daemons_cause_no_failover(pair):
    connection, before = pair.connect(), pair.pid("left")
    events = pair.file.with_name("events")
    with open(events, "w") as output:
        watchers = [
            pair.popen(e, "ip", "monitor", "address", stdout=output) for e in pair.platforms
        ]
    pair.exec("left", "sigmgr", "stop")
    time.sleep(1.2)
    assert_alive(connection)
    pair.exec("left", "sigmgr", "start")
    time.sleep(0.5)
    for each in watchers:
        each.terminate()
    assert "inet" not in events.read_text()
    assert pair.pid("left") == before
    assert pair.floating("left") == INSIDE | OUTSIDE


def test_only_the_carrying_replica_answers_for_a_claimed_address(pair):
    pair.exec("server", "ip", "route", "add", CLAIMED, "dev", "eth0")
    pair.apply(nat(CLAIMED))
    connection = pair.connect()
    assert connection[1].getpeername()[0].endswith(CLAIMED)
    # The kernel would keep only the first answer, so the test asks by itself.
    asker = pair.socket("server", socket.AF_PACKET, socket.SOCK_DGRAM, timeout=0.3)
    asker.bind(("eth0", 0x0806))
    own = asker.getsockname()[4] + socket.inet_aton(SERVER)
    question = bytes.fromhex("0001080006040001") + own + bytes(6) + socket.inet_aton(CLAIMED)
    asker.sendto(question, ("eth0", 0x0806, 0, 0, b"\xff" * 6))
    answers = set()
    with contextlib.suppress(TimeoutError):
        for _ in range(100):
            arp = asker.recv(64)
            answers |= {arp[8:14].hex(":")} if arp[14:18] == socket.inet_aton(CLAIMED) else set()
    assert answers == {pair.mac("left", "wan0")}
    pair.cut("left")
    # Nothing is sent meanwhile, so only an announcement can change the entry.
    eventually(lambda: pair.neighbour("server", CLAIMED) == pair.mac("right", "wan0"), 4)
    assert_alive(connection, pair.connect())


@pytest.mark.long
def test_a_nat_can_use_the_floating_address(pair):
    pair.apply(nat("10.10.1.1"))
    connection = pair.connect()
    assert connection[1].getpeername()[0].endswith("10.10.1.1")
    pair.cut("left")
    pair.await_holders(right=INSIDE | OUTSIDE)
    assert_alive(connection, pair.connect())


def test_a_prefix_needs_a_router(pair):
    text = pair.text.replace('nic = "lan0",', 'nic = "lan0", announce = "0.0.0.0/0",')
    assert "needs bgp-as, and an IPv4 router on lan0" in pair.refusal(text=text)


def test_what_no_replica_could_take_over_is_refused(pair):
    assert "10.10.1.2 is this host's own, so no other replica" in pair.refusal(nat("10.10.1.2"))
    own = pair.text.replace('"10.10.0.1"', '"192.0.2.12"')
    assert "192.0.2.12 is this host's own address, so it cannot float" in pair.refusal(text=own)
    pair.await_pair("left")
    assert_alive(pair.connect())


@pytest.mark.long
def test_another_service_and_its_addresses_come_and_go_without_a_failover(pair):
    other = pair.text.replace('"office"', '"other"\nfilter = "src host 198.18.9.9"')
    other = other.replace('"10.10.1.1", "fd00:11::1"', '"10.10.1.9"')
    events = pair.file.with_name("events")
    with open(events, "w") as output:
        watchers = [
            pair.popen(e, "ip", "monitor", "address", stdout=output) for e in pair.platforms
        ]
    time.sleep(1)
    pair.apply(text=other)
    eventually(lambda: "10.10.1.9" in pair.exec("left", "ip", "address").stdout, PATIENCE)
    pair.exec("operator", "svcmgrd", "delete", pair.file)
    eventually(lambda: "10.10.1.9" not in pair.exec("left", "ip", "address").stdout, PATIENCE)
    for each in watchers:
        each.terminate()
    assert set(re.findall(r"inet6? (\S+)/", events.read_text())) == {"10.10.1.9"}


@pytest.mark.long
def test_a_keepalived_that_died_is_started_again(pair):
    before = pair.pid("left")
    os.kill(before, signal.SIGKILL)
    eventually(lambda: pair.pid("left") not in (None, before), PATIENCE)
    pair.await_pair("left")


@pytest.mark.long
def test_a_replica_that_missed_an_update_does_not_take_over(pair):
    pair.cut("right")
    eventually(
        lambda: pair.exec("left", "sigmgr", "forget", "right", check=False).returncode == 0,
        PATIENCE,
    )
    pair.apply(text=pair.text.replace("icmp or icmp6", "icmp"))
    pair.cut("right", "lan0", "wan0", is_cut=False)
    time.sleep(3)
    assert (pair.floating("left"), pair.floating("right")) == (INSIDE | OUTSIDE, set())


@pytest.mark.long
def test_a_pair_comes_back_after_a_power_cut(pair):
    pair.reboot("--all")
    pair.await_pair("left")
    assert_alive(pair.connect())


def test_keepalived_ends_with_a_flush_or_the_last_service(pair):
    pair.exec("right", "sigmgr", "stop", "--flush")
    assert pair.pid("right") is None
    pair.exec("operator", "svcmgrd", "delete", pair.file, check=False)
    eventually(lambda: pair.pid("left") is None, PATIENCE)
    pair.await_holders(left=(), right=())


@pytest.mark.long
def test_both_ends_of_a_chain_fail_over(tmp_path):
    inside, outside = {"10.10.0.1"}, {"10.10.1.1"}
    usual = {"edge": inside, "edge2": (), "dc": outside, "dc2": ()}
    with Redundant(tmp_path, CHAIN) as chain:
        chain.apply()
        chain.await_holders(**usual)
        connection = chain.connect()
        for node in ("edge", "dc"):
            for nics in (["lan0"], ["wan0"], []):
                chain.cut(node, *nics)
                gone = {node: ()} if nics else {}
                chain.await_holders(**gone, **{f"{node}2": usual[node]})
                assert_alive(connection)
                chain.mend(node)
                chain.await_holders(**usual)


@pytest.mark.long
def test_a_cut_cable_is_found_by_neighbour_discovery(tmp_path):
    addresses = {"fd00:10::1", "fd00:11::1"}
    with Redundant(tmp_path, ONLY_IP6) as pair:
        pair.apply()
        pair.await_holders(left=addresses, right=())
        connection = pair.connect(SERVER6)
        pair.cut("left", "wan0")
        pair.await_holders(left=(), right=addresses)
        assert_alive(connection)


@pytest.mark.long
def test_the_demo_keeps_its_download():
    command = [sys.executable, EXAMPLES / "demo_failover.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "dc2 is back" in done.stdout, done.stdout + done.stderr


@pytest.fixture(scope="module")
def bgp_lab(tmp_path_factory):
    with Redundant(tmp_path_factory.mktemp("bgp"), BGP) as made:
        yield made


@pytest.fixture
def routed(bgp_lab):
    bgp_lab.apply()
    bgp_lab.await_routes("left")
    eventually(lambda: "degraded" not in bgp_lab.shown(), PATIENCE)
    yield bgp_lab
    bgp_lab.mend("left")


@pytest.mark.parametrize("nics", [["lan0"], pytest.param([], marks=pytest.mark.long)])
def test_routes_move_together(routed, nics):
    connection = routed.connect()
    routed.cut("left", *nics)
    routed.await_routes("right")
    assert_alive(connection)


@pytest.mark.long
def test_bird_outlives_the_daemons_and_ends_with_the_last_service(routed):
    before, events = routed.pid("left", "bird"), routed.file.with_name("events")
    with open(events, "w") as output:
        watcher = routed.popen("client", "ip", "monitor", "route", stdout=output)
    routed.exec("left", "sigmgr", "restart")
    time.sleep(1.5)
    watcher.terminate()
    assert before and (routed.pid("left", "bird"), events.read_text()) == (before, "")
    routed.exec("operator", "svcmgrd", "delete", routed.file)
    eventually(lambda: not any(routed.pid(e, "bird") for e in routed.platforms), PATIENCE)


@pytest.mark.long
def test_a_replica_without_bgp_leaves_the_path(routed):
    connection = routed.connect()
    lab = record.load(routed.name)
    birdc = ("birdc", "-s", lab.memory(lab.node("client")) / "bird.ctl")
    routed.exec("client", *birdc, "disable", "bgp1")
    try:
        routed.await_routes("right")
        assert_alive(connection)
        eventually(lambda: "no BGP session stands" in routed.shown(), PATIENCE)
    finally:
        routed.exec("client", *birdc, "enable", "bgp1")


@pytest.mark.long
def test_ip6_prefixes_are_announced(tmp_path):
    text = re.sub('floating = "[^"]*"', 'announce = "fd00::/16"', ONLY_IP6)
    with Redundant(tmp_path, text) as routed:
        routed.apply()
        eventually(lambda: "degraded" not in routed.shown(), PATIENCE)
        for node in ("client", "server"):
            command = ("ip", "-6", "route", "show", "proto", "bird")
            eventually(lambda: routed.exec(node, *command).stdout, PATIENCE)  # noqa: B023
        connection = routed.connect(SERVER6)
        routed.cut("left")
        assert_alive(connection)


@pytest.mark.long
def test_a_bgp_password_is_needed_by_the_routers_and_shown_nowhere(tmp_path):
    file, password = tmp_path / "password", "s3cret {word}; #1"
    with Redundant(tmp_path, BGP, f"--set=flowstream.bgp-password-file={file}") as routed:
        said = [routed.refusal()]
        file.write_text(f'{password}"')
        for mode in (0o644, 0o600):
            file.chmod(mode)
            said.append(routed.refusal())
        for each, cause in zip(said, ("No such file", "all users may", "no double"), strict=True):
            assert cause in each
        file.write_text(f"\ufeff{password}\r\n")
        routed.apply()
        eventually(lambda: "no BGP session stands" in routed.shown(), PATIENCE)
        lab = record.load(routed.name)
        for node in map(lab.node, ("client", "server")):
            conf = lab.folder(node) / "bird.conf"
            conf.write_text(
                conf.read_text().replace("bfd yes;", f'password "{password}"; bfd yes;')
            )
            routed.exec(node.label, "birdc", "-s", lab.memory(node) / "bird.ctl", "configure")
        routed.await_routes("left")
        assert_alive(routed.connect())
        left = lab.node("left")
        files = (e for at in (lab.folder(left), lab.memory(left) / "run") for e in at.rglob("*"))
        having = [each for each in files if each.is_file() and b"s3cret" in each.read_bytes()]
        assert [(each.name, each.stat().st_mode & 0o77) for each in having] == [("bird.conf", 0)]
        assert "s3cret" not in "".join((*said, routed.shown()))
