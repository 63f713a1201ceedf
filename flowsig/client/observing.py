"""Follows a service's packets, with what becomes of each."""

import json
import secrets
from typing import Any

from flowsig.client.connection import Target
from flowsig.client.errors import checked
from flowsig.client.sender import Sender
from flowsig.nslp import uni


class Observation:
    """Polls the platforms of a route. They stop recording soon after the last poll."""

    def __init__(
        self, service: str, pattern: str, tenant: str, flow: str, target: Target | None = None
    ) -> None:
        number = secrets.randbits(62) | 1
        self._request = uni.ObserveRequest(
            service=service, tenant=tenant, flow=flow, pattern=pattern, observer=number
        )
        self._target = target
        self.remarks: tuple[uni.Remark, ...] = ()
        """The platforms whose packets the last poll lacks, each with the cause."""

    def more(self, client: Sender) -> list[dict[str, Any]]:
        """Returns the entries since the last call, by their times. Raises RequestError."""
        reply = checked(client.send(self._request, self._target))
        self.remarks = reply.remarks
        entries = (json.loads(line) for line in reply.text.split("\n") if line)
        return sorted(entries, key=lambda each: str(each["timestamp"]))
