"""IPFIX messages (RFC 7011) of flow records, with IANA's information elements."""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

MAX_MESSAGE_BYTES = 1232
"""A message of this size fits any IPv6 path."""

_VERSION, _TEMPLATE_SET = 10, 2
_HEADER, _SET_HEADER = struct.Struct("!HHIII"), struct.Struct("!HH")


class EndReason(IntEnum):
    IDLE = 1
    ACTIVE = 2
    ENDED = 3


class Record(NamedTuple):
    """One flow record. The times are milliseconds of the Unix epoch."""

    source: bytes
    destination: bytes
    icmp_type_and_code: int
    source_port: int
    destination_port: int
    protocol: int
    class_of_service: int
    tcp_flags: int
    packets: int
    octets: int
    start: int
    end: int
    reason: EndReason


class _Template:
    def __init__(self, number: int, *own: tuple[int, str]) -> None:
        common = ((7, "H"), (11, "H"), (4, "B"), (5, "B"), (6, "B"), (2, "Q"), (1, "Q"))
        fields = (*own, *common, (152, "Q"), (153, "Q"), (136, "B"))
        self.number = number
        self.record = struct.Struct("!" + "".join(code for _, code in fields))
        specifiers = (_SET_HEADER.pack(each, struct.calcsize(code)) for each, code in fields)
        self.set = _set(_TEMPLATE_SET, _SET_HEADER.pack(number, len(fields)) + b"".join(specifiers))
        size = MAX_MESSAGE_BYTES - _HEADER.size - len(self.set) - _SET_HEADER.size
        self.most = size // self.record.size


def _set(number: int, body: bytes) -> bytes:
    return _SET_HEADER.pack(number, _SET_HEADER.size + len(body)) + body


_BY_ADDRESS_SIZE = {
    4: _Template(256, (8, "4s"), (12, "4s"), (32, "H")),
    16: _Template(257, (27, "16s"), (28, "16s"), (139, "H")),
}


def messages(records: Sequence[Record], domain: int, sequence: int, time: int) -> Iterator[bytes]:
    """Yields messages with the records. `sequence` is how many records were sent before.

    Each message has its template, so that over UDP none depends on another.
    """
    for size, template in _BY_ADDRESS_SIZE.items():
        own = [template.record.pack(*each) for each in records if len(each.source) == size]
        for start in range(0, len(own), template.most):
            batch = own[start : start + template.most]
            body = template.set + _set(template.number, b"".join(batch))
            length = _HEADER.size + len(body)
            yield _HEADER.pack(_VERSION, length, time % 2**32, sequence % 2**32, domain) + body
            sequence += len(batch)
