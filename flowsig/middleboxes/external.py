"""An appliance behind a pair of NICs, or a pool of them."""

import re
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U32, U64, Array, Layout, Table, TableKind
from flowsig.middleboxes import catalogue
from flowsig.nslp.model import Direction, Pm
from flowsig.pm import arguments as a
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module, PmError, Rows, Tables
from flowsig.pm.spreading import BUCKETS, add_end, bucket_of, dealt

MAX_APPLIANCES = 16

Pair = tuple[str, ...]
"""The two NICs of one appliance."""

_IS_DOWN = Table("is_down", TableKind.ARRAY, U32, U32, 1)
"""Whether the only appliance is down. The platform writes it, going by its probes."""
_POOL_ROW = Layout(down=U32, owners=Array(U8, BUCKETS))
_POOL = Table("pool", TableKind.ARRAY, U32, _POOL_ROW, 1)
"""It stands for _IS_DOWN in a pool: a bit for each appliance, and which is to have each bucket."""
_ONLY_ROW = bytes(U32.size)
_SALT = 0x5BD1E995
"""An active replica gets only some buckets of the plain hash, and must still use its whole pool."""

_ACTS_AS = re.compile(rf"{a.COMMENT}|#[^\n]*|\bACTS_AS\b\s*(\w*)", re.S)
_MILLISECOND = a.SECOND // 1000


def _nics(text: str) -> list[str]:
    for each in text.split() or [""]:
        if not re.fullmatch(r"[^/:]{1,15}", each):
            raise a.expected("the name of a NIC", each)
    return text.split()


def _split(pm: Pm) -> tuple[str, Pm | None]:
    found = next((each for each in _ACTS_AS.finditer(pm.config) if each[1] is not None), None)
    if found is None:
        return pm.config, None
    if not found[1]:
        raise PmError("after ACTS_AS come a PM's type and its configuration")
    config = "\n" * pm.config.count("\n", 0, found.end()) + pm.config[found.end() :]
    return pm.config[: found.start()], replace(pm, type=found[1], config=config)


class External(Module):
    """The PM that sends traffic through an appliance, and bypasses or blocks it when it is down."""

    counters = ("passed", "bypassed", "appliance-down")
    local_tables = (_IS_DOWN,)
    keywords = Keywords("FAIL INTERVAL MISSES", positional="TO FROM")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        own, self.likeness = _split(pm)
        """The PM that the user takes it to act as. Only a check looks at that."""
        given = a.Arguments.of(own, self.keywords)
        into, out = given.need("TO", _nics), given.need("FROM", _nics)
        if len(into) != len(out) or len(into) > MAX_APPLIANCES:
            raise PmError(f"TO and FROM each name one NIC of up to {MAX_APPLIANCES} appliances")
        self.pairs: tuple[Pair, ...] = tuple(zip(into, out, strict=True))
        self.appliance = tuple(nic for pair in self.pairs for nic in pair)
        self._is_pool = len(self.pairs) > 1
        if self._is_pool:
            self.tables = (_POOL,)
        else:
            self.persistent_tables = (_IS_DOWN,)
        self.fails_open = given.get("FAIL", a.choice("open", "closed"), "closed") == "open"
        self.interval = given.get("INTERVAL", a.time, 100 * _MILLISECOND)
        self.misses = given.get("MISSES", a.integer(1, 1000), 5)
        if not 10 * _MILLISECOND <= self.interval <= 60 * a.SECOND:
            raise PmError("INTERVAL must lie between 10ms and 60s")
        if len(set(self.appliance)) != len(self.appliance):
            raise PmError("TO and FROM must be two NICs for each appliance, and none may recur")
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
        what = "a part of the flows" if self._is_pool else "all"
        probed = "each" if self._is_pool else "it"
        return [
            *(
                f"send {what} to the appliance by {into}, and take it back from {out}"
                for into, out in self.pairs
            ),
            f"probe {probed} every {self.interval / _MILLISECOND:g} ms; "
            + f"after {self.misses} misses, "
            + "use the others; with none left, " * self._is_pool
            + ("pass all by" if self.fails_open else "drop all"),
        ]

    def handlers(self) -> Mapping[str, Handler]:
        return {"health": Handler("`up` or `down`, by the probes", self._health)}

    def losses(self, earlier: Module) -> Iterator[str]:
        assert isinstance(earlier, External)
        if set(earlier.pairs) != set(self.pairs):
            yield "flows go to another appliance, so connections that depend on its state end"

    def rows(self) -> Mapping[Table, Rows]:
        return {_POOL: Rows(_ONLY_ROW, self._pool_row(()))} if self._is_pool else {}

    def down(self, tables: Tables) -> set[Pair]:
        """Returns the appliances that the platform has found down."""
        row = tables.get(_POOL if self._is_pool else _IS_DOWN, _ONLY_ROW) or b""
        bits = int.from_bytes(row[: U32.size], "little")
        return {pair for at, pair in enumerate(self.pairs) if bits >> at & 1}

    def set_down(self, tables: Tables, down: Collection[Pair]) -> None:
        if self._is_pool:
            tables.put(_POOL, _ONLY_ROW, self._pool_row(down))
        else:
            tables.put(_IS_DOWN, _ONLY_ROW, bool(down).to_bytes(U32.size, "little"))

    def _pool_row(self, down: Collection[Pair]) -> bytes:
        """An appliance that stays up keeps all of its own buckets."""
        names = tuple(into for into, _ in self.pairs)
        live = tuple(pair[0] for pair in self.pairs if pair not in down)
        owners = [len(names)] * BUCKETS
        if live:
            choices = zip(dealt(names), dealt(live), strict=True)
            owners = [names.index(own if own in live else other) for own, other in choices]
        bits = sum(1 << self.pairs.index(each) for each in down)
        return _POOL_ROW.pack(down=bits, owners=bytes(owners))

    def _health(self, tables: Tables) -> str:
        down = self.down(tables)
        return "\n".join(
            f"{' '.join(pair)} " * self._is_pool + ("down" if pair in down else "up")
            for pair in self.pairs
        )

    def _spread(self, ctx: Context, port: int, down: Label) -> None:
        b, flow = ctx.b, ctx.packet.flow
        # To a check, all appliances of a pool are alike.
        if b.explains:
            ctx.divert(port)
            return
        owner = b.variable(U64, 0)
        with b.when(flow.family != 0):
            add_end(b, owner, flow.source, _SALT)
            add_end(b, owner, flow.destination, _SALT)
        b.set(owner, b.lookup(_POOL, 0, down).owners[bucket_of(owner)])
        for at in range(len(self.pairs)):
            with b.when(owner == at):
                ctx.divert(port, at)

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        b = ctx.b
        with b.block() as down:
            if self._is_pool:
                self._spread(ctx, arrival.onward[0], down)
            else:
                b.goto(down, b.lookup(_IS_DOWN, 0, down) != 0)
                ctx.divert(arrival.onward[0])
        if self.fails_open:
            ctx.count("bypassed")
        else:
            ctx.drop("appliance-down")
