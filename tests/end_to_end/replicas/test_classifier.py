"""An L7Classifier's standby knows the protocols of flows whose first bytes it never saw."""

import contextlib
import socket

import pytest

from tests.end_to_end.domain import LONG
from tests.end_to_end.probes import eventually
from tests.end_to_end.replicas.test_state import (
    Connections,
    cut,
    domain,
    read,
    redundant,
    start,
)
from tests.lab import SERVER

APPS = ("L7Classifier", 'http, game "^play" drop')


@pytest.mark.long
@pytest.mark.parametrize("replication", ["yes", "no"])
def test_flows_keep_their_protocols_only_by_replication(replication):
    is_replicated = replication == "yes"
    with domain(f"--set=flowstream.replication={replication}") as lab:
        start(lab, redundant([APPS]), is_replicated)
        server = lab.socket("server", kind=socket.SOCK_DGRAM, timeout=1)
        server.bind((SERVER, 0))
        game = lab.socket("client", kind=socket.SOCK_DGRAM)
        game.sendto(b"play", server.getsockname())
        with Connections(lab, SERVER, 1) as web:
            assert web.alive(data=b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n") == 1

            def protocols(name):
                return {each.split()[-1] for each in read(lab, f"{name}.pm0", "flows").splitlines()}

            for name in ("core", "spare")[: 1 + is_replicated]:
                eventually(lambda: protocols(name) == {"http", "game"}, LONG)  # noqa: B023
            cut(lab, "core", "eth1")
            game.sendto(b"harmless", server.getsockname())
            assert web.alive() == 1
            assert ("http" in protocols("spare")) == is_replicated
        assert lab.counted("spare")["spare.pm0.dropped"] == is_replicated
        heard = b""
        with contextlib.suppress(TimeoutError):
            heard = server.recv(16)
        assert heard == (b"" if is_replicated else b"harmless")
