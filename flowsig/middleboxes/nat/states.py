"""The state and the time-out of a NAT's mapping (RFC 4787, 5382, 5508 and 7857).

A mapping serves any number of peers, so it has no window to hold segments to. A reset therefore
only shortens its time-out, and what the inside sends afterwards takes that back.
"""

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U16, U64
from flowsig.compiler.ir.values import Condition, Operand, Place
from flowsig.pattern.names import ICMP, TCP, UDP
from flowsig.pm.conntrack import tcp
from flowsig.pm.conntrack.hash_table import MIXERS
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import STREAM_SECONDS

TIMEOUTS = Timeouts(udp=300, tcp=7440, tcp_transitory=240, icmp=60)
"""The shortest time-outs that the RFCs allow or recommend."""

_ANSWERED, _CLOSED_OUT, _CLOSED_IN, _RESET = 1, 2, 4, 8
TENTATIVE = 0x10
"""Its handshake is not complete, or its flow has not gone on after an answer."""
RESTRICTED = 0x20
"""Its port was taken from another subscriber, whose late packets must not get in. So only its own
peer may send to it, for as long as it is tentative."""
_SHARED = 0x80
"""It serves connections to several peers, so the end of one says nothing."""


def is_expendable(mapping: Place) -> Condition:
    return (mapping.state & TENTATIVE != 0) | _is_closed(mapping.state)


def follow_outward(b: Builder, packet: Place, mapping: Place, now: Place, limits: Timeouts) -> None:
    flow, state = packet.flow, mapping.state
    with b.block() as followed:
        with b.when(flow.protocol == TCP):
            _follow_tcp_outward(b, packet, mapping)
            b.goto(followed)
        with b.rarely(state & RESTRICTED != 0):
            b.set(mapping.peer, _peer(b, flow, "destination"))
        _assure(b, state, flow.protocol == UDP)
    _renew(b, flow, mapping, now, limits)


def check_sender(b: Builder, flow: Place, mapping: Place, stranger: Label) -> None:
    with b.when(mapping.state & RESTRICTED != 0):
        b.goto(stranger, mapping.peer != _peer(b, flow, "source"))


def follow_inward(b: Builder, packet: Place, mapping: Place, now: Place, limits: Timeouts) -> None:
    """Updates a mapping for an inbound packet.

    Only the inside keeps UDP and ICMP mappings alive, or anyone could (RFC 4787, 13).
    """
    flow, state = packet.flow, mapping.state
    with b.block() as done:
        with b.when(flow.protocol != TCP):
            with b.when(state & TENTATIVE != 0):
                goes_on = mapping.expires + STREAM_SECONDS <= now + limits.udp + 1
                _assure(b, state, (flow.protocol == UDP) & goes_on)
                b.set(state, state | _ANSWERED)
            b.goto(done)
        with b.block() as followed:
            with b.when(state & _SHARED != 0):
                b.goto(done, state & _ANSWERED != 0)
                b.set(state, state | _ANSWERED)
                b.goto(followed)
            b.goto(done, mapping.peer != _peer(b, flow, "source"))
            _turn(b, state, state & _ANSWERED == 0, state | _ANSWERED)
            _note_closing(b, packet, state, _CLOSED_IN)
        _renew(b, flow, mapping, now, limits)


def _follow_tcp_outward(b: Builder, packet: Place, mapping: Place) -> None:
    state, peer = mapping.state, _peer(b, packet.flow, "destination")
    with b.rarely(mapping.peer != peer) as taken_over:
        with b.when((mapping.peer == 0) | _is_closed(state)):
            b.fill(mapping, peer=peer, state=state & RESTRICTED | TENTATIVE)
            b.goto(taken_over)
        b.set(state, state & (_ANSWERED | TENTATIVE) | _SHARED)
    _assure(b, state, tcp.header(packet).flags & (h.TCP_SYN | h.TCP_RST) == 0)
    with b.when(state & _SHARED == 0):
        _turn(b, state, _is_closed(state) & tcp.is_syn(packet), TENTATIVE)
        _turn(b, state, state & _RESET != 0, state ^ _RESET)
        _note_closing(b, packet, state, _CLOSED_OUT)


def _note_closing(b: Builder, packet: Place, state: Place, closed: int) -> None:
    flags = tcp.header(packet).flags
    _turn(b, state, flags & h.TCP_FIN != 0, state | closed)
    _turn(b, state, flags & h.TCP_RST != 0, state | _RESET)


def _assure(b: Builder, state: Place, goes_on: Condition) -> None:
    is_answered = state & (TENTATIVE | _ANSWERED) == TENTATIVE | _ANSWERED
    _turn(b, state, is_answered & goes_on, state & (0xFF ^ TENTATIVE ^ RESTRICTED))


def _turn(b: Builder, state: Place, condition: Condition, value: Operand) -> None:
    with b.when(condition):
        b.set(state, value)


def _is_closed(state: Place) -> Condition:
    both = _CLOSED_OUT | _CLOSED_IN
    return (state & _RESET != 0) | (state & both == both)


def _renew(b: Builder, flow: Place, mapping: Place, now: Place, limits: Timeouts) -> None:
    with b.block():
        span = b.variable(U64, limits.udp)
        with b.when(flow.protocol == ICMP):
            b.set(span, limits.icmp)
        with b.when(flow.protocol == TCP):
            b.set(span, limits.tcp)
            is_opening = mapping.state & (_ANSWERED | TENTATIVE) != _ANSWERED
            with b.when(is_opening | _is_closed(mapping.state)):
                b.set(span, limits.tcp_transitory)
        # One more, as a part of this second has passed. An idle write would move the row between
        # the CPUs' caches.
        with b.rarely(mapping.expires != now + span + 1):
            b.set(mapping.expires, now + span + 1)


def _peer(b: Builder, flow: Place, side: str) -> Place:
    """Returns a digest of the flow's far end, which is never 0."""
    end = b.variable(U64, getattr(flow, side).low << 16)
    with b.when(flow.protocol != ICMP):
        b.set(end, end | getattr(flow.transport.view(h.PORTS), side))
    return b.variable(U16, end * MIXERS[0] >> 48 | 1)
