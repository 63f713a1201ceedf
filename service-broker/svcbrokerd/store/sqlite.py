"""The store of a domain with one broker."""

import asyncio
import contextlib
import fcntl
import logging
import os
import secrets
import sqlite3
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from flowsig.runtime.errors import StartError
from flowsig.runtime.sqlite_files import keep_private
from svcbrokerd.store import ABSENT, Change, Entry, StoreError, StoreRefused

FILE_NAME = "broker.db"
RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
# With these the commit record has not reached the log. After a failed sync it may have.
_DEFINITE = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_IOERR_WRITE,
)
_SCHEMA = """
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, revision INTEGER);
CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS revision;
UPDATE counter SET revision = revision + 1;
COMMIT;
"""


class Damaged(StartError):
    """The store's file is corrupt."""


class _Watcher:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.pending: dict[str, Entry | None] = {}
        self.has_news = asyncio.Event()


class SqliteStore:
    def __init__(self, folder: Path) -> None:
        """Opens every file now, while the daemon is still root."""
        self.me = secrets.token_hex(8)
        self._path = path = folder / FILE_NAME
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # No second broker can open it, so whatever another has begun here is abandoned.
        # SQLite's own lock would keep a backup out as well.
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            keep_private(path)
            self._db = db = sqlite3.connect(
                path, timeout=1, isolation_level=None, check_same_thread=False
            )
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA temp_store = MEMORY")
            db.executescript(_SCHEMA)
        except (sqlite3.Error, OSError) as error:
            os.close(self._lock)
            cause = "a broker is using it" if isinstance(error, BlockingIOError) else error
            raise StartError(f"cannot open the store {path}: {cause}") from None
        self._thread = ThreadPoolExecutor(1)
        self._watchers: set[_Watcher] = set()

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            is_definite = _code(error) in _DEFINITE or _code(error) & 0xFF in _DEFINITE
            kind = StoreRefused if is_definite else StoreError
            raise kind(f"cannot use the store {self._path}: {error}") from None

    def _get(self, key: str) -> Entry | None:
        query = "SELECT value, revision FROM entries WHERE key = ?"
        row = self._db.execute(query, (key.encode(),)).fetchone()
        return Entry(*row) if row else None

    async def get(self, key: str) -> Entry | None:
        return await self._run(lambda: self._get(key))

    def _items(self, prefix: str, with_values: bool = True) -> dict[str, Entry]:
        columns = "key, value, revision" if with_values else "key, x'', revision"
        query = f"SELECT {columns} FROM entries WHERE key >= ? AND key < ? ORDER BY key"
        bounds = prefix.encode(), prefix.encode() + b"\xff"
        rows = self._db.execute(query, bounds)
        return {key.decode(): Entry(value, revision) for key, value, revision in rows}

    async def items(self, prefix: str, *, with_values: bool = True) -> dict[str, Entry]:
        return await self._run(lambda: self._items(prefix, with_values))

    async def watch(self, prefix: str) -> AsyncGenerator[Change, None]:
        watcher, loop = _Watcher(prefix), asyncio.get_running_loop()

        def read() -> dict[str, Entry]:
            # What was committed up to here is part of what is read.
            loop.call_soon_threadsafe(watcher.pending.clear)
            return self._items(prefix)

        self._watchers.add(watcher)
        try:
            found = None
            while found is None:
                try:
                    found = await self._run(read)
                except (StoreError, StoreRefused) as error:
                    log.warning("the watch of the store cannot begin: %s", error)
                    await asyncio.sleep(RETRY_SECONDS)
            yield Change(dict(found), is_whole=True)
            del found
            while await watcher.has_news.wait():
                watcher.has_news.clear()
                entries, watcher.pending = watcher.pending, {}
                if entries:
                    yield Change(entries, is_whole=False)
        finally:
            self._watchers.remove(watcher)

    def _publish(self, entries: dict[str, Entry | None]) -> None:
        for watcher in self._watchers:
            for key, entry in entries.items():
                if key.startswith(watcher.prefix):
                    watcher.pending[key] = entry
                    watcher.has_news.set()

    async def commit(
        self, expected: Mapping[str, int], changes: Mapping[str, bytes | None]
    ) -> int | None:
        loop = asyncio.get_running_loop()
        return await self._run(lambda: self._commit(expected, changes, loop))

    def _commit(
        self,
        expected: Mapping[str, int],
        changes: Mapping[str, bytes | None],
        loop: asyncio.AbstractEventLoop,
    ) -> int | None:
        for key, wanted in expected.items():
            found = self._get(key)
            if (found.revision if found else ABSENT) != wanted:
                return None
        made: dict[str, Entry | None] = {}
        with self._db as db:
            db.execute("BEGIN")
            db.execute("UPDATE counter SET revision = revision + 1")
            revision: int = db.execute("SELECT revision FROM counter").fetchone()[0]
            for key, value in changes.items():
                if value is None:
                    if db.execute("DELETE FROM entries WHERE key = ?", (key.encode(),)).rowcount:
                        made[key] = None
                else:
                    db.execute(
                        "REPLACE INTO entries VALUES (?, ?, ?)", (key.encode(), value, revision)
                    )
                    made[key] = Entry(value, revision)
        # The thread publishes it, since the caller may have been cancelled meanwhile.
        if self._watchers:
            loop.call_soon_threadsafe(self._publish, made)
        return revision

    async def brokers(self) -> set[str]:
        return {self.me}

    async def keep_alive(self) -> None:
        pass

    async def close(self) -> None:
        self._thread.shutdown()
        # SQLite skips this when it cannot see its file any more, as without root it cannot.
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._db.close()
        os.close(self._lock)


def read(folder: Path) -> dict[str, bytes]:
    """Reads all values at one moment, also while a broker writes. It changes nothing."""
    path = folder.absolute() / FILE_NAME
    if not path.is_file():
        return {}
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise Damaged(f"the store {path} is damaged: {verdict}")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                return {}
            rows = db.execute("SELECT key, value FROM entries")
            return {key.decode(): value for key, value in rows}
    except sqlite3.Error as error:
        if _code(error) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise Damaged(f"the store {path} is damaged: {error}") from None
        is_locked = _code(error) == sqlite3.SQLITE_BUSY
        hint = "; a broker of an earlier release must be stopped first" * is_locked
        raise StartError(f"cannot read the store {path}: {error}{hint}") from None


def _code(error: sqlite3.Error) -> int:
    """Returns SQLite's extended result code, whose lowest byte is the kind of error."""
    return getattr(error, "sqlite_errorcode", 0)
