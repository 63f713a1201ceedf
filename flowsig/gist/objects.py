"""The values of GIST's objects, bit by bit (RFC 5971, A.3 and A.4.1)."""

from __future__ import annotations

import socket
import struct
from enum import IntEnum
from functools import lru_cache
from typing import Any

import msgspec

from flowsig.gist.errors import Fault, GistError, Info

SESSION_ID_SIZE = 16
COMMON_HEADER_SIZE = 8
_PATH_COUPLED = 0
_MAX_SHOWN = 400
_FAMILIES = {4: (socket.AF_INET, 4), 6: (socket.AF_INET6, 16)}


class Protocol(IntEnum):
    """A layer of a messaging association."""

    FORWARDS_TCP = 1
    TLS = 2


Profile = tuple[int, ...]
"""A protocol stack, listed from top to bottom."""


def padded(value: bytes) -> bytes:
    return value + bytes(-len(value) % 4)


def canonical_address(address: str) -> str:
    """Returns an address as decoding spells it. It raises ValueError unless it is an IP address."""
    version, packed = _pack_address(address)
    return socket.inet_ntop(_FAMILIES[version][0], packed)


def _pack_address(address: str) -> tuple[int, bytes]:
    version = 6 if ":" in address else 4
    try:
        return version, socket.inet_pton(_FAMILIES[version][0], address)
    except (OSError, ValueError):
        raise ValueError(f"{address!r} is not an IP address") from None


class _Reader:
    """Reads one value; too few or too many bytes are its sender's fault."""

    def __init__(self, value: bytes) -> None:
        self._value = value
        self._at = 0

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._value):
            raise GistError(Fault.INCORRECT_LENGTH)
        self._at += size
        return self._value[self._at - size : self._at]

    def take_padded(self, size: int) -> bytes:
        taken = self.take(size)
        self.take(-self._at % 4)
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def address(self, version: int) -> str:
        if version not in _FAMILIES:
            raise GistError(Fault.VALUE_NOT_SUPPORTED, f"IP version {version}")
        family, size = _FAMILIES[version]
        return socket.inet_ntop(family, self.take(size))

    def rest(self) -> bytes:
        return self.take(len(self._value) - self._at)

    def finish(self) -> None:
        if self.rest():
            raise GistError(Fault.INCORRECT_LENGTH)


class Mri(msgspec.Struct, frozen=True):
    """Message routing information: the flow of a path-coupled session. None is a wildcard."""

    source: str
    destination: str
    source_prefix: int
    destination_prefix: int
    protocol: int | None = None
    ds_field: int | None = None
    flow_label: int | None = None
    spi: int | None = None
    source_port: int | None = None
    destination_port: int | None = None
    upstream: bool = False

    def inverted(self) -> Mri:
        return msgspec.structs.replace(self, upstream=not self.upstream)


_P, _T, _F, _S, _A, _B, _D = (1 << bit for bit in range(11, 4, -1))


@lru_cache(maxsize=512)
def encode_mri(mri: Mri) -> bytes:
    version, source = _pack_address(mri.source)
    destination_version, destination = _pack_address(mri.destination)
    if version != destination_version:
        raise ValueError(f"{mri.source} and {mri.destination} differ in IP version")
    optional = {
        _P: mri.protocol,
        _T: mri.ds_field,
        _F: mri.flow_label,
        _S: mri.spi,
        _A: mri.source_port,
        _B: mri.destination_port,
    }
    flags = sum(flag for flag, field in optional.items() if field is not None)
    value = struct.pack("!BxH", _PATH_COUPLED, version << 12 | flags | _D * mri.upstream)
    value += source + destination
    value += bytes(
        (mri.source_prefix, mri.destination_prefix, mri.protocol or 0, (mri.ds_field or 0) << 2)
    )
    for word in (mri.flow_label, mri.spi):
        if word is not None:
            value += word.to_bytes(4)
    if flags & (_A | _B):
        value += struct.pack("!HH", mri.source_port or 0, mri.destination_port or 0)
    return value


@lru_cache(maxsize=512)
def decode_mri(value: bytes) -> Mri:
    reader = _Reader(value)
    method, flags = reader.unpack("!BxH")
    if method != _PATH_COUPLED:
        raise GistError(Fault.VALUE_NOT_SUPPORTED, f"message routing method {method}")
    version = flags >> 12
    source, destination = reader.address(version), reader.address(version)
    if (flags & _F and version != 6) or (flags & (_S | _A | _B) and not flags & _P):
        raise GistError(Fault.INVALID_FLAG_COMBINATION)
    source_prefix, destination_prefix, protocol, ds_field = reader.take(4)
    if max(source_prefix, destination_prefix) > 8 * _FAMILIES[version][1]:
        raise GistError(Fault.VALUE_NOT_SUPPORTED, "a prefix longer than its address")
    flow_label = reader.unpack("!I")[0] & 0xFFFFF if flags & _F else None
    spi = reader.unpack("!I")[0] if flags & _S else None
    source_port, destination_port = reader.unpack("!HH") if flags & (_A | _B) else (0, 0)
    reader.finish()
    return Mri(
        source,
        destination,
        source_prefix,
        destination_prefix,
        protocol if flags & _P else None,
        ds_field >> 2 if flags & _T else None,
        flow_label,
        spi,
        source_port if flags & _A else None,
        destination_port if flags & _B else None,
        bool(flags & _D),
    )


def decode_session(value: bytes) -> bytes:
    if len(value) != SESSION_ID_SIZE:
        raise GistError(Fault.INCORRECT_LENGTH)
    return value


class Nli(msgspec.Struct, frozen=True):
    """Network layer information: who sent the message."""

    identity: bytes
    address: str
    validity_ms: int
    ip_ttl: int = 0


def encode_nli(nli: Nli) -> bytes:
    version, address = _pack_address(nli.address)
    head = struct.pack("!BBHI", len(nli.identity), nli.ip_ttl, version << 12, nli.validity_ms)
    return head + padded(nli.identity) + address


def decode_nli(value: bytes) -> Nli:
    reader = _Reader(value)
    identity_size, ip_ttl, version, validity_ms = reader.unpack("!BBHI")
    identity = reader.take_padded(identity_size)
    address = reader.address(version >> 12)
    reader.finish()
    if not validity_ms:
        raise GistError(Fault.VALUE_NOT_SUPPORTED, "a validity time of zero")
    return Nli(identity, address, validity_ms, ip_ttl)


def encode_proposal(profiles: tuple[Profile, ...]) -> bytes:
    layers = (padded(bytes((len(profile), *profile))) for profile in profiles)
    return struct.pack("!B3x", len(profiles)) + b"".join(layers)


def decode_proposal(value: bytes) -> tuple[Profile, ...]:
    reader = _Reader(value)
    (count,) = reader.unpack("!B3x")
    if not count:
        raise GistError(Fault.VALUE_NOT_SUPPORTED, "no profile")
    profiles = tuple(tuple(reader.take_padded(reader.take(1)[0])) for _ in range(count))
    if not all(profiles):
        raise GistError(Fault.EMPTY_LIST)
    reader.finish()
    return profiles


class ProtocolOptions(msgspec.Struct, frozen=True):
    protocol: int
    profile: int = 0
    """The profile that the options apply to, counted from 1. 0 stands for every profile."""
    data: bytes = b""
    disabled: bool = False


class StackConfiguration(msgspec.Struct, frozen=True):
    hold_time_ms: int
    options: tuple[ProtocolOptions, ...] = ()


def encode_configuration(configuration: StackConfiguration) -> bytes:
    value = struct.pack("!B3xI", len(configuration.options), configuration.hold_time_ms)
    for each in configuration.options:
        value += bytes((each.protocol, each.profile, len(each.data), each.disabled << 7))
        value += padded(each.data)
    return value


def decode_configuration(value: bytes) -> StackConfiguration:
    reader = _Reader(value)
    count, hold_time_ms = reader.unpack("!B3xI")
    options = []
    for _ in range(count):
        protocol, profile, size, flags = reader.take(4)
        options.append(ProtocolOptions(protocol, profile, reader.take_padded(size), flags > 127))
    reader.finish()
    if not hold_time_ms:
        raise GistError(Fault.VALUE_NOT_SUPPORTED, "a hold time of zero")
    return StackConfiguration(hold_time_ms, tuple(options))


def encode_hello_id(hello_id: int) -> bytes:
    return hello_id.to_bytes(4)


def decode_hello_id(value: bytes) -> int:
    if len(value) != 4:
        raise GistError(Fault.INCORRECT_LENGTH)
    return int.from_bytes(value)


class ErrorData(msgspec.Struct, frozen=True):
    """What was wrong, and with which message."""

    error_class: int
    code: int
    subcode: int
    header: bytes
    session: bytes | None = None
    mri: bytes | None = None
    """It is left encoded, since it may be of a routing method that this node does not know."""
    infos: tuple[Info, ...] = ()
    comment: str = ""
    datagram: bool = False
    query_mode: bool = False

    def __str__(self) -> str:
        if self.comment:
            return self.comment[:_MAX_SHOWN]
        try:
            return f"GIST error: {Fault((self.error_class, self.code, self.subcode))}"
        except ValueError:
            return f"GIST error {self.code}, subcode {self.subcode}"


_HAS_SESSION, _HAS_MRI, _HAS_COMMENT, _DATAGRAM, _QUERY_MODE = (
    1 << bit for bit in range(15, 10, -1)
)


def encode_error(error: ErrorData) -> bytes:
    flags = (
        _HAS_SESSION * (error.session is not None)
        | _HAS_MRI * (error.mri is not None)
        | _HAS_COMMENT * bool(error.comment)
        | _DATAGRAM * error.datagram
        | _QUERY_MODE * error.query_mode
    )
    mri = error.mri or b""
    value = struct.pack("!BHB", error.error_class, error.code, error.subcode)
    value += struct.pack("!HBB", flags, len(mri) // 4, len(error.infos))
    value += error.header + (error.session or b"") + mri
    for kind, info in error.infos:
        value += struct.pack("!HH", kind, len(info) // 4) + info
    return value + padded(error.comment.encode() + b"\0") if error.comment else value


def decode_error(value: bytes) -> ErrorData:
    reader = _Reader(value)
    error_class, code, subcode, flags, mri_words, info_count = reader.unpack("!BHBHBB")
    if flags & _QUERY_MODE and not flags & _DATAGRAM:
        raise GistError(Fault.INVALID_FLAG_COMBINATION)
    header = reader.take(COMMON_HEADER_SIZE)
    session = reader.take(SESSION_ID_SIZE) if flags & _HAS_SESSION else None
    mri = reader.take(4 * mri_words) if flags & _HAS_MRI else None
    infos = []
    for _ in range(info_count):
        kind, words = reader.unpack("!HH")
        infos.append((kind, reader.take(4 * words)))
    comment = reader.rest() if flags & _HAS_COMMENT else b""
    reader.finish()
    return ErrorData(
        error_class,
        code,
        subcode,
        header,
        session,
        mri,
        tuple(infos),
        comment.partition(b"\0")[0].decode(errors="ignore"),
        bool(flags & _DATAGRAM),
        bool(flags & _QUERY_MODE),
    )
