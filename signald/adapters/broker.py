"""Tells every broker what this platform offers and runs, and lets the routing helper ask them."""

import asyncio
import contextlib
import logging

from msgspec.structs import replace

from flowsig.nslp import broker_api as api
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.messages import MAX_REQUEST_BYTES
from flowsig.nslp.uni import Outcome
from flowsig.runtime import privileges, server, streams
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings
from signald.adapters.broker_reports import Feed, Reporter
from signald.adapters.capacity import Meter, describe, own_capacity

TIMEOUT = 2.0
FIRST_WAIT = 0.5

log = logging.getLogger(__name__)

_FAILURES = (OSError, ValueError, tls.Untrusted)


class _Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    async def ask(self, line: bytes) -> api.Reply:
        self.writer.write(line)
        while True:
            async with asyncio.timeout(TIMEOUT):
                answer = await self._reader.readline()
            if not answer:
                raise ConnectionError("it closed the connection")
            if answer != b"\n":
                return api.decode_reply(answer)

    def close(self) -> None:
        self.writer.transport.abort()


class Registrar:
    """Keeps a connection to each broker, and registers this platform on it with each heartbeat."""

    def __init__(
        self, settings: Settings, credentials: tls.Credentials | None, reporter: Reporter
    ) -> None:
        self._reporter = reporter
        self._started_with = self._settings = settings
        self._credentials = credentials
        self._capacity, self._meter = own_capacity(), Meter()
        self._errors: dict[str, str] = {}
        """For each broker that has been tried, why the registration failed, or ""."""
        self._tasks: list[asyncio.Task[None]] = []

    def configure(self, settings: Settings) -> None:
        """Takes over only the settings that a reload puts into effect without a restart."""
        self._settings = replace(self._started_with, nics=settings.nics, broker=settings.broker)

    async def start(self) -> None:
        addresses = self._started_with.broker.addresses
        self._tasks = [asyncio.create_task(self._keep_registered(each)) for each in addresses]
        path = self._settings.broker_socket
        local = server.on_path(path)
        privileges.chown_to_user(path, self._settings.sigmgr.user)
        self._server = await asyncio.start_unix_server(
            self._relay, sock=local, limit=MAX_REQUEST_BYTES
        )
        # So that a broker can plan with this platform as soon as `sigmgr start` returns.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_WAIT):
                while len(self._errors) < len(set(addresses)):
                    await asyncio.sleep(0.005)

    async def _connect(self, address: str) -> _Link:
        broker = address, self._started_with.broker.port, self._credentials, tls.Role.BROKER
        async with (
            asyncio.timeout(TIMEOUT),
            streams.connecting(*broker, limit=MAX_REQUEST_BYTES) as ends,
        ):
            link = _Link(*ends)
            if not (greeting := await link.ask(b"")).ok:
                raise ConnectionError(greeting.cause)
        return link

    async def _keep_registered(self, address: str) -> None:
        while True:
            try:
                with contextlib.closing(await self._connect(address)) as link:
                    local = link.writer.get_extra_info("sockname")[0]
                    feed = Feed(self._reporter)
                    while True:
                        offer = describe(self._settings, self._capacity, self._meter, local)
                        news = feed.news()
                        reply = await link.ask(api.encode(api.Register(offer, news)))
                        self._note(address, reply.cause)
                        if not reply.ok:
                            feed = Feed(self._reporter)
                        if not (reply.ok and news.has_more):
                            await asyncio.sleep(api.HEARTBEAT)
            except _FAILURES as error:
                self._note(address, tls.explain(error))
            await asyncio.sleep(api.HEARTBEAT)

    def _note(self, address: str, cause: str) -> None:
        if self._errors.get(address) != cause:
            self._errors[address] = cause
            if cause:
                log.warning("not registered with the broker at %s: %s", address, cause)
            else:
                log.info("registered with the broker at %s", address)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Passes the routing helper's request on to a broker.

        The helper cannot read the TLS key.
        """
        with contextlib.closing(writer), contextlib.suppress(*_FAILURES):
            async with asyncio.timeout(self._settings.signald.plugin_timeout):
                writer.write(api.encode(await self._complete(await reader.readline())))
                await writer.drain()

    async def _complete(self, line: bytes) -> api.Reply:
        try:
            request = api.decode_request(line)
        except DecodeError as error:
            return api.Reply(Outcome.REFUSED, str(error))
        if not isinstance(request, api.Complete):
            return api.Reply(Outcome.REFUSED, "only `complete` is passed on")
        for address in [each for each, cause in self._errors.items() if not cause]:
            with contextlib.suppress(*_FAILURES):
                with contextlib.closing(await self._connect(address)) as link:
                    reply = await link.ask(api.encode(request))
                if reply.outcome is not Outcome.UNKNOWN:
                    return reply
        return api.Reply(Outcome.UNKNOWN, "no broker answers")
