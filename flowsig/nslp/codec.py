"""Type-length-value objects, driven by the `Tag`s on a class's fields. See docs/protocol.md."""

import hashlib
import struct
import types
from collections.abc import Callable
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

import msgspec

from flowsig.nslp.model import (
    Action,
    Connection,
    Fpro,
    Generation,
    Interface,
    Platform,
    Pm,
    ServiceKey,
)
from flowsig.nslp.wire import Object, Tag

HEADER = struct.Struct("!HI")
TYPE_BITS = 0x0FFF
# What to do with an unknown object: the A and B bits of RFC 5971 §A.2.1.
TREATMENT_BITS = 0xC000
IGNORE = 0x4000
FORWARD = 0x8000

# These are sent and stored many times over, and keep their bytes.
_KEEP_BYTES = (Fpro, Generation, Platform, Pm, ServiceKey)
# These recur from service to service or from message to message, and are decoded once.
_SHARED = (Action, Connection, Fpro, Interface, Platform, Pm, ServiceKey)
_MAX_SHARED = 4096

Value = TypeVar("Value", bound=Object)


class DecodeError(ValueError):
    """The bytes are no NSLP message."""


class Field(NamedTuple):
    name: str
    tag: Tag
    kind: Any
    repeated: bool
    default: object


@cache
def fields(kind: type[Object]) -> tuple[Field, ...]:
    """A class's fields in the order in which they are sent."""
    result = []
    for field in msgspec.structs.fields(kind):
        if field.name == "unknown":
            continue
        inner, tag = get_args(field.type)
        repeated = get_origin(inner) is tuple
        if repeated or isinstance(inner, types.UnionType):
            inner = get_args(inner)[0]
        result.append(Field(field.name, tag, inner, repeated, field.default))
    return tuple(sorted(result, key=lambda each: each.tag.number))


def encode(value: Object) -> bytes:
    """Encodes an object. Equal values give equal bytes, so digests may be taken of them."""
    return _writer(type(value))(value)


def digest(generation: Generation) -> bytes:
    """Returns a hash of a generation's whole content. It is worked out only once."""
    memo: dict[str, bytes] = generation.__dict__
    if "digest" not in memo:
        memo["digest"] = hashlib.sha256(encode(generation)).digest()[:8]
    return memo["digest"]


def decode(kind: type[Value], data: bytes) -> Value:
    """Reads an object of the given class, or raises DecodeError."""
    return cast(Value, _reader(kind)(data))


def prepare(kind: type[Object]) -> None:
    _reader(kind)
    _writer(kind)


def _write_number(number: int) -> bytes:
    return number.to_bytes((number.bit_length() + 7) // 8)


def _read_number(data: bytes) -> int:
    number = int.from_bytes(data)
    if len(data) > 8 or number >> 63:
        raise DecodeError("a number is not below 2**63")
    return number


def _read_flag(data: bytes) -> bool:
    number = _read_number(data)
    if number > 1:
        raise DecodeError("a flag is neither 0 nor 1")
    return bool(number)


@cache
def _writer(kind: Any) -> Callable[[Any], bytes]:
    if issubclass(kind, str):
        return str.encode
    if kind is bytes:
        return bytes
    if issubclass(kind, int):
        return _write_number
    plan = [
        (
            field.name,
            field.tag.number | (FORWARD if field.tag.optional else 0),
            _writer(field.kind),
            field.repeated,
            field.default,
        )
        for field in fields(kind)
    ]
    pack = HEADER.pack

    def write(value: Object) -> bytes:
        parts: list[bytes] = []
        for name, word, write_item, repeated, default in plan:
            content = getattr(value, name)
            if repeated:
                for item in content:
                    body = write_item(item)
                    parts += pack(word, len(body)), body
            elif content != default:
                body = write_item(content)
                parts += pack(word, len(body)), body
        parts += value.unknown
        return b"".join(parts)

    def write_once(value: Object) -> bytes:
        memo: dict[str, bytes] = value.__dict__
        if "wire" not in memo:
            memo["wire"] = write(value)
        return memo["wire"]

    return write_once if kind in _KEEP_BYTES else write


@cache
def _reader(kind: Any) -> Callable[[bytes], Any]:
    if issubclass(kind, StrEnum):
        return {member.encode(): member for member in kind}.__getitem__
    if not issubclass(kind, Object):
        simple: dict[type, Callable[[bytes], Any]] = {
            str: bytes.decode,
            bytes: bytes,
            int: _read_number,
            bool: _read_flag,
        }
        return simple[kind]
    read = _object_reader(kind)
    if kind not in _SHARED:
        return read
    shared = lru_cache(maxsize=256)(read)
    return lambda data: shared(data) if len(data) <= _MAX_SHARED else read(data)


def _object_reader(kind: type[Object]) -> Callable[[bytes], Object]:
    plan = {
        each.tag.number: (each.name, _reader(each.kind), each.repeated) for each in fields(kind)
    }
    required = [each.name for each in fields(kind) if each.default is msgspec.NODEFAULT]
    unpack, header_size, title = HEADER.unpack_from, HEADER.size, kind.__name__
    keeps_bytes = kind in _KEEP_BYTES

    def read(data: bytes) -> Object:
        values: dict[str, Any] = {}
        lists: dict[str, list[Any]] = {}
        end, total, name = 0, len(data), ""
        try:
            while end < total:
                word, length = unpack(data, end)
                start = end + header_size
                end = start + length
                if end > total:
                    raise DecodeError(f"an object runs past the end of its {title}")
                known = plan.get(word & TYPE_BITS)
                if known is None:
                    if word & TREATMENT_BITS == FORWARD:
                        lists.setdefault("unknown", []).append(data[start - header_size : end])
                    elif word & TREATMENT_BITS != IGNORE:
                        raise DecodeError(
                            f"{title} has the mandatory object {word & TYPE_BITS}, "
                            "which this version of Flowsig does not know"
                        )
                    continue
                name, read_item, repeated = known
                if repeated:
                    lists.setdefault(name, []).append(read_item(data[start:end]))
                elif name in values:
                    raise DecodeError(f"{title} has its {name} twice")
                else:
                    values[name] = read_item(data[start:end])
        except struct.error:
            raise DecodeError(f"{title} ends inside an object's header") from None
        except UnicodeDecodeError:
            raise DecodeError(f"the {name} of {title} is not UTF-8") from None
        except KeyError:
            raise DecodeError(f"the {name} of {title} is not a known word") from None
        for name, items in lists.items():
            values[name] = tuple(items)
        try:
            value = kind(**values)
        except TypeError:
            missing = next(each for each in required if each not in values)
            raise DecodeError(f"{title} lacks its {missing}") from None
        if keeps_bytes:
            value.__dict__["wire"] = data
        return value

    return read
