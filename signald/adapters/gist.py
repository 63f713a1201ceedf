"""signald's end of GIST's service API: NSLP messages to and from transportd."""

import asyncio
import logging
from collections.abc import Callable

from flowsig.gist import api
from flowsig.nslp import messages
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.model import Platform
from flowsig.nslp.wire import Object
from flowsig.runtime import ipc
from flowsig.runtime.settings import Settings

MAX_BATCH = 1 << 16
REGISTER_INTERVAL = 0.5
REGISTER_INTERVAL_WHILE_DOWN = 0.02

log = logging.getLogger(__name__)


class GistClient:
    """Sends and receives NSLP messages through transportd, and registers with it periodically."""

    def __init__(
        self,
        settings: Settings,
        receive: Callable[[Platform, Object], None],
        lose: Callable[[Platform, str], None],
    ) -> None:
        self._receive, self._lose = receive, lose
        self._loop = asyncio.get_running_loop()
        self._not_running = f"transportd is not running on {settings.platform_id}"
        self._batches: dict[Platform, bytearray] = {}
        self._last_message: Object | None = None
        self._last_data = b""
        self.registered = asyncio.Event()
        path = settings.transport_socket
        self._socket = ipc.Client(path, self._take, greeting=ipc.token_for(path))
        self._register()

    def send(self, to: Platform, message: Object) -> None:
        """Queues a message. All for one peer in this turn of the loop go as one payload."""
        # A head sends one Prepare to each platform in turn.
        if message is not self._last_message:
            self._last_message, self._last_data = message, messages.encode(message)
        data = self._last_data
        if not self._batches:
            self._loop.call_soon(self._send_batches)
        batch = self._batches.setdefault(to, bytearray())
        if len(batch) + len(data) > MAX_BATCH:
            self._send(to, bytes(batch))
            batch.clear()
        batch += data

    def _send_batches(self) -> None:
        batches, self._batches = self._batches, {}
        for to, batch in batches.items():
            self._send(to, bytes(batch))
        self._socket.flush()

    def _send(self, to: Platform, data: bytes) -> None:
        peer = api.Peer(to.name, to.address, to.port)
        if data and not self._socket.send(api.encode(api.SendMessage(peer, data))):
            self._loop.call_soon(self._lose, to, self._not_running)

    def close(self) -> None:
        self._timer.cancel()
        self._socket.close()

    def _register(self) -> None:
        is_up = self._socket.send(api.encode(api.Register()))
        delay = REGISTER_INTERVAL if is_up else REGISTER_INTERVAL_WHILE_DOWN
        self._timer = self._loop.call_later(delay, self._register)

    def _take(self, frame: bytes) -> None:
        message = api.decode(frame)
        if isinstance(message, api.RecvMessage):
            self._take_payload(_platform(message.peer), message.data)
        elif isinstance(message, api.NetworkNotification):
            if not message.up:
                self._lose(_platform(message.peer), message.cause)
        else:
            self.registered.set()

    def _take_payload(self, sender: Platform, payload: bytes) -> None:
        try:
            parts = messages.Stream(api.MAX_PAYLOAD).feed(payload)
        except DecodeError as error:
            log.debug("a payload from %s is dropped: %s", sender.name, error)
            return
        for part in parts:
            try:
                message = messages.decode(part)
            except DecodeError as error:
                log.debug("a message from %s is dropped: %s", sender.name, error)
            else:
                self._receive(sender, message)


def _platform(peer: api.Peer) -> Platform:
    return Platform(peer.name, peer.address, peer.port)
