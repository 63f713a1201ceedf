"""Router: sends each packet to the egress port of the longest prefix of its destination."""

from collections.abc import Mapping
from functools import cached_property

from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label, Listing
from flowsig.compiler.ir.types import Table
from flowsig.nslp.model import Direction, Pm
from flowsig.pm import arguments as a
from flowsig.pm.classify.lpm import Prefix, PrefixNumbers, explain_route
from flowsig.pm.module import Arrival, Context, Handler, Module, PmError, Rows
from flowsig.pm.packet.parse import Unknown
from flowsig.text import quoted, suggestion

_DROP = "drop"
_EVERYWHERE = ("0.0.0.0/0", "::/0")


class Router(Module):
    counters = ("passed", "no-route", "dropped", "bad-header")
    forks = True

    def __init__(self, pm: Pm) -> None:
        super().__init__(pm)
        egresses = [
            (at, port) for at, port in enumerate(pm.ports) if port.direction is Direction.EGRESS
        ]
        self._ports = {_DROP: len(pm.ports)}
        self._ports |= {port.nic: at for at, port in reversed(egresses)}
        self._ports |= {port.name: at for at, port in egresses}
        self._first = egresses[0][1].name if egresses else _DROP
        self._routes = self._read(pm.config)
        if not self._routes:
            raise PmError("a Router needs a route, such as 'default' or '10.0.0.0/8 PORT'")
        self._families: dict[int, PrefixNumbers] = {}
        for family in (4, 6):
            routes = self._routes.items()
            if ports := {each: self._ports[to] for each, to in routes if each.version == family}:
                self._families[family] = PrefixNumbers(f"routes{family}", family, ports)
        self.tables = tuple(each.table for each in self._families.values())

    def describe(self) -> list[str]:
        return _lines(self._routes)

    def rows(self) -> Mapping[Table, Rows]:
        return {each.table: each.rows for each in self._families.values()}

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "table": Handler("the routes", lambda _: "\n".join(self.describe())),
            "add": Handler("adds or replaces routes", edit=self._added),
            "remove": Handler("removes the routes of these prefixes", edit=self._removed),
        }

    def emit(self, ctx: Context, arrival: Arrival) -> None:
        if arrival.is_return:
            return
        b, flow = ctx.b, ctx.packet.flow
        no_route, bad_header = Label(), Label()
        with b.block() as passes:
            # Only a wire shows a PM these, and without them nothing could flow.
            b.goto(passes, ctx.packet.finds_neighbour != 0)
            b.goto(bad_header, ctx.packet.unknown == Unknown.ADDRESSES)
            for family, routes in self._families.items():
                with b.when(flow.family == family):
                    (_check4 if family == 4 else _check6)(ctx, bad_header)
                    port = routes.find(b, flow.destination, no_route)
                    if b.explains:
                        self._explain(ctx, family)
                    b.goto(passes, port == arrival.onward[0])
                    for other in arrival.onward[1:]:
                        with b.when(port == other):
                            ctx.leave(other)
                    b.goto(no_route, port != self._ports[_DROP])
                    ctx.drop("dropped")
            b.mark(no_route)
            ctx.drop("no-route")
            b.mark(bad_header)
            ctx.drop("bad-header")

    @cached_property
    def _listing(self) -> Listing:
        texts = a.split(self.pm.config, lines=True)
        return Listing("", texts, a.line_numbers(self.pm.config, texts, lines=True))

    def _explain(self, ctx: Context, family: int) -> None:
        address, numbered = ctx.packet.flow.destination, [*enumerate(self._listing.texts)]
        routes = {
            prefix: number
            for number, text in reversed(numbered)
            for prefix in _prefixes(text.split()[0])
            if prefix.version == family
        }
        explain_route(ctx.b, lambda: self._listing, routes, (address.high, address.low))

    def _read(self, text: str) -> dict[Prefix, str]:
        routes: dict[Prefix, str] = {}
        for line in a.split(text, lines=True):
            try:
                target, *rest = line.split()
                if len(rest) > 1:
                    raise PmError("a route is a prefix, then an egress port or 'drop'")
                port = rest[0] if rest else self._first
                if port not in self._ports:
                    hint = suggestion(port, self._ports) or f"; it has {', '.join(self._ports)}"
                    raise PmError(f"the PM has no egress port {quoted(port)}{hint}")
                for prefix in _prefixes(target):
                    if routes.setdefault(prefix, port) != port:
                        raise PmError(f"{prefix} already leads to {quoted(routes[prefix])}")
            except PmError as error:
                raise PmError(f"route {quoted(line)}: {error}") from None
        return routes

    def _added(self, text: str) -> str:
        return "\n".join(_lines(self._routes | self._read(text)))

    def _removed(self, text: str) -> str:
        routes = dict(self._routes)
        for line in a.split(text, lines=True):
            removed = [routes.pop(prefix, None) for prefix in _prefixes(line)]
            if not any(removed):
                raise PmError(f"there is no route for {quoted(line)}")
        return "\n".join(_lines(routes))


def _prefixes(text: str) -> list[Prefix]:
    return [a.prefix(each) for each in (_EVERYWHERE if text == "default" else (text,))]


def _lines(routes: Mapping[Prefix, str]) -> list[str]:
    return [f"{prefix} {port}" for prefix, port in routes.items()]


def _check4(ctx: Context, bad: Label) -> None:
    """Validates an IPv4 header as a router must (RFC 1812, 5.2.2 and 5.3.7)."""
    b, packet = ctx.b, ctx.packet
    with b.block() as right:
        ip = b.read(h.IP4, packet.network_at, bad)
        b.goto(bad, (ip.source >= 0xE0000000) | (ip.source >> 24 == 127))
        with b.when(ip.version_and_words == 0x45):
            b.goto(right, b.sum_of(ip) == 0xFFFF)
            b.goto(bad)
        b.goto(bad, (ip.version_and_words < 0x45) | (ip.version_and_words > 0x4F))
        b.goto(bad, b.sum(packet.network_at, (ip.version_and_words & 15) * 4, bad) != 0xFFFF)


def _check6(ctx: Context, bad: Label) -> None:
    b = ctx.b
    with b.block():
        ip = b.read(h.IP6, ctx.packet.network_at, bad)
        b.goto(bad, (ip.version_class_label >> 28 != 6) | (ip.source.high >> 56 == 0xFF))
