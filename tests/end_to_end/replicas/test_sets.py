"""Sets on real platforms, of which one has a standby."""

import shutil
import socket

import pytest

from tests.end_to_end.probes import (
    PATIENCE,
    SERVERS,
    connect,
    connects,
    eventually,
    listen,
    setting,
    svcmgrd,
)
from tests.end_to_end.steady import Steady
from tests.lab import CLIENT, SERVER, SERVER6, Lab

FILE = """
service = "office"
[platform]
edge = { address = "192.0.2.11", in = "lan0 10.10.0.1", out = "wan0 10.10.1.1" }
core = { address = "192.0.2.12", in = "wan0 10.10.1.2", out = "wan1 10.10.2.1" }
dc = { address = "192.0.2.13", in = "wan0 10.10.2.2", out = "lan0 10.10.3.1" }
[platform.spare]
standby-for = "core"
address = "192.0.2.14"
in = "wan0 10.10.1.3"
out = "wan1 10.10.2.3"
[set]
shut = [69]
open = {}
bad = { file = "bad.txt" }
[pm]
guard = { on = "edge", type = "Firewall", rules = "udp dst port @shut" }
[pm.wall]
on = "core"
type = "Firewall"
rules = "deny dst @bad, allow tcp dst port @open, allow udp"
"""
EXPECT = '[expect]\ndeny = "udp dst port 69"\n'


def many(first):
    return "".join(f"{first}.{n >> 8}.{n & 255}.1 ; SBL{n}\n" for n in range(3000))


@pytest.fixture(scope="module", params=["tc", pytest.param("xdp", marks=pytest.mark.long)])
def lab(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sets") / "office.toml"
    path.write_text(FILE)
    path.with_name("bad.txt").write_text(many(11))
    options = ["--set=flowstream.xdp-nics=lan0 wan0 wan1"] * (request.param == "xdp")
    with Lab(path, *options) as lab:
        lab.path = path
        run(lab, f"apply {path}", "set-add office open 80")
        (shown,) = run(lab, "service-show office")[0]["services"]
        assert {each["hook"] == "xdp" for each in shown["shares"]} == {request.param == "xdp"}
        yield lab


def run(lab, *lines, check=True):
    text = "\n".join(["service-select 192.0.2.11 50001", *lines])
    return svcmgrd(lab, text=text, check=check)


def entries(lab, name):
    return run(lab, f"set-show office {name}")[0]["entries"]


def load(lab, text):
    (path := lab.path.with_name("new.txt")).write_text(text)
    return run(lab, f"set-load office bad {path}")[0]


def reached(lab, port=80):
    return [each for each in SERVERS if connects(lab, each, port, PATIENCE * 2)]


def await_reached(lab, wanted):
    eventually(lambda: reached(lab) == wanted, 40)


def test_changes_take_effect_and_lose_no_packet(lab):
    await_reached(lab, [*SERVERS])
    # The server's datagrams are replies, so their flow must stand before it begins.
    with (
        listen(lab, SERVER, 7000, socket.SOCK_DGRAM) as far,
        lab.socket("client", kind=socket.SOCK_DGRAM) as near,
    ):
        near.bind((CLIENT, 7000))
        near.sendto(b"x", (SERVER, 7000))
        far.recv(1)
    with Steady(lab, tcp_port=80, rate=2000) as traffic:
        assert load(lab, many(12) + SERVER6)["generation"] == 1
        assert not connects(lab, SERVER6, 80, PATIENCE)
        done = run(lab, "set-remove office bad fd00::/8", *["set-add office open 81"] * 2)
        assert [each["outcome"] for each in done] == ["done", "done", "unchanged"]
        assert connects(lab, SERVER6, 81)
    traffic.assert_flawless()
    assert entries(lab, "bad")[::2999] == ["12.0.0.1", "12.11.183.1"]


def test_a_standing_connection_ends_with_its_entry(lab):
    run(lab, "set-add office open 82")
    near, far = connect(lab, SERVER, 82)
    with near, far:
        run(lab, "set-remove office open 82")
        near.send(b"x")
        far.settimeout(PATIENCE)
        with pytest.raises(TimeoutError):
            far.recv(1)


def test_apply_plan_why_and_export(lab):
    run(lab, f"apply {lab.path}", f"set-add office bad {SERVER}")
    planned, why, exported = run(
        lab, f"plan {lab.path}", f"why office udp dst {SERVER}", "export office"
    )
    assert planned["differences"] == [
        {"sign": "~", "kind": "set", "name": "bad", "details": [{"sign": "-", "text": SERVER}]}
    ]
    assert "rule 1: deny dst @bad" in why["answers"][0]["summary"]
    assert f'"{SERVER}",' in exported["text"] and "open = {}" in exported["text"]
    run(lab, "pm-write office guard rules udp dst port @shut or 70")
    assert SERVER in entries(lab, "bad")
    done = run(lab, *[f"apply {lab.path}"] * 2)
    assert [each["outcome"] for each in done] == ["done", "unchanged"]
    assert SERVER not in entries(lab, "bad") and entries(lab, "open")


@pytest.mark.long
def test_a_refused_change_changes_nothing(lab):
    (guarded := lab.path.with_name("guarded.toml")).write_text(FILE + EXPECT)
    run(lab, f"apply {guarded}")
    for line, cause in (
        ("set-remove office shut 69", "an expectation is violated"),
        ("set-add office shut 10.0.0.1", "it holds ports"),
        (f"set-load office open {lab.path.with_name('bad.txt')}", "but is used for ports"),
        ("set-add office bda 10.0.0.1", "did you mean 'bad'"),
    ):
        assert cause in run(lab, line, check=False)[0]["cause"]
    assert entries(lab, "shut") == ["69"] and connects(lab, SERVER, 80)
    with listen(lab, SERVER, 69, socket.SOCK_DGRAM) as listener:
        lab.socket("client", kind=socket.SOCK_DGRAM).sendto(b"x", (SERVER, 69))
        listener.settimeout(PATIENCE)
        with pytest.raises(TimeoutError):
            listener.recv(1)
    run(lab, f"apply {lab.path}")


def wipe(lab, node):
    lab.exec(node, "sigmgr", "stop", "--flush")
    shutil.rmtree(setting(lab, node, "sigmgr", "state-dir"))


@pytest.mark.long
def test_a_standby_that_lost_its_store_gets_the_set(lab):
    load(lab, many(13) + SERVER6)
    wipe(lab, "spare")
    lab.exec("spare", "sigmgr", "start")
    lab.set_link("core", "wan0", up=False)
    try:
        await_reached(lab, [SERVER])
    finally:
        lab.set_link("core", "wan0", up=True)


@pytest.mark.long
def test_it_outlasts_a_reboot_and_is_in_backups(lab, tmp_path):
    def is_whole():
        return len((run(lab, "set-show office bad", check=False)[0].get("entries")) or ()) == 3001

    load(lab, many(14) + SERVER)
    lab.reboot("edge", "core", "spare", "dc")
    await_reached(lab, [SERVER6])
    wipe(lab, "edge")
    lab.exec("edge", "sigmgr", "start")
    lab.exec("edge", "sigmgr", "recover", "core@192.0.2.12")
    eventually(is_whole, 40)
    await_reached(lab, [SERVER6])
    nodes = ("edge", "core", "spare", "dc")
    for node in nodes:
        lab.exec(node, "sigmgr", "backup", tmp_path / node)
    for node in nodes:
        wipe(lab, node)
    for node in nodes:
        lab.exec(node, "sigmgr", "restore", tmp_path / node)
        lab.exec(node, "sigmgr", "start")
    lab.exec("edge", "sigmgr", "recover")
    await_reached(lab, [SERVER6])
    lab.exec("core", "sigmgr", "restart")
    eventually(lambda: run(lab, f"set-remove office bad {SERVER}", check=False)[0]["ok"], 40)
    await_reached(lab, [*SERVERS])
