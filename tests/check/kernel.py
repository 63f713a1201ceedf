"""Sends frames through the real data plane, at the edges that a check names."""

import contextlib
import select
import socket
from ipaddress import IPv4Address

from msgspec.structs import replace

from flowsig.check.packets.fields import headers_of, values_of
from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp.platform_api import Prepare
from tests.check.chains import CLAIMABLE, SIDE_LINK
from tests.flowstream.rig import Rig, address, mac, wait_until

_NOBODY = "02:00:00:00:ee:ee"
"""The platforms send to it, so the hosts' own stacks answer nothing."""
_IGNORE_OUTGOING = 263, 23


class DataPlane:
    def __init__(self, rig):
        self.rig, self._standing, self._edges = rig, None, {}
        rig.tail.run(
            f"ip link add eth2 address {mac(SIDE_LINK, 1)} type veth peer name eth2"
            f" netns {rig.server.namespace} && ip link set eth2 up"
            f" && ip address add {address(SIDE_LINK, 1)}/24 dev eth2"
            f" && ip address add {address(SIDE_LINK, 1, 6)}/64 dev eth2 nodad"
        )
        rig.server.run("ip link set eth2 up")
        for node in (rig.tail, rig.server):
            wait_until(lambda node=node: "state UP" in node.run("ip link show eth2"))
        self._open("a-in", rig.client, "eth1", rig.head, "eth0", 0, 2)
        self._open(f"{rig.tail.name}-out", rig.server, "eth0", rig.tail, "eth1", rig.last_link, 1)
        self._open(f"{rig.tail.name}-side", rig.server, "eth2", rig.tail, "eth2", SIDE_LINK, 1)

    def _open(self, name, host, host_nic, platform, nic, link, own):
        for family in (4, 6):
            hop = address(link, 3 - own, family)
            platform.run(f"ip neigh replace {hop} lladdr {_NOBODY} dev {nic} nud permanent")
            if link == 0:
                platform.run(f"ip route add default via {hop}")
        tap = host.socket(socket.AF_PACKET, socket.SOCK_RAW)
        tap.setsockopt(*_IGNORE_OUTGOING, 1)
        tap.bind((host_nic, 3))
        self._edges[name] = tap, bytes.fromhex(mac(link, own).replace(":", ""))

    def start(self, generation, prefixes):
        """With empty tables."""
        if self._standing:
            assert self._heard(0, quiet=0.005) == []
            self.rig.remove(self._standing)
        self._standing = generation
        for position, node in enumerate(self.rig.platforms):
            share = share_of(generation, position, rewriters=catalogue.rewriter)
            node.do(Prepare(replace(share, prefixes=prefixes)))
        self.rig.activate(generation)

    def send(self, edge, frame, expected):
        """What comes out, as (edge, frame). It waits for as many as are expected.

        One that comes late, and was not expected, shows among the next.
        """
        tap, platform = self._edges[edge]
        tap.send(platform + b"\2\0\0\0\0\1" + frame[12:])
        return self._heard(expected)

    def _heard(self, expected, quiet=0):
        names, found = {tap: name for name, (tap, _) in self._edges.items()}, []
        while ready := select.select(list(names), [], [], 2 if len(found) < expected else quiet)[0]:
            frame = ready[0].recv(70_000)
            if frame[:6].hex(":") == _NOBODY and not _is_the_platforms_own(frame):
                found.append((names[ready[0]], frame))
        return found


def _is_the_platforms_own(frame):
    """A check leaves out the answer to a TTL that ran out, and a balancer's health checks."""
    at, values = headers_of(frame), values_of(frame)
    if at.family == 4 and (values.get("flags"), values.get("window")) == (2, 1024):
        return str(IPv4Address(values["src"])) in (address(link, 1) for link in range(10))
    return at.is_icmp_error and values_of(frame)["icmp-type"] == {4: 11, 6: 3}[at.family]


@contextlib.contextmanager
def data_plane(platforms):
    with Rig(platforms, claim_addresses=(CLAIMABLE,)) as rig:
        yield DataPlane(rig)
