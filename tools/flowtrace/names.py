"""Reverse look-ups that cannot hold a trace up for long."""

import contextlib
import socket
import threading
import time

_TIMEOUT = 2.0
"""The seconds that all look-ups together may take."""


class Names:
    def __init__(self) -> None:
        self._found: dict[str, str] = {}
        self._lookups: dict[str, threading.Thread] = {}
        self._time_left = _TIMEOUT

    def start(self, address: str) -> None:
        if address not in self._lookups:
            lookup = threading.Thread(target=self._look_up, args=(address,), daemon=True)
            self._lookups[address] = lookup
            lookup.start()

    def _look_up(self, address: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            self._found[address] = socket.getnameinfo((address, 0), socket.NI_NAMEREQD)[0]

    def of(self, address: str) -> str | None:
        self.start(address)
        began = time.monotonic()
        self._lookups[address].join(max(self._time_left, 0))
        self._time_left -= time.monotonic() - began
        return self._found.get(address)
