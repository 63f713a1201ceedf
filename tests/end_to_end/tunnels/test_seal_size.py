"""A seal in VLAN tags takes 16 bytes more, and must cost no service its full-size packets."""

import os
import socket

import pytest

from tests.end_to_end.probes import arrives_intact, connect, datagrams, eventually, svcmgrd
from tests.lab import SERVER, Lab, from_checkout

PLATFORMS = ("edge", "dc")
WIRE = """service = "it"
[platform]
edge = { address = "192.0.2.11", in = { nic = "lan0", wire = true }, out = "wan0 fd00:1::1" }
dc   = { address = "192.0.2.13", in = "wan0 fd00:1::2", out = { nic = "lan0", wire = true } }
"""
ROUTED = """service = "it"
[platform]
edge = { address = "192.0.2.11", in = "lan0 10.10.0.1", out = "wan0 fd00:1::1" }
dc   = { address = "192.0.2.13", in = "wan0 fd00:1::2", out = "lan0 10.10.3.1" }
[pm]
macs = { on = "dc", type = "Firewall", rules = "ether src 02:00:00:00:00:99" }
"""
FULL = 1472


def set_mtu(lab, mtu):
    for name in PLATFORMS:
        lab.set_mtu(name, "wan0", mtu)


def tunnel(lab):
    (found,) = svcmgrd(lab, "service-show", "it")[0]["services"][0]["tunnels"]
    return found["protection"], found["detail"]


def carries_full_size(lab):
    eventually(lambda: datagrams(lab, SERVER, 7001, [10], wait=0.5)[1])
    sent, arrived = datagrams(lab, SERVER, 7001, [FULL])
    return sent == arrived


def apply(lab, text):
    return lab.exec("operator", "svcmgrd", "apply", "-", input=text, check=False)


def test_a_new_wire_is_refused_unless_full_size_frames_fit(tmp_path):
    (tmp_path / "it.toml").write_text(WIRE)
    with Lab(tmp_path / "it.toml") as lab:
        set_mtu(lab, 1589)
        assert "needs an MTU of 1590 on wan0 and has 1589" in apply(lab, WIRE).stderr
        set_mtu(lab, 1590)
        assert apply(lab, WIRE).returncode == 0
        assert tunnel(lab)[0] == "sealed" and carries_full_size(lab)

        # A running wire can still be changed, and is never opened again.
        set_mtu(lab, 1500)
        done = apply(lab, WIRE + '[pm]\nwall = { on = "dc", type = "Firewall", rules = "port 9" }')
        assert done.returncode == 0 and "large packets do not fit" in done.stdout + done.stderr
        assert tunnel(lab)[0] == "sealed"
        assert apply(lab, f"encrypt = true\n{WIRE}").returncode == 0
        assert carries_full_size(lab)


@pytest.mark.parametrize(
    ("text", "needed"),
    [(WIRE, 1590), pytest.param(ROUTED, 1586, marks=pytest.mark.long)],
    ids=["wire", "routed"],
)
def test_a_stored_service_stays_open_until_the_seal_fits(checkout, tmp_path, text, needed):
    (tmp_path / "it.toml").write_text(text)
    with Lab(tmp_path / "it.toml", checkout=checkout) as lab:
        set_mtu(lab, 1570)
        lab.exec("operator", *from_checkout(checkout), "svcmgrd", "apply", tmp_path / "it.toml")
        for name in PLATFORMS:
            lab.exec(name, "sigmgr", "restart")
        eventually(lambda: f"needs an MTU of {needed}" in tunnel(lab)[1], 30)
        more = 'late = { on = "dc", type = "Firewall", rules = "port 9" }'
        done = apply(lab, text + "[pm]\n" * ("[pm]" not in text) + more)
        assert done.returncode == 0 and "its tunnels are open" in done.stdout + done.stderr
        assert tunnel(lab)[0] == "open" and carries_full_size(lab)
        set_mtu(lab, needed)
        eventually(lambda: tunnel(lab)[0] == "sealed", 60)
        assert carries_full_size(lab)


@pytest.mark.long
def test_a_standing_connection_keeps_its_segment_size_over_ipv4(checkout, tmp_path):
    text = ROUTED.replace("fd00:1::", "10.10.1.")
    (tmp_path / "it.toml").write_text(text)
    with Lab(tmp_path / "it.toml", checkout=checkout) as lab:
        lab.exec("operator", *from_checkout(checkout), "svcmgrd", "apply", tmp_path / "it.toml")
        near, far = connect(lab, SERVER, 81)
        for name in PLATFORMS:
            lab.exec(name, "sigmgr", "restart")
        eventually(lambda: tunnel(lab)[0] == "sealed", 30)
        data = os.urandom(500_000)
        assert arrives_intact(near, far, data) and arrives_intact(far, near, data)
        shares = svcmgrd(lab, "service-show", "it")[0]["services"][0]["shares"]
        assert not any(each["counters"].get("too-big") for each in shares)
        later, _ = connect(lab, SERVER, 82)
        old, new = (e.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) for e in (near, later))
        assert old - new == 16
