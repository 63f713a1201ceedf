"""Namespaces, mounts and the processes in them."""

import ctypes
import os
import re
import select
import signal
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowlab.record import LabError
from flowsig.runtime import linux

NAMESPACES = Path("/run/netns")
_CLONE_NEWNET = 0x40000000
_MNT_DETACH = 2
_KILL_ROUNDS = 20
_EXIT_TIME_MS = 1000

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        raise LabError(f"cannot {what}: {os.strerror(ctypes.get_errno())}")


@contextmanager
def inside(namespace: str) -> Iterator[None]:
    """Moves this thread, and so the programs that it starts, into a network namespace."""
    with open("/proc/thread-self/ns/net") as home, open(NAMESPACES / namespace) as there:
        try:
            _check(_libc.setns(there.fileno(), _CLONE_NEWNET), f"enter {namespace}")
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET), f"leave {namespace}")


def ip(commands: Iterable[str], *, check: bool = True) -> None:
    """Runs `ip` commands in one batch. With `check`, the first failure raises LabError."""
    lines = list(commands)
    options = ["-batch", "-"] if check else ["-force", "-batch", "-"]
    done = subprocess.run(
        ["ip", *options], input="\n".join(lines) + "\n", capture_output=True, text=True
    )
    if check and done.returncode:
        cause, _, line = done.stderr.strip().partition("Command failed -:")
        command = lines[int(line) - 1] if line.isdigit() else "-batch"
        raise LabError(f"`ip {command}` failed: {cause.strip()}")


def set_sysctls(values: dict[str, int]) -> None:
    """Sets keys below /proc/sys/net. It skips those whose kernel module is not loaded."""
    for key, value in values.items():
        with suppress(FileNotFoundError):
            Path("/proc/sys/net", key).write_text(str(value))


def delete_namespaces(namespaces: Iterable[str]) -> None:
    if present := [each for each in namespaces if (NAMESPACES / each).exists()]:
        ip(f"netns delete {each}" for each in present)


def mount_bpffs(path: Path) -> None:
    path.mkdir(parents=True)
    _check(_libc.mount(b"flowlab", bytes(path), b"bpf", 0, b"mode=0700"), f"mount bpffs on {path}")


def unmount_below(folder: Path) -> None:
    prefix = bytes(folder.resolve()) + b"/"
    for line in reversed(Path("/proc/self/mounts").read_bytes().splitlines()):
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split()[1])
        if point.startswith(prefix):
            _libc.umount2(point, _MNT_DETACH)  # if this fails, so does removing the folder


def _identity(path: Path | str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def runs_in(pid: int, namespace: str) -> bool:
    found = _identity(f"/proc/{pid}/ns/net")
    return found is not None and found == _identity(NAMESPACES / namespace)


def end_processes(namespaces: Iterable[str]) -> None:
    """Kills all processes in the namespaces. It repeats that, as one may restart another."""
    targets = {_identity(NAMESPACES / each) for each in namespaces} - {None}
    for attempt in range(_KILL_ROUNDS):
        others = (int(each) for each in os.listdir("/proc") if each.isdigit())
        pids = [
            pid
            for pid in others
            if pid != os.getpid() and _identity(f"/proc/{pid}/ns/net") in targets
        ]
        if not pids:
            return
        for start in range(0, len(pids), 256):
            _kill(pids[start : start + 256], targets, is_first=not attempt)
    raise LabError(f"these processes do not end: {' '.join(map(str, pids))}")


def _kill(pids: list[int], targets: set[tuple[int, int] | None], *, is_first: bool) -> None:
    handles = []
    for pid in pids:
        with suppress(ProcessLookupError, FileNotFoundError):
            handle = linux.pidfd_open(pid)
            if _identity(f"/proc/{pid}/ns/net") not in targets:  # the number is another's by now
                os.close(handle)
                continue
            handles.append(handle)
            # wireguard-go has a socket outside the lab's folders, and gets the chance to remove it.
            is_asked = is_first and Path(f"/proc/{pid}/comm").read_bytes() == b"wireguard-go\n"
            linux.pidfd_send_signal(handle, signal.SIGTERM if is_asked else signal.SIGKILL)
    for handle in handles:
        exited = select.poll()
        exited.register(handle, select.POLLIN)
        exited.poll(_EXIT_TIME_MS)
        os.close(handle)
