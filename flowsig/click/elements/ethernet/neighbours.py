"""What ARP and IPv6 neighbour discovery have in common."""

from collections.abc import Callable, Mapping
from ipaddress import ip_address

from flowsig.click.address_info import attempt
from flowsig.click.context import ETHERNET, MAC, ElementContext, constant
from flowsig.click.element import Element
from flowsig.click.elements.ethernet.frames import put_header
from flowsig.compiler import headers as h
from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import BE32, U8, U32, U64, Layout, Table, TableKind
from flowsig.compiler.ir.values import Place
from flowsig.pm import arguments as a
from flowsig.pm.classify.lpm import Prefix, Prefixes
from flowsig.pm.module import Handler, PmError, Rows, Tables
from flowsig.text import quoted

_NEIGHBOUR = Layout(address=MAC, is_known=U8, waiting=U32, heard=U64, next_query=U64)
_QUERY_GAP = a.SECOND // 10
_FIRST_WAIT, _WAITS = a.SECOND // 200, 9


class Responder(Element, abstract=True):
    """The base of the elements that answer for the addresses in their configuration."""

    ports = "1/1-2"
    takes_rest = True
    family = 4

    def configure(self, args: a.Arguments) -> None:
        reader: Callable[[str], Prefix] = (
            self.names.prefix if self.family == 4 else self.names.prefix6
        )
        self._known: dict[Prefix, bytes] = {}
        for line in args.rest:
            words = a.words(line)
            prefixes = {each: found for each in words if (found := attempt(reader, each))}
            others = [self.names.ethernet(each) for each in words if each not in prefixes]
            named = list(filter(None, (attempt(self.names.ethernet, each) for each in words)))
            if not prefixes or not named or len(others) > 1:
                raise PmError(f"{quoted(line)} needs prefixes, and one Ethernet address")
            self._known |= dict.fromkeys(prefixes.values(), (others or named)[0])
        self.prefixes = Prefixes(f"n{self.index}", self.family, MAC, self._known)
        self.tables = (self.prefixes.table,)

    def rows(self) -> Mapping[Table, Rows]:
        return {self.prefixes.table: self.prefixes.rows}

    def handlers(self) -> dict[str, Handler]:
        ordered = sorted(self._known.items(), key=lambda each: -each[0].prefixlen)
        lines = [f"{prefix} {address.hex('-').upper()}" for prefix, address in ordered]
        return {"table": Handler("what it answers for", lambda _: "\n".join(lines))}


class Querier(Element, abstract=True):
    """The base of the elements that find a neighbour's Ethernet address.

    A packet for an unknown neighbour is held, and tries again after ever longer waits.
    """

    ports = "2/1-2"
    positional = "IP ETH"
    counted = ("queries", "responses", "drops")
    delays = needs_wire = True
    ethertype = h.ETHERTYPE_IP4

    def configure(self, args: a.Arguments) -> None:
        self.own = self.names.ethernet(args.get("ETH", str, None) or args.need("IP", str))
        self._timeout = args.get("TIMEOUT", a.time, 300 * a.SECOND) or 2**62
        self._poll = args.get("POLL_TIMEOUT", a.time, 60 * a.SECOND) or 2**62
        self._max_waiting = args.get("ENTRY_PACKET_CAPACITY", a.integer(), 0) or 64
        capacity = max(args.get("ENTRY_CAPACITY", a.integer(0, 2**20), 0), 4096)
        key = BE32 if self.ethertype == h.ETHERTYPE_IP4 else h.ADDRESS6
        self._table = Table(f"n{self.index}", TableKind.LRU_HASH, key, _NEIGHBOUR, capacity)
        self.tables = (self._table,)

    def push(self, ctx: ElementContext, port: int) -> None:
        if port == 0:
            ctx.b.set(ctx.annotations.waited, 0)
            ctx.b.go(ctx.step(self._resolve))
            return
        b = ctx.b
        key, address = self.answer(ctx)
        ctx.count(responses=1)
        ctx.send(-1, address.view(U8) & 1 != 0)
        known = b.record(_NEIGHBOUR, address=address, is_known=1, heard=ctx.pm.now())
        b.update(self._table, key, known, ctx.output(-1))
        ctx.send(-1)

    def wanted(self, ctx: ElementContext) -> Place:
        raise NotImplementedError

    def address_of_group(self, ctx: ElementContext, target: Place, found: Label) -> None:
        raise NotImplementedError

    def answer(self, ctx: ElementContext) -> tuple[Place, Place]:
        raise NotImplementedError

    def query(self, ctx: ElementContext) -> None:
        raise NotImplementedError

    def _resolve(self, ctx: ElementContext) -> None:
        b, lost, waited = ctx.b, ctx.step(self.give_up), ctx.annotations.waited
        header = constant(b, ETHERNET, bytes(6) + self.own + self.ethertype.to_bytes(2))
        with b.block() as found:
            self.address_of_group(ctx, header.destination, found)
            if b.explains:
                # A check takes it that every neighbour answers.
                b.set(header.destination[0], 0x0200)
                b.goto(found)
            with b.block() as present:
                with b.block() as absent:
                    b.lookup(self._table, self.wanted(ctx), absent)
                    b.goto(present)
                b.insert(self._table, self.wanted(ctx), b.record(_NEIGHBOUR), present)
            entry, now = b.lookup(self._table, self.wanted(ctx), lost), ctx.pm.now()
            is_known = (entry.is_known != 0) & (entry.heard + self._timeout > now)
            is_stale = ~is_known | (entry.heard + self._poll <= now)
            with b.when(is_stale & (entry.next_query <= now) & (waited == 0)):
                ctx.leave_xdp()
                b.fill(entry, next_query=now + _QUERY_GAP, waiting=0)
                ctx.count(queries=1)
                ctx.pm.copy(ctx.step(self.query))
            b.set(header.destination, entry.address)
            b.goto(found, is_known)
            with b.when(waited == 0):
                b.goto(lost, entry.waiting >= self._max_waiting)
                b.add(entry.waiting, 1)
            b.goto(lost, waited >= _WAITS)
            until = b.variable(U64, (b.variable(U64, _FIRST_WAIT) << waited) + now)
            b.set(waited, waited + 1)
            ctx.pm.hold(ctx.step(self._resolve), until)
        put_header(ctx, header)
        ctx.send(0)

    def give_up(self, ctx: ElementContext) -> None:
        ctx.count(drops=ctx.segments)
        ctx.pm.drop("unresolved")

    def handlers(self) -> dict[str, Handler]:
        def table(tables: Tables) -> str:
            rows = ((key, _NEIGHBOUR.unpack(row)) for key, row in sorted(tables.items(self._table)))
            return "\n".join(
                f"{ip_address(key)} {row['is_known']} {row['address'].hex('-').upper()}"
                for key, row in rows
            )

        def insert(tables: Tables, text: str) -> None:
            ip, _, address = " ".join(text.split()).partition(" ")
            key = self.names.packed(ip, 4 if self.ethertype == h.ETHERTYPE_IP4 else 6)
            mac = self.names.ethernet(address)
            row = _NEIGHBOUR.pack(address=mac, is_known=1, heard=tables.now())
            tables.put(self._table, key, row)

        return super().handlers() | {
            "table": Handler("the neighbours", table),
            "insert": Handler("takes `IP ETHERNET` as an answer", act=insert),
        }
