"""Shows a service's packets to those who ask, for as long as they go on asking.

Meanwhile an egress program that records packets stands in for the usual one. So observing costs
nothing while nobody looks.
"""

import struct
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from flowsig import pattern
from flowsig.compiler.ir.statements import Listing
from flowsig.nslp.model import ServiceKey
from flowsig.pattern.tree import size
from flowsig.pipeline.errors import Refusal
from flowsig.pm.packet.parse import FLOW, PACKET
from flowstream.host.netlink import u32
from flowstream.maps.pins import Pins
from flowstream.programs import chain, layout
from flowstream.programs.enums import Exit, Stage
from flowstream.programs.recording import observing
from flowstream.shares.recording.rings import Entry, Record, Ring, ends_of, entry_of, heading
from flowstream.shares.share import InstalledShare

LEASE_SECONDS = 5.0
OBSERVERS_A_TENANT = 4
MAX_TESTS = 32

_MAX_WAITING = 2000
_VERDICTS = {Exit.NONE: "dropped", Exit.REJECT: "rejected", Exit.HOST: "to-host"}


@dataclass(slots=True)
class _Observer:
    service: ServiceKey
    watch: observing.Watch
    left_out: int
    """The kernel's count when it was last told."""
    missed: int = 0
    asked_at: float = 0.0
    entries: deque[Entry] = field(default_factory=deque)


class Observers:
    """All who look at this platform's packets now."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._observers: dict[tuple[ServiceKey, int, str], _Observer] = {}
        self._rings: dict[int, Ring] = {}
        self._listings: dict[InstalledShare, list[Callable[[], Listing]]] = {}

    def look(self, shares: Iterable[InstalledShare], number: int, text: str) -> list[Entry]:
        """Returns what this observer has not seen yet. `shares` are the service's generations."""
        known = {each.number: each for each in shares}
        share = known[max(known)]
        observer = self._observers.get((share.key, number, text)) or self._add(share, number, text)
        observer.asked_at, ring = time.monotonic(), self._rings[share.service_slot]
        records, lost = ring.read(layout.RING_RECORDS), ring.left_out(0)
        for each in self._observers.values():
            if each.service == share.key:
                each.missed += lost
                self._hand_out(each, records, known)
        entries, total = list(observer.entries), self._left_out(observer.watch.row)
        if count := total - observer.left_out + observer.missed:
            entries.append(heading(share, "left_out") | {"left_out": {"packets": count}})
        observer.entries.clear()
        observer.left_out, observer.missed = total, 0
        return entries

    def release(self, share: InstalledShare) -> None:
        self._listings.pop(share, None)

    def forget(self, slot: int) -> None:
        """Ends the observing of a service that is gone, before another can get its slot."""
        self._end(lambda each: each.watch.slot == slot)
        if self._pins[layout.RECORD_COUNTS].get(u32(slot)) is not None:
            # An earlier process has left it.
            Ring(self._pins, slot).close()

    def close(self) -> None:
        self._end(lambda _: True)

    def sweep(self) -> None:
        self._end(lambda each: time.monotonic() > each.asked_at + LEASE_SECONDS)

    def _add(self, share: InstalledShare, number: int, text: str) -> _Observer:
        if "@" in text:
            raise Refusal("the pattern of `observe` cannot name a set")
        wanted = pattern.parse(text or "all")
        if size(wanted) > MAX_TESTS:
            raise Refusal(f"the pattern of `observe` may have {MAX_TESTS} tests")
        self.sweep()
        others = self._observers.values()
        if sum(each.service.tenant == share.key.tenant for each in others) >= OBSERVERS_A_TENANT:
            raise Refusal(f"{OBSERVERS_A_TENANT} are observing this tenant's services already")
        free = set(range(layout.OBSERVERS.capacity)) - {each.watch.row for each in others}
        if not free:
            raise Refusal(f"{len(others)} are observing this platform already")
        watch = observing.Watch(min(free), share.service_slot, wanted)
        self._load([*(each.watch for each in others), watch])
        if watch.slot not in self._rings:
            self.forget(watch.slot)
            self._rings[watch.slot] = Ring(self._pins, watch.slot)
        observer = _Observer(share.key, watch, self._left_out(watch.row))
        return self._observers.setdefault((share.key, number, text), observer)

    def _end(self, is_over: Callable[[_Observer], bool]) -> None:
        staying = {key: each for key, each in self._observers.items() if not is_over(each)}
        if len(staying) < len(self._observers):
            self._load([each.watch for each in staying.values()])
            self._observers = staying
            for slot in self._rings.keys() - {each.watch.slot for each in staying.values()}:
                self._rings.pop(slot).close()
            self._listings.clear()

    def _load(self, watches: list[observing.Watch]) -> None:
        self._pins.put(Stage.EGRESS, partial(observing.program, watches) if watches else None)

    def _left_out(self, index: int) -> int:
        rows = self._pins[layout.OBSERVERS].get(u32(index)) or b""
        return sum(count for _, count in struct.iter_unpack("QQ", rows))

    def _hand_out(
        self, observer: _Observer, records: list[Record], shares: dict[int, InstalledShare]
    ) -> None:
        for record in records:
            if record["observers"] >> observer.watch.row & 1:
                share = shares.get(record["share"])
                if share is None or len(observer.entries) >= _MAX_WAITING:
                    observer.missed += 1
                else:
                    observer.entries.append(self._entry(share, record))

    def _entry(self, share: InstalledShare, record: Record) -> Entry:
        entry, ruling = entry_of(share, "packet", record), layout.RULING.unpack(record["ruling"])
        fate = observing.FATE.unpack(record["detail"].to_bytes(8, "little"))
        outcome, modules, judge = observing.OUTCOMES[fate["outcome"]], share.plan.modules, None
        verdict: Entry = {"action": "dropped", "cause": outcome}
        if outcome in ("forwarded", "returned"):
            verdict = {"action": outcome, "out_iface": share.plan.interfaces[fate["exit"]].nic}
        elif outcome == observing.BY_A_PM:
            verdict = {"action": _VERDICTS[fate["exit"]]}
            if fate["exit"] != Exit.HOST:
                judge = modules[fate["pm"]]
                verdict |= {"pm": judge.pm.name, "cause": judge.counters[fate["counter"]]}
        if ruling["listing"] and judge in (None, ruler := modules[ruling["pm"]]):
            texts = self._listing(share, ruling["listing"] - 1).texts
            if ruling["number"] < len(texts) and (judge or verdict["action"] != "dropped"):
                verdict |= {"pm": ruler.pm.name, "rule": texts[ruling["number"]]}
        if ruling["has_ends"] and "proto" in entry:
            flow = FLOW.unpack(PACKET.unpack(record["packet"])["flow"])
            came = layout.ENDS.unpack(record["came_as"])
            before = ends_of(flow, came["source"], came["destination"], came["ports"])
            if (after := {name: entry[name] for name in before}) != before:
                entry |= before | {"translated": after}
        return entry | {"verdict": verdict}

    def _listing(self, share: InstalledShare, number: int) -> Listing:
        if share not in self._listings:
            self._listings[share] = [cache(each) for each in chain.listings(share.plan.chain)]
        return self._listings[share][number]()
