"""Loads programs, runs them on test frames, and attaches them by tcx (Linux 6.6 and later)."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import struct
from collections.abc import Sequence
from ctypes import addressof
from enum import IntEnum
from typing import Self

from flowsig.bpf import syscall
from flowsig.bpf.syscall import Command, bpf, buffer

_TCX_INGRESS = 46
_REPLACE, _BEFORE = 1 << 2, 1 << 3
_MAX_TCX_PROGRAMS = 64
_LICENCE = buffer(b"Dual MIT/GPL")
_LOG_BYTES = 16 << 20
_FUNCTION_TYPE = 3
_MAX_GROWTH = 16 << 10


class Hook(IntEnum):
    """The types of program, numbered as in linux/bpf.h."""

    TC = 3
    XDP = 6


class VerifierError(ValueError):
    """The kernel refused a program."""


class Program:
    """A descriptor of a loaded program. The kernel keeps the program while anything uses it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def load(
        cls, name: str, instructions: bytes, callbacks: Sequence[int] = (), kind: Hook = Hook.TC
    ) -> Program:
        """Loads linked instructions. Raises VerifierError with the end of the verifier's log."""
        code = buffer(instructions)
        head = struct.pack(
            "IIQQ", kind, len(instructions) // 8, addressof(code), addressof(_LICENCE)
        )
        tail = struct.pack("8x16s", syscall.object_name(name))
        if callbacks:
            starts = (0, *callbacks)
            functions = buffer(b"".join(struct.pack("II", at, _FUNCTION_TYPE) for at in starts))
            tail += struct.pack("8xIIQI", _types(), 8, addressof(functions), len(starts))
        # The verifier gives up with EAGAIN when a signal is pending.
        for _ in range(5):
            try:
                return cls(bpf(Command.PROG_LOAD, head + bytes(16) + tail))
            except OSError as error:
                if error.errno == errno.EPERM:
                    raise
                if error.errno != errno.EAGAIN:
                    break
        # A log slows the verifier down, so only a failure asks for one.
        log = buffer(_LOG_BYTES)
        try:
            logging = struct.pack("IIQ", 1, len(log), addressof(log))
            return cls(bpf(Command.PROG_LOAD, head + logging + tail))
        except OSError as error:
            last_words = "; ".join(log.value.decode(errors="replace").splitlines()[-3:])
            cause = last_words or error.strerror
            raise VerifierError(f"the kernel refused the program {name}: {cause}") from None

    @property
    def name(self) -> str:
        return syscall.information(self.descriptor, 80)[64:].rstrip(b"\0").decode()

    @property
    def number(self) -> int:
        return int.from_bytes(syscall.information(self.descriptor, 8)[4:], "little")

    @property
    def verified_steps(self) -> int:
        """How many instructions the verifier walked, of the million that it allows."""
        return int.from_bytes(syscall.information(self.descriptor, 220)[216:], "little")

    def run(self, frame: bytes) -> tuple[int, bytes]:
        """Runs it on one frame, and returns the verdict and the changed frame. Nothing is sent."""
        given, taken = buffer(frame), buffer(len(frame) + _MAX_GROWTH)
        pointers = (addressof(given), addressof(taken))
        attributes = buffer(
            struct.pack("4IQQ48x", self.descriptor, 0, len(frame), len(taken), *pointers)
        )
        bpf(Command.PROG_TEST_RUN, attributes)
        verdict, size = struct.unpack_from("4xi4xI", attributes)
        return verdict, taken.raw[:size]

    def time(self, frame: bytes, rounds: int) -> int:
        """Returns the mean nanoseconds of a run. Each round gets the frame that the last left."""
        given = buffer(frame)
        sizes = (self.descriptor, 0, len(frame), 0)
        attributes = buffer(struct.pack("4IQ8xI44x", *sizes, addressof(given), rounds))
        bpf(Command.PROG_TEST_RUN, attributes)
        return int(struct.unpack_from("I", attributes, 36)[0])

    def attach_first(self, ifindex: int) -> None:
        """Attaches it first on a device's ingress. It stays there when the process ends."""
        self._tcx(Command.PROG_ATTACH, ifindex, _BEFORE)

    def attach_in_place_of(self, ifindex: int, other: Program) -> None:
        self._tcx(Command.PROG_ATTACH, ifindex, _REPLACE, other.descriptor)

    def detach(self, ifindex: int) -> None:
        self._tcx(Command.PROG_DETACH, ifindex)

    def close(self) -> None:
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tcx(self, command: Command, ifindex: int, flags: int = 0, other: int = 0) -> None:
        bpf(command, struct.pack("5I", ifindex, self.descriptor, _TCX_INGRESS, flags, other))


@functools.cache
def _types() -> int:
    """Loads the least BTF with which the kernel takes callbacks: one `static int f()`."""
    names = b"\0int\0f\0"
    integer = struct.pack("4I", 1, 1 << 24, 4, 32)
    prototype, function = struct.pack("3I", 0, 13 << 24, 1), struct.pack("3I", 5, 12 << 24, 2)
    types = integer + prototype + function
    header = struct.pack("HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    whole = header + types + names
    kept = buffer(whole)
    return bpf(Command.BTF_LOAD, struct.pack("QQI", addressof(kept), 0, len(whole)))


def _attached_ids(ifindex: int) -> tuple[int, ...]:
    ids = buffer(4 * _MAX_TCX_PROGRAMS)
    query = struct.pack("4IQI36x", ifindex, _TCX_INGRESS, 0, 0, addressof(ids), _MAX_TCX_PROGRAMS)
    attributes = buffer(query)
    bpf(Command.PROG_QUERY, attributes)
    (count,) = struct.unpack_from("I", attributes, 24)
    return struct.unpack_from(f"{count}I", ids)


def by_number(number: int) -> Program:
    """Opens the program that has this id in the kernel."""
    return Program(bpf(Command.PROG_GET_FD_BY_ID, struct.pack("I", number)))


def has_tcx() -> bool:
    """Whether the kernel has the tcx hook."""
    loopback = 1
    try:
        _attached_ids(loopback)
    except OSError:
        return False
    return True


def attached(ifindex: int, name: str) -> Program | None:
    """Finds the program of that name on a device's tcx ingress."""
    for number in _attached_ids(ifindex):
        with contextlib.suppress(FileNotFoundError):
            program = by_number(number)
            if program.name == name:
                return program
            program.close()
    return None
