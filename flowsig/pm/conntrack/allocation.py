"""Finds room for a connection in its zone, in the kernel and with no daemon.

A zone numbers its connections. A hand goes round those slots and takes one whose connection is
over. If it soon finds none, the zone grows. A zone that may not grow gives up a connection that is
not assured, so a flood pushes out only its own kind.

A tenant's zones may grow while they hold less than the platform has left. So one tenant can take
half of the table, and there is always room for another.
"""

from enum import IntEnum

from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, U64, Layout
from flowsig.compiler.ir.values import Condition, Operand, Place
from flowsig.pm.conntrack import tables as t
from flowsig.pm.conntrack import tcp
from flowsig.pm.conntrack.tcp import State


class _Outcome(IntEnum):
    NOTHING = 0
    VACANT = 1
    TAKEN = 2
    INSERTED = 3


_SEARCH = Layout(
    at=t.SLOT_KEY, ring=U32, patience=U32, has_capacity=U8, may_grow=U8, outcome=U8, evicts=U8
)
WORK = Layout(
    key=t.KEY,
    other=t.KEY,
    entry=t.ENTRY,
    slot=t.SLOT,
    setting=t.SETTING,
    search=_SEARCH,
    tcp=tcp.WORK,
    now=U64,
)
"""The working variables.

They lie in a map's row, where the verifier does not track their values.
"""

_MAX_STEPS = 64
_SHORT_SEARCH, _LONG_SEARCH = 2, 32
"""How many slots are searched before a zone grows or evicts: if it is nearly full, and if not."""
_STRIDE = 2654435761
"""A prime above any zone's size. It mixes old and new slots, so no long run is all assured."""
_MINUS_ONE = 2**64 - 1


def is_protected(entry: Place) -> Condition:
    return (entry.is_assured != 0) & (entry.state < State.LAST_ACK)


def insert(b: Builder, work: Place, full: Label) -> None:
    """Adds `work.entry` under `work.key`, and a reply entry for `work.slot.reply` if that is set.

    Afterwards `work.search.evicts` says whether another connection had to go.
    """
    search = work.search
    b.clear(search)
    # A check takes the table to have room.
    if not b.explains:
        _take(b, work, full)
    b.set(work.entry.slot, search.at.number)
    b.set(work.slot.key, work.key)
    with b.block() as failed:
        b.update(t.CONNECTIONS, work.key, work.entry, failed)
        with b.when(work.slot.has_reply != 0):
            set_reply_key(b, work.other, work.key, work.slot.reply)
            b.clear(work.entry)
            b.set(work.entry.slot, search.at.number)
            set_translation(b, work.entry.data.view(t.TRANSLATION), work.key)
            b.update(t.CONNECTIONS, work.other, work.entry, failed)
        b.set(search.outcome, _Outcome.INSERTED)
    if not b.explains:
        slot = b.lookup(t.SLOTS, search.at, full)
        b.fill(slot, key=work.key, reply=work.slot.reply, has_reply=work.slot.has_reply)
        b.exchange(slot.lock, 0, search.at.number + 1)
    b.goto(full, ~has_inserted(work))


def has_inserted(work: Place) -> Condition:
    return work.search.outcome == _Outcome.INSERTED


def sweep(b: Builder, work: Place, zone: Place, stop: Label) -> None:
    """Frees the slot `work.search.at`, unless its connection stands at `work.now`."""
    at = work.search.at
    with b.block() as done:
        slot = b.lookup(t.SLOTS, at, done)
        b.goto(done, b.exchange(slot.lock, at.number + 1, 0) == 0)
        with b.block() as kept:
            _empty(b, work, slot, None, kept)
            b.delete(t.SLOTS, at)
            _count(b, zone, _MINUS_ONE, stop)
            b.goto(done)
        b.set(slot.lock, at.number + 1)


def set_translation(b: Builder, target: Place, source: Place) -> None:
    """Copies the server's address and both ports. Either side may be a KEY or a TRANSLATION."""
    b.fill(target, **{name: getattr(source, name) for name in t.TRANSLATION.fields})


def is_same_translation(one: Place, other: Place) -> Condition:
    """Compares the server's address and both ports. Either side may be a KEY or a TRANSLATION."""
    servers = (one.server.low == other.server.low) & (one.server.high == other.server.high)
    return servers & (one.client_port == other.client_port) & (one.server_port == other.server_port)


def set_reply_key(b: Builder, reply: Place, key: Place, translation: Place) -> None:
    b.set(reply, key)
    set_translation(b, reply, translation)
    b.set(reply.kind, t.Kind.REPLY)


def _take(b: Builder, work: Place, full: Label) -> None:
    """Finds a free slot and locks it. Its number is then in `work.search.at`."""
    search = work.search
    with b.block() as taken:
        zone = b.lookup(t.ZONES, work.key.zone, full)
        _plan(b, work, zone, full)
        steps = b.variable(U64, search.patience)
        with b.when(search.may_grow == 0):
            b.set(steps, steps + _MAX_STEPS)
        with b.when(search.ring == 0):
            b.set(steps, 0)
        with b.iterate(steps, _LONG_SEARCH + _MAX_STEPS) as (step, stop), b.block() as passed:
            b.set(search.at.number, b.fetch_add(zone.hand, 1) * _STRIDE % search.ring)
            with b.block() as vacant:
                slot = b.lookup(t.SLOTS, search.at, vacant)
                b.goto(passed, b.exchange(slot.lock, search.at.number + 1, 0) == 0)
                with b.block() as kept:
                    _empty(b, work, slot, step >= search.patience, kept)
                    b.set(search.outcome, _Outcome.TAKEN)
                    b.goto(stop)
                b.set(slot.lock, search.at.number + 1)
                b.goto(passed)
            b.goto(passed, search.has_capacity == 0)
            b.set(search.outcome, _Outcome.VACANT)
            b.goto(stop)
        b.goto(taken, search.outcome == _Outcome.TAKEN)
        with b.when(search.outcome == _Outcome.NOTHING):
            b.goto(full, search.may_grow == 0)
            b.set(search.at.number, b.fetch_add(zone.used, 1))
        b.fill(work.slot, lock=0, key=work.key)
        b.insert(t.SLOTS, search.at, work.slot, full)
        _count(b, zone, 1, taken)


def _plan(b: Builder, work: Place, zone: Place, failed: Label) -> None:
    search, capacity = work.search, work.setting.capacity
    b.set(search.at.zone, work.key.zone)
    b.fill(search, ring=zone.used, patience=_LONG_SEARCH)
    b.limit(search.ring, capacity)
    with b.block():
        platform = b.lookup(t.ACCOUNTS, t.PLATFORM, failed)
        with b.when(
            b.lookup(t.ACCOUNTS, zone.tenant, failed).rows + platform.rows < platform.limit
        ):
            b.set(search.has_capacity, 1)
            with b.when(zone.used < capacity):
                b.set(search.may_grow, 1)
    is_dense = (search.may_grow != 0) & (zone.rows * 8 >= search.ring * 7)
    with b.when(is_dense | (zone.rows >= search.ring) | (search.has_capacity == 0)):
        b.set(search.patience, _SHORT_SEARCH)


def _empty(b: Builder, work: Place, slot: Place, may_evict: Condition | None, kept: Label) -> None:
    """Deletes the entries that a locked slot holds. A later slot may have taken their keys over."""
    number = work.search.at.number
    with b.block() as gone:
        entry = b.lookup(t.CONNECTIONS, slot.key, gone)
        b.goto(gone, entry.slot != number)
        with b.when(entry.expires > work.now):
            if may_evict is None:
                b.goto(kept)
            else:
                b.goto(kept, ~may_evict | is_protected(entry))
                with b.when(entry.state < State.LAST_ACK):
                    b.set(work.search.evicts, 1)
        b.delete(t.CONNECTIONS, slot.key)
    with b.when(slot.has_reply != 0) as gone:
        set_reply_key(b, work.other, slot.key, slot.reply)
        reply = b.lookup(t.CONNECTIONS, work.other, gone)
        b.goto(gone, reply.slot != number)
        b.goto(kept, reply.expires > work.now)
        b.delete(t.CONNECTIONS, work.other)


def _count(b: Builder, zone: Place, amount: Operand, failed: Label) -> None:
    b.add(zone.rows, amount)
    for account in (t.PLATFORM, zone.tenant):
        with b.block():
            b.add(b.lookup(t.ACCOUNTS, account, failed).rows, amount)
