"""Asks a domain's brokers, for programs that wait for each reply."""

import socket
import ssl
import time
from typing import Self

from flowsig.client.connection import connect, time_left
from flowsig.client.protocol import FAILURES
from flowsig.nslp import broker_api as api
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.messages import MAX_REPLY_BYTES
from flowsig.nslp.uni import Outcome
from flowsig.runtime.errors import StartError
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings

SILENT_AFTER = 3.0
"""A broker sends an empty line each second while it works, so one that is silent is gone."""
PAUSE = 0.2


class BrokerClient:
    """Asks one broker, and goes on to the next of `[broker] addresses` if that fails.

    Any request is safe to repeat. Raises StartError if no broker is configured, or the certificates
    cannot be read. Other failures come back as a Reply: `refused` if the request had no effect, and
    `unknown` if it may have had one.
    """

    def __init__(self, settings: Settings) -> None:
        self._addresses, self._port = list(settings.broker.addresses), settings.broker.port
        if not self._addresses:
            where = settings.path or "svcmgrd.conf"
            raise StartError(f"no broker is configured: set addresses under [broker] in {where}")
        self._credentials = tls.Credentials.of(settings, platform=False)
        self._socket: socket.socket | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def send(self, request: api.Request, timeout: float = 30.0) -> api.Reply:
        deadline = time.monotonic() + timeout
        causes: dict[str, str] = {}
        was_sent, unreachable = False, 0
        while unreachable < len(self._addresses) and time.monotonic() < deadline:
            address, is_sent = self._addresses[0], False
            try:
                self._connect(address, deadline)
                was_sent = is_sent = True
                reply = self._exchange(api.encode(request), deadline)
                if reply.outcome is not Outcome.UNKNOWN:
                    return reply
                causes[address] = reply.cause
            except FAILURES as error:
                causes[address] = tls.explain(error)
            except BaseException:
                self.close()
                raise
            self.close()
            self._addresses.append(self._addresses.pop(0))
            unreachable = 0 if is_sent else unreachable + 1
            time.sleep(PAUSE * is_sent)
        listed = "; ".join(f"{each} port {self._port}: {why}" for each, why in causes.items())
        if was_sent:
            return api.Reply(Outcome.UNKNOWN, f"no broker gave an answer: {listed}")
        return api.Reply(Outcome.REFUSED, f"cannot reach a broker: {listed or 'no time'}")

    def _connect(self, address: str, deadline: float) -> None:
        if self._socket is not None:
            try:
                self._socket.setblocking(False)
                self._socket.recv(1)
            except OSError as error:
                if isinstance(error, tls.NOTHING_TO_READ):
                    return
            self.close()
        soon = min(deadline, time.monotonic() + SILENT_AFTER)
        self._socket = connect((address, self._port), self._credentials, soon)
        if self._credentials is not None and isinstance(self._socket, ssl.SSLSocket):
            self._credentials.expect(self._socket.getpeercert(), tls.Role.BROKER)
        greeting = self._exchange(b"", deadline)
        if not greeting.ok:
            raise ConnectionError(greeting.cause)

    def _exchange(self, data: bytes, deadline: float) -> api.Reply:
        assert self._socket is not None
        self._socket.settimeout(min(time_left(deadline), SILENT_AFTER))
        self._socket.sendall(data)
        line = bytearray()
        while not line.endswith(b"\n"):
            self._socket.settimeout(min(time_left(deadline), SILENT_AFTER))
            more = self._socket.recv(1 << 16)
            if not more:
                raise ConnectionError("it closed the connection; is our certificate valid there?")
            line += more if line else more.lstrip(b"\n")
            if len(line) > MAX_REPLY_BYTES:
                raise DecodeError(f"the reply has more than {MAX_REPLY_BYTES} bytes")
        return api.decode_reply(bytes(line))
