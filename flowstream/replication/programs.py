"""The programs that turn a table's rows into records and back, many at a run.

A record has no local field, and its times are moved to the receiver's clock.
"""

from enum import IntEnum

from flowsig.bpf.asm import Helper
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import (
    U8,
    U32,
    U64,
    Array,
    Int,
    Layout,
    SetOnce,
    Sharing,
    Table,
    TableKind,
)
from flowsig.compiler.ir.values import Condition, Place, all_of, words
from flowsig.pm.conntrack import allocation, records
from flowsig.pm.conntrack import tables as t
from flowsig.pm.replication import ONLY_GROWTH, Replicated, Span

BATCH = 2048
"""The most records of a run, which then takes a few milliseconds."""
_MAX_RECORD_BYTES = 512


class Wanted(IntEnum):
    """Which of the named rows get a record."""

    ALL = 0
    PRESENT = 1
    ABSENT = 2


class Stance(IntEnum):
    """What the receiver's own rows count for."""

    FOLLOWING = 0
    """It carries no traffic, so the records are right."""
    CARRYING = 1
    """The records are news, but what is set once stays."""
    MERGING = 2
    """It carries traffic, and the records are a copy. They fill gaps and put off deadlines."""


INSTRUCTION = Layout(
    count=U64,
    done=U64,
    first=U64,
    walks=U64,
    wanted=U64,
    stance=U64,
    now_ns=U64,
    now_s=U64,
    shift_ns=U64,
    shift_s=U64,
    setting=t.SETTING,
)
"""A run's input. With `walks` it reads a zone's slots from `first` on, or all items of the named
rows. `done` counts the records that were made, or those that found no room."""
_ORDER = Layout(given=INSTRUCTION, work=allocation.WORK, blank=Array(U64, 1024))
ORDER = Table("fs_rep_order", TableKind.ARRAY, U32, _ORDER, 1)
KEYS = Table("fs_rep_keys", TableKind.ARRAY, U32, Array(U64, BATCH * 8), 1)
RECORDS = Table("fs_rep_records", TableKind.ARRAY, U32, Array(U8, BATCH * _MAX_RECORD_BYTES), 1)


def record_of(state: Replicated) -> Layout:
    return Layout(key=state.key, is_present=U64, value=state.value)


def exporter(state: Replicated) -> Builder:
    """Writes the program that makes RECORDS for the rows that KEYS names."""
    b, end = Builder(), Label()
    order = b.lookup(ORDER, 0, end)
    given = order.given
    with b.iterate(given.count, BATCH) as (index, stop), b.block() as skipped:
        record = b.lookup(RECORDS, 0, stop).view(Array(record_of(state), BATCH))[given.done]
        b.clear(record)
        _name(b, state, order, index, record.key, skipped)
        with b.block() as absent:
            row = _find(b, state, record.key, absent)
            if isinstance(state.table, SetOnce):
                _draw(b, row)
            if state.is_conntrack:
                b.goto(absent, row.expires <= given.now_s)
            elif state.items:
                b.goto(absent, _is_blank(row))
            b.goto(skipped, given.wanted == Wanted.ABSENT)
            b.set(record.value, row)
            for span in state.having(Sharing.LOCAL, Sharing.SIGNAL):
                b.clear(record.value.view(Array(U8, span.size), span.offset))
            b.set(record.is_present, 1)
        b.goto(skipped, (record.is_present == 0) & (given.wanted == Wanted.PRESENT))
        b.set(given.done, given.done + 1)
    b.mark(end)
    b.finish(0)
    return b


def importer(state: Replicated) -> Builder:
    """Writes the program that puts RECORDS into the table."""
    b, end = Builder(), Label()
    order = b.lookup(ORDER, 0, end)
    given = order.given
    with b.iterate(given.count, BATCH) as (index, stop), b.block() as done:
        record = b.lookup(RECORDS, 0, stop).view(Array(record_of(state), BATCH))[index]
        for span in state.having(Sharing.DEADLINE, Sharing.MOMENT):
            _shift(b, _at(record.value, span), given)
        with b.block() as full:
            (_put_connection if state.is_conntrack else _put_row)(b, state, order, record, full)
            b.goto(done)
        b.set(given.done, given.done + 1)
    b.mark(end)
    b.finish(0)
    return b


def _draw(b: Builder, row: Place) -> None:
    """Sets the word now, or each active replica's first packet would draw another."""
    with b.when(row == 0):
        high, low = b.call(Helper.GET_PRANDOM_U32), b.call(Helper.GET_PRANDOM_U32)
        b.exchange(row, 0, b.variable(U64, (high << 32 ^ low) << 1))


def _name(
    b: Builder, state: Replicated, order: Place, index: Place, key: Place, skipped: Label
) -> None:
    given = order.given
    with b.block() as named:
        keys = b.lookup(KEYS, 0, skipped)
        if state.is_conntrack:
            with b.when(given.walks != 0):
                at = order.work.search.at
                b.fill(at, zone=given.setting.zone, number=given.first + index)
                b.set(key, b.lookup(t.SLOTS, at, skipped).key)
                b.goto(named)
        elif state.items:
            with b.when(given.walks != 0):
                b.set(key.row, keys.view(Array(U32, BATCH))[index // state.items])
                b.set(key.item, index % state.items)
                b.goto(named)
        b.set(key, keys.view(Array(state.key, BATCH))[index])
    if state.is_conntrack:
        b.set(key.zone, given.setting.zone)
        b.goto(skipped, key.kind == t.Kind.REPLY)


def _find(b: Builder, state: Replicated, key: Place, absent: Label) -> Place:
    if state.items:
        item = b.variable(U64, key.item)
        return b.lookup(state.table, key.row, absent)[item]
    return b.lookup(state.table, key, absent)


def _at(value: Place, span: Span) -> Place:
    return value.view(Int(span.size), span.offset)


def _is_blank(row: Place) -> Condition:
    return all_of(row.view(word, at) == 0 for word, at in words(row.type_.size, row))


def _is_over(state: Replicated, value: Place, given: Place) -> Condition:
    deadlines = (_at(value, each) for each in state.having(Sharing.DEADLINE))
    return all_of(e <= (given.now_ns if e.type_ == U64 else given.now_s) for e in deadlines)


def _shift(b: Builder, time: Place, given: Place) -> None:
    """0 stands for never, and a time before this host's boot becomes the earliest there is."""
    with b.when(time != 0):
        moved = b.variable(U64, time + (given.shift_ns if time.type_ == U64 else given.shift_s))
        with b.when(moved - 1 >= 2**63):
            b.set(moved, 1)
        b.set(time, moved)


def _raise(b: Builder, spans: list[Span], value: Place, floor: Place) -> None:
    for span in spans:
        with b.when(_at(value, span) < _at(floor, span)):
            b.set(_at(value, span), _at(floor, span))


def _put_row(b: Builder, state: Replicated, order: Place, record: Place, full: Label) -> None:
    table, given = state.table, order.given
    is_in_place = table.is_array or bool(state.items)
    with b.block() as done:
        with b.when(record.is_present == 0):
            if not is_in_place:
                b.delete(table, record.key)
                b.goto(done)
            b.clear(record.value)
        if state.items and not table.is_array:
            with b.block() as there:
                with b.block() as absent:
                    b.lookup(table, record.key.row, absent)
                    b.goto(there)
                b.goto(done, record.is_present == 0)
                b.insert(table, record.key.row, order.blank.view(table.value), there)
        with b.block() as absent:
            row = _find(b, state, record.key, full if is_in_place else absent)
            growing = state.having(Sharing.GROWING)
            _raise(b, growing, row, record.value)
            _raise(b, growing, record.value, row)
            if state.items:
                b.goto(done, record.key.item & ONLY_GROWTH != 0)
            with b.when((given.stance != Stance.FOLLOWING) & ~_is_blank(row)):
                _defend(b, state, given, row, record.value, done)
            b.set(row, record.value)
            b.goto(done)
        if not is_in_place:
            b.update(table, record.key, record.value, full)


def _defend(
    b: Builder, state: Replicated, given: Place, row: Place, value: Place, kept: Label
) -> None:
    """Jumps to `kept` if a replica that carries traffic knows better than the record."""
    deadlines = state.having(Sharing.DEADLINE)
    if isinstance(state.table, SetOnce):
        b.goto(kept, row & 1 != 0)
    elif state.items and deadlines:
        # An item may by now be another flow's.
        with b.when(~_is_over(state, row, given)):
            b.goto(kept, _is_over(state, value, given))
            with b.when(given.stance == Stance.MERGING):
                _raise(b, deadlines, row, value)
                b.goto(kept)
    else:
        with b.when(given.stance == Stance.MERGING):
            _raise(b, deadlines, row, value)
            b.goto(kept)


def _put_connection(
    b: Builder, state: Replicated, order: Place, record: Place, full: Label
) -> None:
    given, work, new = order.given, order.work, order.work.entry
    b.fill(work, key=record.key, entry=record.value, setting=given.setting, now=given.now_s)
    b.set(work.key.zone, given.setting.zone)
    records.take_over(b, new, work.now)
    with b.block() as done:
        with b.block() as vacant:
            entry = b.lookup(t.CONNECTIONS, work.key, vacant)
            b.goto(vacant, entry.expires <= work.now)
            with b.when(given.stance == Stance.MERGING):
                _raise(b, state.having(Sharing.DEADLINE), entry, new)
                b.goto(done)
            with b.when(record.is_present == 0):
                b.set(entry.expires, 0)
                b.goto(done)
            if state.has_replies:
                ours, theirs = (each.data.view(t.TRANSLATION) for each in (entry, new))
                is_same = allocation.is_same_translation(ours, theirs)
                b.goto(vacant, ~is_same | (entry.state > new.state))
            b.set(new.slot, entry.slot)
            b.set(entry, new)
            b.goto(done)
        b.goto(done, new.expires <= work.now)
        b.fill(work.slot, reply=new.data.view(t.TRANSLATION), has_reply=int(state.has_replies))
        allocation.insert(b, work, full)
