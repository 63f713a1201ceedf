"""The layer above the associations: queues and orders each peer's payloads, and reports loss."""

import hashlib
from collections.abc import Iterator
from random import Random

from flowsig.gist.api import MAX_PAYLOAD, NetworkNotification, Peer, RecvMessage
from flowsig.gist.association import Association, State
from flowsig.gist.config import Config
from flowsig.gist.events import Event
from flowsig.gist.messages import Kind, Message
from flowsig.gist.pieces import Payload

_QUEUE_ENTRY_COST = 128
"""Counted for each waiting payload, so that empty ones fill the queue too."""


class Link:
    """The associations with one peer. Only the oldest is sent on, which keeps the order."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.associations: list[Association] = []
        self.queue: list[bytes] = []
        self.queued = 0
        self.up = False
        self.probe = 0
        """The MA-Hello whose echo must come before anything more is sent."""

    @property
    def ready(self) -> bool:
        return not self.probe and self.associations[0].state is State.ESTABLISHED


class Links:
    """All links of a node, with the limits on what may wait in their queues."""

    def __init__(self, config: Config, random: Random, events: list[Event]) -> None:
        self._config = config
        self._events = events
        self._run = random.randbytes(16)
        self._links: dict[Peer, Link] = {}
        self._last_numbers: dict[tuple[str, int], int] = {}
        self._sent = 0
        self._probes = 0
        self._queued = 0

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._links

    def __len__(self) -> int:
        return len(self._links)

    def associations_of(self, name: str) -> Iterator[Association]:
        for peer, link in self._links.items():
            if peer.name == name:
                yield from link.associations

    def add(self, association: Association) -> None:
        peer = association.peer
        if peer not in self._links:
            digest = hashlib.blake2b(repr(peer).encode(), digest_size=8, key=self._run).digest()
            self._links[peer] = Link(int.from_bytes(digest))
        self._links[peer].associations.append(association)

    def send(self, now: float, peer: Peer, data: bytes) -> None:
        link, config = self._links[peer], self._config
        cost = len(data) + _QUEUE_ENTRY_COST
        if len(data) > MAX_PAYLOAD:
            self.report(peer, f"a message of {len(data)} bytes; the limit is {MAX_PAYLOAD}")
        elif link.ready:
            self._transmit(now, link, data)
        elif (
            link.queued + cost > config.max_queued_per_peer
            or self._queued + cost > config.max_queued
        ):
            self.report(peer, "too many messages wait for the handshake")
        else:
            link.queue.append(data)
            link.queued += cost
            self._queued += cost

    def deliver(self, peer: Peer, payload: Payload) -> None:
        """Hands a payload to the application, unless a later one of its stream has come already."""
        key = peer.name, payload.stream
        last = self._last_numbers.pop(key, 0)
        self._last_numbers[key] = max(last, payload.number)
        if len(self._last_numbers) > 4 * self._config.max_peers:
            del self._last_numbers[next(iter(self._last_numbers))]
        if payload.number > last:
            self._events.append(RecvMessage(peer, payload.data))

    def heard(self, peer: Peer) -> None:
        link = self._links[peer]
        if not link.up:
            link.up = True
            self._events.append(NetworkNotification(peer, True, ""))

    def report(self, peer: Peer, cause: str) -> None:
        """Reports that data for a peer may be lost. Its next message reports it as up again."""
        if peer in self._links:
            self._links[peer].up = False
        self._events.append(NetworkNotification(peer, False, cause))

    def established(self, now: float, association: Association) -> Association | None:
        """Returns this node's own attempt, if the peer's has made that needless."""
        link = self._links[association.peer]
        first = link.associations[0]
        if first is association:
            self._flush(now, link)
        elif first.state is not State.ESTABLISHED:
            return first
        elif not link.probe:
            # Either both nodes opened one at once, or the peer has lost the first. An echo
            # tells which, and also that all that was sent on the first has arrived (§4.4.5).
            self._probes = link.probe = self._probes % 0xFFFFFFFF + 1
            hello = Message(Kind.HELLO, reply_wanted=True, hello_id=link.probe)
            self._events.append(first.write(now, hello))
        return None

    def echoed(self, now: float, association: Association, hello_id: int) -> bool:
        """Returns whether the association is the spare one of a simultaneous open."""
        link = self._links[association.peer]
        if hello_id != link.probe or association is not link.associations[0]:
            return False
        link.probe = 0
        gives_way = association.querier and self._config.name > association.peer.name
        if gives_way and any(each.own_end == association.own_end for each in link.associations[1:]):
            return True
        self._flush(now, link)
        return False

    def remove(self, now: float, association: Association, cause: str, *, lossless: bool) -> None:
        link = self._links[association.peer]
        was_in_use = link.associations[0] is association
        link.associations.remove(association)
        if not was_in_use:
            return
        if not lossless:
            self.report(association.peer, cause)
        link.probe = 0
        if link.associations:
            self._flush(now, link)
        else:
            self._queued -= link.queued
            del self._links[association.peer]

    def _flush(self, now: float, link: Link) -> None:
        for data in link.queue:
            self._transmit(now, link, data)
        self._queued -= link.queued
        link.queue, link.queued = [], 0

    def _transmit(self, now: float, link: Link, data: bytes) -> None:
        self._sent += 1
        payload = Payload(link.stream, self._sent, data)
        self._events.append(link.associations[0].write_payload(now, self._config.nslp_id, payload))
