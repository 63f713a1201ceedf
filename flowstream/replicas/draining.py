"""Whether this platform is drained. A file keeps that across restarts and reboots."""

import os
from pathlib import Path

from flowstream.replicas.links import Group
from flowstream.replicas.paths import Flag


class Draining:
    """The main thread sets it, and the probes' thread tells the other platforms."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.is_drained = file is not None and file.exists()

    def set(self, is_drained: bool) -> None:
        if self._file:
            if is_drained:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.touch()
            else:
                self._file.unlink(missing_ok=True)
            _sync(self._file.parent)
        self.is_drained = is_drained

    def doubt(self, _: Group) -> Flag:
        return Flag.DRAINED if self.is_drained else Flag(0)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
