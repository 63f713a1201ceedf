"""HTTP/1.1 on asyncio streams, for the metrics exporter and the client of etcd.

httptools (llhttp) parses it. A complete framework would add a third of a second and 15 MB to each
daemon that loads it, and a parser in Python would double what a request to etcd costs the broker.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping

import httptools

MAX_HEAD_BYTES = 8192


class HttpConnection:
    """Either end of one connection. Reading raises OSError if the peer closes it or errs."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_server: bool
    ) -> None:
        self._reader, self.writer = reader, writer
        kind = httptools.HttpRequestParser if is_server else httptools.HttpResponseParser
        self._parser = kind(self)
        self.method = self.target = b""
        self.status = 0
        self._chunks: list[bytes] = []
        self._has_head = self._is_whole = self._is_kept_alive = False

    def send(self, first_line: str, headers: Mapping[str, str], body: bytes) -> None:
        """Writes a whole message, with its Content-Length."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{first_line}\r\n{fields}Content-Length: {len(body)}\r\n\r\n"
        self.writer.write(head.encode() + body)

    async def read_head(self) -> None:
        """Reads the next message's headers, and sets `method` and `target`, or `status`."""
        self._has_head = self._is_whole = False
        size = 0
        while not self._has_head:
            if size >= MAX_HEAD_BYTES:
                raise ConnectionError(f"its headers have more than {MAX_HEAD_BYTES} bytes")
            size += await self._feed(MAX_HEAD_BYTES - size)

    async def body(self) -> AsyncIterator[bytes]:
        """Yields the rest of that message as it arrives."""
        while self._chunks or not self._is_whole:
            if self._chunks:
                data, self._chunks = b"".join(self._chunks), []
                yield data
            else:
                await self._feed(1 << 18)

    @property
    def is_reusable(self) -> bool:
        """Whether the connection can carry another request."""
        is_closed = self._reader.at_eof() or self.writer.is_closing()
        return self._is_whole and self._is_kept_alive and not is_closed

    def abort(self) -> None:
        """Closes the connection at once, and drops what is unsent."""
        self.writer.transport.abort()

    async def _feed(self, limit: int) -> int:
        if not (data := await self._reader.read(limit)):
            raise ConnectionError("it closed the connection")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"this is not plain HTTP: {error}") from None
        return len(data)

    # The parser calls these.

    def on_url(self, part: bytes) -> None:
        if not self._has_head:
            self.target += part

    def on_headers_complete(self) -> None:
        if isinstance(self._parser, httptools.HttpResponseParser):
            self.status = self._parser.get_status_code()
        elif not self._has_head:
            self.method = self._parser.get_method()
        self._has_head, self._is_kept_alive = True, self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._is_whole = True
