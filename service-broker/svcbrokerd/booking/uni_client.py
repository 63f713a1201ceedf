"""Sends requests to the Service-UNIs of the domain's platforms, many at a time."""

from __future__ import annotations

import asyncio
import contextlib
import os

from msgspec.structs import replace

from flowsig.nslp import messages
from flowsig.nslp.broker import Registration
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.uni import Outcome, Reply, Request
from flowsig.runtime.security import tls

CONNECT_SECONDS = 3.0


class _Link(asyncio.Protocol):
    def __init__(self) -> None:
        self.waiting: dict[str, asyncio.Future[Reply]] = {}
        self.greeting = self.expect("")
        self.is_open = True
        self._stream = messages.Stream(messages.MAX_REPLY_BYTES)

    def expect(self, request_id: str) -> asyncio.Future[Reply]:
        self.waiting[request_id] = future = asyncio.get_running_loop().create_future()
        return future

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            for reply in map(messages.decode, self._stream.feed(data)):
                if isinstance(reply, Reply):
                    self._give(reply)
        except DecodeError:
            self.close()

    def _give(self, reply: Reply) -> None:
        future = self.waiting.pop(reply.id, None)
        if future is not None and not future.done():
            future.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        for request_id in list(self.waiting):
            self._give(Reply(request_id, Outcome.UNKNOWN, cause="it closed the connection"))

    def close(self) -> None:
        self.is_open = False
        self.transport.abort()


class Heads:
    def __init__(self, credentials: tls.Credentials | None) -> None:
        self._credentials = credentials
        self._links: dict[tuple[str, str, int], _Link] = {}
        self._dialling: dict[tuple[str, str, int], asyncio.Lock] = {}

    async def send(self, head: Registration, request: Request) -> Reply:
        """A refusal names no platform if the head could not be reached."""
        where = head.platform.name, head.service_address or head.platform.address, head.service_port
        request = replace(request, id=os.urandom(16).hex())
        try:
            async with (
                asyncio.timeout(CONNECT_SECONDS),
                self._dialling.setdefault(where, asyncio.Lock()),
            ):
                link = self._links.get(where)
                if link is None or not link.is_open:
                    link = self._links[where] = await self._dial(*where)
        except (OSError, tls.Untrusted) as error:
            cause = f"cannot reach {where[0]}: {tls.explain(error)}"
            return Reply("", Outcome.REFUSED, cause=cause)
        link.transport.write(messages.encode(request))
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(link.expect(request.id), request.timeout_ms / 1000)
        link.close()
        return Reply("", Outcome.UNKNOWN, cause=f"no reply from {where[0]} in time")

    async def _dial(self, name: str, address: str, port: int) -> _Link:
        credentials = self._credentials
        transport, link = await asyncio.get_running_loop().create_connection(
            _Link, address, port, ssl=credentials.client_context if credentials else None
        )
        try:
            if credentials is not None:
                credentials.expect(transport.get_extra_info("peercert"), tls.Role.PLATFORM, name)
            greeting = await link.greeting
            if not greeting.ok:
                raise ConnectionError(greeting.cause)
        except BaseException:
            link.close()
            raise
        return link

    def close(self) -> None:
        for link in self._links.values():
            link.close()
