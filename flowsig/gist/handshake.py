"""Makes and checks Query, Response and Confirm (RFC 5971, §4.4.1, §5.7 and §8.5)."""

import hmac
import socket
import struct
from random import Random

import msgspec

from flowsig.gist import messages, objects
from flowsig.gist.api import Peer
from flowsig.gist.config import Config
from flowsig.gist.errors import Fault, GistError
from flowsig.gist.messages import Kind, Message
from flowsig.gist.objects import Mri, Nli, Protocol, ProtocolOptions, StackConfiguration

_PLAIN = (Protocol.FORWARDS_TCP,)
_SECURE = (Protocol.TLS, Protocol.FORWARDS_TCP)
_COOKIE_LIFE = 30
_MIN_TIME = 0.3
"""A peer's timers are raised to this, or it could make this node send without pause."""


class HandshakeError(Exception):
    """The two nodes cannot work together; the text is for an operator."""


class Session(msgspec.Struct, frozen=True):
    """The flow from the querying node's listening port to the responding node's, and its id."""

    id: bytes
    mri: Mri


def claimed_name(message: Message) -> str:
    return message.nli.identity.decode(errors="replace") if message.nli else ""


def validity_time(message: Message) -> float:
    return max(message.nli.validity_ms / 1000 if message.nli else 0, _MIN_TIME)


def hold_time(message: Message) -> float:
    milliseconds = message.configuration.hold_time_ms if message.configuration else 0
    return max(milliseconds / 1000, _MIN_TIME)


def session_of(message: Message) -> Session:
    """Returns the session of a Query or a Confirm.

    It raises GistError unless the flow names one sender in full.
    """
    mri = message.mri
    if mri is None or message.session is None:
        raise messages.missing_object("mri")
    if mri.upstream or not mri.source_port or mri.source_prefix != _host_prefix(mri.source):
        comment = "the flow must run downstream from one address and port"
        raise messages.value_error(Fault.MRI_TOO_WILD, comment, message, "mri")
    return Session(message.session, mri)


def _host_prefix(address: str) -> int:
    return 128 if ":" in address else 32


class Handshaker:
    """Builds and checks the handshake's messages.

    It keeps no state for a Query that it answers, since the cookie carries all of it.
    """

    def __init__(self, config: Config, random: Random) -> None:
        self._config = config
        self._random = random
        self._secret = random.randbytes(32)
        self._profile = _SECURE if config.secure else _PLAIN
        self._hold_time_ms = round(1000 * config.hold_time)

    def nli(self, address: str) -> Nli:
        config = self._config
        return Nli(config.name.encode(), address, round(1000 * config.validity_time))

    def new_session(self, source: str, peer: Peer) -> Session:
        prefix = _host_prefix(source)
        flow = Mri(
            source,
            peer.address,
            prefix,
            prefix,
            socket.IPPROTO_UDP,
            source_port=self._config.port,
            destination_port=peer.port,
        )
        return Session(self._random.randbytes(objects.SESSION_ID_SIZE), flow)

    def query(self, session: Session) -> Message:
        return Message(
            Kind.QUERY,
            self._config.nslp_id,
            stateless=True,
            reply_wanted=True,
            mri=session.mri,
            session=session.id,
            nli=self.nli(session.mri.source),
            query_cookie=self._random.randbytes(16),
            proposal=(self._profile,),
            configuration=self._configuration(b""),
        )

    def refreshing_response(self, session: Session, query: Message) -> Message:
        """Returns the Response to a refreshing Query, to be sent over the session's association."""
        return Message(
            Kind.RESPONSE,
            self._config.nslp_id,
            mri=session.mri.inverted(),
            session=session.id,
            nli=self.nli(session.mri.destination),
            query_cookie=query.query_cookie,
        )

    def response(self, now: float, session: Session, query: Message) -> Message:
        if query.proposal is None:
            raise messages.missing_object("proposal")
        _check_stack(query)
        return msgspec.structs.replace(
            self.refreshing_response(session, query),
            reply_wanted=True,
            responder_cookie=self._cookie(int(now), session, query),
            proposal=(self._profile,),
            configuration=self._configuration(struct.pack("!H2x", self._config.port)),
        )

    def offered_port(self, peer: Peer, response: Message) -> int:
        """Returns the TCP port that a Response offers, or raises HandshakeError."""
        if not self._config.secure and claimed_name(response) != peer.name:
            raise HandshakeError(f"the platform there calls itself {claimed_name(response)}")
        profiles = response.proposal or ()
        if self._profile not in profiles:
            if _PLAIN in profiles:
                raise HandshakeError("it runs with security = none, and this platform needs TLS")
            if _SECURE in profiles:
                raise HandshakeError("it needs TLS, and this platform runs with security = none")
            raise HandshakeError("it offers neither TCP nor TLS")
        ours = (0, profiles.index(self._profile) + 1)
        for each in response.configuration.options if response.configuration else ():
            usable = not each.disabled and each.profile in ours and len(each.data) >= 2
            if usable and each.protocol == Protocol.FORWARDS_TCP:
                return int.from_bytes(each.data[:2])
        raise HandshakeError("its Response names no TCP port")

    def confirm(self, session: Session, response: Message) -> Message:
        return Message(
            Kind.CONFIRM,
            self._config.nslp_id,
            mri=session.mri,
            session=session.id,
            nli=self.nli(session.mri.source),
            responder_cookie=response.responder_cookie,
            proposal=response.proposal,
            configuration=StackConfiguration(self._hold_time_ms),
        )

    def check_confirm(self, now: float, confirm: Message) -> Session:
        """Returns a Confirm's session if its cookie is genuine and fresh, or raises GistError."""
        session = session_of(confirm)
        if confirm.configuration is None or confirm.responder_cookie is None:
            raise messages.missing_object("configuration")
        issued = int.from_bytes(confirm.responder_cookie[:8], signed=True)
        genuine = self._cookie(issued, session, confirm)
        if not hmac.compare_digest(confirm.responder_cookie, genuine):
            comment = "it was not issued here, or before a restart"
            raise messages.value_error(Fault.INVALID_COOKIE, comment, confirm, "responder_cookie")
        if now - issued > _COOKIE_LIFE:
            raise messages.value_error(Fault.INVALID_COOKIE, "too old", confirm, "responder_cookie")
        if confirm.proposal != (self._profile,):
            comment = "the stack proposal was changed on its way"
            raise messages.value_error(Fault.VALUE_NOT_SUPPORTED, comment, confirm, "proposal")
        return session

    def _configuration(self, tcp_options: bytes) -> StackConfiguration:
        options = ProtocolOptions(Protocol.FORWARDS_TCP, data=tcp_options)
        return StackConfiguration(self._hold_time_ms, (options,))

    def _cookie(self, issued: int, session: Session, from_querier: Message) -> bytes:
        stamp = issued.to_bytes(8, signed=True)
        bound = stamp + session.id + objects.encode_mri(session.mri)
        bound += claimed_name(from_querier).encode()
        return stamp + hmac.digest(self._secret, bound, "sha256")[:16]


def _check_stack(message: Message) -> None:
    profiles = message.proposal or ()
    for each in message.configuration.options if message.configuration else ():
        meant = profiles[each.profile - 1 : each.profile] if each.profile else profiles
        if not any(each.protocol in profile for profile in meant):
            fields = "proposal", "configuration"
            raise messages.value_error(Fault.STACK_MISMATCH, "", message, *fields)


def check_header(message: Message, nslp_id: int) -> None:
    """Raises GistError if a message has run out of hops, or is for another NSLP."""
    if message.hops == 0:
        raise GistError(Fault.HOP_LIMIT_EXCEEDED)
    if message.kind not in (Kind.HELLO, Kind.ERROR) and message.nslp_id != nslp_id:
        fault = Fault.ENDPOINT_FOUND if message.kind is Kind.QUERY else Fault.UNKNOWN_NSLP
        raise GistError(fault, f"it does not serve NSLP {message.nslp_id}")
