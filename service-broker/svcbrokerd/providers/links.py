"""Standing TLS connections between brokers, each checked against one provider's authority."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import re
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from flowsig.runtime.errors import StartError
from flowsig.runtime.rate_limit import TokenBucket
from flowsig.runtime.security import tls
from flowsig.runtime.server import Acceptor, family_of, handshake, on_port
from flowsig.runtime.settings import PeerSection, Settings
from svcbrokerd.domain import Infeasible
from svcbrokerd.providers import messages
from svcbrokerd.providers.messages import Refused, Reply, Request

MAGIC = b"FSAS\x01"
"""Ahead of TLS, with the caller's name: it says which one authority to check the caller by."""
PATIENCE = 5.0
MAX_HANDSHAKES = 8
"""From one address."""
MAX_STRANGERS = 512
MAX_LINKS = 32
MAX_REQUESTS = 256
"""These two are for each peer, at a time."""

_SECRET = re.compile('("secret":")[0-9a-f]*')

log = logging.getLogger(__name__)

_Reply = TypeVar("_Reply", bound=Reply)


class Unreachable(Infeasible):
    def __init__(self, peer: str, cause: str) -> None:
        super().__init__("provider", f"cannot reach the broker of {peer}: {cause}")


class _Peer:
    def __init__(self, name: str, section: PeerSection, own: Settings) -> None:
        self.name, self.section = name, section
        _, certificate, key, _ = tls.files_of(own, platform=True)
        files = {"authority": section.authority, "revoked": section.revoked}
        signald = replace(own.signald, certificate=certificate, key=key, **files)
        self.credentials = tls.Credentials(replace(own, signald=signald), platform=True)
        self.addresses = list(section.addresses)
        self.links: set[_Link] = set()
        self.dialled: dict[str, _Link] = {}
        self.dialling: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.bucket, self.at_work = TokenBucket(), 0

    def check(self, link: _Link) -> None:
        self.credentials.expect(link.certificate, tls.Role.BROKER, self.name)


class _Link(asyncio.Protocol):
    """Requests go one way on it, from the side that dialled."""

    def __init__(self, links: Links, peer: _Peer, address: str = "") -> None:
        self._links, self.peer, self.address = links, peer, address
        self._buffer, self._numbers = bytearray(), itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Reply | None]] = {}
        self.is_open, self.cause = False, "it closed the connection"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self.certificate = transport.get_extra_info("peercert")
        self.is_open = True
        self.peer.links.add(self)
        self.check()
        if len(self.peer.links) > MAX_LINKS and not self.address:
            self.close("it has too many connections")

    def check(self) -> None:
        try:
            self.peer.check(self)
        except tls.Untrusted as error:
            self.close(str(error))

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self.peer.links.discard(self)
        for future in self._waiting.values():
            if not future.done():
                future.set_result(None)

    def close(self, cause: str = "") -> None:
        if self.is_open and cause:
            log.warning("the connection with %s is closed: %s", self.peer.name, cause)
            self.cause = cause
        self.is_open = False
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while self.is_open and len(buffer) >= 4:
            end = 4 + int.from_bytes(buffer[:4])
            if end > 4 + messages.MAX_MESSAGE_BYTES:
                return self.close("it sent too large a message")
            if len(buffer) < end:
                return None
            frame, buffer[:end] = bytes(buffer[4:end]), b""
            try:
                self._receive(messages.ENVELOPES.decode(frame))
            except messages.UNREADABLE:
                self.close("it sent what is no message of the Inter-AS NNI")
        return None

    def _receive(self, envelope: messages.Envelope) -> None:
        is_known = envelope.version == messages.VERSION
        if not self.address:
            try:
                request = messages.REQUESTS.decode(envelope.body) if is_known else None
            except messages.UNREADABLE:
                return self.send(envelope.id, Refused("message"))
            if request is None:
                return self.send(envelope.id, Refused("version"))
            self._links.take(self, envelope.id, request)
        elif (future := self._waiting.get(envelope.id)) and not future.done():
            reply = messages.REPLIES.decode(envelope.body) if is_known else Refused("version")
            future.set_result(reply)
        return None

    def send(self, number: int, body: Request | Reply) -> None:
        if not self.is_open or not (number or self.address):
            return
        data = messages.encode(number, body)
        if len(data) > messages.MAX_MESSAGE_BYTES:
            raise Infeasible("message", f"a message to {self.peer.name} would be too large")
        if self._links.is_traced:
            log.info("to %s: %s", self.peer.name, _SECRET.sub(r"\1hidden", data.decode()))
        self._transport.write(len(data).to_bytes(4) + data)
        if self._transport.get_write_buffer_size() > 4 * messages.MAX_MESSAGE_BYTES:
            self.close("it does not read")

    async def ask(self, request: Request) -> Reply | None:
        number = next(self._numbers)
        future: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self._waiting[number] = future
        try:
            self.send(number, request)
            return await future
        finally:
            del self._waiting[number]


class Links:
    def __init__(self, own: Settings, answer: Callable[[str, Request], Awaitable[Reply]]) -> None:
        self._section, self._answer = own.svcbrokerd, answer
        self.is_traced = own.svcbrokerd.inter_as_trace
        self._peers = {name: _Peer(name, section, own) for name, section in own.peers.items()}
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """It ends with the links at the latest."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def call(
        self, peer: str, request: Request, kind: type[_Reply], seconds: float = PATIENCE
    ) -> _Reply:
        """Raises Infeasible with the peer's constraint, or Unreachable."""
        link = await self._link(peer)
        try:
            async with asyncio.timeout(seconds):
                reply = await link.ask(request)
        except TimeoutError:
            # The next call then tries another of its brokers.
            link.close(f"no answer within {seconds:g} s")
            addresses = link.peer.addresses
            addresses.sort(key=lambda each: each == link.address)
            reply = None
        if reply is None:
            raise Unreachable(peer, link.cause)
        if isinstance(reply, Refused):
            raise Infeasible(reply.constraint, f"{peer} refuses: {reply.constraint}")
        if not isinstance(reply, kind):
            raise Unreachable(peer, "its answer does not fit the question")
        return reply

    async def tell(self, peer: str, address: str, request: Request) -> None:
        """To one broker of the peer, with no reply."""
        (await self._link(peer, address)).send(0, request)

    async def address_of(self, peer: str) -> str:
        """Of the broker that `call` reaches."""
        return (await self._link(peer)).address

    async def _link(self, name: str, wanted: str = "") -> _Link:
        peer, cause = self._peers.get(name), "there is no [peer] section for it"
        if peer is None:
            raise Unreachable(name, cause)
        for address in [wanted] if wanted in peer.addresses else list(peer.addresses):
            try:
                async with asyncio.timeout(PATIENCE), peer.dialling[address]:
                    link = peer.dialled.get(address)
                    if link is None or not link.is_open:
                        link = peer.dialled[address] = await self._dial(peer, address)
                if link.is_open:
                    return link
                cause = link.cause
            except OSError as error:
                cause = tls.explain(error)
            peer.addresses.sort(key=address.__eq__)
        raise Unreachable(name, cause)

    async def _dial(self, peer: _Peer, address: str) -> _Link:
        loop, name = asyncio.get_running_loop(), self._section.provider.encode()
        connection = socket.socket(family_of(address))
        try:
            _tune(connection)
            if family_of(address) == family_of(self._section.inter_as_address):
                # Else the kernel might choose an inner address.
                connection.bind((self._section.inter_as_address, 0))
            await loop.sock_connect(connection, (address, peer.section.port))
            await loop.sock_sendall(connection, MAGIC + bytes([len(name)]) + name)
        except BaseException:
            connection.close()
            raise
        _, link = await loop.create_connection(
            lambda: _Link(self, peer, address),
            sock=connection,
            ssl=peer.credentials.client_context,
            server_hostname="",
        )
        return link

    async def listen(self) -> None:
        """Until it is cancelled. Then all connections close."""
        address, port = self._section.inter_as_address, self._section.inter_as_port
        report = partial(log.warning, "the Inter-AS NNI turns %s away: %s")
        acceptor = Acceptor(self._admit, report, limit=MAX_STRANGERS, per_address=MAX_HANDSHAKES)
        acceptor.listen(on_port(address, port, backlog=128))
        try:
            await asyncio.Future()
        finally:
            acceptor.close()
            for task in self._tasks:
                task.cancel()
            for link in self._all():
                link.close()

    async def _admit(self, connection: socket.socket, _address: str) -> None:
        """Returns after the handshake. From then on the link counts against its peer's limits."""
        async with asyncio.timeout(PATIENCE):
            peer = await self._caller(connection)
            await handshake(connection, _Link(self, peer), peer.credentials)

    async def _caller(self, connection: socket.socket) -> _Peer:
        try:
            _tune(connection)
            start = await _read(connection, len(MAGIC) + 1)
            if start[:-1] != MAGIC:
                raise ConnectionError("it does not speak this version of the protocol")
            name = (await _read(connection, start[-1])).decode(errors="replace")
            if name not in self._peers:
                raise ConnectionError(f"there is no [peer] section for {name!r}")
        except BaseException:
            connection.close()
            raise
        return self._peers[name]

    def take(self, link: _Link, number: int, request: Request) -> None:
        peer = link.peer
        if peer.at_work >= MAX_REQUESTS or not peer.bucket.take(peer.section.request_rate):
            link.send(number, Refused("busy"))
        else:
            peer.at_work += 1
            self.start(self._serve(link, number, request))

    async def _serve(self, link: _Link, number: int, request: Request) -> None:
        name, what = link.peer.name, type(request).__name__.lower()
        try:
            reply = await self._answer(name, request)
        except Infeasible as error:
            log.info("the %s of %s is refused: %r", what, name, str(error))
            reply = Refused(error.constraint)
        except Exception:
            log.exception("the %s of %s has failed", what, name)
            reply = Refused("provider")
        finally:
            link.peer.at_work -= 1
        link.send(number, reply)

    def _all(self) -> list[_Link]:
        return [link for peer in self._peers.values() for link in peer.links]

    def refresh(self) -> None:
        """Reads changed certificates, and closes the connections that are no longer trusted."""
        for peer in self._peers.values():
            try:
                peer.credentials.refresh()
            except StartError as error:
                log.error("the old certificates stay in force for %s: %s", peer.name, error)
        for link in self._all():
            link.check()


def _tune(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("NODELAY", 1), ("KEEPIDLE", 10), ("KEEPINTVL", 2), ("KEEPCNT", 5)):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{option}"), value)


async def _read(connection: socket.socket, size: int) -> bytes:
    """No byte more: what follows is for TLS."""
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionError("it closed the connection")
        data += more
    return data
