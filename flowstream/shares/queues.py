"""Keeps the qdiscs in which PMs hold packets, from the first PM that needs them.

The device, its classes and the rows of the packets all outlast flowstream.
"""

import struct
import time
from collections import Counter
from collections.abc import Callable, Container

from flowsig.compiler.ebpf import tc
from flowsig.compiler.ir.types import Table
from flowsig.pm.module import Module, Rate
from flowsig.text import quoted
from flowstream.host import queue_device
from flowstream.host.hooks import DISPATCHER, Hooks
from flowstream.host.netlink import number, u32
from flowstream.host.network import UP, Link, Network
from flowstream.maps import counters
from flowstream.maps.pins import Pins
from flowstream.programs import layout, queueing
from flowstream.refcount import RefCounter
from flowstream.shares.id_pool import IdPool
from flowstream.shares.share import InstalledShare

_ROWS = {"htb": layout.HTB_DEVICE, "fq": layout.FQ_DEVICE}
_SWEEP_PAUSE_NS = 60 * 10**9
_OVERDUE_NS = 600 * 10**9
"""A packet that is this late was lost. HTB can fall behind by as much as its queue is long."""
_UNTIL_AT, _SLOT_AT = (layout.RESUME_RECORD.offset(each) for each in ("until", "slot"))


class Queues:
    """Makes the device and the classes, mends them, and clears away the rows of lost packets."""

    def __init__(self, network: Network, pins: Pins, hooks: Hooks) -> None:
        self._network, self._pins, self._hooks = network, pins, hooks
        self._users = RefCounter()
        self._rates: dict[int, tuple[Rate, ...]] = {}
        """The rates of each PM that holds packets, by its slot."""
        self._class_ids = IdPool("shapers' queues", queue_device.CLASS_IDS)
        self._ends: dict[str, Link] = {}
        self._lacking: dict[str, str] = {}
        """Why the host cannot give each qdisc that it lacks."""
        self._sweep_due = 0
        for key, class_id in pins[layout.CLASSES].items():
            self._class_ids.take(key, 0, number(class_id))

    def serves(self, module: Module) -> bool:
        """Whether the kernel can hold all that the PM holds, so that the worker need not."""
        if "fq" not in self._lacking:
            return True
        return not (module.delays or (module.rates and "htb" in self._lacking))

    def take(self, share: InstalledShare) -> None:
        for module, slot in zip(share.plan.modules, share.pm_slots, strict=True):
            if not module.holds:
                continue
            if not self._ends:
                self.mend(is_needed=True)
            if self._users.take(slot, share.number):
                self._rates[slot] = module.rates
                self._put_classes(slot)
            if not self.serves(module):
                share.notes += (
                    f"PM {quoted(module.pm.name)} holds packets in the worker, which is slow and "
                    f"stops with the daemons: {self._lacking['fq']}",
                )

    def release(self, share: InstalledShare) -> None:
        for slot in share.pm_slots if self._rates else ():
            if slot in self._rates and self._users.release(slot, share.number):
                for index in range(len(self._rates.pop(slot))):
                    self._delete_class(layout.CLASS_KEY.pack(slot=slot, rate=index))
                self._forget_pm(slot)

    def mend(self, is_needed: bool = False) -> None:
        """Makes the device and its qdiscs as they should be, also after someone removed them."""
        if not (is_needed or (self._ends and self._rates)):
            return
        network, earlier = self._network, self._ends
        try:
            self._ends = queue_device.find(network) or queue_device.make(network)
        except OSError as error:
            cause = f"the veth device {queue_device.ENDS['htb']} cannot be made: {error.strerror}"
            self._ends, self._lacking = {}, dict.fromkeys(_ROWS, cause)
        if self._ends and (not earlier or earlier["htb"].index != self._ends["htb"].index):
            self._lacking = {}
            self._hook()
        # A qdisc works at once only if it is added to a device that has its carrier.
        for link in self._ends.values():
            if not link.flags & UP:
                network.set_flag(link, UP, True)
        for kind, row in _ROWS.items():
            if kind not in self._lacking:
                self._mend_qdisc(kind)
            index = 0 if kind in self._lacking else self._ends[kind].index
            self._pins[layout.DEVICES][u32(row)] = u32(index)

    def sweep(self, services: Container[int]) -> None:
        """Counts lost packets as `unsent`, for those `services` whose slots are in use."""
        if (now := time.monotonic_ns()) < self._sweep_due:
            return
        self._sweep_due = now + _SWEEP_PAUSE_NS
        lost = self._forget(lambda row: number(row[_UNTIL_AT:][:8]) + _OVERDUE_NS < now)
        for slot, count in lost.items():
            if slot in services:
                counters.add_to_counter(self._pins, slot, "unsent", count)

    def _hook(self) -> None:
        with self._pins.load(DISPATCHER, tc.generate(queueing.dequeued().statements)) as program:
            for link in self._ends.values():
                self._hooks.attach(link, program)

    def _mend_qdisc(self, kind: str) -> None:
        netlink = self._network.netlink
        try:
            is_new = queue_device.add_qdisc(netlink, self._ends[kind], kind, queueing.HORIZON_NS)
        except OSError as error:
            self._lacking[kind] = f"the kernel has no {kind} qdisc ({error.strerror})"
            return
        for slot in self._rates if is_new and kind == "htb" else ():
            self._put_classes(slot)

    def _put_classes(self, slot: int) -> None:
        for index, rate in enumerate(self._rates[slot] if "htb" not in self._lacking else ()):
            key = layout.CLASS_KEY.pack(slot=slot, rate=index)
            class_id = self._class_ids.take(key, 0)
            queue_device.put_class(self._network.netlink, self._ends["htb"], class_id, rate)
            self._pins[layout.CLASSES][key] = u32(class_id)

    def _delete_class(self, key: bytes) -> None:
        self._pins[layout.CLASSES].discard(key)
        if (class_id := self._class_ids.release(key, 0)) is not None and self._ends:
            queue_device.delete_class(self._network.netlink, self._ends["htb"], class_id)

    def _forget_pm(self, slot: int) -> None:
        _, account = queueing.accounts(0, slot)
        if self._count(layout.HELD_BYTES, account) != self._count(layout.LOST_BYTES, account):
            self._forget(lambda row: row[_SLOT_AT:][:4] == u32(slot))

    def _count(self, table: Table, account: int) -> int:
        return number(self._pins[table].get(u32(account)) or b"")

    def _forget(self, is_lost: Callable[[bytes], bool]) -> Counter[int]:
        """Deletes rows and refunds their bytes. Returns how many each service's slot had."""
        table = self._pins[layout.QUEUED]
        packets: Counter[int] = Counter()
        refunds: Counter[int] = Counter()
        for key, row in table.items() if self._ends and table else ():
            if is_lost(row) and table.discard(key):
                record = layout.QUEUED_RECORD.unpack(row)
                resume = layout.RESUME_RECORD.unpack(record["resume"])
                dispatch = layout.DISPATCH.unpack(resume["dispatch"])
                packets[dispatch["service"]] += 1
                for account in queueing.accounts(dispatch["tenant"], resume["slot"]):
                    refunds[account] += record["size"]
        for account, size in refunds.items():
            total = self._count(layout.LOST_BYTES, account) + size
            self._pins[layout.LOST_BYTES][u32(account)] = struct.pack("Q", total)
        return packets
