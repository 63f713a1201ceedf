"""Port forwards and inbound connections through replicas."""

import socket
import time

import pytest

from tests.end_to_end.probes import arrives_intact
from tests.end_to_end.replicas.test_ends import (
    PAIR,
    PATIENCE,
    REPLICATED_AFTER,
    Redundant,
)
from tests.end_to_end.replicas.test_state import (
    POOLED,
    await_carrying,
    await_step,
    cut,
    domain,
    redundant,
    setup,
)
from tests.lab import CLIENT, SERVER

pytestmark = pytest.mark.long

FLOATING = "10.10.1.1"
RULES = "reject tcp dst port 25, allow tcp and syn, inbound allow tcp dst port 8080 and syn"
FORWARD = f"FORWARD tcp 80 {CLIENT}:8080"
PMS = f"""
[pm.wall]
type = "Firewall"
rules = "{RULES}"
[pm.nat]
type = "NAT"
config = "{FORWARD}"
"""


def calls(lab, address, count):
    """Connections from outside and by hairpin, each as its two ends."""
    with lab.socket("client", timeout=PATIENCE) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", 8080))
        listener.listen()
        for caller in ("server", "client") * count:
            near = lab.socket(caller, timeout=PATIENCE)
            near.connect((address, 80))
            far, (seen, _) = listener.accept()
            far.settimeout(PATIENCE)
            assert seen == (SERVER if caller == "server" else address)
            yield near, far


def assert_working(lab, pairs):
    # The inside begins, so no PM can take the connection up anew.
    for near, far in pairs:
        assert arrives_intact(far, near, bytes(3000)) and arrives_intact(near, far, bytes(3000))
    for _ in range(10):
        with pytest.raises(ConnectionRefusedError):
            lab.socket("client", timeout=PATIENCE).connect((SERVER, 25))


@pytest.mark.parametrize("role", ["standby-for", "beside"])
def test_a_pair_forwards_ports_of_its_floating_address(tmp_path, role):
    with Redundant(tmp_path, PAIR.partition("[pm.")[0].replace("standby-for", role) + PMS) as lab:
        lab.apply()
        lab.await_pair("left")
        pairs = list(calls(lab, FLOATING, 10))
        assert_working(lab, pairs)
        time.sleep(REPLICATED_AFTER)
        lab.cut("left")
        lab.await_holders(right={"10.10.0.1", "fd00:10::1", FLOATING, "fd00:11::1"})
        assert_working(lab, [*pairs, *calls(lab, FLOATING, 2)])


@pytest.mark.parametrize("is_active", [False, True])
def test_a_stage_in_the_middle_forwards(is_active):
    with domain() as lab:
        pms = [("Firewall", RULES), ("NAT", f"{POOLED}, {FORWARD}")]
        lab.do(setup(fpr=redundant(pms, is_active=is_active)))
        await_step(lab)
        time.sleep(1)
        pairs = list(calls(lab, POOLED, 10))
        assert_working(lab, pairs)
        time.sleep(REPLICATED_AFTER)
        cut(lab, "core")
        await_carrying(lab, "spare")
        assert_working(lab, [*pairs, *calls(lab, POOLED, 2)])
