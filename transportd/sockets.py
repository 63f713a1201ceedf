"""The listening sockets, and this host's address towards a peer."""

import errno
import os
import socket

from flowsig.gist.objects import canonical_address
from flowsig.runtime.errors import StartError
from flowsig.runtime.server import family_of

_ANY_IPV4, _ANY = "0.0.0.0", "::"


def explain(number: int | None) -> str:
    """Returns an errno's text, to be used as part of a sentence."""
    if number in (errno.ECONNRESET, errno.EPIPE):
        return "the connection was reset"
    return os.strerror(number or 0).lower()


class Endpoint:
    """Where transportd listens. `::` stands for every address of both families."""

    def __init__(self, address: str, port: int) -> None:
        try:
            self.address = canonical_address(address)
        except ValueError as error:
            raise StartError(f"sigmgr-api-addr: {error}") from None
        self.port = port
        self._addresses = (_ANY, _ANY_IPV4) if self.address == _ANY else (self.address,)

    def bind(self, kind: socket.SocketKind) -> list[socket.socket]:
        return [self._bind(address, kind) for address in self._addresses]

    def _bind(self, address: str, kind: socket.SocketKind) -> socket.socket:
        try:
            bound = socket.socket(family_of(address), kind | socket.SOCK_NONBLOCK)
            if bound.family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if kind == socket.SOCK_STREAM:
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind((address, self.port))
        except OSError as error:
            protocol = "TCP" if kind == socket.SOCK_STREAM else "UDP"
            raise StartError(
                f"cannot listen on {address}, {protocol} port {self.port} (sigmgr-api-addr and"
                f" sigmgr-api-port): {explain(error.errno)}"
            ) from None
        return bound

    def source_for(self, peer: str) -> str:
        """Returns this host's address towards a peer, or raises ValueError with the reason."""
        family = family_of(peer)
        if all(family_of(address) != family for address in self._addresses):
            raise ValueError(
                f"this platform signals from {self.address}, of another IP version;"
                " `sigmgr-api-addr = ::` serves both"
            )
        if self.address not in (_ANY, _ANY_IPV4):
            return self.address
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((peer, self.port))  # picks a route and sends nothing
                return str(probe.getsockname()[0])
        except OSError as error:
            raise ValueError(explain(error.errno)) from None
