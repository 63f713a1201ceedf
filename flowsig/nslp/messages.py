"""Whole NSLP messages: the common header, the message types, and cutting a stream into them."""

import struct

from flowsig.nslp import codec, nni, uni
from flowsig.nslp.codec import DecodeError
from flowsig.nslp.wire import Object

VERSION = 1
HEADER = struct.Struct("!BBxxI")
MAX_REQUEST_BYTES = 4 << 20
MAX_REPLY_BYTES = 64 << 20
UNKNOWN_TYPE = "this version of Flowsig does not know message type"
"""Clients tell an earlier release by these words."""

TYPES: dict[int, type[Object]] = {
    **uni.TYPES,
    64: nni.Prepare,
    65: nni.Vote,
    66: nni.Abort,
    67: nni.Decision,
    68: nni.Report,
    69: nni.Digest,
    70: nni.Offer,
    71: nni.Notify,
    72: nni.Notified,
    73: nni.Inspect,
    74: nni.Inspection,
    75: nni.Recall,
    76: nni.Recollection,
    77: nni.Superseded,
    90: nni.SetFetch,
    91: nni.SetPiece,
    100: nni.HistoryFetch,
    101: nni.HistoryPage,
}
_NUMBERS = {kind: number for number, kind in TYPES.items()}


def warm_up() -> None:
    """Builds every type's reader and writer now, rather than while a first request waits."""
    for kind in TYPES.values():
        codec.prepare(kind)


def encode(message: Object) -> bytes:
    """Returns a message with its header."""
    body = codec.encode(message)
    return HEADER.pack(VERSION, _NUMBERS[type(message)], len(body)) + body


def decode(data: bytes) -> Object:
    """Reads one whole message, or raises DecodeError."""
    number, length = _read_header(data)
    if length != len(data) - HEADER.size:
        raise DecodeError(f"the header promises {length} bytes, not {len(data) - HEADER.size}")
    if number not in TYPES:
        raise DecodeError(f"{UNKNOWN_TYPE} {number}")
    return codec.decode(TYPES[number], data[HEADER.size :])


def request_id(data: bytes) -> str:
    """Finds the id of a request that cannot be decoded, so that its refusal can name it."""
    start = HEADER.size + codec.HEADER.size
    if len(data) < start:
        return ""
    word, length = codec.HEADER.unpack_from(data, HEADER.size)
    if word & codec.TYPE_BITS != 1 or length > uni.MAX_ID_LENGTH:
        return ""
    return data[start : start + length].decode(errors="replace")


def _read_header(data: bytes | bytearray) -> tuple[int, int]:
    if len(data) < HEADER.size:
        raise DecodeError("the message is shorter than its header")
    version, number, length = HEADER.unpack_from(data)
    if version != VERSION:
        raise DecodeError(f"the message is of NSLP version {version}, not {VERSION}")
    return number, length


class Stream:
    """Collects the bytes of a connection and gives out whole messages."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._buffer = bytearray()

    @property
    def inside_message(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[bytes]:
        """Adds bytes, and returns the messages that are whole.

        After a DecodeError it is of no more use.
        """
        buffer = self._buffer
        buffer += data
        whole = []
        while len(buffer) >= HEADER.size:
            size = HEADER.size + _read_header(buffer)[1]
            if size > self._largest:
                raise DecodeError(f"the message has {size} bytes; the limit is {self._largest}")
            if len(buffer) < size:
                break
            whole.append(bytes(buffer[:size]))
            del buffer[:size]
        return whole
