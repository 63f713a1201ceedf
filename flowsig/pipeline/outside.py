"""Gives each of a tail's egresses its own outside address, for a NAT that names none.

The NAT uses the address of the first egress. Each other egress puts its own in the place of that,
with the same ports. So the NAT need not know by which egress a flow will leave.
"""

from dataclasses import dataclass

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.values import Place
from flowsig.pipeline.antispoof import Drop
from flowsig.pipeline.graph import Swap
from flowsig.pm.packet.rewrite import Side, rewrite


@dataclass
class _Where:
    b: Builder
    packet: Place


def exchange(b: Builder, packet: Place, side: Side, old: int, new: int, drop: Drop) -> None:
    """Writes the code that gives that end of a packet the new address, if it has the old."""
    with b.when((packet.flow.family == 4) & (getattr(packet.flow, side).low == old)) as done:
        with b.block() as failed:
            rewrite(_Where(b, packet), side, new, None, failed, any_sender=side == "source")
            b.goto(done)
        drop("malformed")


def at_egress(b: Builder, packet: Place, swap: Swap, is_return: bool, drop: Drop) -> None:
    """Writes the code for a packet that leaves by such an egress, or comes back by it."""
    if is_return:
        exchange(b, packet, "destination", swap.own, swap.borrowed, drop)
    else:
        exchange(b, packet, "source", swap.borrowed, swap.own, drop)
