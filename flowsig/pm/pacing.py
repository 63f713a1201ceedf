"""Rates and delays. eBPF keeps no packet: a clock says when it may go, and the context holds it."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Point
from flowsig.compiler.ir.types import U64, Layout
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pm.arguments import SECOND
from flowsig.pm.module import NO_RATE, Context, Rate
from flowsig.pm.packet import gso

LINE = Layout(free=U64, waiting=U64, last=U64)
"""A paced line: when its next turn is, how many packets wait, and when the last of them is due."""


def at_least(b: Builder, target: Place, least: Operand) -> None:
    """Raises a variable to `least` if it is lower."""
    with b.when(target < least):
        b.set(target, least)


def take_turn(b: Builder, line: Place, due: Place, cost: Operand, burst: int = 0) -> None:
    """Puts `due` off until the line is free, and takes it for `cost`. All are nanoseconds."""
    with b.block():
        turn = b.variable(U64, line.free)
        with b.when(turn < due):
            b.exchange(line.free, turn, due)
        b.emit(FetchAdd(line.free, cost, turn))
        with b.when(turn > due + burst):
            b.set(due, turn - burst)


def forget_lost(b: Builder, line: Place, now: Place) -> None:
    """Packets that are long overdue were lost with the worker that held them."""
    with b.when((line.waiting != 0) & (line.last + SECOND < now)):
        b.set(line.waiting, 0)


def rates_for(bytes_a_second: int, burst: int) -> tuple[Rate, ...]:
    """Returns the Rate, unless it is too slow for HTB, which charges a packet 60 s at most."""
    return (Rate(bytes_a_second, burst),) * (bytes_a_second * 60 > 2**16)


def wait(
    ctx: Context, line: Place, due: Place, now: Place, resumed: Point, rate: int = NO_RATE
) -> None:
    """Holds a packet that is early or would overtake. The code at `resumed` must call `release`."""
    forget_lost(ctx.b, line, now)
    with ctx.b.when((due > now) | (line.waiting != 0)):
        _hold(ctx, line, due, resumed, rate)


def prime(ctx: Context, line: Place, now: Place, resumed: Point, rate: int, burst: int) -> None:
    """Sends the packet that uses the burst up through the rate's qdisc, though it need not wait.

    The qdisc has not seen the packets that passed by, and would let the next one go at once.
    """
    with ctx.b.when(line.free > now + burst):
        _hold(ctx, line, now, resumed, rate)


def _hold(ctx: Context, line: Place, due: Place, resumed: Point, rate: int) -> None:
    b = ctx.b
    at_least(b, due, line.last)
    b.set(line.last, due)
    # The segments of a joined packet may come back one by one.
    b.add(line.waiting, gso.count(b, ctx.packet))
    ctx.hold(resumed, due, rate)


def release(ctx: Context, line: Place) -> None:
    """Counts a held packet as no longer waiting."""
    b = ctx.b
    count = b.variable(U64, gso.count(b, ctx.packet))
    b.limit(count, line.waiting)
    b.add(line.waiting, count * -1)
