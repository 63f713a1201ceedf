"""Keeps a store that is replaced or damaged under another name."""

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
