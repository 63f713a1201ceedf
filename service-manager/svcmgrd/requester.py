"""Sends one request to a platform or a broker, and prints the result."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from flowsig.lang import CommandError
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import Ask, Send, Target
from flowsig.nslp import uni
from flowsig.nslp.messages import UNKNOWN_TYPE
from flowsig.runtime import settings
from flowsig.runtime.terminal import Terminal, complain
from flowsig.text import quoted
from svcmgrd import capture
from svcmgrd.exchange import Exchange
from svcmgrd.output import json, text
from svcmgrd.progress import Progress

if TYPE_CHECKING:
    from flowsig.client import Client
    from flowsig.client.heads import Answer
    from svcmgrd.directory import Directory


class Requester:
    """Holds the client and the choice between text and JSON, which all steps of a session share."""

    def __init__(self, config: str | None, *, as_json: bool) -> None:
        self.settings, self.as_json = settings.for_operator(config), as_json
        self.output = json if as_json else text
        self.used: Sequence[Target] = ()
        """Where the requests up to the present step go, the latest first."""
        self.has_differences = False
        """Whether a `plan --exit-code` has found one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "client" in vars(self):
            self.client.close()

    @cached_property
    def client(self) -> Client:
        """The client is made on first use, as only a command that sends needs the certificates."""
        from flowsig.client import Client

        return Client(settings=self.settings)

    @property
    def directory(self) -> Directory:
        from svcmgrd.directory import Directory

        return Directory(self.client, self.used)

    def ask(self, out: Terminal, planned: Planned, ask: Ask) -> bool:
        """Sends a request to the broker and prints the result. Returns whether it succeeded."""
        from svcmgrd.output.broker import Answer as BrokerAnswer
        from svcmgrd.output.broker import print_json, print_text

        started = time.perf_counter()
        reply = self.client.ask(ask.request, ask.timeout_ms / 1000)
        answer = BrokerAnswer(
            planned.command, ask.request, reply, (time.perf_counter() - started) * 1000
        )
        if not reply.ok:
            complain(str(CommandError(answer.summary(), planned.place)))
        (print_json if self.as_json else print_text)(out, answer)
        return reply.ok

    def send(self, out: Terminal, planned: Planned, send: Send, notes: Sequence[str] = ()) -> bool:
        """Sends a request to a platform and prints the result. Returns whether it succeeded."""
        from flowsig.client.errors import RequestError

        target = send.target or self.client.target
        interrupted, written, asked = False, capture.Written(), list["Answer"]()
        started = time.perf_counter()
        try:
            target = send.target or self._target_for(send.request)
            if isinstance(send.request, uni.ListRequest):
                reply, asked = self.directory.listing(send.request, send.target)
            elif send.output:
                reply = capture.save(self.client, replace(send, target=target), written)
            else:
                with Progress(planned.command, doing="waiting for the reply"):
                    reply = self.client.send(send.request, target)
        except RequestError as error:
            reply = uni.Reply("", uni.Outcome.REFUSED, error.platform, error.cause)
        except KeyboardInterrupt:
            interrupted, reply = True, uni.Reply("", uni.Outcome.UNKNOWN, cause="interrupted")
        elapsed_ms = (time.perf_counter() - started) * 1000
        if reply.ok and isinstance(send.request, uni.ShowRequest) and not reply.services:
            cause = f"there is no service {quoted(send.request.service)}"
            reply = replace(reply, outcome=uni.Outcome.REFUSED, cause=cause)
        if UNKNOWN_TYPE in reply.cause:
            reply = replace(reply, cause=f"upgrade it first: {reply.cause}")
        if notes:
            reply = replace(
                reply, remarks=(*reply.remarks, *(uni.Remark("note", e) for e in notes))
            )
        exchange = Exchange(
            planned.command,
            send.label,
            target,
            send.request,
            reply,
            elapsed_ms,
            send.output,
            written,
            asked,
        )
        if not reply.ok:
            complain(str(CommandError(exchange.summary(), planned.place)))
        self.output.print_exchange(out, exchange)
        if interrupted:
            raise KeyboardInterrupt
        return reply.ok

    def _target_for(self, request: uni.Request) -> Target:
        """Finds the head of the service that a request names. Raises RequestError."""
        if isinstance(request, uni.ShowRequest):
            return self.directory.head_of(request.service, ("", ""))
        if not isinstance(request, uni.NamedRequest):
            return self.client.target
        directory, selected = self.directory, (request.tenant, request.flow)
        is_of_past = isinstance(
            request, uni.HistoryRequest | uni.RollbackRequest | uni.ConfirmRequest
        )
        if is_of_past and len(directory.all) > 1:
            return directory.only(request.service, selected, None, with_deleted=True)[1].target
        return directory.head_of(request.service, selected)
