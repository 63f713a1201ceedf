"""Opens a daemon's connections to other daemons. `server.py` is the side that accepts them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from flowsig.runtime.security import tls


@contextlib.asynccontextmanager
async def connecting(
    address: str,
    port: int,
    credentials: tls.Credentials | None,
    role: tls.Role,
    name: str = "",
    *,
    limit: int = 1 << 18,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """Connects to a server, and checks that its certificate has this role and name.

    The block reads the server's greeting. The connection stays open unless the block raises.
    `limit` is the longest line that can be read. Raises OSError and Untrusted.
    """
    context = credentials.client_context if credentials else None
    reader, writer = await asyncio.open_connection(address, port, ssl=context, limit=limit)
    try:
        if credentials is not None:
            credentials.expect(writer.get_extra_info("peercert"), role, name)
        yield reader, writer
    except BaseException:
        writer.transport.abort()
        raise
