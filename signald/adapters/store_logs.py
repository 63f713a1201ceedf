"""The store's tables of history and of events. docs/operations.md gives their format.

No service depends on them to run. So a row that is damaged, or of a later format, is left out.
"""

import contextlib
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping

from flowsig.nslp import codec
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.uni import Event, Revision
from signald.uni.event_log import Kept

FORMAT = 1
MAX_REVISIONS = 20
MAX_SERVICE_BYTES = 16 << 20
MAX_TENANT_BYTES = 256 << 20
_TENANT_SLACK = 8 << 20
"""A tenant's total is added up only after it has written this much more."""

SCHEMA = (
    "CREATE TABLE IF NOT EXISTS history (key BLOB NOT NULL, generation INTEGER NOT NULL, "
    "is_deletion INTEGER NOT NULL, tenant TEXT NOT NULL, format INTEGER NOT NULL, "
    "checksum INTEGER NOT NULL, revision BLOB NOT NULL, UNIQUE (key, generation, is_deletion))",
    "CREATE TABLE IF NOT EXISTS events (time INTEGER PRIMARY KEY, tenant TEXT, "
    "format INTEGER NOT NULL, checksum INTEGER NOT NULL, event BLOB NOT NULL)",
)
_TRIM = """
DELETE FROM history WHERE rowid IN (
    SELECT id FROM (
        SELECT rowid AS id, count() OVER later AS count, sum(length(revision)) OVER later AS size
        FROM history WHERE {column} = ? WINDOW later AS (ORDER BY {order})
    ) WHERE count > ? OR size > ?
)"""
_TRIM_SERVICE = _TRIM.format(column="key", order="generation DESC, is_deletion DESC")
_TRIM_TENANT = _TRIM.format(column="tenant", order="rowid DESC")


class Logs:
    """Writes within the caller's transaction, and keeps the history within its bounds."""

    def __init__(self) -> None:
        self._until_trim = Counter[str]()

    def archive(self, db: sqlite3.Connection, rows: Iterable[tuple[ServiceKey, Revision]]) -> None:
        for key, revision in rows:
            name, data = codec.encode(key), codec.encode(revision)
            row = name, revision.generation, revision.is_deletion, key.tenant, FORMAT
            db.execute(
                "INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?, ?)",
                (*row, zlib.crc32(data), data),
            )
            db.execute(_TRIM_SERVICE, (name, MAX_REVISIONS, MAX_SERVICE_BYTES))
            self._until_trim[key.tenant] -= len(data)
            if self._until_trim[key.tenant] < 0:
                self._until_trim[key.tenant] = _TENANT_SLACK
                db.execute(_TRIM_TENANT, (key.tenant, 2**62, MAX_TENANT_BYTES))


def erase_history(db: sqlite3.Connection, key: bytes) -> None:
    db.execute("DELETE FROM history WHERE key = ?", (key,))


def read_history(db: sqlite3.Connection, key: ServiceKey) -> list[Revision]:
    query = (
        "SELECT checksum, CAST(revision AS BLOB) FROM history WHERE key = ? AND format = ? "
        "ORDER BY generation, is_deletion"
    )
    rows = db.execute(query, (codec.encode(key), FORMAT))
    return [found for row in rows if (found := _decoded(Revision, *row))]


def write_events(db: sqlite3.Connection, events: Mapping[int, Kept | None]) -> None:
    for time, kept in events.items():
        if kept is None:
            db.execute("DELETE FROM events WHERE time = ?", (time,))
        else:
            data = codec.encode(kept.event)
            row = time, kept.tenant, FORMAT, zlib.crc32(data), data
            db.execute("INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)", row)


def read_events(db: sqlite3.Connection) -> list[Kept]:
    if not db.execute("PRAGMA table_info(events)").fetchall():
        return []
    query = (
        "SELECT tenant, checksum, CAST(event AS BLOB) FROM events WHERE format = ? ORDER BY time"
    )
    rows = ((tenant, _decoded(Event, *rest)) for tenant, *rest in db.execute(query, (FORMAT,)))
    return [Kept(event.time, tenant, event) for tenant, event in rows if event]


def _decoded(kind: type[codec.Value], checksum: int, data: bytes) -> codec.Value | None:
    with contextlib.suppress(codec.DecodeError):
        return codec.decode(kind, data) if zlib.crc32(data) == checksum else None
    return None
