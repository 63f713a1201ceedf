"""HTTP/1.1 on asyncio streams, for the metrics exporter and the client of etcd.

h11 parses and writes the protocol. A complete framework would add a third of a second and 15 MB to
each daemon that loads it.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

import h11

_Head = TypeVar("_Head", h11.Request, h11.Response)

MAX_HEAD_BYTES = 8192


class HttpConnection:
    """Either end of one connection. Reading raises OSError if the peer closes it or errs."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_server: bool
    ) -> None:
        self._reader, self.writer = reader, writer
        self._state = h11.Connection(h11.SERVER if is_server else h11.CLIENT, MAX_HEAD_BYTES)

    def send(self, head: h11.Request | h11.Response, body: bytes) -> None:
        """Writes a whole message. `head` must state the body's Content-Length."""
        events = head, h11.Data(body), h11.EndOfMessage()
        self.writer.write(b"".join(self._state.send(each) or b"" for each in events))

    async def head(self, kind: type[_Head]) -> _Head:
        """Reads a message up to the end of its headers."""
        while not isinstance(event := await self._next_event(MAX_HEAD_BYTES), kind):
            pass
        return event

    async def body(self) -> AsyncIterator[bytes]:
        """Yields the rest of that message as it arrives."""
        while isinstance(event := await self._next_event(1 << 18), h11.Data):
            yield event.data

    def reuse(self) -> bool:
        """Prepares for another request, and returns whether the connection can carry one."""
        is_open = not (self._reader.at_eof() or self.writer.is_closing())
        if is_reusable := is_open and self._state.their_state is h11.DONE:
            self._state.start_next_cycle()
        return is_reusable

    def abort(self) -> None:
        """Closes the connection at once, and drops what is unsent."""
        self.writer.transport.abort()

    async def _next_event(self, read_size: int) -> object:
        data = None
        try:
            while (event := self._state.next_event()) is h11.NEED_DATA:
                self._state.receive_data(data := await self._reader.read(read_size))
        except h11.RemoteProtocolError as error:
            cause = "it closed the connection" if data == b"" else f"this is not HTTP: {error}"
            raise ConnectionError(cause) from None
        if isinstance(event, h11.ConnectionClosed):
            raise ConnectionError("it closed the connection")
        return event
