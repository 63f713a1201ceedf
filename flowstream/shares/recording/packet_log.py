"""Collects what the PMs have logged, fairly among tenants, and writes it out as lines of JSON."""

import logging
import os
import syslog
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from flowsig.pm import allowances
from flowsig.runtime import privileges
from flowstream.host.netlink import number
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.shares.loader import ChainLoader
from flowstream.shares.recording.rings import Entry, Ring, entry_of, heading
from flowstream.shares.share import InstalledShare

PAUSE = 0.25
ENTRIES_A_ROUND = 500
"""With PAUSE, this bounds what a whole platform writes, and the time that flowstream spends."""
MAX_FILE_BYTES = 256 << 20
"""A larger file is renamed, so that a flood cannot fill the disk before logrotate comes."""

_COUNTED_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Source:
    """A PM that logs. Generations with the same configuration have the same one."""

    ring: Ring
    positions: dict[InstalledShare, int] = field(default_factory=dict)
    busy_at: float = field(default_factory=time.monotonic)
    counted_at: float = 0.0

    @property
    def place(self) -> tuple[InstalledShare, int]:
        return next(reversed(self.positions.items()))


class PacketLog:
    """Keeps a ring for each PM that logs, and reads them."""

    def __init__(self, pins: Pins, chains: ChainLoader) -> None:
        self._pins, self._chains = pins, chains
        self._sources: dict[int, _Source] = {}
        self._entries: list[Entry] = []

    def take(self, share: InstalledShare) -> None:
        for position, slot in enumerate(share.pm_slots):
            if share.plan.modules[position].logs:
                if slot not in self._sources:
                    self._sources[slot] = _Source(Ring(self._pins, slot))
                self._sources[slot].positions[share] = position

    def release(self, share: InstalledShare) -> None:
        for slot in share.pm_slots:
            source = self._sources.get(slot)
            if source and list(source.positions) == [share]:
                self._read(source, ENTRIES_A_ROUND)
                self._tell(source, self._left_out(source) + source.ring.close())
                del self._sources[slot]
            elif source:
                source.positions.pop(share, None)

    def collect(self) -> list[Entry]:
        """Returns the entries since the last call."""
        waiting: defaultdict[str, list[tuple[int, _Source]]] = defaultdict(list)
        now = time.monotonic()
        for key, row in self._pins[layout.RECORD_COUNTS].items() if self._sources else ():
            source = self._sources.get(number(key))
            if source and (count := int.from_bytes(row, "little") - source.ring.position):
                waiting[source.place[0].key.tenant].append((count, source))
                source.busy_at = now
        # The modest come first, and what they leave goes to the others.
        left, tenants = (
            ENTRIES_A_ROUND,
            sorted(waiting.values(), key=lambda e: sum(n for n, _ in e)),
        )
        for done, sources in enumerate(tenants):
            own = max(left // (len(tenants) - done), 1)
            for at, (_, source) in enumerate(sorted(sources, key=lambda each: each[0])):
                count = self._read(source, max(own // (len(sources) - at), 1))
                own, left = own - count, left - count
        for source in self._sources.values():
            # A PM leaves packets out only just after it has logged some.
            is_open = source.counted_at < source.busy_at + _COUNTED_SECONDS
            if is_open and now >= source.counted_at + _COUNTED_SECONDS:
                source.counted_at = now
                self._tell(source, self._left_out(source))
        entries, self._entries = self._entries, []
        return entries

    def _read(self, source: _Source, most: int) -> int:
        (share, position), records = source.place, source.ring.read(most)
        module = share.plan.modules[position]
        for record in records:
            event_type, fields = module.log_entry(record["detail"])
            entry = entry_of(share, event_type, record)
            entry["flowsig"]["pm"] = module.pm.name
            self._entries.append(entry | {event_type: fields})
        return len(records)

    def _left_out(self, source: _Source) -> int:
        with self._chains.tables_of(*source.place) as own:
            return source.ring.left_out(allowances.left_out(own))

    def _tell(self, source: _Source, left_out: int) -> None:
        if left_out:
            share, position = source.place
            entry = heading(share, "left_out")
            entry["flowsig"]["pm"] = share.plan.modules[position].pm.name
            self._entries.append(entry | {"left_out": {"packets": left_out}})


class Output:
    """A file, or syslog if there is no path. The file is opened for each batch, so it can move."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._error = path, ""

    def write(self, entries: list[Entry]) -> None:
        lines = [msgspec.json.encode(each) for each in entries]
        if not lines:
            return
        if self.path is None:
            syslog.openlog("flowsig", facility=syslog.LOG_DAEMON)
            for line in lines:
                syslog.syslog(syslog.LOG_INFO, line.decode())
            return
        try:
            with open(privileges.open_log(self.path), "ab") as file:
                file.write(b"\n".join(lines) + b"\n")
                is_full = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            if is_full:
                self.path.replace(f"{self.path}.old")
            self._error = ""
        except OSError as error:
            if str(error) != self._error:
                log.error("logged packets are lost: %s", error)
            self._error = str(error)
