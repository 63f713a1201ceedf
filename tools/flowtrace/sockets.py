"""The kernel's side: addresses, ports and raw sockets."""

import ctypes
import errno
import secrets
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import IPv6Address, ip_address

from flowsig.text import quoted
from flowtrace import packet as p
from flowtrace.errors import BadInput, TraceError

_FAMILIES = {None: socket.AF_UNSPEC, 4: socket.AF_INET, 6: socket.AF_INET6}
_SO_ATTACH_FILTER, _SO_TIMESTAMPNS, _IPV6_FLOWINFO = 26, 35, 11
_TIMESPEC = struct.Struct("ll")
_BATCH = 64
# Classic BPF.
_LOAD_IP_HEADER_SIZE, _LOAD_HALF_BEHIND_IT, _JUMP_IF_EQUAL, _RETURN = 0xB1, 0x48, 0x15, 0x06
_Instruction = tuple[int, int, int, int]
_DROP, _KEEP = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 2**17)


class Route:
    """The source and destination addresses of a path, with sockets for it."""

    def __init__(self, host: str, version: int | None, interface: str | None) -> None:
        self._interface = interface
        if interface is not None:
            try:
                socket.if_nametoindex(interface)
            except (OSError, ValueError):
                raise BadInput(f"there is no interface {quoted(interface)}") from None
        found = _addresses(host, version)
        for self.destination, self._scope in found:
            self.version = ip_address(self.destination).version
            try:
                with self.socket(socket.SOCK_DGRAM) as asking:
                    asking.connect(self.address(9))  # sends nothing
                    self.source: str = asking.getsockname()[0].partition("%")[0]
                    return
            except OSError as error:
                needs_scope = error.errno == errno.EINVAL and self.version == 6
                cause = "name the interface with -i" if needs_scope else error.strerror
        raise TraceError(f"cannot reach {self.destination}: {cause}")

    def address(self, port: int = 0) -> tuple[str, int] | tuple[str, int, int, int]:
        if self.version == 4:
            return self.destination, port
        return self.destination, port, 0, self._scope

    def socket(self, kind: int, protocol: int = 0) -> socket.socket:
        try:
            made = socket.socket(_FAMILIES[self.version], kind, protocol)
        except PermissionError:
            raise TraceError(
                "raw sockets need root or the capability CAP_NET_RAW: run it with sudo"
            ) from None
        if self._interface and (kind != socket.SOCK_RAW or protocol == socket.IPPROTO_RAW):
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._interface.encode())
        return made

    @contextmanager
    def port(self, layer: str, *, is_mute: bool = False) -> Iterator[int]:
        """Reserves a source port for the block. The kernel sends no reset from a mute one."""
        if layer == "icmp":
            yield 1 + secrets.randbelow(0xFFFF)
            return
        with self.socket(socket.SOCK_STREAM if layer == "tcp" else socket.SOCK_DGRAM) as owner:
            owner.bind(("", 0))
            if is_mute:
                # Segments find this listener, whose filter drops them before TCP looks at them.
                _attach(owner, [_DROP])
                owner.listen()
            yield owner.getsockname()[1]


def _addresses(host: str, version: int | None) -> list[tuple[str, int]]:
    """Resolves a host to its addresses, each with its IPv6 scope id."""
    try:
        found = socket.getaddrinfo(host, None, _FAMILIES[version], socket.SOCK_DGRAM)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no host name"
        wanted = f"IPv{version} address" if version else "address"
        raise BadInput(f"{quoted(host)} has no {wanted}: {cause}") from None
    addresses = []
    for *_, (text, _, *rest) in found:
        address = ip_address(str(text).partition("%")[0])
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        if address.is_multicast or address.is_unspecified or str(address) == "255.255.255.255":
            raise BadInput(f"{address} is not the address of one host")
        addresses.append((str(address), int(rest[1]) if rest else 0))
    return addresses


def _attach(target: socket.socket, program: list[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


class RawSockets:
    """Sends whole IP packets. Receives ICMP, and what comes for one port."""

    def __init__(self, route: Route, protocol: int, port: int, stack: ExitStack) -> None:
        self._route = route
        self._sender = stack.enter_context(route.socket(socket.SOCK_RAW, socket.IPPROTO_RAW))
        self._receivers: dict[int, socket.socket] = {}
        self._poll = select.poll()
        for each in {protocol, p.ICMP if route.version == 4 else p.ICMP6}:
            receiver = stack.enter_context(route.socket(socket.SOCK_RAW, each))
            if each in (p.TCP, p.UDP):
                # IPv6's raw sockets get no IP header.
                skip = [(_LOAD_IP_HEADER_SIZE, 0, 0, 0)] if route.version == 4 else []
                test = [(_LOAD_HALF_BEHIND_IT, 0, 0, 2), (_JUMP_IF_EQUAL, 0, 1, port)]
                _attach(receiver, [*skip, *test, _KEEP, _DROP])
            receiver.setblocking(False)
            receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
            receiver.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            if route.version == 6:
                for option in (socket.IPV6_RECVPKTINFO, socket.IPV6_RECVHOPLIMIT, _IPV6_FLOWINFO):
                    receiver.setsockopt(socket.IPPROTO_IPV6, option, 1)
            self._receivers[receiver.fileno()] = receiver
            self._poll.register(receiver, select.POLLIN)

    def send(self, data: bytes) -> int:
        """Sends a packet, and returns the time in nanoseconds."""
        now = time.time_ns()
        try:
            self._sender.sendto(data, self._route.address())
        except OSError as error:
            cause = {
                errno.EPERM: "this host's firewall drops it",
                errno.EMSGSIZE: f"its {len(data)} bytes are more than the MTU",
            }.get(error.errno or 0, error.strerror)
            raise TraceError(f"cannot send the probe: {cause}") from None
        return now

    def receive(self, seconds: float) -> Iterator[tuple[bytes, int]]:
        """Waits up to `seconds`, and yields what has come, with the kernel's timestamps."""
        for descriptor, _ in self._poll.poll(1000 * max(seconds, 0)):
            receiver = self._receivers[descriptor]
            for _ in range(_BATCH):
                try:
                    data, ancillary, _, sender = receiver.recvmsg(2**16, 256)
                except OSError:
                    break
                messages = {(level, kind): value for level, kind, value in ancillary}
                whole, part = _TIMESPEC.unpack(messages[socket.SOL_SOCKET, _SO_TIMESTAMPNS])
                if self._route.version == 6:
                    data = _ip6_header(sender[0], receiver.proto, len(data), messages) + data
                yield data, whole * 10**9 + part


def _ip6_header(
    source: str, protocol: int, size: int, messages: dict[tuple[int, int], bytes]
) -> bytes:
    of_ip = {
        kind: value for (level, kind), value in messages.items() if level == socket.IPPROTO_IPV6
    }
    start = 6 << 28 | int.from_bytes(of_ip.get(_IPV6_FLOWINFO, b""))
    (ttl,) = struct.unpack("i", of_ip.get(socket.IPV6_HOPLIMIT, bytes(4)))
    destination = of_ip.get(socket.IPV6_PKTINFO, bytes(16))[:16]
    return (
        struct.pack("!IHBB", start, size, protocol, ttl) + ip_address(source).packed + destination
    )
