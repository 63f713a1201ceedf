"""The elements that look up a route by the destination annotation."""

from collections.abc import Mapping
from functools import cached_property
from ipaddress import ip_address
from typing import NamedTuple

from flowsig.click.context import ElementContext, equal
from flowsig.click.element import Element
from flowsig.compiler.ir.statements import Listing
from flowsig.compiler.ir.types import U32, U64, Array, Layout, Table
from flowsig.pm import arguments as a
from flowsig.pm.classify.lpm import Prefix, Prefixes, explain_route
from flowsig.pm.module import Handler, PmError, Rows
from flowsig.text import quoted

_ROUTES = {
    4: Layout(gateway=Array(U32, 1), output=U32),
    6: Layout(gateway=Array(U32, 4), output=U32),
}


class _Route(NamedTuple):
    gateway: bytes
    output: int


class RadixIPLookup(Element):
    """Follows the longest of the routes `PREFIX [GATEWAY] OUTPUT`, and annotates its gateway."""

    aliases = "StaticIPLookup LinearIPLookup SortedIPLookup DirectIPLookup RangeIPLookup"
    ports = "1/0-"
    takes_rest = True
    family = 4

    def configure(self, args: a.Arguments) -> None:
        self._routes = dict(map(self._route, reversed(args.rest)))
        self._texts = args.rest
        kind = _ROUTES[self.family]
        values = {prefix: kind.pack(**route._asdict()) for prefix, route in self._routes.items()}
        self._prefixes = Prefixes(f"r{self.index}", self.family, kind, values)
        self.tables = (self._prefixes.table,)

    def rows(self) -> Mapping[Table, Rows]:
        return {self._prefixes.table: self._prefixes.rows}

    def push(self, ctx: ElementContext, port: int) -> None:
        b = ctx.b
        wanted = ctx.destination if self.family == 4 else ctx.destination6
        route = self._prefixes.find(b, wanted, ctx.program.dropping("unresolved"))
        if b.explains:
            numbered = reversed([*enumerate(self._texts)])
            routes = {self._prefix(text.split()[0]): number for number, text in numbered}
            halves = (wanted,) if self.family == 4 else (wanted.high, wanted.low)
            explain_route(b, lambda: self._listing, routes, halves)
        with b.when(~equal(route.gateway, bytes(wanted.type_.size))):
            b.set(wanted.view(route.gateway.type_), route.gateway)
        ctx.send_by(b.variable(U64, route.output))

    def handlers(self) -> dict[str, Handler]:
        def add(text: str, replaces: bool = False) -> str:
            prefix, route = self._route(text)
            if prefix in self._routes and not replaces:
                raise PmError(f"there is a route for {prefix}: 'set' replaces it")
            return self.with_config(_listed(self._routes | {prefix: route}, ",\n"))

        def remove(text: str) -> str:
            routes = dict(self._routes)
            if routes.pop(self._prefix("".join(text.split()[:1])), None) is None:
                raise PmError(f"there is no route for {quoted(text)}")
            return self.with_config(_listed(routes, ",\n"))

        return {
            "table": Handler("the routes", lambda _: _listed(self._routes, "\n")),
            "add": Handler("adds a route", edit=add),
            "set": Handler("adds or replaces a route", edit=lambda text: add(text, True)),
            "remove": Handler("removes the route of a prefix", edit=remove),
        }

    @cached_property
    def _listing(self) -> Listing:
        return self.listing(self._texts)

    def _prefix(self, text: str) -> Prefix:
        return self.names.prefix(text) if self.family == 4 else self.names.prefix6(text)

    def _route(self, text: str) -> tuple[Prefix, _Route]:
        words = text.split()
        try:
            if len(words) not in (2, 3):
                raise PmError("a route is PREFIX [GATEWAY] OUTPUT")
            gateway = bytes(4 if self.family == 4 else 16)
            if len(words) == 3 and words[1] != "-":
                gateway = self.names.packed(words[1], self.family)
            return self._prefix(words[0]), _Route(gateway, self.output_number(words[-1]))
        except PmError as error:
            raise PmError(f"route {quoted(text)}: {error}") from None


class LookupIP6Route(RadixIPLookup):
    """Like RadixIPLookup, for the IPv6 destination annotation."""

    family = 6


def _listed(routes: Mapping[Prefix, _Route], separator: str) -> str:
    return separator.join(
        f"{prefix} {ip_address(gateway) if any(gateway) else '-'} {output}"
        for prefix, (gateway, output) in sorted(routes.items())
    )
