"""Keeps the classifier's maps, by which traffic that is in no tunnel gets into a share.

They hold a tuple space: `tuples` cuts each match into entries, and `programs.ingress.classify`
searches them. This module also refuses the matches of two services that overlap wrongly.
"""

from __future__ import annotations

import hashlib
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from flowsig.bpf.maps import Map
from flowsig.nslp import codec
from flowsig.nslp.model import ServiceKey
from flowsig.pattern import contains
from flowsig.pipeline.errors import Refusal
from flowsig.pipeline.replies import Origin, are_mirrored
from flowsig.pm.packet.parse import Unknown
from flowsig.text import quoted
from flowstream.host.netlink import number, u32
from flowstream.maps.flow_quotas import FlowQuotas
from flowstream.maps.pins import Pins
from flowstream.maps.tuples import Match
from flowstream.programs import layout

_NIC_AT = layout.ENTRY_KEY.offset("nic")
_KIND_AT = layout.ENTRY_KEY.offset("mask") + layout.MASK.offset("kind")
_NO_MASK = bytes(layout.MASK.size)
LEARNING_SECONDS = 2.0
"""For this long after an upgrade, a reply match that turns out to be contested still takes all that
it matches. Meanwhile its standing flows are recorded."""


@dataclass(slots=True, eq=False)
class Entry:
    """What one interface of a share takes on one NIC, and the dispatch record for that traffic."""

    service: ServiceKey
    nic: int
    match: Match
    is_return: bool
    dispatch: bytes
    origin: Origin = None
    is_open: bool = False
    outers: dict[Entry, None] = field(default_factory=dict)
    """For a reply match: the wider matches of other services, whose traffic it must not take."""
    inners: dict[Entry, None] = field(default_factory=dict)
    """The entries that have this one among their `outers`."""

    def yields_to(self, other: Entry) -> bool:
        if not self.is_return or self.nic >= layout.CLAIMED:
            return False
        is_mirrored = other.is_return and are_mirrored(self.origin, other.origin)
        return self.match.volume < other.match.volume and not is_mirrored

    def row_keys(self) -> list[bytes]:
        nic = struct.pack("H", self.nic)
        return [key[:_NIC_AT] + nic + key[_NIC_AT + 2 :] for key in self.match.keys]

    def row(self) -> bytes:
        # Where a share's forward and return entries meet on one NIC, forward wins.
        return layout.ENTRY.pack(rank=2 * self.match.rank + self.is_return, dispatch=self.dispatch)


class _ReplyEntries:
    """The open entries that are contested, and so take only the replies to their own flows."""

    def __init__(self, pins: Pins) -> None:
        self._table, self._contested = pins[layout.REPLY_ENTRIES], pins[layout.CONTESTED]
        self.quotas = FlowQuotas(pins)
        self._open: dict[bytes, Entry] = {}
        self._keys: dict[Entry, bytes] = {}
        self._changed = set(self._table)
        self._pinned = frozenset(self._changed)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._keys

    def was_pinned(self, entry: Entry) -> bool:
        """Whether the kernel had it when this process started."""
        return _egress_key(entry) in self._pinned

    def add(self, entry: Entry) -> None:
        key = _egress_key(entry)
        self._open[key], self._keys[entry] = entry, key
        self._changed.add(key)

    def discard(self, entry: Entry) -> None:
        if key := self._keys.pop(entry, None):
            # The service's next generation may have taken the row over.
            if self._open.get(key) is entry:
                del self._open[key]
            self._changed.add(key)

    def write_added(self) -> None:
        if not self._changed:
            return
        self.quotas.share_among(set(map(_digest, {e.service.tenant for e in self._open.values()})))
        for key in self._changed & self._open.keys():
            entry = self._open[key]
            owner = _digest(codec.encode(entry.service))
            self._table[key] = owner + _digest(entry.service.tenant) + entry.row()
        for nic in {each.nic for each in self._open.values()}:
            self._contested[u32(nic)] = u32(self.quotas.quota)

    def write_removed(self) -> None:
        if gone := self._changed - self._open.keys():
            nics = {layout.EGRESS_KEY.unpack(key)["nic"] for key in gone}
            for nic in nics - {each.nic for each in self._open.values()}:
                self._contested[u32(nic)] = u32(0)
            for key in gone:
                self._table.discard(key)
        self._changed.clear()


class _MaskTable:
    """The tuples of one mask on one NIC. It finds those that overlap another without a scan."""

    def __init__(self) -> None:
        self.owners: dict[int, list[Entry]] = {}
        self._views: dict[int, dict[int, set[int]]] = {}

    def add(self, value: int, entry: Entry) -> None:
        self.owners.setdefault(value, []).append(entry)
        for common, view in self._views.items():
            view.setdefault(value & common, set()).add(value)

    def remove(self, value: int, entry: Entry) -> None:
        self.owners[value].remove(entry)
        if not self.owners[value]:
            del self.owners[value]
            for common, view in self._views.items():
                view[value & common].remove(value)
                if not view[value & common]:
                    del view[value & common]

    def agreeing(self, common: int, value: int) -> set[int]:
        """Returns the tuples that have the same bits as `value` under the mask `common`."""
        if common not in self._views:
            view = self._views[common] = {}
            for each in self.owners:
                view.setdefault(each & common, set()).add(each)
        return self._views[common].get(value & common, set())


class Overlaps:
    """An index of entries that finds those of other services whose traffic overlaps a new one's."""

    def __init__(self) -> None:
        self._tables: defaultdict[int, dict[int, _MaskTable]] = defaultdict(dict)

    def add(self, entry: Entry) -> None:
        tables = self._tables[entry.nic]
        for bitmask, value in entry.match.bits:
            if bitmask not in tables:
                tables[bitmask] = _MaskTable()
            tables[bitmask].add(value, entry)

    def remove(self, entry: Entry) -> None:
        tables = self._tables[entry.nic]
        for bitmask, value in entry.match.bits:
            tables[bitmask].remove(value, entry)
            if not tables[bitmask].owners:
                del tables[bitmask]

    def check(self, entry: Entry, without: Container[ServiceKey] = ()) -> None:
        """Refuses an entry that would take the traffic of a service that is not in `without`."""
        nested: set[Entry] = set()
        for other, has_same_mask in self.rivals(entry):
            if other.service in without:
                continue
            if other not in nested:
                _check_nested(entry, other)
                nested.add(other)
            if not has_same_mask and entry.match.rank == other.match.rank:
                raise Refusal(f"{_overlap(entry, other)}, and is too near to it in size to rank")

    def rivals(self, entry: Entry) -> Iterator[tuple[Entry, bool]]:
        """Yields the overlapping entries, each with whether its mask is the same."""
        for other_bitmask, table in self._tables[entry.nic].items():
            for bitmask, value in entry.match.bits:
                common = bitmask & other_bitmask
                if common == other_bitmask:
                    found = {value & common} & table.owners.keys()
                else:
                    found = table.agreeing(common, value)
                for each in found:
                    for other in table.owners[each]:
                        if other.service != entry.service:
                            yield other, bitmask == other_bitmask


class _MaskList:
    """One row of MASKS. A mask keeps its place, so that a search under way misses none."""

    def __init__(self, table: Map, index: int) -> None:
        self._table, self._key = table, u32(index)
        row = table.get(self._key) or b""
        size = layout.MASK.size
        self._places = [each for (each,) in struct.iter_unpack(f"{size}s", row[8:])]
        self._places = self._places[: int.from_bytes(row[:8], "little")]
        self.users: Counter[bytes] = Counter()

    def write(self) -> None:
        places = [each if self.users[each] else _NO_MASK for each in self._places]
        for mask in self.users.keys() - places:
            if _NO_MASK not in places:
                places.append(_NO_MASK)
            places[places.index(_NO_MASK)] = mask
        while places[-1:] == [_NO_MASK]:
            places.pop()
        if places != self._places:
            row = struct.pack("Q", len(places)) + b"".join(places)
            self._table[self._key] = row.ljust(self._table.value_size, b"\0")
            self._places = places


class Classifier:
    """Holds all entries. Each is reserved and then opened, and `commit` writes the changes."""

    def __init__(self, pins: Pins) -> None:
        self._table, self._mask_table = pins[layout.ENTRIES], pins[layout.MASKS]
        self._edition = pins[layout.EDITION]
        self._replies = _ReplyEntries(pins)
        self._overlaps = Overlaps()
        self._masks: dict[int, _MaskList] = {}
        self._open: dict[bytes, dict[Entry, None]] = {}
        self._reserved_keys = 0
        self._changed_keys: set[bytes] = set()
        self._changed_masks: set[_MaskList] = set()
        self._is_adopting = True
        self._learning: set[Entry] = set()
        self._learnt_at = 0.0

    def check(self, entry: Entry, without: Container[ServiceKey] = ()) -> None:
        """Refuses an entry that does not fit, or that would take another service's traffic."""
        if self._reserved_keys + len(entry.match.keys) > layout.ENTRIES.capacity:
            raise Refusal(
                f"the platform is full: it holds {layout.ENTRIES.capacity} filter entries"
            )
        for is_ip6 in (False, True):
            wanted = {mask for family, mask in entry.match.masks if family == is_ip6}
            users = self._masks_of(entry.nic, is_ip6).users
            if len(users) + len(wanted - users.keys()) > layout.MAX_MASKS:
                raise Refusal(
                    f"the filters on this NIC would combine more than {layout.MAX_MASKS} "
                    "prefix lengths and sizes of port range"
                )
        self._overlaps.check(entry, without)

    def reserve(self, entry: Entry) -> None:
        for other, _ in self._overlaps.rivals(entry):
            for inner, outer in ((entry, other), (other, entry)):
                if inner.yields_to(outer):
                    inner.outers[outer] = outer.inners[inner] = None
        self._overlaps.add(entry)
        self._count(entry, 1)

    def release(self, entry: Entry) -> None:
        self.shut(entry)
        for outer in entry.outers:
            del outer.inners[entry]
        for inner in entry.inners:
            del inner.outers[entry]
        self._overlaps.remove(entry)
        self._count(entry, -1)

    def open(self, entry: Entry) -> None:
        self._switch(entry, is_open=True)

    def shut(self, entry: Entry) -> None:
        self._switch(entry, is_open=False)

    def _switch(self, entry: Entry, is_open: bool) -> None:
        entry.is_open = is_open
        self._place(entry)
        for inner in entry.inners:
            if inner.is_open and (inner in self._replies) != _is_contested(inner):
                self._place(inner)

    def _place(self, entry: Entry) -> None:
        is_contested = entry.is_open and _is_contested(entry)
        (self._replies.add if is_contested else self._replies.discard)(entry)
        self._learning.discard(entry)
        if is_contested and self._is_adopting and not self._replies.was_pinned(entry):
            self._learning.add(entry)
        for key in entry.row_keys():
            owners = self._open.setdefault(key, {})
            if entry.is_open and (entry in self._learning or not is_contested):
                owners[entry] = None
            else:
                owners.pop(entry, None)
            if not owners:
                del self._open[key]
            self._changed_keys.add(key)

    def sweep(self) -> None:
        self._replies.quotas.sweep()

    def stop_learning(self) -> None:
        """Ends the learning when its time is up. Call it often, once the new programs run."""
        if not self._learning:
            return
        self._learnt_at = self._learnt_at or time.monotonic() + LEARNING_SECONDS
        if time.monotonic() >= self._learnt_at:
            for entry in list(self._learning):
                self._place(entry)
            self.commit()

    def commit(self) -> None:
        """Writes the changes. It adds before it deletes, so traffic is never without an entry."""
        self._is_adopting = False
        try:
            self._write()
        finally:
            self._edition[u32(0)] = struct.pack("Q", number(self._edition.get(u32(0)) or b"") + 1)

    def _write(self) -> None:
        for masks in self._changed_masks:
            masks.write()
        self._changed_masks.clear()
        self._replies.write_added()
        gone = []
        for key in self._changed_keys:
            owners = self._open.get(key)
            if owners is None:
                gone.append(key)
            elif key[_KIND_AT] == Unknown.NOTHING + 1:
                winner = min(owners, key=lambda each: (each.match.volume, each.is_return))
                self._table[key] = winner.row()
            else:
                # It only says whose counter a packet that cannot be judged goes to.
                self._table[key] = next(reversed(owners)).row()
        for key in gone:
            self._table.discard(key)
        self._changed_keys.clear()
        self._replies.write_removed()

    def _masks_of(self, nic: int, is_ip6: bool) -> _MaskList:
        index = 2 * nic + is_ip6
        if index not in self._masks:
            self._masks[index] = _MaskList(self._mask_table, index)
        return self._masks[index]

    def _count(self, entry: Entry, step: int) -> None:
        self._reserved_keys += step * len(entry.match.keys)
        for is_ip6, mask in entry.match.masks:
            masks = self._masks_of(entry.nic, is_ip6)
            masks.users[mask] += step
            if masks.users[mask] == 0:
                del masks.users[mask]
            if masks.users[mask] == (step > 0):
                self._changed_masks.add(masks)


def _digest(name: str | bytes) -> bytes:
    data = name.encode(errors="backslashreplace") if isinstance(name, str) else name
    return hashlib.blake2b(data, digest_size=8).digest()


def _egress_key(entry: Entry) -> bytes:
    row = layout.DISPATCH.unpack(entry.dispatch)
    return layout.EGRESS_KEY.pack(nic=entry.nic, service=row["service"], interface=row["interface"])


def _is_contested(entry: Entry) -> bool:
    return any(each.is_open for each in entry.outers)


def _overlap(entry: Entry, other: Entry) -> str:
    mine = f"what it takes, {quoted(entry.match.text)}, overlaps"
    if entry.service.tenant != other.service.tenant:
        return f"{mine} the traffic of another tenant's service"
    return f"{mine} {quoted(other.match.text)} of {other.service}"


def _check_nested(entry: Entry, other: Entry) -> None:
    if entry.service.tenant != other.service.tenant:
        raise Refusal(_overlap(entry, other))
    inner, outer = sorted((entry.match, other.match), key=lambda each: each.volume)
    if inner.volume == outer.volume or not contains(outer.boxes, inner.boxes):
        raise Refusal(
            f"{_overlap(entry, other)}; with action-filter, keep the two apart "
            "or put one strictly inside the other"
        )
