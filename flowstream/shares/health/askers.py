"""Asks an address by ping, by a TCP SYN or by HTTP, through one NIC.

Pings and SYNs are written whole and answered past the host's routing, so that they take an egress's
next hop as traffic does. A SYN is followed by a reset, so the server's program never sees it.
"""

import contextlib
import re
import socket
import struct
from collections.abc import Iterator
from ipaddress import ip_address

from flowsig.checksum import checksum
from flowsig.compiler import headers as h
from flowsig.nslp.platform_api import Check
from flowsig.pattern.names import ICMP, ICMP6, TCP
from flowsig.text import address_and_port
from flowstream.host.neighbours import FAMILIES
from flowstream.host.netlink import attach_filter
from flowstream.host.network import IpAddress

_ECHO_ID = 22
"""No service can claim this port of the host, so no NAT takes the answers."""
_ECHOES = {4: (ICMP, 8, 0), 6: (ICMP6, 128, 129)}
"""For each IP version: the protocol, and the types of a request and of a reply."""
_TTL = 64
_SEND_BUFFER_FORCE, _RECEIVE_BUFFER_FORCE, _BUFFER = 32, 33, 16 << 20
"""Questions to dead neighbours wait for ARP in the buffer, and must leave room for the others."""
_MAX_READS = 4096
_TCP, _ECHO = struct.Struct("!HHIIBBHHH"), struct.Struct("!BBHHHI")
_GOOD_STATUS = re.compile(rb"HTTP/1\.\d [23]\d\d")
_STATUS_SIZE = len(b"HTTP/1.1 200")


class Port:
    """The sockets for one IP version on one NIC. Each question has a token of 32 bits."""

    def __init__(self, nic: str, version: int) -> None:
        self._version, self.index = version, socket.if_nametoindex(nic)
        self._header = (h.IP4 if version == 4 else h.IP6).size
        family, kind = FAMILIES[version], h.ETHERTYPE_IP4 if version == 4 else h.ETHERTYPE_IP6
        with contextlib.ExitStack() as opened:
            # This keeps the port from the host's programs.
            reserved = opened.enter_context(socket.socket(family))
            reserved.bind(("", 0))
            self._port: int = reserved.getsockname()[1]
            raw = socket.SOCK_RAW | socket.SOCK_NONBLOCK
            self._out = opened.enter_context(socket.socket(family, raw, socket.IPPROTO_RAW))
            self._out.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.encode())
            cooked = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            self._in = opened.enter_context(socket.socket(socket.AF_PACKET, cooked))
            for each, option in (self._out, _SEND_BUFFER_FORCE), (self._in, _RECEIVE_BUFFER_FORCE):
                with contextlib.suppress(PermissionError):
                    each.setsockopt(socket.SOL_SOCKET, option, _BUFFER)
            attach_filter(self._in, self._filter())
            self._in.bind((nic, kind))
            self._sockets = opened.pop_all()

    def _filter(self) -> list[tuple[int, int, int, int]]:
        """Classic BPF that keeps the rest of the host's traffic in the kernel."""
        load_byte, load_half, jump_if_equal, keep = 0x30, 0x28, 0x15, 0x06
        return [
            (load_byte, 0, 0, 9 if self._version == 4 else 6),
            (jump_if_equal, 0, 2, TCP),
            (load_half, 0, 0, self._header + 2),
            (jump_if_equal, 3, 4, self._port),
            (jump_if_equal, 0, 3, _ECHOES[self._version][0]),
            (load_half, 0, 0, self._header + 4),
            (jump_if_equal, 0, 1, _ECHO_ID),
            (keep, 0, 0, self._header + _TCP.size),
            (keep, 0, 0, 0),
        ]

    def ping(self, source: IpAddress, target: IpAddress, token: int, number: int) -> bytes:
        protocol, request, _ = _ECHOES[self._version]
        echo = _ECHO.pack(request, 0, 0, _ECHO_ID, number & 0xFFFF, token)
        return _packet(source, target, protocol, echo, 2)

    def segment(
        self, source: IpAddress, target: IpAddress, port: int, sequence: int, flags: int
    ) -> bytes:
        header = _TCP.pack(self._port, port, sequence % 2**32, 0, 5 << 4, flags, 1024, 0, 0)
        return _packet(source, target, TCP, header, 16)

    def send(self, packet: bytes, hop: IpAddress) -> None:
        """The kernel routes to `hop`, whatever the header says. An error is a missed answer."""
        place = (str(hop), 0) if hop.version == 4 else (str(hop), 0, 0, self.index)
        with contextlib.suppress(OSError):
            self._out.sendto(packet, place)

    def answers(self) -> Iterator[int]:
        """Yields the token of each echo reply and SYN-ACK that has come."""
        at, (_, _, reply) = self._header, _ECHOES[self._version]
        with contextlib.suppress(OSError):
            for _ in range(_MAX_READS):
                data = self._in.recv(at + _TCP.size).ljust(at + _TCP.size, b"\0")
                if data[9 if self._version == 4 else 6] == TCP:
                    _, _, _, acknowledged, _, flags, *_ = _TCP.unpack_from(data, at)
                    if flags & (h.TCP_SYN | h.TCP_ACK | h.TCP_RST) == h.TCP_SYN | h.TCP_ACK:
                        yield (acknowledged - 1) % 2**32
                elif data[at] == reply:
                    yield _ECHO.unpack_from(data, at)[-1]

    def close(self) -> None:
        self._sockets.close()


def _packet(source: IpAddress, target: IpAddress, protocol: int, body: bytes, at: int) -> bytes:
    """Adds the IP header, and the checksum `at` that place. The kernel completes IPv4's header."""
    ends = source.packed + target.packed
    pseudo = b"" if protocol == ICMP else ends + struct.pack("!HH", protocol, len(body))
    body = body[:at] + checksum(pseudo + body).to_bytes(2) + body[at + 2 :]
    if target.version == 4:
        return struct.pack("!B7xBB2x", 0x45, _TTL, protocol) + ends + body
    return struct.pack("!IHBB", 6 << 28, len(body), protocol, _TTL) + ends + body


class Request:
    """One HTTP request, which never waits. The constructor raises OSError."""

    def __init__(self, nic: str, source: IpAddress, check: Check) -> None:
        host = address_and_port(ip_address(check.address), check.port)
        lines = f"GET {check.path} HTTP/1.1", f"Host: {host}", "User-Agent: flowsig-health-check"
        self._unsent = "\r\n".join((*lines, "Connection: close", "", "")).encode()
        self._status = b""
        self.age, self.is_over = 0, False
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with contextlib.ExitStack() as opened:
            self._socket = opened.enter_context(socket.socket(FAMILIES[source.version], kind))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.encode())
            self._socket.bind((str(source), 0))
            self._socket.connect_ex((check.address, check.port))
            opened.pop_all()

    def advance(self) -> bool:
        """Returns whether a status of 200 to 399 has just come."""
        self.age += 1
        had_status = len(self._status) == _STATUS_SIZE
        try:
            if self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
            data = self._socket.recv(1 << 16)
            self._status, self.is_over = (self._status + data)[:_STATUS_SIZE], not data
        except BlockingIOError:
            pass
        except OSError:
            self.is_over = True
        return not had_status and bool(_GOOD_STATUS.fullmatch(self._status))

    def close(self) -> None:
        self._socket.close()
