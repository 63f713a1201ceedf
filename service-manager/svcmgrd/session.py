"""Carries out what commands leave to be done: sends the requests and prints the results."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from flowsig.lang import CommandError, Interpreter
from flowsig.lang.interpreter import Planned
from flowsig.lang.steps import Ask, CheckFpr, Filing, Quit, Send, TraceFpr, Wanted, Watch
from flowsig.nslp import uni
from flowsig.runtime import settings
from flowsig.runtime.terminal import Terminal, complain
from flowsig.text import quoted
from svcmgrd import capture
from svcmgrd.exchange import Exchange
from svcmgrd.output import catalogue, json, text

if TYPE_CHECKING:
    from flowsig.client import Client


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2


def new_interpreter() -> Interpreter:
    return Interpreter(catalogue.CATALOGUE)


class Session:
    def __init__(self, config: str | None, *, as_json: bool) -> None:
        self.settings = settings.for_operator(config)
        self.has_quit = False
        output = json if as_json else text
        self._print_step, self._print_exchange = output.print_step, output.print_exchange
        self._as_json = as_json

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "client" in vars(self):
            self.client.close()

    @cached_property
    def client(self) -> Client:
        """Only a command that sends something needs the certificates."""
        from flowsig.client import Client

        return Client(settings=self.settings)

    def carry_out(self, plan: list[Planned]) -> Status:
        """Stops at the first failure. Raises CommandError and StartError before it sends."""
        steps = [(e.place, e.step.step if isinstance(e.step, Wanted) else e.step) for e in plan]
        sends = [(place, step) for place, step in steps if isinstance(step, Send)]
        for place, send in sends:
            if cause := capture.unwritable(send.output):
                raise CommandError(cause, place)
        if sends:
            _ = self.client
        if any(isinstance(step, Ask) for _, step in steps):
            _ = self.client.broker
        # A capture on standard output has it to itself.
        is_taken = any(send.output == "-" for _, send in sends)
        out = Terminal(sys.stderr if is_taken else sys.stdout)
        for planned in plan:
            step = planned.step
            if isinstance(step, Quit):
                self.has_quit = True
            elif isinstance(step, Ask):
                if not self.ask(out, planned, step):
                    return Status.FAILED
            elif isinstance(step, Filing):
                from svcmgrd import apply

                if not apply.carry_out(out, planned, self, self._as_json):
                    return Status.FAILED
            elif isinstance(step, CheckFpr | TraceFpr):
                from svcmgrd import check

                if cause := check.carry_out(out, planned.command, step, self._as_json):
                    complain(planned.failure(cause))
                    return Status.FAILED
            elif isinstance(step, Watch):
                from svcmgrd import monitor

                if cause := monitor.carry_out(out, planned.command, step, self, self._as_json):
                    complain(planned.failure(cause))
                    return Status.FAILED
            elif not isinstance(step, Send):
                self._print_step(out, planned.command, step)
            elif not self.send(out, planned, step):
                return Status.FAILED
        return Status.DONE

    def ask(self, out: Terminal, planned: Planned, ask: Ask) -> bool:
        from svcmgrd.output.broker import Answer, print_json, print_text

        started = time.perf_counter()
        reply = self.client.ask(ask.request, ask.timeout_ms / 1000)
        answer = Answer(planned.command, ask.request, reply, (time.perf_counter() - started) * 1000)
        if not reply.ok:
            complain(str(CommandError(answer.summary(), planned.place)))
        (print_json if self._as_json else print_text)(out, answer)
        return reply.ok

    def send(self, out: Terminal, planned: Planned, send: Send, notes: Sequence[str] = ()) -> bool:
        target = send.target or self.client.target
        interrupted, written = False, capture.Written()
        started = time.perf_counter()
        try:
            if send.output:
                reply = capture.save(self.client, send, written)
            else:
                reply = self.client.send(send.request, target)
        except KeyboardInterrupt:
            interrupted, reply = True, uni.Reply("", uni.Outcome.UNKNOWN, cause="interrupted")
        elapsed_ms = (time.perf_counter() - started) * 1000
        if reply.ok and isinstance(send.request, uni.ShowRequest) and not reply.services:
            cause = f"there is no service {quoted(send.request.service)}"
            reply = replace(reply, outcome=uni.Outcome.REFUSED, cause=cause)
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
        )
        if not reply.ok:
            complain(str(CommandError(exchange.summary(), planned.place)))
        self._print_exchange(out, exchange)
        if interrupted:
            raise KeyboardInterrupt
        return reply.ok
