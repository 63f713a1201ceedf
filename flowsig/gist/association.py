"""One messaging association, from its first Query to its end, and the one session on it."""

from collections.abc import Iterator
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from flowsig.gist import messages, pieces
from flowsig.gist.api import Peer
from flowsig.gist.errors import Fault, GistError
from flowsig.gist.events import Write
from flowsig.gist.handshake import Session
from flowsig.gist.messages import Kind, Message
from flowsig.gist.objects import Mri

NO_PEER = Peer("", "", 0)
_NO_SESSION = Session(b"", Mri("", "", 0, 0))


class Certificate(NamedTuple):
    """What TLS has verified about the other end."""

    platform: str | None
    """The platform's name, or None if the certificate is not a platform's."""
    holder: str
    """Whose it is, in words for an error message, such as "tenant acme"."""


class State(Enum):
    QUERYING = auto()
    CONNECTING = auto()
    ACCEPTED = auto()
    """The TLS handshake or the Confirm is still to come."""
    ESTABLISHED = auto()
    CLOSED = auto()


class Association:
    """A connection to a peer, with its session, its timers and its partly received data."""

    def __init__(self, connection: int, state: State, expires: float) -> None:
        self.connection = connection
        self.state = state
        self.querier = state is State.QUERYING
        self.peer = NO_PEER
        self.session = _NO_SESSION
        self.certificate: Certificate | None = None
        self.response: Message | None = None

        self.expires = expires
        """When the handshake times out or, once established, when the routing state does."""
        self.query: Message | None = None
        """The Query that waits for its Response."""
        self.query_at = inf
        self.query_interval = 0.0
        self.heard_at = inf
        self.sent_at = inf
        self.hello_interval = inf

        self.reassembler = pieces.Reassembler()
        self._unread = b""
        self._outgoing = self._incoming = _NO_SESSION.mri

    @property
    def own_end(self) -> tuple[str, int | None]:
        mri = self.session.mri
        if self.querier:
            return mri.source, mri.source_port
        return mri.destination, mri.destination_port

    def establish(self, now: float, validity_time: float, peer_hold_time: float) -> None:
        self.state = State.ESTABLISHED
        self.response = None
        self.expires = now + validity_time
        self.heard_at = self.sent_at = now
        self.hello_interval = peer_hold_time / 3
        down, up = self.session.mri, self.session.mri.inverted()
        self._outgoing, self._incoming = (down, up) if self.querier else (up, down)

    def read(self, now: float, data: bytes) -> Iterator[bytes]:
        """Yields the messages that `data` completes, undecoded."""
        if self.state is State.ESTABLISHED:
            self.heard_at = now
        stream, start = self._unread + data, 0
        while (size := messages.size_at(stream, start)) and start + size <= len(stream):
            yield stream[start : start + size]
            start += size
        self._unread = stream[start:]

    def check_session(self, message: Message) -> None:
        if message.session != self.session.id or message.mri != self._incoming:
            raise GistError(Fault.INCORRECTLY_DELIVERED_MESSAGE)

    def write(self, now: float, message: Message) -> Write:
        self.sent_at = now
        return Write(self.connection, messages.encode(message))

    def write_payload(self, now: float, nslp_id: int, payload: pieces.Payload) -> Write:
        self.sent_at = now
        mri, session = self._outgoing, self.session.id
        encoded = [
            messages.encode(Message(Kind.DATA, nslp_id, mri=mri, session=session, data=piece))
            for piece in pieces.split(payload)
        ]
        return Write(self.connection, b"".join(encoded))
