"""A share's own program: its PMs, in both directions.

A set-up waits for the verifier, which takes microseconds over each instruction. So a chain only
decides, and leaves even the counting to the shared programs. Its PMs stand in the order of the
forward traffic and then again in reverse, since a jump back costs a tail call.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from flowsig.bpf.asm import Helper
from flowsig.compiler.ebpf.partition import Whole
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Listing, Point, Statement
from flowsig.compiler.ir.types import U32, Table
from flowsig.compiler.ir.values import Condition, Operand, Place
from flowsig.nslp.model import Direction
from flowsig.pipeline import antispoof, notices, outside
from flowsig.pipeline.branches import Branches
from flowsig.pipeline.graph import INTERFACE, Chain, ChainPort, start_after
from flowsig.pm.module import NO_RATE, Arrival, Module
from flowsig.pm.replication import replicated
from flowstream.programs import host_traffic, layout, recirculate
from flowstream.programs.builder import StageBuilder
from flowstream.programs.enums import Exit, Parsing, Rewriting, Stage
from flowstream.programs.inline_table import inline_table_of, own_tables
from flowstream.programs.recording import records

_FIRST_RESUMPTION = 1 << 12


def alias(position: int, table: Table) -> str:
    """Returns the name by which a chain's code refers to a table of the PM at that position."""
    return f"{position}.{table.name}"


def program(chain: Chain, in_xdp: bool = False) -> Whole:
    """Writes the chain's IR, in a form that `partition` can cut into several programs.

    Its points have the same numbers for both hooks, so that tc can go on where XDP has stopped.
    """
    return _Writer(chain, in_xdp).write()


def listings(chain: Chain) -> list[Callable[[], Listing]]:
    """Returns the lists of rules to which the chain's code refers in a `layout.RULING`."""
    writer = _Writer(chain, in_xdp=False)
    writer.write()
    return writer.b.listings


class _ChainBuilder(StageBuilder):
    """Leaves each rule that a packet meets in the state, for observers."""

    def __init__(self, in_xdp: bool) -> None:
        super().__init__(in_xdp)
        self.listings: list[Callable[[], Listing]] = []
        self.position = 0

    def explain(self, listing: Callable[[], Listing], number: Operand = 0) -> None:
        self.listings.append(listing)
        self.fill(self.state.ruling, number=number, listing=len(self.listings), pm=self.position)


class _Writer:
    def __init__(self, chain: Chain, in_xdp: bool) -> None:
        self.b = _ChainBuilder(in_xdp)
        self.b.is_replicated = chain.is_replicated
        self.chain = chain
        self.numbers: dict[Point, int] = {}
        self.entries: defaultdict[ChainPort, Point] = defaultdict(Point)
        self.exits: defaultdict[ChainPort, Point] = defaultdict(Point)
        self.turns: defaultdict[ChainPort, Point] = defaultdict(Point)
        """Where the answer to a rejected packet leaves a PM."""
        self._branches = Branches(chain, self._uplinks_down)

    def write(self) -> Whole:
        b, chain = self.b, self.chain
        opening = len(b.statements)
        ingresses = [node for node, _ in chain.wires if node.pm == INTERFACE]
        egresses = [node for node, _ in chain.sources if node.pm == INTERFACE]
        for interface in (*ingresses, *egresses):
            self.numbers[self.entries[interface]] = interface.port
            b.enter(self.entries[interface])
            if (allowed := dict(chain.guards).get(interface.port)) is not None:
                antispoof.guard_border(b, b.packet.flow, allowed, interface in egresses, b.drop_as)
            self._note_ends()
            self._swap(interface.port, is_return=True)
            self._redirect(interface.port, is_return=interface in egresses)
            self._branches.after(b, b.packet.flow, interface, self._go)
        for position in chain.order:
            is_last = position == chain.order[-1]
            self._write_pm(position, (False, True) if is_last else (False,))
        for position in chain.order[-2::-1]:
            self._write_pm(position, (True,))
        for interface in (*egresses, *ingresses):
            b.enter(self.exits[interface])
            self._redirect(interface.port, is_return=interface in ingresses)
            self._swap(interface.port, is_return=False)
            self.decide(exit=interface.port)
        body = len(b.statements)
        b.count_for_service("unsent")
        b.goto(b.dropped)
        stranded = len(b.statements)
        closing, made = [*self._closing()], b.statements
        pieces = made[opening:body], made[body:stranded]
        return Whole(made[:opening], b.state.start, self.numbers, *pieces, closing, b.sets)

    def _closing(self) -> Sequence[Statement]:
        b, first = self.b, len(self.b.statements)
        b.goto(b.dropped)
        b.mark(b.decided)
        b.tail_call(Stage.EGRESS)
        return b.end().statements[first:]

    def decide(self, **outcome: Operand) -> None:
        self.b.fill(self.b.state, **outcome)
        self.b.goto(self.b.decided)

    def number(self, point: Point) -> int:
        return self.numbers.setdefault(point, _FIRST_RESUMPTION + len(self.numbers))

    def call_stage(self, stage: Stage, **orders: Operand) -> None:
        """Has a shared program do some work, after which the chain resumes here."""
        b, resumption = self.b, Point()
        b.fill(b.state, start=self.number(resumption), **orders)
        b.tail_call(stage)
        b.goto(b.dropped)
        b.enter(resumption)

    def _write_pm(self, position: int, directions: tuple[bool, ...]) -> None:
        b, module = self.b, self.chain.steps[position].module
        ctx, b.position = _Context(self, position, directions), position
        owned, inline = own_tables(module), inline_table_of(module)
        b.inline = (inline, position) if inline else None
        b.aliases = {each: replace(each, name=alias(position, each)) for each in owned}
        first = len(b.statements)
        b.enter(Point())
        module.write(ctx)
        if b.is_replicated:
            states = enumerate(replicated(module))
            tables = {b.aliases.get(e.table, e.table).name: (at, e) for at, e in states}
            notices.watch(b, first, b.state.watch, b.state.dispatch.share, position, tables)
        b.goto(b.dropped)
        written = b.statements[first:]
        del b.statements[first:]
        for arrival in ctx.arrivals:
            if arrival.is_return in directions:
                b.enter(self.entries[ChainPort(position, arrival.port)])
                if ctx.has_annotations:
                    b.clear(b.state.annotations)
                b.go(arrival.point)
        b.statements += written
        for port, interface in enumerate(module.pm.ports):
            if (interface.direction is Direction.INGRESS) in directions:
                self._write_exit(ChainPort(position, port), module)

    def _write_exit(self, node: ChainPort, module: Module) -> None:
        b = self.b
        b.enter(self.exits[node])
        if module.uses_worker or module.appliance:
            self.numbers[self.exits[node]] = start_after(*node)
        word, bit = divmod(node.pm, layout.PMS_A_WORD)
        b.set(b.state.passed[word], b.state.passed[word] | 1 << bit)
        if module.rejects:
            self.number(self.turns[node])
            b.enter(self.turns[node])
        if module.changes_frames:
            self.call_stage(Stage.PARSE, pm=node.pm, parsing=Parsing.CHANGED)
        self._branches.after(b, b.packet.flow, node, self._go)

    def _uplinks_down(self, b: Builder) -> Place:
        down = b.variable(U32, 0)
        with b.block() as unknown:
            b.set(down, b.lookup(layout.UPLINKS, self.b.state.dispatch.share, unknown))
        return down

    def _go(self, node: ChainPort, condition: Condition) -> None:
        self.b.go((self.exits if node.pm == INTERFACE else self.entries)[node], condition)

    def _note_ends(self) -> None:
        """Observers ask for a packet by the addresses that it came with."""
        b, chain, flow = self.b, self.chain, self.b.packet.flow
        if chain.redirecting or chain.swaps or any(each.rewrites for each in chain.modules):
            ports = flow.transport.view(b.state.came_as.ports.type_)
            b.fill(b.state.came_as, source=flow.source, destination=flow.destination, ports=ports)
            b.set(b.state.ruling.has_ends, 1)

    def _swap(self, interface: int, is_return: bool) -> None:
        """Writes what a tail's egress does for a NAT that has its address."""
        b, shared = self.b, [e for e in self.chain.shared_egresses if e.egress == interface]
        for each in shared if is_return else ():
            host_traffic.sort(b, each, lambda: self.decide(exit=Exit.HOST))
        for swap in self.chain.swaps:
            if swap.egress == interface:
                outside.at_egress(b, b.packet, swap, is_return, b.drop_as)
        for each in () if is_return else shared:
            host_traffic.note_ping(b, each)

    def to_host(self) -> None:
        """The host must get the packet with the address that it came with."""
        b = self.b
        for each in self.chain.swaps:
            with b.when(b.state.dispatch.interface == each.egress):
                outside.exchange(b, b.packet, "destination", each.borrowed, each.own, b.drop_as)
        self.decide(exit=Exit.HOST)

    def _redirect(self, interface: int, is_return: bool) -> None:
        if interface in self.chain.redirecting:
            side = Rewriting.SOURCE if is_return else Rewriting.DESTINATION
            stage = Stage.REPLICATED_REDIRECT if self.chain.is_replicated else Stage.REDIRECT
            self.call_stage(stage, pm=interface, rewriting=side)


class _Context:
    """The `pm.module.Context` of one PM in a chain."""

    has_qdiscs = True

    def __init__(self, writer: _Writer, position: int, directions: tuple[bool, ...]) -> None:
        self._writer, self._stage, self._position = writer, writer.b, position
        self._step = step = writer.chain.steps[position]
        self.b: Builder = writer.b
        state = writer.b.state
        self.packet, self.scratch = state.packet, state.scratch
        self.scratch_packet = state.scratch_packet
        self.queue_ahead = step.queue_ahead
        self.has_annotations = False
        self.arrivals: Sequence[Arrival] = [
            Arrival(port, is_return, onward, Point())
            for port, is_return, onward in step.passages()
            if step.module.needs_wire or is_return in directions
        ]

    @property
    def annotations(self) -> Place:
        self.has_annotations = True
        return self._stage.state.annotations

    def now(self, coarse: bool = False) -> Place:
        return self.b.now(coarse)

    def random(self) -> Place:
        drawn = self.b.call(Helper.GET_PRANDOM_U32)
        self.b.set(drawn, drawn & 0xFFFFFFFF)
        return drawn

    def slot(self, missing: Label) -> Operand:
        return self._stage.slot_at(self._position, missing)

    def count(self, counter: str) -> None:
        self._stage.count_for_pm(self._position, self._step.module.counters.index(counter))

    def drop(self, counter: str) -> None:
        index = self._step.module.counters.index(counter)
        self._writer.decide(exit=Exit.NONE, pm=self._position, counter=index)

    def reject(self, counter: str, port: int) -> None:
        index = self._step.module.counters.index(counter)
        start = self._writer.number(self._writer.turns[ChainPort(self._position, port)])
        self._writer.decide(exit=Exit.REJECT, pm=self._position, counter=index, start=start)

    def log(self, detail: Operand, missed: Label) -> None:
        records.write(self._stage, self.slot(missed), missed, detail=detail)

    def leave(self, port: int) -> None:
        self.b.go(self._writer.exits[ChainPort(self._position, port)])

    def to_host(self) -> None:
        self._writer.to_host()

    def leave_xdp(self, point: Point) -> None:
        start = self._writer.number(point)
        if self._stage.in_xdp:
            self._writer.decide(exit=Exit.TC, start=start, parsing=Parsing.RESUMED)

    def copy(self, point: Point) -> None:
        recirculate.copy(self._stage, self._writer.number(point))

    def hold(self, point: Point, until: Operand, rate: int = NO_RATE) -> None:
        self.b.fill(self._stage.state, until=until, counter=rate, start=self._writer.number(point))
        self._writer.decide(exit=Exit.HOLD, pm=self._position)

    def punt(self, port: int) -> None:
        self._writer.decide(exit=Exit.PUNT, pm=self._position, start=port)

    def divert(self, port: int, appliance: int = 0) -> None:
        is_return = self._step.module.pm.ports[port].direction is Direction.INGRESS
        self._writer.decide(exit=self._step.appliance_interface + 2 * appliance + is_return)

    def capture(self) -> None:
        self._writer.call_stage(Stage.CAPTURE, pm=self._position)
