"""Certificates decide who may do what, and they change while the daemons run."""

import json
import shutil
import ssl
import time
from pathlib import Path

import pytest

from flowsig.client import Client
from flowsig.nslp import uni
from flowsig.runtime import settings
from flowsig.runtime.security import pki
from flowsig.runtime.security.tls import Role
from tests.end_to_end.domain import (
    LONG,
    PLATFORMS,
    ROUTE,
    UNI_PORT,
    Domain,
    deletion,
    notify,
    route,
    setup,
    tenant_options,
)
from tests.end_to_end.probes import eventually
from tests.end_to_end.steady import Steady

ALICE, BOB = {"tenant": "alice"}, {"tenant": "bob"}
SECOND = 1 / 86400
FLAWS = {"expired": "expired", "revoked": "revoked", "foreign": "not trusted"}


@pytest.fixture(scope="module")
def shared():
    options = (
        *tenant_options("alice", prefixes="198.18.1.0/28", max_services=3, max_pms=4),
        *tenant_options("bob", prefixes="198.18.1.16/28"),
        "--set=dc:tenant bob.heads=edge",
    )
    with Domain(*options, platforms=tuple(PLATFORMS)) as lab:
        lab.authority = pki.Authority(lab.folder("operator") / "pki")
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()


def audit(lab, node="edge"):
    lines = (lab.folder(node) / "state/audit.log").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_a_tenant_cannot_see_or_touch_anothers_service(lab):
    bobs = setup(16, route(16, pms={"core": [("Mirror", "udp")]}), **BOB)
    generation = lab.do(bobs, **BOB).generation
    lab.do(setup(1, **ALICE), **ALICE)
    capture = uni.CaptureRequest(service="s16", pm="core.pm0", **BOB)
    for node in ROUTE:
        assert set(lab.services(node, **ALICE)) == {"s1"}
        for request in (uni.ShowRequest(service="s16"), capture):
            assert "there is no service s16" in lab.refusal(request, at=node, **ALICE)
    for request in (setup(16, **BOB), deletion(16, **BOB), notify(16, **BOB)):
        assert "not tenant bob's" in lab.refusal(request, **ALICE)
    assert lab.ask(deletion(16, **ALICE), **ALICE).outcome is uni.Outcome.UNCHANGED
    for request in (uni.RecoverRequest(), uni.ForgetRequest(platform="edge", as_head=True)):
        assert "administrator" in lab.refusal(request, at="core", **ALICE)

    for admits in (
        "",
        "src host 198.18.1.16",
        "src host 198.18.1.17",
        "src net 198.18.1.0/27",
        "dst host 198.18.1.2",
        "src host 198.18.1.2 or src host 198.18.1.16",
        "src host 198.18.1.2 or ip6",
    ):
        drawing = setup(2, route(admits=admits), **ALICE)
        assert "may not use" in lab.refusal(drawing, **ALICE), admits
    assert lab.carried([1, 16], 5) == {1, 16}
    assert lab.services(**BOB)["s16"].generation == generation
    assert len(lab.do(capture, **BOB).pcap) > 24

    refused = [each for each in audit(lab) if each.get("name") == "alice" and "cause" in each]
    assert {"setup", "delete", "notify"} <= {each["request"] for each in refused}
    done = next(each for each in audit(lab) if each.get("name") == "bob")
    assert (done["role"], done["service"], done["outcome"]) == ("tenant", "s16", "done")


def test_quotas_heads_and_reload(lab):
    lab.do(*(setup(number, **ALICE) for number in (1, 2, 3)), **ALICE)
    assert "max-services" in lab.refusal(setup(4, **ALICE), **ALICE)
    many = route(1, pms={"dc": 3 * [("Firewall", "udp port 69")]})
    assert lab.refusal(setup(1, many, **ALICE), **ALICE).startswith("dc: tenant alice would have 5")
    from_spare = setup(17, route(17, names=("spare", "dc")), **BOB)
    assert "dc: spare may not speak" in lab.refusal(from_spare, at="spare", **BOB)
    assert lab.do(setup(5, **ALICE), deletion(5, **ALICE)).ok, "an administrator has no quota"

    before = [lab.processes(node) for node in ROUTE]
    for node in ROUTE:
        lab.configure(node, "tenant alice", max_services=4)
        lab.sigmgr(node, "reload")
    eventually(lambda: lab.ask(setup(4, **ALICE), **ALICE).ok)
    lab.configure("core", "tenant bob", nics="eth0")
    lab.sigmgr("core", "reload")
    eventually(lambda: lab.do(deletion(18, **BOB)) and not lab.ask(setup(18, **BOB), **BOB).ok)
    assert "core: tenant bob may not use the NIC eth1" in lab.refusal(setup(18, **BOB), **BOB)
    lab.configure("core", "tenant bob", nics="eth0 eth1")
    lab.sigmgr("core", "reload")
    assert [lab.processes(node) for node in ROUTE] == before


def revoke(lab, certificate):
    lab.sigmgr("operator", "pki", "revoke", "--dir", lab.authority.folder, certificate)
    for node in PLATFORMS:
        install(lab.authority.folder / "revoked.pem", lab.folder(node) / "pki/revoked.pem")


def install(source, target):
    Path(shutil.copy(source, target.with_name("draft"))).replace(target)


def issue_flawed(lab, flaw, role, name, out, scratch):
    issuer = pki.Authority.create(scratch / "other") if flaw == "foreign" else lab.authority
    issuer.issue(role, name, out, days=-1 if flaw == "expired" else 1)
    if flaw == "revoked":
        revoke(lab, out)


def operator_with(lab, certificate, at="edge"):
    section = settings.SignaldSection(authority=lab.authority.path, certificate=certificate)
    return Client(PLATFORMS[at].address, UNI_PORT, settings.Settings(signald=section))


def send(lab, client, request):
    return lab.call("operator", client.send, request)


@pytest.mark.parametrize("flaw", FLAWS)
def test_an_operator_with_a_bad_certificate(lab, tmp_path, flaw):
    issue_flawed(lab, flaw, Role.ADMIN, "mallory", tmp_path / "own.pem", tmp_path)
    with operator_with(lab, tmp_path / "own.pem") as client:
        eventually(lambda: not send(lab, client, uni.ListRequest()).ok)
        assert send(lab, client, setup()).outcome is uni.Outcome.REFUSED
    assert lab.services() == {}
    assert any(FLAWS[flaw] in each.get("cause", "") for each in audit(lab))


def test_a_platforms_certificate_is_not_an_operators(lab):
    with operator_with(lab, lab.folder("core") / "pki/platform.pem") as client:
        assert "not an operator's" in send(lab, client, setup()).cause


@pytest.mark.parametrize("port", [UNI_PORT, PLATFORMS["edge"].port])
def test_no_certificate(lab, port):
    context = ssl.create_default_context(cafile=lab.authority.path)
    context.check_hostname = False
    plain = lab.socket("operator", timeout=LONG)
    plain.connect((PLATFORMS["edge"].address, port))
    with context.wrap_socket(plain) as secured:
        try:
            assert secured.recv(100) == b""
        except (ssl.SSLError, ConnectionResetError):
            assert lab.services() == {}


def test_no_tls_at_all(lab):
    unsecured = settings.Settings(signald=settings.SignaldSection(security="none"))
    with Client(PLATFORMS["edge"].address, UNI_PORT, unsecured) as client:
        assert send(lab, client, setup(timeout_ms=300)).outcome is uni.Outcome.REFUSED
    lab.configure("spare", "signald", security="none")
    lab.sigmgr("spare", "restart")
    try:
        assert_is_shut_out(lab, "")
    finally:
        lab.configure("spare", "signald", security="tls")
        lab.sigmgr("spare", "restart")


def assert_is_shut_out(lab, cause):
    """Neither on another's route, nor as the head of its own."""
    through = setup(fpr=route(names=("edge", "spare", "dc")), timeout_ms=5000)
    refusal = lab.refusal(through)
    assert refusal.startswith("spare: ") and cause in refusal
    heading = setup(fpr=route(names=("spare", "dc")), timeout_ms=5000)
    reply = lab.ask_as_root("spare", heading)
    assert (reply.outcome, reply.platform) == (uni.Outcome.REFUSED, "dc")
    assert lab.services("dc") == {}


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("expired", "expired"),
        ("revoked", "revoked"),
        ("foreign", "not trusted"),
        ("core's", "core"),
    ],
)
def test_a_platform_with_a_bad_certificate(lab, tmp_path, flaw, cause):
    own = lab.folder("spare") / "pki/platform.pem"
    own.unlink()
    name = "core" if flaw == "core's" else "spare"
    issue_flawed(lab, flaw, Role.PLATFORM, name, own, tmp_path)
    try:
        # A restart, since its associations rest on the good certificate that it had.
        started = lab.sigmgr("spare", "restart", check=False)
        if started.returncode:
            assert cause in started.stderr
        else:
            assert_is_shut_out(lab, cause)
    finally:
        own.unlink()
        lab.authority.issue(Role.PLATFORM, "spare", own)
    eventually(lambda: lab.services("spare") is not None)
    eventually(lambda: lab.ask(setup(fpr=route(names=("edge", "spare", "dc")))).ok)


def test_revocation_ends_standing_connections_and_renewal_mends_them(lab, tmp_path):
    before = [lab.processes(node) for node in ROUTE]
    lab.do(setup())
    lab.authority.issue(Role.TENANT, "alice", tmp_path / "alice.pem")
    with operator_with(lab, tmp_path / "alice.pem") as client:
        assert send(lab, client, uni.ListRequest()).ok
        revoke(lab, tmp_path / "alice.pem")
        eventually(lambda: "revoked" in send(lab, client, uni.ListRequest()).cause)
    assert lab.services(**ALICE) == {}, "her other certificate is still good"

    own = lab.folder("core") / "pki/platform.pem"
    revoke(lab, own)
    eventually(lambda: "revoked" in lab.services()["s0"].cause, LONG)
    assert lab.carried([0], 5) == {0}
    lab.authority.issue(Role.PLATFORM, "core", own)
    lab.await_services([0])
    assert [lab.processes(node) for node in ROUTE] == before


def test_signald_and_transportd_are_not_root(lab):
    for daemon in ("signald", "transportd"):
        for thread in Path(f"/proc/{lab.processes('edge')[daemon]}/task").iterdir():
            lines = (thread / "status").read_text().splitlines()
            status = {name: rest for name, *rest in map(str.split, lines)}
            assert "0" not in status["Uid:"] + status["Gid:"] + status["Groups:"]
            assert int(status["CapPrm:"][0], 16) == int(status["CapEff:"][0], 16) == 0
            assert status["NoNewPrivs:"] == ["1"], (daemon, status["Name:"])


def test_certificates_expire_and_the_authority_is_replaced(tmp_path):
    with Domain() as lab:
        old = pki.Authority(lab.folder("operator") / "pki")
        folders = {node: lab.folder(node) / "pki" for node in (*ROUTE, "operator")}

        def certify(authority, days=1):
            for node in ROUTE:
                authority.issue(Role.PLATFORM, node, folders[node] / "platform.pem", days)

        def trust(text):
            (tmp_path / "trusted").write_text(text)
            for folder in folders.values():
                install(tmp_path / "trusted", folder / "authority.pem")

        def update(port):
            changed = setup(fpr=route(pms={"dc": [("Firewall", f"udp port 69 or {port}")]}))
            eventually(lambda: lab.ask(changed).ok, LONG)
            lab.await_services([0])

        lab.do(setup())
        with Steady(lab, tcp_port=80) as traffic:
            certify(old, 3 * SECOND)
            # Associations that stand rest on the certificates from before.
            for node in ROUTE:
                lab.kill(node, "transportd")
            pids = {node: lab.processes(node)["signald"] for node in ROUTE}
            eventually(lambda: "expired" in lab.ask(uni.ListRequest()).cause, LONG)
            eventually(
                lambda: "expired" in lab.ask_as_root("edge", uni.ListRequest()).services[0].cause,
                LONG,
            )
            certify(old)
            update(70)

            new = pki.Authority.create(tmp_path / "new")
            old.issue(Role.ADMIN, "operator", tmp_path / "old/operator.pem")
            trust(old.path.read_text() + new.path.read_text())
            certify(new)
            new.issue(Role.ADMIN, "operator", folders["operator"] / "operator.pem")
            update(71)
            trust(new.path.read_text())
            lab.authority = new
            with operator_with(lab, tmp_path / "old/operator.pem") as client:
                eventually(lambda: not send(lab, client, uni.ListRequest()).ok)
            time.sleep(1)
            update(72)
        print(traffic)
        traffic.assert_flawless()
        assert {node: lab.processes(node)["signald"] for node in ROUTE} == pids
