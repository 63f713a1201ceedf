"""Keeps each NAT's lease in the kernel; see `flowsig.pm.leases`. Both threads call it."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from flowsig.bpf import syscall
from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import index_key
from flowsig.pm.leases import LEASE, ROW, Lease
from flowstream.replication.holdings import Holding

_ONLY_ROW = index_key(0)


class Leases:
    """The leases by their pins, each of which all generations of a PM share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holdings: dict[Path, list[Holding]] = {}
        self._leases: dict[Path, Lease] = {}

    def take(self, holding: Holding) -> None:
        with self._lock:
            for pin in holding.leases:
                self._holdings.setdefault(pin, []).append(holding)
                if pin not in self._leases:
                    names = [each.platform for each in holding.siblings]
                    lease = Lease(holding.me.platform, names, time.monotonic(), _read(pin))
                    self._leases[pin] = lease
                self._meet(pin)

    def release(self, holding: Holding) -> None:
        with self._lock:
            for pin in holding.leases:
                self._holdings[pin].remove(holding)
                if self._holdings[pin]:
                    self._meet(pin)
                else:
                    del self._holdings[pin], self._leases[pin]

    def confirm(self, pins: Collection[Path], sibling: str, asked_at: float) -> None:
        with self._lock:
            for pin in self._leases.keys() & pins:
                self._leases[pin].confirm(sibling, asked_at)
                self._write(pin)

    def awaits(self, pins: Collection[Path], sibling: str) -> bool:
        """Whether one of these leases has a use for the sibling's word now."""
        with self._lock:
            for pin in self._leases.keys() & pins:
                self._write(pin)
            return any(self._leases[pin].awaits(sibling) for pin in self._leases.keys() & pins)

    def miss(self, is_away: Callable[[Holding, str], bool]) -> None:
        with self._lock:
            for pin, lease in self._leases.items():
                before, held = lease.absence, self._holdings[pin]
                lease.miss([e for e in lease.siblings if all(is_away(at, e) for at in held)])
                if lease.absence != before:
                    self._write(pin)

    def _meet(self, pin: Path) -> None:
        names = {each.platform for held in self._holdings[pin] for each in held.siblings}
        self._leases[pin].meet(names, time.monotonic())
        self._write(pin)

    def _write(self, pin: Path) -> None:
        if ROW.unpack(_read(pin))["is_short"]:
            self._leases[pin].note_shortage(time.monotonic())
        with _opened(pin) as table:
            table[_ONLY_ROW] = self._leases[pin].row()


def _read(pin: Path) -> bytes:
    with _opened(pin) as table:
        return table.get(_ONLY_ROW) or bytes(ROW.size)


@contextlib.contextmanager
def _opened(pin: Path) -> Iterator[Map]:
    with contextlib.closing(Map(tc.map_spec(LEASE), syscall.open_pinned(pin))) as table:
        yield table
