"""Writes to the store on a thread of its own, many changes to one transaction."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable

from msgspec import Struct, field

from flowsig.nslp import codec
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.nni import Record
from flowsig.nslp.uni import Reply, Revision
from signald.adapters.store import Store, row_of
from signald.protocol.core.bounded import MAX_KEPT
from signald.uni.event_log import Kept

# A write that is not urgent waits this long, so that a Prepare and its Decision become one write.
BATCH_SECONDS = 0.05

log = logging.getLogger(__name__)


class _Batch(Struct):
    records: dict[ServiceKey, Record | None] = field(default_factory=dict)
    outcomes: list[tuple[str, Reply]] = field(default_factory=list)
    sets: dict[str, bytes | None] = field(default_factory=dict)
    revisions: list[tuple[ServiceKey, Revision]] = field(default_factory=list)
    events: dict[int, Kept | None] = field(default_factory=dict)
    callbacks: list[Callable[[str], None]] = field(default_factory=list)
    urgent: bool = False


class StoreWriter:
    """Collects changes into a batch, and commits one batch at a time (group commit)."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._batch: _Batch | None = None
        self._timer: asyncio.Handle | None = None
        self._is_writing = False
        self._last_cause = ""
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="store", daemon=True)
        self._thread.start()

    def write(self, record: Record, done: Callable[[str], None], *, urgent: bool) -> None:
        batch = self._open_batch(urgent=urgent)
        batch.records[record.key] = record
        batch.callbacks.append(done)

    def write_set(self, digest: str, content: bytes | None, done: Callable[[str], None]) -> None:
        batch = self._open_batch(urgent=content is not None)
        batch.sets[digest] = content
        batch.callbacks.append(done)

    def remember(self, tenant: str, reply: Reply) -> None:
        self._open_batch(urgent=False).outcomes.append((tenant, reply))

    def erase(self, key: ServiceKey) -> None:
        self._open_batch(urgent=False).records[key] = None

    def archive(self, key: ServiceKey, revision: Revision) -> None:
        self._open_batch(urgent=False).revisions.append((key, revision))

    def write_event(self, time: int, kept: Kept | None) -> None:
        self._open_batch(urgent=False).events[time] = kept

    def read_history(self, key: ServiceKey, done: Callable[[list[Revision] | str], None]) -> None:
        def read() -> None:
            self._loop.call_soon_threadsafe(done, self._store.history(key))

        if self._batch and any(each == key for each, _ in self._batch.revisions):
            self._open_batch(urgent=True).callbacks.append(lambda _: self._queue.put(read))
        else:
            self._queue.put(read)

    def close(self) -> None:
        """Writes what is left, and waits until it is on disk."""
        self._is_writing = False
        self._flush()
        self._queue.put(None)
        self._thread.join()
        self._store.close()

    def _open_batch(self, *, urgent: bool) -> _Batch:
        if self._batch is None:
            self._batch = _Batch()
            if not urgent:
                self._timer = self._loop.call_later(BATCH_SECONDS, self._flush_late)
        if urgent and not self._batch.urgent:
            self._batch.urgent = True
            self._loop.call_soon(self._flush)
        return self._batch

    def _flush_late(self) -> None:
        if self._batch is not None:
            self._batch.urgent = True
            self._flush()

    def _flush(self) -> None:
        batch = self._batch
        if batch is None or self._is_writing:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._batch, self._timer, self._is_writing = None, None, True
        records = {
            codec.encode(key): None if record is None else row_of(record)
            for key, record in batch.records.items()
        }
        outcomes = [(tenant, codec.encode(reply)) for tenant, reply in batch.outcomes]

        def commit() -> None:
            cause = self._store.commit(
                records, outcomes, MAX_KEPT, batch.sets, batch.revisions, batch.events
            )
            self._loop.call_soon_threadsafe(self._written, batch, cause)

        self._queue.put(commit)

    def _work(self) -> None:
        while (job := self._queue.get()) is not None:
            job()

    def _written(self, batch: _Batch, cause: str) -> None:
        self._is_writing = False
        if cause != self._last_cause:
            self._last_cause = cause
            log.error("%s", cause or "the store can be written again")
        if self._batch is not None and self._batch.urgent:
            self._flush()
        for done in batch.callbacks:
            done(cause)
