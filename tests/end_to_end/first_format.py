"""Turns a lab's store into one of format 1, as the first release wrote it."""

import contextlib
import sqlite3

from msgspec.structs import replace

from flowsig.nslp import codec
from flowsig.nslp.nni import Record

_SCHEMA = """
PRAGMA application_id = 0x466C5367;
PRAGMA user_version = 1;
CREATE TABLE store (platform TEXT NOT NULL, epoch INTEGER NOT NULL, is_copy INTEGER NOT NULL);
CREATE TABLE services (key BLOB PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE outcomes (serial INTEGER PRIMARY KEY, tenant TEXT NOT NULL, reply BLOB NOT NULL);
"""


def store_of(lab, node):
    return lab.folder(node) / "state/signald.db"


def rewrite(lab, node, edit=lambda generation: generation):
    """It stops the daemons. `edit` gives what each generation is to be."""
    lab.sigmgr(node, "stop")
    path = store_of(lab, node)
    with contextlib.closing(sqlite3.connect(path)) as db:
        store = db.execute("SELECT platform, epoch, is_copy FROM store").fetchone()
        rows = db.execute("SELECT key, record FROM services").fetchall()
        outcomes = db.execute("SELECT serial, tenant, reply FROM outcomes").fetchall()
    for each in path.parent.glob("signald.db*"):
        each.unlink()
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.executescript(_SCHEMA)
        db.execute("INSERT INTO store VALUES (?, ?, ?)", store)
        db.executemany("INSERT INTO outcomes VALUES (?, ?, ?)", outcomes)
        for key, data in rows:
            record = codec.decode(Record, data)
            record = replace(record, generations=tuple(map(edit, record.generations)))
            db.execute("INSERT INTO services VALUES (?, ?)", (key, codec.encode(record)))
