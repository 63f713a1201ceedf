"""Shaper: limits a rate by holding packets back, and can delay them."""

from collections.abc import Mapping

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U32, U64, Table, TableKind
from flowsig.compiler.ir.values import PACKET_LENGTH
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm import pacing
from flowsig.pm.module import NO_RATE, Arrival, Context, Handler, Keywords, Module, PmError, Tables
from flowsig.pm.packet import gso

_LINES = Table("lines", TableKind.ARRAY, U32, pacing.LINE, 2)
_DEFAULT_CAPACITY = 1000
_DEFAULT_BURST = a.SECOND // 50
_MAX_DELAY = 60 * a.SECOND
_JUMBO_FRAME, _JOINED_PACKET, _JOINED_SEGMENTS = 9018, 2**16, 64


class Shaper(Module):
    counters = ("passed", "queue-full", "held")
    tables = (_LINES,)
    keywords = Keywords("PACKETS DELAY BURST CAPACITY DIRECTION", positional="RATE")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self._rate = args.get("RATE", a.bandwidth, None)
        self._packets = args.get("PACKETS", a.integer(1, a.SECOND), None)
        self._delay = args.get("DELAY", a.time, 0)
        self._burst = args.get("BURST", a.time, _DEFAULT_BURST)
        self._capacity = args.get("CAPACITY", a.integer(0, 10**6), None)
        self._direction = args.get("DIRECTION", a.choice("both", "forward", "return"), "both")
        if self._rate == 0:
            raise PmError("RATE is less than a byte a second")
        if self._rate and self._packets:
            raise PmError("give RATE or PACKETS, not both")
        if not (self._rate or self._packets or self._delay):
            raise PmError("a Shaper needs a RATE such as 10Mbps, PACKETS a second, or a DELAY")
        if max(self._delay, self._burst) > _MAX_DELAY:
            raise PmError("DELAY and BURST are at most 60 s")
        if self._delay and self._capacity == 0:
            raise PmError("with CAPACITY 0 no packet can wait for its DELAY")
        if self._capacity != 0:
            if self._rate and not self._delay:
                self.rates = pacing.rates_for(self._rate, self._burst) * _LINES.capacity
            self.delays = not self.rates

    @classmethod
    def longest_hold(cls, pm: Pm, queue_ahead: int) -> float:
        shaper = cls(pm)
        capacity, seconds = shaper._capacity_behind(queue_ahead), shaper._delay / a.SECOND
        if capacity and shaper._rate:
            seconds += (capacity * _JUMBO_FRAME + _JOINED_PACKET) / shaper._rate
        elif capacity and shaper._packets:
            seconds += (capacity + _JOINED_SEGMENTS) / shaper._packets
        return seconds

    def _capacity_behind(self, queue_ahead: int) -> int:
        return (queue_ahead or _DEFAULT_CAPACITY) if self._capacity is None else self._capacity

    def describe(self) -> list[str]:
        directions = "each way" if self._direction == "both" else f"{self._direction} only"
        lines = []
        if self._rate or self._packets:
            rate = f"{self._rate * 8} bits" if self._rate else f"{self._packets} packets"
            lines.append(
                f"pass {rate} a second, {directions}, in bursts of {self._burst / 1e6:g} ms"
            )
        if self._delay:
            lines.append(f"delay by {self._delay / 1e6:g} ms, {directions}")
        if self._capacity is None:
            return [*lines, f"hold what a SimpleQueue ahead says, or {_DEFAULT_CAPACITY} packets"]
        return [*lines, f"hold up to {self._capacity} packets"]

    def handlers(self) -> Mapping[str, Handler]:
        return {"length": Handler("the packets that are held, each way", _lengths)}

    def write(self, ctx: Context) -> None:
        for arrival in ctx.arrivals:
            ctx.b.enter(arrival.point)
            if self._direction in ("both", "return" if arrival.is_return else "forward"):
                self._shape(ctx, arrival)
            ctx.leave(arrival.onward[0])

    def _shape(self, ctx: Context, arrival: Arrival) -> None:
        b, resumed, primed, full = ctx.b, ctx.b.point(), ctx.b.point(), Label()
        capacity = self._capacity_behind(ctx.queue_ahead)
        rate = int(arrival.is_return) if self.rates else NO_RATE
        with b.block():
            line, now = b.lookup(_LINES, int(arrival.is_return), full), ctx.now()
            pacing.forget_lost(b, line, now)
            b.goto(full, line.waiting >= capacity if capacity else line.free > now + self._burst)
            due = b.variable(U64, now)
            if self._rate:
                size = gso.total(b, ctx.packet, PACKET_LENGTH)
                pacing.take_turn(b, line, due, size * a.SECOND // self._rate, self._burst)
            elif self._packets:
                cost = gso.count(b, ctx.packet) * (a.SECOND // self._packets)
                pacing.take_turn(b, line, due, cost, self._burst)
            if capacity:
                b.set(due, due + self._delay)
                pacing.wait(ctx, line, due, now, resumed, rate)
            if self.rates and ctx.has_qdiscs:
                pacing.prime(ctx, line, now, primed, rate, self._burst)
            ctx.leave(arrival.onward[0])
            b.mark(full)
            ctx.drop("queue-full")
        if capacity:
            b.enter(resumed)
            ctx.count("held")
            b.enter(primed)
            with b.block() as done:
                pacing.release(ctx, b.lookup(_LINES, int(arrival.is_return), done))


def _lengths(tables: Tables) -> str:
    rows = [tables.get(_LINES, at.to_bytes(4, "little")) for at in range(2)]
    held = [pacing.LINE.unpack(row)["waiting"] if row else 0 for row in rows]
    return f"forward {held[0]}\nreturn {held[1]}"
