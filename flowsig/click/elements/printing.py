"""Elements that print. They put a packet's start into a ring, and its reader makes the line."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from flowsig.click.context import ANNO_FIELDS, ANNOTATIONS, ElementContext
from flowsig.click.element import Element
from flowsig.click.elements.ethernet.arp import ARP
from flowsig.click.elements.ip import icmp
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import FetchAdd, Read
from flowsig.compiler.ir.types import U8, U32, U64, Array, Layout, Table, TableKind
from flowsig.compiler.ir.values import PACKET_LENGTH
from flowsig.pattern import names
from flowsig.pm import arguments as a
from flowsig.pm.module import Tables

KEPT_LINES = 256
_MAX_SHOWN = 1536
_HEADERS = 96
_ICMP_TYPES = {number: name for name, number in names.ICMP_TYPES.items()}


class Log:
    """A ring of the last lines of all the elements that print."""

    def __init__(self, printers: list[Printer]) -> None:
        self._printers = {each.index: each for each in printers}
        self._router = printers[0].router
        self.cursor = self._router.new_state()
        data = Array(U8, max(_HEADERS, *(each.wanted for each in printers)))
        self._line = Layout(annotations=ANNOTATIONS, element=U32, length=U32, taken=U32, data=data)
        self._line.stored_as(annotations="notes")
        self.table = Table("log", TableKind.ARRAY, U32, self._line, KEPT_LINES)

    def read(self, tables: Tables, since: int = 0) -> tuple[list[str], int]:
        """Returns the lines from number `since` on, and the number of the next line."""
        cursor = tables.get(self._router.states, self.cursor.to_bytes(4, "little")) or b""
        end, lines = int.from_bytes(cursor[:8], "little"), []
        for number in range(max(since, end - KEPT_LINES), end):
            row = tables.get(self.table, (number % KEPT_LINES).to_bytes(4, "little"))
            line = self._line.unpack(row or bytes(self._line.size))
            if printer := self._printers.get(line["element"]):
                data, anno = line["data"][: line["taken"]], ANNOTATIONS.unpack(line["annotations"])
                lines.append(printer.line(data, line["length"], anno))
        return lines, end


def log_of(elements: Iterable[Element]) -> Log | None:
    """Returns the log that these elements share, or None if none of them prints."""
    return next((each.log for each in elements if isinstance(each, Printer)), None)


class Printer(Element, abstract=True):
    """The base of the elements that print. A subclass makes the `text` of a line."""

    positional = "LABEL"
    from_network = True
    stamps_by_default = True
    wanted = _HEADERS
    log: Log

    def configure(self, args: a.Arguments) -> None:
        label = args.get("LABEL", a.string, "")
        self.label = "".join(each if each.isprintable() else "?" for each in label)
        self.is_active = args.get("ACTIVE", a.boolean, True)
        self.reads_time = args.get("TIMESTAMP", a.boolean, self.stamps_by_default)

    def link(self) -> None:
        if not hasattr(self, "log"):
            printers = [each for each in self.router.elements.values() if isinstance(each, Printer)]
            log = Log(printers)
            self.tables = (log.table,)
            for each in printers:
                each.log = log

    def act(self, ctx: ElementContext) -> None:
        start = ctx.view.network if self.from_network else ctx.start
        if not self.is_active or start is None:
            return
        b, number = ctx.b, ctx.b.variable()
        with b.block() as done:
            cursor = b.lookup(ctx.program.states, self.log.cursor, done).view(U64)
            b.emit(FetchAdd(cursor, 1, number))
            line = b.lookup(self.log.table, number % KEPT_LINES, done)
            b.set(line.annotations, ctx.annotations)
            b.fill(line, element=self.index, length=ctx.length, taken=0)
            b.goto(done, start >= PACKET_LENGTH)
            b.set(line.taken, PACKET_LENGTH - start)
            b.limit(line.taken, self.wanted)
            b.emit(Read(line.data, start, line.taken, done))

    def line(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        seconds, rest = divmod(anno["timestamp"], a.SECOND)
        stamp = f"{seconds}.{rest:09}".removesuffix("000") if self.reads_time else ""
        return ": ".join(filter(None, (self.label, stamp, self.text(data, length, anno))))

    def text(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        raise NotImplementedError


class Print(Printer):
    """Logs a packet's length and first bytes."""

    positional = "LABEL MAXLENGTH"
    keywords = "LENGTH NBYTES CONTENTS TIMESTAMP PRINTANNO ACTIVE"
    ignored = "HEADROOM CPU"
    from_network = stamps_by_default = False

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        wanted = 24
        for name in ("MAXLENGTH", "LENGTH", "NBYTES"):
            wanted = args.get(name, a.integer(-1), wanted)
        self.form = args.get("CONTENTS", a.choice("hex", "true", "ascii", "none", "false"), "hex")
        self.wanted = min(wanted, _MAX_SHOWN) if wanted >= 0 else _MAX_SHOWN
        self.wanted *= self.form not in ("none", "false")
        self.shows_annotations = args.get("PRINTANNO", a.boolean, False)

    def text(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        shown = data.hex(" ", -4)
        if self.form == "ascii":
            plain = "".join(chr(each) if 32 <= each < 127 else "." for each in data)
            shown = "".join(f" {plain[at : at + 8]}" for at in range(0, len(plain), 8))
        annotations = anno["user"].hex() if self.shows_annotations else ""
        return " | ".join(filter(None, (f"{length:4}", annotations, shown)))


class IPPrint(Printer):
    """Logs a summary of an IPv4 packet."""

    keywords = "ID TTL TOS LENGTH PAINT TIMESTAMP ACTIVE"

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.shown = [
            each for each in self.keywords.split()[:5] if args.get(each, a.boolean, False)
        ]

    def text(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        if len(data) < h.IP4.size:
            return "truncated-ip"
        words, tos, size, number, fragment, ttl, protocol = struct.unpack_from("!BBHHHBB", data)
        values = {"ID": number, "TTL": ttl, "TOS": tos, "LENGTH": size}
        text = "".join(f"{each.lower()} {values[each]} " for each in self.shown if each in values)
        if "PAINT" in self.shown:
            text = f"paint {anno['user'][ANNO_FIELDS['PAINT']]}: {text}"
        header, offset = (words & 15) * 4, (fragment & h.FRAGMENT_OFFSET) * 8
        ends, inner = [IPv4Address(data[at : at + 4]) for at in (12, 16)], data[header:size]
        name = {names.TCP: "tcp", names.UDP: "udp", names.ICMP: "icmp"}.get(protocol)
        ports, summary = ["", ""], name or f"ip-proto-{protocol}"
        if name and not offset:
            if protocol != names.ICMP and len(inner) >= 4:
                ports = [f".{each}" for each in struct.unpack_from("!HH", inner)]
            try:
                summary = _summary(protocol, inner, size - header, f"{length},{size}")
            except (struct.error, ValueError):
                summary = f"truncated-{name}"
        text += f"{ends[0]}{ports[0]} > {ends[1]}{ports[1]}: {summary}"
        more = "+" if fragment & h.MORE_FRAGMENTS else ""
        return f"{text} (frag {number}:{size - header}@{offset}{more})" if more or offset else text


def _summary(protocol: int, data: bytes, size: int, lengths: str) -> str:
    if protocol == names.UDP:
        return f"udp {struct.unpack_from('!4H', data)[2]}"
    if protocol == names.TCP:
        sequence, acknowledged, words, flags, window = struct.unpack_from("!4xIIBBH", data)
        letters = "".join(
            name for name, bit in zip("SFRP", (2, 1, 4, 8), strict=True) if flags & bit
        )
        count = size - (words >> 4) * 4 + (flags & 3).bit_count()
        ack = f" ack {acknowledged}" if flags & h.TCP_ACK else ""
        span = f"{sequence}:{(sequence + count) % 2**32}({count},{lengths})"
        return f"{letters or '.'} {span}{ack} win {window}"
    kind, code, _, identifier, sequence = struct.unpack_from("!BBHHH", data)
    text = _ICMP_TYPES.get(kind, f"type {kind}")
    if kind in (icmp.ECHO, icmp.ECHO_REPLY):
        return f"icmp {text} ({identifier}, {sequence})"
    if kind == icmp.UNREACHABLE:
        text = f"{IPv4Address(data[24:28])} {text}"
    reason = {number: name for name, number in icmp.CODES.get(kind, {}).items()}.get(code)
    return f"icmp {text} {reason or (f'code {code}' if code else '')}".rstrip()


class IP6Print(Printer):
    """Logs a summary of an IPv6 packet."""

    ignored = "CONTENTS NBYTES"
    stamps_by_default = False

    def text(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        if len(data) < h.IP6.size:
            return "truncated-ip6"
        size, following, hops = struct.unpack_from("!4xHBB", data)
        ends = f"{IPv6Address(data[8:24])} -> {IPv6Address(data[24:40])}"
        return f"{ends} plen {size}, next {following}, hlim {hops}"


class ARPPrint(Printer):
    """Logs a summary of an ARP frame."""

    keywords = "TIMESTAMP ETHER ACTIVE"
    from_network = False

    def configure(self, args: a.Arguments) -> None:
        super().configure(args)
        self.shows_ethernet = args.get("ETHER", a.boolean, False)

    def text(self, data: bytes, length: int, anno: dict[str, Any]) -> str:
        if len(data) < ARP.size:
            return "truncated-arp"
        arp = ARP.unpack(data[: ARP.size])
        sender, target = IPv4Address(arp["sender_ip"]), IPv4Address(arp["target_ip"])
        operation = int.from_bytes(arp["operation"])
        text = {
            1: f"arp who-has {target} tell {sender}",
            2: f"arp reply {sender} is-at {arp['sender'].hex('-').upper()}",
        }.get(operation, f"arp-#{operation}")
        ends = f"{data[6:12].hex('-')} > {data[:6].hex('-')}: ".upper()
        return ends * self.shows_ethernet + text
