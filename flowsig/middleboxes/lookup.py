"""A user's own look-up: fields of the user's choice make a key, and a table gives the output."""

import re
from collections.abc import Callable
from typing import NamedTuple

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Read
from flowsig.compiler.ir.types import BE64, U8, Array
from flowsig.compiler.ir.values import Operand, Value
from flowsig.nslp.model import Pm
from flowsig.pattern.names import ICMP, ICMP6, SCTP, TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm import outputs
from flowsig.pm.classify.exact import MAX_ENTRIES, Entry
from flowsig.pm.conntrack import flow_key
from flowsig.pm.module import Context, Keywords, PmError
from flowsig.pm.packet.parse import Unknown
from flowsig.pm.rule_config import Config
from flowsig.pm.selector import Selector
from flowsig.text import quoted, suggestion

MAX_FIELDS = 6

_BYTES = re.compile(r"(frame|ip|transport|payload)\[([0-9]{1,4}):([1-8])\]")
_PROTOCOLS = {"tcp": TCP, "udp": UDP, "icmp": ICMP, "icmp6": ICMP6, "sctp": SCTP}


class _Field(NamedTuple):
    fetch: Callable[[Context, Label], list[Value]]
    """Writes the code that reads the field, and jumps to the label if the packet lacks it."""
    read: Callable[[str], tuple[list[int], int]]
    """Reads a rule's value. Returns its words, and how many bits at their end are free."""


def _number(reader: Callable[[str], int]) -> Callable[[str], tuple[list[int], int]]:
    return lambda text: ([reader(text)], 0)


def _address(side: str) -> _Field:
    def fetch(ctx: Context, absent: Label) -> list[Value]:
        flow = ctx.packet.flow
        ctx.b.goto(absent, (flow.family == 0) | (ctx.packet.unknown == Unknown.ADDRESSES))
        return [flow.family, getattr(flow, side).high, getattr(flow, side).low]

    def read(text: str) -> tuple[list[int], int]:
        prefix = a.prefix(text)
        halves = divmod(int(prefix.network_address), 2**64)
        return [prefix.version, *halves], prefix.max_prefixlen - prefix.prefixlen

    return _Field(fetch, read)


def _port(side: str) -> _Field:
    def fetch(ctx: Context, absent: Label) -> list[Value]:
        ctx.b.goto(absent, ~flow_key.has_ports(ctx.packet))
        return [getattr(ctx.packet.flow.transport.view(h.PORTS), side)]

    return _Field(fetch, _number(a.integer(0, 0xFFFF)))


def _of_ip(name: str, shift: int, reader: Callable[[str], int]) -> _Field:
    def fetch(ctx: Context, absent: Label) -> list[Value]:
        flow = ctx.packet.flow
        ctx.b.goto(absent, (flow.family == 0) | (ctx.packet.unknown >= Unknown.PROTOCOL))
        return [getattr(flow, name) >> shift]

    return _Field(fetch, _number(reader))


def _bytes(header: str, offset: int, size: int, reader: Callable[[str], int]) -> _Field:
    def fetch(ctx: Context, absent: Label) -> list[Value]:
        b, packet = ctx.b, ctx.packet
        at: Operand = offset
        if header != "frame":
            at = getattr(packet, f"{header.replace('ip', 'network')}_at") + offset
            b.goto(absent, (packet.flow.family == 0) | (packet.unknown != Unknown.NOTHING))
            b.goto(absent, packet.network_at + packet.length < at + size)
        if header in ("transport", "payload"):
            b.goto(absent, packet.fragment_offset != 0)
        word = b.variable(BE64, 0)
        b.emit(Read(word.view(Array(U8, size), BE64.size - size), at, size, absent))
        return [word]

    return _Field(fetch, _number(reader))


def _protocol(text: str) -> int:
    return _PROTOCOLS.get(text.lower()) or a.integer(0, 255)(text)


def _ethernet(text: str) -> int:
    return int.from_bytes(a.ethernet(text))


_FIELDS = {
    "src": _address("source"),
    "dst": _address("destination"),
    "sport": _port("source"),
    "dport": _port("destination"),
    "proto": _of_ip("protocol", 0, _protocol),
    "dscp": _of_ip("tos", 2, a.integer(0, 63)),
    "ether-dst": _bytes("frame", 0, 6, _ethernet),
    "ether-src": _bytes("frame", 6, 6, _ethernet),
    "ether-type": _bytes("frame", 12, 2, a.integer(0, 0xFFFF)),
}


def _field(word: str) -> _Field:
    if found := _BYTES.fullmatch(word.lower()):
        size = int(found[3])
        return _bytes(found[1], int(found[2]), size, a.integer(0, 256**size - 1))
    if word.lower() not in _FIELDS:
        known = f"; there are {', '.join(_FIELDS)}, and bytes such as payload[0:4]"
        raise PmError(f"unknown field {quoted(word)}{suggestion(word, _FIELDS) or known}")
    return _FIELDS[word.lower()]


def _key(text: str) -> list[_Field]:
    if not 0 < len(text.split()) <= MAX_FIELDS:
        raise PmError(f"a key has 1 to {MAX_FIELDS} fields")
    return list(map(_field, text.split()))


class Lookup(Selector):
    counters = ("passed", "dropped", "unconnected")
    keywords = Keywords("KEY DEFAULT")

    def __init__(self, pm: Pm) -> None:
        config = Config(pm.config, self.keywords.names, MAX_ENTRIES)
        self._fields = config.args.need("KEY", _key)
        super().__init__(pm, config)

    def _entry(self, text: str) -> Entry:
        *values, target = text.split()
        if len(values) != len(self._fields):
            raise PmError(f"a rule is the key's {len(self._fields)} values, and then an output")
        words: list[int] = []
        free = 0
        for field, value in zip(self._fields, values, strict=True):
            if free:
                raise PmError("only the key's last field may be a prefix")
            more, free = field.read(value)
            words += more
        if (*words, free) in self._taken:
            raise PmError("an earlier rule has this key")
        self._taken.add((*words, free))
        return Entry(tuple(words), self._target(target), free)

    def describe(self) -> list[str]:
        lines = self._lines(" ".join(each.split()[:-1]) for each in self._config.texts)
        return [f"look up {self._config.args.need('KEY', str)}", *lines, "return traffic passes"]

    def write(self, ctx: Context) -> None:
        b = ctx.b
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            if arrival.is_return:
                ctx.leave(arrival.onward[0])
                continue
            with b.block():
                found = self._index.nothing(b)
                with b.block() as absent:
                    words = [word for each in self._fields for word in each.fetch(ctx, absent)]
                    self._index.find(b, words, found)
                self._hits.count(b, found.number)
                b.explain(lambda: self._listing, found.number)
                outputs.send(ctx, arrival, found.target, self._index.targets)
                ctx.drop("dropped")
