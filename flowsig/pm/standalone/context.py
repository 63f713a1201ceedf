"""The context of a PM that runs alone, on frames that are handed to it."""

from collections.abc import Sequence
from enum import IntEnum

from flowsig.compiler.ebpf.partition import PARTS, Whole, cut
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Handover, Label, Point, Read, Write
from flowsig.compiler.ir.types import U8, U32, U64, Array, Layout, Table, TableKind
from flowsig.compiler.ir.values import PACKET_LENGTH, Operand, Place
from flowsig.nslp.model import Direction
from flowsig.pm.module import (
    ANNOTATION_BYTES,
    MAX_COUNTERS,
    NO_RATE,
    SCRATCH_BYTES,
    Arrival,
    Module,
    PmError,
)
from flowsig.pm.packet import parse as packets

CAPTURE = 2**32 - 1
"""Stands in the place of a copy's point, to mark a captured frame."""


class Fate(IntEnum):
    DROPPED = 0
    LEFT = 1
    TO_HOST = 2
    HELD = 3
    PUNTED = 4
    STRANDED = 5


ANNOTATIONS = Array(U64, ANNOTATION_BYTES // 8)
RUN = Layout(
    first=U32,
    length=U32,
    restored=U32,
    parses_only=U32,
    where=U32,
    copies=U32,
    clock=U64,
    until=U64,
    seed=U64,
    counters=Array(U64, MAX_COUNTERS),
    annotations=ANNOTATIONS,
    head=Array(U8, 128),
)
"""What user space and the program tell each other. `where` is a port, or a held packet's point.
A timed run first writes `restored` bytes of `head` over what the run before did to the frame."""
_WORK = Layout(
    packet=packets.PACKET,
    scratch_packet=packets.PACKET,
    start=U32,
    scratch=Array(U64, SCRATCH_BYTES // 8),
)
STATE = Table("fs_sa_state", TableKind.ARRAY, U32, Layout(run=RUN, work=_WORK), 1)
COPY = Layout(point=U32, length=U32, annotations=ANNOTATIONS, data=Array(U8, 16000))
COPIES = Table("fs_sa_copies", TableKind.ARRAY, U32, COPY, 64)


def entry() -> Builder:
    """Cuts the frame to its true length, as a test run takes no short one, and parses it."""
    b, failed = Builder(), Label()
    state = b.lookup(STATE, 0, failed)
    run, work = state.run, state.work
    with b.when(run.length != PACKET_LENGTH):
        b.set_length(run.length, failed)
    with b.when(run.restored != 0):
        b.emit(Write(run.head, 0, run.restored, failed))
        b.set(run.copies, 0)
    packets.parse(b, work.packet, work.scratch_packet)
    b.set(work.start, run.first)
    with b.when(run.parses_only == 0):
        b.emit(Handover(PARTS, 0))
    b.mark(failed)
    b.finish(Fate.STRANDED)
    return b


class StandaloneContext:
    """Every ingress port leads to every egress port. A port's number is that of its arrival."""

    queue_ahead = 0
    has_qdiscs = False

    def __init__(self, module: Module) -> None:
        self.b = b = Builder()
        self._module, no_state = module, Label()
        state = b.lookup(STATE, 0, no_state)
        self._run, work = state.run, state.work
        self.packet, self.scratch_packet, self.scratch = (
            work.packet,
            work.scratch_packet,
            work.scratch,
        )
        self.annotations = self._run.annotations
        returning = [each.direction is Direction.EGRESS for each in module.pm.ports]
        self.arrivals: Sequence[Arrival] = [
            Arrival(port, is_return, onward, Point())
            for port, is_return in enumerate(returning)
            if (onward := tuple(at for at, other in enumerate(returning) if other != is_return))
        ]
        self._numbers = {each.point: each.port for each in self.arrivals}
        opening = len(b.statements)
        b.enter(Point())
        module.write(self)
        body = len(b.statements)
        b.mark(no_state)
        b.finish(Fate.STRANDED)
        made = b.statements
        self.whole = Whole(
            made[:opening], work.start, self._numbers, made[opening:body], (), made[body:]
        )

    def now(self, coarse: bool = False) -> Place:
        return self.b.variable(U64, self._run.clock)

    def random(self) -> Place:
        """Draws from Knuth's generator, so that the kernel and the interpreter get the same
        numbers.
        """
        seed = self._run.seed
        self.b.set(seed, seed * 6364136223846793005 + 1442695040888963407)
        return self.b.variable(U64, seed >> 32)

    def slot(self, missing: Label) -> Operand:
        return 0

    def count(self, counter: str) -> None:
        place = self._run.counters[self._module.counters.index(counter)]
        self.b.set(place, place + 1)

    def drop(self, counter: str) -> None:
        self.count(counter)
        self.b.finish(Fate.DROPPED)

    def reject(self, counter: str, port: int) -> None:
        """Only a platform sends the answer."""
        self.drop(counter)

    def log(self, detail: Operand, missed: Label) -> None:
        """Only a platform has a log."""
        self.b.goto(missed, self._run.length != 0)

    def leave(self, port: int) -> None:
        self.count(self._module.counters[0])
        self._end(Fate.LEFT, port)

    def to_host(self) -> None:
        self.b.finish(Fate.TO_HOST)

    def copy(self, point: Point) -> None:
        self._keep(self._number(point))

    def hold(self, point: Point, until: Operand, rate: int = NO_RATE) -> None:
        self.b.set(self._run.until, until)
        self._end(Fate.HELD, self._number(point))

    def punt(self, port: int) -> None:
        self._end(Fate.PUNTED, port)

    def divert(self, port: int, appliance: int = 0) -> None:
        raise PmError("an appliance can be reached only on a platform")

    def leave_xdp(self, point: Point) -> None:
        pass

    def capture(self) -> None:
        self._keep(CAPTURE)
        self.count("copied")
        self.b.enter(Point())

    def _end(self, fate: Fate, where: int) -> None:
        self.b.set(self._run.where, where)
        self.b.finish(fate)

    def _number(self, point: Point) -> int:
        return self._numbers.setdefault(point, len(self._module.pm.ports) + len(self._numbers))

    def _keep(self, number: int) -> None:
        b, run = self.b, self._run
        with b.block() as done:
            copy = b.lookup(COPIES, run.copies, done)
            b.emit(Read(copy.data, 0, PACKET_LENGTH, done))
            b.fill(copy, point=number, length=PACKET_LENGTH, annotations=run.annotations)
            b.set(run.copies, run.copies + 1)


def check_size(module: Module) -> None:
    """Raises BudgetError if the kernel would refuse the PM for its size."""
    cut(StandaloneContext(module).whole)
