"""The clickc command."""

import argparse
import contextlib
import heapq
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Literal

from clickc import captures, listing, running
from clickc.running import Frame
from flowsig.bpf.asm import BudgetError
from flowsig.click.language import ClickError
from flowsig.middleboxes.click import Click
from flowsig.pm import handlers
from flowsig.pm.module import PmError
from flowsig.pm.standalone.context import check_size
from flowsig.pm.standalone.runner import Standalone
from flowsig.runtime import cli, pcap
from flowsig.runtime.logs import printable
from flowsig.text import NotText, decoded, quoted, suggestion

_EXAMPLE = """examples:
  clickc check router.click
  clickc run router.click --in eth0=in.pcap --out eth1=out.pcap --handler rt.table
  clickc graph router.click | dot -Tsvg > router.svg"""
_MAX_FILE_BYTES = 2**24
_PROGRESS_EVERY = 1000


class _BadInput(Exception):
    pass


def _opened(path: str, mode: Literal["rb", "wb"], stack: contextlib.ExitStack) -> BinaryIO:
    if path == "-":
        return sys.stdin.buffer if mode == "rb" else sys.stdout.buffer
    return stack.enter_context(Path(path).open(mode))


def _module(options: argparse.Namespace) -> Click:
    with contextlib.ExitStack() as stack:
        data = _opened(options.file, "rb", stack).read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise _BadInput(f"{options.file} has more than {_MAX_FILE_BYTES} bytes")
    try:
        text = decoded(data)
    except NotText as error:
        raise _BadInput(f"{options.file}:{error.line}: {error}") from None
    defined = {}
    for each in options.define:
        name, is_given, value = each.partition("=")
        defined[name.removeprefix("$")] = value
        if not is_given:
            raise _BadInput(f"--define takes NAME=VALUE, not {quoted(each)}")
    return running.module_of(text, defined)


def _check(options: argparse.Namespace) -> None:
    module = _module(options)
    check_size(module)
    graph = module.router.graph
    for remark in module.remarks:
        _tell(f"{options.file}: {remark}")
    _say(f"{options.file}: {len(graph.nodes)} elements, {len(graph.edges)} connections")


def _graph(options: argparse.Namespace) -> None:
    print("\n".join(listing.graph(_module(options).router)))


def _elements(options: argparse.Namespace) -> None:
    known = {str(each["name"]): each for each in listing.elements()}
    for name in options.names:
        if name not in known:
            raise _BadInput(f"{quoted(name)} is not supported{suggestion(name, known)}")
    chosen = [known[name] for name in options.names or known]
    if options.json:
        print(json.dumps({"elements": chosen}))
        return
    for each in chosen:
        print(f"{each.pop('name'):23} {each.pop('summary')}")
        for name, value in each.items() if options.names else ():
            if value:
                print(f"  {name:21} {' '.join(value) if isinstance(value, list) else value}")


def _assigned(text: str, devices: list[str], verb: str) -> tuple[str | None, str]:
    """Splits `DEVICE=FILE` into its parts. A bare `FILE` has no device."""
    device, is_named, path = text.partition("=")
    if is_named and device in devices:
        return device, path
    if is_named and "/" not in device and not Path(text).exists():
        known = ", ".join(devices) or "none"
        raise _BadInput(f"the configuration {verb} no device {quoted(device)}; it {verb} {known}")
    return None, text


def _inputs(
    options: argparse.Namespace, module: Click, stack: contextlib.ExitStack
) -> Iterator[Frame]:
    def frames(device: str, records: Iterator[tuple[int, bytes]]) -> Iterator[Frame]:
        return (Frame(time, device, data) for time, data in records)

    devices, streams = running.inputs_of(module), []
    for each in options.inputs:
        if not devices:
            raise _BadInput("the configuration reads no device, so it takes no --in")
        device, path = _assigned(each, devices, "reads")
        file = _opened(path, "rb", stack)
        streams.append(frames(device or devices[0], captures.read(file, path)))
    read = heapq.merge(*streams, key=lambda frame: frame.time)
    first = next(read, None)
    made = running.made(module, first.time if first else 0, options.limit)
    return heapq.merge(chain([first] if first else [], read), made, key=lambda frame: frame.time)


def _writers(
    options: argparse.Namespace, module: Click, stack: contextlib.ExitStack
) -> dict[str | None, pcap.Writer]:
    """Opens the output files, by device. The key None is for all that have no file of their own."""
    paths = dict(_assigned(each, running.outputs_of(module), "writes") for each in options.outputs)
    read = [_assigned(each, running.inputs_of(module), "reads")[1] for each in options.inputs]
    for path in filter(os.path.exists, paths.values()):
        if any(each != "-" and Path(path).samefile(each) for each in (options.file, *read)):
            raise _BadInput(f"{path} is an input: it would be overwritten")
    files = {
        path: pcap.Writer(_opened(path, "wb", stack)) for path in dict.fromkeys(paths.values())
    }
    return {device: files[path] for device, path in paths.items()}


def _run(options: argparse.Namespace) -> None:
    module, sent = _module(options), Counter[str]()
    for name in options.handlers:
        if handlers.find(module, name).read is None:
            raise _BadInput(f"the handler {quoted(name)} cannot be read")
    with contextlib.ExitStack() as stack:
        frames = _counted(_inputs(options, module, stack), sent)
        try:
            box = stack.enter_context(Standalone(module, options.engine))
        except PermissionError:
            raise _BadInput("the kernel's engine needs root; --engine interp does not") from None
        writers = _writers(options, module, stack)
        for time, device, data in running.run(module, box, frames, _tell):
            sent[f"to {device}"] += 1
            fallback = None if device == running.TO_SNIFFERS else writers.get(None)
            if writer := writers.get(device, fallback):
                writer.write(time, data)
        is_piped = any(each.rpartition("=")[2] == "-" for each in options.outputs)
        for name in options.handlers:
            text = box.read(name)
            for line in [f"{name}:"] * (len(options.handlers) > 1) + text.splitlines():
                (_tell if is_piped else _say)(line)
        dropped = {name: box.counters[name] for name in module.counters[3:]}
        counts = {"in": 0} | sent | dropped | {"looped": box.stranded}
        _tell(
            ", ".join(f"{count} {name}" for name, count in counts.items() if count or name == "in")
        )


def _counted(frames: Iterator[Frame], counts: Counter[str]) -> Iterator[Frame]:
    for frame in frames:
        counts["in"] += 1
        if counts["in"] % _PROGRESS_EVERY == 0 and sys.stderr.isatty():
            print(f"{counts['in']} in", end="\r", file=sys.stderr, flush=True)
        yield frame


def _say(line: str) -> None:
    print(printable(line))


def _tell(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a number of packets")
    return int(text)


def parser() -> argparse.ArgumentParser:
    description = "Compiles Click configurations to eBPF, and runs them on pcap files."
    result = cli.parser("clickc", description, _EXAMPLE)
    commands = result.add_subparsers(required=True, metavar="COMMAND")
    for name, action, summary in (
        ("check", _check, "compile a configuration, without asking the kernel"),
        ("graph", _graph, "print its elements and connections as Graphviz's DOT"),
        ("run", _run, "pass packets through it; nothing is sent anywhere"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        command.add_argument("file", metavar="FILE", help="the configuration; - is standard input")
        command.add_argument(
            "-D", "--define", action="append", default=[], metavar="NAME=VALUE", help="set $NAME"
        )
    for flag, name, metavar, summary in (
        ("--in", "inputs", "[DEVICE=]PCAP", "frames for a device; by default the first one read"),
        (
            "--out",
            "outputs",
            "[DEVICE=]PCAP",
            "what goes to a device, host or sniffers (default: the rest)",
        ),
        ("--handler", "handlers", "NAME", "print a handler, such as ELEMENT.count, at the end"),
    ):
        command.add_argument(
            flag, dest=name, action="append", default=[], metavar=metavar, help=summary
        )
    command.add_argument(
        "--engine",
        choices=("kernel", "interp"),
        default="interp",
        help="kernel needs root (default: interp)",
    )
    command.add_argument(
        "--limit",
        type=_count,
        metavar="N",
        help=f"the most packets of each source (default: its LIMIT, or {running.ENDLESS_LIMIT})",
    )
    command = commands.add_parser("elements", help="list the element classes, or describe some")
    command.set_defaults(action=_elements, file="")
    command.add_argument("names", nargs="*", metavar="CLASS")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    return result


@cli.entry
def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        options.action(options)
    except ClickError as error:
        _tell(f"{options.file}:{error.where.line}:{error.where.column}: {error.cause}")
    except (PmError, BudgetError) as error:
        _tell(f"{options.file}: {error}")
    except (_BadInput, captures.CaptureError) as error:
        _tell(f"clickc: {error}")
    except BrokenPipeError:
        raise
    except OSError as error:
        _tell(
            f"clickc: {error.filename}: {error.strerror}" if error.filename else f"clickc: {error}"
        )
        return 2 if error.filename else 1
    else:
        return 0
    return 2
