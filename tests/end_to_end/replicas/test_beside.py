"""Active replicas come, go and fail under flows that keep opening, and no flow breaks."""

import contextlib
import itertools
import socket
import threading
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from flowsig.nslp.model import Platform, Standby
from flowsig.pm import leases
from tests.end_to_end.domain import LONG, PLATFORMS, route, setup
from tests.end_to_end.probes import eventually
from tests.end_to_end.replicas.test_state import (
    CASES,
    NAT,
    POOLED,
    PORT,
    WALL,
    Connections,
    domain,
    lab,
    read,
    redundant,
)
from tests.lab import SERVER, flowlab

__all__ = ["lab"]

CLIENTS = [f"198.18.{4 + number // 250}.{1 + number % 250}" for number in range(2000)]
TWO, THREE = ("core", "spare"), ("core", "spare", "third")
STAGES = CASES | {"wall-nat": ([WALL, NAT], SERVER)}


@pytest.fixture(scope="module")
def shared():
    third = {"third": Platform("third", "192.0.2.15", 50002)}
    with mock.patch.dict(PLATFORMS, third), domain() as lab:
        lab.own("client", "198.18.0.0/20")
        yield lab


def run_on(lab, names, pms, redirects=False, is_active=True, **changes):
    fpr = redundant(pms, redirects=redirects, is_active=is_active)
    replicas = list(fpr.standbys[: len(names) - 1])
    for name in names[2:]:
        own = route(names=("edge", name, "dc"), pms={name: pms}).fpros[1]
        actions = (replace(e, interface=f"{name}.in") for e in fpr.standbys[0].fpro.actions)
        replicas.append(Standby("core", replace(own, actions=tuple(actions)), is_active))
    lab.do(setup(fpr=replace(fpr, standbys=tuple(replicas), **changes)))
    if len(names) > 1:
        await_carrying(lab, names if is_active else names[:1])


def await_carrying(lab, names):
    def carrying():
        return {e.platform for e in lab.shown().shares if e.role == "carrying"} - {"edge", "dc"}

    eventually(lambda: carrying() == set(names), LONG)


class Datagrams(contextlib.ExitStack):
    """UDP flows, each of which must be answered at once and always look the same to the server."""

    def __init__(self, lab, address=SERVER):
        super().__init__()
        self._lab, self._target, self._turns = lab, (address, PORT), itertools.count()
        self._server = self.enter_context(lab.socket("server", kind=socket.SOCK_DGRAM))
        self._server.bind((SERVER, PORT))
        self.seen_as = {}

    def open(self):
        near = self._lab.call("client", socket.socket, type=socket.SOCK_DGRAM)
        self.enter_context(near).settimeout(5)
        near.bind((CLIENTS[next(self._turns) % len(CLIENTS)], 0))
        near.connect(self._target)
        self.use(near)
        return near

    def use(self, near):
        near.send(b"?")
        seen = self._server.recvfrom(9)[1]
        assert self.seen_as.setdefault(near, seen) == seen
        self._server.sendto(b"!", seen)
        assert near.recv(9) == b"!"

    def use_all(self):
        for each in self.seen_as:
            self.use(each)
        assert len(set(self.seen_as.values())) == len(self.seen_as)

    @contextlib.contextmanager
    def opening(self):
        """Opens flows all the while, and keeps using those too young to be replicated."""
        ends, failures = threading.Event(), []

        def work():
            young = []
            try:
                while not ends.wait(0.002):
                    young = [*young[-4:], self.open()]
                    for each in young:
                        self.use(each)
            except (OSError, AssertionError) as error:
                failures.append(error)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            ends.set()
            thread.join()
            assert not failures


@pytest.mark.long
@pytest.mark.parametrize("case", ["wall-nat", "firewall", "nat", "chain", "balancer", "redirect"])
def test_from_two_to_three_and_back_no_flow_breaks(lab, case):
    (pms, address), redirects = STAGES[case], case == "redirect"
    run_on(lab, TWO, pms, redirects)
    with Datagrams(lab, address) as flows, Connections(lab, address, 20) as streams:
        with flows.opening(), streams.busy():
            run_on(lab, THREE, pms, redirects)
            eventually(lambda: lab.counted("third")["returned"] > 500, LONG)
            streams.open(20)
            run_on(lab, TWO, pms, redirects)
            streams.open(20)
        flows.use_all()
        assert streams.alive() == 60


@pytest.mark.long
def test_from_one_to_two_and_back_no_flow_breaks(lab):
    run_on(lab, TWO[:1], [WALL, NAT])
    with Datagrams(lab) as flows:
        with flows.opening():
            run_on(lab, TWO, [WALL, NAT])
            eventually(lambda: lab.counted("spare")["returned"] > 500, LONG)
            run_on(lab, TWO[:1], [WALL, NAT])
        flows.use_all()


@pytest.mark.parametrize("names", [TWO, pytest.param(THREE, marks=pytest.mark.long)], ids=len)
def test_a_nats_clients_spread_evenly_and_each_replica_sees_both_ways(lab, names):
    run_on(lab, names, [WALL, NAT])
    with Datagrams(lab) as flows:
        eventually(lambda: flows.open() and lab.counted(names[-1])["returned"], LONG)
        before = [lab.counted(name) for name in names]
        for _ in CLIENTS:
            flows.open().close()
    for name, earlier in zip(names, before, strict=True):
        there, back = (lab.counted(name)[way] - earlier[way] for way in ("forwarded", "returned"))
        print(name, there)
        assert there == back == pytest.approx(len(CLIENTS) / len(names), rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize("case", ["wall-nat", "balancer"])
def test_cutting_either_replica_breaks_no_connection(lab, case):
    pms, address = STAGES[case]
    run_on(lab, TWO, pms)
    with Datagrams(lab, address) as flows, Connections(lab, address, 20) as streams:
        for lost, left in (TWO, TWO[::-1]):
            for _ in range(50):
                flows.open()
            with streams.busy():
                flowlab("cut", lab.name, lost)
                await_carrying(lab, [left])
            flows.use_all()
            with flows.opening(), streams.busy():
                flowlab("mend", lab.name)
                await_carrying(lab, TWO)
                time.sleep(1)
        flows.use_all()
        assert streams.alive() == 20


def _short_nat(seconds):
    return "NAT", f"{POOLED}, PORTS 2000-2015, UDP_TIMEOUT {seconds}s, HOLD_DOWN 0s"


OWN_PORTS = {2000 + each for each in leases.lanes_of("core", frozenset({"spare"})) if each < 16}


class Subscribers:
    """Each datagram is from another one."""

    def __init__(self, lab):
        self._lab, self._clients = lab, iter(CLIENTS)
        self._server = lab.socket("server", kind=socket.SOCK_DGRAM, timeout=0.2)
        self._server.bind((SERVER, 0))

    def next_port(self):
        with self._lab.socket("client", kind=socket.SOCK_DGRAM) as near:
            near.bind((next(self._clients), 0))
            near.sendto(b"?", self._server.getsockname())
        with contextlib.suppress(TimeoutError):
            return self._server.recvfrom(9)[1][1]


@pytest.mark.long
def test_a_port_is_reused_only_once_the_sibling_has_confirmed(lab):
    run_on(lab, TWO, [_short_nat(2)], is_active=False)
    subscribers = Subscribers(lab)
    assert {subscribers.next_port() for _ in OWN_PORTS} == OWN_PORTS
    eventually(lambda: read(lab, "spare.pm0", "mappings"), LONG)
    flowlab("cut", lab.name, "spare", "ctl0")
    eventually(lambda: not read(lab, "core.pm0", "mappings"), LONG)
    assert not any(subscribers.next_port() for _ in range(25))
    flowlab("mend", lab.name)
    eventually(lambda: subscribers.next_port() in OWN_PORTS, LONG)


@pytest.mark.long
def test_ports_that_a_dead_sibling_never_heard_of_are_reused(lab):
    run_on(lab, TWO, [_short_nat(300)], is_active=False)
    subscribers = Subscribers(lab)
    known = subscribers.next_port()
    flowlab("cut", lab.name, "spare")
    eventually(lambda: "not replicated from spare" in lab.shown().cause, LONG)
    time.sleep(0.5)
    assert {subscribers.next_port() for _ in range(100)} == OWN_PORTS - {known}


@pytest.mark.long
def test_a_mapping_that_is_not_assured_makes_room_once_the_sibling_has_confirmed(lab):
    run_on(lab, TWO, [_short_nat(300)])
    time.sleep(0.2)
    subscribers = Subscribers(lab)
    eventually(lambda: subscribers.next_port() is None, LONG)
    eventually(lambda: subscribers.next_port() and lab.counted("core")["core.pm0.mapped"] > 16, 60)


@pytest.mark.long
def test_the_standby_that_was_in_step_takes_over_however_slow_the_heartbeat(lab):
    run_on(lab, THREE, [WALL, NAT], is_active=False, heartbeat_ms=300)
    flowlab("cut", lab.name, "spare", "ctl0")
    with Connections(lab, SERVER, 10) as flows:
        time.sleep(6)
        flowlab("cut", lab.name, "core")
        await_carrying(lab, ["third"])
        assert flows.alive() == 10
