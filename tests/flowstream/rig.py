"""Namespaces joined by veth pairs, with a real flowstream controller in each platform.

client -- a -- b -- c -- server, or with fewer platforms. Link N is 10.N.0.0/24 and fd00:aN::/64;
its left end (eth1) has the host number 1 and its right end (eth0) has 2.
"""

import contextlib
import io
import itertools
import os
import re
import socket
import struct
import subprocess
import time
from pathlib import Path

import msgspec
from scapy.layers.l2 import Ether
from scapy.utils import PcapReader

from flowlab import kernel
from flowsig.fpr.share import share_of
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import (
    Action,
    ActionKind,
    Connection,
    Direction,
    Fpr,
    Fpro,
    Generation,
    Interface,
    Platform,
    Pm,
    ServiceKey,
)
from flowsig.pm.conntrack import tables as conntrack
from flowsig.runtime.settings import FlowstreamSection
from flowstream.controller import Controller
from flowstream.maps.conntrack import PIN_PREFIX
from flowstream.programs import layout

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
LONG = 20
"""Seconds for what has to happen, however busy the machine is."""
SERVICE_TABLES = (
    layout.ENTRIES,
    layout.TUNNELS,
    layout.INTERFACES,
    layout.PMS,
    layout.LISTENERS,
    layout.CAPTURES,
    layout.CHUNKS,
    layout.RECORDS,
    layout.RECORD_COUNTS,
    layout.RECORDS_READ,
    layout.DATAGRAMS,
    layout.DATAGRAM_TURNS,
    layout.EARLY_PIECES,
    layout.EARLY_TURNS,
    layout.CARRIED,
    layout.DOCUMENTS,
    layout.CLAIMS,
    layout.ANTISPOOF,
    layout.REDIRECTS,
    layout.RARE,
    layout.FAILED,
    layout.APPLIANCES,
    layout.REPLY_ENTRIES,
    layout.QUEUED,
    layout.CLASSES,
)
_TRACKED = (conntrack.CONNECTIONS, conntrack.SLOTS, conntrack.ZONES, conntrack.FULL)
_SOL_PACKET, _AUXDATA, _IGNORE_OUTGOING, _HAS_TAG = 263, 8, 23, 0x10
_SNDBUFFORCE, _RCVBUFFORCE = 32, 33
_numbers = itertools.count(1)


def address(link, host, family=4):
    return f"10.{link}.0.{host}" if family == 4 else f"fd00:a{link}::{host}"


def mac(link, host):
    return f"02:00:00:00:{link:02x}:{host:02x}"


class Node:
    def __init__(self, rig, name):
        self.rig, self.name = rig, name
        self.namespace = f"rig{rig.number}-{name}"
        self.pin_dir = Path("/run") / self.namespace
        self.controller = None
        self.settings, self.key_file = {}, None

    def inside(self):
        return kernel.inside(self.namespace)

    def run(self, command, check=True):
        with self.inside():
            done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=20)
        assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def socket(self, family=4, kind=socket.SOCK_DGRAM, protocol=0):
        with self.inside():
            made = socket.socket(FAMILIES.get(family, family), kind, protocol)
        made.settimeout(LONG)
        return self.rig.sockets.enter_context(made)

    def abort_connections(self):
        """A closed socket repeats a FIN that got no answer, which a later test would count."""
        with self.inside():
            counts = "".join(e.read_text() for e in Path("/proc/thread-self/net").glob("sockstat*"))
        if re.search(r"TCP6?: inuse [1-9]", counts):
            self.run("ss --tcp --kill", check=False)

    def tap(self, nic):
        return Tap(self, nic)

    def start(self, **settings):
        self.settings |= settings
        with self.inside():
            settings = FlowstreamSection(pin_dir=self.pin_dir, **self.settings)
            run_dir = self.pin_dir.with_suffix(".run")
            self.controller = Controller(settings, run_dir, key_file=self.key_file)

    def stop(self):
        with self.inside():
            self.controller.close()
        self.controller = None

    def ask(self, request):
        with self.inside():
            return api.decode_reply(self.controller.answer(api.encode(request)))

    def do(self, request):
        reply = self.ask(request)
        assert reply.ok, reply.cause
        return reply

    def counters(self, generation):
        return self.do(api.Inspect(generation.key, generation.stamp)).counters

    def captured(self, generation, pm):
        pcap = self.do(api.Capture(generation.key, generation.stamp, pm)).pcap
        return list(PcapReader(io.BytesIO(pcap)))

    def leftovers(self):
        pins = self.controller._plane.pins
        maps = pins.conntrack
        tracked = (each for each in _TRACKED if maps.has(each) and maps[each])
        held = (table for table in SERVICE_TABLES if pins[table])
        return [table.name for table in (*held, *tracked)] + self.own_tables()

    def own_tables(self):
        names = (each.name for each in self.pin_dir.glob("tables/*"))
        return [each for each in names if not each.startswith(PIN_PREFIX)]


class Tap:
    """Sends frames from a NIC, and hears those that come in."""

    def __init__(self, node, nic):
        self.socket = node.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        self.socket.setsockopt(_SOL_PACKET, _AUXDATA, 1)
        # A frame that waits in a platform's qdisc still counts against its sender's buffer.
        self.socket.setsockopt(socket.SOL_SOCKET, _SNDBUFFORCE, 2**29)
        self.socket.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, 2**26)
        self.socket.bind((nic, 3))

    def send(self, *frames):
        for frame in frames:
            self.socket.send(bytes(frame))

    def heard(self, wanted=lambda frame: True, quiet=0.03, *, least=0):
        """All until the link is quiet. It waits far longer for the first `least` of them."""
        frames, deadline = [], time.monotonic() + LONG
        with contextlib.suppress(TimeoutError):
            for _ in range(10_000):
                left = deadline - time.monotonic() if len(frames) < least else 0
                self.socket.settimeout(max(left, quiet))
                data, ((_, _, extra),), _, _ = self.socket.recvmsg(70_000, 64)
                status, tag, tag_type = struct.unpack("I12xHH", extra)
                if status & _HAS_TAG:
                    data = data[:12] + struct.pack(">HH", tag_type, tag) + data[12:]
                if wanted(frame := Ether(data)):
                    frames.append(frame)
        return frames


class Rig:
    def __init__(self, platforms=3, start=True, **settings):
        self.number = next(_numbers)
        self.sockets = contextlib.ExitStack()
        self.nodes = [Node(self, name) for name in ("client", *"abc"[:platforms], "server")]
        self.client, *self.platforms, self.server = self.nodes
        self.head, self.tail = self.platforms[0], self.platforms[-1]
        self.last_link = platforms
        kernel.ip(f"netns add {node.namespace}" for node in self.nodes)
        for node in self.nodes:
            with node.inside():
                kernel.set_sysctls({"ipv4/ip_forward": 0, "ipv6/conf/default/accept_dad": 0})
                kernel.set_sysctls(
                    {f"ipv4/conf/{each}/rp_filter": 0 for each in ("all", "default")}
                )
                kernel.ip(["link set lo up"])
        for link in range(platforms + 1):
            self.plug(link)
        for node in self.platforms if start else ():
            node.start(**settings)

    def plug(self, link):
        left, right = self.nodes[link : link + 2]
        ends = (
            f"eth1 address {mac(link, 1)} netns {left.namespace} type veth "
            f"peer name eth0 address {mac(link, 2)} netns {right.namespace}"
        )
        kernel.ip([f"link add {ends}"])
        for node, nic, host in ((left, "eth1", 1), (right, "eth0", 2)):
            commands = [
                f"address add {address(link, host)}/24 dev {nic}",
                f"address add {address(link, host, 6)}/64 dev {nic} nodad",
                f"link set {nic} up",
            ]
            if node in (self.client, self.server):
                commands += [f"route add default via {address(link, 3 - host, f)}" for f in (4, 6)]
            with node.inside():
                kernel.ip(commands)
        # Asking for a link makes the kernel act on its carrier now, not within the next second.
        for node, nic in ((left, "eth1"), (right, "eth0")):
            wait_until(lambda node=node, nic=nic: "state UP" in node.run(f"ip link show {nic}"))

    def prepare_for_xdp(self):
        """Makes every veth's other end behave like a cable to a real NIC."""
        for node in self.nodes:
            for nic in ("eth0",) * (node is not self.client) + ("eth1",) * (
                node is not self.server
            ):
                node.run(f"ethtool -K {nic} tx off txvlan off gro on")

    def client_address(self, family=4):
        return address(0, 1, family)

    def server_address(self, family=4):
        return address(self.last_link, 2, family)

    def forward_frame(self):
        return Ether(src=mac(0, 1), dst=mac(0, 2))

    def return_frame(self):
        return Ether(src=mac(self.last_link, 2), dst=mac(self.last_link, 1))

    def design(self, *pms, only=None, service="1", tenant="t", underlay=4, wire=False, actions=()):
        """`pms` has, for each platform in turn, a list of (name, type, config[, required])."""
        fpros = []
        for index, node in enumerate(self.platforms):
            is_head, is_tail = node is self.head, node is self.tail
            ingress, egress = (
                Interface(
                    f"{node.name}-{end}", nic, direction, own, config="WIRE" * (wire and edge)
                )
                for end, nic, direction, own, edge in (
                    ("in", "eth0", Direction.INGRESS, address(index, 2, underlay), is_head),
                    ("out", "eth1", Direction.EGRESS, address(index + 1, 1, underlay), is_tail),
                )
            )
            own_actions = [each for each in actions if each.interface.startswith(f"{node.name}-")]
            if is_head and only:
                own_actions.append(Action("only", ActionKind.FILTER, ingress.name, pattern=only))
            if not is_head:
                peer = f"{self.platforms[index - 1].name}-out"
                own_actions.append(_tunnel(ActionKind.TUN_UPSTREAM, ingress.name, peer))
            if not is_tail:
                peer = f"{self.platforms[index + 1].name}-in"
                own_actions.append(_tunnel(ActionKind.TUN_DOWNSTREAM, egress.name, peer))
            modules, connections = in_a_row(ingress, pms[index] if index < len(pms) else (), egress)
            platform = Platform(node.name, f"192.0.2.{index + 1}", 50002)
            fpros.append(
                Fpro(platform, (ingress, egress), modules, connections, tuple(own_actions))
            )
        stamp = next(_numbers)
        ids = tuple(4 * stamp + index for index in range(len(fpros) - 1))
        key = ServiceKey("a", tenant, service, "f")
        return Generation(
            key,
            1,
            stamp,
            1,
            Fpr("route", tuple(fpros)),
            ids,
            secrets=tuple(os.urandom(8) for _ in ids),
        )

    def set_up(self, *pms, **options):
        return self.activate(self.prepare(self.design(*pms, **options)))

    def prepare(self, generation):
        for position, node in enumerate(self.platforms):
            node.do(
                api.Prepare(
                    share_of(
                        generation,
                        position,
                        b"record",
                        catalogue.rewriter,
                        is_plain=catalogue.is_plain,
                    )
                )
            )
        return generation

    def activate(self, generation):
        for node in self.platforms:
            node.do(api.Activate(generation.key, generation.stamp))
        return generation

    def remove(self, generation):
        for node in self.platforms:
            node.do(api.Remove(generation.key, generation.stamp))

    def refusal(self, generation, position=0):
        reply = self.platforms[position].ask(
            api.Prepare(
                share_of(
                    generation, position, rewriters=catalogue.rewriter, is_plain=catalogue.is_plain
                )
            )
        )
        assert not reply.ok
        return reply.cause

    def udp_pair(self, port, family=4):
        """The client's socket, connected to the server's."""
        client, server = self.client.socket(family), self.server.socket(family)
        server.bind((self.server_address(family), port))
        client.connect(server.getsockname())
        return client, server

    def echoes(self, port, family=4, size=100, patience=LONG):
        client, server = self.udp_pair(port, family)
        payload = bytes(each % 251 for each in range(size))
        with client, server, contextlib.suppress(OSError):
            client.settimeout(patience)
            server.settimeout(patience)
            client.send(payload)
            server.sendto(*server.recvfrom(70_000))
            return client.recv(70_000) == payload
        return False

    def blocks(self, port, family=4, size=100):
        return not self.echoes(port, family, size, patience=0.05)

    def clear(self):
        """Also shows, after every test, that removing its services leaves nothing."""
        self.sockets.close()
        for node in self.platforms:
            if node.controller is not None and node.controller._plane is not None:
                for held in node.do(api.List()).shares:
                    node.do(api.Remove(held.key, held.stamp))
                assert node.leftovers() == []
        for node in (self.client, self.server):
            node.abort_connections()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.clear()
        finally:
            for node in self.platforms:
                if node.controller is not None:
                    node.stop()
                subprocess.run(["umount", "-lq", node.pin_dir], check=False, capture_output=True)
            kernel.delete_namespaces(node.namespace for node in self.nodes)


def in_a_row(ingress, pms, egress):
    modules, connections, at = [], [], ingress.name
    for name, kind, config, *required in pms:
        ports = tuple(
            Interface(f"{name}-{each}", "virtual", each, number=1 + (each is Direction.EGRESS))
            for each in Direction
        )
        modules.append(Pm(name, kind, ports, config, required=all(required)))
        connections.append(Connection(f"to-{name}", at, ports[0].name))
        connections.append(Connection(f"through-{name}", ports[0].name, ports[1].name, name))
        at = ports[1].name
    connections.append(Connection(f"from-{ingress.name}", at, egress.name))
    return tuple(modules), tuple(connections)


def with_interface(generation, position, index, **changes):
    fpro = generation.fpr.fpros[position]
    interfaces = list(fpro.interfaces)
    interfaces[index] = msgspec.structs.replace(interfaces[index], **changes)
    return with_fpro(generation, position, interfaces=tuple(interfaces))


def with_fpro(generation, position, **changes):
    fpro = msgspec.structs.replace(generation.fpr.fpros[position], **changes)
    return msgspec.structs.replace(generation, fpr=generation.fpr.with_fpro(position, fpro))


def with_devices(generation):
    """Gives the ports of its PMs the names that the Click configurations use."""
    replace, pms = msgspec.structs.replace, generation.fpr.fpros[0].pms
    ports = [(replace(pm.ports[0], nic="in"), replace(pm.ports[1], nic="out")) for pm in pms]
    named = (replace(pm, ports=each) for pm, each in zip(pms, ports, strict=True))
    return with_fpro(generation, 0, pms=tuple(named))


def bytes_sent(connection):
    """The payload that a TCP socket has sent, with all that it sent again (tcpi_bytes_sent)."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 208)
    return struct.unpack("200xQ", info)[0]


def wall(config, name="wall"):
    return (name, "Firewall", config)


def wait_until(condition, seconds=LONG):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def _tunnel(kind, local, remote):
    return Action(f"tunnel-{local}", kind, local, f"tunnel-{remote}", remote)
