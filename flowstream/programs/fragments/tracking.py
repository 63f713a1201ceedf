"""Gives later fragments the flow and dispatch record of their first, so they get its verdict.

A fragment that comes before its first waits for it; see `reordering`.
"""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import FetchAdd, Label
from flowsig.compiler.ir.types import BE32, U32, U64, Array
from flowsig.compiler.ir.values import (
    CONTEXT,
    HAS_OUTER_TAG,
    MARK,
    OUTER_TAG,
    Operand,
    Place,
    Value,
)
from flowsig.pipeline.antispoof import EARLY_FRAGMENTS
from flowsig.pm.packet.parse import Unknown
from flowsig.pm.spreading import ODD_MIXER
from flowstream.programs import layout
from flowstream.programs.builder import TO_INGRESS, StageBuilder
from flowstream.programs.enums import Stage

LIFETIME_NS = 30 * 10**9
VLAN_ID = 0x0FFF

_LEAVING = 2**31 - 1
"""The `arrival` of the rows that say which identifiers have left the platform."""
_CANDIDATES = 8


def _key(b: StageBuilder, arrival: Operand) -> Place:
    packet, flow, key = b.packet, b.packet.flow, b.state.datagram
    b.fill(key, arrival=arrival, id=packet.fragment_id, family=flow.family, origin=0, vlan=0)
    b.fill(key, source=flow.source, destination=flow.destination)
    # IPv6 does not tell datagrams apart by their protocol (RFC 8200, 4.5).
    b.set(key.protocol, packet.protocol * (flow.family // 6 ^ 1))
    return key


def identify(b: StageBuilder, arrival: Operand, origin: Operand = 0) -> None:
    """Puts the key of the fragment's datagram into the state."""
    b.fill(_key(b, arrival), origin=origin, vlan=(OUTER_TAG & VLAN_ID) * HAS_OUTER_TAG)


def place(b: StageBuilder, arrival: Operand, origin: Operand = 0) -> None:
    """Tracks the packet if it is a fragment. Its dispatch record must be known already."""
    with b.rarely(b.packet.flow.is_fragment != 0) as placed:
        identify(b, arrival, origin)
        follow_first(b, placed)
        remember_first(b)


def follow_first(b: StageBuilder, followed: Label) -> None:
    packet, key = b.packet, b.state.datagram
    with b.when(packet.fragment_offset != 0) as orphan:
        now = b.now()
        datagram = b.lookup(layout.DATAGRAMS, key, orphan)
        b.goto(orphan, (datagram.since + LIFETIME_NS < now) | (datagram.waiting != 0))
        b.set(b.state.dispatch, datagram.dispatch)
        # It would overwrite headers that have been judged (RFC 1858).
        overlaps = packet.fragment_offset < datagram.headers_end
        with b.when(overlaps & (datagram.dispatch.share != 0)):
            b.drop_as("malformed")
        size = b.variable(U64, packet.flow.end - packet.fragment_at)
        b.fill(packet, flow=datagram.flow, unknown=Unknown.NOTHING)
        b.set(datagram.seen, datagram.seen + size)
        with b.when(packet.has_more_fragments == 0):
            b.set(datagram.total, size + packet.fragment_offset)
        with b.when(datagram.seen == datagram.total):
            b.delete(layout.DATAGRAMS, key)
        b.goto(followed)


def remember_first(b: StageBuilder) -> None:
    """Records a first fragment, even if no share takes it: the later ones must pass by too."""
    packet, dispatch = b.packet, b.state.dispatch
    with b.rarely((packet.flow.is_fragment != 0) & (packet.unknown == Unknown.NOTHING)) as done:
        with b.when(dispatch.share == 0):
            b.fill(dispatch, tenant=0, service=layout.PLATFORM_SLOT)
        with b.when(dispatch.share != 0):
            b.count_for_service("fragmented")
        datagram = new_row(b)
        b.set(datagram.headers_end, packet.payload_at - packet.fragment_at)
        b.fill(datagram, seen=packet.flow.end - packet.fragment_at, flow=packet.flow)
        # The bytes beyond those that the flow keeps are not in the later fragments.
        b.set(datagram.flow.end, 0)
        waiting = b.state.scratch.view(U32, layout.DATAGRAM.size)
        b.set(waiting, 0)
        with b.block() as alone:
            b.set(waiting, b.lookup(layout.DATAGRAMS, b.state.datagram, alone).waiting)
        add_row(b, datagram, done)
        with b.when(waiting != 0):
            release(b, waiting)


def new_row(b: StageBuilder) -> Place:
    """Starts a row of DATAGRAMS in the scratch area."""
    row = b.state.scratch.view(layout.DATAGRAM)
    b.fill(row, dispatch=b.state.dispatch, since=b.now(), total=0, waiting=0, owner=0)
    return row


def add_row(b: StageBuilder, row: Place, failed: Label, only_new: bool = False) -> None:
    """Adds the row. It evicts the tenant's own oldest row, and never another tenant's."""
    key = b.state.datagram
    with b.block():
        turn = b.record(layout.TURN_KEY, tenant=row.dispatch.tenant)
        b.emit(FetchAdd(b.lookup(layout.TENANTS, turn.tenant, failed).datagrams, 1, turn.turn))
        b.set(turn.turn, turn.turn % layout.DATAGRAMS_A_TENANT)
        with b.block() as free:
            oldest = b.lookup(layout.DATAGRAM_TURNS, turn, free)
            with b.when(b.lookup(layout.DATAGRAMS, oldest.key, free).since == oldest.since):
                b.delete(layout.DATAGRAMS, oldest.key)
        noted = b.variable(layout.DATAGRAM_TURNS.value)
        b.fill(noted, key=key, since=row.since)
        b.update(layout.DATAGRAM_TURNS, turn, noted, failed)
    b.update(layout.DATAGRAMS, key, row, failed, only_new)


def release(b: StageBuilder, number: Place) -> None:
    """Sends a copy of this packet to `reordering`, which turns it into that waiting fragment."""
    with b.block() as done:
        device = b.lookup(layout.NICS, layout.TUNNEL_DEVICE, done)
        mark = b.variable(U32, MARK)
        b.set(MARK, number)
        b.call(Helper.CLONE_REDIRECT, CONTEXT, device.ifindex, TO_INGRESS)
        b.set(MARK, mark)


def stop_unreadable(b: StageBuilder) -> None:
    """Keeps an early fragment for later, and drops any other packet whose flow is unknown."""
    with b.rarely(b.packet.unknown != Unknown.NOTHING):
        with b.when(b.packet.fragment_offset != 0):
            b.tail_call(Stage.KEEP_FRAGMENT)
            b.drop_as(EARLY_FRAGMENTS)
        b.drop_as("malformed")


def note_origin(b: StageBuilder) -> None:
    """Records a hash of the addresses, to tell senders apart after a PM has made them the same."""
    flow = b.packet.flow
    origin: Value = flow.source.low
    for word in (flow.destination.low, flow.source.high, flow.destination.high):
        origin = origin * ODD_MIXER + word
    b.set(b.state.origin, origin * ODD_MIXER)


def renumber(b: StageBuilder, origin: Value, failed: Label) -> None:
    """Changes the datagram's identifier if one of another origin has left with the same.

    Else the receiver would join their fragments (RFC 6864, 5.3.1). Each fragment tries the same
    candidates, so their order does not matter.
    """
    packet, key = b.packet, b.state.datagram
    with b.block() as done:
        row = new_row(b)
        b.set(row.owner, (origin + packet.fragment_id) * ODD_MIXER)
        _key(b, _LEAVING)
        with b.block() as chosen:
            with b.loop(_CANDIDATES) as index, b.block() as other:
                _candidate(b, row.owner, index)
                b.goto(chosen, b.lookup(layout.DATAGRAMS, key, other).owner == row.owner)
            with b.block() as free:
                with b.loop(_CANDIDATES) as index:
                    _candidate(b, row.owner, index)
                    b.lookup(layout.DATAGRAMS, key, free)
                b.goto(failed)
            add_row(b, row, failed, only_new=True)
        b.goto(done, key.id == packet.fragment_id)
        with b.when(key.family == 6):
            b.write(b.variable(BE32, key.id), packet.fragment_at - BE32.size, failed)
            b.goto(done)
        ip = b.read(h.IP4, packet.network_at, failed)
        total = b.variable(U64, (ip.checksum ^ 0xFFFF) + (ip.id ^ 0xFFFF) + key.id)
        b.fold_sum(ip.checksum, total)
        b.set(ip.id, key.id)
        at = h.IP4.offset("id")
        b.write(ip.view(Array(U32, 2), at), packet.network_at + at, failed, balanced=True)


def _candidate(b: StageBuilder, owner: Place, index: Place) -> None:
    """Sets the identifier to try in that round. The first is the one that the sender chose."""
    key = b.state.datagram
    b.set(key.id, (owner >> 32 | 1) * index + b.packet.fragment_id)
    with b.when(key.family == 4):
        b.set(key.id, key.id & 0xFFFF)
