"""The sockets on which daemons wait for connections."""

from __future__ import annotations

import os
import socket
from pathlib import Path

from flowsig.runtime.errors import StartError


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def on_port(address: str, port: int, backlog: int) -> socket.socket:
    """It does not block. `::` stands for every address of both families."""
    try:
        listener = socket.create_server(
            (address, port),
            family=family_of(address),
            backlog=backlog,
            dualstack_ipv6=address == "::",
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address} port {port}: {cause}") from None
    listener.setblocking(False)
    return listener


def on_path(path: Path) -> socket.socket:
    """It does not block, and only the file's owner can connect."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen()
    listener.setblocking(False)
    return listener
