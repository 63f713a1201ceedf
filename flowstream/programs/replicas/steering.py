"""Chooses the replica of the next stage that is to have a packet.

A hash spreads the flows over active replicas. That alone would send some packets to a replica that
has not heard of their flow yet, and behind a NAT no hash is the same both ways. So the platform
before the stage keeps a new flow where it began until it is replicated, and the one behind sends
replies to where their flow last came from. A flow that is not on record goes by the hash.

An end has routers for neighbours on one side, so its replicas do the same there for each other.
"""

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Operand, Place
from flowsig.pm.packet.rewrite import port_of
from flowsig.pm.spreading import add_end, bucket_of
from flowstream.programs import layout
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Spreading

_FRESH_NS = 500_000_000
"""For so long a record is followed even to a replica that is to get no more flows."""
_BEHIND, _BEFORE, _AT_HEAD, _AT_TAIL = range(4)
"""Where a record was made. One platform may have a flow at two of these."""


def note_sender(b: StageBuilder) -> None:
    """Records from which active replica a forward packet has come, if it has."""
    flags = b.state.dispatch.flags
    with b.rarely(flags >> layout.MEMBER_SHIFT != 0) as done:
        _note(b, _BEHIND, b.variable(U64, flags >> layout.MEMBER_SHIFT), done)


def note_exit(b: StageBuilder, interface: Place) -> None:
    """Records that a forward packet leaves by this one of a tail's active replicas, if it does."""
    with b.rarely(interface.siblings != 0) as done:
        _note(b, _AT_TAIL, 0, done)


def find_exit(b: StageBuilder, since: Place, found: Label) -> None:
    """Jumps to `found` if the packet's flow has left by this replica since about that time."""
    with b.block() as unknown:
        b.goto(found, b.lookup(layout.STEERED, _key(b, _AT_TAIL), unknown).until > since)


def choose_replica(
    b: StageBuilder, interface: Place, position: Operand, is_turned: bool, missing: Label
) -> None:
    """Moves `interface` to the row of the replica that is to have the packet.

    With `is_turned`, the packet answers the one that the flow describes.
    """
    rank, is_forward = b.variable(U64, 0), interface.is_egress
    with b.block() as chosen:
        choice = b.lookup(layout.CHOICES, interface.choice, chosen)
        _hash(b, interface, choice, rank, is_forward, is_turned)
        with b.when((interface.spreading != Spreading.NONE) & (b.packet.flow.family != 0)):
            _follow_record(b, _key(b, is_forward * _BEFORE), is_forward, choice, rank, chosen)
    with b.when(rank != 0):
        key = b.record(layout.INTERFACE_KEY, share=b.state.dispatch.share)
        b.set(key.interface, (rank << layout.RANK_SHIFT) + position)
        b.look_again(interface, layout.INTERFACES, key, missing)


def choose_sibling(b: StageBuilder, interface: Place, choice: Place) -> Place:
    """Returns the rank of the replica that is to have a packet which came by an outer interface."""
    rank, is_forward = b.variable(U64, 0), b.variable(U64, interface.is_egress ^ 1)
    _hash(b, interface, choice, rank, is_forward, is_turned=False)
    with b.when(is_forward != 0) as chosen:
        _follow_record(b, _key(b, _AT_HEAD), is_forward, choice, rank, chosen)
    return rank


def _hash(
    b: StageBuilder,
    interface: Place,
    choice: Place,
    rank: Place,
    is_forward: Place,
    is_turned: bool,
) -> None:
    flow = b.packet.flow
    with b.when(flow.family != 0):
        for end, is_client in ((flow.source, not is_turned), (flow.destination, is_turned)):
            is_hashed = interface.spreading != Spreading.BY_CLIENT
            with b.when(is_hashed | (is_forward == int(is_client))):
                add_end(b, rank, end)
    b.set(rank, choice.ranks[bucket_of(rank)])


def _note(b: StageBuilder, place: int, member: Operand, done: Label) -> None:
    b.goto(done, b.packet.flow.family == 0)
    key, now = _key(b, place), b.now(coarse=True)
    with b.block() as outdated:
        row = b.lookup(layout.STEERED, key, outdated)
        # An idle write would move the row between the CPUs' caches.
        with b.when((row.member != member) | (row.until < now + _FRESH_NS // 2)):
            b.fill(row, member=member, until=now + _FRESH_NS)
        b.goto(done)
    _record(b, key, member, now, done)


def _follow_record(
    b: StageBuilder, key: Place, is_forward: Place, choice: Place, rank: Place, chosen: Label
) -> None:
    now = b.now(coarse=True)
    with b.block() as unknown:
        row = b.lookup(layout.STEERED, key, unknown)
        usable = b.variable(U64, layout.ALL_RANKS)
        with b.when(row.until <= now):
            b.set(usable, 0)
            with b.when(is_forward == 0):
                b.set(usable, choice.carrying)
        b.goto(unknown, row.member == 0)
        for each in range(layout.MEMBERS.count):
            with b.when((choice.members[each] == row.member) & (usable & 1 << each != 0)):
                b.set(rank, each)
                b.goto(chosen)
        b.goto(chosen, is_forward == 0)
        b.fill(row, member=choice.members[rank], until=now + _FRESH_NS)
        b.goto(chosen)
    with b.when(is_forward != 0):
        _record(b, key, choice.members[rank], now, chosen)


def _key(b: StageBuilder, place: Operand) -> Place:
    flow = b.packet.flow
    key = b.record(layout.STEERED.key, service=b.state.dispatch.service, place=place)
    for side in ("source", "destination"):
        with b.block():
            add_end(b, key.flow, getattr(flow, side), port_of(b, flow, side) << 8 | flow.protocol)
    return key


def _record(b: StageBuilder, key: Place, member: Operand, now: Place, done: Label) -> None:
    row = b.record(layout.STEERED.value, member=member, until=now + _FRESH_NS)
    b.update(layout.STEERED, key, row, done)
