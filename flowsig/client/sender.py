"""The part of `Client` that its helpers use, so that they need not import it."""

from collections.abc import Iterable
from typing import Protocol

from flowsig.client.connection import Target
from flowsig.nslp import broker_api, uni


class Sender(Protocol):
    """Sends requests and returns their replies. `Client` documents each method."""

    target: Target

    def send(self, request: uni.Request, target: Target | None = None) -> uni.Reply: ...

    def send_all(
        self, requests: Iterable[uni.Request], in_flight: int = 32, target: Target | None = None
    ) -> list[uni.Reply]: ...

    def platform_at(self, target: Target) -> str: ...

    def ask(self, request: broker_api.Request, timeout: float = 30.0) -> broker_api.Reply: ...
