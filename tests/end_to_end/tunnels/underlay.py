"""What can be seen of a lab's tunnels from outside: captures, devices and processes."""

import contextlib
import json
import socket
import struct
from ipaddress import ip_address
from pathlib import Path

from flowlab import kernel, record
from flowsig.nslp import uni
from flowsig.runtime.settings import FlowstreamSection
from tests.lab import CLIENT, SERVER, _call

((FIRST_PORT, LAST_PORT),) = FlowstreamSection().wireguard_ports
INNER = [
    ip_address(a).packed + ip_address(b).packed for a, b in ((CLIENT, SERVER), (SERVER, CLIENT))
]
_SO_RCVBUFFORCE, _SOL_PACKET, _STATISTICS, _EVERY_PROTOCOL = 33, 263, 6, 3
_IPV4, _ICMP, _UDP = b"\x08\x00", 1, 17


class Capture:
    """All frames on the switch's ports of some NICs. It lasts through reboots of the others."""

    def __init__(self, lab, *nics):
        self._sockets = []
        for node, nic in nics:
            port = lab.nodes[node]["nics"][nic]["switch_port"]
            self._sockets.append(_call(record.load(lab.name).switch, self._open, port))

    @staticmethod
    def _open(port):
        made = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        made.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 512 << 20)
        made.bind((port, _EVERY_PROTOCOL))
        made.setblocking(False)
        return made

    def frames(self):
        """Ends the capture, which must have missed nothing."""
        found = []
        for each in self._sockets:
            with each, contextlib.suppress(BlockingIOError):
                assert struct.unpack("II", each.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1] == 0
                while True:
                    found.append(each.recv(1 << 17))
        return found


def shows_inner(frames, marker=INNER[0]):
    """Whether a frame has the client's and the server's address side by side, or the marker."""
    return any(each in frame for frame in frames for each in (*INNER, marker))


def wireguard_ports(frames):
    """The destination ports of the IPv4 frames, which must all be WireGuard's or errors."""
    ports = []
    for frame in (each for each in frames if each[12:14] == _IPV4 and each[23] != _ICMP):
        assert frame[23] == _UDP, frame[:64].hex()
        if not int.from_bytes(frame[20:22]) & 0x1FFF:
            ports.append(int.from_bytes(frame[36:38]))
            assert FIRST_PORT <= ports[-1] <= LAST_PORT and frame[42] in (1, 2, 3, 4), frame[
                :64
            ].hex()
    return ports


def devices(lab, node):
    """The index and the kind of each of Flowsig's WireGuard devices, by its name."""
    links = json.loads(lab.exec(node, "ip", "-j", "-d", "link").stdout)
    ours = (
        each
        for each in links
        if each["ifname"].startswith("flowsig-") and len(each["ifname"]) == 15
    )
    return {each["ifname"]: (each["ifindex"], each["linkinfo"]["info_kind"]) for each in ours}


def wireguard_processes(lab, node):
    """The ids of the wireguard-go processes that the lab's node has started."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_there = kernel.runs_in(int(folder.name), lab.nodes[node]["namespace"])
            if is_there and (folder / "comm").read_text() == "wireguard-go\n":
                found.append(int(folder.name))
    return sorted(found)


def shown(lab, service="s0", at="edge"):
    (found,) = lab.do(uni.ShowRequest(service=service), at=at).services
    return found


def protections(lab, service="s0", at="edge"):
    return [each.protection for each in shown(lab, service, at).tunnels]
