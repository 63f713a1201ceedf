"""The transportd command."""

import argparse
import asyncio
import resource
import sys

from flowsig.runtime import cli
from flowsig.runtime.process import daemon
from transportd.service import GistService

CHECK_INTERVAL = 0.5
WANTED_FILES = 8192


async def _check_periodically(service: GistService) -> None:
    while True:
        await asyncio.sleep(CHECK_INTERVAL)
        service.check()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_FILES)), hard))


async def serve(running: daemon.Daemon) -> None:
    _allow_many_connections()
    service = GistService(running.settings)
    await service.start()
    running.metrics.append(service.samples)
    # In a group, so that a failed check ends the daemon rather than go unnoticed.
    async with asyncio.TaskGroup() as group:
        checks = group.create_task(_check_periodically(service))
        await running.run_until_stopped()
        checks.cancel()
    service.close()
    await asyncio.sleep(0.01)  # lets the closing errors reach the peers


def parser() -> argparse.ArgumentParser:
    description = "Carries signalling messages between platforms, with GIST."
    return daemon.parser("transportd", description)


@cli.entry
def main() -> int:
    return daemon.main("transportd", serve, parser())


if __name__ == "__main__":
    sys.exit(main())
