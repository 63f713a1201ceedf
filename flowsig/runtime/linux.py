"""Wraps system calls that a Python built for old systems, such as conda-forge's, does not have."""

import os
import signal

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
"""These system calls have the same numbers on every architecture."""
_CLOSE_ON_EXEC = 1


def memfd_create(name: str) -> int:
    """Returns the descriptor of a new file in memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", "memfd_create", name.encode(), _CLOSE_ON_EXEC)


def pidfd_open(pid: int) -> int:
    """Returns a descriptor for a process, which stays valid even if its id is reused."""
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _call("pidfd_open", "syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(handle: int, number: int) -> None:
    """Sends a signal to the process of a descriptor from `pidfd_open`."""
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(handle, number)
    else:
        _call("pidfd_send_signal", "syscall", _PIDFD_SEND_SIGNAL, handle, number, 0, 0)


def _call(name: str, function: str, *arguments: int | bytes) -> int:
    import ctypes
    import errno

    found = getattr(ctypes.CDLL(None, use_errno=True), function, None)
    if found is None:
        raise OSError(errno.ENOSYS, f"neither this Python nor its C library has {name}")
    result: int = found(*(ctypes.c_long(e) if isinstance(e, int) else e for e in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
