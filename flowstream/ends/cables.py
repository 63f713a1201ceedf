"""Tests an outer NIC by ARP (RFC 826) or neighbour discovery (RFC 4861), and announces addresses.

When two replicas stop hearing each other on a link, the one that hears nobody else has the cut.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Collection, Iterator
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from flowstream.host import netlink as nl
from flowstream.host.neighbours import FAMILIES, having_answered
from flowstream.host.network import IpAddress
from flowstream.replicas.sessions import HOLD_DOWN, MISSES

MAX_WITNESSES = 4
"""So many gateways are asked, and so many of the other neighbours."""

_PAUSE = 0.5
"""Seconds between questions once the verdict is in, since routers limit ARP."""
_MAX_READS = 64
_ARP_TYPE, _BROADCAST = 0x0806, b"\xff" * 6
_ARP = struct.Struct("!6sH6s4s6s4s")
_OVER_ETHERNET, _REQUEST, _REPLY = bytes.fromhex("000108000604"), 1, 2
_DISCOVERY = struct.Struct("!B3xI16s2B6s")
_SOLICITS, _ADVERTISES, _OVERRIDE = 135, 136, 1 << 29
_SOURCE_MAC, _TARGET_MAC = 1, 2
_SOLICITED_NODES, _ALL_NODES = IPv6Network("ff02::1:ff00:0/104"), IPv6Address("ff02::1")
_ROUTE_DEVICE, _GATEWAY = 4, 5


class Cable:
    """One outer interface of a replica. `siblings` are the other replicas' addresses there."""

    def __init__(
        self, nic: str, own: IpAddress, siblings: Collection[IpAddress], is_cut: bool
    ) -> None:
        self.nic, self._own, self._siblings = nic, own, siblings
        self.is_cut = is_cut
        self._port: _Port | None = None
        self._gateways: list[IpAddress] = []
        self._neighbours: dict[IpAddress, None] = {}
        self._misses = MISSES * is_cut
        self._due = self._mended_at = 0.0

    def learn(self, gateways: list[IpAddress], neighbours: list[IpAddress]) -> None:
        self._gateways = [each for each in gateways if self._is_witness(each)][:MAX_WITNESSES]
        for each in neighbours:
            self._note(each)

    def judge(self, hears_sibling: bool, is_held_down: bool) -> None:
        """Call it once a heartbeat. Like a session, it counts questions rather than time."""
        now, witnesses = time.monotonic(), [*self._gateways, *self._neighbours]
        # With nobody to ask, it cannot tell, and goes on as it is.
        if self._is_answered() or hears_sibling or not witnesses:
            if self.is_silent:
                self._mended_at = now + HOLD_DOWN
            self._misses, self._due = 0, 0.0 if hears_sibling else now + _PAUSE
        elif now >= self._due:
            self._misses += 1
            self._due = now + _PAUSE * self.is_silent
            with self._opened() as port:
                if port:
                    for each in dict.fromkeys((*witnesses, *self._siblings)):
                        port.ask(self._own, each)
        is_mending = self.is_cut and (is_held_down or now < self._mended_at)
        self.is_cut = self.is_silent or is_mending

    @property
    def is_silent(self) -> bool:
        """If it is not, a cable that counts as cut is only held down."""
        return self._misses >= MISSES

    def announce(self, address: IpAddress) -> None:
        """Tells the neighbours that the address is now at this NIC."""
        with self._opened() as port:
            if port:
                port.announce(address)

    def close(self) -> None:
        if self._port:
            self._port.close()
        self._port = None

    def _is_answered(self) -> bool:
        heard = []
        with self._opened() as port:
            heard = list(port.heard(self._own)) if port else []
        for sender, _ in heard:
            self._note(sender)
        # A flood may have pushed the answer out, and shows that the cable is there.
        return len(heard) >= _MAX_READS or any(is_answer for _, is_answer in heard)

    def _is_witness(self, address: IpAddress) -> bool:
        is_host = not (address.is_unspecified or address.is_multicast)
        is_other = address != self._own and address not in self._siblings
        return address.version == self._own.version and is_host and is_other

    def _note(self, address: IpAddress) -> None:
        if self._is_witness(address):
            self._neighbours.pop(address, None)
            self._neighbours = dict.fromkeys([*self._neighbours, address][-MAX_WITNESSES:])

    @contextlib.contextmanager
    def _opened(self) -> Iterator["_Port | None"]:
        """A NIC that is down or gone counts as silent, and is opened anew the next time."""
        with contextlib.suppress(OSError):
            self._port = self._port or _Port(self.nic)
        try:
            yield self._port
        except OSError:
            self.close()


class _Port:
    """The sockets by which a NIC's neighbours are asked and told."""

    def __init__(self, nic: str) -> None:
        self._nic, self._index = nic, socket.if_nametoindex(nic)
        with contextlib.ExitStack() as opened:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            self._arp = opened.enter_context(socket.socket(socket.AF_PACKET, kind))
            self._arp.bind((nic, _ARP_TYPE))
            self._icmp: socket.socket | None = None
            self._sockets = opened.pop_all()

    @property
    def _mac(self) -> bytes:
        return bytes(self._arp.getsockname()[4])

    @property
    def _discovery(self) -> socket.socket:
        """It is opened at its first use, since a host may have no IPv6."""
        if self._icmp is None:
            kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
            made = socket.socket(socket.AF_INET6, kind, socket.IPPROTO_ICMPV6)
            self._icmp = self._sockets.enter_context(made)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._nic.encode())
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
        return self._icmp

    def ask(self, own: IpAddress, other: IpAddress) -> None:
        if other.version == 4:
            self._send_arp(own, other)
        else:
            group = _SOLICITED_NODES[int(other) & 0xFFFFFF]
            self._send_discovery(_SOLICITS, 0, other, _SOURCE_MAC, group)

    def announce(self, address: IpAddress) -> None:
        if address.version == 4:
            self._send_arp(address, address)
        else:
            self._send_discovery(_ADVERTISES, _OVERRIDE, address, _TARGET_MAC, _ALL_NODES)

    def heard(self, own: IpAddress) -> Iterator[tuple[IpAddress, bool]]:
        """Yields who has spoken, and whether that was an answer to this host."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_READS):
                if own.version == 6:
                    data, (sender, *_) = self._discovery.recvfrom(_DISCOVERY.size)
                    if data[:1] == bytes([_ADVERTISES]) and len(data) >= 24:
                        yield IPv6Address(data[8:24]), bool(data[4] & 0x40)
                    elif data[:1] == bytes([_SOLICITS]):
                        yield IPv6Address(sender.partition("%")[0]), False
                    continue
                data = self._arp.recv(_ARP.size).ljust(_ARP.size, b"\0")
                _, kind, _, sender, _, target = _ARP.unpack(data)
                yield IPv4Address(sender), kind == _REPLY and target == own.packed

    def close(self) -> None:
        self._sockets.close()

    def _send_arp(self, sender: IpAddress, target: IpAddress) -> None:
        data = _ARP.pack(_OVER_ETHERNET, _REQUEST, self._mac, sender.packed, b"", target.packed)
        self._arp.sendto(data, (self._nic, _ARP_TYPE, 0, 0, _BROADCAST))

    def _send_discovery(
        self, kind: int, flags: int, target: IpAddress, option: int, group: IPv6Address
    ) -> None:
        data = _DISCOVERY.pack(kind, flags, target.packed, option, 1, self._mac)
        self._discovery.sendto(data, (str(group), 0, 0, self._index))


def known_to_host(index: int, version: int) -> tuple[list[IpAddress], list[IpAddress]]:
    """Returns some of a NIC's gateways, and some of its neighbours that have answered."""
    header = nl.ROUTE.pack(FAMILIES[version], 0, 0, 0, 0, 0, 0, 0, 0)
    routes = nl.sample(nl.GET_ROUTE, header, nl.attribute(_ROUTE_DEVICE, nl.u32(index)))
    gateways = (nl.attributes(each, nl.ROUTE.size).get(_GATEWAY) for each in routes)
    return [ip_address(e) for e in dict.fromkeys(gateways) if e], having_answered(index, version)
