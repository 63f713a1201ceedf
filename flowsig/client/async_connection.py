"""A connection to one platform's Service-UNI, for a daemon with many requests under way."""

from __future__ import annotations

import asyncio

from flowsig.client import protocol
from flowsig.nslp.uni import Reply, Request
from flowsig.runtime import streams
from flowsig.runtime.security import tls

CONNECT_SECONDS = 3.0
_READ_SIZE = 1 << 18


class AsyncConnection:
    """Works like `Connection`, but in the caller's event loop, and checks the platform's name."""

    def __init__(
        self, platform: str, address: str, port: int, credentials: tls.Credentials | None
    ) -> None:
        self._platform, self._target, self._credentials = platform, (address, port), credentials
        self._connecting = asyncio.Lock()
        self._link: _Link | None = None

    async def send(self, request: Request) -> Reply:
        """Returns the platform's reply. A failure is a reply too, which names no platform."""
        request, link = protocol.with_id(request), None
        if isinstance(data := protocol.encoded(request), Reply):
            return data
        try:
            link = await self._connected()
            async with asyncio.timeout(request.timeout_ms / 1000):
                return await link.exchange(request.id, data)
        except protocol.FAILURES as error:
            if link is not None:
                link.writer.transport.abort()
            return protocol.failure(request.id, self._platform, error, was_sent=link is not None)

    def close(self) -> None:
        """Closes the connection. Requests that are under way get an unknown outcome."""
        if self._link is not None:
            self._link.writer.transport.abort()

    async def _connected(self) -> _Link:
        async with asyncio.timeout(CONNECT_SECONDS), self._connecting:
            if self._link is None or self._link.writer.is_closing():
                replies, peer = protocol.ReplyReader(), (tls.Role.PLATFORM, self._platform)
                async with streams.connecting(*self._target, self._credentials, *peer) as ends:
                    while not replies.is_greeted:
                        list(replies.feed(await ends[0].read(_READ_SIZE)))
                self._link = _Link(*ends, replies)
            return self._link


class _Link:
    """An open connection, with a task that hands each reply to the request that waits for it."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        replies: protocol.ReplyReader,
    ) -> None:
        self.writer = writer
        self._waiting: dict[str, asyncio.Future[Reply]] = {}
        self._reading = asyncio.create_task(self._read(reader, replies))

    async def exchange(self, request_id: str, data: bytes) -> Reply:
        self.writer.write(data)
        self._waiting[request_id] = asyncio.get_running_loop().create_future()
        return await self._waiting[request_id]

    async def _read(self, reader: asyncio.StreamReader, replies: protocol.ReplyReader) -> None:
        try:
            while True:
                for reply in replies.feed(await reader.read(_READ_SIZE)):
                    if (future := self._waiting.pop(reply.id, None)) and not future.done():
                        future.set_result(reply)
        except protocol.FAILURES as error:
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            self.writer.transport.abort()
