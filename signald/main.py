"""The signald daemon: puts its parts together."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import sys
from functools import partial
from pathlib import Path

from flowsig.nslp import messages
from flowsig.nslp.model import Platform
from flowsig.runtime import cli
from flowsig.runtime.process import daemon
from flowsig.runtime.security import tls
from signald.adapters import extensions, metrics
from signald.adapters.environment import Host
from signald.adapters.store import Store
from signald.adapters.store_writer import Writer
from signald.protocol.node import Node
from signald.protocol.policy import Policy
from signald.resourced import Resourced
from signald.service import ServiceMachine
from signald.uni.audit import Gate
from signald.uni.server import UniServer

MAX_WARM_UP = 20.0

log = logging.getLogger(__name__)


async def serve(process: daemon.Daemon) -> None:
    settings = process.settings
    section = settings.signald
    credentials = tls.for_daemon(settings)
    store = Store(settings.sigmgr.state_dir, settings.platform_id)
    contents = store.open(settings.sigmgr.run_dir)
    messages.warm_up()
    # The store's thread must get its turn soon, or a busy loop would hold every commit up.
    sys.setswitchinterval(0.0002)

    folder = settings.path.parent if settings.path else Path()
    machine = extensions.subclass(ServiceMachine, section.service_class, "service-class", folder)
    glue = extensions.subclass(Resourced, section.resourced_class, "resourced-class", folder)
    resourced = glue(settings)
    host = Host(
        settings,
        Writer(store),
        resourced,
        lambda sender, message: node.receive(sender, message),
        lambda platform, cause: node.lose(platform, cause),
    )
    node: Node = Node(
        host,
        Platform(settings.platform_id, section.sigmgr_api_addr, section.sigmgr_api_port),
        contents.epoch,
        other_address=section.service_api_addr,
        machine=machine(),
        policy=Policy(settings),
    )
    gate = Gate(node, settings)
    node.on_own_request = gate.record_own
    process.on_reload += gate.configure, partial(setattr, node.policy, "settings")
    process.metrics.append(partial(metrics.samples, node, gate, settings.metrics.max_services))
    server = UniServer(settings, credentials, gate)
    with contextlib.closing(host), contextlib.closing(server):
        node.disk_trouble = store.trouble
        node.recovery.miss(contents.damaged)
        node.shares.guarding.doubtful = list(contents.doubtful)
        node.start(contents.records, contents.outcomes)
        log.info("epoch %d, with %d records", contents.epoch, len(contents.records))
        del contents
        await _warm_up(node, host, resourced, settings.starts_flowstream)
        server.listen(settings.admin_socket)
        upkeep = asyncio.ensure_future(_keep_up(server, credentials))
        if settings.broker.addresses:
            from signald.adapters.broker import Registrar
            from signald.adapters.broker_reports import Reporter

            registrar = Registrar(settings, credentials, Reporter(node, gate.events))
            process.on_reload.append(registrar.configure)
            await registrar.start()
        await process.run_until_stopped()
        upkeep.cancel()


async def _warm_up(node: Node, host: Host, resourced: Resourced, is_starting: bool) -> None:
    """Waits for the other two daemons, or a request just after `sigmgr start` would be refused."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(MAX_WARM_UP):
            await host.link.registered.wait()
            # A plugin refuses for as long as the flowstream behind it is still starting.
            while node.shares.trouble and (is_starting or not resourced.has_refused):
                await asyncio.sleep(0.005)
    if node.shares.trouble:
        log.warning("%s", node.shares.trouble)


async def _keep_up(server: UniServer, credentials: tls.Credentials | None) -> None:
    while True:
        await asyncio.sleep(0.5)
        tls.follow_files(credentials)
        server.sweep()
        server.gate.events.review()


def parser() -> argparse.ArgumentParser:
    description = "Signals services along their routes and serves the Service-UNI."
    return daemon.parser("signald", description)


@cli.entry
def main() -> int:
    return daemon.main("signald", serve, parser())


if __name__ == "__main__":
    sys.exit(main())
