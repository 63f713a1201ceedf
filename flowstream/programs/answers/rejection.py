"""Turns a packet that a PM has rejected into a reset, or into "port unreachable".

The answer comes from the address that was asked. It resumes the chain at the state's `start`, so
the PMs that the packet has passed translate it back, and see their connection end.
"""

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U16, U64, Array, Layout, Type
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pattern.names import ICMP, ICMP6, TCP
from flowstream.programs import layout
from flowstream.programs.answers import icmp_error
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import DispatchFlag, Parsing, Stage

_PORT_UNREACHABLE = {4: (3, 3), 6: (1, 4)}
_GROUP_BIT = 1


def program() -> Builder:
    b = StageBuilder()
    state, dropped = b.state, b.dropped
    b.goto(dropped, b.packet.network_at != h.ETHERNET_SIZE)
    macs = b.read(Layout(destination=layout.MAC, source=layout.MAC), 0, dropped)
    is_of_group = (macs.destination[0] | macs.source[0]) & _GROUP_BIT != 0
    b.goto(dropped, b.has(DispatchFlag.IS_WIRE) & is_of_group)
    size = b.variable()
    b.clear(state.scratch.view(icmp_error.ERRORS[6]))
    with b.block() as written:
        for family in (4, 6):
            with b.when(b.packet.flow.family == family):
                with b.when(b.packet.protocol == TCP):
                    _reset(b, family, size)
                    b.goto(written)
                _unreachable(b, family, size)
                b.goto(written)
        b.goto(dropped)
    icmp_error.replace_packet(b, size, dropped)
    b.swap(macs.destination, macs.source)
    b.write(macs, 0, dropped, balanced=True)
    b.fill(state, rewritten=0, came_by_nic=0, parsing=Parsing.CHANGED)
    b.clear(state.ruling)
    b.tail_call(Stage.PARSE)
    return b.end()


def _reset(b: StageBuilder, family: int, size: Place) -> None:
    """Answers as a host does for a closed port (RFC 9293, 3.10.7.1)."""
    header: Type = h.IP4 if family == 4 else h.IP6
    packet, answer = b.packet, b.state.scratch.view(Layout(ip=header, tcp=h.TCP_HEADER))
    asked, tcp = packet.flow.transport.view(h.TCP_HEADER), answer.tcp
    b.set(size, header.size + h.TCP_HEADER.size)
    b.fill(tcp.ports, source=asked.ports.destination, destination=asked.ports.source)
    b.fill(tcp, words=h.TCP_HEADER.size // 4 << 4, flags=h.TCP_RST, sequence=asked.acknowledgement)
    with b.when(asked.flags & h.TCP_ACK == 0):
        end = b.variable(U64, packet.flow.end - packet.payload_at + asked.sequence)
        b.set(end, (asked.flags & h.TCP_SYN) // h.TCP_SYN + (asked.flags & h.TCP_FIN) + end)
        b.fill(tcp, flags=h.TCP_RST | h.TCP_ACK, sequence=0, acknowledgement=end)
    _address(b, answer.ip, family, TCP, size)
    _sum_with_addresses(b, answer, tcp.checksum, h.TCP_HEADER.size + TCP)


def _unreachable(b: StageBuilder, family: int, size: Place) -> None:
    error = b.state.scratch.view(icmp_error.ERRORS[family])
    icmp_error.quote(b, error, size)
    kind, code = _PORT_UNREACHABLE[family]
    b.fill(error.icmp, type=kind, code=code)
    _address(b, error.ip, family, ICMP if family == 4 else ICMP6, size)
    if family == 4:
        b.checksum(error.icmp.checksum.view(U16), error, h.IP4.size)
    else:
        _sum_with_addresses(b, error, error.icmp.checksum, error.ip.payload_length + ICMP6)


def _address(b: StageBuilder, ip: Place, family: int, protocol: int, size: Place) -> None:
    flow = b.packet.flow
    if family == 4:
        b.fill(ip, version_and_words=0x45, length=size, fragment=h.DONT_FRAGMENT)
        b.fill(ip, ttl=icmp_error.TTL, protocol=protocol)
        b.fill(ip, source=flow.destination.low, destination=flow.source.low)
        b.checksum(ip.checksum.view(U16), ip)
        return
    b.fill(ip, version_class_label=6 << 28, payload_length=size - h.IP6.size)
    b.fill(ip, next_header=protocol, hop_limit=icmp_error.TTL)
    b.fill(ip.source, high=flow.destination.high, low=flow.destination.low)
    b.fill(ip.destination, high=flow.source.high, low=flow.source.low)


def _sum_with_addresses(b: StageBuilder, answer: Place, checksum: Place, rest: Operand) -> None:
    """The pseudo-header's addresses lie right before the message; its `rest` starts the sum."""
    b.set(checksum, rest)
    words = answer.view(Array(U16, answer.type_.size // 2))
    b.checksum(checksum.view(U16), words, answer.ip.source.offset_ - answer.offset_)
