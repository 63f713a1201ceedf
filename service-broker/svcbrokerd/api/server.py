"""The connections of operators and platforms: who is calling, and one request after another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Awaitable, Callable

from flowsig.nslp import broker_api as api
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.messages import MAX_REQUEST_BYTES
from flowsig.nslp.uni import Outcome
from flowsig.runtime import server
from flowsig.runtime.rate_limit import Allowance
from flowsig.runtime.security import tls
from flowsig.runtime.settings import SvcbrokerdSection

MAX_CONNECTIONS = 4096
MAX_FROM_ONE_ADDRESS = 128
HANDSHAKE_SECONDS = 5.0
IDLE_SECONDS = 60.0
"""For the next request to arrive whole, and for a reply to be read."""
MAX_COMPLAINTS = 10

log = logging.getLogger(__name__)

Answerer = Callable[[api.Request, tls.Identity | None], Awaitable[api.Reply]]
"""The identity is None with `security = none`."""


class Server:
    def __init__(self, credentials: tls.Credentials | None, answer: Answerer) -> None:
        self._credentials, self._answer = credentials, answer
        self._loop = asyncio.get_running_loop()
        self._callers = Counter[str]()
        self._tasks: set[asyncio.Task[object]] = set()
        self._complaints = Allowance()

    def listen(self, section: SvcbrokerdSection) -> None:
        self._listener = server.on_port(section.address, section.port, backlog=1024)
        self._loop.add_reader(self._listener, self._accept)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._tasks:
            task.cancel()

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _accept(self) -> None:
        try:
            accepted, (address, *_) = self._listener.accept()
        except OSError:
            return
        accepted.setblocking(False)
        callers = self._callers
        if callers.total() >= MAX_CONNECTIONS or callers[address] >= MAX_FROM_ONE_ADDRESS:
            busy = api.Reply(Outcome.REFUSED, "it has too many connections")
            with accepted, contextlib.suppress(OSError):
                accepted.send(tls.BUSY_ALERT if self._credentials else api.encode(busy))
            return
        callers[address] += 1
        self._keep(asyncio.create_task(self._serve(accepted, address)))

    async def _serve(self, accepted: socket.socket, address: str) -> None:
        credentials, reader = self._credentials, asyncio.StreamReader(MAX_REQUEST_BYTES)
        try:
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await self._loop.connect_accepted_socket(
                lambda: protocol,
                accepted,
                ssl=credentials.server_context if credentials else None,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if credentials else None,
            )
            writer = asyncio.StreamWriter(transport, protocol, reader, self._loop)
            try:
                await self._converse(reader, writer)
            except (tls.Untrusted, ValueError) as error:
                is_long = isinstance(error, ValueError)
                cause = (
                    f"a request is limited to {MAX_REQUEST_BYTES} bytes" if is_long else str(error)
                )
                self._complain(address, cause)
                writer.write(api.encode(api.Reply(Outcome.REFUSED, cause)))
            except OSError:
                transport.abort()
            finally:
                writer.close()
        except OSError as error:
            self._complain(address, tls.explain(error))
        finally:
            self._callers[address] -= 1
            if not self._callers[address]:
                del self._callers[address]

    def _complain(self, address: str, cause: str) -> None:
        if self._complaints.take(MAX_COMPLAINTS):
            log.warning("turned %s away: %s", address, cause)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = self._credentials
        caller = credentials.peer(writer.get_extra_info("peercert")) if credentials else None
        reply = api.Reply(Outcome.DONE)
        while not writer.is_closing():
            writer.write(api.encode(reply))
            async with asyncio.timeout(IDLE_SECONDS):
                await writer.drain()
                line = await reader.readline()
            if not line.endswith(b"\n"):
                return
            if credentials is not None and caller is not None:
                credentials.check(caller)
            try:
                request = api.decode_request(line)
            except DecodeError as error:
                reply = api.Reply(Outcome.REFUSED, str(error))
                continue
            # A task of its own: it is finished even if the caller goes away.
            task = asyncio.ensure_future(self._answer(request, caller))
            self._keep(task)
            while not (await asyncio.wait([task], timeout=1))[0]:
                if not writer.is_closing():
                    writer.write(b"\n")
            reply = task.result()
