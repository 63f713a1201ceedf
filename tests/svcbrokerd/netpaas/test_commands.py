"""The three commands, through a real broker on loopback with SQLite and TLS."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.domains import domain_of
from flowsig.client.broker import BrokerClient
from flowsig.lang import CommandError
from flowsig.nslp import broker_api as api
from flowsig.nslp.netpaas import Allocate
from flowsig.runtime import settings
from flowsig.runtime.security.pki import Authority
from flowsig.runtime.security.tls import Role
from svcmgrd.session import Session, Status, new_interpreter

VIEW = domain_of({(0, 1): (2, 1000), (1, 2): (3, 1000)}, [1, 0.45, 0])
CALLERS = {"alpha": Role.BROKER, "root": Role.ADMIN, "cdn": Role.TENANT, "stranger": Role.TENANT}
CONFIGURATION = """
[svcbrokerd]
provider = alpha
port = {port}
log = broker.log
lost-after = 3600
[sigmgr]
run-dir = run
state-dir = state
[signald]
authority = authority.pem
certificate = {name}.pem
[broker]
addresses = 127.0.0.1
port = {port}
[tenant cdn]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("netpaas")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    authority = Authority.create(folder)
    for name, role in (CALLERS | dict.fromkeys(VIEW.platforms, Role.PLATFORM)).items():
        authority.issue(role, name, folder / f"{name}.pem")
        (folder / f"{name}.conf").write_text(CONFIGURATION.format(name=name, port=port))
    command = [Path(sys.executable).with_name("svcbrokerd"), "-c", folder / "alpha.conf"]
    subprocess.run([*command, "start"], check=True, timeout=120)
    try:
        for name, registration in VIEW.platforms.items():
            with BrokerClient(settings.read(folder / f"{name}.conf")) as client:
                assert client.send(api.Register(registration)).ok
        yield folder
    finally:
        subprocess.run([*command, "stop"], check=True, timeout=120)
    assert "Traceback" not in (folder / "broker.log").read_text()


@pytest.fixture
def run(folder, capsys):
    def run(caller, line, as_json=False):
        with Session(str(folder / f"{caller}.conf"), as_json=as_json) as session:
            status = session.carry_out(new_interpreter().run_line(line))
        out = capsys.readouterr().out
        if as_json:
            assert json.loads(out)["ok"] == (status == Status.DONE)
            return json.loads(out)
        return [" ".join(each.split()) for each in out.splitlines()]

    return run


def test_rank(run):
    line = "netpaas-rank Delay 198.18.0.9 192.0.2.1 198.18.2.5 198.18.1.5"
    assert run("cdn", line) == ["RANK SERVER", "1 198.18.1.5", "2 198.18.2.5", "3 192.0.2.1"]
    assert run("cdn", line, True)["netpaas"]["ranking"] == ["198.18.1.5", "198.18.2.5", "192.0.2.1"]


def test_discover(run):
    line = "netpaas-discover 1e8 198.18.0.0/24"
    assert run("root", line)[1:] == ["p1 16 1,650.0 2 ms 198.18.0.0/24", "p2 30 3,000.0 5 ms"]
    assert run("cdn", line) == ["PLATFORM SERVERS NEAREST TO", "p1 15 198.18.0.0/24", "p2 30"]


def test_allocate(run):
    line = "netpaas-allocate 198.18.0.0/24=900 existing=198.18.0.5@100 bandwidth=500"
    assert run("cdn", line) == ["PLATFORM SERVERS", "p1 1", "p2 1"]
    last = "The mean delay would be 2.78 ms, and the fullest link at 80%."
    assert run("root", line)[1:] == ["p1 1 500.0", "p2 1 300.0", "", last]
    reply = run("cdn", f"{line} servers=1", True)
    assert (reply["ok"], reply["constraint"], reply["netpaas"]) == (False, "servers", None)


def test_the_broker_checks_callers_and_questions(run, folder):
    assert "[tenant stranger]" in run("stranger", "netpaas-discover 1e9", True)["cause"]
    assert "not an operator's" in run("p0", "netpaas-discover 1e9", True)["cause"]
    with BrokerClient(settings.read(folder / "cdn.conf")) as client:
        reply = client.send(api.NetPaas(Allocate((("198.18.0.1", 1.0),), bandwidth=0.0)))
    assert "bandwidth must be" in reply.cause


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("netpaas-rank dely 10.0.0.1 10.0.0.2", "did you mean 'delay'"),
        ("netpaas-rank hops 10.0.0.1", "SERVER is missing"),
        ("netpaas-rank hops 10.0.0.1/8 10.0.0.2", "host bits"),
        ("netpaas-rank hops 10.0.0.1 10.0.0.2 10.0.0.2/32", "named twice"),
        ("netpaas-discover 1GHz", "without a unit"),
        ("netpaas-discover 0", "cycles must be"),
        ("netpaas-discover 1 fe80::1%eth0", "zone"),
        ("netpaas-allocate servers=2", "no demand"),
        ("netpaas-allocate 10.0.0.0/8", "expected USER=MBIT"),
        ("netpaas-allocate 10.0.0.0/8=1,5", "not a number"),
        ("netpaas-allocate 10.0.0.0/8=1 server=2", "did you mean 'servers'"),
        ("netpaas-allocate 10.0.0.0/8=1 servers=0", "servers must be 1 to 200"),
        ("netpaas-allocate 10.0.0.0/8=1 goal=hops goal=load", "given twice"),
        ("netpaas-allocate 10.0.0.0/8=1 existing=10.0.0.1", "SERVER@MBIT"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(line, cause):
    with pytest.raises(CommandError, match=cause):
        new_interpreter().run_line(line)
