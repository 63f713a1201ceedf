"""The packets that are checked: a few forms of headers, in which every field is left open."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from flowsig.check.packets import build
from flowsig.check.packets.fields import FIELDS, Field, Headers, fields_in
from flowsig.compiler import headers as h
from flowsig.pattern import Header
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP, WITH_PORTS
from flowsig.symbolic.bdd import Truth
from flowsig.symbolic.context import WORK
from flowsig.symbolic.machine import Machine, Packets
from flowsig.symbolic.memory import Frame
from flowsig.symbolic.terms import Number, Term, bounds, ones

OTHER = 253
"""Stands for every protocol that has no form of its own."""
FLOW_FIELDS = ("proto", "src", "dst", "sport", "dport", "icmp-id")
MTU = 1500
"""Only a `long` packet has more bytes."""
MACS = ("dst-mac", "src-mac")

_ICMP_ERRORS = {ICMP: ((3, 5), (11, 12)), ICMP6: ((0, 127), (137, 137))}
_EXTRA_BYTES = {(4, "options"): 4, (6, "options"): 8, (6, "fragment"): 8}
_NO_PORT = 1 << 16
_EXTENSIONS = (0, 43, 44, 51, 60, 140)


class Form(NamedTuple):
    family: int
    protocol: int
    oddity: str = ""
    """What is unusual about it: it is `long`, has `options` in its headers, or is a first
    `fragment`.
    """

    @property
    def name(self) -> str:
        return {TCP: "tcp", UDP: "udp", OTHER: "other"}.get(self.protocol, "icmp")


PLAIN = tuple(
    Form(family, protocol)
    for family, icmp in ((4, ICMP), (6, ICMP6))
    for protocol in (TCP, UDP, icmp, OTHER)
)
ODD = tuple(
    each._replace(oddity=oddity) for oddity in ("options", "fragment", "long") for each in PLAIN
)


class Input(NamedTuple):
    name: str
    term: Term
    usual: int


class Template:
    """All packets of one form, but for the fields that are `given`.

    Templates with the same `name` have the same variables for their open fields.
    """

    def __init__(
        self,
        machine: Machine,
        form: Form,
        given: Mapping[str, Number] | None = None,
        name: str = "",
    ) -> None:
        self.machine, self.form, self._name = machine, form, name
        self._algebra, self._given = machine.algebra, given or {}
        self.inputs: list[Input] = []
        self.fields: dict[str, Number] = {}
        self.macs: dict[str, Number] = {}
        self.guard = self._of_form = self._algebra.bdd.true
        self._extra = _EXTRA_BYTES.get((form.family, form.oddity), 0)
        plain = build.outline(form.family, form.protocol)
        self.at = plain._replace(
            transport_at=plain.transport_at + self._extra,
            payload_at=plain.payload_at + self._extra,
            end=plain.end + self._extra,
        )
        self._octets: list[Number] = [*build.build(form.family, {"proto": form.protocol})]
        self._octets[plain.transport_at : plain.transport_at] = [0] * self._extra
        self._fill()
        self.guard &= self._of_form
        counted_from = self.at.network_at if form.family == 4 else plain.transport_at
        length = self._algebra.sum(((self.fields["length"], 1),), counted_from)
        self.frame = Frame(tuple(self._octets), ("payload", name), 0, length)

    @cached_property
    def packets(self) -> Packets:
        return self.machine.parsed(Packets(self._of_form, self.frame, {}))

    @cached_property
    def compared(self) -> dict[str, Number]:
        """Returns the fields to compare, of packets that nothing has changed."""
        return self.compared_in(self.packets) if self.form.protocol == OTHER else self.fields

    def compared_in(self, packets: Packets) -> dict[str, Number]:
        """Returns the packets' fields to compare.

        That includes ports if the protocol is left open.
        """
        found = fields_of(self.machine, packets)
        if self.form.protocol != OTHER or "sport" in found:
            return found
        return found | _ports_if_any(self.machine, packets)

    def _fill(self) -> None:
        family, protocol, oddity = self.form
        fields = fields_in(self.at)
        # The order in which they first come is that of the diagrams, which decides their size.
        for name, most in (("proto", 255), ("dport", ones(16))):
            self._algebra.bits(self._algebra.atom(("", name, 0, most), (), 0, most), 0, 1)
        for name in sorted(fields, key=lambda name: (*_ORDER, name).index(name)):
            self.fields[name] = self._value_of(fields[name])
            self._put(_start(fields[name], self.at), fields[name].bits, self.fields[name])
        for at, name in zip((0, 48), MACS, strict=True):
            usual = int.from_bytes(map(_least, self._octets[at // 8 :][:6]))
            self.macs[name] = self._open(name, usual, 0, ones(48))
            self._put(at, 48, self.macs[name])
        self._fill_transport(8 * self.at.transport_at)
        if family == 6 and self._extra:
            self._extend(8 * (self.at.transport_at - self._extra))
        elif oddity == "options":
            self._put(8 * self.at.network_at + 4, 4, 6)
            self._put(
                8 * self.at.transport_at - 32, 32, self._open("options", 0x01010100, 0, ones(32))
            )
        if family == 4:
            self._sum_header()
        for low, high in _ICMP_ERRORS.get(protocol, ()):
            self._of_form &= ~self._algebra.within(self.fields["icmp-type"], low, high)

    def _value_of(self, field: Field) -> Number:
        family, protocol, oddity = self.form
        if field.name == "proto" and protocol == OTHER:
            number = self._open("proto", OTHER, 0, 255)
            for each in (TCP, UDP, ICMP) if family == 4 else (TCP, UDP, ICMP6, *_EXTENSIONS):
                self._of_form &= ~self._algebra.equal(number, each)
            return number
        if field.name == "length":
            least = self.at.end - (
                self.at.network_at if family == 4 else h.ETHERNET_SIZE + h.IP6.size
            )
            # Any protocol's header fits in, so the packet is never a damaged one.
            least += {OTHER: 20, TCP: 4 * (oddity == "options")}.get(protocol, 0)
            most = MTU - h.IP6.size * (family == 6)
            least, most = (most + 1, ones(16)) if oddity == "long" else (least, most)
            return self._open("length", 0, least, most)
        fixed = {"proto": protocol, "offset": 0, "mf": int(oddity == "fragment")}
        if field.name in fixed and field.name not in self._given:
            return fixed[field.name]
        return self._open(field.name, field.usual, 0, ones(field.bits))

    def _fill_transport(self, at: int) -> None:
        algebra, (family, protocol, oddity) = self._algebra, self.form
        if protocol == TCP:
            if oddity == "options":
                self._put(at + 96, 4, 6)
            self._put(at + 100, 4, self._open("reserved", 0, 0, 15))
            self._put(at + 144, 16, self._open("urgent", 0, 0, ones(16)))
        if protocol == UDP:
            before = at // 8 - self.at.network_at - h.IP6.size * (family == 6)
            self._put(at + 32, 16, algebra.sum(((self.fields["length"], 1),), -before))
        if protocol == OTHER:
            # For SCTP and the like.
            self._octets += [0] * h.PORTS.size
            for offset, name in ((0, "sport"), (16, "dport")):
                self._put(at + offset, 16, self._open(name, FIELDS[name][0].usual, 0, ones(16)))
        else:
            offset = {TCP: 16, UDP: 6}.get(protocol, 2)
            self._put(at + 8 * offset, 16, self._open("checksum", 1, 0, ones(16)))

    def _extend(self, at: int) -> None:
        is_fragment = self.form.oddity == "fragment"
        self._put(
            8 * self.at.network_at + 48, 8, h.FRAGMENT if is_fragment else h.DESTINATION_OPTIONS
        )
        self._put(at, 8, self.fields["proto"])
        self._put(at + 16, 16, 1 if is_fragment else 0x0104)  # more to come, or PadN
        self._put(at + 32, 32, self._open("extension", 0, 0, ones(32)))

    def _sum_header(self) -> None:
        start = self.at.network_at
        self._put(8 * (start + h.IP4.offset("checksum")), 16, 0)
        header = enumerate(self._octets[start : self.at.transport_at])
        total = self._algebra.sum((each, -1 if at % 2 else -256) for at, each in header)
        self._put(
            8 * (start + h.IP4.offset("checksum")), 16, self._algebra.checksums.remainder(total)
        )

    def _open(self, name: str, usual: int, low: int, high: int) -> Number:
        if name in self._given:
            return self._given[name]
        algebra = self._algebra
        term = algebra.atom((self._name, name, low, high), (), low, high)
        assert isinstance(term, Term)
        bits = algebra.bits(term, 0, high.bit_length())
        self.guard &= algebra.bdd.at_most(bits, high)
        if low:
            self.guard &= ~algebra.bdd.at_most(bits, low - 1)
        self.inputs.append(Input(name, term, usual))
        return term

    def _put(self, start: int, width: int, value: Number) -> None:
        """Sets a field. `start` counts bits from the frame's first."""
        algebra, end = self._algebra, start + width
        for at in range(start // 8, (end + 7) // 8):
            first, last = max(start, 8 * at), min(end, 8 * at + 8)
            part = algebra.slice(value, end - last, last - first)
            self._octets[at] = algebra.spliced(
                self._octets[at], 8 * at + 8 - last, last - first, part
            )


_ORDER = ("proto", "dport", "dst", "src", "sport", "icmp-type", "flags")


def _least(number: Number) -> int:
    return bounds(number)[0]


def _start(field: Field, at: Headers) -> int:
    return 8 * (at.network_at if field.header is Header.NETWORK else at.transport_at) + field.offset


def fields_of(machine: Machine, packets: Packets) -> dict[str, Number]:
    """Returns the fields of packets that left a box, but none of a header whose place is unsure."""
    packet = WORK.packet
    places = (packet.flow.family, packet.protocol, packet.network_at, packet.transport_at)
    family, protocol, network_at, transport_at = (machine.value(packets, each) for each in places)
    if not (isinstance(family, int) and isinstance(network_at, int)):
        return {}
    is_known = isinstance(protocol, int) and isinstance(transport_at, int)
    is_known &= machine.value(packets, packet.fragment_offset) == 0
    at = Headers(family, _least(protocol), network_at, _least(transport_at), 0, 0, is_known, False)
    found = {}
    for name, field in fields_in(at).items():
        start, end = _start(field, at), _start(field, at) + field.bits
        octets = machine.memory.octets(packets.frame, start // 8, (end + 7) // 8)
        number = machine.algebra.slice(machine.memory.joined(octets[::-1]), -end % 8, field.bits)
        found[name] = machine.algebra.narrow(number, packets.guard)
    return found | {"proto": protocol} if family else {}


def _ports_if_any(machine: Machine, packets: Packets) -> dict[str, Number]:
    algebra, memory, found = machine.algebra, machine.memory, {}
    protocol = machine.value(packets, WORK.packet.protocol)
    start = machine.value(packets, WORK.packet.transport_at)
    has_ports = algebra.bdd.union(algebra.equal(protocol, each) for each in WITH_PORTS)
    for offset, name in ((0, "sport"), (2, "dport")):
        if isinstance(start, int):
            octets = memory.octets(packets.frame, start + offset, start + offset + 2)
            port = algebra.narrow(memory.joined(octets[::-1]), packets.guard)
        else:
            port = algebra.unknown(ones(16))
        found[name] = algebra.choose(has_ports, port, _NO_PORT)
    return found


def macs_of(machine: Machine, frame: Frame) -> list[Number]:
    return [machine.memory.joined(machine.memory.octets(frame, at, at + 6)[::-1]) for at in (0, 6)]


def agree(
    machine: Machine, one: Mapping[str, Number], other: Mapping[str, Number], names: Iterable[str]
) -> Truth:
    """Returns the condition that both have the same values in those fields, or neither has them."""
    algebra = machine.algebra
    found = algebra.bdd.true
    for name in names:
        if name in one and name in other:
            found &= algebra.equal(one[name], other[name])
        elif name in one or name in other:
            return algebra.bdd.false
    return found
