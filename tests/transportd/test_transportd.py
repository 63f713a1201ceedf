import os
import random
import shutil
import signal
import socket
import subprocess
import time

import pytest

from flowsig.gist import api
from flowsig.gist.messages import MAGIC
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role


def exchange(first, second):
    first.send(second.peer, b"question")
    arrived = second.received()
    assert arrived == api.RecvMessage(first.peer, b"question")
    second.send(arrived.peer, b"answer")
    assert first.received() == api.RecvMessage(second.peer, b"answer")


def connections(*platforms):
    wanted = " or ".join(f"sport = :{each.peer.port}" for each in platforms)
    command = ["ss", "-Htn", "state", "established", f"( {wanted} )"]
    return subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n")


@pytest.mark.parametrize(
    ("address", "security"),
    [("127.0.0.1", "tls"), ("::1", "tls"), ("0.0.0.0", "none"), ("::", "tls")],
)
def test_both_directions_share_one_connection(platform, address, security):
    a, b = (platform(name, address=address, security=security) for name in "ab")
    exchange(a, b)
    exchange(b, a)
    assert a.take(api.NetworkNotification) == api.NetworkNotification(b.peer, True, "")
    assert connections(a, b) == 1


def test_a_simultaneous_open_keeps_the_order_and_every_size(platform):
    a, b = platform("a"), platform("b")
    sizes = [*range(200), 16356, 16357, 100_000, api.MAX_PAYLOAD, 1]
    payloads = [random.Random(size).randbytes(size) for size in sizes]
    for payload in payloads:
        a.send(b.peer, payload)
        b.send(a.peer, payload)
    for receiver in (a, b):
        assert all(receiver.received().data == payload for payload in payloads)
    exchange(a, b)
    assert a.failure(0) is None
    assert b.failure(0.2) is None
    assert connections(a, b) == 1


def test_what_cannot_be_sent_is_reported_and_harms_no_other_peer(platform):
    a, b = platform("a"), platform("b")
    for peer, data, cause in [
        (api.Peer("c", "127.0.0.1", 19999), b"", "no transportd listens on UDP port 19999"),
        (api.Peer("c", "nowhere", 1), b"", "'nowhere' is not an IP address"),
        (api.Peer("c", "::1", 19999), b"", "of another IP version"),
        (api.Peer("c", "127.0.0.1", 0), b"", "0 is not a port"),
        (b.peer, bytes(api.MAX_PAYLOAD + 1), "the limit is 16777216"),
    ]:
        a.send(peer, data)
        failure = a.failure(2)
        assert failure.peer == peer
        assert cause in failure.cause
        exchange(a, b)


def test_every_address_of_both_families_and_icmpv6(platform):
    a, b = platform("a", address="::"), platform("b")
    a.send(api.Peer("c", "::1", 19999), b"")
    assert "connection refused" in a.failure(2).cause
    a.send(b.peer, b"over IPv4")
    assert b.received().peer == api.Peer("a", "127.0.0.1", a.peer.port)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shows": (Role.PLATFORM, "c")}, "certificate of platform c, not that of platform b"),
        ({"shows": (Role.TENANT, "b")}, "its certificate is not trusted"),
        ({"security": "none"}, "it runs with security = none"),
    ],
)
def test_a_peer_that_is_not_the_named_platform_gets_nothing(platform, options, cause):
    a, b = platform("a"), platform("b", **options)
    a.send(b.peer, b"secret")
    assert cause in a.failure(2).cause
    b.send(a.peer, b"forged")
    assert b.failure(2) is not None
    assert a.received(0.1) is None
    assert b.received(0) is None


def test_another_authority_gets_nowhere(platform, authority, tmp_path):
    a = platform("a")
    b = platform("b", issuer=pki.Authority.create(tmp_path / "other"), start=False)
    shutil.copy(authority.path, b.folder)
    b.start()
    b.attach()
    a.send(b.peer, b"secret")
    assert "its certificate is not trusted" in a.failure(2).cause
    b.send(a.peer, b"forged")
    assert b.failure(2).cause == "it refused our certificate: unknown ca"
    assert a.received(0.1) is None


def test_revocation_ends_a_standing_association(platform, authority):
    a, b = platform("a"), platform("b")
    exchange(a, b)
    shutil.copy(authority.revoke(b.certificate), a.folder)
    assert a.failure(2).cause == "the certificate of platform b is revoked"
    assert b.failure(2) is not None
    b.send(a.peer, b"again")
    assert b.failure(2) is not None
    assert a.received(0.1) is None


def test_a_restarted_peer_is_reached_by_the_next_message(platform):
    a, b = platform("a"), platform("b")
    exchange(a, b)
    before = b.register()
    b.kill()
    assert "the connection" in a.failure(1).cause
    b.socket.close()
    b.start()
    a.send(b.peer, b"before signald has registered")
    assert a.take(api.NetworkNotification, where=lambda each: each.up)
    b.attach()
    assert b.register() != before
    assert b.received().data == b"before signald has registered"

    b.process.terminate()
    assert a.failure(2).cause == "its transportd is stopping"
    assert b.process.wait() == 0


def test_senders_learn_that_signald_is_gone(platform):
    a, b = platform("a"), platform("b")
    exchange(a, b)
    b.socket.close()
    time.sleep(0.1)
    for _ in ("on the association", "in answer to a Query"):
        a.send(b.peer, b"lost")
        assert a.failure(1).cause == "its signald is not running"
    b.attach()
    b.register()
    exchange(a, b)


def test_silent_peers_are_reported_and_hold_up_no_one(platform):
    a, b, stopped, without_signald = (platform(name) for name in "abcd")
    for each in (b, stopped, without_signald):
        exchange(a, each)
    os.kill(stopped.process.pid, signal.SIGSTOP)
    with socket.socket(type=socket.SOCK_DGRAM) as deaf:
        deaf.bind(("127.0.0.1", 0))
        a.send(api.Peer("e", *deaf.getsockname()), b"")
        a.send(stopped.peer, bytes(8 << 20))
        causes = {}
        for _ in range(60):
            exchange(a, b)
            if failure := a.failure(0.05):
                causes[failure.peer.name] = failure.cause
            if len(causes) == 3:
                break
        assert causes == {
            "c": "no answer for 3 s",
            "d": "its signald does not answer",
            "e": f"no answer on UDP port {deaf.getsockname()[1]} within 3 s",
        }


def test_a_peer_that_does_not_read_is_given_up(platform):
    a, b = platform("a"), platform("b")
    exchange(a, b)
    os.kill(b.process.pid, signal.SIGSTOP)
    for _ in range(5):
        a.send(b.peer, bytes(api.MAX_PAYLOAD))
    assert "it is too slow" in a.failure().cause


def test_rubbish_and_idle_connections_leave_it_serving(platform):
    a, b = platform("a"), platform("b")
    target = b.peer.address, b.peer.port
    rubbish = random.Random(1)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.2", 0))
        for size in range(300):
            udp.sendto(MAGIC + rubbish.randbytes(size), target)
    idle = [socket.create_connection(target, 5, ("127.0.0.2", 0)) for _ in range(300)]
    idle[-1].sendall(b"GET / HTTP/1.0\r\n\r\n")
    a.socket.send(b"\x01rubbish")
    exchange(a, b)
    assert idle[0].recv(1) == b""
    for each in idle:
        each.close()


def test_only_signalds_token_is_admitted(platform):
    a = platform("a", start=False)
    a.start()
    a.attach(bytes(32))
    with pytest.raises(ConnectionError):
        a.register()
    assert {each.stat().st_mode & 0o777 for each in a.folder.glob("transportd.[st]o*")} == {0o600}


def test_a_taken_port_is_named(platform):
    a = platform("a", start=False)
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind((a.peer.address, a.peer.port))
        said = a.start()
    assert f"UDP port {a.peer.port}" in said
    assert "address already in use" in said
    assert a.process.wait() == 1
