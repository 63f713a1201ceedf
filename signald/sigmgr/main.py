"""The command line of `sigmgr`. Most commands import their modules late, so that it starts fast."""

import argparse
from collections.abc import Callable
from pathlib import Path

from flowsig.runtime import cli, settings
from flowsig.runtime.process import control
from flowsig.runtime.process.supervisor import DaemonGroup
from flowsig.runtime.settings import Settings
from signald.sigmgr import certificates, daemons

_EXAMPLES = """examples:
  sigmgr init platform edge 192.0.2.10                       on a new host
  sigmgr pki sign platform edge --via 'ssh root@192.0.2.10'  where the authority is
  sigmgr doctor
  sigmgr start"""


def parser() -> argparse.ArgumentParser:
    description = "The Signaling Manager: runs signald, transportd and flowstream on a platform."
    result, common = control.command_line("sigmgr", description, _EXAMPLES)
    commands = result.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, parents=[common], help=purpose, description=purpose)

    certificates.add_init(
        command("init", "make this host's configuration, key and signing request")
    )
    doctor = command("doctor", "look for what is wrong with this host; exit status 1 if it fails")
    doctor.add_argument(
        "platforms", nargs="*", metavar="NAME@ADDRESS[#PORT]", help="try these neighbours too"
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    command("start", "start the daemons, and return when they are ready")
    command("stop", "stop the daemons; services go on forwarding").add_argument(
        "--flush", action="store_true", help="also remove all that Flowsig put into the kernel"
    )
    command("restart", "stop, then start")
    command("status", "say what runs; exit status 3 unless all does").add_argument(
        "--json", action="store_true", help="print one JSON object"
    )
    command("run", "like start, but stay in the foreground")
    command("reload", "read tenants, limits and logs again, without a restart")
    command("backup", "copy the store, also while it is in use").add_argument("file", type=Path)
    command("restore", "put a backup in the store's place").add_argument("file", type=Path)
    command("recover", "rebuild a head's records from the other platforms").add_argument(
        "platforms", nargs="*", metavar="NAME@ADDRESS[#PORT]", help="besides those that it knows"
    )
    command("promote", "take over the services of a dead head, as its replica").add_argument(
        "platform", nargs="?", default="", help="only that head's"
    )
    forget = command("forget", "stop waiting for a platform that is gone for good")
    forget.add_argument("platform", help="its name")
    forget.add_argument(
        "--head", action="store_true", help="instead, remove the services that it was the head of"
    )
    certificates.add_pki(commands.add_parser("pki", help="sign and revoke certificates"), common)
    return result


def _run(options: argparse.Namespace) -> int:
    if options.command in ("init", "pki"):
        return certificates.run(options)
    platform = settings.for_platform(getattr(options, "config", None))
    supervised = daemons.of(platform)
    match options.command:
        case "doctor":
            from signald.sigmgr.doctor import run as doctor

            return doctor.run(platform, options.platforms, as_json=options.json)
        case "stop":
            control.stop(supervised, platform)
            return daemons.flush(platform) if options.flush else 0
        case "status":
            return control.status(supervised, platform, as_json=options.json)
        case "start" | "restart" | "run" | "reload":
            step: Callable[[DaemonGroup, Settings], int] = getattr(control, options.command)
            return step(supervised, platform)
    from signald.sigmgr import backup

    match options.command:
        case "backup":
            return backup.backup(platform, options.file)
        case "restore":
            return backup.restore(platform, options.file)
        case "recover":
            return backup.recover(platform, options.platforms)
        case "promote":
            return backup.promote(platform, options.platform)
    return backup.forget(platform, options.platform, as_head=options.head)


@cli.entry
def main() -> int:
    return control.carry_out("sigmgr", parser().parse_args(), _run)
