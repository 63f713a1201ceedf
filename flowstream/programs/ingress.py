"""The dispatchers: they read a packet's headers and find the share that takes it."""

from flowsig.bpf.asm import Helper
from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE16, BE32, U8, U16, U32, U64
from flowsig.compiler.ir.values import (
    ARRIVAL_IFINDEX,
    CONTEXT,
    HAS_OUTER_TAG,
    KNOWN_ETHERTYPE,
    LINK_CLASS,
    MARK,
    OUTER_TAG,
    Condition,
    Place,
    Value,
)
from flowsig.pipeline import routing
from flowsig.pm.packet import parse as packets
from flowsig.pm.packet.parse import Unknown
from flowstream.programs import layout, recirculate, replies
from flowstream.programs.builder import NOT_TAKEN, StageBuilder
from flowstream.programs.enums import DispatchFlag, Listening, Stage
from flowstream.programs.fragments import fragment, tracking
from flowstream.programs.replicas import steering
from flowstream.programs.tunnels import device, receiving

_SENT_TO_THIS_NIC = 0
_TUNNEL_IDS = 1 << 24
_FEW_MASKS = 4


def find_listener(b: StageBuilder, missing: Label) -> Place:
    return b.lookup_cached(layout.LISTENERS, layout.LISTENER_CACHE, ARRIVAL_IFINDEX, missing)


def from_nic() -> Builder:
    """Writes the dispatcher for NICs. What no share takes goes on to the host."""
    b = StageBuilder()
    with b.block() as not_taken:
        listener = find_listener(b, not_taken)
        with b.rarely(listener.listening == Listening.APPLIANCE):
            b.tail_call(Stage.FROM_APPLIANCE)
            b.goto(b.dropped)
        with b.rarely(listener.has_xdp != 0) as fresh:
            b.goto(fresh, b.read(BE16, recirculate.SOURCE_AT, fresh) != recirculate.SIGN)
            b.set(MARK, b.read(U32, recirculate.SOURCE_AT + BE16.size, fresh))
            b.tail_call(Stage.FROM_COPY)
            b.goto(b.dropped)
        if receiving.works_in_tc():
            is_plain = (LINK_CLASS == _SENT_TO_THIS_NIC) & (HAS_OUTER_TAG == 0)
            with b.when((listener.tunnel_port != 0) & is_plain) as other:
                receiving.from_nic(b, listener.tunnel_port, other)
        with b.when(listener.listening != Listening.TUNNELS):
            _offer(b, listener)
        with b.rarely(listener.lower != 0):
            b.tail_call(Stage.FROM_LOWER_NIC)
            b.goto(b.dropped)
        _answer_neighbours(b, listener, not_taken)
    b.finish(NOT_TAKEN)
    return b.end()


def from_bare_nic() -> Builder:
    """Writes the dispatcher for devices without Ethernet, which gives each packet such a header.

    The host's IP stack steps over it, and the kernel takes it off what leaves by such a device.
    """
    b = StageBuilder()
    with b.block() as not_taken:
        listener = find_listener(b, not_taken)
        kind = b.variable(U16, KNOWN_ETHERTYPE)
        b.goto(not_taken, ~kind.view(BE16).among(h.ETHERTYPE_IP4, h.ETHERTYPE_IP6))
        with b.failing_as("unreadable") as failed:
            b.goto(failed, b.call(Helper.SKB_CHANGE_HEAD, CONTEXT, h.ETHERNET_SIZE, 0) != 0)
            b.write(kind, h.ETHERTYPE_AT, failed, balanced=True)
        _offer(b, listener)
    b.finish(NOT_TAKEN)
    return b.end()


def from_lower_nic() -> Builder:
    """Offers what a macvlan's own shares have left to the shares of the NIC below it."""
    b = StageBuilder()
    with b.block() as not_taken:
        listener = b.lookup(layout.LISTENERS, ARRIVAL_IFINDEX, not_taken)
        with b.block() as gone:
            _offer(b, b.lookup(layout.LISTENERS, listener.lower, gone))
        _answer_neighbours(b, listener, not_taken)
    b.finish(NOT_TAKEN)
    return b.end()


def _offer(b: StageBuilder, listener: Place) -> None:
    """Enters the chain of the share that takes the packet. Falls through if there is none."""
    packet, dispatch = b.packet, b.state.dispatch
    with b.block() as passes:
        arrival = b.variable(U64, listener.nic)
        _read_transit(b, listener, arrival, passes)
        with b.when(packet.unknown == Unknown.ADDRESSES):
            b.drop_as("unreadable")
        with b.block() as placed:
            with b.rarely(packet.flow.is_fragment != 0):
                tracking.identify(b, arrival)
                tracking.follow_first(b, placed)
            # It may be the host's own, and the host will forward none of these.
            is_damaged = (packet.unknown != Unknown.NOTHING) & (packet.fragment_offset == 0)
            b.goto(passes, (arrival >= layout.CLAIMED) & is_damaged)
            classify(b, arrival)
            tracking.remember_first(b)
        with b.rarely(dispatch.share == 0):
            b.goto(passes, arrival < layout.CLAIMED)
            # The host does not have the address, and would forward the packet past all services.
            b.goto(passes, _local_kind(b, passes) != layout.CLAIMED_LOCAL)
            b.drop_as("unserved")
        with b.rarely(b.has(DispatchFlag.HANDS_OVER) & (packet.unknown == Unknown.NOTHING)):
            b.tail_call(Stage.HAND_OVER)
        enter(b, dispatch.interface, came_by_nic=True)


def _answer_neighbours(b: StageBuilder, listener: Place, not_taken: Label) -> None:
    with b.when(b.lookup(layout.NICS, listener.nic, not_taken).answers_neighbours != 0):
        b.tail_call(Stage.NEIGHBOUR)


def from_tunnel_device() -> Builder:
    """Writes the tunnel device's dispatcher."""
    b = StageBuilder()
    with b.block() as not_tunnelled:
        device.receive(b, not_tunnelled)
        receiving.note_unpacked_by_device(b)
        b.tail_call(Stage.FROM_TUNNEL)
        b.goto(b.dropped)
    # Only a copy that Flowsig made itself comes here through no tunnel.
    with b.failing_as("unknown-tunnel") as unknown:
        with b.when(MARK & 1 != 0):
            b.tail_call(Stage.FROM_COPY)
            b.goto(unknown)
        with b.when(MARK != 0):
            b.tail_call(Stage.RESEND)
            b.goto(unknown)
        fragment.send_piece(b, unknown)
    return b.end()


def from_tunnel() -> Builder:
    """Starts the chain of a frame that has been taken out of the tunnel that the state names."""
    b = StageBuilder()
    receiving.restore_head(b)
    packets.parse_quickly(b, b.packet, b.state.scratch_packet)
    receiving.pass_congestion_on(b)
    tracking.place(b, b.state.tunnel_id + _TUNNEL_IDS)
    steering.note_sender(b)
    enter(b, b.state.dispatch.interface, came_by_nic=False)
    return b.end()


def _read_transit(b: StageBuilder, listener: Place, arrival: Place, not_taken: Label) -> None:
    packet = b.packet
    with b.when(listener.listening == Listening.ROUTED):
        b.goto(not_taken, LINK_CLASS != _SENT_TO_THIS_NIC)
        with b.rarely(HAS_OUTER_TAG != 0) as no_device:
            tag = OUTER_TAG & tracking.VLAN_ID
            key = b.record(layout.VLANS.key, ifindex=ARRIVAL_IFINDEX, id=tag)
            b.lookup(layout.VLANS, key, no_device)
            b.goto(not_taken)
    packets.parse_quickly(b, packet, b.state.scratch_packet)
    with b.when(packet.unknown != Unknown.ADDRESSES):
        find_transit(b, listener, arrival, LINK_CLASS == _SENT_TO_THIS_NIC, not_taken)


def find_transit(
    b: StageBuilder, listener: Place, arrival: Place, is_for_this_nic: Condition, not_taken: Label
) -> None:
    """Leaves the host's own traffic to it. For a claimed address, adds CLAIMED to `arrival`."""
    packet, flow = b.packet, b.packet.flow
    with b.when(listener.listening == Listening.ROUTED):
        b.goto(not_taken, routing.is_never_forwarded(packet))
    with b.when(is_for_this_nic) as foreign:
        with b.when(flow.family == 4):
            bits, low = b.lookup(layout.MAYBE_LOCAL, 0, foreign), flow.destination.low
            b.goto(foreign, bits[low >> 19] >> (low >> 16 & 7) & 1 == 0)
        with b.block() as claimed:
            index = (flow.destination.low + arrival * 7) & layout.SEEN_CLAIMS.capacity - 1
            seen, stamp = b.lookup(layout.SEEN_CLAIMS, index, not_taken), b.tick()
            with b.block():
                b.set(stamp, stamp + b.lookup(layout.EDITION, 0, not_taken))
            is_same = (seen.address == flow.destination.low) & (seen.nic == arrival)
            b.goto(claimed, (flow.family == 4) & is_same & (seen.stamp == stamp))
            with b.seldom():
                _find_claim(b, arrival, foreign, not_taken)
                with b.when(flow.family == 4):
                    b.fill(seen, stamp=stamp, nic=arrival, address=flow.destination.low)
        b.set(arrival, arrival + layout.CLAIMED)


def _find_claim(b: StageBuilder, nic: Place, foreign: Label, unclaimed: Label) -> None:
    """Falls through for an address claimed on this NIC. One claimed elsewhere is foreign here."""
    flow = b.packet.flow
    with b.block() as claimed:
        kind = b.variable(U64, _local_kind(b, foreign))
        with b.block() as missing:
            claim = b.record(layout.CLAIM_KEY, nic=nic, family=flow.family)
            b.fill(claim, high=flow.destination.high, low=flow.destination.low)
            b.lookup(layout.CLAIMS, claim, missing)
            b.goto(claimed)
        b.goto(foreign, kind == layout.CLAIMED_LOCAL)
        b.goto(unclaimed)


def _local_kind(b: StageBuilder, foreign: Label) -> Place:
    flow, key = b.packet.flow, b.variable(layout.LOCALS.key)
    b.fill(key, bits=8 * (key.type_.size - 4), family=flow.family)
    b.fill(key, high=flow.destination.high, low=flow.destination.low)
    return b.lookup(layout.LOCALS, key, foreign)


def _without_low(value: Value, bits: Value) -> Value:
    """Shifts right in two steps, because one shift cannot clear all 64 bits."""
    return value >> (bits >> 1) >> ((bits + 1) >> 1)


def classify(b: StageBuilder, nic: Place) -> None:
    """Tuple-space search: one exact look-up for each mask of match that the NIC has.

    A packet that hides part of its flow finds the shares that might have taken it.
    """
    state, packet, flow = b.state, b.packet, b.packet.flow
    b.set(state.dispatch.share, 0)
    b.set(state.rank, layout.NO_RANK)
    with b.block() as done:
        row = b.lookup(layout.MASKS, nic * 2 + flow.family // 6, done)
        ports = routing.ports_for_claims(b, packet, nic >= layout.CLAIMED)
        edition = b.variable(U64)
        with b.block():
            b.set(edition, b.lookup(layout.EDITION, 0, done))
        rest = ((nic << 4 | flow.family) << 4 | packet.unknown) << 8 | flow.protocol
        halves = (flow.source.high, flow.source.low, flow.destination.high, flow.destination.low)
        seen = (*halves, b.variable(U64, rest << 32 | ports.view(BE32)))

        def try_mask(index: Value, missed: Label) -> None:
            # Packets come in runs, and most filters ignore the fields that differ between them.
            mask = b.variable(layout.MASK)
            b.set(mask.view(U64), row.masks[index].view(U64))
            b.goto(missed, mask.kind == 0)
            memo = b.lookup(layout.MEMOS, nic * 4 + index & layout.MEMOS.capacity - 1, missed)
            differences = (memo.edition ^ edition) | (memo.mask ^ mask.view(U64))
            for at, word in enumerate(seen):
                differences |= (memo.words[at] ^ word) & memo.heeded[at]
            with b.rarely(differences != 0) as known:
                b.fill(memo, edition=edition, mask=mask.view(U64))
                with b.rarely(packet.unknown != Unknown.NOTHING):
                    b.fill(mask, kind=packet.unknown + 1, source_port=16, destination_port=16)
                    with b.when(packet.unknown == Unknown.PROTOCOL):
                        b.set(mask.protocol, 8 * U8.size)
                _note_words(b, memo, seen, mask)
                b.set(memo.entry.rank, layout.NO_RANK)
                b.set(memo.entry, b.lookup(layout.ENTRIES, _key(b, nic, ports, mask), known))
            with b.when(memo.entry.rank < state.rank):
                b.fill(state, rank=memo.entry.rank, dispatch=memo.entry.dispatch)

        with b.loop(_FEW_MASKS) as index, b.block() as missed:
            b.goto(done, row.count <= index)
            try_mask(index, missed)
        # A round of this loop costs a call, but the verifier reads it only once.
        others = b.iterate(row.count - _FEW_MASKS, layout.MAX_MASKS - _FEW_MASKS)
        with b.seldom(), others as (index, _), b.block() as missed:
            try_mask(index + _FEW_MASKS, missed)
    replies.take_reply(b, nic)


def _note_words(b: StageBuilder, memo: Place, seen: tuple[Place, ...], mask: Place) -> None:
    ones = b.variable(U64, 2**64 - 1)
    for at, word in enumerate(seen):
        b.set(memo.words[at], word)
    halves = (mask.source_high, mask.source_low, mask.destination_high, mask.destination_low)
    for at, bits in enumerate(halves):
        b.set(memo.heeded[at], ones << (bits >> 1) << ((bits + 1) >> 1))
    of_ports = (ones << mask.source_port & 0xFFFF) << 16 | (ones << mask.destination_port & 0xFFFF)
    b.set(memo.heeded[len(halves)], ones << mask.protocol << 32 | of_ports)


def _key(b: StageBuilder, nic: Place, ports: Place, mask: Place) -> Place:
    flow, key = b.packet.flow, b.variable(layout.ENTRY_KEY)
    b.set(key.mask.view(U64), mask.view(U64))
    for side in ("source", "destination"):
        address, port = getattr(flow, side), getattr(ports, side)
        b.fill(
            getattr(key, side),
            high=_without_low(address.high, getattr(mask, f"{side}_high")),
            low=_without_low(address.low, getattr(mask, f"{side}_low")),
        )
        b.set(getattr(key, f"{side}_port"), port >> getattr(mask, f"{side}_port"))
    b.fill(key, nic=nic, family=flow.family, protocol=flow.protocol >> mask.protocol)
    return key


def enter(b: StageBuilder, start: Value, came_by_nic: bool, origin: Place | None = None) -> None:
    """Tail-calls the share's chain. A packet that resumes in its middle brings its `origin`."""
    state = b.state
    b.fill(state, start=start, rewritten=0, budget=recirculate.BUDGET, came_by_nic=int(came_by_nic))
    tracking.stop_unreadable(b)
    with b.when(b.has(DispatchFlag.RENUMBERS)):
        tracking.note_origin(b)
        if origin is not None:
            with b.when(origin != 0):
                b.set(state.origin, origin)
    b.clear(state.passed)
    b.clear(state.ruling)
    b.tail_call(state.dispatch.program)
    b.drop_as("unsent")
