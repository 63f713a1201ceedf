"""The worker: a process without privileges, which does for PMs what eBPF cannot.

It answers punted frames, runs periodic tasks, and holds the packets for which the kernel has no
qdisc. flowstream starts it with a socket for orders, the TAP device and the table of resume
records, and it ends with flowstream.
"""

import contextlib
import heapq
import itertools
import os
import resource
import select
import socket
import struct
import sys
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from flowsig.bpf.maps import Map
from flowsig.compiler.ebpf import tc
from flowsig.compiler.headers import ETHERNET_SIZE
from flowsig.compiler.ir.types import Table, index_key
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Pm
from flowsig.pipeline import notices
from flowsig.pipeline.graph import start_after
from flowsig.pm.module import Module
from flowsig.pm.replication import replicated
from flowsig.pm.tables import KernelTables
from flowsig.runtime import privileges
from flowstream.programs.layout import (
    DEQUEUED,
    HELD_BYTES_A_PM,
    HELD_BYTES_A_TENANT,
    RESUME_RECORD,
    RESUME_RECORDS,
)
from flowstream.programs.recirculate import GIVEN_UP

MAX_MESSAGE_BYTES = 4096
MAX_TABLES = 250
"""A message can carry at most 253 descriptors."""

_SECOND = 10**9
_READ_AT_ONCE = 64
_RECENT_RECORDS = 256
_TAGS = struct.Struct(">12xHHHH")
_ENVELOPE = bytes(12) + b"\x08\x00"
"""The Ethernet header before a resume record. The kernel shortens only what it takes for IP."""


class Order(msgspec.Struct):
    slot: int
    pm: Pm | None
    """It is None if the PM is gone. The descriptors of its tables come with the order."""
    origin: tuple[int, int] | None = None
    """If it is replicated: its share's number and its position. The notices' maps come last."""


class _NoticingTables(KernelTables):
    """Leaves a notice for each row of flow state that it changes, as the packets do."""

    def __init__(self, maps: dict[Table, Map], module: Module, origin: tuple[int, int]) -> None:
        super().__init__(maps.__getitem__)
        share, position = origin
        self._origins = {
            each.table: notices.ORIGIN.pack(share=share, position=position, table=number)
            for number, each in enumerate(replicated(module))
        }

    def put(self, table: Table, key: bytes, value: bytes) -> None:
        super().put(table, key, value)
        self._note(table, key)

    def delete(self, table: Table, key: bytes) -> None:
        super().delete(table, key)
        self._note(table, key)

    def _note(self, table: Table, key: bytes) -> None:
        if table in self._origins:
            try:
                self._map(notices.NOTICES)[notices.notice_of(self._origins[table], key)] = b"\0"
            except OSError:
                self._map(notices.LOST)[index_key(0)] = index_key(1)


class _Running:
    def __init__(self, pm: Pm, descriptors: list[int], origin: tuple[int, int] | None) -> None:
        self.module = module = catalogue.configure(pm)
        tables = (*module.tables, *module.persistent_tables)[:MAX_TABLES]
        owned = zip((*tables, notices.NOTICES, notices.LOST), descriptors, strict=False)
        self.maps = {table: Map(tc.map_spec(table), each) for table, each in owned}
        self.tables = KernelTables(self.maps.__getitem__)
        if origin:
            self.tables = _NoticingTables(self.maps, module, origin)
        self.resume: dict[str, Any] | None = None
        """The record of the last punted frame, by which later frames get into the chain."""
        self._socket: socket.socket | None = None

    def report(self, datagram: bytes) -> None:
        """Sends to the collector from one fixed port, by which that tells exporters apart."""
        assert self.module.collector is not None
        address, port = self.module.collector
        if self._socket is None:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            self._socket = socket.socket(family, socket.SOCK_DGRAM)
            self._socket.settimeout(0.05)
        self._socket.sendto(datagram, (str(address), port))

    def close(self) -> None:
        for each in (*self.maps.values(), self._socket):
            if each is not None:
                each.close()


def _has_work(kind: type[Module]) -> bool:
    """Whether it has code to run here. Compiling one that only holds packets would delay all."""
    return kind.slow_path is not Module.slow_path or kind.periodic is not Module.periodic


class _Worker:
    def __init__(self, channel: int, device: int, resumes: int, dequeued: int) -> None:
        self._channel, self._device = socket.socket(fileno=channel), device
        self._channel.setblocking(False)
        self._resumes = Map(tc.map_spec(RESUME_RECORDS), resumes)
        self._recent: OrderedDict[int, bytes] = OrderedDict()
        """The resume records taken last. All segments of a GSO packet have the same one."""
        self._dequeued = Map(tc.map_spec(DEQUEUED), dequeued)
        self._read: dict[int, int] = {}
        """The counts that are yet to be written to DEQUEUED."""
        self._pms: dict[int, _Running] = {}
        self._held: list[tuple[int, int, int, int, bytes]] = []
        self._bytes_of_pm: Counter[int] = Counter()
        self._bytes_of_tenant: Counter[int] = Counter()
        self._order = itertools.count()
        self._warnings: dict[str, None] = {}

    def run(self) -> None:
        periodic_due = 0
        while True:
            now = time.monotonic_ns()
            if now >= periodic_due:
                periodic_due = now + _SECOND
                self._run_periodic()
            while self._held and self._held[0][0] <= now:
                _, _, slot, tenant, message = heapq.heappop(self._held)
                self._bytes_of_pm[slot] -= len(message)
                self._bytes_of_tenant[tenant] -= len(message)
                self._send(message)
            due = min(periodic_due, self._held[0][0]) if self._held else periodic_due
            waiting = max(due - time.monotonic_ns(), 0) / _SECOND
            ready = select.select([self._channel.fileno(), self._device], [], [], waiting)[0]
            # Orders first: a frame may be for a PM that has just come.
            if self._channel.fileno() in ready:
                if not self._obey():
                    return
            elif ready:
                with contextlib.suppress(BlockingIOError):
                    for _ in range(_READ_AT_ONCE):
                        self._take(os.read(self._device, 1 << 17))
                while self._read:
                    tenant, count = self._read.popitem()
                    self._dequeued[index_key(tenant)] = struct.pack("Q", count)

    def _obey(self) -> bool:
        try:
            _, descriptors, _, _ = socket.recv_fds(self._channel, MAX_MESSAGE_BYTES, MAX_TABLES + 3)
        except ConnectionError:
            return False
        if not descriptors:
            return False
        with open(descriptors[0], "rb") as file:
            order = msgspec.msgpack.decode(file.read(), type=Order)
        if earlier := self._pms.pop(order.slot, None):
            earlier.close()
        if order.pm is not None and _has_work(catalogue.kind(order.pm.type)):
            self._pms[order.slot] = _Running(order.pm, descriptors[1:], order.origin)
            return True
        for each in descriptors[1:]:
            os.close(each)
        return True

    def _take(self, tagged: bytes) -> None:
        if len(tagged) < _TAGS.size + 2:
            return
        _, high, _, low = _TAGS.unpack_from(tagged)
        number, frame = high << 16 | low, tagged[:12] + tagged[_TAGS.size :]
        if (row := self._take_record(number)) is None:
            return
        resume = RESUME_RECORD.unpack(row)
        slot, tenant = resume["slot"], number >> 16
        self._read[tenant] = resume["queued"]
        if resume["is_punted"]:
            self._answer(resume, frame)
        elif (
            self._bytes_of_pm[slot] < HELD_BYTES_A_PM
            and self._bytes_of_tenant[tenant] < HELD_BYTES_A_TENANT
        ):
            message = _ENVELOPE + row + frame
            self._bytes_of_pm[slot] += len(message)
            self._bytes_of_tenant[tenant] += len(message)
            heapq.heappush(self._held, (resume["until"], next(self._order), slot, tenant, message))
        else:
            row = RESUME_RECORD.pack(**resume | {"start": GIVEN_UP})
            self._send(_ENVELOPE + row + frame[:ETHERNET_SIZE])
            cause = "a PM or a tenant holds all the bytes that it may; more were dropped"
            self._warnings[cause] = None

    def _take_record(self, number: int) -> bytes | None:
        row = self._resumes.get(index_key(number))
        if row is None:
            return self._recent.get(number)
        self._resumes.discard(index_key(number))
        self._recent[number] = row
        if len(self._recent) > _RECENT_RECORDS:
            self._recent.popitem(last=False)
        return row

    def _answer(self, resume: dict[str, Any], frame: bytes) -> None:
        if running := self._pms.get(resume["slot"]):
            running.resume = resume
            with self._guarded(running):
                frames = running.module.slow_path(running.tables, resume["start"], frame)
                self._let_out(resume, frames)

    def _let_out(self, resume: dict[str, Any], frames: Iterable[tuple[int, bytes]]) -> None:
        for port, frame in frames:
            row = RESUME_RECORD.pack(**resume | {"start": start_after(resume["pm"], port)})
            self._send(_ENVELOPE + row + frame.ljust(ETHERNET_SIZE, b"\0"))

    def _run_periodic(self) -> None:
        for running in self._pms.values():
            with self._guarded(running):
                if running.resume is not None:
                    self._let_out(running.resume, running.module.overdue(running.tables))
                for datagram in running.module.periodic(running.tables):
                    running.report(datagram)
        # Once a second, so that a flood of bad frames is no flood in the log.
        for text in itertools.islice(self._warnings, 10):
            with contextlib.suppress(OSError):
                self._channel.send(text.encode(errors="replace")[:MAX_MESSAGE_BYTES])
        self._warnings.clear()

    @contextlib.contextmanager
    def _guarded(self, running: _Running) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warnings[f"PM {running.module.pm.name!r} failed: {error!r}"] = None

    def _send(self, message: bytes) -> None:
        try:
            os.write(self._device, message)
        except OSError as error:
            self._warnings[f"a frame could not be sent: {error.strerror}"] = None


def main() -> None:
    user, *descriptors = sys.argv[1:]
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    privileges.set_no_new_privs(user)
    privileges.drop(user)
    _Worker(*map(int, descriptors)).run()


if __name__ == "__main__":
    main()
