"""A trace as text, hop by hop as it is made, or as JSON."""

import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from flowsig.runtime.cli import has_colour
from flowsig.runtime.logs import printable
from flowtrace import packet as p
from flowtrace.changes import ROUTINE, Locator
from flowtrace.packet import Packet
from flowtrace.results import Change, Finding, Hop, Trace
from flowtrace.tracer import Observer

JSON_VERSION = 1
Namer = Callable[[str], str | None]

_BOLD, _DIM, _YELLOW = "1", "2", "1;33"
_MAX_VALUE_LENGTH = 48
_BOXES = {
    ("nat", "ip.src"): "a NAT rewrites ip.src, perhaps with the port",
    ("nat", "ip.dst"): "a NAT rewrites ip.dst, perhaps with the port",
    ("proxy", "tcp"): "a proxy ends the TCP connection",
    ("firewall", "tcp"): "a firewall resets the TCP connection",
}


class Json(Observer):
    def __init__(self, name_of: Namer) -> None:
        self._name_of, self._file = name_of, sys.stdout

    def end(self, trace: Trace) -> None:
        document = {
            "version": JSON_VERSION,
            "source": trace.source,
            "destination": trace.destination,
            "probe": trace.probe,
            "reached": trace.answer is not None,
            "nat_tested_to": trace.nat_tested_to,
            "hops": [self._hop(hop) for hop in trace.hops],
            "findings": [asdict(each) for each in trace.findings],
        }
        print(json.dumps(document, default=bytes.hex), file=self._file, flush=True)

    def _hop(self, hop: Hop) -> dict[str, Any]:
        return {
            "ttl": hop.ttl,
            "address": hop.address,
            "name": self._name_of(hop.address) if hop.address else None,
            "rtt_ms": hop.rtt_ms,
            "kind": hop.kind,
            "quoted": hop.quoted,
            "changes": [asdict(each) for each in hop.changes],
            "labels": hop.labels,
            "mtu": hop.mtu,
            "answer": dict(hop.reply) if hop.reply and not hop.quoted else None,
        }


class Text(Observer):
    def __init__(self, host: str, name_of: Namer, *, is_verbose: bool) -> None:
        self._host, self._name_of, self._is_verbose = host, name_of, is_verbose
        self._has_colour = has_colour(sys.stdout)

    def begin(self, source: str, destination: str, probe: str) -> None:
        self._locator, self._width = Locator(), max(len(source), len(destination), 15)
        self._silent: list[int] = []
        target = destination if self._host == destination else f"{self._host} ({destination})"
        self._say((f"flowtrace to {target} from {source}: {probe}", _BOLD))

    def hop(self, hop: Hop) -> None:
        news = [each for each in self._locator.add(hop) if not each.inferred_from]
        if hop.address is None:
            self._silent.append(hop.ttl)
            return
        self._say_silence()
        name = self._name_of(hop.address)
        self._say(
            (f"{hop.ttl:3}  {hop.address:{self._width}} {hop.rtt_ms:7.2f} ms", ""),
            (f"({name})" if name else "", ""),
            (_ending(hop), _BOLD),
            (", ".join(_change(Change(each.field, each.old, each.new)) for each in news), _YELLOW),
            (" ".join(_remarks(hop, {each.field for each in news})), _DIM),
        )
        if self._is_verbose:
            for change in hop.changes:
                self._say((f"       {_change(change, is_whole=True)}", _DIM))
            if hop.reply and not hop.quoted:
                for field, value in hop.reply.items():
                    self._say((f"       answer {field} {_value(field, value, True)}", _DIM))

    def end(self, trace: Trace) -> None:
        self._say_silence()
        self._say()
        for finding in trace.findings:
            self._say((f"{_place(finding, trace)}:", ""), (_what(finding), _YELLOW), gap=" ")
            if finding.inferred_from:
                self._wrap(f"Not seen, but inferred from {finding.inferred_from}.", "    ")
        if not trace.findings and any(hop.quote for hop in trace.hops):
            self._say(("No change but TTL and checksum was seen.", ""))
        for line in _limits(trace):
            self._wrap(line, "")

    def _say_silence(self) -> None:
        if self._silent:
            first, last = self._silent[0], self._silent[-1]
            self._say((f"{first:3}  *", ""), (f"up to hop {last}" if last > first else "", _DIM))
            self._silent.clear()

    def _wrap(self, text: str, indent: str) -> None:
        width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else 100
        for line in textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent):
            self._say((line, _DIM))

    def _say(self, *pieces: tuple[str, str], gap: str = "  ") -> None:
        shown = (
            f"\x1b[{style}m{printable(text)}\x1b[0m"
            if style and self._has_colour
            else printable(text)
            for text, style in pieces
            if text
        )
        print(gap.join(shown), flush=True)


def _value(field: str, value: object, is_whole: bool = False) -> str:
    if field == "tcp.flags" and isinstance(value, int):
        return p.flag_names(value)
    if field.endswith(".checksum"):
        return f"{value:#06x}"
    if isinstance(value, tuple):
        return "/".join(map(str, value))
    if not isinstance(value, bytes):
        return str(value)
    is_text = field == "payload" and all(32 <= each < 127 or each in b"\r\n\t" for each in value)
    text = repr(value)[1:] if is_text or not value else "0x" + value.hex()
    return text if is_whole or len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "..."


def _with_value(field: str, value: object, is_whole: bool = False) -> str:
    return field if value is True or value == b"" else f"{field} {_value(field, value, is_whole)}"


def _change(change: Change, *, is_whole: bool = False) -> str:
    field = change.field
    if change.new is None:
        return f"{field} removed"
    if change.old is None:
        return f"{_with_value(field, change.new, is_whole)} added"
    return f"{field} {_value(field, change.old, is_whole)} -> {_value(field, change.new, is_whole)}"


def _options(packet: Packet) -> list[str]:
    return [field for field in packet if p.is_option(field)]


def _ending(hop: Hop) -> str:
    if not hop.is_last or hop.reply is None:
        return ""
    options = (
        "timestamp" if each == "tcp.timestamp" else _with_value(each, hop.reply[each])[4:]
        for each in _options(hop.reply)
    )
    details = f"MTU {hop.mtu}" if hop.mtu else ", ".join(options)
    return f"{hop.kind}: {details}" if details else f"{hop.kind}"


def _remarks(hop: Hop, shown: set[str]) -> Iterator[str]:
    fields = [each.field for each in hop.changes if each.field not in shown]
    yield from sorted(fields, key=lambda field: field in ROUTINE)
    if hop.quoted not in (None, "full"):
        yield f"[{hop.quoted} quote]"
    if hop.labels:
        yield f"[MPLS {' '.join(map(str, hop.labels))}]"


def _place(finding: Finding, trace: Trace) -> str:
    addresses = {hop.ttl: hop.address for hop in trace.hops}
    first, second = (
        f"hop {ttl} ({addresses[ttl]})" if ttl else "this host"
        for ttl in (finding.after, finding.by)
    )
    if finding.kind in ("proxy", "firewall"):
        is_exact = finding.by - finding.after == 1
        return f"After {first}, {'at' if is_exact else 'by'} hop {finding.by}"
    return f"Between {first} and {second}"


def _what(finding: Finding) -> str:
    box = _BOXES.get((finding.kind, finding.field))
    return box or _change(Change(finding.field, finding.old, finding.new))


def _limits(trace: Trace) -> Iterator[str]:
    """Yields sentences on what the trace cannot tell."""
    answer = trace.answer
    if answer and answer.reply and answer.reply.get("tcp.flags", 0) & p.SYN:
        yield from _negotiation(answer.sent, answer.reply, trace)
    if answer is None:
        last = trace.hops[-1] if trace.hops else None
        stopped = f": hop {last.ttl} says {last.kind}" if last and last.is_last else ""
        yield f"The destination did not answer{stopped}."
    quoting = max((hop.ttl for hop in trace.hops if hop.quote), default=0)
    full = max((hop.ttl for hop in trace.hops if hop.quoted == "full"), default=0)
    if not quoting:
        yield "No hop quoted the probe, so changes cannot be seen."
        return
    if full < quoting:
        where = f" after hop {full}" if full else ""
        yield f"No hop{where} quoted the whole probe, so changes to its end cannot be seen there."
    if answer is None or answer.quote is None:
        yield f"Hop {quoting} is the last that quoted the probe: later changes may go unseen."
    nats = [each for each in trace.findings if each.kind == "nat"]
    if any(each.field == "ip.src" for each in nats):
        yield "A further NAT behind the first would not show."
    elif trace.nat_tested_to < quoting:
        where = f" after hop {trace.nat_tested_to}" if trace.nat_tested_to else ""
        yield f"A NAT{where} would not show if it restores the quotes, as most do."


def _negotiation(sent: Packet, answer: Packet, trace: Trace) -> Iterator[str]:
    removed = {each.field for each in trace.findings if each.kind == "removed"}
    if lacking := [each for each in _options(sent) if each not in answer and each not in removed]:
        yield f"The answer lacks {', '.join(lacking)}: not supported there, or removed unseen."
    mirrored = [
        each
        for each in _options(sent)
        if each.startswith(("tcp.option", "tcp.mptcp")) and answer.get(each) == sent[each]
    ]
    if mirrored:
        yield f"The answer repeats {', '.join(mirrored)} byte for byte, which proves no support."
