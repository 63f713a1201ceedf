"""Health checks of back ends and uplinks, with real servers and silently cut cables."""

import contextlib
import http.server
import json
import socket
import threading
from collections import Counter

import pytest

from tests.end_to_end.probes import eventually, family, listen, svcmgrd
from tests.end_to_end.replicas.test_ends import PATIENCE, Redundant
from tests.lab import SERVER, SERVER6, flowlab

VIRTUAL, VIRTUAL6 = "203.0.113.10", "2001:db8:7::10"
BACK_ENDS = " ".join(f"{SERVER}:{port}" for port in (81, 82, 83))
CHAIN = f"""
service = "office"
tenant = "acme"
[platform.edge]
address = "192.0.2.11"
in = "lan0 10.10.0.1"
out = "wan0 10.10.1.1"
[platform.core]
address = "192.0.2.12"
in = "wan0 10.10.1.2"
out = "wan1 10.10.2.1"
[platform.dc]
address = "192.0.2.13"
in = "lan0 10.10.2.2"
out = [
  {{ nic = "wan0", address = "10.10.3.1", next-hop = "10.10.3.9", check = "{SERVER}" }},
  {{ nic = "wan1", address = "10.10.4.1", check = "{SERVER6}" }},
]
[pm.lb]
on = "edge"
type = "LoadBalancer"
config = "{VIRTUAL}, PORT 80, BACKENDS {BACK_ENDS}"
[pm.lb6]
on = "dc"
type = "LoadBalancer"
config = "{VIRTUAL6}, PORT 80, BACKENDS [{SERVER6}]:81 [{SERVER6}]:82"
"""
PAIR = """
service = "office"
[platform.left]
address = "192.0.2.11"
in  = { nic = "lan0", address = "10.10.0.2", floating = "10.10.0.1" }
out = { nic = "wan0", address = "10.10.1.2", floating = "10.10.1.1", check = "198.19.0.7" }
[platform.right]
address = "192.0.2.12"
in  = "lan0 10.10.0.3"
out = { nic = "wan0", address = "10.10.1.3", check = "198.19.0.8" }
standby-for = "left"
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    tenant = (
        "nics=lan0 wan0 wan1",
        "prefixes=198.18.0.0/16 198.19.0.0/30 10.10.0.0/16 127.0.0.0/8",
    )
    options = (f"--set=tenant acme.{each}" for each in tenant)
    with Redundant(tmp_path_factory.mktemp("health"), CHAIN, *options, heartbeat="") as lab:
        yield lab


@pytest.fixture
def servers(shared):
    ports = {SERVER: (81, 82, 83), SERVER6: (81, 82)}
    made = {(at, port): listen(shared, at, port) for at in ports for port in ports[at]}
    yield made
    for each in made.values():
        each.close()


def health(lab, pm="lb"):
    lines = svcmgrd(lab, "pm-read", "office", pm, "health")[0]["text"].splitlines()
    return [line.split()[1] for line in lines]


def await_health(lab, *states, pm="lb"):
    eventually(lambda: health(lab, pm)[: len(states)] == list(states), PATIENCE)


def await_event(lab, kind, text):
    def has_come():
        lines = lab.exec("operator", "svcmgrd", "events", "office").stdout.splitlines()
        return any(kind in line.split() and text in line for line in lines)

    eventually(has_come, PATIENCE)


def spread(lab, servers, virtual=VIRTUAL, count=30):
    """How many new connections each port of the server gets. One that fails raises."""
    found = Counter()
    for _ in range(count):
        with lab.socket("client", family(virtual), timeout=PATIENCE) as near:
            near.connect((virtual, 80))
            near.send(b"x")
            eventually(lambda: accept(servers, found), PATIENCE)
    return set(found)


def accept(servers, found):
    for (_, port), listener in servers.items():
        with contextlib.suppress(OSError):
            listener.settimeout(0)
            listener.accept()[0].close()
            found[port] += 1
            return True
    return False


def test_a_dead_back_end_gets_no_flow_until_it_is_back(shared, servers):
    lab = shared
    lab.apply()
    await_health(lab, "up", "up", "up")
    assert not accept(servers, Counter()), "a check reached a server's program"
    servers[SERVER, 82].close()
    servers[SERVER6, 81].close()
    await_health(lab, "up", "down", "up")
    await_health(lab, "down", "up", pm="lb6")
    assert (spread(lab, servers), spread(lab, servers, VIRTUAL6)) == ({81, 83}, {82})
    await_event(lab, "down", f"back end {SERVER}:82 of PM 'lb'")
    assert '"degraded"' in lab.shown()
    # An update keeps the verdicts, though the balancer gets new tables.
    lab.apply(text=lab.text.replace(":83", ":83*2"))
    assert spread(lab, servers) == {81, 83}
    servers[SERVER, 82] = listen(lab, SERVER, 82)
    await_event(lab, "up", f"back end {SERVER}:82 of PM 'lb'")
    assert spread(lab, servers, count=60) == {81, 82, 83}


def test_a_back_end_shows_when_it_is_drained(shared, servers):
    lab = shared
    lab.apply(text=lab.text.replace(BACK_ENDS, f"{SERVER}:81"))
    with lab.socket("client", timeout=PATIENCE) as near:
        near.connect((VIRTUAL, 80))
        with servers[SERVER, 81].accept()[0]:
            svcmgrd(lab, "pm-write", "office", "lb", "backends", f"{SERVER}:82")
            assert health(lab)[1] == "draining"
    eventually(lambda: health(lab)[1] == "drained", PATIENCE)


def test_the_first_live_uplink_carries_the_traffic(shared):
    lab = shared
    lab.apply()
    with listen(lab, SERVER, 9, socket.SOCK_DGRAM) as far:
        far.setsockopt(socket.IPPROTO_IP, 8, 1)  # IP_PKTINFO

        def nic():
            with lab.socket("client", kind=socket.SOCK_DGRAM) as near:
                near.sendto(b"x", (SERVER, 9))
            return far.recvmsg(9, 99)[1][0][2][:4]

        first = nic()
        lab.cut("dc", "wan0")
        await_event(lab, "down", "uplink 'dc-out' (wan0)")
        assert nic() != first
        lab.cut("dc", "wan0", is_cut=False)
        await_event(lab, "up", "uplink 'dc-out' (wan0)")
        assert nic() == first


def test_a_tenant_cannot_aim_checks_at_the_host_or_outside_its_prefixes(shared, servers):
    lab = shared
    svcmgrd(lab, "delete", lab.file)
    plain = "filter = 'src net 198.18.0.0/16'" + lab.text[: lab.text.index("[pm.lb6]")].replace(
        SERVER6, SERVER
    )

    def apply(text):
        lab.file.write_text(text)
        done = flowlab(
            "exec", "--tenant=acme", lab.name, "operator", "svcmgrd", "apply", lab.file, check=False
        )
        return done.stdout + done.stderr

    check = f'check = "{SERVER}"'
    assert "outside the tenant's prefixes" in apply(plain.replace(check, 'check = "198.19.0.9"'))
    assert "the host's own" in apply(plain.replace(check, 'check = "10.10.2.2"'))
    assert "by way of it" in apply(plain.replace("10.10.3.9", "10.10.3.1"))
    others = f"198.19.0.9:81 10.10.2.2:81 {SERVER}:50001 {SERVER}:81"
    said = apply(plain.replace(BACK_ENDS, others))
    assert said.count("without a health check") == 3, said
    eventually(lambda: health(lab)[:4] == [*3 * ["unchecked"], "up"], PATIENCE)


@pytest.mark.long
def test_http_goes_by_the_status_and_with_none_left_all_are_tried(shared):
    lab, statuses = shared, {81: 200, 82: 503}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses[self.server.server_port] if self.path == "/ok" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(http.server.HTTPServer):
        def server_bind(self):
            self.server_port = self.server_address[1]
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

    with contextlib.ExitStack() as stack:
        for port in statuses:
            server = stack.enter_context(lab.call("server", Server, (SERVER, port), Handler))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        lab.apply(text=lab.text.replace(f" {SERVER}:83", ", CHECK http /ok"))
        eventually(lambda: health(lab)[:2] == ["up", "down"], PATIENCE)
        statuses[81] = 500
        eventually(lambda: health(lab)[:2] == ["down", "down"], PATIENCE)
        with lab.socket("client", timeout=PATIENCE) as near:
            near.connect((VIRTUAL, 80))


@pytest.mark.long
def test_checks_take_the_next_hop_where_the_host_has_no_route(shared):
    lab, far = shared, ("198.51.100.70", "2001:db8:70::1")
    for each in far:
        lab.exec("server", "ip", "address", "add", each, "dev", "lo")
    lab.exec(
        "server", "sysctl", "net.ipv4.conf.all.arp_ignore=1", "net.ipv4.conf.all.arp_announce=2"
    )
    text = lab.text.replace(BACK_ENDS, f"{far[0]}:81").replace(f"[{SERVER6}]:81", f"[{far[1]}]:81")
    with listen(lab, far[0], 81), listen(lab, far[1], 81):
        lab.apply(text=text.replace('"10.10.3.9"', f'["10.10.3.9", "{SERVER6}"]'))
        eventually(lambda: (health(lab)[0], health(lab, "lb6")[0]) == ("up", "up"), PATIENCE)
        lab.apply(text=text.replace('next-hop = "10.10.3.9",', ""))
        eventually(lambda: (health(lab)[0], health(lab, "lb6")[0]) == ("down", "down"), PATIENCE)


@pytest.mark.long
def test_verdicts_stand_through_a_restart(shared, servers):
    lab = shared
    lab.apply()
    servers[SERVER, 82].close()
    await_health(lab, "up", "down", "up")
    for node in ("dc", "edge"):
        lab.exec(node, "sigmgr", "restart")
        assert spread(lab, servers) == {81, 83}
    servers[SERVER, 82] = listen(lab, SERVER, 82)
    await_health(lab, "up", "up", "up")


@pytest.mark.long
def test_a_replica_without_a_live_uplink_gives_way(tmp_path):
    def carrying():
        shares = json.loads(lab.shown())["services"][0]["shares"]
        return [each["platform"] for each in shares if each["role"] == "carrying"]

    def connects():
        with contextlib.suppress(OSError), lab.socket("client", timeout=1) as near:
            near.connect((SERVER, 80))
            return True

    def address(verb, last):
        lab.exec("server", "ip", "address", verb, f"198.19.0.{last}/32", "dev", "eth0")

    with Redundant(tmp_path, PAIR) as lab:
        lab.apply()
        eventually(lambda: carrying() == ["left"] and connects(), PATIENCE)
        address("del", 7)
        eventually(lambda: carrying() == ["right"] and connects(), PATIENCE)
        address("del", 8)
        eventually(lambda: "right: uplink" in lab.shown(), PATIENCE)
        assert carrying() == ["right"] and connects()
        address("add", 7)
        eventually(lambda: carrying() == ["left"] and connects(), PATIENCE)
