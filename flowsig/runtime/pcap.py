"""Reads and writes pcap files."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

_SECOND = 10**9
_UNITS = {0xA1B2C3D4: 1000, 0xA1B23C4D: 1}
_PCAPNG = b"\n\r\r\n"
_ETHERNET, _RAW_IP = 1, (12, 101, 228, 229)
_MAX_FRAME_BYTES = 2**18
_HEADER = "IHHiIII"


class PcapError(ValueError):
    """A file is not pcap, or is damaged."""


def read(file: BinaryIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each frame's time in nanoseconds and its bytes. Raw IP gets an Ethernet header."""
    header = file.read(struct.calcsize(_HEADER))
    if header.startswith(_PCAPNG):
        raise PcapError(f"{name} is pcapng: 'tcpdump -r FILE -w NEW' turns it into pcap")
    order = "<" if int.from_bytes(header[:4], "little") in _UNITS else ">"
    fields = struct.unpack(order + _HEADER, header.ljust(24, b"\0"))
    if len(header) < 24 or fields[0] not in _UNITS:
        raise PcapError(f"{name} is not a pcap file")
    link = fields[-1] & 0xFFFF
    if link != _ETHERNET and link not in _RAW_IP:
        raise PcapError(f"{name} has the link type {link}, which is neither Ethernet nor raw IP")
    return _records(file, name, order, _UNITS[fields[0]], link != _ETHERNET)


def _records(
    file: BinaryIO, name: str, order: str, unit: int, is_raw: bool
) -> Iterator[tuple[int, bytes]]:
    number = 0
    while header := file.read(16):
        number += 1
        seconds, fraction, size, _ = struct.unpack(order + "4I", header.ljust(16, b"\0"))
        frame = file.read(min(size, _MAX_FRAME_BYTES))
        if len(header) < 16 or len(frame) < size:
            raise PcapError(f"{name} is damaged or cut short at packet {number}")
        if is_raw:
            frame = bytes(12) + (b"\x86\xdd" if frame[:1] >= b"\x60" else b"\x08\0") + frame
        if len(frame) < 14:
            raise PcapError(f"{name}: packet {number} is shorter than an Ethernet header")
        yield seconds * _SECOND + fraction * unit, frame


class Writer:
    """Writes Ethernet frames as pcap, with times in nanoseconds."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(struct.pack("<" + _HEADER, 0xA1B23C4D, 2, 4, 0, 0, _MAX_FRAME_BYTES, _ETHERNET))

    def write(self, time: int, frame: bytes) -> None:
        seconds, rest = divmod(time, _SECOND)
        self._file.write(struct.pack("<4I", seconds % 2**32, rest, len(frame), len(frame)) + frame)
