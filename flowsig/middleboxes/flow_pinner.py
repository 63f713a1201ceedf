"""Spreads flows over ports by a hash that is the same for both directions."""

from collections.abc import Mapping

from flowsig.compiler.ir.types import U64
from flowsig.compiler.ir.values import Operand
from flowsig.nslp.model import Pm
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_key
from flowsig.pm.module import Arrival, Context, Handler, Keywords, Module
from flowsig.pm.rule_config import Hits


class FlowPinner(Module):
    forks = True
    keywords = Keywords("BY SEED")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        args = a.Arguments.of(pm.config, self.keywords)
        self._by = args.get("BY", a.choice("flow", "hosts", "client"), "flow")
        self._seed = args.get("SEED", a.integer(), 0)
        self._hits = Hits([port.name for port in pm.ports] or ["none"])
        self.tables = (self._hits.table,)

    def describe(self) -> list[str]:
        return [f"pin both directions to one of the ports, by {self._by}, with seed {self._seed}"]

    def handlers(self) -> Mapping[str, Handler]:
        return self._hits.handlers("port by which they left")

    def write(self, ctx: Context) -> None:
        b = ctx.b
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            *others, last = arrival.onward
            with b.block():
                if others:
                    spread = flow_key.hashed(b, self._words(ctx, arrival), self._seed)
                    choice = b.variable(U64, spread * len(arrival.onward) >> 32)
                for number, port in enumerate(others):
                    with b.when(choice == number):
                        self._hits.count(b, port)
                        ctx.leave(port)
                self._hits.count(b, last)
                ctx.leave(last)

    def _words(self, ctx: Context, arrival: Arrival) -> list[Operand]:
        key = ctx.b.variable(flow_key.KEY)
        flow_key.set_key(ctx.b, key, ctx.packet, arrival.is_return)
        words: list[Operand] = [key.client.high, key.client.low]
        if self._by != "client":
            words += (key.server.high, key.server.low)
        if self._by == "flow":
            words.append((key.client_port << 16 | key.server_port) << 8 | key.protocol)
        return words
