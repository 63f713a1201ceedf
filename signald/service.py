"""The protocol's state machine: every change of a service's phase, with hooks around each.

Theory of operation
===================

A service runs on a route of platforms, and is changed on all of them or on none. The protocol is
two-phase commit. The route's first platform, its head, is the coordinator; the others are
participants. Each version of a service is a generation. The head sends a new one to all of them at
once, in a Prepare. Each loads its share of it beside the old one, and sends its Vote back. If
nobody objects, the head writes its decision to disk. That write is the commit point. Only then does
the head let traffic into the new generation, and send a Decision to each participant. If anybody
objects or stays silent, the head sends Abort instead, and the old generation goes on untouched.

Four numbers keep this right when messages are lost, late or repeated, and when platforms crash.

A *stamp* names a generation or a decision. It is the head's time in microseconds, kept rising, so
stamps order all that a head has ever done. A record holds the stamp of the latest decision,
`decided`, and that of the committed generation, `live`, which is 0 after a deletion.

*keep_from* is the third stamp in a decision: all generations below it are to go, except the live
one. An update first leaves it where it was, so that packets under way still find the old generation
on every platform. The head raises it once both ends have switched and the old one has drained.

A participant's *floor* is the highest stamp that it will no longer prepare. Each Decision and Abort
raises it to their stamp, and each Prepare to just below its own. A Prepare at or below the floor is
answered with "stale" and the floor, so that a head whose clock has gone back can skip ahead.

An *epoch* names one life of the head's store, and each generation carries the epoch that made it.
A store that is wiped or restored from a backup gets a new epoch.

A *term* ranks above all of these. It names the coordinator: the head, until `sigmgr promote` makes
one of its replicas begin the next term. Elsewhere, "head" means the coordinator. No platform obeys
a term below the highest that it has seen, but answers with that one, upon which an old head becomes
a participant. Where an earlier term's stamp is the higher, the new coordinator decides the same
again above it. There is no quorum: both sides of a partition may commit, and what the lower term
did is then discarded, with an event.

Why it is safe:

- Traffic enters a route at the head, and the head opens a generation only after the commit, when
  every platform has loaded it. Only a new tail opens earlier, for return traffic. That saves a
  round trip, and an Abort closes it again.
- A participant that has voted yes never drops that generation by itself, however long the head is
  silent. It keeps asking, and drops it only on the head's word, or on an administrator's.
- A Decision states what holds, not what to do, and a higher `decided` wins. So it can be repeated
  or overtaken without harm. The head repeats it until each platform has it in kernel and on disk.
- The floor keeps a late Prepare from bringing back what was aborted or deleted. A deleted service
  stays in the table as a tombstone for that purpose.
- A head that crashes before the commit point has no record of the attempt. When a participant asks
  about a generation of the head's own epoch that is neither decided nor under way, it was never
  committed, and the head aborts it. About another epoch the head cannot know, so it says nothing
  until a recovery has asked the participants.

How to read the tables
======================

TRANSITIONS says, for each phase and each kind of event, which action runs and which phases it may
lead to. An event without an entry is an error. Most events come from outside: a message, a timer,
or the answer to something that an action has started. TRIGGERS makes the rest: it lists, for each
phase, the conditions that cause an event once they hold, in whatever order their parts came about.

After each event, the reconciler may start one request to bring the platform closer to the record.
Its answer comes back as an event too. So a phase changes nowhere but here, and nothing does I/O.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from flowsig.nslp.nni import Abort, Decision, Offer, Prepare, Report, Vote
from signald.protocol import participant, prepare, terms
from signald.protocol.core import events, persistence
from signald.protocol.core.events import Asked, Event, Heard
from signald.protocol.core.state import Phase, Refusal, Service
from signald.protocol.head import admission, commit, coordinator
from signald.protocol.head.context import HeadContext
from signald.protocol.shares import dns, reconciler

__all__ = ["Asked", "Event", "Heard", "Phase", "Refusal", "Service", "ServiceMachine"]

IDLE, ROUTING, PREPARING, UNDOING, WRITING, ANNOUNCING, FOLLOWING, VOTING, CHECKING = Phase

log = logging.getLogger(__name__)


class Transition(NamedTuple):
    action: Callable[[HeadContext, Service, Any], Phase | None]
    leads_to: tuple[Phase, ...] = ()
    """The phases that the action may return. It returns None to stay."""


IGNORE = Transition(lambda *_: None)
"""The event needs no action in this phase, and hooks do not see it. Triggers are still tried."""

_ANY_PHASE: dict[type, Transition] = {
    events.ControllerAnswered: Transition(reconciler.take_answer),
    events.LoadCancelled: Transition(reconciler.cancel_load),
    events.HealthChanged: Transition(reconciler.take_health),
    events.DnsUpdated: Transition(dns.take_update),
    events.Saved: Transition(persistence.take_saved),
    events.ControllerChanged: IGNORE,
    events.Lost: IGNORE,
    events.Tick: IGNORE,
    Vote: IGNORE,
    events.Routed: IGNORE,
    events.Checked: IGNORE,
    events.TermHeard: Transition(terms.learn),
}
_AT_HEAD = _ANY_PHASE | {
    Report: Transition(commit.take_report),
    events.Repair: Transition(commit.tell_pending),
    events.Drained: Transition(commit.retire),
    events.Saved: Transition(commit.take_saved),
    events.Queued: IGNORE,
}
_AFTER_HEAD = _ANY_PHASE | {
    Prepare: Transition(participant.take_prepare, (VOTING,)),
    Decision: Transition(participant.follow_decision, (FOLLOWING,)),
    Abort: Transition(participant.abort, (FOLLOWING,)),
    Offer: Transition(participant.take_offer),
    events.Repair: Transition(participant.ask_head),
    events.Succeeded: Transition(terms.succeed, (FOLLOWING, IDLE)),
    events.Promoted: Transition(terms.take_over, (IDLE,)),
}
_MAY_END_VOTE = (Vote, events.Lost, events.Tallied, events.Tick)

TRANSITIONS: dict[Phase, dict[type, Transition]] = {
    IDLE: {
        **_AT_HEAD,
        Asked: Transition(admission.begin, (ROUTING, CHECKING, PREPARING, WRITING)),
        events.Succeeded: Transition(terms.succeed, (FOLLOWING,)),
    },
    ROUTING: {
        **_AT_HEAD,
        events.Routed: Transition(admission.take_route, (CHECKING, PREPARING, IDLE)),
        events.Tick: Transition(admission.stop_routing, (IDLE,)),
    },
    CHECKING: {
        **_AT_HEAD,
        events.Hashed: Transition(admission.take_hashed, (PREPARING, IDLE)),
        events.Reviewed: Transition(admission.take_review, (PREPARING, IDLE)),
        events.Checked: Transition(admission.take_ruling, (PREPARING, IDLE)),
        events.Keyed: Transition(admission.take_keys, (PREPARING, IDLE)),
        events.Judged: Transition(coordinator.take_judgement, (IDLE,)),
    },
    PREPARING: {
        **_AT_HEAD,
        **dict.fromkeys(_MAY_END_VOTE, Transition(coordinator.count_votes, (WRITING, UNDOING))),
    },
    UNDOING: {
        **_AT_HEAD,
        events.Settled: Transition(coordinator.finish_undoing, (IDLE, PREPARING)),
        events.Lost: Transition(coordinator.stop_awaiting),
    },
    # While the next decision is being written, the head neither repeats nor changes the last one.
    WRITING: {
        **_AT_HEAD,
        events.Written: Transition(coordinator.take_written, (ANNOUNCING, UNDOING, IDLE)),
        Report: IGNORE,
        events.Repair: IGNORE,
    },
    ANNOUNCING: {
        **_AT_HEAD,
        events.Settled: Transition(coordinator.finish, (IDLE,)),
        events.Lost: Transition(coordinator.stop_awaiting),
    },
    FOLLOWING: _AFTER_HEAD,
    VOTING: _AFTER_HEAD | dict.fromkeys(_MAY_END_VOTE, Transition(participant.vote, (FOLLOWING,))),
}

TRIGGERS: dict[Phase, tuple[Callable[[HeadContext, Service], Event | None], ...]] = {
    IDLE: (commit.drained, admission.next_request, terms.due),
    ROUTING: (commit.drained,),
    CHECKING: (commit.drained,),
    PREPARING: (commit.drained, prepare.tallied),
    UNDOING: (commit.drained, coordinator.settled),
    WRITING: (),
    ANNOUNCING: (commit.drained, coordinator.settled),
    FOLLOWING: (terms.due,),
    VOTING: (terms.due, prepare.tallied),
}


class ProtocolError(Exception):
    """The table has no such transition: a fault in Flowsig, or in a subclass."""


class ServiceMachine:
    """Runs the tables. For hooks, subclass it and name the class in `[signald] service-class`."""

    def before(self, service: Service, event: Event) -> None:
        """Is called ahead of each transition. It may raise Refusal for a request or a Prepare."""

    def after(self, service: Service, event: Event, previous: Phase) -> None:
        """Is called after each transition, when `service.phase` is the new phase."""

    def step(self, context: HeadContext, service: Service, event: Event | None) -> None:
        """Handles an event, and then each event that it triggers, until the service has to wait."""
        while event is not None:
            _transit(self, context, service, event)
            # This comes before the triggers, or the service would seem to have nothing to wait for.
            context.reconciler.converge(service)
            event = None
            for trigger in TRIGGERS[service.phase]:
                event = event or trigger(context, service)


def _transit(machine: ServiceMachine, context: HeadContext, service: Service, event: Event) -> None:
    kind = type(event.message) if isinstance(event, Heard) else type(event)
    previous = service.phase
    transition = TRANSITIONS[previous].get(kind)
    if transition is None:
        raise ProtocolError(f"{kind.__name__} has no transition from {previous.name}")
    if transition is IGNORE:
        return
    cause = _run_hook(machine.before, service, event)
    if cause and isinstance(event, Asked):
        coordinator.refuse(context, service, cause)
    elif cause and isinstance(event, Heard) and kind is Prepare:
        vote = prepare.against(event.message.generation, context.me.name, cause)
        context.env.send(event.sender, vote)
    else:
        phase = transition.action(context, service, event) or previous
        if phase is not previous and phase not in transition.leads_to:
            raise ProtocolError(f"{kind.__name__} led from {previous.name} to {phase.name}")
        service.phase = phase
        _run_hook(machine.after, service, event, previous)


def _run_hook(hook: Callable[..., None], *arguments: Any) -> str:
    """Returns the cause if a user's hook refuses or fails. Neither may stop the protocol."""
    try:
        hook(*arguments)
    except Refusal as refusal:
        return str(refusal) or "refused by a hook"
    except Exception as error:
        log.exception("the hook %s failed", hook.__qualname__)
        return f"the hook {hook.__qualname__} failed: {error!r}"
    return ""
