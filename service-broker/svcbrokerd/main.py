"""`svcbrokerd`: the command line."""

import argparse
from pathlib import Path

from flowsig.runtime import cli, settings
from flowsig.runtime.process import control
from flowsig.runtime.process.supervisor import DaemonGroup
from flowsig.runtime.security import tls
from flowsig.runtime.settings import Settings

_EXAMPLES = """example:
  sigmgr init broker provider0 192.0.2.5
  sigmgr pki sign broker provider0
  svcbrokerd start"""
_COMMANDS = {
    "start": "start the broker, and return when it is ready",
    "stop": "stop the broker; services go on",
    "restart": "stop, then start",
    "status": "say whether it runs; exit status 3 if not",
    "run": "like start, but stay in the foreground",
    "reload": "read tenants, limits and the log again, without a restart",
    "backup": "copy the store into a new file, also while it is in use",
    "restore": "put a backup in the store's place, in SQLite or in etcd",
}


def parser() -> argparse.ArgumentParser:
    description = "The Service Broker: finds the route, the platforms and the providers."
    result, common = control.command_line("svcbrokerd", description, _EXAMPLES)
    commands = result.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, parents=[common], help=purpose, description=purpose)
        if name == "status":
            command.add_argument("--json", action="store_true", help="print one JSON object")
        elif name in ("backup", "restore"):
            command.add_argument("file", type=Path)
    return result


def _files(own: Settings, for_writing: bool) -> tuple[Path | None, ...]:
    if for_writing:
        return (own.svcbrokerd.log,)
    of_peers = (each for peer in own.peers.values() for each in (peer.authority, peer.revoked))
    return own.path, *tls.files_of(own, platform=True), *of_peers


def _run(options: argparse.Namespace) -> int:
    own = settings.for_broker(getattr(options, "config", None))
    if options.command in ("backup", "restore"):
        # The supervisor stays in this process, and has no use for all that this imports.
        from svcbrokerd.backup import commands

        return int(getattr(commands, options.command)(own, options.file))
    group = DaemonGroup(
        f"the broker of {own.svcbrokerd.provider}",
        "supervisor",
        {"svcbrokerd": "svcbrokerd.daemon"},
        ("svcbrokerd",),
        settings.for_broker,
        _files,
    )
    if options.command == "status":
        return control.status(group, own, as_json=options.json)
    return int(getattr(control, options.command)(group, own))


@cli.entry
def main() -> int:
    return control.carry_out("svcbrokerd", parser().parse_args(), _run)
