"""Rewrites one end of a packet's flow, with every checksum that covers it (RFC 1624, RFC 5508)."""

from typing import Literal, Protocol

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import AdjustChecksum, Label
from flowsig.compiler.ir.types import BE16, BE32, U16, U32, U64, Array
from flowsig.compiler.ir.values import Condition, Operand, Place, Value, all_of, any_of
from flowsig.pattern.names import DCCP, ICMP, ICMP6, SCTP, TCP, UDP, UDPLITE, WITH_PORTS

Side = Literal["source", "destination"]

_PSEUDO_HEADER_CHECKSUMS = {UDP: 6, TCP: 16, UDPLITE: 6, DCCP: 6, ICMP6: 2}
_ICMP_CHECKSUM_AT, _ECHO_ID_AT = 2, 4
_IP4_CHECKSUM_AT = h.IP4.offset("checksum")


class Surroundings(Protocol):
    """The part of a Context that rewriting needs, so that redirects can use it too."""

    b: Builder
    packet: Place


def has_ports(flow: Place) -> Condition:
    """Tests whether the flow's protocol has ports."""
    return flow.protocol.among(TCP, UDP, *sorted(set(WITH_PORTS) - {TCP, UDP}))


def is_echo(flow: Place) -> Condition:
    """Tests for an ICMP or ICMPv6 echo request or reply."""
    kind = flow.transport.view(h.ICMP_HEADER).type
    return any_of((flow.protocol == each) & kind.among(*kinds) for each, kinds in h.ECHOES.items())


def port_of(b: Builder, flow: Place, side: Side) -> Place:
    """Returns the port of one end of the flow, or an echo's identifier, or 0."""
    port = b.variable(U64, getattr(flow.transport.view(h.PORTS), side))
    with b.rarely(~has_ports(flow)):
        b.set(port, flow.transport.view(BE16, _ECHO_ID_AT))
        with b.when(~is_echo(flow)):
            b.set(port, 0)
    return port


def rewrite(
    ctx: Surroundings,
    side: Side,
    address: Operand | None,
    port: Operand | None,
    failed: Label,
    family: int = 4,
    any_sender: bool = False,
) -> None:
    """Gives that end of `ctx.packet.flow` another address and port. None keeps what is there.

    An IPv6 address is a `packet.ADDRESS`. An ICMP error keeps its sender's address, unless that is
    the one to be replaced or `any_sender` is set.
    """
    b, packet = ctx.b, ctx.packet
    with b.block() as done:
        change = _Change(b, packet, side, family, failed)
        change.note(address, port)
        with b.rarely(packet.is_icmp_error != 0) as quotes_nothing:
            b.goto(quotes_nothing, packet.flow.network_at == packet.network_at)
            change.quote()
            if side == "source" and not any_sender:
                b.goto(done, ~change.is_from_old_address())
            change.network()
            if family == 6:
                change.pseudo_header(packet.transport_at + _ICMP_CHECKSUM_AT)
            b.goto(done)
        change.network()
        b.set(getattr(packet.flow.network.view(change.header), side), change.new)
        b.goto(done, packet.fragment_offset != 0)
        change.transport()


def _difference(old: Place, new: Place) -> Value:
    """What the change adds to an Internet sum, in the byte order of the packet."""
    halves = Array(U16, old.type_.size // 2)
    total = (old.view(halves)[0] ^ 0xFFFF) + new.view(halves)[0]
    for index in range(1, halves.count):
        total = total + (old.view(halves)[index] ^ 0xFFFF) + new.view(halves)[index]
    return total


class _Change:
    def __init__(self, b: Builder, packet: Place, side: Side, family: int, failed: Label) -> None:
        self.b, self.packet, self.flow, self.failed = b, packet, packet.flow, failed
        self.side, self.is_ip4 = side, family == 4
        self.other = "source" if side == "destination" else "destination"
        self.header = h.IP4 if self.is_ip4 else h.IP6
        self.kind = BE32 if self.is_ip4 else h.ADDRESS6
        self.old, self.new = b.variable(self.kind), b.variable(self.kind)
        self.old_port, self.new_port = b.variable(BE16, 0), b.variable(BE16, 0)

    def note(self, address: Operand | None, port: Operand | None) -> None:
        """Takes the old values from the flow, and puts the new ones there."""
        b, flow = self.b, self.flow
        known = getattr(flow, self.side)
        self._to_wire(self.old, known)
        if address is not None:
            b.set(known.low if self.is_ip4 else known, address)
        self._to_wire(self.new, known)
        if port is None:
            return
        with b.block() as noted:
            for is_there, place in (
                (has_ports(flow), getattr(flow.transport.view(h.PORTS), self.side)),
                (is_echo(flow), flow.transport.view(BE16, _ECHO_ID_AT)),
            ):
                with b.when(is_there):
                    b.set(self.new_port, port)
                    b.set(self.old_port.view(U16), place.view(U16))
                    b.set(place.view(U16), self.new_port.view(U16))
                    b.goto(noted)
        # Its CRC covers the whole packet, so it cannot be adjusted.
        b.goto(self.failed, (flow.protocol == SCTP) & self._moves_port())

    def is_from_old_address(self) -> Condition:
        sender = self.b.read(self.kind, self._address_at(self.packet, "source"), self.failed)
        return all_of(
            one == other for one, other in zip(_words(sender), _words(self.old), strict=True)
        )

    def network(self) -> None:
        """Rewrites the packet's own IP header. Afterwards `old` is what stood there."""
        b, packet = self.b, self.packet
        with b.block():
            if not self.is_ip4:
                at = self._address_at(packet, self.side)
                b.set(self.old, b.read(self.kind, at, self.failed))
                b.write(self.new, at, self.failed)
                return
            # A later fragment's flow holds the header of the first, so it is read again.
            ip = b.read(h.IP4, packet.network_at, self.failed)
            address, checksum = getattr(ip, self.side), ip.checksum.view(U16)
            b.set(self.old.view(U32), address.view(U32))
            b.set(address.view(U32), self.new.view(U32))
            self._mend(checksum, checksum, _difference(self.old, self.new))
            start = h.IP4.offset("ttl")
            changed = ip.view(Array(U32, 3), start)
            b.write(changed, packet.network_at + start, self.failed, balanced=True)

    def transport(self) -> None:
        b, packet = self.b, self.packet
        with b.block() as done:
            port_at, checksum_at = b.variable(), b.variable()
            with b.block() as covered:
                self._locate(packet, self.side, port_at, checksum_at, covered)
                b.goto(done, packet.protocol != ICMP)
                with b.when(self._moves_port()):
                    b.write(self.new_port, port_at, self.failed, balanced=True)
                    b.emit(AdjustChecksum(checksum_at, self.old_port, self.new_port, False))
                b.goto(done)
            is_udp = packet.protocol.among(UDP, UDPLITE)
            before = b.read(U16, checksum_at, self.failed)
            with b.rarely((before == 0) & is_udp):
                with b.when(self._moves_port()):
                    b.write(self.new_port, port_at, self.failed)
                b.goto(done)
            self.pseudo_header(checksum_at)
            with b.when(self._moves_port()):
                b.write(self.new_port, port_at, self.failed, balanced=True)
                # A sum that a NIC is to complete has just grown by the change. Others shrink.
                after = b.read(U16, checksum_at, self.failed)
                rest = _difference(self.old, self.new) + before + (after ^ 0xFFFF)
                ports = self.old_port, self.new_port
                b.emit(AdjustChecksum(checksum_at, *ports, False, rest % 0xFFFF != 0))
            b.goto(done, ~is_udp)
            # Zero would say that there is no checksum (RFC 768).
            b.goto(done, b.read(U16, checksum_at, self.failed) != 0)
            b.write(b.variable(U16, 0xFFFF), checksum_at, self.failed, balanced=True)

    def pseudo_header(self, checksum_at: Operand) -> None:
        for old, new in zip(_words(self.old), _words(self.new), strict=True):
            self.b.emit(AdjustChecksum(checksum_at, old, new, True))

    def quote(self) -> None:
        """Rewrites the packet that an ICMP error quotes.

        That went the other way, so its other end changes.
        """
        b, flow = self.b, self.flow
        with b.block():
            growth = b.variable(U64, _difference(self.old, self.new))
            b.write(self.new, self._address_at(flow, self.other), self.failed, balanced=True)
            if self.is_ip4:
                # An IPv4 header sums to zero before and after, so the ICMP checksum stays.
                at = flow.network_at + _IP4_CHECKSUM_AT
                checksum = b.read(U16, at, self.failed)
                self._mend(checksum, checksum, growth)
                b.write(checksum, at, self.failed, balanced=True)
            else:
                for old, new in zip(_words(self.old), _words(self.new), strict=True):
                    self._tell_icmp(old, new)
            self._quoted_transport(growth)

    def _quoted_transport(self, growth: Place) -> None:
        b, flow = self.b, self.flow
        with b.block() as done:
            port_at, checksum_at = b.variable(), b.variable()
            with b.block() as covered:
                self._locate(flow, self.other, port_at, checksum_at, covered)
                b.goto(done, flow.protocol != ICMP)
                b.set(growth, 0)
            with b.when(self._moves_port()):
                b.write(self.new_port, port_at, self.failed, balanced=True)
                self._tell_icmp(self.old_port, self.new_port)
            b.goto(done, checksum_at + 2 > flow.end)
            old, new = b.read(U16, checksum_at, self.failed), b.variable(U16)
            b.goto(done, (old == 0) & (flow.protocol == UDP))
            self._mend(new, old, _difference(self.old_port, self.new_port) + growth)
            with b.when((new == 0) & (flow.protocol == UDP)):
                b.set(new, 0xFFFF)
            b.write(new, checksum_at, self.failed, balanced=True)
            self._tell_icmp(old, new)

    def _locate(
        self, where: Place, side: str, port_at: Place, checksum_at: Place, covered: Label
    ) -> None:
        """Finds the port and the checksum, and jumps to `covered` if that covers the addresses.

        Otherwise the places are those of ICMP.
        """
        b, start = self.b, where.transport_at
        b.set(port_at, start + h.PORTS.offset(side))
        for protocol, offset in _PSEUDO_HEADER_CHECKSUMS.items():
            with b.when(where.protocol == protocol):
                b.set(checksum_at, start + offset)
                if protocol == ICMP6:
                    b.set(port_at, start + _ECHO_ID_AT)
                b.goto(covered)
        b.set(port_at, start + _ECHO_ID_AT)
        b.set(checksum_at, start + _ICMP_CHECKSUM_AT)

    def _tell_icmp(self, old: Place, new: Place) -> None:
        self.b.emit(AdjustChecksum(self.packet.transport_at + _ICMP_CHECKSUM_AT, old, new, False))

    def _mend(self, new: Place, old: Place, growth: Value) -> None:
        with self.b.block():
            total = self.b.variable(U64, growth + (old ^ 0xFFFF))
            self.b.set(total, (total & 0xFFFF) + (total >> 16))
            self.b.set(new, (total & 0xFFFF) + (total >> 16) ^ 0xFFFF)

    def _moves_port(self) -> Condition:
        return self.old_port.view(U16) != self.new_port.view(U16)

    def _address_at(self, where: Place, side: str) -> Value:
        return where.network_at + self.header.offset(side)

    def _to_wire(self, target: Place, address: Place) -> None:
        if self.is_ip4:
            self.b.set(target, address.low)
        else:
            self.b.fill(target, high=address.high, low=address.low)


def _words(address: Place) -> list[Place]:
    return [address.view(U32, offset) for offset in range(0, address.type_.size, U32.size)]
