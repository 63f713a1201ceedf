"""A stage moves to another host with its flows, if that host is a replica of it first."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.domain import route, setup
from tests.end_to_end.replicas import test_state as state
from tests.end_to_end.replicas.test_state import NAT, WALL, Connections
from tests.lab import SERVER

PMS = [WALL, NAT]


def through(name):
    return route(names=("edge", name, "dc"), pms={name: PMS}, admits="")


@pytest.mark.long
def test_a_nat_moves_under_steady_traffic_and_loses_no_packet():
    def echo_until(done):
        count = 0
        while not done.is_set():
            # The answer goes to the mapping that the flow began with.
            server.sendto(b"answer", outside)
            assert client.recv(10) == b"answer"
            client.sendto(b"question", server.getsockname())
            assert server.recvfrom(10) == (b"question", outside)
            count += 1
            time.sleep(0.0005)
        return count

    with state.domain() as lab, ThreadPoolExecutor() as pool:
        lab.do(setup(fpr=through("core")))
        client, server = (lab.socket(each, kind=socket.SOCK_DGRAM) for each in ("client", "server"))
        server.bind((SERVER, 7001))
        client.sendto(b"first", server.getsockname())
        outside, done = server.recvfrom(10)[1], threading.Event()
        with Connections(lab, SERVER, 20) as connections:
            echoes = pool.submit(echo_until, done)
            try:
                lab.do(setup(fpr=state.redundant(PMS)))
                state.await_step(lab)
                lab.do(setup(fpr=through("spare")))
                lab.await_services([], "core")
                time.sleep(0.2)
            finally:
                done.set()
            assert echoes.result() > 100
            for near, far in connections.pairs:
                far.sendall(b"!")
                assert near.recv(1) == b"!"
