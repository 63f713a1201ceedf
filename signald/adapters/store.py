"""The SQLite file with a platform's records. docs/operations.md gives its format."""

import contextlib
import logging
import secrets
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from flowsig.fpr.sets import digest_of
from flowsig.nslp import codec
from flowsig.nslp.model import ServiceKey
from flowsig.nslp.nni import Record
from flowsig.nslp.uni import Reply, Revision
from flowsig.runtime.errors import StartError
from flowsig.runtime.sqlite_files import keep_private, put_aside
from signald.adapters import store_logs
from signald.uni.event_log import Kept

FORMAT = 2
APPLICATION_ID = 0x466C5367
FILE_NAME = "signald.db"

_SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE store (platform TEXT NOT NULL, epoch INTEGER NOT NULL, is_copy INTEGER NOT NULL)",
    "CREATE TABLE services (key BLOB PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE outcomes (serial INTEGER PRIMARY KEY, tenant TEXT NOT NULL, reply BLOB NOT NULL)",
)
_CHECKSUMS = (
    f"PRAGMA user_version = {FORMAT}",
    "ALTER TABLE services ADD checksum INTEGER",
    "ALTER TABLE services ADD second_copy BLOB",
    "ALTER TABLE outcomes ADD checksum INTEGER",
)
"""These statements upgrade format 1, which is the schema above, to format 2."""
_SETS = "CREATE TABLE IF NOT EXISTS sets (digest TEXT PRIMARY KEY, content BLOB NOT NULL)"
"""It is made for the first large set. Each content starts with the number of its own format."""

log = logging.getLogger(__name__)


class Damaged(Exception):
    """The file is no longer a sound store."""


class Row(NamedTuple):
    """An encoded record, ready to be stored."""

    record: bytes
    is_only_copy: bool
    """No other platform could give it back, so the store keeps a second copy."""


class Contents(NamedTuple):
    """All that a store holds."""

    epoch: int
    records: list[Record]
    outcomes: list[tuple[str, Reply]]
    damaged: tuple[ServiceKey, ...] = ()
    """The services whose records fail their checksums."""
    mended: tuple[Record, ...] = ()
    """The records that were read from their second copies."""
    doubtful: tuple[Record, ...] = ()
    """What can still be read of the damaged records. It serves only to block their traffic."""
    sets: Mapping[str, bytes] = {}
    """The large parts of sets, by digest."""
    events: Sequence[Kept] = ()


class Store:
    """A platform's store.

    The daemon opens it, and then only `StoreWriter`'s thread writes to it.
    """

    def __init__(self, folder: Path, platform: str) -> None:
        self.path = folder / FILE_NAME
        self._platform = platform
        self._db: sqlite3.Connection | None = None
        self._logs = store_logs.Logs()
        self.error = ""
        """Why the store could be opened only for reading, or ""."""

    def open(self, scratch: Path) -> Contents:
        """Opens or creates the store, and returns its contents.

        A damaged file is put aside, and a new store begins a new epoch. One that cannot be written
        is read all the same, from a copy in `scratch`.
        """
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                return self._open()
            except Damaged as error:
                self.close()
                aside = put_aside(self.path, "damaged")
                log.error(
                    "%s is damaged (%s) and is kept as %s; run `sigmgr recover`",
                    *(self.path, error, aside.name),
                )
                return self._open()
        except (sqlite3.Error, OSError) as error:
            self.close()
            self.error = (
                f"cannot write the store {self.path}: {getattr(error, 'strerror', error)}; "
                "once it can be written, run `sigmgr restart`"
            )
        try:
            contents = self.read_copy(scratch)
        except (sqlite3.Error, OSError) as error:
            raise StartError(f"cannot open the store {self.path}: {error}") from None
        log.error("%s", self.error)
        return contents

    def _open(self) -> Contents:
        # SQLite would open it for reading, and tell only at the first write.
        keep_private(self.path)
        self._db = db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        found = read(db, self.path, self._platform)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        # A record that is replaced must not stay in the file: it may hold a password.
        db.execute("PRAGMA secure_delete = ON")
        db.execute("BEGIN IMMEDIATE")
        if found is None:
            contents = Contents(_new_epoch(), [], [])
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO store VALUES (?, ?, 0)", (self._platform, contents.epoch))
        else:
            contents = self._with_epoch(db, found)
            if contents.epoch != found.epoch:
                db.execute("UPDATE store SET epoch = ?, is_copy = 0", (contents.epoch,))
        is_old = not _has_checksums(db)
        if is_old:
            for statement in _CHECKSUMS:
                db.execute(statement)
            db.create_function("crc32", 1, zlib.crc32)
            db.execute("UPDATE outcomes SET checksum = crc32(reply)")
        for statement in store_logs.SCHEMA:
            db.execute(statement)
        changed = (e for e in contents.records if is_old or e.unverified or e in contents.mended)
        self._put(db, {codec.encode(each.key): row_of(each) for each in changed})
        db.execute("COMMIT")
        return contents

    def read_copy(self, scratch: Path) -> Contents:
        """Reads the store without writing to it.

        It works on a copy in `scratch`, since SQLite reads a write-ahead log only where it can
        write beside it.
        """
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            copy = Path(folder, FILE_NAME)
            for ending in ("", "-wal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(f"{self.path}{ending}", f"{copy}{ending}")
            with contextlib.closing(sqlite3.connect(copy)) as db:
                try:
                    if found := read(db, self.path, self._platform):
                        return self._with_epoch(db, found)
                except Damaged as error:
                    log.error("%s is damaged (%s); run `sigmgr recover`", self.path, error)
        return Contents(_new_epoch(), [], [])

    def _with_epoch(self, db: sqlite3.Connection, found: Contents) -> Contents:
        """Begins a new epoch if the head may have forgotten a decision, as a backup may have."""
        if not db.execute("SELECT is_copy FROM store").fetchone()[0]:
            has_forgotten = any(each.head == self._platform for each in found.damaged)
            return found._replace(epoch=_new_epoch()) if has_forgotten else found
        log.warning("the store comes from a backup; run `sigmgr recover`")
        records = [
            replace(each, unverified=True) if each.coordinator == self._platform else each
            for each in found.records
        ]
        return found._replace(epoch=_new_epoch(), records=records)

    def commit(
        self,
        records: dict[bytes, Row | None],
        outcomes: list[tuple[str, bytes]],
        keep: int,
        sets: Mapping[str, bytes | None] = {},
        revisions: Sequence[tuple[ServiceKey, Revision]] = (),
        events: Mapping[int, Kept | None] = {},
    ) -> str:
        """Writes one transaction through to the disk, and returns the cause if that fails."""
        if (db := self._db) is None:
            return self.error
        try:
            db.execute("BEGIN IMMEDIATE")
            self._logs.archive(db, revisions)
            store_logs.write_events(db, events)
            self._put(db, records)
            for digest, content in sets.items():
                db.execute(_SETS)
                db.execute("DELETE FROM sets WHERE digest = ?", (digest,))
                if content is not None:
                    db.execute("INSERT INTO sets VALUES (?, ?)", (digest, content))
            if outcomes:
                rows = ((tenant, reply, zlib.crc32(reply)) for tenant, reply in outcomes)
                db.executemany("INSERT INTO outcomes VALUES (NULL, ?, ?, ?)", rows)
                db.execute("DELETE FROM outcomes WHERE serial <= last_insert_rowid() - ?", (keep,))
            db.execute("COMMIT")
        except sqlite3.Error as error:
            with contextlib.suppress(sqlite3.Error):
                db.execute("ROLLBACK")
            return f"cannot write the store {self.path}: {error}"
        return ""

    def history(self, key: ServiceKey) -> list[Revision] | str:
        """Returns a service's archived revisions, oldest first, or the cause of a failure."""
        try:
            return store_logs.read_history(self._db, key) if self._db else self.error
        except sqlite3.Error as error:
            return f"cannot read the store {self.path}: {error}"

    def _put(self, db: sqlite3.Connection, records: dict[bytes, Row | None]) -> None:
        for key, row in records.items():
            if row is None:
                db.execute("DELETE FROM services WHERE key = ?", (key,))
                store_logs.erase_history(db, key)
            else:
                second_copy = zlib.compress(row.record, 1) if row.is_only_copy else None
                db.execute(
                    "INSERT INTO services VALUES (?1, ?2, ?3, ?4) "
                    "ON CONFLICT DO UPDATE SET record = ?2, checksum = ?3, second_copy = ?4",
                    (key, row.record, zlib.crc32(row.record), second_copy),
                )

    def close(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            # SQLite skips this when it cannot see its file any more, as without root it cannot.
            with contextlib.suppress(sqlite3.Error):
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.close()


def row_of(record: Record) -> Row:
    current = record.current
    return Row(codec.encode(record), current is not None and len(current.fpr.fpros) == 1)


def _new_epoch() -> int:
    return secrets.randbits(62) + 1


def _has_checksums(db: sqlite3.Connection) -> bool:
    """Looks at the table itself, since a flipped bit in the format must not turn checksums off."""
    return len(db.execute("PRAGMA table_info(services)").fetchall()) > 2


def read(db: sqlite3.Connection, path: Path, platform: str) -> Contents | None:
    """Checks a store and returns its contents, or None for an empty file. It may raise Damaged."""
    try:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            if db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                return None
            raise StartError(f"{path} is a database, but no store of Flowsig's")
        if version > FORMAT:
            raise StartError(f"{path} has format {version}; this Flowsig reads up to {FORMAT}")
        verdict = db.execute("PRAGMA quick_check(1)").fetchone()[0]
        if verdict != "ok":
            raise Damaged(verdict)
        owner, epoch = db.execute("SELECT platform, epoch FROM store").fetchone()
        if owner != platform:
            raise StartError(f"{path} is the store of {owner}, but platform-id is {platform}")
        return _read_rows(db, path, epoch)
    except (codec.DecodeError, TypeError, UnicodeError) as error:
        raise Damaged(str(error)) from None
    except sqlite3.DatabaseError as error:
        damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in damage:
            raise Damaged(str(error)) from None
        raise


def _read_rows(db: sqlite3.Connection, path: Path, epoch: int) -> Contents:
    db.create_function("crc32", 1, zlib.crc32)
    is_sound, copy = (
        ("checksum IS crc32({})", "second_copy") if _has_checksums(db) else ("1", "NULL")
    )
    records, damaged, mended, doubtful = [], [], [], []
    query = f"SELECT key, record, {is_sound.format('record')}, {copy} FROM services ORDER BY rowid"
    for key, record, is_whole, packed in db.execute(query):
        if is_whole:
            records.append(codec.decode(Record, record))
            continue
        try:
            # The compressed form has a checksum of its own.
            mended.append(codec.decode(Record, zlib.decompress(packed or b"")))
            records.append(mended[-1])
            log.warning(
                "%s: the record of %s is damaged; its second copy is used", path, mended[-1].key
            )
        except zlib.error:
            damaged.append(codec.decode(ServiceKey, key))
            log.error("%s: the record of %s is damaged, and is not used", path, damaged[-1])
            with contextlib.suppress(codec.DecodeError):
                doubtful.append(codec.decode(Record, record))
    query = f"SELECT tenant, reply FROM outcomes WHERE {is_sound.format('reply')} ORDER BY serial"
    outcomes = [(tenant, codec.decode(Reply, reply)) for tenant, reply in db.execute(query)]
    faulty = tuple(damaged), tuple(mended), tuple(doubtful)
    return Contents(epoch, records, outcomes, *faulty, _read_sets(db), store_logs.read_events(db))


def _read_sets(db: sqlite3.Connection) -> dict[str, bytes]:
    """Leaves a damaged content out, so that it is fetched from another platform."""
    if not db.execute("PRAGMA table_info(sets)").fetchall():
        return {}
    rows = db.execute("SELECT digest, CAST(content AS BLOB) FROM sets")
    return {digest: content for digest, content in rows if digest_of(content) == digest}
