"""What the daemons share: options, the log, signals, and telling the supervisor they are ready."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine

import uvloop

from flowsig import __version__
from flowsig.runtime import cli, logs, privileges, settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.metrics import Source
from flowsig.runtime.settings import Settings

READY = "ready"

Reader = Callable[[str | None], Settings]

log = logging.getLogger(__name__)


class Daemon:
    """What a daemon's `serve` function gets: its settings, and hooks for reloads and metrics."""

    def __init__(
        self, name: str, options: argparse.Namespace, log_section: str, read: Reader
    ) -> None:
        self.name, self._log_section, self._read = name, log_section, read
        self.options = options
        self.settings = read(options.config)
        self.on_reload: list[Callable[[Settings], None]] = []
        """These are called with the new settings after SIGHUP."""
        self.metrics: list[Source] = []
        self._stop = asyncio.Event()

    async def run_until_stopped(self) -> None:
        """Drops root, reports readiness, and waits for SIGTERM or SIGINT.

        Call it once the daemon's sockets listen.
        """
        exporter = await self._export_metrics()
        if self.options.keeper_fd is not None:
            privileges.drop(self.settings.sigmgr.user, self.options.keeper_fd)
        # What start-up made stays for good, so the collector need never look at it again.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        log.info("%s %s is ready", self.name, __version__)
        _tell_starter(self.options, READY)
        await self._stop.wait()
        log.info("%s stops", self.name)
        if exporter is not None:
            exporter.close()

    async def _export_metrics(self) -> asyncio.Server | None:
        section = self.settings.metrics
        if not (section.serve and self.metrics):
            return None
        from flowsig.runtime.exporter import Exporter

        port = getattr(section, f"{self.name}_port")
        return await Exporter(self.name, self.metrics).listen(section.address, port)

    async def _run(self, serve: Callable[[Daemon], Coroutine[None, None, None]]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        await serve(self)

    def _start_log(self) -> None:
        logs.start(getattr(self.settings, self._log_section).log, self.settings.sigmgr.log_level)

    def _reload(self) -> None:
        try:
            self.settings = self._read(self.options.config)
            self._start_log()
            for callback in self.on_reload:
                callback(self.settings)
        except StartError as error:
            log.error("the configuration stays as it was: %s", error)
        else:
            log.info("the configuration was read again")


def _tell_starter(options: argparse.Namespace, text: str) -> bool:
    """Writes to the pipe on which sigmgr waits, if it still does."""
    descriptor, options.ready_fd = options.ready_fd, None
    if descriptor is None:
        return False
    with contextlib.suppress(BrokenPipeError), os.fdopen(descriptor, "w") as pipe:
        pipe.write(text)
    return True


def parser(name: str, description: str = "") -> argparse.ArgumentParser:
    """Returns a daemon's parser, with the hidden options that the supervisor passes."""
    description = f"{description}\n`sigmgr start` runs it for you.".strip()
    result = cli.parser(name, description, f"example:\n  {name} -c /etc/sigmgr.conf")
    result.add_argument(
        "-c", "--config", metavar="FILE", help="default: $SIGMGR_CONF or /etc/sigmgr.conf"
    )
    result.add_argument("--ready-fd", type=int, help=argparse.SUPPRESS)
    result.add_argument("--keeper-fd", type=int, help=argparse.SUPPRESS)
    return result


def main(
    name: str,
    serve: Callable[[Daemon], Coroutine[None, None, None]],
    arguments: argparse.ArgumentParser | None = None,
    log_section: str = "",
    read: Reader = settings.for_platform,
) -> int:
    """Runs `serve` in the foreground, and returns the exit status. A StartError gives 1."""
    options = (arguments or parser(name)).parse_args()
    try:
        daemon = Daemon(name, options, log_section or name, read)
        daemon._start_log()
        daemon.settings.sigmgr.run_dir.mkdir(parents=True, exist_ok=True)
        if options.keeper_fd is not None:
            privileges.set_no_new_privs(daemon.settings.sigmgr.user)
        uvloop.run(daemon._run(serve))
    except (StartError, OSError) as error:
        if logging.root.handlers:
            log.error("%s", error)
        if not _tell_starter(options, str(error)):
            print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0
