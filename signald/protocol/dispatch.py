"""Checks each message from another platform, and hands it to the part that deals with it."""

import logging

from msgspec import Struct

from flowsig.nslp import nni
from flowsig.nslp.model import Platform
from flowsig.nslp.wire import Object
from signald.protocol import prepare
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Heard
from signald.protocol.core.local import MAX_STAMP
from signald.protocol.core.table import ServiceTable
from signald.protocol.digests import Digests
from signald.protocol.head.recovery import Recovery
from signald.protocol.notify import Notifier
from signald.protocol.peers import Peers
from signald.protocol.policy import misnamed, validation_error
from signald.protocol.rpc import RpcClient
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
            case nni.Report() if message.key.head == self.me.name:
                self.table.post(self.table.service(message.key, self.me), Heard(sender, message))
                self.recovery.fetch(message.key, sender)
            case nni.Decision() | nni.Abort() if message.key.head == sender.name != self.me.name:
                if self._is_sound(message):
                    self.table.post(self.table.service(message.key, sender), Heard(sender, message))
            case nni.Digest():
                self.digests.take(sender, message)
            case nni.Notify():
                self.notifier.receive(sender, message)
            case nni.Inspect() if message.key.head == sender.name:
                self.status.answer(message, lambda found: self.env.send(sender, found))
            case nni.Recall():
                self.recovery.answer(sender, message)
            case nni.Notified() | nni.Inspection() | nni.Recollection():
                self.rpc.take(sender, message)
            case _:
                log.debug("%s may not send this %s", sender.name, type(message).__name__)

    def _receive_generation(self, sender: Platform, message: nni.Prepare | nni.Offer) -> None:
        """Takes a Prepare from the head or the platform before, and an Offer from a neighbour."""
        generation = message.generation
        fpr, is_prepare = generation.fpr, isinstance(message, nni.Prepare)
        cause = validation_error(generation, self.me.name)
        if not cause:
            mine, theirs = generation.position(self.me.name) or 0, generation.position(sender.name)
            is_from_head = is_prepare and sender.name == generation.key.head
            is_near = theirs == mine - 1 or (theirs == mine + 1 and not is_prepare)
            if generation.key.head == self.me.name or not (is_from_head or is_near):
                cause = f"{sender.name} is neither the head nor the platform before this one"
        if not cause:
            service = self.table.service(generation.key, fpr.fpros[0].platform)
            self.table.post(service, Heard(sender, message))
        elif is_prepare:
            self.env.send(sender, prepare.against(generation, self.me.name, cause))

    def _is_sound(self, message: nni.Decision | nni.Abort) -> bool:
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
