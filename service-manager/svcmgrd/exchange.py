"""A request with its reply, and the sentence that sums them up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from flowsig.lang.steps import Target
from flowsig.lang.syntax import as_word
from flowsig.nslp import uni
from svcmgrd.capture import Written

if TYPE_CHECKING:
    from flowsig.client.heads import Answer

RouteRequest = uni.SetupRequest | uni.DeleteRequest | uni.NotifyRequest
"""The requests that go to every platform of a route, and whose results are printed alike."""


class Exchange(Struct, frozen=True):
    """A request to a platform that has been answered, with all that is printed about it."""

    command: str
    label: str
    target: Target
    request: uni.Request
    reply: uni.Reply
    elapsed_ms: float
    output: str
    written: Written
    asked: Sequence[Answer] = ()
    """For a list of services: each platform that was asked."""

    @property
    def follow_up(self) -> str:
        """The command that shows how a change ended, if its outcome is unknown."""
        request, where = self.request, f"{self.target[0]} {self.target[1]}"
        if self.reply.outcome is not uni.Outcome.UNKNOWN:
            return ""
        if isinstance(request, uni.WriteRequest):
            return f"pm-read {as_word(request.service)} {as_word(request.pm)} config {where}"
        if isinstance(request, uni.SetChangeRequest):
            return f"set-show {as_word(request.service)} {request.entries.name}"
        if isinstance(request, uni.RollbackRequest | uni.ConfirmRequest):
            return f"history {as_word(request.service)}"
        if isinstance(request, uni.SetupRequest | uni.DeleteRequest):
            return f"service-show {as_word(request.service)} {where}"
        return ""

    def summary(self) -> str:
        """Returns one line that says how the request ended."""
        reply, took = self.reply, f"{self.elapsed_ms:.1f} ms"
        if reply.ok:
            text = f"{self._success()} in {took}"
        elif reply.outcome is uni.Outcome.UNKNOWN:
            text = f"outcome unknown after {took}: {reply.cause}"
            text += f"; to find out, run: {self.follow_up}" if self.follow_up else ""
        else:
            where = f" at {reply.platform}" if reply.platform else ""
            text = f"failed{where} after {took}: {reply.cause}"
        return f"{self.label or self.command}: {text}"

    def _success(self) -> str:
        request, reply = self.request, self.reply
        if isinstance(request, uni.WriteRequest):
            what = f"{request.handler} of {request.pm}"
            if reply.outcome is uni.Outcome.UNCHANGED:
                return f"{what} is unchanged at generation {reply.generation}; answered"
            return f"{what} written" + f", as generation {reply.generation}," * bool(reply.replaced)
        if isinstance(request, uni.SetChangeRequest):
            how = "is unchanged; answered" if reply.outcome is uni.Outcome.UNCHANGED else "changed"
            return f"set {request.entries.name} {how}"
        if isinstance(request, uni.RollbackRequest | uni.ConfirmRequest):
            subject, generation = f"service {request.service}", f"generation {reply.generation}"
            if reply.outcome is uni.Outcome.UNCHANGED:
                return f"{subject} is unchanged at {generation}; answered"
            if isinstance(request, uni.ConfirmRequest):
                return f"{generation} of {subject} confirmed"
            return f"{subject} updated to {generation}, by a {reply.text},"
        if isinstance(request, uni.CaptureRequest):
            count = self.written.packets
            packets = f"{count} packet{'s' * (count != 1)}"
            return f"wrote {self.written.bytes} bytes ({packets}) to {self.output}"
        if isinstance(request, uni.DrainRequest):
            if reply.outcome is uni.Outcome.UNCHANGED:
                state = "not drained" if request.undoes else "drained already"
                return f"{request.platform} is {state}; answered"
            return f"{request.platform} {'un' * request.undoes}drained"
        if not isinstance(request, RouteRequest):
            return "done"
        service = f"service {request.service} (tenant {request.tenant}, flow {request.flow})"
        unchanged = reply.outcome is uni.Outcome.UNCHANGED
        if isinstance(request, uni.NotifyRequest):
            return f"{service} notified"
        if isinstance(request, uni.DeleteRequest):
            return f"{service} " + ("does not exist; answered" if unchanged else "deleted")
        if unchanged:
            return f"{service} is unchanged at generation {reply.generation}; answered"
        if reply.replaced:
            return f"{service} updated to generation {reply.generation}"
        return f"{service} set up"
