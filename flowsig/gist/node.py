"""A GIST node. Bytes and the time go in; events and one deadline come out."""

from collections import Counter
from collections.abc import Callable
from math import inf
from random import Random

from flowsig.gist import handshake, messages
from flowsig.gist.api import Peer
from flowsig.gist.association import NO_PEER, Association, Certificate, State
from flowsig.gist.config import Config
from flowsig.gist.errors import Fault, GistError
from flowsig.gist.events import Close, Connect, Event, SendDatagram
from flowsig.gist.handshake import HandshakeError, Handshaker
from flowsig.gist.links import Links
from flowsig.gist.messages import MAGIC, Kind, Message
from flowsig.gist.objects import COMMON_HEADER_SIZE, canonical_address

_TIMER_GRAIN = 0.02
"""Timers that fall this close together share one pass over the associations."""
_MAX_SOURCES = 65536
_KEEP_ALIVE = Message(Kind.HELLO, hello_id=0)
_NO_HEADER = bytes(COMMON_HEADER_SIZE)


class GistNode:
    """One platform's GIST. After any call, act on `take_events()`, and call `tick` at `deadline`.

    `source_for` gives this node's address towards a peer's, or raises ValueError with the reason
    why it has none. Outside a simulation `random` must be a SystemRandom.
    """

    def __init__(self, config: Config, random: Random, source_for: Callable[[str], str]) -> None:
        self.deadline = inf
        self._config = config
        self._random = random
        self._source_for = source_for
        self._events: list[Event] = []
        self._handshaker = Handshaker(config, random)
        self._links = Links(config, random, self._events)
        self._associations: dict[int, Association] = {}
        self._own_sessions: dict[bytes | None, Association] = {}
        self._confirmed_sessions: dict[bytes | None, Association] = {}
        self._unconfirmed: dict[int, str] = {}
        self._last_connection = 0
        self._half_received = 0
        self._refusal = ""
        self._answered: Counter[str] = Counter()
        self._answered_second = 0

    def take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    # The application

    def send(self, now: float, peer: Peer, data: bytes) -> None:
        """Sends a payload, and first opens an association if there is none."""
        if peer not in self._links:
            try:
                peer = Peer(peer.name, canonical_address(peer.address), peer.port)
                if peer not in self._links:
                    self._open(now, peer)
            except ValueError as error:
                self._links.report(peer, str(error))
                return
        self._links.send(now, peer, data)

    def refuse(self, now: float, cause: str) -> None:
        """Tells every peer why the application is gone, now and until `resume`."""
        self._refusal = cause
        error = messages.error_about(_NO_HEADER, GistError(Fault.UNKNOWN_NSLP, cause))
        for association in list(self._associations.values()):
            if association.state is State.ESTABLISHED:
                self._events.append(association.write(now, error))
            if association.state is not State.ACCEPTED:
                self._drop(now, association, "this platform stopped serving for a while")

    def resume(self) -> None:
        self._refusal = ""

    # Datagrams

    def datagram_received(self, now: float, data: bytes, address: str, port: int) -> None:
        raw = data[len(MAGIC) :]
        if not data.startswith(MAGIC) or len(raw) < COMMON_HEADER_SIZE:
            return
        try:
            message = messages.decode(raw)
            handshake.check_header(message, self._config.nslp_id)
            if message.kind is Kind.QUERY:
                if self._may_answer(now, address):
                    self._query_received(now, message, address, port)
            elif message.kind is Kind.RESPONSE:
                self._response_received(now, message)
            elif message.error is not None:
                # Anyone can send a datagram: it may end a handshake, never an association.
                asking = self._own_sessions.get(message.error.session)
                if asking is not None and asking.state is State.QUERYING:
                    self._drop(now, asking, str(message.error))
            else:
                raise GistError(Fault.INCORRECT_ENCAPSULATION, "it needs a messaging association")
        except GistError as error:
            if not messages.is_error(raw) and self._may_answer(now, address):
                try:
                    nli = self._handshaker.nli(self._source_for(address))
                except ValueError:
                    return
                self._send_datagram(messages.error_about(raw, error, nli), address, port)

    def unreachable(self, now: float, address: str, port: int, cause: str) -> None:
        """Ends the handshakes with an address that the kernel or ICMP says is unreachable."""
        for asking in list(self._own_sessions.values()):
            peer = asking.peer
            if asking.state is State.QUERYING and (peer.address, peer.port) == (address, port):
                self._drop(now, asking, cause)

    def _may_answer(self, now: float, address: str) -> bool:
        if int(now) != self._answered_second or len(self._answered) >= _MAX_SOURCES:
            self._answered_second = int(now)
            self._answered.clear()
        self._answered[address] += 1
        return self._answered[address] <= self._config.max_datagrams_per_source

    def _send_datagram(self, message: Message, address: str, port: int) -> None:
        self._events.append(SendDatagram(address, port, MAGIC + messages.encode(message)))

    def _query_received(self, now: float, query: Message, address: str, port: int) -> None:
        if self._refusal:
            raise GistError(Fault.ENDPOINT_FOUND, self._refusal)
        session = handshake.session_of(query)
        standing = self._confirmed_sessions.get(session.id)
        if standing is not None and standing.session == session:
            standing.expires = now + self._config.validity_time
            response = self._handshaker.refreshing_response(session, query)
            self._events.append(standing.write(now, response))
        else:
            self._send_datagram(self._handshaker.response(now, session, query), address, port)

    def _response_received(self, now: float, response: Message) -> None:
        asking = self._own_sessions.get(response.session)
        if asking is None or asking.state is not State.QUERYING or not _answers(response, asking):
            return
        try:
            port = self._handshaker.offered_port(asking.peer, response)
        except HandshakeError as error:
            self._drop(now, asking, str(error))
            return
        asking.state, asking.response = State.CONNECTING, response
        asking.query, asking.query_at = None, inf
        self._events.append(Connect(asking.connection, asking.peer.address, port))

    # Connections

    def accept(self, now: float, address: str) -> int:
        """Returns the number of a new incoming connection. Call `connected` once TLS is through."""
        config = self._config
        if self._unconfirmed and (
            len(self._unconfirmed) >= config.max_unconfirmed
            or len(self._associations) >= config.max_connections
        ):
            # The address that holds most gives one up, so that it cannot keep others out.
            greediest = Counter(self._unconfirmed.values()).most_common(1)[0][0]
            oldest = next(each for each, held in self._unconfirmed.items() if held == greediest)
            self._drop(now, self._associations[oldest], "too many handshakes at once")
        association = self._new_association(now, State.ACCEPTED)
        self._unconfirmed[association.connection] = address
        if len(self._associations) > config.max_connections:
            self._drop(now, association, f"more than {config.max_connections} connections")
        return association.connection

    def connected(self, now: float, connection: int, certificate: Certificate | None) -> None:
        if (association := self._associations.get(connection)) is None:
            return
        association.certificate = certificate
        if self._config.secure and (problem := _certificate_error(association)):
            self._drop(now, association, problem)
        elif (response := association.response) is not None:
            confirm = self._handshaker.confirm(association.session, response)
            self._events.append(association.write(now, confirm))
            validity_time = handshake.validity_time(response)
            association.establish(now, validity_time, handshake.hold_time(response))
            self._refreshed(now, association, validity_time)
            self._links.established(now, association)

    def closed(self, now: float, connection: int, cause: str) -> None:
        """Notes that a connection could not be opened, or is lost. A Close event follows."""
        if (association := self._associations.get(connection)) is not None:
            self._drop(now, association, cause)

    def data_received(self, now: float, connection: int, data: bytes) -> None:
        if (association := self._associations.get(connection)) is None:
            return
        for raw in association.read(now, data):
            try:
                self._message_received(now, association, messages.decode(raw))
            except GistError as error:
                if not messages.is_error(raw):
                    self._events.append(association.write(now, messages.error_about(raw, error)))
                self._drop(now, association, f"its message was refused: {error}")
            if association.state is State.CLOSED:
                return

    def _message_received(self, now: float, association: Association, message: Message) -> None:
        handshake.check_header(message, self._config.nslp_id)
        kind = message.kind
        if kind is Kind.ERROR:
            self._drop(now, association, str(message.error))
        elif kind is Kind.QUERY:
            raise GistError(Fault.INCORRECT_ENCAPSULATION, "a Query must be a datagram")
        elif association.state is not State.ESTABLISHED:
            if kind is not Kind.CONFIRM or association.querier:
                raise GistError(Fault.NO_ROUTING_STATE, "the Confirm must come first")
            self._confirm_received(now, association, message)
        elif kind is Kind.HELLO:
            self._links.heard(association.peer)
            self._hello_received(now, association, message)
        else:
            association.check_session(message)
            self._links.heard(association.peer)
            if kind is Kind.RESPONSE and _answers(message, association):
                self._refreshed(now, association, handshake.validity_time(message))
                if message.reply_wanted:
                    confirm = self._handshaker.confirm(association.session, message)
                    self._events.append(association.write(now, confirm))
            if message.data is not None:
                self._piece_received(association, message.data)

    def _confirm_received(self, now: float, association: Association, confirm: Message) -> None:
        config, certificate = self._config, association.certificate
        session = self._handshaker.check_confirm(now, confirm)
        name = handshake.claimed_name(confirm)
        if config.secure and (certificate is None or certificate.platform != name):
            holder = certificate.holder if certificate else "no one"
            comment = f"platform {name} showed the certificate of {holder}"
            raise messages.value_error(Fault.VALUE_NOT_SUPPORTED, comment, confirm, "nli")
        if session.id in self._confirmed_sessions:
            comment = "it was used before"
            raise messages.value_error(Fault.INVALID_COOKIE, comment, confirm, "responder_cookie")
        peer = Peer(name, session.mri.source, session.mri.source_port or 0)
        if refusal := self._refusal or self._limit_error(peer):
            raise GistError(Fault.UNKNOWN_NSLP, refusal)
        association.peer, association.session = peer, session
        association.establish(now, config.validity_time, handshake.hold_time(confirm))
        del self._unconfirmed[association.connection]
        self._confirmed_sessions[session.id] = association
        self._schedule(association)
        # The querying node reports the link up when it first hears from this one.
        self._events.append(association.write(now, _KEEP_ALIVE))
        self._links.add(association)
        if needless := self._links.established(now, association):
            self._drop(now, needless, "the peer's own association came first", lossless=True)
        self._links.heard(peer)
        if confirm.data is not None:
            self._piece_received(association, confirm.data)

    def _limit_error(self, peer: Peer) -> str:
        config = self._config
        if peer not in self._links and len(self._links) >= config.max_peers:
            return f"it already has {config.max_peers} peers"
        accepted = sum(not each.querier for each in self._links.associations_of(peer.name))
        if accepted >= config.max_associations_per_name:
            return f"it already has {accepted} associations from {peer.name}"
        return ""

    def _hello_received(self, now: float, association: Association, hello: Message) -> None:
        if hello.reply_wanted:
            echo = Message(Kind.HELLO, hello_id=hello.hello_id)
            self._events.append(association.write(now, echo))
        elif hello.hello_id and self._links.echoed(now, association, hello.hello_id):
            self._drop(now, association, "the peer's own association serves", lossless=True)

    def _piece_received(self, association: Association, piece: bytes) -> None:
        reassembler = association.reassembler
        before = reassembler.held
        payload = reassembler.add(piece)
        self._half_received += reassembler.held - before
        if payload is not None:
            self._links.deliver(association.peer, payload)
        elif self._half_received > self._config.max_half_received:
            raise GistError(Fault.UNKNOWN_NSLP, "it has no room for more large messages")

    # The life of an association

    def _new_association(self, now: float, state: State) -> Association:
        self._last_connection += 1
        association = Association(self._last_connection, state, now + self._config.handshake_time)
        self._associations[association.connection] = association
        self._schedule(association)
        return association

    def _open(self, now: float, peer: Peer) -> None:
        if not peer.port:
            raise ValueError("0 is not a port")
        if len(self._links) >= self._config.max_peers:
            raise ValueError(f"this platform already has {self._config.max_peers} peers")
        session = self._handshaker.new_session(self._source_for(peer.address), peer)
        association = self._new_association(now, State.QUERYING)
        association.peer, association.session = peer, session
        self._own_sessions[session.id] = association
        self._links.add(association)
        self._send_query(now, association)
        self._schedule(association)

    def _send_query(self, now: float, association: Association) -> None:
        config, peer = self._config, association.peer
        if association.query is None:
            association.query = self._handshaker.query(association.session)
            association.query_interval = config.first_retransmission
        self._send_datagram(association.query, peer.address, peer.port)
        association.query_at = now + association.query_interval
        association.query_interval = min(2 * association.query_interval, config.max_retransmission)

    def _refreshed(self, now: float, association: Association, validity_time: float) -> None:
        association.query = None
        association.query_at = now + validity_time * self._random.uniform(0.5, 0.75)
        association.expires = now + validity_time
        self._schedule(association)

    def _drop(
        self, now: float, association: Association, cause: str, *, lossless: bool = False
    ) -> None:
        if association.state is not State.QUERYING:
            self._events.append(Close(association.connection, cause))
        association.state = State.CLOSED
        del self._associations[association.connection]
        self._unconfirmed.pop(association.connection, None)
        self._half_received -= association.reassembler.held
        if association.peer is not NO_PEER:
            sessions = self._own_sessions if association.querier else self._confirmed_sessions
            del sessions[association.session.id]
            self._links.remove(now, association, cause, lossless=lossless)

    # Timers

    def tick(self, now: float) -> None:
        """Retransmits Queries, sends keep-alives, and drops the associations that have expired."""
        config = self._config
        # If this node was itself held up, its peers' answers may be waiting unread.
        held_up = now - self.deadline > config.hold_time / 3
        self.deadline = inf
        for association in list(self._associations.values()):
            if held_up:
                association.heard_at = max(association.heard_at, now)
                association.expires = max(association.expires, now + config.handshake_time)
            if now >= association.heard_at + config.hold_time:
                self._drop(now, association, f"no answer for {config.hold_time:g} s")
            elif now >= association.expires:
                self._drop(now, association, self._expiry_cause(association))
            else:
                if now >= association.query_at:
                    self._send_query(now, association)
                if now >= association.sent_at + association.hello_interval:
                    self._events.append(association.write(now, _KEEP_ALIVE))
                self._schedule(association)
        self.deadline = max(self.deadline, now + _TIMER_GRAIN)

    def _schedule(self, association: Association) -> None:
        self.deadline = min(
            self.deadline,
            association.expires,
            association.query_at,
            association.heard_at + self._config.hold_time,
            association.sent_at + association.hello_interval,
        )

    def _expiry_cause(self, association: Association) -> str:
        port, seconds = association.peer.port, self._config.handshake_time
        if association.state is State.QUERYING:
            return f"no answer on UDP port {port} within {seconds:g} s"
        if association.state is State.CONNECTING:
            return f"it answers on UDP port {port}, but not on TCP within {seconds:g} s"
        if association.state is State.ACCEPTED:
            return f"no Confirm within {seconds:g} s"
        return "the routing state expired: TCP passes, but UDP no longer does"


def _answers(response: Message, asking: Association) -> bool:
    return (
        asking.query is not None
        and response.query_cookie == asking.query.query_cookie
        and response.mri == asking.session.mri.inverted()
    )


def _certificate_error(association: Association) -> str:
    """Returns why the other end is not the platform that it should be, or ""."""
    certificate = association.certificate
    if certificate is None:
        return "it showed no certificate"
    if association.querier and certificate.platform != association.peer.name:
        wanted = association.peer.name
        return f"it showed the certificate of {certificate.holder}, not that of platform {wanted}"
    if certificate.platform is None:
        return f"it showed the certificate of {certificate.holder}, not a platform's"
    return ""
