"""The server side of daemons' connections: listening sockets, limits and the TLS handshake."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from flowsig.runtime.errors import StartError
from flowsig.runtime.rate_limit import TokenBucket
from flowsig.runtime.security import tls

HANDSHAKE_SECONDS = 5.0
MAX_COMPLAINTS = 10
"""Rejected callers that are reported each second, so that they cannot fill the disk."""
_RETRY_SECONDS = 0.1


def family_of(address: str) -> socket.AddressFamily:
    """Returns the socket family of an IPv4 or IPv6 address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def on_port(address: str, port: int, backlog: int) -> socket.socket:
    """Returns a non-blocking TCP listener. `::` stands for every address of both families."""
    try:
        listener = socket.create_server(
            (address, port),
            family=family_of(address),
            backlog=backlog,
            dualstack_ipv6=address == "::",
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address} port {port}: {cause}") from None
    listener.setblocking(False)
    return listener


def on_path(path: Path) -> socket.socket:
    """Returns a non-blocking Unix listener, to which only the file's owner can connect."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen()
    listener.setblocking(False)
    return listener


async def handshake(
    accepted: socket.socket, protocol: asyncio.Protocol, credentials: tls.Credentials | None
) -> asyncio.Transport:
    """Connects an accepted socket to its protocol, over TLS if there are credentials."""
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: protocol,
        accepted,
        ssl=credentials.server_context if credentials else None,
        ssl_handshake_timeout=HANDSHAKE_SECONDS if credentials else None,
    )
    return transport


class Acceptor:
    """Accepts connections, and runs `serve(socket, address)` in a task for each.

    A connection counts against the limits from before its handshake until `serve` returns, which
    asyncio's own server cannot do. A caller beyond a limit is sent `busy` in the clear. A caller
    on a Unix socket has an empty address, and is always let in. If `serve` raises OSError,
    `report(address, cause)` is told.
    """

    def __init__(
        self,
        serve: Callable[[socket.socket, str], Awaitable[None]],
        report: Callable[[str, str], None],
        *,
        limit: int,
        per_address: int,
        busy: bytes = b"",
    ) -> None:
        self._serve, self._report, self._busy = serve, report, busy
        self._limit, self._per_address = limit, per_address
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._callers = Counter[str]()
        self._complaints = TokenBucket()

    def listen(self, listener: socket.socket) -> None:
        """Starts to accept on a socket from `on_port` or `on_path`."""
        self._loop = asyncio.get_running_loop()
        self._listeners.append(listener)
        self._watch(listener)

    def close(self) -> None:
        """Closes the listeners, and cancels each `serve` that still runs."""
        while self._listeners:
            with self._listeners.pop() as listener:
                self._loop.remove_reader(listener)
        for task in self._tasks:
            task.cancel()

    def complain(self, address: str, cause: str) -> None:
        """Reports a rejected caller, unless too many were reported in the last second."""
        if self._complaints.take(MAX_COMPLAINTS):
            self._report(address, cause)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            accepted, source = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # With no descriptor left the listener stays readable, and the loop would spin.
            self._loop.remove_reader(listener)
            self._loop.call_later(_RETRY_SECONDS, self._watch, listener)
            return
        accepted.setblocking(False)
        address = "" if listener.family == socket.AF_UNIX else source[0]
        is_full = len(self._tasks) >= self._limit or self._callers[address] >= self._per_address
        if address and is_full:
            with accepted, contextlib.suppress(OSError):
                accepted.send(self._busy)
            return
        self._callers[address] += 1
        self._tasks.add(task := asyncio.create_task(self._run(accepted, address)))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, accepted: socket.socket, address: str) -> None:
        try:
            await self._serve(accepted, address)
        except OSError as error:
            self.complain(address, tls.explain(error))
        finally:
            self._callers[address] -= 1
            if not self._callers[address]:
                del self._callers[address]
