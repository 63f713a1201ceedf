"""One TCP connection, with TLS or without.

TLS runs here, on memory buffers, so that a connection counts against the limits from its first
byte, and a refused peer gets the alert that tells it why.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import ClassVar, Protocol, cast

from flowsig.gist.api import MAX_PAYLOAD
from flowsig.runtime.security import tls
from transportd.sockets import explain

MAX_UNSENT = 4 * MAX_PAYLOAD
_RECORD = 16384
_LINGER_TIME = 1.0
_MAX_LINGERING = 128


class Owner(Protocol):
    """Whoever is told of a stream's events."""

    def stream_accepted(self, stream: "Stream") -> None: ...
    def stream_ready(self, stream: "Stream") -> None: ...
    def stream_data(self, stream: "Stream", data: bytes) -> None: ...
    def stream_lost(self, stream: "Stream", cause: str) -> None: ...


class Stream(asyncio.Protocol):
    _lingering: ClassVar[set["Stream"]] = set()

    def __init__(self, owner: Owner, credentials: tls.Credentials | None, number: int = 0) -> None:
        """`number` is the node's name for the connection; an incoming one has none yet."""
        self.number = number
        self.address = ""
        self.identity: tls.Identity | None = None
        self._owner = owner
        self._credentials = credentials
        self._transport: asyncio.Transport | None = None
        self._closed = False
        self._encrypted_in, self._encrypted_out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: ssl.SSLObject | None = None
        if credentials is not None:
            context = credentials.client_context if number else credentials.server_context
            self._tls = context.wrap_bio(self._encrypted_in, self._encrypted_out, not number)

    @property
    def unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self._transport.abort()
            return
        self.address = (transport.get_extra_info("peername") or ("",))[0]
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self.number:
            self._owner.stream_accepted(self)
        if self._tls is None:
            self._owner.stream_ready(self)
        else:
            self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        if self._closed:
            return
        if self._tls is None or self._credentials is None:
            self._owner.stream_data(self, data)
            return
        self._encrypted_in.write(data)
        try:
            if self.identity is None:
                self._tls.do_handshake()
                self._send_encrypted()
                self.identity = self._credentials.peer(self._tls.getpeercert())
                self._owner.stream_ready(self)
            while self._encrypted_in.pending and not self._closed:
                if not (plain := self._tls.read(_RECORD)):
                    self._owner.stream_lost(self, "it closed the connection")
                    return
                self._owner.stream_data(self, plain)
        except ssl.SSLWantReadError:
            self._send_encrypted()
        except (ssl.SSLError, tls.Untrusted) as error:
            self._send_encrypted()
            self._owner.stream_lost(self, tls.explain(error))

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._lingering.discard(self)
        if not self._closed:
            number = getattr(error, "errno", None)
            self._owner.stream_lost(self, explain(number) if number else "it closed the connection")

    def write(self, data: bytes) -> None:
        if self._tls is None:
            self._send(data)
            return
        view = memoryview(data)
        try:
            # A memory buffer never shrinks, so a large payload passes through it in parts.
            for start in range(0, len(data), 4 * _RECORD):
                self._tls.write(view[start : start + 4 * _RECORD])
                self._send_encrypted()
        except ssl.SSLError as error:
            self._owner.stream_lost(self, tls.explain(error))

    def close(self) -> None:
        """Closes, and waits a little for the peer to do so.

        A reset could make the peer lose the error that it was just sent.
        """
        self._closed = True
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if self.unsent > _RECORD or len(self._lingering) >= _MAX_LINGERING:
            transport.abort()
            return
        self._lingering.add(self)
        transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_TIME, transport.abort)

    def _send_encrypted(self) -> None:
        if self._encrypted_out.pending:
            self._send(self._encrypted_out.read())

    def _send(self, data: bytes) -> None:
        if self._transport and not self._closed and not self._transport.is_closing():
            self._transport.write(data)
