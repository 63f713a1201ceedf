"""Checks each message from another platform, and hands it to the part that deals with it."""

import logging
from functools import partial

from msgspec import Struct

from flowsig.nslp import nni
from flowsig.nslp.model import Generation, Platform, ServiceKey, Term, rank
from flowsig.nslp.wire import Object
from signald.protocol import prepare, terms
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Heard, TermHeard
from signald.protocol.core.local import MAX_STAMP
from signald.protocol.core.table import ServiceTable
from signald.protocol.digests import Digests
from signald.protocol.dry_run import DryRuns
from signald.protocol.head.recovery import Recovery
from signald.protocol.history import History
from signald.protocol.notify import Notifier
from signald.protocol.peers import Peers
from signald.protocol.policy import misnamed, validation_error
from signald.protocol.rpc import RpcClient
from signald.protocol.shares.sets import SetContents
from signald.protocol.status import Status

log = logging.getLogger(__name__)


class Dispatcher(Struct):
    """Decides who may send what, so that the state machine sees only messages that it can trust."""

    env: Environment
    me: Platform
    table: ServiceTable
    peers: Peers
    rpc: RpcClient
    digests: Digests
    notifier: Notifier
    status: Status
    recovery: Recovery
    sets: SetContents
    dry_runs: DryRuns
    history: History

    def receive(self, sender: Platform, message: Object) -> None:
        """Takes a message from a platform whose name has been authenticated."""
        self.peers.heard(sender)
        key = getattr(message, "key", None)
        if key is not None and (cause := misnamed(key)):
            log.debug("a message from %s is dropped: %s", sender.name, cause)
            return
        match message:
            case nni.Prepare() | nni.Offer():
                self._receive_generation(sender, message)
            case nni.Vote():
                if service := self.table.services.get(message.key):
                    self.table.post(service, Heard(sender, message))
            case nni.Report() | nni.Decision() | nni.Abort():
                self._receive_in_term(sender, message)
            case nni.Superseded():
                self._learn(sender, message.key, message.term)
            case nni.Digest():
                self.digests.take(sender, message)
                if not message.trouble:
                    self.recovery.note_alive(sender)
            case nni.Notify():
                self.notifier.receive(sender, message)
            case nni.Inspect() if message.dry_run:
                self.dry_runs.answer(sender, message, partial(self.env.send, sender))
            # The stamp 0 asks about the platform, which may not have heard of the service yet.
            case nni.Inspect() if not message.stamp or self._leads(sender, message.key):
                self.status.answer(message, lambda found: self.env.send(sender, found))
            case nni.Recall():
                self.recovery.answer(sender, message)
            case nni.SetFetch():
                self.sets.answer(sender, message)
            case nni.HistoryFetch():
                self.history.answer(sender, message)
            case (
                nni.Notified()
                | nni.Inspection()
                | nni.Recollection()
                | nni.SetPiece()
                | nni.HistoryPage()
            ):
                self.rpc.take(sender, message)
            case _:
                log.debug("%s may not send this %s", sender.name, type(message).__name__)

    def _leads(self, platform: Platform, key: ServiceKey) -> bool:
        return self.table.coordinator(key) == platform.name

    def _receive_in_term(
        self, sender: Platform, message: nni.Report | nni.Decision | nni.Abort
    ) -> None:
        """Takes a Report if this platform is the coordinator, and the rest from the coordinator."""
        key, term, is_report = message.key, message.term, isinstance(message, nni.Report)
        leader, follower = (self.me, sender) if is_report else (sender, self.me)
        if not (term.coordinator.name if term else key.head) == leader.name != follower.name:
            log.debug("%s may not send this %s", sender.name, type(message).__name__)
        elif self._is_sound(message) and self._is_current(sender, key, term):
            self.table.post(self.table.service(key, leader), Heard(sender, message))
            if is_report:
                self.recovery.fetch(key, sender)

    def _learn(self, sender: Platform, key: ServiceKey, term: Term | None) -> None:
        service = self.table.services.get(key)
        is_news = rank(term) > rank(service.term if service else None)
        if term and is_news and terms.is_credible(service, sender, term):
            self.table.post(self.table.service(key, term.coordinator), TermHeard(term))

    def _is_current(self, sender: Platform, key: ServiceKey, term: Term | None) -> bool:
        """Whether this term is in effect here. Whoever has the lower one learns of the higher."""
        self._learn(sender, key, term)
        service = self.table.services.get(key)
        if service is None or service.term is None:
            return term is None
        is_unsaid = service in self.table.inherited and not (service.successor or service.may_speak)
        if rank(term) < rank(service.term) and not is_unsaid:
            self.env.send(sender, nni.Superseded(key, service.term))
        return rank(term) == rank(service.record.term) and not service.successor

    def _receive_generation(self, sender: Platform, message: nni.Prepare | nni.Offer) -> None:
        """Takes a Prepare from the head or the platform before, and an Offer from a neighbour."""
        generation, is_prepare = message.generation, isinstance(message, nni.Prepare)
        cause = validation_error(generation, self.me.name)
        if not cause:
            mine, theirs = generation.position(self.me.name) or 0, generation.position(sender.name)
            is_from_head = is_prepare and sender.name == generation.coordinator
            is_near = theirs == mine - 1 or (theirs == mine + 1 and not is_prepare)
            if not (is_from_head or is_near) or (
                is_prepare and generation.term and not is_from_head
            ):
                cause = f"{sender.name} is neither the head nor the platform before this one"
        cause = cause or self._term_objection(sender, generation, is_prepare=is_prepare)
        if not cause:
            service = self.table.service(generation.key, generation.fpr.fpros[0].platform)
            self.table.post(service, Heard(sender, message))
        elif is_prepare:
            self.env.send(sender, prepare.against(generation, self.me.name, cause))

    def _term_objection(self, sender: Platform, generation: Generation, *, is_prepare: bool) -> str:
        """A neighbour may offer an earlier term's generation, since that may still be live."""
        key, term = generation.key, generation.term
        self._learn(sender, key, term)
        known = self.table.services[key].term if key in self.table.services else None
        if rank(term) > rank(known):
            return f"it does not know {generation.coordinator} as a replica of the head"
        if is_prepare and not self._is_current(sender, key, term) and known:
            return terms.superseded(known)
        return "it is the head itself" if self.table.coordinator(key) == self.me.name else ""

    def _is_sound(self, message: nni.Report | nni.Decision | nni.Abort) -> bool:
        if isinstance(message, nni.Report):
            return not message.is_outdated or message.decided < MAX_STAMP
        if isinstance(message, nni.Abort):
            return message.stamp < MAX_STAMP
        if not max(message.live, message.keep_from) <= message.decided < MAX_STAMP:
            return False
        body = message.generation
        return body is None or (
            (body.key, body.stamp) == (message.key, message.live)
            and not validation_error(body, self.me.name)
        )

    def lose(self, platform: Platform, cause: str) -> None:
        """Takes GIST's word that a platform cannot be reached."""
        self.rpc.lost(platform, cause)
        self.peers.lost(platform, cause)
