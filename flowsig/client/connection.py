"""A connection to one platform's Service-UNI, for programs that wait for each reply."""

from __future__ import annotations

import os
import select
import socket
import ssl
import time
from collections.abc import Iterable

import msgspec

from flowsig.nslp import messages
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.uni import MAX_TIMEOUT_MS, Outcome, Reply, Request, SetupRequest
from flowsig.runtime.security import tls


class Connection:
    """Connects with the first request, and again whenever the platform has closed.

    What goes wrong comes back as a Reply: `refused` if the request had no effect, `unknown` if it
    may have had.
    """

    def __init__(self, address: str, port: int, credentials: tls.Credentials | None) -> None:
        self.address, self.port, self._credentials = address, port, credentials
        self._socket: socket.socket | None = None
        self._platform = ""

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def send_all(self, requests: Iterable[Request], in_flight: int = 32) -> list[Reply]:
        """Keeps several requests under way at once. The replies come in the requests' order."""
        if in_flight < 1:
            raise ValueError(f"in_flight must be 1 or more, not {in_flight}")
        named = [_with_id(request) for request in requests]
        replies: dict[str, Reply] = {}
        waiting: dict[str, float] = {}
        cause = ""
        try:
            self._exchange(named, in_flight, waiting, replies)
        except (OSError, DecodeError, tls.Untrusted) as error:
            self.close()
            where = f"{self.address} port {self.port}"
            if not waiting:
                cause = f"cannot reach {where}: {tls.explain(error)}"
            elif isinstance(error, TimeoutError):
                cause = f"no reply from {where} in time"
            else:
                cause = f"no reply from {where}: {tls.explain(error)}"
        except BaseException:
            # Ctrl-C may leave half a message on the stream.
            self.close()
            raise
        return [
            replies.get(each.id)
            or Reply(each.id, Outcome.UNKNOWN if each.id in waiting else Outcome.REFUSED, "", cause)
            for each in named
        ]

    def _exchange(
        self,
        requests: list[Request],
        in_flight: int,
        waiting: dict[str, float],
        replies: dict[str, Reply],
    ) -> None:
        stream = messages.Stream(messages.MAX_REPLY_BYTES)
        unsent = requests[::-1]
        while unsent or waiting:
            while unsent and len(waiting) < in_flight:
                self._write(unsent.pop(), waiting, replies)
            if not waiting:
                continue
            for reply in self._read(stream, min(waiting.values())):
                if not reply.id:
                    raise ConnectionError(reply.cause)
                if waiting.pop(reply.id, None) is not None:
                    replies[reply.id] = reply

    def _write(
        self, request: Request, waiting: dict[str, float], replies: dict[str, Reply]
    ) -> None:
        deadline = time.monotonic() + min(request.timeout_ms, MAX_TIMEOUT_MS) / 1000
        if not waiting and not self._is_open():
            self._connect(deadline)
        assert self._socket is not None
        if self._platform and isinstance(request, SetupRequest) and request.fpr.fpros:
            head = request.fpr.fpros[0].platform.name
            if head != self._platform:
                cause = f"the route's head is {head}, but {self.address} is {self._platform}"
                replies[request.id] = Reply(request.id, Outcome.REFUSED, self._platform, cause)
                return
        left = _time_left(deadline)
        data = messages.encode(msgspec.structs.replace(request, timeout_ms=int(left * 1000)))
        if len(data) > messages.MAX_REQUEST_BYTES:
            cause = f"the request has {len(data)} bytes; the limit is {messages.MAX_REQUEST_BYTES}"
            replies[request.id] = Reply(request.id, Outcome.REFUSED, cause=cause)
            return
        self._socket.settimeout(left)
        waiting[request.id] = deadline
        self._socket.sendall(data)

    def _read(self, stream: messages.Stream, deadline: float) -> list[Reply]:
        assert self._socket is not None
        self._socket.settimeout(_time_left(deadline))
        data = self._socket.recv(1 << 16)
        if not data:
            raise ConnectionError("it closed the connection")
        received = [messages.decode(each) for each in stream.feed(data)]
        return [each for each in received if isinstance(each, Reply)]

    def _is_open(self) -> bool:
        """With nothing under way, a socket that can be read has been closed by the platform."""
        if self._socket is None:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def _connect(self, deadline: float) -> None:
        self.close()
        self._dial(deadline)
        self._await_greeting(deadline)

    def _dial(self, deadline: float) -> None:
        self._socket = socket.create_connection((self.address, self.port), _time_left(deadline))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._credentials is not None:
            self._socket.settimeout(_time_left(deadline))
            self._socket = secured = self._credentials.client_context.wrap_socket(self._socket)
            self._platform = self._credentials.peer(secured.getpeercert()).name

    def _await_greeting(self, deadline: float) -> None:
        # Under TLS 1.3 our handshake ends before the platform has judged our certificate. Its
        # greeting says that it has, so a refusal is never mistaken for an unknown outcome.
        stream = messages.Stream(messages.MAX_REPLY_BYTES)
        greetings: list[Reply] = []
        try:
            while not greetings:
                greetings = self._read(stream, deadline)
        except (ConnectionError, ssl.SSLEOFError):
            raise ConnectionError(
                "it closed the connection; it wants a valid certificate of its own authority"
            ) from None
        if not greetings[0].ok:
            raise ConnectionError(greetings[0].cause)


def _with_id(request: Request) -> Request:
    return request if request.id else msgspec.structs.replace(request, id=os.urandom(16).hex())


def _time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left
