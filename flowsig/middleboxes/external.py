"""An appliance behind a pair of NICs."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from flowsig.compiler.ir.types import U32, Table, TableKind
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Direction, Pm
from flowsig.pm import arguments as a
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, PmError, Tables

IS_DOWN = Table("is_down", TableKind.ARRAY, U32, U32, 1)
"""Whether the appliance is down. The platform writes it, going by its probes."""
ONLY_ROW = bytes(U32.size)

_ACTS_AS = re.compile(rf"{a.COMMENT}|#[^\n]*|\bACTS_AS\b\s*(\w*)", re.S)
_MILLISECOND = a.SECOND // 1000


def _nic(text: str) -> str:
    if not re.fullmatch(r"[^\s/:]{1,15}", text):
        raise a.expected("the name of a NIC", text)
    return text


def _split(pm: Pm) -> tuple[str, Pm | None]:
    found = next((each for each in _ACTS_AS.finditer(pm.config) if each[1] is not None), None)
    if found is None:
        return pm.config, None
    if not found[1]:
        raise PmError("after ACTS_AS come a PM's type and its configuration")
    config = "\n" * pm.config.count("\n", 0, found.end()) + pm.config[found.end() :]
    return pm.config[: found.start()], replace(pm, type=found[1], config=config)


def is_down(tables: Tables) -> bool:
    """Whether the platform has found the appliance down."""
    return any(tables.get(IS_DOWN, ONLY_ROW) or b"")


class External(Module):
    """The PM that sends traffic through an appliance, and bypasses or blocks it when it is down."""

    counters = ("passed", "bypassed", "appliance-down")
    persistent_tables = local_tables = (IS_DOWN,)
    keywords = Keywords("FAIL INTERVAL MISSES", positional="TO FROM")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        own, self.likeness = _split(pm)
        """The PM that the user takes it to act as. Only a check looks at that."""
        given = a.Arguments.of(own, self.keywords)
        self.appliance = (given.need("TO", _nic), given.need("FROM", _nic))
        self.fails_open = given.get("FAIL", a.choice("open", "closed"), "closed") == "open"
        self.interval = given.get("INTERVAL", a.time, 100 * _MILLISECOND)
        self.misses = given.get("MISSES", a.integer(1, 1000), 5)
        if not 10 * _MILLISECOND <= self.interval <= 60 * a.SECOND:
            raise PmError("INTERVAL must lie between 10ms and 60s")
        if len(set(self.appliance)) == 1:
            raise PmError("TO and FROM must be two NICs: they tell the directions apart")
        if pm.ports and sorted(each.direction for each in pm.ports) != sorted(Direction):
            raise PmError("an External has one ingress port and one egress port")

    @classmethod
    def arguments(cls, pm: Pm) -> str:
        return _split(pm)[0]

    @classmethod
    def refusals(cls, pm: Pm) -> Iterator[str]:
        likeness = _split(pm)[1]
        if likeness and likeness.type != pm.type and (cause := catalogue.refusal(likeness)):
            yield f"ACTS_AS: {cause}"

    def describe(self) -> list[str]:
        return [
            "send all to the appliance by {}, and take it back from {}".format(*self.appliance),
            f"probe it every {self.interval / _MILLISECOND:g} ms; after {self.misses} misses, "
            + ("pass all by" if self.fails_open else "drop all"),
        ]

    def handlers(self) -> Mapping[str, Handler]:
        summary = "`up` or `down`, by the probes"
        return {"health": Handler(summary, lambda tables: "down" if is_down(tables) else "up")}

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b = ctx.b
        with b.block() as down:
            b.goto(down, b.lookup(IS_DOWN, 0, down) != 0)
            ctx.divert(arrival.onward[0])
        if self.fails_open:
            ctx.count("bypassed")
        else:
            ctx.drop("appliance-down")
