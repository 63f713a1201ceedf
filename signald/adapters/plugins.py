"""The notify plugin and the routing helper: what they are sent, and what they answer."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from flowsig.fpr import protection
from flowsig.nslp import codec
from flowsig.nslp.model import Fpr, Generation, ServiceKey
from flowsig.nslp.nni import Notify
from flowsig.runtime.plugins import Plugin, PluginError
from flowsig.runtime.settings import Settings

VERSION = 1
MAX_WAITING = 1000
MAX_ANSWER = 4096


class _Answer(msgspec.Struct):
    ok: bool
    cause: str = ""
    text: str = ""
    fpr: Fpr | None = None


class Plugins:
    """Runs the notify plugin and the routing helper, in the format of docs/plugins.md."""

    def __init__(self, settings: Settings) -> None:
        def plugin(path: Path | None) -> Plugin | None:
            timeout = settings.signald.plugin_timeout
            return Plugin(path, timeout, settings.path) if path else None

        self._me = settings.platform_id
        self._broker = {"broker": str(settings.broker_socket)} if settings.broker.addresses else {}
        self._notify = plugin(settings.signald.plugin_notify)
        self._routing = plugin(settings.signald.plugin_routing)
        self._tasks: set[asyncio.Future[None]] = set()
        self._soon = asyncio.get_running_loop().call_soon

    def notify(
        self, notify: Notify, generation: Generation, done: Callable[[str, str], None]
    ) -> None:
        if self._notify is None:
            self._soon(done, "received", "")
            return
        request = self._request("notify", notify.key, protection.hidden(generation.fpr)) | {
            "generation": generation.number,
            "origin": notify.origin,
            "direction": "upstream" if notify.upstream else "downstream",
            "text": notify.text,
        }
        self._call(self._notify, request, lambda got: done(got.text[:MAX_ANSWER], got.cause))

    def complete_route(
        self, key: ServiceKey, fpr: Fpr, missing: str, done: Callable[[Fpr | str], None]
    ) -> None:
        def answered(answer: _Answer) -> None:
            if answer.cause or answer.fpr is None:
                done(f"{missing}; routing helper: {answer.cause or 'its reply has no fpr'}")
                return
            try:
                # JSON can say what the wire cannot, such as a negative number.
                done(codec.decode(Fpr, codec.encode(answer.fpr)))
            except (codec.DecodeError, OverflowError) as error:
                done(f"the routing helper's FPR will not do: {error}")

        if self._routing is None:
            self._soon(done, f"{missing}, and no routing helper (plugin-routing) is configured")
        else:
            request = self._request("route", key, fpr) | {"lack": missing} | self._broker
            self._call(self._routing, request, answered)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for plugin in filter(None, (self._notify, self._routing)):
            plugin.close()

    def _request(self, op: str, key: ServiceKey, fpr: Fpr) -> dict[str, object]:
        names = {"op": op, "version": VERSION, "sid": key.service, "pid": self._me}
        return {**names, "key": key, "fpr": fpr}

    def _call(
        self, plugin: Plugin, request: dict[str, object], done: Callable[[_Answer], None]
    ) -> None:
        async def run() -> None:
            try:
                output = await plugin.call(msgspec.json.encode(request))
                answer = msgspec.json.decode(output, type=_Answer)
            except PluginError as error:
                answer = _Answer(False, str(error))
            except msgspec.DecodeError as error:
                answer = _Answer(False, f"the plugin's reply is wrong: {error}")
            answer.cause = "" if answer.ok else answer.cause or "refused, with no cause"
            done(answer)

        if len(self._tasks) >= MAX_WAITING:
            self._soon(done, _Answer(False, f"{MAX_WAITING} plugin calls are waiting already"))
            return
        task = asyncio.ensure_future(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
