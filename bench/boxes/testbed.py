"""One platform of a lab, cabled straight to a generator and a sink."""

import contextlib
import functools
import os
import select
import socket
import tempfile
from pathlib import Path

from msgspec.structs import replace
from scapy.layers.inet import IP, UDP

from bench import common
from bench.boxes.rules import PORT
from flowbench.ports import Port
from flowlab import kernel
from flowsig.nslp.model import Action, ActionKind, Connection, Direction, Interface, Pm
from tests.flowlab import chains
from tests.lab import Lab

PLATFORM = "box"
OWN_ADDRESS, NEXT_HOP = "10.10.0.1", "10.10.1.2"
FOREIGN_MAC = bytes.fromhex("020000000099")
POOL, VIRTUAL = "203.0.113.0/27", "198.20.0.1"

_FILE = chains.hop(PLATFORM, "192.0.2.1", f"eth0 {OWN_ADDRESS}", "eth1 10.10.1.1")
_FILE += chains.route("bench", PLATFORM)
_ALL_FRAMES = 3


@contextlib.contextmanager
def _command_file():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.svc")
        path.write_text(_FILE)
        yield path


@functools.cache
def _empty_route():
    with _command_file() as path:
        return common.route_of(path)


def route(pms, is_wire=False):
    """`pms` are (type, configuration)."""
    fpr = _empty_route()
    (fpro,) = fpr.fpros
    ingress, egress = sorted(fpro.interfaces, key=lambda each: each.nic)
    made, steps, last = [], [], ingress.name
    for index, (kind, config) in enumerate(pms):
        into = Interface(f"pm{index}in", "in", Direction.INGRESS, number=1)
        out = Interface(f"pm{index}out", "out", Direction.EGRESS, number=2)
        made.append(Pm(kind, kind, (into, out), config))
        steps += [(last, into.name), (into.name, out.name, kind)]
        last = out.name
    steps.append((last, egress.name))
    connections = tuple(Connection(f"from-{step[0]}", *step) for step in steps)
    fpro = replace(fpro, pms=tuple(made), connections=connections)
    if is_wire:
        interfaces = tuple(replace(each, config="WIRE") for each in fpro.interfaces)
        return fpr.with_fpro(0, replace(fpro, interfaces=interfaces))
    onward = Action("onward", ActionKind.FORWARD, egress.name, address=NEXT_HOP)
    return fpr.with_fpro(0, replace(fpro, actions=(onward,)))


def datagram(source="198.18.0.2", destination="198.19.0.2", port=PORT, payload=b""):
    return IP(src=source, dst=destination) / UDP(sport=4000, dport=port) / payload


class Testbed:
    """The switch's ends of the platform's two cables are the tester's ports."""

    def __init__(self, *options, checkout=None):
        self._checkout = checkout
        settings = {
            "wire-nics": "eth0 eth1",
            "claim-addresses": f"{POOL} {VIRTUAL}/32",
        }
        self._options = [*(f"--set=flowstream.{k}={v}" for k, v in settings.items()), *options]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            path = stack.enter_context(_command_file())
            self.lab = lab = stack.enter_context(Lab(path, *self._options, checkout=self._checkout))
            self._switch, nics = lab.show()["switch"], lab.nodes[PLATFORM]["nics"]
            names = [nics[nic]["switch_port"] for nic in ("eth0", "eth1")]
            with kernel.inside(self._switch):
                kernel.ip(f"link set dev {name} nomaster" for name in names)
                kernel.ip(["link add name direct0 up type veth peer name direct1"])
                kernel.ip(["link set dev direct1 up"])
            self.ports = [Port(f"{self._switch}/{name}") for name in names]
            self.mac = bytes.fromhex(nics["eth0"]["mac"].replace(":", ""))
            self.ip(
                f"neigh replace {NEXT_HOP} lladdr {self.ports[1].mac.hex(':')} dev eth1",
                "route flush dev eth1",
                f"route replace {NEXT_HOP} dev eth1",
                f"route replace 198.19.0.0/16 via {NEXT_HOP}",
            )
            # As on any router, and for nftables. Flowsig then keeps its next hop's address.
            self.call(kernel.set_sysctls, {"ipv4/ip_forward": 1})
            self._names = names
            if "--no-daemons" not in self._options:
                self.operator = common.Operator(lab, _empty_route())
                stack.callback(self.operator.client.close)
            self._closer = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._closer.close()

    def direct_ports(self):
        """The two ends of one cable."""
        return [Port(f"{self._switch}/direct{end}") for end in range(2)]

    def call(self, function, *arguments, **options):
        return self.lab.call(PLATFORM, function, *arguments, **options)

    def ip(self, *commands):
        self.call(kernel.ip, commands)

    def exchange(self, good, blocked, to_mac):
        """What becomes of `good`. Fails if one of `blocked`, which go first, gets through."""
        marks = [os.urandom(8) for _ in range(len(blocked) + 1)]
        with kernel.inside(self._switch):
            near, far = (socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in range(2))
        with near, far:
            near.bind((self._names[0], 0))
            far.bind((self._names[1], _ALL_FRAMES))
            for packet, mark in zip([*blocked, good], marks, strict=True):
                near.send(to_mac + self.ports[0].mac + b"\x08\x00" + bytes(packet / mark))
            while select.select([far], [], [], 3)[0]:
                frame = far.recv(2048)
                for packet, mark in zip(blocked, marks, strict=False):
                    assert mark not in frame, f"{packet.summary()} was not blocked"
                if marks[-1] in frame:
                    return _with_sound_checksums(frame[14:])
        raise AssertionError(f"{good.summary()} did not arrive")


def _with_sound_checksums(data):
    fresh = IP(data)
    del fresh.chksum, fresh[UDP].chksum
    assert bytes(fresh) == data, "a checksum is wrong"
    return IP(data)
