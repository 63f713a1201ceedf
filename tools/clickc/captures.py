"""Reads capture files, and makes Ethernet frames of their packets."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import pcapng  # type: ignore[import-untyped]
from pcapng.blocks import BasePacketBlock  # type: ignore[import-untyped]
from pcapng.exceptions import PcapngException  # type: ignore[import-untyped]

from flowsig.runtime.pcap import ETHERNET, HEADER, MAX_FRAME_BYTES, SECOND, UNITS

_PCAPNG = b"\n\r\r\n"
_RAW_IP = (12, 101, 228, 229)
_COOKED = {113: ("!H4x6s2x2s", (0, 1, 2)), 276: ("!2s8xBx6s2x", (1, 2, 0))}
"""The headers of `tcpdump -i any`, with the places of the packet's kind, source and type."""
_DESTINATIONS = {1: b"\xff" * 6, 2: b"\x01" + bytes(5)}
"""Those headers say only whether a packet was a broadcast or a multicast."""

_Packet = tuple[int, int, bytes]
"""A time in nanoseconds, a link type, and the bytes."""


class CaptureError(ValueError):
    """A file is no capture, or is damaged."""


def read(file: BinaryIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each frame's time in nanoseconds, and its bytes."""
    start = file.read(4)
    packets = _of_pcapng(start + file.read()) if start == _PCAPNG else _of_pcap(start, file, name)
    number = 0
    try:
        for number, (time, link, data) in enumerate(packets, 1):
            if len(frame := _framed(link, data, name)) < 14:
                raise CaptureError(f"{name}: packet {number} is shorter than an Ethernet header")
            yield time, frame
    except CaptureError:
        raise
    except (PcapngException, EOFError, LookupError, ValueError, struct.error):
        raise CaptureError(f"{name} is damaged or cut short at packet {number + 1}") from None


def _of_pcap(start: bytes, file: BinaryIO, name: str) -> Iterator[_Packet]:
    header = start + file.read(20)
    order = "<" if int.from_bytes(start, "little") in UNITS else ">"
    magic, *_, link = struct.unpack(order + HEADER, header.ljust(24, b"\0"))
    if len(header) < 24 or magic not in UNITS:
        raise CaptureError(f"{name} is not a pcap or pcapng file")
    while header := file.read(16):
        seconds, fraction, size, _ = struct.unpack(order + "4I", header)
        if len(data := file.read(min(size, MAX_FRAME_BYTES))) < size:
            raise EOFError
        yield seconds * SECOND + fraction * UNITS[magic], link & 0xFFFF, data


def _of_pcapng(data: bytes) -> Iterator[_Packet]:
    for block in pcapng.FileScanner(io.BytesIO(data)):
        if isinstance(block, BasePacketBlock):
            # The library's own timestamp is a float, which cannot hold nanoseconds.
            ticks = getattr(block, "timestamp_high", 0) << 32 | getattr(block, "timestamp_low", 0)
            time = ticks * SECOND // round(1 / block.interface.timestamp_resolution)
            yield time, block.interface.link_type, bytes(block.packet_data)


def _framed(link: int, data: bytes, name: str) -> bytes:
    if link == ETHERNET:
        return data
    if link in _RAW_IP:
        return bytes(12) + (b"\x86\xdd" if data[:1] >= b"\x60" else b"\x08\0") + data
    if link not in _COOKED:
        raise CaptureError(f"{name} has the link type {link}: not Ethernet, raw IP or Linux cooked")
    form, places = _COOKED[link]
    kind, source, ethertype = map(struct.unpack_from(form, data).__getitem__, places)
    destination = _DESTINATIONS.get(kind, bytes(6))
    return b"".join((destination, source, ethertype, data[struct.calcsize(form) :]))
