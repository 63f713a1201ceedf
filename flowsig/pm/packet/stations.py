"""What a learning switch reads of a frame, and what it keeps of each station."""

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.types import BE16, BE32, U32, U64, Layout, Table
from flowsig.compiler.ir.values import Operand, Place

ADDRESSES = Layout(destination_start=BE32, destination_end=BE16, source_start=BE16, source_end=BE32)
STATION = Layout(seen=U64, port=U32)


def source_of(b: Builder, addresses: Place) -> Place:
    """Returns the source address as one number."""
    return b.variable(U64, addresses.source_start << 32 | addresses.source_end)


def destination_of(b: Builder, addresses: Place) -> Place:
    """Returns the destination address as one number."""
    return b.variable(U64, addresses.destination_start << 16 | addresses.destination_end)


def learn(b: Builder, table: Table, key: Operand, port: int, now: Operand) -> None:
    """Notes where a station was seen. A known one is changed in place, which takes no lock."""
    with b.block() as learnt:
        with b.block() as new:
            b.fill(b.lookup(table, key, new), seen=now, port=port)
            b.goto(learnt)
        b.update(table, key, b.record(STATION, seen=now, port=port), learnt)
