"""What keepalived and BIRD have in common: a folder with their files, and a life of their own."""

import contextlib
import os
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flowsig.pipeline.errors import Refusal
from flowstream.host import commands

GIVEN_UP = 0
"""The priority with which a replica drops an address or a route at once."""

_WAIT_SECONDS, _POLL_SECONDS = 3.0, 0.005
_CAPABILITIES = "CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE CAP_SYS_NICE CAP_KILL"


class Speaker(ABC):
    """A routing program of the platform's, which an earlier flowstream may have started.

    Each thing that it offers to routers has a name, and a file of that name with its priority.
    """

    program: str
    package: str
    processes: tuple[str, ...] = ("main",)

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir.absolute() / self.program
        self._file = self._folder / f"{self.program}.conf"

    @abstractmethod
    def set_priority(self, name: str, priority: int) -> None:
        """Takes effect at once. It is safe to call beside the other methods."""

    def knows(self, name: str) -> bool:
        return (self._folder / name).exists()

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def stop(self) -> None:
        """Ends it. It takes back what it has offered first."""
        for process in self.processes:
            self._signal(signal.SIGTERM, process)
            _wait_for(partial(self._has_ended, process))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, text: str, options: Sequence[str], is_ready: Callable[[], object]) -> None:
        """Starts it or reloads it, if need be, and waits until a new one `is_ready`."""
        if not (self._file.exists() and self._file.read_text() == text):
            self._write(self._file.name, text)
            self._reload()
        if self._pid():
            return
        program = shutil.which(self.program) or shutil.which(self.program, path="/usr/sbin")
        if program is None:
            raise Refusal(f"there is no `{self.program}`; install {self.package}")
        for each in self.processes:
            self._pid_file(each).unlink(missing_ok=True)
        properties = (f"CapabilityBoundingSet={_CAPABILITIES}", f"ReadWritePaths={self._folder}")
        commands.start_daemon((program, *options), f"Flowsig's {self.program}", properties)
        if not _wait_for(is_ready):
            raise Refusal(f"{self.program} ended at its start; the system's log has the cause")

    def _reload(self) -> None:
        self._signal(signal.SIGHUP)

    def _write(self, name: str, text: str) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f"{name}.draft"
        draft.touch(mode=0o600)
        draft.write_text(text)
        draft.replace(self._folder / name)

    def _signal(self, number: int, process: str = "main") -> None:
        if pid := self._pid(process):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _has_ended(self, process: str) -> bool:
        return not self._pid(process)

    def _pid_file(self, process: str = "main") -> Path:
        return self._folder / f"{process}.pid"

    def _pid(self, process: str = "main") -> int:
        """Returns 0 unless the process lives, and is this platform's."""
        with contextlib.suppress(OSError, ValueError):
            pid = int(self._pid_file(process).read_text())
            if bytes(self._file) in Path(f"/proc/{pid}/cmdline").read_bytes():
                return pid
        return 0


def _wait_for(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
