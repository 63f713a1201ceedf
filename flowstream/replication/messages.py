"""What two replicas say to each other: MessagePack, each message after its length.

A receiver calls each sibling. It gets all news unasked, and may ask for the rest.
"""

import asyncio
import struct

import msgspec

from flowsig.nslp.model import ServiceKey

VERSION = 1
SILENCE_SECONDS = 2.0
"""Either end hangs up once it has heard nothing for so long."""

_LENGTH = struct.Struct("!I")
_MAX_BYTES = 2 << 20


class Name(msgspec.Struct, frozen=True, array_like=True):
    """Names a table of flow state so that a sibling finds its counterpart."""

    service: ServiceKey
    pm: str
    type: str
    ordinal: int
    """How many PMs of that type come before it."""
    table: str
    form: str


class _Message(msgspec.Struct, frozen=True, array_like=True):
    """The base of all messages."""


class Hello(_Message, frozen=True, tag=1):
    version: int
    platform: str


class Ping(_Message, frozen=True, tag=2):
    """Comes back once all news up to then has been sent."""

    sent: float


class Rows(_Message, frozen=True, tag=3):
    name: Name
    clock: int
    """The sender's monotonic clock, in nanoseconds."""
    records: bytes
    is_news: bool
    """The rows have just changed. Else they answer a Check or a Copy."""


class Check(_Message, frozen=True, tag=4):
    """Asks which of these rows are gone."""

    name: Name
    keys: bytes


class Copy(_Message, frozen=True, tag=5):
    """Asks for all rows of a service, or for those of its tables with deadlines."""

    service: ServiceKey
    is_refresh: bool


class Done(_Message, frozen=True, tag=6):
    """Ends an answer. Only a replica that carries traffic answers a Check or a Copy whole."""

    is_whole: bool
    names: tuple[Name, ...] = ()
    """The tables that were copied."""


class Lost(_Message, frozen=True, tag=7):
    """Some news was not sent: of that service, or of any."""

    service: ServiceKey | None = None


class Confirm(_Message, frozen=True, tag=60):
    """Asks a replica without traffic whether it has no flows but those of the replicas with it."""

    service: ServiceKey


Message = Hello | Ping | Rows | Check | Copy | Done | Lost | Confirm
decode = msgspec.msgpack.Decoder(Message).decode


def encode(message: Message) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data


def send(writer: asyncio.StreamWriter, message: Message) -> None:
    if not writer.is_closing():
        writer.write(encode(message))


async def receive(reader: asyncio.StreamReader) -> Message:
    """Raises OSError for whatever ends the connection."""
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            if size > _MAX_BYTES:
                raise ConnectionError("it sent too long a message")
            message: Message = decode(await reader.readexactly(size))
            return message
    except asyncio.IncompleteReadError:
        raise ConnectionError("it hung up") from None
    except msgspec.DecodeError as error:
        raise ConnectionError(f"it sent no message of version {VERSION}: {error}") from None
