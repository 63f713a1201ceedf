"""A connection to one platform's Service-UNI, for programs that wait for each reply."""

import select
import socket
import ssl
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from flowsig.client import protocol
from flowsig.nslp.uni import MAX_TIMEOUT_MS, Outcome, Reply, Request, SetupRequest
from flowsig.runtime.security import tls

Target = tuple[str, int]
"""The address and port of a server."""


class Connection:
    """Connects at the first request, and again whenever the platform has closed the connection.

    A failure comes back as a Reply: `refused` if the request had no effect, and `unknown` if it
    may have had one.
    """

    def __init__(self, address: str, port: int, credentials: tls.Credentials | None) -> None:
        self.address, self.port, self._credentials = address, port, credentials
        self._socket: socket.socket | None = None
        self._platform = ""
        self._replies = protocol.ReplyReader()

    @property
    def platform(self) -> str:
        """The id of the platform that has last answered, or ""."""
        return self._platform or self._replies.platform

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def send_all(self, requests: Iterable[Request], in_flight: int = 32) -> list[Reply]:
        """Keeps several requests under way at once. The replies come in the requests' order."""
        if in_flight < 1:
            raise ValueError(f"in_flight must be 1 or more, not {in_flight}")
        named = [protocol.with_id(request) for request in requests]
        replies: dict[str, Reply] = {}
        waiting: dict[str, float] = {}
        try:
            self._exchange(named, in_flight, waiting, replies)
        except protocol.FAILURES as error:
            self.close()
            where = f"{self.address} port {self.port}"
            for each in (each.id for each in named if each.id not in replies):
                failed = protocol.failure(each, where, error, was_sent=bool(waiting))
                is_unsent = each not in waiting
                replies[each] = replace(failed, outcome=Outcome.REFUSED) if is_unsent else failed
        except BaseException:
            # Ctrl-C may leave half a message on the stream.
            self.close()
            raise
        return [replies[each.id] for each in named]

    def _exchange(
        self,
        requests: list[Request],
        in_flight: int,
        waiting: dict[str, float],
        replies: dict[str, Reply],
    ) -> None:
        unsent = requests[::-1]
        while unsent or waiting:
            while unsent and len(waiting) < in_flight:
                self._write(unsent.pop(), waiting, replies)
            if not waiting:
                continue
            for reply in self._read(min(waiting.values())):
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
            head, *replicas = (each.name for each in request.fpr.heads)
            if self._platform not in (head, *replicas):
                cause = f"the route's head is {head}, but {self.address} is {self._platform}"
                replies[request.id] = Reply(request.id, Outcome.REFUSED, self._platform, cause)
                return
        left = time_left(deadline)
        data = protocol.encoded(replace(request, timeout_ms=int(left * 1000)))
        if isinstance(data, Reply):
            replies[request.id] = data
            return
        self._socket.settimeout(left)
        waiting[request.id] = deadline
        self._socket.sendall(data)

    def _read(self, deadline: float) -> Iterator[Reply]:
        assert self._socket is not None
        self._socket.settimeout(time_left(deadline))
        try:
            data = self._socket.recv(1 << 16)
        except (ConnectionError, ssl.SSLEOFError):
            data = b""
        return self._replies.feed(data)

    def _is_open(self) -> bool:
        """If no request is under way, a readable socket is one that the platform has closed."""
        if self._socket is None:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def _connect(self, deadline: float) -> None:
        self.close()
        self._socket = connect((self.address, self.port), self._credentials, deadline)
        self._replies = protocol.ReplyReader()
        if self._credentials is not None and isinstance(self._socket, ssl.SSLSocket):
            self._platform = self._credentials.peer(self._socket.getpeercert()).name
        while not self._replies.is_greeted:
            list(self._read(deadline))


def connect(target: Target, credentials: tls.Credentials | None, deadline: float) -> socket.socket:
    """Opens a TCP connection, with TLS if there are credentials. Raises OSError."""
    plain = socket.create_connection(target, time_left(deadline))
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.settimeout(max(deadline - time.monotonic(), 0.001))
    return credentials.client_context.wrap_socket(plain) if credentials else plain


def time_left(deadline: float) -> float:
    """Returns the seconds until a deadline of the monotonic clock, or raises TimeoutError."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left
