"""A next hop's Ethernet address is kept in the kernel, and follows the host without the daemon."""

import pytest
from scapy.layers.inet import IP, UDP

from flowsig.nslp.model import Action, ActionKind
from flowstream.programs import layout
from tests.flowstream.rig import Rig, address, mac, wait_until

OTHER_MAC = "02:00:00:00:77:77"


@pytest.mark.parametrize("xdp_nics", [(), ("eth0", "eth1")], ids=["tc", "xdp"])
def test_frames_follow_the_neighbour_while_the_daemon_is_down(xdp_nics):
    def goes(source, destination):
        near.send(*[frame] * 20)
        heard = far.heard(lambda each: UDP in each and each.dport == 9 and each[IP].ttl == 63)
        return [(each.src, each.dst) for each in heard] == [(source, destination)] * 20

    def is_kept():
        rows = (row for _, row in rig.head.controller._plane.pins[layout.HOPS].items())
        return any(bytes.fromhex((mac(1, 2) + mac(1, 1)).replace(":", "")) in row for row in rows)

    with Rig(1, start=False) as rig:
        for node, nic in ((rig.client, "eth1"), (rig.server, "eth0")):
            node.run(f"ethtool -K {nic} tx off txvlan off gro on")
        rig.head.run("sysctl -w net.ipv4.ip_forward=1")
        rig.head.start(xdp_nics=xdp_nics)
        hop = address(1, 2)
        rig.set_up(actions=[Action("hop", ActionKind.FORWARD, "a-out", address=hop)])
        near, far = rig.client.tap("eth1"), rig.server.tap("eth0")
        packet = IP(src=rig.client_address(), dst="203.0.113.9") / UDP(sport=5000, dport=9)
        frame = bytes(rig.forward_frame() / packet)
        wait_until(lambda: goes(mac(1, 1), mac(1, 2)) and is_kept())
        rig.head.stop()
        rig.head.run(f"ip neighbour replace {hop} lladdr {OTHER_MAC} dev eth1")
        wait_until(lambda: goes(mac(1, 1), OTHER_MAC))
        rig.head.run(f"ip neighbour delete {hop} dev eth1; ip link set eth1 address {OTHER_MAC}")
        wait_until(lambda: goes(OTHER_MAC, mac(1, 2)))
        # A route by another gateway does not lead the packets away from their next hop.
        other = address(1, 3)
        rig.head.run(f"ip neighbour add {other} lladdr {mac(1, 3)} dev eth1")
        rig.head.run(f"ip route add {hop}/32 via {other} dev eth1 onlink")
        for _ in range(3):
            wait_until(lambda: goes(OTHER_MAC, mac(1, 2)))
        rig.head.start()
