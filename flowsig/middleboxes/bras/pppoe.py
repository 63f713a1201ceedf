"""The frames of PPPoE (RFC 2516) and the control packets of PPP (RFC 1661)."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

DISCOVERY, SESSION = 0x8863, 0x8864
VERSION_AND_TYPE = 0x11
OVERHEAD = 8
MRU = 1492
IP, IPCP, LCP, PAP = 0x0021, 0x8021, 0xC021, 0xC023
BROADCAST = b"\xff" * 6

SHORTEST_FRAME = 60
_HEADER = struct.Struct("!6s6sHBBHH")
_TAG = struct.Struct("!HH")
_CONTROL = struct.Struct("!HBBH")

Pairs = list[tuple[int, bytes]]


class Malformed(ValueError):
    pass


class Stage(IntEnum):
    DATA = 0x00
    PADO = 0x07
    PADI = 0x09
    PADR = 0x19
    PADS = 0x65
    PADT = 0xA7


class Tag(IntEnum):
    END = 0x0000
    SERVICE_NAME = 0x0101
    AC_NAME = 0x0102
    HOST_UNIQ = 0x0103
    RELAY_SESSION_ID = 0x0110
    SERVICE_NAME_ERROR = 0x0201
    AC_SYSTEM_ERROR = 0x0202


class Code(IntEnum):
    """The codes of PPP's control packets. PAP's request, ack and nak have the first three."""

    REQUEST = 1
    ACK = 2
    NAK = 3
    REJECT = 4
    TERMINATE = 5
    TERMINATED = 6
    CODE_REJECT = 7
    PROTOCOL_REJECT = 8
    ECHO = 9
    ECHO_REPLY = 10
    DISCARD = 11


class Frame(NamedTuple):
    destination: bytes
    source: bytes
    stage: int
    session: int
    payload: bytes

    @classmethod
    def read(cls, data: bytes) -> Frame:
        if len(data) < _HEADER.size:
            raise Malformed
        destination, source, ethertype, version, stage, session, length = _HEADER.unpack_from(data)
        payload = data[_HEADER.size :][:length]
        is_sound = version == VERSION_AND_TYPE and len(payload) == length <= MRU + 2
        if not is_sound or source[0] & 1 or ethertype != (DISCOVERY if stage else SESSION):
            raise Malformed
        return cls(destination, source, stage, session, payload)

    def __bytes__(self) -> bytes:
        fields = (DISCOVERY if self.stage else SESSION, VERSION_AND_TYPE, self.stage, self.session)
        header = _HEADER.pack(self.destination, self.source, *fields, len(self.payload))
        return (header + self.payload).ljust(SHORTEST_FRAME, b"\0")


class Control(NamedTuple):
    protocol: int
    code: int
    id: int
    data: bytes = b""

    @classmethod
    def read(cls, payload: bytes) -> Control:
        if len(payload) < _CONTROL.size:
            raise Malformed
        protocol, code, number, length = _CONTROL.unpack_from(payload)
        if not 4 <= length <= len(payload) - 2:
            raise Malformed
        return cls(protocol, code, number, payload[_CONTROL.size : length + 2])

    def answer(self, code: int, data: bytes = b"") -> Control:
        return self._replace(code=code, data=data)

    def __bytes__(self) -> bytes:
        data = self.data[: MRU - 4]
        return _CONTROL.pack(self.protocol, self.code, self.id, len(data) + 4) + data


def read_tags(data: bytes) -> Pairs:
    tags = []
    while data:
        if len(data) < _TAG.size:
            raise Malformed
        kind, length = _TAG.unpack_from(data)
        if kind == Tag.END:
            break
        if len(data) < _TAG.size + length:
            raise Malformed
        tags.append((kind, data[_TAG.size :][:length]))
        data = data[_TAG.size + length :]
    return tags


def tags(pairs: Iterable[tuple[int, bytes]]) -> bytes:
    return b"".join(_TAG.pack(kind, len(value)) + value for kind, value in pairs)


def read_options(data: bytes) -> Pairs:
    found = []
    while data:
        if len(data) < 2 or not 2 <= data[1] <= len(data):
            raise Malformed
        found.append((data[0], data[2 : data[1]]))
        data = data[data[1] :]
    return found


def options(pairs: Iterable[tuple[int, bytes]]) -> bytes:
    return b"".join(bytes((kind, len(value) + 2)) + value for kind, value in pairs)
