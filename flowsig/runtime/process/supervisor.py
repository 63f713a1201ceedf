"""Runs the daemons as its children, and starts again any that dies."""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flowsig.runtime import logs, privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.process import pidfile
from flowsig.runtime.settings import Settings

READY = "ready"
START_SECONDS = 120.0
STOP_SECONDS = 5.0
MAX_PAUSE = 10.0
STEADY_AFTER = 5.0

log = logging.getLogger(__name__)


class DaemonGroup(NamedTuple):
    """The daemons that one supervisor runs."""

    name: str
    """Messages call the group by this name."""
    supervisor: str
    """The supervisor's name in pids.json."""
    modules: dict[str, str]
    """Maps each daemon's name to the module that is run."""
    unprivileged: tuple[str, ...]
    read: Callable[[Path | None], Settings]
    files: Callable[[Settings, bool], Collection[Path | None]]
    """Lists the files that unprivileged daemons may have opened: to write if true, else to read."""


def spawn(
    module: str, settings: Settings, *arguments: str, **descriptors: int
) -> subprocess.Popen[bytes]:
    """Starts a module as a daemon. Each descriptor is passed on as `--NAME-fd`."""
    # -P: the working directory is no place to look for the code of a privileged daemon.
    command = [sys.executable, "-P", "-m", module, "-c", str(settings.path), *arguments]
    command += (f"--{purpose}-fd={number}" for purpose, number in descriptors.items())
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=list(descriptors.values()),
        cwd="/",
        # Ctrl-C is for the supervisor, which stops the daemons in order.
        process_group=0 if descriptors else None,
    )


@dataclass
class _Child:
    name: str
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    pause: float = 0.0
    due_at: float = 0.0


class Supervisor:
    """Starts a group's daemons, and restarts them with a growing pause if they keep failing."""

    def __init__(self, group: DaemonGroup, settings: Settings) -> None:
        self._group = group
        self._settings = self._reloaded = settings
        self._children = [_Child(name) for name in group.modules]
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def run(self, when_ready: Callable[[], None]) -> None:
        run_dir = self._settings.sigmgr.run_dir
        # Daemons that outlived their supervisor hold the ports.
        for pid in pidfile.living(run_dir).values():
            pidfile.end(pid, STOP_SECONDS)
        try:
            self._await_ready({self._start(child): child for child in self._children})
            when_ready()
            while self._watch():
                pass
        finally:
            for child in self._children:
                if child.process is not None and child.process.poll() is None:
                    pidfile.end(child.process.pid, STOP_SECONDS)
                    child.process.wait()
            pidfile.clear(run_dir)

    def _start(self, child: _Child) -> int:
        """Returns the pipe on which the daemon says that it is ready, or why not."""
        ours, theirs = os.pipe()
        module = self._group.modules[child.name]
        if child.name in self._group.unprivileged:
            own_end, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            threading.Thread(
                target=privileges.serve_files, args=(own_end, self._may_open), daemon=True
            ).start()
            with child_end:
                child.process = spawn(
                    module, self._settings, ready=theirs, keeper=child_end.fileno()
                )
        else:
            child.process = spawn(module, self._settings, ready=theirs)
        child.started_at = time.monotonic()
        os.close(theirs)
        pids = {each.name: each.process.pid for each in self._children if each.process}
        pidfile.write(self._settings.sigmgr.run_dir, {self._group.supervisor: os.getpid(), **pids})
        return ours

    def _may_open(self, path: Path, for_writing: bool) -> bool:
        versions = (self._settings, self._reloaded)
        return any(path in self._group.files(each, for_writing) for each in versions)

    def _reload(self) -> None:
        try:
            self._reloaded = self._group.read(self._settings.path)
            logs.start(self._reloaded.sigmgr.log, self._reloaded.sigmgr.log_level)
        except StartError as error:
            log.error("the configuration stays as it was: %s", error)
            return
        for child in self._children:
            if child.process is not None:
                child.process.send_signal(signal.SIGHUP)

    def _await_ready(self, pipes: dict[int, _Child]) -> None:
        deadline = time.monotonic() + START_SECONDS
        try:
            while pipes:
                readable = select.select(list(pipes), [], [], max(deadline - time.monotonic(), 0))[
                    0
                ]
                if not readable:
                    names = " and ".join(child.name for child in pipes.values())
                    raise StartError(f"{names} did not get ready within {START_SECONDS:g} s")
                for pipe in readable:
                    name = pipes.pop(pipe).name
                    with os.fdopen(pipe, errors="replace") as file:
                        word = file.read()
                    if word != READY:
                        silent = f"it ended without a word; see {self._settings.sigmgr.log}"
                        raise StartError(f"{name}: {word or silent}")
        finally:
            for pipe in pipes:
                os.close(pipe)

    def _watch(self) -> bool:
        """Restarts what has died, and waits for a signal. Returns False if it is time to stop."""
        now = time.monotonic()
        for child in self._children:
            if child.process is not None and (status := child.process.poll()) is not None:
                has_failed_at_once = status >= 0 and now - child.started_at < STEADY_AFTER
                child.pause = min(2 * child.pause + 0.1, MAX_PAUSE) if has_failed_at_once else 0
                child.process, child.due_at = None, now + child.pause
                log.error("%s ended with status %d, and is started again", child.name, status)
            if child.process is None and child.due_at <= now:
                os.close(self._start(child))
        waits = [child.due_at - now for child in self._children if child.process is None]
        if not select.select([self._signals], [], [], min(waits, default=None))[0]:
            return True
        received = set(os.read(self._signals, 256))
        if signal.SIGHUP in received:
            self._reload()
        return not received & {signal.SIGTERM, signal.SIGINT}
