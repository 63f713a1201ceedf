"""mSwitch's 3-tuple filter: each (address, protocol, port) belongs to one output."""

from flowsig.compiler import headers as h
from flowsig.compiler.ir.values import Place
from flowsig.nslp.model import Pm
from flowsig.pattern.names import DCCP, SCTP, TCP, UDP, UDPLITE
from flowsig.pm import arguments as a
from flowsig.pm import outputs
from flowsig.pm.classify.exact import MAX_ENTRIES, Entry
from flowsig.pm.conntrack import tcp
from flowsig.pm.module import Arrival, Context, Keywords, PmError
from flowsig.pm.packet.parse import Unknown
from flowsig.pm.rule_config import Config
from flowsig.pm.selector import Selector

_PROTOCOLS = {"tcp": TCP, "udp": UDP, "sctp": SCTP, "dccp": DCCP, "udplite": UDPLITE}


class TupleFilter(Selector):
    counters = ("passed", "dropped", "spoofed", "unconnected")
    keywords = Keywords("DEFAULT")

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm, Config(pm.config, self.keywords.names, MAX_ENTRIES))

    def _entry(self, text: str) -> Entry:
        words = text.split()
        if len(words) not in (3, 4):
            raise PmError("a rule is PROTOCOL ADDRESS PORT [OUTPUT]")
        protocol = _PROTOCOLS[a.choice(*_PROTOCOLS)(words[0])]
        address, port = a.address(words[1]), a.integer(0, 0xFFFF)(words[2])
        high, low = divmod(int(address), 2**64)
        key = (low, high, (address.version << 8 | protocol) << 16 | port)
        if key in self._taken:
            raise PmError("an earlier rule has this tuple")
        self._taken.add(key)
        return Entry(key, self._target(words[3] if words[3:] else "0"))

    def describe(self) -> list[str]:
        return self._lines(" ".join(each.split()[:3]) for each in self._config.texts)

    def write(self, ctx: Context) -> None:
        for arrival in ctx.arrivals:
            ctx.b.enter(arrival.point)
            with ctx.b.block():
                self._judge(ctx, arrival)

    def _find(self, ctx: Context, side: str) -> Place:
        b, flow = ctx.b, ctx.packet.flow
        address, port = getattr(flow, side), getattr(flow.transport.view(h.PORTS), side)
        found = self._index.nothing(b)
        with b.when(ctx.packet.unknown == Unknown.NOTHING):
            rest = (flow.family << 8 | flow.protocol) << 16 | port
            self._index.find(b, (address.low, address.high, rest), found)
        return found

    def _judge(self, ctx: Context, arrival: Arrival) -> None:
        b, found = ctx.b, self._find(ctx, "source" if arrival.is_return else "destination")
        if arrival.is_return:
            # A SYN is no answer, so its own destination must be allowed as well.
            with b.when(tcp.is_syn(ctx.packet) & (found.target == arrival.port)) as allowed:
                b.goto(allowed, self._find(ctx, "destination").target != outputs.DROP)
                ctx.drop("dropped")
            with b.when((found.target == arrival.port) | (ctx.packet.finds_neighbour != 0)):
                ctx.leave(arrival.onward[0])
            ctx.drop("spoofed")
            return
        # Only a wire shows a PM these, and without them no tuple could be reached.
        with b.when(ctx.packet.finds_neighbour != 0):
            ctx.leave(arrival.onward[0])
        self._hits.count(b, found.number)
        b.explain(lambda: self._listing, found.number)
        outputs.send(ctx, arrival, found.target, self._index.targets)
        ctx.drop("dropped")
