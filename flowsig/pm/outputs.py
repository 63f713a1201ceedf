"""Outputs are a PM's egress ports, numbered from 0 in the order of `pm-add`."""

from collections.abc import Iterable, Sequence

from flowsig.compiler.ir.values import Place
from flowsig.nslp.model import Direction, Pm
from flowsig.pm import arguments as a
from flowsig.pm.module import Arrival, Context, PmError

DROP, HOST = 0xFFFE, 0xFFFF

_WORDS = {"drop": DROP, "host": HOST}


def ports(pm: Pm) -> list[int]:
    """Returns the positions of a PM's egress ports, in the order of its outputs."""
    return [at for at, port in enumerate(pm.ports) if port.direction is Direction.EGRESS]


def read(pm: Pm, text: str) -> int:
    """Reads an output's number or name. Returns the position of its port, or DROP or HOST."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if not (text.isascii() and text.isdecimal() and len(text) < 6):
        raise a.expected("an output's number, drop or host", text)
    found = ports(pm)
    if int(text) >= len(found):
        raise PmError(f"there is no output {text}: the PM has {len(found)}, numbered from 0")
    return found[int(text)]


def describe(pm: Pm, target: int) -> str:
    """Writes a target as `pm-show` does."""
    if target in (DROP, HOST):
        return "drop" if target == DROP else "to the host"
    return f"output {ports(pm).index(target)} ({pm.ports[target].name})"


def send(ctx: Context, arrival: Arrival, target: Place, possible: Iterable[int]) -> None:
    """Sends the packet to the output in `target`, and falls through only for DROP.

    The PM must have the counter `unconnected`.
    """
    b = ctx.b
    for each in sorted(set(possible) - {DROP}):
        with b.when(target == each):
            if each == HOST:
                ctx.to_host()
            elif each in arrival.onward:
                ctx.leave(each)
            else:
                ctx.drop("unconnected")


def send_all(ctx: Context, arrival: Place, target: Place, possible: Sequence[int]) -> None:
    """Like `send`, for code that all arrivals share.

    Return traffic goes back, unless it is dropped.
    """
    b = ctx.b
    for each in ctx.arrivals:
        with b.when((arrival == each.port) & (target != DROP)):
            if each.is_return:
                ctx.leave(each.onward[0])
            else:
                send(ctx, each, target, possible)
    ctx.drop("dropped")
