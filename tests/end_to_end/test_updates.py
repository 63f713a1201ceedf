"""A service changes under traffic, and no packet notices."""

import socket

import pytest
from msgspec.structs import replace

from tests.end_to_end.domain import GUARD, PLATFORMS, Domain, deletion, route, setup
from tests.end_to_end.probes import kernel_entries
from tests.end_to_end.steady import Steady
from tests.lab import SERVER

WALL = ("Firewall", GUARD)
VERSIONS = {
    "another rule set": route(pms={"dc": [("Firewall", f"deny {GUARD}, allow all")]}),
    "another PM": route(pms={"core": [("Mirror", "tcp")], "dc": [WALL, ("SimpleQueue", "99")]}),
    "the rule at the head": route(pms={"edge": [WALL]}),
    "the rule at the tail": route(),
    "a platform added": route(names=("edge", "core", "spare", "dc"), pms={"spare": [WALL]}),
    "their order changed": route(names=("edge", "spare", "core", "dc"), pms={"core": [WALL]}),
    "a platform removed": route(pms={"core": [WALL]}),
    "a platform replaced": route(names=("edge", "spare", "dc"), pms={"spare": [WALL]}),
    "no middle at all": route(names=("edge", "dc"), pms={"edge": [WALL]}),
    "a wider filter": route(admits="src net 198.18.0.0/24"),
}


@pytest.fixture(scope="module")
def shared():
    with Domain(platforms=tuple(PLATFORMS)) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


@pytest.mark.parametrize("updates", [8, pytest.param(100, marks=pytest.mark.long)])
def test_updates_lose_no_packet(lab, updates):
    empty = [kernel_entries(lab, name) for name in PLATFORMS]
    first = lab.do(setup()).generation
    with Steady(lab, tcp_port=80) as traffic:
        for count, fpr in enumerate(updates // len(VERSIONS) * list(VERSIONS.values())):
            assert lab.do(setup(fpr=fpr)).replaced == first + count
            # Half follow at once, while the generation before is still draining.
            if count // len(VERSIONS) % 2:
                lab.await_services([0], "edge")
        lab.await_services([0])
    print(traffic)
    traffic.assert_flawless()
    lab.await_services([], "spare")
    lab.do(deletion())
    assert [kernel_entries(lab, name) for name in PLATFORMS] == empty


def test_a_refused_update_leaves_the_old_service_running(lab):
    generation = lab.do(setup()).generation
    # Were any part of it to take effect, forbidden packets would pass.
    open_wide = route(pms={})
    tail = open_wide.fpros[2]
    astray = (tail.interfaces[0], replace(tail.interfaces[1], address="10.10.99.1"))
    by_spare = route(names=("edge", "spare", "dc"), pms={})
    with Steady(lab, tcp_port=80) as traffic:
        cause = lab.refusal(setup(fpr=open_wide.with_fpro(2, replace(tail, interfaces=astray))))
        assert cause.startswith("dc: ") and "10.10.99.1" in cause
        assert "Teapot" in lab.refusal(setup(fpr=route(pms={"core": [("Teapot", "")]})))
        assert "expected 999" in lab.refusal(setup(fpr=open_wide, expected=999))
        assert "expected 999" in lab.refusal(deletion(expected=999))
        with lab.frozen("spare", "signald"):
            assert lab.refusal(setup(fpr=by_spare, timeout_ms=2000)).startswith("spare: ")
        lab.await_services([0])
        lab.await_services([], "spare")
    traffic.assert_flawless()
    assert lab.services()["s0"].generation == generation
    assert lab.do(setup(fpr=open_wide, expected=generation)).replaced == generation


def test_the_steady_traffic_tells_what_goes_wrong(lab):
    lab.do(setup(fpr=route(pms={})))
    with Steady(lab, tcp_port=80) as traffic:
        lab.await_services([0])
        lab.do(deletion())
        assert lab.carried([0]) == set()
    for way in (traffic.forward, traffic.back):
        assert way.lost > 0 and way.forbidden > 0 and way.tcp_fault
        assert way.last_missing == way.sent - 1
    with pytest.raises(AssertionError):
        traffic.assert_flawless()


def test_a_shapers_queue_outlasts_an_update_and_a_stop_of_the_daemons(lab):
    def shaped(rate):
        return setup(0, route(pms={"core": [("Shaper", f"{rate}, BURST 0, CAPACITY 60")]}))

    def send(count):
        for _ in range(count):
            client.send(bytes(1000))

    def receives(count):
        return [len(server.recv(2000)) for _ in range(count)] == [1000] * count

    lab.do(shaped("40kBps"))
    lab.await_traffic([0])
    server, client = (lab.socket(each, kind=socket.SOCK_DGRAM) for each in ("server", "client"))
    server.bind((SERVER, 0))
    server.settimeout(10)
    client.connect(server.getsockname())
    send(50)
    lab.do(shaped("400kBps"))
    assert receives(50)
    send(25)
    lab.kill("core")
    send(25)
    assert receives(50)
