"""svcmgrd's command line."""

import argparse
import os
import sys

from flowsig.runtime import cli

_EPILOG = """\
examples:
  svcmgrd                              type commands; 'help' lists them
  svcmgrd plan office.toml             show what applying a service file would change
  svcmgrd apply office.toml            set it up, or update it
  svcmgrd apply network/ --prune       make the services those of a folder
  svcmgrd rollback office              take its last change back
  svcmgrd -k service.svc               run a command file
  svcmgrd --json service-list          run one command

exit status: 0 done, 1 a request failed, 2 bad input (nothing was sent),
3 plan --exit-code found a difference"""


def parser() -> argparse.ArgumentParser:
    description = "The Service Manager: define service chains, and ask platforms to run them."
    result = cli.parser("svcmgrd", description, _EPILOG, allow_abbrev=False)
    add = result.add_argument
    add("command", nargs="*", metavar="COMMAND", help="one command and its arguments")
    add(
        "-k",
        dest="file",
        help="check this command or service file, then run it; - is standard input",
    )
    add(
        "-c",
        dest="config",
        metavar="FILE",
        help="default: $SVCMGRD_CONF, or svcmgrd.conf in ~/.config or /etc",
    )
    add("--check", action="store_true", help="only check the commands; send nothing")
    add("--json", action="store_true", help="print one JSON object for each reply or show command")
    add("--prune", action="store_true", help="for plan and apply: delete what has no file any more")
    add("--exit-code", action="store_true", help="for plan: exit with 3 if there is a difference")
    add("--confirm", metavar="SECONDS", help="for apply: go back unless confirm comes in time")
    add("--in", dest="inside", metavar="NIC", help="for import: the NIC towards the clients")
    add("--out", dest="outside", metavar="NIC", help="for import: the NIC towards the world")
    return result


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    arguments = parser().parse_intermixed_args(argv)
    options = (
        ("--in", arguments.inside, ["import"]),
        ("--out", arguments.outside, ["import"]),
        ("--prune", arguments.prune or None, ["plan", "apply"]),
        ("--exit-code", arguments.exit_code or None, ["plan"]),
        ("--confirm", arguments.confirm, ["apply"]),
    )
    for flag, value, commands in options:
        if value is not None:
            if "".join(arguments.command[:1]).lower() not in commands:
                parser().error(f"{flag} needs the command {' or '.join(commands)}")
            arguments.command += [flag] if value is True else [flag, value]
    if arguments.command and arguments.file is not None:
        parser().error("give a command or -k FILE, not both")
    if not arguments.command and arguments.file is None:
        if not os.isatty(0):
            arguments.file = "-"
        elif arguments.check:
            parser().error("--check needs -k FILE")
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    from flowsig.lang import CommandError
    from flowsig.lang.table import line_of
    from flowsig.runtime.errors import StartError
    from flowsig.runtime.terminal import report
    from svcmgrd.session import Session, Status, new_interpreter

    interpreter = new_interpreter()
    try:
        if arguments.file is not None:
            plan = interpreter.run_file(arguments.file)
        else:
            plan = interpreter.run_line(line_of(arguments.command))
        if arguments.check:
            return Status.DONE
        with Session(arguments.config, as_json=arguments.json) as session:
            if arguments.file is not None or arguments.command:
                return session.carry_out(plan)
            from svcmgrd.repl import Repl

            Repl(interpreter, session).run()
            return Status.DONE
    except (CommandError, StartError) as error:
        report(error)
        return Status.BAD_INPUT


@cli.entry
def main(argv: list[str] | None = None) -> int:
    return int(_run(_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
