"""The protocol's state machine: every transition of a service, with hooks around each. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from flowsig.nslp.nni import Abort, Decision, Offer, Prepare, Report, Vote
from signald import announce, head, member
from signald.state import (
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
    from signald.node import Node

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
    Report: Transition(announce.take_report),
    Repair: Transition(announce.tell_pending),
    Vote: IGNORE,
    Routed: IGNORE,
    Checked: IGNORE,
    Lost: IGNORE,
    Progress: IGNORE,
    Tick: IGNORE,
}
_AFTER_HEAD: dict[type, Transition] = {
    Prepare: Transition(member.prepare, (VOTING,)),
    Decision: Transition(member.follow_decision, (FOLLOWING,)),
    Abort: Transition(member.abort, (FOLLOWING,)),
    Offer: Transition(member.take_offer),
    Repair: Transition(member.ask_head),
}

TRANSITIONS: dict[Phase, dict[type, Transition]] = {
    IDLE: _AT_HEAD | {Asked: Transition(head.begin, (ROUTING, CHECKING, PREPARING, WRITING))},
    ROUTING: _AT_HEAD
    | {
        Routed: Transition(head.take_route, (CHECKING, PREPARING, IDLE)),
        Tick: Transition(head.stop_routing, (IDLE,)),
    },
    CHECKING: _AT_HEAD
    | {
        Hashed: Transition(head.take_hashed, (PREPARING, IDLE)),
        Reviewed: Transition(head.take_review, (PREPARING, IDLE)),
        Checked: Transition(head.take_ruling, (PREPARING, IDLE)),
    },
    PREPARING: _AT_HEAD
    | {
        Vote: Transition(head.count_votes, (WRITING, UNDOING)),
        Lost: Transition(head.count_votes, (WRITING, UNDOING)),
        Progress: Transition(head.count_votes, (WRITING, UNDOING)),
        Tick: Transition(head.count_votes, (WRITING, UNDOING)),
    },
    UNDOING: _AT_HEAD
    | {
        Progress: Transition(head.finish_undoing, (IDLE, PREPARING)),
        Tick: Transition(head.finish_undoing, (IDLE, PREPARING)),
        Lost: Transition(head.stop_awaiting),
    },
    # While the next decision is being written, the last one is not spoken of.
    WRITING: _AT_HEAD
    | {
        Written: Transition(head.commit, (ANNOUNCING, UNDOING, IDLE)),
        Report: IGNORE,
        Repair: IGNORE,
    },
    ANNOUNCING: _AT_HEAD
    | {
        Progress: Transition(head.finish, (IDLE,)),
        Tick: Transition(head.finish, (IDLE,)),
        Lost: Transition(head.stop_awaiting),
    },
    FOLLOWING: _AFTER_HEAD | {Vote: IGNORE, Lost: IGNORE, Progress: IGNORE, Tick: IGNORE},
    VOTING: _AFTER_HEAD
    | {
        Vote: Transition(member.vote, (FOLLOWING,)),
        Lost: Transition(member.vote, (FOLLOWING,)),
        Progress: Transition(member.vote, (FOLLOWING,)),
        Tick: Transition(member.vote, (FOLLOWING,)),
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
            head.refuse(node, service, refusal)
            return
        if refusal and isinstance(event, Heard) and kind is Prepare:
            member.refuse(node, event, refusal)
            return
        phase = transition.action(node, service, event) or previous
        if phase is not previous and phase not in transition.leads_to:
            raise ProtocolError(f"{kind.__name__} led from {previous.name} to {phase.name}")
        service.phase = phase
        node.run_hook(self.after, service, event, previous)
