"""Where a packet's payload lies, in the frame and in its stream."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import U8, U32, U64, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, Condition, Place
from flowsig.pattern.names import TCP
from flowsig.pm.module import Context
from flowsig.pm.packet.parse import Unknown

WINDOW = 1 << 25
"""A position that is farther than this from the expected one is not of the same stream."""


PIECE = Layout(
    start=U64,
    end=U64,
    position=U32,
    origin=U32,
    acked=U32,
    option_at=U32,
    opens=U8,
    restart=U8,
    is_acked=U8,
    scale=U8,
)
"""Where a packet's payload lies. `position` is TCP's sequence number.

A datagram in fragments is a stream too, placed by its id. `opens` is not 0 for a SYN, and for a
datagram's start. The other fields are a Normaliser's.
"""

_PIECE_AT = 1024
FREE_AT = _PIECE_AT + PIECE.size
"""The scratch memory from here on is the caller's, like that before the piece."""


def piece(ctx: Context) -> Place:
    """Returns the PIECE. It lies in scratch memory, where the verifier does not track
    its values."""
    return ctx.scratch.view(PIECE, _PIECE_AT)


def is_part(packet: Place) -> Condition:
    """Tests whether other packets belong to the same stream."""
    return ((packet.protocol == TCP) | (packet.flow.is_fragment != 0)) & _is_readable(packet)


def _is_readable(packet: Place) -> Condition:
    return (packet.flow.family != 0) & (packet.unknown == Unknown.NOTHING)


def locate(ctx: Context) -> Place:
    """Fills in the piece. Of a frame that cannot be read, all is payload."""
    b, packet, found = ctx.b, ctx.packet, piece(ctx)
    start, end, position, opens = found.start, found.end, found.position, found.opens
    b.fill(found, start=h.ETHERNET_SIZE, end=PACKET_LENGTH, position=0)
    b.fill(found, opens=1, restart=0, is_acked=0)
    is_later, tcp = packet.fragment_offset != 0, packet.flow.transport.view(h.TCP_HEADER)
    with b.when(_is_readable(packet)) as placed:
        b.set(start, packet.payload_at)
        b.limit(end, packet.network_at + packet.length)
        with b.when(is_later):
            b.set(start, packet.fragment_at)
            b.set(opens, 0)
        with b.when(packet.protocol == TCP):
            syn = (tcp.flags & h.TCP_SYN) >> 1
            b.set(position, syn + tcp.sequence)
            b.set(opens, opens & syn)
            with b.when(is_later):
                b.set(position, position + packet.fragment_offset - (tcp.words >> 4) * 4)
            b.goto(placed)
        with b.when(packet.flow.is_fragment != 0):
            within = packet.fragment_offset + start - packet.fragment_at
            b.set(position, within + (packet.fragment_id << 16))
    b.limit(start, end)
    return found


@contextmanager
def when_near(b: Builder, earlier: Place, later: Place) -> Iterator[Place]:
    """Opens a block that runs if `later` is at or a little past `earlier`. Yields the distance."""
    with b.block() as far:
        distance = b.variable(U32, later - earlier)
        b.goto(far, distance >= WINDOW)
        yield distance
