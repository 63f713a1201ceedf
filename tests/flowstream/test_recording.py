"""The packet log and `observe`, in tc and in XDP."""

import json
import socket
import subprocess
import sys
from unittest.mock import ANY

import pytest
from msgspec.structs import replace
from scapy.layers.inet import IP, UDP

from flowsig.nslp import platform_api as api
from flowstream.host.netlink import u32
from flowstream.programs import layout
from flowstream.programs.enums import Stage
from flowstream.shares.recording import observers, packet_log
from tests.flowstream.rig import LONG, Rig, wait_until, wall

INSIDE, OWN, OUTSIDE = "10.0.0.1", "10.1.0.1", "10.1.0.2"
RULES = "deny log udp dst port 9, reject udp dst port 25, allow all, inbound deny log udp"
CHAIN = [wall(RULES), ("ids", "IDS", 'alert one "good", drop two "evil"'), ("nat", "NAT", "LOG")]


@pytest.fixture(scope="module", params=["tc", pytest.param("xdp", marks=pytest.mark.long)])
def standing(request):
    with Rig(1, start=False) as rig:
        if request.param == "xdp":
            rig.prepare_for_xdp()
        rig.head.start(xdp_nics=("eth0", "eth1") * (request.param == "xdp"))
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()
    standing.head.controller.logged()


def set_up(rig, pms, **options):
    return rig.activate(rig.prepare(replace(rig.design(pms, **options), by_admin=True)))


def datagram(rig, port, payload=b"", source=INSIDE, **fields):
    ip = IP(src=source, dst=OUTSIDE, **fields)
    return bytes(rig.forward_frame() / ip / UDP(sport=5000, dport=port) / payload.ljust(20))


def gathered(more, is_enough):
    found = []
    wait_until(lambda: found.extend(more()) or is_enough(found), LONG)
    return found


def test_denials_alerts_and_mappings_are_logged(rig):
    set_up(rig, CHAIN)
    server = rig.server.socket()
    server.bind(("", 7))
    rig.client.tap("eth1").send(
        datagram(rig, 9), datagram(rig, 7, b"good"), datagram(rig, 7, b"evil")
    )
    server.settimeout(LONG)
    _, (_, port) = server.recvfrom(99)
    rig.client.socket(6).sendto(b"", (rig.server_address(6), 9))
    entries = gathered(rig.head.controller.logged, lambda found: len(found) >= 5)
    denial, _ = (each for each in entries if each["event_type"] == "firewall")
    assert denial == {
        "timestamp": denial["timestamp"],
        "event_type": "firewall",
        "host": "a",
        "flowsig": {"version": 1, "tenant": "t", "service": "1", "flow": "f", "pm": "wall"},
        "in_iface": "eth0",
        "src_ip": INSIDE,
        "src_port": 5000,
        "dest_ip": OUTSIDE,
        "dest_port": 9,
        "proto": "UDP",
        "length": 48,
        "firewall": {
            "action": "deny",
            "rule": RULES.split(",")[0],
            "rule_number": 1,
            "inbound": False,
        },
    }
    assert rig.client_address(6) in {each["src_ip"] for each in entries}
    assert [each["alert"] for each in entries if "alert" in each] == [
        {"action": "allowed", "signature_id": 1, "signature": "one"},
        {"action": "blocked", "signature_id": 2, "signature": "two"},
    ]
    [mapping] = (each for each in entries if "nat" in each)
    assert (mapping["src_ip"], mapping["nat"]) == (
        INSIDE,
        {"outside_ip": OWN, "outside_port": port},
    )


def test_a_flood_is_counted_and_hides_no_other_tenants_entries(rig):
    flooded = rig.set_up([wall(RULES)], only=f"src host {INSIDE}")
    rig.set_up([wall(RULES)], only="src host 10.0.0.7", tenant="other")
    rig.client.tap("eth1").send(*[datagram(rig, 9)] * 5000, datagram(rig, 9, source="10.0.0.7"))
    first = rig.head.controller.logged()
    assert "other" in {each["flowsig"]["tenant"] for each in first}
    rig.client.tap("eth1").send(*[datagram(rig, 9)] * 1000)
    rig.head.stop()
    rig.head.start()
    dropped = rig.head.counters(flooded)["wall.dropped"]

    def told(found):
        own = [each for each in first + found if each["flowsig"]["tenant"] == "t"]
        return sum(each.get("left_out", {"packets": 1})["packets"] for each in own)

    rest = gathered(rig.head.controller.logged, lambda found: told(found) >= dropped)
    assert told(rest) == dropped > 5000 and len(first + rest) < dropped / 2


def test_the_file_is_bounded_and_may_be_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(packet_log, "MAX_FILE_BYTES", 30)
    output = packet_log.Output(tmp_path / "packets.log")
    for number in range(5):
        output.write([{"a\nb": number}])
    lines = [
        (tmp_path / name).read_text().splitlines() for name in ("packets.log.old", "packets.log")
    ]
    assert [[json.loads(each)["a\nb"] for each in part] for part in lines] == [[0, 1, 2, 3], [4]]


@pytest.mark.long
def test_entries_can_go_to_syslog():
    # In a mount namespace, so that /dev/log is this test's own.
    script = """if 1:
        import socket
        from flowstream.shares.recording.packet_log import Output
        own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        own.bind("/dev/log")
        Output(None).write([{"rule": "%s%n"}])
        print(own.recv(999).decode())
    """
    shell = 'mount -t tmpfs none /dev && exec "$0" -c "$1"'
    command = ["unshare", "--mount", "sh", "-c", shell, sys.executable, script]
    line = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert line.startswith("<30>") and line.endswith('flowsig: {"rule":"%s%n"}\n')


def test_an_observer_sees_verdicts_and_only_its_own(rig, monkeypatch):
    own = set_up(rig, CHAIN, only=f"src host {INSIDE}")
    rig.set_up([wall(RULES)], only="src host 10.0.0.7", tenant="other")
    programs = rig.head.controller.plane.pins[layout.PROGRAMS]
    usual = programs.get(u32(Stage.EGRESS))

    def look(pattern=f"udp and src {INSIDE}", observer=1):
        text = rig.head.do(api.Observe(own.key, own.stamp, observer, pattern)).text
        return [json.loads(line) for line in text.splitlines()]

    assert look() == look("dst port 9", 2) == []
    watching = programs.get(u32(Stage.EGRESS))
    server = rig.server.socket(kind=socket.SOCK_DGRAM)
    server.bind(("", 7))
    frames = [datagram(rig, 9, source="10.0.0.7"), *(datagram(rig, port) for port in (9, 25, 7))]
    rig.client.tap("eth1").send(*frames, datagram(rig, 7, b"evil"))
    seen = gathered(look, lambda found: len(found) >= 5)
    assert [each["verdict"] for each in seen] == [
        {"action": "dropped", "pm": "wall", "cause": "dropped", "rule": "deny log udp dst port 9"},
        {"action": "rejected", "pm": "wall", "cause": "rejected", "rule": "reject udp dst port 25"},
        {"action": "returned", "out_iface": "eth0"},
        {"action": "forwarded", "out_iface": "eth1", "pm": "wall", "rule": "allow all"},
        {"action": "dropped", "pm": "ids", "cause": "dropped", "rule": 'drop two "evil"'},
    ]
    assert (seen[3]["src_ip"], seen[3]["translated"]["src_ip"]) == (INSIDE, OWN)
    assert seen[2]["icmp_error"] and look("dst port 9", 2) == [seen[0] | {"timestamp": ANY}]
    rig.client.tap("eth1").send(datagram(rig, 7, ttl=1))
    assert gathered(look, bool)[0]["verdict"] == {"action": "dropped", "cause": "ttl-expired"}
    look("port 3", 3), look("port 4", 4)
    assert "observing" in rig.head.ask(api.Observe(own.key, own.stamp, 5)).cause
    assert "unknown word" in rig.head.ask(api.Observe(own.key, own.stamp, 5, "prot 9")).cause
    monkeypatch.setattr(observers, "LEASE_SECONDS", 0)
    rig.head.do(api.Health())
    assert usual != watching != programs.get(u32(Stage.EGRESS))
