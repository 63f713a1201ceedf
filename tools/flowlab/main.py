"""The flowlab command."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flowlab import lifecycle, network, programs, record, show
from flowlab.record import BadInput, Lab, LabError
from flowsig.runtime import cli
from flowsig.runtime.errors import StartError
from flowsig.runtime.logs import printable

_EXAMPLE = """example:
  flowlab up chain.svc --name demo
  flowlab exec demo operator svcmgrd -k chain.svc
  flowlab exec demo client ping 198.19.0.2
  flowlab down demo"""


class _Interrupted(BaseException):
    pass


def _up(options: argparse.Namespace) -> None:
    # Only this command reads command files and makes certificates; `exec` must start fast.
    from flowlab import configuration, domains, plan, topology
    from flowsig import lang

    record.home_of(options.name)
    client = plan.host_addresses(plan.CLIENT, options.client)
    server = plan.host_addresses(plan.SERVER, options.server)
    configure: Callable[[Lab, Sequence[configuration.Setting]], None]
    notes: list[str] = []
    if topology.is_topology(Path(options.file)):
        planned = domains.Domains(topology.read(Path(options.file)), client, server)
        nodes, configure = planned.nodes, planned.write
    else:
        try:
            survey = lang.survey(options.file)
        except lang.CommandError as error:
            raise BadInput(str(error)) from None
        if not survey.fprs:
            raise BadInput(
                f"{options.file} builds no FPR, so it speaks of no network; "
                "for a broker, give a topology"
            )
        nodes, operator, notes = plan.plan(survey.fprs, client, server)
        configure = partial(configuration.write, operator=operator, targets=survey.targets)
    file, disk = str(Path(options.file).absolute()), lifecycle.new_disk(options.name)
    lab = Lab(options.name, printable(file), disk, nodes, daemons=not options.no_daemons)
    extra = [configuration.parse_setting(text, lab) for text in options.set]
    for note in notes:
        _tell(note)
    lifecycle.up(lab, lambda: configure(lab, extra))
    print(printable(f"lab {lab.name} is up: {', '.join(nodes)}"))


def _exec(options: argparse.Namespace) -> None:
    lab = record.load(options.lab)
    node = lab.node(options.node)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise BadInput("exec needs a command: flowlab exec LAB NODE COMMAND...")
    programs.exec_on_node(lab, node, command, options.tenant)


def _show(options: argparse.Namespace) -> None:
    lab = record.load(options.lab)
    print(json.dumps(show.describe(lab)) if options.json else show.as_text(lab))


def _list(options: argparse.Namespace) -> None:
    labs = [record.load(name) for name in record.names()]
    if options.json:
        print(json.dumps({"labs": [{"name": lab.name, "file": lab.file} for lab in labs]}))
    elif labs:
        rows = [(lab.name, str(len(lab.nodes)), lab.file) for lab in labs]
        print(show.table([("LAB", "NODES", "FILE"), *rows]))
    else:
        print("there is no lab")


def _reboot(options: argparse.Namespace) -> None:
    if options.all == bool(options.node):
        raise BadInput("reboot takes the names of nodes, or --all")
    lifecycle.reboot(options.lab, options.node)


def _cut(options: argparse.Namespace) -> None:
    lab = record.load(options.lab)
    network.set_cut(lab, lab.node(options.node), options.nic, is_cut=True)


def _mend(options: argparse.Namespace) -> None:
    lab = record.load(options.lab)
    for node in [lab.node(options.node)] if options.node else lab.nodes.values():
        network.set_cut(lab, node, options.nic, is_cut=False)


def _down(options: argparse.Namespace) -> None:
    if not lifecycle.down(options.lab):
        _tell(f"there is no lab {options.lab}; nothing to do")


def parser() -> argparse.ArgumentParser:
    description = "Builds, in network namespaces, the network that a service's file speaks of."
    result = cli.parser("flowlab", description, _EXAMPLE)
    commands = result.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object, text: str, *, of_lab: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        if of_lab:
            command.add_argument("lab", metavar="LAB")
        return command

    up = add("up", _up, "build the network and start the daemons; sends no request", of_lab=False)
    up.add_argument(
        "file",
        metavar="FILE",
        help="a service file or a folder of them, a command file or a topology",
    )
    up.add_argument("--name", metavar="LAB", default="lab", help="default: lab")
    for host in ("client", "server"):
        up.add_argument(
            f"--{host}",
            metavar="ADDRESS[/PREFIX]",
            action="append",
            default=[],
            help=f"the {host}'s address, once for each IP version",
        )
    up.add_argument(
        "--set",
        metavar="[NODE:]SECTION.KEY=VALUE",
        action="append",
        default=[],
        help="a key for the sigmgr.conf of every platform, or of one; may be repeated",
    )
    up.add_argument("--no-daemons", action="store_true", help="start nothing on the platforms")

    run = add("exec", _exec, "run a command on a node, with its configuration and certificates")
    run.add_argument(
        "--tenant",
        metavar="NAME",
        help="run svcmgrd as this tenant, which `up --set` has configured; give it before LAB",
    )
    run.add_argument("node", metavar="NODE")
    run.add_argument("command", metavar="COMMAND...", nargs=argparse.REMAINDER)

    for printing in (
        add("show", _show, "print a lab's nodes, addresses and daemons"),
        add("list", _list, "print the labs that are up", of_lab=False),
    ):
        printing.add_argument("--json", action="store_true", help="as one JSON object")

    reboot = add("reboot", _reboot, "lose a node's processes and kernel state, and start it again")
    reboot.add_argument("node", metavar="NODE", nargs="*")
    reboot.add_argument("--all", action="store_true", help="every platform, at once")
    cut = add("cut", _cut, "cut a node's cables silently: its NICs keep their carrier")
    cut.add_argument("node", metavar="NODE")
    mend = add("mend", _mend, "mend a node's cables, or those of all nodes")
    mend.add_argument("node", metavar="NODE", nargs="?")
    for command in (cut, mend):
        command.add_argument("nic", metavar="NIC", nargs="*", help="default: all")
    add("down", _down, "remove a lab and end all that runs in it")
    return result


def _tell(text: str) -> None:
    for line in text.split("\n"):
        print(f"flowlab: {printable(line)}", file=sys.stderr)


def _interrupt(number: int, _: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, lifecycle.INTERRUPTS)  # a second must not cut the undo
    raise _Interrupted(number)


@cli.entry
def main() -> int:
    options = parser().parse_args()
    try:
        if options.run is not _list and os.geteuid() != 0:
            raise LabError("network namespaces need root; run this with sudo")
        if shutil.which("ip") is None:
            os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
            if shutil.which("ip") is None:
                raise LabError("the `ip` command is missing; install iproute2")
        if options.run is not _exec:
            for number in lifecycle.INTERRUPTS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signal.signal(number, _interrupt)
        options.run(options)
    except BrokenPipeError:
        raise
    except (LabError, StartError, OSError) as error:
        _tell(str(error))
        return getattr(error, "status", 1)
    except _Interrupted as interruption:
        _tell("interrupted")
        return 128 + int(interruption.args[0])
    return 0


if __name__ == "__main__":
    sys.exit(main())
