"""The flowtrace command."""

import argparse
import io
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from flowsig.runtime import cli, pcap
from flowsig.runtime.logs import printable
from flowsig.text import quoted
from flowtrace import probes, report, scripts
from flowtrace.errors import BadInput, TraceError
from flowtrace.names import Names
from flowtrace.packet import Packet
from flowtrace.results import Hop, Trace
from flowtrace.tracer import Observer, Tracer

_EXAMPLE = """examples:
  sudo flowtrace 198.19.0.2
  sudo flowtrace -n -p 'IP / tcp{dst=443} / mss(9000) / MPCAPABLE' 198.19.0.2
  sudo flowtrace -s examples/flowtrace/ftp_nat.py 198.19.0.2

Exit status: 0 the destination answered, 1 it did not or no probe could be sent, 2 bad input."""
_DEFAULT_OPTIONS = "MSS/SACKP/TS/WSCALE/MPCAPABLE"
_ETHERNET = {4: bytes(12) + b"\x08\0", 6: bytes(12) + b"\x86\xdd"}


class _Output(Observer):
    """Feeds the report, the capture and the look-ups of names."""

    def __init__(self, options: argparse.Namespace, source: str, stack: ExitStack) -> None:
        self._path, self._source, self._stack = options.pcap, source, stack
        self._capture: pcap.Writer | None = None
        is_quiet = _is_script(options) and not options.verbose and not options.json
        self._names = None if options.numeric or is_quiet else Names()
        name_of: report.Namer = self._names.of if self._names else lambda _: None
        self._report = Observer()
        if options.json:
            self._report = report.Json(name_of)
        elif not is_quiet:
            self._report = report.Text(options.host, name_of, is_verbose=options.verbose)

    def _writer(self) -> pcap.Writer | None:
        """Opens the capture late, so that a run that cannot start leaves an old file alone."""
        if self._capture is None and self._path is not None:
            try:
                file = self._stack.enter_context(Path(self._path).open("wb"))  # noqa: SIM115
            except OSError as error:
                raise BadInput(f"{self._path}: {error.strerror}") from None
            self._capture = pcap.Writer(file)
        return self._capture

    def packet(self, time_ns: int, packet: Packet) -> None:
        if writer := self._writer():
            writer.write(time_ns, _ETHERNET[packet.version] + packet.data)
        if self._names and packet["ip.src"] != self._source:
            self._names.start(packet["ip.src"])

    def begin(self, source: str, destination: str, probe: str) -> None:
        self._writer()
        self._report.begin(source, destination, probe)

    def hop(self, hop: Hop) -> None:
        self._report.hop(hop)

    def end(self, trace: Trace) -> None:
        self._report.end(trace)


def _is_script(options: argparse.Namespace) -> bool:
    return options.script is not None or options.inline is not None


def _probe(options: argparse.Namespace) -> str:
    if options.probe is not None:
        return str(options.probe)
    if options.icmp:
        return "IP/ICMP"
    port = 80 if options.port is None else options.port
    return f"IP/udp{{dst={port}}}" if options.udp else f"IP/tcp{{dst={port}}}/{_DEFAULT_OPTIONS}"


def _run(options: argparse.Namespace) -> int:
    is_script = _is_script(options)
    if options.arguments and not is_script:
        raise BadInput(
            f"one HOST is traced at a time, so {quoted(options.arguments[0])} is too many"
        )
    if options.port is not None and (is_script or options.icmp or options.probe is not None):
        raise BadInput("-d goes with the usual probe or -u; in -p, write tcp{dst=PORT}")
    if options.first > options.last:
        raise BadInput(f"-M {options.first} is beyond -m {options.last}")
    if options.pcap == "-":
        raise BadInput("-f needs a file: the report goes to standard output")
    probe = _probe(options)
    needs_ip6 = probes.parse(probe).needs_ip6
    tracer = Tracer(
        options.host,
        version=options.family or (6 if needs_ip6 else None),
        interface=options.interface,
        ttls=range(options.first, options.last + 1),
        timeout=options.timeout,
        tries=options.tries,
    )
    with ExitStack() as stack:
        tracer.observer = _Output(options, tracer.source, stack)
        if is_script:
            if options.json:
                stack.enter_context(redirect_stdout(sys.stderr))
            return scripts.run(options.script, options.inline, tracer, options.arguments)
        return 0 if tracer.trace(probe, infer=not options.no_infer).answer else 1


def _up_to(maximum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or len(text) > 9 or not 1 <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"{quoted(text)} is not a number from 1 to {maximum}")
        return int(text)

    return number


def parser() -> argparse.ArgumentParser:
    description = "Shows which hop on the way to a host changes which field of a packet."
    result = cli.parser(
        "flowtrace", description, _EXAMPLE, "-V", usage="%(prog)s [OPTION...] HOST [ARGUMENT...]"
    )
    add = result.add_argument
    add("host", metavar="HOST", help="a name or an address")
    add("arguments", nargs="*", metavar="ARGUMENT", help="for a script")

    group = result.add_argument_group(f"what is sent (default: a SYN with {_DEFAULT_OPTIONS})")
    add = group.add_mutually_exclusive_group().add_argument
    add("-u", "--udp", action="store_true", help="a UDP datagram")
    add("-I", "--icmp", action="store_true", help="an ICMP echo")
    add("-p", "--probe", help="headers and options, with / between them")
    add("-s", "--script", metavar="FILE", help="run main(tracer, arguments) of a Python file")
    add("-l", "--inline", metavar="CODE", help="run Python that uses tracer and arguments")
    group.add_argument("-d", "--port", type=_up_to(65535), help="of the destination (default: 80)")
    group.add_argument(
        "--no-infer", action="store_true", help="send no further probes for NATs and proxies"
    )

    group = result.add_argument_group("how")
    add = group.add_mutually_exclusive_group().add_argument
    add("-4", dest="family", action="store_const", const=4, help="use IPv4")
    add("-6", dest="family", action="store_const", const=6, help="use IPv6")
    add = group.add_argument
    add("-i", "--interface", metavar="NAME", help="send through this interface")
    add("-M", "--first", type=_up_to(255), default=1, metavar="TTL", help="default: 1")
    add("-m", "--last", type=_up_to(255), default=30, metavar="TTL", help="default: 30")
    add("-t", "--timeout", type=float, default=1.0, metavar="S", help="for a reply (default: 1)")
    add("-q", "--tries", type=_up_to(10), default=2, metavar="N", help="for a hop (default: 2)")

    add = result.add_argument_group("output").add_argument
    add("-n", "--numeric", action="store_true", help="look up no names of hops")
    add("-v", "--verbose", action="store_true", help="every value; with a script, its traces")
    add("-j", "--json", action="store_true", help="one JSON object for each trace")
    add("-f", "--pcap", metavar="FILE", help="write the probes and their replies")
    return result


@cli.entry
def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_intermixed_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(options)
    except TraceError as error:
        print(printable(f"flowtrace: {error}"), file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(printable(f"flowtrace: {cause}"), file=sys.stderr)
        return 2 if error.filename else 1
    return status
