"""Records the flows of egresses whose reply matches are contested; see `pipeline.replies`."""

from flowsig.compiler.ir.statements import FetchAdd, Label
from flowsig.compiler.ir.types import U32
from flowsig.compiler.ir.values import Condition, Place
from flowsig.pipeline.replies import flow_key
from flowsig.pm.conntrack.tracker import is_request
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder


def note_flow(b: StageBuilder, nic: Place) -> None:
    """Records the flow of a packet that leaves by an egress on that NIC, if it is contested."""
    with b.block() as done:
        quota = b.variable(U32, b.lookup(layout.CONTESTED, nic, done))
        with b.rarely(quota != 0):
            _note_flow(b, nic, quota, done)


def _note_flow(b: StageBuilder, nic: Place, quota: Place, done: Label) -> None:
    state = b.state
    sender = b.record(layout.SENDER)
    b.fill(sender.egress, nic=nic, service=state.dispatch.service, interface=state.exit)
    row = b.lookup(layout.REPLY_ENTRIES, sender.egress, done)
    b.set(sender.owner, row.owner)
    place = b.record(layout.FLOW_TURN_KEY, tenant=row.tenant)
    key = flow_key(b, b.packet.flow, nic, is_return=False)
    with b.block() as new:
        known = b.lookup(layout.SENT_FLOWS, key, new)
        b.goto(new, (known.owner != sender.owner) | (known.egress.interface != state.exit))
        b.goto(new, known.egress.service != state.dispatch.service)
        b.set(sender.turn, known.turn)
        b.goto(done, _is_recent(b, sender, place, quota, done))
    _take_turn(b, key, sender, place, quota, done)


def take_reply(b: StageBuilder, nic: Place) -> None:
    """Gives a reply to the service that sent its flow out, if that outranks the match found."""
    with b.block() as done:
        quota = b.variable(U32, b.lookup(layout.CONTESTED, nic, done))
        with b.rarely(quota != 0):
            _take_reply(b, nic, quota, done)


def _take_reply(b: StageBuilder, nic: Place, quota: Place, done: Label) -> None:
    state, packet = b.state, b.packet
    b.goto(done, (packet.unknown != Unknown.NOTHING) | is_request(packet))
    key = flow_key(b, packet.flow, nic, is_return=True)
    sender = b.variable(layout.SENDER, b.lookup(layout.SENT_FLOWS, key, done))
    row = b.lookup(layout.REPLY_ENTRIES, sender.egress, done)
    b.goto(done, (row.owner != sender.owner) | (row.entry.rank >= state.rank))
    b.fill(state, rank=row.entry.rank, dispatch=row.entry.dispatch)
    place = b.record(layout.FLOW_TURN_KEY, tenant=row.tenant)
    b.goto(done, _is_recent(b, sender, place, quota, done))
    _take_turn(b, key, sender, place, quota, done)


def _is_recent(
    b: StageBuilder, sender: Place, place: Place, quota: Place, failed: Label
) -> Condition:
    """Whether the flow's turn is in the newer half of the ring. If not, it takes a new one."""
    turns = b.lookup(layout.FLOW_COUNTS, place.tenant, failed)
    return ((turns - sender.turn) & 0xFFFFFFFF) <= (quota >> 1)


def _take_turn(
    b: StageBuilder, key: Place, sender: Place, place: Place, quota: Place, failed: Label
) -> None:
    """Enters the flow in its tenant's ring, which evicts that tenant's own oldest."""
    b.emit(FetchAdd(b.lookup(layout.FLOW_COUNTS, place.tenant, failed), 1, sender.turn))
    b.set(place.place, sender.turn & (quota - 1))
    with b.block() as free:
        oldest = b.lookup(layout.FLOW_TURNS, place, free)
        known = b.lookup(layout.SENT_FLOWS, oldest.flow, free)
        with b.when((known.turn == oldest.turn) & (known.owner == oldest.owner)):
            b.delete(layout.SENT_FLOWS, oldest.flow)
    noted = b.variable(layout.FLOW_TURN)
    b.fill(noted, flow=key, owner=sender.owner, turn=sender.turn)
    b.update(layout.FLOW_TURNS, place, noted, failed)
    b.update(layout.SENT_FLOWS, key, sender, failed)
