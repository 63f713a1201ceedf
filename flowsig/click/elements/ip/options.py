"""Walks through the options of an IPv4 header."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowsig.click.context import ElementContext, header_length
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Read
from flowsig.compiler.ir.types import U8, U32, Array, Layout
from flowsig.compiler.ir.values import Place

MAX_BYTES = 40
END, NOTHING, RECORD_ROUTE, TIMESTAMP, LOOSE_ROUTE, STRICT_ROUTE = 0, 1, 7, 68, 131, 137

_BYTES = Array(U8, 64)
_WALK = Layout(
    size=U32, at=U32, next=U32, kind=U32, length=U32, fault=U32, made=U32, old=_BYTES, new=_BYTES
)
"""The state of a walk. `old` is the header, `size` its length, and `at` the option's start. `fault`
is the offset of a wrong byte, or 0. `new` and `made` are for options that the caller builds."""
_PAST_MOVES = 1024


def state(ctx: ElementContext) -> Place:
    """Returns the walk's state. It is in the scratch area, where the verifier tracks no values."""
    return ctx.pm.scratch.view(_WALK, _PAST_MOVES)


@contextmanager
def walk(ctx: ElementContext, ip: Place) -> Iterator[tuple[Place, Label]]:
    """Runs the body for each option that has a length. Gives the state, and the loop's end."""
    b, now = ctx.b, state(ctx)
    b.clear(now)
    b.fill(now, size=header_length(ip), next=h.IP4.size)
    b.emit(Read(now.old, ctx.network, now.size, ctx.malformed))
    with b.iterate(MAX_BYTES, MAX_BYTES) as (_, stop):
        b.set(now.at, now.next)
        b.fill(now, kind=now.old[now.at], length=now.old[now.at + 1], next=now.at + 1)
        b.goto(stop, (now.at >= now.size) | (now.kind == END))
        with b.when(now.kind != NOTHING):
            b.set(now.next, now.at + now.length)
            with b.when((now.length < 2) | (now.next > now.size)):
                b.set(now.fault, now.at + 1)
                b.goto(stop)
            yield now, stop
