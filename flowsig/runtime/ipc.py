"""Messages between the daemons of one host, over Unix sockets that only they can reach.

Each message has its length in front. What is sent in one turn of the event loop leaves in one
system call, and no thread stands in between, so a message costs one wake-up at most.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

from flowsig.runtime import privileges, server
from flowsig.runtime.errors import StartError

LENGTH = struct.Struct("!I")
MAX_MESSAGE = 256 << 20
MAX_UNSENT = 256 << 20
_READ_SIZE = 1 << 16
_MAX_HOLD = 0.002
"""Seconds for which answers wait for the other messages of the same read to be handled."""

log = logging.getLogger(__name__)


class Link:
    """One connection. `receive` is called with it and each message, and `lost` when it ends."""

    def __init__(
        self,
        connected: socket.socket,
        receive: Callable[["Link", bytes], None],
        lost: Callable[["Link"], None],
    ) -> None:
        self._socket, self._receive, self._lost = connected, receive, lost
        self._loop = asyncio.get_running_loop()
        self._unread, self._unsent = bytearray(), bytearray()
        self._is_reading = self._is_blocked = False
        self.is_open = True
        connected.setblocking(False)
        self._loop.add_reader(connected.fileno(), self._read)

    def send(self, message: bytes) -> bool:
        """Queues a message. Returns False if the other end is gone or too far behind."""
        if not self.is_open or len(self._unsent) > MAX_UNSENT:
            return False
        if not (self._unsent or self._is_reading):
            self._loop.call_soon(self.flush)
        self._unsent += LENGTH.pack(len(message))
        self._unsent += message
        return True

    def flush(self) -> None:
        """Sends what is queued now, rather than at the end of the loop's turn."""
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # The other end has gone, which the next read will show.
            self._unsent.clear()
        if self._is_blocked != bool(self._unsent):
            self._is_blocked = not self._is_blocked
            if self._is_blocked:
                self._loop.add_writer(self._socket.fileno(), self.flush)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def close(self) -> None:
        if self.is_open:
            self.flush()
            self.is_open = False
            self._unsent.clear()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._unread += data
        self._is_reading = True
        is_sound = bool(data) and self._deliver()
        self._is_reading = False
        if is_sound and self.is_open:
            self.flush()
        else:
            self.close()
            self._lost(self)

    def _deliver(self) -> bool:
        """Hands over each message that is whole. Returns False if one is too long."""
        unread, flush_at = self._unread, time.monotonic() + _MAX_HOLD
        while len(unread) >= LENGTH.size and self.is_open:
            end: int = LENGTH.size + LENGTH.unpack_from(unread)[0]
            if end > len(unread):
                return end <= MAX_MESSAGE
            message = bytes(unread[LENGTH.size : end])
            del unread[:end]
            try:
                self._receive(self, message)
            except Exception:
                log.exception("a message could not be handled")
            if unread and (now := time.monotonic()) > flush_at:
                self.flush()
                flush_at = now + _MAX_HOLD
        return True


class Server:
    """Listens on a path that only root and the daemons' user can connect to."""

    def __init__(self, path: Path, user: str, receive: Callable[[Link, bytes], None]) -> None:
        self._receive = receive
        self._links: set[Link] = set()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._listener = server.on_path(path)
        except OSError as error:
            raise StartError(f"cannot listen on {path}: {error.strerror or error}") from None
        privileges.chown_to_user(path, user)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for link in self._links:
            link.close()

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        self._links.add(Link(accepted, self._receive, self._links.discard))


class Client:
    """Connects whenever it has something to send, so either daemon may restart."""

    def __init__(
        self,
        path: Path,
        receive: Callable[[bytes], None],
        lost: Callable[[], None] = lambda: None,
        greeting: bytes = b"",
    ) -> None:
        """A `greeting` is sent as the first message of each connection."""
        path.parent.mkdir(parents=True, exist_ok=True)
        # It goes through the folder's descriptor, as its parents may be closed to the user.
        self._path = f"/proc/self/fd/{os.open(path.parent, os.O_PATH)}/{path.name}"
        self._receive, self._lost, self._greeting = receive, lost, greeting
        self._link: Link | None = None

    def send(self, message: bytes) -> bool:
        """Queues a message. Returns False if the server is not there, or too far behind."""
        if self._link is None or not self._link.is_open:
            self._link = self._connect()
        return self._link is not None and self._link.send(message)

    def flush(self) -> None:
        if self._link is not None:
            self._link.flush()

    def close(self) -> None:
        if self._link is not None:
            self._link.close()

    def _connect(self) -> Link | None:
        made = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if made.connect_ex(self._path):
            made.close()
            return None
        link = Link(made, lambda _, message: self._receive(message), lambda _: self._lost())
        if self._greeting:
            link.send(self._greeting)
        return link


class BlockingClient:
    """A connection for programs that have no event loop. Its methods raise OSError."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._unread = bytearray()
        try:
            self._socket.connect(str(path))
        except OSError:
            self._socket.close()
            raise

    def send(self, message: bytes, timeout: float | None = None) -> None:
        self._socket.settimeout(timeout)
        self._socket.sendall(LENGTH.pack(len(message)) + message)

    def receive(self, timeout: float) -> bytes:
        """Returns the next message. After a TimeoutError it may be called again."""
        self._socket.settimeout(timeout)
        self._fill(LENGTH.size)
        self._fill(end := LENGTH.size + LENGTH.unpack_from(self._unread)[0])
        message = bytes(self._unread[LENGTH.size : end])
        del self._unread[:end]
        return message

    def close(self) -> None:
        self._socket.close()

    def _fill(self, size: int) -> None:
        while len(self._unread) < size:
            if not (data := self._socket.recv(_READ_SIZE)):
                raise ConnectionResetError(0, "it closed the connection")
            self._unread += data


def token_for(path: Path) -> bytes:
    """Returns the secret by which a daemon shows the server on `path` that it started as root.

    Plugins and the worker run as the daemons' user too, so the socket's owner does not tell.
    Whichever daemon asks first makes it.
    """
    path = path.with_suffix(".token")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(secrets.token_bytes())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_bytes()
