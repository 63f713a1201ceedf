"""The units that `make install` puts in place, under a real systemd."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.build.container import Container
from tests.build.test_install import clone, install  # noqa: F401
from tests.flowstream.rig import Rig, wait_until

# It stands for the host's network manager, and is not done until the test says so.
NETWORK = """[Unit]
After=network-pre.target
Before=network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sysctl -w net.ipv4.ip_forward=1
ExecStart=sh -c 'touch /run/forwards; until test -e /run/online; do sleep 0.1; done'
"""
SERVICE = """service = "slow"
tenant = "acme"
filter = "udp dst port 7-8"
[platform]
edge = { address = "127.0.0.1", in = "eth0 10.0.0.2", out = "eth1 10.1.0.1" }
[pm]
wall = { on = "edge", type = "Firewall", rules = "udp dst port 8" }
slow = { on = "edge", type = "Shaper", config = "DELAY 5ms" }
"""
PAIR = """service = "pair"
[platform.edge]
address = "127.0.0.1"
in = { nic = "eth0", address = "10.0.0.2", floating = "10.0.0.9" }
out = { nic = "eth1", address = "10.1.0.1", announce = "10.0.0.0/24" }
[platform.absent]
address = "127.0.0.2"
in = "eth0 10.0.0.3"
out = "eth1 10.1.0.3"
standby-for = "edge"
"""
BORDER = """service = "far"
[platform.edge]
address = "127.0.0.1"
in = "eth0 10.0.0.2"
out.nic = "eth1"
out.address = "10.1.0.1"
[platform.edge.out.border]
peer = "10.1.0.2"
id = 7
secret = "5f0c9a41d27be863"
own-key = "{key}"
peer-key = "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg="
peer-port = 4800
"""
JOINING = """sigmgr pki init
sigmgr init platform edge 127.0.0.1
sigmgr pki sign platform edge
sigmgr init admin root 127.0.0.1
sigmgr pki sign admin root
"""


@pytest.fixture
def host(clone):  # noqa: F811
    # An overlay's layers may not lie within each other, and /run is a file system of its own.
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        host = Container(Path(folder))
        install(clone, "--prefix=/usr", destdir=host.files)
        for unit in host.files.glob("usr/lib/systemd/system/*.service"):
            shutil.copy(unit, host.units)
        (host.units / "network.service").write_text(NETWORK)
        host.enable("network.service", "network-online.target")
        (host.files / "slow.toml").write_text(SERVICE)
        yield host


def assert_serves(rig):
    """Each packet waits in the worker, which gets it through /dev/net/tun."""
    assert rig.echoes(7, patience=20)
    assert rig.blocks(8) and rig.echoes(9)


@pytest.mark.long
def test_a_shaper_works_and_its_traffic_is_held_back_from_early_in_the_boot(host):
    with Rig(1, start=False) as rig, host.booted(rig.head):
        host.run(f"{JOINING} touch /run/online; systemctl start sigmgr")
        host.run("svcmgrd apply /slow.toml")
        assert_serves(rig)
        assert re.search(r"held\W+2\b", host.run("svcmgrd service-show slow"))
        for verb in ("reload", "restart"):
            host.run(f"systemctl {verb} sigmgr")
            assert_serves(rig)
        host.enable("sigmgr.service", "multi-user.target")

    with Rig(1, start=False) as rig, host.booted(rig.head):
        wait_until(lambda: "forwards" in host.run("ls /run"), 60)
        assert host.state("flowsig-protect") == "active", host.log()
        assert host.state("sigmgr") == "inactive"
        assert rig.echoes(9) and rig.blocks(7) and rig.blocks(8)
        host.run("touch /run/online")
        wait_until(lambda: host.state("sigmgr") == "active", 60)
        wait_until(lambda: rig.echoes(7, patience=1), 30)
        assert_serves(rig)
        host.run("systemctl stop sigmgr")
        assert host.run("systemctl show --value --property=Result sigmgr") == "success\n"
        assert rig.blocks(8)


@pytest.mark.long
def test_wireguard_outlives_the_unit_until_a_flush(host):
    def carrier():
        """The device with its index, and the id of its wireguard-go if the kernel needs one."""
        links = json.loads(host.run("ip -j link"))
        ours = [e for e in links if re.fullmatch("flowsig-[0-9a-f]{7}", e["ifname"])]
        pids = host.run("pidof wireguard-go", check=False).split()
        return [(each["ifname"], each["ifindex"]) for each in ours], pids

    with Rig(1, start=False) as rig, host.booted(rig.head):
        host.run(f"{JOINING} touch /run/online; systemctl start sigmgr")
        (key,) = json.loads(host.run("svcmgrd --json border-key 10.1.0.1"))["keys"]
        host.run(f"svcmgrd apply - <<'END'\n{BORDER.format(key=key['key'])}END")
        ((name, _),), pids = before = carrier()
        for verb in ("reload", "restart", "stop", "start"):
            host.run(f"systemctl {verb} sigmgr")
            assert carrier() == before and key["key"] in host.run(f"wg show {name}")
        for pid in pids:
            host.run(f"kill -9 {pid}")
            wait_until(lambda: key["key"] in host.run(f"wg show {name}", check=False), 20)
            assert carrier()[1] != pids
        host.run("sigmgr stop --flush")
        wait_until(lambda: carrier() == ([], []), 20)


@pytest.mark.long
def test_keepalived_and_bird_outlive_the_unit_until_a_flush(host):
    def speakers():
        return host.run("pidof keepalived bird", check=False).split()

    def floats():
        return "10.0.0.9" in host.run("ip address")

    keys = r"bgp-as = 64512\nbgp-neighbours = eth1/10.1.0.2/64513"
    with Rig(1, start=False) as rig, host.booted(rig.head):
        host.run(f"{JOINING} sed -i '/^.flowstream.$/a {keys}' /etc/sigmgr.conf")
        host.run("touch /run/online; systemctl start sigmgr")
        host.run(f"svcmgrd apply - <<'END'\n{PAIR}END")
        wait_until(floats, 20)
        before = speakers()
        assert len(before) == 3, host.log()
        assert "-10" in host.run("ps -eLo ni=").split(), "the probes' thread is not favoured"
        for verb in ("reload", "restart", "stop", "start"):
            host.run(f"systemctl {verb} sigmgr")
            assert speakers() == before and floats()
        host.run("sigmgr stop --flush")
        wait_until(lambda: not speakers() and not floats(), 20)
