"""Reads and clears what the programs record under a slot: counters, and a Mirror's capture.

A slot is the number of a service or a PM on this platform.
"""

import struct
import time
from collections.abc import Iterable, Sequence

from flowsig.bpf.maps import Map
from flowsig.compiler.ir.types import PAGE_ROWS
from flowstream.host.netlink import number, u32
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.programs.capture import CHUNK_BYTES, MAX_CHUNKS_A_FRAME

_PCAP_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1)
_ADDRESSES_SIZE = 12
_COUNTER_WORDS = struct.Struct(f"{layout.COUNTER_ROW.size // 8}Q")


def counter_row(pins: Pins, slot: int) -> list[int]:
    """Returns the words of the slot's COUNTER_ROW, summed over all CPUs."""
    table, key = _counter_place(pins, slot)
    rows = (table.get(key), pins[layout.CARRIED].get(u32(slot)))
    return _summed(b"".join(filter(None, rows)))


def counters(pins: Pins, slot: int, names: Sequence[str]) -> dict[str, int]:
    """Returns the slot's first counters, under these names."""
    return dict(zip(names, counter_row(pins, slot), strict=False))


def start_counters(pins: Pins, slot: int) -> None:
    """Adds the page that has the slot's row, unless it is there."""
    _counter_place(pins, slot)


def set_counters(pins: Pins, slot: int, row: bytes) -> None:
    """Overwrites the slot's row, so that its sum over all CPUs is `row`."""
    table, key = _counter_place(pins, slot)
    table[key] = row.ljust(table.value_size, b"\0")
    pins[layout.CARRIED].discard(u32(slot))


def end_counters(pins: Pins, slot: int) -> None:
    """Clears the slot's counters for its next user."""
    set_counters(pins, slot, b"")


def add_to_counter(pins: Pins, slot: int, name: str, count: int) -> None:
    """Adds to one of a service's counters from user space."""
    words = _summed(pins[layout.CARRIED].get(u32(slot)) or b"")
    words[layout.SERVICE_COUNTERS.index(name)] += count
    pins[layout.CARRIED][u32(slot)] = _COUNTER_WORDS.pack(*words)


def carry_counters(pins: Pins, earlier: Map, slots: Iterable[int]) -> None:
    """Copies counts from another layout's table, which has the same rows but another size."""
    for slot in slots:
        if any(words := _summed(earlier.get(u32(slot)) or b"")):
            pins[layout.CARRIED][u32(slot)] = _COUNTER_WORDS.pack(*words)


def _counter_place(pins: Pins, slot: int) -> tuple[Map, bytes]:
    page, row = divmod(slot, PAGE_ROWS)
    return pins[layout.MORE_COUNTERS].inner(page) if page else pins[layout.COUNTERS], u32(row)


def _summed(rows: bytes) -> list[int]:
    words, stride = memoryview(rows).cast("Q"), _COUNTER_WORDS.size // 8
    return [sum(words[index::stride]) % 2**64 for index in range(stride)]


def rare_counters(pins: Pins, slot: int) -> dict[str, int]:
    """Returns the service's RARE_COUNTERS, or nothing if it has none."""
    words = memoryview(pins[layout.RARE].get(u32(slot)) or b"").cast("Q")
    return dict(zip(layout.RARE_COUNTERS, words, strict=False))


def failed_captures(pins: Pins) -> set[int]:
    """Returns the slots of the Mirrors that missed a frame, while CHUNKS is still full."""
    failed = pins[layout.FAILED]
    slots = {number(key) for key, _ in failed.items()} if failed else set()
    if not slots:
        return slots
    probe = layout.CHUNK_KEY.pack(pm=layout.PLATFORM_SLOT)
    try:
        pins[layout.CHUNKS][probe] = bytes(layout.CHUNK.size)
    except OSError:
        return slots
    pins[layout.CHUNKS].discard(probe)
    for slot in slots:
        failed.discard(u32(slot))
    return set()


def end_capture(pins: Pins, slot: int) -> None:
    """Deletes the PM's capture, with all its chunks."""
    taken = pins[layout.CAPTURES].get(u32(slot))
    if taken is not None:
        pins[layout.CAPTURES].discard(u32(slot))
        pins[layout.FAILED].discard(u32(slot))
        # A packet on another CPU may have taken more chunks since.
        slack = MAX_CHUNKS_A_FRAME if number(taken) else 1
        for index in range(min(number(taken) + slack, layout.CAPTURE_CHUNKS)):
            pins[layout.CHUNKS].discard(layout.CHUNK_KEY.pack(pm=slot, index=index))


def pcap(pins: Pins, slot: int, since: int) -> tuple[bytes, int]:
    """Returns the frames from position `since` on as a pcap file, and the position after them."""
    end = number(pins[layout.CAPTURES].get(u32(slot)) or b"")
    frames: list[tuple[dict[str, int], bytearray]] = []
    expected = 0
    for wanted in range(max(end - layout.CAPTURE_CHUNKS, since, 0), end):
        key = layout.CHUNK_KEY.pack(pm=slot, index=wanted % layout.CAPTURE_CHUNKS)
        row = pins[layout.CHUNKS].get(key)
        chunk = layout.CHUNK.unpack(row) if row else None
        # It was missed, or overwritten meanwhile, or the start of its frame was.
        if chunk is None or chunk["number"] != wanted or chunk["offset"] not in (0, expected):
            expected = 0
            continue
        if chunk["offset"] == 0:
            frames.append((chunk, bytearray()))
        frames[-1][1].extend(chunk["data"][: chunk["length"] - chunk["offset"]])
        expected = chunk["offset"] + CHUNK_BYTES
    since_boot = time.time_ns() - time.monotonic_ns()
    return _PCAP_HEADER + b"".join(_record(*each, since_boot) for each in frames), end


def _record(first: dict[str, int], frame: bytearray, clock_offset: int) -> bytes:
    tag = struct.pack(">HH", 0x8100, first["tag"] & 0xFFFF) if first["tag"] >> 16 else b""
    frame[_ADDRESSES_SIZE:_ADDRESSES_SIZE] = tag
    seconds, microseconds = divmod((first["time"] + clock_offset) // 1000, 10**6)
    return struct.pack("<4I", seconds, microseconds, len(frame), first["length"] + len(tag)) + frame
