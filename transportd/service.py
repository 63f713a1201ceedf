"""Serves GIST's API to signald, and tells the other platforms when signald is gone."""

import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from time import monotonic

from flowsig.gist import api
from flowsig.runtime import ipc, metrics
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings
from transportd.network import Network
from transportd.sockets import Endpoint

SILENCE_TIME = 3.0
"""signald registers twice a second; after this many seconds of silence it counts as gone."""
MAX_UNANSWERED = 32 * api.MAX_PAYLOAD
"""A signald that is sent this many bytes without saying anything counts as stuck."""
_FRAME_COST = 128
_NOT_RUNNING = "its signald is not running"

log = logging.getLogger(__name__)


class GistService:
    """Passes messages between signald's local socket and the network."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        endpoint = Endpoint(settings.signald.sigmgr_api_addr, settings.signald.sigmgr_api_port)
        credentials = tls.for_daemon(settings)
        self._network = Network(settings.platform_id, endpoint, credentials, self._deliver)
        self._token = ipc.token_for(settings.transport_socket)
        self._registered = api.encode(api.Registered(secrets.token_hex(8)))
        self._signald: ipc.Link | None = None
        self._gone = False
        self._early: list[bytes] = []
        """Messages that arrived after this daemon started and before signald first registered."""
        self._unanswered = 0
        self._payloads, self._bytes, self._failures = Counter[str](), Counter[str](), 0
        self._heard_at = self._checked_at = monotonic()

    async def start(self) -> None:
        # The ports come first: if another transportd has them, its socket must not be replaced.
        await self._network.listen()
        settings = self._settings
        self._server = ipc.Server(settings.transport_socket, settings.sigmgr.user, self._received)

    def close(self) -> None:
        self._network.close()
        self._server.close()

    def check(self) -> None:
        """Checks the certificates, and that signald is still there. Call it twice a second."""
        self._network.check_trust()
        now = monotonic()
        if now - self._checked_at > SILENCE_TIME / 2:
            self._heard_at = now  # it is this daemon that was held up
        self._checked_at = now
        if now - self._heard_at > SILENCE_TIME and not self._gone:
            present = self._signald and self._signald.is_open
            self._lose_signald("its signald does not answer" if present else _NOT_RUNNING)

    def _received(self, link: ipc.Link, frame: bytes) -> None:
        if link is not self._signald:
            if secrets.compare_digest(frame, self._token):
                self._find_signald(link)
            else:
                link.close()
            return
        try:
            message = api.decode(frame)
        except api.ApiError as error:
            log.warning("from signald: %s", error)
            return
        self._heard_at, self._unanswered = monotonic(), 0
        if self._gone:
            self._find_signald(link)
        if isinstance(message, api.SendMessage):
            self._network.send(message.peer, message.data)
            self._count("sent", message.data)
        elif isinstance(message, api.Register):
            link.send(self._registered)
        else:
            log.warning("from signald: %s is not a request", type(message).__name__)

    def _deliver(self, message: api.RecvMessage | api.NetworkNotification) -> None:
        frame = api.encode(message)
        self._unanswered += len(frame) + _FRAME_COST
        if self._unanswered > MAX_UNANSWERED:
            self._lose_signald("its signald does not keep up")
        if not self._signald:
            self._early.append(frame)
        elif not self._signald.send(frame):
            self._lose_signald(_NOT_RUNNING)
        if isinstance(message, api.RecvMessage):
            self._count("received", message.data)
        elif not message.up:
            self._failures += 1

    def _count(self, direction: str, payload: bytes) -> None:
        self._payloads[direction] += 1
        self._bytes[direction] += len(payload)

    def samples(self) -> Iterator[metrics.Sample]:
        me = self._settings.platform_id
        yield metrics.CONNECTIONS.of(self._network.connections, me)
        yield metrics.GIST_FAILURES.of(self._failures, me)
        for direction in ("sent", "received"):
            yield metrics.PAYLOADS.of(self._payloads[direction], me, direction)
            yield metrics.PAYLOAD_BYTES.of(self._bytes[direction], me, direction)

    def _find_signald(self, link: ipc.Link) -> None:
        log.info("signald is here")
        self._signald, self._gone = link, False
        self._network.resume()
        for frame in self._early:
            link.send(frame)
        self._early.clear()

    def _lose_signald(self, cause: str) -> None:
        if not self._gone:
            log.warning("other platforms are now told: %s", cause)
            self._gone = True
            self._early.clear()
            self._network.refuse(cause)
