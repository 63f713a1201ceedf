"""The flows of the egresses whose reply matches are contested; see `click.platform.replies`."""

from __future__ import annotations

from flowsig.click.ir.values import Place
from flowsig.click.packet import Unknown
from flowsig.click.platform.replies import flow_key, opens_flow
from flowstream.kernel import tables
from flowstream.kernel.stage import StageBuilder


def note_flow(b: StageBuilder, nic: Place) -> None:
    """For a packet that leaves by an egress on that NIC."""
    state = b.state
    with b.block() as done:
        b.goto(done, b.lookup(tables.CONTESTED, nic, done) == 0)
        sender = b.record(tables.SENDER)
        b.fill(sender.egress, nic=nic, service=state.way.service, door=state.exit)
        b.set(sender.owner, b.lookup(tables.REPLY_ENTRIES, sender.egress, done).owner)
        key = flow_key(b, b.packet.flow, nic, is_return=False)
        with b.block() as new:
            known = b.lookup(tables.SENT_FLOWS, key, new)
            is_same = (known.owner == sender.owner) & (known.egress.door == state.exit)
            b.goto(done, is_same & (known.egress.service == state.way.service))
        b.update(tables.SENT_FLOWS, key, sender, done)


def take_reply(b: StageBuilder, nic: Place) -> None:
    """The service that sent the flow out may outrank what the search of ENTRIES found."""
    state, packet = b.state, b.packet
    with b.block() as done:
        b.goto(done, b.lookup(tables.CONTESTED, nic, done) == 0)
        b.goto(done, (packet.unknown != Unknown.NOTHING) | opens_flow(packet))
        sender = b.lookup(tables.SENT_FLOWS, flow_key(b, packet.flow, nic, is_return=True), done)
        row = b.lookup(tables.REPLY_ENTRIES, b.variable(tables.EGRESS_KEY, sender.egress), done)
        with b.when((row.owner == sender.owner) & (row.entry.rank < state.rank)):
            b.fill(state, rank=row.entry.rank, way=row.entry.way)
