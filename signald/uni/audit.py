"""Limits each caller's rate of requests, and records them in the audit log, events and metrics."""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

from flowsig.nslp import uni
from flowsig.nslp.uni import Outcome, Reply, Request
from flowsig.runtime import logs, privileges
from flowsig.runtime.errors import StartError
from flowsig.runtime.metrics import Durations
from flowsig.runtime.rate_limit import TokenBucket
from flowsig.runtime.security.tls import Identity, Role
from flowsig.runtime.settings import Settings, TenantSection
from signald.protocol.head.jobs import UNCONFIRMED
from signald.protocol.node import SignallingNode
from signald.uni import requests
from signald.uni.event_log import EventLog

AUDIT_FORMAT = 1
MAX_FIELD_LENGTH = 512
PCAP_HEADER_SIZE = 24
MAX_COMPLAINTS = 10
"""A second: so that those who are turned away cannot fill the disk."""

log = logging.getLogger(__name__)


class Auditor:
    """Stands between the connections and the handlers, so that every request passes through it."""

    def __init__(self, node: SignallingNode, settings: Settings) -> None:
        self._node = node
        self._buckets: dict[tuple[Role, str], TokenBucket] = {}
        self._complaints = TokenBucket()
        self._audit = -1
        self.events = EventLog(node)
        self.answered = Counter[tuple[type[Request], Outcome]]()
        self.setup_seconds = Durations()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Takes new settings, and opens the audit log again so that it can be rotated."""
        try:
            audit = privileges.open_log(settings.audit_log)
        except OSError as error:
            if error.errno not in logs.DISK_FAULTS:
                raise StartError(f"cannot write {settings.audit_log}: {error.strerror}") from None
            # Stored services must still load. Each entry then goes to the daemon's log.
            log.error("cannot write %s: %s", settings.audit_log, error.strerror)
            audit = -1
        self.close()
        self._settings, self._audit = settings, audit

    def close(self) -> None:
        if self._audit >= 0:
            os.close(self._audit)

    def serve(
        self, request: Request, caller: Identity, address: str, send: Callable[[Reply], None]
    ) -> None:
        """Serves a request unless its caller is over the rate limit, and records the reply."""
        started = time.monotonic()

        def respond(reply: Reply) -> None:
            send(reply)
            self.answered[type(request), reply.outcome] += 1
            if reply.outcome is Outcome.DONE and type(request) is uni.SetupRequest:
                self.setup_seconds.add(time.monotonic() - started)

        def respond_and_record(reply: Reply) -> None:
            respond(reply)
            self.events.note_request(request, reply, by, tenant)
            if not _is_idle_poll(request, reply):
                self._record(address, _entry(request, caller, reply))

        tenant, by = caller.tenant, f"{caller.role} {caller.name}"
        rate = self._settings.signald.request_rate
        if tenant is not None:
            rate = self._settings.tenants.get(tenant, TenantSection()).request_rate
        if not self._buckets.setdefault((caller.role, caller.name), TokenBucket()).take(rate):
            cause = f"{caller} has sent more than {rate} requests a second (request-rate)"
            respond(Reply(request.id, Outcome.REFUSED, self._node.me.name, cause))
            self.complain(address, cause)
        elif isinstance(request, uni.EventsRequest):
            respond(self.events.answer(request, tenant))
        else:
            reply_to = respond_and_record if request.is_audited else respond
            requests.serve(self._node, request, tenant, reply_to, by)

    def complain(self, address: str, cause: str) -> None:
        if self._complaints.take(MAX_COMPLAINTS):
            self._record(address, {"outcome": "turned-away", "cause": cause})

    def record_own(
        self, what: str, request: uni.SetupRequest | uni.DeleteRequest, reply: Reply
    ) -> None:
        """Records a set-up that the head has made by itself, such as a failover."""
        self.events.note_own(what, request, reply)
        me = Identity(Role.PLATFORM, self._node.me.name)
        self._record(
            "",
            _entry(request, me, reply)
            | {"request": "rollback" if what.startswith(UNCONFIRMED) else what},
        )

    def _record(self, address: str, entry: dict[str, object]) -> None:
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        fields = {"version": AUDIT_FORMAT, "time": when, "address": address} | entry
        kept = {
            name: value[:MAX_FIELD_LENGTH] if isinstance(value, str) else value
            for name, value in fields.items()
            if value
        }
        try:
            os.write(self._audit, json.dumps(kept).encode() + b"\n")
        except OSError as error:
            log.error("cannot write the audit log (%s): %s", error.strerror, kept)


def _is_idle_poll(request: Request, reply: Reply) -> bool:
    """Returns whether this is a poll for packets that has brought no new one."""
    if isinstance(request, uni.ObserveRequest):
        return reply.ok and not reply.text
    if not isinstance(request, uni.CaptureRequest) or not reply.ok:
        return False
    return request.since == reply.position and len(reply.pcap) <= PCAP_HEADER_SIZE


def _entry(request: Request, caller: Identity, reply: Reply) -> dict[str, object]:
    named = ("tenant", "service", "flow", "pm", "handler", "platform", "folder")
    return {
        "role": caller.role,
        "name": caller.name,
        "certificate": f"{caller.serial:x}" if caller.serial else "",
        "request": type(request).__name__.removesuffix("Request").lower(),
        "id": request.id,
        **{name: getattr(request, name, "") for name in named},
        "set": request.entries.name if isinstance(request, uni.SetChangeRequest) else "",
        "edit": getattr(request, "edit", ""),
        "outcome": reply.outcome,
        "generation": reply.generation,
        "cause": reply.cause and f"{reply.platform}: {reply.cause}",
    }
