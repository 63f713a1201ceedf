"""Delays a lab's control links. It needs no netem, which not every kernel has."""

import contextlib
import select
import socket
import threading
import time
from collections import deque

from flowlab import kernel, record
from flowlab.plan import CONTROL_NIC

_SOL_PACKET, _VNET_HDR, _IGNORE_OUTGOING, _ALL_PROTOCOLS = 263, 15, 23, 3
_RCVBUF_FORCE = 33
_DESTINATION = slice(10, 16)
"""Where a frame's destination stands, behind the header that keeps its offloads."""


@contextlib.contextmanager
def between_platforms(lab, seconds):
    """Takes the place of the control network's bridge. The operator's frames are not delayed."""
    stored = record.load(lab.name)
    nics = [(e, e.nics[CONTROL_NIC]) for e in stored.nodes.values() if CONTROL_NIC in e.nics]
    ports = {bytes.fromhex(nic.mac.replace(":", "")): nic.port for _, nic in nics}
    delayed = {nic.port for node, nic in nics if node.is_platform}
    stop = threading.Event()

    def relay():
        held = deque()
        while not stop.is_set():
            while held and held[0][0] <= time.monotonic():
                wire.sendto(*held.popleft()[1:])
            pause = max(held[0][0] - time.monotonic(), 0) if held else 0.1
            if not select.select([wire], [], [], pause)[0]:
                continue
            frame, (source, *_) = wire.recvfrom(1 << 17)
            if source not in ports.values():
                continue
            known = ports.get(frame[_DESTINATION])
            for port in [known] if known else set(ports.values()) - {source}:
                if source in delayed and port in delayed:
                    held.append((time.monotonic() + seconds, frame, (port, 0)))
                else:
                    wire.sendto(frame, (port, 0))

    def take_over():
        with kernel.inside(stored.switch):
            kernel.ip(f"link set dev {port} nomaster" for port in ports.values())
            return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))

    with lab.call("operator", take_over) as wire:
        wire.setsockopt(_SOL_PACKET, _VNET_HDR, 1)
        wire.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        wire.setsockopt(socket.SOL_SOCKET, _RCVBUF_FORCE, 16 << 20)
        thread = threading.Thread(target=relay)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
