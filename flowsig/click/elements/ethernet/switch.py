"""A learning switch."""

from flowsig.click.context import ElementContext
from flowsig.click.elements.basic import MAX_COPIES, Hub
from flowsig.compiler.ir.types import U64, Table, TableKind
from flowsig.pattern.names import ETHER_GROUP_BIT
from flowsig.pm import arguments as a
from flowsig.pm.module import Handler, PmError, Tables
from flowsig.pm.packet.stations import ADDRESSES, STATION, destination_of, learn, source_of

CAPACITY = 65536


class EtherSwitch(Hub):
    """Learns the port of each Ethernet address, and floods frames for the others."""

    ports = f"2-/2-{MAX_COPIES}"
    keywords = "TIMEOUT"

    def configure(self, args: a.Arguments) -> None:
        if self.inputs != len(self.targets):
            raise PmError(f"it has {self.inputs} inputs, but {len(self.targets)} outputs")
        self._timeout = args.get("TIMEOUT", a.time, 300 * a.SECOND)
        self.tables = (Table(f"s{self.index}", TableKind.LRU_HASH, U64, STATION, CAPACITY),)

    def push(self, ctx: ElementContext, port: int) -> None:
        b, (table,) = ctx.b, self.tables
        if self._timeout:
            with b.block() as unknown:
                header, now = ctx.read(ADDRESSES, ctx.start), ctx.pm.now()
                learn(b, table, source_of(b, header), port, now)
                destination = destination_of(b, header)
                b.goto(unknown, destination & ETHER_GROUP_BIT != 0)
                station = b.lookup(table, destination, unknown)
                b.goto(unknown, station.seen + self._timeout <= now)
                others = [each for each in range(len(self.targets)) if each != port]
                ctx.send_by(b.variable(U64, station.port), others)
        super().push(ctx, port)

    def handlers(self) -> dict[str, Handler]:
        def table(tables: Tables) -> str:
            rows = ((key, STATION.unpack(value)) for key, value in tables.items(self.tables[0]))
            fresh = (each for each in rows if each[1]["seen"] + self._timeout > tables.now())
            return "\n".join(sorted(f"{key[5::-1].hex(':')} {row['port']}" for key, row in fresh))

        return {"table": Handler("each address and its port", table)}
