"""A UDP socket that also reports the ICMP errors which its datagrams cause."""

import asyncio
import errno
import select
import socket
import sys
from collections.abc import Callable

from transportd.sockets import explain

_RECVERR = {socket.AF_INET: (socket.IPPROTO_IP, 11), socket.AF_INET6: (socket.IPPROTO_IPV6, 25)}
_BATCH = 64
_MAX_DATAGRAM = 65535


class DatagramPort:
    def __init__(
        self,
        bound: socket.socket,
        on_datagram: Callable[[bytes, str, int], None],
        on_unreachable: Callable[[str, int, str], None],
    ) -> None:
        self._socket = bound
        self._on_datagram = on_datagram
        self._on_unreachable = on_unreachable
        bound.setsockopt(*_RECVERR[bound.family], 1)
        # libuv gives a descriptor up for good when it signals POLLERR, as each ICMP error makes
        # this one do. An epoll descriptor in between turns that into plain readability.
        self._poller = select.epoll()
        self._poller.register(bound, select.EPOLLIN)
        asyncio.get_running_loop().add_reader(self._poller.fileno(), self._read)

    def send(self, data: bytes, address: str, port: int) -> str:
        """Sends a datagram, and returns why the kernel refused it, or "".

        A full queue counts as an ordinary loss, not as a refusal.
        """
        number = None
        for _ in range(3):  # a send can fail with the ICMP error of another peer's datagram
            try:
                self._socket.sendto(data, (address, port))
            except OSError as error:
                number = error.errno
            else:
                return ""
        return "" if number in (errno.EAGAIN, errno.ENOBUFS) else _cause(number, port)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._poller.fileno())
        self._poller.close()
        self._socket.close()

    def _read(self) -> None:
        for _ in range(_BATCH):
            try:
                _, details, _, target = self._socket.recvmsg(0, 256, socket.MSG_ERRQUEUE)
            except BlockingIOError:
                break
            for _, _, extended_error in details:
                number = int.from_bytes(extended_error[:4], sys.byteorder)
                if target and number != errno.EMSGSIZE:
                    self._on_unreachable(target[0], target[1], _cause(number, target[1]))
        for _ in range(_BATCH):
            try:
                data, source = self._socket.recvfrom(_MAX_DATAGRAM)
            except OSError:  # none is left, or an error has come that the next round will read
                break
            self._on_datagram(data, source[0], source[1])


def _cause(number: int | None, port: int) -> str:
    if number == errno.ECONNREFUSED:
        return f"connection refused: no transportd listens on UDP port {port}"
    return explain(number)
