"""Reads a PM's capture piece by piece."""

import struct

from msgspec.structs import replace

from flowsig.client.connection import Target
from flowsig.client.errors import checked
from flowsig.client.sender import Sender
from flowsig.nslp import uni

_RECORD_HEADER = struct.Struct("<8xI4x")
_FILE_HEADER_SIZE = 24


class Capture:
    """Polls a PM's capture, and remembers how far it has read."""

    POLL_SECONDS = 0.2

    def __init__(self, request: uni.CaptureRequest, target: Target | None = None) -> None:
        self._request, self._target = request, target
        self._is_first = True
        self.reply = uni.Reply("", uni.Outcome.UNCHANGED)
        """This is the reply to the last poll."""

    def more(self, client: Sender) -> list[bytes]:
        """Returns the pcap records since the last call. After a failure, `reply` has the cause."""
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
        """Returns the frames since the last call, without pcap headers. Raises RequestError."""
        records = self.more(client)
        checked(self.reply)
        return [each[_RECORD_HEADER.size :] for each in records]


def from_now(service: str, pm: str, tenant: str, flow: str) -> Capture:
    """Returns a capture that skips the frames that the PM holds already."""
    return Capture(
        uni.CaptureRequest(service=service, pm=pm, tenant=tenant, flow=flow, since=uni.CAPTURE_END)
    )
