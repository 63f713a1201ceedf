"""The flowbench command."""

import argparse
import json
import math
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from flowbench import cycles, method, report
from flowbench.errors import BenchError
from flowbench.method import Plan, Rate
from flowbench.ports import Port
from flowbench.tester import GENERATORS, Tester
from flowbench.traffic import MIN_SIZE, Traffic
from flowsig.bpf.asm import BudgetError
from flowsig.bpf.programs import VerifierError
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError
from flowsig.runtime import cli
from flowsig.runtime.logs import printable
from flowsig.text import NotText, decoded

T = TypeVar("T")

_MAX_SIZE = 9216
_FACTORS = {"": 1, "k": 10**3, "m": 10**6}
_EXAMPLE = """examples:
  flowbench run eth1 eth2 --to-mac 02:00:00:00:00:07 --flows 1,100k --plot box.png
  flowbench cycles Firewall --config 'allow udp dst port 9'"""


class _BadInput(Exception):
    pass


def _run(options: argparse.Namespace) -> None:
    try:
        sending, receiving = Port(options.sending), Port(options.receiving)
        if options.plot:
            report.check_plotting(options.plot)
    except BenchError as error:
        raise _BadInput(error) from None
    base = _traffic(options)._replace(to_mac=options.to_mac or receiving.mac, from_mac=sending.mac)
    if max(options.flows) > base.max_flows:
        raise _BadInput(f"--sources {base.sources} has room for {base.max_flows} flows")
    if max(options.sizes) > sending.mtu + 18:
        raise _BadInput(f"{sending.text} sends frames of at most {sending.mtu + 18} bytes")
    if options.plot and not os.access(options.plot.parent, os.W_OK):
        raise _BadInput(f"cannot write to {options.plot.parent}")
    plan = Plan(options.seconds, options.loss / 100, options.steps, options.rates)
    cases = [base._replace(size=s, flows=f) for s in options.sizes for f in options.flows]
    console = Console(stderr=True, color_system="auto" if cli.has_colour(sys.stderr) else None)
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with Tester(sending, receiving, GENERATORS.get(options.sink)) as tester, bar:
        task, results = bar.add_task("probing", total=len(cases) * plan.trials), []
        # The largest frames, as a generator that cannot send them is of no use.
        passed_over = tester.choose(max(cases), options.generator)
        for each in cases:
            bar.update(task, description=f"{each.size} bytes, {each.flows} flows")
            results.append(method.measure(tester, each, plan, lambda n: bar.advance(task, n)))
    run = {
        "kernel": platform.release(),
        "generator": tester.generator,
        "passed_over": passed_over,
        "seconds": plan.seconds,
        "tolerated_loss": plan.loss,
        "results": results,
    }
    _print(options, run, report.run_text)
    if options.plot:
        report.plot(run, options.plot)


def _cycles(options: argparse.Namespace) -> None:
    try:
        config = options.config if options.file is None else decoded(options.file.read_bytes())
    except (OSError, NotText) as error:
        raise _BadInput(f"cannot read {options.file}: {error}") from None
    traffics = [_traffic(options)._replace(size=size) for size in options.sizes]
    run = cycles.measure(options.type, config, options.nics, traffics, options.rounds)
    _print(options, run, report.cycles_text)


def _traffic(options: argparse.Namespace) -> Traffic:
    return Traffic(sources=options.sources, destinations=options.destinations, port=options.port)


def _print(options: argparse.Namespace, run: Any, text: Callable[[Any], str]) -> None:
    print(json.dumps(run) if options.json else text(run))


def _typed(reader: Callable[[str], T]) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            return reader(text.strip())
        except PmError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def _list(reader: Callable[[str], T]) -> Callable[[str], list[T]]:
    return _typed(lambda text: list(dict.fromkeys(reader(e.strip()) for e in text.split(","))))


def _number(text: str, minimum: float, maximum: float) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)([km]?)", text, re.I | re.A)
    number = float(found[1]) * _FACTORS[found[2].lower()] if found else math.nan
    if not minimum <= number <= maximum:
        raise a.expected(f"a number from {minimum:,} to {maximum:,}", text)
    return number


def _whole(minimum: int, maximum: int) -> Callable[[str], int]:
    return lambda text: round(_number(text, minimum, maximum))


def _rate(text: str) -> Rate:
    if text.endswith("%"):
        return Rate(_number(text[:-1], 0.01, 1000) / 100, is_share=True)
    return Rate(_number(text, 1, 10**9))


def parser() -> argparse.ArgumentParser:
    description = "Measures a middlebox from outside, or what a PM costs for each packet."
    result = cli.parser("flowbench", description, _EXAMPLE)
    commands = result.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: object, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=function)
        option(command, "--sizes", "N,...", _list(_whole(MIN_SIZE, _MAX_SIZE)), "64,512,1518",
               "bytes in a frame, with its CRC")  # fmt: skip
        for end, default in (("sources", "198.18.0.0/24"), ("destinations", "198.19.0.2")):
            option(command, f"--{end}", "PREFIX", a.prefix4, default, f"the packets' {end}")
        option(command, "--port", "N", _whole(1, 65535), "9", "the packets' UDP destination port")
        command.add_argument("--json", action="store_true", help="print JSON in place of tables")
        return command

    def option(
        command: Any, name: str, shown: str, reader: Callable[[str], Any], default: str, text: str
    ) -> None:
        text = f"{text} (default: {default})".replace("%", "%%")
        command.add_argument(name, metavar=shown, type=_typed(reader), default=default, help=text)

    run = add("run", _run, "loss-free rate and latency of the device between two interfaces")
    run.add_argument("sending", metavar="SEND", help="an interface, or NAMESPACE/INTERFACE")
    run.add_argument("receiving", metavar="RECEIVE", help="likewise")
    run.add_argument(
        "--to-mac",
        metavar="MAC",
        type=_typed(a.ethernet),
        help="the device's own, if it routes (default: that of RECEIVE)",
    )
    option(run, "--flows", "N,...", _list(_whole(1, 10**9)), "1,10k", "numbers of flows")
    option(run, "--rates", "RATE,...", _list(_rate), "10%,50%,90%",
           "for latency: packets a second, or shares of the loss-free rate")  # fmt: skip
    option(run, "--seconds", "S", lambda text: _number(text, 0.01, 3600), "1", "of one trial")
    option(run, "--loss", "PERCENT", lambda text: _number(text.removesuffix("%"), 0, 99), "0",
           "what a trial may lose and still pass")  # fmt: skip
    option(run, "--steps", "N", _whole(1, 30), "8", "of the search for the loss-free rate")
    run.add_argument("--generator", choices=GENERATORS, help="default: the first that works")
    run.add_argument("--sink", choices=GENERATORS, help="the hook on RECEIVE (default: tc)")
    run.add_argument("--plot", metavar="FILE", type=Path, help="a .png, .svg or .pdf to write")

    cost = add("cycles", _cycles, "nanoseconds and cycles that a PM takes for a packet")
    cost.add_argument("type", metavar="TYPE", help="as in pm-add")
    given = cost.add_mutually_exclusive_group()
    given.add_argument("--config", metavar="TEXT", default="", help="its configuration")
    given.add_argument("--file", metavar="FILE", type=Path, help="holds its configuration")
    cost.add_argument(
        "--nics",
        nargs=2,
        metavar=("IN", "OUT"),
        default=["eth0", "eth1"],
        help="the names of its two ports (default: eth0 eth1)",
    )
    option(cost, "--rounds", "N", _whole(1, 10**8), "100k", "packets in each of five runs")
    return result


@cli.entry
def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        options.run(options)
    except (_BadInput, PmError, BudgetError) as error:
        return _fail(error, 2)
    except BrokenPipeError:
        raise
    except PermissionError as error:
        return _fail(f"{error}; flowbench needs root", 1)
    except (BenchError, VerifierError, OSError) as error:
        return _fail(error, 1)
    return 0


def _fail(cause: object, status: int) -> int:
    print(printable(f"flowbench: {cause}"), file=sys.stderr)
    return status
