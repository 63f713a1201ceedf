"""Writes changed records to disk in the background.

The head's decision is not written here: `head.coordinator` writes that, and waits for it.
"""

from collections.abc import Callable

from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Saved
from signald.protocol.core.state import NEVER, Phase, Service
from signald.protocol.core.table import ServiceTable


class Persistence:
    """Keeps the disk in step with the records, and knows whether the disk works."""

    def __init__(self, env: Environment, table: ServiceTable) -> None:
        self._env, self._table = env, table
        self.error = ""
        """Why the last write failed, or ""."""
        self._writes = 0
        self._watchers: list[Callable[[str], None]] = []

    def save(self, service: Service) -> None:
        """Starts to write the record if it has changed. A failing disk is tried only on retries."""
        record, disk = service.record, service.disk
        if record is disk.saved or record is disk.saving or service.phase is Phase.WRITING:
            return
        if self.error and service.timers.retry_at < NEVER and not disk.urgent:
            return

        def written(cause: str) -> None:
            self._writes -= 1
            self.error = cause
            if disk.saving is record:
                self._table.post(service, Saved(record, cause))
            if not self._writes:
                watchers, self._watchers = self._watchers, []
                for watcher in watchers:
                    watcher(cause)

        self._writes += 1
        disk.saving = record
        self._env.write(record, written, urgent=disk.urgent)
        disk.urgent = False

    def when_saved(self, done: Callable[[str], None]) -> None:
        """Calls back once the writes under way have ended, with the cause if they failed."""
        if self._writes:
            self._watchers.append(done)
        else:
            done(self.error)


def take_saved(_: object, service: Service, event: Saved) -> None:
    """Notes that a write has ended, unless the head has put a later decision on disk meanwhile."""
    service.disk.saving = None
    if not event.cause and service.disk.saved is not service.record:
        service.disk.saved = event.record
