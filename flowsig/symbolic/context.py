"""The context in which a PM writes code for analysis, which only reports how a packet ends."""

import functools
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from flowsig.bpf.asm import STACK_BYTES
from flowsig.compiler.ebpf import partition
from flowsig.compiler.ir import statements as s
from flowsig.compiler.ir.builder import Builder
from flowsig.compiler.ir.statements import Label, Point
from flowsig.compiler.ir.types import U64, Array, Layout
from flowsig.compiler.ir.values import Operand, Place, Row
from flowsig.pm.classify.tuple_space import RuleIndex
from flowsig.pm.module import ANNOTATION_BYTES, NO_RATE, SCRATCH_BYTES, Arrival, Module
from flowsig.pm.packet import parse as packets

WORK = Place(
    Row(-1, 0),
    0,
    Layout(
        packet=packets.PACKET,
        annotations=Array(U64, ANNOTATION_BYTES // 8),
        scratch_packet=packets.PACKET,
        scratch=Array(U64, SCRATCH_BYTES // 8),
    ),
)
"""The row in which the code works. Only its `packet` goes on to the next PM."""
NOW = 10**15
"""The time during an analysis. It stands still, so nothing expires."""
LONG_LIST = 256


class Exit(Enum):
    """The ways in which a PM can be done with a packet."""

    LEFT = auto()
    DROPPED = auto()
    TO_HOST = auto()
    PUNTED = auto()
    DIVERTED = auto()
    FORKED = auto()
    """The packet goes on as its last Fork."""


class Ending(NamedTuple):
    """An Exit, with the port by which the packet left or the counter under which it was dropped."""

    exit: Exit
    port: int = 0
    counter: str = ""


class Passage(NamedTuple):
    """Says where packets come in and may go on. It is an Arrival that has no code yet."""

    port: int
    is_return: bool
    onward: tuple[int, ...]


class Code:
    """A PM's statements, ready for analysis.

    Only bounded loops jump backwards. A Return's verdict is an index into `endings`.
    """

    def __init__(self, b: Builder, starts: dict[int, Point], endings: Sequence[Ending]) -> None:
        statements, self._used = b.statements, b.used_at
        self.statements, self.starts, self.endings = statements, starts, endings
        self.sets = b.sets
        self.positions = {
            each.label: at for at, each in enumerate(statements) if isinstance(each, s.Mark)
        }

    @functools.cached_property
    def has_long_list(self) -> bool:
        """Whether it has so many rules that it pays to run it only on the packets in question."""
        indexes = (each.index for each in self.statements if isinstance(each, s.FirstMatch))
        return any(isinstance(e, RuleIndex) and len(e.entries) > LONG_LIST for e in indexes)

    def unused_at(self, position: int) -> int:
        """Returns how many bytes at the start of the stack hold no variable at that Mark."""
        mark = self.statements[position]
        assert isinstance(mark, s.Mark)
        return STACK_BYTES - self._used[mark.label]


def code_of(module: Module, passages: Sequence[Passage], queue_ahead: int = 0) -> Code:
    """Has the PM write its code for those passages."""
    ctx = _CheckedContext(passages, queue_ahead)
    module.write(ctx)
    ctx.fork_backward_jumps()
    starts = {each.port: each.point for each in ctx.arrivals}
    return Code(ctx.b, starts, list(ctx.endings))


@functools.cache
def parser() -> Code:
    """Returns the code that parses the frame into `WORK.packet`. It starts at port 0."""
    b, start = Builder(explains=True), Point()
    b.enter(start)
    packets.parse(b, WORK.packet, WORK.scratch_packet)
    b.finish(0)
    return Code(b, {0: start}, [Ending(Exit.LEFT)])


class _CheckedContext:
    has_qdiscs = False

    def __init__(self, passages: Sequence[Passage], queue_ahead: int) -> None:
        self.b = Builder(explains=True)
        self.packet, self.scratch_packet = WORK.packet, WORK.scratch_packet
        self.scratch, self.annotations = WORK.scratch, WORK.annotations
        self.arrivals: Sequence[Arrival] = [Arrival(*each, Point()) for each in passages]
        self.queue_ahead = queue_ahead
        self.endings: dict[Ending, int] = {}

    def now(self, coarse: bool = False) -> Place:
        return self.b.variable(U64, NOW)

    def random(self) -> Place:
        drawn = self.b.variable()
        self.b.emit(s.Draw(drawn))
        return drawn

    def slot(self, missing: Label) -> Operand:
        return 0

    def count(self, counter: str) -> None:
        pass

    def drop(self, counter: str) -> None:
        self._end(Ending(Exit.DROPPED, counter=counter))

    def reject(self, counter: str, port: int) -> None:
        self.drop(counter)

    def log(self, detail: Operand, missed: Label) -> None:
        pass

    def leave(self, port: int) -> None:
        self._end(Ending(Exit.LEFT, port))

    def to_host(self) -> None:
        self._end(Ending(Exit.TO_HOST))

    def copy(self, point: Point) -> None:
        self.b.emit(s.Fork(point, parses=True))

    def hold(self, point: Point, until: Operand, rate: int = NO_RATE) -> None:
        self.copy(point)
        self._end(Ending(Exit.FORKED))

    def punt(self, port: int) -> None:
        self._end(Ending(Exit.PUNTED, port))

    def divert(self, port: int, appliance: int = 0) -> None:
        self._end(Ending(Exit.DIVERTED, port))

    def leave_xdp(self, point: Point) -> None:
        pass

    def capture(self) -> None:
        self.b.enter(Point())

    def fork_backward_jumps(self) -> None:
        """Turns each jump back into a Fork, so that the caller can count the rounds of a loop."""
        statements = self.b.statements
        behind: set[Label] = set()
        detours: dict[Point, Label] = {}
        for at, each in enumerate(statements):
            if type(each) is s.Mark:
                behind.add(each.label)
            elif (field := partition.LABEL_FIELDS.get(type(each))) and getattr(
                each, field
            ) in behind:
                detour = detours.setdefault(getattr(each, field), Label())
                statements[at] = partition.redirected(each, field, detour)
        self.drop("stranded")
        for point, detour in detours.items():
            self.b.mark(detour)
            self.b.emit(s.Fork(point, parses=False))
            self._end(Ending(Exit.FORKED))

    def _end(self, ending: Ending) -> None:
        self.b.finish(self.endings.setdefault(ending, len(self.endings)))
