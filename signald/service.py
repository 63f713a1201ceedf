"""The protocol's state machine: every transition of a service, with hooks around each. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from flowsig.nslp.nni import Abort, Decision, Offer, Prepare, Report, Vote
from signald.protocol import commit, coordinator, participant
from signald.protocol.state import (
    Asked,
    Checked,
    Event,
    Hashed,
    Heard,
    Lost,
    Phase,
    Progress,
    Refusal,
    Repair,
    Reviewed,
    Routed,
    Service,
    Tick,
    Written,
)

if TYPE_CHECKING:
    from signald.protocol.node import Node

__all__ = ["Asked", "Event", "Heard", "Phase", "Refusal", "Service", "ServiceMachine"]

IDLE, ROUTING, PREPARING, UNDOING, WRITING, ANNOUNCING, FOLLOWING, VOTING, CHECKING = Phase


class Transition(NamedTuple):
    action: Callable[[Node, Service, Any], Phase | None]
    leads_to: tuple[Phase, ...] = ()
    """The phases that the action may return. It returns None to stay."""


def _nothing(node: Node, service: Service, event: Event) -> None:
    """The event is late, or has no meaning in this phase."""


IGNORE = Transition(_nothing)

_AT_HEAD: dict[type, Transition] = {
    Report: Transition(commit.take_report),
    Repair: Transition(commit.tell_pending),
    Vote: IGNORE,
    Routed: IGNORE,
    Checked: IGNORE,
    Lost: IGNORE,
    Progress: IGNORE,
    Tick: IGNORE,
}
_AFTER_HEAD: dict[type, Transition] = {
    Prepare: Transition(participant.prepare, (VOTING,)),
    Decision: Transition(participant.follow_decision, (FOLLOWING,)),
    Abort: Transition(participant.abort, (FOLLOWING,)),
    Offer: Transition(participant.take_offer),
    Repair: Transition(participant.ask_head),
}

TRANSITIONS: dict[Phase, dict[type, Transition]] = {
    IDLE: _AT_HEAD
    | {Asked: Transition(coordinator.begin, (ROUTING, CHECKING, PREPARING, WRITING))},
    ROUTING: _AT_HEAD
    | {
        Routed: Transition(coordinator.take_route, (CHECKING, PREPARING, IDLE)),
        Tick: Transition(coordinator.stop_routing, (IDLE,)),
    },
    CHECKING: _AT_HEAD
    | {
        Hashed: Transition(coordinator.take_hashed, (PREPARING, IDLE)),
        Reviewed: Transition(coordinator.take_review, (PREPARING, IDLE)),
        Checked: Transition(coordinator.take_ruling, (PREPARING, IDLE)),
    },
    PREPARING: _AT_HEAD
    | {
        Vote: Transition(coordinator.count_votes, (WRITING, UNDOING)),
        Lost: Transition(coordinator.count_votes, (WRITING, UNDOING)),
        Progress: Transition(coordinator.count_votes, (WRITING, UNDOING)),
        Tick: Transition(coordinator.count_votes, (WRITING, UNDOING)),
    },
    UNDOING: _AT_HEAD
    | {
        Progress: Transition(coordinator.finish_undoing, (IDLE, PREPARING)),
        Tick: Transition(coordinator.finish_undoing, (IDLE, PREPARING)),
        Lost: Transition(coordinator.stop_awaiting),
    },
    # While the next decision is being written, the last one is not spoken of.
    WRITING: _AT_HEAD
    | {
        Written: Transition(coordinator.commit, (ANNOUNCING, UNDOING, IDLE)),
        Report: IGNORE,
        Repair: IGNORE,
    },
    ANNOUNCING: _AT_HEAD
    | {
        Progress: Transition(coordinator.finish, (IDLE,)),
        Tick: Transition(coordinator.finish, (IDLE,)),
        Lost: Transition(coordinator.stop_awaiting),
    },
    FOLLOWING: _AFTER_HEAD | {Vote: IGNORE, Lost: IGNORE, Progress: IGNORE, Tick: IGNORE},
    VOTING: _AFTER_HEAD
    | {
        Vote: Transition(participant.vote, (FOLLOWING,)),
        Lost: Transition(participant.vote, (FOLLOWING,)),
        Progress: Transition(participant.vote, (FOLLOWING,)),
        Tick: Transition(participant.vote, (FOLLOWING,)),
    },
}


class ProtocolError(Exception):
    """The table has no such transition: a fault in Flowsig, or in a subclass."""


class ServiceMachine:
    """Subclass it, and name the subclass in `[signald] service-class`."""

    def before(self, service: Service, event: Event) -> None:
        """Called ahead of each transition. May raise Refusal for a request or a Prepare."""

    def after(self, service: Service, event: Event, previous: Phase) -> None:
        """Called after each transition; `service.phase` is the new phase."""

    def step(self, node: Node, service: Service, event: Event) -> None:
        kind = type(event.message) if isinstance(event, Heard) else type(event)
        previous = service.phase
        transition = TRANSITIONS[previous].get(kind)
        if transition is None:
            raise ProtocolError(f"{kind.__name__} has no transition from {previous.name}")
        if transition is IGNORE:
            return
        refusal = node.run_hook(self.before, service, event)
        if refusal and isinstance(event, Asked):
            coordinator.refuse(node, service, refusal)
            return
        if refusal and isinstance(event, Heard) and kind is Prepare:
            participant.refuse(node, event, refusal)
            return
        phase = transition.action(node, service, event) or previous
        if phase is not previous and phase not in transition.leads_to:
            raise ProtocolError(f"{kind.__name__} led from {previous.name} to {phase.name}")
        service.phase = phase
        node.run_hook(self.after, service, event, previous)
