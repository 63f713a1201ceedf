"""A lone broker on loopback, with SQLite: its life cycle, and what it makes of bad input."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsig.client.broker import BrokerClient
from flowsig.lang import CommandError
from flowsig.nslp import broker_api as api
from flowsig.nslp.broker import Attachment, Intent, Registration, WantedPm
from flowsig.nslp.model import Platform
from flowsig.runtime import privileges, settings
from flowsig.runtime.errors import StartError
from signald.adapters import broker as registration
from signald.adapters import capacity
from svcmgrd.session import new_interpreter

CONFIGURATION = """
[svcbrokerd]
provider = alpha
log = broker.log
lost-after = 3600
[sigmgr]
run-dir = run
state-dir = state
[signald]
security = none
[broker]
addresses = 127.0.0.2 127.0.0.1
"""
ONE = Registration(Platform("one", "127.0.0.1", 9), (Attachment("lan0", "10.0.0.1"),), 1e9)
INTENT = Intent("s", "t", "198.18.0.2", "198.19.0.2")
CREATE = "intent-create web office acme 198.18.0.0/24 198.19.0.2"


def test_life_cycle_and_bad_requests(tmp_path):
    file = tmp_path / "svcbrokerd.conf"
    file.write_text(CONFIGURATION)

    def svcbrokerd(*words):
        command = [Path(sys.executable).with_name("svcbrokerd"), "-c", file, *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert svcbrokerd("start").stdout == "the broker of alpha is ready\n"
    try:
        pid = json.loads(svcbrokerd("status", "--json").stdout)["pids"]["svcbrokerd"]
        assert f"Uid:\t{privileges.ids_of('flowsig')[0]}" in Path(f"/proc/{pid}/status").read_text()
        with socket.create_connection(("127.0.0.1", 50010), 30) as link:
            lines = (line for line in link.makefile("rb") if line.strip())
            assert api.decode_reply(next(lines)).ok
            for line, cause in [
                (b'{"version": 9, "op": "new"}\n', "version 9"),
                (b'{"version": 1, "op": "send"}\n', "intent"),
                (b"\xff[\n", "not a message"),
                (api.encode(api.Register(replace(ONE, capacity=-1.0))), "out of range"),
                (api.encode(api.Register(replace(ONE, passes="tcp prot"))), "prot"),
                (api.encode(api.Send(Intent("s", "t", "::1", "10.0.0.1"))), "IPv6"),
                (api.encode(api.Send(replace(INTENT, only="tcp or udp and port 53"))), "readings"),
            ]:
                link.sendall(line)
                assert cause in api.decode_reply(next(lines)).cause
        with BrokerClient(settings.read(file)) as client:
            assert client.send(api.Register(ONE)).ok
            assert client.send(api.Drain("one")).outcome == "done"
            assert svcbrokerd("restart").returncode == 0
            assert [(e.name, e.state) for e in client.send(api.Show()).platforms] == [
                ("one", "drained")
            ]
    finally:
        assert svcbrokerd("stop").stdout == "the broker of alpha has stopped\n"
    assert svcbrokerd("status").returncode == 3
    assert "Traceback" not in (tmp_path / "broker.log").read_text()
    reply = BrokerClient(settings.read(file)).send(api.Show())
    assert reply.outcome == "refused" and "cannot reach a broker" in reply.cause


def test_a_platform_logs_that_its_broker_is_silent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registration, "TIMEOUT", 0.02)
    monkeypatch.setattr(registration, "FIRST_WAIT", 30)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        broker = f"[broker]\naddresses = 127.0.0.1\nport = {silent.getsockname()[1]}\n"
        (tmp_path / "conf").write_text(broker + "[sigmgr]\nrun-dir = .")
        asyncio.run(registration.Registrar(settings.read(tmp_path / "conf"), None, None).start())
    assert "the broker at 127.0.0.1: no answer in time" in caplog.text


def test_a_measured_load(tmp_path):
    (tmp_path / "conf").write_text("[broker]\ncapacity = 4e9\nload = measured")
    stat = tmp_path / "stat"
    stat.write_text("cpu 100 0 100 800 0 0 0 0 0 0")
    meter = capacity.Meter(stat)
    # A quarter in programs, and another in softirqs.
    stat.write_text("cpu 200100 0 50100 500800 0 0 250000 0 0 0")
    told = capacity.describe(settings.read(tmp_path / "conf"), 1.0, meter, "127.0.0.1")
    assert (told.capacity, told.load) == (4e9, 1e9)


def test_the_sample_configuration(tmp_path):
    sample = (Path(__file__).parents[2] / "etc/svcbrokerd.conf").read_text()
    (tmp_path / "conf").write_text(sample.replace("#provider =", "provider ="))
    own = settings.for_broker(tmp_path / "conf")
    assert own.sigmgr.run_dir != settings.SigmgrSection().run_dir
    with pytest.raises(StartError, match="no broker is configured"):
        BrokerClient(own)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[svcbrokerd]\nport = 1", "needs provider"),
        ("[svcbrokerd]\nprovider = a\netcd = 10.0.0.1:2379", "not a list of URLs"),
        ("[svcbrokerd]\nprovider = a\netcd = https://etcd:2379", "needs etcd-authority"),
        ("[broker]\naddresses = broker.example", "not a list of IP addresses"),
        ("[broker]\ncapacity = 4GHz", "cycles a second"),
        ("[nic a]\naddress = 10.0.0.1\nneighbours = b/1ms", "'b/1ms'"),
        ("[nic a]\nneighbours = b/1", "needs address"),
    ],
)
def test_a_bad_configuration(tmp_path, text, cause):
    (tmp_path / "conf").write_text(text)
    with pytest.raises(StartError, match=cause):
        settings.for_broker(tmp_path / "conf")


def test_the_commands_build_an_intent():
    interpreter = new_interpreter()
    for line in [
        CREATE,
        "intent-chain web firewall second=Firewall NAT",
        "intent-config web second tcp port 23",
        "intent-set web bandwidth=2.5 Delay=20 method=DistNSE second.near=source keeps=ports",
        "intent-chain web second=Firewall NAT",
        "intent-only web tcp",
    ]:
        interpreter.run_line(line)
    (planned,) = interpreter.run_line("intent-send web 5")
    chain = (WantedPm("second", "Firewall", "tcp port 23", "source"), WantedPm("nat", "NAT"))
    wanted = Intent("office", "acme", "198.18.0.0/24", "198.19.0.2/32", chain, "tcp", 2.5)
    wanted = replace(wanted, most_delay=20.0, method="distnse", keeps=("ports",))
    assert (planned.step.request, planned.step.timeout_ms) == (api.Send(wanted), 5000)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("intent-create x s t 10.0.0.1/24 10.0.1.1", "host bits"),
        ("intent-create x s t 10.0.0.1 fd00::1", "IPv6"),
        ("intent-chain web Firewal", "did you mean 'Firewall'"),
        ("intent-chain web NAT NAT", "two PMs are named 'nat'"),
        ("intent-config web wall tcp", "no PM 'wall'"),
        ("intent-config web firewall tcp prot 1", "PM 'firewall'"),
        ("intent-set web bandwith=1", "did you mean 'bandwidth'"),
        ("intent-set web bandwidth=0", "above 0"),
        ("intent-set web delay=20ms", "without a unit"),
        ("intent-set web delay", "KEY=VALUE"),
        ("intent-only web tcp and udp", "matches no packet"),
    ],
)
def test_a_bad_command(line, cause):
    interpreter = new_interpreter()
    interpreter.run_line(CREATE)
    interpreter.run_line("intent-chain web Firewall")
    with pytest.raises(CommandError, match=cause):
        interpreter.run_line(line)
