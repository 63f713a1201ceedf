"""A BRAS's side of PPPoE discovery, LCP, PAP and IPCP.

Its own request goes out with each answer to one of the peer's, and again whenever the restart timer
runs out (RFC 1661, 4.6). A session has time for ten of them, which is the RFC's Max-Configure.
"""

import zlib
from collections.abc import Callable, Iterator

from flowsig.middleboxes.bras import pppoe
from flowsig.middleboxes.bras.pppoe import Code, Control, Frame, Pairs, Stage, Tag
from flowsig.middleboxes.bras.sessions import OPENING_NS, Session, Step, Subscribers

LEAST_MRU = 576
RESTART_NS = OPENING_NS // 10

_MRU, _AUTHENTICATION, _MAGIC = 1, 3, 5
_ADDRESS, _DNS = 3, (129, 131)
_LCP_ID, _IPCP_ID = 1, 2

_Wish = Callable[[int, bytes], bytes | None]
"""Returns the value that an option should have, or None if it is rejected."""


class Concentrator:
    def __init__(self, subscribers: Subscribers) -> None:
        self._subscribers, self._settings = subscribers, subscribers.settings

    def answer(self, data: bytes) -> list[bytes]:
        try:
            return list(map(bytes, self._answer(Frame.read(data))))
        except pppoe.Malformed:
            return []

    def repeat_requests(self) -> Iterator[bytes]:
        for session in self._subscribers.timed_out():
            if request := self._awaited(session):
                self._subscribers.start_timer(session.id, RESTART_NS)
                ends = session.peer, self._settings.ether
                yield bytes(Frame(*ends, Stage.DATA, session.id, bytes(request)))

    def _awaited(self, session: Session) -> Control | None:
        """Returns our request that the peer has yet to accept, if there is one."""
        if not session.has(Step.LCP_OURS):
            return self._lcp_request(session)
        if session.has(Step.LINKED | Step.AUTHENTICATED) and not session.has(Step.IPCP_OURS):
            return self._ipcp_request(session)
        return None

    def _answer(self, frame: Frame) -> list[Frame]:
        reply = Frame(frame.source, self._settings.ether, Stage.PADT, frame.session, b"")
        if frame.stage == Stage.PADI and frame.destination in (pppoe.BROADCAST, reply.source):
            return self._discover(frame, reply)
        if frame.destination != reply.source:
            return []
        if frame.stage == Stage.PADR:
            return self._discover(frame, reply)
        session = self._subscribers.find(frame.session)
        if session is None or session.peer != frame.source:
            # So a subscriber whose session is gone learns of it with its next echo request.
            return [reply] if frame.stage == Stage.DATA else []
        if frame.stage == Stage.PADT:
            self._subscribers.end(session)
        if frame.stage != Stage.DATA:
            return []
        was_open, awaited = session.has(Step.OPEN), self._awaited(session)
        controls, goes_on = self._converse(session, frame.payload)
        frames = [reply._replace(stage=Stage.DATA, payload=bytes(each)) for each in controls]
        if not goes_on:
            self._subscribers.end(session)
            return [*frames, reply]
        # One that starts to negotiate again gets as much time for that as a new one.
        if was_open or session.has(Step.OPEN):
            session.heard = self._subscribers.tables.now()
        if (request := self._awaited(session)) and (request != awaited or request in controls):
            self._subscribers.start_timer(session.id, RESTART_NS)
        self._subscribers.save(session)
        return frames

    def _discover(self, frame: Frame, reply: Frame) -> list[Frame]:
        settings, given = self._settings, pppoe.read_tags(frame.payload)
        wanted = [value for kind, value in given if kind == Tag.SERVICE_NAME]
        if frame.session or len(wanted) != 1:
            return []
        is_offered = not settings.service or wanted[0] in (b"", settings.service)
        tags: Pairs = [(Tag.SERVICE_NAME, wanted[0])]
        tags += (each for each in given if each[0] in (Tag.HOST_UNIQ, Tag.RELAY_SESSION_ID))
        if frame.stage == Stage.PADI:
            tags.append((Tag.AC_NAME, settings.name))
            if settings.service != wanted[0] and settings.service:
                tags.append((Tag.SERVICE_NAME, settings.service))
            offer = reply._replace(stage=Stage.PADO, payload=pppoe.tags(tags))
            return [offer] if is_offered and len(offer.payload) <= pppoe.MRU else []
        session = self._session_for(frame.source) if is_offered else None
        if not is_offered:
            tags.append((Tag.SERVICE_NAME_ERROR, b""))
        elif session is None:
            tags.append((Tag.AC_SYSTEM_ERROR, b"no session or address is free"))
        else:
            self._subscribers.start_timer(session.id, RESTART_NS)
        number = session.id if session else 0
        return [reply._replace(stage=Stage.PADS, session=number, payload=pppoe.tags(tags))]

    def _session_for(self, peer: bytes) -> Session | None:
        """Finds or makes the peer's one session.

        A repeated request gets the one that has not begun.
        """
        earlier = self._subscribers.of_peer(peer)
        if earlier is not None and not earlier.steps:
            return earlier
        if earlier is not None:
            self._subscribers.end(earlier)
        return self._subscribers.begin(peer)

    def _converse(self, session: Session, payload: bytes) -> tuple[list[Control], bool]:
        """Handles a PPP control packet. Returns the answers, and whether the session goes on."""
        protocol = int.from_bytes(payload[:2])
        if protocol == pppoe.LCP:
            return self._lcp(session, Control.read(payload))
        if not session.has(Step.LINKED) or protocol == pppoe.IP:
            return [], True
        if protocol == pppoe.PAP and self._settings.users:
            return self._pap(session, Control.read(payload))
        if not session.has(Step.AUTHENTICATED):
            return [], True
        if protocol == pppoe.IPCP:
            return self._ipcp(session, Control.read(payload)), True
        return [Control(pppoe.LCP, Code.PROTOCOL_REJECT, 0, payload[: session.mru - 4])], True

    def _lcp(self, session: Session, got: Control) -> tuple[list[Control], bool]:
        answers, is_for_ours = [], got.id == _LCP_ID
        if got.code == Code.REQUEST:
            if session.has(Step.LINKED):
                session.steps &= ~Step.OPEN
            answers = [self._judge(session, got, Step.LCP_THEIRS, _lcp_wish)]
            asked = dict(pppoe.read_options(got.data)).get(_MRU)
            session.mru = int.from_bytes(_lcp_wish(_MRU, asked or b"") or pppoe.MRU.to_bytes(2))
            answers += [] if session.has(Step.LCP_OURS) else [self._lcp_request(session)]
        elif got == self._lcp_request(session)._replace(code=Code.ACK):
            session.steps |= Step.LCP_OURS
        elif got.code in (Code.NAK, Code.REJECT) and is_for_ours and not session.has(Step.LCP_OURS):
            refused = dict(pppoe.read_options(got.data))
            if _AUTHENTICATION in refused and self._settings.users:
                return [Control(pppoe.LCP, Code.TERMINATE, 0, b"PAP is required")], False
            session.steps |= Step.NO_MRU * (_MRU in refused) | Step.NO_MAGIC * (_MAGIC in refused)
            answers = [self._lcp_request(session)]
        elif got.code == Code.TERMINATE:
            return [got.answer(Code.TERMINATED)], False
        elif got.code == Code.ECHO and session.has(Step.LINKED):
            answers = [got.answer(Code.ECHO_REPLY, self._magic(session) + got.data[4:])]
        elif not Code.REQUEST <= got.code <= Code.DISCARD:
            answers = [got.answer(Code.CODE_REJECT, bytes(got)[2 : session.mru - 2])]
        if session.has(Step.LINKED) and not self._settings.users:
            session.steps |= Step.AUTHENTICATED
        return answers, True

    def _magic(self, session: Session) -> bytes:
        number = zlib.crc32(self._settings.ether + session.peer, session.id) or 1
        return (0 if session.has(Step.NO_MAGIC) else number).to_bytes(4)

    def _lcp_request(self, session: Session) -> Control:
        wanted = (
            (_MRU, pppoe.MRU.to_bytes(2), not session.has(Step.NO_MRU)),
            (_AUTHENTICATION, pppoe.PAP.to_bytes(2), bool(self._settings.users)),
            (_MAGIC, self._magic(session), not session.has(Step.NO_MAGIC)),
        )
        data = pppoe.options((kind, value) for kind, value, is_asked in wanted if is_asked)
        return Control(pppoe.LCP, Code.REQUEST, _LCP_ID, data)

    def _pap(self, session: Session, got: Control) -> tuple[list[Control], bool]:
        if got.code != Code.REQUEST or not got.data:
            return [], True
        user, rest = got.data[1:][: got.data[0]], got.data[1 + got.data[0] :]
        password, known = rest[1:][: rest[0]] if rest else b"", self._settings.users.get(user)
        is_other = session.has(Step.AUTHENTICATED) and user != session.user
        if known is None or not known(password) or is_other:
            return [got.answer(Code.NAK, b"\0"), Control(pppoe.LCP, Code.TERMINATE, 0)], False
        session.user, session.steps = user, session.steps | Step.AUTHENTICATED
        return [got.answer(Code.ACK, b"\0")], True

    def _ipcp(self, session: Session, got: Control) -> list[Control]:
        given = dict(zip(_DNS, (each.packed for each in self._settings.dns), strict=False))
        given[_ADDRESS] = session.address.to_bytes(4)
        both = Step.IPCP_THEIRS | Step.IPCP_OURS
        if got.code == Code.REQUEST:
            if session.has(both):
                session.steps &= ~both
            # A peer that asks for no address is told the one that it must have.
            if _ADDRESS not in dict(pppoe.read_options(got.data)):
                got = got._replace(data=got.data + pppoe.options([(_ADDRESS, bytes(4))]))
            answer = self._judge(session, got, Step.IPCP_THEIRS, lambda kind, _: given.get(kind))
            return (
                [answer] if session.has(Step.IPCP_OURS) else [answer, self._ipcp_request(session)]
            )
        if got == self._ipcp_request(session)._replace(code=Code.ACK):
            session.steps |= Step.IPCP_OURS
        elif got.code in (Code.NAK, Code.REJECT) and not session.has(Step.NO_ADDRESS):
            session.steps |= Step.NO_ADDRESS
            return [self._ipcp_request(session)]
        elif got.code == Code.TERMINATE:
            session.steps &= ~both
            return [got.answer(Code.TERMINATED)]
        return []

    def _ipcp_request(self, session: Session) -> Control:
        own = [] if session.has(Step.NO_ADDRESS) else [(_ADDRESS, self._settings.address.packed)]
        return Control(pppoe.IPCP, Code.REQUEST, _IPCP_ID, pppoe.options(own))

    def _judge(self, session: Session, request: Control, step: Step, wish: _Wish) -> Control:
        asked = [(*each, wish(*each)) for each in pppoe.read_options(request.data)]
        session.steps &= ~step
        if rejected := [(kind, value) for kind, value, wished in asked if wished is None]:
            return request.answer(Code.REJECT, pppoe.options(rejected))
        if other := [(kind, wished) for kind, value, wished in asked if wished and wished != value]:
            return request.answer(Code.NAK, pppoe.options(other))
        session.steps |= step
        return request.answer(Code.ACK, request.data)


def _lcp_wish(kind: int, value: bytes) -> bytes | None:
    if kind == _MRU and len(value) == 2:
        return min(max(int.from_bytes(value), LEAST_MRU), pppoe.MRU).to_bytes(2)
    return value if kind == _MAGIC and len(value) == 4 else None
