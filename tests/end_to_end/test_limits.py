"""Past a limit comes a clear refusal, and a slow or silent peer holds up no one."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from flowsig.client.sets import change
from flowsig.fpr.sets import digest_of, named
from flowsig.nslp import messages, uni
from flowsig.nslp.model import Platform, Standby
from flowsig.pattern.lists import of_entries
from flowsig.pattern.members import Members
from flowsig.runtime import settings
from flowsig.runtime.security import tls
from signald.protocol import policy
from signald.uni import requests, server
from tests import routes
from tests.end_to_end import fuzzing
from tests.end_to_end.domain import (
    LONG,
    PLATFORMS,
    UNI_PORT,
    Domain,
    deletion,
    notify,
    route,
    setup,
    tenant_options,
)
from tests.end_to_end.probes import eventually

HEAD = PLATFORMS["edge"]


@pytest.fixture(scope="module")
def shared():
    options = (*fuzzing.OPTIONS, *tenant_options("hasty", request_rate=20))
    options += (*tenant_options("listing", prefixes="198.18.0.0/16", max_set_entries=1000),)
    with Domain(*options, platforms=tuple(PLATFORMS)) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def too_large():
    others = [Platform(f"p{n}", f"192.0.2.{100 + n}", 50002) for n in range(policy.MAX_PLATFORMS)]
    fpr = route()
    middle = fpr.fpros[1]

    def with_middle(**fields):
        return setup(fpr=fpr.with_fpro(1, replace(middle, **fields)))

    pms = (policy.MAX_PMS + 1) * [("Firewall", "tcp")]
    standbys = (policy.MAX_STANDBYS + 1) * (Standby("core", middle),)
    return {
        "platforms on a route": setup(fpr=routes.chain([HEAD, *others])),
        "PMs on a platform": setup(fpr=route(pms={"core": pms})),
        "standbys": setup(fpr=replace(fpr, standbys=standbys)),
        "external interfaces": with_middle(interfaces=policy.MAX_INTERFACES * middle.interfaces),
        "actions on a platform": with_middle(actions=policy.MAX_ACTIONS * middle.actions),
        "the service id": setup(service="s" * (policy.MAX_NAME_LENGTH + 1)),
        "a Notify's text": notify(text="x" * (requests.MAX_NOTIFY_LENGTH + 1)),
    }


def test_requests_that_are_too_large(lab):
    for what, request in too_large().items():
        assert what in lab.refusal(request)
    lab.do(setup(fpr=route(pms={"core": policy.MAX_PMS * [("Firewall", "tcp")]})))
    assert lab.carried([0], 5) == {0}, "the limit itself is within reach"


def connect(lab, port=UNI_PORT):
    plain = lab.socket("operator", timeout=LONG)
    plain.connect((HEAD.address, port))
    return plain


def secured(lab):
    own = settings.for_operator(lab.folder("operator") / "svcmgrd.conf")
    link = tls.Credentials(own, platform=False).client_context.wrap_socket(connect(lab))
    assert messages.decode(link.recv(1000)).ok
    return link


def test_a_message_that_is_too_large_is_refused_by_its_header(lab):
    with secured(lab) as link:
        link.sendall(messages.HEADER.pack(messages.VERSION, 2, messages.MAX_REQUEST_BYTES))
        assert (
            f"the limit is {messages.MAX_REQUEST_BYTES}" in messages.decode(link.recv(1000)).cause
        )


def test_the_request_rate(lab):
    replies = lab.ask_all(500 * [uni.ListRequest()], tenant="hasty")
    assert all(each.ok for each in replies[:15])
    (cause,) = {each.cause for each in replies if not each.ok}
    assert "more than 20 requests a second" in cause
    assert lab.services() == {}, "others have allowances of their own"
    eventually(lambda: lab.services(tenant="hasty") == {})


def test_too_many_connections_from_one_address(lab):
    with contextlib.ExitStack() as stack:
        for _ in range(server.MAX_FROM_ONE_ADDRESS):
            stack.enter_context(secured(lab))
        assert "too many connections" in lab.refusal(uni.ListRequest())
        with lab.client() as client:
            assert lab.call("core", client.send, uni.ListRequest()).ok
    eventually(lambda: lab.services() == {})


def test_slow_and_silent_peers_hold_up_no_one(lab):
    lab.do(setup(1))
    with contextlib.ExitStack() as stack:
        for port in 50 * (UNI_PORT, HEAD.port):
            stack.enter_context(connect(lab, port)).sendall(b"\x16\x03")
        stack.enter_context(secured(lab)).sendall(messages.encode(setup(id="half"))[:50])
        deaf = stack.enter_context(secured(lab))
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.sendall(500 * messages.encode(uni.ShowRequest(id="unread", service="s1")))

        pool = stack.enter_context(ThreadPoolExecutor(1))
        with lab.frozen("spare", "flowstream"):
            stuck = pool.submit(lab.ask, setup(2, route(2, names=("edge", "spare", "dc"))))
            eventually(lambda: "s2" in lab.services("spare"))
            lab.do(setup(3), deletion(1))
            assert lab.carried([3], 5) == {3}
            assert not stuck.done()


def test_generated_and_mutated_messages(lab):
    lab.do(setup())
    pids = {node: lab.processes(node) for node in fuzzing.TARGETS}
    with fuzzing.Fuzzer(lab, seed=1) as fuzzer:
        fuzzer.send(5000)
    assert all(fuzzer.sent.values())
    assert fuzzer.outcomes["done"] and fuzzer.outcomes["refused"], "some get past the checks"
    assert {node: lab.processes(node) for node in fuzzing.TARGETS} == pids
    assert lab.tracebacks() == ""
    lab.do(setup(1))
    assert lab.carried([0, 1], 5) == {0, 1}


def with_set(number, count):
    entries = of_entries([f"11.0.{n >> 7}.{2 * n & 255}" for n in range(count)])
    fpr = route(number, pms={"dc": [("Firewall", "dst @bad")]})
    return setup(number, replace(fpr, sets=(named("bad", entries),)), "listing")


def test_a_tenants_sets(lab):
    assert lab.ask(with_set(1, 600), tenant="listing").ok
    assert "max-set-entries is 1000" in lab.refusal(with_set(2, 401), tenant="listing")
    more = change(
        "s1", "bad", uni.SetEdit.ADD, [f"12.0.{n >> 7}.{2 * n & 255}" for n in range(401)]
    )
    for tenant in ("listing", None):
        assert "max-set-entries is 1000" in lab.refusal(more, tenant=tenant)
    for request in (more, uni.SetShowRequest(service="s1", set="bad")):
        assert "there is no service s1" in lab.refusal(request, tenant="hasty")
    unsorted = Members(ports=b"\0\2\0\1").encode()
    piece = uni.SetUploadRequest(digest=digest_of(unsorted), total=len(unsorted), data=unsorted)
    assert "not sorted" in lab.refusal(piece, tenant="listing")
    assert "at most" in lab.refusal(replace(piece, total=1 << 30), tenant="listing")
    assert lab.ask(change("s1", "bad", uni.SetEdit.ADD, ["12.0.0.1"]), tenant="listing").ok
    assert lab.carried([1], 5) == {1}
