"""Puts a record of the packet into a slot's ring: a PM's log, or what observers see of a service.

The rings work like a capture's, but hold the parsed packet and its verdict in place of the frame.
"""

from flowsig.compiler.ir.statements import FetchAdd, Label
from flowsig.compiler.ir.values import Operand
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder


def write(b: StageBuilder, slot: Operand, missed: Label, **fields: Operand) -> None:
    """Adds a record with these fields. A number that it has taken but not filled counts as lost."""
    state, record = b.state, b.state.record
    with b.block() as done:
        key = b.variable(layout.CHUNK_KEY)
        b.set(key.pm, slot)
        b.emit(FetchAdd(b.lookup(layout.RECORD_COUNTS, key.pm, missed), 1, record.number))
        b.fill(record, time=b.now(), packet=b.packet, interface=state.dispatch.interface, **fields)
        b.set(key.index, record.number & layout.RING_RECORDS - 1)
        b.update(layout.RECORDS, key, record, done)
