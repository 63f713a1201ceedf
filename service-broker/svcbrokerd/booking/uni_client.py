"""Sends requests to the Service-UNIs of the domain's platforms, many at a time."""

from msgspec.structs import replace

from flowsig.client.async_connection import AsyncConnection
from flowsig.nslp.broker import Registration
from flowsig.nslp.uni import Reply, Request
from flowsig.runtime.security import tls


class Heads:
    """Keeps one connection to each platform that has been asked."""

    def __init__(self, credentials: tls.Credentials | None) -> None:
        self._credentials = credentials
        self._connections: dict[tuple[str, str, int], AsyncConnection] = {}

    async def send(self, head: Registration, request: Request) -> Reply:
        """Sends the request under a new id. A refusal names no platform if none was reached."""
        where = head.platform.name, head.service_address or head.platform.address, head.service_port
        if where not in self._connections:
            self._connections[where] = AsyncConnection(*where, self._credentials)
        return await self._connections[where].send(replace(request, id=""))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
