"""Records which processes run: the supervisor's lock and the daemons' process ids."""

import contextlib
import fcntl
import json
import os
import select
import signal
from pathlib import Path

from flowsig.runtime import linux


def take_lock(run_dir: Path) -> int | None:
    """Returns a descriptor that holds the lock while it is open, or None if the lock is taken."""
    run_dir.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(run_dir / "sigmgr.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _start_time(pid: int) -> str | None:
    """Returns the boot id and start time, which tell a process from a later one with its id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if fields[0] in "ZX" else f"{boot}/{fields[19]}"


def write(run_dir: Path, pids: dict[str, int]) -> None:
    start_times = {str(pid): _start_time(pid) for pid in pids.values()}
    for name, content in (("births.json", start_times), ("pids.json", pids)):
        draft = run_dir / f".{name}"
        draft.write_text(json.dumps(content))
        draft.replace(run_dir / name)


def living(run_dir: Path) -> dict[str, int]:
    """Returns the ids of the recorded processes that still run, by name."""
    try:
        pids: dict[str, int] = json.loads((run_dir / "pids.json").read_text())
        start_times = json.loads((run_dir / "births.json").read_text())
    except (FileNotFoundError, ValueError):
        return {}
    return {
        name: pid
        for name, pid in pids.items()
        if (_start_time(pid) or "") == start_times.get(str(pid))
    }


def clear(run_dir: Path) -> None:
    for name in ("pids.json", "births.json"):
        (run_dir / name).unlink(missing_ok=True)


def end(pid: int, timeout: float) -> None:
    """Sends SIGTERM, and SIGKILL after `timeout` seconds. Returns when the process is gone."""
    with contextlib.suppress(ProcessLookupError):
        handle = linux.pidfd_open(pid)
        try:
            for number in (signal.SIGTERM, signal.SIGKILL):
                linux.pidfd_send_signal(handle, number)
                linux.pidfd_send_signal(handle, signal.SIGCONT)
                if select.select([handle], [], [], timeout)[0]:
                    return
        finally:
            os.close(handle)
