"""The Python client, blocking and for asyncio. See docs/python.md.

Start at `blocking`, which has `Client`; `asynchronous` runs its methods in threads. `protocol` is
the Service-UNI without I/O, driven by `connection` and, for daemons, `async_connection`. `broker`
talks to brokers. `applying`, `finding`, `watching` and `captures` build on requests.
"""

from typing import TYPE_CHECKING

from flowsig.client.blocking import Applied, Client
from flowsig.client.errors import OutcomeUnknown, Refused, RequestError
from flowsig.runtime.errors import StartError

if TYPE_CHECKING:
    from flowsig.client.asynchronous import AsyncClient
else:

    def __getattr__(name: str) -> object:
        # Commands start faster without asyncio.
        if name != "AsyncClient":
            raise AttributeError(f"module {__name__} has no attribute {name}")
        from flowsig.client.asynchronous import AsyncClient

        return AsyncClient


__all__ = [
    "Applied",
    "AsyncClient",
    "Client",
    "OutcomeUnknown",
    "Refused",
    "RequestError",
    "StartError",
]
