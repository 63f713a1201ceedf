"""Daemon logs: one record a line, whatever the names in it hold."""

import contextlib
import errno
import logging
import os
from pathlib import Path

from flowsig.runtime import privileges
from flowsig.runtime.errors import StartError

DISK_FAULTS = (errno.EROFS, errno.ENOSPC, errno.EIO)
"""A daemon starts despite these errors, or a failing disk would take its services down."""


def printable(text: str) -> str:
    """Escapes what could forge a log line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start(path: Path, level: str) -> None:
    """Directs the log to a file, or to standard error if the disk has failed."""
    handler: logging.Handler
    try:
        with contextlib.suppress(PermissionError):
            path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.StreamHandler(os.fdopen(privileges.open_log(path), "a", encoding="utf-8"))
    except OSError as error:
        if error.errno not in DISK_FAULTS:
            raise StartError(f"cannot write the log {path}: {error.strerror}") from None
        handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    # A full disk must not turn every log line into a traceback.
    logging.raiseExceptions = False
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
