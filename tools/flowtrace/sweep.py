"""Sends one flow's probes with rising TTL, and gives the hops in order."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from flowtrace import replies
from flowtrace.changes import hop_of
from flowtrace.flow import Flow
from flowtrace.packet import Packet
from flowtrace.replies import EXPIRED, Reply
from flowtrace.results import Hop
from flowtrace.sockets import RawSockets

Recorder = Callable[[int, Packet], None]

_HEAD_START = 0.025
"""Seconds after which the next hop is probed without waiting for this one."""
_MAX_SILENCE = 5
"""When hops are probed one at a time, this many silent ones in a row end the trace."""


@dataclass(frozen=True)
class _Sent:
    ttl: int
    packet: Packet
    time_ns: int


class Sweep:
    def __init__(
        self,
        flow: Flow,
        sockets: RawSockets,
        ttls: Sequence[int],
        timeout: float,
        tries: int,
        record: Recorder,
    ) -> None:
        self._flow, self._sockets, self._record = flow, sockets, record
        self._timeout, self._max_tries = timeout, tries
        self._open = deque(ttls)
        self._sent: list[_Sent] = []
        self._tries = Counter[int]()
        self._deadlines: dict[int, float] = {}
        """When each probe under way times out, by its TTL."""
        self._answered: dict[int, Hop] = {}
        self._is_one_at_a_time = flow.is_connection
        self._next_at = 0.0

    def __iter__(self) -> Iterator[Hop]:
        silence = 0
        while self._open:
            hop = self._settled(self._open[0])
            if hop is None:
                self._step()
                continue
            self._open.popleft()
            yield hop
            silence = 0 if hop.address else silence + 1
            if hop.is_last or (self._is_one_at_a_time and silence >= _MAX_SILENCE):
                return

    def _settled(self, ttl: int) -> Hop | None:
        if ttl in self._answered:
            return self._answered[ttl]
        if ttl in self._deadlines or self._tries[ttl] < self._max_tries:
            return None
        return Hop(ttl, next(each.packet for each in self._sent if each.ttl == ttl))

    def _due(self) -> int | None:
        """Returns the lowest TTL that needs a probe now, if any."""
        if self._is_one_at_a_time and self._deadlines:
            return None
        for ttl in self._open:
            if ttl in self._answered:
                if self._answered[ttl].is_last:
                    break
            elif ttl not in self._deadlines and self._tries[ttl] < self._max_tries:
                return ttl
        return None

    def _step(self) -> None:
        ttl, now = self._due(), time.monotonic()
        if ttl is not None and now >= self._next_at:
            packet = self._flow.make(ttl)
            self._sent.append(_Sent(ttl, packet, self._sockets.send(packet.data)))
            self._record(self._sent[-1].time_ns, packet)
            self._tries[ttl] += 1
            now = time.monotonic()
            self._deadlines[ttl], self._next_at = now + self._timeout, now + _HEAD_START
        wakes = [*self._deadlines.values(), *([] if self._due() is None else [self._next_at])]
        for data, time_ns in self._sockets.receive(min(wakes, default=now) - now):
            if reply := replies.read(data, time_ns):
                self._take(reply)
        # `now` is from before the sockets were read, so that a pause here loses no hop.
        self._deadlines = {ttl: end for ttl, end in self._deadlines.items() if end > now}

    def _take(self, reply: Reply) -> None:
        packets = [each.packet for each in self._sent]
        fitting = [self._sent[at] for at in replies.candidates(reply, packets)]
        if not fitting:
            return
        self._record(reply.time_ns, reply.packet)
        if len({each.ttl for each in fitting}) > 1:
            fitting = [each for each in fitting if each.ttl in self._deadlines]
        ttls = {each.ttl for each in fitting}
        if len(ttls) > 1:
            # Only time can tell these probes apart, so they are sent again, one by one.
            if not self._is_one_at_a_time:
                self._tries.subtract(self._deadlines.keys())
            self._is_one_at_a_time = True
        elif ttls:
            sent = fitting[-1]
            self._deadlines.pop(sent.ttl, None)
            if sent.ttl == self._sent[-1].ttl:
                self._next_at = 0
            ttl = self._distance(sent, reply)
            self._answered.setdefault(ttl, hop_of(ttl, sent.packet, sent.time_ns, reply))

    def _distance(self, sent: _Sent, reply: Reply) -> int:
        """Returns the hop that replied. A host that limits its errors may skip the first probes."""
        if reply.kind == EXPIRED or reply.quote is None or reply.is_damaged:
            return sent.ttl
        nearest = sent.ttl - reply.quote["ip.ttl"] + 1
        routers = [ttl for ttl, hop in self._answered.items() if not hop.is_last]
        nearest = max(nearest, 1 + max(routers, default=0))
        return min([sent.ttl, *(ttl for ttl in self._open if ttl >= nearest)])
