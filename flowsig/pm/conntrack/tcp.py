"""Follows a TCP connection through the states and window checks of Linux's conntrack.

tests/pm/conntrack/test_linux.py holds the two together. Three things differ: a SYN from the
server's side is never a reply, so there is no simultaneous open; SACK blocks are not read; and
checksums are left to the receiver.
"""

from enum import IntEnum

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, Layout
from flowsig.compiler.ir.values import ALWAYS, Condition, Operand, Place, Value
from flowsig.pattern.names import TCP
from flowsig.pm.conntrack.timeouts import Timeouts


class State(IntEnum):
    """The states of Linux's conntrack. From LAST_ACK on, neither side has more to send."""

    NONE = 0
    SYN_SENT = 1
    SYN_RECV = 2
    ESTABLISHED = 3
    FIN_WAIT = 4
    CLOSE_WAIT = 5
    LAST_ACK = 6
    TIME_WAIT = 7
    CLOSE = 8


class Segment(IntEnum):
    """The kinds of TCP segment, by their flags."""

    SYN = 1
    SYN_ACK = 2
    FIN = 3
    ACK = 4
    RST = 5


REPLY = 8
"""Added to a Segment that the server sent."""

WORK = Layout(
    seq=U32,
    ack=U32,
    end=U32,
    window=U32,
    timeout=U32,
    at=U32,
    segment=U8,
    next=U8,
    scale=U8,
    is_first=U8,
)
"""The working variables.

They lie in a map's row, where the verifier does not track their values.
"""

_IGNORED, _INVALID = 14, 15
"""Two outcomes that stand in the place of a next state.

An ignored segment passes, and its receiver's answer shows whether the entry was out of date.
"""

_SYN, _ACK, _FIN, _RST, _URG = h.TCP_SYN, h.TCP_ACK, h.TCP_FIN, h.TCP_RST, 0x20
_JUDGED_FLAGS = _SYN | _ACK | _FIN | _RST | _URG
_FLAGS = {
    Segment.ACK: (_ACK, _ACK | _URG),
    Segment.SYN: (_SYN, _SYN | _URG),
    Segment.SYN_ACK: (_SYN | _ACK,),
    Segment.FIN: (_FIN | _ACK, _FIN | _ACK | _URG),
    Segment.RST: (_RST, _RST | _ACK),
}

_STANDING = [each for each in State if each is not State.NONE]
_ENDED: dict[State, int] = {State.TIME_WAIT: State.TIME_WAIT, State.CLOSE: State.CLOSE}
_AFTER_FIN = _ENDED | {
    **dict.fromkeys((State.SYN_RECV, State.ESTABLISHED), State.FIN_WAIT),
    **dict.fromkeys((State.FIN_WAIT, State.CLOSE_WAIT, State.LAST_ACK), State.LAST_ACK),
}
_AFTER_ACK = _ENDED | {
    State.ESTABLISHED: State.ESTABLISHED,
    State.FIN_WAIT: State.CLOSE_WAIT,
    State.CLOSE_WAIT: State.CLOSE_WAIT,
    State.LAST_ACK: State.TIME_WAIT,
}
_ALL_IGNORED: dict[State, int] = dict.fromkeys(_STANDING, _IGNORED)
_TRANSITIONS: dict[int, dict[State, int]] = {
    Segment.SYN: _ALL_IGNORED | {State.SYN_SENT: State.SYN_SENT},
    Segment.SYN_ACK: {State.SYN_RECV: State.SYN_RECV},
    Segment.ACK: _AFTER_ACK | {State.SYN_RECV: State.ESTABLISHED},
    Segment.FIN: _AFTER_FIN,
    Segment.RST: dict.fromkeys(_STANDING, State.CLOSE),
    REPLY + Segment.SYN: {},
    REPLY + Segment.SYN_ACK: _ALL_IGNORED | {State.SYN_SENT: State.SYN_RECV},
    REPLY + Segment.ACK: _AFTER_ACK | {State.SYN_SENT: _IGNORED, State.SYN_RECV: State.SYN_RECV},
    REPLY + Segment.FIN: _AFTER_FIN,
    REPLY + Segment.RST: dict.fromkeys(_STANDING, State.CLOSE),
}
"""The next state, by the segment and the present one. Whatever is left out is invalid."""

_TRANSITORY_SECONDS = {
    120: (State.SYN_SENT, State.FIN_WAIT, State.TIME_WAIT),
    60: (State.SYN_RECV, State.CLOSE_WAIT),
    30: (State.LAST_ACK,),
    10: (State.CLOSE,),
}
_DOUBTFUL_SECONDS = 300
"""The longest time-out for a connection whose peer may be gone, as when data is not acknowledged.
"""
_MAX_RETRANSMISSIONS = 3
_MIN_ACK_WINDOW = 66_000
_MAX_SHIFT = 14
_MAX_OPTION_BYTES = 40
_OPTION = Layout(kind=U8, length=U8, value=U8)
_END_OF_OPTIONS, _NO_OPERATION, _WINDOW_SCALE = 0, 1, 3


def header(packet: Place) -> Place:
    """Returns the packet's TCP header, as the parser has kept it."""
    return packet.flow.transport.view(h.TCP_HEADER)


def is_syn(packet: Place) -> Condition:
    """Tests whether the packet asks for a TCP connection.

    An ICMP error that quotes a SYN does not.
    """
    is_own = (packet.flow.protocol == TCP) & (packet.is_icmp_error == 0)
    return is_own & (header(packet).flags & (_SYN | _ACK) == _SYN)


def has_flags_of(packet: Place, *segments: Segment) -> Condition:
    """Tests whether the packet's flags are valid for one of these kinds of segment."""
    flags = header(packet).flags & _JUDGED_FLAGS
    return flags.among(*(each for segment in segments for each in _FLAGS[segment]))


def is_reopened(packet: Place, entry: Place) -> Condition:
    """Tests whether the client starts another connection on the ports of one that is over."""
    is_over = (entry.is_closing != 0) | (entry.last.segment == Segment.RST)
    is_new = (packet.flow.protocol == TCP) & has_flags_of(packet, Segment.SYN)
    return (entry.state >= State.TIME_WAIT) & is_new & is_over


def start(
    b: Builder, packet: Place, entry: Place, work: Place, is_reply: bool, timeouts: Timeouts
) -> None:
    """Fills in a blank entry from its first segment, and sets `work.timeout`."""
    sender = entry.sides[int(is_reply)]
    _read(b, packet, work, has_options=not is_reply)
    _start_sender(b, sender, work)
    b.set(entry.last.segment, Segment.ACK + REPLY * is_reply)
    with b.block() as done:
        if not is_reply:
            with b.when(is_syn(packet)):
                b.set(entry.state, State.SYN_SENT)
                with b.when(packet.flow.is_fragment != 0):
                    _make_liberal(b, entry)
                b.set(entry.last.segment, Segment.SYN)
                b.set(work.timeout, timeouts.tcp_transitory or 120)
                b.goto(done)
        # The handshake was missed, and with it the scale of the windows.
        b.set(entry.state, State.ESTABLISHED)
        _make_liberal(b, entry)
        b.set(sender.max_end, sender.end + sender.max_window)
        b.set(work.timeout, min(timeouts.tcp, _DOUBTFUL_SECONDS))


def follow(
    b: Builder,
    packet: Place,
    entry: Place,
    work: Place,
    now: Place,
    is_reply: bool,
    timeouts: Timeouts,
    invalid: Label,
    ignored: Label,
) -> None:
    """Updates an entry for a segment, or jumps to `invalid` or `ignored`.

    It falls through, with `work.timeout` set, if the segment is to renew the entry.
    """
    _Follower(b, packet, entry, work, is_reply, invalid, ignored).follow(now, timeouts)


def _before(one: Value, other: Operand) -> Condition:
    """Compares two sequence numbers, which wrap round (RFC 1982)."""
    return (one - other) >> 31 & 1 != 0


def _read(b: Builder, packet: Place, work: Place, has_options: bool = True) -> None:
    tcp = header(packet)
    b.fill(work, seq=tcp.sequence, ack=tcp.acknowledgement, window=tcp.window, scale=0)
    # A SYN and a FIN each count as a byte.
    length = packet.flow.end - packet.payload_at + (tcp.flags >> 1 & 1) + (tcp.flags & _FIN)
    b.set(work.end, length + work.seq)
    if has_options:
        with b.when(tcp.flags & _SYN != 0):
            _read_scale(b, packet, work)


def _read_scale(b: Builder, packet: Place, work: Place) -> None:
    b.set(work.at, packet.transport_at + h.TCP_HEADER.size)
    with b.iterate(_MAX_OPTION_BYTES, _MAX_OPTION_BYTES) as (_, stop), b.block() as next_option:
        b.goto(stop, work.at + _OPTION.size > packet.payload_at)
        option = b.read(_OPTION, work.at, stop)
        b.goto(stop, option.kind == _END_OF_OPTIONS)
        b.set(work.at, work.at + 1)
        b.goto(next_option, option.kind == _NO_OPERATION)
        b.goto(stop, option.length < 2)
        b.set(work.at, work.at + option.length - 1)
        with b.when((option.kind == _WINDOW_SCALE) & (option.length == _OPTION.size)):
            b.limit(option.value, _MAX_SHIFT)
            b.set(work.scale, option.value + 1)


def _start_sender(b: Builder, sender: Place, work: Place) -> None:
    b.fill(sender, end=work.end, max_end=work.end, max_window=work.window, scale=work.scale)
    _at_least_one(b, sender.max_window)


def _make_liberal(b: Builder, entry: Place) -> None:
    for side in (0, 1):
        b.set(entry.sides[side].is_liberal, 1)


def _at_least_one(b: Builder, window: Place) -> None:
    """Raises a window of 0 to 1, since 0 as the largest window says that a side was never heard."""
    with b.when(window == 0):
        b.set(window, 1)


class _Follower:
    def __init__(
        self,
        b: Builder,
        packet: Place,
        entry: Place,
        work: Place,
        is_reply: bool,
        invalid: Label,
        ignored: Label,
    ) -> None:
        self.b, self.packet, self.entry, self.work = b, packet, entry, work
        self.is_reply, self.invalid, self.ignored = is_reply, invalid, ignored
        self.tcp, self.last = header(packet), entry.last
        self.sender, self.receiver = entry.sides[int(is_reply)], entry.sides[int(not is_reply)]
        self.ours, self.theirs = REPLY * is_reply, REPLY * (not is_reply)

    def follow(self, now: Place, timeouts: Timeouts) -> None:
        b, entry, work = self.b, self.entry, self.work
        self._classify()
        _read(b, self.packet, work)
        # A first fragment does not tell how long its segment is.
        with b.when(self.packet.flow.is_fragment != 0):
            _make_liberal(b, entry)
        with b.block() as accepted:
            with b.when(work.next != State.ESTABLISHED) as checked:
                with b.when(work.next == _IGNORED):
                    self._ignore(checked)
                with b.when(self._is(Segment.RST)):
                    self._check_reset(accepted, checked)
                if self.is_reply:
                    self._ignore_challenge()
            with b.block() as outside:
                self._check_window(accepted, outside)
                self._note_window()
                b.goto(accepted)
            b.goto(accepted, self.sender.is_liberal != 0)
            # Else one stray segment in the handshake would make all the true ones look wrong.
            with b.when(work.is_first != 0):
                b.set(self.sender.max_window, 0)
            self._note_stray_close(now)
            b.goto(self.invalid)
        self._advance(timeouts)

    def _is(self, segment: Segment) -> Condition:
        return self.work.segment == segment + self.ours

    def _classify(self) -> None:
        b, work = self.b, self.work
        with b.block() as known:
            for segment in _FLAGS:
                with b.when(has_flags_of(self.packet, segment)):
                    after = _TRANSITIONS[segment + self.ours]
                    nibbles = sum(after.get(each, _INVALID) << 4 * each for each in State)
                    shifted = b.variable(value=nibbles) >> self.entry.state * 4
                    b.fill(work, segment=segment + self.ours, next=shifted & 15)
                    b.goto(known)
            b.goto(self.invalid)
        b.goto(self.invalid, work.next == _INVALID)

    def _ignore(self, resynchronised: Label) -> None:
        b, entry, work, last = self.b, self.entry, self.work, self.last
        if self.is_reply:
            # The server accepts a SYN that was ignored, so the two have started afresh.
            answers = (last.segment == Segment.SYN) & (work.ack == last.end)
            with b.when(self._is(Segment.SYN_ACK) & answers):
                b.clear(self.receiver)
                b.fill(self.sender, max_window=0, has_acked=0, is_unacked=0)
                b.fill(self.receiver, end=last.end, max_end=last.end, max_window=last.window)
                b.set(self.receiver.scale, last.scale)
                _at_least_one(b, self.receiver.max_window)
                b.fill(entry, is_closing=0, expects_challenge=0)
                b.set(work.next, State.SYN_RECV)
                b.goto(resynchronised)
            with b.when(self._is(Segment.ACK)):
                b.set(last.ack, work.ack)
        else:
            b.set(last.scale, work.scale)
            b.set(entry.expects_challenge, 0)
            with b.when(entry.state == State.LAST_ACK):
                b.set(entry.expects_challenge, 1)
        b.fill(last, segment=work.segment, seq=work.seq, end=work.end, window=work.window)
        b.goto(self.ignored)

    def _ignore_challenge(self) -> None:
        """The ACK that answers a stray SYN (RFC 5961) does not acknowledge the last FIN."""
        entry = self.entry
        is_expected = (entry.expects_challenge != 0) & (self.last.segment == Segment.SYN)
        with self.b.when(is_expected & self._is(Segment.ACK) & (entry.state == State.LAST_ACK)):
            self.b.set(entry.expects_challenge, 0)
            self.b.goto(self.ignored)

    def _check_reset(self, accepted: Label, checked: Label) -> None:
        b, entry, work, last = self.b, self.entry, self.work, self.last
        b.goto(accepted, entry.state >= State.FIN_WAIT)
        after_syn = last.segment & REPLY - 1 == Segment.SYN
        with b.when((self.receiver.has_acked != 0) & ~after_syn):
            is_established = (entry.state == State.ESTABLISHED) & (entry.is_assured != 0)
            b.goto(checked, (work.seq == 0) & ~is_established)
            b.goto(self.invalid, _before(work.seq, self.receiver.max_ack))
            b.goto(checked, ~is_established | (work.seq == self.receiver.max_ack))
            b.goto(checked, (last.segment == Segment.ACK + self.ours) & (work.seq == last.end))
            # Its receiver will answer with a challenge, and not close (RFC 5961).
            b.set(work.next, entry.state)
        # It may answer a segment that was ignored, and so lie in no window that is known.
        refuses_syn = (entry.is_replied != 0) & (last.segment == Segment.SYN + self.theirs)
        refuses_ack = (entry.is_assured == 0) & (last.segment & REPLY - 1 == Segment.ACK)
        b.goto(accepted, (work.ack == last.end) & (refuses_syn | refuses_ack))
        is_challenged = (entry.state == State.SYN_SENT) & (last.segment == Segment.ACK + REPLY)
        b.goto(accepted, is_challenged & (work.seq == last.ack))

    def _learn_sender(self) -> None:
        """Starts a side's window from its first segment, or from a SYN with which it
        starts again."""
        b, work, sender, receiver = self.b, self.work, self.sender, self.receiver
        with b.when(sender.max_window == 0):
            b.set(work.is_first, 1)
        with b.block() as done:
            with b.when(self.tcp.flags & _SYN != 0):
                is_opening = self.entry.state <= State.SYN_RECV
                is_later = is_opening & _before(sender.end, work.end)
                b.goto(done, (sender.max_window != 0) & ~is_later)
                _start_sender(b, sender, work)
                if not self.is_reply:
                    with b.when(self._is(Segment.SYN)):
                        b.set(receiver.max_window, 0)
                # Windows are scaled only if both sides ask for it (RFC 7323).
                if self.is_reply:
                    with b.when((sender.scale == 0) | (receiver.scale == 0)):
                        b.set(sender.scale, 0)
                        b.set(receiver.scale, 0)
                b.goto(done)
            b.goto(done, sender.max_window != 0)
            _start_sender(b, sender, work)
            b.set(sender.max_end, sender.end + sender.max_window)
            # The packet that opened the entry may have been a keep-alive, which is one byte back.
            with b.when((work.ack - receiver.end) << 32 == 1 << 32):
                b.set(receiver.end, work.ack)

    def _check_window(self, accepted: Label, outside: Label) -> None:
        """Falls through if the segment and its acknowledgement lie within their windows."""
        b, work, flags = self.b, self.work, self.tcp.flags
        sender, receiver = self.sender, self.receiver
        b.set(work.is_first, 0)
        self._learn_sender()
        with b.when(~self._is(Segment.ACK)):
            with b.when((flags & _ACK == 0) | (self._is(Segment.RST) & (work.ack == 0))):
                b.set(work.ack, receiver.end)
            is_refusal = self._is(Segment.RST) & (self.entry.state == State.SYN_SENT)
            with b.when(is_refusal & (work.seq == 0)):
                b.fill(work, seq=sender.end, end=sender.end)
        is_old = _before(work.end + receiver.max_window, sender.end)
        acks_old = _before(work.ack + sender.max_window, receiver.end) & _before(
            work.ack + _MIN_ACK_WINDOW, receiver.end
        )
        b.goto(outside, _before(receiver.end, work.ack))
        with b.block() as passed_by:
            with b.when(_before(sender.max_end, work.seq)):
                # Some stacks send a little more than the window allows.
                overshoot = (work.end - sender.max_end + 1) << 32 >> 32
                b.goto(outside, (overshoot > receiver.max_window) | is_old | acks_old)
                b.fill(sender, end=work.end, is_unacked=1)
                b.goto(passed_by)
            b.goto(passed_by, (is_old & (receiver.max_window != 0)) | acks_old)
            inside = Label()
            b.goto(inside)
        b.goto(accepted, sender.is_liberal != 0)
        with b.when((work.is_first != 0) & self._is(Segment.RST)):
            b.set(sender.max_window, 0)
        b.goto(self.ignored)
        b.mark(inside)

    def _note_window(self) -> None:
        b, work, last = self.b, self.work, self.last
        sender, receiver = self.sender, self.receiver
        with b.when((sender.scale != 0) & (self.tcp.flags & _SYN == 0)):
            b.set(work.window, work.window << (sender.scale - 1 & 15))
        with b.when(sender.max_window < work.window):
            b.set(sender.max_window, work.window)
        with b.when(_before(sender.end, work.end)):
            b.fill(sender, end=work.end, is_unacked=1)
        is_latest = (sender.has_acked == 0) | _before(sender.max_ack, work.ack)
        with b.when((self.tcp.flags & _ACK != 0) & is_latest):
            b.fill(sender, max_ack=work.ack, has_acked=1)
        with b.when(_before(sender.max_end, work.end) & (receiver.max_window != 0)):
            b.set(receiver.max_window, receiver.max_window + work.end - sender.max_end)
        with b.when(~_before(work.ack + work.window, receiver.max_end)):
            _at_least_one(b, work.window)
            b.set(receiver.max_end, work.ack + work.window)
        with b.when(work.ack == receiver.end):
            b.set(receiver.is_unacked, 0)
        with b.when(self._is(Segment.ACK)) as counted:
            with b.block() as differs:
                b.goto(differs, (last.seq != work.seq) | (last.ack != work.ack))
                b.goto(differs, (last.end != work.end) | (last.segment & REPLY != self.ours))
                b.goto(differs, last.window != self.tcp.window)
                b.set(self.entry.retransmissions, self.entry.retransmissions + 1)
                b.goto(counted)
            b.fill(last, seq=work.seq, ack=work.ack, end=work.end, window=self.tcp.window)
            b.set(self.entry.retransmissions, 0)

    def _note_stray_close(self, now: Place) -> None:
        """If both sides close outside the window, the entry is wrong, and should not last."""
        b, entry, last = self.b, self.entry, self.last
        closes = self._is(Segment.FIN) | self._is(Segment.RST)
        with b.when(closes & (entry.is_assured != 0)) as done:
            with b.when(last.segment.among(Segment.FIN + self.theirs, Segment.RST + self.theirs)):
                b.limit(entry.expires, now + _DOUBTFUL_SECONDS + 1)
                b.goto(done)
            b.set(last.segment, self.work.segment)

    def _advance(self, timeouts: Timeouts) -> None:
        b, entry, work = self.b, self.entry, self.work
        b.set(self.last.segment, work.segment)
        b.set(work.timeout, timeouts.tcp)
        with b.when(work.next != State.ESTABLISHED):
            with b.when(self._is(Segment.RST) & (entry.is_replied == 0)):
                b.set(entry.expires, 0)
                b.goto(self.ignored)
            # A client that repeats its SYN for ever must not hold the entry.
            b.goto(self.ignored, self._is(Segment.SYN) & (entry.is_replied == 0))
            with b.when((work.next == State.FIN_WAIT) & (entry.state != State.FIN_WAIT)):
                b.set(entry.is_closing, 1)
            b.set(work.timeout, timeouts.tcp_transitory)
            for span, states in () if timeouts.tcp_transitory else _TRANSITORY_SECONDS.items():
                with b.when(work.next.among(*states)):
                    b.set(work.timeout, span)
            if timeouts.tcp_closed:
                with b.when(work.next >= State.LAST_ACK):
                    b.set(work.timeout, timeouts.tcp_closed)
        with b.when((entry.is_assured == 0) & (work.next == State.ESTABLISHED)):
            # An entry that was adopted from the server's side has yet to hear the client.
            is_heard = self.receiver.max_window != 0 if self.is_reply else ALWAYS
            with b.when((entry.is_replied != 0) & is_heard):
                b.set(entry.is_assured, 1)
            with b.when(entry.is_assured == 0):
                b.limit(work.timeout, _DOUBTFUL_SECONDS)
        b.set(entry.state, work.next)
        is_unacked = (self.sender.is_unacked != 0) | (self.receiver.is_unacked != 0)
        is_stuck = (entry.retransmissions >= _MAX_RETRANSMISSIONS) | (self.last.window == 0)
        with b.when(is_unacked | is_stuck | self._is(Segment.RST)):
            b.limit(work.timeout, _DOUBTFUL_SECONDS)
