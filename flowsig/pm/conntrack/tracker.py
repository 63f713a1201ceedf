"""What a PM calls to find, follow and open its connections."""

from typing import Protocol

from flowsig.compiler import headers as h
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U32, U64
from flowsig.compiler.ir.values import ALWAYS, Condition, Operand, Place
from flowsig.pattern.names import ICMP, ICMP6, TCP, UDP
from flowsig.pm.arguments import SECOND
from flowsig.pm.conntrack import allocation, tcp
from flowsig.pm.conntrack import tables as t
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.module import SCRATCH_BYTES
from flowsig.pm.packet.rewrite import Side, has_ports, is_echo

_WORK_AT = SCRATCH_BYTES - 64 - allocation.WORK.size
"""Where the tracker works in the scratch memory.

A rule set uses its start, and a PM its very end.
"""
_ECHO_REQUESTS = (8, 128)

STREAM_SECONDS = 2
"""Answers alone show that a flow goes on only after so long. A resolver that asks for A and AAAA
gets two at once, and is then done."""


class TrackingContext(Protocol):
    """The part of a Context that the tracker needs, so that redirects can use it too."""

    b: Builder
    packet: Place
    scratch: Place

    def now(self, coarse: bool = False) -> Place: ...

    def slot(self, missing: Label) -> Operand: ...


def is_passive(packet: Place) -> Condition:
    """Tests for a packet that belongs to a connection, but neither opens nor renews one."""
    return (packet.is_icmp_error != 0) | (packet.fragment_offset != 0)


def is_request(packet: Place) -> Condition:
    """Tests for a SYN or a ping, which is never a reply."""
    asks = packet.flow.transport.view(h.ICMP_HEADER).type.among(*_ECHO_REQUESTS)
    return tcp.is_syn(packet) | (is_echo(packet.flow) & asks & (packet.is_icmp_error == 0))


def note_full(ctx: TrackingContext, now: Operand) -> None:
    """Tells the platform that the PM's table is full, which degrades its service for a while."""
    b = ctx.b
    if not b.explains:
        with b.block() as done:
            slot = b.variable(U32, ctx.slot(done))
            with b.block() as unnoted:
                b.set(b.lookup(t.FULL, slot, unnoted), now)
                b.goto(done)
            b.update(t.FULL, slot, b.variable(U32, now), done)


class Tracker:
    """Writes the code for the packets of one direction. It starts with `begin`."""

    def __init__(
        self,
        ctx: TrackingContext,
        timeouts: Timeouts,
        is_return: bool,
        kind: t.Kind = t.Kind.CONNECTION,
    ) -> None:
        self._kind = kind
        self._ctx, self._b, self._packet = ctx, ctx.b, ctx.packet
        self._timeouts, self.is_reply = timeouts, is_return
        """Whether the packets come from the connection's server."""
        self._work = work = ctx.scratch.view(allocation.WORK, _WORK_AT)
        self.key: Place = work.key
        self.now: Place = work.now
        """The time of this packet, in seconds."""
        self.setting: Place = work.setting

    def begin(self, failed: Label) -> None:
        """Sets `key` to that of the packet's connection."""
        b, key, flow = self._b, self.key, self._packet.flow
        client: Side = "destination" if self.is_reply else "source"
        server: Side = "source" if self.is_reply else "destination"
        with b.block():
            b.set(self.setting, b.lookup(t.SETTINGS, self._ctx.slot(failed), failed))
            b.set(self.now, self._ctx.now(coarse=True) // SECOND)
        b.fill(key, client=getattr(flow, client), server=getattr(flow, server))
        b.set(key.view(U64, t.KEY.offset("protocol")), 0)
        b.fill(key, zone=self.setting.zone, protocol=flow.protocol, family=flow.family)
        if self._kind:
            b.set(key.kind, self._kind)
        ports = flow.transport.view(h.PORTS)
        b.fill(key, client_port=getattr(ports, client), server_port=getattr(ports, server))
        with b.rarely(~flow.protocol.among(TCP, UDP) & ~has_ports(flow)):
            b.fill(key, client_port=0, server_port=0)
            with b.when(is_echo(flow)):
                identifier = flow.transport.view(h.ICMP_HEADER).rest >> 16
                b.fill(key, client_port=identifier, server_port=identifier)

    def find(self, missing: Label) -> Place:
        """Returns the entry of `key`, or jumps to `missing` if there is none or it has expired."""
        entry = self._b.lookup(t.CONNECTIONS, self.key, missing)
        self._b.goto(missing, entry.expires <= self.now)
        return entry

    def is_reopened(self, entry: Place) -> Condition:
        """Tests whether a forward packet starts another connection in the place of this one."""
        return tcp.is_reopened(self._packet, entry) & ~is_passive(self._packet)

    def is_stale(self, entry: Place) -> Condition:
        """Tests whether the configuration has changed since the connection was last judged.

        Editions only grow, so a generation that is on its way out judges nothing anew.
        """
        return entry.edition < self.setting.edition

    def follow(self, entry: Place, invalid: Label | None = None) -> None:
        """Renews the entry. A segment that does not fit its connection goes to `invalid`, if given.

        A check takes every segment to fit.
        """
        b, work = self._b, self._work
        with b.assumed() as done:
            b.goto(done, is_passive(self._packet))
            with b.block() as ignored:
                with b.block() as timed:
                    with b.when(self.key.protocol != TCP):
                        self._follow_datagrams(entry)
                        b.goto(timed)
                    sides = (self.is_reply, self._timeouts, invalid or done, ignored)
                    tcp.follow(b, self._packet, entry, work.tcp, self.now, *sides)
                # An idle write would move the entry between the CPUs' caches.
                with b.when(entry.expires != self._deadline()):
                    b.set(entry.expires, self._deadline())
            if self.is_reply:
                with b.when(entry.is_replied == 0):
                    b.set(entry.is_replied, 1)

    def draft(self) -> Place:
        """Starts an entry for the packet, and gives its `data` to be filled in before `open`."""
        b, work = self._b, self._work
        b.clear(work.entry)
        b.fill(work.entry, edition=self.setting.edition, since=self.now)
        b.set(work.entry.is_replied, int(self.is_reply))
        b.set(work.slot.has_reply, 0)
        self._set_datagram_timeout()
        with b.assumed(), b.when(self.key.protocol == TCP):
            tcp.start(b, self._packet, work.entry, work.tcp, self.is_reply, self._timeouts)
        b.set(work.entry.expires, self._deadline())
        return work.entry.data

    def translate(self, translation: Place) -> None:
        """Says how the server sees the drafted connection, so that `find_reply` finds it."""
        self._b.fill(self._work.slot, reply=translation, has_reply=1)

    def open(self, full: Label, reports_evictions: bool = True) -> None:
        """Puts the draft into the table under `key`, in the place of any entry that is there."""
        b, search = self._b, self._work.search
        with b.block() as opened:
            with b.block() as crowded:
                allocation.insert(b, self._work, crowded)
                b.goto(opened, search.evicts == 0 if reports_evictions else ALWAYS)
            note_full(self._ctx, self.now)
            b.goto(full, ~allocation.has_inserted(self._work))

    def unless_lately_full(self, seconds: int, label: Label) -> None:
        """Jumps to the label if no connection was evicted in the last so many seconds."""
        b = self._b
        with b.block():
            b.goto(label, b.lookup(t.FULL, self._ctx.slot(label), label) + seconds < self.now)

    def find_reply(self, key: Place, missing: Label) -> Place:
        """Returns the reply entry of the connection that its server sees as this TRANSLATION."""
        allocation.set_reply_key(self._b, self._work.other, self.key, key)
        return self._b.lookup(t.CONNECTIONS, self._work.other, missing)

    def find_behind(self, reply: Place, missing: Label) -> Place:
        """Returns the connection to which a reply entry leads, or jumps to `missing`."""
        b, key = self._b, self._work.other
        allocation.set_translation(b, key, reply.data.view(t.TRANSLATION))
        b.set(key.kind, t.Kind.CONNECTION)
        entry = b.lookup(t.CONNECTIONS, key, missing)
        b.goto(missing, (entry.slot != reply.slot) | (entry.expires <= self.now))
        return entry

    def _deadline(self) -> Operand:
        # One more, as a part of this second has passed.
        return self.now + self._work.tcp.timeout + 1

    def _set_datagram_timeout(self) -> None:
        b, timeout = self._b, self._work.tcp.timeout
        b.set(timeout, self._timeouts.udp)
        if self._timeouts.icmp != self._timeouts.udp:
            with b.when(self.key.protocol.among(ICMP, ICMP6)):
                b.set(timeout, self._timeouts.icmp)

    def _follow_datagrams(self, entry: Place) -> None:
        """A flow is assured once it goes on after its first answer."""
        self._set_datagram_timeout()
        goes_on = (entry.is_assured == 0) & (entry.is_replied != 0)
        if self.is_reply:
            goes_on &= entry.since + STREAM_SECONDS <= self.now
        with self._b.when(goes_on & ~self.key.protocol.among(ICMP, ICMP6)):
            self._b.set(entry.is_assured, 1)
