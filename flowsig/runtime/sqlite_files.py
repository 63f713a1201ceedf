"""The files of an SQLite store: who may read them, and where a replaced or damaged one goes."""

import contextlib
import os
import time
from pathlib import Path


def aside_name(path: Path, why: str) -> Path:
    """Returns a new name beside `path`, which holds the reason and the time."""
    return path.with_name(f"{path.name}.{why}-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}")


def put_aside(path: Path, why: str) -> Path:
    """Renames an SQLite database with its journal files, and returns its new path."""
    aside = aside_name(path, why)
    for ending in ("-shm", "-wal", ""):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{ending}", f"{aside}{ending}")
    return aside


def keep_private(path: Path) -> None:
    """Creates a database if need be, and lets only its owner read it and its journal files.

    Stores hold the tunnels' secrets. SQLite gives new journal files the database's mode.
    """
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    for ending in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            os.chmod(f"{path}{ending}", 0o600)
