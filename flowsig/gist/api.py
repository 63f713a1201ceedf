"""GIST's service API (after RFC 5971, appendix B), as signald and transportd speak it.

signald connects to transportd's local socket. A message is one frame: a version byte, then a
msgpack array that starts with the message's name.
"""

from typing import Annotated

import msgspec

VERSION = 1
MAX_PAYLOAD = 16 * 1024 * 1024


class ApiError(ValueError):
    """The bytes are not a message of this API."""


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """A platform, and the IP address and port on which its transportd listens."""

    name: str
    address: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """The base of the API's messages, which gives them their encoding."""


class Register(_Message, frozen=True):
    """Says that signald is there. It is sent twice a second, so that either daemon may restart."""


class SendMessage(_Message, frozen=True):
    """Asks for `data` to be delivered in order and at most once.

    A failure comes as a NetworkNotification.
    """

    peer: Peer
    data: bytes


class Registered(_Message, frozen=True):
    """The answer to each Register. A new `instance` means that transportd has restarted."""

    instance: str


class RecvMessage(_Message, frozen=True):
    """Brings a payload.

    `peer.name` comes from the verified certificate, and `peer` can be answered.
    """

    peer: Peer
    data: bytes


class NetworkNotification(_Message, frozen=True):
    """The peer was reached, or it was lost and what was on its way to it may be lost too."""

    peer: Peer
    up: bool
    cause: str


Message = Register | SendMessage | Registered | RecvMessage | NetworkNotification

_VERSION_BYTE = bytes([VERSION])
_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    """Returns a message's frame."""
    return _VERSION_BYTE + _encoder.encode(message)


def decode(frame: bytes) -> Message:
    """Returns the message in a frame, or raises ApiError."""
    if not frame:
        raise ApiError("an empty frame")
    if frame[0] != VERSION:
        raise ApiError(f"service API version {frame[0]}; this program speaks {VERSION}")
    try:
        return _decoder.decode(memoryview(frame)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"not a service API message: {error}") from None
