"""Sets and adjusts transport checksums, which the sender may have left for a NIC to finish."""

from flowsig.click.context import ElementContext, folded, header_length
from flowsig.click.elements.ip import options
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import AdjustChecksum
from flowsig.compiler.ir.types import BE16, U8, U64, Layout
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place, Value
from flowsig.pattern.names import TCP, UDP

UDP_HEADER = Layout(ports=h.PORTS, length=BE16, checksum=BE16)
CHECKSUM_AT = {TCP: h.TCP_HEADER.offset("checksum"), UDP: UDP_HEADER.offset("checksum")}


def pseudo_sum(ctx: ElementContext, ip: Place, length: Operand) -> Place:
    """Returns the Internet sum of the pseudo-header, for an IPv4 or an IPv6 header."""
    b = ctx.b
    protocol = ip.protocol if ip.type_ is h.IP4 else ip.next_header
    return folded(b, b.sum_of(ip.source) + b.sum_of(ip.destination) + protocol + length)


def routed_pseudo_sum(ctx: ElementContext, ip: Place, length: Operand) -> Place:
    """Like `pseudo_sum`, but under a source route it takes the route's last address."""
    b, final = ctx.b, ctx.b.variable(h.IP4, ip)
    with b.when(header_length(ip) > h.IP4.size), options.walk(ctx, ip) as (now, stop):
        is_route = now.kind.among(options.LOOSE_ROUTE, options.STRICT_ROUTE)
        with b.when(is_route & (now.length >= 7)):
            for at in range(4):
                b.set(final.destination.view(U8, at), now.old[now.next + at - 4])
            b.goto(stop)
    return pseudo_sum(ctx, final, length)


def is_unfinished(ctx: ElementContext, at: Operand) -> Place:
    """Gives 1 if the checksum at `at` is left to the NIC. The kernel then declines to adjust it."""
    b, found = ctx.b, ctx.b.variable(U64, 0)
    with b.block() as done:
        before = ctx.read(BE16, at, done)
        b.emit(AdjustChecksum(at, b.variable(BE16, 0), b.variable(BE16, 1), False))
        with b.when(ctx.read(BE16, at, done) == before):
            b.set(found, 1)
        ctx.write(before, at, balanced=True)
    return found


def set_checksum(
    ctx: ElementContext,
    start: Operand,
    length: Operand,
    field: int,
    pseudo: Value | None,
    is_udp: bool = False,
) -> None:
    """Sums `length` bytes from `start`, and writes the checksum at offset `field` among them."""
    b = ctx.b
    with b.block() as done:
        at, checksum = b.variable(U64, start + field), b.variable(BE16, 0)
        if pseudo is not None:
            with b.when(is_unfinished(ctx, at) != 0):
                ctx.write(b.variable(BE16, pseudo), at)
                b.goto(done)
        ctx.write(checksum, at)
        total = b.sum(start, length, ctx.malformed)
        b.set(checksum, (total if pseudo is None else folded(b, total + pseudo)) ^ 0xFFFF)
        if is_udp:
            with b.when(checksum == 0):
                b.set(checksum, 0xFFFF)
        ctx.write(checksum, at)


def adjust_transport(ctx: ElementContext, ip: Place, *changes: tuple[Place, Place, bool]) -> None:
    """Adjusts a TCP or UDP checksum. Each change is (old, new, whether in the pseudo-header)."""
    b = ctx.b
    with b.when(ip.protocol.among(TCP, UDP) & (ip.fragment & h.FRAGMENT_OFFSET == 0)) as done:
        at = b.variable(U64, ctx.transport_at(ip) + CHECKSUM_AT[TCP])
        with b.when(ip.protocol == UDP):
            b.set(at, ctx.transport_at(ip) + CHECKSUM_AT[UDP])
            b.goto(done, ctx.read(BE16, at, done) == 0)
        b.goto(done, at + 2 > PACKET_LENGTH)
        for change in changes:
            b.emit(AdjustChecksum(at, *change))
        b.goto(done, ip.protocol != UDP)
        b.goto(done, ctx.read(BE16, at, done) != 0)
        ctx.write(b.variable(BE16, 0xFFFF), at, balanced=True)
