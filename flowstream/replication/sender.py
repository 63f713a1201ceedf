"""Sends this replica's flow state to the siblings that call."""

import asyncio
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flowsig.bpf.maps import Map
from flowsig.compiler.ir.types import index_key
from flowsig.nslp.model import ServiceKey
from flowsig.pipeline import notices
from flowsig.runtime import server
from flowsig.runtime.security import tls
from flowstream.replication import messages as m
from flowstream.replication.holdings import Holdings
from flowstream.replication.programs import Wanted
from flowstream.replication.stores import Stores

_MAX_BACKLOG = 16 << 20
"""With more bytes than this waiting for a sibling, it gets no news, and a whole copy later."""
_NOTICE = struct.Struct(f"{notices.ORIGIN.size}s{notices.KEY.size}s")


@dataclass(eq=False)
class _Caller:
    platform: str
    writer: asyncio.StreamWriter
    identity: tls.Identity | None
    address: str
    has_missed: bool = False
    answer: asyncio.Task[None] | None = None


class Sender:
    """Turns notices into news, and answers the siblings' questions."""

    def __init__(self, holdings: Holdings, stores: Stores, noticed: Map, lost: Map) -> None:
        self._holdings, self._stores, self._noticed, self._lost = holdings, stores, noticed, lost
        self._callers: set[_Caller] = set()

    def send_news(self) -> None:
        if self._lost.get(index_key(0)) != bytes(4):
            self._lost[index_key(0)] = bytes(4)
            self.tell_loss(None)
        changed: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for keys, _ in self._noticed.batches(1024, deletes=True):
            for origin, key in _NOTICE.iter_unpack(keys):
                changed[origin].append(key)
        for caller in self._callers:
            if caller.writer.transport.get_write_buffer_size() > _MAX_BACKLOG:
                caller.has_missed = True
            elif caller.has_missed:
                caller.has_missed = False
                m.send(caller.writer, m.Lost())
        known = self._holdings.by_origin
        for origin, (name, store) in ((e, at) for e in changed for at in known.get(e, {}).values()):
            callers = [e for e in self._callers if self._may(e, name.service) and not e.has_missed]
            size = store.state.key.size
            keys = b"".join([each[:size] for each in changed[origin]]) if callers else b""
            for records in filter(None, self._stores.read(store, keys)):
                for caller in callers:
                    m.send(caller.writer, m.Rows(name, time.monotonic_ns(), records, True))

    @property
    def callers(self) -> set[str]:
        return {each.platform for each in self._callers}

    def tell_loss(self, service: ServiceKey | None) -> None:
        for caller in self._callers:
            if service is None or self._may(caller, service):
                m.send(caller.writer, m.Lost(service))

    async def serve(
        self, credentials: tls.Credentials | None, accepted: socket.socket, address: str
    ) -> None:
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport = await server.handshake(accepted, protocol, credentials)
        writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
        caller = _Caller("", writer, None, address.removeprefix("::ffff:"))
        try:
            hello = await m.receive(reader)
            if not isinstance(hello, m.Hello) or hello.version != m.VERSION:
                raise ConnectionError(f"it does not speak version {m.VERSION}")
            caller.platform = hello.platform
            if credentials:
                certificate = transport.get_extra_info("peercert")
                credentials.expect(certificate, tls.Role.PLATFORM, hello.platform or "?")
                caller.identity = credentials.peer(certificate)
            self._callers.add(caller)
            while True:
                message = await m.receive(reader)
                if credentials and caller.identity:
                    credentials.check(caller.identity)
                self._take(caller, message)
        except tls.Untrusted as error:
            raise ConnectionError(str(error)) from None
        finally:
            self._callers.discard(caller)
            if caller.answer:
                caller.answer.cancel()
            transport.abort()

    def _may(self, caller: _Caller, key: ServiceKey) -> bool:
        """Only a sibling gets a service's state. Without TLS, its address has to vouch for it."""
        service = self._holdings.shared_with(caller.platform, key)
        return service is not None and (
            caller.identity is not None
            or service.siblings[caller.platform].address == caller.address
        )

    def _take(self, caller: _Caller, message: m.Message) -> None:
        if isinstance(message, m.Ping):
            self.send_news()
            m.send(caller.writer, message)
        elif isinstance(message, m.Confirm):
            key, holdings = message.service, self._holdings
            follows = self._may(caller, key) and key in holdings.following
            m.send(caller.writer, m.Done(follows and not holdings.carries(holdings.services[key])))
        elif isinstance(message, m.Check | m.Copy) and (not caller.answer or caller.answer.done()):
            caller.answer = asyncio.create_task(self._answer(caller, message))
        else:
            raise ConnectionError("it sent a message out of turn")

    async def _answer(self, caller: _Caller, question: m.Check | m.Copy) -> None:
        key = question.service if isinstance(question, m.Copy) else question.name.service

        def is_leading() -> bool:
            return self._may(caller, key) and self._holdings.leads(self._holdings.services[key])

        names = []
        try:
            if is_whole := is_leading():
                service = self._holdings.services[key]
                if isinstance(question, m.Copy):
                    for name, store in service.stores:
                        names.append(name)
                        if store.has_deadlines or not question.is_refresh:
                            batches = self._stores.walk(store)
                            is_whole &= await _stream(caller, name, batches, is_leading)
                elif found := service.find(question.name):
                    batches = self._stores.read(found, question.keys, Wanted.ABSENT)
                    is_whole = await _stream(caller, question.name, batches, is_leading)
        except OSError:
            is_whole = False
        m.send(caller.writer, m.Done(is_whole, tuple(names)))


async def _stream(
    caller: _Caller, name: m.Name, batches: Iterable[bytes], goes_on: Callable[[], bool]
) -> bool:
    """Each batch is sent as soon as it is read, so no news can overtake it."""
    for records in batches:
        if records:
            m.send(caller.writer, m.Rows(name, time.monotonic_ns(), records, False))
        await caller.writer.drain()
        await asyncio.sleep(0)
        if not goes_on():
            return False
    return True
