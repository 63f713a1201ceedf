"""GIST's six messages and their codec (RFC 5971, §5.1, A.1 and A.2)."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from flowsig.gist import objects
from flowsig.gist.errors import Fault, GistError, Info, InfoType
from flowsig.gist.objects import (
    COMMON_HEADER_SIZE,
    ErrorData,
    Mri,
    Nli,
    Profile,
    StackConfiguration,
)

VERSION = 1
MAGIC = bytes.fromhex("4e04bda5")
"""This number comes before the message in a UDP datagram."""
MAX_OBJECT_VALUE = 4 * 0xFFF

_HEADER = struct.Struct("!BBHHBB")
_OBJECT_HEADER = struct.Struct("!HH")
_C_FLAG, _S_FLAG, _R_FLAG, _E_FLAG = 0x80, 0x80, 0x40, 0x20
_MANDATORY, _RESERVED = 0b00, 0b11
_MAX_QUOTED = 128
"""An Error quotes only this much of an object, so that it is never much larger than its cause."""


class Kind(IntEnum):
    QUERY = 0
    RESPONSE = 1
    CONFIRM = 2
    DATA = 3
    ERROR = 4
    HELLO = 5


class Message(msgspec.Struct, frozen=True):
    """The common header, then the objects; `_GRAMMAR` says which of them each kind has."""

    kind: Kind
    nslp_id: int = 0
    hops: int = 1
    stateless: bool = False
    """The C flag: it can be understood without routing state."""
    from_source: bool = True
    reply_wanted: bool = False
    explicitly_routed: bool = False
    mri: Mri | None = None
    session: bytes | None = None
    nli: Nli | None = None
    query_cookie: bytes | None = None
    responder_cookie: bytes | None = None
    proposal: tuple[Profile, ...] | None = None
    configuration: StackConfiguration | None = None
    data: bytes | None = None
    error: ErrorData | None = None
    hello_id: int | None = None


class _Object(NamedTuple):
    type: int
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


_OBJECTS = {
    "mri": _Object(0, objects.encode_mri, objects.decode_mri),
    "session": _Object(1, bytes, objects.decode_session),
    "nli": _Object(2, objects.encode_nli, objects.decode_nli),
    "proposal": _Object(3, objects.encode_proposal, objects.decode_proposal),
    "configuration": _Object(4, objects.encode_configuration, objects.decode_configuration),
    "query_cookie": _Object(5, bytes, bytes),
    "responder_cookie": _Object(6, bytes, bytes),
    "data": _Object(8, bytes, bytes),
    "error": _Object(9, objects.encode_error, objects.decode_error),
    "hello_id": _Object(10, objects.encode_hello_id, objects.decode_hello_id),
}
_FIELD_OF_TYPE = {each.type: field for field, each in _OBJECTS.items()}


class _Grammar(NamedTuple):
    order: tuple[str, ...]
    required: tuple[str, ...]
    needs: tuple[tuple[str, str], ...] = ()
    """Where the first object is present, the second must be."""


_ROUTED = ("mri", "session", "nli")
_STACK = ("proposal", "configuration")
_PAIRED_STACK = (("proposal", "configuration"), ("configuration", "proposal"))
_GRAMMAR = {
    Kind.QUERY: _Grammar(
        (*_ROUTED, "query_cookie", *_STACK, "data"), (*_ROUTED, "query_cookie"), _PAIRED_STACK
    ),
    Kind.RESPONSE: _Grammar(
        (*_ROUTED, "query_cookie", "responder_cookie", *_STACK, "data"),
        (*_ROUTED, "query_cookie"),
        (*_PAIRED_STACK, ("proposal", "responder_cookie")),
    ),
    Kind.CONFIRM: _Grammar(
        (*_ROUTED, "responder_cookie", *_STACK, "data"),
        _ROUTED,
        (("configuration", "proposal"), ("proposal", "responder_cookie")),
    ),
    Kind.DATA: _Grammar((*_ROUTED, "data"), ("mri", "session", "data")),
    Kind.ERROR: _Grammar(("nli", "error"), ("error",)),
    Kind.HELLO: _Grammar(("hello_id",), ("hello_id",)),
}
_KINDS = tuple(Kind)


def encode(message: Message) -> bytes:
    """Returns a message's bytes, without the magic number of a datagram."""
    body = b""
    for field in _GRAMMAR[message.kind].order:
        if (value := getattr(message, field)) is not None:
            body += _encode_object(field, value)
    flags = (
        _S_FLAG * message.from_source
        | _R_FLAG * message.reply_wanted
        | _E_FLAG * message.explicitly_routed
    )
    kind = _C_FLAG * message.stateless | message.kind
    return _HEADER.pack(VERSION, message.hops, len(body) // 4, message.nslp_id, kind, flags) + body


def _encode_object(field: str, value: object) -> bytes:
    described = _OBJECTS[field]
    encoded = described.encode(value)
    if len(encoded) % 4 or len(encoded) > MAX_OBJECT_VALUE:
        raise ValueError(
            f"{field} has {len(encoded)} bytes; an object holds whole words, {MAX_OBJECT_VALUE}"
            " bytes at most"
        )
    return _OBJECT_HEADER.pack(described.type, len(encoded) // 4) + encoded


def size_at(stream: bytes, start: int) -> int | None:
    """Returns the size of the message that begins at `start`, or None until its header is whole."""
    if len(stream) - start < COMMON_HEADER_SIZE:
        return None
    if stream[start] != VERSION:
        return COMMON_HEADER_SIZE  # its length means nothing; decode() will say why
    return COMMON_HEADER_SIZE + 4 * (stream[start + 2] << 8 | stream[start + 3])


def decode(raw: bytes) -> Message:
    """Decodes one whole message. It raises GistError, and nothing else."""
    if len(raw) < COMMON_HEADER_SIZE:
        raise _wrong_length(0)
    version, hops, words, nslp_id, kind_byte, flags = _HEADER.unpack_from(raw)
    if version != VERSION:
        raise GistError(Fault.UNKNOWN_VERSION, f"version {version}")
    if kind_byte & ~_C_FLAG >= len(_KINDS):
        raise GistError(Fault.UNKNOWN_TYPE, f"type {kind_byte & ~_C_FLAG}")
    if len(raw) != COMMON_HEADER_SIZE + 4 * words:
        raise _wrong_length(len(raw) - COMMON_HEADER_SIZE)
    kind = _KINDS[kind_byte & ~_C_FLAG]
    message = Message(
        kind,
        nslp_id,
        hops,
        bool(kind_byte & _C_FLAG),
        bool(flags & _S_FLAG),
        bool(flags & _R_FLAG),
        bool(flags & _E_FLAG),
        **_decode_objects(raw, _GRAMMAR[kind]),
    )
    _check_flags(message)
    return message


def _split_objects(raw: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields each object's extensibility flags, type and value."""
    at = COMMON_HEADER_SIZE
    while at + 4 <= len(raw):
        flags_and_type, words = _OBJECT_HEADER.unpack_from(raw, at)
        start, at = at + 4, at + 4 + 4 * (words & 0xFFF)
        if at > len(raw):
            raise _wrong_length(at - COMMON_HEADER_SIZE)
        yield flags_and_type >> 14, flags_and_type & 0xFFF, raw[start:at]


def _decode_objects(raw: bytes, grammar: _Grammar) -> dict[str, Any]:
    found: dict[str, Any] = {}
    still_allowed = iter(grammar.order)
    for extensibility, object_type, value in _split_objects(raw):
        field = _FIELD_OF_TYPE.get(object_type)
        if extensibility == _RESERVED:
            raise _type_error(Fault.INVALID_EXTENSIBILITY_FLAGS, object_type)
        if field is None:
            if extensibility == _MANDATORY:
                raise _type_error(Fault.UNRECOGNISED_OBJECT, object_type)
            continue
        if field in found:
            raise _type_error(Fault.DUPLICATE_OBJECT, object_type)
        if field not in still_allowed:  # consumes the iterator, so it also holds the order
            raise _type_error(Fault.INVALID_OBJECT_TYPE, object_type)
        try:
            found[field] = _OBJECTS[field].decode(value)
        except GistError as error:
            error.infos = (_quote(_OBJECT_HEADER.pack(object_type, len(value) // 4) + value),)
            raise
    for field in (*grammar.required, *(then for first, then in grammar.needs if first in found)):
        if field not in found:
            raise missing_object(field)
    return found


def _check_flags(message: Message) -> None:
    kind = message.kind
    if kind is Kind.QUERY or (kind is Kind.RESPONSE and message.responder_cookie is not None):
        if not message.reply_wanted:
            raise GistError(Fault.INVALID_R_FLAG)
    elif message.reply_wanted and kind not in (Kind.RESPONSE, Kind.HELLO):
        raise GistError(Fault.INVALID_R_FLAG)
    if kind is not Kind.DATA:
        if message.explicitly_routed:
            raise GistError(Fault.INVALID_E_FLAG)
        if message.stateless != (kind is Kind.QUERY):
            raise GistError(Fault.INVALID_C_FLAG)


def _wrong_length(body_size: int) -> GistError:
    info = struct.pack("!H2x", min(body_size // 4, 0xFFFF))
    return GistError(Fault.INCORRECT_MESSAGE_LENGTH, infos=((InfoType.MESSAGE_LENGTH, info),))


def _type_error(fault: Fault, object_type: int) -> GistError:
    name = _FIELD_OF_TYPE.get(object_type, f"object type {object_type}")
    return GistError(fault, name, ((InfoType.OBJECT_TYPE, struct.pack("!H2x", object_type)),))


def _quote(whole_object: bytes) -> Info:
    quoted = whole_object[:_MAX_QUOTED]
    return InfoType.OBJECT_VALUE, struct.pack("!HH", len(quoted) // 4, 0) + quoted


def missing_object(field: str) -> GistError:
    return _type_error(Fault.MISSING_OBJECT, _OBJECTS[field].type)


def value_error(fault: Fault, comment: str, message: Message, *fields: str) -> GistError:
    """Returns an error about objects that are well formed, yet cannot be accepted."""
    quoted = (_quote(_encode_object(field, getattr(message, field))) for field in fields)
    return GistError(fault, comment, tuple(quoted))


def is_error(raw: bytes) -> bool:
    """Returns whether a message is an Error, even if it cannot be decoded.

    An Error is never answered, or two nodes would never stop.
    """
    return len(raw) >= COMMON_HEADER_SIZE and raw[6] & ~_C_FLAG == Kind.ERROR


def error_about(raw: bytes, error: GistError, nli: Nli | None = None) -> Message:
    """Returns the Error that answers `raw`. Give this node's `nli` only for a datagram."""
    error_class, code, subcode = error.fault.value
    known: dict[str | None, bytes] = {}
    if code != Fault.UNKNOWN_VERSION.value[1]:  # errors in the header quote no object (A.4.4.1)
        with suppress(GistError):
            for _, object_type, value in _split_objects(raw):
                if (field := _FIELD_OF_TYPE.get(object_type)) in ("mri", "session"):
                    with suppress(GistError):
                        _OBJECTS[field].decode(value)
                        known.setdefault(field, value)
    header = raw[:COMMON_HEADER_SIZE].ljust(COMMON_HEADER_SIZE, b"\0")
    data = ErrorData(
        error_class,
        code,
        subcode,
        header,
        known.get("session"),
        known.get("mri"),
        error.infos,
        error.comment if error.fault in _SELF_EXPLAINED else str(error),
        datagram=nli is not None,
        query_mode=nli is not None and bool(header[6] & _C_FLAG),
    )
    return Message(Kind.ERROR, nli=nli, error=data)


_SELF_EXPLAINED = (Fault.ENDPOINT_FOUND, Fault.UNKNOWN_NSLP)
"""These errors are shown by their comments alone, since their names would puzzle an operator."""
