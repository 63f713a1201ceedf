"""Rates and delays. eBPF keeps no packet: a clock says when it may go, and the context holds it."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import FetchAdd, Point
from flowsig.compiler.ir.types import U64, Layout
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pm.arguments import SECOND
from flowsig.pm.module import Context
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


def wait(ctx: Context, line: Place, due: Place, now: Place, resumed: Point) -> None:
    """Holds a packet that is early or would overtake. The code at `resumed` must call `release`."""
    b = ctx.b
    forget_lost(b, line, now)
    with b.when((due > now) | (line.waiting != 0)):
        at_least(b, due, line.last)
        b.set(line.last, due)
        # Each segment of a joined packet comes back by itself.
        b.add(line.waiting, gso.count(b, ctx.packet))
        ctx.hold(resumed, due)


def release(b: Builder, line: Place) -> None:
    """Counts a held packet as no longer waiting."""
    with b.when(line.waiting != 0):
        b.add(line.waiting, -1)
