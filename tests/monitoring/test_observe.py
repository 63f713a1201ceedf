"""`svcmgrd observe` and the packet log, with real daemons."""

import json
import re
import select
import signal
import socket
import subprocess

import pytest

from flowsig.client import RequestError
from tests.end_to_end.domain import LONG, Domain, route, setup, source, tenant_options
from tests.end_to_end.probes import eventually
from tests.lab import SERVER

ENDS = ("edge", "dc")
RULE = "deny log udp dst port 69"


@pytest.fixture(scope="module")
def lab():
    options = (
        each
        for name in ("acme", "other")
        for each in tenant_options(name, prefixes="198.18.0.0/16")
    )
    with Domain(*options, platforms=ENDS) as made:
        made.do(setup(0, route(0, ENDS, {"dc": [("Firewall", f"{RULE}, allow all")]})))
        yield made


def knock(lab):
    with lab.socket("client", kind=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"", (SERVER, 69))


def test_a_denial_is_logged_with_no_settings(lab):
    path = lab.folder("dc") / "log/packets.log"
    knock(lab)
    entry = json.loads(eventually(lambda: path.exists() and path.read_text(), LONG).split("\n")[0])
    assert (entry["host"], entry["src_ip"], entry["firewall"]["rule"]) == ("dc", source(0), RULE)


def test_observe_names_the_platform_the_pm_and_the_rule(lab):
    command = "svcmgrd", "observe", "s0", "udp", "port", "69"
    process = lab.popen("operator", *command, stdout=subprocess.PIPE, bufsize=0)
    packet = rf"udp {source(0)}:\d+ > {SERVER}:69"
    wanted = rf"\d\d:\d\d:\d\d\.\d{{3}}  dc  eth0  {packet}  dropped by dc.pm0: {RULE}\n"

    def is_shown():
        knock(lab)
        ready = select.select([process.stdout], [], [], 0.2)[0]
        return ready and re.fullmatch(wanted, process.stdout.readline().decode())

    eventually(is_shown, LONG)
    process.send_signal(signal.SIGINT)
    assert process.wait(LONG) == 0


def test_a_tenant_observes_only_its_own(lab):
    def first_packet(tenant):
        with lab.client(tenant=tenant) as client:
            packets = client.observe("s0", "port 69", seconds=LONG)
            knock(lab)
            return next(packets)

    assert lab.call("operator", first_packet, "acme")["flowsig"]["tenant"] == "acme"
    with pytest.raises(RequestError, match="there is no service s0"):
        lab.call("operator", first_packet, "other")
