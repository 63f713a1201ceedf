"""Writes pcap files."""

import struct
from typing import BinaryIO

SECOND = 10**9
UNITS = {0xA1B2C3D4: 1000, 0xA1B23C4D: 1}
"""The nanoseconds in a unit of time, by the number with which a file starts."""
ETHERNET = 1
MAX_FRAME_BYTES = 2**18
HEADER = "IHHiIII"


class Writer:
    """Writes Ethernet frames as pcap, with times in nanoseconds."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(struct.pack("<" + HEADER, 0xA1B23C4D, 2, 4, 0, 0, MAX_FRAME_BYTES, ETHERNET))

    def write(self, time: int, frame: bytes) -> None:
        seconds, rest = divmod(time, SECOND)
        self._file.write(struct.pack("<4I", seconds % 2**32, rest, len(frame), len(frame)) + frame)
