"""Which daemons a platform runs, and how what they leave in the kernel is removed."""

from __future__ import annotations

import contextlib
from pathlib import Path

from flowsig.runtime.errors import StartError
from flowsig.runtime.process.supervisor import DaemonGroup, spawn
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings, for_platform


def of(settings: Settings) -> DaemonGroup:
    """Returns the daemons that this configuration calls for."""
    unprivileged = ("signald", "transportd")
    modules = {name: f"{name}.main" for name in unprivileged}
    if settings.starts_flowstream:
        modules["flowstream"] = "flowstream.main"
    if settings.signald.plugin_platform:
        modules["plugin-host"] = "signald.adapters.plugin_host"
    return DaemonGroup(settings.platform_id, "sigmgr", modules, unprivileged, for_platform, _files)


def _files(settings: Settings, for_writing: bool) -> tuple[Path | None, ...]:
    if for_writing:
        return settings.signald.log, settings.transportd.log, settings.audit_log
    return settings.path, *tls.files_of(settings, platform=True)


def flush(settings: Settings) -> int:
    """Removes all shares from the platform, through flowstream or the platform plugin."""
    if settings.starts_flowstream:
        return spawn("flowstream.main", settings, "--flush").wait()
    import asyncio

    from flowsig.nslp import platform_api as api
    from signald.adapters.plugin_host import PlatformPlugin

    async def ask() -> api.Reply:
        with contextlib.closing(PlatformPlugin(settings)) as plugin:
            return await plugin.ask(api.Flush())

    reply = asyncio.run(ask())
    if not reply.ok:
        raise StartError(f"the platform was not flushed: {reply.cause}")
    return 0
