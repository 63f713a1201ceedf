"""A learning switch."""

from flowsig.click.context import ElementContext
from flowsig.click.elements.basic import MAX_COPIES, Hub
from flowsig.compiler.ir.types import BE16, BE32, U32, U64, Layout, Table, TableKind
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Tables

CAPACITY = 65536

_ADDRESSES = Layout(to_start=BE32, to_end=BE16, from_start=BE16, from_end=BE32)
_STATION = Layout(seen=U64, port=U32)
_GROUP_BIT = 1 << 40


class EtherSwitch(Hub):
    """Learns the port of each Ethernet address, and floods frames for the others."""

    ports = f"2-/2-{MAX_COPIES}"
    keywords = "TIMEOUT"

    def configure(self, args: a.Arguments) -> None:
        if self.inputs != len(self.targets):
            raise PmError(f"it has {self.inputs} inputs, but {len(self.targets)} outputs")
        self._timeout = args.get("TIMEOUT", a.time, 300 * a.SECOND)
        self.tables = (Table(f"s{self.index}", TableKind.LRU_HASH, U64, _STATION, CAPACITY),)

    def push(self, ctx: ElementContext, port: int) -> None:
        b, (table,) = ctx.b, self.tables
        if self._timeout:
            with b.block() as unknown:
                header, now = ctx.read(_ADDRESSES, ctx.start), ctx.pm.now()
                source = b.variable(U64, header.from_start << 32 | header.from_end)
                b.update(table, source, b.record(_STATION, seen=now, port=port), unknown)
                destination = b.variable(U64, header.to_start << 16 | header.to_end)
                b.goto(unknown, destination & _GROUP_BIT != 0)
                station = b.lookup(table, destination, unknown)
                b.goto(unknown, station.seen + self._timeout <= now)
                others = [each for each in range(len(self.targets)) if each != port]
                ctx.send_by(b.variable(U64, station.port), others)
        super().push(ctx, port)

    def handlers(self) -> dict[str, Handler]:
        def table(tables: Tables) -> str:
            rows = ((key, _STATION.unpack(value)) for key, value in tables.items(self.tables[0]))
            fresh = (each for each in rows if each[1]["seen"] + self._timeout > tables.now())
            return "\n".join(sorted(f"{key[5::-1].hex(':')} {row['port']}" for key, row in fresh))

        return {"table": Handler("each address and its port", table)}
