"""The tester's interfaces, each perhaps in a network namespace of its own."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flowbench.errors import BenchError

_NAMESPACES = Path("/run/netns")
_CLONE_NEWNET = 0x40000000
_GET_FLAGS, _GET_MTU, _GET_ADDRESS = 0x8913, 0x8921, 0x8927
_IS_RUNNING = 0x40

_libc = ctypes.CDLL(None, use_errno=True)


class Port:
    """An interface of the tester, given as `INTERFACE` or `NAMESPACE/INTERFACE`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._namespace, _, self._name = text.rpartition("/")
        if self._namespace and not (
            "/" not in self._namespace and (_NAMESPACES / self._namespace).is_file()
        ):
            raise BenchError(f"there is no network namespace {self._namespace!r}")
        with self.entered(), socket.socket(type=socket.SOCK_DGRAM) as asker:
            try:
                self.index = socket.if_nametoindex(self._name)
            except (OSError, ValueError):
                raise BenchError(f"there is no interface {text!r}") from None
            request = struct.pack("40s", os.fsencode(self._name))
            self.mac = fcntl.ioctl(asker, _GET_ADDRESS, request)[18:24]
            self.mtu: int = struct.unpack_from("i", fcntl.ioctl(asker, _GET_MTU, request), 16)[0]
            (flags,) = struct.unpack_from("H", fcntl.ioctl(asker, _GET_FLAGS, request), 16)
        if not flags & _IS_RUNNING:
            raise BenchError(f"{text} is down, or has no link")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread to the port's namespace."""
        if not self._namespace:
            yield
            return
        with open("/proc/thread-self/ns/net") as home, open(_NAMESPACES / self._namespace) as there:
            if _libc.setns(there.fileno(), _CLONE_NEWNET):
                cause = os.strerror(ctypes.get_errno())
                raise BenchError(f"cannot enter the namespace {self._namespace}: {cause}")
            try:
                yield
            finally:
                _libc.setns(home.fileno(), _CLONE_NEWNET)

    def transmitted(self) -> int:
        """Returns how many packets the driver has sent."""
        with self.entered():
            lines = Path("/proc/thread-self/net/dev").read_text(errors="replace").splitlines()
        for name, _, counts in (line.strip().partition(":") for line in lines):
            if name == self._name:
                return int(counts.split()[9])
        raise BenchError(f"{self.text} is gone")
