"""Cuts payloads into pieces that fit an NSLP-Data object, and joins them again."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from flowsig.gist.api import MAX_PAYLOAD
from flowsig.gist.errors import Fault, GistError
from flowsig.gist.messages import MAX_OBJECT_VALUE
from flowsig.gist.objects import padded

VERSION = 1
_HEADER = struct.Struct("!BxHIQQ")  # version, bytes in this piece, in the payload, stream, number
MAX_PIECE = MAX_OBJECT_VALUE - _HEADER.size


class Payload(NamedTuple):
    stream: int
    """This id is the same for all that one run of a sender addresses to one peer."""
    number: int
    """It rises within a stream, so that what an older association delivers late can be dropped."""
    data: bytes


def split(payload: Payload) -> Iterator[bytes]:
    stream, number, data = payload
    for start in range(0, len(data) or 1, MAX_PIECE):
        piece = data[start : start + MAX_PIECE]
        yield _HEADER.pack(VERSION, len(piece), len(data), stream, number) + padded(piece)


class Reassembler:
    """Joins one association's pieces, which arrive in order, into payloads."""

    def __init__(self) -> None:
        self._begun: tuple[int, int, int] | None = None
        self._data = bytearray()

    @property
    def held(self) -> int:
        return len(self._data)

    def add(self, raw: bytes) -> Payload | None:
        """Takes a piece, and returns the payload if that completes it."""
        if len(raw) < _HEADER.size:
            raise _refusal("a piece without its header")
        version, size, total, stream, number = _HEADER.unpack_from(raw)
        if version != VERSION:
            raise _refusal(f"a piece of version {version}")
        if total > MAX_PAYLOAD:
            raise _refusal(f"a payload of {total} bytes; the limit is {MAX_PAYLOAD}")
        if not 0 <= len(raw) - _HEADER.size - size < 4 or self.held + size > total:
            raise _refusal("a piece of the wrong length")
        piece = raw[_HEADER.size : _HEADER.size + size]
        if self._begun is None and size == total:
            return Payload(stream, number, piece)
        if self._begun not in (None, (total, stream, number)):
            raise _refusal("a new payload before the end of the last")
        self._begun = total, stream, number
        self._data += piece
        if self.held < total:
            return None
        whole = bytes(self._data)
        self._begun, self._data = None, bytearray()
        return Payload(stream, number, whole)


def _refusal(what: str) -> GistError:
    return GistError(Fault.VALUE_NOT_SUPPORTED, what)
