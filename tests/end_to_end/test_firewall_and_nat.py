"""The stateful firewall and the NAT in signalled services, with the hosts' own stacks."""

import os
import socket

import pytest

from flowlab import kernel
from flowsig.nslp import uni
from tests.end_to_end.domain import LONG, Domain, route, setup
from tests.end_to_end.probes import SERVERS, arrives_intact, connect, connects, pings
from tests.lab import CLIENT, SERVER

ENDS = ("edge", "dc")
OWN, POOLED = "10.10.2.2", "203.0.113.7"
"""The last egress's address, and one that no host has."""


@pytest.fixture(scope="module")
def shared():
    claims = {"claim-ports": "61000-61999", "claim-addresses": f"{POOLED}/32"}
    options = [f"--set=flowstream.{key}={value}" for key, value in claims.items()]
    with Domain(*options, platforms=ENDS) as lab:
        lab.call("server", kernel.ip, [f"route add {POOLED} dev eth0"])
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def put(lab, **pms):
    lab.do(setup(0, route(0, ENDS, pms, admits="")))


def read(lab, pm, handler):
    return lab.do(uni.ReadRequest(service="s0", pm=pm, handler=handler)).text


def carries(ends):
    data = os.urandom(300_000)
    return arrives_intact(*ends, data) and arrives_intact(*ends[::-1], data)


def udp(lab, node, address):
    made = lab.socket(node, kind=socket.SOCK_DGRAM, timeout=LONG)
    made.bind((address, 0))
    return made


@pytest.mark.parametrize(("outside", "place"), [(OWN, "dc"), (POOLED, "edge")])
def test_nat(lab, outside, place):
    config = f"{outside}, PORTS 61000-61999"
    put(lab, **{place: [("NAT", config)]})
    ends = connect(lab, SERVER, 8000, LONG)
    address, port = ends[1].getpeername()
    assert address == outside and 61000 <= port <= 61999
    assert carries(ends) and pings(lab, SERVER, LONG)
    assert f"{outside}:{port}" in read(lab, f"{place}.pm0", "mappings")

    ann, bob, server = (
        udp(lab, "client", CLIENT),
        udp(lab, "client", CLIENT),
        udp(lab, "server", ""),
    )
    fragmented, seen = os.urandom(4000), []
    for each in (ann, bob):
        each.sendto(fragmented, (SERVER, server.getsockname()[1]))
        data, peer = server.recvfrom(5000)
        server.sendto(data, peer)
        assert each.recv(5000) == fragmented
        seen.append(peer)
    ann.sendto(b"hairpin", seen[1])
    assert bob.recvfrom(100) == (b"hairpin", seen[0])

    ann.connect((SERVER, 1))
    ann.send(b"nobody listens")
    with pytest.raises(ConnectionRefusedError):
        ann.recv(100)

    put(lab, **{place: [("NAT", f"{config}, UDP_TIMEOUT 10min")]})
    lab.sigmgr(place, "restart")
    lab.await_services([0], *ENDS)
    lab.set_offloads(on=False)
    try:
        assert carries(ends)
    finally:
        lab.set_offloads(on=True)


def test_stateful_firewall(lab):
    put(lab, edge=[("Firewall", "STATEFUL, allow tcp dst port 8001 and syn, allow udp")])
    standing = [connect(lab, address, 8001, LONG) for address in SERVERS]
    assert all(map(carries, standing))

    client, server, stranger = (
        udp(lab, "client", CLIENT),
        *(udp(lab, "server", SERVER) for _ in "ab"),
    )
    client.sendto(b"question", server.getsockname())
    peer = server.recvfrom(100)[1]
    stranger.sendto(b"unasked", peer)
    server.sendto(b"answer", peer)
    assert client.recv(100) == b"answer"
    assert "unsolicited 0" not in read(lab, "edge.pm0", "counters")

    denials = (f"deny dst port {n}" for n in range(9000, 9100))
    rules = [*denials, "allow tcp dst port 8002 or (tcp dst port 8001 and ip6)"]
    lab.do(uni.WriteRequest(service="s0", pm="edge.pm0", handler="rules", value="\n".join(rules)))
    assert connects(lab, SERVER, 8002, LONG) and not connects(lab, SERVER, 8001, 0.25)
    assert carries(standing[1])
    near, far = standing[0]
    far.sendall(b"too late")
    near.settimeout(0.25)
    with pytest.raises(TimeoutError):
        near.recv(100)
    assert not read(lab, "edge.pm0", "hits").splitlines()[100].startswith("0 ")
