"""The Service-UNI's connections: who is calling, and how much they may ask."""

import asyncio
import socket
from pathlib import Path
from typing import cast

from flowsig.nslp import messages
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.uni import Outcome, Reply, Request
from flowsig.runtime import server
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings
from signald.uni.audit import Auditor

MAX_CONNECTIONS = 512
MAX_FROM_ONE_ADDRESS = 128
MAX_IN_FLIGHT = 1024
MESSAGE_SECONDS = 30.0
"""A caller has this long to finish a message that it has begun, and to read its replies."""

LOCAL_ROOT = tls.Identity(tls.Role.ADMIN, "(local)")
ANYONE = tls.Identity(tls.Role.ADMIN, "(unauthenticated)")


class UniServer:
    """Accepts callers on the TLS port, and root on the local socket."""

    def __init__(
        self, settings: Settings, credentials: tls.Credentials | None, auditor: Auditor
    ) -> None:
        self.settings, self.credentials, self.auditor = settings, credentials, auditor
        self._connections: set[_Connection] = set()
        busy = Reply("", Outcome.REFUSED, cause="it has too many connections")
        self._acceptor = server.Acceptor(
            self._serve,
            auditor.complain,
            limit=MAX_CONNECTIONS,
            per_address=MAX_FROM_ONE_ADDRESS,
            busy=tls.BUSY_ALERT if credentials else messages.encode(busy),
        )

    def listen(self, local_path: Path) -> None:
        section = self.settings.signald
        remote = server.on_port(section.service_api_addr, section.service_api_port, backlog=256)
        self._acceptor.listen(remote)
        self._acceptor.listen(server.on_path(local_path))

    async def _serve(self, accepted: socket.socket, address: str) -> None:
        credentials = self.credentials if address else None
        identity = None if credentials else ANYONE if address else LOCAL_ROOT
        self._connections.add(connection := _Connection(self, address, identity))
        try:
            await server.handshake(accepted, connection, credentials)
            await connection.closed.wait()
        finally:
            self._connections.remove(connection)

    def sweep(self) -> None:
        """Closes the connections that stall, and those whose certificate is no longer good."""
        for connection in list(self._connections):
            connection.review(asyncio.get_running_loop().time())

    def close(self) -> None:
        self._acceptor.close()


class _Connection(asyncio.Protocol):
    """One caller's connection: it identifies the caller, and decodes its requests."""

    def __init__(self, server: UniServer, address: str, identity: tls.Identity | None) -> None:
        self._server, self.address, self.identity = server, address, identity
        self._loop = asyncio.get_running_loop()
        self._stream = messages.Stream(messages.MAX_REQUEST_BYTES)
        self.closed = asyncio.Event()
        self._in_flight = 0
        self._partial_since: float | None = None
        self._blocked_since: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        credentials = self._server.credentials
        if self.identity is None and credentials is not None:
            try:
                identity = credentials.peer(transport.get_extra_info("peercert"))
                if identity.role is tls.Role.PLATFORM:
                    raise tls.Untrusted(f"the certificate is that of {identity}, not an operator's")
            except tls.Untrusted as error:
                self._end(str(error))
                return
            self.identity = identity
        self._write(Reply("", Outcome.DONE, self._server.settings.platform_id))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def pause_writing(self) -> None:
        self._blocked_since = self._loop.time()
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._blocked_since = None
        self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self.identity is None:
            return
        try:
            whole = self._stream.feed(data)
        except DecodeError as error:
            self._end(str(error))
            return
        if not self._stream.inside_message:
            self._partial_since = None
        elif whole or self._partial_since is None:
            self._partial_since = self._loop.time()
        for each in whole:
            self._take(each, self.identity)

    def _take(self, data: bytes, identity: tls.Identity) -> None:
        try:
            request = messages.decode(data)
            if not isinstance(request, Request):
                raise DecodeError(f"a {type(request).__name__} is not a request")
        except DecodeError as error:
            self._refuse(messages.request_id(data), str(error))
            return
        if self._in_flight >= MAX_IN_FLIGHT:
            self._refuse(request.id, f"{MAX_IN_FLIGHT} requests are under way on this connection")
            return
        self._in_flight += 1
        self._server.auditor.serve(request, identity, self.address, self._respond)

    def _respond(self, reply: Reply) -> None:
        self._in_flight -= 1
        self._write(reply)

    def _refuse(self, request_id: str, cause: str) -> None:
        self._write(Reply(request_id, Outcome.REFUSED, self._server.settings.platform_id, cause))

    def _write(self, reply: Reply) -> None:
        if not self.transport.is_closing():
            self.transport.write(messages.encode(reply))

    def _end(self, cause: str) -> None:
        self._server.auditor.complain(self.address, cause)
        self.identity = None
        self._refuse("", cause)
        self.transport.close()

    def review(self, now: float) -> None:
        credentials, identity = self._server.credentials, self.identity
        stalls = (self._partial_since, self._blocked_since)
        if any(since is not None and now - since > MESSAGE_SECONDS for since in stalls):
            self.transport.abort()
        elif credentials is not None and identity not in (None, LOCAL_ROOT):
            assert identity is not None
            try:
                credentials.check(identity)
            except tls.Untrusted as error:
                self._end(str(error))
