"""The flowstream daemon: the Platform API on a local socket."""

import argparse
import asyncio
import contextlib
import logging
import subprocess
import sys
from functools import partial

import msgspec

from flowsig.bpf.programs import VerifierError
from flowsig.middleboxes import catalogue
from flowsig.nslp import platform_api as api
from flowsig.runtime import cli, ipc, settings
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import daemon
from flowstream import guard, metrics
from flowstream.compiling import Compiler
from flowstream.controller import Controller, protect, remove_all
from flowstream.flowstream_exec import ask
from flowstream.host.network import Network
from flowstream.host.nftables import NftError
from flowstream.maps.pins import InUse, PinFolder
from flowstream.shares.recording import packet_log

_MAX_PAUSE = 0.1

log = logging.getLogger(__name__)


async def serve(this: daemon.Daemon) -> None:
    try:
        own = this.settings
        controller = Controller(
            own.flowstream,
            own.sigmgr.run_dir,
            own.signald,
            own.sigmgr.user,
            own.key_file,
            own.sigmgr.state_dir / "drained",
        )
    except PermissionError as error:
        raise StartError(f"flowstream needs root: {error}") from None
    except VerifierError as error:
        raise StartError(f"{error}; Flowsig needs Linux 6.1 or later") from None
    compiler = Compiler(controller, this.settings.flowstream.xdp_nics)
    # Else the first set-up would wait for their import, on each platform in turn.
    for name, traits in catalogue.TYPES.items():
        if traits.is_plain:
            catalogue.kind(name)

    def answer(link: ipc.Link, message: bytes) -> None:
        link.send(compiler.answer(message))
        asked.set()

    def follow_host() -> None:
        controller.follow_host()
        controller.follow_shares()

    async def follow_requests() -> None:
        """Does what no reply need wait for, once for all requests that came together."""
        while True:
            asked.clear()
            controller.follow_shares()
            pause = controller.probe()
            # With no appliance to probe, only a request can bring one.
            await (asked.wait() if pause is None else asyncio.sleep(min(pause, _MAX_PAUSE)))

    async def write_packet_log() -> None:
        while True:
            await asyncio.sleep(packet_log.PAUSE)
            output.path = this.settings.flowstream.packet_log_file
            try:
                output.write(controller.logged())
            except Exception:
                log.exception("the packet log failed")

    output = packet_log.Output(None)
    me, max_services = this.settings.platform_id, this.settings.metrics.max_services
    this.metrics.append(partial(metrics.samples, controller, me, max_services))
    asked = asyncio.Event()
    path, loop = this.settings.platform_socket, asyncio.get_running_loop()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(controller.close)
        cleanup.callback(ipc.Server(path, this.settings.sigmgr.user, answer).close)
        cleanup.callback(path.unlink, missing_ok=True)
        loop.add_reader(controller.network.fileno(), follow_host)
        cleanup.callback(loop.remove_reader, controller.network.fileno())
        cleanup.callback(asyncio.ensure_future(follow_requests()).cancel)
        cleanup.callback(asyncio.ensure_future(write_packet_log()).cancel)
        await this.run_until_stopped()


def _flush(config: str | None) -> None:
    platform = settings.for_platform(config)
    try:
        folder = PinFolder(platform.flowstream.pin_dir)
    except InUse:
        reply = api.decode_reply(ask(platform.platform_socket, api.encode(api.Flush())))
        if not reply.ok:
            raise StartError(reply.cause) from None
        return
    with contextlib.closing(folder), contextlib.closing(Network()) as network:
        remove_all(folder, network, platform.sigmgr.run_dir)


def _protect(config: str | None) -> None:
    platform = settings.for_platform(config)
    nics = platform.flowstream.protect
    with contextlib.closing(Network()) as network:
        protect(network, nics)
    # With pins, this is no boot: the kernel has the services, and nobody might lift the rules.
    if platform.starts_flowstream and not any(platform.flowstream.pin_dir.glob("v*")):
        guard.guard_stored(_stored(platform), protects=bool(nics))


def _stored(platform: settings.Settings) -> tuple[api.Awaited, ...]:
    if not any(platform.sigmgr.state_dir.glob("*")):
        return ()
    command = [sys.executable, "-P", "-m", "signald.adapters.guard", str(platform.path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if done.returncode:
        raise StartError("the stored services are unknown, so their traffic is not held back")
    return msgspec.json.decode(done.stdout, type=api.Guard).awaited


def parser() -> argparse.ArgumentParser:
    result = daemon.parser("flowstream", "Loads services into this platform's kernel.")
    once = result.add_mutually_exclusive_group()
    once.add_argument(
        "--flush", action="store_true", help="remove all that Flowsig put into the kernel, and end"
    )
    once.add_argument(
        "--protect",
        action="store_true",
        help="hold back the stored services' traffic, put `protect` in force, and end",
    )
    return result


@cli.entry
def main() -> int:
    options = parser().parse_args()
    if not (options.flush or options.protect):
        return daemon.main("flowstream", serve, parser())
    try:
        (_flush if options.flush else _protect)(options.config)
    except (StartError, OSError, NftError) as error:
        print(f"flowstream: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
