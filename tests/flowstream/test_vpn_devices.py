"""The client and the server each reach their platform through WireGuard."""

import contextlib
import os
import socket
import subprocess

import pytest
from msgspec.structs import replace

from flowstream.wireguard import device
from tests.flowstream.rig import Rig, address, wait_until, wall, with_interface
from tests.flowstream.test_gateway import dial, is_refused, listening, talks


def _name(link, host):
    """wireguard-go needs names that no other namespace has."""
    return f"v{os.getpid()}-{link}{host}"


def _join(stack, link, left, right):
    """Moves the link's addresses into WireGuard, which runs over the cable."""
    keys = {host: device.new_key_pair() for host in (1, 2)}
    for node, nic, host in ((left, "eth1", 1), (right, "eth0", 2)):
        name = _name(link, host)
        node.run(f"ip address flush dev {nic} && ip address add 172.16.{link}.{host}/24 dev {nic}")
        with node.inside():
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(subprocess.Popen(["wireguard-go", "-f", name], **quiet))
            stack.callback(process.terminate)
            wait_until(lambda n=node, name=name: name in n.run("wg show interfaces"), 20)
            device.set_key(name, keys[host][0], 51820)
        peer = f"{keys[3 - host][1]} endpoint 172.16.{link}.{3 - host}:51820"
        node.run(f"wg set {name} peer {peer} allowed-ips 0.0.0.0/0,::/0 && ip link set {name} up")
        for family, length in ((4, 24), (6, 64)):
            node.run(f"ip address add {address(link, host, family)}/{length} dev {name}")
            if node.name in ("client", "server"):
                node.run(f"ip -{family} route replace default dev {name}")


@pytest.fixture(scope="module")
def standing():
    with Rig(2, start=False) as rig, contextlib.ExitStack() as stack:
        _join(stack, 0, rig.client, rig.head)
        _join(stack, 2, rig.tail, rig.server)
        # XDP is asked for, and must keep away from these devices.
        rig.head.start(xdp_nics=(_name(0, 2), "eth1"), wire_nics=(_name(0, 2),))
        rig.tail.start()
        yield rig


@pytest.fixture
def rig(standing):
    yield standing
    standing.clear()


def design(rig, *pms, **options):
    made = with_interface(rig.design(*pms, **options), 0, 0, nic=_name(0, 2))
    return replace(with_interface(made, 1, 1, nic=_name(2, 1)), by_admin=True)


def test_rules_fragments_and_the_hosts_own_traffic(rig, family):
    rules = "reject dst port 25, deny dst port 69, allow all, inbound allow tcp dst port 22"
    rig.activate(rig.prepare(design(rig, [wall(rules)], [("tap", "Mirror", "udp")])))
    server, client = rig.server_address(family), rig.client_address(family)
    with listening(rig.server, 80, family) as web, listening(rig.client, 22, family) as shell:
        assert talks(rig.client, server, 80, web) == client
        assert talks(rig.server, client, 22, shell) == server
    assert rig.echoes(7, family) and rig.echoes(7, family, 5000) and rig.blocks(69, family)
    assert is_refused(rig.client, server, 25, socket.SOCK_STREAM)
    with listening(rig.head, 25, family) as own:
        assert talks(rig.client, address(0, 2, family), 25, own) == client
    said = rig.client.run(f"ping -c1 -W5 -t1 {server}", check=False)
    assert "exceeded" in said.lower(), said


def test_a_nat_and_a_restart(rig):
    rig.activate(rig.prepare(design(rig, [], [("nat", "NAT", "")])))
    with listening(rig.server, 80) as web:
        near = dial(rig.client, rig.server_address(), 80)
        far, (seen, _) = web.accept()
        for node in rig.platforms:
            node.stop()
            node.start()
        with far:
            near.send(b"x")
            far.settimeout(20)
            assert (seen, far.recv(1)) == (address(2, 1), b"x")
        assert talks(rig.client, rig.server_address(), 80, web) == seen


def test_it_is_no_wire(rig):
    assert "is not an Ethernet device, which a WIRE needs" in rig.refusal(design(rig, wire=True))
