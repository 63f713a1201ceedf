"""A NAT's port forwards and static addresses: the ways in that no inside packet has to open.

A forward's connections are tracked, as an inside port may be reached in more than one way.
"""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address
from itertools import combinations
from typing import NamedTuple

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.values import Condition, Place, Value, all_of, any_of
from flowsig.nslp.model import Direction
from flowsig.pattern import Box, Span
from flowsig.pattern.names import TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import tcp
from flowsig.pm.conntrack.allocation import is_same_translation, set_translation
from flowsig.pm.conntrack.flow_key import protocol_name
from flowsig.pm.conntrack.tables import TRANSLATION
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.conntrack.tracker import Tracker, is_passive, is_request
from flowsig.pm.module import Claim, Context, PmError
from flowsig.pm.packet.rewrite import Side, rewrite

MAX_ENTRIES = 256
"""Of forwards and static addresses together."""

_PROTOCOLS = {"tcp": TCP, "udp": UDP}


class Forward(NamedTuple):
    protocol: int
    outside: IPv4Address | None
    """None stands for the NAT's first address."""
    ports: Span
    inside: IPv4Address
    inside_ports: Span
    """As many as `ports`, or one for them all."""

    def __str__(self) -> str:
        outside = f"{self.outside}:" if self.outside else ""
        ends = f"{outside}{_text(self.ports)} to {self.inside}:{_text(self.inside_ports)}"
        return f"forward {protocol_name(self.protocol)} {ends}"


class Static(NamedTuple):
    outside: IPv4Address
    inside: IPv4Address

    def __str__(self) -> str:
        return f"translate {self.inside} to {self.outside}, and back"


def read_forward(text: str) -> Forward:
    """Reads `PROTOCOL [OUTSIDE:]PORTS INSIDE[:PORTS]`."""
    words = text.split()
    if len(words) != 3 or words[0].lower() not in _PROTOCOLS:
        raise a.expected("`tcp|udp PORTS INSIDE[:PORT]`", text)
    (outside, _, ports), (inside, has_port, targets) = (
        words[1].rpartition(":"),
        words[2].partition(":"),
    )
    near = _ports(ports)
    far = _ports(targets) if has_port else near
    if far.high - far.low not in (0, near.high - near.low):
        raise PmError(f"{ports} must lead to one port, or to as many")
    address = unicast(outside) if outside else None
    return Forward(_PROTOCOLS[words[0].lower()], address, near, unicast(inside), far)


def read_static(text: str) -> Static:
    """Reads `OUTSIDE INSIDE`."""
    if len(text.split()) != 2:
        raise a.expected("an outside and an inside address", text)
    return Static(*map(unicast, text.split()))


def is_unicast(address: IPv4Address) -> bool:
    return not (address.is_multicast or address.is_loopback or int(address) >> 24 in (0, 255))


def unicast(text: str) -> IPv4Address:
    if not is_unicast(address := a.address4(text)):
        raise a.expected("a unicast address", text)
    return address


class Forwards:
    """All forwards and static addresses of one NAT."""

    def __init__(
        self, forwards: Sequence[Forward], statics: Sequence[Static], first: IPv4Address | None
    ) -> None:
        named = (each._replace(outside=each.outside or first) for each in forwards)
        self.forwards, self.statics = tuple(dict.fromkeys(named)), tuple(dict.fromkeys(statics))
        if len(forwards) + len(statics) > MAX_ENTRIES:
            raise PmError(f"a NAT takes FORWARD and STATIC at most {MAX_ENTRIES} times in all")
        for one, other in combinations(self.forwards, 2):
            port = max(one.ports.low, other.ports.low)
            if one[:2] == other[:2] and port <= min(one.ports.high, other.ports.high):
                name = protocol_name(one.protocol)
                raise PmError(f"FORWARD: {name} port {port} is forwarded twice")
        for first_, second in combinations(self.statics, 2):
            if twice := {*first_} & {*second}:
                raise PmError(f"STATIC: {min(twice)} is named twice")

    def claims(self) -> Iterator[Claim]:
        for each in self.forwards:
            if each.outside:
                yield Claim(Direction.EGRESS, each.outside, each.ports, each.protocol, True)
        yield from (Claim(Direction.EGRESS, e.outside, is_implied=True) for e in self.statics)

    def rewritten(self, box: Box) -> Iterator[Box]:
        """Yields what the answers among some IPv4 traffic leave as."""
        for protocol, outside, ports, inside, _ in self.forwards:
            if outside and _has(box.source, int(inside)) and _has(box.protocol, protocol):
                source, one = Span(int(outside), int(outside)), Span(protocol, protocol)
                yield box._replace(source=source, protocol=one, source_ports=ports)
        for each in self.statics:
            if _has(box.source, int(each.inside)):
                yield box._replace(source=Span(int(each.outside), int(each.outside)))

    def has_address(self, address: Place) -> Condition:
        outside = {int(each.address) for each in self.claims()}
        return address.among(*sorted(outside))

    def is_forwarded(self, flow: Place) -> Condition:
        return any_of(_is_end(flow, "destination", *each[:3]) for each in self.forwards)

    def inward(
        self,
        ctx: Context,
        limits: Timeouts,
        is_direct: Condition | None,
        done: Label,
        failed: Label,
    ) -> None:
        """Translates a packet for a forward, or falls through.

        A packet for which `is_direct` holds is only tracked, so that its answers stay as they are.
        """
        b, flow, new = ctx.b, ctx.packet.flow, ctx.scratch.view(TRANSLATION)
        port, tracker = flow.transport.view(h.PORTS).destination, Tracker(ctx, limits, False)
        with b.block() as other:
            with b.block() as chosen:
                for each in self.forwards:
                    is_for = _is_end(flow, "destination", *each[:3])
                    with b.when(is_for):
                        b.set(new.server.low, int(each.inside))
                        b.set(new.server_port, _inside_port(each, port))
                        b.goto(chosen)
                if is_direct is not None:
                    with b.when(is_direct):
                        b.set(new.server.low, 0)
                        b.goto(chosen)
                b.goto(other)
            tracker.begin(failed)
            b.set(new.server.high, 0)
            b.set(new.client_port, tracker.key.client_port)
            if is_direct is not None:
                with b.when(new.server.low == 0):
                    set_translation(b, new, tracker.key)
            _track(ctx, tracker, new)
            b.goto(done, is_same_translation(new, tracker.key))
            rewrite(ctx, "destination", new.server.low, new.server_port, failed)
            b.goto(done)

    def outward(
        self, ctx: Context, limits: Timeouts, any_end: bool, done: Label, failed: Label
    ) -> None:
        """Translates the answer in a tracked connection, or falls through."""
        b, flow, old = ctx.b, ctx.packet.flow, ctx.scratch.view(TRANSLATION)
        tracker = Tracker(ctx, limits, True)
        with b.block() as other:
            if not any_end:
                ends = dict.fromkeys((e.protocol, e.inside, e.inside_ports) for e in self.forwards)
                b.goto(other, ~any_of(_is_end(flow, "source", *each) for each in ends))
            b.goto(other, is_request(ctx.packet))
            tracker.begin(failed)
            reply = tracker.find_reply(tracker.key, other)
            b.set(old, reply.data.view(TRANSLATION))
            tracker.follow(tracker.find_behind(reply, other))
            b.goto(done, is_same_translation(old, tracker.key))
            rewrite(ctx, "source", old.server.low, old.server_port, failed, any_sender=True)
            b.goto(done)

    def translate_static(self, ctx: Context, side: Side, done: Label, failed: Label) -> None:
        """Translates that end if it has a static address, or falls through."""
        if not self.statics:
            return
        b, new = ctx.b, ctx.scratch.view(TRANSLATION).server.low
        with b.block() as other:
            with b.block() as chosen:
                for each in self.statics:
                    before, after = each[::-1] if side == "source" else each
                    with b.when(getattr(ctx.packet.flow, side).low == int(before)):
                        b.set(new, int(after))
                        b.goto(chosen)
                b.goto(other)
            rewrite(ctx, side, new, None, failed, any_sender=side == "source")
            b.goto(done)


def _track(ctx: Context, tracker: Tracker, new: Place) -> None:
    b, packet = ctx.b, ctx.packet
    with b.block() as tracked:
        with b.block() as unknown:
            entry = tracker.find(unknown)
            b.goto(unknown, tracker.is_reopened(entry))
            b.goto(unknown, ~is_same_translation(entry.data.view(TRANSLATION), new))
            tracker.follow(entry)
            b.goto(tracked)
        is_reset = (packet.flow.protocol == TCP) & (tcp.header(packet).flags & h.TCP_RST != 0)
        b.goto(tracked, is_passive(packet) | is_reset)
        with b.block() as full, b.seldom():
            b.set(tracker.draft().view(TRANSLATION), new)
            tracker.translate(new)
            tracker.open(full)
            b.goto(tracked)
        ctx.drop("full")


def _is_end(
    flow: Place, side: Side, protocol: int, address: IPv4Address | None, ports: Span
) -> Condition:
    port = getattr(flow.transport.view(h.PORTS), side)
    is_there = getattr(flow, side).low == int(address or 0)
    return all_of((is_there, flow.protocol == protocol, port >= ports.low, port <= ports.high))


def _inside_port(forward: Forward, port: Place) -> Value | int:
    low, high = forward.inside_ports
    return low if low == high else port + low - forward.ports.low


def _ports(text: str) -> Span:
    span = Span(*a.port_range(text))
    if not span.low:
        raise PmError("port 0 cannot be used")
    return span


def _has(span: Span, number: int) -> bool:
    return span.low <= number <= span.high


def _text(ports: Span) -> str:
    return f"{ports.low}" + f"-{ports.high}" * (ports.low != ports.high)
