"""Runs tenants' slow work, such as compiling, in threads outside a daemon's event loop."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_SWITCH_INTERVAL = 0.0002
"""The loop waits this long for the GIL after each system call. Python's default is 5 ms."""


class Background:
    """Gives each tenant with work one thread, so that no tenant waits for another's work.

    The threads do not keep the process from ending.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Callable[[], None]]] = {}
        self._default_interval = sys.getswitchinterval()

    def submit(self, tenant: str, work: Callable[[], T]) -> Future[T]:
        """Queues `work` behind the tenant's earlier work."""
        future: Future[T] = Future()
        with self._lock:
            if tenant not in self._queues:
                sys.setswitchinterval(_SWITCH_INTERVAL)
                threading.Thread(target=self._serve, args=(tenant,), daemon=True).start()
            self._queues.setdefault(tenant, deque()).append(partial(_run, work, future))
        return future

    def _serve(self, tenant: str) -> None:
        while job := self._next(tenant):
            job()

    def _next(self, tenant: str) -> Callable[[], None] | None:
        with self._lock:
            if self._queues[tenant]:
                return self._queues[tenant].popleft()
            del self._queues[tenant]
            if not self._queues:
                sys.setswitchinterval(self._default_interval)
            return None


def _run(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
