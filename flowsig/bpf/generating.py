"""The calls of bpf(2) that a traffic generator needs: test runs that send, and BPF links."""

import struct
from ctypes import addressof

from flowsig.bpf.programs import Hook, Program
from flowsig.bpf.syscall import Command, bpf, buffer

_ATTACH_TYPES = {Hook.TC: 46, Hook.XDP: 37}
_LIVE_FRAMES = 1 << 1


def run_live(program: Program, frame: bytes, rounds: int, batch: int) -> None:
    """Runs an XDP program so many times, and sends what it redirects, `batch` frames at a time."""
    given = buffer(frame)
    sizes = (program.descriptor, 0, len(frame), 0)
    attributes = struct.pack(
        "4IQ8xI28xI4xI4x", *sizes, addressof(given), rounds, _LIVE_FRAMES, batch
    )
    bpf(Command.PROG_TEST_RUN, buffer(attributes))


def link(program: Program, ifindex: int, hook: Hook) -> int:
    """Attaches a program to a device's ingress, until the returned descriptor is closed."""
    attributes = struct.pack("4I", program.descriptor, ifindex, _ATTACH_TYPES[hook], 0)
    return bpf(Command.LINK_CREATE, attributes)
