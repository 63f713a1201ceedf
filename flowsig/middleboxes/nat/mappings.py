"""A NAT's mappings: one slot for each outside address, protocol and port.

The slots are also the hash table in which an inside end is found, so one entry serves both ways.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U16, U32, U64, Layout, Sharing, Table, TableKind
from flowsig.compiler.ir.values import ALWAYS, Condition, Place, Value, all_of, any_of
from flowsig.middleboxes.nat import states
from flowsig.middleboxes.nat.forwards import Forward
from flowsig.pattern import Span
from flowsig.pattern.names import ICMP, TCP, UDP
from flowsig.pm import allowances, host_ports, leases
from flowsig.pm.arguments import SECOND
from flowsig.pm.conntrack.hash_table import WALK, Slots, is_entry
from flowsig.pm.conntrack.tracker import note_full
from flowsig.pm.module import Context, Tables

PROTOCOLS = {"udp": UDP, "tcp": TCP, "icmp": ICMP}

_MAX_STEPS = 1024
_SLOT = (
    Layout(address=U32, port=U16, peer=U16, expires=U32, state=U8, absence=U8, reach=U16)
    .shared_as(expires=Sharing.DEADLINE, absence=Sharing.LOCAL, reach=Sharing.GROWING)
    .stored_as(absence="")
)
_INSIDE_END = 2**48 - 1
_MAX_SPARSE_ADDRESSES = 4
"""A pool of up to this many addresses gets a sparse table. A larger one gets the quicker array."""
_SUBSCRIBER = Layout(address=U32, protocol=U32)
_ACCOUNT = Layout(ports=U32, counted=U32).shared_as(counted=Sharing.LOCAL)
"""A subscriber's count of ports. It may be too high, and is recounted when it meets the limit."""
_WORK = Layout(walk=WALK, end=U64, at=U64, count=U64)
_LOGS_PER_SECOND = 1000
_GOLDEN = 0x9E3779B1


class Standing(NamedTuple):
    protocol: str
    inside: int
    inside_port: int
    outside: IPv4Address
    port: int
    seconds_left: int


class Others(NamedTuple):
    """Who else has ports of the pool. No mapping may use those."""

    forwards: Sequence[Forward]
    has_host: bool


class Mappings:
    def __init__(
        self,
        pool: Sequence[IPv4Network],
        ports: Span,
        limit: int,
        hold_down: int,
        others: Others,
        logs: bool,
    ) -> None:
        self._others, self._logs = others, logs
        self._pool, self._limit, self._hold_down = pool, limit, hold_down
        self._first_port, self._size = ports.low, ports.high - ports.low + 1
        self._addresses = sum(each.num_addresses for each in pool)
        self._listed = [address for each in pool for address in each]
        self._forwarded = [span for each in others.forwards for span in self._slots_of(each)]
        count = self._addresses * len(PROTOCOLS) * self._size
        # Another pool gives the slots another meaning, so it must not inherit them.
        digest = _digest(pool, ports)
        is_sparse = self._addresses <= _MAX_SPARSE_ADDRESSES
        self._slots = Slots(f"slots_{digest}", _SLOT, count, self._size, _MAX_STEPS, is_sparse)
        self.tables = (*self._slots.tables, leases.LEASE)
        if limit:
            capacity = max(4096, 1024 * self._addresses)
            self._accounts = Table("accounts", TableKind.LRU_HASH, _SUBSCRIBER, _ACCOUNT, capacity)
            self.tables += (self._accounts,)

    def has_address(self, address: Place) -> Condition:
        return any_of(address - int(each[0]) < each.num_addresses for each in self._pool)

    def inward(self, ctx: Context, kind: Place, port: Place, now: Place, unmapped: Label) -> Place:
        """Returns the mapping for an inbound packet's destination, or jumps to `unmapped`."""
        b, address = ctx.b, ctx.packet.flow.destination.low
        number, before = b.variable(), 0
        with b.block() as known:
            for each in self._pool:
                b.set(number, address + before - int(each[0]))
                b.goto(known, number - before < each.num_addresses)
                before += each.num_addresses
            b.goto(unmapped)
        b.goto(unmapped, port - self._first_port >= self._size)
        first = (number * len(PROTOCOLS) + kind) * self._size
        if self._others.has_host:
            host_ports.if_taken(b, ctx.packet.flow.protocol, port, unmapped)
        slot = self._slots.slot(b, first + port - self._first_port, unmapped)
        b.goto(unmapped, slot.expires <= now)
        return slot

    def outward(
        self,
        ctx: Context,
        kind: Place,
        port: Place,
        now: Place,
        may_open: Condition,
        follow: Callable[[Place], None],
        unmapped: Label,
    ) -> tuple[Place, Value]:
        """Has an outbound packet `follow` its mapping, and returns the outside address and port."""
        b, work, inside = ctx.b, ctx.scratch.view(_WORK), ctx.packet.flow.source.low
        walk = work.walk
        # Paired pooling: the address follows from the subscriber alone (RFC 6888, REQ-2).
        number = b.variable(U64, (inside * _GOLDEN & 0xFFFFFFFF) * self._addresses >> 32)
        b.set(work.end, port << 32 | inside)
        b.fill(walk, now=now, first=(number * len(PROTOCOLS) + kind) * self._size)

        def holds(slot: Place) -> Condition:
            return (slot.view(U64) & _INSIDE_END == work.end) & self._is_usable(ctx, walk)

        # Most mappings are in their first slot, and are spared a second look-up.
        with b.block() as followed:
            with b.block() as elsewhere:
                home = self._slots.at_home(ctx, walk, [kind << 48 | work.end], elsewhere, unmapped)
                b.goto(elsewhere, ~is_entry(home, walk, holds))
                follow(home)
                b.goto(followed)
            with b.seldom():
                with b.block() as found:
                    self._slots.find_elsewhere(b, walk, holds, found)
                    b.goto(unmapped, ~may_open)
                    self._open(ctx, work, kind, unmapped)
                follow(self._slots.slot(b, walk.first + walk.at, unmapped))
        address, before = b.variable(), 0
        with b.block() as known:
            for each in self._pool:
                b.set(address, number + int(each[0]) - before)
                before += each.num_addresses
                b.goto(known, number < before)
        return address, walk.at + self._first_port

    def standing(self, tables: Tables) -> Iterator[Standing]:
        now = tables.now() // SECOND
        for number, entry in self._slots.standing(tables, now):
            slot = _SLOT.unpack(entry)
            protocol, outside, port = self.end_of(number)
            left = slot["expires"] - now - 1
            yield Standing(protocol, slot["address"], slot["port"], outside, port, left)

    def _open(self, ctx: Context, work: Place, kind: Place, failed: Label) -> None:
        b, walk, inside = ctx.b, work.walk, work.end.view(U32)
        lease = b.lookup(leases.LEASE, 0, failed) if b.is_replicated else None

        def may_take(slot: Place, expires: Place) -> Condition:
            is_usable = self._is_usable(ctx, walk)
            if lease is None:
                return is_usable
            is_released = leases.is_released(lease, expires, slot.absence)
            is_own = leases.is_own(lease, walk.at)
            return is_usable & is_own & (is_released | (slot.address == inside))

        def is_free(slot: Place, expires: Place) -> Condition:
            # Late packets for its last user must not reach another (RFC 6888, REQ-8).
            has_rested = (expires == 0) | (expires + self._hold_down <= walk.now)
            is_over = (expires <= walk.now) & (has_rested | (slot.address == inside))
            return is_over & may_take(slot, expires)

        def is_spare(slot: Place, expires: Place) -> Condition:
            return states.is_expendable(slot) & may_take(slot, expires)

        if self._limit:
            account = self._admit(ctx, work, kind, failed)
        with b.block() as taken:
            self._slots.take(b, walk, is_free, taken)
            with b.assumed() as refused:
                note_full(ctx, walk.now)
                self._slots.take(b, walk, is_spare, taken)
                if lease is not None:
                    self._make_room(b, walk, lease, refused)
            ctx.drop("full")
        slot = self._slots.slot(b, walk.first + walk.at, failed)
        b.set(slot.state, states.TENTATIVE)
        is_unrested = (walk.expires != 0) & (walk.expires + self._hold_down > walk.now)
        with b.assumed(), b.when(is_unrested & (slot.address != inside)):
            b.set(slot.state, states.TENTATIVE | states.RESTRICTED)
        b.set(slot.view(U64), work.end)
        if lease is not None:
            # A subscriber may take its own port back early, and then a sibling may still have it.
            with b.when(walk.expires <= lease.released):
                b.set(slot.absence, lease.absence)
        if self._limit:
            b.add(account.ports, 1)
        ctx.count("mapped")
        if self._logs:
            allowances.log(ctx, walk.first + walk.at, _LOGS_PER_SECOND)

    def _is_usable(self, ctx: Context, walk: Place) -> Condition:
        """Tests that the port at which the walk stands is no forward's, and not the host's."""
        b, usable = ctx.b, ALWAYS
        if self._forwarded:
            at = walk.first + walk.at
            usable = all_of((at < low) | (at > high) for low, high in self._forwarded)
        if self._others.has_host and not b.explains:
            is_free = b.variable(U64, 0)
            with b.block() as taken:
                host_ports.if_taken(b, ctx.packet.flow.protocol, walk.at + self._first_port, taken)
                b.set(is_free, 1)
            usable &= is_free != 0
        return usable

    def _slots_of(self, forward: Forward) -> Iterator[Span]:
        low = max(forward.ports.low - self._first_port, 0)
        high = min(forward.ports.high - self._first_port, self._size - 1)
        if forward.outside in self._listed and low <= high:
            kind = list(PROTOCOLS.values()).index(forward.protocol)
            first = (self._listed.index(forward.outside) * len(PROTOCOLS) + kind) * self._size
            yield Span(first + low, first + high)

    def end_of(self, number: int) -> tuple[str, IPv4Address, int]:
        """Returns the protocol, the outside address and the port of a slot."""
        part, at = divmod(number, self._size)
        address, kind = divmod(part, len(PROTOCOLS))
        return list(PROTOCOLS)[kind], self._listed[address], at + self._first_port

    def _make_room(self, b: Builder, walk: Place, lease: Place, done: Label) -> None:
        """Has a mapping that is not assured end soon. Its port is free once that is confirmed."""

        def may_end(slot: Place, expires: Place) -> Condition:
            is_lasting = expires > walk.now + leases.NOTICE_SECONDS
            return is_lasting & states.is_expendable(slot) & leases.is_own(lease, walk.at)

        b.set(lease.is_short, 1)
        with b.block() as found:
            self._slots.take(b, walk, may_end, found)
            b.goto(done)
        slot = self._slots.slot(b, walk.first + walk.at, done)
        b.set(slot.expires, walk.now + leases.NOTICE_SECONDS)

    def _admit(self, ctx: Context, work: Place, kind: Place, failed: Label) -> Place:
        b, inside, now = ctx.b, work.end.view(U32), work.walk.now
        key = b.record(_SUBSCRIBER, address=inside, protocol=kind)
        with b.block() as exists:
            b.insert(self._accounts, key, b.record(_ACCOUNT), exists)
        account = b.lookup(self._accounts, key, failed)
        with b.when((account.ports >= self._limit) & (account.counted != now)):
            b.set(account.counted, now)
            b.fill(work, count=0, at=work.walk.first)
            with b.iterate(self._size, self._size):
                with b.block() as unused:
                    slot = self._slots.slot(b, work.at, unused)
                    b.goto(unused, (slot.address != inside) | (slot.expires <= now))
                    b.set(work.count, work.count + 1)
                b.set(work.at, work.at + 1)
            b.set(account.ports, work.count)
        with b.when(account.ports >= self._limit):
            ctx.drop("over-limit")
        return account


def _digest(pool: Sequence[IPv4Network], ports: Span) -> str:
    """Names the pinned table. The text must never change, or an upgrade loses the mappings."""
    prefixes = ", ".join(f"IPv4Network('{each}')" for each in pool) + "," * (len(pool) == 1)
    text = f"(({prefixes}), Span(low={ports.low}, high={ports.high}))"
    return f"{zlib.crc32(text.encode()):08x}"
