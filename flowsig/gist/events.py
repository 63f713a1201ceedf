"""What a GistNode asks of the program that runs it."""

import msgspec

from flowsig.gist.api import NetworkNotification, RecvMessage


class SendDatagram(msgspec.Struct, frozen=True):
    """Send this UDP datagram from the node's listening port."""

    address: str
    port: int
    data: bytes


class Connect(msgspec.Struct, frozen=True):
    """Open a TCP connection, with TLS if the node is secure, and call `connected` or `closed`."""

    connection: int
    address: str
    port: int


class Write(msgspec.Struct, frozen=True):
    """Write these bytes to a connection."""

    connection: int
    data: bytes


class Close(msgspec.Struct, frozen=True):
    """Close this connection, which may still be opening. The node has forgotten it."""

    connection: int
    cause: str


Event = SendDatagram | Connect | Write | Close | RecvMessage | NetworkNotification
