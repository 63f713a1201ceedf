"""The connections of operators and platforms: who is calling, and one request after another."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from flowsig.nslp import broker_api as api
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.messages import MAX_REQUEST_BYTES
from flowsig.nslp.uni import Outcome
from flowsig.runtime import server
from flowsig.runtime.security import tls
from flowsig.runtime.settings import SvcbrokerdSection

MAX_CONNECTIONS = 4096
MAX_FROM_ONE_ADDRESS = 128
IDLE_SECONDS = 60.0
"""For the next request to arrive whole, and for a reply to be read."""

log = logging.getLogger(__name__)

Answerer = Callable[[api.Request, tls.Identity | None], Awaitable[api.Reply]]
"""The identity is None with `security = none`."""


class Server:
    """Accepts connections to the broker's API, and answers each one's requests in turn."""

    def __init__(self, credentials: tls.Credentials | None, answer: Answerer) -> None:
        self._credentials, self._answer = credentials, answer
        self._tasks: set[asyncio.Future[api.Reply]] = set()
        busy = api.Reply(Outcome.REFUSED, "it has too many connections")
        self._acceptor = server.Acceptor(
            self._serve,
            partial(log.warning, "turned %s away: %s"),
            limit=MAX_CONNECTIONS,
            per_address=MAX_FROM_ONE_ADDRESS,
            busy=tls.BUSY_ALERT if credentials else api.encode(busy),
        )

    def listen(self, section: SvcbrokerdSection) -> None:
        self._acceptor.listen(server.on_port(section.address, section.port, backlog=1024))

    def close(self) -> None:
        self._acceptor.close()
        for task in self._tasks:
            task.cancel()

    async def _serve(self, accepted: socket.socket, address: str) -> None:
        reader = asyncio.StreamReader(MAX_REQUEST_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport = await server.handshake(accepted, protocol, self._credentials)
        writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
        try:
            await self._converse(reader, writer)
        except (tls.Untrusted, ValueError) as error:
            is_long = isinstance(error, ValueError)
            cause = f"a request is limited to {MAX_REQUEST_BYTES} bytes" if is_long else str(error)
            self._acceptor.complain(address, cause)
            writer.write(api.encode(api.Reply(Outcome.REFUSED, cause)))
        except OSError:
            transport.abort()
        finally:
            writer.close()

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
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            while not (await asyncio.wait([task], timeout=1))[0]:
                if not writer.is_closing():
                    writer.write(b"\n")
            reply = task.result()
