"""Says on standard error what a long command is doing."""

import contextlib
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Self, TypeVar

from flowsig.runtime.terminal import Terminal

T = TypeVar("T")

FIRST_AFTER = 1.0
_ON_TERMINAL_EVERY, _IN_LOG_EVERY = 0.2, 5.0


class Progress:
    """Is silent for a second. Then a terminal gets one line that is kept up.

    With `in_logs`, a pipe or a file gets a line every few seconds too.
    """

    def __init__(self, command: str, *, doing: str = "", in_logs: bool = False) -> None:
        self._command, self._doing, self._in_logs = command, doing, in_logs
        self._out = Terminal(sys.stderr)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        if self._in_logs or self._out.can_redraw:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        self._out.status("")

    def begin(self, doing: str) -> None:
        self._doing = doing

    def counted(self, verb: str, work: Collection[tuple[str, T]]) -> Iterator[tuple[str, T]]:
        """Yields each name and its item, as the one that is being worked on."""
        for count, (name, item) in enumerate(work, 1):
            self.begin(f"{verb} {count} of {len(work)}: {name}")
            yield name, item

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Takes the line away while the block prints."""
        with self._lock:
            self._out.status("")
            yield

    def _show(self) -> None:
        pause = FIRST_AFTER
        while not self._ended.wait(pause):
            with self._lock:
                line = f"{self._command}: {self._doing}"
                if self._out.can_redraw:
                    self._out.status(line)
                else:
                    self._out.lines(line)
            pause = _ON_TERMINAL_EVERY if self._out.can_redraw else _IN_LOG_EVERY
