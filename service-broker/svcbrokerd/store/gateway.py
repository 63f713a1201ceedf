"""The members of an etcd cluster, through the JSON gateway of its v3 API."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from flowsig.runtime.errors import StartError
from flowsig.runtime.http import HttpConnection
from flowsig.runtime.security import tls
from flowsig.runtime.settings import SvcbrokerdSection
from svcbrokerd.store import StoreError, StoreRefused

PATIENCE = 2.0
"""Seconds for which a member may be silent while it owes an answer."""
ELECTION_SECONDS = 8.0
"""For how long what may be repeated is repeated, while the cluster finds a new leader."""
BYTES_A_SECOND = 4 << 20
"""A large request gets more time, so that its refusal is heard."""
PROBE_SECONDS = 1.0
MAX_CONNECTIONS = 16

# These are gRPC's status codes. The definite ones are for an invalid argument, a lack of
# permission, an exhausted resource, a corrupt cluster and a lack of credentials.
_DEFINITE_CODES = (3, 7, 8, 15, 16)
_OUT_OF_RANGE = 11
_DEFINITE_STATUSES = (400, 401, 403, 413)
_FAILURES = (OSError, ValueError)

Json = dict[str, Any]


class RevisionGone(StoreError):
    """The cluster does not have the revision that was asked for."""


class NoSpace(StoreRefused):
    """etcd also says this of the write that fills its quota, although it has made that one."""


class TooLarge(StoreRefused):
    """A request or its reply exceeds what gRPC carries. For a reply, that may be 4 MiB."""


class Gateway:
    def __init__(self, section: SvcbrokerdSection) -> None:
        self.urls = section.etcd
        self.revision = 0
        """The cluster had reached it by its last reply."""
        self._urls = list(section.etcd)
        self._idle: dict[str, list[HttpConnection]] = {url: [] for url in self._urls}
        self._places = asyncio.Semaphore(MAX_CONNECTIONS)
        self._context = _context(section) if section.etcd_authority else None

    def close(self) -> None:
        for url in self._urls:
            self._hang_up(url)

    async def call(
        self, method: str, request: Json, *, may_repeat: bool = True, patience: float = PATIENCE
    ) -> Json:
        """Asks one member after another, until one answers."""
        clock = asyncio.get_running_loop().time
        deadline, unreachable, is_in_doubt = clock() + ELECTION_SECONDS, 0, False
        while True:
            is_sent = False
            async with self._places:
                url = self._urls[0]
                try:
                    with self._blaming(url):
                        http, is_sent = await self._connect(url), True
                        return await self._exchange(url, http, method, request, patience)
                except RevisionGone:
                    raise
                except StoreRefused as refusal:
                    if is_in_doubt:
                        raise StoreError(f"{refusal}; an earlier try got no answer") from None
                    raise
                except StoreError:
                    is_in_doubt |= is_sent
                    unreachable = 0 if is_sent else unreachable + 1
                    is_hopeless = unreachable == len(self._urls) or clock() > deadline
                    if is_hopeless or (is_sent and not may_repeat):
                        raise
            await asyncio.sleep(0.05 * is_sent)

    async def call_member(
        self, url: str, method: str, request: Json, patience: float = PATIENCE
    ) -> Json:
        with self._blaming(url):
            return await self._exchange(url, await self._connect(url), method, request, patience)

    async def stream(self, method: str, request: Json, probe: Json) -> AsyncGenerator[Json, None]:
        """Yields what one member sends, and raises StoreError once that member fails.

        A member that hangs is as silent as one with no news, so it must go on answering the range
        request `probe`, which also takes a majority. The first reply is the answer to that.
        """
        url = self._urls[0]

        async def monitor(http: HttpConnection) -> None:
            try:
                with contextlib.suppress(StoreError, StoreRefused):
                    while True:
                        await asyncio.sleep(PROBE_SECONDS)
                        await self.call_member(url, "kv/range", probe)
            finally:
                http.abort()

        yield await self.call_member(url, "kv/range", probe)
        with self._blaming(url):
            http = await self._connect(url)
            monitoring = asyncio.create_task(monitor(http))
            try:
                _keep_alive(http.writer.get_extra_info("socket"))
                async with asyncio.timeout(PATIENCE):
                    status = await _post(http, url, method, msgspec.json.encode(request))
                line = bytearray()
                async for chunk in http.body():
                    first, *others = chunk.split(b"\n")
                    line += first
                    for other in others:
                        yield _decode(status, line).get("result", {})
                        line = bytearray(other)
                _decode(status, line or b"{}")
                raise ConnectionError("it has ended the stream")
            finally:
                monitoring.cancel()
                http.abort()

    @contextlib.contextmanager
    def _blaming(self, url: str) -> Iterator[None]:
        """Puts a member that fails behind the others."""
        try:
            yield
        except _FAILURES as error:
            self._hang_up(url)
            if self._urls[0] == url:
                self._urls.append(self._urls.pop(0))
            raise StoreError(f"cannot use etcd at {url}: {tls.explain(error)}") from None

    def _hang_up(self, url: str) -> None:
        while self._idle[url]:
            self._idle[url].pop().abort()

    async def _connect(self, url: str) -> HttpConnection:
        while self._idle[url]:
            http = self._idle[url].pop()
            if http.is_reusable:
                return http
            http.abort()
        parts = urlsplit(url)
        context = self._context if parts.scheme == "https" else None
        async with asyncio.timeout(PATIENCE):
            ends = await asyncio.open_connection(parts.hostname, parts.port, ssl=context)
        return HttpConnection(*ends, is_server=False)

    async def _exchange(
        self, url: str, http: HttpConnection, method: str, request: Json, patience: float
    ) -> Json:
        clock, content = asyncio.get_running_loop().time, bytearray()
        body = msgspec.json.encode(request)
        try:
            async with asyncio.timeout(patience + len(body) / BYTES_A_SECOND) as timeout:
                status = await _post(http, url, method, body)
                async for chunk in http.body():
                    content += chunk
                    timeout.reschedule(clock() + PATIENCE)
            reply = _decode(status, content)
        except BaseException:
            http.abort()
            raise
        self._idle[url].append(http)
        self.revision = int(reply.get("header", {}).get("revision", self.revision))
        return reply


async def _post(http: HttpConnection, url: str, method: str, body: bytes) -> int:
    """Sends a request and returns the reply's status. The reply's body is still to be read."""
    # Without the second header, a member that is cut off would let the request wait.
    headers = {"Host": urlsplit(url).netloc, "Grpc-Metadata-hasleader": "true"}
    http.send(f"POST /v3/{method} HTTP/1.1", headers, body)
    await http.read_head()
    return http.status


def _decode(status: int, content: bytes | bytearray) -> Json:
    try:
        reply = msgspec.json.decode(content, type=Json)
    except msgspec.DecodeError:
        reply = {"error": f"status {status}: {content[:200].decode(errors='replace').strip()}"}
    if status == 200 and "error" not in reply:
        return reply
    # A stream has the details of an error one level further down.
    details = reply["error"] if isinstance(reply.get("error"), dict) else reply
    code = details.get("code", details.get("grpc_code"))
    cause = str(details.get("message") or details.get("error") or f"status {status}")
    if code == _OUT_OF_RANGE:
        raise RevisionGone(cause)
    is_definite = status in _DEFINITE_STATUSES if code is None else code in _DEFINITE_CODES
    # A member that is only behind with its work also says that a resource is exhausted.
    if is_definite and "too many requests" not in cause:
        kind = NoSpace if "database space exceeded" in cause else StoreRefused
        kind = TooLarge if "larger than max" in cause else kind
        raise kind(f"etcd refuses it: {cause.removeprefix('etcdserver: ')}")
    raise ConnectionError(cause)


def _keep_alive(link: socket.socket) -> None:
    """A firewall may forget a quiet connection to a member that is well."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        link.setsockopt(socket.IPPROTO_TCP, option, 2)


def _context(section: SvcbrokerdSection) -> ssl.SSLContext:
    file = section.etcd_authority
    try:
        context = ssl.create_default_context(cafile=file)
        if file := section.etcd_certificate:
            context.load_cert_chain(file, section.etcd_key or file.with_suffix(".key"), password="")
    except OSError as error:
        raise StartError(f"cannot use {file} for etcd: {tls.explain(error)}") from None
    return context
