"""Just enough rtnetlink(7). pyroute2 takes longer over one request than a whole set-up may."""

import contextlib
import errno
import os
import socket
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence

NEW_LINK, DEL_LINK, GET_LINK = 16, 17, 18
DEL_ADDRESS, GET_ADDRESS = 21, 22
NEW_ROUTE, DEL_ROUTE, GET_ROUTE = 24, 25, 26
NEW_RULE, DEL_RULE, GET_RULE = 32, 33, 34
NEW_QDISC, DEL_QDISC = 36, 37
NEW_CLASS, DEL_CLASS = 40, 41
NEW_FILTER, DEL_FILTER, GET_FILTER = 44, 45, 46

REPLACE, EXCLUSIVE, CREATE = 0x100, 0x200, 0x400
LINK = struct.Struct("BxHiII")
"""ifinfomsg: family, type, index, flags, the flags to change."""
ROUTE = struct.Struct("8BI")
"""rtmsg: family, two prefix lengths, TOS, table, protocol, scope, type and flags."""
TC = struct.Struct("B3xiIII")
"""tcmsg: family, ifindex, handle, parent, and a filter's priority with its protocol."""
RULE = struct.Struct("5B2xBI")
"""fib_rule_hdr: family, two prefix lengths, TOS, table, action and flags."""

_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_TYPE_BITS = 0x3FFF
_SOL_NETLINK, _ADD_MEMBERSHIP, _CAP_ACK, _EXT_ACK, _STRICT = 270, 1, 10, 11, 12
_ERROR_TEXT = 1
_ATTACH_FILTER = 26
_LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x30, 0x15, 0x06
_MAX_READ_BYTES = 1 << 16
_MAX_READS_AT_ONCE = 4096


def attribute(kind: int, *parts: bytes) -> bytes:
    """Encodes one netlink attribute, whose value is the parts one after the other."""
    value = b"".join(parts)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found = {}
    while offset + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind & _TYPE_BITS] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += max(length + -length % 4, _ATTRIBUTE.size)
    return found


def u32(value: int) -> bytes:
    """Packs a native 32-bit number, as netlink attributes and the keys of many maps have it."""
    return struct.pack("I", value)


def number(data: bytes) -> int:
    """Unpacks a native number of any size. Empty bytes give 0."""
    return int.from_bytes(data, "little")


def text(data: bytes) -> str:
    """Decodes a string that ends at its first zero byte."""
    return data.partition(b"\0")[0].decode(errors="replace")


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        length, kind, *_ = _HEADER.unpack_from(data, offset)
        yield kind, data[offset + _HEADER.size : offset + length]
        offset += length + -length % 4


def attach_filter(target: socket.socket, steps: Sequence[tuple[int, int, int, int]]) -> None:
    """Gives a socket a filter in classic BPF."""
    code = array("B", b"".join(struct.pack("HBBI", *each) for each in steps))
    program = struct.pack("HP", len(steps), code.buffer_info()[0])
    target.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


class Netlink:
    def __init__(self, groups: Iterable[int] = (), protocol: int = socket.NETLINK_ROUTE) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.socket.bind((0, 0))
        for option in (_CAP_ACK, _EXT_ACK, _STRICT):
            self.socket.setsockopt(_SOL_NETLINK, option, 1)
        for group in groups:
            self.socket.setsockopt(_SOL_NETLINK, _ADD_MEMBERSHIP, group)

    def ignore_routes_outside(self, table: int) -> None:
        """Has the kernel drop other tables' events, so that a flood cannot push ours out."""
        steps = (
            (_LOAD_BYTE, 0, 0, 4),  # the message's type
            (_JUMP_IF_EQUAL, 1, 0, NEW_ROUTE),
            (_JUMP_IF_EQUAL, 0, 2, DEL_ROUTE),
            (_LOAD_BYTE, 0, 0, _HEADER.size + 4),  # the route's table
            (_JUMP_IF_EQUAL, 0, 1, table),
            (_RETURN, 0, 0, 2**32 - 1),
            (_RETURN, 0, 0, 0),
        )
        attach_filter(self.socket, steps)

    def ask(self, kind: int, *parts: bytes, flags: int = 0) -> list[bytes]:
        return self._exchange(kind, flags | _ACKNOWLEDGE, b"".join(parts))

    def dump(self, kind: int, *parts: bytes) -> list[bytes]:
        return self._exchange(kind, _DUMP, b"".join(parts))

    def events(self) -> list[tuple[int, bytes]] | None:
        """Returns the events that have come, or None if the kernel had to drop some."""
        found: list[tuple[int, bytes]] = []
        lost = False
        for _ in range(_MAX_READS_AT_ONCE):
            try:
                found += _messages(self.socket.recv(_MAX_READ_BYTES, socket.MSG_DONTWAIT))
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost = True
        return None if lost else found

    def close(self) -> None:
        self.socket.close()

    def _exchange(self, kind: int, flags: int, body: bytes) -> list[bytes]:
        header = _HEADER.pack(_HEADER.size + len(body), kind, flags | _REQUEST, 0, 0)
        self.socket.send(header + body)
        answers = []
        while True:
            for answer_kind, answer in _messages(self.socket.recv(_MAX_READ_BYTES)):
                if answer_kind not in (_ERROR, _DONE):
                    answers.append(answer)
                    continue
                (code,) = struct.unpack_from("i", answer)
                if code >= 0:
                    return answers
                details = attributes(answer, 4 + _HEADER.size * (answer_kind == _ERROR))
                raise OSError(-code, text(details.get(_ERROR_TEXT, b"")) or os.strerror(-code))


def sample(kind: int, *parts: bytes) -> list[bytes]:
    """Returns the start of a dump, for a table that may be too long to read."""
    body = b"".join(parts)
    with contextlib.closing(Netlink()) as netlink:
        netlink.socket.send(
            _HEADER.pack(_HEADER.size + len(body), kind, _DUMP | _REQUEST, 0, 0) + body
        )
        found = _messages(netlink.socket.recv(_MAX_READ_BYTES))
        return [message for each, message in found if each not in (_ERROR, _DONE)]
