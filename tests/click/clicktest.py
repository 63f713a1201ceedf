"""Runs a test of Click's own suite, with stand-ins for the elements that read and write files."""

import re
import shlex
from fractions import Fraction
from ipaddress import IPv4Address

from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_SSRR

from clickc import running
from flowsig.click.context import ANNO_FIELDS, BARE_IP
from flowsig.click.element import Element
from flowsig.click.elements.printing import Printer
from flowsig.click.elements.sources import Source
from flowsig.compiler.ir.types import U8
from flowsig.pm import arguments as a
from tests.pm.engines import both_of

_NAMES = {
    "ip_src": "src",
    "ip_dst": "dst",
    "ip_proto": "proto",
    "paint": "link",
    "direction": "link",
}
_PROTOCOLS = {"T": 6, "U": 17, "I": 1, "icmp": 1}
_DIRECTIONS = str.maketrans("><", "01")
_ECN = ["no", "ect1", "ect2", "ce"]


class Case:
    def __init__(self, path):
        self.files, self.expected, self.ignored = {}, {}, ["!.*"]
        for head, body in re.findall(r"^%(\w.*)\n((?:(?!%\w).*\n?)*)", path.read_text(), re.M):
            kind, *names = [each for each in head.split() if not each.startswith("-")]
            if kind == "script":
                self.script = body.replace("\\\n", "")
            elif kind == "file":
                self.files |= dict.fromkeys(names, body)
            elif kind == "expect":
                self.expected |= dict.fromkeys(names or ["stdout"], _lines(body))
            elif kind.startswith("ignore"):
                self.ignored += (
                    each if kind == "ignorex" else _regex(each) for each in _lines(body)
                )

    def runs(self):
        """Each configuration that the script gives to `click`, with where its messages go."""
        command = r"""^\s*(?:\$VALGRIND )?click ((?:"(?:[^"\\]|\\.)*"|'[^']*'|[^\n|"'])*)"""
        for found in re.findall(command, self.script, re.M | re.S):
            words = [each.replace("\\$", "$") for each in shlex.split(found) if each != "--simtime"]
            if "<" in words:
                self.files["-"] = self.files[words[words.index("<") + 1]]
            errors = next((each[2:] for each in words if each.startswith("2>")), "stderr")
            yield words[1] if words[0] == "-e" else self.files[words[0]], errors

    def differences(self, written):
        for name, lines in written.items():
            lines = [each for each in _lines("\n".join(lines)) if not self._is_ignored(each)]
            expected = [
                each for each in self.expected.get(name, lines) if not self._is_ignored(each)
            ]
            if len(lines) != len(expected) or not all(
                map(re.fullmatch, map(_regex, expected), lines)
            ):
                yield name, lines, expected

    def _is_ignored(self, line):
        return any(re.fullmatch(each, line) for each in self.ignored)


def _lines(text):
    return [each.rstrip() for each in text.splitlines() if each.strip()]


def _regex(line):
    parts = re.split(r"\{\{(.*?)\}\}(?!\})", line)
    return "".join(f"(?:{each})" if at % 2 else re.escape(each) for at, each in enumerate(parts))


def _packets(text):
    """Of an IP summary dump: the time, the paint and the packet."""
    names, common = [], {}
    for line in _lines(text):
        if line.startswith("!data"):
            names = [_NAMES.get(each, each) for each in line.split()[1:]]
        elif line.startswith("!proto"):
            common["proto"] = line.split()[1]
        elif line[0] not in "!#":
            given = {k: v for k, v in zip(names, a.words(line), strict=False) if v not in ".-"}
            time = int(Fraction(given.get("timestamp", 0)) * a.SECOND)
            yield time, int(given.get("link", "0").translate(_DIRECTIONS)), _packet(common | given)


def _packet(given):
    def number(name, default=0):
        return int(given.get(name, default))

    protocol = _PROTOCOLS.get(given.get("proto", "T")) or number("proto")
    ip = IP(src=given.get("src", "0.0.0.0"), dst=given.get("dst", "0.0.0.0"), proto=protocol, id=0)
    ip.ttl, ip.tos = number("ip_ttl", 100), _ECN.index(given.get("ip_ecn", "no"))
    ip.len = number("ip_len") or None
    if route := given.get("ip_opt"):
        hops = route.removeprefix("ssrr{").removesuffix("}").split(",")
        pointer = 4 + 4 * next(at for at, each in enumerate(hops) if each[0] == "^")
        ip.options = [IPOption_SSRR(pointer=pointer, routers=[each.strip("^") for each in hops])]
    ports = {"sport": number("sport"), "dport": number("dport")}
    edges = [int(each) for each in re.findall(r"\d+", given.get("tcp_opt", ""))]
    sacks = [("SAck", tuple(edges))] if edges else []
    flags = given.get("tcp_flags", 0)
    inner = {
        6: TCP(
            **ports,
            seq=number("tcp_seq"),
            ack=number("tcp_ack"),
            flags=flags,
            window=0,
            options=sacks,
        ),
        17: UDP(**ports),
        1: ICMP(id=number("icmp_flowid"), seq=number("icmp_seq")),
    }.get(protocol, b"")
    return bytes(ip / inner / a.data(given.get("payload", "")))


def _field(name, data, anno):
    ip = IP(data)
    if name == "direction":
        return "><"[_field("link", data, anno)]
    name = _NAMES.get(name, name)
    if name == "link":
        return anno["user"][ANNO_FIELDS["PAINT"]]
    if name == "timestamp":
        return f"{anno['timestamp'] / a.SECOND:.6f}"
    if name == "payload":
        return '"' + repr(data[ip.ihl * 4 + ip.dataofs * 4 :])[2:-1].replace("\\x00", "\\000") + '"'
    if name == "tcp_opt":
        edges = dict(ip[TCP].options).get("SAck", ())
        return ";".join(f"sack{x}-{y}" for x, y in zip(edges[::2], edges[1::2], strict=True)) or "."
    if name == "ip_opt":
        hops = [str(IPv4Address(data[at : at + 4])) for at in range(23, 20 + data[21], 4)]
        hops[data[22] // 4 - 1] = "^" + hops[data[22] // 4 - 1]
        return f"ssrr{{{','.join(hops)}}}"
    return {
        "proto": lambda: {6: "T", 17: "U", 1: "I"}[ip.proto],
        "ip_ecn": lambda: _ECN[ip.tos & 3],
        "ip_capture_len": lambda: len(data),
        "payload_len": lambda: ip.len - ip.ihl * 4,
        "tcp_seq": lambda: int.from_bytes(data[24:28]),
        "tcp_flags": lambda: str(ip[TCP].flags) or ".",
    }.get(name, lambda: getattr(ip, name.removeprefix("ip_").removeprefix("tcp_")))()


def stand_ins(case):
    class FromIPSummaryDump(Source):
        positional, keywords, ignored = "FILE", "STOP ACTIVE", "CHECKSUM ZERO TIMING"

        def configure(self, args):
            self.device, self.is_late = self.name, not args.get("ACTIVE", a.boolean, True)
            self.packets = list(_packets(case.files[args.need("FILE", str)]))
            self.limit, self.stops = len(self.packets), False

        def frames(self):
            for time, paint, packet in self.packets:
                yield time + self.is_late, bytes([paint]) + bytes(13) + packet

        def receive(self, ctx):
            ctx.b.clear(ctx.annotations)
            ctx.b.set(ctx.annotation("PAINT"), ctx.read(U8, 0))
            ctx.b.set(ctx.annotations.timestamp, ctx.pm.now())
            ctx.view = BARE_IP
            ctx.b.set(ctx.destination, ctx.ip().destination)
            ctx.send(0)

    class ToIPSummaryDump(Printer):
        ports, positional, keywords, wanted, pulls = "1/0", "FILE", "FIELDS CONTENTS", 200, True

        def configure(self, args):
            self.file, self.is_active = args.need("FILE", str), True
            self.fields = args.get("FIELDS", a.words, None) or args.need("CONTENTS", a.words)

        def line(self, data, length, anno):
            fields = (str(_field(each, data, anno)) for each in self.fields)
            return f"{'stdout' if self.file == '-' else self.file}\0{' '.join(fields)}"

    class DriverManager(Element):
        ports, takes_rest = "0/0", True

        def configure(self, args):
            # Here it may start a source once another has ended. What it prints is not compared.
            allowed = r"wait_stop|wait|pause|stop|write \w+\.active true|(print|read) .*"
            assert all(re.fullmatch(allowed, each) for each in args.rest), args.rest

    return {each.__name__: each for each in (FromIPSummaryDump, ToIPSummaryDump, DriverManager)}


def run(case):
    """The lines of each file that the script's configurations write."""
    written = {}
    for text, errors in case.runs():

        def printed(line, errors=errors):
            file, _, line = line.rpartition("\0")
            written.setdefault(file or errors, []).append(line)

        module = running.module_of(text)
        with both_of(module) as box:
            list(running.run(module, box, running.made(module, 0, None), printed))
    return written
