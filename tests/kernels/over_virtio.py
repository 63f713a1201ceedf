"""Tunnels over two virtio-net NICs that QEMU joins. `test_hosts.py` runs this in such a guest."""

import subprocess
from pathlib import Path

import pytest
from scapy.layers.inet import UDP

from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Rig, address, mac, wall
from tests.flowstream.test_tunnels import NICS, carries_bulk


@pytest.fixture(scope="module")
def standing():
    assert "virtme" in Path("/proc/cmdline").read_text(), "this would take the machine's own NICs"
    subprocess.run(["modprobe", "virtio_net"], check=True)
    drivers = Path("/sys/class/net").glob("*/device/driver")
    names = [each.parts[4] for each in drivers if each.resolve().name == "virtio_net"]
    with Rig(2, start=False) as rig:
        rig.prepare_for_xdp()
        rig.head.run("ip link delete eth1")
        for host, node, name, nic in zip((1, 2), rig.platforms, names, NICS[::-1], strict=True):
            moving = f"ip link set {name} netns {node.namespace} name {nic}"
            subprocess.run(f"nsenter --net=/proc/1/ns/net {moving}".split(), check=True)
            node.run(f"ip link set {nic} address {mac(1, host)} up")
            node.run(f"ip address add {address(1, host)}/24 dev {nic}")
            node.run(f"ip address add {address(1, host, 6)}/64 dev {nic} nodad")
            node.start(xdp_nics=NICS)
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


@pytest.mark.parametrize("underlay", [4, 6])
@pytest.mark.parametrize("later", ["udp port 8", f"ether src {mac(9, 9)}"], ids=["", "tags"])
def test_tcp_crosses_in_xdp(rig, underlay, later):
    generation = rig.set_up([], [wall(later)], underlay=underlay)
    for node in rig.platforms:
        node.do(api.Health())
        assert node.do(api.Inspect(generation.key, generation.stamp)).hook == "xdp"
    assert rig.echoes(7)
    links = rig.head.tap("eth1"), rig.tail.tap("eth0")
    assert carries_bulk(rig, 4, 300_000) and carries_bulk(rig, 6, 300_000)
    # A packet socket sees only the few that XDP leaves to tc.
    assert rig.tail.counters(generation)["forwarded"] > 400
    assert sum(len(each.heard(lambda frame: UDP in frame)) for each in links) < 100
