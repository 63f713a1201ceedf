"""Each of the papers' middleboxes in a signalled service, both ways, with real traffic."""

import contextlib
import json
import os
import select
import socket
import subprocess
import time

import pytest
from msgspec.structs import replace
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether
from scapy.utils import rdpcap

from flowsig.client import Client
from flowsig.lang.offline import survey
from flowsig.nslp import uni
from flowsig.runtime import settings
from tests.end_to_end.probes import (
    EXAMPLES,
    PATIENCE,
    connect,
    eventually,
    listen,
    svcmgrd,
)
from tests.end_to_end.probes import arrives_intact as says
from tests.lab import CLIENT, SERVER, SERVER6, Lab
from tests.middleboxes.subscriber import Subscriber
from tests.middleboxes.test_flows import decoded, numbers

HEAD, VIRTUAL, OTHER = "192.0.2.21", "203.0.113.10", "198.19.0.3"
NAMES = {"service": "site", "tenant": "acme", "flow": "main", "head": HEAD, "timeout_ms": 40_000}
LONG = 20
WIRE_NIC = {"client": "eth1", "server": "eth2"}
THIRD_WIRE = "eth3"
WIRED = {"client": "10.77.0.1", "server": "10.77.0.2"}
UDP_SEGMENT = 103
EVERY_PROTOCOL = 3


def on_wires(text):
    """The wires get NICs and addresses of their own, so that one lab serves every example."""
    return text.replace(" eth", " wire").replace("10.20.", "10.21.")


class Site(Lab):
    """One platform, whose one service is always that of some example."""

    def __init__(self, folder):
        examples = {name: EXAMPLES / f"pms/{name}.svc" for name in ("flow_pinner", "bridge")}
        text = f"service-processing {examples['flow_pinner']}\nconfiguration-erase\n"
        (folder / "all.svc").write_text(text + on_wires(examples["bridge"].read_text()))
        allowed = (f"claim-addresses={VIRTUAL}", f"collectors={SERVER}")
        super().__init__(folder / "all.svc", *(f"--set=flowstream.{each}" for each in allowed))

    def run(self, node, *command):
        self.call(node, subprocess.run, command, check=True, capture_output=True)

    def ask(self, request):
        own = settings.for_operator(self.folder("operator") / "svcmgrd.conf")
        with Client(HEAD, 50001, own) as client:
            reply = self.call("operator", client.send, request)
        assert reply.ok, reply.cause
        return reply

    def set_up(self, example, config=None):
        (fpr,) = survey(EXAMPLES / f"pms/{example}.svc").fprs
        (fpro,) = fpr.fpros
        (pm,) = fpro.pms
        interfaces = tuple(
            replace(each, nic=on_wires(f" {each.nic}").strip(), address=on_wires(each.address))
            if each.is_wire
            else each
            for each in fpro.interfaces
        )
        pms = (replace(pm, config=config or pm.config),)
        fpr = fpr.with_fpro(0, replace(fpro, interfaces=interfaces, pms=pms))
        self.ask(uni.DeleteRequest(**NAMES))
        self.ask(uni.SetupRequest(**NAMES, fpr=fpr))
        self.pm = {"service": "site", "pm": pm.name, "timeout_ms": NAMES["timeout_ms"]}

    def read(self, handler):
        return self.ask(uni.ReadRequest(**self.pm, handler=handler)).text

    def write(self, handler, value=""):
        self.ask(uni.WriteRequest(**self.pm, handler=handler, value=value))

    def count(self, counter):
        return int(dict(map(str.split, self.read("counters").splitlines()))[counter])

    def talk(self, port, address=SERVER):
        near, far = connect(self, address, port, LONG)
        self._sockets.append(far)
        return near, far

    @contextlib.contextmanager
    def datagrams(self, port, nic=None):
        """The client's socket, and the server's, which hears only that NIC."""
        with listen(self, SERVER, port, socket.SOCK_DGRAM) as far:
            if nic:
                far.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.encode())
            with self.socket("client", kind=socket.SOCK_DGRAM) as near:
                near.connect((SERVER, port))
                yield near, far


def is_silent(receiver):
    return not select.select([receiver], [], [], PATIENCE)[0]


def echoes(near, far, data=b"ping"):
    for each in (near, far):
        each.settimeout(LONG)
    near.send(data)
    far.sendto(*far.recvfrom(2000))
    return near.recv(2000) == data


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.own("server", f"{OTHER}/32")
        # The server hears the client on two links.
        loose = "for each in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$each; done"
        site.run("server", "sh", "-c", loose)
        for node, nic in (*WIRE_NIC.items(), ("server", THIRD_WIRE)):
            for version in ("-4", "-6"):
                site.run(node, "ip", version, "route", "flush", "dev", nic)
        for node, nic in WIRE_NIC.items():
            site.run(node, "ip", "address", "add", f"{WIRED[node]}/24", "dev", nic)
        yield site
        logs = "".join(path.read_text() for path in site.folder("gateway").glob("log/*"))
        assert "Traceback" not in logs, logs[logs.find("Traceback") :][:3000]


def test_an_ids_finds_a_split_signature_and_svcmgrd_drives_it(site, tmp_path):
    site.set_up("ids")
    near, far = site.talk(80, SERVER6)
    bulk = b"x" * 300_000
    assert says(near, far, bulk + b"UNION SELECT" + bulk) and says(far, near, b"union+select")
    assert says(near, far, b"GET /../../et")
    near.sendall(b"c/passwd")
    eventually(lambda: site.count("dropped"), LONG)
    assert is_silent(far)
    with site.datagrams(7) as (near, far):
        assert echoes(near, far, bytes(1900))
        near.send(bytes(1467) + b"../etc/shadow, across two fragments")
        eventually(lambda: site.count("dropped") == 2, LONG)
    commands = f"""pm-read site ids hits
        pm-capture site ids {tmp_path}/held.pcap
        pm-write site ids rules drop word "a, b"
        pm-read site ids config"""
    hits, _, written, config = svcmgrd(site, text=commands)
    counts = {name: int(count) for count, name in map(str.split, hits["text"].splitlines())}
    # A segment that was sent again counts again.
    assert counts["traversal"] == 2 and counts["injection"] >= 2
    assert any(bytes(each).endswith(b"c/passwd") for each in rdpcap(f"{tmp_path}/held.pcap"))
    assert (written["replaced"] + 1, config["text"]) == (written["generation"], 'drop word "a, b"')

    live = tmp_path / "live.pcap"
    command = ("svcmgrd", "pm-capture-live", "site", "ids", live, 2, 60)
    follower = site.popen("operator", *command, stdout=subprocess.DEVNULL)
    eventually(lambda: live.exists() and live.stat().st_size, 2 * LONG)
    with site.datagrams(7) as (near, far):
        assert echoes(near, far, b"../etc/passwd")
        for data in (b"1 a, b", b"2 a, b", b"3 a, b"):
            near.send(data)
        assert follower.wait(2 * LONG) == 0 and is_silent(far)
    assert [bytes(each[UDP].payload) for each in rdpcap(str(live))] == [b"1 a, b", b"2 a, b"]
    audit = map(json.loads, (site.folder("gateway") / "state/audit.log").read_text().splitlines())
    (entry,) = (each for each in audit if each.get("request") == "write")
    assert (entry["pm"], entry["handler"], entry["outcome"]) == ("ids", "rules", "done")


def test_connections_survive_a_change_of_back_ends(site):
    site.set_up("load_balancer")
    with listen(site, "0.0.0.0", 8080) as listener:
        listener.settimeout(LONG)

        def call():
            near = site.socket("client", timeout=LONG)
            near.connect((VIRTUAL, 80))
            far = listener.accept()[0]
            far.settimeout(LONG)
            return near, far

        old = call()
        svcmgrd(site, "pm-write", "site", "balancer", "backends", f"{OTHER}:8080")
        new = call()
    assert site.read("load").splitlines() == [f"{OTHER}:8080 1", f"{SERVER}:8080 1 draining"]
    for (near, far), backend in ((old, SERVER), (new, OTHER)):
        with near, far:
            assert far.getsockname() == (backend, 8080)
            assert says(near, far, os.urandom(200_000)) and says(far, near, os.urandom(200_000))
    assert site.read("load") == f"{OTHER}:8080 0"


def test_a_flow_monitor_exports_both_directions(site):
    with listen(site, SERVER, 4739, socket.SOCK_DGRAM) as collector:
        site.set_up("flow_monitor", f"COLLECTOR {SERVER}, ACTIVE_TIMEOUT 0")
        with site.datagrams(7) as (near, far):
            assert echoes(near, far)
        assert f"{SERVER}:7 1 32" in site.read("flows")
        collector.settimeout(LONG)
        seen = set()
        while len(seen) < 2:
            records = map(numbers, decoded([collector.recv(2000)]))
            ours = (each for each in records if 7 in (each["L4_SRC_PORT"], each["L4_DST_PORT"]))
            seen |= {(each["IPV4_SRC_ADDR"], each["IN_PKTS"], each["IN_BYTES"]) for each in ours}
    assert seen == {(CLIENT, 1, 32), (SERVER, 1, 32)}


def test_a_flow_cache_counts_joined_segments_as_on_the_wire(site):
    site.set_up("flow_cache")
    near, far = site.talk(81)
    assert says(near, far, bytes(150_000)) and says(far, near, b"thanks")
    (line,) = (each for each in site.read("flows").splitlines() if f"{SERVER}:81 open" in each)
    packets, size, back, _ = map(int, line.split()[-4:])
    assert packets > 100 and 150_000 < size <= 1500 * packets and back > 1


def test_a_policy_marks_polices_and_changes_live(site):
    site.set_up("policy_enforcer")
    with site.datagrams(5060) as (near, far):
        near.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        near.send(b"call")
        far.settimeout(LONG)
        far.sendto(*far.recvfrom(99))
        near.settimeout(LONG)
        assert near.recvmsg(99, 99)[1][0][2] == bytes([46 << 2])
        site.write("rules", "limit 1kbps burst 1 udp dst port 5060")
        assert echoes(near, far, bytes(1400))
        near.send(b"over the rate")
        eventually(lambda: site.count("limited") == 1, LONG)


@pytest.mark.parametrize(
    ("example", "port", "unwanted"),
    [("l7_classifier", 444, b"\x13BitTorrent protocol"), ("signature_matcher", 445, b"SSH-2.0-x")],
)
def test_a_protocol_is_dropped_on_any_port(site, example, port, unwanted):
    site.set_up(example)
    near, far = site.talk(443)
    assert says(near, far, b"GET / HTTP/1.1\r\n") and says(far, near, bytes(100_000))
    near, far = site.talk(port)
    far.sendall(unwanted)
    eventually(lambda: site.count("dropped"), LONG)
    assert is_silent(near)
    (line,) = (each for each in site.read("flows").splitlines() if f"{SERVER}:{port} " in each)
    assert line.split()[-1].encode() in unwanted.lower()


def test_a_tuple_filter_gives_each_tuple_its_link(site):
    site.set_up("tuple_filter")
    assert says(*site.talk(80), b"web")
    with site.datagrams(53, "eth1") as (near, far):
        assert echoes(near, far)
        with site.datagrams(54, "eth1") as (stray, forger):
            stray.send(b"no such tuple")
            forger.sendto(b"nor this", near.getsockname())
            eventually(lambda: site.count("dropped") and site.count("spoofed"), LONG)


def test_a_look_up_chooses_the_link(site):
    site.set_up("lookup")
    for dscp, nic in ((0, "eth0"), (46, "eth1")):
        with site.datagrams(7, nic) as (near, far):
            near.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, dscp << 2)
            assert echoes(near, far)


def test_a_pinner_keeps_each_flow_on_one_of_two_links(site):
    site.set_up("flow_pinner")
    links = set()
    with listen(site, SERVER, 7, socket.SOCK_DGRAM) as far:
        far.settimeout(LONG)
        far.setsockopt(socket.IPPROTO_IP, 8, 1)  # IP_PKTINFO
        for port in range(5000, 5012):
            with site.socket("client", kind=socket.SOCK_DGRAM, timeout=LONG) as near:
                near.bind((CLIENT, port))
                for _ in range(3):
                    near.sendto(b"x", (SERVER, 7))
                    _, control, _, sender = far.recvmsg(9, 99)
                    links.add((port, control[0][2][:4]))
                    far.sendmsg([b"y"], control, 0, sender)
                    assert near.recv(9) == b"y"
    assert len(links) == 12 and len({link for _, link in links}) == 2


def test_a_bridge_joins_two_hosts_and_learns_them(site):
    site.set_up("bridge")
    bystander = site.socket("server", socket.AF_PACKET, socket.SOCK_RAW, timeout=LONG)
    bystander.bind((THIRD_WIRE, 0x0806))
    near, far = site.talk(82, WIRED["server"])
    assert Ether(bystander.recv(99)).pdst == WIRED["server"]
    assert says(near, far, os.urandom(200_000)) and says(far, near, b"thanks")
    ports = {line.split()[0]: line.split()[2] for line in site.read("stations").splitlines()}
    macs = (site.nodes[node]["nics"][nic]["mac"] for node, nic in WIRE_NIC.items())
    assert [ports[each] for each in macs] == ["in", "out0"]


def test_a_subscriber_dials_in_and_reaches_a_host(site):
    config = f"ADDRESS 10.77.0.129, POOL 10.77.0.128/25, GATEWAY {WIRED['server']}, USER alice a"
    site.set_up("bras", config)
    line = site.socket("client", socket.AF_PACKET, socket.SOCK_RAW, timeout=LONG)
    line.bind((WIRE_NIC["client"], EVERY_PROTOCOL))

    def heard(count):
        frames = []
        while len(frames) < count:
            frame, (_, protocol, kind, *_) = line.recvfrom(2000)
            frames += [frame] * (protocol in (0x8863, 0x8864) and kind != socket.PACKET_OUTGOING)
        return frames

    alice = Subscriber(lambda frame, count: line.send(frame) and heard(count)).connect(
        b"alice", b"a"
    )
    datagram = IP(src=alice.address, dst=WIRED["server"]) / UDP(sport=9, dport=7) / bytes(1400)
    with listen(site, WIRED["server"], 7, socket.SOCK_DGRAM) as far:
        # Its first packets may come before the gateway's answer to ARP.
        deadline = time.monotonic() + LONG
        while line.send(bytes(alice.frame(0x21, datagram))) and is_silent(far):
            assert time.monotonic() < deadline, site.read("counters")
        data, sender = far.recvfrom(2000)
        far.sendto(b"welcome", sender)
    (answer,) = map(Ether, heard(1))
    assert (data, sender) == (bytes(1400), (alice.address, 9))
    assert (answer.sessionid, answer[UDP].load[:7]) == (alice.session, b"welcome")
    name, *_, packets, size = site.read("accounts").split()
    assert (name, packets, size) == ("alice", "1", "35")
    # A sender on this host hands its segments over joined, as a NIC with GRO does.
    with listen(site, WIRED["server"], 7, socket.SOCK_DGRAM) as far:
        far.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 1400)
        far.sendto(b"a" * 1400 + b"b" * 1400 + b"c" * 100, sender)
        segments = [Ether(each)[UDP].load for each in heard(3)]
    assert segments == [b"a" * 1400, b"b" * 1400, b"c" * 100]
    site.write("disconnect", "alice")
    assert site.read("sessions") == ""
