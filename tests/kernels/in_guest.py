"""Tests that need ESP or a real driver. `test_hosts.py` runs them in a guest that has both."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6

from flowsig.fpr.share import share_of
from flowsig.nslp import platform_api as api
from tests.flowstream.rig import Rig, address, wait_until, with_interface

KEY = "0x" + "5a" * 20
OWN = "10.7.0.1"


@pytest.fixture(scope="module")
def rig():
    """The head has the guest's NICs, each under its driver's name."""
    assert "virtme" in Path("/proc/cmdline").read_text(), "this would take the machine's own NICs"
    with Rig(2, start=False) as rig:
        for driver in ("vmxnet3", "e1000", "virtio_net"):
            subprocess.run(["modprobe", driver], check=True)
            drivers = Path("/sys/class/net").glob("*/device/driver")
            (device,) = (each for each in drivers if each.resolve().name == driver)
            moving = f"ip link set {device.parts[4]} netns {rig.head.namespace} name {driver}"
            subprocess.run(f"nsenter --net=/proc/1/ns/net {moving}".split(), check=True)
        rig.head.start(xdp_nics=("e1000", "virtio_net", "eth1"))
        rig.tail.start()
        yield rig


def prepare_on(rig, nic):
    """Gives the notes on a service that takes its traffic from that NIC."""
    rig.head.run(f"ip link set {nic} up && ip address add {OWN}/24 dev {nic}")
    generation = with_interface(rig.design(), 0, 0, nic=nic, address=OWN)
    return rig.head.do(api.Prepare(share_of(generation, 0, b"record"))).notes


@pytest.fixture(autouse=True)
def cleared(rig):
    yield
    rig.clear()
    rig.head.run(f"ip address flush to {OWN}; ip link delete upper", check=False)


@pytest.mark.parametrize(
    "making",
    [
        "",
        "ip link add upper link vmxnet3 type macvlan",
        "ip link add upper type bond && ip link set vmxnet3 down"
        " && ip link set vmxnet3 master upper",
    ],
    ids=["nic", "macvlan", "bond"],
)
def test_lro_goes_off_and_stays_off(rig, making):
    """Below a VLAN device, the kernel itself switches it off."""

    def has_lro():
        rig.head.do(api.Health())
        return "large-receive-offload: on" in rig.head.run("ethtool -k vmxnet3")

    rig.head.run("ethtool -K vmxnet3 lro on && ip link set vmxnet3 up")
    rig.head.run(making)
    assert has_lro()
    prepare_on(rig, "upper" if making else "vmxnet3")
    assert not has_lro()
    rig.head.run("ethtool -K vmxnet3 lro on", check=False)
    assert not has_lro()


def test_xdp_is_used_only_where_the_driver_redirects(rig):
    assert "prog/xdp" in rig.head.run("ip link show virtio_net")
    assert "prog/xdp" not in rig.head.run("ip link show e1000")
    cause = rig.head.controller.plane.nics.xdp.without_xdp["e1000"]
    assert cause == "the driver of e1000 is not known to redirect frames in XDP"


def protect_tunnels(rig, underlay):
    left, right = (address(1, host, underlay) for host in (1, 2))
    for node, own in ((rig.head, left), (rig.tail, right)):
        node.run("ip xfrm state flush && ip xfrm policy flush")
        for spi, (source, destination) in enumerate([(left, right), (right, left)], 256):
            ends, way = f"src {source} dst {destination}", "out" if source == own else "in"
            cipher = f"aead 'rfc4106(gcm(aes))' {KEY} 128"
            node.run(f"ip xfrm state add {ends} proto esp spi {spi} {cipher}")
            node.run(f"ip xfrm policy add {ends} proto udp dport 4789 dir {way} tmpl proto esp")


def carries_bulk(rig, family):
    data = bytes(range(256)) * 400
    listener, client = (
        each.socket(family, socket.SOCK_STREAM) for each in (rig.server, rig.client)
    )
    listener.bind((rig.server_address(family), 0))
    listener.listen()
    client.settimeout(10)
    client.connect(listener.getsockname())
    with listener.accept()[0] as server, ThreadPoolExecutor() as pool:
        server.settimeout(10)
        for sender, receiver in ((client, server), (server, client)):
            pool.submit(sender.sendall, data)
            if receiver.makefile("rb").read(len(data)) != data:
                return False
    return True


@pytest.mark.parametrize("underlay", [6, 4])
def test_tcp_crosses_a_tunnel_under_ipsec(rig, underlay):
    def route_mtus():
        for node in rig.platforms:
            node.do(api.Health())
        return [
            any(each.route_mtu for each in node.controller.plane.shares._paths.values())
            for node in rig.platforms
        ]

    def is_of_underlay(frame):
        return (IPv6 if underlay == 6 else IP) in frame

    rig.set_up(underlay=underlay)
    protect_tunnels(rig, underlay)
    wait_until(lambda: all(route_mtus()), 10)
    link = rig.tail.tap("eth0")
    assert carries_bulk(rig, 4) and carries_bulk(rig, 6)
    heard = {each.nh if underlay == 6 else each.proto for each in link.heard(is_of_underlay)}
    assert socket.IPPROTO_ESP in heard and socket.IPPROTO_UDP not in heard
