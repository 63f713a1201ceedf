"""Tells a flow's application protocol by the first bytes of either direction."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from flowsig.compiler.ir.statements import Label
from flowsig.compiler.ir.types import U8, U16, U32, U64, Array, Layout, Sharing, Table, TableKind
from flowsig.compiler.ir.values import ALWAYS, Place
from flowsig.pattern.names import TCP, UDP
from flowsig.pm import arguments as a
from flowsig.pm.conntrack import flow_backup, flow_key
from flowsig.pm.conntrack.timeouts import Timeouts
from flowsig.pm.dpi import streams
from flowsig.pm.dpi.normaliser import Normaliser, Restart
from flowsig.pm.dpi.regex import dfa, scan
from flowsig.pm.module import Context, Handler, Module, PmError, Tables
from flowsig.pm.packet.parse import Unknown
from flowsig.text import quoted, suggestion

MAX_PROTOCOLS = 256
KEYWORDS = "PACKETS BYTES UDP_TIMEOUT CAPACITY"
FLAGS = "is"
UNKNOWN, PENDING = "unknown", "pending"

BUILT_IN = {
    "http": r"^(get|head|post|put|delete|options|patch|connect|trace) [!-~]+ http/1\.[01]"
    r"|^http/1\.[01] [1-5]\d\d|^pri \* http/2\.0",
    "tls": r"^\x16\x03[\x00-\x04]..[\x01\x02]",
    "quic": r"^[\xc0-\xff]\x00\x00\x00\x01",
    "ssh": r"^ssh-[12]\.\d",
    "dns": r"^..[\x00\x01][\x00\x10\x20\x30]\x00\x01\x00{5}[\x00\x01]",
    "smtp": r"^(ehlo|helo) |^220[ -][ -~]*smtp",
    "ftp": r"^220[ -][ -~]*ftp",
    "imap": r"^\* (ok|preauth) ",
    "pop3": r"^\+ok[ \r]",
    "sip": r"^(invite|register|cancel|options|bye|ack) sips?:|^sip/2\.0 [1-6]",
    "telnet": r"^\xff[\xfb-\xfe].\xff[\xfb-\xfe]",
    "bittorrent": r"^\x13bittorrent protocol",
}

ANNOTATIONS = Layout(key=flow_key.KEY, arrival=U32, is_return=U32)

COUNTERS = ("passed", "dropped", "unconnected", "reordered", "invalid")

_FROM_START = 3
"""The `is_placed` of a direction whose every byte was seen in order. Otherwise that is 0 or 1."""
_HALF = Layout(next=U32, state=U16, is_placed=U8)
_FLOW = Layout(
    used=U64,
    edition=U32,
    name=U32,
    origin=U32,
    bytes=U32,
    packets=U16,
    protocol=U16,
    memo=U32,
    halves=Array(_HALF, 2),
).shared_as(used=Sharing.MOMENT)
"""One flow's row. `memo` is the PM's own, and is zero whenever the protocol has changed.

`protocol` and the DFA states hold for one edition of the configuration. `name`, a hash, holds for
all.
"""
_SAVED = Layout(edition=U32, name=U32, bytes=U32, packets=U16, halves=Array(_HALF, 2))
_SAVED_FIELDS = ("edition", "name", "bytes", "packets", "halves")


def built_in(name: str) -> str:
    """Returns the expression for a built-in protocol, or raises PmError."""
    if name not in BUILT_IN:
        hint = suggestion(name, BUILT_IN) or f"; the built-in ones are {', '.join(BUILT_IN)}"
        raise PmError(f"the protocol {quoted(name)} has no expression{hint}")
    return BUILT_IN[name]


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) or 1


class Classifier:
    """Writes the code that classifies flows. The PM must have the counters in COUNTERS.

    A protocol's number is its position in `names`.
    """

    def __init__(
        self,
        expressions: Mapping[str, str],
        args: a.Arguments,
        config: str,
        guards: bool,
        decides: bool,
    ) -> None:
        """It `guards` if a protocol may be refused, so that a sender has cause to hide it.

        It `decides` if a flow's way depends on its protocol, which then must not be forgotten.
        """
        if len(expressions) > MAX_PROTOCOLS:
            raise PmError(f"there may be {MAX_PROTOCOLS} protocols at most")
        if reserved := {UNKNOWN, PENDING, "any"} & set(expressions):
            raise PmError(f"no protocol may be called {min(reserved)}")
        self.names = [*expressions, UNKNOWN, PENDING]
        self.unknown, self.pending = len(expressions), len(expressions) + 1
        self._packets = args.get("PACKETS", a.integer(1, 0xFFFF), 10)
        self._bytes = args.get("BYTES", a.integer(1, 1 << 24), 2048)
        self._timeout = args.get("UDP_TIMEOUT", a.time, 120 * a.SECOND)
        self._edition = _digest(config)
        self.scanner = scan.Scanner(tuple(expressions.values()), FLAGS, resumes=False)
        self._flows = Table(
            "flows", TableKind.LRU_HASH, flow_key.KEY, _FLOW, flow_key.capacity(args)
        )
        self._backup = flow_backup.Backup(Timeouts(udp=min(self._timeout // a.SECOND, 2**30)))
        self.connections = 0 if guards or decides else None
        """What the PM is to give as its `Module.connections`."""
        self._normaliser = Normaliser(self._flows.capacity, self._backup) if guards else None
        self.persistent_tables = (
            self._flows,
            *([self._normaliser.table] if self._normaliser else []),
        )

    def losses(self, earlier: Module) -> Iterator[str]:
        if self._flows not in earlier.persistent_tables and earlier.connections is None:
            yield "another CAPACITY forgets each flow's protocol, so those that depend on it end"

    def describe(self) -> str:
        return f"give a flow up as unknown after {self._packets} packets or {self._bytes} bytes"

    def handlers(self) -> dict[str, Handler]:
        return {
            "flows": Handler("each flow, with its protocol", self._list),
            "flush": flow_backup.flusher(
                self._flows, self.connections is not None, "forgets every flow"
            ),
        }

    def _list(self, tables: Tables) -> str:
        names = {_digest(each): each for each in self.names} | {0: PENDING}
        return flow_key.listing(
            f"{flow_key.text(key)} {names.get(_FLOW.unpack(row)['name'], UNKNOWN)}"
            for key, row in tables.items(self._flows)
        )

    def gather(self, ctx: Context) -> Place:
        """Leads every arrival to the code that follows, and returns the packet's annotations."""
        b, anno, here = ctx.b, ctx.annotations.view(ANNOTATIONS), ctx.b.point()
        for arrival in ctx.arrivals:
            b.enter(arrival.point)
            b.fill(anno, arrival=arrival.port, is_return=int(arrival.is_return))
            flow_key.set_key(b, anno.key, ctx.packet, arrival.is_return)
            b.go(here)
        b.enter(here)
        return anno

    @contextmanager
    def classified(self, ctx: Context) -> Iterator[Place]:
        """Yields the flow's row, as it is after this packet.

        A frame that is not IP skips the block.
        """
        b, anno = ctx.b, ctx.annotations.view(ANNOTATIONS)
        with b.when(ctx.packet.flow.family != 0) as skipped:
            row = flow_key.row_of(b, self._flows, anno.key, partial(self._make, ctx), skipped)
            piece = streams.locate(ctx)
            with b.when(row.edition != self._edition):
                self._adopt(ctx, row)
            with b.when(ctx.packet.protocol == UDP):
                now = ctx.now(coarse=True)
                with b.when(row.used + self._timeout < now):
                    self._begin(ctx, row)
                b.set(row.used, now)
            if self._normaliser:
                self._normalise(ctx, self._normaliser, row)
            else:
                with b.when(flow_key.opens(ctx.packet) & (row.origin != piece.position)):
                    self._begin(ctx, row)
                    b.set(row.origin, piece.position)
            with b.when(row.protocol == self.pending):
                half = row.halves[anno.is_return]
                self._examine(ctx, row, half, piece)
            yield row
        self._save(ctx)

    def _normalise(self, ctx: Context, normaliser: Normaliser, row: Place) -> None:
        """A flow is classified anew once its new SYN is answered: else a stray one would do."""
        b, anno, piece = ctx.b, ctx.annotations.view(ANNOTATIONS), streams.piece(ctx)
        is_pending = row.protocol == self.pending
        normaliser.run(ctx, anno.key, anno.is_return, ALWAYS, is_pending)
        with b.when(piece.restart != Restart.NO) as done:
            half = row.halves[anno.is_return]
            b.goto(done, (piece.restart == Restart.ANSWERED) & (half.next == piece.origin))
            with b.when((piece.restart == Restart.NEW) & (half.is_placed != 0)):
                self._begin(ctx, row)
            b.fill(half, next=piece.origin, state=dfa.START, is_placed=_FROM_START)

    def _make(self, ctx: Context) -> None:
        b, anno, row = ctx.b, ctx.annotations.view(ANNOTATIONS), ctx.scratch.view(_FLOW)
        b.clear(row)
        if self.connections is not None and not b.explains:
            with b.block() as unknown:
                saved = self._backup.find(ctx, anno.is_return, unknown).data.view(_SAVED)
                b.fill(row, **{each: getattr(saved, each) for each in _SAVED_FIELDS})
                b.fill(row, used=ctx.now(coarse=True), protocol=self.pending)
                # Without an edition, `_adopt` finds the protocol by its name.
                with b.when(row.name != 0):
                    b.set(row.edition, 0)
        with b.block() as made:
            b.insert(self._flows, anno.key, row, made)

    def _save(self, ctx: Context) -> None:
        b, anno = ctx.b, ctx.annotations.view(ANNOTATIONS)
        if self.connections is not None and not b.explains:
            is_readable = ctx.packet.unknown == Unknown.NOTHING
            with (
                b.when(ctx.packet.protocol.among(TCP, UDP) & is_readable) as done,
                self._backup.saving(ctx, anno.is_return, ALWAYS, ALWAYS) as data,
            ):
                row = b.lookup(self._flows, anno.key, done)
                b.fill(data.view(_SAVED), **{each: getattr(row, each) for each in _SAVED_FIELDS})

    def _begin(self, ctx: Context, row: Place) -> None:
        ctx.b.clear(row)
        ctx.b.fill(row, edition=self._edition, protocol=self.pending)

    def _adopt(self, ctx: Context, row: Place) -> None:
        """Takes over a row that is new, or another configuration's.

        A protocol that is still named stays.
        """
        b = ctx.b
        with b.block() as adopted:
            with b.when(row.name == 0):
                self._begin(ctx, row)
                b.goto(adopted)
            b.fill(row, protocol=self.unknown, memo=0, edition=self._edition)
            for number, name in enumerate(self.names[: self.unknown]):
                with b.when(row.name == _digest(name)):
                    b.set(row.protocol, number)
                    b.goto(adopted)

    def _examine(self, ctx: Context, row: Place, half: Place, piece: Place) -> None:
        b, packet = ctx.b, ctx.packet
        with b.block() as done:
            with b.block() as unknown:
                b.goto(unknown, ~packet.flow.protocol.among(TCP, UDP))
                b.goto(done, packet.is_icmp_error != 0)
                with b.when((half.is_placed == 0) & (piece.opens != 0)):
                    b.fill(half, next=piece.position, is_placed=1)
                b.goto(done, piece.start == piece.end)
                if self._normaliser:
                    self._keep_order(ctx, half, piece, done)
                self._search(ctx, row, half, piece, done)
                with b.block() as uncounted:
                    if self._normaliser:
                        # Else a sender could use the packets up by sending a byte at a time.
                        is_in_turn = (packet.protocol == TCP) & (half.is_placed == _FROM_START)
                        b.goto(uncounted, is_in_turn & (half.state != dfa.ADRIFT))
                    b.set(row.packets, row.packets + 1)
                b.goto(done, (row.packets < self._packets) & (row.bytes < self._bytes))
            self._settle(ctx, row, self.unknown)

    def _keep_order(self, ctx: Context, half: Place, piece: Place, repeated: Label) -> None:
        """Early and repeated segments must not use up the packets that are examined."""
        b = ctx.b
        with b.when((ctx.packet.protocol == TCP) & (half.is_placed == _FROM_START)) as in_turn:
            with streams.when_near(b, piece.position, half.next) as seen:
                b.goto(repeated, seen >= piece.end - piece.start)
                b.goto(in_turn)
            ctx.drop("reordered")

    def _search(self, ctx: Context, row: Place, half: Place, piece: Place, found: Label) -> None:
        b = ctx.b
        with b.block() as skipped:
            start, end = b.variable(U64, piece.start), b.variable(U64, piece.end)
            state = b.variable(U64, half.state)
            with b.when((piece.opens != 0) & (ctx.packet.protocol != TCP)):
                b.set(state, dfa.START)
                b.set(half.is_placed, 0)
            with b.when(half.is_placed != 0):
                # A segment that comes early is far "behind", and so has nothing new either.
                b.set(start, start + b.variable(U32, half.next - piece.position))
                b.goto(skipped, start >= end)
            b.limit(end, start + self._bytes - row.bytes)
            self.scanner.scan(ctx, state, start, end)
            b.fill(half, next=piece.position + piece.end - piece.start, state=state)
            b.set(half.is_placed, half.is_placed | 1)
            b.set(row.bytes, row.bytes + end - start)
            machine = self.scanner.dfa
            b.goto(skipped, state < machine.first_hit)
            for at, hit in enumerate(machine.hits):
                with b.when(state == machine.first_hit + at):
                    self._settle(ctx, row, hit.rules[0])
                    b.goto(found)

    def _settle(self, ctx: Context, row: Place, protocol: int) -> None:
        ctx.b.fill(row, protocol=protocol, name=_digest(self.names[protocol]), memo=0)
