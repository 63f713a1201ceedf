"""Runs the platform plugin in flowstream's place, with the privileges that signald gives up."""

import asyncio
import contextlib
import sys
import time

import msgspec

from flowsig.nslp import platform_api as api
from flowsig.runtime import ipc
from flowsig.runtime.plugins import Plugin, PluginError
from flowsig.runtime.process import daemon
from flowsig.runtime.settings import Settings

NAME = "plugin-host"
HEALTH_CACHE_SECONDS = {True: 5.0, False: 1.0}
"""How long a good and a bad health reply are reused, since each may cost a new process."""


class PlatformPlugin:
    """Passes Platform API requests to the plugin, and turns its failures into refusals."""

    def __init__(self, settings: Settings) -> None:
        section = settings.signald
        assert section.plugin_platform is not None
        self._plugin = Plugin(section.plugin_platform, section.plugin_timeout, settings.path)
        self._health, self._health_until = api.Reply(True), 0.0

    async def ask(self, request: api.AnyRequest) -> api.Reply:
        if not isinstance(request, api.Health):
            return await self._call(request)
        if time.monotonic() >= self._health_until:
            self._health = await self._call(request)
            if not (self._plugin.is_persistent and self._health.ok):
                self._health_until = time.monotonic() + HEALTH_CACHE_SECONDS[self._health.ok]
        return self._health

    def close(self) -> None:
        self._plugin.close()

    async def _call(self, request: api.AnyRequest) -> api.Reply:
        try:
            return api.decode_reply(await self._plugin.call(api.encode(request)))
        except PluginError as error:
            return api.Reply(False, cause=str(error))
        except msgspec.DecodeError as error:
            return api.Reply(False, cause=f"the platform plugin's reply is wrong: {error}")


async def serve(process: daemon.Daemon) -> None:
    settings = process.settings
    queue: asyncio.Queue[tuple[ipc.Link, api.AnyRequest]] = asyncio.Queue()

    def take(link: ipc.Link, message: bytes) -> None:
        queue.put_nowait((link, api.decode_request(message)))

    async def work() -> None:
        """Serves one request at a time, so that a plugin needs no locks."""
        while True:
            link, request = await queue.get()
            reply = await plugin.ask(request)
            link.send(api.encode(msgspec.structs.replace(reply, id=request.id)))

    with (
        contextlib.closing(PlatformPlugin(settings)) as plugin,
        contextlib.closing(ipc.Server(settings.plugin_socket, settings.sigmgr.user, take)),
    ):
        async with asyncio.TaskGroup() as group:
            worker = group.create_task(work())
            await process.run_until_stopped()
            worker.cancel()


if __name__ == "__main__":
    sys.exit(daemon.main(NAME, serve, log_section="signald"))
