"""Reads a PM's capture piece by piece."""

from __future__ import annotations

import struct

from msgspec.structs import replace

from flowsig.client.connection import Target
from flowsig.client.errors import checked
from flowsig.client.sender import Sender
from flowsig.nslp import uni

_RECORD_HEADER = struct.Struct("<8xI4x")
_FILE_HEADER_SIZE = 24


class Capture:
    POLL_SECONDS = 0.2

    def __init__(self, request: uni.CaptureRequest, target: Target | None = None) -> None:
        self._request, self._target = request, target
        self._is_first = True
        self.reply = uni.Reply("", uni.Outcome.UNCHANGED)
        """The last one."""

    def more(self, client: Sender) -> list[bytes]:
        """The pcap records since the last call."""
        reply = self.reply = client.send(self._request, self._target)
        if not reply.ok:
            return []
        # An update may have started the capture afresh.
        goes_on = self._is_first or reply.position >= self._request.since
        self._request = replace(self._request, since=reply.position if goes_on else 0)
        self._is_first = False
        records, start = [], _FILE_HEADER_SIZE
        while start + _RECORD_HEADER.size <= len(reply.pcap):
            end = start + _RECORD_HEADER.size + _RECORD_HEADER.unpack_from(reply.pcap, start)[0]
            records.append(reply.pcap[start:end])
            start = end
        return records

    def frames(self, client: Sender) -> list[bytes]:
        """Likewise, without their headers. Raises RequestError."""
        records = self.more(client)
        checked(self.reply)
        return [each[_RECORD_HEADER.size :] for each in records]


def from_now(service: str, pm: str, tenant: str, flow: str) -> Capture:
    return Capture(
        uni.CaptureRequest(service=service, pm=pm, tenant=tenant, flow=flow, since=uni.CAPTURE_END)
    )
