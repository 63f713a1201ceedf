"""The signald daemon: builds the protocol, its adapters and the Service-UNI, and runs them."""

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
from signald.adapters.environment import DaemonEnvironment
from signald.adapters.store import Store
from signald.adapters.store_writer import StoreWriter
from signald.protocol.node import SignallingNode
from signald.protocol.policy import Policy
from signald.resourced import Resourced
from signald.service import ServiceMachine
from signald.uni.audit import Auditor
from signald.uni.server import UniServer

MAX_WARM_UP, MAX_LOADING = 20.0, 5.0
"""Seconds that the start waits for the other daemons, and then for the stored services."""

log = logging.getLogger(__name__)


async def serve(process: daemon.Daemon) -> None:
    """Opens the store, resumes its services, and serves requests until the daemon is stopped."""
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
    resourced, writer = glue(settings), StoreWriter(store)
    env = DaemonEnvironment(
        settings,
        writer,
        resourced,
        lambda sender, message: node.dispatcher.receive(sender, message),
        lambda platform, cause: node.dispatcher.lose(platform, cause),
    )
    node: SignallingNode = SignallingNode(
        env,
        Platform(settings.platform_id, section.sigmgr_api_addr, section.sigmgr_api_port),
        contents.epoch,
        machine(),
        Policy(settings),
        section.service_api_addr,
    )
    auditor = Auditor(node, settings)
    auditor.events.resume(contents.events, writer.write_event)
    node.jobs.on_own_request = auditor.record_own
    process.on_reload += auditor.configure, partial(setattr, node.policy, "settings")
    process.metrics.append(partial(metrics.samples, node, auditor, settings.metrics.max_services))
    server = UniServer(settings, credentials, auditor)
    with contextlib.closing(env), contextlib.closing(server):
        node.persistence.error = store.error
        node.recovery.miss(contents.damaged)
        node.reconciler.guard.doubtful = list(contents.doubtful)
        node.reconciler.sets.start(contents.sets)
        node.start(contents.records, contents.outcomes)
        log.info("epoch %d, with %d records", contents.epoch, len(contents.records))
        del contents
        await _warm_up(node, env, resourced, settings.starts_flowstream)
        server.listen(settings.admin_socket)
        periodic = asyncio.ensure_future(_run_periodic(server, credentials))
        if settings.broker.addresses:
            from signald.adapters.broker import Registrar
            from signald.adapters.broker_reports import Reporter

            registrar = Registrar(settings, credentials, Reporter(node, auditor.events))
            process.on_reload.append(registrar.configure)
            await registrar.start()
        await process.run_until_stopped()
        periodic.cancel()


async def _warm_up(
    node: SignallingNode, env: DaemonEnvironment, resourced: Resourced, is_starting: bool
) -> None:
    """Waits until a request or a packet just after `sigmgr start` would be served."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(MAX_WARM_UP):
            await env.link.registered.wait()
            # A plugin refuses for as long as the flowstream behind it is still starting.
            while node.reconciler.platform_error and (is_starting or not resourced.has_refused):
                await asyncio.sleep(0.005)
    if node.reconciler.platform_error:
        log.warning("%s", node.reconciler.platform_error)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(MAX_LOADING):
            for service in list(node.table.services.values()):
                while service.share.asking:
                    await asyncio.sleep(0.005)


async def _run_periodic(server: UniServer, credentials: tls.Credentials | None) -> None:
    """Follows renewed certificates, closes stalled connections, and notes failures as events."""
    while True:
        await asyncio.sleep(0.5)
        tls.follow_files(credentials)
        server.sweep()
        server.auditor.events.review()


def parser() -> argparse.ArgumentParser:
    description = "Signals services along their routes and serves the Service-UNI."
    return daemon.parser("signald", description)


@cli.entry
def main() -> int:
    return daemon.main("signald", serve, parser())


if __name__ == "__main__":
    sys.exit(main())
