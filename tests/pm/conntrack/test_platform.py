"""Zones on a platform, with the hosts' own stacks and real floods."""

import os
import socket

import pytest
from msgspec.structs import replace

from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Action, ActionKind
from flowsig.pm.conntrack import tables as conntrack
from flowstream.shares import zones
from tests.end_to_end.probes import arrives_intact
from tests.flowstream.rig import Rig, address, mac, wait_until, wall
from tests.pm.conntrack.exchanges import Segment

VIRTUAL = "203.0.113.10"
LIMIT = 1024


@pytest.fixture(scope="module")
def shared():
    with Rig(1, start=False) as rig:
        rig.head.start(connections=LIMIT, claim_addresses=("203.0.113.0/24",))
        rig.head.run(
            f"ip neighbour add {address(1, 99)} lladdr {mac(1, 99)} dev eth1 && "
            f"ip route add {address(7, 0)}/24 via {address(1, 99)}"
        )
        yield rig


@pytest.fixture
def rig(shared):
    yield shared
    shared.clear()


def connected(rig, port=80, asked=None, source=None):
    listener, near = (each.socket(kind=socket.SOCK_STREAM) for each in (rig.server, rig.client))
    for each in (listener, near):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        each.settimeout(20)
    with listener:
        listener.bind(("", port))
        listener.listen()
        near.bind(("", source or 0))
        near.connect((asked or rig.server_address(), port))
        far = listener.accept()[0]
    far.settimeout(20)
    return near, rig.sockets.enter_context(far)


def talks(near, far):
    data = os.urandom(100_000)
    return arrives_intact(far, near, data) and arrives_intact(near, far, data)


def flood(rig, count, client="10.9.0.1", server=None):
    """SYNs to a closed port, which by default is on a host that does not answer."""
    tap, header = rig.client.tap("eth1"), bytes(rig.forward_frame())[:12] + b"\x08\x00"
    ends = {"client": client, "server": server or address(7, 7), "server_port": 81}
    tap.send(*(header + Segment(False, "S").packet(port, **ends) for port in range(1, count + 1)))


def faults(rig):
    return [each.cause for each in rig.head.do(api.Health()).faults]


def rows(rig):
    return len(rig.head.controller.plane.pins.conntrack[conntrack.CONNECTIONS].items())


def test_the_server_cannot_open_a_connection_from_the_allowed_port(rig):
    rig.set_up([wall("allow tcp dst port 80")])
    assert talks(*connected(rig))
    listener, caller = (each.socket(kind=socket.SOCK_STREAM) for each in (rig.client, rig.server))
    listener.bind(("", 22))
    listener.listen()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    caller.bind(("", 80))
    caller.settimeout(0.3)
    with pytest.raises(TimeoutError):
        caller.connect((rig.client_address(), 22))


def test_a_flood_locks_no_one_out_and_degrades_the_service_for_a_while(rig, monkeypatch):
    generation = rig.set_up([wall("allow tcp")])
    standing = connected(rig)
    flood(rig, 3 * LIMIT, server=rig.server_address())
    assert faults(rig) == [], "each reset ends its connection"
    flood(rig, 3 * LIMIT)
    assert talks(*standing) and talks(*connected(rig, 443))
    assert faults(rig) == ["the table of PM 'wall' is full"]
    assert rig.head.counters(generation)["wall.full"] == 0 and rows(rig) <= LIMIT // 4
    monkeypatch.setattr(zones, "FULL_SECONDS", 0)
    wait_until(lambda: not faults(rig))


def test_memory_follows_use(rig, monkeypatch):
    monkeypatch.setattr(zones, "_SECONDS_BETWEEN_ROUNDS", 0)
    for number in range(20):
        only = f"src net 10.9.{number}.0/24"
        rig.set_up([wall("TCP_TRANSITORY_TIMEOUT 1, allow tcp")], only=only, service=str(number))
    assert rig.head.own_tables() == [] and rows(rig) == 0
    assert len({each.program for each in rig.head.controller.plane.shares}) == 1
    flood(rig, 100)
    wait_until(lambda: rows(rig) == 100)
    wait_until(lambda: not faults(rig) and rows(rig) == 0, 30)


def test_one_tenants_flows_cost_another_nothing(rig):
    redirect = Action("to", ActionKind.REDIRECT, "a-in", address=rig.server_address())
    own = rig.set_up(only=f"src {rig.client_address()}", actions=[redirect], tenant="quiet")
    standing = connected(rig, asked=address(7, 7))
    for number in range(6):
        client = f"10.9.{number}.1"
        pms = [wall(f"CONNECTIONS {LIMIT}, allow tcp")]
        astray = [replace(redirect, address=address(7, 8))]
        rig.set_up(pms, only=f"src {client}", actions=astray, tenant="loud", service=client)
        flood(rig, LIMIT, client)
    assert LIMIT // 2 - 2 <= rows(rig) <= LIMIT // 2 + 1
    assert talks(*standing) and all(talks(*connected(rig, n, address(7, 7))) for n in range(1, 9))
    assert own.key not in [each.key for each in rig.head.do(api.Health()).faults]


def test_a_list_that_turns_stateful_breaks_nothing_even_over_a_restart(rig):
    first = rig.set_up([wall("tcp dst port 23")])
    idle = [connected(rig) for _ in range(3)]
    second = rig.set_up([wall("allow tcp dst port 80 and syn")])
    rig.remove(first)
    assert talks(*idle[0])
    rig.set_up([wall("allow tcp dst port 80 or 443")])
    rig.remove(second)
    assert talks(*idle[1])
    rig.head.stop()
    rig.head.start()
    assert all(talks(*each) for each in idle)


def test_a_new_service_adopts_nothing_and_inherits_nothing(rig):
    generation = rig.set_up([wall("allow udp")])
    client, server = rig.udp_pair(7)
    client.send(b"question")
    peer = server.recvfrom(100)[1]
    rig.remove(generation)
    rig.set_up([wall("allow udp")])
    server.sendto(b"answer", peer)
    client.settimeout(0.2)
    with pytest.raises(TimeoutError):
        client.recv(100)


def test_two_balancers_carry_one_client_port_at_once(rig):
    virtuals = (VIRTUAL, "203.0.113.11", rig.server_address())
    config = f"PORT 80, BACKENDS {rig.server_address()}"
    rig.set_up([(f"lb{n}", "LoadBalancer", f"{virtuals[n]}, {config}") for n in (0, 1)])
    for _ in range(2):
        pairs = [connected(rig, asked=each, source=4000) for each in virtuals]
        assert all(talks(*each) for each in pairs)
        for near, far in pairs:
            far.close()
            assert near.recv(1) == b""
            near.close()


@pytest.mark.long
def test_the_most_pms_of_a_share_may_all_be_stateful(rig):
    rig.set_up([wall(f"allow tcp dst port 80 or {1000 + n}", f"wall{n}") for n in range(128)])
    assert talks(*connected(rig))
