"""What is known of one service of a folder, from its comparison to its outcome."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Self

from msgspec import Struct

from flowsig.client.applying import Change, remarks_of
from flowsig.fpr.describe.diff import Difference
from flowsig.lang.steps import Target, Wanted
from flowsig.nslp import broker, broker_api, uni
from flowsig.nslp.model import ServiceKey, Unconfirmed


class Action(StrEnum):
    """What `apply` does with a service."""

    SET_UP = "set-up"
    UPDATE = "update"
    DELETE = "delete"
    NONE = "none"
    CONFIRM = "confirm"
    UNKNOWN = "unknown"
    """It could not be compared with what runs."""


class Entry(Struct):
    """A service that has a file in the folder, or that is to be pruned."""

    file: str
    service: str
    tenant: str
    flow: str | None
    """It is None for a broker's service."""
    action: Action
    wanted: Wanted | None = None
    change: Change | None = None
    differences: Sequence[Difference] = ()
    key: ServiceKey | None = None
    """Of the service that runs."""
    deletion: tuple[uni.DeleteRequest, Target] | None = None
    placement: broker.Plan | None = None
    refusal: str = ""
    """Why it would be refused."""
    remarks: Sequence[str] = ()
    outcome: uni.Outcome | None = None
    """It is None until its request is sent."""
    cause: str = ""
    generation: int = 0
    pending: Sequence[str] = ()
    unconfirmed: Unconfirmed | None = None

    @classmethod
    def of(cls, file: str, wanted: Wanted, action: Action, **more: Any) -> Self:
        request = wanted.step.request
        if isinstance(request, broker_api.Send):
            intent = request.intent
            return cls(file, intent.service, intent.tenant, None, action, wanted, **more)
        assert isinstance(request, uni.SetupRequest)
        entry = cls(file, request.service, request.tenant, request.flow, action, wanted, **more)
        if entry.change and (found := entry.change.found):
            entry.key, entry.generation = found.key, found.generation
            entry.unconfirmed = found.unconfirmed
        return entry

    @property
    def changes(self) -> bool:
        return self.action in (Action.SET_UP, Action.UPDATE, Action.DELETE)

    @property
    def is_degraded(self) -> bool:
        """Such a service is sent again, since that mends a copy that differs."""
        return bool(self.change and self.change.found and self.change.found.cause)

    @property
    def has_failed(self) -> bool:
        return self.outcome in (uni.Outcome.REFUSED, uni.Outcome.UNKNOWN)

    def take(self, reply: uni.Reply) -> None:
        self.outcome, self.remarks, self.pending = reply.outcome, remarks_of(reply), reply.pending
        self.cause = f"at {reply.platform}: {reply.cause}" if reply.platform else reply.cause
        if reply.ok:
            self.generation, self.unconfirmed = reply.generation, reply.unconfirmed
