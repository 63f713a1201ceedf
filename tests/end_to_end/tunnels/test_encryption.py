"""Sealed and encrypted tunnels, between real daemons and as the underlay sees them."""

import json
import os
import signal
import stat

import pytest
from msgspec.structs import replace

from flowsig.fpr import protection
from flowsig.nslp import codec, uni
from flowsig.nslp.model import Action, ActionKind
from signald.adapters.store import Store
from tests.end_to_end.domain import GUARD, LONG, ROUTE, Domain, deletion, route, setup
from tests.end_to_end.probes import arrives_intact, connect, datagrams, eventually, svcmgrd
from tests.end_to_end.steady import Steady
from tests.end_to_end.tunnels import underlay
from tests.end_to_end.tunnels.underlay import Capture, devices, protections, shown
from tests.lab import SERVER

RATE = 1000
LINKS = ("edge", "eth1"), ("dc", "eth0")
ENCRYPTED = replace(route(), encrypt=True)
SECRET = "5f0c9a41d27be863"
MARKER = b"a text that nobody on the underlay may read"


@pytest.fixture(scope="module")
def shared():
    with Domain() as lab:
        yield lab


@pytest.fixture
def lab(shared):
    yield shared
    shared.clear()
    eventually(lambda: not any(devices(shared, each) for each in ROUTE))


def keys(lab, node, **fields):
    return lab.do(uni.KeysRequest(**fields), at=node).keys


def renew(lab, *nodes):
    """Returns when the tunnels have moved to new keys, and the old devices are gone."""
    old = {each.key for node in nodes for each in keys(lab, node, renews=True)}

    def has_moved():
        used = {each.key for node in nodes for each in keys(lab, node) if each.tunnels}
        return used and not used & old

    eventually(has_moved, LONG)


def carries_marker(lab):
    near, far = connect(lab, SERVER, 81, LONG)
    with near, far:
        return arrives_intact(near, far, MARKER * 5000) and arrives_intact(far, near, MARKER * 5000)


def everything_told(lab, *commands):
    """All that the logs hold, and all that these commands print."""
    files = [path for node in ROUTE for path in lab.folder(node).glob("log/*")]
    files += [lab.folder(node) / "state/audit.log" for node in ROUTE]
    text = "\n".join(commands)
    printed = (
        lab.exec("operator", "svcmgrd", *e, "-k", "-", input=text) for e in ((), ("--json",))
    )
    return "".join((*(each.read_text() for each in files), *(each.stdout for each in printed)))


def test_each_generation_has_secrets_of_its_own_which_nobody_is_told(lab, tmp_path):
    secrets = []
    for rule in (GUARD, "udp port 70"):
        lab.do(setup(fpr=route(pms={"dc": [("Firewall", rule)]})))
        (record,) = (
            e
            for e in Store(lab.folder("edge") / "state", "edge").read_copy(tmp_path).records
            if e.live
        )
        secrets += record.current.secrets
    assert len(set(secrets)) == 4 and protections(lab) == ["sealed", "sealed"]
    capture = Capture(lab, *LINKS)
    assert carries_marker(lab)
    # The test of encryption below relies on this capture's showing what is there.
    assert underlay.shows_inner(capture.frames(), MARKER)
    told = everything_told(lab, "service-show s0", "export s0", "service-list")
    replies = (
        codec.encode(lab.do(each)) for each in (uni.ShowRequest(service="s0"), uni.EventsRequest())
    )
    assert "sealed" in told and not any(each.hex() in told for each in secrets)
    assert not any(each in reply for reply in replies for each in secrets)
    stores = [each for node in ROUTE for each in lab.folder(node).glob("state/*.db*")]
    assert stores and {stat.S_IMODE(each.stat().st_mode) for each in stores} == {0o600}


def test_the_underlay_shows_no_inner_byte_and_a_renewal_loses_no_packet(lab):
    capture = Capture(lab, *LINKS)
    generation = lab.do(setup(fpr=ENCRYPTED)).generation
    with Steady(lab, tcp_port=80, rate=RATE, encrypted_on=ROUTE) as traffic:
        renew(lab, *ROUTE)
        assert shown(lab).generation == generation
        update = replace(route(pms={"core": [("Firewall", GUARD)]}), encrypt=True)
        lab.do(setup(fpr=update, expected=generation))
        lab.await_services([0])
        before = devices(lab, "core")
        lab.sigmgr("core", "stop")
        assert carries_marker(lab)
        lab.sigmgr("core", "start")
        lab.await_services([0])
        assert devices(lab, "core") == before and len(before) == 2
    traffic.assert_flawless()
    (kind,) = {kind for _, kind in before.values()}
    used = {"wireguard": "the kernel's WireGuard", "tun": "wireguard-go"}[kind]
    assert {(each.protection, each.detail) for each in shown(lab).tunnels} == {("encrypted", used)}
    sent, arrived = datagrams(lab, SERVER, 7001, [1472, 1300, 4000])
    assert sent == arrived

    with Steady(lab, rate=RATE):
        lab.reboot("core")
        assert carries_marker(lab)
        lab.exec("dc", "ip", "link", "delete", *devices(lab, "dc"))
        for pid in underlay.wireguard_processes(lab, "edge"):
            os.kill(pid, signal.SIGKILL)
        assert carries_marker(lab)
    frames = capture.frames()
    assert not underlay.shows_inner(frames, MARKER)
    ports = underlay.wireguard_ports(frames)
    assert len(ports) > 4 * traffic.forward.sent and len(set(ports)) >= 4

    key_file = lab.folder("core") / "state/wireguard.json"
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    told = everything_told(lab, "service-show s0", "key-list 192.0.2.12 50001")
    stored = json.loads(key_file.read_text())["keys"]
    assert all(each["public"] in told and each["private"] not in told for each in stored)


def test_a_blocked_port_refuses_the_set_up_and_the_doctor_names_it(lab):
    lab.do(setup(fpr=protection.encrypted_at(route(), {"core.out"})))
    assert protections(lab) == ["sealed", "encrypted"] and not devices(lab, "edge")
    rule = f"udp dport {underlay.FIRST_PORT}-{underlay.LAST_PORT} drop"
    chain = f"chain in {{ type filter hook input priority 0; {rule}; }}"
    lab.exec("edge", "nft", f"table inet mine {{ {chain}; }}".replace("chain in", "chain arriving"))
    try:
        cause = lab.refusal(setup(fpr=ENCRYPTED, timeout_ms=1500))
        assert "WireGuard has no handshake" in cause and not devices(lab, "edge")
        doctor = lab.sigmgr("edge", "doctor", check=False)
        assert doctor.returncode == 1 and "drops UDP port 48" in doctor.stdout
    finally:
        lab.exec("edge", "nft", "delete table inet mine")
    assert protections(lab) == ["sealed", "encrypted"] and carries_marker(lab)


def half(name, **fields):
    """Edge or dc alone, with a border to the other."""
    fpr = route(names=(name,), pms={})
    interface, peer = ("edge.out", "10.10.2.1") if name == "edge" else ("dc.in", "10.10.0.2")
    border = Action("border", ActionKind.TUN_BORDER, interface, address=peer, tunnel_id=7)
    (fpro,) = fpr.fpros
    return fpr.with_fpro(0, replace(fpro, actions=(*fpro.actions, replace(border, **fields))))


def test_a_border_states_its_secret_and_keys(lab):
    assert "needs a secret" in lab.refusal(setup(fpr=half("edge")))
    lab.do(setup(fpr=half("edge", is_open=True)))
    assert protections(lab) == ["open"]
    try:
        for name in ("edge", "dc"):
            lab.do(setup(fpr=half(name, secret=SECRET)), at=name)
        assert protections(lab) == ["sealed"] and lab.carried([0], LONG)
        lab.do(setup(fpr=half("dc", secret=SECRET[::-1])), at="dc")
        assert not lab.carried([0])

        (ours,), (theirs,) = (
            keys(lab, "edge", border="10.10.0.2"),
            keys(lab, "dc", border="10.10.2.1"),
        )
        for name, own, peer in (("edge", ours, theirs), ("dc", theirs, ours)):
            fields = {"own_key": own.key, "peer_key": peer.key, "peer_port": peer.port}
            lab.do(setup(fpr=half(name, secret=SECRET, **fields)), at=name)
        capture = Capture(lab, *LINKS)
        assert carries_marker(lab) and protections(lab) == ["encrypted"]
        frames = capture.frames()
        assert underlay.wireguard_ports(frames) and not underlay.shows_inner(frames, MARKER)
        assert ours.key in {e.key for e in keys(lab, "edge", renews=True) if not e.is_retired}

        assert SECRET not in everything_told(lab, "service-show s0", "export s0")
        exported = svcmgrd(lab, "export", "s0")[0]["text"]
        changed = exported.replace("src host 198.18.0.2", "src net 198.18.0.0/24")
        lab.exec("operator", "svcmgrd", "apply", "-", input=changed)
        assert shown(lab).fpr.fpros[0].actions_of(ActionKind.FILTER)[0].pattern.endswith(
            "/24"
        ) and carries_marker(lab)
        other = exported.replace('"s0"', '"s1"')
        done = lab.exec("operator", "svcmgrd", "apply", "-", input=other, check=False)
        assert "write the secret itself" in done.stderr
    finally:
        lab.do(deletion(head="dc"), at="dc")


@pytest.mark.long
def test_keys_are_renewed_for_their_age_and_replaced_when_they_are_lost():
    with Domain("--set=core:flowstream.key-lifetime=4") as lab:
        lab.do(setup(fpr=ENCRYPTED))
        seen = set()
        with Steady(lab, tcp_port=80, rate=RATE, encrypted_on=ROUTE) as traffic:
            eventually(lambda: seen.update(devices(lab, "core")) or len(seen) >= 8, 3 * LONG)
        traffic.assert_flawless()
        (lost,) = keys(lab, "dc")
        (lab.folder("dc") / "state/wireguard.json").write_text("damaged")
        lab.reboot("dc")
        lab.await_traffic([0])
        assert lost.key not in {each.key for each in keys(lab, "dc")}

        lab.sigmgr("dc", "stop", "--flush")
        assert not devices(lab, "dc")
        eventually(lambda: not underlay.wireguard_processes(lab, "dc"))
