"""The client's side of the Service-UNI, with no I/O. The blocking and asyncio clients share it."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from flowsig.nslp import messages
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.uni import Outcome, Reply, Request
from flowsig.runtime.security import tls

FAILURES = (OSError, DecodeError, tls.Untrusted)
"""The errors that end a connection. A client turns them into a reply, with `failure`."""


class ReplyReader:
    """Turns the bytes of one connection into replies.

    A platform first sends a greeting, which is a reply with no id. Under TLS 1.3 the client's
    handshake ends before the platform has judged its certificate, so a client sends nothing until
    it is greeted. A rejected certificate is then never mistaken for an unknown outcome.
    """

    def __init__(self) -> None:
        self.is_greeted, self.platform = False, ""
        self._stream = messages.Stream(messages.MAX_REPLY_BYTES)

    def feed(self, data: bytes) -> Iterator[Reply]:
        """Yields the replies that `data` completes. Empty data are the end of the connection.

        Raises ConnectionError if the platform ends the connection, and DecodeError.
        """
        if not data:
            hint = "" if self.is_greeted else "; it wants a valid certificate of its own authority"
            raise ConnectionError(f"it closed the connection{hint}")
        for reply in map(messages.decode, self._stream.feed(data)):
            if not isinstance(reply, Reply):
                continue
            if reply.id:
                yield reply
            elif reply.ok and not self.is_greeted:
                self.is_greeted, self.platform = True, reply.platform
            else:
                raise ConnectionError(reply.cause)


def with_id(request: Request) -> Request:
    """Gives the request a random id, unless it has one."""
    return request if request.id else replace(request, id=os.urandom(16).hex())


def encoded(request: Request) -> bytes | Reply:
    """Returns the bytes to send, or a refusal if they are more than a platform takes."""
    data = messages.encode(request)
    if len(data) <= messages.MAX_REQUEST_BYTES:
        return data
    cause = f"the request has {len(data)} bytes; the limit is {messages.MAX_REQUEST_BYTES}"
    return Reply(request.id, Outcome.REFUSED, cause=cause)


def failure(request_id: str, where: str, error: Exception, *, was_sent: bool) -> Reply:
    """Returns the reply for a request whose connection failed. It names no platform."""
    if not was_sent:
        return Reply(request_id, Outcome.REFUSED, "", f"cannot reach {where}: {tls.explain(error)}")
    reason = " in time" if isinstance(error, TimeoutError) else f": {tls.explain(error)}"
    return Reply(request_id, Outcome.UNKNOWN, "", f"no reply from {where}{reason}")
