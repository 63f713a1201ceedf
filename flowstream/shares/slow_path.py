"""Runs the worker process and its TAP device, from the first PM that needs them."""

import contextlib
import fcntl
import logging
import os
import select
import socket
import struct
import subprocess
import sys
import time

import msgspec

from flowsig.compiler.ebpf import tc
from flowsig.pipeline.errors import Refusal
from flowsig.runtime import linux
from flowstream.host import netlink as nl
from flowstream.host import tunnel_device
from flowstream.host.hooks import Hooks
from flowstream.host.network import UP, Network
from flowstream.maps.pins import Pins
from flowstream.programs import layout, recirculate
from flowstream.shares.loader import ChainLoader
from flowstream.shares.queues import Queues
from flowstream.shares.share import InstalledShare
from flowstream.shares.worker import MAX_MESSAGE_BYTES, MAX_TABLES, Order

DEVICE_PREFIX = "flowsigw"

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_IFLA_TXQLEN = 13
_MAX_QUEUE = 2**15 - 1
"""It is as long as the kernel allows, so that only a tenant's own quota turns its frames away."""
_TIMEOUT_SECONDS = 2.0
_PAUSE_BETWEEN_STARTS = 1.0

log = logging.getLogger(__name__)


class SlowPath:
    """Starts the worker, tells it of the PMs that use it, and starts it again if it dies.

    A PM that only holds packets uses it where the kernel's `queues` cannot serve.
    """

    def __init__(
        self, network: Network, pins: Pins, hooks: Hooks, chains: ChainLoader, user: str
    ) -> None:
        self._network, self._pins, self._hooks, self._chains = network, pins, hooks, chains
        self._user = user
        self.queues = Queues(network, pins, hooks)
        self._users: dict[int, dict[InstalledShare, int]] = {}
        """For each PM's slot, the shares that have that PM, each with its position."""
        self._device: int | None = None
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._started_at = 0.0

    def take(self, share: InstalledShare) -> None:
        self.queues.take(share)
        for position, module in enumerate(share.plan.modules):
            holds_here = not self.queues.serves(module)
            if module.uses_worker or holds_here:
                slot = share.pm_slots[position]
                self._users.setdefault(slot, {})[share] = position
                if self._worker is not None:
                    self._tell(slot)
                    continue
                try:
                    self._start()
                except Refusal:
                    # `faults` then names the cause, and tries again.
                    if holds_here or not module.can_do_without_worker:
                        raise

    def release(self, share: InstalledShare) -> None:
        self.queues.release(share)
        for slot in share.pm_slots if self._users else ():
            users = self._users.get(slot, {})
            if users.pop(share, None) is not None and not users:
                del self._users[slot]
                self._tell(slot)

    def faults(self) -> dict[InstalledShare, str]:
        """Logs the worker's warnings, and restarts it. Returns the shares that are without it."""
        self.queues.mend()
        if self._worker is not None:
            process, channel = self._worker
            while select.select([channel], [], [], 0)[0] and (said := self._listen(channel)):
                log.warning("worker: %s", said)
            if process.poll() is not None:
                log.error("the worker ended with status %d", process.returncode)
                self._stop()
        cause = "the worker has ended, and is started again"
        is_due = time.monotonic() > self._started_at + _PAUSE_BETWEEN_STARTS
        if self._worker is None and self._users and is_due:
            try:
                self._start()
            except (OSError, Refusal) as error:
                cause = f"the worker cannot be started: {error}"
        if self._worker is not None:
            return {}
        return {share: cause for users in self._users.values() for share in users}

    def close(self) -> None:
        self._stop()
        if self._device is not None:
            self._pins[layout.DEVICES][nl.u32(layout.WORKER_DEVICE)] = nl.u32(0)
            os.close(self._device)
            self._device = None

    def _listen(self, channel: socket.socket) -> str:
        try:
            return channel.recv(MAX_MESSAGE_BYTES).decode(errors="replace")
        except OSError:
            return ""

    def _start(self) -> None:
        self._started_at = time.monotonic()
        if self._device is None:
            self._device = self._make_device()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(_TIMEOUT_SECONDS)
        with theirs:
            maps = (self._pins[layout.RESUME_RECORDS], self._pins[layout.DEQUEUED])
            passed = (theirs.fileno(), self._device, *(each.descriptor for each in maps))
            command = [sys.executable, "-P", "-m", "flowstream.shares.worker", self._user]
            process = subprocess.Popen(
                [*command, *map(str, passed)], stdin=subprocess.DEVNULL, pass_fds=passed, cwd="/"
            )
        self._worker = process, ours
        for slot in self._users:
            self._tell(slot)

    def _stop(self) -> None:
        if self._worker is not None:
            (process, channel), self._worker = self._worker, None
            channel.close()
            process.kill()
            process.wait()

    def _tell(self, slot: int) -> None:
        """Sends the slot's PM to the worker, in a file, as it may be longer than a message."""
        if self._worker is None:
            return
        with contextlib.ExitStack() as stack:
            order, descriptors = Order(slot, None), []
            if slot in self._users:
                share, position = next(reversed(self._users[slot].items()))
                module = share.plan.modules[position]
                order = Order(slot, module.pm)
                for table in (*module.tables, *module.persistent_tables)[:MAX_TABLES]:
                    opened = stack.enter_context(self._chains.opened(share, position, table))
                    descriptors.append(opened.descriptor)
                if share.plan.chain.is_replicated:
                    order.origin = share.number, position
                    noted = (layout.NOTICES, layout.LOST_NOTICES)
                    descriptors += (self._pins[each].descriptor for each in noted)
            file = stack.enter_context(open(linux.memfd_create("order"), "w+b"))
            file.write(msgspec.msgpack.encode(order))
            file.seek(0)
            try:
                socket.send_fds(self._worker[1], [b"order"], [file.fileno(), *descriptors])
            except OSError as error:
                log.error("the worker takes no orders: %s", error)
                self._stop()

    def _make_device(self) -> int:
        """Makes the TAP device. The kernel numbers it, because an older one may linger."""
        with contextlib.ExitStack() as on_failure:
            try:
                device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
                on_failure.callback(os.close, device)
                request = struct.pack("16sH22x", f"{DEVICE_PREFIX}%d".encode(), _TAP_WITHOUT_HEADER)
                name = nl.text(fcntl.ioctl(device, _TUNSETIFF, request)[:16])
            except OSError as error:
                raise Refusal(f"a PM needs the worker, and that a TAP device: {error}") from None
            self._network.read()
            link = self._network.links[name]
            tunnel_device.keep_without_address(self._network, link)
            queue = nl.attribute(_IFLA_TXQLEN, nl.u32(_MAX_QUEUE))
            self._network.netlink.ask(nl.NEW_LINK, nl.LINK.pack(0, 0, link.index, 0, 0), queue)
            code = tc.generate(recirculate.from_worker().statements)
            with self._pins.load("fs_from_worker", code) as program:
                self._hooks.attach(link, program)
            self._network.set_flag(link, UP, True)
            self._pins[layout.DEVICES][nl.u32(layout.WORKER_DEVICE)] = nl.u32(link.index)
            on_failure.pop_all()
        return device
