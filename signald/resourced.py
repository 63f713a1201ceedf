"""The glue to the platform: carries Platform API requests to flowstream or to a plugin."""

import asyncio
from collections.abc import Callable

import msgspec

from flowsig.nslp import platform_api as api
from flowsig.runtime import ipc
from flowsig.runtime.settings import Settings

__all__ = ["Done", "Resourced"]

Done = Callable[[api.Reply], None]

_WATCH_INTERVAL = 0.25


class Resourced:
    """The Platform API's client.

    To intercept requests, subclass it and name the class in `[signald] resourced-class`.
    """

    def __init__(self, settings: Settings) -> None:
        has_plugin = settings.signald.plugin_platform is not None
        self._name = "the platform plugin's host" if has_plugin else "flowstream"
        self._loop = asyncio.get_running_loop()
        # A plugin's host has the same limit, and should be the one to say that it is reached.
        self._timeout = settings.signald.plugin_timeout + has_plugin
        self._waiting: dict[int, Done] = {}
        self._last_id = 0
        self.has_refused = False
        """Whether the controller has ever refused a request. Only signald itself reads this."""
        self._heard_at = 0.0
        path = settings.plugin_socket if has_plugin else settings.platform_socket
        self._socket = ipc.Client(path, self._receive, self._lose)
        self._watch()

    def ask(self, request: api.AnyRequest, done: Done) -> None:
        """Calls `done` once, with the reply. An override must not block."""
        self._send(request, done)

    def close(self) -> None:
        self._watchdog.cancel()
        self._socket.close()

    def _send(self, request: api.AnyRequest, done: Done) -> None:
        if not self._waiting:
            self._heard_at = self._loop.time()
        self._last_id += 1
        self._waiting[self._last_id] = done
        if not self._socket.send(api.encode(msgspec.structs.replace(request, id=self._last_id))):
            self._lose()

    def _receive(self, message: bytes) -> None:
        self._heard_at = self._loop.time()
        reply = api.decode_reply(message)
        self.has_refused = self.has_refused or not reply.ok
        if done := self._waiting.pop(reply.id, None):
            done(reply)

    def _watch(self) -> None:
        """Fails the waiting requests if the controller has been silent for too long."""
        self._watchdog = self._loop.call_later(_WATCH_INTERVAL, self._watch)
        silence = self._loop.time() - self._heard_at
        if self._waiting and silence > self._timeout:
            self._fail_all(f"{self._name} did not answer within {self._timeout:g} s")

    def _lose(self) -> None:
        self._fail_all(f"{self._name} is not running")

    def _fail_all(self, cause: str) -> None:
        waiting, self._waiting = self._waiting, {}
        for done in waiting.values():
            self._loop.call_soon(done, api.Reply(False, cause=cause))
