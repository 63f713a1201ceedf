"""A PM's flows go with it when an update moves it, and when its platform is drained."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from flowsig.nslp import codec, uni
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import Generation
from flowstream.flowstream_exec import ask
from tests.end_to_end.domain import LONG, route, setup
from tests.end_to_end.probes import eventually
from tests.end_to_end.replicas import test_state as state
from tests.end_to_end.replicas.test_ends import PAIR, Redundant
from tests.end_to_end.replicas.test_state import NAT, WALL, Connections, lab, shared
from tests.lab import SERVER

__all__ = ["lab", "shared"]

PMS = [WALL, NAT]


def through(*names, **pms):
    return route(names=("edge", *names, "dc"), pms=pms or {names[0]: PMS}, admits="")


def await_rest(lab):
    """Waits until the head has one generation, which moves nothing."""

    def is_at_rest():
        listed = ask(lab.run_dir("edge") / "flowstream.sock", api.encode(api.List()))
        first, *others = api.decode_reply(listed).shares
        return not (others or codec.decode(Generation, first.record).moves)

    eventually(is_at_rest, LONG)


@contextlib.contextmanager
def lossless(lab):
    """Checks a steady flow, and afterwards 20 idle TCP connections."""
    with Connections(lab, SERVER, 20) as connections:
        with steady(lab):
            yield connections
        assert connections.alive() == len(connections.pairs)


@contextlib.contextmanager
def steady(lab):
    """Checks every packet of a UDP flow."""

    def echo():
        while not done.is_set():
            # The answer goes to the mapping that the flow began with.
            server.sendto(b"answer", outside)
            assert client.recv(10) == b"answer"
            client.sendto(b"question", server.getsockname())
            assert server.recvfrom(10) == (b"question", outside)
            time.sleep(0.0005)
            echoed.set()

    client, server = (lab.socket(each, kind=socket.SOCK_DGRAM) for each in ("client", "server"))
    with client, server, ThreadPoolExecutor() as pool:
        server.bind((SERVER, 0))
        client.sendto(b"first", server.getsockname())
        outside, done, echoed = server.recvfrom(10)[1], threading.Event(), threading.Event()
        echoes = pool.submit(echo)
        try:
            assert echoed.wait(LONG)
            yield
        finally:
            done.set()
        echoes.result()


def test_a_nat_moves_to_another_platform_and_loses_no_packet(lab):
    first = lab.do(setup(fpr=through("core"))).generation
    with lossless(lab) as connections:
        reply = lab.do(setup(fpr=through("spare")))
        assert (reply.generation, reply.replaced, reply.remarks) == (first + 1, first, ())
        connections.open(5)
        await_rest(lab)
        lab.await_services([], "core")


def roles(lab):
    return [lab.share(name).role for name in ("core", "spare")]


def command(lab, *words):
    return lab.exec("edge", "svcmgrd", *words, check=False)


def test_a_drain_loses_no_packet(lab):
    state.start(lab, state.redundant(PMS))
    with lossless(lab):
        assert "core drained in" in command(lab, "platform-drain", "core").stdout
        eventually(lambda: roles(lab) == ["drained", "carrying"], LONG)
        assert "core undrained in" in command(lab, "platform-undrain", "core").stdout
        state.await_carrying(lab, "core")


@pytest.mark.long
def test_a_drained_platform_stays_out_and_names_what_cannot_leave(lab):
    state.start(lab, state.redundant(PMS))
    refused = command(lab, "platform-drain", "dc")
    assert refused.returncode == 1 and "still carries 1 of its services" in refused.stderr
    assert "service s0 (" in refused.stdout and "no replica" in refused.stdout
    assert not command(lab, "platform-undrain", "dc").returncode
    assert "no service with a platform" in command(lab, "platform-drain", "croe").stderr
    with lossless(lab):
        assert not command(lab, "platform-drain", "core").returncode
        # Once the command has returned, the platform may go at once.
        lab.sigmgr("core", "stop", "--flush")
        lab.sigmgr("core", "start")
        state.await_step(lab, "core")
        lab.do(setup(fpr=state.redundant([*PMS, ("Mirror", "")])))
        time.sleep(3)
        assert roles(lab) == ["drained", "carrying"]
        assert "drained already" in command(lab, "platform-drain", "core").stdout
    state.cut(lab, "spare")
    assert not command(lab, "platform-undrain", "core").returncode


@pytest.mark.long
@pytest.mark.parametrize(
    "routes",
    [
        [through("core", edge=[WALL], core=[NAT]), through("core", core=[WALL], dc=[NAT])],
        [through("core", "spare", core=PMS), through("core", "spare", core=[WALL], spare=[NAT])],
        [state.redundant(PMS), through("core", dc=PMS), through("core", edge=PMS)],
        [through("core", edge=PMS), state.redundant(PMS)],
    ],
    ids=["one comes and one goes", "they part", "from replicas", "to replicas"],
)
def test_pms_move_between_platforms_that_stay(lab, routes):
    lab.do(setup(fpr=routes[0]))
    with lossless(lab) as connections:
        for fpr in (*routes[1:], routes[0]):
            assert lab.do(setup(fpr=fpr)).remarks == ()
            connections.open(5)
        await_rest(lab)


@pytest.mark.long
@pytest.mark.parametrize("case", ["balancer", "redirect", "rewriter", "chain"])
def test_every_kind_of_state_moves(lab, case):
    pms, address = state.CASES[case]

    def on(name):
        fpr = through(name, **{name: pms})
        own = fpr.fpros[1]
        redirects = (state._redirect(name),) * (case == "redirect")
        return fpr.with_fpro(1, replace(own, actions=own.actions + redirects))

    lab.do(setup(fpr=on("core")))
    with Connections(lab, address, 20) as connections:
        assert lab.do(setup(fpr=on("spare"))).remarks == ()
        await_rest(lab)
        assert connections.alive() == 20


@pytest.mark.long
def test_a_move_whose_flows_cannot_come_is_refused_and_changes_nothing(lab):
    first = lab.do(setup(fpr=through("core"))).generation
    deaf = "chain deaf { type filter hook input priority 0; tcp dport 3780 drop; };"
    with lossless(lab):
        lab.exec("core", "nft", f"table ip test {{ {deaf} }}")
        try:
            reply = lab.ask(setup(fpr=through("spare"), timeout_ms=6000))
        finally:
            lab.exec("core", "nft", "delete table ip test")
        assert (reply.outcome, reply.platform) == (uni.Outcome.REFUSED, "spare")
        assert "have not come from core" in reply.cause
        await_rest(lab)
        assert lab.shown().generation == first


@pytest.mark.long
def test_without_replication_a_move_says_that_connections_end():
    with state.domain("--set=flowstream.replication=no") as lab:
        lab.do(setup(fpr=through("core")))
        with Connections(lab, SERVER, 5) as connections:
            remarks = lab.do(setup(fpr=through("spare"))).remarks
            assert [each.text.partition(",")[0] for each in remarks] == ["connections end"] * 2
            assert connections.alive(1) == 0


@pytest.mark.long
def test_a_drained_head_hands_its_addresses_over_and_loses_no_packet(tmp_path):
    with Redundant(tmp_path, PAIR.replace("rules = [", 'rules = ["allow udp", ')) as lab:
        lab.apply()
        lab.await_pair("left")
        with steady(lab):
            for verb, holder in (("drain", "right"), ("undrain", "left")):
                lab.exec("left", "svcmgrd", f"platform-{verb}", "left")
                lab.await_pair(holder)
