"""examples/office.toml, driven by curl and dig, with a real web server and name server."""

import json
import subprocess

import pytest

from tests.end_to_end.probes import EXAMPLES, eventually, svcmgrd
from tests.lab import CLIENT, CLIENT6, SERVER, SERVER6, Lab, flowlab

EXAMPLE = EXAMPLES / "office.toml"
FIRST, SECOND, BLOCKED = "10.10.1.1", "10.10.2.1", "198.19.66.6"
PATIENCE = 30
REFUSED, TIMED_OUT = 7, 28
KNOT = """
server:
  rundir: {folder}
  listen: [ {server}@53, {server6}@53 ]
database:
  storage: {folder}
zone:
  - domain: example.org
    file: {folder}/zone
"""
ZONE = f"@ 60 SOA ns admin 1 60 60 60 60\n@ 60 NS ns\nwww 60 A {SERVER}\n"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    (folder / "zone").write_text(ZONE)
    (folder / "knot.conf").write_text(KNOT.format(folder=folder, server=SERVER, server6=SERVER6))
    (folder / "cgi-bin").mkdir()
    (folder / "cgi-bin/caller").write_text("#!/bin/sh\nprintf '\\r\\n%s' $REMOTE_ADDR\n")
    (folder / "cgi-bin/caller").chmod(0o755)
    with Lab(EXAMPLE) as lab:
        lab.own("server", BLOCKED)
        for node, port in (("server", 80), ("server", 25), ("client", 8080), ("client", 8081)):
            lab.popen(node, "busybox", "httpd", "-f", "-p", port, "-h", folder)
            eventually(
                lambda n=node, p=port: curl(lab, n, f"127.0.0.1:{p}") == "127.0.0.1", PATIENCE
            )
        lab.popen("server", "knotd", "-c", folder / "knot.conf", stdout=subprocess.DEVNULL)
        svcmgrd(lab, "apply", EXAMPLE)
        yield lab


def curl(lab, node, host, *options, seconds=PATIENCE):
    """Returns the caller's address as the web server sees it, or curl's exit status."""
    url = f"http://{host}/cgi-bin/caller"
    done = lab.exec(
        node, "curl", "-sg", "--noproxy", "*", "-m", seconds, *options, url, check=False
    )
    return done.returncode or done.stdout.strip("[]").removeprefix("::ffff:")


def test_it_is_short_and_needs_no_claims():
    assert len(EXAMPLE.read_text().splitlines()) <= 30 and "claim" not in EXAMPLE.read_text()


def test_clients_reach_names_and_pages_in_both_families(lab):
    def dig(server):
        return lab.exec("client", "dig", "+short", f"@{server}", "www.example.org", check=False)

    for server in (SERVER, SERVER6):
        eventually(lambda server=server: dig(server).stdout == f"{SERVER}\n", PATIENCE)
    assert (curl(lab, "client", SERVER), curl(lab, "client", f"[{SERVER6}]")) == (FIRST, CLIENT6)


def test_the_web_server_is_reached_from_outside_and_inside(lab):
    assert curl(lab, "server", FIRST, "--interface", SERVER) == SERVER
    assert curl(lab, "client", FIRST) == FIRST
    assert curl(lab, "server", f"[{CLIENT6}]:8080", "--interface", SERVER6) == SERVER6


def test_denials_are_logged(lab):
    assert curl(lab, "client", f"{SERVER}:25") == REFUSED
    for node, host, *options in (
        ("client", BLOCKED),
        ("server", FIRST, "--interface", BLOCKED),
        ("server", f"[{CLIENT6}]:8081", "--interface", SERVER6),
        ("server", f"{CLIENT}:8080", "--interface", SERVER),
    ):
        assert curl(lab, node, host, *options, seconds=0.3) == TIMED_OUT
    wanted = {
        (CLIENT, SERVER, 25),
        (CLIENT, BLOCKED, 80),
        (BLOCKED, CLIENT, 8080),
        (SERVER6, CLIENT6, 8081),
    }

    def logged():
        path = lab.folder("gateway") / "log/packets.log"
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
        return {(each["src_ip"], each["dest_ip"], each["dest_port"]) for each in lines}

    eventually(lambda: logged() == wanted, PATIENCE)


def test_the_second_uplink_takes_over_and_gives_back(lab):
    flowlab("cut", lab.name, "gateway", "wan0")
    eventually(lambda: curl(lab, "client", SERVER, seconds=1) == SECOND, PATIENCE)
    assert curl(lab, "server", SECOND, "--interface", SERVER) == SERVER
    flowlab("mend", lab.name)
    eventually(lambda: curl(lab, "client", SERVER, seconds=1) == FIRST, PATIENCE)
