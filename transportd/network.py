"""Runs a GIST node on real sockets and the real clock."""

import asyncio
import logging
import socket
from collections.abc import Callable
from math import inf
from random import SystemRandom
from time import monotonic

from flowsig.gist import events
from flowsig.gist.api import MAX_PAYLOAD, NetworkNotification, Peer, RecvMessage
from flowsig.gist.association import Certificate
from flowsig.gist.config import Config
from flowsig.gist.node import GistNode
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import tls
from flowsig.runtime.server import family_of
from transportd.datagrams import DatagramPort
from transportd.sockets import Endpoint, explain
from transportd.stream import MAX_UNSENT, Stream

MAX_UNSENT_IN_ALL = 16 * MAX_PAYLOAD
_MAX_LOGGED_PER_CHECK = 20

log = logging.getLogger(__name__)


class Network:
    """Feeds what the sockets receive to a `GistNode`, and carries out its events."""

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        credentials: tls.Credentials | None,
        deliver: Callable[[RecvMessage | NetworkNotification], None],
    ) -> None:
        try:
            config = Config(name, endpoint.port, secure=credentials is not None)
        except ValueError as error:
            raise StartError(f"platform-id: {error}") from None
        self._node = GistNode(config, SystemRandom(), endpoint.source_for)
        self._endpoint = endpoint
        self._credentials = credentials
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._ports: dict[socket.AddressFamily, DatagramPort] = {}
        self._servers: list[asyncio.Server] = []
        self._streams: dict[int, Stream] = {}
        self._backed_up: set[Stream] = set()
        self._opening: dict[int, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._acting = False
        self._logged = 0

    @property
    def connections(self) -> int:
        return len(self._streams)

    async def listen(self) -> None:
        for bound in self._endpoint.bind(socket.SOCK_STREAM):
            server = await self._loop.create_server(
                lambda: Stream(self, self._credentials), sock=bound, backlog=1024
            )
            self._servers.append(server)
        for bound in self._endpoint.bind(socket.SOCK_DGRAM):
            self._ports[bound.family] = DatagramPort(bound, self._datagram, self._unreachable)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for port in self._ports.values():
            port.close()
        self._ports.clear()
        self.refuse("its transportd is stopping")

    def send(self, peer: Peer, data: bytes) -> None:
        self._node.send(monotonic(), peer, data)
        self._act()

    def refuse(self, cause: str) -> None:
        self._node.refuse(monotonic(), cause)
        self._act()

    def resume(self) -> None:
        self._node.resume()

    def check_trust(self) -> None:
        """Closes connections whose certificate is revoked or expired. Call it twice a second."""
        self._logged = 0
        if self._credentials is None:
            return
        tls.follow_files(self._credentials)
        for stream in list(self._streams.values()):
            try:
                if stream.identity is not None:
                    self._credentials.check(stream.identity)
            except tls.Untrusted as error:
                self.stream_lost(stream, str(error))

    # From the sockets to the node

    def stream_accepted(self, stream: Stream) -> None:
        stream.number = self._node.accept(monotonic(), stream.address)
        self._streams[stream.number] = stream
        self._act()

    def stream_ready(self, stream: Stream) -> None:
        certificate = None
        if (identity := stream.identity) is not None:
            platform = identity.name if identity.role is tls.Role.PLATFORM else None
            certificate = Certificate(platform, str(identity))
        self._node.connected(monotonic(), stream.number, certificate)
        self._act()

    def stream_data(self, stream: Stream, data: bytes) -> None:
        self._node.data_received(monotonic(), stream.number, data)
        self._act()

    def stream_lost(self, stream: Stream, cause: str) -> None:
        self._node.closed(monotonic(), stream.number, cause)
        self._act()

    def _datagram(self, data: bytes, address: str, port: int) -> None:
        self._node.datagram_received(monotonic(), data, address, port)
        self._act()

    def _unreachable(self, address: str, port: int, cause: str) -> None:
        self._node.unreachable(monotonic(), address, port, cause)
        self._act()

    def _tick(self) -> None:
        self._timer_at = inf
        self._node.tick(monotonic())
        self._act()

    # From the node to the sockets

    def _act(self) -> None:
        if self._acting:  # an event has led back here; the loop below takes what it added
            return
        self._acting = True
        try:
            while batch := self._node.take_events():
                for event in batch:
                    self._perform(event)
        finally:
            self._acting = False
            if self._node.deadline < self._timer_at:
                if self._timer is not None:
                    self._timer.cancel()
                self._timer_at = self._node.deadline
                self._timer = self._loop.call_later(self._timer_at - monotonic(), self._tick)

    def _perform(self, event: events.Event) -> None:
        match event:
            case events.Write():
                self._write(self._streams[event.connection], event.data)
            case RecvMessage():
                self._deliver(event)
            case NetworkNotification(peer, up, cause):
                state = "is reached" if up else f"is not reached: {cause}"
                self._log(f"{peer.name} ({peer.address} port {peer.port}) {state}")
                self._deliver(event)
            case events.SendDatagram(address, port, data):
                sender = self._ports.get(family_of(address))
                if sender and (cause := sender.send(data, address, port)):
                    self._unreachable(address, port, cause)
            case events.Connect():
                stream = Stream(self, self._credentials, event.connection)
                self._streams[stream.number] = stream
                self._opening[stream.number] = self._loop.create_task(self._open(stream, event))
            case events.Close(connection, cause):
                stream = self._streams.pop(connection)
                self._backed_up.discard(stream)
                if opening := self._opening.pop(connection, None):
                    opening.cancel()
                stream.close()
                if stream.address:
                    self._log(f"a connection with {stream.address} ends: {cause}")

    def _write(self, stream: Stream, data: bytes) -> None:
        """Writes to a stream, and drops the slowest peer if too much is waiting to be sent."""
        stream.write(data)
        if stream.unsent < 65536:
            return
        self._backed_up = {stream, *(each for each in self._backed_up if each.unsent)}
        slowest = max(self._backed_up, key=lambda each: each.unsent)
        in_all = sum(each.unsent for each in self._backed_up)
        if slowest.unsent > MAX_UNSENT or in_all > MAX_UNSENT_IN_ALL:
            self.stream_lost(slowest, f"it is too slow: {slowest.unsent >> 20} MiB wait for it")

    async def _open(self, stream: Stream, target: events.Connect) -> None:
        try:
            source = self._endpoint.source_for(target.address), 0
            await self._loop.create_connection(
                lambda: stream, target.address, target.port, local_addr=source
            )
        except (OSError, ValueError) as error:
            cause = explain(error.errno) if isinstance(error, OSError) else error
            self.stream_lost(stream, f"TCP port {target.port}: {cause}")
        self._opening.pop(stream.number, None)

    def _log(self, text: str) -> None:
        """Logs at a limited rate, since strangers can cause these lines and could fill the disk."""
        self._logged += 1
        if self._logged <= _MAX_LOGGED_PER_CHECK:
            log.info("%s", text)
